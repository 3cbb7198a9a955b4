//! The rows for 32-bit ARM ELF, after "ELF for the Arm Architecture".
//!
//! The processor runs two instruction sets, ARM and Thumb. A pointer to a Thumb function has its
//! low bit set, which is the `T` of the formulas. A branch has no room for that bit: `bl` stays in
//! its set and `blx` changes to the other, so a call has one row for each (see [`exchange`]).
//!
//! A 32-bit Thumb instruction is two halfwords. Read as one little-endian word, the manual's first
//! halfword is bits 15:0 and its second is bits 31:16.

use std::ptr;

use goblin::elf::reloc as r;

use super::Check::{Either, Signed, Truncate, Unsigned};
use super::Origin::{AlignedPlace, Named, Place, Zero};
use super::Target::{Interworking, Nothing, Slot, Symbol};
use super::kind::Addend;
use super::{Bits, Field, Kind, Origin, Sign, Target, Via};

/// The start of the GOT.
pub const GOT_ORG: Origin = Named("GOT_ORG");
/// The start of the segment that holds the referent.
pub const SEGMENT: Origin = Named("B(S)");
/// The start of the module's thread-local template.
pub const TLS: Origin = Named("TLS");
/// Where the thread pointer would point if the template were the thread's block.
pub const TP: Origin = Named("tp");
const P: Origin = Place(0);

const WORD: Field = Field::word(4, Truncate);
/// `b`, `bl`.
pub(super) const B24: Field = Field::new(4, &[Bits::new(2, 24, 0)], Signed, 4);
/// `blx`, whose `H` bit reaches halfwords.
const BLX24: Field = Field::new(4, &[Bits::new(1, 1, 24), Bits::new(2, 24, 0)], Signed, 2);
/// `imm11`, `imm10`, `J2`, `J1`, `S`.
const THUMB_B24_BITS: &[Bits] =
    &[Bits::new(1, 11, 16), Bits::new(12, 10, 0), Bits::new(22, 1, 27), Bits::new(23, 1, 29), Bits::new(24, 1, 10)];
const THUMB_B24: Field = Field::new(4, THUMB_B24_BITS, Signed, 2).with_sign(Sign::Folded);
const THUMB_BLX24: Field = Field::new(4, THUMB_B24_BITS, Signed, 4).with_sign(Sign::Folded);
/// `imm11`, `imm6`, `J1`, `J2`, `S`.
const THUMB_B19_BITS: &[Bits] =
    &[Bits::new(1, 11, 16), Bits::new(12, 6, 0), Bits::new(18, 1, 29), Bits::new(19, 1, 27), Bits::new(20, 1, 10)];
/// `imm12`, `imm4`.
const LOW: &[Bits] = &[Bits::new(0, 12, 0), Bits::new(12, 4, 16)];
const HIGH: &[Bits] = &[Bits::new(16, 12, 0), Bits::new(28, 4, 16)];
/// `imm8`, `imm3`, `i`, `imm4`.
const THUMB_LOW: &[Bits] = &[Bits::new(0, 8, 16), Bits::new(8, 3, 28), Bits::new(11, 1, 10), Bits::new(12, 4, 0)];
const THUMB_HIGH: &[Bits] = &[Bits::new(16, 8, 16), Bits::new(24, 3, 28), Bits::new(27, 1, 10), Bits::new(28, 4, 0)];

const fn row(name: &'static str, target: Target, origin: Origin, field: Field) -> Kind {
    Kind::new(name, target, origin, field).implicit(0)
}

const fn branch(name: &'static str, field: Field) -> Kind {
    row(name, Symbol, P, field).via(Via::Branch)
}

/// A `movw` row. It is an `_NC` (no check) kind, since the bits that do not fit are for the `movt` that follows.
const fn movw(name: &'static str, origin: Origin, bits: &'static [Bits]) -> Kind {
    row(name, Interworking, origin, Field::new(4, bits, Truncate, 1))
}

const fn movt(name: &'static str, origin: Origin, bits: &'static [Bits]) -> Kind {
    Kind::new(name, Symbol, origin, Field::new(4, bits, Truncate, 1)).with_addend(Addend::Unshifted)
}

