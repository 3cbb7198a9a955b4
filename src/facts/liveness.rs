//! Who reads a register's value: a search along every path until it is overwritten.
//!
//! Outlined functions follow no calling convention, so the search enters callees and, from a
//! `ret`, goes on in every caller. Most values die within a few instructions, which is why this
//! asks about one value at a time and keeps no table for the whole image. A callee is searched
//! once for each question, and calls to it wait until it is seen to return with the value intact.

use std::ops::ControlFlow;

use foldhash::HashMap;

use super::body::Body;
use super::{Facts, Reason};
use crate::arm64::convention::{ARGUMENTS, KEPT_FOR_CALLER, NEVER_PASS_A_PAGE, READ_BY_UNKNOWN_CALLER};
use crate::arm64::{Effects, Flow, NOP, Reg, is_bystander};
use crate::graph::Seen;
use crate::read::Pos;

/// Instructions searched for one answer. It keeps the whole analysis linear.
const LIMIT: usize = 1 << 11;
/// A hinted page is worth a far longer search: only those within reach of their data need one.
const VOUCHED_LIMIT: usize = 1 << 19;
/// What those longer searches may spend in all, for each instruction of the code being planned.
const VOUCHED_EFFORT: usize = 256;

/// A value whose readers are sought.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Question {
    pub reg: Reg,
    /// Whether it is the bare result of an `adrp`.
    pub is_page: bool,
    /// Whether a hint says that it is dead, so that only a definite read settles the matter.
    pub vouched: bool,
}

/// `Ok(None)` if nothing else reads the value, `Ok(Some(_))` if only a hint says so.
pub type Answer = Result<Option<Reason>, Reason>;

/// The activation in which a path runs: an index into `Search::frames`, or one of these two.
type Frame = u32;
/// That of the instruction asked about, and of its tail calls.
const OWN: Frame = u32::MAX >> 8;
const CALLER: Frame = OWN - 1;

#[derive(Default)]
struct Callee {
    returns: bool,
    /// The calls to continue after, once it does.
    waiting: Vec<(Pos, Frame)>,
}

/// Answers questions about one function at a time, reusing its buffers.
#[derive(Default)]
pub struct Liveness {
    search: Search,
    /// The answers about the function's callers, which all its returns share.
    after_return: Vec<(Pos, Question, Answer)>,
}

#[derive(Default)]
struct Search {
    pending: Vec<(Pos, Frame)>,
    /// Functions whose callers are still to be searched.
    returned_from: Vec<usize>,
    seen: Seen,
    callees: Vec<Callee>,
    frames: HashMap<Pos, Frame>,
    fuel: usize,
    doubt: Option<Reason>,
    own_returns: bool,
    /// What is left for searches past [`LIMIT`].
    reserve: usize,
}

/// What stays the same throughout one search.
#[derive(Clone, Copy)]
struct Subject<'a> {
    facts: &'a Facts<'a>,
    body: &'a Body<'a>,
    question: Question,
    /// Whether the value has left its own function by a `ret`.
    has_returned: bool,
}

/// The things that a search must do only once, besides passing a join.
#[derive(Clone, Copy)]
enum Once {
    Join,
    Labels,
    Callers,
}

impl Liveness {
    /// For a piece of code of so many instructions.
    pub fn new(instructions: usize) -> Self {
        let reserve = 4 * VOUCHED_LIMIT + instructions * VOUCHED_EFFORT;
        Self { search: Search { reserve, ..Search::default() }, after_return: Vec::new() }
    }

    /// Searches on from `def`. Each reader in its own function goes to `reader`, which may refuse it.
    pub fn ask(
        &mut self,
        facts: &Facts<'_>,
        body: &Body<'_>,
        def: Pos,
        question: Question,
        reader: &mut dyn FnMut(Pos) -> Result<(), Reason>,
    ) -> Answer {
        let subject = Subject { facts, body, question, has_returned: false };
        self.search.reset(question);
        if facts.may_fault_into_pad(body, def, question.reg)
            && let ControlFlow::Break(reason) = self.search.doubt(subject, Reason::MayBeReadByCallee)
        {
            return Err(reason);
        }
        self.search.resume(subject, def, OWN);
        let doubt = self.search.run(subject, reader)?;
        if !self.search.own_returns {
            return Ok(doubt);
        }
        self.after_return.retain(|known| known.0 == body.range.start);
        if let Some(known) = self.after_return.iter().find(|known| known.1 == question) {
            return Ok(doubt.or(known.2?));
        }
        self.search.reset(question);
        self.search.returned_from.push(facts.code.function_of(def));
        let answer = self.search.run(Subject { has_returned: true, ..subject }, reader);
        self.after_return.push((body.range.start, question, answer));
        Ok(doubt.or(answer?))
    }

    /// Drops the answers that an edit may have changed: a function can be its own caller. A search
    /// that reached its limit is not worth making again.
    pub fn forget(&mut self) {
        self.after_return.retain(|known| known.2 == Err(Reason::SearchLimit));
    }
}

