//! The *debug object*: a dSYM's DWARF, in the form of one object that its image could have been linked from.
//!
//! A debug map can only say where a function starts, so the objects of the link cannot describe a
//! function that lost instructions. This object takes their place. Its sections and symbols have
//! the image's own addresses, so `dsymutil` and lldb move everything by zero. `dsymutil` keeps only
//! the functions and variables whose addresses have relocations, so each gets one.

use gimli::constants::*;
use gimli::{AttributeValue, Dwarf, Reader as _, SectionId, UnitHeader};
use goblin::mach::constants::{S_ATTR_DEBUG, S_ATTR_PURE_INSTRUCTIONS, S_ZEROFILL};
use goblin::mach::header::{Header64, MH_OBJECT, MH_SUBSECTIONS_VIA_SYMBOLS, SIZEOF_HEADER_64};
use goblin::mach::load_command::*;
use goblin::mach::symbols::N_SECT;
use rayon::prelude::*;
use scroll::{LE, Pwrite};

use super::{DWARF_SEGMENT, check_encoding, expression, has_name, section_data};
use crate::addr::Addr;
use crate::emit::{EncodedSymbols, SymbolTable};
use crate::error::{Result, bail};
use crate::read::{DebugMap, Image, Section, Symbol};
use crate::remap::{Reader, reader};

/// `r_length` for eight bytes, in an `ARM64_RELOC_UNSIGNED` that names a section.
const POINTER_RELOCATION: u32 = 3 << 25;

/// An address that a DWARF section holds, and that needs a relocation.
#[derive(Clone)]
struct AddressField {
    offset: usize,
    addr: Addr,
}

/// The object that the debug map of `image` names, given the DWARF file of its dSYM.
pub fn debug_object(dsym: &Image<'_>, image: &Image<'_>) -> Result<Vec<u8>> {
    // Swift's modules reach the next dSYM by their own entries in the debug map.
    let is_dwarf = |section: &&Section| section.segment_name == DWARF_SEGMENT && section.name != b"__swift_ast";
    let dwarf: Vec<_> = dsym.sections.iter().filter(is_dwarf).collect();
    let platform = image.command(LC_BUILD_VERSION).map(|command| command.bytes);
    let section_count = image.sections.len() + dwarf.len();
    let segment_size = SIZEOF_SEGMENT_COMMAND_64 + section_count * SIZEOF_SECTION_64;
    let symtab_at = SIZEOF_HEADER_64 + segment_size;
    let mut out = [&vec![0; symtab_at + SIZEOF_SYMTAB_COMMAND], platform.unwrap_or_default()].concat();
    let start = out.len();

    let mut headers: Vec<_> = image.sections.iter().map(|section| append_stand_in(&mut out, section)).collect();
    let memory_end = image.sections.iter().map(|section| section.range().end.0).max().unwrap_or(0);
    for section in &dwarf {
        let (addr, offset) = (memory_end.saturating_add((out.len() - start) as u64), out.len() as u32);
        headers.push(Section64 { addr, offset, align: 0, reloff: 0, nreloc: 0, flags: S_ATTR_DEBUG, ..section.header });
        out.extend_from_slice(section.data);
    }
    let filesize = (out.len() - start) as u64;
    out.resize(out.len().next_multiple_of(8), 0);
    for (id, fields) in
        [(SectionId::DebugInfo, addresses_in_entries(dsym)?), (SectionId::DebugAddr, addresses_in_tables(dsym)?)]
    {
        let Some(index) = dwarf.iter().position(|section| has_name(section, id)) else { continue };
        let first = out.len();
        for AddressField { offset, addr } in fields {
            if let Some(target) = image.sections.iter().position(|section| section.range().contains(&addr)) {
                out.extend(
                    [offset as u32, POINTER_RELOCATION | (target as u32 + 1)].map(u32::to_le_bytes).as_flattened(),
                );
            }
        }
        let header = &mut headers[image.sections.len() + index];
        (header.reloff, header.nreloc) = (first as u32, ((out.len() - first) / 8) as u32);
    }
    let symtab = append_symbols(&mut out, image)?;
    if i32::try_from(out.len()).is_err() {
        bail!(Refused, "its DWARF passes 2 GiB, which is more than one object can hold");
    }

    let header = Header64 {
        filetype: MH_OBJECT,
        ncmds: 2 + u32::from(platform.is_some()),
        sizeofcmds: (start - SIZEOF_HEADER_64) as u32,
        flags: MH_SUBSECTIONS_VIA_SYMBOLS,
        ..image.header
    };
    let segment = SegmentCommand64 {
        cmd: LC_SEGMENT_64,
        cmdsize: segment_size as u32,
        segname: [0; 16],
        vmaddr: 0,
        vmsize: memory_end.saturating_add(filesize),
        fileoff: start as u64,
        filesize,
        maxprot: 7,
        initprot: 7,
        nsects: section_count as u32,
        flags: 0,
    };
    let at = &mut 0;
    out.gwrite_with(header, at, LE)?;
    out.gwrite_with(segment, at, LE)?;
    headers.into_iter().try_for_each(|header| out.gwrite_with(header, at, LE).map(drop))?;
    out.gwrite_with(symtab, at, LE)?;
    Ok(out)
}

