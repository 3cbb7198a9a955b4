//! Output sections, their order and their addresses.
//!
//! A loaded byte's file offset is its distance from the base, and each segment starts a page.

use std::ops::Range;

use foldhash::HashMap;
use goblin::elf32::section_header::{self as sh, SHF_ALLOC, SHF_EXECINSTR, SHF_TLS, SHF_WRITE};

use super::tables::{Table, TableSection};
use super::veneers::{Pool, RUN_SIZE};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::resolve::elf::file::{SHT_ARM_EXIDX, Section};
use crate::resolve::elf::program::{Program, SectionId};
use crate::resolve::elf::site::Origins;

pub(super) const PAGE: u64 = 4096;
/// Room for the ELF header and for every program header that we may write.
const HEADERS_SIZE: u64 = 52 + 12 * 32;
const MAX_FILE_SIZE: u64 = 1 << 30;
pub(super) const EXIDX: &[u8] = b".ARM.exidx";
/// A section named `NAME.anything` joins `NAME`.
const FAMILIES: [&str; 10] = [
    ".text",
    ".rodata",
    ".data.rel.ro",
    ".data",
    ".bss",
    ".tdata",
    ".tbss",
    ".init_array",
    ".fini_array",
    ".ARM.extab",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Segment {
    ReadOnly,
    Code,
    /// Data that only the loader writes, and then makes read-only (RELRO).
    Relocated,
    Writable,
    Unloaded,
}

#[derive(Clone, Copy)]
pub(super) enum Piece {
    Input(SectionId),
    Veneers(usize),
    /// An unwind entry that marks the code from this offset in this section on as impossible to unwind.
    CannotUnwind(SectionId, u64),
    Table(Table),
}

#[derive(Default)]
pub(super) struct Output<'a> {
    pub name: &'a [u8],
    pub sh_type: u32,
    pub flags: u32,
    pub align: u64,
    pub addr: Addr,
    pub offset: u64,
    pub size: u64,
    /// The pieces, each with its offset in this section.
    pub pieces: Vec<(Piece, u64)>,
}

/// A segment that is loaded, with its addresses.
pub(super) struct Loaded {
    pub segment: Segment,
    pub range: Range<Addr>,
    /// How many of its bytes the file holds.
    pub stored: u64,
}

/// Where an input section went.
#[derive(Clone, Copy, Default)]
pub(super) struct Placement {
    pub addr: Addr,
    pub output: usize,
    /// For code, the veneers that follow it.
    pub pool: Option<usize>,
}

#[derive(Default)]
pub(super) struct ElfLayout<'a> {
    pub base: Addr,
    pub outputs: Vec<Output<'a>>,
    /// Indexed by [`SectionId`].
    pub placements: Vec<Placement>,
    pub pools: Vec<Pool>,
    pub origins: Origins,
    /// The end of the last section in the file.
    pub file_size: u64,
    by_name: HashMap<&'a [u8], usize>,
}

impl Output<'_> {
    pub fn segment(&self) -> Segment {
        let relocated = matches!(self.name, b".data.rel.ro" | b".got" | b".dynamic") || self.name.ends_with(b"_array");
        match self.flags {
            flags if flags & SHF_ALLOC == 0 => Segment::Unloaded,
            flags if flags & SHF_EXECINSTR != 0 => Segment::Code,
            flags if flags & SHF_TLS != 0 => Segment::Relocated,
            flags if flags & SHF_WRITE == 0 => Segment::ReadOnly,
            _ if relocated && self.is_stored() => Segment::Relocated,
            _ => Segment::Writable,
        }
    }

    pub fn is_stored(&self) -> bool {
        self.sh_type != sh::SHT_NOBITS
    }

    pub fn is_thread_local(&self) -> bool {
        self.flags & SHF_TLS != 0
    }

    pub fn range(&self) -> Range<Addr> {
        self.addr..self.addr + self.size
    }

    /// The sort key of an output section. `.text`, `.data` and `.bss` each come last of their kind, so that
    /// `_etext`, `_edata` and `_end` are their ends.
    fn order(&self) -> impl Ord + use<> {
        (self.segment(), !self.is_thread_local(), !self.is_stored(), matches!(self.name, b".text" | b".data" | b".bss"))
    }
}

