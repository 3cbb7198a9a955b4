//! Where the tables of an undamaged fixture lie.

use std::ops::Range;

use goblin::mach::MachO;
use goblin::mach::load_command::CommandVariant::{self, *};

use crate::case::Part;

pub fn whole(_: &[u8]) -> Vec<Part> {
    vec![Part::Whole]
}

/// All but the padding, in one piece.
pub fn content(file: &[u8]) -> Vec<Part> {
    const BLOCK: usize = 64;
    let used = file.chunks(BLOCK).enumerate().filter(|(_, block)| block.iter().any(|&byte| byte != 0));
    vec![Part::Ranges(used.map(|(index, block)| index * BLOCK..index * BLOCK + block.len()).collect())]
}

/// The header with the load commands, the code, and the tables that name and divide the code.
pub fn image(file: &[u8]) -> Vec<Part> {
    let header = 0..32 + parse(file).header.sizeofcmds as usize;
    let tables = tables(file, |command| match command {
        Symtab(table) => vec![(table.symoff, table.nsyms * 16)],
        Dysymtab(table) => vec![(table.indirectsymoff, table.nindirectsyms * 4)],
        FunctionStarts(table) | DataInCode(table) => vec![(table.dataoff, table.datasize)],
        _ => Vec::new(),
    });
    let code = sections(file, &["__text", "__stubs", "__const", "__objc_methlist", "__init_offsets"]);
    [vec![header], code, tables].map(Part::Ranges).into()
}

/// Each of dyld's tables, and the pointers that chains run through.
pub fn fixups(file: &[u8]) -> Vec<Part> {
    let mut parts = each(tables(file, |command| match command {
        DyldInfo(info) | DyldInfoOnly(info) => vec![
            (info.rebase_off, info.rebase_size),
            (info.bind_off, info.bind_size),
            (info.weak_bind_off, info.weak_bind_size),
            (info.lazy_bind_off, info.lazy_bind_size),
            (info.export_off, info.export_size),
        ],
        DyldChainedFixups(table) | DyldExportsTrie(table) => vec![(table.dataoff, table.datasize)],
        _ => Vec::new(),
    }));
    let is_data = |segment: &str, _: &str| segment.starts_with("__DATA");
    parts.push(Part::Ranges(sections_where(file, is_data)));
    parts
}

pub fn signature(file: &[u8]) -> Vec<Part> {
    each(tables(file, |command| match command {
        CodeSignature(table) => vec![(table.dataoff, table.datasize)],
        _ => Vec::new(),
    }))
}

pub fn unwind(file: &[u8]) -> Vec<Part> {
    each(sections(file, &["__unwind_info", "__eh_frame", "__gcc_except_tab"]))
}

/// An object, and apart from it its hints and its relocations.
pub fn object(file: &[u8]) -> Vec<Part> {
    let Ok(object) = MachO::parse(file, 0) else { return whole(file) };
    let hints = tables(file, |command| match command {
        LinkerOptimizationHint(table) => vec![(table.dataoff, table.datasize)],
        _ => Vec::new(),
    });
    let sections = object.segments.iter().flat_map(|segment| segment.sections().unwrap());
    let relocations = sections.map(|(section, _)| range(section.reloff, section.nreloc * 8)).collect();
    [each(hints), vec![Part::Ranges(relocations), Part::Whole]].concat()
}

pub fn dwarf(file: &[u8]) -> Vec<Part> {
    let is_rewritten = |_: &str, name: &str| name.starts_with("__debug") && !name.starts_with("__debug_str");
    [each(sections_where(file, is_rewritten)), image(file)].concat()
}

fn parse(file: &[u8]) -> MachO<'_> {
    MachO::parse(file, 0).unwrap()
}

fn range(offset: u32, size: u32) -> Range<usize> {
    offset as usize..(offset + size) as usize
}

fn each(ranges: Vec<Range<usize>>) -> Vec<Part> {
    ranges.into_iter().filter(|range| !range.is_empty()).map(|range| Part::Ranges(vec![range])).collect()
}

fn tables(file: &[u8], of: impl Fn(&CommandVariant) -> Vec<(u32, u32)>) -> Vec<Range<usize>> {
    let commands = parse(file).load_commands;
    commands.iter().flat_map(|command| of(&command.command)).map(|(offset, size)| range(offset, size)).collect()
}

fn sections(file: &[u8], names: &[&str]) -> Vec<Range<usize>> {
    sections_where(file, |_, name| names.contains(&name))
}

fn sections_where(file: &[u8], wanted: impl Fn(&str, &str) -> bool) -> Vec<Range<usize>> {
    let image = parse(file);
    let sections = image.segments.iter().flat_map(|segment| segment.sections().unwrap()).map(|(section, _)| section);
    let kept =
        sections.filter(|section| section.offset > 0 && wanted(section.segname().unwrap(), section.name().unwrap()));
    kept.map(|section| range(section.offset, section.size as u32)).collect()
}