type Progress = ControlFlow<Reason>;

impl Search {
    fn reset(&mut self, question: Question) {
        self.pending.clear();
        self.returned_from.clear();
        self.callees.clear();
        self.frames.clear();
        self.seen.clear();
        self.reserve += self.fuel.saturating_sub(LIMIT);
        let extra = self.reserve.min(match question {
            Question { vouched: false, .. } => 0,
            Question { is_page: false, .. } => LIMIT,
            Question { is_page: true, .. } => VOUCHED_LIMIT,
        });
        (self.fuel, self.reserve) = (LIMIT + extra, self.reserve - extra);
        (self.doubt, self.own_returns) = (None, false);
    }

    fn run(&mut self, subject: Subject<'_>, reader: &mut dyn FnMut(Pos) -> Result<(), Reason>) -> Answer {
        loop {
            let progress = if self.fuel == 0 {
                // A definite read may lie just beyond, so no hint excuses this.
                return Err(Reason::SearchLimit);
            } else if let Some((pos, frame)) = self.pending.pop() {
                self.follow(subject, pos, frame, reader)
            } else if let Some(function) = self.returned_from.pop() {
                self.visit_callers(subject, function)
            } else {
                return Ok(self.doubt);
            };
            if let ControlFlow::Break(reason) = progress {
                return Err(reason);
            }
        }
    }

    fn first_time(&mut self, what: Once, pos: Pos, frame: Frame) -> bool {
        self.seen.insert((pos as u64) << 32 | u64::from(frame) << 2 | what as u64)
    }

    fn doubt(&mut self, subject: Subject<'_>, reason: Reason) -> Progress {
        self.doubt.get_or_insert(reason);
        if subject.question.vouched { ControlFlow::Continue(()) } else { ControlFlow::Break(reason) }
    }

    /// Goes on with the instruction after `pos`.
    fn resume(&mut self, subject: Subject<'_>, pos: Pos, frame: Frame) {
        if subject.facts.has_next(pos) {
            self.pending.push((pos + 1, frame));
        }
    }

    /// Follows one path as far as its next branch.
    fn follow(
        &mut self,
        subject: Subject<'_>,
        mut pos: Pos,
        frame: Frame,
        reader: &mut dyn FnMut(Pos) -> Result<(), Reason>,
    ) -> Progress {
        let Subject { facts, body, question: Question { reg, .. }, .. } = subject;
        loop {
            self.fuel -= 1;
            if (facts.joins.get(pos) || facts.entries.get(pos)) && !self.first_time(Once::Join, pos, frame) {
                return ControlFlow::Continue(());
            }
            let word = body.word(pos);
            if is_bystander(word, reg) && self.fuel > 0 && !facts.code.is_bound(pos + 1) {
                pos += 1;
                continue;
            }
            let effects = Effects::of(word);
            if effects.reads.contains(reg) {
                if frame == OWN && body.range.contains(&pos) {
                    reader(pos).map_or_else(ControlFlow::Break, ControlFlow::Continue)?;
                } else if frame < CALLER && KEPT_FOR_CALLER.contains(reg) && is_stack_save(word) {
                    // The callee will restore the value, so its caller may still read it. So may the callee.
                    self.doubt(subject, Reason::MayBeReadByCallee)?;
                    self.leave(subject, pos, frame)?;
                } else {
                    return ControlFlow::Break(Reason::ReadLater);
                }
            }
            if facts.has_probes && facts.code.word(pos) == NOP && ARGUMENTS.contains(reg) {
                self.doubt(subject, Reason::MayBeReadByCallee)?;
            }
            if effects.writes.contains(reg) {
                return ControlFlow::Continue(());
            }
            match Flow::of(word) {
                Flow::Next if self.fuel > 0 && !facts.code.is_bound(pos + 1) => pos += 1,
                flow => return self.transfer(subject, pos, frame, flow),
            }
        }
    }

