//! The order of the functions in the new `__text`. Without a reason to move, it is the old one.

use std::ops::Range;

use rayon::prelude::*;

use crate::arm64::is_adrp;
use crate::arm64::opcode::{B, BL};
use crate::shrink::model::atoms::falls_out;
use crate::shrink::model::code::Marks;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;

pub struct Order {
    /// The chains in their new order. A chain is a range of atoms that keep their distances, and so move as one.
    pub chains: Vec<Range<usize>>,
    /// How many chains come first, because they are named or start `__text`. The outlined bodies follow those.
    pub named: usize,
}

impl Order {
    pub fn as_linked(module: &Module) -> Self {
        let mut end = 0;
        let chains = module.atoms.chunk_by(|atom, _| atom.is_tied_to_next).map(|chain| {
            end += chain.len();
            end - chain.len()..end
        });
        Self { chains: chains.collect(), named: module.start_is_bound.into() }
    }

    /// Moves the chains that hold `atoms` to the front, in that order, after any chain that is named already.
    ///
    /// A chain with an atom that `must_stay` is not moved. Returns how many of `atoms` that affects.
    pub fn put_first(&mut self, atoms: &[usize], must_stay: &[bool]) -> usize {
        let mut ranks = vec![usize::MAX; self.chains.len()];
        ranks[..self.named].fill(0);
        let mut passed_over = 0;
        for (rank, &atom) in atoms.iter().enumerate() {
            let chain = self.chains.partition_point(|chain| chain.end <= atom);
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

    /// For each atom, the most bytes that can lie from its start to the end of `__text`.
    pub fn distances_to_end(&self, module: &Module) -> Vec<u64> {
        let (atoms, mut distances, mut total) = (&module.atoms, vec![0; module.atoms.len()], 0);
        for index in self.chains.iter().rev().flat_map(|chain| chain.clone().rev()) {
            let end = atoms.get(index + 1).map_or(module.code.range().end, |next| next.range.start);
            let is_gone = atoms[index].survivor.is_some();
            total += if is_gone { 4 } else { (end - atoms[index].range.start) as u64 };
            distances[index] = total;
        }
        distances
    }
}

/// For each atom, whether it marks an edge of `__text`. Only the last atom can, and it does if the program takes an
/// address after it, or if control seems to run off its end.
pub fn at_edges(module: &Module) -> Vec<bool> {
    let mut stays = vec![false; module.atoms.len()];
    let last = &module.atoms[module.atoms.len() - 1];
    stays[module.atoms.len() - 1] = last.is_tied_to_next || falls_out(&module.code, &last.range);
    stays
}

/// Marks both ends of each reference that has a short reach and no longer form. Atoms that keep their
/// order among themselves, and come last, only get closer to each other and to the data.
pub fn mark_short_reach(module: &Module, stays: &mut [bool]) {
    let ends = module.atoms.par_iter().enumerate().filter(|(_, atom)| atom.survivor.is_none());
    let ends = ends.flat_map_iter(|(index, atom)| {
        let ops = module.code.marked_ops(&atom.range, |marks: &Marks| marks.builders() | marks.conditionals);
        let short = ops.filter_map(|(_, op)| match op {
            _ if op.as_adr().is_some() && atom.is_editable() => None,
            Op::Relative { word, target } if !matches!(word, B | BL) && !is_adrp(word) => Some(target),
            _ => None,
        });
        let leaving = short.filter(|target| !atom.range.contains(target));
        leaving.flat_map(move |target| [Some(index), module.atoms.index_at(target)]).flatten()
    });
    ends.collect::<Vec<_>>().into_iter().for_each(|index| stays[index] = true);
}
