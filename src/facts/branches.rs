//! Direct control flow across the whole image, from one pass over its branches.

use std::ops::Range;

use rayon::prelude::*;

use crate::arm64::{Family, Flow};
use crate::graph::{Marks, Sites};
use crate::read::{Code, Pos, Sieve};

/// A call to a function, or a branch into it from another function.
#[derive(Clone, Copy)]
pub struct Edge {
    pub from: u32,
    pub function: u32,
}

/// The branches of the whole image.
pub struct Branches {
    /// The targets of branches that stay within their function.
    pub joins: Marks,
    /// Every `br`.
    pub indirect: Sites,
    pub edges: Vec<Vec<Edge>>,
}

impl Branches {
    /// Scans every branch, and adds the targets of calls and of branches between functions to `entries`.
    ///
    /// Words that are really data are scanned too. A false branch only makes the analysis more cautious.
    pub fn scan(code: &Code<'_>, entries: &Marks) -> Self {
        let joins = Marks::new(code.end());
        let scan = |(sieve, sites): &mut (Sieve, Vec<u32>), piece: Range<Pos>| {
            sieve.load(code.words(piece.clone()), piece.start);
            sites.clear();
            sieve.select(Family::DIRECT_BRANCH, sites);
            Self::take_joins(code, &piece, sites, &joins);
            sieve.select(Family::CALL, sites);
            let edges = Self::edges(code, sites, entries);
            sites.clear();
            sieve.select(Family::INDIRECT_OR_UNKNOWN, sites);
            let indirect = sites.iter().map(|&site| site as Pos).filter(|&pos| {
                let word = code.word(pos);
                Flow::may_jump_indirectly(word) && matches!(Flow::of(word), Flow::JumpTo(_) | Flow::Unknown)
            });
            (edges, indirect.collect::<Vec<_>>())
        };
        let (edges, indirect): (_, Vec<_>) = code.pieces().into_par_iter().map_init(Default::default, scan).unzip();
        Self { joins, indirect: Sites::new(indirect.concat()), edges }
    }

    /// Marks the targets of the branches that stay in their function, and leaves the rest in `sites`.
    fn take_joins(code: &Code<'_>, piece: &Range<Pos>, sites: &mut Vec<u32>, all: &Marks) {
        let mut joins = vec![0u64; piece.end / 64 - piece.start / 64 + 1];
        let mut function = piece.start..piece.start;
        sites.retain(|&site| {
            let pos = site as Pos;
            if pos >= function.end {
                function = code.function_around(pos);
            }
            let near = pos.wrapping_add_signed(Flow::distance(code.word(pos)) as isize / 4);
            let stays = function.contains(&near);
            if stays {
                joins[near / 64 - piece.start / 64] |= 1 << (near % 64);
            }
            !stays
        });
        all.fill(piece.start / 64, &joins);
    }

    /// The edges for `sites`, each of which is a call or a branch out of its function.
    fn edges(code: &Code<'_>, sites: &[u32], entries: &Marks) -> Vec<Edge> {
        let mut edges = Vec::with_capacity(sites.len());
        for &from in sites {
            let Some(to) = code.target(from as Pos, Flow::distance(code.word(from as Pos))) else { continue };
            if !code.is_bound(to) {
                entries.set(to);
            }
            edges.push(Edge { from, function: code.function_of(to) as u32 });
        }
        edges
    }
}

/// For each function, the instructions that call it or branch into it.
pub struct Callers {
    /// The callers of function `i` are `sources[starts[i]..starts[i + 1]]`.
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

    /// Adds edges that the scan of the code could not see.
    pub fn add(&mut self, mut edges: Vec<Edge>) {
        edges.sort_by_key(|edge| edge.function);
        let (mut sources, mut copied) = (Vec::with_capacity(self.sources.len() + edges.len()), 0);
        for edge in &edges {
            let start = self.starts[edge.function as usize] as usize;
            sources.extend_from_slice(&self.sources[std::mem::replace(&mut copied, start)..start]);
            sources.push(edge.from);
        }
        sources.extend_from_slice(&self.sources[copied..]);
        self.sources = sources;
        let mut added = 0;
        for (function, start) in (0..).zip(&mut self.starts) {
            added += edges[added..].iter().take_while(|edge| edge.function < function).count();
            *start += added as u32;
        }
    }

    pub fn of(&self, function: usize) -> impl ExactSizeIterator<Item = Pos> {
        self.sources[self.starts[function] as usize..self.starts[function + 1] as usize].iter().map(|&pos| pos as Pos)
    }
}
