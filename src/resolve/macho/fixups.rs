//! The pointers that dyld must slide or bind, and the libraries that it must load for them.

use std::ops::Range;

use super::dylib::Dylib;
use super::globals::{Definition, Global};
use super::layout::MachOLayout;
use super::link::{MachOLink, Reach, Referee};
use super::sections::Synthetic;
use super::settings::Product;
use super::stubs;
use crate::addr::Addr;
use crate::emit::{self, ChainLayout, PointerFormat, Table};
use crate::error::{Result, bail};
use crate::read::runtime::{Bind, BindKind, Fixups, Import, Rebase};

/// `BIND_SPECIAL_DYLIB_FLAT_LOOKUP`.
const FLAT_LOOKUP: i32 = -2;
/// Higher ordinals have special meanings in a symbol's `n_desc` and in chained imports.
const MAX_DYLIBS: usize = 240;

/// A dylib that gets a load command.
pub struct Dependency<'a> {
    pub dylib: &'a Dylib,
    /// Whether the image can run without the dylib, because every symbol taken from it is optional.
    pub is_optional: bool,
}

pub struct Dependencies<'a> {
    pub all: Vec<Dependency<'a>>,
    /// The ordinal of each of the link's dylibs. dyld refuses two commands for one name, so such dylibs
    /// share an ordinal.
    ordinals: Vec<i32>,
}

impl<'a> Dependencies<'a> {
    pub fn of(link: &MachOLink<'a>) -> Result<Self> {
        let mut optional: foldhash::HashMap<&[u8], bool> = Default::default();
        for global in link.globals.all.iter().filter(|global| global.is_used) {
            if let Definition::Import { dylib: Some(dylib), .. } = global.definition {
                *optional.entry(&link.dylibs[dylib as usize].install_name).or_insert(true) &= global.is_optional;
            }
        }
        let mut dependencies = Self { all: Vec::new(), ordinals: Vec::new() };
        for &dylib in &link.dylibs {
            if link.settings.product == (Product::Dylib { install_name: &dylib.install_name }) {
                bail!(Refused, "the dylib would depend on itself, {}", dylib.install_name.escape_ascii());
            }
            let all = &mut dependencies.all;
            let index =
                all.iter().position(|known| known.dylib.install_name == dylib.install_name).unwrap_or(all.len());
            let is_optional = optional.get(&*dylib.install_name).copied();
            if index == all.len() && (is_optional.is_some() || !dylib.is_implied) {
                all.push(Dependency { dylib, is_optional: is_optional == Some(true) });
            }
            if all.len() > MAX_DYLIBS {
                bail!(Refused, "an image may depend on at most {MAX_DYLIBS} dylibs");
            }
            dependencies.ordinals.push(index as i32 + 1);
        }
        Ok(dependencies)
    }

    pub fn import(&self, global: &Global<'a>) -> Import<'a> {
        let (library, weak_import) = match global.definition {
            Definition::Import { dylib, .. } => {
                (dylib.map_or(FLAT_LOOKUP, |dylib| self.ordinals[dylib as usize]), global.is_optional)
            }
            _ => (0, false),
        };
        Import { library, name: global.name, weak_import }
    }
}

/// The fixups, encoded.
#[derive(Default)]
pub struct Encoded {
    pub tables: Vec<(Table, Vec<u8>)>,
    /// The place and file value of each pointer that the `relocate` module does not leave with its final value.
    pub words: Vec<(Addr, u64)>,
    /// The offset of each lazy stub's binding program.
    pub lazy_programs: Vec<u32>,
    pub binds_to_weak: bool,
}

struct Collector<'c, 'l, 'a> {
    layout: &'c MachOLayout<'l, 'a>,
    dependencies: &'c Dependencies<'a>,
    fixups: Fixups<'a>,
}