impl<'a> ElfLayout<'a> {
    /// Decides the order of everything. Addresses come from [`ElfLayout::assign`].
    pub fn new(program: &Program<'a>, base: Addr, tables: &[Table]) -> Result<Self> {
        let mut layout =
            Self { base, placements: vec![Placement::default(); program.sections.len()], ..Self::default() };
        for &table in tables {
            let TableSection { name, sh_type, flags } = table.section();
            layout.output(name.as_bytes(), sh_type, flags).pieces.push((Piece::Table(table), 0));
        }
        layout.output(b".data", sh::SHT_PROGBITS, SHF_ALLOC | SHF_WRITE);
        layout.output(b".bss", sh::SHT_NOBITS, SHF_ALLOC | SHF_WRITE);
        let mut sections: Vec<_> = program.live_sections().collect();
        sections.sort_by_key(|(_, section)| priority(section.name));
        for (id, section) in sections {
            let flags = section.header.sh_flags & (SHF_ALLOC | SHF_WRITE | SHF_EXECINSTR | SHF_TLS);
            let output = layout.output(output_name(section), section.header.sh_type, flags);
            if output.flags & (SHF_WRITE | SHF_EXECINSTR) == SHF_WRITE | SHF_EXECINSTR {
                bail!(
                    Refused,
                    "{}: a section that is both writable and executable is not supported",
                    program.place(id, 0)
                );
            }
            if output.is_thread_local() && output.segment() != Segment::Relocated {
                bail!(Malformed, "{}: a thread-local section must be loaded, and hold no code", program.place(id, 0));
            }
            output.align = output.align.max(section.align());
            if section.describes.is_none() {
                output.pieces.push((Piece::Input(id), 0));
            }
        }
        if layout.outputs.len() >= sh::SHN_LORESERVE as usize - 4 {
            bail!(Refused, "{} output sections are more than a section table can number", layout.outputs.len());
        }
        layout.outputs.sort_by_key(Output::order);
        layout.by_name = layout.outputs.iter().enumerate().map(|(index, output)| (output.name, index)).collect();
        layout.order_unwind_table(program);
        layout.add_pools(program);
        Ok(layout)
    }