rows! {
    NONE = Kind::new("R_ARM_NONE", Nothing, Zero, Field::word(0, Truncate));
    /// Marks a `bx`, which only a link for ARMv4 without Thumb would replace.
    V4BX = Kind::new("R_ARM_V4BX", Nothing, Zero, Field::new(4, &[], Truncate, 1));
    ABS32 = row("R_ARM_ABS32", Interworking, Zero, WORD);
    ABS16 = row("R_ARM_ABS16", Symbol, Zero, Field::word(2, Either));
    ABS8 = row("R_ARM_ABS8", Symbol, Zero, Field::word(1, Either));
    REL32 = row("R_ARM_REL32", Interworking, P, WORD);
    SBREL32 = row("R_ARM_SBREL32", Interworking, SEGMENT, WORD);
    PREL31 = row("R_ARM_PREL31", Interworking, P, Field::new(4, &[Bits::new(0, 31, 0)], Signed, 1));
    /// The platform chooses what the two `TARGET` kinds mean. These are Linux's choices.
    TARGET1 = row("R_ARM_TARGET1", Interworking, Zero, WORD);
    TARGET2 = row("R_ARM_TARGET2", Slot, P, WORD);

    /// `S` is the start of the GOT.
    BASE_PREL = row("R_ARM_BASE_PREL", Symbol, P, WORD);
    GOTOFF32 = row("R_ARM_GOTOFF32", Interworking, GOT_ORG, WORD);
    GOT_BREL = row("R_ARM_GOT_BREL", Slot, GOT_ORG, WORD);
    GOT_PREL = row("R_ARM_GOT_PREL", Slot, P, WORD);

    CALL = branch("R_ARM_CALL", B24);
    CALL_BLX = branch(CALL.name, BLX24);
    JUMP24 = branch("R_ARM_JUMP24", B24);
    PLT32 = branch("R_ARM_PLT32", B24);
    PC24 = branch("R_ARM_PC24", B24);
    THM_CALL = branch("R_ARM_THM_CALL", THUMB_B24);
    THM_CALL_BLX = row(THM_CALL.name, Symbol, AlignedPlace, THUMB_BLX24).via(Via::Branch);
    THM_JUMP24 = branch("R_ARM_THM_JUMP24", THUMB_B24);
    THM_JUMP19 = branch("R_ARM_THM_JUMP19", Field::new(4, THUMB_B19_BITS, Signed, 2));
    THM_JUMP11 = branch("R_ARM_THM_JUMP11", Field::new(2, &[Bits::new(1, 11, 0)], Signed, 2));
    THM_JUMP8 = branch("R_ARM_THM_JUMP8", Field::new(2, &[Bits::new(1, 8, 0)], Signed, 2));
    THM_JUMP6 = branch("R_ARM_THM_JUMP6", Field::new(2, &[Bits::new(1, 5, 3), Bits::new(6, 1, 9)], Unsigned, 2))
        .with_addend(Addend::Forward);

    MOVW_ABS_NC = movw("R_ARM_MOVW_ABS_NC", Zero, LOW);
    MOVT_ABS = movt("R_ARM_MOVT_ABS", Zero, HIGH);
    MOVW_PREL_NC = movw("R_ARM_MOVW_PREL_NC", P, LOW);
    MOVT_PREL = movt("R_ARM_MOVT_PREL", P, HIGH);
    MOVW_BREL_NC = movw("R_ARM_MOVW_BREL_NC", SEGMENT, LOW);
    MOVW_BREL = row("R_ARM_MOVW_BREL", Interworking, SEGMENT, Field::new(4, LOW, Unsigned, 1));
    MOVT_BREL = movt("R_ARM_MOVT_BREL", SEGMENT, HIGH);
    THM_MOVW_ABS_NC = movw("R_ARM_THM_MOVW_ABS_NC", Zero, THUMB_LOW);
    THM_MOVT_ABS = movt("R_ARM_THM_MOVT_ABS", Zero, THUMB_HIGH);
    THM_MOVW_PREL_NC = movw("R_ARM_THM_MOVW_PREL_NC", P, THUMB_LOW);
    THM_MOVT_PREL = movt("R_ARM_THM_MOVT_PREL", P, THUMB_HIGH);
    THM_MOVW_BREL_NC = movw("R_ARM_THM_MOVW_BREL_NC", SEGMENT, THUMB_LOW);
    THM_MOVW_BREL = row("R_ARM_THM_MOVW_BREL", Interworking, SEGMENT, Field::new(4, THUMB_LOW, Unsigned, 1));
    THM_MOVT_BREL = movt("R_ARM_THM_MOVT_BREL", SEGMENT, THUMB_HIGH);

    TLS_GD32 = row("R_ARM_TLS_GD32", Slot, P, WORD).via(Via::ThreadLocal);
    TLS_LDM32 = row("R_ARM_TLS_LDM32", Slot, P, WORD).via(Via::ThreadLocal);
    TLS_IE32 = row("R_ARM_TLS_IE32", Slot, P, WORD).via(Via::ThreadLocal);
    TLS_LDO32 = row("R_ARM_TLS_LDO32", Symbol, TLS, WORD);
    TLS_LE32 = row("R_ARM_TLS_LE32", Symbol, TP, WORD);
}

/// In a Thumb call, the bit that is set for `bl` and clear for `blx`.
const THUMB_BL: u32 = 1 << 28;

