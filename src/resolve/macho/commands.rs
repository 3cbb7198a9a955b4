//! Which load commands a new image has.
//!
//! The commands' size does not depend on any address, so they are built once before layout in order to
//! measure them. [`Linkedit`](crate::emit::Linkedit) later fills in the extents of `__LINKEDIT` and of its
//! tables.

use std::ops::Range;

use goblin::mach::constants::{S_THREAD_LOCAL_VARIABLES, VM_PROT_EXECUTE, VM_PROT_READ, VM_PROT_WRITE};
use goblin::mach::header::*;
use goblin::mach::load_command::*;
use object::macho::SG_READ_ONLY;

use super::fixups::Dependencies;
use super::layout::{End, MachOLayout};
use super::link::Referee;
use super::sections::{OutputSection, Part, Synthetic};
use super::segments::DATA_CONST;
use super::settings::Product;
use super::symtab::indirect_tables;
use super::target::Cpu;
use super::templates::Sizes;
use crate::addr::Addr;
use crate::emit::{Commands, Extent, Identity, blank_section};
use crate::resolve::Arch;

const CPU_SUBTYPE_LIB64: u32 = 0x8000_0000;

/// What is known only once `__LINKEDIT` has been built.
#[derive(Default)]
pub struct Totals {
    /// How many symbols are local, exported and undefined.
    pub symbols: [u32; 3],
    pub defines_weak: bool,
    pub binds_to_weak: bool,
}

fn section_header(layout: &MachOLayout, section: &OutputSection) -> Section64 {
    let (mut first_indirect, mut stub_size, mut next) = (0, 0, 0);
    for (table, slots) in indirect_tables(layout) {
        if matches!(section.parts[..], [Part::Synthetic { what, .. }] if what == table) {
            first_indirect = next;
            stub_size = if table == Synthetic::Stubs { Sizes::of(layout.link.settings.target.arch).stub } else { 0 };
        }
        next += slots.count();
    }
    Section64 {
        addr: section.addr.0,
        size: section.size,
        offset: section.file_offset as u32,
        align: section.align,
        flags: section.flags,
        reserved1: first_indirect as u32,
        reserved2: stub_size as u32,
        ..blank_section(section.segment, section.name)
    }
}

fn add_segments(header: &mut Commands, layout: &MachOLayout) {
    if layout.link.entry.is_some() {
        header.segment(b"__PAGEZERO", Extent::new(&(Addr(0)..layout.link.settings.base), &(0..0)), 0, 0, &[]);
    }
    for segment in &layout.segments {
        let sections = layout.sections[segment.sections.clone()].iter();
        let sections: Vec<_> = sections.map(|section| section_header(layout, section)).collect();
        let protection = VM_PROT_READ | if layout.is_writable(segment) { VM_PROT_WRITE } else { VM_PROT_EXECUTE };
        let flags = if segment.name == DATA_CONST { SG_READ_ONLY.0 } else { 0 };
        header.segment(segment.name, Extent::new(&segment.range, &segment.file), protection, flags, &sections);
    }
    let End { addr, file_offset: offset } = layout.end();
    header.segment(b"__LINKEDIT", Extent { addr, size: 0, offset, file_size: 0 }, VM_PROT_READ, 0, &[]);
}

fn add_libraries(header: &mut Commands, layout: &MachOLayout, dependencies: &Dependencies) {
    for dependency in &dependencies.all {
        let (dylib, kind) = (dependency.dylib, if dependency.is_optional { LC_LOAD_WEAK_DYLIB } else { LC_LOAD_DYLIB });
        header.with_string(kind, &[0, dylib.current_version.0, dylib.compatibility_version.0], &dylib.install_name);
    }
    let rpaths = &layout.link.settings.rpaths;
    // dyld refuses a path that is listed twice.
    for (_, path) in rpaths.iter().enumerate().filter(|&(index, path)| !rpaths[..index].contains(path)) {
        header.with_string(LC_RPATH, &[], path);
    }
}

/// The address range of every segment, in load-command order. That of `__LINKEDIT` is left empty.
pub fn segment_ranges(layout: &MachOLayout) -> Vec<Range<Addr>> {
    let page_zero = layout.link.entry.map(|_| Addr(0)..layout.link.settings.base);
    let ours = layout.segments.iter().map(|segment| segment.range.clone());
    page_zero.into_iter().chain(ours).chain([layout.end().addr..layout.end().addr]).collect()
}

pub fn build(layout: &MachOLayout, dependencies: &Dependencies, totals: &Totals, is_signed: bool) -> Vec<u8> {
    let settings = &layout.link.settings;
    let mut header = Commands::default();
    add_segments(&mut header, layout);
    if let Product::Dylib { install_name } = settings.product {
        header.with_string(LC_ID_DYLIB, &[0; 3], install_name);
    }
    if settings.is_chained {
        header.plain(LC_DYLD_CHAINED_FIXUPS, &[0; 2]);
        header.plain(LC_DYLD_EXPORTS_TRIE, &[0; 2]);
    } else {
        header.plain(LC_DYLD_INFO_ONLY, &[0; 10]);
    }
    header.plain(LC_SYMTAB, &[0; 4]);
    let [local, exported, undefined] = totals.symbols;
    header.plain(LC_DYSYMTAB, &[&[0, local, local, exported, local + exported, undefined][..], &[0; 12]].concat());
    if layout.link.entry.is_some() {
        header.with_string(LC_LOAD_DYLINKER, &[], b"/usr/lib/dyld");
    }
    header.plain(LC_UUID, &[0; 4]);
    let system = settings.target.deployment;
    header.plain(LC_BUILD_VERSION, &[system.platform.0, system.min_os.0, system.sdk.0, 0]);
    if let Some(entry) = layout.link.entry {
        let offset = layout.address(Referee::Global(entry)) - settings.base;
        header.wide(LC_MAIN, &[offset as u64, 0]);
    }
    add_libraries(&mut header, layout, dependencies);
    header.plain(LC_FUNCTION_STARTS, &[0; 2]);
    header.plain(LC_DATA_IN_CODE, &[0; 2]);
    if is_signed {
        header.plain(LC_CODE_SIGNATURE, &[0; 2]);
    }
    header.finish(identity(layout, totals))
}

fn identity(layout: &MachOLayout, totals: &Totals) -> Identity {
    let (arch, is_program) = (layout.link.settings.target.arch, layout.link.entry.is_some());
    let conditional = [
        (is_program, MH_PIE),
        (!is_program, MH_NO_REEXPORTED_DYLIBS),
        (totals.defines_weak, MH_WEAK_DEFINES),
        (totals.binds_to_weak, MH_BINDS_TO_WEAK),
        (layout.sections.iter().any(|section| section.kind() == S_THREAD_LOCAL_VARIABLES), MH_HAS_TLV_DESCRIPTORS),
    ];
    let flags = conditional
        .iter()
        .filter(|flag| flag.0)
        .fold(MH_NOUNDEFS | MH_DYLDLINK | MH_TWOLEVEL, |all, flag| all | flag.1);
    let Cpu { kind: cpu, subtype } = arch.cpu();
    let capabilities = if is_program && arch == Arch::X86_64 { CPU_SUBTYPE_LIB64 } else { 0 };
    Identity { file_type: if is_program { MH_EXECUTE } else { MH_DYLIB }, cpu, subtype: subtype | capabilities, flags }
}
