//! Where each address of a shrunk image went: the file that `--address-map` names.
//!
//! `shrink` hands a certificate to the checker, which trusts none of it, so a wrong one can only cause a rejection. A
//! certificate also translates the addresses of old profiles and crash reports. `docs/address-map.md` defines the
//! format.
//!
//! ```
//! use macho_opt::Addr;
//! use macho_opt::certificate::Certificate;
//!
//! let text = "macho-opt address map 1\nkept 0x1000 0x8 0x2000\ndeleted 0x1008 0x4 0x2008\nend\n";
//! let certificate = Certificate::parse(text.as_bytes())?;
//! assert_eq!(certificate.translate(Addr(0x1004)), Some(Addr(0x2004)));
//! # Ok::<(), macho_opt::Error>(())
//! ```

use std::fmt;
use std::ops::Range;
use std::path::Path;

use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};
use crate::preserve::Rewrite;
use crate::read::input::Input;
use crate::read::limits;
use crate::text::without_bom;

const MAGIC: &str = "macho-opt address map";
const VERSION: u32 = 1;

/// What became of each byte of one arm64 image.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Certificate {
    /// The UUIDs of the original and of the shrunk image, if they have any.
    pub(crate) uuids: Option<[u128; 2]>,
    /// The rows ascend by their old addresses, and do not overlap there.
    pub(crate) rows: Vec<Row>,
    /// The outlined bodies, in the shrunk image.
    pub(crate) bodies: Range<Addr>,
    /// The instructions that a linker or `optimize` had rewritten, as they were before. Ascending.
    pub(crate) restored: Vec<Rewrite>,
}

/// Bytes of the original that share a fate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub old: Addr,
    pub size: u64,
    pub new: Addr,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// The bytes are at `new`, in order. The last instruction may have become two.
    Kept,
    /// The instructions are gone, and `new` is what comes next.
    Deleted,
    /// The instructions run in an outlined body, which the code at `new` enters.
    Outlined,
    /// The bytes are a function that equals the one at the old address `survivor`. `new` is its thunk, or else
    /// the survivor's code.
    Folded { survivor: Addr },
}

impl Row {
    pub fn range(&self) -> Range<Addr> {
        self.old..self.old + self.size
    }

    /// Appends this row, or lengthens the last if this one only continues it.
    pub fn push_to(self, rows: &mut Vec<Self>) {
        let continues = |last: &Self| {
            let advance = if self.fate == Fate::Kept { last.size } else { 0 };
            let same = last.fate == self.fate && !matches!(self.fate, Fate::Folded { .. });
            same && last.range().end == self.old && last.new + advance == self.new
        };
        match rows.last_mut() {
            _ if self.size == 0 => {}
            Some(last) if continues(last) => last.size += self.size,
            _ => rows.push(self),
        }
    }
}

