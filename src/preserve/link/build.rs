//! Puts a [`FinishedLink`] together from a map and its objects.

use std::sync::OnceLock;

use foldhash::HashMap;
use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::symbols::{N_ABS, N_TYPE};
use rayon::prelude::*;

use super::files::Files;
use super::finished::{FinishedLink, Indirections, Location, Pointee};
use super::layout::MapLayout;
use super::literals::Literals;
use super::objects;
use super::objects::STALE;
use super::pieces::{Piece, Placed, Treatment};
use crate::error::{Result, bail};
use crate::preserve::trace::fixed_slots;
use crate::read::runtime::Fixups;

/// The external symbols of one object that the link used.
#[derive(Default)]
struct Definitions<'a> {
    placed: Vec<(&'a [u8], Pointee<'a>)>,
    merged: Vec<(&'a [u8], Location<'a>)>,
}

impl<'a> FinishedLink<'a> {
    pub fn new(layout: &'a MapLayout<'a>, files: &'a Files<'a>, fixups: &'a Fixups<'a>) -> Result<Self> {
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
        link.add_unmatched_rows()?;
        link.place_bound_merged_globals()?;
        let winner = |name: &[u8]| match link.globals.get(name) {
            Some(&Pointee::Local(addr)) => Some(addr),
            _ => None,
        };
        let has_weak = |placed: &&mut Placed| placed.pieces.iter().any(|piece| piece.is_weak);
        link.objects
            .par_iter_mut()
            .flatten()
            .filter(has_weak)
            .for_each(|placed| placed.resolve_weak_duplicates(winner));
        if !layout.map.dead_stripped {
            link.check_all_listed()?;
        }
        link.indirections = link.find_indirections();
        Ok(link)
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

    /// Takes in the rows that name nothing in any object: common symbols, aliases, the linker's own code,
    /// and the symbols of objects that are not available.
    fn add_unmatched_rows(&mut self) -> Result<()> {
        let layout = self.layout;
        for (file, placed) in self.objects.iter().enumerate() {
            self.synthesized.extend(placed.iter().flat_map(|placed| placed.thunks.iter().cloned()));
            let is_object = layout.is_object(file);
            for row in placed.as_ref().map_or(&layout.rows[file], |placed| &placed.unmatched_rows).iter() {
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

    /// Checks that every symbol has a row, as it must if the link did no dead stripping.
    fn check_all_listed(&self) -> Result<()> {
        for (file, placed) in self.placed() {
            let lost = |piece: &&Piece| {
                piece.addr.is_none()
                    && piece.is_named
                    && !piece.is_weak
                    && piece.size() > 0
                    && placed.treatments[piece.section] == Treatment::Copied
                    // ld64 drops the exception tables of weak functions that were not chosen.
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
