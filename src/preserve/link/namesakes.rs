//! Atoms that only a reference to them can place.
//!
//! Apple's current linker credits itself with each thread-local descriptor, and with each function
//! that it has folded into a twin. A folded function whose twin has the same name gets no row at all.
//! And after `ld -r`, one object may have two variables that differ in neither name nor content.
//! No hint or target is taken from such an atom, so it is enough that a reference leads to a row of its name.

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};
use goblin::mach::constants::S_THREAD_LOCAL_VARIABLES;

use super::{Link, Location, Piece, Placed, Pointee, is_made_by_linker};
use crate::addr::Addr;
use crate::read::Symbol;

pub(super) const SEGMENT_END: &[u8] = b"segment$end$";

/// The addresses of the map's rows and of the segments' ends, ascending, by name.
pub(super) type Index<'a> = HashMap<Cow<'a, [u8]>, Vec<Addr>>;

/// Whether a piece's own row, or the lack of one, leaves open where it is.
fn is_open(placed: &Placed, piece: &Piece) -> bool {
    let section = &placed.object.image.sections[piece.section];
    if section.is_code() || section.kind() == S_THREAD_LOCAL_VARIABLES {
        piece.addr.is_none() && piece.is_named
    } else {
        piece.has_rival && section.header.nreloc == 0
    }
}

impl<'a> Link<'a> {
    pub(super) fn namesakes(&self, name: &[u8]) -> &[Addr] {
        let index = self.namesakes.get_or_init(|| {
            let mut index = Index::default();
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

    /// Where a symbol went, if its piece is such an atom.
    #[inline]
    pub(super) fn locate_namesake(&self, placed: &Placed<'a>, piece: &Piece, symbol: &Symbol) -> Option<Location<'a>> {
        let is_placed = piece.addr.is_some() && !piece.has_rival;
        let name = (!is_placed && is_open(placed, piece)).then(|| placed.object.symbols.name(symbol))?;
        match *self.namesakes(name) {
            [] => None,
            [addr] => Some(Location::Known(Pointee::Local(addr))),
            _ => Some(Location::Namesake(name)),
        }
    }

    /// The section and offset of each of an object's unplaced pieces that a row's name accounts for.
    pub(super) fn pieces_with_namesakes(&self, placed: &Placed<'a>) -> HashSet<(usize, u64)> {
        let found = placed.object.symbols.iter().enumerate().filter_map(|(index, symbol)| {
            let (piece, _) = placed.piece_of(index, &symbol).filter(|found| found.0.addr.is_none())?;
            self.locate_namesake(placed, piece, &symbol).map(|_| (piece.section, piece.range.start))
        });
        found.collect()
    }
}
