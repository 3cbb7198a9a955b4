//! The order of the functions in the new `__text`. Without a reason to move, it is the old one.

use std::ops::Range;

use rayon::prelude::*;

use super::code::Marks;
use super::op::{B, BL, Op, is_adrp};
use super::program::Program;
use crate::addr::Addr;

/// Each chain is a range of pieces that keep their distances from each other, and so move as one.
pub struct Order {
    pub chains: Vec<Range<usize>>,
    /// How many chains come first because they were named. The outlined bodies follow those.
    pub named: usize,
}

impl Order {
    pub fn as_linked(program: &Program) -> Self {
        let mut end = 0;
        let chains = program.pieces.chunk_by(|piece, _| piece.glued).map(|chain| {
            end += chain.len();
            end - chain.len()..end
        });
        Self { chains: chains.collect(), named: 0 }
    }

    /// Moves the chains of some pieces to the front, in that order. Those that `must_stay` are passed over,
    /// and counted.
    pub fn put_first(&mut self, pieces: &[usize], must_stay: &[bool]) -> usize {
        let mut ranks = vec![usize::MAX; self.chains.len()];
        let mut passed_over = 0;
        for (rank, &piece) in pieces.iter().enumerate() {
            let chain = self.chains.partition_point(|chain| chain.end <= piece);
            match must_stay[self.chains[chain].clone()].contains(&true) {
                true => passed_over += 1,
                false => ranks[chain] = ranks[chain].min(rank),
            }
        }
        self.named = ranks.iter().filter(|&&rank| rank != usize::MAX).count();
        let mut ranked: Vec<_> = ranks.into_iter().zip(std::mem::take(&mut self.chains)).collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        self.chains = ranked.into_iter().map(|(_, chain)| chain).collect();
        passed_over
    }

    /// For each piece, the most bytes that can lie from its start to the end of `__text`.
    pub fn distances_to_end(&self, program: &Program) -> Vec<u64> {
        let (pieces, mut distances, mut total) = (&program.pieces, vec![0; program.pieces.len()], 0);
        for index in self.chains.iter().rev().flat_map(|chain| chain.clone().rev()) {
            let end = pieces.get(index + 1).map_or(program.code.range().end, |next| next.range.start);
            let is_gone = pieces[index].survivor.is_some();
            total += if is_gone { 4 } else { (end - pieces[index].range.start) as u64 };
            distances[index] = total;
        }
        distances
    }
}

/// The pieces that stand for an edge of `__text`: the program takes the bound, or an address after the last.
pub fn at_edges(program: &Program, bounds: &[Addr]) -> Vec<bool> {
    let mut stays = vec![false; program.pieces.len()];
    // Whatever went before the first piece would be outside what the program takes for the section.
    stays.fill(bounds.contains(&program.code.range().start));
    stays[program.pieces.len() - 1] |= program.pieces[program.pieces.len() - 1].glued;
    stays
}

/// Marks both ends of each reference that has a short reach and no longer form. Pieces that keep their
/// order among themselves, and come last, only get closer to each other and to the data.
pub fn mark_short_reach(program: &Program, stays: &mut [bool]) {
    let ends = program.pieces.par_iter().enumerate().filter(|(_, piece)| piece.survivor.is_none());
    let ends = ends.flat_map_iter(|(index, piece)| {
        let ops = program.code.marked_ops(&piece.range, |marks: &Marks| marks.builders() | marks.conditionals);
        let short = ops.filter_map(|(_, op)| match op {
            _ if op.as_adr().is_some() && piece.is_editable() => None,
            Op::Relative { word, target } if !matches!(word, B | BL) && !is_adrp(word) => Some(target),
            _ => None,
        });
        let leaving = short.filter(|target| !piece.range.contains(target));
        leaving.flat_map(move |target| [Some(index), program.pieces.index_at(target)]).flatten()
    });
    ends.collect::<Vec<_>>().into_iter().for_each(|index| stays[index] = true);
}
