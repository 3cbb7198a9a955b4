//! Variable-length numbers: seven bits to a byte, low bits first.

pub fn unsigned_size(value: u64) -> usize {
    (value | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub fn push_unsigned(out: &mut Vec<u8>, value: u64) {
    push_padded(out, value, 1);
}

/// Writes at least `width` bytes, so that a smaller value can fill the place of a larger one.
#[inline]
pub fn push_padded(out: &mut Vec<u8>, mut value: u64, width: usize) {
    for _ in 1..unsigned_size(value).max(width) {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn push_signed(out: &mut Vec<u8>, value: i64) {
    out.extend_from_slice(gimli::leb128::write::Leb128::signed(value).bytes());
}
