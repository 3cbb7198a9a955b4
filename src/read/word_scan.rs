//! Finds the words of some kind in a stretch of code, 64 at a time.

use crate::arm64::{Family, TopBytes};

/// A kind of word: a [`Family`] or, several times slower, a test of each word.
pub trait Wanted: Copy {
    /// One bit for each of up to 64 words.
    fn in_block(self, block: &[[u8; 4]]) -> u64;
}

impl Wanted for Family {
    #[inline(always)]
    fn in_block(self, block: &[[u8; 4]]) -> u64 {
        TopBytes::of(block).matching(self)
    }
}

impl<F: Fn(u32) -> bool + Copy> Wanted for F {
    #[inline]
    fn in_block(self, block: &[[u8; 4]]) -> u64 {
        test_block(block, self)
    }
}

/// A stretch of code, from which several families of words can be picked after reading it once.
#[derive(Default)]
pub struct Sieve {
    /// The position of the first word.
    first: usize,
    blocks: Vec<TopBytes>,
}

impl Sieve {
    /// Replaces the stretch by `words`, which start at the position `first`.
    pub fn load(&mut self, words: &[[u8; 4]], first: usize) {
        self.first = first;
        self.blocks.clear();
        self.blocks.extend(words.chunks(64).map(TopBytes::of));
    }

    /// Appends the positions of the words that are in `family`, in order.
    ///
    /// This beats visiting them one by one: few branches depend on how many there are, and the processor can overlap
    /// the cache misses of the loop that follows.
    #[inline(always)]
    pub fn select(&self, family: Family, found: &mut Vec<u32>) {
        for (block, start) in self.blocks.iter().zip((self.first as u32..).step_by(64)) {
            let mut mask = block.matching(family);
            let len = found.len() + mask.count_ones() as usize;
            loop {
                found.extend_from_slice(&[(); 8].map(|()| {
                    let pos = start + mask.trailing_zeros();
                    mask &= mask.wrapping_sub(1);
                    pos
                }));
                if mask == 0 {
                    break;
                }
            }
            found.truncate(len);
        }
    }
}

/// Tests up to 64 words, and returns one bit for each. There is no branch on any word, so the compiler
/// vectorises it.
#[inline]
pub fn test_block(block: &[[u8; 4]], wanted: impl Fn(u32) -> bool) -> u64 {
    const BITS: [u32; 32] = {
        let (mut bits, mut index) = ([0; 32], 0);
        while index < 32 {
            bits[index] = 1 << index;
            index += 1;
        }
        bits
    };
    let test = |half: &[[u8; 4]]| {
        let bits = half.iter().zip(BITS).map(|(word, bit)| if wanted(u32::from_le_bytes(*word)) { bit } else { 0 });
        u64::from(bits.fold(0, |mask, bit| mask | bit))
    };
    match block.as_chunks::<32>() {
        ([low, high], _) => test(low) | test(high) << 32,
        ([low], high) => test(low) | test(high) << 32,
        _ => test(block),
    }
}
