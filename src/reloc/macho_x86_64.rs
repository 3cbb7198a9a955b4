//! The rows for x86-64 Mach-O.
//!
//! A displacement counts from the end of its instruction. `SIGNED_n` says that `n` bytes of
//! immediate follow the field, and the object's field then holds `A - n`.

use goblin::mach::relocation as r;

use super::Origin::{Named, Place, Zero};
use super::Target::{Slot, Symbol};
use super::kind::Rewrite;
use super::{Check, Field, Kind, Target, Via};

const QUAD: Field = Field::word(8, Check::Truncate);
const SIGNED32: Field = Field::word(4, Check::Signed);

/// `movq slot(%rip), %reg` becomes `leaq referent(%rip), %reg`.
static MOV_TO_LEA: Rewrite =
    Rewrite { opcode: Field::word(1, Check::Unsigned), back: 2, from: 0x8b, to: 0x8d, expected: "a movq" };

const fn displacement(name: &'static str, target: Target, trailing: i8) -> Kind {
    Kind::new(name, target, Place(4 + trailing), SIGNED32).implicit(trailing)
}

rows! {
    UNSIGNED64 = Kind::new("X86_64_RELOC_UNSIGNED", Symbol, Zero, QUAD).implicit(0);
    UNSIGNED32 = Kind::new(UNSIGNED64.name, Symbol, Zero, Field::word(4, Check::Either)).implicit(0);
    /// The pointer in a thread-local descriptor, which holds an offset into the threads' template.
    THREAD_OFFSET = Kind::new(UNSIGNED64.name, Symbol, Named("TLS"), QUAD).implicit(0);
    SUBTRACTOR64 = Kind::new("X86_64_RELOC_SUBTRACTOR", Symbol, Named("X"), QUAD).implicit(0);
    SUBTRACTOR32 = Kind::new(SUBTRACTOR64.name, Symbol, Named("X"), SIGNED32).implicit(0);
    BRANCH = displacement("X86_64_RELOC_BRANCH", Symbol, 0).via(Via::Branch);
    BRANCH8 = Kind::new(BRANCH.name, Symbol, Place(1), Field::word(1, Check::Signed)).implicit(0).via(Via::Branch);
    SIGNED = displacement("X86_64_RELOC_SIGNED", Symbol, 0);
    SIGNED_1 = displacement("X86_64_RELOC_SIGNED_1", Symbol, 1);
    SIGNED_2 = displacement("X86_64_RELOC_SIGNED_2", Symbol, 2);
    SIGNED_4 = displacement("X86_64_RELOC_SIGNED_4", Symbol, 4);
    GOT = displacement("X86_64_RELOC_GOT", Slot, 0);
    GOT_LOAD = displacement(GOT_LOAD_RELAXED.name, Slot, 0).relaxes_to(&GOT_LOAD_RELAXED, Some(&MOV_TO_LEA));
    GOT_LOAD_RELAXED = displacement("X86_64_RELOC_GOT_LOAD", Symbol, 0);
    TLV = displacement(TLV_RELAXED.name, Slot, 0).via(Via::ThreadLocal).relaxes_to(&TLV_RELAXED, Some(&MOV_TO_LEA));
    TLV_RELAXED = displacement("X86_64_RELOC_TLV", Symbol, 0);
}

/// The row for a record, if the combination is legal.
#[inline]
pub fn lookup(r_type: u8, r_length: u8, r_pcrel: bool) -> Option<&'static Kind> {
    Some(match (r_type, r_length, r_pcrel) {
        (r::X86_64_RELOC_UNSIGNED, 3, false) => &UNSIGNED64,
        (r::X86_64_RELOC_UNSIGNED, 2, false) => &UNSIGNED32,
        (r::X86_64_RELOC_SUBTRACTOR, 3, false) => &SUBTRACTOR64,
        (r::X86_64_RELOC_SUBTRACTOR, 2, false) => &SUBTRACTOR32,
        (r::X86_64_RELOC_BRANCH, 2, true) => &BRANCH,
        (r::X86_64_RELOC_BRANCH, 0, true) => &BRANCH8,
        (r::X86_64_RELOC_SIGNED, 2, true) => &SIGNED,
        (r::X86_64_RELOC_SIGNED_1, 2, true) => &SIGNED_1,
        (r::X86_64_RELOC_SIGNED_2, 2, true) => &SIGNED_2,
        (r::X86_64_RELOC_SIGNED_4, 2, true) => &SIGNED_4,
        (r::X86_64_RELOC_GOT, 2, true) => &GOT,
        (r::X86_64_RELOC_GOT_LOAD, 2, true) => &GOT_LOAD,
        (r::X86_64_RELOC_TLV, 2, true) => &TLV,
        _ => return None,
    })
}
