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
use crate::arm64::{Effects, Entries, Flow, Insn, Reg, is_sum_or_difference, loads_signed_word};
use crate::preserve::{InstructionField, InstructionTarget};
use crate::read::Image;
use crate::shrink::model::code::{Code, within};
use crate::shrink::model::graph::Graph;
use crate::shrink::model::jump_table::{Dispatch, JumpTable};
use crate::shrink::model::op::Op;

/// How far a `br` may be from the sum that it branches to.
const MAX_SUM_DISTANCE: u64 = 16;
/// Each round finds the tables of switches that are nested one level deeper.
const MAX_ROUNDS: usize = 8;
/// Steps for each instruction, which keeps a function with very many switches linear.
const SEARCH_BUDGET: usize = 256;

/// The `add xd, xn, xm` that gives the `br` at `branch` its register, in a straight line.
pub fn sum_before(code: &Code, function: &Range<Addr>, branch: Addr, reg: Reg) -> Option<Addr> {
    writer_before(code, function, branch, reg).filter(|&writer| is_sum_or_difference(code.word(writer)))
}

fn writer_before(code: &Code, function: &Range<Addr>, user: Addr, reg: Reg) -> Option<Addr> {
    let earlier = (1..=MAX_SUM_DISTANCE).map(|step| user.offset(-4 * step as i64));
    let mut line = earlier.take_while(|at| function.contains(at) && Flow::of(code.word(*at)) == Flow::Next);
    line.find(|&at| Effects::of(code.word(at)).clobbers.contains(reg))
}

/// Whether the `blr` at `call` goes to a base plus a distance loaded from that base, as a call
/// through a relative vtable does.
pub fn calls_relative_pointer(code: &Code, function: &Range<Addr>, call: Addr, reg: Reg) -> bool {
    let Some(sum) = sum_before(code, function, call, reg) else { return false };
    let (one, other) = (Reg::rn(code.word(sum)), Reg::rm(code.word(sum)));
    [(one, other), (other, one)].into_iter().any(|(base, distance)| {
        let load = writer_before(code, function, sum, distance).map(|at| code.word(at));
        load.is_some_and(|load| loads_signed_word(load) && Reg::rn(load) == base)
    })
}

impl Dispatch {
    /// The dispatch whose `add` is at `sum`, if it is one.
    pub fn recognise(code: &Code, function: &Range<Addr>, sum: Addr, branch: Addr) -> Option<Self> {
        let start = Some(sum.offset(-8)).filter(|start| function.contains(start))?;
        let (rd, base) = code.op(start).as_adr().filter(|(_, base)| function.contains(base) && base.0 % 4 == 0)?;
        let (load, add) = (code.word(start + 4), code.word(sum));
        let entries = Entries::read_by(load, add)?;
        let (entry, table) = (Reg::rd(load), Reg::rn(load));
        let connected = [Reg::rd(add), Reg::rn(add), Reg::rm(add)] == [rd, rd, entry];
        let distinct = entry != rd && table != rd && ![entry, table, rd].contains(&Reg::SP_OR_ZR);
        (distinct && connected).then_some(Self { start, branch, base, entries, table })
    }
}

/// One function, and what is known of it.
pub struct Search<'a> {
    pub image: &'a Image<'a>,
    pub code: &'a Code<'a>,
    pub function: &'a Range<Addr>,
    pub relocations: &'a [InstructionTarget],
    pub unnamed_data: &'a [Range<Addr>],
    pub pads: &'a [Addr],
}

impl Search<'_> {
    /// The table of every dispatch, or `None` if one is not known.
    ///
    /// The paths to a dispatch may lead through tables, its own included. So this starts with no
    /// table and adds those it finds, until the paths through them all change nothing.
    pub fn tables(&self, dispatches: &[Dispatch]) -> Option<Vec<JumpTable>> {
        let mut budget = SEARCH_BUDGET * (self.function.end - self.function.start) as usize / 4;
        let (direct, mut tables) = (Graph::new(self.code, self.function), Vec::new());
        for _ in 0..MAX_ROUNDS {
            let graph = direct.with_tables(&tables);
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
                return (complete && dispatches.iter().all(|one| self.is_straight(&graph, one))).then_some(tables);
            }
            tables = found;
        }
        None
    }

    fn is_straight(&self, graph: &Graph, dispatch: &Dispatch) -> bool {
        let inside = dispatch.start + 4..dispatch.branch + 4;
        within(self.pads, &inside, |&pad| pad).is_empty() && graph.edges_into(inside).is_empty()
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
            for before in graph.predecessors(at) {
                *budget = budget.checked_sub(1)?;
                let word = self.code.word(before);
                if matches!(Flow::of(word), Flow::Call(_) | Flow::CallTo(_)) && !CALLEE_SAVED_VARIABLES.contains(reg) {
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
