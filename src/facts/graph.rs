//! Direct control flow across the whole image, from one pass over its branches.

use std::ops::Range;

use rayon::prelude::*;

use super::marks::Marks;
use crate::arm64::Flow;
use crate::read::{Code, Pos};

/// A call into a function, or a branch into it from another.
#[derive(Clone, Copy)]
pub struct Edge {
    pub from: u32,
    pub function: u32,
}

/// What the pass finds.
pub struct Branches {
    /// Targets of branches within a function.
    pub joins: Marks,
    /// Every `br`.
    pub indirect: Marks,
    pub edges: Vec<Vec<Edge>>,
}

impl Branches {
    /// Marks function starts, and targets of calls and of branches between functions, among `entries`.
    /// Words that are really data are scanned too: a false branch only makes the result cautious.
    pub fn scan(code: &Code<'_>, entries: &Marks) -> Self {
        let marks = || Marks::new(code.end());
        let mut found = Self { joins: marks(), indirect: marks(), edges: Vec::new() };
        found.edges = code.pieces().into_par_iter().map(|piece| found.scan_piece(code, piece, entries)).collect();
        found
    }

    fn scan_piece(&self, code: &Code<'_>, piece: Range<Pos>, entries: &Marks) -> Vec<Edge> {
        let mut edges = Vec::with_capacity(piece.len() / 16);
        let mut enter = |from: Pos, to: Pos| {
            entries.set(to);
            edges.push(Edge { from: from as u32, function: code.function_of(to) as u32 });
        };
        // Calls get a pass of their own, since telling them apart from the rest would be mispredicted.
        code.for_each(piece.clone(), Flow::is_call, |pos, word| {
            code.target(pos, Flow::distance(word)).into_iter().for_each(|to| enter(pos, to));
        });
        let mut joins = vec![0u64; piece.end / 64 - piece.start / 64 + 1];
        let mut function = piece.start..piece.start;
        code.for_each(
            piece.clone(),
            |word| Flow::in_branch_group(word) & !Flow::is_call(word),
            |pos, word| {
                if !Flow::is_direct_branch(word) {
                    if matches!(Flow::of(word), Flow::JumpTo(_) | Flow::Unknown) {
                        self.indirect.set(pos);
                    }
                    return;
                }
                if pos >= function.end {
                    function = code.function_around(pos);
                }
                let distance = Flow::distance(word);
                let near = pos.wrapping_add_signed(distance as isize / 4);
                if function.contains(&near) {
                    joins[near / 64 - piece.start / 64] |= 1 << (near % 64);
                } else if let Some(to) = code.target(pos, distance) {
                    enter(pos, to);
                }
            },
        );
        self.joins.set_all(piece.start / 64, &joins);
        for number in code.function_of(piece.start)..=code.function_of(piece.end - 1) {
            entries.set(code.function(number).start);
        }
        edges
    }
}

/// For each function, the instructions that call it or branch into it.
pub struct Callers {
    /// Function `i` has `sources[starts[i]..starts[i + 1]]`.
    starts: Vec<u32>,
    sources: Vec<u32>,
}

impl Callers {
    pub fn new(code: &Code<'_>, edges: &[Vec<Edge>]) -> Self {
        let mut starts = vec![0u32; code.function_count() + 1];
        edges.iter().flatten().for_each(|edge| starts[edge.function as usize] += 1);
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let mut sources = vec![0; total as usize];
        edges.iter().flatten().for_each(|edge| {
            let start = &mut starts[edge.function as usize];
            *start -= 1;
            sources[*start as usize] = edge.from;
        });
        Self { starts, sources }
    }

    pub fn of(&self, function: usize) -> impl ExactSizeIterator<Item = Pos> {
        self.sources[self.starts[function] as usize..self.starts[function + 1] as usize].iter().map(|&pos| pos as Pos)
    }
}
