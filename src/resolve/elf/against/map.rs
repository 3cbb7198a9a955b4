//! The link map that `ld.lld -Map` writes.
//!
//! After four columns of numbers, a line's indent says whether it names an output section, an input
//! section or a symbol.

use foldhash::HashSet;
use memchr::memmem;

use crate::addr::Addr;
use crate::error::{Result, bail, error};
use crate::read::limits;
use crate::text::without_bom;

const INDENT: usize = 8;

#[derive(Default)]
pub(super) struct Map<'a> {
    pub outputs: Vec<Row<'a>>,
    pub inputs: Vec<InputRow<'a>>,
    /// Where an input section, a function or a veneer starts.
    pub starts: HashSet<Addr>,
}

#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub name: &'a [u8],
    /// The address or, in a section that is not loaded, the offset.
    pub addr: Addr,
    pub size: u64,
    pub align: u64,
}

pub(super) struct InputRow<'a> {
    /// A path, `path(member)`, or `None` for what the linker made.
    pub file: Option<&'a [u8]>,
    pub section: Row<'a>,
    /// An index into [`Map::outputs`].
    pub output: usize,
}

impl<'a> Map<'a> {
    pub fn parse(text: &'a [u8]) -> Result<Self> {
        limits::LINK_MAP.admit(text.len())?;
        let text = without_bom(text);
        let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        let mut lines = (1..).zip(lines).filter(|(_, line)| !line.is_empty());
        if !lines.next().is_some_and(|(_, line)| line.starts_with(b"VMA") && line.ends_with(b"Symbol")) {
            bail!(Refused, "not a link map as `ld.lld -Map` writes it, in UTF-8");
        }
        let mut map = Self::default();
        for (number, line) in lines {
            map.add(line).ok_or_else(|| error!(Malformed, "line {number} is not a row of an ld.lld map"))?;
        }
        Ok(map)
    }

    fn add(&mut self, mut line: &'a [u8]) -> Option<()> {
        let mut column = |radix| {
            let rest = line.trim_ascii_start();
            let digits;
            (digits, line) = rest.split_at(memchr::memchr(b' ', rest).unwrap_or(rest.len()));
            u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok().map(u64::from)
        };
        let (addr, _, size, align) = (Addr(column(16)?), column(16)?, column(16)?, column(10)?);
        let row = Row { name: line.trim_ascii_start(), addr, size, align };
        match (line.len() - row.name.len()) / INDENT {
            // A linker script's assignment.
            _ if memmem::find(row.name, b" = ").is_some() && !row.name.ends_with(b")") => {}
            0 if !row.name.is_empty() => self.outputs.push(row),
            1 if let Some(colon) = memmem::rfind(row.name, b":(") => {
                let file = Some(&row.name[..colon]).filter(|&file| file != b"<internal>");
                let section = Row { name: row.name[colon + 2..].strip_suffix(b")")?, ..row };
                self.inputs.push(InputRow { file, section, output: self.outputs.len().checked_sub(1)? });
                if file.is_some() {
                    self.starts.insert(addr);
                }
            }
            // `$a`, `$t` and `$d` only say what sort of bytes follow.
            2 if !row.name.starts_with(b"$") => drop(self.starts.insert(Addr(addr.0 & !1))),
            _ => {}
        }
        Some(())
    }
}
