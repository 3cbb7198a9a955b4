//! The text that `-map` makes a linker write: lld's, ld64's and that of Apple's current linker.
//!
//! ```text
//! # Arch: arm64
//! # Object files:
//! [  1] obj/main.o
//! # Sections:
//! 0x100000688  0x00030218  __TEXT  __text
//! # Symbols:
//! 0x100000688  0x00000068  [  1] _main
//! # Dead Stripped Symbols:
//! ```
//!
//! Paths and names are bytes, since a linker copies them as they are.

use memchr::memmem;
use rayon::prelude::*;

use super::limits;
use crate::addr::Addr;
use crate::error::{Error, Result, bail, error};
use crate::text::without_bom;

/// About how much of the symbol list one thread takes at a time.
const CHUNK_SIZE: usize = 1 << 19;

pub struct LinkMap<'a> {
    pub arch: &'a [u8],
    /// The inputs, by the number that rows give them.
    pub files: Vec<&'a [u8]>,
    pub sections: Vec<MapSection<'a>>,
    /// The rows of the live atoms and symbols, except C strings. They are in order, in the parts that
    /// threads parsed.
    pub rows: Vec<Vec<Row<'a>>>,
    /// Whether the link dropped unused atoms. If not, every symbol has a row.
    pub dead_stripped: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MapSection<'a> {
    pub addr: Addr,
    pub size: u64,
    pub segment_name: &'a [u8],
    pub name: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub addr: Addr,
    /// The size is zero for an alias, and for a function that was folded into an equal one.
    pub size: u64,
    /// An index into [`LinkMap::files`].
    pub file: usize,
    pub name: &'a [u8],
}

impl<'a> LinkMap<'a> {
    pub fn parse(text: &'a [u8]) -> Result<Self> {
        limits::LINK_MAP.admit(text.len())?;
        let text = without_bom(text).trim_ascii_start();
        if !text.starts_with(b"# Path:") {
            bail!(Malformed, "not a link map in UTF-8: a linker's `-map` option writes one, starting with `# Path:`");
        }
        if !text.contains(&b'\n') && text.contains(&b'\r') {
            bail!(Malformed, "the map's lines end with carriage returns alone, and not as the linker wrote them");
        }
        let (head, rest) = split_at_heading(text, "# Object files:")?;
        let (files, rest) = split_at_heading(rest, "# Sections:")?;
        let (sections, rest) = split_at_heading(rest, "# Symbols:")?;
        if !text.ends_with(b"\n") {
            bail!(Malformed, "the map's last line has no end: it is truncated");
        }
        let damaged = |line| damaged_line(text, line);
        let file = |(index, line)| numbered(line).filter(|file| file.0 == index).ok_or_else(|| damaged(line));
        let files: Vec<_> = entries(files).enumerate().map(|entry| Ok(file(entry)?.1)).collect::<Result<_>>()?;
        let parts: Vec<_> = row_chunks(rest).into_par_iter().map(|chunk| Part::parse(chunk, files.len())).collect();
        let (mut rows, mut dead_stripped) = (Vec::new(), false);
        for part in parts {
            if !dead_stripped {
                let part = part.map_err(damaged)?;
                dead_stripped = part.is_last;
                rows.push(part.rows);
            }
        }
        Ok(Self {
            arch: lines(head).find_map(|line| line.strip_prefix(b"# Arch:")).unwrap_or_default().trim_ascii(),
            sections: entries(sections)
                .map(|line| section(line).ok_or_else(|| damaged(line)))
                .collect::<Result<_>>()?,
            rows,
            dead_stripped,
            files,
        })
    }
}

/// The text before the line that starts with `heading`, and the text from that line on.
fn split_at_heading<'a>(text: &'a [u8], heading: &str) -> Result<(&'a [u8], &'a [u8])> {
    let at = memmem::find(text, format!("\n{heading}").as_bytes());
    at.map(|at| text.split_at(at)).ok_or_else(|| error!(Malformed, "the map has no `{heading}`: truncated or damaged"))
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr::memchr_iter(b'\n', text).chain([text.len()]).map(move |end| {
        let line = &text[start..end];
        start = end + 1;
        line.trim_ascii()
    })
}

/// Whether a line is neither blank nor a heading.
fn is_entry(line: &[u8]) -> bool {
    line.first().is_some_and(|&first| first != b'#')
}

