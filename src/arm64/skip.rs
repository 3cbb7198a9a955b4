//! A quick way to skip the instructions that have nothing to do with a register.
//!
//! Searches spend most of their time on such words, and classifying each one in full costs several
//! mispredicted branches. Instructions of the common classes fall through, and touch only the registers
//! that their four register fields name. One table look-up and one comparison are enough for those.

use super::{Reg, RegSet, bits};

/// Whether every word with the same top 11 bits as `word` is in one of those classes.
const fn is_plain_class(word: u32) -> bool {
    match bits(word, 25, 4) {
        0b1000 | 0b1001 => bits(word, 23, 3) != 0b111, // with an immediate, but for extr
        0b0101 => true,                                // logical, add, sub
        0b1101 => matches!(bits(word, 21, 4), 0b0010 | 0b0100 | 0b1000..), // ccmp, csel, madd
        0b0100 | 0b0110 | 0b1100 | 0b1110 => match bits(word, 28, 2) {
            0b10 => true, // ldp, stp
            0b11 => bits(word, 24, 1) == 1 || bits(word, 21, 1) == 0,
            _ => false,
        },
        0b0111 => true, // vector arithmetic
        _ => false,
    }
}

const PLAIN: [bool; 1 << 11] = {
    let mut table = [false; 1 << 11];
    let mut top = 0;
    while top < table.len() {
        table[top] = is_plain_class((top as u32) << 21);
        top += 1;
    }
    table
};

/// Whether `word` is sure to fall through and neither read nor change `reg`. False may only mean "not sure".
#[inline]
pub fn ignores_register(word: u32, reg: Reg) -> bool {
    is_plain_without(word, 1 << reg.index())
}

/// As [`ignores_register`], for several registers at once.
#[inline]
pub fn ignores_registers(word: u32, regs: RegSet) -> bool {
    is_plain_without(word, regs.bits())
}

#[inline]
fn is_plain_without(word: u32, registers: u32) -> bool {
    let field = |low| 1u32 << bits(word, low, 5);
    PLAIN[word as usize >> 21] & ((field(0) | field(5) | field(10) | field(16)) & registers == 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arm64::{Effects, Flow};

    #[test]
    fn agrees_with_the_full_classifier() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut skipped = 0;
        for _ in 0..2_000_000 {
            let (word, reg) = (random.u32(..), Reg(random.u8(..31)));
            if ignores_register(word, reg) {
                let effects = Effects::of(word);
                assert!(!(effects.reads | effects.clobbers).contains(reg), "{word:#010x} {reg}");
                assert_eq!(Flow::of(word), Flow::Next, "{word:#010x}");
                skipped += 1;
            }
        }
        assert!(skipped > 500_000);
    }
}
