//! The rows for the nine relocation classes of Factor's code blocks.
//!
//! The formulas are those of `apply_relocation` in Factor's virtual machine. Its range test is
//! approximate, so the ranges here are the instructions' own. PowerPC words are big-endian.

use super::Check::{Either, Signed, Truncate, Unsigned};
use super::Origin::{Place, Zero};
use super::Target::Symbol;
use super::{Bits, Field, Kind, Sign, elf_arm};

/// The immediates of `lis` and of the `ori` after it. The place is the `ori`, 4 bytes in.
const LIS_ORI: Field = Field::new(8, &[Bits::new(0, 16, 0), Bits::new(16, 16, 32)], Either, 1).big_endian();
const PPC_BD: Field = Field::new(4, &[Bits::new(2, 14, 2)], Signed, 4).big_endian();
const PPC_LI: Field = Field::new(4, &[Bits::new(2, 24, 2)], Signed, 4).big_endian();
/// `ldr`, `str`. Factor's mask leaves out the `U` bit, which a negative offset must clear.
const ARM_OFFSET12: Field = Field::new(4, &[Bits::new(0, 12, 0)], Unsigned, 1).with_sign(Sign::UpBit(23));

rows! {
    ABSOLUTE_CELL64 = Kind::new("RC_ABSOLUTE_CELL", Symbol, Zero, Field::word(8, Truncate));
    ABSOLUTE_CELL32 = Kind::new(ABSOLUTE_CELL64.name, Symbol, Zero, Field::word(4, Either));
    ABSOLUTE_CELL32_PPC = Kind::new(ABSOLUTE_CELL64.name, Symbol, Zero, ABSOLUTE_CELL32.field.big_endian());
    ABSOLUTE = Kind::new("RC_ABSOLUTE", Symbol, Zero, Field::word(4, Either));
    ABSOLUTE_PPC = Kind::new(ABSOLUTE.name, Symbol, Zero, ABSOLUTE.field.big_endian());
    RELATIVE = Kind::new("RC_RELATIVE", Symbol, Place(4), Field::word(4, Signed));
    RELATIVE_PPC = Kind::new(RELATIVE.name, Symbol, Place(4), RELATIVE.field.big_endian());
    ABSOLUTE_PPC_2_2 = Kind::new("RC_ABSOLUTE_PPC_2_2", Symbol, Zero, LIS_ORI);
    RELATIVE_PPC_2 = Kind::new("RC_RELATIVE_PPC_2", Symbol, Place(0), PPC_BD);
    RELATIVE_PPC_3 = Kind::new("RC_RELATIVE_PPC_3", Symbol, Place(0), PPC_LI);
    RELATIVE_ARM_3 = Kind::new("RC_RELATIVE_ARM_3", Symbol, Place(8), elf_arm::B24);
    INDIRECT_ARM = Kind::new("RC_INDIRECT_ARM", Symbol, Place(4), ARM_OFFSET12);
    INDIRECT_ARM_PC = Kind::new("RC_INDIRECT_ARM_PC", Symbol, Place(8), ARM_OFFSET12);
}
