//! The rows for arm64 Mach-O.
//!
//! Two records only modify the next one, so they have no row of their own: `ARM64_RELOC_ADDEND`
//! gives its `A` (see [`explicit_addend`]), and `ARM64_RELOC_SUBTRACTOR` gives the `X` of a pair.

use goblin::mach::relocation as r;

use super::Origin::{Named, OwnPage, Page, Place, Zero};
use super::Target::{Slot, Symbol};
use super::kind::Rewrite;
use super::{Bits, Check, Field, Kind, Operands, Target, Via, arm64};

const QUAD: Field = Field::word(8, Check::Truncate);
const SIGNED32: Field = Field::word(4, Check::Signed);

/// `ldr xt, [xn, #slot]` becomes `add xt, xn, #referent`.
static LDR_TO_ADD: Rewrite = Rewrite {
    opcode: Field::new(4, &[Bits::new(0, 10, 22)], Check::Unsigned, 1),
    back: 0,
    from: 0xf940_0000 >> 22,
    to: 0x9100_0000 >> 22,
    expected: "a 64-bit ldr",
};

const fn page(name: &'static str, target: Target) -> Kind {
    Kind::new(name, target, Page, arm64::PAGE21)
}

const fn low(name: &'static str, target: Target, scale: usize) -> Kind {
    Kind::new(name, target, OwnPage, arm64::SCALED12[scale])
}

/// A page-offset row at each scale.
const fn scales(row: Kind) -> [Kind; 5] {
    let (mut rows, mut scale) = ([row; 5], 0);
    while scale < rows.len() {
        rows[scale].field = arm64::SCALED12[scale];
        scale += 1;
    }
    rows
}

rows! {
    UNSIGNED64 = Kind::new("ARM64_RELOC_UNSIGNED", Symbol, Zero, QUAD).implicit(0);
    UNSIGNED32 = Kind::new(UNSIGNED64.name, Symbol, Zero, Field::word(4, Check::Either)).implicit(0);
    /// The pointer in a thread-local descriptor, which holds an offset into the threads' template.
    THREAD_OFFSET = Kind::new(UNSIGNED64.name, Symbol, Named("TLS"), QUAD).implicit(0);
    SUBTRACTOR64 = Kind::new("ARM64_RELOC_SUBTRACTOR", Symbol, Named("X"), QUAD).implicit(0);
    SUBTRACTOR32 = Kind::new(SUBTRACTOR64.name, Symbol, Named("X"), SIGNED32).implicit(0);
    BRANCH26 = Kind::new("ARM64_RELOC_BRANCH26", Symbol, Place(0), arm64::BRANCH26).via(Via::Branch);
    PAGE21 = page("ARM64_RELOC_PAGE21", Symbol);
    POINTER_TO_GOT32 = Kind::new("ARM64_RELOC_POINTER_TO_GOT", Slot, Place(0), SIGNED32);
    POINTER_TO_GOT64 = Kind::new(POINTER_TO_GOT32.name, Slot, Zero, QUAD);
    GOT_LOAD_PAGE21 = page(GOT_PAGE_RELAXED.name, Slot).relaxes_to(&GOT_PAGE_RELAXED, None);
    GOT_PAGE_RELAXED = page("ARM64_RELOC_GOT_LOAD_PAGE21", Symbol);
    GOT_PAGEOFF_RELAXED = low("ARM64_RELOC_GOT_LOAD_PAGEOFF12", Symbol, 0);
    TLVP_LOAD_PAGE21 = page(TLVP_PAGE_RELAXED.name, Slot).via(Via::ThreadLocal).relaxes_to(&TLVP_PAGE_RELAXED, None);
    TLVP_PAGE_RELAXED = page("ARM64_RELOC_TLVP_LOAD_PAGE21", Symbol);
    TLVP_PAGEOFF_RELAXED = low("ARM64_RELOC_TLVP_LOAD_PAGEOFF12", Symbol, 0);
}

