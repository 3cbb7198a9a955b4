//! One function, as it stands while it is being rewritten.

use std::cell::Cell;
use std::ops::{Deref, Range};

use crate::arm64::{Flow, Insn};
use crate::graph::{Graph, Marks};
use crate::read::{Code, Pos};

/// A function's [`Graph`], with what speeds up the questions that are asked of it again and again.
pub struct Body<'a> {
    graph: Graph<'a>,
    /// For each block of 64 positions, the words that are or once were [landmarks](is_landmark).
    landmarks: Vec<u64>,
    /// The ends of the straight run that was last found reachable.
    pub(super) reached: Cell<Option<(Pos, Pos)>>,
}

impl<'a> Deref for Body<'a> {
    type Target = Graph<'a>;

    #[inline]
    fn deref(&self) -> &Graph<'a> {
        &self.graph
    }
}

/// Whether a look back for nearby addresses must stop at `word`: it builds one, or is a call, or
/// may not fall through.
#[inline]
fn is_landmark(word: u32) -> bool {
    Insn::is_adr_or_adrp(word) | Flow::in_branch_group(word) & !Flow::is_conditional(word)
}

impl<'a> Body<'a> {
    pub(super) fn new(code: &'a Code<'a>, joins: &'a Marks, range: Range<Pos>) -> Self {
        let landmarks = code.test_blocks(range.clone(), is_landmark).collect();
        Self { graph: Graph::in_image(code, joins, range), landmarks, reached: Cell::new(None) }
    }

    /// Replaces an instruction that is not a branch by another.
    pub fn set(&mut self, pos: Pos, word: u32) {
        self.graph.set(pos, word);
        self.landmarks[pos / 64 - self.graph.range.start / 64] |= u64::from(is_landmark(word)) << (pos % 64);
    }

    /// The nearest position before `pos` that holds a landmark or is among `entries`, as the function's start
    /// is. It is never below `floor`.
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
