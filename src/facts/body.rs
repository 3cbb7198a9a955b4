//! The current instructions of one function, which change as it is rewritten.

use std::cell::Cell;
use std::ops::{Deref, Range};

use crate::arm64::{Family, Insn, TopBytes};
use crate::graph::{Graph, Marks};
use crate::read::{Code, Pos};

/// A function's [`Graph`], with caches for the questions that the planner asks most often.
pub struct Body<'a> {
    graph: Graph<'a>,
    /// One bit for each word that is, or was before an edit, a [landmark](landmarks_in).
    landmarks: Vec<u64>,
    /// The first and last positions of the straight-line run that was most recently found reachable.
    pub(super) reached: Cell<Option<(Pos, Pos)>>,
}

impl<'a> Deref for Body<'a> {
    type Target = Graph<'a>;

    #[inline]
    fn deref(&self) -> &Graph<'a> {
        &self.graph
    }
}

/// One bit for each landmark in a block: an `adr`, an `adrp`, a call, or an instruction that may not fall through.
/// A backward search for nearby addresses can skip every other word.
#[inline]
fn landmarks_in(block: &[[u8; 4]]) -> u64 {
    let bytes = TopBytes::of(block);
    bytes.matching(Family::ADR_OR_ADRP) | bytes.matching(Family::BRANCH_GROUP) & !bytes.matching(Family::CONDITIONAL)
}

impl<'a> Body<'a> {
    pub(super) fn new(code: &'a Code<'a>, joins: &'a Marks, range: Range<Pos>) -> Self {
        let landmarks = code.blocks(range.clone()).map(landmarks_in).collect();
        Self { graph: Graph::in_image(code, joins, range), landmarks, reached: Cell::new(None) }
    }

    /// Replaces the instruction at `pos`. Neither the old nor the new instruction may be a branch.
    pub fn set(&mut self, pos: Pos, word: u32) {
        self.graph.set(pos, word);
        self.landmarks[pos / 64 - self.graph.range.start / 64] |= u64::from(Insn::is_adr_or_adrp(word)) << (pos % 64);
    }

    /// The nearest position before `pos` that is a landmark or one of `entries`, but never one below
    /// `floor`. The function's start is always an entry, so the search stays in the function.
    #[inline]
    pub(super) fn landmark_before(&self, pos: Pos, entries: &Marks, floor: Pos) -> Pos {
        let (mut block, mut wanted) = ((pos - 1) / 64, u64::MAX >> (63 - (pos - 1) % 64));
        loop {
            let found = (self.landmarks[block - self.range.start / 64] | entries.block(block)) & wanted;
            if found != 0 || block * 64 <= floor {
                return floor.max(block * 64 + (found | 1).ilog2() as usize);
            }
            (block, wanted) = (block - 1, u64::MAX);
        }
    }
}