/// The rows of a page offset, indexed by the instruction's scale. The next two tables are indexed likewise.
pub static PAGEOFF12: [Kind; 5] = scales(low("ARM64_RELOC_PAGEOFF12", Symbol, 0));
pub static GOT_LOAD_PAGEOFF12: [Kind; 5] =
    scales(low(GOT_PAGEOFF_RELAXED.name, Slot, 0).relaxes_to(&GOT_PAGEOFF_RELAXED, Some(&LDR_TO_ADD)));
pub static TLVP_LOAD_PAGEOFF12: [Kind; 5] = scales(
    low(TLVP_PAGEOFF_RELAXED.name, Slot, 0).via(Via::ThreadLocal).relaxes_to(&TLVP_PAGEOFF_RELAXED, Some(&LDR_TO_ADD)),
);

/// The row for a record, if the combination is legal. `at` is the object's bytes from the place on.
#[inline]
pub fn lookup(r_type: u8, r_length: u8, r_pcrel: bool, at: &[u8]) -> Option<&'static Kind> {
    let scaled = |rows: &'static [Kind; 5]| Some(&rows[scale(u32::from_le_bytes(*at.first_chunk()?))]);
    match (r_type, r_length, r_pcrel) {
        (r::ARM64_RELOC_UNSIGNED, 3, false) => Some(&UNSIGNED64),
        (r::ARM64_RELOC_UNSIGNED, 2, false) => Some(&UNSIGNED32),
        (r::ARM64_RELOC_SUBTRACTOR, 3, false) => Some(&SUBTRACTOR64),
        (r::ARM64_RELOC_SUBTRACTOR, 2, false) => Some(&SUBTRACTOR32),
        (r::ARM64_RELOC_BRANCH26, 2, true) => Some(&BRANCH26),
        (r::ARM64_RELOC_PAGE21, 2, true) => Some(&PAGE21),
        (r::ARM64_RELOC_PAGEOFF12, 2, false) => scaled(&PAGEOFF12),
        (r::ARM64_RELOC_GOT_LOAD_PAGE21, 2, true) => Some(&GOT_LOAD_PAGE21),
        (r::ARM64_RELOC_GOT_LOAD_PAGEOFF12, 2, false) => scaled(&GOT_LOAD_PAGEOFF12),
        (r::ARM64_RELOC_POINTER_TO_GOT, 2, true) => Some(&POINTER_TO_GOT32),
        (r::ARM64_RELOC_POINTER_TO_GOT, 3, false) => Some(&POINTER_TO_GOT64),
        (r::ARM64_RELOC_TLVP_LOAD_PAGE21, 2, true) => Some(&TLVP_LOAD_PAGE21),
        (r::ARM64_RELOC_TLVP_LOAD_PAGEOFF12, 2, false) => scaled(&TLVP_LOAD_PAGEOFF12),
        _ => None,
    }
}

/// Looks up and applies the row of a `BRANCH26`, `PAGE21` or `PAGEOFF12` record, and returns the row if the value fits.
/// Naming each row lets the compiler specialise its encoding.
#[inline(always)]
pub fn apply_common(r_type: u8, instruction: &mut [u8; 4], operands: &Operands) -> Option<&'static Kind> {
    match r_type {
        r::ARM64_RELOC_BRANCH26 => BRANCH26.apply(instruction, 0, operands).ok().map(|_| &BRANCH26),
        r::ARM64_RELOC_PAGE21 => PAGE21.apply(instruction, 0, operands).ok().map(|_| &PAGE21),
        _ => {
            let row = &PAGEOFF12[scale(u32::from_le_bytes(*instruction))];
            row.apply(instruction, 0, operands).ok().map(|_| row)
        }
    }
}

/// The addend in an `ARM64_RELOC_ADDEND` record: its `r_symbolnum`, read as a signed 24-bit number.
#[inline]
pub const fn explicit_addend(r_symbolnum: u32) -> i64 {
    ((r_symbolnum << 8) as i32 >> 8) as i64
}

/// The scale of an instruction's offset. A load, store or prefetch counts in units of `2^scale` bytes, and
/// an `add` in bytes.
#[inline]
const fn scale(word: u32) -> usize {
    match word {
        _ if word & 0x3b00_0000 != 0x3900_0000 => 0,
        _ if word & 0xc480_0000 == 0x0480_0000 => 4, // ldr qt, str qt
        _ => (word >> 30) as usize,
    }
}
