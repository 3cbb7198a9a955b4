//! The sections of all objects in one list, and their symbols resolved into one table.

use std::borrow::Cow;
use std::ops::{Deref, Range};

use foldhash::{HashMap, HashSet};
use goblin::elf32::section_header::{self as sh, SectionHeader};
use goblin::elf32::sym;

use super::file::{Named, SHT_ARM_EXIDX, Section, words};
use super::inputs::Unit;
use super::library::{Export, Library};
use crate::error::{Context, Result, bail, error};

/// An index into [`Program::sections`].
pub(super) type SectionId = usize;
/// An index into [`Program::symbols`].
pub(super) type SymbolId = usize;

#[derive(Default)]
pub(super) struct Program<'a> {
    pub objects: Vec<Object<'a>>,
    pub libraries: Vec<Library<'a>>,
    pub sections: Vec<InputSection<'a>>,
    pub symbols: Vec<Symbol<'a>>,
    pub globals: HashMap<&'a [u8], SymbolId>,
}

pub(super) struct Object<'a> {
    pub unit: Unit<'a>,
    pub sections: Range<SectionId>,
    /// Indexed by the object's own symbol numbers.
    pub symbols: Vec<SymbolId>,
}

#[derive(Default)]
pub(super) struct InputSection<'a> {
    pub stored: Section<'a>,
    pub object: usize,
    pub rels: &'a [u8],
    /// For an unwind table, the code that it describes.
    pub describes: Option<SectionId>,
    /// Whether the section goes into the image.
    pub live: bool,
}

impl<'a> Deref for InputSection<'a> {
    type Target = Section<'a>;

    fn deref(&self) -> &Section<'a> {
        &self.stored
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Symbol<'a> {
    pub name: &'a [u8],
    pub definition: Definition<'a>,
    /// `STT_*`.
    pub kind: u8,
    /// `STB_*`. An undefined or imported symbol is weak if every reference is.
    pub binding: u8,
    /// `STV_*`: the strictest that any object asks for.
    pub visibility: u8,
    pub size: u32,
    /// The index of the library that defines the symbol, and its export there.
    pub import: Option<(usize, Export<'a>)>,
    /// Whether some library names the symbol, and so must be able to find our definition of it.
    pub known_to_libraries: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Definition<'a> {
    #[default]
    Undefined,
    /// A section and an offset into it. The offset of a Thumb function is odd.
    InSection(SectionId, u32),
    Absolute(u32),
    /// Zero-filled space of this alignment, shared by all objects that ask for it.
    Common(u32),
    Shared,
    /// A local symbol of a section that is not live.
    Discarded,
    /// The start of an output section, or of the file if there is no section of that name.
    StartOf(&'a [u8]),
    EndOf(&'a [u8]),
}

impl Symbol<'_> {
    pub fn is_weak(&self) -> bool {
        self.binding == sym::STB_WEAK
    }

    pub fn shown(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.name)
    }

    /// Of two definitions, the one of higher rank wins.
    fn rank(&self) -> u8 {
        match self.definition {
            Definition::Undefined => 0,
            Definition::Common(_) => 2,
            _ if self.is_weak() => 1,
            _ => STRONG,
        }
    }
}

const STRONG: u8 = 3;

impl<'a> Program<'a> {
    /// Gathers the sections. The caller decides which are live before it resolves the symbols.
    pub fn new(units: Vec<Unit<'a>>) -> Result<Self> {
        let mut program = Self::default();
        for unit in units {
            if unit.elf.is_object() {
                let first = program.sections.len();
                program.add_sections(&unit).context(|| &unit.name)?;
                program.objects.push(Object { unit, sections: first..program.sections.len(), symbols: Vec::new() });
            } else {
                let library = Library::new(&unit).context(|| &unit.name)?;
                if program.libraries.iter().all(|known| known.soname != library.soname) {
                    program.libraries.push(library);
                }
            }
        }
        Ok(program)
    }

