//! Who reads a register's value: a search along every path until it is overwritten.
//!
//! Outlined functions follow no calling convention, so the search enters callees and, from a `ret`, goes on
//! in every caller. Most values die within a few instructions, so the search follows one value at a time
//! and keeps no table for the whole image.
//!
//! Each callee is searched once for each question. The code after a call is searched only once the callee
//! is seen to return with the value intact.
//!
//! In a very long function, thousands of values may each stay intact to its end. The first search may go that far.
//! It records the joins from which the register is dead, and later searches stop there.

use std::ops::ControlFlow;

use foldhash::{HashMap, HashSet};

use super::body::Body;
use super::{Facts, Reason};
use crate::arm64::convention::{ARGUMENTS, KEPT_FOR_CALLER, NEVER_PASS_A_PAGE, READ_BY_UNKNOWN_CALLER, RESERVABLE};
use crate::arm64::{Effects, Flow, NOP, Reg, ignores_register};
use crate::graph::Seen;
use crate::read::Pos;

/// The most instructions that are searched for one answer. This limit keeps the whole analysis linear.
const LIMIT: usize = 1 << 11;
/// The limit for a page that a hint vouches for. It can be far higher, because few pages need it: only
/// those within reach of their data are asked about.
const VOUCHED_LIMIT: usize = 1 << 19;
/// The total budget of those longer searches, for each instruction of the code being planned.
const VOUCHED_EFFORT: usize = 256;
/// In a function that is longer than [`LIMIT`], a search that stays in the function may go on past that limit. This is
/// the total budget of those searches, for each of its instructions.
const OWN_EFFORT: usize = 16;
/// A search that passes fewer joins than this is quicker to repeat than to remember.
const JOINS_WORTH_KEEPING: usize = 64;

/// A value whose readers are sought.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Question {
    pub reg: Reg,
    /// Whether the value is the bare result of an `adrp`.
    pub is_page: bool,
    /// Whether a hint says that the value is dead. The search then goes on past possible reads, and only a
    /// definite read refutes the hint.
    pub vouched: bool,
}

/// `Ok(None)` if the value provably has no other reader. `Ok(Some(reason))` if it may have one, for that
/// reason, but a hint says that it has not. `Err` if the value must be kept.
pub type Answer = Result<Option<Reason>, Reason>;

/// The call frame in which a path runs: an index into `ReaderSearch::callees`, or [`OWN`] or [`CALLER`].
type Frame = u32;
/// The frame of the instruction that is asked about, and of the functions that it tail-calls.
const OWN: Frame = u32::MAX >> 8;
/// The frame of any code that runs after that instruction's function has returned.
const CALLER: Frame = OWN - 1;

/// A function that the search has entered by a call.
#[derive(Default)]
struct Callee {
    returns: bool,
    /// The calls to this callee. The search resumes after them once the callee is seen to return.
    waiting: Vec<(Pos, Frame)>,
}

/// Answers questions about one function at a time, reusing its buffers.
#[derive(Default)]
pub struct Liveness {
    search: ReaderSearch,
    /// The answers for the code after calls to the current function. They serve all of its `ret`s.
    after_return: Vec<(Question, Answer)>,
}

#[derive(Default)]
struct ReaderSearch {
    pending: Vec<(Pos, Frame)>,
    /// Functions whose callers are still to be searched.
    returned_from: Vec<usize>,
    seen: Seen,
    callees: Vec<Callee>,
    frames: HashMap<Pos, Frame>,
    fuel: usize,
    doubt: Option<Reason>,
    own_returns: bool,
    /// The budget that is left for searches beyond [`LIMIT`].
    reserve: usize,
    /// The part of [`OWN_EFFORT`] that is left.
    own_reserve: usize,
    /// The steps in the frame [`OWN`] since the search last got fuel.
    own_steps: usize,
    /// The joins of the current function that this search has passed, if the function is longer than [`LIMIT`].
    own_joins: Vec<Pos>,
    /// Whether a reader was found after the first of those joins.
    is_read_past_join: bool,
    /// For a register, and whether it holds a page: joins of the current function from which nothing reads it.
    dead_from: HashMap<(Reg, bool), HashSet<Pos>>,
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

impl Subject<'_> {
    /// Whether the value may have been assigned to a global register variable, which Rust does not have. Compilers
    /// overlook those variables when they write hints, so no hint can vouch that such a value is dead.
    fn may_be_global_variable(self) -> bool {
        let Self { facts, body, question: Question { reg, is_page, .. }, .. } = self;
        !is_page && RESERVABLE.contains(reg) && !facts.rust_functions.contains(body.addr(body.range.start))
    }
}

