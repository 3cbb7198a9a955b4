//! The parts of [`Flow::of`] that scans over all the code need, with no branch to mispredict.

use super::Flow;
use crate::reloc::arm64::{BRANCH14, BRANCH26, OFFSET19};

impl Flow {
    /// Whether `word` is a [`Flow::Call`].
    #[inline]
    pub const fn is_call(word: u32) -> bool {
        word >> 26 == 0b10_0101
    }

    /// Whether `word` is a [`Flow::Jump`] or a [`Flow::Branch`].
    #[inline]
    pub const fn is_direct_branch(word: u32) -> bool {
        (word >> 26 == 0b00_0101) | Self::is_conditional(word)
    }

    /// Whether `word` is a [`Flow::Branch`].
    #[inline]
    pub const fn is_conditional(word: u32) -> bool {
        (word >> 24 == 0x54) | (word & 0x7c00_0000 == 0x3400_0000)
    }

    /// The distance of a call or direct branch.
    #[inline]
    pub fn distance(word: u32) -> i64 {
        use std::hint::select_unpredictable as select;
        let wide = word.into();
        let conditional = select(word >> 25 & 1 == 1, BRANCH14.decode(wide), OFFSET19.decode(wide));
        select(word & 0x6000_0000 == 0, BRANCH26.decode(wide), conditional)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_the_full_classifier() {
        let mut random = fastrand::Rng::with_seed(2);
        for word in std::iter::repeat_with(|| random.u32(..)).take(1_000_000) {
            let quick = (Flow::is_call(word), Flow::is_direct_branch(word), Flow::distance(word));
            match Flow::of(word) {
                Flow::Call(distance) => assert_eq!(quick, (true, false, distance)),
                Flow::Jump(distance) | Flow::Branch(distance) => assert_eq!(quick, (false, true, distance)),
                _ => assert!(!quick.0 && !quick.1),
            }
        }
    }
}