    fn add_sections(&mut self, unit: &Unit<'a>) -> Result<()> {
        let (elf, first, object) = (&unit.elf, self.sections.len(), self.objects.len());
        let id = |index: u32| elf.section(index).map(|_| first + index as usize);
        for &stored in &elf.sections {
            if !stored.align().is_power_of_two() {
                bail!(Malformed, "section {} has an alignment of {}", stored.name.escape_ascii(), stored.align());
            } else if stored.name.starts_with(b".gnu.lto_") && unit.symbols.iter().any(|s| s.name == b"__gnu_lto_slim")
            {
                bail!(Refused, "GCC's link-time bytecode is not supported: compile without -flto");
            }
            let describes = (stored.header.sh_type == SHT_ARM_EXIDX).then(|| id(stored.header.sh_link)).transpose()?;
            self.sections.push(InputSection { stored, object, describes, ..InputSection::default() });
        }
        for table in elf.of_type(sh::SHT_REL) {
            self.sections[id(table.header.sh_info)?].rels = table.data;
        }
        if elf.of_type(sh::SHT_RELA).next().is_some() {
            bail!(Refused, "relocations with explicit addends (SHT_RELA) are not supported for ARM");
        }
        Ok(())
    }

    /// Marks as live the sections that are loaded at run time and those with debugging information. Only
    /// one copy of each COMDAT group is kept.
    pub fn keep_for_link(&mut self) -> Result<()> {
        let mut signatures = HashSet::default();
        for Object { unit, sections, .. } in &self.objects {
            let sections = &mut self.sections[sections.clone()];
            // Debugging sections refer to one another, so if one cannot be read, all must be dropped.
            let debug = !sections.iter().any(|section| section.has(sh::SHF_COMPRESSED));
            for section in &mut *sections {
                section.live = section.has(sh::SHF_ALLOC) || debug && section.name.starts_with(b".debug_");
            }
            for group in unit.elf.of_type(sh::SHT_GROUP) {
                let damaged = || error!(Malformed, "{}: a section group is damaged", unit.name);
                let signature = unit.symbols.get(group.header.sh_info as usize).ok_or_else(damaged)?;
                let mut words = words(group.data);
                let is_comdat = words.next().is_some_and(|flags| flags & 1 != 0);
                if is_comdat && !signatures.insert(name_of(unit, signature)) {
                    for member in words {
                        sections.get_mut(member as usize).ok_or_else(damaged)?.live = false;
                    }
                }
            }
        }
        for id in 0..self.sections.len() {
            if let Some(code) = self.sections[id].describes {
                self.sections[id].live &= self.sections[code].live && self.sections[code].has(sh::SHF_EXECINSTR);
            }
        }
        Ok(())
    }

    pub fn resolve_symbols(&mut self) -> Result<()> {
        for object in 0..self.objects.len() {
            let stored = std::mem::take(&mut self.objects[object].unit.symbols);
            let ids = stored.iter().map(|stored| self.add_symbol(object, stored)).collect::<Result<_>>();
            self.objects[object].symbols = ids.context(|| &self.objects[object].unit.name)?;
        }
        Ok(())
    }

    fn add_symbol(&mut self, object: usize, stored: &Named<'a>) -> Result<SymbolId> {
        let new = Symbol {
            name: name_of(&self.objects[object].unit, stored),
            definition: self.definition_of(object, stored)?,
            kind: stored.kind(),
            binding: stored.binding(),
            visibility: stored.visibility(),
            size: stored.sym.st_size,
            ..Symbol::default()
        };
        let next = self.symbols.len();
        let id = if stored.is_global() { *self.globals.entry(new.name).or_insert(next) } else { next };
        let Some(&old) = self.symbols.get(id) else {
            self.symbols.push(new);
            return Ok(id);
        };
        let mut winner = if new.rank() > old.rank() { new } else { old };
        match (old.definition, new.definition) {
            (Definition::Undefined, Definition::Undefined) if !new.is_weak() => winner.binding = new.binding,
            (Definition::Common(one), Definition::Common(other)) => {
                (winner.definition, winner.size) = (Definition::Common(one.max(other)), old.size.max(new.size));
            }
            (one, other) if (old.rank(), new.rank()) == (STRONG, STRONG) && one != other => {
                bail!(Refused, "duplicate symbol {}, also defined {}", new.shown(), self.whereabouts(one));
            }
            _ => {}
        }
        // A lower visibility is stricter, except that 0 is the default.
        winner.visibility = [old.visibility, new.visibility].into_iter().filter(|&v| v != 0).min().unwrap_or(0);
        self.symbols[id] = winner;
        Ok(id)
    }

