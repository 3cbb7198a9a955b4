//! Our own link: a program at a fixed address, or a shared library.

mod dynamic;
mod image;
mod layout;
mod needs;
mod processor;
mod tables;
mod veneers;

use foldhash::HashSet;
use goblin::elf::reloc::R_ARM_ABS32;
use goblin::elf32::section_header::{SHF_ALLOC, SHF_WRITE};
use goblin::elf32::sym::{STB_GLOBAL, STB_LOCAL, STV_DEFAULT, STV_HIDDEN, STV_PROTECTED};

use self::dynamic::Dynamic;
use self::layout::{EXIDX, ElfLayout, PAGE};
use self::needs::Needs;
use self::processor::Processor;
use super::inputs::{self, Unit};
use super::program::{Definition, Program, Symbol, SymbolId};
use super::site::{Destination, Patch, Site};
use crate::addr::Addr;
use crate::error::{Result, bail, error};
use crate::reloc::Misfit;
use crate::resolve::{Linked, Options};

const PROGRAM_BASE: Addr = Addr(0x1_0000);
const VENEER: &str = "veneer";

pub(super) struct ElfLink<'a> {
    pub program: Program<'a>,
    mode: Mode<'a>,
    processor: Processor,
    needs: Needs,
    dynamic: Dynamic<'a>,
    layout: ElfLayout<'a>,
}

/// The sort of image, which decides who resolves each symbol.
struct Mode<'a> {
    shared: bool,
    /// Whether a dynamic loader will see the image.
    dynamic: bool,
    /// Whether only a listing is wanted. No image is then written, so undefined symbols do no harm.
    listing: bool,
    entry: &'a str,
    may_be_undefined: HashSet<&'a [u8]>,
}

impl Mode<'_> {
    /// Whether the loader, and not the link, chooses the definition.
    fn is_preemptible(&self, symbol: &Symbol) -> bool {
        let visible = symbol.binding != STB_LOCAL && symbol.visibility == STV_DEFAULT;
        match symbol.definition {
            Definition::Shared => true,
            Definition::Undefined if self.shared => visible,
            Definition::Undefined => visible && self.dynamic && self.may_be_undefined.contains(symbol.name),
            Definition::InSection(..) => visible && self.shared,
            _ => false,
        }
    }

    fn is_missing(&self, symbol: &Symbol) -> bool {
        let allowed = || self.is_preemptible(symbol) && self.may_be_undefined.contains(symbol.name);
        symbol.definition == Definition::Undefined && !symbol.is_weak() && !allowed()
    }

    /// Whether the loader is told of the symbol.
    fn is_dynamic(&self, symbol: &Symbol) -> bool {
        let visible = symbol.binding != STB_LOCAL && matches!(symbol.visibility, STV_DEFAULT | STV_PROTECTED);
        let exported =
            visible && symbol.definition != Definition::Undefined && (self.shared || symbol.known_to_libraries);
        exported || self.is_preemptible(symbol)
    }
}

impl<'a> ElfLink<'a> {
    pub fn new(units: Vec<Unit<'a>>, options: &'a Options, listing: bool) -> Result<Self> {
        let base = options.base.unwrap_or(if options.dylib { Addr(0) } else { PROGRAM_BASE });
        if !base.0.is_multiple_of(PAGE) || base.0 > u32::MAX.into() {
            bail!(Refused, "--base {base} is not a 32-bit address that starts a 4 KiB page");
        }
        let entry = options.entry.as_deref().unwrap_or("_start");
        let program = load(units, options, entry)?;
        let mode = Mode {
            shared: options.dylib,
            dynamic: options.dylib || !program.libraries.is_empty(),
            listing,
            entry,
            may_be_undefined: options.allow_undefined.iter().map(String::as_bytes).collect(),
        };
        let processor = Processor::of(&program)?;
        let mut link = Self {
            program,
            mode,
            processor,
            needs: Needs::default(),
            dynamic: Dynamic::default(),
            layout: ElfLayout::default(),
        };
        link.define_the_rest();
        link.needs = Needs::scan(&mut link.program, &link.mode)?;
        link.dynamic = Dynamic::new(&link.program, &link.mode, options);
        let tables = link.tables();
        link.layout = ElfLayout::new(&link.program, base, &tables)?;
        let sizes = tables.into_iter().map(|table| (table, link.table(table).len() as u64)).collect();
        loop {
            link.layout.assign(&link.program, &sizes)?;
            if !link.add_veneers()? {
                return Ok(link);
            }
        }
    }

