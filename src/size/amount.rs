//! Sizes as people write them and read them.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::error::{Error, Result, error};

/// Each unit with its bytes. The names are in lower case, and lack any final `b` or `bytes`.
const UNITS: [(&str, u64); 7] =
    [("", 1), ("k", 1_000), ("m", 1_000_000), ("g", 1_000_000_000), ("ki", 1 << 10), ("mi", 1 << 20), ("gi", 1 << 30)];

/// A number of bytes. It parses from text such as `4096`, `100KB` or `1.5 MiB`, and shows as `1.57 MB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

/// How much something may grow. It parses as [`Bytes`] does, or from text such as `5%`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    /// By this many bytes.
    Bytes(u64),
    /// By this percentage of the old size.
    Percent(f64),
}

impl Growth {
    /// The bytes by which something of this size may grow.
    pub fn of(self, size: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (size as f64 * percent / 100.0) as u64,
        }
    }
}

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        bytes(text).map(Self).ok_or_else(|| error!(Malformed, "it is not a size; write one as 4096, 100KB or 1.5 MiB"))
    }
}

impl FromStr for Growth {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let growth = match text.trim().strip_suffix('%') {
            Some(percent) => number(percent).map(Self::Percent),
            None => bytes(text).map(Self::Bytes),
        };
        growth.ok_or_else(|| error!(Malformed, "it is not a size or a percentage; write one as 100KB, 1.5 MiB or 5%"))
    }
}

fn bytes(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = ["bytes", "byte", "b"].iter().find_map(|suffix| unit.strip_suffix(suffix)).unwrap_or(unit);
    let (_, scale) = UNITS.iter().find(|known| known.0 == unit)?;
    // A fraction of a byte is most likely a size whose unit was left out.
    let count = number(digits).filter(|count| *scale > 1 || count.fract() == 0.0)?;
    Some((count * *scale as f64).round() as u64)
}

/// Commas and underscores may group thousands. So `1,5` is refused, and not read as 15.
fn number(text: &str) -> Option<f64> {
    let text = text.trim();
    let text = text.strip_prefix('+').unwrap_or(text);
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_grouped_rightly = whole.split([',', '_']).skip(1).all(|group| group.len() == 3);
    let digits = format!("{}.{fraction}", whole.replace([',', '_'], ""));
    let is_plain = digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    digits.parse().ok().filter(|_| is_grouped_rightly && is_plain)
}

/// Three significant digits, in the decimal units that Finder and the App Store use.
impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, scale) = match self.0 {
            ..1_000 => return write!(f, "{} B", self.0),
            1_000..999_500 => ("KB", 1e3),
            999_500..999_500_000 => ("MB", 1e6),
            _ => ("GB", 1e9),
        };
        let count = self.0 as f64 / scale;
        let decimals = usize::from(count < 99.95) + usize::from(count < 9.995);
        write!(f, "{count:.decimals$} {unit}")
    }
}

/// A difference of sizes, with its sign.
pub(super) fn signed(bytes: i64) -> String {
    format!("{}{}", ["-", "", "+"][(bytes.signum() + 1) as usize], Bytes(bytes.unsigned_abs()))
}

pub(super) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// A number with commas between its thousands, as in `1,234,567`.
pub(super) fn grouped(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        for (text, bytes) in [
            ("0", 0),
            ("4096 bytes", 4096),
            ("100KB", 100_000),
            ("100k", 100_000),
            (" 1.5 MiB ", 1_572_864),
            (".5\u{a0}GB", 500_000_000),
            ("+1,250,000", 1_250_000),
            ("16_384B", 16_384),
        ] {
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes), "{text}");
        }
        assert_eq!("2.5 %".parse::<Growth>().unwrap().of(1000), 25);
        for text in ["", "MB", "%", "1.5", "1,5MB", "-1", "1e6", "inf", "1.2.3K", "5 TB", "5 %%", "1 000"] {
            assert!(text.parse::<Growth>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_show_three_digits() {
        let shown = [999, 1_000, 9_996, 99_950, 999_500, 5_185_968].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["999 B", "1.00 KB", "10.0 KB", "100 KB", "1.00 MB", "5.19 MB"]);
    }
}
