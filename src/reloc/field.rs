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
    /// Any value: the higher bits are dropped on purpose. Reads back as unsigned.
    Truncate,
}

/// How a value's sign is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// Two's complement.
    Plain,
    /// Thumb-2 `bl` and `b.w`: bits 23 and 22 are stored inverted unless the value is negative.
    Folded,
    /// The bits hold the magnitude, and this bit of the word is set unless the value is negative.
    UpBit(u32),
}

/// The encoding of a value in a word of `size` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub size: usize,
    pub bits: &'static [Bits],
    pub check: Check,
    /// The value must be a multiple of this.
    pub align: i64,
    sign: Sign,
    big_endian: bool,
    /// How many of a value's 64 bits lie above the highest that is stored.
    spare: u32,
    mask: u64,
}

/// Why a value cannot be stored in a field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Misfit {
    OutOfRange {
        value: i64,
        legal: RangeInclusive<i64>,
    },
    Misaligned {
        value: i64,
        align: i64,
    },
    /// The field does not lie wholly inside its section.
    Outside,
    /// The instruction at the place is not the one that the kind describes.
    Instruction {
        expected: &'static str,
    },
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfRange { value, legal } => {
                write!(f, "value {value} is out of range [{}, {}]", legal.start(), legal.end())
            }
            Self::Misaligned { value, align } => write!(f, "value {value} is not a multiple of {align}"),
            Self::Outside => f.write_str("the field runs past the end of its section"),
            Self::Instruction { expected } => write!(f, "the instruction is not {expected}"),
        }
    }
}

impl Field {
    /// A little-endian, two's-complement field.
    pub const fn new(size: usize, bits: &'static [Bits], check: Check, align: i64) -> Self {
        let (mut stored, mut mask, mut index) = (0u64, 0, 0);
        while index < bits.len() {
            stored |= bits[index].mask() << bits[index].from;
            mask |= bits[index].mask() << bits[index].to;
            index += 1;
        }
        let spare = stored.leading_zeros() % 64;
        Self { size, bits, check, align, sign: Sign::Plain, big_endian: false, spare, mask }
    }

    /// A whole word of 0, 1, 2, 4 or 8 bytes.
    pub const fn word(size: usize, check: Check) -> Self {
        let bits: &[Bits] = match size {
            0 => &[],
            1 => const { &[Bits::new(0, 8, 0)] },
            2 => const { &[Bits::new(0, 16, 0)] },
            4 => const { &[Bits::new(0, 32, 0)] },
            _ => const { &[Bits::new(0, 64, 0)] },
        };
        Self::new(size, bits, check, 1)
    }

    pub const fn with_sign(self, sign: Sign) -> Self {
        let up = if let Sign::UpBit(bit) = sign { 1 << bit } else { 0 };
        Self { sign, mask: self.mask | up, ..self }
    }

    pub const fn big_endian(self) -> Self {
        Self { big_endian: true, ..self }
    }

    /// The range of values that fit, ignoring alignment.
    #[inline]
    pub fn range(&self) -> RangeInclusive<i64> {
        let unsigned_max = (u64::MAX >> self.spare).min(i64::MAX as u64) as i64;
        match self.check {
            _ if matches!(self.sign, Sign::UpBit(_)) => -unsigned_max..=unsigned_max,
            Check::Signed => i64::MIN >> self.spare..=i64::MAX >> self.spare,
            Check::Unsigned => 0..=unsigned_max,
            Check::Either => i64::MIN >> self.spare..=unsigned_max,
            Check::Truncate => i64::MIN..=i64::MAX,
        }
    }

    /// The bits of the word that the field occupies.
    #[inline]
    pub fn mask(&self) -> u64 {
        self.mask
    }

    /// `word` with `value` in the field.
    #[inline(always)]
    pub fn encode(&self, word: u64, value: i64) -> Result<u64, Misfit> {
        let legal = self.range();
        if !legal.contains(&value) {
            return Err(Misfit::OutOfRange { value, legal });
        }
        if value & (self.align - 1) != 0 {
            return Err(Misfit::Misaligned { value, align: self.align });
        }
        let (value, up) = match self.sign {
            Sign::Plain => (value, 0),
            Sign::Folded => (fold(value), 0),
            Sign::UpBit(bit) => (value.abs(), u64::from(value >= 0) << bit),
        };
        let place = |word, bits: &Bits| word | (value as u64 >> bits.from & bits.mask()) << bits.to;
        Ok(self.bits.iter().fold(word & !self.mask | up, place))
    }

    /// The inverse of [`Field::encode`].
    #[inline]
    pub fn decode(&self, word: u64) -> i64 {
        let value = self.bits.iter().fold(0, |value, bits| value | (word >> bits.to & bits.mask()) << bits.from) as i64;
        match self.sign {
            Sign::Plain if self.check == Check::Signed => self.extend(value),
            Sign::Plain => value,
            Sign::Folded => fold(self.extend(value)),
            Sign::UpBit(bit) => value * if word >> bit & 1 == 1 { 1 } else { -1 },
        }
    }

    /// `value`, with the highest stored bit taken as its sign.
    #[inline]
    pub(super) fn extend(&self, value: i64) -> i64 {
        value << self.spare >> self.spare
    }

    /// The word at `offset` that holds the field.
    #[inline]
    pub fn load(&self, bytes: &[u8], offset: usize) -> Result<u64, Misfit> {
        let stored = bytes.get(offset..).and_then(|rest| rest.get(..self.size)).ok_or(Misfit::Outside)?;
        // The usual sizes are spelled out so that each is one load and not a call to `memcpy`.
        let word = match *stored {
            [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
            [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
            _ => stored.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        Ok(self.in_memory_order(word))
    }

    /// The inverse of [`Field::load`].
    #[inline]
    pub fn store(&self, bytes: &mut [u8], offset: usize, word: u64) -> Result<(), Misfit> {
        let stored = bytes.get_mut(offset..).and_then(|rest| rest.get_mut(..self.size)).ok_or(Misfit::Outside)?;
        let word = self.in_memory_order(word).to_le_bytes();
        match stored.len() {
            4 => stored.copy_from_slice(&word[..4]),
            8 => stored.copy_from_slice(&word),
            size => stored.copy_from_slice(&word[..size]),
        }
        Ok(())
    }

    #[inline]
    fn in_memory_order(&self, word: u64) -> u64 {
        if self.big_endian { word.swap_bytes() >> (64 - 8 * self.size) } else { word }
    }

    /// The value in the field at `offset`.
    #[inline]
    pub fn read(&self, bytes: &[u8], offset: usize) -> Result<i64, Misfit> {
        Ok(self.decode(self.load(bytes, offset)?))
    }

    /// Puts `value` in the field at `offset`. On failure nothing is written.
    #[inline(always)]
    pub fn write(&self, bytes: &mut [u8], offset: usize, value: i64) -> Result<(), Misfit> {
        let word = self.encode(self.load(bytes, offset)?, value)?;
        self.store(bytes, offset, word)
    }
}

/// Converts between a Thumb-2 branch's `I1`, `I2` and its `J1`, `J2`, in either direction.
#[inline]
fn fold(value: i64) -> i64 {
    if value < 0 { value } else { value ^ 0b11 << 22 }
}
