//! From a place in the code to the branches that lead there, built in one pass with no sorting.

use std::ops::Range;

use super::code::Pos;

/// The most edges in one list.
pub const LIST: usize = 1 << 16;
/// Targets share a chain in groups of this many words.
const GROUP: u32 = 32;
const END: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Edge {
    pub site: Pos,
    pub target: Pos,
}

pub struct Edges {
    first: Pos,
    /// The number of the last edge into each group.
    heads: Vec<u32>,
    /// Each `target` is replaced by the number of the edge before it in its chain. A large image has
    /// millions of calls, and the site's own word still tells the target.
    lists: Vec<Vec<Edge>>,
}

impl Edges {
    /// Indexes lists of up to [`LIST`] edges, whose targets lie in `targets`.
    pub fn new(targets: Range<Pos>, mut lists: Vec<Vec<Edge>>) -> Self {
        let mut heads = vec![END; targets.len().div_ceil(GROUP as usize)];
        for (index, list) in lists.iter_mut().enumerate() {
            assert!(list.len() <= LIST);
            for (number, edge) in (index * LIST..).zip(list) {
                let head = &mut heads[((edge.target - targets.start) / GROUP) as usize];
                edge.target = std::mem::replace(head, number as u32);
            }
        }
        Self { first: targets.start, heads, lists }
    }

    /// The sites of all edges into `targets`, and of some that end near it.
    pub fn near(&self, targets: Range<Pos>) -> impl Iterator<Item = Pos> {
        let groups = (targets.start - self.first) / GROUP..(targets.end - self.first).div_ceil(GROUP);
        let edge = |number: u32| self.lists.get(number as usize / LIST)?.get(number as usize % LIST);
        let chain = move |group| std::iter::successors(edge(self.heads[group as usize]), move |last| edge(last.target));
        groups.flat_map(chain).map(|edge| edge.site)
    }
}
