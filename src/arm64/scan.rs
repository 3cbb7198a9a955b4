//! The parts of [`Flow::of`] that scans over all the code need, with no branch to mispredict.

use super::{Family, Flow, RET};

impl Flow {
    /// Whether `word` is a [`Flow::Call`].
    #[inline]
    pub const fn is_call(word: u32) -> bool {
        Family::CALL.contains(word)
    }

    /// Whether `word` is a [`Flow::Jump`].
    #[inline]
    pub const fn is_jump(word: u32) -> bool {
        Family::JUMP.contains(word)
    }

    /// Whether `word` is a [`Flow::Jump`] or a [`Flow::Call`].
    #[inline]
    pub const fn is_jump_or_call(word: u32) -> bool {
        Family::JUMP_OR_CALL.contains(word)
    }

    /// Whether `word` is `br`, `blr`, `ret` or a relative of theirs.
    #[inline]
    pub const fn goes_through_register(word: u32) -> bool {
        word >> 25 == 0x6b
    }

    /// Whether `word` is a [`Flow::CallTo`].
    #[inline]
    pub const fn is_indirect_call(word: u32) -> bool {
        word & 0xfee0_0000 == 0xd620_0000
    }

    /// Whether `word` is a [`Flow::Jump`] or a [`Flow::Branch`].
    #[inline]
    pub const fn is_direct_branch(word: u32) -> bool {
        Family::DIRECT_BRANCH.contains(word)
    }

    /// Whether `word` is a [`Flow::Branch`].
    #[inline]
    pub const fn is_conditional(word: u32) -> bool {
        Family::CONDITIONAL.contains(word)
    }

    /// Whether `word` may be a [`Flow::JumpTo`] or a [`Flow::Unknown`]. No call or direct branch passes.
    #[inline]
    pub const fn may_jump_indirectly(word: u32) -> bool {
        Family::INDIRECT_OR_UNKNOWN.contains(word) & (word != RET) & !Self::is_indirect_call(word)
    }

    /// The distance of a call or direct branch.
    #[inline]
    pub fn distance(word: u32) -> i64 {
        // For each value of the top seven bits: how many bits lie above the distance field, and how many
        // lie outside it.
        const SHIFTS: [(u8, u8); 128] = {
            let (mut shifts, mut top) = ([(0, 0); 128], 0);
            while top < shifts.len() {
                shifts[top] = match (top >> 4 & 0b11, top & 1) {
                    (0, _) => (6, 6),  // b, bl: imm26
                    (_, 0) => (8, 13), // b.cond, cbz: imm19
                    _ => (13, 18),     // tbz: imm14
                };
                top += 1;
            }
            shifts
        };
        let (above, outside) = SHIFTS[word as usize >> 25];
        i64::from((word << above) as i32 >> outside) * 4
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
            assert!(!(Flow::may_jump_indirectly(word) && (quick.0 || quick.1)));
            assert_eq!(Flow::is_indirect_call(word), matches!(Flow::of(word), Flow::CallTo(_)));
            match Flow::of(word) {
                Flow::Call(distance) => assert_eq!(quick, (true, false, distance)),
                Flow::Jump(distance) | Flow::Branch(distance) => assert_eq!(quick, (false, true, distance)),
                Flow::JumpTo(_) | Flow::Unknown => assert!(Flow::may_jump_indirectly(word) && !quick.0 && !quick.1),
                _ => assert!(!quick.0 && !quick.1),
            }
        }
    }
}
