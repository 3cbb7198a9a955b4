//! Which address a register holds, by a search back along every path to its definitions.

use std::cell::Cell;
use std::ops::{ControlFlow, Range};

use smallvec::SmallVec;

use super::body::Body;
use super::{CarriedPages, Facts, Geometry, Reason};
use crate::addr::Addr;
use crate::arm64::convention::{LINKER_SCRATCH, PLATFORM};
use crate::arm64::{Effects, Flow, Insn, MemOp, NOP, Reg, RegSet, ignores_registers};
use crate::graph::{Seen, Step};
use crate::read::Pos;

/// The most instructions that are searched for one answer.
const LIMIT: usize = 2048;
/// The longest chain of addresses built one from another.
const DEPTH: usize = 32;
/// How many instructions are searched back for a register that holds a nearby address.
const NEARBY: usize = 192;
/// How many instructions of a callee are searched to show that it leaves a register alone.
const CALLEE_LIMIT: usize = 128;

/// An address that a register is known to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Known {
    pub addr: Addr,
    /// Whether the address is the bare result of an `adrp`.
    pub is_page: bool,
    /// Whether arithmetic has carried the address out of the object that it belongs to, as in `names - 640`.
    pub is_biased: bool,
}

impl Known {
    /// The address that an instruction gets by adding an offset to this one.
    #[inline]
    pub fn plus(self, offset: i64, geometry: &Geometry) -> Self {
        let addr = self.addr.offset(offset);
        let is_page_offset = self.is_page && addr.page() == self.addr;
        let stays = is_page_offset || geometry.keeps_distance(self.addr, addr);
        Self { addr, is_page: false, is_biased: self.is_biased || !stays }
    }
}

/// What lies on one path back from the user of an `adrp`.
pub struct Neighbours {
    /// Whether an `adr` or `adrp` on the path builds an address near the candidate's page.
    pub any: bool,
    /// Whether an `adrp` on the path puts the same page in the same register.
    pub same_page: bool,
    /// The highest position on the path.
    pub highest: Pos,
}

/// Answers questions about the registers of one function. All the questions share one search budget.
pub struct Values<'a> {
    facts: &'a Facts<'a>,
    body: &'a Body<'a>,
    fuel: Cell<usize>,
}

impl<'a> Values<'a> {
    pub fn new(facts: &'a Facts<'a>, body: &'a Body<'a>) -> Self {
        Self { facts, body, fuel: Cell::new(LIMIT) }
    }

    /// The address that `reg` holds on every path to `pos`.
    pub fn before(&self, reg: Reg, pos: Pos) -> Result<Known, Reason> {
        if self.facts.has_computed_branch(self.body.range.start) {
            Err(Reason::ComputedBranch)
        } else {
            self.search(reg, pos, 0)
        }
    }

    /// As [`Values::before`], for an instruction that adds an offset to `reg`. If `reg` holds a page, the
    /// page can be known even in a function with a computed branch.
    pub fn base(&self, reg: Reg, pos: Pos, carried_pages: &CarriedPages) -> Result<Known, Reason> {
        if !self.facts.has_computed_branch(self.body.range.start) {
            return self.search(reg, pos, 0);
        }
        // Starting at the greatest depth allows only definitions with no operand: `adr` and `adrp`.
        let value = self.search(reg, pos, DEPTH)?;
        let holds = value.is_page && !carried_pages.may_hold_other_page(self.facts, self.body, reg, value.addr);
        if holds { Ok(value) } else { Err(Reason::ComputedBranch) }
    }

    /// The address that the instruction at `pos` produces.
    pub fn result(&self, pos: Pos) -> Result<Known, Reason> {
        self.evaluate(self.body.insn(pos), |reg| self.before(reg, pos))
    }

    fn evaluate(&self, insn: Insn, operand: impl FnOnce(Reg) -> Result<Known, Reason>) -> Result<Known, Reason> {
        let whole = |addr| Known { addr, is_page: false, is_biased: false };
        match insn {
            Insn::Adrp { page, .. } => Ok(Known { addr: page, is_page: true, is_biased: false }),
            Insn::Adr { target, .. } => Ok(whole(target)),
            Insn::Add { rn, imm, .. } => Ok(operand(rn)?.plus(imm, &self.facts.geometry)),
            Insn::Move { rm, .. } => operand(rm),
            Insn::Access { op: MemOp::LOAD_X, rn, offset, .. } if self.facts.slots.any() => {
                self.facts.slots.target(operand(rn)?.addr.offset(offset)).map(whole).ok_or(Reason::Entered)
            }
            _ => Err(Reason::Entered),
        }
    }

    fn search(&self, reg: Reg, pos: Pos, depth: usize) -> Result<Known, Reason> {
        if [PLATFORM, Reg::SP_OR_ZR].contains(&reg) || depth > DEPTH {
            return Err(Reason::Entered);
        }
        let arrive = |pos| {
            if self.facts.entries.get(pos) {
                ControlFlow::Break(Reason::Entered)
            } else if self.body.falls_from(pos).is_none() && !self.facts.joins.get(pos) {
                ControlFlow::Break(Reason::Unreachable)
            } else {
                ControlFlow::Continue(())
            }
        };
        let mut found = None;
        let visit = |before| {
            let word = self.body.word(before);
            if !Effects::of(word).clobbers.contains(reg) {
                let is_call = matches!(Flow::of(word), Flow::Call(_) | Flow::CallTo(_));
                return if is_call && !self.survives_call(reg, before) {
                    Step::Stop(Reason::Entered)
                } else {
                    Step::Continue
                };
            }
            match self.evaluate(self.body.insn(before), |source| self.search(source, before, depth + 1)) {
                Ok(value) if *found.get_or_insert(value) == value => Step::Prune,
                Ok(_) => Step::Stop(Reason::Entered),
                Err(reason) => Step::Stop(reason),
            }
        };
        match self.body.walk_back(reg, [pos], &self.fuel, arrive, visit).or(Err(Reason::SearchLimit))? {
            Some(reason) => Err(reason),
            None => found.ok_or(Reason::Unreachable),
        }
    }

