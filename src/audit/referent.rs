//! Names for what code refers to: a symbol, a constant by its content, or a slot by what fills it.

use goblin::mach::constants::{
    S_4BYTE_LITERALS, S_8BYTE_LITERALS, S_16BYTE_LITERALS, S_CSTRING_LITERALS, S_LAZY_SYMBOL_POINTERS,
    S_NON_LAZY_SYMBOL_POINTERS, S_SYMBOL_STUBS, S_THREAD_LOCAL_VARIABLE_POINTERS,
};

use super::names::{Naming, Table};
use crate::addr::Addr;
use crate::read::runtime::Fixups;
use crate::read::{Image, Section, Symbols, indirect_symbols};

/// How many bytes of a string are shown.
const STRING_LIMIT: usize = 60;
/// The offset in a constant `CFString` of the pointer to its characters.
const CFSTRING_CHARACTERS: u64 = 16;

pub struct Namer<'a> {
    pub image: &'a Image<'a>,
    pub fixups: &'a Fixups<'a>,
    pub names: &'a Table<'a>,
}

/// Whether a section is a GOT or the like.
pub fn holds_slots(section: &Section<'_>) -> bool {
    matches!(section.kind(), S_NON_LAZY_SYMBOL_POINTERS | S_LAZY_SYMBOL_POINTERS | S_THREAD_LOCAL_VARIABLE_POINTERS)
}

impl Namer<'_> {
    /// Names an address. `width` is the size of the load from that address, if it is known.
    pub fn name(&self, addr: Addr, width: Option<u8>) -> String {
        let through_pointer = self.image.section_at(addr).and_then(|section| match section.name {
            _ if holds_slots(section) => Some(format!("GOT({})", self.pointee(addr)?)),
            b"__objc_selrefs" | b"__objc_classrefs" | b"__objc_superrefs" | b"__objc_protorefs" => {
                Some(format!("pointer({})", self.pointee(addr)?))
            }
            b"__cfstring" => Some(format!("@{}", self.pointee(addr + CFSTRING_CHARACTERS)?)),
            _ => None,
        });
        through_pointer.unwrap_or_else(|| self.direct(addr, width))
    }

    /// The name of what dyld stores in a slot.
    fn pointee(&self, slot: Addr) -> Option<String> {
        match self.fixups.binds_at(slot) {
            [bind, ..] => Some(self.names.naming.name(bind.import.name).into_owned()),
            [] => Some(self.direct(self.fixups.rebase_at(slot)?.target, None)),
        }
    }

    /// Names the address itself, without following a pointer there.
    fn direct(&self, addr: Addr, width: Option<u8>) -> String {
        let Some(section) = self.image.section_at(addr) else {
            return if addr == self.image.base() { "<header>" } else { "<outside any section>" }.into();
        };
        let bytes = section.data.get((addr - section.addr) as usize..).unwrap_or_default();
        if section.kind() == S_CSTRING_LITERALS {
            return string(bytes);
        }
        let symbol = self.names.covering(addr).filter(|name| name.addr >= section.addr);
        // In other sections compilers put private data between the symbols, and the linker drops its labels.
        // There, an address that follows a symbol need not lie inside it.
        let all_is_named =
            self.names.has_locals && (section.is_code() || section.is_zerofill() || section.name == b"__data");
        match symbol {
            Some(name) if name.addr == addr => name.text.to_string(),
            Some(name) if all_is_named => format!("{}+{:#x}", name.text, addr - name.addr),
            _ => self.stub(section, addr).or_else(|| literal(section, bytes, width)).unwrap_or_else(|| match symbol {
                Some(name) if self.names.naming == Naming::Exact => {
                    format!("<{}, {:#x} past {}>", section.full_name(), addr - name.addr, name.text)
                }
                _ => format!("<{}>", section.full_name()),
            }),
        }
    }

    fn stub(&self, section: &Section<'_>, addr: Addr) -> Option<String> {
        let size = (section.kind() == S_SYMBOL_STUBS).then_some(section.header.reserved2 as usize)?;
        let index = section.header.reserved1 as usize + ((addr - section.addr) as usize).checked_div(size)?;
        let symbols = Symbols::parse(self.image).ok()?;
        let symbol = symbols.get(u32::from_le_bytes(*indirect_symbols(self.image).ok()?.get(index)?) as usize)?;
        Some(format!("stub({})", self.names.naming.name(symbols.name(&symbol))))
    }
}

fn string(bytes: &[u8]) -> String {
    let bytes = &bytes[..bytes.len().min(STRING_LIMIT + 1)];
    let length = memchr::memchr(0, bytes).unwrap_or(bytes.len());
    format!(
        "\"{}\"{}",
        bytes[..length.min(STRING_LIMIT)].escape_ascii(),
        if length > STRING_LIMIT { "..." } else { "" }
    )
}

/// Linkers merge the literal sections into others, where only the load tells a constant's size.
fn literal(section: &Section<'_>, bytes: &[u8], width: Option<u8>) -> Option<String> {
    let width = match section.kind() {
        S_4BYTE_LITERALS => 4,
        S_8BYTE_LITERALS => 8,
        S_16BYTE_LITERALS => 16,
        _ => width.filter(|_| section.segment_name == b"__TEXT")?.into(),
    };
    let value = bytes.get(..width)?.iter().rfold(0u128, |value, &byte| value << 8 | u128::from(byte));
    Some(format!("literal(0x{value:0digits$x})", digits = width * 2))
}
