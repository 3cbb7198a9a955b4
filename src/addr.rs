//! Virtual addresses, kept apart from file offsets and sizes by their type.

use std::fmt;
use std::ops::{Add, Sub};

/// An address as the linker assigned it, before dyld's slide. Arithmetic wraps, as the
/// processor's does, so a damaged input cannot make it panic.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Addr(pub u64);

impl Addr {
    /// The start of the 4 KiB page that `adrp` gives for this address.
    pub const fn page(self) -> Self {
        Self(self.0 & !0xfff)
    }

    /// This address moved by a signed number of bytes.
    pub const fn offset(self, bytes: i64) -> Self {
        Self(self.0.wrapping_add_signed(bytes))
    }

    /// From hexadecimal digits, with or without `0x`.
    pub(crate) fn from_hex(text: &str) -> Option<Self> {
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
        u64::from_str_radix(digits, 16).ok().map(Self)
    }
}

impl Add<u64> for Addr {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl Sub for Addr {
    type Output = i64;

    fn sub(self, origin: Self) -> i64 {
        self.0.wrapping_sub(origin.0) as i64
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A hexadecimal string, since JSON numbers lose precision past 2^53.
impl serde::Serialize for Addr {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
