//! Relocates each live piece of one object, and compares it with the image.

use foldhash::HashSet;

use super::choices::Choices;
use super::{Derived, Link, Location, Piece, Placed, Treatment, Verdict};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::preserve::Rewrite;
use crate::preserve::rewrites::explain;
use crate::read::Section;
use crate::read::input::warm;
use crate::read::link_inputs::{Ascending, Referent, Relocation};

/// One live piece, compared.
pub(crate) struct Replayed<'r> {
    pub piece: &'r Piece,
    pub addr: Addr,
    /// Whether it lies in a code section of the image.
    pub is_code: bool,
    /// Ascending.
    pub fields: &'r [Derived],
    pub rewrites: &'r [Rewrite],
    /// Where it differs from the image outside its fields, ascending.
    pub strays: &'r [Addr],
    /// Its bytes as we relocated them.
    pub ours: &'r [u8],
    /// Its bytes in the image.
    pub linked: &'r [u8],
}

pub(super) struct Replay<'l, 'a> {
    pub link: &'l Link<'a>,
    pub placed: &'l Placed<'a>,
    pub choices: Choices,
    /// Each symbol's location, once it has been asked for.
    locations: Vec<Option<Location<'a>>>,
    /// The stubs and thunks that have been followed, each with the referent and addend that it leads to.
    pub followed: HashSet<(Addr, Referent, i64)>,
    /// Where the next pointer is likely to be among the image's rebases.
    pub next_rebase: usize,
}

/// Reused from piece to piece.
#[derive(Default)]
struct Buffers {
    ours: Vec<u8>,
    fields: Vec<Derived>,
    /// The indices of the fields that need more than [`Replay::derive_direct`].
    indirect: Vec<usize>,
    rewrites: Vec<Rewrite>,
}

impl<'a> Link<'a> {
    /// Gives `visit` each live piece of an object, in the object's order.
    pub fn replay(&self, placed: &Placed<'a>, mut visit: impl FnMut(&Replayed) -> Result<()>) -> Result<()> {
        placed.warm();
        let locations = vec![None; placed.object.symbols.entries.len()];
        let (choices, followed, mut buffers) = Default::default();
        let mut replay = Replay { link: self, placed, locations, choices, followed, next_rebase: 0 };
        for (number, section) in placed.object.image.sections.iter().enumerate() {
            let pieces = placed.pieces_in(number);
            if section.data.is_empty() || !pieces.iter().any(|piece| piece.is_live) {
                continue;
            }
            let mut relocations = placed.object.ascending_relocations(section)?;
            for piece in pieces {
                if let Some((addr, linked)) = replay.linked(piece)? {
                    replay.relocate(piece, addr, linked, &mut relocations, &mut buffers)?;
                    replay.compare(piece, addr, linked, &mut buffers, &mut visit)?;
                }
            }
        }
        Ok(())
    }
}

