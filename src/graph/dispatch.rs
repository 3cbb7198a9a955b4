//! Recognises how an indirect branch gets its target.
//!
//! A [`TableRead`] is any sum of a loaded distance and something else, however its instructions are
//! spread out. That is evidence enough for `optimize`, which only has to leave code alone. A
//! [`Dispatch`] is a table read in the one form that can be rewritten, which is what `shrink` needs.

use std::cell::Cell;
use std::ops::ControlFlow;

use super::{Graph, Step};
use crate::addr::Addr;
use crate::arm64::convention::RESULT;
use crate::arm64::{
    Computed, Effects, Entries, Flow, Insn, Reg, accesses_memory, is_sum_or_difference, loads_signed_word,
};
use crate::read::{Code, Pos};

/// The most instructions that are searched for the definitions behind one branch.
const LIMIT: usize = 4096;
/// How far back a straight line is searched for the writer of a register.
const MAX_LINE: usize = 16;

/// An `add` of a loaded distance to an anchor.
#[derive(Clone, Copy)]
pub struct TableRead {
    pub load: Pos,
    pub anchor: Reg,
    /// How the `add` scales and extends the distance, as in [`Computed::Sum`].
    pub shift: u32,
    pub signed_bits: Option<u32>,
}

/// `adr xd, base; ldr xe, [xt, xi]; add xd, xd, xe`, and the `br xd` after them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dispatch {
    pub start: Addr,
    pub branch: Addr,
    pub base: Addr,
    pub entries: Entries,
    pub table: Reg,
}

/// The instructions that may write a register before some point.
struct Definitions {
    found: Vec<Pos>,
    /// Whether the search covered every path, so that there are no others.
    is_complete: bool,
}

/// Searches back from the indirect branches of one function.
pub struct Recogniser<'a> {
    pub graph: &'a Graph<'a>,
    code: Option<&'a Code<'a>>,
    fuel: Cell<usize>,
}

impl<'a> Recogniser<'a> {
    /// With the image's `code`, it also sees the loads that an outlined callee makes.
    pub fn new(graph: &'a Graph<'a>, code: Option<&'a Code<'a>>) -> Self {
        Self { graph, code, fuel: Cell::new(LIMIT) }
    }

    /// Finds up to `most` instructions that may give `reg` its value at `pos`.
    fn definitions(&self, reg: Reg, pos: Pos, most: usize) -> Definitions {
        let mut found = Vec::new();
        let visit = |before| {
            let word = self.graph.word(before);
            let is_result = reg == RESULT && matches!(Flow::of(word), Flow::Call(_) | Flow::CallTo(_));
            if is_result || self.code.is_some_and(|code| callee_loads(code, before, reg)) {
                Step::Prune
            } else if Effects::of(word).clobbers.contains(reg) {
                found.push(before);
                if found.len() == most { Step::Stop(()) } else { Step::Prune }
            } else {
                Step::Continue
            }
        };
        let walk = self.graph.walk_back(reg, [pos], &self.fuel, |_| ControlFlow::Continue(()), visit);
        Definitions { found, is_complete: walk == Ok(None) }
    }

    fn nearest_definition(&self, reg: Reg, pos: Pos) -> Option<Pos> {
        self.definitions(reg, pos, 1).found.pop()
    }

    /// Finds an instruction that computes the value of `reg` at `pos`. `None` if the value is always a
    /// whole address that was loaded, built or passed in. If the search reaches a limit, the result is
    /// where it stopped.
    pub fn computation(&self, reg: Reg, pos: Pos) -> Option<Pos> {
        self.first_computation(reg, pos, 0)
    }

    fn first_computation(&self, reg: Reg, pos: Pos, depth: usize) -> Option<Pos> {
        let Definitions { found: definitions, is_complete } = self.definitions(reg, pos, usize::MAX);
        if depth > 8 {
            return Some(pos);
        }
        let computation = definitions.into_iter().find_map(|def| {
            let word = self.graph.word(def);
            match (self.graph.insn(def), Computed::decode(word)) {
                (Insn::Adr { .. } | Insn::Adrp { .. }, _) => None,
                (Insn::Add { rn, .. }, _) => {
                    let Definitions { found: sources, is_complete } = self.definitions(rn, def, usize::MAX);
                    let is_page = |&source: &Pos| matches!(self.graph.insn(source), Insn::Adrp { .. });
                    (!is_complete || sources.is_empty() || !sources.iter().all(is_page)).then_some(def)
                }
                (Insn::Move { rm, .. }, _) => self.first_computation(rm, def, depth + 1),
                (_, Computed::Select { rn, rm }) => {
                    [rn, rm].into_iter().find_map(|source| self.first_computation(source, def, depth + 1))
                }
                _ => (!accesses_memory(word)).then_some(def),
            }
        });
        computation.or((!is_complete).then_some(pos))
    }

