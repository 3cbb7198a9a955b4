//! A finished link, played again from its map and its objects.
//!
//! The map gives each atom's address, and from those most referents follow. The rest are the
//! linker's choice: which copy of a string, which slot or thunk, whether a load was relaxed. We
//! read each choice from the image and check that it leads to the right thing. Then we fill in an
//! atom's fields ourselves, and compare it with the image byte for byte.

mod choices;
mod delay_init;
mod fields;
mod files;
mod indirect;
mod layout;
mod literals;
mod namesakes;
mod objects;
mod place;
mod referents;
mod replay;

use std::ops::Range;
use std::sync::OnceLock;

use foldhash::HashMap;
use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::symbols::{N_ABS, N_TYPE};
use rayon::prelude::*;

pub(crate) use self::fields::{Derived, Verdict};
pub(crate) use self::files::{Files, beside_map};
use self::indirect::Indirections;
pub(crate) use self::indirect::Pointee;
pub(crate) use self::layout::{Layout, is_made_by_linker};
use self::literals::Literals;
pub(crate) use self::place::{Piece, Placed, Treatment};
pub(crate) use self::referents::Location;
pub(crate) use self::replay::Replayed;
use super::trace::{FixedSlots, fixed_slots};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::Image;
use crate::read::runtime::Fixups;

pub(crate) struct Link<'a> {
    pub image: &'a Image<'a>,
    /// By the map's numbers; `None` for what is no object, or is not at hand.
    pub objects: Vec<Option<Placed<'a>>>,
    /// Thunks and islands, ascending.
    pub synthesized: Vec<Range<Addr>>,
    layout: &'a Layout<'a>,
    is_arm64: bool,
    globals: HashMap<&'a [u8], Pointee<'a>>,
    /// External symbols in sections that the linker merges.
    merged_globals: HashMap<&'a [u8], Location<'a>>,
    namesakes: OnceLock<namesakes::Index<'a>>,
    fixups: &'a Fixups<'a>,
    fixed_slots: FixedSlots,
    indirections: Indirections<'a>,
    literals: Literals<'a>,
}

/// The external symbols of one object that the link used.
#[derive(Default)]
struct Definitions<'a> {
    placed: Vec<(&'a [u8], Pointee<'a>)>,
    merged: Vec<(&'a [u8], Location<'a>)>,
}

impl<'a> Link<'a> {
    pub fn new(layout: &'a Layout<'a>, files: &'a Files<'a>, fixups: &'a Fixups<'a>) -> Result<Self> {
        let image = layout.image;
        let (objects, literals) =
            rayon::join(|| objects::place_all(layout, files), || Literals::new(image, &layout.literals));
        let mut link = Self {
            image,
            objects: objects?,
            synthesized: Vec::new(),
            layout,
            namesakes: OnceLock::new(),
            is_arm64: image.header.cputype == CPU_TYPE_ARM64,
            globals: HashMap::default(),
            merged_globals: HashMap::default(),
            fixed_slots: fixed_slots(image, fixups),
            fixups,
            indirections: Indirections::default(),
            literals,
        };
        link.define_globals();
        link.adopt_strangers()?;
        link.place_bound_merged_globals()?;
        let winner = |name: &[u8]| match link.globals.get(name) {
            Some(&Pointee::Local(addr)) => Some(addr),
            _ => None,
        };
        let has_weak = |placed: &&mut Placed| placed.pieces.iter().any(|piece| piece.is_weak);
        link.objects.par_iter_mut().flatten().filter(has_weak).for_each(|placed| placed.follow_winners(winner));
        if !layout.map.dead_stripped {
            link.check_all_listed()?;
        }
        link.indirections = link.find_indirections();
        Ok(link)
    }

    /// What the map calls one of its files.
    pub fn name(&self, file: usize) -> String {
        String::from_utf8_lossy(self.layout.map.files[file]).into_owned()
    }

    /// Each object at hand, with its number in the map.
    pub fn placed(&self) -> impl Iterator<Item = (usize, &Placed<'a>)> {
        self.objects.iter().enumerate().filter_map(|(file, placed)| Some((file, placed.as_ref()?)))
    }

