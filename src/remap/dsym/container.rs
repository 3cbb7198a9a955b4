//! The Mach-O file around the DWARF.
//!
//! It lists its image's segments and sections without their bytes, apart from a copy of
//! `__eh_frame`. Its own content is a symbol table in `__LINKEDIT`, and `__DWARF`.

use goblin::mach::header::{Header64, SIZEOF_HEADER_64};
use goblin::mach::load_command::{LC_SYMTAB, LC_UUID, SIZEOF_SECTION_64, Section64, SegmentCommand64, SymtabCommand};
use goblin::mach::symbols::{N_SECT, SIZEOF_NLIST_64};
use scroll::{LE, Pread, Pwrite};

use super::DWARF_SEGMENT;
use super::added::AddedFunction;
use crate::emit::{EncodedSymbols, SymbolTable, blank_section, set_uuid};
use crate::error::{Result, bail};
use crate::read::{Image, Section, Segment, Symbol, Symbols};
use crate::remap::AddressMap;

const PAGE: usize = 0x1000;
/// dsymutil aligns no section to more.
const MAX_ALIGNMENT_BITS: u32 = 12;

/// The new symbol table and its strings. The old strings stay where they are.
pub(super) fn symbols(dsym: &Image<'_>, map: &AddressMap, added: &[AddedFunction]) -> Result<EncodedSymbols> {
    let old = Symbols::parse(dsym)?;
    let (mut entries, mut strings) = (Vec::with_capacity(old.entries.len() + added.len()), old.strings.to_vec());
    // Sentry names a frame after the first symbol at its address, which has to be the function whose DWARF stays.
    let is_folded = |symbol: &Symbol| symbol.addr().is_some_and(|addr| map.fold_of(addr).is_some());
    let (folded, kept): (Vec<_>, Vec<_>) = old.iter().filter(|symbol| !symbol.is_stab()).partition(is_folded);
    for symbol in kept.into_iter().chain(folded) {
        let value = symbol.addr().map_or(symbol.value, |addr| map.address(addr).0);
        entries.push(SymbolTable::encode(Symbol { value, ..symbol }));
    }
    let text = dsym.sections.iter().position(|section| section.range() == map.old_text());
    for AddedFunction { name, code } in added {
        let Some(section) = text.and_then(|index| u8::try_from(index + 1).ok()) else {
            bail!(Mismatch, "the dSYM does not list the image's __text");
        };
        let name_offset = strings.len() as u32;
        entries.push(SymbolTable::encode(Symbol { name_offset, kind: N_SECT, section, desc: 0, value: code.start.0 }));
        strings.extend_from_slice(name);
        strings.push(0);
    }
    Ok(EncodedSymbols { entries: entries.into_flattened(), strings })
}