impl Certificate {
    /// Reads a certificate from a file.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&Input::open(path)?).in_file(path)
    }

    /// Reads what [`Display`](fmt::Display) writes.
    pub fn parse(text: &[u8]) -> Result<Self> {
        limits::LINK_MAP.admit(text.len())?;
        let text = String::from_utf8_lossy(without_bom(text));
        let lines = text.lines().map(str::trim).zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        match lines.next().and_then(|(line, _)| line.strip_prefix(MAGIC)?.trim().parse().ok()) {
            Some(VERSION) => {}
            Some(version) => bail!(Refused, "the address map has version {version}, and this program reads {VERSION}"),
            None => bail!(Malformed, "not an address map in UTF-8: `macho-opt shrink --address-map` writes one"),
        }
        let mut certificate = Self::default();
        let damaged = |number| error!(Malformed, "line {number} of the address map is damaged or out of order");
        while let Some((line, number)) = lines.next() {
            if line == "end" {
                return lines.next().map_or(Ok(certificate), |(_, number)| Err(damaged(number)));
            }
            certificate.add_line(line).ok_or_else(|| damaged(number))?;
        }
        bail!(Malformed, "the address map is truncated: its last line should be `end`")
    }

    /// Adds one line of the file. `None` if the line is damaged or out of order.
    fn add_line(&mut self, line: &str) -> Option<()> {
        let mut words = line.split_ascii_whitespace();
        let kind = words.next()?;
        let numbers = words.map(|word| u128::from_str_radix(word.strip_prefix("0x").unwrap_or(word), 16).ok());
        let numbers: Vec<_> = numbers.collect::<Option<_>>()?;
        let addr = |index: usize| u64::try_from(numbers[index]).ok().filter(|value| value >> 62 == 0).map(Addr);
        let fate = match (kind, numbers.len()) {
            ("uuids", 2) => return self.uuids.replace([numbers[0], numbers[1]]).is_none().then_some(()),
            ("bodies", 2) if self.bodies.is_empty() => {
                self.bodies = addr(0)?..addr(0)? + addr(1)?.0;
                return Some(());
            }
            ("restored", 2) => {
                let rewrite = Rewrite { place: addr(0)?, original: u32::try_from(numbers[1]).ok()? };
                let ascends = self.restored.last().is_none_or(|last| last.place < rewrite.place);
                return (ascends && rewrite.place.0.is_multiple_of(4)).then(|| self.restored.push(rewrite));
            }
            ("kept", 3) => Fate::Kept,
            ("deleted", 3) => Fate::Deleted,
            ("outlined", 3) => Fate::Outlined,
            ("folded", 4) => Fate::Folded { survivor: addr(3)? },
            _ => return None,
        };
        let row = Row { old: addr(0)?, size: addr(1)?.0, new: addr(2)?, fate };
        (row.size > 0 && self.rows.last().is_none_or(|last| last.range().end <= row.old)).then(|| self.rows.push(row))
    }

    /// The new address of an instruction or of data. A deleted instruction maps to the next one, and an outlined one
    /// to the branch to its body. Returns `None` for unwind tables and padding.
    pub fn translate(&self, old: Addr) -> Option<Addr> {
        let own = |row: &Row, old: Addr| row.new.offset(if row.fate == Fate::Kept { old - row.old } else { 0 });
        let row = self.row_at(old)?;
        let Fate::Folded { survivor } = row.fate else { return Some(own(row, old)) };
        let old = survivor.offset(old - row.old);
        self.row_at(old).map(|row| own(row, old))
    }

    pub(crate) fn row_at(&self, old: Addr) -> Option<&Row> {
        self.rows_from(old).first().filter(|row| row.old <= old)
    }

    /// The rows that end after an address.
    pub(crate) fn rows_from(&self, old: Addr) -> &[Row] {
        &self.rows[self.rows.partition_point(|row| row.range().end <= old)..]
    }
}

impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{MAGIC} {VERSION}")?;
        self.uuids.iter().try_for_each(|[old, new]| writeln!(f, "uuids {old:032X} {new:032X}"))?;
        if !self.bodies.is_empty() {
            writeln!(f, "bodies {} {:#x}", self.bodies.start, self.bodies.end - self.bodies.start)?;
        }
        for &Row { old, size, new, fate } in &self.rows {
            match fate {
                Fate::Kept => writeln!(f, "kept {old} {size:#x} {new}"),
                Fate::Deleted => writeln!(f, "deleted {old} {size:#x} {new}"),
                Fate::Outlined => writeln!(f, "outlined {old} {size:#x} {new}"),
                Fate::Folded { survivor } => writeln!(f, "folded {old} {size:#x} {new} {survivor}"),
            }?;
        }
        self.restored
            .iter()
            .try_for_each(|rewrite| writeln!(f, "restored {} {:#010x}", rewrite.place, rewrite.original))?;
        writeln!(f, "end")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    const TEXT: &str = "macho-opt address map 1