    fn define_globals(&mut self) {
        let found: Vec<_> = self.objects.par_iter().flatten().map(|placed| self.definitions(placed)).collect();
        self.globals.reserve(found.iter().map(|found| found.placed.len()).sum());
        for Definitions { placed, merged } in found {
            self.globals.extend(placed);
            self.merged_globals.extend(merged);
        }
    }

    fn definitions(&self, placed: &Placed<'a>) -> Definitions<'a> {
        let (symbols, mut found) = (placed.object.symbols, Definitions::default());
        for (index, symbol) in symbols.iter().enumerate().filter(|(_, symbol)| symbol.is_external()) {
            let name = || symbols.name(&symbol);
            match placed.piece_of(index, &symbol) {
                Some((piece, offset)) if placed.defines(index, &symbol) => {
                    found.placed.extend(piece.addr_of(offset).map(|addr| (name(), Pointee::Local(addr))));
                }
                None if symbol.kind & N_TYPE == N_ABS => found.placed.push((name(), Pointee::Absolute(symbol.value))),
                Some((piece, _)) if placed.treatments[piece.section] == Treatment::Copied && piece.size() > 0 => {}
                _ if symbol.addr().is_some() => {
                    found.merged.push((name(), self.locate_definition(placed, index, &symbol)))
                }
                _ => {}
            }
        }
        found
    }

    /// Takes in the rows that name nothing in an object: common symbols, aliases, the linker's
    /// own code, and the symbols of objects that are not at hand.
    fn adopt_strangers(&mut self) -> Result<()> {
        let layout = self.layout;
        for (file, placed) in self.objects.iter().enumerate() {
            self.synthesized.extend(placed.iter().flat_map(|placed| placed.thunks.iter().cloned()));
            let is_object = layout.is_object(file);
            for row in placed.as_ref().map_or(&layout.rows[file], |placed| &placed.strangers).iter() {
                self.globals.entry(row.name).or_insert(Pointee::Local(row.addr));
                let is_code = row.size > 0 && self.image.section_at(row.addr).is_some_and(|section| section.is_code());
                let is_veneer =
                    || [&b".island"[..], b".thunk"].iter().any(|mark| memchr::memmem::find(row.name, mark).is_some());
                if is_code && (!is_object || is_veneer()) {
                    self.synthesized.push(row.addr..row.addr + row.size);
                } else if is_code && placed.as_ref().is_some_and(|placed| !placed.covers(row.addr)) {
                    let (object, symbol) = (self.name(file), row.name.escape_ascii());
                    bail!(Mismatch, "{object}: {STALE}: the map lists {symbol}, which it does not define");
                }
            }
        }
        self.synthesized.sort_unstable_by_key(|range| range.start);
        Ok(())
    }

    /// In a link that strips nothing, every symbol has a row.
    fn check_all_listed(&self) -> Result<()> {
        for (file, placed) in self.placed() {
            let lost = |piece: &&Piece| {
                piece.addr.is_none()
                    && piece.is_named
                    && !piece.is_weak
                    && piece.size() > 0
                    && placed.treatments[piece.section] == Treatment::Copied
                    // ld64 drops these with the weak functions that lost.
                    && placed.object.image.sections[piece.section].name != b"__gcc_except_tab"
            };
            let mut with_namesakes = None;
            let has_none = |piece: &&Piece| {
                let found = with_namesakes.get_or_insert_with(|| self.pieces_with_namesakes(placed));
                !found.contains(&(piece.section, piece.range.start))
            };
            if let Some(piece) = placed.pieces.iter().filter(lost).find(has_none) {
                let (object, symbol) = (self.name(file), placed.describe(piece, piece.range.start));
                bail!(
                    Mismatch,
                    "{object}: the map does not list {symbol}: the map is truncated, or the object has changed"
                );
            }
        }
        Ok(())
    }
}

/// How an error about a stale object starts.
pub(crate) const STALE: &str = "the object does not match the image";
