//! How the words of one old function line up with new code.

use std::ops::Range;

use super::correspondence::Place;
use super::stream::Sequence;
use super::{Check, ensure};
use crate::addr::Addr;
use crate::arm64::{Insn, Reg};
use crate::certificate::{self, Certificate};

/// What became of an old word.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Kept,
    Deleted,
    /// The word is the first of an outlined sequence.
    Head,
    /// The word is further inside an outlined sequence, where no branch from outside may go.
    Inside,
    /// The word lay inside an outlined sequence, and was deleted.
    DeletedInside,
}

/// Consecutive old words with the same fate. A run lasts until the next one starts.
#[derive(Clone, Copy)]
pub struct Run {
    pub index: u32,
    pub fate: Fate,
    /// The first word's new address. A deleted word has that of the next word, and an outlined word that of its site.
    pub new: Addr,
}

/// A new instruction that is not the old one, as it would be in the original's layout.
#[derive(Clone, Copy)]
pub struct Edit {
    pub index: usize,
    pub insn: Insn,
}

/// An edit as an instruction word.
pub struct EncodedEdit {
    pub word: u32,
    /// The target, if the word cannot reach it in the original's layout. The word's own field is then zero.
    pub far_target: Option<Addr>,
}

impl Edit {
    pub fn encode(&self, pc: Addr) -> Option<EncodedEdit> {
        self.insn.encode(pc).map(|word| EncodedEdit { word, far_target: None }).or_else(|| match self.insn {
            Insn::Adr { target, .. } | Insn::Literal { target, .. } => {
                Some(EncodedEdit { word: self.insn.encode(target)?, far_target: Some(target) })
            }
            _ => None,
        })
    }
}

/// Half of an address whose other half is not known: the page of an `adrp` that escapes, or a page offset
/// whose `adrp` could not be found. `old` and `new` are its values in the two images.
#[derive(Clone, Copy)]
pub struct Unpaired {
    pub old: i64,
    pub new: i64,
    pub at: Addr,
    /// The register that holds the page.
    pub reg: Reg,
}

/// An old function and the new code that does its work, provided that the edits hold.
#[derive(Default)]
pub struct Match {
    pub old: Range<Addr>,
    pub new: Range<Addr>,
    pub runs: Vec<Run>,
    /// Ascending by index.
    pub edits: Vec<Edit>,
    pub sequences: Vec<Sequence>,
    /// The addresses in `__text` that the function builds.
    pub taken: Vec<Addr>,
    /// The jump tables that were compared entry by entry.
    pub tables: Vec<Range<Addr>>,
    /// The addresses of unnamed constants that the function refers to.
    pub constants: Vec<Addr>,
    pub unpaired_pages: Vec<Unpaired>,
    pub unpaired_offsets: Vec<Unpaired>,
    /// The page offsets that only an indirect branch leads to, so that their pages must be the function's own.
    pub offsets_past_branches: Vec<Unpaired>,
}

impl Match {
    /// Makes a match with only the runs that the certificate gives. A folded function has those of its survivor.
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

    /// Whether every distance inside the function stays.
    pub fn is_whole(&self) -> bool {
        matches!(self.runs[..], [Run { fate: Fate::Kept, .. }])
            && self.old.end - self.old.start == self.new.end - self.new.start
    }

    pub fn len(&self) -> usize {
        (self.old.end - self.old.start) as usize / 4
    }

    #[inline]
    fn run_at(&self, index: usize) -> Run {
        self.runs[self.runs.partition_point(|run| run.index as usize <= index) - 1]
    }

    #[inline]
    pub fn fate(&self, index: usize) -> Fate {
        self.run_at(index).fate
    }

    /// Where an old word is now; see [`Run::new`] for one that is not kept.
    #[inline]
    pub fn new_address(&self, index: usize) -> Addr {
        let run = self.run_at(index);
        let within = if run.fate == Fate::Kept { index as u64 - u64::from(run.index) } else { 0 };
        run.new + 4 * within
    }

    pub fn is_deleted(&self, index: usize) -> bool {
        matches!(self.fate(index), Fate::Deleted | Fate::DeletedInside)
    }

    /// Where a branch to an old address inside the function has to go now. `None` inside an outlined sequence.
    #[inline]
    pub fn new_branch_target(&self, old: Addr) -> Option<Addr> {
        let inside = self.old.contains(&old) && old.0.is_multiple_of(4);
        let index = inside.then(|| (old - self.old.start) as usize / 4)?;
        let (fate, new) = (self.fate(index), self.new_address(index));
        (!matches!(fate, Fate::Inside | Fate::DeletedInside) && new < self.new.end).then_some(new)
    }

    pub fn edit_at(&self, index: usize) -> Option<usize> {
        self.edits.binary_search_by_key(&index, |edit| edit.index).ok()
    }
}
