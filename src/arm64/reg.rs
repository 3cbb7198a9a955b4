//! General registers and sets of them.

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};

/// A register number. 31 is `sp` or `xzr`, as the instruction decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Reg(pub u8);

impl Reg {
    pub const LR: Self = Self(30);
    pub const SP_OR_ZR: Self = Self(31);

    /// The register that the five bits of `word` from `low` name.
    #[inline]
    pub(super) const fn at(word: u32, low: u32) -> Self {
        Self(super::bits(word, low, 5) as u8)
    }

    /// The register in the field `Rd` of `word`, which a load or store calls `Rt`.
    #[inline]
    pub const fn rd(word: u32) -> Self {
        Self::at(word, 0)
    }

    /// The register in the field `Rn`: the first operand, or the base of an access.
    #[inline]
    pub const fn rn(word: u32) -> Self {
        Self::at(word, 5)
    }

    /// The register in the field `Rm`: the second operand, or the index of an access.
    #[inline]
    pub const fn rm(word: u32) -> Self {
        Self::at(word, 16)
    }

    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize & 31
    }
}

impl fmt::Display for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "x{}", self.0)
    }
}

impl fmt::Debug for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A set of `x0` to `x30`. It never holds register 31.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RegSet(u32);

impl RegSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u32::MAX >> 1);

    #[inline]
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits & Self::ALL.0)
    }

    #[inline]
    pub const fn bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub const fn of(reg: Reg) -> Self {
        Self::from_bits(1 << reg.index())
    }

    /// `x<first>` to `x<last>`, both included.
    pub const fn span(first: u8, last: u8) -> Self {
        Self::from_bits(u32::MAX << first & u32::MAX >> (31 - last))
    }

    #[inline]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub const fn with(self, reg: Reg) -> Self {
        self.union(Self::of(reg))
    }

    #[inline]
    pub const fn contains(self, reg: Reg) -> bool {
        self.intersects(Self::of(reg))
    }

    #[inline]
    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Reg> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let lowest = (rest != 0).then(|| Reg(rest.trailing_zeros() as u8));
            rest &= rest.wrapping_sub(1);
            lowest
        })
    }
}

impl BitOr for RegSet {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl BitOrAssign for RegSet {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for RegSet {
    type Output = Self;

    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for RegSet {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Debug for RegSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}
