//! How a value is stored in the bytes at a place, and how it is read back.

use std::fmt;
use std::ops::RangeInclusive;

/// A run of a value's bits and where it goes: `value[from + len - 1 : from]` is stored at
/// `word[to + len - 1 : to]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    pub from: u32,
    pub len: u32,
    pub to: u32,
}

impl Bits {
    pub const fn new(from: u32, len: u32, to: u32) -> Self {
        Self { from, len, to }
    }

    const fn mask(self) -> u64 {
        u64::MAX >> (64 - self.len)
    }
}

/// Which values a field accepts, given that it stores bits up to `n - 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// `-2^(n-1) <= value < 2^(n-1)`.
    Signed,
    /// `0 <= value < 2^n`.
    Unsigned,
    /// `-2^(n-1) <= value < 2^n`; reads back as unsigned.
    Either,
    /// Any: the higher bits are dropped on purpose. Reads back as unsigned.
    Truncate,
}

/// The encoding of a value in a little-endian word of `size` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub size: usize,
    pub bits: &'static [Bits],
    pub check: Check,
    /// The value must be a multiple of this.
    pub align: i64,
}

/// Why a value cannot be stored in a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Misfit {
    OutOfRange { value: i64, legal: RangeInclusive<i64> },
    Misaligned { value: i64, align: i64 },
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfRange { value, legal } => {
                write!(f, "value {value} is out of range [{}, {}]", legal.start(), legal.end())
            }
            Self::Misaligned { value, align } => write!(f, "value {value} is not a multiple of {align}"),
        }
    }
}

impl Field {
    /// One more than the highest bit of the value that is stored.
    #[inline]
    fn width(&self) -> u32 {
        self.bits.iter().map(|bits| bits.from + bits.len).max().unwrap_or(64)
    }

    /// The values that fit, alignment aside.
    #[inline]
    pub fn range(&self) -> RangeInclusive<i64> {
        let spare = 64 - self.width();
        let unsigned_max = (u64::MAX >> spare).min(i64::MAX as u64) as i64;
        match self.check {
            Check::Signed => i64::MIN >> spare..=i64::MAX >> spare,
            Check::Unsigned => 0..=unsigned_max,
            Check::Either => i64::MIN >> spare..=unsigned_max,
            Check::Truncate => i64::MIN..=i64::MAX,
        }
    }

    /// The bits of the word that the field occupies.
    #[inline]
    pub fn mask(&self) -> u64 {
        self.bits.iter().fold(0, |mask, bits| mask | bits.mask() << bits.to)
    }

    /// `word` with `value` in the field.
    #[inline]
    pub fn encode(&self, word: u64, value: i64) -> Result<u64, Misfit> {
        let legal = self.range();
        if !legal.contains(&value) {
            return Err(Misfit::OutOfRange { value, legal });
        }
        if value & (self.align - 1) != 0 {
            return Err(Misfit::Misaligned { value, align: self.align });
        }
        let place = |word, bits: &Bits| word | (value as u64 >> bits.from & bits.mask()) << bits.to;
        Ok(self.bits.iter().fold(word & !self.mask(), place))
    }

    /// The inverse of [`Field::encode`].
    #[inline]
    pub fn decode(&self, word: u64) -> i64 {
        let value = self.bits.iter().fold(0, |value, bits| value | (word >> bits.to & bits.mask()) << bits.from) as i64;
        let spare = if self.check == Check::Signed { 64 - self.width() } else { 0 };
        value << spare >> spare
    }
}
