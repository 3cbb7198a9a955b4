//! Finds the jump tables that can be rewritten.
//!
//! The assembler turns a table into plain numbers, with no relocation and no length. The bounds
//! check is no help: it is often missing, and may be wider than the table. But the object tells
//! where the next thing in the section begins, and all before that is the table or zero padding.
//! An entry of zero stays zero, so the whole range can be rewritten.

use std::ops::Range;

use foldhash::{HashSet, HashSetExt};

use crate::addr::Addr;
use crate::arm64::convention::CALLEE_SAVED_VARIABLES;
use crate::arm64::{Effects, Flow, Insn, Reg};
use crate::graph::Graph;
use crate::graph::dispatch::Dispatch;
use crate::preserve::{InstructionField, InstructionTarget};
use crate::read::{CallEffect, Image, Survival};
use crate::shrink::model::code::{Code, addresses, within};
use crate::shrink::model::jump_table::JumpTable;
use crate::shrink::model::op::Op;

/// Each round finds the tables of switches that are nested one level deeper.
const MAX_ROUNDS: usize = 8;
/// The search steps allowed for each instruction, so that the time stays linear in a function with many switches.
const SEARCH_BUDGET: usize = 256;

/// One function, and what is known of it.
pub struct TableSearch<'a> {
    pub image: &'a Image<'a>,
    pub code: &'a Code<'a>,
    pub function: &'a Range<Addr>,
    pub relocations: &'a [InstructionTarget],
    pub unnamed_data: &'a [Range<Addr>],
    pub pads: &'a [Addr],
}

impl TableSearch<'_> {
    /// The table of every dispatch, or `None` if any table cannot be found.
    ///
    /// The paths to a dispatch may lead through tables, its own included. So the search starts with no table, and
    /// repeats with the edges of those it has found until nothing changes.
    pub fn tables(&self, dispatches: &[Dispatch]) -> Option<Vec<JumpTable>> {
        let mut budget = SEARCH_BUDGET * (self.function.end - self.function.start) as usize / 4;
        let mut tables = Vec::new();
        for _ in 0..MAX_ROUNDS {
            let graph = self.code.graph(self.function, &tables);
            let mut found = Vec::new();
            for dispatch in dispatches {
                // A dispatch that no path leads to yet has no writers.
                let writers = self.writers(&graph, dispatch.start, dispatch.table, &mut budget)?;
                let mut places = writers.into_iter().map(|writer| self.address_built(writer));
                if let Some(place) = places.next() {
                    found.push(self.read(dispatch, place.filter(|_| places.all(|other| other == place))?)?);
                }
            }
            if found == tables {
                let complete = tables.len() == dispatches.len() && have_one_base_each(&tables);
                return (complete && dispatches.iter().all(|dispatch| self.is_straight(&graph, dispatch)))
                    .then_some(tables);
            }
            tables = found;
        }
        None
    }

    /// Whether control can enter a dispatch only at its first instruction.
    fn is_straight(&self, graph: &Graph, dispatch: &Dispatch) -> bool {
        let inside = dispatch.start + 4..dispatch.branch + 4;
        within(self.pads, &inside, |&pad| pad).is_empty() && !addresses(&inside).any(|at| graph.is_join(graph.pos(at)))
    }

    /// The instructions whose result a register may hold before `at`, through any moves. `None` if
    /// it may come from outside the function.
    fn writers(&self, graph: &Graph, at: Addr, reg: Reg, budget: &mut usize) -> Option<Vec<Addr>> {
        let (mut writers, mut seen, mut pending) = (Vec::new(), HashSet::new(), vec![(at, reg)]);
        while let Some((at, reg)) = pending.pop() {
            if !seen.insert((at, reg)) {
                continue;
            }
            if at == self.function.start || self.pads.binary_search(&at).is_ok() {
                return None;
            }
            for before in graph.predecessors(graph.pos(at)).map(|pos| graph.addr(pos)) {
                *budget = budget.checked_sub(1)?;
                let word = self.code.word(before);
                let is_kept = || {
                    CALLEE_SAVED_VARIABLES.contains(reg)
                        && CallEffect::of(self.image, before, reg).survival == Survival::Kept
                };
                if matches!(Flow::of(word), Flow::Call(_) | Flow::CallTo(_)) && !is_kept() {
                    return None;
                } else if !Effects::of(word).clobbers.contains(reg) {
                    pending.push((before, reg));
                } else if let Insn::Move { rm, .. } = Insn::decode(word, before) {
                    pending.push((before, rm));
                } else {
                    writers.push(before);
                }
            }
        }
        Some(writers)
    }

    fn address_built(&self, at: Addr) -> Option<Addr> {
        let word = self.code.word(at);
        if let Insn::Add { .. } = Insn::decode(word, at) {
            let index = self.relocations.binary_search_by_key(&at, |relocation| relocation.place).ok()?;
            let relocation = self.relocations[index];
            return (relocation.field == InstructionField::PageOff12).then_some(relocation.target);
        }
        Op::decode(word, at).as_adr().map(|(_, target)| target)
    }

    fn read(&self, dispatch: &Dispatch, place: Addr) -> Option<JumpTable> {
        let extent = &self.unnamed_data[self.unnamed_data.binary_search_by_key(&place, |data| data.start).ok()?];
        let bytes = self.image.bytes_from(place)?.get(..(extent.end - place) as usize)?;
        let field = dispatch.entries.field();
        let targets = bytes.chunks_exact(field.size).map(|entry| {
            let target = dispatch.base.offset(field.read(entry, 0).ok()? * dispatch.entries.unit());
            (self.function.contains(&target) && target.0.is_multiple_of(4)).then_some(target)
        });
        Some(JumpTable { dispatch: *dispatch, place, targets: targets.collect::<Option<_>>()? })
    }
}

fn have_one_base_each(tables: &[JumpTable]) -> bool {
    let mut sorted: Vec<_> = tables.iter().collect();
    sorted.sort_unstable_by_key(|table| table.place);
    let form = |table: &JumpTable| (table.dispatch.base, table.dispatch.entries);
    sorted.windows(2).all(|pair| pair[0].place != pair[1].place || form(pair[0]) == form(pair[1]))
}