uuids 000102030405060708090A0B0C0D0E0F FF0102030405060708090A0B0C0D0E0F
bodies 0x2100 0x10
kept 0x1000 0x8 0x2000
deleted 0x1008 0x4 0x2008
outlined 0x100c 0xc 0x2008
kept 0x1018 0x4 0x200c
folded 0x1020 0x1c 0x2010 0x1000
kept 0x4000 0x7 0x3001
restored 0x1008 0x90000008
end
";

    fn parse(text: &str) -> Result<Certificate> {
        Certificate::parse(text.as_bytes())
    }

    #[test]
    fn writes_what_it_read() {
        assert_eq!(parse(TEXT).unwrap().to_string(), TEXT);
        assert_eq!(parse(&Certificate::default().to_string()).unwrap(), Certificate::default());
    }

    #[test]
    fn reads_it_as_an_editor_saves_it() {
        let edited =
            format!("\u{feff}\r\n# build 7\r\n{}", TEXT.replace('\n', " \r\n\r\n\t").replace(" 0x2", "\t 0x2"));
        assert_eq!(parse(&edited).unwrap(), parse(TEXT).unwrap());
        assert_eq!(parse(TEXT.trim_end()).unwrap(), parse(TEXT).unwrap());
    }

    #[test]
    fn translates_each_fate() {
        let certificate = parse(TEXT).unwrap();
        let moved = [(0x1004, 0x2004), (0x1008, 0x2008), (0x1014, 0x2008), (0x1038, 0x200c), (0x4006, 0x3007)];
        moved.into_iter().for_each(|(old, new)| assert_eq!(certificate.translate(Addr(old)), Some(Addr(new))));
        [0xfff, 0x101c, 0x4007].into_iter().for_each(|old| assert_eq!(certificate.translate(Addr(old)), None));
    }

    #[test]
    fn refuses_every_truncation() {
        (0..TEXT.trim_end().len()).for_each(|length| assert!(parse(&TEXT[..length]).is_err(), "{length}"));
    }

    #[test]
    fn names_the_line_that_is_damaged() {
        let cases = [
            ("kept 0x1018 0x4 0x200c", "kept 0x1018 0x4", 7),
            ("kept 0x1018 0x4 0x200c", "kept 0x1018 0x4 0x200c 0x0", 7),
            ("kept 0x1018", "moved 0x1018", 7),
            ("kept 0x1018", "kept 0x1014", 7),
            ("0x1018 0x4", "0x1018 0x0", 7),
            ("0x1018 0x4", "0x1018 -0x4", 7),
            ("0x1018 0x4", "0x1018 0xffffffffffffffff", 7),
            ("0x200c", "0x200g", 7),
            ("0x200c", "0x0x200c", 7),
            ("bodies 0x2100 0x10", "uuids 1 2", 3),
            ("kept 0x1000 0x8 0x2000", "bodies 0x2200 0x10", 4),
            ("restored 0x1008", "restored 0x1009", 10),
            ("0x90000008", "0x190000008", 10),
            ("end\n", "end\nkept 0x5000 0x4 0x5000\n", 12),
        ];
        for (good, bad, line) in cases {
            let error = parse(&TEXT.replacen(good, bad, 1)).expect_err(bad);
            assert!(
                error.kind() == ErrorKind::Malformed && error.to_string().contains(&format!("line {line} ")),
                "{error}"
            );
        }
    }

    #[test]
    fn tells_another_version_from_another_format() {
        let newer = parse(&TEXT.replacen("map 1", "map 2", 1)).unwrap_err();
        assert!(newer.kind() == ErrorKind::Refused && newer.to_string().contains("version 2"));
        let utf16: Vec<_> = TEXT.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for other in [&b""[..], b"# Path: a.out\n[  0] linker synthesized\n", &utf16] {
            assert!(Certificate::parse(other).unwrap_err().to_string().contains("not an address map in UTF-8"));
        }
    }
}
