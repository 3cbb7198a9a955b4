//! What the object files say about data. `shrink` needs it to move and fold constants.

use std::ops::Range;

use super::link::{Derived, Piece, Placed, Treatment};
use crate::addr::Addr;
use crate::buckets::Buckets;
use crate::read::Image;

/// How the names begin that compilers give to constants whose address is unspecified.
///
/// Clang's `l_.str`, `l___const.` and `l_switch.table.` are left out. LLVM merges a `static const` with an equal one of
/// those, and the result keeps the anonymous name although its address matters.
const ANONYMOUS: [&[u8]; 4] = [b"l_anon.", b"l_alloc_", b"l_vtable.", b"lCPI"];

/// The facts about data that a sidecar holds from version 2 on. Every list is in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DataFacts {
    /// The atoms of the sections named `__const`.
    pub atoms: Vec<DataAtom>,
    /// The place and addend of each instruction and pointer whose addend is not zero.
    pub addends: Vec<(Addr, i64)>,
    /// An index of `addends`, which [`DataFacts::indexed`] makes.
    pub(super) addend_places: Buckets,
    /// The addresses of symbols that mark an edge and name no bytes, such as `section$end$...`.
    pub bounds: Vec<Addr>,
    /// Whether an object holds a difference of two addresses, one of which the map does not give.
    pub lacks_a_difference: bool,
}

/// A piece of an object's constants that the linker placed whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DataAtom {
    pub addr: Addr,
    /// The size includes the padding that follows the atom in its object.
    pub size: u32,
    /// The greatest alignment that the compiler can have given the atom, as a power of two.
    pub align: u8,
    /// Whether the program may not rely on the atom having an address of its own.
    pub is_anonymous: bool,
}

impl DataAtom {
    pub fn range(&self) -> Range<Addr> {
        self.addr..self.addr + self.size.into()
    }
}

impl DataFacts {
    /// The atoms and bounds of one object. [`DataFacts::note`] then adds what its relocations tell.
    pub(super) fn of_object(image: &Image, placed: &Placed, bounds: Vec<Addr>) -> Self {
        let (object, mut facts) = (&placed.object, Self { bounds, ..Self::default() });
        let is_constant = |piece: &Piece| {
            placed.treatments[piece.section] == Treatment::Copied
                && piece.size() > 0
                && piece
                    .live_addr()
                    .and_then(|addr| image.section_at(addr))
                    .is_some_and(|section| section.name == b"__const")
        };
        let (mut anonymous, mut named) = (Vec::new(), Vec::new());
        for (index, symbol) in object.symbols.iter().enumerate() {
            let Some((piece, offset)) = placed.piece_of(index, &symbol) else { continue };
            let name = || object.symbols.name(&symbol);
            if offset == piece.range.end && !name().starts_with(b"ltmp") {
                facts.bounds.extend(piece.addr_of(offset));
            } else if object.image.sections[piece.section].name == b"__const" && !name().starts_with(b"ltmp") {
                let is_anonymous = object.has_subsections() && offset == piece.range.start && is_anonymous(name());
                if is_anonymous { &mut anonymous } else { &mut named }.push((piece.section, piece.range.start));
            }
        }
        anonymous.sort_unstable();
        named.sort_unstable();
        for piece in placed.pieces.iter().filter(|piece| is_constant(piece)) {
            let (addr, key) = (piece.addr.unwrap_or_default(), (piece.section, piece.range.start));
            let section_align = object.image.sections[piece.section].header.align;
            facts.atoms.push(DataAtom {
                addr,
                size: piece.size() as u32,
                align: section_align.min(piece.range.start.trailing_zeros()).min(addr.0.trailing_zeros()) as u8,
                is_anonymous: anonymous.binary_search(&key).is_ok() && named.binary_search(&key).is_err(),
            });
        }
        facts
    }

    /// Records one relocated field of a live piece.
    #[inline]
    pub(super) fn note(&mut self, field: &Derived) {
        let is_difference = field.relocation.subtrahend.is_some();
        if is_difference {
            self.lacks_a_difference |= field.referent.is_none() || field.origin.is_none();
        } else if untagged(field.addend) != 0 && field.referent.is_some() {
            self.addends.push((field.place, untagged(field.addend)));
        }
    }

    pub(super) fn merge<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let mut merged = Self::default();
        for part in parts {
            merged.atoms.extend(&part.atoms);
            merged.addends.extend(&part.addends);
            merged.bounds.extend(&part.bounds);
            merged.lacks_a_difference |= part.lacks_a_difference;
        }
        // Where a linker has folded a named constant with an anonymous one, the result counts as named.
        merged.atoms.sort_by_key(|atom| (atom.addr, atom.is_anonymous));
        merged.atoms.dedup_by_key(|atom| atom.addr);
        merged.addends.sort_unstable();
        merged.addends.dedup_by_key(|addend| addend.0);
        merged.bounds.sort_unstable();
        merged.bounds.dedup();
        merged.indexed()
    }

    /// Makes [`DataFacts::addend_at`] quick. No addend may be added afterwards.
    pub(super) fn indexed(self) -> Self {
        Self { addend_places: Buckets::new(&self.addends, |&(place, _)| place), ..self }
    }

    #[inline]
    pub(super) fn addend_at(&self, place: Addr) -> i64 {
        let nearest = self.addend_places.last_up_to(&self.addends, place, |&(place, _)| place);
        nearest.filter(|&&(found, _)| found == place).map_or(0, |&(_, addend)| addend)
    }
}

/// An addend without the tag that a pointer may carry in its top byte, as C++ type information does.
pub(super) fn untagged(addend: i64) -> i64 {
    addend << 8 >> 8
}

fn is_anonymous(name: &[u8]) -> bool {
    // ThinLTO shares a private constant among modules by giving it a hidden name with `.llvm.` in it. It
    // does the same for static variables, so only a form that no identifier can take counts as anonymous.
    let is_hash = |rest: &[u8]| rest.get(..32).is_some_and(|hash| hash.iter().all(u8::is_ascii_hexdigit));
    let is_promoted =
        name.strip_prefix(b"_anon.").is_some_and(is_hash) && memchr::memmem::find(name, b".llvm.").is_some();
    is_promoted || ANONYMOUS.iter().any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_compilers_own_names_are_anonymous() {
        let hash = "0123456789abcdef0123456789abcdef";
        let own = [format!("l_anon.{hash}.7"), format!("_anon.{hash}.7.llvm.12"), format!("l_alloc_{hash}")];
        assert!(own.iter().all(|name| is_anonymous(name.as_bytes())));
        assert!(is_anonymous(b"lCPI0_1"));
        assert!(!["l_.str.3", "l_switch.table.f", "l___const.f.x"].iter().any(|name| is_anonymous(name.as_bytes())));
        // A static variable `table` in a function `anon` or `vtable` is named data.
        let named =
            ["_anon.table", "_vtable.table.llvm.1", "_alloc_table", "_alloc_x.llvm.1", "lJTI0_0", "l__swift5_type"];
        assert!(!named.iter().any(|name| is_anonymous(name.as_bytes())));
    }
}
