//! Atoms that Apple's current linker does not list under their own object.
//!
//! It credits itself with each thread-local descriptor, and with each function that it has folded
//! into a twin. A folded function whose twin has the same name gets no row at all. Nothing is taken
//! from such an atom, so it is enough that a reference to it leads to a row of its name.

use foldhash::{HashMap, HashSet};
use goblin::mach::constants::S_THREAD_LOCAL_VARIABLES;

use super::{Link, Location, Piece, Placed, Pointee};
use crate::addr::Addr;
use crate::read::Section;

/// The addresses of the map's functions and descriptors, ascending, by name.
pub(super) type Index<'a> = HashMap<&'a [u8], Vec<Addr>>;

fn may_go_unlisted(section: &Section) -> bool {
    section.is_code() || section.kind() == S_THREAD_LOCAL_VARIABLES
}

impl<'a> Link<'a> {
    pub(super) fn namesakes(&self, name: &[u8]) -> &[Addr] {
        let index = self.namesakes.get_or_init(|| {
            let mut index = Index::default();
            for row in self.layout.map.rows.iter().flatten() {
                if self.image.section_at(row.addr).is_some_and(may_go_unlisted) && !row.name.starts_with(b"ltmp") {
                    index.entry(row.name).or_default().push(row.addr);
                }
            }
            for addrs in index.values_mut() {
                addrs.sort_unstable();
                addrs.dedup();
            }
            index
        });
        index.get(name).map_or(&[], Vec::as_slice)
    }

    /// Where a symbol went whose piece has no row under its object.
    pub(super) fn locate_namesake(&self, placed: &Placed, piece: &Piece, name: &'a [u8]) -> Location<'a> {
        if !may_go_unlisted(&placed.object.image.sections[piece.section]) {
            return Location::Missing;
        }
        match *self.namesakes(name) {
            [] => Location::Missing,
            [addr] => Location::Known(Pointee::Local(addr)),
            _ => Location::Namesake(name),
        }
    }

    /// The section and offset of each of an object's unplaced pieces that a row's name accounts for.
    pub(super) fn pieces_with_namesakes(&self, placed: &Placed<'a>) -> HashSet<(usize, u64)> {
        let symbols = placed.object.symbols;
        let found = symbols.iter().enumerate().filter_map(|(index, symbol)| {
            let (piece, _) = placed.piece_of(index, &symbol).filter(|found| found.0.addr.is_none())?;
            let location = self.locate_namesake(placed, piece, symbols.name(&symbol));
            (location != Location::Missing).then_some((piece.section, piece.range.start))
        });
        found.collect()
    }
}
