//! Cuts an object into pieces, as its linker did, and keeps each piece's address in the image.

mod rows;

use std::ops::Range;

use goblin::mach::constants::{
    S_4BYTE_LITERALS, S_8BYTE_LITERALS, S_16BYTE_LITERALS, S_ATTR_DEBUG, S_CSTRING_LITERALS, S_LITERAL_POINTERS,
    S_NON_LAZY_SYMBOL_POINTERS,
};
use goblin::mach::symbols::N_WEAK_DEF;

use super::layout::Rows;
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::input::warm;
use crate::read::link_inputs::{Object, Referent};
use crate::read::{Image, Section, Symbol};

const N_ALT_ENTRY: u16 = 0x200;
const NONE: u32 = u32::MAX;

/// What a linker does with an input section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    /// It copies the atoms and fills in their fields.
    Copied,
    /// It places the atoms but may edit them: Objective-C metadata.
    Edited,
    /// It keeps one of each value, of this size; 0 for C strings.
    Literals(usize),
    /// It keeps one of each record, judged by what the record points to.
    Merged,
    /// It builds tables of its own from it.
    Unwind,
    /// It leaves it out.
    Dropped,
}

impl Treatment {
    pub fn of(section: &Section) -> Self {
        match (section.kind(), section.name) {
            (_, b"__eh_frame" | b"__compact_unwind") => Self::Unwind,
            (_, b"__llvm_addrsig" | b"__objc_imageinfo") => Self::Dropped,
            _ if section.header.flags & S_ATTR_DEBUG != 0 || section.segment_name == b"__LLVM" => Self::Dropped,
            (S_CSTRING_LITERALS, _) => Self::Literals(0),
            (S_4BYTE_LITERALS, _) => Self::Literals(4),
            (S_8BYTE_LITERALS, _) => Self::Literals(8),
            (S_16BYTE_LITERALS, _) => Self::Literals(16),
            (S_LITERAL_POINTERS | S_NON_LAZY_SYMBOL_POINTERS, _) => Self::Merged,
            (_, b"__cfstring" | b"__ustring" | b"__objc_selrefs" | b"__objc_classrefs" | b"__objc_superrefs") => {
                Self::Merged
            }
            (_, name) if name.starts_with(b"__objc_") => Self::Edited,
            _ => Self::Copied,
        }
    }
}

/// A part of an input section that stays in one piece.
#[derive(Clone, Debug, Default)]
pub(crate) struct Piece {
    /// An index into the object's sections.
    pub section: usize,
    /// Offsets in that section.
    pub range: Range<u64>,
    /// Where it is, or where the twin is that took its place. `None` if the map does not say.
    pub addr: Option<Addr>,
    /// Whether the bytes at `addr` are this piece's own.
    pub is_live: bool,
    /// Whether it has any symbol.
    pub is_labelled: bool,
    /// Whether it has a symbol that every linker's map would list.
    pub is_named: bool,
    /// Whether another object's definition may replace it.
    pub is_weak: bool,
    /// Whether a row of its name would fit another piece of the object as well.
    pub has_rival: bool,
    has_sized_row: bool,
    has_external_row: bool,
}

impl Piece {
    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The address of an offset in its section.
    pub fn addr_of(&self, offset: u64) -> Option<Addr> {
        Some(self.addr? + offset.wrapping_sub(self.range.start))
    }

    pub fn live_addr(&self) -> Option<Addr> {
        self.addr.filter(|_| self.is_live)
    }
}

/// An object, with the place that a link gave each of its pieces.
pub(crate) struct Placed<'a> {
    pub object: Object<'a>,
    pub treatments: Vec<Treatment>,
    /// By section and offset. Only copied and edited sections have any.
    pub pieces: Vec<Piece>,
    /// For each section, where its pieces start; then their count.
    first_pieces: Vec<u32>,
    /// For each symbol, an index into `pieces`.
    piece_of: Vec<u32>,
    /// For each symbol, whether the map lists it under this object.
    listed: Vec<bool>,
    /// The rows that name nothing in the object.
    pub strangers: Rows<'a>,
    /// Functions that the linker folded, leaving a branch to the twin.
    pub thunks: Vec<Range<Addr>>,
}