impl Collector<'_, '_, '_> {
    /// Adds the fixups of a pointer that must be right from launch on. With opcodes, a weak binding only
    /// overrides the pointer's first value, so it comes in addition to a rebase or a plain binding.
    fn pointer(&mut self, place: Addr, referee: Referee, addend: i64) {
        let link = self.layout.link;
        let reach = link.reach(referee);
        if reach == Reach::Inside || reach == Reach::Coalesced && !link.settings.is_chained {
            self.fixups.rebases.push(Rebase::new(place, self.layout.address(referee).offset(addend).0));
        }
        if let (Referee::Global(id), Reach::Import | Reach::Coalesced) = (referee, reach) {
            let global = &link.globals.all[id as usize];
            if reach == Reach::Import && !(global.is_coalesced() && link.settings.is_chained) {
                self.bind(place, id, addend, BindKind::Eager);
            }
            if global.is_coalesced() {
                self.bind(place, id, addend, BindKind::Weak);
            }
        }
    }

    fn bind(&mut self, place: Addr, global: u32, addend: i64, kind: BindKind) {
        let import = self.dependencies.import(&self.layout.link.globals.all[global as usize]);
        self.fixups.binds.push(Bind { place, import, addend, kind });
    }

    /// Adds the fixups of the linker's own pointers. Returns what each holds before dyld runs.
    fn slots(&mut self) -> Vec<(Addr, u64)> {
        let (layout, needs) = (self.layout, self.layout.needs);
        let mut words = Vec::new();
        let lazy_pointers = (!layout.link.settings.is_chained).then_some((Synthetic::LazyPointers, &needs.stubs));
        for (table, slots) in [(Synthetic::Got, &needs.got), (Synthetic::ThreadPointers, &needs.thread_pointers)]
            .into_iter()
            .chain(lazy_pointers)
        {
            for (index, &referee) in (0..).zip(&slots.entries) {
                let place = layout.synthetic(table) + 8 * index;
                match referee {
                    Referee::Global(id) if table == Synthetic::LazyPointers && needs.lazy.contains(referee) => {
                        let entry = stubs::helper_entry(layout, referee).0;
                        self.fixups.rebases.push(Rebase::new(place, entry));
                        self.bind(place, id, 0, BindKind::Lazy);
                        words.push((place, entry));
                    }
                    _ => {
                        self.pointer(place, referee, 0);
                        words.push((place, layout.address(referee).0));
                    }
                }
            }
        }
        words
    }

    fn data(&mut self) {
        let layout = self.layout;
        // Following the runs gives ascending places, which makes the sort cheap.
        for run in &layout.runs {
            let atoms = &layout.link.units[run.unit as usize].input_sections[run.section].atoms;
            let own = &layout.needs.pointers[run.unit as usize];
            let own = &own[own.partition_point(|pointer| (pointer.place.atom as usize) < atoms.start)..];
            for pointer in own.iter().take_while(|pointer| (pointer.place.atom as usize) < atoms.end) {
                let place = layout.spot(run.unit, pointer.place);
                if pointer.is_to_slot {
                    self.fixups.rebases.push(Rebase::new(place, layout.got_slot(pointer.referee).0));
                } else {
                    self.pointer(place, pointer.referee, pointer.addend);
                }
            }
        }
    }
}

/// Encodes the image's fixups. `segments` are the ranges of all its segments, in load-command order.
pub fn encode<'a>(
    layout: &MachOLayout<'_, 'a>,
    dependencies: &Dependencies<'a>,
    segments: &[Range<Addr>],
) -> Result<Encoded> {
    let settings = &layout.link.settings;
    let mut collector = Collector { layout, dependencies, fixups: Fixups::default() };
    collector.fixups.rebases.reserve(layout.needs.pointers.iter().map(Vec::len).sum());
    let mut encoded = Encoded { words: collector.slots(), ..Encoded::default() };
    collector.data();
    let mut fixups = collector.fixups;
    fixups.rebases.sort_by_key(|rebase| rebase.place);
    fixups.binds.sort_by_key(|bind| (bind.place, bind.kind));
    // The scan checked only each pointer's own section. Another section may have made its segment executable.
    for segment in layout.segments.iter().skip(1).filter(|segment| !layout.is_writable(segment)) {
        let mut places =
            fixups.rebases.iter().map(|rebase| rebase.place).chain(fixups.binds.iter().map(|bind| bind.place));
        if places.any(|place| segment.range.contains(&place)) {
            bail!(
                Refused,
                "segment {} holds both code and pointers that dyld must adjust",
                segment.name.escape_ascii()
            );
        }
    }
    encoded.binds_to_weak = fixups.binds.iter().any(|bind| bind.kind == BindKind::Weak);
    if settings.is_chained {
        // The first dyld to read chains knew only the format with absolute addresses, which have 36 bits.
        let by_offset = settings.target.deployment.is_as_new_as_macos(12) || layout.end().addr >= Addr(1 << 36);
        let format = if by_offset { PointerFormat::Offset } else { PointerFormat::Address };
        let chains = ChainLayout { segments, base: settings.base, page_size: settings.target.arch.page_size(), format };
        let table = emit::chained_fixups(&fixups, &chains, |place, word| encoded.words.push((place, word)))?;
        encoded.tables.push((Table::ChainedFixups, table));
        return Ok(encoded);
    }
    let overriding = layout.link.globals.all.iter().filter(|global| global.overrides);
    let overrides: Vec<_> = overriding.map(|global| global.name).collect();
    let emit::LazyBinds { opcodes: lazy, offsets: lazy_programs } = emit::lazy_bind_opcodes(&fixups.binds, segments)?;
    let tables = vec![
        (Table::Rebase, emit::rebase_opcodes(&fixups.rebases, segments)?),
        (Table::Bind, emit::bind_opcodes(&fixups.binds, segments)?),
        (Table::WeakBind, emit::weak_bind_opcodes(&fixups.binds, &overrides, segments)?),
        (Table::LazyBind, lazy),
    ];
    Ok(Encoded { tables, lazy_programs, ..encoded })
}