/// Writes the whole file. `contents` has the new bytes of each section of `dsym`, but only those of `__DWARF` are
/// read. That segment gains the sections `added`.
pub(super) fn write(
    dsym: &Image<'_>,
    new: &Image<'_>,
    contents: &[&[u8]],
    added: &[([u8; 16], &[u8])],
    symbols: EncodedSymbols,
) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(dsym.data.len() + dsym.data.len() / 16);
    out.extend_from_slice(&dsym.data[..SIZEOF_HEADER_64 + dsym.header.sizeofcmds as usize]);
    let (Some(command), Some(uuid)) = (dsym.command(LC_UUID), new.uuid()) else {
        bail!(Mismatch, "the new image has no UUID");
    };
    set_uuid(&mut out, command.offset, uuid);

    let commands_end = out.len();
    let added_size = (added.len() * SIZEOF_SECTION_64) as u32;
    out.resize(commands_end + added_size as usize, 0);
    out.pwrite_with(Header64 { sizeofcmds: dsym.header.sizeofcmds + added_size, ..dsym.header }, 0, LE)?;

    // Readers expect the symbols first in the file, and `__DWARF` last in memory.
    let mut segments: Vec<_> = dsym.segments.iter().enumerate().collect();
    segments.sort_by_key(|(_, segment)| (segment.name != b"__LINKEDIT", segment.name == DWARF_SEGMENT));
    let mut memory_end = 0;
    for (index, segment) in segments {
        out.resize(out.len().next_multiple_of(PAGE), 0);
        let start = out.len();
        let mut header: SegmentCommand64 = out.pread_with(segment.header_offset, LE)?;
        let sections = dsym.sections.iter().zip(contents).filter(|(section, _)| section.segment == index);
        if segment.name == DWARF_SEGMENT {
            header.vmaddr = memory_end;
            if !added.is_empty() && segment.header_offset + header.cmdsize as usize != commands_end {
                bail!(Refused, "__DWARF needs another section, and is not the last load command");
            }
            (header.nsects, header.cmdsize) = (header.nsects + added.len() as u32, header.cmdsize + added_size);
            let old = sections.map(|(section, &content)| (section.header, section.header_offset, content));
            let new = added
                .iter()
                .zip((commands_end..).step_by(SIZEOF_SECTION_64))
                .map(|(&(sectname, content), at)| (blank_section(DWARF_SEGMENT, &sectname), at, content));
            for (section, at, content) in old.chain(new) {
                out.resize(out.len().next_multiple_of(1 << section.align.min(MAX_ALIGNMENT_BITS)), 0);
                let addr = header.vmaddr.wrapping_add((out.len() - start) as u64);
                place_section(&mut out, Section64 { addr, size: content.len() as u64, ..section }, at, content)?;
            }
        } else {
            let model = counterpart(new, segment)?;
            (header.vmaddr, header.vmsize) = (model.addr.0, model.size);
            sections.into_iter().try_for_each(|(section, _)| mirror_section(&mut out, section, new))?;
        }
        if segment.name == b"__LINKEDIT" {
            write_symbols(&mut out, dsym, &symbols)?;
        }
        header.filesize = (out.len() - start) as u64;
        header.fileoff = if header.filesize == 0 { 0 } else { start as u64 };
        if [DWARF_SEGMENT, b"__LINKEDIT"].contains(&segment.name) {
            header.vmsize = header.filesize.next_multiple_of(PAGE as u64);
        }
        memory_end = memory_end.max(header.vmaddr.saturating_add(header.vmsize));
        out.pwrite_with(header, segment.header_offset, LE)?;
    }
    if u32::try_from(out.len()).is_err() {
        bail!(Refused, "the dSYM would pass 4 GiB");
    }
    Ok(out)
}

fn counterpart<'i, 'a>(new: &'i Image<'a>, segment: &Segment<'_>) -> Result<&'i Segment<'a>> {
    match new.segments.iter().find(|other| other.name == segment.name) {
        Some(other) => Ok(other),
        None => bail!(Mismatch, "the image has no segment {}", segment.name.escape_ascii()),
    }
}

/// Gives a section the address and size of the image's, and its bytes too if it had a copy.
fn mirror_section(out: &mut Vec<u8>, section: &Section<'_>, new: &Image<'_>) -> Result<()> {
    let same_name = |other: &&Section| (other.segment_name, other.name) == (section.segment_name, section.name);
    let Some(model) = new.sections.iter().find(same_name) else {
        bail!(Mismatch, "the image has no section {}", section.full_name());
    };
    let header = Section64 { addr: model.addr.0, size: model.size, ..section.header };
    place_section(out, header, section.header_offset, if section.data.is_empty() { &[] } else { model.data })
}

/// Appends a section's content, and writes its header at the offset `at`.
fn place_section(out: &mut Vec<u8>, header: Section64, at: usize, content: &[u8]) -> Result<()> {
    let offset = if content.is_empty() { 0 } else { out.len() as u32 };
    out.pwrite_with(Section64 { offset, ..header }, at, LE)?;
    out.extend_from_slice(content);
    Ok(())
}

fn write_symbols(
    out: &mut Vec<u8>,
    dsym: &Image<'_>,
    EncodedSymbols { entries, strings }: &EncodedSymbols,
) -> Result<()> {
    let Some(command) = dsym.command(LC_SYMTAB) else { return Ok(()) };
    let table = SymtabCommand {
        symoff: out.len() as u32,
        nsyms: (entries.len() / SIZEOF_NLIST_64) as u32,
        stroff: (out.len() + entries.len()) as u32,
        strsize: strings.len() as u32,
        ..command.parse()?
    };
    out.pwrite_with(table, command.offset, LE)?;
    out.extend_from_slice(entries);
    out.extend_from_slice(strings);
    Ok(())
}
