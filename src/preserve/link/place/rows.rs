//! Finds the piece that each of an object's rows in the map describes.

use foldhash::{HashMap, HashMapExt};

use super::{Label, NONE, Piece, Placed, Treatment};
use crate::addr::Addr;
use crate::arm64::Flow;
use crate::error::{Result, bail};
use crate::preserve::link::layout::Rows;
use crate::read::Image;
use crate::read::link_map::Row;

/// How many pieces are weighed for a row whose name does not single one out.
const MAX_RIVALS: usize = 32;

/// The ways in which a label may not be the one that a row means, the gravest first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Misfit {
    /// Its piece is known to be elsewhere.
    place: bool,
    /// Its piece is not yet known to be there.
    unconfirmed: bool,
    section: bool,
    size: bool,
    /// The share of its bytes that differ, in 65,536ths.
    bytes: u64,
}

/// Takes `item` out of the chain that starts at `head`.
fn unlink(head: &mut u32, next: &mut [u32], item: u32) {
    let (after, mut link) = (next[item as usize], *head as usize);
    if *head == item {
        *head = after;
        return;
    }
    while next[link] != item {
        link = next[link] as usize;
    }
    next[link] = after;
}

impl<'a> Placed<'a> {
    /// How well the object fits its rows: more is better.
    pub fn fit(&self, image: &Image) -> (isize, isize) {
        let differences =
            self.pieces.iter().filter_map(|piece| Some(self.differences(image, piece, piece.live_addr()?)));
        (-(self.strangers.iter().count() as isize), -(differences.sum::<usize>() as isize))
    }

    pub(super) fn place_named(&mut self, image: &Image, labels: &[Label], rows: &Rows<'a>) -> Result<()> {
        // After `ld -r` several local symbols may share a name, so each name has a chain.
        let (mut first, mut next) = (HashMap::with_capacity(labels.len()), vec![NONE; labels.len()]);
        for (index, label) in labels.iter().enumerate().rev() {
            next[index] = first.insert(label.name, index as u32).unwrap_or(NONE);
        }
        // Those wait until the other rows have placed what they can. Each keeps the label of the row before it.
        let (mut waiting, mut previous) = (Vec::new(), Some(0));
        for row in rows.iter() {
            match first.get_mut(row.name).filter(|head| **head != NONE) {
                None => self.strangers.push(row),
                Some(head) if next[*head as usize] != NONE => waiting.push((row, previous.take())),
                Some(head) => {
                    previous = Some(*head);
                    self.place(image, &labels[std::mem::replace(head, NONE) as usize], row)?;
                }
            }
        }
        let mut chosen = 0;
        for (row, previous) in waiting {
            let Some(head) = first.get_mut(row.name).filter(|head| **head != NONE) else {
                self.strangers.push(row);
                continue;
            };
            let chain = std::iter::successors(Some(*head), |&at| Some(next[at as usize]).filter(|&at| at != NONE));
            chosen = self.choose(image, labels, chain, row, previous.unwrap_or(chosen));
            unlink(head, &mut next, chosen);
            self.place(image, &labels[chosen as usize], row)?;
        }
        Ok(())
    }

    /// The best of several labels with a row's name. Among equals, a linker mostly keeps the
    /// object's order, so it is the first after the label of the `previous` row.
    fn choose(
        &mut self,
        image: &Image,
        labels: &[Label],
        rivals: impl Iterator<Item = u32>,
        row: &Row,
        previous: u32,
    ) -> u32 {
        let weigh = |at: u32| (self.misfit(image, &labels[at as usize..], row), at < previous, at);
        let mut rivals: Vec<_> = rivals.take(MAX_RIVALS).map(weigh).collect();
        rivals.sort_unstable();
        let (least, _, chosen) = rivals[0];
        let piece_of = |at: u32| self.piece_of[labels[at as usize].index] as usize;
        for &(.., equal) in rivals.iter().take_while(|rival| rival.0 == least) {
            if piece_of(equal) != piece_of(chosen) {
                self.pieces[piece_of(equal)].has_rival = true;
                self.pieces[piece_of(chosen)].has_rival = true;
            }
        }
        chosen
    }

