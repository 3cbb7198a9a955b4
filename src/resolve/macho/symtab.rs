//! The symbol table, the indirect symbol table and the export trie.

use goblin::mach::symbols::{N_ABS, N_EXT, N_PEXT, N_SECT, N_UNDF};
use object::macho::{N_ALT_ENTRY, N_WEAK_DEF, N_WEAK_REF, REFERENCED_DYNAMICALLY};
use rayon::prelude::*;

use super::debug_map::{DebugMap, Source};
use super::fixups::Dependencies;
use super::globals::{Boundary, Definition, Global};
use super::layout::MachOLayout;
use super::link::{MachOLink, Reach, Referee};
use super::needs::Slots;
use super::sections::Synthetic;
use super::unit::{Meaning, Spot, Unit, is_temporary};
use crate::emit::{self, SymbolTable, Table};
use crate::error::Result;
use crate::read::Symbol;
use crate::read::runtime::{Export, ExportTarget};

/// `INDIRECT_SYMBOL_LOCAL`.
const INDIRECT_LOCAL: u32 = 0x8000_0000;

pub struct Symtab {
    pub tables: [(Table, Vec<u8>); 3],
    /// How many symbols are local, exported and undefined.
    pub counts: [u32; 3],
}

/// A named place in a unit that is in the image.
struct Label<'a> {
    name: &'a [u8],
    spot: Spot,
    global: Option<u32>,
    desc: u16,
}

/// A unit's symbols that go in the symbol table, in the unit's order.
fn labels<'a>(layout: &MachOLayout<'_, 'a>, index: u32) -> impl Iterator<Item = Label<'a>> {
    let (link, unit) = (layout.link, &layout.link.units[index as usize]);
    (0..).zip(&unit.meanings).filter_map(move |(number, meaning)| {
        let (spot, global) = match *meaning {
            Meaning::Local(spot) => (spot, None),
            Meaning::Global(id) => match link.globals.all[id as usize].definition {
                Definition::Atom { unit, symbol, spot } if (unit, symbol) == (index, number) => (spot, Some(id)),
                _ => return None,
            },
            Meaning::Absolute | Meaning::Nothing => return None,
        };
        let symbol = unit.symbol(number);
        let is_exported = global.is_some_and(|id| link.globals.all[id as usize].is_exported());
        // Most symbols are temporary, and a name's first byte shows that without finding its end.
        let first = unit.object.symbols.strings.get(symbol.name_offset as usize..).unwrap_or_default();
        (unit.is_placed(spot.atom) && (is_exported || !is_temporary(first))).then(|| Label {
            name: unit.object.symbols.name(&symbol),
            spot,
            global,
            desc: symbol.desc,
        })
    })
}

/// Whether a definition is in the image.
fn is_present(layout: &MachOLayout, global: &Global) -> bool {
    match global.definition {
        Definition::Undefined | Definition::Import { .. } => false,
        Definition::Atom { unit, spot, .. } => layout.link.units[unit as usize].is_placed(spot.atom),
        Definition::Absolute(_) | Definition::Tentative { .. } | Definition::Boundary(_) => global.is_used,
    }
}

/// The globals that other images can see, sorted by name.
pub fn exported(layout: &MachOLayout) -> Vec<u32> {
    by_name(layout, |global| global.is_exported() && is_present(layout, global))
}

fn by_name(layout: &MachOLayout, is_wanted: impl Fn(&Global) -> bool) -> Vec<u32> {
    let wanted = (0..).zip(&layout.link.globals.all).filter(|(_, global)| is_wanted(global));
    let mut named: Vec<_> = wanted.map(|(id, global)| (global.name, id)).collect();
    named.par_sort_unstable();
    named.into_iter().map(|(_, id)| id).collect()
}

