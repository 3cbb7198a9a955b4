//! Families of instructions that a word's top byte tells apart, for scans over all the code.
//!
//! A vector holds the top bytes of sixteen words, so such a scan runs about as fast as memory can be read.

use wide::u8x16;

/// The words whose top byte matches one of some patterns. A pattern is a mask and the value under it.
#[derive(Clone, Copy)]
pub struct Family(&'static [(u8, u8)]);

const B: (u8, u8) = (0xfc, 0x14);
const B_COND: (u8, u8) = (0xff, 0x54);
const CBZ_OR_TBZ: (u8, u8) = (0x7c, 0x34);
const ADR_OR_ADRP: (u8, u8) = (0x1f, 0x10);
const LITERAL: (u8, u8) = (0x3b, 0x18);

impl Family {
    /// `bl`.
    pub const CALL: Self = Self(&[(0xfc, 0x94)]);
    /// `b`.
    pub const JUMP: Self = Self(&[B]);
    pub const JUMP_OR_CALL: Self = Self(&[(0x7c, 0x14)]);
    /// `b.cond`, `cbz`, `cbnz`, `tbz` and `tbnz`.
    pub const CONDITIONAL: Self = Self(&[B_COND, CBZ_OR_TBZ]);
    /// `b` and the conditional branches.
    pub const DIRECT_BRANCH: Self = Self(&[B, B_COND, CBZ_OR_TBZ]);
    /// `br`, `blr`, `ret` and their relatives, and the transfers of control that the model lacks.
    pub const INDIRECT_OR_UNKNOWN: Self = Self(&[(0xfe, 0xd6), (0xff, 0x55), (0xfe, 0x56), (0x7c, 0x74)]);
    /// Every branch, exception and system instruction.
    pub const BRANCH_GROUP: Self = Self(&[(0x1c, 0x14)]);
    pub const ADR_OR_ADRP: Self = Self(&[ADR_OR_ADRP]);
    /// Literal loads and prefetches.
    pub const LITERAL: Self = Self(&[LITERAL]);
    /// `adr`, `adrp`, and literal loads and prefetches.
    pub const PC_RELATIVE: Self = Self(&[ADR_OR_ADRP, LITERAL]);

    /// Whether `word` is in the family. There is no branch to mispredict.
    #[inline(always)]
    pub const fn contains(self, word: u32) -> bool {
        let (mut rest, mut matches) = (self.0, false);
        while let [(mask, value), others @ ..] = rest {
            matches |= word & (*mask as u32) << 24 == (*value as u32) << 24;
            rest = others;
        }
        matches
    }
}

/// The top bytes of a block of up to 64 words.
pub struct TopBytes([[u8; 16]; 4]);

impl TopBytes {
    #[inline(always)]
    pub fn of(block: &[[u8; 4]]) -> Self {
        let mut bytes = [[0; 16]; 4];
        let mut fill = |words: &[[u8; 4]]| {
            for (byte, word) in bytes.as_flattened_mut().iter_mut().zip(words) {
                *byte = (u32::from_le_bytes(*word) >> 24) as u8;
            }
        };
        // With its length known, the loop over a whole block is unrolled. A short block is padded with zeros, which
        // are in no family.
        match block.first_chunk::<64>() {
            Some(whole) => fill(whole),
            None => fill(block),
        }
        Self(bytes)
    }

    /// One bit for each word that is in `family`.
    #[inline(always)]
    pub fn matching(&self, family: Family) -> u64 {
        let mut bits = 0;
        for (index, &bytes) in self.0.iter().enumerate() {
            let mut matches = u8x16::splat(0);
            for &(mask, value) in family.0 {
                matches |= (u8x16::from_array(bytes) & u8x16::splat(mask)).simd_eq(u8x16::splat(value));
            }
            bits |= u64::from(matches.to_bitmask()) << (16 * index);
        }
        bits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_of_any_length_agrees_with_its_words() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in (0..=64).cycle().take(2000) {
            let words: Vec<_> = (0..len).map(|_| random.u32(..)).collect();
            let block: Vec<_> = words.iter().map(|word| word.to_le_bytes()).collect();
            for family in [Family::CALL, Family::DIRECT_BRANCH, Family::INDIRECT_OR_UNKNOWN, Family::PC_RELATIVE] {
                let expected = words.iter().rfold(0, |bits, &word| bits << 1 | u64::from(family.contains(word)));
                assert_eq!(TopBytes::of(&block).matching(family), expected);
            }
        }
    }
}