fn entries(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    lines(text).filter(|line| is_entry(line))
}

/// Cuts the symbol list into chunks, each of which starts at a row.
fn row_chunks(mut rest: &[u8]) -> Vec<&[u8]> {
    let mut chunks = Vec::new();
    while let Some(at) = rest.get(CHUNK_SIZE..).and_then(|tail| memmem::find(tail, b"\n0x")) {
        chunks.extend(rest.split_off(..CHUNK_SIZE + at));
    }
    chunks.push(rest);
    chunks
}

/// The rows of one chunk.
struct Part<'a> {
    rows: Vec<Row<'a>>,
    /// Whether the list of dead symbols starts in this chunk.
    is_last: bool,
}

impl<'a> Part<'a> {
    /// Parses one chunk. The error is the first line that is not a row.
    fn parse(text: &'a [u8], files: usize) -> Result<Self, &'a [u8]> {
        let mut rows = Vec::with_capacity(text.len().min(2 * CHUNK_SIZE) / 40);
        let mut in_string = false;
        for line in lines(text) {
            match row(line).filter(|row| row.file < files) {
                Some(row) => {
                    in_string = row.name.starts_with(b"literal string:");
                    rows.extend((!in_string).then_some(row));
                }
                None if line.starts_with(b"# Dead Stripped Symbols:") => return Ok(Self { rows, is_last: true }),
                // Some linkers leave the line breaks in a string as they are.
                None if in_string || !is_entry(line) => {}
                None => return Err(line),
            }
        }
        Ok(Self { rows, is_last: false })
    }
}

#[inline]
fn row(mut line: &[u8]) -> Option<Row<'_>> {
    let (addr, size) = address_and_size(&mut line)?;
    let (file, name) = numbered(line)?;
    Some(Row { addr, size, file, name })
}

fn section(mut line: &[u8]) -> Option<MapSection<'_>> {
    let (addr, size) = address_and_size(&mut line)?;
    let gap = memchr::memchr(b'\t', line).or_else(|| memchr::memchr(b' ', line))?;
    Some(MapSection { addr, size, segment_name: &line[..gap], name: line[gap..].trim_ascii_start() })
}

#[inline]
fn address_and_size(line: &mut &[u8]) -> Option<(Addr, u64)> {
    let (addr, size) = (hexadecimal(line)?, hexadecimal(line)?);
    addr.checked_add(size).map(|_| (Addr(addr), size))
}

/// Parses a line of the form `[ 12] text`.
#[inline]
fn numbered(line: &[u8]) -> Option<(usize, &[u8])> {
    let mut rest = line.strip_prefix(b"[")?.trim_ascii_start();
    let number = digits::<10>(&mut rest)?;
    Some((number as usize, rest.strip_prefix(b"]")?.trim_ascii_start()))
}

#[inline]
fn hexadecimal(line: &mut &[u8]) -> Option<u64> {
    *line = line.strip_prefix(b"0x")?;
    digits::<16>(line)
}

/// Takes a number, and the space after it, from the front of `line`.
#[inline]
fn digits<const RADIX: u8>(line: &mut &[u8]) -> Option<u64> {
    // A table is used because a branch between digits and letters would be mispredicted in most addresses.
    const VALUES: [u8; 256] = {
        let (mut values, mut byte) = ([u8::MAX; 256], 0);
        while byte < values.len() {
            if let Some(value) = (byte as u8 as char).to_digit(16) {
                values[byte] = value as u8;
            }
            byte += 1;
        }
        values
    };
    let digits = line.iter().take(16).map(|&byte| VALUES[usize::from(byte)]).take_while(|&digit| digit < RADIX);
    let (count, value) =
        digits.fold((0, 0), |(count, value), digit| (count + 1, value * u64::from(RADIX) + u64::from(digit)));
    *line = line[count..].trim_ascii_start();
    (count > 0).then_some(value)
}

/// The error for `line`, which must be a subslice of `text`.
fn damaged_line(text: &[u8], line: &[u8]) -> Error {
    let number = memchr::memchr_iter(b'\n', &text[..line.as_ptr().addr() - text.as_ptr().addr()]).count() + 1;
    error!(Malformed, "line {number} is damaged: {}", line[..line.len().min(80)].escape_ascii())
}
