//! How the words of one old function line up with new code.

use std::ops::Range;

use super::correspondence::Place;
use super::stream::Sequence;
use super::{Check, ensure};
use crate::addr::Addr;
use crate::arm64::Insn;
use crate::certificate::{self, Certificate};

/// What stands for an old word.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Kept,
    Deleted,
    /// It is the first of an outlined sequence.
    Head,
    /// It is further inside one, where nothing else may lead.
    Inside,
    DeletedInside,
}

/// Old words of one fate, up to the next run.
#[derive(Clone, Copy)]
pub struct Run {
    pub index: u32,
    pub fate: Fate,
    /// The first one's new address; that of the next word if it is deleted, or of the site if it is outlined.
    pub new: Addr,
}

/// A new instruction that is not the old one, as it would be in the original's layout.
#[derive(Clone, Copy)]
pub struct Edit {
    pub index: usize,
    pub insn: Insn,
}

impl Edit {
    /// Its word at `pc`, and its target if that is out of the word's reach.
    pub fn encode(&self, pc: Addr) -> Option<(u32, Option<Addr>)> {
        self.insn.encode(pc).map(|word| (word, None)).or_else(|| match self.insn {
            Insn::Adr { target, .. } | Insn::Literal { target, .. } => Some((self.insn.encode(target)?, Some(target))),
            _ => None,
        })
    }
}

/// An `adrp` whose result may be used where it cannot be followed, or an offset whose page could not be found.
#[derive(Clone, Copy)]
pub struct Loose {
    pub old: i64,
    pub new: i64,
    pub at: Addr,
}

/// An old function and the new code that does its work, provided that the edits hold.
#[derive(Default)]
pub struct Match {
    pub old: Range<Addr>,
    pub new: Range<Addr>,
    pub runs: Vec<Run>,
    /// Ascending.
    pub edits: Vec<Edit>,
    pub sequences: Vec<Sequence>,
    /// The addresses in `__text` that it builds.
    pub taken: Vec<Addr>,
    /// The jump tables that were compared entry by entry.
    pub tables: Vec<Range<Addr>>,
    /// The addresses of unnamed constants that it refers to.
    pub constants: Vec<Addr>,
    pub loose_pages: Vec<Loose>,
    pub loose_offsets: Vec<Loose>,
}

impl Match {
    /// Starts with the runs that the certificate gives. A folded function has those of its survivor.
    pub fn new(certificate: &Certificate, place: &Place) -> Check<Self> {
        let mut found = Self { old: place.old.clone(), new: place.code..place.code, ..Self::default() };
        if place.is_whole {
            found.runs.push(Run { index: 0, fate: Fate::Kept, new: place.code });
            return Ok(found);
        }
        let start = place.survivor.unwrap_or(place.old.start);
        let (mut at, end, mut site) = (start, start.offset(place.old.end - place.old.start), None);
        for row in certificate.rows_from(start).iter().take_while(|row| row.old < end) {
            let is_sound = row.old <= at
                && row.range().end.0.is_multiple_of(4)
                && !matches!(row.fate, certificate::Fate::Folded { .. });
            ensure(is_sound, place.old.start, "the address map does not account for each of its instructions")?;
            let index = (at - start) as u32 / 4;
            let mut push = |index, fate, new| found.runs.push(Run { index, fate, new });
            match row.fate {
                certificate::Fate::Deleted if site == Some(row.new) => push(index, Fate::DeletedInside, row.new),
                certificate::Fate::Deleted => push(index, Fate::Deleted, row.new),
                certificate::Fate::Outlined if site.replace(row.new) == Some(row.new) => {
                    push(index, Fate::Inside, row.new)
                }
                certificate::Fate::Outlined => {
                    push(index, Fate::Head, row.new);
                    if at + 4 < row.range().end.min(end) {
                        push(index + 1, Fate::Inside, row.new);
                    }
                }
                _ => push(index, Fate::Kept, row.new.offset(at - row.old)),
            }
            at = row.range().end;
        }
        ensure(at >= end, place.old.start, "the address map does not account for each of its instructions")?;
        Ok(found)
    }

    /// Each run with the indices of its words.
    pub fn spans(&self) -> impl Iterator<Item = (Run, Range<usize>)> {
        (0..self.runs.len()).map(|number| self.span(number))
    }

    #[inline]
    pub fn span(&self, number: usize) -> (Run, Range<usize>) {
        let run = self.runs[number];
        (run, run.index as usize..self.runs.get(number + 1).map_or(self.len(), |next| next.index as usize))
    }

    /// Whether every distance inside it stays.
    pub fn is_whole(&self) -> bool {
        matches!(self.runs[..], [Run { fate: Fate::Kept, .. }])
            && self.old.end - self.old.start == self.new.end - self.new.start
    }

    pub fn len(&self) -> usize {
        (self.old.end - self.old.start) as usize / 4
    }

    /// The fate and new address of one of its words.
    #[inline]
    pub fn fate(&self, index: usize) -> (Fate, Addr) {
        let run = self.runs[self.runs.partition_point(|run| run.index as usize <= index) - 1];
        let within = if run.fate == Fate::Kept { index as u64 - u64::from(run.index) } else { 0 };
        (run.fate, run.new + 4 * within)
    }

    pub fn is_deleted(&self, index: usize) -> bool {
        matches!(self.fate(index).0, Fate::Deleted | Fate::DeletedInside)
    }

    /// Where control must go to continue at an old address inside it.
    #[inline]
    pub fn way_in(&self, old: Addr) -> Option<Addr> {
        let inside = self.old.contains(&old) && old.0.is_multiple_of(4);
        let (fate, new) = inside.then(|| self.fate((old - self.old.start) as usize / 4))?;
        (!matches!(fate, Fate::Inside | Fate::DeletedInside) && new < self.new.end).then_some(new)
    }

    pub fn edit_at(&self, index: usize) -> Option<usize> {
        self.edits.binary_search_by_key(&index, |edit| edit.index).ok()
    }
}