    /// Whether `reg` keeps its value across the call at `call`: all the code that the call can run is
    /// visible, and none of it writes `reg`. A callee that touches its return address fails the test,
    /// because it may run other code before returning, as `setjmp` and coroutines do.
    fn survives_call(&self, reg: Reg, call: Pos) -> bool {
        let code = &self.facts.code;
        let Flow::Call(distance) = Flow::of(code.word(call)) else { return false };
        let (mut pending, mut seen) = (vec![code.target(call, distance)], Seen::default());
        for _ in 0..CALLEE_LIMIT {
            let Some(next) = pending.pop() else { return !LINKER_SCRATCH.contains(reg) };
            let Some(pos) = next else { return false };
            if !seen.insert(pos as u64) {
                continue;
            }
            // A `nop` may be a write that an earlier run removed. Counting it as one keeps a second run
            // from finding new rewrites.
            let word = code.word(pos);
            let flow = Flow::of(word);
            let effects = Effects::of(word);
            let uses_link = flow != Flow::Return && (effects.reads | effects.clobbers).contains(Reg::LR);
            if word == NOP || effects.clobbers.contains(reg) || uses_link || matches!(flow, Flow::JumpTo(_)) {
                return false;
            }
            if let Flow::Jump(distance) | Flow::Branch(distance) = flow {
                pending.push(code.target(pos, distance));
            }
            if flow.falls_through() {
                pending.push(self.facts.has_next(pos).then_some(pos + 1));
            }
        }
        false
    }

    /// Visits one path back from `pos`, as far as the nearest call or entry. `visit` gets each
    /// straight-line run of the path, and the run's first word. Only that word can be an `adr` or `adrp`.
    #[inline]
    fn one_path_back(&self, mut pos: Pos, mut visit: impl FnMut(Range<Pos>, u32)) {
        let (entries, mut steps) = (&self.facts.entries, NEARBY);
        while steps > 0 && !entries.get(pos) {
            let start = self.body.landmark_before(pos, entries, pos.saturating_sub(steps));
            let word = self.body.word(start);
            visit(start..pos, word);
            steps -= pos - start;
            pos = match Flow::of(word) {
                Flow::Call(_) | Flow::CallTo(_) => return,
                flow if flow.falls_through() || !Flow::in_branch_group(word) => start,
                _ => {
                    let Some(branch) = self.body.branches_to(start + 1).next() else { return };
                    visit(branch..branch + 1, self.body.word(branch));
                    branch
                }
            };
        }
    }

    #[inline]
    fn builds_address_near(&self, pos: Pos, word: u32, target: Addr) -> bool {
        Insn::is_adr_or_adrp(word)
            && matches!(self.body.insn(pos), Insn::Adrp { page: addr, .. } | Insn::Adr { target: addr, .. }
                if (addr - target).unsigned_abs() < 3 << 12)
    }

    /// A quick check of whether [`Values::likely_near`] could find anything, ignoring the `adrp` at `except`.
    #[inline]
    pub fn neighbours(&self, pos: Pos, page: Addr, except: Pos) -> Neighbours {
        let mut found = Neighbours { any: false, same_page: false, highest: pos };
        if self.facts.has_computed_branch(self.body.range.start) {
            return Neighbours { highest: 0, ..found };
        }
        self.one_path_back(pos, |Range { start: before, end }, word| {
            found.highest = found.highest.max(end - 1);
            if before != except && self.builds_address_near(before, word, page) {
                found.any = true;
                found.same_page |= self.body.insn(before) == self.body.insn(except);
            }
        });
        found
    }

    /// The registers that hold an address near `target` on one path to `pos`. They are only candidates:
    /// [`Values::before`] must confirm that a register holds the address on every path.
    pub fn likely_near(&self, pos: Pos, target: Addr) -> SmallVec<[(Reg, Known); 4]> {
        let (mut path, mut len) = (SmallVec::<[_; 16]>::new(), 0);
        self.one_path_back(pos, |run, word| {
            if self.builds_address_near(run.start, word, target) {
                len = path.len() + 1;
            }
            path.push(run);
        });
        let mut values = [Known { addr: Addr(0), is_page: false, is_biased: false }; 32];
        let mut known = RegSet::NONE;
        for pos in path[..len].iter().rev().cloned().flatten() {
            let word = self.body.word(pos);
            if !Insn::is_adr_or_adrp(word) && ignores_registers(word, known) {
                continue;
            }
            let operand = |reg: Reg| if known.contains(reg) { Ok(values[reg.index()]) } else { Err(Reason::Entered) };
            let result = self.evaluate(self.body.insn(pos), operand);
            let effects = Effects::of(word);
            known = known - effects.clobbers;
            if let (Ok(value), Some(reg)) = (result, effects.writes.iter().next()) {
                values[reg.index()] = value;
                known |= effects.writes;
            }
        }
        known.iter().map(|reg| (reg, values[reg.index()])).collect()
    }
}