pub fn export_trie(layout: &MachOLayout, exported: &[u32]) -> Result<Vec<u8>> {
    let export = |&id: &u32| {
        let (global, addr) = (&layout.link.globals.all[id as usize], layout.address(Referee::Global(id)));
        let (flags, target) = match global.definition {
            Definition::Absolute(value) => (Export::ABSOLUTE, ExportTarget::Absolute(value)),
            _ if global.is_thread_local => (Export::THREAD_LOCAL, ExportTarget::Address(addr)),
            _ => (0, ExportTarget::Address(addr)),
        };
        let weak = if global.is_coalesced() { Export::WEAK_DEFINITION } else { 0 };
        Export { name: global.name.into(), flags: flags | weak, target }
    };
    emit::export_trie(&exported.iter().map(export).collect::<Vec<_>>(), layout.link.settings.base)
}

/// The tables that the indirect symbol table describes, in its order.
pub fn indirect_tables<'n>(layout: &MachOLayout<'n, '_>) -> impl Iterator<Item = (Synthetic, &'n Slots)> {
    let needs = layout.needs;
    let always = [
        (Synthetic::Stubs, &needs.stubs),
        (Synthetic::Got, &needs.got),
        (Synthetic::ThreadPointers, &needs.thread_pointers),
    ];
    always.into_iter().chain((!layout.link.settings.is_chained).then_some((Synthetic::LazyPointers, &needs.stubs)))
}

struct Builder<'b, 'l, 'a> {
    layout: &'b MachOLayout<'l, 'a>,
    table: SymbolTable,
    /// For each global that an object defines, its entry, whose name is already stored.
    entries: Vec<Option<Symbol>>,
}

impl Builder<'_, '_, '_> {
    /// Adds each unit's local and hidden symbols, then the debug map.
    fn add_units(&mut self, sources: &[Option<Source>]) {
        let (layout, link) = (self.layout, self.layout.link);
        let mut numbers: Vec<_> = link.units.iter().map(|unit| vec![0; unit.input_sections.len()]).collect();
        layout.runs.iter().for_each(|run| numbers[run.unit as usize][run.section] = run.output as u8 + 1);
        let (mut debug_map, mut described) = (DebugMap::default(), Vec::new());
        for (index, unit) in (0..).zip(&link.units) {
            for Label { name, spot, global, desc } in labels(layout, index) {
                let mut symbol = Symbol {
                    name_offset: self.table.add_name(name),
                    kind: N_SECT,
                    section: numbers[index as usize][usize::from(unit.atoms[spot.atom as usize].section)],
                    desc: desc & (N_ALT_ENTRY.0 | REFERENCED_DYNAMICALLY.0),
                    value: layout.spot(index, spot).0,
                };
                if let Some(id) = global {
                    symbol = with_scope(symbol, &link.globals.all[id as usize]);
                    self.entries[id as usize] = Some(symbol);
                }
                if !symbol.is_external() {
                    self.table.push_named(symbol);
                }
                if sources[index as usize].is_some() {
                    described.push((spot, symbol));
                }
            }
            if let Some(source) = &sources[index as usize] {
                debug_map.add(&mut self.table, unit, source, &mut described, &tentatives(link, unit));
                described.clear();
            }
        }
        self.add_own_locals();
        for stab in debug_map.stabs {
            self.table.push_named(stab);
        }
    }

    fn add_own_locals(&mut self) {
        let (layout, link) = (self.layout, self.layout.link);
        let local = |addr| Symbol {
            name_offset: 0,
            kind: N_SECT,
            section: layout.section_number(addr),
            desc: 0,
            value: addr.0,
        };
        for (index, thunk) in layout.thunks.all.iter().enumerate() {
            self.table.push(&layout.thunk_name(index), local(thunk.addr));
        }
        if layout.needs.lazy.count() > 0 {
            self.table.push(b"__dyld_private", local(layout.synthetic(Synthetic::BinderCache)));
        }
        for (id, global) in (0..).zip(&link.globals.all).filter(|(_, global)| global.is_hidden && global.is_used) {
            if matches!(global.definition, Definition::Absolute(_) | Definition::Tentative { .. }) {
                self.add_global(id);
            }
        }
    }

    fn add_global(&mut self, id: u32) -> u32 {
        if let Some(symbol) = self.entries[id as usize] {
            return self.table.push_named(symbol);
        }
        let (global, addr) = (&self.layout.link.globals.all[id as usize], self.layout.address(Referee::Global(id)));
        let (kind, section, desc) = match global.definition {
            Definition::Absolute(_) => (N_ABS, 0, 0),
            Definition::Boundary(Boundary::Header) => (N_SECT, 1, REFERENCED_DYNAMICALLY.0),
            _ => (N_SECT, self.layout.section_number(addr), 0),
        };
        self.table.push(global.name, with_scope(Symbol { name_offset: 0, kind, section, desc, value: addr.0 }, global))
    }
}

