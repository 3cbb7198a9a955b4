//! What another linker made: its bytes, its symbols and its dynamic relocations.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use goblin::elf32::program_header::{PT_LOAD, PT_TLS, ProgramHeader, SIZEOF_PHDR};
use goblin::elf32::section_header::{self as sh, SHF_ALLOC, SHF_EXECINSTR};
use goblin::elf32::{header, sym};
use scroll::{LE, Pread};

use super::map::Map;
use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};
use crate::resolve::elf::file::{Elf, Named, Section, rels};
use crate::resolve::elf::site::{Destination, Origins};

/// A dynamic relocation's type, and the name that it looks up, which may be empty.
pub(super) type Fixup<'a> = (u32, &'a [u8]);

pub(super) struct Image<'a> {
    /// The section for each of the map's outputs.
    pub outputs: Vec<Section<'a>>,
    /// The loaded sections that have bytes, by address.
    loaded: Vec<Section<'a>>,
    pub origins: Origins,
    /// Whether each pointer into the image needs a dynamic relocation that we can see.
    pub needs_relative: bool,
    pub is_program: bool,
    pub has_symbols: bool,
    /// The symbols that all objects could see.
    pub globals: HashMap<&'a [u8], Named<'a>>,
    /// The dynamic relocations, by place.
    fixups: HashMap<Addr, Fixup<'a>>,
    /// The code that the linker wrote, by address: veneers and the PLT.
    synthetic_code: Vec<Range<Addr>>,
    pub starts: &'a HashSet<Addr>,
}

impl<'a> Image<'a> {
    pub fn parse(data: &'a [u8], map: &'a Map<'a>) -> Result<Self> {
        let elf = Elf::parse(data)?;
        if elf.is_object() {
            bail!(Refused, "is an object, not a linked image");
        }
        let outputs = outputs(&elf, map)?;
        let mut loaded = elf.sections.clone();
        loaded.retain(|section| section.has(SHF_ALLOC) && !section.data.is_empty());
        loaded.sort_by_key(|section| section.header.sh_addr);

        let (dynamic, all) = (elf.symbols(sh::SHT_DYNSYM)?, elf.symbols(sh::SHT_SYMTAB)?);
        // The linker turns hidden globals into locals, and only their visibility shows that they were global.
        let was_global = |symbol: &&Named| symbol.is_global() || symbol.visibility() != sym::STV_DEFAULT;
        let globals = all.iter().chain(&dynamic).filter(was_global).map(|&symbol| (symbol.name, symbol)).collect();
        let mut fixups = HashMap::default();
        for rel in elf.of_type(sh::SHT_REL).filter(|table| table.has(SHF_ALLOC)).flat_map(|table| rels(table.data)) {
            let name = dynamic.get(rel.symbol).map_or(&[][..], |symbol| symbol.name);
            fixups.insert(Addr(rel.offset.into()), (rel.r_type, name));
        }
        let made = map.inputs.iter().filter(|row| row.file.is_none() && outputs[row.output].has(SHF_EXECINSTR));
        let mut synthetic_code: Vec<_> =
            made.map(|row| row.section.addr..row.section.addr + row.section.size).collect();
        synthetic_code.sort_by_key(|range| (range.start, range.end));

        const SHT_RELR: u32 = 19;
        let is_program =
            elf.header.e_type == header::ET_EXEC || elf.sections.iter().any(|section| section.name == b".interp");
        let needs_relative = elf.header.e_type == header::ET_DYN && elf.of_type(SHT_RELR).next().is_none();
        let origins = origins(&elf, data).context(|| "the program headers are damaged")?;
        Ok(Self {
            outputs,
            loaded,
            origins,
            needs_relative,
            is_program,
            has_symbols: !all.is_empty(),
            globals,
            fixups,
            synthetic_code,
            starts: &map.starts,
        })
    }

    fn section_at(&self, addr: Addr) -> Option<(&Section<'a>, &'a [u8])> {
        let section = self.loaded[..self.loaded.partition_point(|section| start(section) <= addr)].last()?;
        Some((section, section.data.get((addr - start(section)) as usize..)?))
    }

    pub fn word(&self, addr: Addr) -> Option<u32> {
        self.section_at(addr)?.1.pread_with(0, LE).ok()
    }

    /// A word of the GOT, and what the loader does to it.
    pub fn slot(&self, addr: Addr) -> Option<(u32, Option<Fixup<'a>>)> {
        let in_got = self.section_at(addr)?.0.name.starts_with(b".got") && addr.0.is_multiple_of(4);
        Some((self.word(addr).filter(|_| in_got)?, self.fixup(addr)))
    }

    pub fn fixup(&self, addr: Addr) -> Option<Fixup<'a>> {
        self.fixups.get(&addr).copied()
    }

    pub fn is_synthetic_code(&self, addr: Addr) -> bool {
        let before = &self.synthetic_code[..self.synthetic_code.partition_point(|range| range.start <= addr)];
        before.last().is_some_and(|range| range.contains(&addr))
    }

    /// Where one of the image's own symbols is.
    pub fn destination(&self, symbol: &Named) -> Destination {
        let origin = if symbol.kind() == sym::STT_TLS { self.origins.tls } else { Addr(0) };
        Destination::of_symbol(origin + symbol.sym.st_value.into(), symbol.kind())
    }
}

pub(super) fn start(section: &Section) -> Addr {
    Addr(section.header.sh_addr.into())
}

/// The image's section for each output in the map. An unloaded section that `strip` removed gets an empty one.
fn outputs<'a>(elf: &Elf<'a>, map: &Map) -> Result<Vec<Section<'a>>> {
    let sections: HashMap<_, _> =
        elf.sections.iter().map(|&section| ((section.name, start(&section)), section)).collect();
    let found = map.outputs.iter().map(|row| match sections.get(&(row.name, row.addr)) {
        Some(section) if section.has(sh::SHF_COMPRESSED) => Ok(Section::default()),
        Some(&section) if section.size() == row.size => Ok(section),
        _ if row.addr == Addr(0) || row.size == 0 => Ok(Section::default()),
        _ => Err(error!(
            Mismatch,
            "has no {} of {} bytes at {}: the map is of another link",
            row.name.escape_ascii(),
            row.size,
            row.addr
        )),
    });
    found.collect()
}

fn origins(elf: &Elf, data: &[u8]) -> Result<Origins> {
    let got = elf.sections.iter().find(|section| section.name == b".got").map_or(Addr(0), start);
    let mut origins = Origins { got, ..Origins::default() };
    for index in 0..usize::from(elf.header.e_phnum) {
        let segment: ProgramHeader = data.pread_with(elf.header.e_phoff as usize + index * SIZEOF_PHDR, LE)?;
        let start = Addr(segment.p_vaddr.into());
        match segment.p_type {
            PT_LOAD => origins.segments.push(start..start + segment.p_memsz.into()),
            PT_TLS => (origins.tls, origins.tls_align) = (start, segment.p_align.into()),
            _ => {}
        }
    }
    Ok(origins)
}