impl<'a> Placed<'a> {
    pub fn new(image: &Image, data: &'a [u8], rows: &Rows<'a>) -> Result<Self> {
        let object = Object::parse(data)?;
        if object.image.header.cputype != image.header.cputype || object.image.sections.len() > 255 {
            bail!(Mismatch, "it is for another architecture, or has too many sections");
        }
        let treatments = object.image.sections.iter().map(Treatment::of).collect();
        let piece_of = vec![NONE; object.symbols.entries.len()];
        let listed = vec![false; piece_of.len()];
        let mut placed = Self {
            listed,
            object,
            treatments,
            piece_of,
            pieces: Vec::new(),
            first_pieces: Vec::new(),
            strangers: Rows::default(),
            thunks: Vec::new(),
        };
        warm(placed.object.symbols.strings);
        let labels = placed.labels()?;
        placed.cut(&labels);
        placed.place_named(image, &labels, rows)?;
        placed.place_unnamed(image);
        let subsections = placed.object.has_subsections();
        for piece in &mut placed.pieces {
            // lld lists the local labels of a weak definition that lost, at the winner's address.
            piece.is_live = piece.has_sized_row && (piece.has_external_row || !piece.is_weak || !subsections);
        }
        Ok(placed)
    }

    /// The piece that holds a symbol, and the symbol's offset in its section.
    #[inline]
    pub fn piece_of(&self, index: usize, symbol: &Symbol) -> Option<(&Piece, u64)> {
        let piece = self.pieces.get(self.piece_of[index] as usize)?;
        Some((piece, symbol.value - self.object.image.sections[piece.section].addr.0))
    }

    /// Whether this object's definition of an external symbol is the one that the link used.
    pub fn defines(&self, index: usize, symbol: &Symbol) -> bool {
        let is_live = || self.piece_of(index, symbol).is_some_and(|(piece, _)| piece.is_live);
        self.listed[index] || symbol.desc & N_WEAK_DEF == 0 && is_live()
    }

    /// Whether one of its live pieces holds an address.
    pub fn covers(&self, addr: Addr) -> bool {
        self.pieces
            .iter()
            .any(|piece| piece.live_addr().is_some_and(|start| (start..start + piece.size()).contains(&addr)))
    }

    pub fn pieces_in(&self, section: usize) -> &[Piece] {
        &self.pieces[self.first_pieces[section] as usize..self.first_pieces[section + 1] as usize]
    }

    /// The piece that holds an offset of a section, or the nearest one.
    pub fn piece_at(&self, section: usize, offset: i64) -> Option<&Piece> {
        let pieces = self.pieces_in(section);
        pieces.get(pieces.partition_point(|piece| piece.range.start as i64 <= offset).saturating_sub(1))
    }

    /// The piece at one of the object's own addresses. It is quick if that follows the piece of index `near`,
    /// which it updates.
    #[inline]
    pub fn piece_near(&self, addr: Addr, near: &mut usize) -> Option<&Piece> {
        let holds =
            |index: &usize| self.pieces.get(*index).is_some_and(|piece| self.own_addresses(piece).contains(&addr));
        let search = || {
            let sections = &self.object.image.sections;
            let section = sections.iter().position(|section| section.range().contains(&addr))?;
            let before = self.pieces_in(section).partition_point(|piece| self.own_addresses(piece).start <= addr);
            Some(self.first_pieces[section] as usize + before.checked_sub(1)?)
        };
        *near = (*near..*near + 8).find(holds).or_else(search)?;
        Some(&self.pieces[*near])
    }

    /// Where a piece lies in its object.
    #[inline]
    pub fn own_addresses(&self, piece: &Piece) -> Range<Addr> {
        let start = self.object.image.sections[piece.section].addr;
        start + piece.range.start..start + piece.range.end
    }

    /// Brings into the cache what relocations will read at random.
    pub(super) fn warm(&self) {
        let sections = self.object.image.sections.iter().zip(&self.treatments);
        let literals = sections.filter(|(_, treatment)| matches!(treatment, Treatment::Literals(_)));
        literals.for_each(|(section, _)| warm(section.data));
        warm(self.object.symbols.entries);
        warm(self.object.symbols.strings);
        warm(&self.piece_of);
        self.pieces.iter().for_each(|piece| _ = std::hint::black_box(piece.is_live));
    }