/// The row for a relocation of this type, with `word` at its place. goblin knows some types by
/// older names.
#[inline]
pub fn lookup(r_type: u32, word: u32) -> Option<&'static Kind> {
    Some(match r_type {
        r::R_ARM_NONE => &NONE,
        r::R_ARM_V4BX => &V4BX,
        r::R_ARM_ABS32 => &ABS32,
        r::R_ARM_ABS16 => &ABS16,
        r::R_ARM_ABS8 => &ABS8,
        r::R_ARM_REL32 => &REL32,
        r::R_ARM_SBREL32 => &SBREL32,
        r::R_ARM_PREL31 => &PREL31,
        r::R_ARM_TARGET1 => &TARGET1,
        r::R_ARM_TARGET2 => &TARGET2,
        r::R_ARM_GOTPC => &BASE_PREL,
        r::R_ARM_GOTOFF => &GOTOFF32,
        r::R_ARM_GOT32 => &GOT_BREL,
        r::R_ARM_GOT_PREL => &GOT_PREL,
        r::R_ARM_CALL | r::R_ARM_PLT32 | r::R_ARM_PC24 if word >> 28 == 0xf => &CALL_BLX,
        r::R_ARM_CALL => &CALL,
        r::R_ARM_JUMP24 => &JUMP24,
        r::R_ARM_PLT32 => &PLT32,
        r::R_ARM_PC24 => &PC24,
        r::R_ARM_THM_PC22 if word & THUMB_BL == 0 => &THM_CALL_BLX,
        r::R_ARM_THM_PC22 => &THM_CALL,
        r::R_ARM_THM_JUMP24 => &THM_JUMP24,
        r::R_ARM_THM_JUMP19 => &THM_JUMP19,
        r::R_ARM_THM_PC11 => &THM_JUMP11,
        r::R_ARM_THM_PC9 => &THM_JUMP8,
        r::R_ARM_THM_JUMP6 => &THM_JUMP6,
        r::R_ARM_MOVW_ABS_NC => &MOVW_ABS_NC,
        r::R_ARM_MOVT_ABS => &MOVT_ABS,
        r::R_ARM_MOVW_PREL_NC => &MOVW_PREL_NC,
        r::R_ARM_MOVT_PREL => &MOVT_PREL,
        r::R_ARM_MOVW_BREL_NC => &MOVW_BREL_NC,
        r::R_ARM_MOVW_BREL => &MOVW_BREL,
        r::R_ARM_MOVT_BREL => &MOVT_BREL,
        r::R_ARM_THM_MOVW_ABS_NC => &THM_MOVW_ABS_NC,
        r::R_ARM_THM_MOVT_ABS => &THM_MOVT_ABS,
        r::R_ARM_THM_MOVW_PREL_NC => &THM_MOVW_PREL_NC,
        r::R_ARM_THM_MOVT_PREL => &THM_MOVT_PREL,
        r::R_ARM_THM_MOVW_BREL_NC => &THM_MOVW_BREL_NC,
        r::R_ARM_THM_MOVW_BREL => &THM_MOVW_BREL,
        r::R_ARM_THM_MOVT_BREL => &THM_MOVT_BREL,
        r::R_ARM_TLS_GD32 => &TLS_GD32,
        r::R_ARM_TLS_LDM32 => &TLS_LDM32,
        r::R_ARM_TLS_IE32 => &TLS_IE32,
        r::R_ARM_TLS_LDO32 => &TLS_LDO32,
        r::R_ARM_TLS_LE32 => &TLS_LE32,
        _ => return None,
    })
}

/// Whether a branch of this kind is a Thumb instruction.
#[inline]
pub fn leaves_thumb(branch: &Kind) -> bool {
    branch.name.starts_with("R_ARM_THM_")
}

/// Whether a branch of this kind arrives in Thumb code.
#[inline]
pub fn enters_thumb(branch: &Kind) -> bool {
    leaves_thumb(branch) != (ptr::eq(branch, &CALL_BLX) || ptr::eq(branch, &THM_CALL_BLX))
}

/// Turns `bl` into `blx` or back, and gives the new row and instruction. Jumps and conditional
/// calls have no such counterpart.
#[inline]
pub fn exchange(branch: &Kind, word: u32) -> Option<(&'static Kind, u32)> {
    let is = |row: &Kind| ptr::eq(branch, row);
    match () {
        () if is(&CALL) && word >> 24 == 0xeb => Some((&CALL_BLX, 0xfa00_0000)), // blx
        () if is(&CALL_BLX) => Some((&CALL, 0xeb00_0000)),                       // bl
        () if is(&THM_CALL) => Some((&THM_CALL_BLX, word & !THUMB_BL)),
        () if is(&THM_CALL_BLX) => Some((&THM_CALL, word | THUMB_BL)),
        () => None,
    }
}
