//! The integer instructions that set and test small constants, and the flags between them.

use super::{Effects, Insn, Reg, bits, is_64_bit, is_bit_test};

/// An operation on the registers that [`Reg::rd`], [`Reg::rn`] and [`Reg::rm`] give, of either width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integer {
    /// `movz`, `movn`.
    Constant(u64),
    /// `movk`, which leaves the `kept` bits of its register as they are.
    Insert {
        kept: u64,
        number: u64,
    },
    /// `orr` or `mov` of registers, with no shift.
    Or,
    /// `and` or `tst` with one run of ones.
    And(u64),
    /// `add` of a constant, to anything but `sp`.
    Add(u64),
    /// `sub` or `cmp` of a constant or, without one, of an unshifted register.
    Subtract(Option<u64>),
    /// `ccmp`, with a constant or a register.
    CompareIf {
        number: Option<u64>,
        otherwise: Flags,
    },
    /// `csel` or `csinc`.
    Select {
        increments: bool,
    },
    Other,
}

impl Integer {
    pub fn decode(word: u32) -> Self {
        let shift = 16 * bits(word, 21, 2);
        let half = u64::from(bits(word, 5, 16)) << shift;
        let immediate = u64::from(bits(word, 10, 12)) << (12 * bits(word, 22, 1));
        let from_sp = Reg::rn(word) == Reg::SP_OR_ZR;
        match bits(word, 23, 8) {
            0xa5 => Self::Constant(half),                                    // movz
            0x25 => Self::Constant(!half),                                   // movn
            0xe5 => Self::Insert { kept: !(0xffff << shift), number: half }, // movk
            0x24 | 0xe4 => run_of_ones(word).map_or(Self::Other, Self::And), // and, ands
            0x22 if !from_sp => Self::Add(immediate),                        // add
            0xa2 | 0xe2 if !from_sp => Self::Subtract(Some(immediate)),      // sub, subs
            _ if word & 0x7fe0_fc00 == 0x2a00_0000 => Self::Or,              // orr rd, rn, rm
            _ if word & 0x5fe0_fc00 == 0x4b00_0000 => Self::Subtract(None),  // sub or subs rd, rn, rm
            // csel, csinc
            _ if word & 0x7fe0_0800 == 0x1a80_0000 => Self::Select { increments: bits(word, 10, 1) == 1 },
            // ccmp
            _ if word & 0x7fe0_0410 == 0x7a40_0000 => Self::CompareIf {
                number: (bits(word, 11, 1) == 1).then(|| bits(word, 16, 5).into()),
                otherwise: Flags(bits(word, 0, 4)),
            },
            _ => Self::Other,
        }
    }
}

/// The immediate of a logical instruction, if it is one run of ones in a whole register.
fn run_of_ones(word: u32) -> Option<u64> {
    let (rotation, ones) = (bits(word, 16, 6), bits(word, 10, 6) + 1);
    match bits(word, 22, 1) {
        1 => Some((u64::MAX >> (64 - ones)).rotate_right(rotation)),
        _ => (ones < 32).then(|| (u32::MAX >> (32 - ones)).rotate_right(rotation).into()),
    }
}

/// The bits of the registers that an integer instruction works on.
pub fn width_mask(word: u32) -> u64 {
    if is_64_bit(word) { u64::MAX } else { u32::MAX.into() }
}

/// NZCV, with V as the lowest bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flags(u32);

impl Flags {
    /// What a logical instruction sets. `width` is its [`width_mask`].
    pub fn of_result(result: u64, width: u64) -> Self {
        Self(u32::from(result > width >> 1) << 3 | u32::from(result == 0) << 2)
    }

    /// What `cmp left, right` sets.
    pub fn of_difference(left: u64, right: u64, width: u64) -> Self {
        let result = left.wrapping_sub(right) & width;
        let overflows = (left ^ right) & (left ^ result) > width >> 1;
        Self(Self::of_result(result, width).0 | u32::from(left >= right) << 1 | u32::from(overflows))
    }
}

/// Whether `word` may set the flags. It errs towards true for the groups of instructions that are not modelled.
pub fn may_set_flags(word: u32) -> bool {
    let is_arithmetic = word & 0x1f00_0000 == 0x1100_0000 || word & 0x1f00_0000 == 0x0b00_0000; // add, sub
    let is_logical = word & 0x1f80_0000 == 0x1200_0000 || word & 0x1f00_0000 == 0x0a00_0000; // and, orr, eor
    let is_move_or_select = word & 0x1f80_0000 == 0x1280_0000 || word & 0x1fe0_0000 == 0x1a80_0000; // movz, csel
    match word >> 29 & 3 {
        operation if is_arithmetic => operation & 1 == 1,
        operation if is_logical => operation == 3,
        _ => !is_move_or_select && !Insn::is_adr_or_adrp(word) && Effects::memory_base(word).is_none(),
    }
}

/// A condition code, such as `eq`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition(u32);

impl Condition {
    /// The condition of a `csel`, a `ccmp` or one of their relatives.
    pub fn of(word: u32) -> Self {
        Self(bits(word, 12, 4))
    }

    pub fn opposite(self) -> Self {
        Self(self.0 ^ 1)
    }

    pub fn holds(self, flags: Flags) -> bool {
        let [n, z, c, v] = [8, 4, 2, 1].map(|bit| flags.0 & bit != 0);
        let even = [z, c, n, v, c && !z, n == v, n == v && !z, true][self.0 as usize >> 1];
        even != (self.0 & 1 == 1 && self.0 != 15)
    }
}

/// What decides whether a conditional branch is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// `b.cond`.
    Flags(Condition),
    /// `cbz`, `cbnz`, `tbz`, `tbnz`.
    Bits { reg: Reg, mask: u64, if_any_set: bool },
}

impl Test {
    /// `word` must be a [`Flow::Branch`](super::Flow::Branch).
    pub fn of_branch(word: u32) -> Self {
        if word >> 24 == 0x54 {
            return Self::Flags(Condition(bits(word, 0, 4))); // b.cond
        }
        let mask = if is_bit_test(word) { 1 << (bits(word, 31, 1) << 5 | bits(word, 19, 5)) } else { width_mask(word) };
        Self::Bits { reg: Reg::rd(word), mask, if_any_set: bits(word, 24, 1) == 1 }
    }
}