    /// Allocates the common symbols, defines those that mark parts of the image, and imports the rest from
    /// libraries.
    fn define_the_rest(&mut self) {
        let program = &mut self.program;
        let sections: HashSet<_> = program.live_sections().map(|(_, section)| section.name).collect();
        for id in 0..program.symbols.len() {
            let Symbol { name, definition, size, .. } = program.symbols[id];
            if let Definition::Common(align) = definition {
                program.symbols[id].definition = program.reserve(size, align);
            } else if definition == Definition::Undefined
                && let Some(definition) = boundary(name, &sections, self.mode.dynamic)
            {
                program.symbols[id] = Symbol { definition, visibility: STV_HIDDEN, ..program.symbols[id] };
            }
        }
        program.import_from_libraries();
    }

    fn is_preemptible(&self, symbol: SymbolId) -> bool {
        self.mode.is_preemptible(&self.program.symbols[symbol])
    }

    /// Where the symbol is defined in this image, or 0 if it is not defined here.
    fn definition(&self, symbol: SymbolId) -> Destination {
        let symbol = &self.program.symbols[symbol];
        let value = match symbol.definition {
            Definition::InSection(section, offset) => self.layout.placements[section].addr + offset.into(),
            Definition::Absolute(value) => Addr(value.into()),
            Definition::StartOf(section) => self.layout.range_of(section).start,
            Definition::EndOf(section) => self.layout.range_of(section).end,
            Definition::Undefined | Definition::Shared | Definition::Discarded | Definition::Common(_) => Addr(0),
        };
        Destination::of_symbol(value, symbol.kind)
    }

    /// The address that code in this image uses for the symbol: its PLT entry, if it has one.
    fn address(&self, symbol: SymbolId) -> Destination {
        self.plt_entry(symbol).map_or_else(|| self.definition(symbol), Destination::code)
    }

    fn place(&self, site: &Site) -> Addr {
        self.layout.placements[site.section].addr + site.offset as u64
    }

    /// A relocation's `S`. If that is not the symbol's own address, a short note says why.
    fn destination(&self, site: &Site) -> (Destination, Option<&'static str>) {
        let (symbol, section) = (&self.program.symbols[site.symbol], &self.program.sections[site.section]);
        let looked_up = || self.pointer_fixup(site.symbol).is_some_and(|fixup| fixup.0 == R_ARM_ABS32);
        match symbol.definition {
            // In lists of ranges, a pair of zeros would end the list.
            Definition::Discarded => {
                let ranges = matches!(section.name, b".debug_ranges" | b".debug_loc");
                (Destination { addr: Addr(ranges.into()).offset(-site.addend), thumb: None }, Some("left out"))
            }
            _ if !section.has(SHF_ALLOC) || site.is_marker() => (self.definition(site.symbol), None),
            _ if site.is_pointer() && section.has(SHF_WRITE) && looked_up() => {
                (Destination::default(), Some("bound at load"))
            }
            _ if site.access().is_none() && self.needs.plt_indices.contains_key(&site.symbol) => {
                (self.address(site.symbol), Some("PLT"))
            }
            Definition::Undefined => (site.nowhere(self.place(site), &self.layout.origins), Some("undefined")),
            Definition::Absolute(value) if site.is_branch() => (Destination::code(Addr(value.into())), None),
            _ => (self.definition(site.symbol), None),
        }
    }

    /// Resolves a relocation without a veneer.
    fn direct(&self, site: &Site) -> Result<Patch, Misfit> {
        let (origins, (to, through)) = (&self.layout.origins, self.destination(site));
        let slot = site.access().and_then(|access| self.needs.got_offset(access, site.symbol));
        let mut patch = site.patch(self.place(site), to, origins.got + slot.unwrap_or(0), origins)?;
        patch.through = through;
        Ok(patch)
    }

