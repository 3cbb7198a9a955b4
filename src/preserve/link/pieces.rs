//! Cuts an object into pieces, as its linker did, and keeps each piece's address in the image.

use std::ops::Range;

use goblin::mach::constants::{
    S_4BYTE_LITERALS, S_8BYTE_LITERALS, S_16BYTE_LITERALS, S_ATTR_DEBUG, S_CSTRING_LITERALS, S_LITERAL_POINTERS,
    S_NON_LAZY_SYMBOL_POINTERS,
};
use goblin::mach::symbols::N_WEAK_DEF;
use object::macho::N_ALT_ENTRY;

use super::layout::Rows;
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::input::warm;
use crate::read::link_inputs::{Object, Referent, Relocation};
use crate::read::{Image, Section, Symbol};

pub(super) const NONE: u32 = u32::MAX;

/// What a linker does with an input section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    /// The linker copies the atoms and fills in their fields.
    Copied,
    /// The linker places the atoms but may edit them, as it does Objective-C metadata.
    Edited,
    /// The linker keeps one copy of each value. The values have this size, or are C strings if it is 0.
    Literals(usize),
    /// The linker keeps one copy of each record, comparing records by what they point to.
    Merged,
    /// The linker builds its own unwind tables from the section.
    Unwind,
    /// The linker leaves the section out.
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
    /// The address of the piece, or of the copy that it was folded into. `None` if the map does not say.
    pub addr: Option<Addr>,
    /// Whether the bytes at `addr` are this piece's own.
    pub is_live: bool,
    /// Whether the piece has any symbol.
    pub is_labelled: bool,
    /// Whether the piece has a symbol that every linker's map would list.
    pub is_named: bool,
    /// Whether another object's definition may replace the piece.
    pub is_weak: bool,
    /// Whether a row with this piece's name would fit another piece of the object equally well.
    pub is_ambiguous: bool,
    pub(super) has_sized_row: bool,
    pub(super) has_external_row: bool,
}

impl Piece {
    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The address in the image of `offset` in the piece's section.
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
    /// Sorted by section and offset. Only copied and edited sections have pieces.
    pub pieces: Vec<Piece>,
    /// For each section, the index of its first piece. The last element is the number of pieces.
    first_pieces: Vec<u32>,
    /// For each symbol, an index into `pieces`, or [`NONE`].
    pub(super) piece_of: Vec<u32>,
    /// For each symbol, whether the map lists it under this object.
    pub(super) listed: Vec<bool>,
    /// The rows that name nothing in the object.
    pub unmatched_rows: Rows<'a>,
    /// The functions that the linker folded, leaving only a branch to the surviving copy.
    pub thunks: Vec<Range<Addr>>,
}

impl<'a> Placed<'a> {
    /// Parses an object that is not yet cut into pieces.
    pub(super) fn parse(image: &Image, data: &'a [u8]) -> Result<Self> {
        let object = Object::parse(data)?;
        if object.image.header.cputype != image.header.cputype || object.image.sections.len() > 255 {
            bail!(Mismatch, "it is for another architecture, or has too many sections");
        }
        let treatments = object.image.sections.iter().map(Treatment::of).collect();
        let piece_of = vec![NONE; object.symbols.entries.len()];
        let listed = vec![false; piece_of.len()];
        let placed = Self {
            listed,
            object,
            treatments,
            piece_of,
            pieces: Vec::new(),
            first_pieces: Vec::new(),
            unmatched_rows: Rows::default(),
            thunks: Vec::new(),
        };
        warm(placed.object.symbols.strings);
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

    /// Whether one of the object's live pieces holds `addr`.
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

    /// The piece at `addr`, an address in the object file. The search is quick if the piece is at index
    /// `near` or soon after, and it updates `near`.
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

    /// Brings into the processor's cache the tables that relocations will read in random order.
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

    /// The piece's bytes in the object. They are empty if the piece is zero-filled.
    pub fn bytes(&self, piece: &Piece) -> &'a [u8] {
        let data = self.object.image.sections[piece.section].data;
        data.get(piece.range.start as usize..piece.range.end as usize).unwrap_or_default()
    }

    pub fn sorted_relocations(&self, section: &Section) -> Result<Vec<Relocation>> {
        self.object.ascending_relocations(section)?.collect()
    }

    /// The name of a symbol or a section.
    pub fn referent_name(&self, referent: Referent) -> &'a [u8] {
        let symbols = self.object.symbols;
        match referent {
            Referent::Symbol(index) => symbols.get(index as usize).map_or(b"", |symbol| symbols.name(&symbol)),
            Referent::Section(index) => self.object.image.sections[index as usize].name,
        }
    }

    /// Names `offset` in a piece's section, as in `symbol+0x10`. The search is slow, so use it only for messages.
    pub fn describe(&self, piece: &Piece, offset: u64) -> String {
        let (symbols, section) = (self.object.symbols, &self.object.image.sections[piece.section]);
        let nearest = symbols
            .iter()
            .filter(|symbol| usize::from(symbol.section) == piece.section + 1)
            .filter_map(|symbol| Some((symbol.addr()?.0 - section.addr.0, symbols.name(&symbol))))
            .filter(|&(start, _)| (piece.range.start..=offset).contains(&start))
            .max_by_key(|&(start, name)| (start, !name.starts_with(b"ltmp")));
        match nearest {
            Some((start, name)) if start == offset => name.escape_ascii().to_string(),
            Some((start, name)) => format!("{}+{:#x}", name.escape_ascii(), offset - start),
            None => format!("{}+{offset:#x}", section.full_name()),
        }
    }

    /// Gives each weak definition that was not chosen the address of the one that was, unless the linker
    /// kept both.
    pub fn resolve_weak_duplicates(&mut self, global: impl Fn(&[u8]) -> Option<Addr>) {
        for (index, symbol) in self.object.symbols.iter().enumerate().filter(|(_, symbol)| symbol.is_external()) {
            let is_open = |piece: &Piece| piece.addr.is_none() || piece.has_sized_row && !piece.is_live;
            if let Some((piece, offset)) = self.piece_of(index, &symbol).filter(|found| is_open(found.0)) {
                let start =
                    global(self.object.symbols.name(&symbol)).map(|addr| addr + piece.range.start.wrapping_sub(offset));
                let piece = &mut self.pieces[self.piece_of[index] as usize];
                // lld keeps an unchosen piece if its symbol is not at its start, as when data precedes a function.
                piece.is_live =
                    piece.addr.is_some() && start.is_some() && piece.addr != start && offset > piece.range.start;
                piece.addr = piece.addr.or(start);
            }
        }
    }

    /// The symbols of the sections that have pieces, in order of section and offset.
    pub(super) fn labels(&self) -> Result<Vec<Label<'a>>> {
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

    pub(super) fn cut(&mut self, mut labels: &[Label]) {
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
                let cuts = subsections && label.symbol.desc & N_ALT_ENTRY.0 == 0 && !label.name.starts_with(b"L");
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

pub(super) struct Label<'a> {
    pub section: usize,
    pub offset: u64,
    /// The symbol's index in the symbol table.
    pub index: usize,
    pub name: &'a [u8],
    pub symbol: Symbol,
}