impl<'a> Replay<'_, 'a> {
    #[inline]
    pub fn locate(&mut self, referent: Referent, addend: i64) -> (Location<'a>, i64) {
        match referent {
            Referent::Symbol(index) => (*self.locate_symbol(index), addend),
            Referent::Section(_) => self.link.locate(self.placed, referent, addend),
        }
    }

    #[inline(always)]
    pub fn locate_symbol(&mut self, index: u32) -> &Location<'a> {
        self.locations[index as usize].get_or_insert_with(|| self.link.locate_symbol(self.placed, index as usize))
    }

    /// A live piece's address, and its bytes in the image.
    pub fn linked(&self, piece: &Piece) -> Result<Option<(Addr, &'a [u8])>> {
        let Some(addr) = piece.live_addr() else { return Ok(None) };
        match self.link.image.bytes_from(addr).and_then(|rest| rest.get(..piece.size() as usize)) {
            Some(bytes) => Ok(Some((addr, bytes))),
            None if self.placed.treatments[piece.section] == Treatment::Edited => Ok(None),
            // ld64 moves data that is all zeros out of the file.
            None if self.link.image.section_at(addr).is_some_and(Section::is_zerofill)
                && self.placed.bytes(piece).iter().all(|&byte| byte == 0) =>
            {
                Ok(None)
            }
            None => {
                bail!(Mismatch, "the map puts {} outside the image", self.placed.describe(piece, piece.range.start))
            }
        }
    }

    /// Fills the buffers with a piece's bytes and fields, as they should be at `addr`.
    fn relocate(
        &mut self,
        piece: &Piece,
        addr: Addr,
        linked: &[u8],
        relocations: &mut Ascending,
        Buffers { ours, fields, indirect, .. }: &mut Buffers,
    ) -> Result<()> {
        let section = &self.placed.object.image.sections[piece.section];
        ours.clear();
        warm(linked);
        ours.extend_from_slice(self.placed.bytes(piece));
        fields.clear();
        indirect.clear();
        relocations.skip_to(piece.range.start);
        let offset_in_piece = |offset: u32| (u64::from(offset) - piece.range.start) as usize;
        loop {
            let relocation = if let Some(common) = relocations.next_common_before(piece.range.end) {
                let at = offset_in_piece(common.offset);
                let place = addr + at as u64;
                if let Some((kind, referent)) = self.derive_direct(common, place, &mut ours[at..], &linked[at..]) {
                    fields.extend(std::iter::once_with(|| Derived::new(common.into(), kind, place, Some(referent))));
                    continue;
                }
                common.into()
            } else if let Some(relocation) = relocations.next_before(piece.range.end) {
                relocation?
            } else {
                break;
            };
            let at = offset_in_piece(relocation.offset);
            if at + usize::from(relocation.size) > ours.len() {
                bail!(Malformed, "the relocation at {}+{:#x} spans two atoms", section.full_name(), relocation.offset);
            }
            indirect.push(fields.len());
            fields.push(Derived::new(relocation, self.link.kind(section, &relocation)?, addr + at as u64, None));
        }
        if self.link.is_arm64 && !indirect.is_empty() {
            self.read_choices(piece, addr, linked, indirect.iter().map(|&index| &fields[index]))?;
        }
        for &index in indirect.iter() {
            let at = (fields[index].place - addr) as usize;
            self.derive(&mut fields[index], section, ours, linked, at);
        }
        Ok(())
    }

    fn compare(
        &self,
        piece: &Piece,
        addr: Addr,
        linked: &[u8],
        Buffers { ours, fields, rewrites, .. }: &mut Buffers,
        visit: &mut impl FnMut(&Replayed) -> Result<()>,
    ) -> Result<()> {
        rewrites.clear();
        let is_code = self.link.image.section_at(addr).is_some_and(Section::is_code);
        let mut strays = match ours == linked {
            true => Vec::new(),
            false if is_code && self.link.is_arm64 => explain(addr, ours, linked, &self.link.fixed_slots, rewrites),
            false => (0..ours.len()).filter(|&at| ours[at] != linked[at]).map(|at| addr + at as u64).collect(),
        };
        strays.retain(|&place| !blame(fields, place));
        if self.placed.treatments[piece.section] == Treatment::Edited {
            strays.clear();
            let edited = fields.iter_mut().filter(|field| field.verdict == Verdict::Differs);
            edited.for_each(|field| field.verdict = Verdict::Assumed("the linker edits Objective-C metadata"));
        }
        visit(&Replayed { piece, addr, is_code, fields, rewrites, strays: &strays, ours, linked })
    }
}

/// Marks the field that holds a difference, if one does.
fn blame(fields: &mut [Derived], place: Addr) -> bool {
    let count = fields.partition_point(|field| field.place <= place);
    let field = fields[..count].last_mut().filter(|field| place < field.place + field.relocation.size.into());
    field.map(|field| field.verdict = Verdict::Differs).is_some()
}

impl<'a> Placed<'a> {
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

    /// `symbol+0x10` for an offset of a piece's section. This searches, so keep it for messages.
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
}
