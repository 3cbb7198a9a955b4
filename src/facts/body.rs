//! The current instructions of one function, which change as it is rewritten.

use std::cell::Cell;
use std::ops::{Deref, Range};

use crate::arm64::{Flow, Insn};
use crate::graph::{Graph, Marks};
use crate::read::{Code, Pos};

/// A function's [`Graph`], with caches for the questions that the planner asks most often.
pub struct Body<'a> {
    graph: Graph<'a>,
    /// One bit for each word that is, or was before an edit, a [landmark](is_landmark).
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

/// Whether `word` is a landmark: an `adr`, an `adrp`, a call, or an instruction that may not fall through.
/// A backward search for nearby addresses can skip every other word.
#[inline]
fn is_landmark(word: u32) -> bool {
    Insn::is_adr_or_adrp(word) | Flow::in_branch_group(word) & !Flow::is_conditional(word)
}

impl<'a> Body<'a> {
    pub(super) fn new(code: &'a Code<'a>, joins: &'a Marks, range: Range<Pos>) -> Self {
        let landmarks = code.test_blocks(range.clone(), is_landmark).collect();
        Self { graph: Graph::in_image(code, joins, range), landmarks, reached: Cell::new(None) }
    }

    /// Replaces the instruction at `pos`. Neither the old nor the new instruction may be a branch.
    pub fn set(&mut self, pos: Pos, word: u32) {
        self.graph.set(pos, word);
        self.landmarks[pos / 64 - self.graph.range.start / 64] |= u64::from(is_landmark(word)) << (pos % 64);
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
