//! One bit for each word of a section, so that a pass visits only the few words that concern it.

use std::ops::Range;

use rayon::prelude::*;

pub struct Marks(Vec<u64>);

impl Marks {
    pub fn none(words: usize) -> Self {
        Self(vec![0; words.div_ceil(64)])
    }

    /// `wanted` should not branch, so that many words are tested at once.
    pub fn of(words: &[[u8; 4]], wanted: impl Fn(u32) -> bool + Sync) -> Self {
        let block = |block: &[[u8; 4]]| {
            let mut flags = [0u8; 64];
            flags.iter_mut().zip(block).for_each(|(flag, word)| *flag = wanted(u32::from_le_bytes(*word)).into());
            let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
            flags.as_chunks().0.iter().rfold(0, |mask, eight| mask << 8 | gather(eight))
        };
        Self(words.par_chunks(64).with_min_len(1 << 10).map(block).collect())
    }

    #[inline]
    pub fn has(&self, index: usize) -> bool {
        self.0[index / 64] >> (index % 64) & 1 == 1
    }

    pub fn set(&mut self, index: usize) {
        self.0[index / 64] |= 1 << (index % 64);
    }

    /// The marked words of a range, ascending.
    #[inline]
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let mut block = range.start / 64;
        let mut rest = self.0.get(block).map_or(0, |bits| bits & u64::MAX << (range.start % 64));
        std::iter::from_fn(move || {
            while rest == 0 {
                block += 1;
                rest = *self.0.get(block).filter(|_| block * 64 < range.end)?;
            }
            let index = block * 64 + rest.trailing_zeros() as usize;
            rest &= rest - 1;
            (index < range.end).then_some(index)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_lists_its_own_marks() {
        let words: Vec<_> = (0..200u32).map(u32::to_le_bytes).collect();
        let wanted = |word: u32| word.is_multiple_of(7) && !(64..128).contains(&word);
        let marks = Marks::of(&words, wanted);
        for (start, end) in (0..=200).flat_map(|start| (start..=200).map(move |end| (start, end))) {
            assert!(marks.within(start..end).eq((start..end).filter(|&index| wanted(index as u32))));
        }
    }
}
