//! The control flow of one function, followed backwards.

use std::ops::Range;

use crate::addr::Addr;
use crate::arm64::Flow;
use crate::shrink::model::code::{Code, Marks, within};
use crate::shrink::model::jump_table::JumpTable;

pub struct Graph<'a> {
    code: &'a Code<'a>,
    start: Addr,
    /// Each direct branch and table entry, as (to, from), ascending.
    edges: Vec<(Addr, Addr)>,
}

impl<'a> Graph<'a> {
    /// With the direct branches alone.
    pub fn new(code: &'a Code<'a>, function: &Range<Addr>) -> Self {
        let branches = code.marked_ops(function, Marks::branches).filter_map(|(at, op)| Some((op.jump_target()?, at)));
        let mut edges: Vec<_> = branches.filter(|(to, _)| function.contains(to)).collect();
        edges.sort_unstable();
        Self { code, start: function.start, edges }
    }

    pub fn with_tables(&self, tables: &[JumpTable]) -> Self {
        let cases = tables.iter().flat_map(|table| table.targets.iter().map(|&to| (to, table.dispatch.branch)));
        let mut edges: Vec<_> = self.edges.iter().copied().chain(cases).collect();
        // The stable sort profits from the part that is in order.
        edges.sort();
        edges.dedup();
        Self { edges, ..*self }
    }

    /// The edges that end in a range.
    pub fn edges_into(&self, range: Range<Addr>) -> &[(Addr, Addr)] {
        within(&self.edges, &range, |edge| edge.0)
    }

    /// The instructions that can run just before one, landing pads aside.
    pub fn predecessors(&self, at: Addr) -> impl Iterator<Item = Addr> {
        let before = Some(at.offset(-4))
            .filter(|&before| at > self.start && Flow::of(self.code.op(before).word()).falls_through());
        self.edges_into(at..at + 4).iter().map(|edge| edge.1).chain(before)
    }
}