    /// That of the first of `labels`.
    fn misfit(&self, image: &Image, labels: &[Label], row: &Row) -> Misfit {
        let label = &labels[0];
        let piece = &self.pieces[self.piece_of[label.index] as usize];
        let start = row.addr + piece.range.start.wrapping_sub(label.offset);
        if let Some(known) = piece.addr {
            return Misfit { place: known != start, ..Misfit::default() };
        }
        // A row ends with its piece or at a later label in it, and an alias has no size.
        let later = labels.iter().take(MAX_RIVALS).take_while(|later| later.section == label.section);
        let mut ends = later.map(|later| later.offset).filter(|&end| end <= piece.range.end).chain([piece.range.end]);
        let own_section = self.object.image.sections[label.section].name;
        Misfit {
            place: false,
            unconfirmed: true,
            section: image.section_at(row.addr).is_none_or(|section| section.name != own_section),
            size: !ends.any(|end| end - label.offset == row.size),
            bytes: ((self.differences(image, piece, start) as u64) << 16).div_ceil(piece.size().max(1)),
        }
    }

    fn place(&mut self, image: &Image, label: &Label, row: &Row) -> Result<()> {
        let is_copied = self.treatments[label.section] == Treatment::Copied;
        let piece = &mut self.pieces[self.piece_of[label.index] as usize];
        let (start, size) = (row.addr + piece.range.start.wrapping_sub(label.offset), piece.range.end - label.offset);
        let name = row.name.escape_ascii();
        if is_copied && row.size > size {
            bail!(Mismatch, "{name} has {size} bytes, but {} in the map", row.size);
        }
        if is_copied && piece.addr.is_some_and(|known| known != start) {
            bail!(Mismatch, "the map puts {name} at {}, apart from the rest of its atom", row.addr);
        }
        piece.addr = Some(start);
        self.listed[label.index] = true;
        piece.has_external_row |= label.symbol.is_external();
        let is_branch = |word: Option<u32>| word.is_some_and(Flow::is_jump);
        let section = &self.object.image.sections[label.section];
        let own_word = || Some(u32::from_le_bytes(*section.data.get(label.offset as usize..)?.first_chunk()?));
        if row.size == 4
            && size > 4
            && section.is_code()
            && is_branch(image.word_at(row.addr))
            && !is_branch(own_word())
        {
            self.thunks.push(row.addr..row.addr + 4);
        } else {
            piece.has_sized_row |= row.size > 0;
        }
        Ok(())
    }

    /// Apple's linkers list a piece with no name as `anon`, so it is known by its size and bytes.
    pub(super) fn place_unnamed(&mut self, image: &Image) {
        if !self.strangers.iter().any(|row| row.name.starts_with(b"anon")) {
            return;
        }
        let mut unplaced: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, piece) in self.pieces.iter().enumerate().rev() {
            if piece.addr.is_none() && !piece.is_named && piece.size() > 0 {
                unplaced.entry((self.object.image.sections[piece.section].name, piece.size())).or_default().push(index);
            }
        }
        for row in std::mem::take(&mut self.strangers).iter() {
            let rivals = image.section_at(row.addr).and_then(|section| unplaced.get_mut(&(section.name, row.size)));
            let best = rivals.filter(|_| row.name.starts_with(b"anon")).and_then(|rivals| {
                let misfit = |&at: &usize| self.differences(image, &self.pieces[rivals[at]], row.addr);
                let best = (0..rivals.len()).rev().take(MAX_RIVALS).min_by_key(misfit)?;
                Some(rivals.remove(best))
            });
            match best {
                Some(index) => (self.pieces[index].addr, self.pieces[index].has_sized_row) = (Some(row.addr), true),
                None => self.strangers.push(row),
            }
        }
    }

    /// How many of a piece's bytes differ from those at `addr`.
    fn differences(&self, image: &Image, piece: &Piece, addr: Addr) -> usize {
        let (own, linked) = (self.bytes(piece), image.bytes_from(addr).unwrap_or_default());
        own.len() - own.iter().zip(linked).filter(|(own, linked)| own == linked).count()
    }
}
