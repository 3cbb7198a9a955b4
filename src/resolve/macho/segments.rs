//! The standard segments, and which sections go in them.

pub const TEXT: &[u8] = b"__TEXT";
pub const DATA_CONST: &[u8] = b"__DATA_CONST";
pub const DATA: &[u8] = b"__DATA";

/// Whether a segment is writable. A custom segment is executable if it holds code, and otherwise writable.
pub fn is_writable(segment: &[u8], has_code: bool) -> bool {
    segment.starts_with(DATA) || segment != TEXT && !has_code
}

/// The segment that a section goes in. Data that only dyld writes moves to a segment that dyld then makes
/// read-only.
pub fn output_segment<'a>(segment: &'a [u8], name: &[u8]) -> &'a [u8] {
    let is_constant = matches!(name, b"__const" | b"__cfstring" | b"__got" | b"__mod_init_func" | b"__mod_term_func");
    if segment == DATA && is_constant { DATA_CONST } else { segment }
}
