//! Finds where one object's pieces and referents went.

use super::finished::{FinishedLink, Located, Location};
use super::pieces::{Piece, Placed, Treatment};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::Section;
use crate::read::link_inputs::Referent;

pub(super) struct Locator<'l, 'a> {
    pub link: &'l FinishedLink<'a>,
    pub placed: &'l Placed<'a>,
    /// Each symbol's location, once it has been asked for.
    locations: Vec<Option<Location<'a>>>,
}

impl<'l, 'a> Locator<'l, 'a> {
    pub fn new(link: &'l FinishedLink<'a>, placed: &'l Placed<'a>) -> Self {
        Self { link, placed, locations: vec![None; placed.object.symbols.entries.len()] }
    }

    #[inline]
    pub fn locate(&mut self, referent: Referent, addend: i64) -> Located<'a> {
        match referent {
            Referent::Symbol(index) => Located { location: *self.locate_symbol(index), addend },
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
}
