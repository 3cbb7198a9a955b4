//! What the relocations need besides their own bytes: GOT entries, PLT entries, copies of
//! libraries' variables, and work for the dynamic loader.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use goblin::elf32::section_header::{SHF_ALLOC, SHF_WRITE};
use goblin::elf32::sym;

use super::Mode;
use crate::error::{Error, Result, error};
use crate::reloc::{Origin, elf_arm};
use crate::resolve::elf::program::{Definition, Program, SymbolId};
use crate::resolve::elf::site::{Access, Site};

#[derive(Default)]
pub(super) struct Needs {
    pub got: Vec<(Access, SymbolId)>,
    /// The byte offset in the GOT of each entry's first word.
    got_words: HashMap<(Access, Option<SymbolId>), u64>,
    pub got_size: u64,
    /// The functions that the loader binds, followed by our own that a resolver picks (`STT_GNU_IFUNC`).
    pub plt: Vec<SymbolId>,
    pub plt_indices: HashMap<SymbolId, usize>,
    /// The libraries' functions whose address, throughout the process, is our PLT entry.
    pub canonical: HashSet<SymbolId>,
    /// Libraries' variables that now live in our image.
    pub copies: Vec<SymbolId>,
    /// Pointers that the loader may have to fix up.
    pub pointers: Vec<Site>,
}

/// The first place that refers to each undefined symbol, and the number of such places.
type Undefined = BTreeMap<SymbolId, (Site, usize)>;

impl Needs {
    pub fn scan(program: &mut Program, mode: &Mode) -> Result<Self> {
        let (mut needs, mut undefined) = (Self::default(), Undefined::new());
        for (section, _) in program.live_sections().filter(|(_, section)| section.has(SHF_ALLOC)) {
            for site in program.sites(section) {
                let site = site?;
                if site.is_marker() {
                    continue;
                }
                if mode.is_missing(&program.symbols[site.symbol]) {
                    undefined.entry(site.symbol).or_insert((site, 0)).1 += 1;
                }
                needs.add(program, mode, site)?;
            }
        }
        if !undefined.is_empty() && !mode.listing {
            return Err(undefined_error(program, &undefined));
        }
        needs.plt.sort_by_key(|&symbol| !mode.is_preemptible(&program.symbols[symbol]));
        needs.plt_indices = needs.plt.iter().enumerate().map(|(index, &symbol)| (symbol, index)).collect();
        needs.copies.retain(|&symbol| copy(program, symbol));
        Ok(needs)
    }

    fn add(&mut self, program: &Program, mode: &Mode, site: Site) -> Result<()> {
        let symbol = &program.symbols[site.symbol];
        let refuse = |cause: &str| Err(program.refusal(&site, cause));
        let (preemptible, origin) = (mode.is_preemptible(symbol), site.kind.formula.origin);
        if symbol.kind == sym::STT_GNU_IFUNC && !preemptible {
            self.add_plt(site.symbol);
        }
        let fixed = matches!(symbol.definition, Definition::Absolute(_) | Definition::Undefined);
        if symbol.definition == Definition::Discarded && program.sections[site.section].name != b".eh_frame" {
            return refuse("the referent is in a section that was left out");
        } else if let Some(access) = site.access() {
            self.add_got(access, site.symbol);
        } else if origin == elf_arm::TP && (mode.shared || preemptible) {
            return refuse("only a program can reach a variable of its own this way; compile with -fPIC");
        } else if site.is(&elf_arm::BASE_PREL) || origin == elf_arm::TLS {
            // Neither depends on where the loader puts anything.
        } else if site.is_pointer() && program.sections[site.section].has(SHF_WRITE) {
            self.pointers.push(site);
        } else if preemptible && (site.is_branch() || site.is(&elf_arm::PREL31)) {
            self.add_plt(site.symbol);
        } else if preemptible && !mode.shared && symbol.kind == sym::STT_FUNC {
            self.add_plt(site.symbol);
            self.canonical.insert(site.symbol);
        } else if preemptible && !mode.shared && symbol.kind == sym::STT_OBJECT && symbol.import.is_some() {
            self.copies.push(site.symbol);
        } else if preemptible || mode.shared && origin == Origin::Zero && !fixed {
            return refuse("the address is not known until the image is loaded; compile with -fPIC");
        } else if mode.shared && origin != Origin::Zero && matches!(symbol.definition, Definition::Absolute(_)) {
            return refuse("a shared library is at no fixed distance from an absolute address");
        }
        Ok(())
    }

    fn add_plt(&mut self, symbol: SymbolId) {
        if self.plt_indices.insert(symbol, 0).is_none() {
            self.plt.push(symbol);
        }
    }

    fn add_got(&mut self, access: Access, symbol: SymbolId) {
        self.got_words.entry(got_key(access, symbol)).or_insert_with(|| {
            let offset = self.got_size;
            self.got.push((access, symbol));
            self.got_size += if matches!(access, Access::GeneralDynamic | Access::LocalDynamic) { 8 } else { 4 };
            offset
        });
    }

    /// How far into the GOT an entry is.
    pub fn got_offset(&self, access: Access, symbol: SymbolId) -> Option<u64> {
        self.got_words.get(&got_key(access, symbol)).copied()
    }
}

/// The key of a GOT entry. All of a module's variables share its one local-dynamic entry.
fn got_key(access: Access, symbol: SymbolId) -> (Access, Option<SymbolId>) {
    (access, (access != Access::LocalDynamic).then_some(symbol))
}

/// Moves a library's variable into the program, under all of its names. Returns false if it has been moved
/// already.
fn copy(program: &mut Program, id: SymbolId) -> bool {
    let symbol = program.symbols[id];
    let (Definition::Shared, Some((library, export))) = (symbol.definition, symbol.import) else { return false };
    let stored = export.symbol.sym;
    let space = program.reserve(stored.st_size, export.align);
    let mut aliases = program.libraries[library].exports.clone();
    aliases
        .retain(|alias| (alias.symbol.sym.st_shndx, alias.symbol.sym.st_value) == (stored.st_shndx, stored.st_value));
    for alias in aliases {
        let symbol = program.global(alias.symbol.name);
        if matches!(symbol.definition, Definition::Undefined | Definition::Shared) {
            (symbol.definition, symbol.kind, symbol.size) = (space, sym::STT_OBJECT, alias.symbol.sym.st_size);
            (symbol.import, symbol.known_to_libraries) = (Some((library, alias)), true);
        }
    }
    true
}

fn undefined_error(program: &Program, undefined: &Undefined) -> Error {
    const SHOWN: usize = 10;
    let describe = |(site, count): &(Site, usize)| {
        let others = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        let (name, place) = (program.symbols[site.symbol].shown(), program.place(site.section, site.offset));
        format!("undefined symbol {name}, referred to by {place}{others}")
    };
    let mut causes: Vec<_> = undefined.values().take(SHOWN).map(describe).collect();
    if undefined.len() > SHOWN {
        causes.push(format!("and {} more undefined symbols", undefined.len() - SHOWN));
    }
    error!(Refused, "{}", causes.join("; "))
}