    fn output(&mut self, name: &'a [u8], sh_type: u32, flags: u32) -> &mut Output<'a> {
        let index = *self.by_name.entry(name).or_insert(self.outputs.len());
        if index == self.outputs.len() {
            let align = if flags & SHF_ALLOC == 0 { 1 } else { 4 };
            self.outputs.push(Output { name, sh_type, align, ..Output::default() });
        }
        let output = &mut self.outputs[index];
        output.flags |= flags;
        if !output.is_stored() {
            output.sh_type = sh_type;
        }
        output
    }

    /// Puts the unwind entries in the order of the code, since the unwinder searches them by address. An
    /// entry holds until the next one, so code without an entry gets one that says it cannot be unwound.
    fn order_unwind_table(&mut self, program: &Program) {
        let Some(index) = self.index_of(EXIDX) else { return };
        let described = program.live_sections().filter(|(_, table)| table.size() > 0);
        let tables: HashMap<_, _> = described.filter_map(|(id, table)| Some((table.describes?, id))).collect();
        let code = self.outputs.iter().filter(|output| output.segment() == Segment::Code);
        let (mut pieces, mut last) = (Vec::new(), None);
        for &(piece, _) in code.flat_map(|output| &output.pieces) {
            let Piece::Input(code) = piece else { continue };
            let size = program.sections[code].size();
            match tables.get(&code) {
                Some(&table) => pieces.push((Piece::Input(table), 0)),
                None if size == 0 || matches!(pieces.last(), Some((Piece::CannotUnwind(..), _))) => {}
                None => pieces.push((Piece::CannotUnwind(code, 0), 0)),
            }
            last = Some((Piece::CannotUnwind(code, size), 0));
        }
        pieces.extend(last);
        self.outputs[index].pieces = pieces;
    }

    /// Cuts the code into runs, and leaves room for veneers after each.
    fn add_pools(&mut self, program: &Program) {
        let size_of = |piece: &Piece| if let Piece::Input(id) = *piece { program.sections[id].size() } else { 0 };
        for output in self.outputs.iter_mut().filter(|output| output.segment() == Segment::Code) {
            let (mut pieces, mut run) = (std::mem::take(&mut output.pieces).into_iter().peekable(), 0);
            while let Some((piece, _)) = pieces.next() {
                output.pieces.push((piece, 0));
                let Piece::Input(id) = piece else { continue };
                self.placements[id].pool = Some(self.pools.len());
                run += size_of(&piece);
                if pieces.peek().is_none_or(|(next, _)| run + size_of(next) > RUN_SIZE) {
                    output.pieces.push((Piece::Veneers(self.pools.len()), 0));
                    self.pools.push(Pool::default());
                    run = 0;
                }
            }
        }
    }

    /// Gives everything an address, for the veneers that exist so far.
    pub fn assign(&mut self, program: &Program, table_sizes: &HashMap<Table, u64>) -> Result<()> {
        let (mut next, mut segment) = (self.base + HEADERS_SIZE, Segment::ReadOnly);
        let tls_align = self.outputs.iter().filter(|output| output.is_thread_local()).map(|tls| tls.align).max();
        self.file_size = HEADERS_SIZE;
        for index in 0..self.outputs.len() {
            let output = &mut self.outputs[index];
            let mut align = output.align;
            if std::mem::replace(&mut segment, output.segment()) != output.segment() {
                align = align.max(PAGE).max(tls_align.unwrap_or(1));
            }
            if segment == Segment::Unloaded {
                output.offset = self.file_size.next_multiple_of(output.align);
            } else {
                output.addr = Addr(next.0.next_multiple_of(align));
                output.offset = output.addr.0 - self.base.0;
            }
            self.assign_pieces(program, index, table_sizes);
            let output = &self.outputs[index];
            if output.is_stored() {
                self.file_size = output.offset + output.size;
            }
            // Zero-filled thread-local variables take room in each thread, but none in the image.
            if segment != Segment::Unloaded {
                next = if output.is_thread_local() && !output.is_stored() { output.addr } else { output.range().end };
            }
        }
        if next.0 > u32::MAX.into() {
            bail!(Refused, "the image would end at {next}, past the 32-bit address space");
        } else if self.file_size > MAX_FILE_SIZE {
            bail!(Refused, "the image would have {} bytes, over the limit of 1 GiB", self.file_size);
        }
        self.origins = Origins {
            got: self.range_of(b".got").start,
            tls: self.outputs.iter().find(|output| output.is_thread_local()).map_or(Addr(0), |tls| tls.addr),
            tls_align: tls_align.unwrap_or(1),
            segments: self.segments().map(|loaded| loaded.range).collect(),
        };
        Ok(())
    }

    fn assign_pieces(&mut self, program: &Program, index: usize, table_sizes: &HashMap<Table, u64>) {
        let output = &mut self.outputs[index];
        output.size = 0;
        for (piece, offset) in &mut output.pieces {
            let (size, align) = match *piece {
                Piece::Input(id) => (program.sections[id].size(), program.sections[id].align()),
                Piece::Veneers(pool) => (self.pools[pool].size(), 4),
                Piece::CannotUnwind(..) => (8, 4),
                Piece::Table(table) => (table_sizes[&table], 4),
            };
            *offset = output.size.next_multiple_of(align);
            output.size = *offset + size;
            match *piece {
                Piece::Input(id) => {
                    self.placements[id] =
                        Placement { addr: output.addr + *offset, output: index, ..self.placements[id] };
                }
                Piece::Veneers(pool) => self.pools[pool].addr = output.addr + *offset,
                Piece::CannotUnwind(..) | Piece::Table(_) => {}
            }
        }
    }

    /// The segments that are loaded, in order.
    pub fn segments(&self) -> impl Iterator<Item = Loaded> {
        let loaded = self.outputs.chunk_by(|one, next| one.segment() == next.segment());
        loaded.filter(|outputs| outputs[0].segment() != Segment::Unloaded).map(|outputs| {
            let segment = outputs[0].segment();
            let start = if segment == Segment::ReadOnly { self.base } else { outputs[0].addr };
            let end = |of: fn(&&Output) -> bool| outputs.iter().rfind(of).map_or(start, |last| last.range().end);
            let in_memory = end(|output| output.is_stored() || !output.is_thread_local());
            Loaded { segment, range: start..in_memory, stored: end(|output| output.is_stored()).0 - start.0 }
        })
    }

    pub fn index_of(&self, name: &[u8]) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    /// The addresses of an output section. If there is no such section, the range is empty and at the base.
    pub fn range_of(&self, name: &[u8]) -> Range<Addr> {
        self.index_of(name).map_or(self.base..self.base, |index| self.outputs[index].range())
    }
}

fn output_name<'a>(section: &Section<'a>) -> &'a [u8] {
    let in_family = |family: &&[u8]| section.name.strip_prefix(*family).is_some_and(|rest| rest.starts_with(b"."));
    match section.header.sh_type {
        SHT_ARM_EXIDX => EXIDX,
        _ if section.name == b".data.rel.ro" => section.name,
        _ => FAMILIES.into_iter().map(str::as_bytes).find(in_family).unwrap_or(section.name),
    }
}

/// Constructors and destructors named `.init_array.N` go in the order of `N`, before all others.
fn priority(name: &[u8]) -> u32 {
    let number = name.strip_prefix(b".init_array.").or_else(|| name.strip_prefix(b".fini_array."));
    number.and_then(|number| str::from_utf8(number).ok()?.parse().ok()).unwrap_or(u32::MAX)
}