    /// The address of `referent + addend`, if that lies in a live piece of this object.
    pub fn live_addr(&self, referent: Referent, addend: i64) -> Option<Addr> {
        let (section, offset) = match referent {
            Referent::Section(index) => (index as usize, addend),
            Referent::Symbol(index) => {
                let (piece, offset) = self.piece_of(index as usize, &self.object.symbols.get(index as usize)?)?;
                (piece.section, addend.wrapping_add_unsigned(offset))
            }
        };
        self.piece_at(section, offset).filter(|piece| piece.is_live)?.addr_of(offset as u64)
    }

    /// Empty if the piece is zero-filled.
    pub fn bytes(&self, piece: &Piece) -> &'a [u8] {
        let data = self.object.image.sections[piece.section].data;
        data.get(piece.range.start as usize..piece.range.end as usize).unwrap_or_default()
    }

    /// Gives each weak definition that lost the address of the one that won, unless the linker kept both.
    pub fn follow_winners(&mut self, global: impl Fn(&[u8]) -> Option<Addr>) {
        for (index, symbol) in self.object.symbols.iter().enumerate().filter(|(_, symbol)| symbol.is_external()) {
            let is_open = |piece: &Piece| piece.addr.is_none() || piece.has_sized_row && !piece.is_live;
            if let Some((piece, offset)) = self.piece_of(index, &symbol).filter(|found| is_open(found.0)) {
                let start =
                    global(self.object.symbols.name(&symbol)).map(|addr| addr + piece.range.start.wrapping_sub(offset));
                let piece = &mut self.pieces[self.piece_of[index] as usize];
                // lld keeps a loser whose symbol does not start it, as when data precedes a function.
                piece.is_live =
                    piece.addr.is_some() && start.is_some() && piece.addr != start && offset > piece.range.start;
                piece.addr = piece.addr.or(start);
            }
        }
    }

    /// The symbols of the sections that have pieces, in order of section and offset.
    fn labels(&self) -> Result<Vec<Label<'a>>> {
        let mut labels = Vec::with_capacity(self.object.symbols.entries.len());
        for (index, symbol) in self.object.symbols.iter().enumerate() {
            let Some(addr) = symbol.addr() else { continue };
            let number = usize::from(symbol.section).wrapping_sub(1);
            let section = self.object.image.sections.get(number);
            let Some(section) = section.filter(|section| (section.addr..=section.range().end).contains(&addr)) else {
                bail!(
                    Malformed,
                    "symbol {} lies outside its section",
                    self.object.symbols.name(&symbol).escape_ascii()
                );
            };
            if matches!(self.treatments[number], Treatment::Copied | Treatment::Edited) {
                let name = self.object.symbols.name(&symbol);
                labels.push(Label { section: number, offset: addr.0 - section.addr.0, index, name, symbol });
            }
        }
        labels.sort_by_key(|label| (label.section, label.offset));
        Ok(labels)
    }

    fn cut(&mut self, mut labels: &[Label]) {
        let subsections = self.object.has_subsections();
        self.pieces.reserve_exact(if subsections { labels.len() } else { 0 } + self.treatments.len());
        for (section, header) in self.object.image.sections.iter().enumerate() {
            self.first_pieces.push(self.pieces.len() as u32);
            if !matches!(self.treatments[section], Treatment::Copied | Treatment::Edited) {
                continue;
            }
            let mut piece = Piece { section, range: 0..header.size, ..Piece::default() };
            let count = labels.partition_point(|label| label.section == section);
            for label in labels.split_off(..count).unwrap_or_default() {
                let cuts = subsections && label.symbol.desc & N_ALT_ENTRY == 0 && !label.name.starts_with(b"L");
                if cuts && label.offset > piece.range.start {
                    let next = Piece { section, range: label.offset..header.size, ..Piece::default() };
                    piece.range.end = label.offset;
                    self.pieces.push(std::mem::replace(&mut piece, next));
                }
                piece.is_labelled = true;
                piece.is_named |= !matches!(label.name, [] | [b'l' | b'L', ..]);
                piece.is_weak |= label.symbol.is_external() && label.symbol.desc & N_WEAK_DEF != 0;
                self.piece_of[label.index] = self.pieces.len() as u32;
            }
            self.pieces.push(piece);
        }
        self.first_pieces.push(self.pieces.len() as u32);
    }
}

struct Label<'a> {
    section: usize,
    offset: u64,
    /// Its position in the symbol table.
    index: usize,
    name: &'a [u8],
    symbol: Symbol,
}
