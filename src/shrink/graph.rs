//! The control flow of one function, followed backwards.

use std::ops::Range;

use super::code::{Code, within};
use super::jump_tables::JumpTable;
use crate::addr::Addr;
use crate::arm64::Flow;

pub struct Graph<'a> {
    pub code: &'a Code<'a>,
    pub function: Range<Addr>,
    /// Each direct branch and table entry, as (to, from), ascending.
    edges: Vec<(Addr, Addr)>,
}

impl<'a> Graph<'a> {
    pub fn new(code: &'a Code<'a>, function: &Range<Addr>, tables: &[JumpTable]) -> Self {
        let branches = code.ops(function).filter_map(|(at, op)| Some((op.jump_target()?, at)));
        let cases = tables.iter().flat_map(|table| table.targets.iter().map(|&to| (to, table.dispatch.branch)));
        let mut edges: Vec<_> = branches.filter(|(to, _)| function.contains(to)).chain(cases).collect();
        edges.sort_unstable();
        edges.dedup();
        Self { code, function: function.clone(), edges }
    }

    /// The edges that end in a range.
    pub fn edges_into(&self, range: Range<Addr>) -> &[(Addr, Addr)] {
        within(&self.edges, &range, |edge| edge.0)
    }

    /// The instructions that can run just before one, landing pads aside.
    pub fn predecessors(&self, at: Addr) -> impl Iterator<Item = Addr> {
        let before = Some(at.offset(-4))
            .filter(|&before| at > self.function.start && Flow::of(self.code.op(before).word()).falls_through());
        self.edges_into(at..at + 4).iter().map(|edge| edge.1).chain(before)
    }
}
