//! An index from a place in the code to the branches that go there. It is built in one pass, with no sorting.

use std::ops::Range;

use super::code::Pos;

/// The most edges in one list.
pub const LIST: usize = 1 << 16;
/// The edges whose targets lie in one group of this many words share a linked list.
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
    /// Each edge's `target` is overwritten by the number of the previous edge into its group. That saves
    /// memory, as a large image has millions of calls, and the target can still be decoded from the branch
    /// itself.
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

    /// The sources of all edges into `targets`. Some edges that end just outside it are included too.
    pub fn near(&self, targets: Range<Pos>) -> impl Iterator<Item = Pos> {
        let groups = (targets.start - self.first) / GROUP..(targets.end - self.first).div_ceil(GROUP);
        let edge = |number: u32| self.lists.get(number as usize / LIST)?.get(number as usize % LIST);
        let chain = move |group| std::iter::successors(edge(self.heads[group as usize]), move |last| edge(last.target));
        groups.flat_map(chain).map(|edge| edge.site)
    }
}