    fn definition_of(&self, object: usize, stored: &Named) -> Result<Definition<'a>> {
        let value = stored.sym.st_value;
        Ok(match stored.sym.st_shndx.into() {
            sh::SHN_UNDEF if stored.is_global() => Definition::Undefined,
            sh::SHN_UNDEF | sh::SHN_ABS => Definition::Absolute(value),
            sh::SHN_COMMON => Definition::Common(1 << value.trailing_zeros().min(16)),
            index => {
                let Object { unit, sections, .. } = &self.objects[object];
                let id = unit.elf.section(index).map(|_| sections.start + index as usize)?;
                match self.sections[id].live {
                    true => Definition::InSection(id, value),
                    false if stored.is_global() => Definition::Undefined,
                    false => Definition::Discarded,
                }
            }
        })
    }

    fn whereabouts(&self, definition: Definition) -> String {
        match definition {
            Definition::InSection(section, offset) => format!("at {}", self.place(section, offset as usize & !1)),
            _ => "as an absolute address".into(),
        }
    }

    /// The global symbol of this name, which is added if no object mentions it.
    pub fn global(&mut self, name: &'a [u8]) -> &mut Symbol<'a> {
        let id = *self.globals.entry(name).or_insert(self.symbols.len());
        if id == self.symbols.len() {
            self.symbols.push(Symbol { name, binding: sym::STB_GLOBAL, ..Symbol::default() });
        }
        &mut self.symbols[id]
    }

    /// Defines what is still undefined from the first library that exports it.
    pub fn import_from_libraries(&mut self) {
        for (index, library) in self.libraries.iter().enumerate() {
            for &id in library.imports.iter().filter_map(|name| self.globals.get(name)) {
                self.symbols[id].known_to_libraries = true;
            }
            for &export in &library.exports {
                let Some(&id) = self.globals.get(export.symbol.name) else { continue };
                let symbol = &mut self.symbols[id];
                symbol.known_to_libraries = true;
                if symbol.definition == Definition::Undefined && symbol.visibility == sym::STV_DEFAULT {
                    let kind = export.symbol.kind();
                    symbol.kind = if kind == sym::STT_GNU_IFUNC { sym::STT_FUNC } else { kind };
                    (symbol.definition, symbol.import) = (Definition::Shared, Some((index, export)));
                }
            }
        }
    }

    /// Adds zero-filled space to the image.
    pub fn reserve(&mut self, size: u32, align: u32) -> Definition<'a> {
        let (sh_type, sh_flags) = (sh::SHT_NOBITS, sh::SHF_ALLOC | sh::SHF_WRITE);
        let header = SectionHeader { sh_type, sh_flags, sh_size: size, sh_addralign: align, ..Default::default() };
        let stored = Section { name: b".bss", header, data: &[] };
        self.sections.push(InputSection { stored, live: true, ..InputSection::default() });
        Definition::InSection(self.sections.len() - 1, 0)
    }

    pub fn live_sections(&self) -> impl Iterator<Item = (SectionId, &InputSection<'a>)> {
        self.sections.iter().enumerate().filter(|(_, section)| section.live)
    }

    /// Describes a place for a message, as in `a.o:(.text+0x10)`.
    pub fn place(&self, section: SectionId, offset: usize) -> String {
        let section = &self.sections[section];
        format!("{}:({}+{offset:#x})", self.objects[section.object].unit.name, String::from_utf8_lossy(section.name))
    }
}

/// A symbol's name. A section's symbol has none of its own, so it takes the section's.
fn name_of<'a>(unit: &Unit<'a>, symbol: &Named<'a>) -> &'a [u8] {
    let section = unit.elf.sections.get(usize::from(symbol.sym.st_shndx));
    section.filter(|_| symbol.kind() == sym::STT_SECTION).map_or(symbol.name, |section| section.name)
}