/// The header that stands for a section of the image, under a name that says only whether it is code or data. lldb
/// recognises code by the section's flags, and then needs its bytes, so those are appended to `out`.
fn append_stand_in(out: &mut Vec<u8>, section: &Section<'_>) -> Section64 {
    let (name, flags, offset) = if section.is_code() {
        out.extend_from_slice(section.data);
        (b"__text", S_ATTR_PURE_INSTRUCTIONS, (out.len() - section.data.len()) as u32)
    } else {
        (b"__data", S_ZEROFILL, 0)
    };
    let mut sectname = [0; 16];
    sectname[..name.len()].copy_from_slice(name);
    Section64 { sectname, offset, reloff: 0, nreloc: 0, flags, reserved1: 0, reserved2: 0, ..section.header }
}

fn append_symbols(out: &mut Vec<u8>, image: &Image<'_>) -> Result<SymtabCommand> {
    let entries = DebugMap::parse(image)?.entries;
    let mut table = SymbolTable::with_capacity(entries.len(), entries.iter().map(|entry| entry.name.len()).sum());
    for entry in &entries {
        table.push(
            &entry.name,
            Symbol { name_offset: 0, kind: N_SECT, section: entry.section, desc: 0, value: entry.addr.0 },
        );
    }
    let nsyms = table.count();
    let EncodedSymbols { entries: symbols, strings } = table.finish();
    let (symoff, stroff) = (out.len() as u32, (out.len() + symbols.len()) as u32);
    out.extend(symbols);
    out.extend_from_slice(&strings);
    Ok(SymtabCommand { symoff, nsyms, stroff, strsize: strings.len() as u32, ..SymtabCommand::new() })
}

/// The addresses of functions, labels and variables in `__debug_info`.
fn addresses_in_entries(dsym: &Image<'_>) -> Result<Vec<AddressField>> {
    let dwarf = Dwarf::load(|id| gimli::Result::Ok(reader(section_data(dsym, id))))?;
    let headers: Vec<_> = dwarf.units().collect::<Result<_, _>>()?;
    let in_unit = |header: &UnitHeader<Reader<'_>>| -> Result<_> {
        check_encoding(header.encoding())?;
        let (abbreviations, mut fields) = (header.abbreviations(&dwarf.debug_abbrev)?, Vec::new());
        let mut entries = header.entries_raw(&abbreviations, None)?;
        while !entries.is_empty() {
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            let is_code = [DW_TAG_subprogram, DW_TAG_label].contains(&abbreviation.tag());
            for &specification in abbreviation.attributes() {
                let attribute = entries.read_attribute(specification)?;
                let end = header.offset().0 + entries.next_offset().0;
                match attribute.value() {
                    AttributeValue::Addr(addr) if is_code => {
                        fields.push(AddressField { offset: end - 8, addr: Addr(addr) })
                    }
                    AttributeValue::Exprloc(location) => {
                        let start = end - location.0.len();
                        expression::for_each_address(location, header.encoding(), |at, addr| {
                            fields.push(AddressField { offset: start + at, addr })
                        });
                    }
                    _ => {}
                }
            }
        }
        Ok(fields)
    };
    Ok(headers.par_iter().map(in_unit).collect::<Result<Vec<_>>>()?.concat())
}

/// Every entry of `__debug_addr`.
fn addresses_in_tables(dsym: &Image<'_>) -> Result<Vec<AddressField>> {
    let section = reader(section_data(dsym, SectionId::DebugAddr));
    let (mut rest, mut fields) = (section, Vec::new());
    while !rest.is_empty() {
        let length = rest.read_u32()?;
        let mut table = rest.split(length as usize)?;
        table.skip(4)?; // the version, and the sizes of an address and a segment
        while table.len() >= 8 {
            fields.push(AddressField { offset: table.offset_from(section), addr: Addr(table.read_u64()?) });
        }
    }
    Ok(fields)
}
