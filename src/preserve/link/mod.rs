//! A finished link, played again from its map and its objects.
//!
//! The map gives each atom's address, and from those most referents follow. The rest are the
//! linker's choice: which copy of a string, which slot or thunk, whether a load was relaxed. We
//! read each choice from the image and check that it leads to the right thing. Then we fill in an
//! atom's fields ourselves, and compare it with the image byte for byte.

mod choices;
mod fields;
mod files;
mod indirect;
mod layout;
mod literals;
mod objects;
mod place;
mod referents;
mod replay;

use std::ops::Range;

use foldhash::HashMap;
use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::symbols::{N_ABS, N_TYPE};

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
use crate::read::link_map::Row;
use crate::read::runtime::Fixups;

pub(crate) struct Link<'a> {
    pub image: &'a Image<'a>,
    /// By the map's numbers; `None` for what is no object, or is not at hand.
    pub objects: Vec<Option<Placed<'a>>>,
    /// Thunks and islands, ascending.
    pub synthesized: Vec<Range<Addr>>,
    names: &'a [&'a [u8]],
    is_arm64: bool,
    globals: HashMap<&'a [u8], Pointee<'a>>,
    /// External symbols in sections that the linker merges.
    merged_globals: HashMap<&'a [u8], Location<'a>>,
    fixups: &'a Fixups<'a>,
    fixed_slots: FixedSlots,
    indirections: Indirections<'a>,
    literals: Literals<'a>,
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
            names: &layout.map.files,
            is_arm64: image.header.cputype == CPU_TYPE_ARM64,
            globals: HashMap::default(),
            merged_globals: HashMap::default(),
            fixed_slots: fixed_slots(image, fixups),
            fixups,
            indirections: Indirections::default(),
            literals,
        };
        link.define_globals();
        link.adopt_strangers(layout)?;
        for placed in link.objects.iter_mut().flatten().filter(|placed| placed.pieces.iter().any(|piece| piece.is_weak))
        {
            placed.follow_winners(|name| match link.globals.get(name) {
                Some(&Pointee::Local(addr)) => Some(addr),
                _ => None,
            });
        }
        if !layout.map.dead_stripped {
            link.check_all_listed()?;
        }
        link.indirections = link.find_indirections();
        Ok(link)
    }

    /// What the map calls one of its files.
    pub fn name(&self, file: usize) -> String {
        String::from_utf8_lossy(self.names[file]).into_owned()
    }

    /// Each object at hand, with its number in the map.
    pub fn placed(&self) -> impl Iterator<Item = (usize, &Placed<'a>)> {
        self.objects.iter().enumerate().filter_map(|(file, placed)| Some((file, placed.as_ref()?)))
    }

    fn define_globals(&mut self) {
        for placed in self.objects.iter().flatten() {
            let symbols = placed.object.symbols;
            for (index, symbol) in symbols.iter().enumerate().filter(|(_, symbol)| symbol.is_external()) {
                let pointee = match placed.piece_of(index, &symbol) {
                    Some((piece, offset)) if placed.defines(index, &symbol) => {
                        piece.addr_of(offset).map(Pointee::Local)
                    }
                    None if symbol.kind & N_TYPE == N_ABS => Some(Pointee::Absolute(symbol.value)),
                    Some((piece, _)) if placed.treatments[piece.section] == Treatment::Copied && piece.size() > 0 => {
                        None
                    }
                    _ => {
                        let location = symbol.addr().map(|_| self.locate_definition(placed, index, &symbol));
                        self.merged_globals.extend(location.map(|location| (symbols.name(&symbol), location)));
                        None
                    }
                };
                self.globals.extend(pointee.map(|pointee| (symbols.name(&symbol), pointee)));
            }
        }
    }

    /// Takes in the rows that name nothing in an object: common symbols, aliases, the linker's
    /// own code, and the symbols of objects that are not at hand.
    fn adopt_strangers(&mut self, layout: &Layout<'a>) -> Result<()> {
        for (file, placed) in self.objects.iter().enumerate() {
            let rows: &[Row] = match placed {
                Some(placed) => &placed.strangers,
                None => &layout.rows[file],
            };
            self.synthesized.extend(placed.iter().flat_map(|placed| placed.thunks.iter().cloned()));
            for row in rows {
                self.globals.entry(row.name).or_insert(Pointee::Local(row.addr));
                let is_code = row.size > 0 && self.image.section_at(row.addr).is_some_and(|section| section.is_code());
                let is_veneer =
                    [&b".island"[..], b".thunk"].iter().any(|mark| memchr::memmem::find(row.name, mark).is_some());
                if is_code && (is_veneer || !layout.is_object(file)) {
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
            };
            if let Some(piece) = placed.pieces.iter().find(lost) {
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