    /// The table read that ends at `sum`. `None` unless `sum` adds a loaded distance to something. This
    /// also resets the search budget.
    pub fn table_read(&self, sum: Pos) -> Option<TableRead> {
        self.fuel.set(LIMIT);
        let Computed::Sum { rn, rm, shift, signed_bits } = Computed::decode(self.graph.word(sum)) else { return None };
        [(rm, rn), (rn, rm)].into_iter().find_map(|(distance, anchor)| {
            let load = self.nearest_definition(distance, sum).filter(|&load| accesses_memory(self.graph.word(load)))?;
            Some(TableRead { load, anchor, shift, signed_bits })
        })
    }

    /// The table read at `sum`, for the `br` at `branch`, if it has exactly the form that LLVM gives one.
    pub fn dispatch(&self, sum: Pos, branch: Pos) -> Option<Dispatch> {
        let graph = self.graph;
        let start = sum.checked_sub(2).filter(|start| graph.range.contains(start))?;
        let Insn::Adr { rd, target: base } = graph.insn(start) else { return None };
        let (load, add) = (graph.word(start + 1), graph.word(sum));
        let (entries, read) = (Entries::read_by(load, add)?, self.table_read(sum)?);
        let (entry, table) = (Reg::rd(load), Reg::rn(load));
        let is_connected = read.load == start + 1 && [read.anchor, Reg::rd(add)] == [rd; 2] && Reg::rm(add) == entry;
        let is_distinct = entry != rd && table != rd && ![entry, table, rd].contains(&Reg::SP_OR_ZR);
        let is_inside = (graph.addr(graph.range.start)..graph.addr(graph.range.end)).contains(&base);
        let (start, branch) = (graph.addr(start), graph.addr(branch));
        let dispatch = Dispatch { start, branch, base, entries, table };
        (is_connected && is_distinct && is_inside && base.0.is_multiple_of(4)).then_some(dispatch)
    }

    /// The address in `reg` on some path.
    pub fn likely_address(&self, reg: Reg, pos: Pos) -> Option<Addr> {
        self.address_through(reg, pos, 0)
    }

    fn address_through(&self, reg: Reg, pos: Pos, depth: usize) -> Option<Addr> {
        let def = self.nearest_definition(reg, pos).filter(|_| depth < 4)?;
        match self.graph.insn(def) {
            Insn::Adr { target, .. } | Insn::Adrp { page: target, .. } => Some(target),
            Insn::Add { rn, imm, .. } => Some(self.address_through(rn, def, depth + 1)?.offset(imm)),
            Insn::Move { rm, .. } => self.address_through(rm, def, depth + 1),
            _ => None,
        }
    }

    /// The number of table entries that the bounds check before `load` allows: one more than the constant
    /// that `index` is compared with.
    pub fn bound(&self, mut index: Reg, load: Pos) -> Option<usize> {
        for pos in std::iter::successors(self.graph.falls_from(load), |&pos| self.graph.falls_from(pos)).take(24) {
            let word = self.graph.word(pos);
            match Computed::decode(word) {
                Computed::Compare { rn, imm } if rn == index => return Some(imm as usize + 1),
                Computed::NarrowMove { rd, rm } if rd == index => index = rm,
                _ if Effects::of(word).clobbers.contains(index) => break,
                _ => {}
            }
        }
        None
    }
}

/// Whether `pos` calls a short straight-line function, such as an outliner makes, that leaves a loaded
/// value in `reg`.
fn callee_loads(code: &Code<'_>, pos: Pos, reg: Reg) -> bool {
    let Flow::Call(distance) = Flow::of(code.word(pos)) else { return false };
    let Some(entry) = code.target(pos, distance) else { return false };
    let mut is_loaded = false;
    for word in (entry..code.function_around(entry).end).take(32).map(|pos| code.word(pos)) {
        match Flow::of(word) {
            Flow::Next if Effects::of(word).clobbers.contains(reg) => is_loaded = accesses_memory(word),
            Flow::Next => {}
            flow => return flow == Flow::Return && is_loaded,
        }
    }
    false
}

/// The `add xd, xn, xm` that gives the `br` or `blr` at `branch` its register, in a straight line.
pub fn sum_before(graph: &Graph, branch: Pos) -> Option<Pos> {
    writer_before(graph, branch, Reg::rn(graph.word(branch))).filter(|&writer| is_sum_or_difference(graph.word(writer)))
}

fn writer_before(graph: &Graph, user: Pos, reg: Reg) -> Option<Pos> {
    let earlier = (graph.range.start..user).rev().take(MAX_LINE);
    let mut line = earlier.take_while(|&pos| Flow::of(graph.word(pos)) == Flow::Next);
    line.find(|&pos| Effects::of(graph.word(pos)).clobbers.contains(reg))
}

/// Whether the `blr` at `call` goes to a base plus a distance loaded from that base, as a call
/// through a relative vtable does.
pub fn calls_relative_pointer(graph: &Graph, call: Pos) -> bool {
    let Some(sum) = sum_before(graph, call) else { return false };
    let (one, other) = (Reg::rn(graph.word(sum)), Reg::rm(graph.word(sum)));
    [(one, other), (other, one)].into_iter().any(|(base, distance)| {
        let load = writer_before(graph, sum, distance).map(|pos| graph.word(pos));
        load.is_some_and(|load| loads_signed_word(load) && Reg::rn(load) == base)
    })
}