/// The names that a unit defines tentatively, and that nothing defines otherwise.
fn tentatives<'a>(link: &MachOLink<'a>, unit: &Unit) -> Vec<&'a [u8]> {
    let own = unit.object.symbols.iter().zip(&unit.meanings).filter_map(|(symbol, meaning)| match *meaning {
        Meaning::Global(id) if symbol.value != 0 => Some(&link.globals.all[id as usize]),
        _ => None,
    });
    let kept = own.filter(|global| global.is_used && matches!(global.definition, Definition::Tentative { .. }));
    kept.map(|global| global.name).collect()
}

fn with_scope(symbol: Symbol, global: &Global) -> Symbol {
    let kind = symbol.kind | if global.is_hidden { N_PEXT } else { N_EXT };
    Symbol { kind, desc: symbol.desc | if global.is_coalesced() { N_WEAK_DEF.0 } else { 0 }, ..symbol }
}

/// Builds the symbol table. `sources` has, for each unit with debug information, what the debug map says of it.
pub fn build<'a>(
    layout: &MachOLayout<'_, 'a>,
    dependencies: &Dependencies<'a>,
    exported: &[u32],
    sources: &[Option<Source>],
) -> Symtab {
    let link = layout.link;
    let sizes = link.units.iter().map(|unit| (unit.meanings.len(), unit.object.symbols.strings.len()));
    let (symbols, name_bytes) = sizes.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
    let table = SymbolTable::with_capacity(symbols, name_bytes);
    let mut builder = Builder { layout, table, entries: vec![None; link.globals.all.len()] };
    builder.add_units(sources);
    let local_count = builder.table.count();
    let mut indices = vec![INDIRECT_LOCAL; link.globals.all.len()];
    exported.iter().for_each(|&id| indices[id as usize] = builder.add_global(id));
    let imported = by_name(layout, |global| global.is_used && matches!(global.definition, Definition::Import { .. }));
    for &id in &imported {
        let global = &link.globals.all[id as usize];
        let import = dependencies.import(global);
        // On an undefined symbol, the weak-definition bit means that the dylib's definition is weak.
        let weak = (u16::from(import.weak_import) * N_WEAK_REF.0) | (u16::from(global.is_coalesced()) * N_WEAK_DEF.0);
        let desc = u16::from(import.library as u8) << 8 | weak;
        let symbol = Symbol { name_offset: 0, kind: N_UNDF | N_EXT, section: 0, desc, value: 0 };
        indices[id as usize] = builder.table.push(global.name, symbol);
    }
    let indirect = indirect_tables(layout).flat_map(|(_, slots)| &slots.entries).map(|&referee| match referee {
        Referee::Global(id) if matches!(link.reach(referee), Reach::Import | Reach::Coalesced) => indices[id as usize],
        _ => INDIRECT_LOCAL,
    });
    let indirect = indirect.flat_map(u32::to_le_bytes).collect();
    let emit::EncodedSymbols { entries, strings } = builder.table.finish();
    Symtab {
        tables: [(Table::Symbols, entries), (Table::IndirectSymbols, indirect), (Table::Strings, strings)],
        counts: [local_count, exported.len() as u32, imported.len() as u32],
    }
}
