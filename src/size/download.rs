//! What each part of a file costs to download.
//!
//! The file is deflated and then inflated again a little at a time, which shows how much of the
//! compressed stream each step took. So a table of zeros costs next to nothing, and random bytes
//! cost their size, even side by side in one section.

use std::io::Write;

use flate2::write::DeflateEncoder;
use flate2::{Compression, Decompress, FlushDecompress};
use rayon::prelude::*;

use crate::shrink::DEFLATE_BLOCK;

/// The bytes that are inflated at a time. Within a step, each byte is taken to cost the same.
const STEP: usize = 1 << 10;

/// The compressed size of each prefix of a file.
#[derive(Default)]
pub struct Curve {
    /// The size up to the start of each step, and then that of the whole file. Empty if nothing was measured.
    compressed: Vec<u64>,
    len: usize,
}

impl Curve {
    /// `packed` is the file's compressed size in its archive, if it is in one. The curve is scaled to end there.
    pub fn measure(data: &[u8], packed: Option<u64>) -> Self {
        let steps: Vec<_> = data.par_chunks(DEFLATE_BLOCK).map(cost_of_each_step).collect();
        let mut compressed = vec![0];
        for cost in steps.into_iter().flatten() {
            compressed.push(compressed[compressed.len() - 1] + cost);
        }
        if let (Some(packed), Some(&total @ 1..)) = (packed, compressed.last()) {
            let scale = |size: &mut u64| *size = (u128::from(*size) * u128::from(packed) / u128::from(total)) as u64;
            compressed.iter_mut().for_each(scale);
        }
        Self { compressed, len: data.len() }
    }

    /// The compressed size of the bytes before `offset`. It never falls as `offset` rises.
    #[inline]
    pub fn before(&self, offset: usize) -> u64 {
        let (step, within) = (offset / STEP, offset % STEP);
        match self.compressed.get(step..) {
            Some(&[start, end, ..]) => start + (end - start) * within as u64 / STEP.min(self.len - step * STEP) as u64,
            _ => self.compressed.last().copied().unwrap_or(0),
        }
    }
}

fn cost_of_each_step(block: &[u8]) -> Vec<u64> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
    let stream = encoder.write_all(block).and_then(|()| encoder.finish()).expect("a vector takes anything");
    let (mut inflater, mut scratch, mut taken) = (Decompress::new(false), [0; STEP], 0);
    let cost = |steps_left: usize| {
        let start = taken;
        inflater.decompress(&stream[start..], &mut scratch, FlushDecompress::None).expect("we made the stream");
        taken = if steps_left == 0 { stream.len() } else { inflater.total_in() as usize };
        (taken - start) as u64
    };
    (0..block.len().div_ceil(STEP)).rev().map(cost).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_cost_little_and_random_bytes_their_size() {
        let mut data = vec![0; 600_001];
        fastrand::Rng::with_seed(1).fill(&mut data[300_000..400_000]);
        let curve = Curve::measure(&data, None);
        let [zeros, random, total] = [300_000, 400_000, data.len()].map(|offset| curve.before(offset));
        assert!(zeros < 2_000 && (98_000..102_000).contains(&(random - zeros)), "{zeros} {random}");
        assert_eq!(total, crate::shrink::deflated_size(&data));
        assert_eq!(Curve::measure(&data, Some(77)).before(data.len()), 77);
    }
}
