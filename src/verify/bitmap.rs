//! One bit for each word of a file.

use std::ops::Range;

use super::code::Pos;

pub struct Bitmap(pub Vec<u64>);

impl Bitmap {
    pub fn new(len: Pos) -> Self {
        Self(vec![0; len.div_ceil(64) as usize])
    }

    /// Whether the bit at `pos` is set. A position past the end counts as clear.
    #[inline]
    pub fn get(&self, pos: Pos) -> bool {
        self.0.get(pos as usize / 64).is_some_and(|block| block >> (pos % 64) & 1 == 1)
    }

    #[inline]
    pub fn set(&mut self, pos: Pos) {
        self.0[pos as usize / 64] |= 1 << (pos % 64);
    }

    /// Whether every block that `range` touches has all its bits set.
    pub fn is_full(&self, range: Range<Pos>) -> bool {
        let blocks = self.0.get(range.start as usize / 64..range.end.div_ceil(64) as usize);
        blocks.is_some_and(|blocks| blocks.iter().all(|&block| block == u64::MAX))
    }

    pub fn fill(&mut self, range: Range<Pos>, value: bool) {
        let mut pos = range.start;
        while pos < range.end {
            let len = (64 - pos % 64).min(range.end - pos);
            let mask = u64::MAX >> (64 - len) << (pos % 64);
            let block = &mut self.0[pos as usize / 64];
            *block = if value { *block | mask } else { *block & !mask };
            pos += len;
        }
    }
}