    fn transfer(&mut self, subject: Subject<'_>, pos: Pos, frame: Frame, flow: Flow) -> Progress {
        let facts = subject.facts;
        let is_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_));
        if is_call && frame >= CALLER && facts.pad_may_read(pos, subject.question.reg) {
            self.doubt(subject, Reason::MayBeReadByCallee)?;
        }
        match flow {
            Flow::Next | Flow::Unknown => self.resume(subject, pos, frame),
            Flow::Trap => {}
            Flow::Return => self.leave(subject, pos, frame)?,
            Flow::Jump(distance) | Flow::Branch(distance) => {
                if let Some(target) = facts.code.target(pos, distance) {
                    self.pending.push((target, frame));
                } else {
                    self.reach_unknown_code(subject, pos, frame, Reason::MayBeReadByCallee)?;
                    self.leave(subject, pos, frame)?;
                }
                if flow.falls_through() {
                    self.resume(subject, pos, frame);
                }
            }
            Flow::Call(distance) if let Some(entry) = facts.code.target(pos, distance) => {
                self.call(subject, entry, pos, frame);
            }
            // What follows such a call is no evidence against a hint. A proof takes no name on trust.
            Flow::Call(distance) if subject.question.vouched && facts.import_at(pos, distance).never_returns => {
                self.doubt(subject, Reason::MayBeReadByCallee)?;
            }
            Flow::Call(_) | Flow::CallTo(_) => {
                self.reach_unknown_code(subject, pos, frame, Reason::MayBeReadByCallee)?;
                facts.known_targets(pos).for_each(|entry| self.call(subject, entry, pos, frame));
                self.resume(subject, pos, frame);
            }
            Flow::JumpTo(_) => self.branch_indirectly(subject, pos, frame)?,
        }
        ControlFlow::Continue(())
    }

    fn branch_indirectly(&mut self, subject: Subject<'_>, pos: Pos, frame: Frame) -> Progress {
        let facts = subject.facts;
        let function = facts.code.function_around(pos);
        if facts.computed.contains(pos) {
            self.doubt(subject, Reason::MayBeReadAfterBranch)?;
        }
        self.reach_unknown_code(subject, pos, frame, Reason::MayBeReadAfterBranch)?;
        self.pending.extend(facts.known_targets(pos).map(|target| (target, frame)));
        if self.first_time(Once::Labels, function.start, frame) {
            self.fuel = self.fuel.saturating_sub(function.len() / 64);
            self.pending.extend(facts.entries.within(function.start + 1..function.end).map(|label| (label, frame)));
        }
        self.leave(subject, pos, frame)
    }

    fn reach_unknown_code(&mut self, subject: Subject<'_>, pos: Pos, frame: Frame, reason: Reason) -> Progress {
        let Question { reg, is_page, .. } = subject.question;
        // An indirect callee may be assembly in this image, with a convention that only its caller knows.
        let is_indirect = matches!(Flow::of(subject.body.word(pos)), Flow::CallTo(_) | Flow::JumpTo(_));
        let may_read = READ_BY_UNKNOWN_CALLER.contains(reg)
            || is_indirect && (frame == OWN || !is_page)
            || NEVER_PASS_A_PAGE.contains(reg) && !is_page
            || subject.facts.unusual_arguments(pos).contains(reg);
        match may_read {
            // An outlined function keeps the hint of one call site, and another may pass the address on.
            true if subject.has_returned && !is_page => ControlFlow::Break(reason),
            true => self.doubt(subject, reason),
            false => ControlFlow::Continue(()),
        }
    }

    fn call(&mut self, subject: Subject<'_>, entry: Pos, call: Pos, frame: Frame) {
        let index = *self.frames.entry(entry).or_insert_with(|| {
            self.callees.push(Callee::default());
            self.pending.push((entry, self.callees.len() as Frame - 1));
            self.callees.len() as Frame - 1
        });
        match &mut self.callees[index as usize] {
            Callee { returns: true, .. } => self.resume(subject, call, frame),
            Callee { waiting, .. } => waiting.push((call, frame)),
        }
    }

    /// The value is intact when the activation returns from `pos`.
    fn leave(&mut self, subject: Subject<'_>, pos: Pos, frame: Frame) -> Progress {
        match frame {
            OWN => self.own_returns = true,
            CALLER => self.returned_from.push(subject.facts.code.function_of(pos)),
            _ => {
                let callee = &mut self.callees[frame as usize];
                callee.returns = true;
                for (call, frame) in std::mem::take(&mut callee.waiting) {
                    self.resume(subject, call, frame);
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn visit_callers(&mut self, subject: Subject<'_>, function: usize) -> Progress {
        let Subject { facts, body, question, .. } = subject;
        if !self.first_time(Once::Callers, function, CALLER) {
            return ControlFlow::Continue(());
        }
        if READ_BY_UNKNOWN_CALLER.contains(question.reg) {
            self.doubt(subject, Reason::MayBeReadByCaller)?;
        }
        let callers = facts.callers.of(function);
        let Some(fuel) = self.fuel.checked_sub(callers.len() + 1) else {
            return ControlFlow::Break(Reason::SearchLimit);
        };
        self.fuel = fuel;
        for source in callers {
            match Flow::of(body.word(source)) {
                Flow::Call(_) | Flow::CallTo(_) => self.resume(subject, source, CALLER),
                _ => self.returned_from.push(facts.code.function_of(source)),
            }
        }
        if let Some(last) = facts.falls_into(function) {
            self.returned_from.push(facts.code.function_of(last));
        }
        ControlFlow::Continue(())
    }
}

/// A store of registers to the stack, as in a prologue.
fn is_stack_save(word: u32) -> bool {
    Effects::memory_base(word) == Some(Reg::SP_OR_ZR) && Effects::of(word).writes.is_empty()
}
