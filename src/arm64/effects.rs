//! Which general registers an instruction reads and writes.
//!
//! The model errs in one direction only. `reads` and `clobbers` may hold too much, and `writes` too little.
//! So a word that the model does not know reads and clobbers everything, and writes nothing.
//!
//! An unallocated word inside a known class is treated like the rest of its class: it traps, so any answer
//! is safe. The classes are those of the Arm manual's chapter "A64 instruction set encoding".

use super::{Reg, RegSet, bits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Effects {
    /// The registers whose values the instruction may use.
    pub reads: RegSet,
    /// The registers that the instruction is sure to overwrite whole.
    pub writes: RegSet,
    /// The registers that the instruction may change, including `writes`.
    pub clobbers: RegSet,
}

const NONE: RegSet = RegSet::NONE;

#[inline]
const fn known(reads: RegSet, writes: RegSet) -> Effects {
    Effects { reads, writes, clobbers: writes }
}

/// The register in the five bits from `low`.
#[inline]
const fn reg(word: u32, low: u32) -> RegSet {
    RegSet::of(Reg::at(word, low))
}

#[inline]
const fn only_if(condition: bool, set: RegSet) -> RegSet {
    if condition { set } else { NONE }
}

#[inline]
const fn bit(word: u32, index: u32) -> bool {
    bits(word, index, 1) == 1
}

impl Effects {
    /// The effects of a word that the model lacks.
    pub const UNKNOWN: Self = Self { reads: RegSet::ALL, writes: NONE, clobbers: RegSet::ALL };

    /// The effects of the instruction itself; for a call, not those of the callee.
    #[inline]
    pub fn of(word: u32) -> Self {
        match bits(word, 25, 4) {
            0b1000 | 0b1001 => with_immediate(word),
            0b1010 | 0b1011 => branch_or_system(word),
            0b0100 | 0b0110 | 0b1100 | 0b1110 => load_or_store(word),
            0b0101 | 0b1101 => with_registers(word),
            0b0111 | 0b1111 => floating_point_or_vector(word),
            _ if word >> 16 == 0 => known(NONE, NONE), // udf
            _ => Self::UNKNOWN,                        // SVE, SME, AMX
        }
    }

    /// The base register, if `word` reads or writes memory through one.
    #[inline]
    pub fn memory_base(word: u32) -> Option<Reg> {
        (super::accesses_memory(word) && !super::Insn::is_literal(word)).then(|| Reg::at(word, 5))
    }
}

#[inline]
fn with_immediate(word: u32) -> Effects {
    let (rd, rn) = (reg(word, 0), reg(word, 5));
    match bits(word, 23, 3) {
        0b000 | 0b001 => known(NONE, rd),                                // adr, adrp
        0b010..=0b100 => known(rn, rd),                                  // add, sub, min, max, logical
        0b101 => known(only_if(bits(word, 29, 2) == 0b11, rd), rd),      // movk keeps other bits
        0b110 => known(rn | only_if(bits(word, 29, 2) == 0b01, rd), rd), // so does bfm
        _ if bits(word, 29, 2) == 0 => known(rn | reg(word, 16), rd),    // extr
        _ => Effects::UNKNOWN,
    }
}

#[inline]
fn with_registers(word: u32) -> Effects {
    let (rd, rn, rm) = (reg(word, 0), reg(word, 5), reg(word, 16));
    if !bit(word, 28) {
        return known(rn | rm, rd); // logical, add, sub
    }
    match bits(word, 21, 4) {
        0b0000 if bits(word, 10, 6) == 0 => known(rn | rm, rd), // adc, sbc
        0b0010 => known(rn | only_if(!bit(word, 11), rm), NONE), // ccmp, ccmn
        0b0100 => known(rn | rm, rd),                           // csel and relatives
        0b0110 if !bit(word, 30) => known(rn | rm, rd),         // div, shifts, crc32
        0b0110 if bits(word, 16, 5) == 0 => known(rn, rd),      // rev, clz
        0b1000..=0b1111 => known(rn | rm | reg(word, 10), rd),  // madd and relatives
        _ => Effects::UNKNOWN,
    }
}

#[inline]
fn branch_or_system(word: u32) -> Effects {
    const LR: RegSet = RegSet::of(Reg::LR);
    let (rt, rn) = (reg(word, 0), reg(word, 5));
    match word >> 24 {
        0x14..=0x17 | 0x54 => known(NONE, NONE),                 // b, b.cond
        0x94..=0x97 => known(NONE, LR),                          // bl
        0x34..=0x37 | 0xb4..=0xb7 => known(rt, NONE),            // cbz, tbz
        0xd4 if bits(word, 21, 3) == 0b001 => known(NONE, NONE), // brk
        0xd5 => system(word),
        0xd6 => match word & 0xffff_fc1f {
            0xd61f_0000 | 0xd65f_0000 => known(rn, NONE), // br, ret
            0xd63f_0000 => known(rn, LR),                 // blr
            _ => Effects::UNKNOWN,
        },
        _ => Effects::UNKNOWN,
    }
}

fn system(word: u32) -> Effects {
    const LR: RegSet = RegSet::of(Reg::LR);
    let rt = reg(word, 0);
    if word & 0xffff_f01f == 0xd503_201f {
        return match bits(word, 5, 7) {
            0..=6 | 20 | 32 | 34 | 36 | 38 => known(NONE, NONE), // nop, yield, waits, csdb, bti
            7 | 24..=31 => Effects { reads: LR, writes: NONE, clobbers: LR }, // xpaclri, paciasp, autiasp
            _ => Effects::UNKNOWN,
        };
    }
    match word >> 20 {
        0xd50 if word & 0xffff_f01f == 0xd503_301f => known(NONE, NONE), // barriers
        0xd50 if bit(word, 19) => known(rt, NONE),                       // dc, ic
        0xd51 => known(rt, NONE),                                        // msr
        0xd53 => known(NONE, rt),                                        // mrs
        _ => Effects::UNKNOWN,
    }
}

#[inline]
fn load_or_store(word: u32) -> Effects {
    let (rn, vector) = (reg(word, 5), bit(word, 26));
    let rt = only_if(!vector, reg(word, 0));
    let transfer = |load: bool, data: RegSet, index: RegSet, writeback: bool| {
        known(rn | index | only_if(!load, data), only_if(load, data) | only_if(writeback, rn))
    };
    let single = |index: RegSet, writeback: bool| {
        let prefetch = word & 0xc480_0000 == 0xc080_0000;
        transfer(bits(word, 22, 2) != 0, only_if(!prefetch, rt), index, writeback)
    };
    match bits(word, 28, 2) {
        0b11 if bit(word, 24) => single(NONE, false),
        0b11 if !bit(word, 21) => single(NONE, bit(word, 10)),
        0b11 if bits(word, 10, 2) == 0b10 && word & 0xc480_0018 != 0xc080_0018 => single(reg(word, 16), false),
        0b11 if bits(word, 10, 2) == 0 && !vector => match bits(word, 12, 4) {
            0..=8 => known(rn | reg(word, 16), rt), // ldadd and relatives, swp
            12 => known(rn, rt),                    // ldapr
            _ => Effects::UNKNOWN,
        },
        0b10 => transfer(bit(word, 22), rt | only_if(!vector, reg(word, 10)), NONE, bit(word, 23)), // ldp, stp
        0b01 if !bit(word, 24) => known(NONE, only_if(word >> 30 != 0b11, rt)),                     // literal
        0b01 if word & 0x0420_0c00 == 0 => single(NONE, false),                                     // ldapur, stlur
        0b00 if vector && !bit(word, 31) => {
            let post_index = bit(word, 23); // ld1, st1 and relatives
            transfer(false, NONE, only_if(post_index, reg(word, 16)), post_index)
        }
        0b00 if !vector && !bit(word, 24) => exclusive_or_ordered(word),
        _ => Effects::UNKNOWN,
    }
}

fn exclusive_or_ordered(word: u32) -> Effects {
    let (rt, rn, rs) = (reg(word, 0), reg(word, 5), reg(word, 16));
    let (ordered, load, pair) = (bit(word, 23), bit(word, 22), bit(word, 21));
    if pair && (ordered || !bit(word, 31)) {
        // cas, and casp, which also takes the register after each one named.
        let widen = |set: RegSet| set | only_if(!ordered, RegSet::from_bits(set.bits() << 1));
        return Effects { reads: rn | widen(rs) | widen(rt), writes: NONE, clobbers: widen(rs) };
    }
    let data = rt | only_if(pair, reg(word, 10));
    if load { known(rn, data) } else { known(rn | data, only_if(!ordered, rs)) }
}

#[inline]
fn floating_point_or_vector(word: u32) -> Effects {
    let (to_general, from_general) = (known(NONE, reg(word, 0)), known(reg(word, 5), NONE));
    let to_or_from_integer = word & 0x5f20_fc00 == 0x1e20_0000;
    let to_or_from_fixed_point = word & 0x5f20_0000 == 0x1e00_0000;
    if to_or_from_integer || to_or_from_fixed_point {
        return match (bits(word, 19, 2), bits(word, 16, 3)) {
            (0b00, 0b010 | 0b011) | (0b00 | 0b01, 0b111) => from_general, // scvtf, ucvtf, fmov
            (0b10, 0b110) => Effects::UNKNOWN,                            // fcvtzs into a floating-point register
            (_, 0b000 | 0b001 | 0b110) | (0b00, 0b100 | 0b101) => to_general, // fcvt*, fmov
            _ => Effects::UNKNOWN,
        };
    }
    if word & 0xbfe0_8400 == 0x0e00_0400 {
        return match bits(word, 11, 4) {
            0b0001 | 0b0011 => from_general, // dup, ins
            0b0101 | 0b0111 => to_general,   // smov, umov
            _ => known(NONE, NONE),
        };
    }
    known(NONE, NONE)
}
