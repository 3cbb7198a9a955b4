//! Finds the piece that each of an object's rows in the map describes.

use std::cmp::Reverse;

use foldhash::{HashMap, HashMapExt};

use super::layout::Rows;
use super::pieces::{Label, NONE, Piece, Placed, Treatment};
use crate::addr::Addr;
use crate::arm64::Flow;
use crate::error::{Result, bail};
use crate::read::Image;
use crate::read::link_map::Row;

/// The most pieces that are compared for a row whose name fits several.
const MAX_CANDIDATES: usize = 32;

/// The ways in which a label may fail to fit a row, the most serious first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Misfit {
    /// The label's piece is known to be somewhere else.
    place: bool,
    /// The label's piece is not yet known to be at the row's address.
    unconfirmed: bool,
    section: bool,
    size: bool,
    /// The share of the piece's bytes that differ from the image's, in 65,536ths.
    bytes: u64,
}

/// How much of an object disagrees with the map and the image. Rows count for more than bytes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mismatches {
    rows: usize,
    bytes: usize,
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
    /// Parses an object, cuts it into pieces, and gives each piece the address that `rows` show.
    pub fn new(image: &Image, data: &'a [u8], rows: &Rows<'a>) -> Result<Self> {
        let mut placed = Self::parse(image, data)?;
        let labels = placed.labels()?;
        placed.cut(&labels);
        placed.place_named(image, &labels, rows)?;
        placed.place_unnamed(image);
        let subsections = placed.object.has_subsections();
        for piece in &mut placed.pieces {
            // lld lists the local labels of a weak definition that was not chosen, at the address of the
            // one that was.
            piece.is_live = piece.has_sized_row && (piece.has_external_row || !piece.is_weak || !subsections);
        }
        Ok(placed)
    }

    /// How well the object fits its rows. A greater result is a better fit.
    pub fn fit(&self, image: &Image) -> Reverse<Mismatches> {
        let differences =
            self.pieces.iter().filter_map(|piece| Some(self.differences(image, piece, piece.live_addr()?)));
        Reverse(Mismatches { rows: self.unmatched_rows.iter().count(), bytes: differences.sum() })
    }

    fn place_named(&mut self, image: &Image, labels: &[Label], rows: &Rows<'a>) -> Result<()> {
        // After `ld -r` several local symbols may share a name, so each name has a chain.
        let (mut first, mut next) = (HashMap::with_capacity(labels.len()), vec![NONE; labels.len()]);
        for (index, label) in labels.iter().enumerate().rev() {
            next[index] = first.insert(label.name, index as u32).unwrap_or(NONE);
        }
        // A row with a shared name waits until the other rows have placed what they can. The label of the row before it
        // is kept to break ties.
        let (mut waiting, mut previous) = (Vec::new(), Some(0));
        for row in rows.iter() {
            match first.get_mut(row.name).filter(|head| **head != NONE) {
                None => self.unmatched_rows.push(row),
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
                self.unmatched_rows.push(row);
                continue;
            };
            let chain = std::iter::successors(Some(*head), |&at| Some(next[at as usize]).filter(|&at| at != NONE));
            chosen = self.choose(image, labels, chain, row, previous.unwrap_or(chosen));
            unlink(head, &mut next, chosen);
            self.place(image, &labels[chosen as usize], row)?;
        }
        Ok(())
    }

    /// Chooses the best of several labels that have a row's name. A linker mostly keeps the object's order,
    /// so a tie goes to the first label after that of the `previous` row.
    fn choose(
        &mut self,
        image: &Image,
        labels: &[Label],
        candidates: impl Iterator<Item = u32>,
        row: &Row,
        previous: u32,
    ) -> u32 {
        let weigh = |at: u32| (self.misfit(image, &labels[at as usize..], row), at < previous, at);
        let mut candidates: Vec<_> = candidates.take(MAX_CANDIDATES).map(weigh).collect();
        candidates.sort_unstable();
        let (least, _, chosen) = candidates[0];
        let piece_of = |at: u32| self.piece_of[labels[at as usize].index] as usize;
        for &(.., equal) in candidates.iter().take_while(|candidate| candidate.0 == least) {
            if piece_of(equal) != piece_of(chosen) {
                self.pieces[piece_of(equal)].is_ambiguous = true;
                self.pieces[piece_of(chosen)].is_ambiguous = true;
            }
        }
        chosen
    }

    /// How badly the first of `labels` fits `row`.
    fn misfit(&self, image: &Image, labels: &[Label], row: &Row) -> Misfit {
        let label = &labels[0];
        let piece = &self.pieces[self.piece_of[label.index] as usize];
        let start = row.addr + piece.range.start.wrapping_sub(label.offset);
        if let Some(known) = piece.addr {
            return Misfit { place: known != start, ..Misfit::default() };
        }
        // A row ends with its piece or at a later label in it, and an alias has no size.
        let later = labels.iter().take(MAX_CANDIDATES).take_while(|later| later.section == label.section);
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

    /// Places the pieces that have no name. Apple's linkers list those as `anon`, so they are matched by
    /// size and content.
    fn place_unnamed(&mut self, image: &Image) {
        if !self.unmatched_rows.iter().any(|row| row.name.starts_with(b"anon")) {
            return;
        }
        let mut unplaced: HashMap<_, Vec<usize>> = HashMap::new();
        for (index, piece) in self.pieces.iter().enumerate().rev() {
            if piece.addr.is_none() && !piece.is_named && piece.size() > 0 {
                unplaced.entry((self.object.image.sections[piece.section].name, piece.size())).or_default().push(index);
            }
        }
        for row in std::mem::take(&mut self.unmatched_rows).iter() {
            let candidates = image.section_at(row.addr).and_then(|section| unplaced.get_mut(&(section.name, row.size)));
            let best = candidates.filter(|_| row.name.starts_with(b"anon")).and_then(|candidates| {
                let misfit = |&at: &usize| self.differences(image, &self.pieces[candidates[at]], row.addr);
                let best = (0..candidates.len()).rev().take(MAX_CANDIDATES).min_by_key(misfit)?;
                Some(candidates.remove(best))
            });
            match best {
                Some(index) => (self.pieces[index].addr, self.pieces[index].has_sized_row) = (Some(row.addr), true),
                None => self.unmatched_rows.push(row),
            }
        }
    }

    /// How many of a piece's bytes differ from those at `addr`.
    fn differences(&self, image: &Image, piece: &Piece, addr: Addr) -> usize {
        let (own, linked) = (self.bytes(piece), image.bytes_from(addr).unwrap_or_default());
        own.len() - own.iter().zip(linked).filter(|(own, linked)| own == linked).count()
    }
}
