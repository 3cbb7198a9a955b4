//! Where a relocation's referent went.

use goblin::mach::symbols::{N_ABS, N_TYPE};

use super::finished::{FinishedLink, Located, Location, Pointee};
use super::literals::{FirstCopy, Literal};
use super::namesakes::SEGMENT_END;
use super::pieces::{Piece, Placed, Treatment};
use crate::addr::Addr;
use crate::read::Symbol;
use crate::read::link_inputs::Referent;

impl<'a> FinishedLink<'a> {
    /// Finds where one of an object's referents went.
    pub fn locate(&self, placed: &Placed<'a>, referent: Referent, addend: i64) -> Located<'a> {
        match referent {
            Referent::Symbol(index) => Located { location: self.locate_symbol(placed, index as usize), addend },
            Referent::Section(index) => {
                let piece = placed.piece_at(index as usize, addend);
                Located { location: self.locate_offset(placed, index as usize, piece, addend), addend: 0 }
            }
        }
    }

    pub(super) fn locate_symbol(&self, placed: &Placed<'a>, index: usize) -> Location<'a> {
        let Some(symbol) = placed.object.symbols.get(index) else { return Location::Missing };
        if symbol.kind & N_TYPE == N_ABS {
            return Location::Known(Pointee::Absolute(symbol.value));
        }
        let piece = placed.piece_of(index, &symbol).map(|found| found.0);
        if symbol.is_external() && piece.is_none_or(|piece| piece.is_weak || piece.addr.is_none()) {
            let found = self.locate_name(placed.object.symbols.name(&symbol));
            if found != Location::Missing {
                return found;
            }
        }
        self.locate_definition(placed, index, &symbol)
    }

    /// Where this object's own definition of a symbol went.
    pub(super) fn locate_definition(&self, placed: &Placed<'a>, index: usize, symbol: &Symbol) -> Location<'a> {
        let piece = placed.piece_of(index, symbol).map(|found| found.0);
        let Some(addr) = symbol.addr() else { return Location::Missing };
        let section = usize::from(symbol.section) - 1;
        let offset = addr - placed.object.image.sections[section].addr;
        let namesake = piece.and_then(|piece| self.locate_namesake(placed, piece, symbol));
        namesake.unwrap_or_else(|| self.locate_offset(placed, section, piece, offset))
    }

    fn locate_offset(&self, placed: &Placed<'a>, section: usize, piece: Option<&Piece>, offset: i64) -> Location<'a> {
        if let Some(addr) = piece.and_then(|piece| piece.addr_of(offset as u64)) {
            return Location::Known(Pointee::Local(addr));
        }
        let name = placed.object.image.sections[section].name;
        let is_in_own_section = |addr| self.image.section_at(addr).is_some_and(|found| found.name == name);
        match placed.treatments[section] {
            Treatment::Literals(size) => match Literal::at(placed.object.image.sections[section].data, size, offset) {
                Some(literal) => match self.literals.find(&literal) {
                    // A string that is whole only in another section has been merged into a tail in its own.
                    Some(FirstCopy { addr, is_unique: true }) if size != 0 || is_in_own_section(addr) => {
                        Location::Known(Pointee::Local(addr))
                    }
                    _ => Location::Literal(literal),
                },
                None => Location::Missing,
            },
            Treatment::Copied if piece.is_some_and(|piece| piece.is_named && piece.size() > 0) => Location::Missing,
            _ => Location::Unlisted,
        }
    }

    fn locate_name(&self, name: &'a [u8]) -> Location<'a> {
        if let Some(&pointee) = self.globals.get(name) {
            Location::Known(pointee)
        } else if let Some(&location) = self.merged_globals.get(name) {
            location
        } else if self.indirections.imports.contains(name) {
            Location::Known(Pointee::Import(name, 0))
        } else if name.starts_with(SEGMENT_END) && !self.namesakes(name).is_empty() {
            Location::Namesake(name)
        } else if let Some(addr) = self.linker_symbol(name) {
            Location::Known(Pointee::Local(addr))
        } else {
            let made_by_linker: [&[u8]; 4] = [b"_objc_msgSend$", b"_objc_msgSendClass$", b"section$", b"segment$"];
            let unlisted = made_by_linker.iter().any(|start| name.starts_with(start));
            if unlisted { Location::Unlisted } else { Location::Missing }
        }
    }

    /// The symbols that a linker defines: the header's, and the bounds of sections and segments.
    fn linker_symbol(&self, name: &[u8]) -> Option<Addr> {
        if name == b"___dso_handle" || name.starts_with(b"__mh_") && name.ends_with(b"_header") {
            return Some(self.image.base());
        }
        let (edge, range) = match str::from_utf8(name).ok()?.split('$').collect::<Vec<_>>()[..] {
            ["section", edge, segment, section] => (edge, self.image.section(segment, section)?.range()),
            ["segment", edge @ "start", segment] => (edge, self.image.segment(segment)?.range()),
            _ => return None,
        };
        Some(if edge == "start" { range.start } else { range.end })
    }

    /// The bounds of sections and segments that an object refers to, wherever the linker may have put them.
    pub fn bounds_named_by(&self, placed: &Placed<'a>) -> Vec<Addr> {
        let (symbols, mut bounds) = (placed.object.symbols, Vec::new());
        for name in symbols.iter().filter(|symbol| symbol.addr().is_none()).map(|symbol| symbols.name(&symbol)) {
            if name.starts_with(SEGMENT_END) {
                bounds.extend(self.namesakes(name));
            } else if name.starts_with(b"section$") || name.starts_with(b"segment$") {
                bounds.extend(self.linker_symbol(name));
            }
        }
        bounds
    }

    /// Whether a referent with this `location` may be at `addr`.
    pub(super) fn admits(&self, location: Location, addr: Addr) -> bool {
        match location {
            Location::Known(pointee) => pointee == Pointee::Local(addr),
            Location::Literal(literal) => literal.is_at(self.image, addr),
            Location::Namesake(name) => self.namesakes(name).binary_search(&addr).is_ok(),
            Location::Unlisted => {
                self.image.segments.iter().any(|segment| {
                    segment.initial_protection != 0 && (segment.addr..=segment.range().end).contains(&addr)
                })
            }
            Location::Missing => false,
        }
    }
}