/// The things that a search must do only once, besides passing a join.
#[derive(Clone, Copy)]
enum Once {
    Join,
    Labels,
    Callers,
}

impl Liveness {
    /// Sets the budget for planning a piece of code with this many instructions.
    pub fn new(instructions: usize) -> Self {
        let reserve = 4 * VOUCHED_LIMIT + instructions * VOUCHED_EFFORT;
        Self { search: ReaderSearch { reserve, ..ReaderSearch::default() }, after_return: Vec::new() }
    }

    /// Prepares for the questions about another function.
    pub fn start_function(&mut self, body: &Body<'_>) {
        self.after_return.clear();
        self.search.dead_from.clear();
        self.search.own_reserve = if body.range.len() > LIMIT { OWN_EFFORT * body.range.len() } else { 0 };
    }

    /// Searches forward from `def`. Each reader in the same function is passed to `reader`, which may reject it.
    pub fn ask(
        &mut self,
        facts: &Facts<'_>,
        body: &Body<'_>,
        def: Pos,
        question: Question,
        reader: &mut dyn FnMut(Pos) -> Result<(), Reason>,
    ) -> Answer {
        self.search.own_joins.clear();
        self.search.is_read_past_join = false;
        let answer = self.search_everywhere(facts, body, def, question, reader);
        let ReaderSearch { own_joins, is_read_past_join, dead_from, .. } = &mut self.search;
        if answer == Ok(None) && !*is_read_past_join && own_joins.len() >= JOINS_WORTH_KEEPING {
            dead_from.entry((question.reg, question.is_page)).or_default().extend(&*own_joins);
        }
        answer
    }

    /// Searches the function and its callees, and then its callers.
    fn search_everywhere(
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
        if let Some(&(_, answer)) = self.after_return.iter().find(|&&(asked, _)| asked == question) {
            return Ok(doubt.or(answer?));
        }
        self.search.reset(question);
        self.search.returned_from.push(facts.code.function_of(def));
        let answer = self.search.run(Subject { has_returned: true, ..subject }, reader);
        self.after_return.push((question, answer));
        Ok(doubt.or(answer?))
    }

    /// Drops every cached answer that an edit may have changed.
    pub fn forget(&mut self) {
        self.forget_callers();
        self.search.dead_from.clear();
    }

    /// As [`Liveness::forget`], after an edit that removed a definition of `reg` which was proved dead, and added
    /// no reader. An earlier value in `reg` now runs on past that place. The proof covers that value only if both
    /// are pages or neither is, so the joins for the other case are dropped.
    pub fn note_removal(&mut self, reg: Reg, is_page: bool) {
        self.forget_callers();
        self.search.dead_from.remove(&(reg, !is_page));
    }

    /// A function can be its own caller, so an edit may change the answers for the code after its calls. Answers
    /// that reached the search limit are kept, as they are costly and unlikely to change.
    fn forget_callers(&mut self) {
        self.after_return.retain(|&(_, answer)| answer == Err(Reason::SearchLimit));
    }
}

type Progress = ControlFlow<Reason>;

