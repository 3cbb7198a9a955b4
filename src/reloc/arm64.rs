//! The immediate fields of arm64 instructions.

use super::{Bits, Check, Field};

const fn instruction(bits: &'static [Bits], check: Check, align: i64) -> Field {
    Field::new(4, bits, check, align)
}

/// `b`, `bl`.
pub const BRANCH26: Field = instruction(&[Bits::new(2, 26, 0)], Check::Signed, 4);
/// `b.cond`, `cbz`, `cbnz` and literal loads.
pub const OFFSET19: Field = instruction(&[Bits::new(2, 19, 5)], Check::Signed, 4);
/// `tbz`, `tbnz`.
pub const BRANCH14: Field = instruction(&[Bits::new(2, 14, 5)], Check::Signed, 4);
/// `adr`.
pub const ADR21: Field = instruction(&[Bits::new(0, 2, 29), Bits::new(2, 19, 5)], Check::Signed, 1);
/// `adrp`: a distance between pages, in bytes.
pub const PAGE21: Field = instruction(&[Bits::new(12, 2, 29), Bits::new(14, 19, 5)], Check::Signed, 4096);
/// `ldur`, `stur` and their relatives.
pub const UNSCALED9: Field = instruction(&[Bits::new(0, 9, 12)], Check::Signed, 1);
/// The offset of an `add` (index 0), or of a load or store of `2^index` bytes.
pub const SCALED12: [Field; 5] = [
    instruction(&[Bits::new(0, 12, 10)], Check::Unsigned, 1),
    instruction(&[Bits::new(1, 12, 10)], Check::Unsigned, 2),
    instruction(&[Bits::new(2, 12, 10)], Check::Unsigned, 4),
    instruction(&[Bits::new(3, 12, 10)], Check::Unsigned, 8),
    instruction(&[Bits::new(4, 12, 10)], Check::Unsigned, 16),
];
