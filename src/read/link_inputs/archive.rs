//! Static libraries, in the BSD and GNU forms of `ar`.
//!
//! goblin's reader is not used: it needs every name to be UTF-8, and builds a map of all symbols first.
//! Link maps need members by position and by the bytes of their names.

use crate::error::{Context, Result, bail, error};
use crate::read::image::bytes_at;

const MAGIC: &[u8] = b"!<arch>\n";
const THIN_MAGIC: &[u8] = b"!<thin>\n";
const HEADER_SIZE: u64 = 60;

/// One file in an archive. Several may share a name.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub name: &'a [u8],
    pub data: &'a [u8],
}

pub fn is_archive(data: &[u8]) -> bool {
    data.starts_with(MAGIC) || data.starts_with(THIN_MAGIC)
}

/// The members in order, without the symbol index and the table of names.
pub fn members(data: &[u8]) -> Result<Vec<Member<'_>>> {
    if data.starts_with(THIN_MAGIC) {
        bail!(Refused, "thin archives are not supported: make the archive without `T`");
    }
    if !data.starts_with(MAGIC) {
        bail!(Malformed, "not an archive");
    }
    let (mut members, mut long_names) = (Vec::new(), &[][..]);
    let mut offset = MAGIC.len() as u64;
    while offset < data.len() as u64 {
        let place = move || format!("the member at offset {offset}");
        let stored = stored_member(data, offset).context(place)?;
        offset += HEADER_SIZE + (stored.data.len() as u64).next_multiple_of(2);
        match stored.name {
            b"//" => long_names = stored.data,
            b"/" | b"/SYM64/" => {}
            _ => members.push(with_full_name(stored, long_names).context(place)?),
        }
    }
    members.retain(|member| !member.name.starts_with(b"__.SYMDEF"));
    Ok(members)
}

fn stored_member(data: &[u8], offset: u64) -> Result<Member<'_>> {
    let header = bytes_at(data, offset, HEADER_SIZE, "its header")?;
    if !header.ends_with(b"`\n") {
        bail!(Malformed, "its header is damaged");
    }
    Ok(Member {
        name: header[..16].trim_ascii_end(),
        data: bytes_at(data, offset + HEADER_SIZE, decimal(&header[48..58])?, "its content")?,
    })
}

/// Resolves a long name, which comes before the content (BSD, `#1/LENGTH`) or lies in a table (GNU, `/OFFSET`).
fn with_full_name<'a>(stored: Member<'a>, long_names: &'a [u8]) -> Result<Member<'a>> {
    let damaged = || error!(Malformed, "its name is damaged");
    let until = |end, text: &'a [u8]| &text[..memchr::memchr(end, text).unwrap_or(text.len())];
    if let Some(length) = stored.name.strip_prefix(b"#1/") {
        let (name, data) = stored.data.split_at_checked(decimal(length)? as usize).ok_or_else(damaged)?;
        return Ok(Member { name: until(0, name), data });
    }
    let name = match stored.name.strip_prefix(b"/") {
        Some(start) => until(b'\n', long_names.get(decimal(start)? as usize..).ok_or_else(damaged)?),
        None => stored.name,
    };
    Ok(Member { name: name.strip_suffix(b"/").unwrap_or(name), ..stored })
}

fn decimal(field: &[u8]) -> Result<u64> {
    let number = str::from_utf8(field.trim_ascii()).ok().and_then(|text| text.parse().ok());
    number.ok_or_else(|| error!(Malformed, "its header holds `{}` where a number belongs", field.escape_ascii()))
}