impl ReaderSearch {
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
        (self.doubt, self.own_returns, self.own_steps) = (None, false, 0);
    }

    fn run(&mut self, subject: Subject<'_>, reader: &mut dyn FnMut(Pos) -> Result<(), Reason>) -> Answer {
        loop {
            let progress = if self.fuel == 0 && !self.refuel() {
                // A definite read may lie just beyond the limit, so no hint can excuse this.
                return Err(Reason::SearchLimit);
            } else if let Some((pos, frame)) = self.pending.pop() {
                let fuel = self.fuel;
                let progress = self.follow(subject, pos, frame, reader);
                self.own_steps += if frame == OWN { fuel - self.fuel } else { 0 };
                progress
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

    /// Refills a search from `own_reserve`, if it has taken over `LIMIT / 2` steps in its own frame since the last
    /// fill. Returns whether the search can go on.
    fn refuel(&mut self) -> bool {
        if std::mem::take(&mut self.own_steps) > LIMIT / 2 {
            self.fuel = LIMIT.min(self.own_reserve);
            self.own_reserve -= self.fuel;
        }
        self.fuel > 0
    }

    /// Whether a path that arrives at the join at `pos` has to be followed on from there.
    fn passes_join(&mut self, Subject { body, question, .. }: Subject<'_>, pos: Pos, frame: Frame) -> bool {
        let is_own = body.range.len() > LIMIT && frame == OWN && body.range.contains(&pos);
        let is_dead =
            || self.dead_from.get(&(question.reg, question.is_page)).is_some_and(|joins| joins.contains(&pos));
        let goes_on = !(is_own && is_dead()) && self.first_time(Once::Join, pos, frame);
        if goes_on && is_own {
            self.own_joins.push(pos);
        }
        goes_on
    }

    fn first_time(&mut self, what: Once, pos: Pos, frame: Frame) -> bool {
        self.seen.insert((pos as u64) << 32 | u64::from(frame) << 2 | what as u64)
    }

    /// Records a possible read. It ends the search unless a hint vouches for the value.
    fn doubt(&mut self, subject: Subject<'_>, reason: Reason) -> Progress {
        self.doubt.get_or_insert(reason);
        let is_excused = subject.question.vouched && !subject.may_be_global_variable();
        if is_excused { ControlFlow::Continue(()) } else { ControlFlow::Break(reason) }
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
            if (facts.joins.get(pos) || facts.entries.get(pos)) && !self.passes_join(subject, pos, frame) {
                return ControlFlow::Continue(());
            }
            let word = body.word(pos);
            if ignores_register(word, reg) && self.fuel > 0 && !facts.code.is_bound(pos + 1) {
                pos += 1;
                continue;
            }
            let effects = Effects::of(word);
            if effects.reads.contains(reg) {
                if frame == OWN && body.range.contains(&pos) {
                    self.is_read_past_join |= !self.own_joins.is_empty();
                    reader(pos).map_or_else(ControlFlow::Break, ControlFlow::Continue)?;
                } else if frame < CALLER && KEPT_FOR_CALLER.contains(reg) && is_stack_save(word) {
                    // The callee saves the value and will restore it, so the caller may still read it. The
                    // callee may also read its saved copy.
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
            // The code after a call that never returns is no evidence against a hint. Without a hint, the
            // import's name is not trusted and the search goes on.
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

    /// Applies the calling convention at a call or branch whose target cannot be searched.
    fn reach_unknown_code(&mut self, subject: Subject<'_>, pos: Pos, frame: Frame, reason: Reason) -> Progress {
        let Question { reg, is_page, .. } = subject.question;
        // An indirect callee may be assembly in this image, with a convention that only its caller knows.
        let is_indirect = matches!(Flow::of(subject.body.word(pos)), Flow::CallTo(_) | Flow::JumpTo(_));
        let may_read = READ_BY_UNKNOWN_CALLER.contains(reg)
            || is_indirect && (frame == OWN || !is_page)
            || NEVER_PASS_A_PAGE.contains(reg) && !is_page
            || subject.facts.unusual_arguments(pos).contains(reg);
        match may_read {
            // An outlined function keeps the hint of only one of its call sites. Another site may pass the
            // address on, so the hint does not count here.
            true if subject.has_returned && !is_page => ControlFlow::Break(reason),
            true => self.doubt(subject, reason),
            false => ControlFlow::Continue(()),
        }
    }

    /// Enters the callee at `entry`, unless the search has done so already, and arranges to resume after `call`.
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

    /// Continues the search after `frame` returns at `pos` with the value intact.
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

    /// Continues the search after every call that can return from `function`.
    fn visit_callers(&mut self, subject: Subject<'_>, function: usize) -> Progress {
        let Subject { facts, body, question, .. } = subject;
        if !self.first_time(Once::Callers, function, CALLER) {
            return ControlFlow::Continue(());
        }
        if READ_BY_UNKNOWN_CALLER.contains(question.reg) || subject.may_be_global_variable() {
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
