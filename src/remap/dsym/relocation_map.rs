//! A dSYM's `Relocations` file, by which `dsymutil` merges a library's DWARF into an app's.
//!
//! It is YAML with one relocation on each line. Their offsets stay valid, as no entry of
//! `__debug_info` moves. Only the address and size of each one's symbol change.

use std::ops::Range;

use memchr::memmem;

use super::moved_ranges;
use crate::addr::Addr;
use crate::remap::AddressMap;

pub fn rewrite_relocation_map(text: &[u8], map: &AddressMap) -> Vec<u8> {
    let (mut out, mut rest) = (Vec::with_capacity(text.len()), text);
    while let Some((addr_place, addr)) = number_after(rest, b"symBinAddr:")
        && let Some((size_place, size)) = number_after(&rest[addr_place.end..], b"symSize:")
    {
        let (before, after) = (&rest[..addr_place.start], &rest[addr_place.end..]);
        let moved = moved_ranges(map, Addr(addr)..Addr(addr) + size).next();
        let size = moved.map_or(0, |range| range.end - range.start);
        let [addr, size] = [map.address(Addr(addr)).0, size as u64].map(|number| format!("{number:X}"));
        out.extend([before, addr.as_bytes(), &after[..size_place.start], size.as_bytes()].concat());
        rest = &after[size_place.end..];
    }
    out.extend_from_slice(rest);
    out
}

/// The first hexadecimal number after `key`, and where its digits are.
fn number_after(text: &[u8], key: &[u8]) -> Option<(Range<usize>, u64)> {
    let key = memmem::find(text, key)?;
    let start = key + memmem::find(&text[key..], b"0x")? + 2;
    let digits = start..start + text[start..].iter().take_while(|byte| byte.is_ascii_hexdigit()).count();
    let number = u64::from_str_radix(str::from_utf8(&text[digits.clone()]).ok()?, 16).ok()?;
    Some((digits, number))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remap::MapBuilder;

    #[test]
    fn each_symbol_gets_its_new_address_and_size() {
        let mut builder = MapBuilder::new(Addr(0x100)..Addr(0x120));
        builder.delete(4);
        builder.keep(28);
        let line = |addr, size| format!("  - {{ offset: 0x26, symName: _f, symBinAddr: {addr},\n symSize: {size} }}\n");
        let old = line("0x100", "0x10") + &line("0x110", "0x10");
        let new = rewrite_relocation_map(old.as_bytes(), &builder.finish(Addr(0x100), 0));
        assert_eq!(String::from_utf8(new).unwrap(), line("0x100", "0xC") + &line("0x10C", "0x10"));
    }
}
