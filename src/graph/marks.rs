//! Sets of positions in the code.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::read::Pos;

/// A sparse set of positions, kept as a sorted list.
#[derive(Default)]
pub struct Sites(Vec<Pos>);

impl Sites {
    pub fn new(mut sites: Vec<Pos>) -> Self {
        sites.sort();
        sites.dedup();
        Self(sites)
    }

    pub fn contains(&self, pos: Pos) -> bool {
        self.0.binary_search(&pos).is_ok()
    }

    /// The positions in `range`, ascending.
    pub fn within(&self, range: Range<Pos>) -> &[Pos] {
        let before = |limit| self.0.partition_point(|&pos| pos < limit);
        &self.0[before(range.start)..before(range.end)]
    }
}

/// One bit for each word of code, which any thread may set.
pub struct Marks(Vec<AtomicU64>);

impl Marks {
    /// Room for positions up to and including `last`.
    pub fn new(last: Pos) -> Self {
        Self(std::iter::repeat_with(AtomicU64::default).take(last / 64 + 1).collect())
    }

    /// Starts with these marks, 64 at a time.
    pub fn of(blocks: impl Iterator<Item = u64>) -> Self {
        Self(blocks.map(AtomicU64::new).collect())
    }

    #[inline]
    pub fn set(&self, pos: Pos) {
        if !self.get(pos) {
            self.0[pos / 64].fetch_or(1 << (pos % 64), Relaxed);
        }
    }

    /// Stores `blocks` of 64 marks each, from position `64 * first_block` on. That run must have no marks yet.
    pub fn fill(&self, first_block: usize, blocks: &[u64]) {
        // Only the first and last blocks can be shared with other threads.
        for (index, (marks, &block)) in self.0[first_block..].iter().zip(blocks).enumerate() {
            match index == 0 || index == blocks.len() - 1 {
                true => drop(marks.fetch_or(block, Relaxed)),
                false => marks.store(block, Relaxed),
            }
        }
    }

    #[inline]
    pub fn get(&self, pos: Pos) -> bool {
        self.block(pos / 64) >> (pos % 64) & 1 == 1
    }

    /// The marks from position `64 * index` on.
    #[inline]
    pub fn block(&self, index: usize) -> u64 {
        self.0[index].load(Relaxed)
    }

    /// The marked positions in `range`, ascending.
    pub fn within(&self, range: Range<Pos>) -> impl Iterator<Item = Pos> {
        let blocks = (range.start / 64..range.end.div_ceil(64)).flat_map(|block| {
            let mut rest = self.block(block);
            std::iter::from_fn(move || {
                let lowest = (rest != 0).then(|| block * 64 + rest.trailing_zeros() as usize);
                rest &= rest.wrapping_sub(1);
                lowest
            })
        });
        blocks.filter(move |pos| range.contains(pos))
    }
}
