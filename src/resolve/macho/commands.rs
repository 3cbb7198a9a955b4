//! The Mach-O header and load commands.
//!
//! Their size does not depend on any address, so they are built once before layout to measure
//! them. The offsets of the tables in `__LINKEDIT` are left for [`Linkedit`](crate::emit::Linkedit).

use std::ops::Range;

use goblin::mach::constants::{S_THREAD_LOCAL_VARIABLES, VM_PROT_EXECUTE, VM_PROT_READ, VM_PROT_WRITE};
use goblin::mach::header::*;
use goblin::mach::load_command::*;

use super::fixups::Dependencies;
use super::layout::Layout;
use super::link::Product;
use super::reference::Referee;
use super::sections::{DATA_CONST, Made, OutputSection, Part};
use super::stubs::Sizes;
use super::symtab::indirect_tables;
use crate::addr::Addr;
use crate::resolve::Arch;

/// dyld makes the segment read-only once its fixups are applied.
const SG_READ_ONLY: u32 = 0x10;
const CPU_SUBTYPE_LIB64: u32 = 0x8000_0000;

/// What is known only once `__LINKEDIT` has been built.
#[derive(Default)]
pub struct Totals {
    /// How many symbols are local, exported and undefined.
    pub symbols: [u32; 3],
    /// The signature's place in the file, whose end it is.
    pub signature: Range<usize>,
    pub defines_weak: bool,
    pub binds_to_weak: bool,
}

struct Header {
    bytes: Vec<u8>,
    count: u32,
}

impl Header {
    fn words(&mut self, words: &[u32]) {
        self.bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    }

    fn quads(&mut self, quads: &[u64]) {
        self.bytes.extend(quads.iter().flat_map(|quad| quad.to_le_bytes()));
    }

    fn name(&mut self, name: &[u8]) {
        self.bytes.extend(name.iter().chain(&[0; 16]).take(16));
    }

    fn command(&mut self, kind: u32, fill: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.words(&[kind, 0]);
        fill(self);
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        let size = (self.bytes.len() - start) as u32;
        self.bytes[start + 4..][..4].copy_from_slice(&size.to_le_bytes());
        self.count += 1;
    }

    fn plain(&mut self, kind: u32, words: &[u32]) {
        self.command(kind, |header| header.words(words));
    }

    /// A command that starts with the offset of its string, and ends with the string.
    fn with_string(&mut self, kind: u32, words: &[u32], string: &[u8]) {
        self.command(kind, |header| {
            header.words(&[12 + 4 * words.len() as u32]);
            header.words(words);
            header.bytes.extend(string.iter().chain(&[0]));
        });
    }

    fn segment_fields(
        &mut self,
        name: &[u8],
        range: &Range<Addr>,
        file: &Range<u64>,
        protection: u32,
        sections: usize,
    ) {
        self.name(name);
        self.quads(&[range.start.0, range.end.0 - range.start.0, file.start, file.end - file.start]);
        self.words(&[protection, protection, sections as u32, if name == DATA_CONST { SG_READ_ONLY } else { 0 }]);
    }

    fn section(&mut self, layout: &Layout, section: &OutputSection) {
        let (mut first_indirect, mut stub_size, mut next) = (0, 0, 0);
        for (table, slots) in indirect_tables(layout) {
            if matches!(section.parts[..], [Part::Made { what, .. }] if what == table) {
                first_indirect = next;
                stub_size = if table == Made::Stubs { Sizes::of(layout.link.settings.target.arch).stub } else { 0 };
            }
            next += slots.count();
        }
        self.name(section.name);
        self.name(section.segment);
        self.quads(&[section.addr.0, section.size]);
        self.words(&[section.file_offset as u32, section.align, 0, 0, section.flags]);
        self.words(&[first_indirect as u32, stub_size as u32, 0]);
    }

    fn segments(&mut self, layout: &Layout, file_size: u64) {
        let settings = &layout.link.settings;
        if layout.link.entry.is_some() {
            self.command(LC_SEGMENT_64, |header| {
                header.segment_fields(b"__PAGEZERO", &(Addr(0)..settings.base), &(0..0), 0, 0)
            });
        }
        for segment in &layout.segments {
            let sections = &layout.sections[segment.sections.clone()];
            let protection = VM_PROT_READ | if layout.is_writable(segment) { VM_PROT_WRITE } else { VM_PROT_EXECUTE };
            self.command(LC_SEGMENT_64, |header| {
                header.segment_fields(segment.name, &segment.range, &segment.file, protection, sections.len());
                sections.iter().for_each(|section| header.section(layout, section));
            });
        }
        let (addr, offset) = layout.end();
        let range = addr..addr + (file_size - offset).next_multiple_of(settings.target.arch.page_size());
        self.command(LC_SEGMENT_64, |header| {
            header.segment_fields(b"__LINKEDIT", &range, &(offset..file_size), VM_PROT_READ, 0)
        });
    }

    fn libraries(&mut self, layout: &Layout, dependencies: &Dependencies) {
        for dependency in &dependencies.all {
            let (dylib, kind) =
                (dependency.dylib, if dependency.is_optional { LC_LOAD_WEAK_DYLIB } else { LC_LOAD_DYLIB });
            self.with_string(kind, &[0, dylib.current_version.0, dylib.compatibility_version.0], &dylib.install_name);
        }
        let rpaths = &layout.link.settings.rpaths;
        // dyld refuses a path that is listed twice.
        for (_, path) in rpaths.iter().enumerate().filter(|&(index, path)| !rpaths[..index].contains(path)) {
            self.with_string(LC_RPATH, &[], path);
        }
    }
}

/// The address range of every segment, in load-command order. That of `__LINKEDIT` is left empty.
pub fn segment_ranges(layout: &Layout) -> Vec<Range<Addr>> {
    let page_zero = layout.link.entry.map(|_| Addr(0)..layout.link.settings.base);
    let ours = layout.segments.iter().map(|segment| segment.range.clone());
    page_zero.into_iter().chain(ours).chain([layout.end().0..layout.end().0]).collect()
}

pub fn build(layout: &Layout, dependencies: &Dependencies, totals: &Totals, is_signed: bool) -> Vec<u8> {
    let settings = &layout.link.settings;
    let mut header = Header { bytes: vec![0; SIZEOF_HEADER_64], count: 0 };
    header.segments(layout, totals.signature.end as u64);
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
        header.command(LC_MAIN, |header| header.quads(&[offset as u64, 0]));
    }
    header.libraries(layout, dependencies);
    header.plain(LC_FUNCTION_STARTS, &[0; 2]);
    header.plain(LC_DATA_IN_CODE, &[0; 2]);
    if is_signed {
        header.plain(LC_CODE_SIGNATURE, &[totals.signature.start as u32, totals.signature.len() as u32]);
    }

    let (file_type, cpu, subtype, flags) = identity(layout, totals);
    let size = (header.bytes.len() - SIZEOF_HEADER_64) as u32;
    let fields = [MH_MAGIC_64, cpu, subtype, file_type, header.count, size, flags, 0];
    header.bytes[..SIZEOF_HEADER_64].copy_from_slice(fields.map(u32::to_le_bytes).as_flattened());
    header.bytes
}

/// The file type, the processor's type and subtype, and the flags.
fn identity(layout: &Layout, totals: &Totals) -> (u32, u32, u32, u32) {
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
    let (cpu, subtype) = arch.cpu();
    let capabilities = if is_program && arch == Arch::X86_64 { CPU_SUBTYPE_LIB64 } else { 0 };
    (if is_program { MH_EXECUTE } else { MH_DYLIB }, cpu, subtype | capabilities, flags)
}
