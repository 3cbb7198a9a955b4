//! Relocates each live piece of one object, and compares it with the image.

use super::choices::ChoiceReader;
use super::derived::{Derived, Verdict};
use super::fields::Replay;
use super::finished::FinishedLink;
use super::locator::Locator;
use super::pieces::{Piece, Placed, Treatment};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::preserve::Rewrite;
use crate::preserve::rewrites::explain;
use crate::read::Section;
use crate::read::input::warm;
use crate::read::link_inputs::Ascending;

/// One live piece, relocated and compared with the image.
pub(crate) struct Replayed<'r> {
    pub piece: &'r Piece,
    pub addr: Addr,
    /// Whether the piece lies in a code section of the image.
    pub is_code: bool,
    /// The piece's relocated fields, ascending.
    pub fields: &'r [Derived],
    pub rewrites: &'r [Rewrite],
    /// The places outside its fields where the piece differs from the image, ascending.
    pub other_differences: &'r [Addr],
    /// The piece's bytes as we relocated them.
    pub ours: &'r [u8],
    /// The piece's bytes in the image.
    pub linked: &'r [u8],
}

/// Buffers that are reused from piece to piece.
#[derive(Default)]
struct Buffers {
    ours: Vec<u8>,
    fields: Vec<Derived>,
    /// The indices of the fields that need more than [`Replay::derive_direct`].
    indirect: Vec<usize>,
    rewrites: Vec<Rewrite>,
}

impl<'a> FinishedLink<'a> {
    /// Gives `visit` each live piece of an object, in the object's order.
    pub fn replay(&self, placed: &Placed<'a>, mut visit: impl FnMut(&Replayed) -> Result<()>) -> Result<()> {
        placed.warm();
        let locator = Locator::new(self, placed);
        let (choices, followed, mut buffers) = Default::default();
        let mut replay = Replay { link: self, placed, locator, choices, followed, next_rebase: 0 };
        for (number, section) in placed.object.image.sections.iter().enumerate() {
            let pieces = placed.pieces_in(number);
            if section.data.is_empty() || !pieces.iter().any(|piece| piece.is_live) {
                continue;
            }
            let mut relocations = placed.object.ascending_relocations(section)?;
            for piece in pieces {
                if let Some((addr, linked)) = replay.locator.linked(piece)? {
                    replay.relocate(piece, addr, linked, &mut relocations, &mut buffers)?;
                    replay.compare(piece, addr, linked, &mut buffers, &mut visit)?;
                }
            }
        }
        Ok(())
    }
}

impl<'a> Replay<'_, 'a> {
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
            fields.push(Derived::new(
                relocation,
                self.link.relocation_kind(section, &relocation)?,
                addr + at as u64,
                None,
            ));
        }
        if self.link.is_arm64 && !indirect.is_empty() {
            ChoiceReader { locator: &mut self.locator, choices: &mut self.choices }.read(
                piece,
                addr,
                linked,
                indirect.iter().map(|&index| &fields[index]),
            )?;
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
        let mut other_differences = match ours == linked {
            true => Vec::new(),
            false if is_code && self.link.is_arm64 => explain(addr, ours, linked, &self.link.fixed_slots, rewrites),
            false => (0..ours.len()).filter(|&at| ours[at] != linked[at]).map(|at| addr + at as u64).collect(),
        };
        other_differences.retain(|&place| !mark_differing(fields, place));
        if self.placed.treatments[piece.section] == Treatment::Edited {
            other_differences.clear();
            let edited = fields.iter_mut().filter(|field| field.verdict == Verdict::Differs);
            edited.for_each(|field| field.verdict = Verdict::Assumed("the linker edits Objective-C metadata"));
        }
        visit(&Replayed { piece, addr, is_code, fields, rewrites, other_differences: &other_differences, ours, linked })
    }
}

/// Marks the field that covers the difference at `place` as differing. Returns whether there is such a field.
fn mark_differing(fields: &mut [Derived], place: Addr) -> bool {
    let count = fields.partition_point(|field| field.place <= place);
    let field = fields[..count].last_mut().filter(|field| place < field.place + field.relocation.size.into());
    field.map(|field| field.verdict = Verdict::Differs).is_some()
}
