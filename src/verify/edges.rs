//! From a place in the code to the branches that lead there, built in one pass with no sorting.

use std::ops::Range;

use super::code::Pos;

/// Targets share a chain in groups of this many words.
const GROUP: u32 = 16;
const END: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Edge {
    pub site: Pos,
    pub target: Pos,
}

pub struct Edges {
    first: Pos,
    /// The last edge into each group.
    heads: Vec<u32>,
    /// Each site, with the index of the edge before it in its chain. The site's word tells the target.
    chains: Vec<(Pos, u32)>,
}

impl Edges {
    /// An index for about `count` edges whose targets lie in `targets`.
    pub fn new(targets: Range<Pos>, count: usize) -> Self {
        let heads = vec![END; targets.len().div_ceil(GROUP as usize)];
        Self { first: targets.start, heads, chains: Vec::with_capacity(count) }
    }

    #[inline]
    pub fn add(&mut self, edge: Edge) {
        let head = &mut self.heads[((edge.target - self.first) / GROUP) as usize];
        self.chains.push((edge.site, *head));
        *head = self.chains.len() as u32 - 1;
    }

    /// The sites of all edges into `targets`, and of some that end near it.
    pub fn near(&self, targets: Range<Pos>) -> impl Iterator<Item = Pos> {
        let groups = (targets.start - self.first) / GROUP..(targets.end - self.first).div_ceil(GROUP);
        let link = |index: u32| self.chains.get(index as usize);
        groups
            .flat_map(move |group| std::iter::successors(link(self.heads[group as usize]), move |edge| link(edge.1)))
            .map(|edge| edge.0)
    }
}