    pub fn resolve(&self, site: &Site) -> Result<Patch> {
        let through_veneer = |misfit: Misfit| {
            let pool = self.layout.placements[site.section].pool.filter(|_| veneers::would_help(site, &misfit));
            let veneer = pool.and_then(|pool| self.layout.pools[pool].find(site)).ok_or(misfit)?;
            let mut patch = site.redirected().patch(self.place(site), veneer, Addr(0), &self.layout.origins)?;
            patch.through = Some(VENEER);
            Ok(patch)
        };
        let patch = self.direct(site).or_else(through_veneer).map_err(|misfit| self.program.misfit(site, misfit))?;
        if site.is_branch()
            && let Some(missing) = self.processor.lacks(site, &patch, patch.through == Some(VENEER))
        {
            return Err(self.program.refusal(site, format_args!("reaching it takes {missing}")));
        }
        Ok(patch)
    }

    fn entry_point(&self) -> Result<u32> {
        let defined = |&&id: &&SymbolId| {
            !matches!(self.program.symbols[id].definition, Definition::Undefined | Definition::Shared)
        };
        match self.program.globals.get(self.mode.entry.as_bytes()).filter(defined) {
            _ if self.mode.shared => Ok(0),
            Some(&id) => Ok(self.definition(id).pointer()),
            None => bail!(Refused, "no input defines the entry point {}: add crt1.o, or give --entry", self.mode.entry),
        }
    }

    pub fn summary(&self, bytes: usize) -> Linked {
        Linked {
            objects: self.program.objects.len(),
            relocations: self.program.live_sections().map(|(_, section)| section.rels.len() as u64 / 8).sum(),
            got_slots: self.needs.got.len(),
            stubs: self.needs.plt.len(),
            thunks: self.layout.pools.iter().map(|pool| pool.sites.len()).sum(),
            bytes: bytes as u64,
            ..Linked::default()
        }
    }
}

fn load<'a>(units: Vec<Unit<'a>>, options: &'a Options, entry: &'a str) -> Result<Program<'a>> {
    let given: Vec<_> = options.defines.iter().map(|(name, _)| name.as_bytes()).collect();
    let roots = Vec::from_iter((!options.dylib).then_some(entry.as_bytes()));
    // If there are only archives, nothing says which members are needed, so all of them are linked.
    let has_objects = units.iter().any(|unit| unit.member.is_none() && unit.elf.is_object());
    let mut program = Program::new(if has_objects { inputs::needed(units, &roots, &given) } else { units })?;
    program.keep_for_link()?;
    program.resolve_symbols()?;
    for (name, addr) in &options.defines {
        let value =
            u32::try_from(addr.0).map_err(|_| error!(Refused, "--define {name}: {addr} does not fit 32 bits"))?;
        *program.global(name.as_bytes()) = Symbol {
            name: name.as_bytes(),
            definition: Definition::Absolute(value),
            binding: STB_GLOBAL,
            ..Symbol::default()
        };
    }
    Ok(program)
}

/// The symbols by which start-up code finds parts of the image.
fn boundary<'a>(name: &'a [u8], sections: &HashSet<&[u8]>, dynamic: bool) -> Option<Definition<'a>> {
    use Definition::{EndOf, StartOf};
    Some(match name {
        b"__ehdr_start" | b"__executable_start" | b"__dso_handle" => StartOf(b""),
        b"_GLOBAL_OFFSET_TABLE_" => StartOf(b".got"),
        b"_DYNAMIC" if dynamic => StartOf(b".dynamic"),
        b"__exidx_start" => StartOf(EXIDX),
        b"__exidx_end" => EndOf(EXIDX),
        b"__preinit_array_start" => StartOf(b".preinit_array"),
        b"__preinit_array_end" => EndOf(b".preinit_array"),
        b"__init_array_start" => StartOf(b".init_array"),
        b"__init_array_end" => EndOf(b".init_array"),
        b"__fini_array_start" => StartOf(b".fini_array"),
        b"__fini_array_end" => EndOf(b".fini_array"),
        // A static program calls its own resolvers, and has no other dynamic relocations.
        b"__rel_iplt_start" if !dynamic => StartOf(b".rel.dyn"),
        b"__rel_iplt_end" if !dynamic => EndOf(b".rel.dyn"),
        b"_etext" | b"etext" => EndOf(b".text"),
        b"_edata" | b"edata" => EndOf(b".data"),
        b"__bss_start" => StartOf(b".bss"),
        b"_end" | b"end" => EndOf(b".bss"),
        _ => {
            let section = |prefix: &[u8]| name.strip_prefix(prefix).filter(|section| sections.contains(section));
            return section(b"__start_").map(StartOf).or_else(|| section(b"__stop_").map(EndOf));
        }
    })
}

fn bytes_of(words: impl IntoIterator<Item = u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}
