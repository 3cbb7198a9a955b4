//! Tests of what kind of instruction a word is. They have no branch to mispredict, so scans over
//! all the code can use them.

use super::{Flow, Insn, NOP, Reg, RegSet, bits};

#[inline]
pub const fn is_adrp(word: u32) -> bool {
    word & 0x9f00_0000 == 0x9000_0000 // adrp xd, page
}

/// Whether a word is `tbz` or `tbnz`.
#[inline]
pub const fn is_bit_test(word: u32) -> bool {
    word & 0x7e00_0000 == 0x3600_0000
}

/// Whether a word is `udf`. Zero padding and small positive numbers decode as that too.
#[inline]
pub const fn is_udf(word: u32) -> bool {
    word >> 16 == 0
}

/// Whether a word is a negative number of at most 20 bits, as the entries of a jump table often are.
#[inline]
pub const fn is_small_negative(word: u32) -> bool {
    word >> 20 == 0xfff
}

/// Whether a word is what linkers and assemblers put between functions.
#[inline]
pub fn is_padding(word: u32) -> bool {
    word == 0 || word == NOP
}

/// Whether a word is a small signed number, as in the jump tables that Apple's compiler leaves in `__text`.
/// The only instruction that looks like one is `udf`.
#[inline]
pub fn is_table_entry(word: u32) -> bool {
    (-0x10_0000..0x10_0000).contains(&(word as i32))
}

/// Whether two words are the `b.eq` and the `brk` with which `-fsanitize=kcfi` guards an indirect call. The code
/// before them compares the word before the callee with the hash of its type.
pub const fn ends_type_check([branch, trap]: [u32; 2]) -> bool {
    branch == 0x5400_0040 && trap & 0xffff_801f == 0xd430_0000
}

/// Whether a word is in no group of the base instruction set, or is a small negative number.
#[inline]
pub const fn is_unallocated(word: u32) -> bool {
    (bits(word, 27, 2) == 0) & !is_udf(word) | is_small_negative(word)
}

/// Whether a word is in the group of SVE, of SME, or of Advanced SIMD and floating point. Nearly every new
/// extension adds to these, and none of their instructions branches or refers to an address.
pub const fn is_vector_extension(word: u32) -> bool {
    bits(word, 25, 4) == 0b0010 || bits(word, 25, 3) == 0b111 || word & 0x9e00_0000 == 0x8000_0000
}

/// Whether an integer instruction works on `x` registers, and not on `w` registers.
#[inline]
pub const fn is_64_bit(word: u32) -> bool {
    word >> 31 == 1
}

/// `add xd, xn, xm`, with `xm` shifted or extended in any way.
#[inline]
pub const fn is_plain_sum(word: u32) -> bool {
    word >> 24 == 0x8b
}

/// As [`is_plain_sum`], or the `sub`, `adds` or `subs` of the same form.
#[inline]
pub const fn is_sum_or_difference(word: u32) -> bool {
    word & 0x9f00_0000 == 0x8b00_0000
}

/// `ldrsw xt, [xn, ...]`, with any offset or index.
#[inline]
pub const fn loads_signed_word(word: u32) -> bool {
    word & 0xfec0_0000 == 0xb880_0000
}

/// `ldrsw xe, [xt, xi, lsl #2]`, with any kind of index.
#[inline]
pub const fn loads_table_word(word: u32) -> bool {
    word & 0xffe0_1c00 == 0xb8a0_1800
}

/// `ldxr`, `stxr` and their relatives. Adding a branch between such a load and its store may make the store
/// fail for ever.
#[inline]
pub const fn is_exclusive(word: u32) -> bool {
    word & 0x3f80_0000 == 0x0800_0000
}

/// Any load, store or prefetch, a literal one included.
#[inline]
pub const fn accesses_memory(word: u32) -> bool {
    word & 0x0a00_0000 == 0x0800_0000
}

/// A store of one register or of a pair, in any addressing mode.
pub const fn is_plain_store(word: u32) -> bool {
    let is_pair = word & 0x3a40_0000 == 0x2800_0000;
    let is_single = word & 0x3ac0_0000 == 0x3800_0000 || word & 0x3e40_0000 == 0x3c00_0000;
    let is_atomic = word & 0x3b20_0c00 == 0x3820_0000;
    is_pair || is_single && !is_atomic
}

/// Whether `word` has `reg` as the base of an access, adds a constant to it, or copies it.
#[inline]
pub const fn uses_as_address(word: u32, reg: Reg) -> bool {
    let adds_constant = word & 0x9f00_0000 == 0x9100_0000; // add or sub xd, xn, #imm
    let is_move = word & 0xffe0_ffe0 == 0xaa00_03e0; // mov xd, xm
    (Reg::rn(word).0 == reg.0) & (accesses_memory(word) | adds_constant) | (Reg::rm(word).0 == reg.0) & is_move
}

/// Whether `word` may build an address, use one that is in `regs`, or replace one of them.
#[inline]
pub fn may_concern_addresses(word: u32, regs: RegSet) -> bool {
    let field = |low: u32| 1u32 << bits(word, low, 5);
    let all_if = |condition: bool| u32::from(condition).wrapping_neg();
    // Pairs, exclusives and `mov` matter through their other two register fields too. Other classes only
    // read those.
    let has_more = (word & 0x1a00_0000 == 0x0800_0000) | (word >> 24 == 0xaa);
    let named = field(0) | field(5) | (field(10) | field(16)) & all_if(has_more);
    let named = named & all_if(!Flow::is_call(word)) | RegSet::of(Reg::LR).bits() & all_if(Flow::in_branch_group(word));
    (named & regs.bits() != 0) | Insn::refers_by_pc(word)
}
