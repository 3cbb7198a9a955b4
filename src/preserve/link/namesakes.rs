//! Atoms whose address the map leaves open, so that only a reference to them can show it.
//!
//! There are three cases. Apple's current linker lists thread-local descriptors, and functions that it has
//! folded, under its own name and not their object's. A folded function has no row at all if the surviving
//! copy has the same name. And after `ld -r`, one object may have two variables with the same name and the
//! same content.
//!
//! No hint or target is taken from such an atom, so it is enough that a reference reaches a *namesake*: any
//! row with the atom's name.

use foldhash::HashSet;
use goblin::mach::constants::S_THREAD_LOCAL_VARIABLES;

use super::finished::{FinishedLink, Location, NameIndex, Pointee};
use super::layout::is_made_by_linker;
use super::pieces::{Piece, Placed};
use crate::addr::Addr;
use crate::read::Symbol;

pub(super) const SEGMENT_END: &[u8] = b"segment$end$";

/// Whether a piece's own row, or its lack of one, leaves the piece's address open.
fn is_open(placed: &Placed, piece: &Piece) -> bool {
    let section = &placed.object.image.sections[piece.section];
    if section.is_code() || section.kind() == S_THREAD_LOCAL_VARIABLES {
        piece.addr.is_none() && piece.is_named
    } else {
        piece.is_ambiguous && section.header.nreloc == 0
    }
}

impl<'a> FinishedLink<'a> {
    /// The addresses of the rows called `name`, ascending.
    pub(super) fn namesakes(&self, name: &[u8]) -> &[Addr] {
        let index = self.namesakes.get_or_init(|| {
            let mut index = NameIndex::default();
            for row in self.layout.map.rows.iter().flatten() {
                if !row.name.starts_with(b"ltmp") && !self.image.section_at(row.addr).is_some_and(is_made_by_linker) {
                    index.entry(row.name.into()).or_default().push(row.addr);
                }
            }
            for (number, segment) in self.image.segments.iter().enumerate() {
                // lld ends a segment with its last page, and ld64 with its last section.
                let sections = self.image.sections.iter().filter(|section| section.segment == number);
                let ends = sections.map(|section| section.range().end).max().into_iter().chain([segment.range().end]);
                index.insert([SEGMENT_END, segment.name].concat().into(), ends.collect());
            }
            for addrs in index.values_mut() {
                addrs.sort_unstable();
                addrs.dedup();
            }
            index
        });
        index.get(name).map_or(&[], Vec::as_slice)
    }

    /// Where a symbol went, if the map leaves its piece's address open and has rows with its name.
    #[inline]
    pub(super) fn locate_namesake(&self, placed: &Placed<'a>, piece: &Piece, symbol: &Symbol) -> Option<Location<'a>> {
        let is_placed = piece.addr.is_some() && !piece.is_ambiguous;
        let name = (!is_placed && is_open(placed, piece)).then(|| placed.object.symbols.name(symbol))?;
        match *self.namesakes(name) {
            [] => None,
            [addr] => Some(Location::Known(Pointee::Local(addr))),
            _ => Some(Location::Namesake(name)),
        }
    }

    /// The section and offset of each piece of an object that has no address but does have a namesake.
    pub(super) fn pieces_with_namesakes(&self, placed: &Placed<'a>) -> HashSet<(usize, u64)> {
        let found = placed.object.symbols.iter().enumerate().filter_map(|(index, symbol)| {
            let (piece, _) = placed.piece_of(index, &symbol).filter(|found| found.0.addr.is_none())?;
            self.locate_namesake(placed, piece, &symbol).map(|_| (piece.section, piece.range.start))
        });
        found.collect()
    }
}
