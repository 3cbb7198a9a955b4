//! The instructions with which LLVM reads a jump table.

use crate::reloc::{Check, Field};

/// How a table stores its distances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entries {
    /// Unsigned counts of instructions.
    Bytes,
    Halves,
    /// Signed counts of bytes.
    Words,
}

impl Entries {
    /// The kind of table that a `load` and the `add` after it read, whatever their registers.
    pub fn read_by(load: u32, add: u32) -> Option<Self> {
        const REGISTERS: u32 = 0x001f_03ff;
        match (load & !REGISTERS, add & !REGISTERS) {
            (0x3860_6800, 0x8b00_0800) => Some(Self::Bytes), // ldrb we, [xt, xi]; add xd, xn, xe, lsl #2
            (0x7860_7800, 0x8b00_0800) => Some(Self::Halves), // ldrh we, [xt, xi, lsl #1]; the same add
            (0xb8a0_7800, 0x8b00_0000) => Some(Self::Words), // ldrsw xe, [xt, xi, lsl #2]; add xd, xn, xe
            _ => None,
        }
    }

    pub fn field(self) -> Field {
        match self {
            Self::Bytes => Field::word(1, Check::Unsigned),
            Self::Halves => Field::word(2, Check::Unsigned),
            Self::Words => Field::word(4, Check::Signed),
        }
    }

    /// How many bytes of code one unit of an entry stands for.
    pub fn unit(self) -> i64 {
        if self == Self::Words { 1 } else { 4 }
    }
}
