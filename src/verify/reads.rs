//! What becomes of a register in which the two versions differ.
//!
//! The search runs forward over the control flow that both versions share, until the register is read or
//! overwritten. Each changed word is judged separately, from the addresses known in each version. So a
//! changed word that uses the register as its base does not count as a read, and the search stops if either
//! version of that word writes the register.
//!
//! An answer covers the code up to the `ret` of the function that it starts in. The answer at a callee's
//! start is therefore a summary that serves every call to it. Only a difference that arises inside a
//! function is followed out to all of that function's callers.
//!
//! A possible read, called a doubt, ends the proof. The search then goes on only to look for a definite
//! read. It stays out of callees and stops at the nearest callers, or it would walk most of the program.

use super::code::{Pos, Side};
use super::dispatch::Dispatch;
use super::pads::PadReads;
use super::program::Program;
use super::report::Cause;
use super::solver::{Analysis, Answer, Needs, Solver};
use crate::arm64::convention::*;
use crate::arm64::{Effects, Flow, Insn, NOP, Reg, ignores_register};

/// A register that differs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Subject {
    reg: Reg,
    /// Whether the original holds a bare page in a register in which no call is ever passed one.
    is_no_argument: bool,
    /// Whether the search has entered a callee.
    in_callee: bool,
    /// Whether the proof has already failed, so that the search goes only one call down or up.
    near: bool,
}

impl Subject {
    pub fn new(reg: Reg, bare_page: bool) -> Self {
        Self { reg, is_no_argument: bare_page && NEVER_PASS_A_PAGE.contains(reg), in_callee: false, near: false }
    }

    fn entering_callee(self) -> Self {
        Self { in_callee: true, ..self }
    }
}

/// What happens to a difference on all the paths from some point.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Fate {
    /// An instruction that reads the difference.
    pub read: Option<Pos>,
    /// A place where the difference may be read, and the kind of possible read.
    pub doubt: Option<(Cause, Pos)>,
    /// Whether a changed word used the original's value, and now gets its address in another way.
    pub old_value_consumed: bool,
    /// Whether a changed word uses the new version's value, or is the place where the original built that value.
    pub new_value_consumed: bool,
    /// A `ret` or tail call that the difference survives.
    returns: Option<Pos>,
    /// Whether the search of a callee stopped at its first doubt.
    abandoned: bool,
}

impl Fate {
    fn doubting(cause: Cause, at: Pos) -> Self {
        Self { doubt: Some((cause, at)), ..Self::default() }
    }

    /// This fate as seen through a path that may never be taken: a definite read becomes a doubt.
    fn weakened(self, cause: Cause, at: impl FnOnce(Pos) -> Pos) -> Self {
        Self { read: None, doubt: self.read.map(|read| (cause, at(read))).or(self.doubt), ..self }
    }

    /// This fate with only its read and its doubt.
    fn reads(self) -> Self {
        Self { read: self.read, doubt: self.doubt, ..Self::default() }
    }
}

impl Answer for Fate {
    fn join(self, other: Self) -> Self {
        Self {
            read: self.read.or(other.read),
            doubt: self.doubt.or(other.doubt),
            old_value_consumed: self.old_value_consumed || other.old_value_consumed,
            new_value_consumed: self.new_value_consumed || other.new_value_consumed,
            returns: self.returns.or(other.returns),
            abandoned: self.abandoned || other.abandoned,
        }
    }

    fn is_final(&self) -> bool {
        self.read.is_some() || self.abandoned
    }
}

pub struct Reads<'a>(Solver<ReadSearch<'a>>);

impl<'a> Reads<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        Self(Solver::new(ReadSearch { program, dispatch: Dispatch::new(program), pads: PadReads::new(program) }))
    }

    /// The fate of a difference that the instruction at `pos` leaves.
    pub fn after(&mut self, pos: Pos, subject: Subject) -> Fate {
        let mut fate = self.0.ask_once((Place::From(pos + 1), subject));
        let Some(ret) = fate.returns.filter(|_| !fate.is_final()) else { return fate };
        let program = self.0.analysis.program;
        let function = program.code.function(pos);
        // Any language but Rust may keep a global variable in the register.
        let may_be_variable = || {
            let is_rust = || program.rust_functions.contains(program.code.addr(function.start));
            RESERVABLE.contains(subject.reg) && !subject.is_no_argument && !is_rust()
        };
        if READ_BY_UNKNOWN_CALLER.contains(subject.reg) || may_be_variable() {
            fate = fate.join(Fate::doubting(Cause::ReadByCaller, ret));
        }
        let subject = Subject { near: fate.doubt.is_some(), ..subject };
        fate.join(self.0.ask((Place::Callers(function.start), subject)))
    }
}

/// Where a search starts. Functions are named by their starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    From(Pos),
    /// After every call that can lead to this function.
    Callers(Pos),
    /// At the entries inside this function.
    Entries(Pos),
}

/// Where a needed answer comes from, which decides how it adds to the answer that needs it.
#[derive(Clone, Copy)]
enum Via {
    Same,
    /// From the callee of this call.
    Call(Pos, Subject),
    /// From the code after this call.
    Resume(Pos),
    /// From the code after this call, which is a caller of the function where the search began.
    Caller(Pos, Subject),
    /// From wherever this indirect branch may land.
    Landing(Pos),
}

struct ReadSearch<'a> {
    program: &'a Program<'a>,
    dispatch: Dispatch<'a>,
    pads: PadReads<'a>,
}

impl Analysis for ReadSearch<'_> {
    type Question = (Place, Subject);
    type Dependency = Via;
    type Answer = Fate;

    fn open(&mut self, (place, subject): Self::Question, needs: &mut Needs<Self>) -> Fate {
        let (program, code) = (self.program, self.program.code);
        let from = |pos| ((Place::From(pos), subject), Via::Same);
        match place {
            Place::From(pos) => return self.run(pos, subject, needs),
            Place::Callers(start) => self.callers(start, subject, needs),
            Place::Entries(start) => {
                needs.extend(code.function(start).skip(1).filter(|&pos| program.entries.get(pos)).map(from));
            }
        }
        Fate::default()
    }

    fn carry(&mut self, via: Via, fate: Fate, needs: &mut Needs<Self>) -> Fate {
        match via {
            Via::Same => fate,
            Via::Call(site, subject) => {
                let restored = fate.abandoned && CALLEE_SAVED.contains(subject.reg);
                needs.extend((fate.returns.is_some() || restored).then(|| resume(site, subject)));
                Fate { abandoned: fate.abandoned && subject.in_callee, ..fate.reads() }
            }
            Via::Resume(site) => self.resumed(site, fate),
            Via::Caller(site, subject) if subject.near => {
                let beyond = fate.returns.map(|ret| Fate::doubting(Cause::NotFollowed, ret));
                self.resumed(site, fate).reads().join(beyond.unwrap_or_default())
            }
            Via::Caller(site, subject) => {
                let callers = |_| ((Place::Callers(self.program.code.function(site).start), subject), Via::Same);
                needs.extend(fate.returns.map(callers));
                self.resumed(site, fate).reads()
            }
            Via::Landing(site) => {
                Fate { returns: fate.returns, ..fate.weakened(Cause::ReadAfterBranch, |_| site).reads() }
            }
        }
    }
}

fn resume(site: Pos, subject: Subject) -> ((Place, Subject), Via) {
    ((Place::From(site + 1), subject), Via::Resume(site))
}

impl ReadSearch<'_> {
    /// Follows a straight line of instructions. It ends at the next multiple of 64 words, so that
    /// searches which merge share the rest of their work.
    fn run(&mut self, mut pos: Pos, subject: Subject, needs: &mut Needs<Self>) -> Fate {
        let (code, mut fate) = (self.program.code, Fate::default());
        while code.is_instruction(pos) {
            let goes_on = match code.is_changed(pos) {
                true => self.pass_changed(pos, subject.reg, &mut fate),
                false => self.pass_unchanged(pos, subject, &mut fate, needs),
            };
            pos += 1;
            if !goes_on {
                break;
            } else if pos.is_multiple_of(64) {
                needs.push(((Place::From(pos), subject), Via::Same));
                break;
            }
        }
        Fate { abandoned: subject.in_callee && fate.doubt.is_some(), ..fate }
    }

    /// Applies a changed word to `fate`, and returns whether the search goes on to the next word.
    fn pass_changed(&self, pos: Pos, reg: Reg, fate: &mut Fate) -> bool {
        let code = self.program.code;
        if let Insn::Access { op, rt, .. } = code.insn(Side::After, pos)
            && rt == reg
            && !op.is_load()
            && !op.is_vector()
        {
            fate.read = Some(pos);
            return false;
        }
        let [old, new] = [Side::Before, Side::After].map(|side| Effects::of(code.word(side, pos)));
        fate.old_value_consumed |= old.reads.contains(reg);
        fate.new_value_consumed |= (new.reads | old.writes).contains(reg);
        !(old.writes | new.writes).contains(reg)
    }

    /// Applies an unchanged word to `fate`, and returns whether the search goes on to the next word.
    #[inline]
    fn pass_unchanged(&mut self, pos: Pos, subject: Subject, fate: &mut Fate, needs: &mut Needs<Self>) -> bool {
        let word = self.program.code.word(Side::Before, pos);
        if ignores_register(word, subject.reg) {
            return true;
        }
        let (effects, flow) = (Effects::of(word), Flow::of(word));
        if flow == Flow::Trap {
            return false;
        } else if effects == Effects::UNKNOWN
            || self.program.has_probes && word == NOP && ARGUMENTS.contains(subject.reg)
        {
            fate.doubt = fate.doubt.or(Some((Cause::ReadByUnknownCode, pos)));
        } else if effects.reads.contains(subject.reg) {
            let on_stack = Effects::memory_base(word) == Some(Reg::SP_OR_ZR);
            let saves = on_stack && subject.in_callee && CALLEE_SAVED.contains(subject.reg);
            *fate = fate.join(match saves {
                true => Fate::doubting(Cause::Saved, pos),
                false => Fate { read: Some(pos), ..Fate::default() },
            });
            return false;
        } else if effects.writes.contains(subject.reg) {
            return false;
        }
        if flow != Flow::Next {
            *fate = fate.join(self.transfer(pos, flow, subject, needs));
        }
        matches!(flow, Flow::Next | Flow::Branch(_))
    }

    /// Follows a branch, a call or a return.
    fn transfer(&mut self, site: Pos, flow: Flow, subject: Subject, needs: &mut Needs<Self>) -> Fate {
        let is_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_));
        if is_call && subject.near && subject.in_callee {
            return Fate::doubting(Cause::NotFollowed, site);
        }
        if is_call && !subject.in_callee && self.pads.after_call(site, subject.reg) {
            return Fate::doubting(Cause::ReadAfterCall, site);
        }
        let target = self.program.target(site);
        needs.extend(target.map(|target| match is_call {
            true => ((Place::From(target), subject.entering_callee()), Via::Call(site, subject)),
            false => ((Place::From(target), subject), Via::Same),
        }));
        match flow {
            Flow::Return => return Fate { returns: Some(site), ..Fate::default() },
            Flow::Jump(_) | Flow::Branch(_) | Flow::Call(_) if target.is_some() => return Fate::default(),
            _ => {}
        }
        let mut fate = Fate::default();
        if self.unknown_code_reads(site, flow, subject) {
            fate = Fate::doubting(Cause::ReadByUnknownCode, site);
            if !CALLEE_SAVED.contains(subject.reg) {
                // A later read is most likely a read of the call's result, so searching on would add nothing.
                return fate;
            }
        } else if let Flow::JumpTo(_) = flow {
            let function = self.program.code.function(site);
            if self.dispatch.computed_branches(&function).binary_search(&site).is_ok() {
                return Fate::doubting(Cause::ReadAfterBranch, site);
            }
            needs.push(((Place::Entries(function.start), subject), Via::Landing(site)));
        }
        needs.extend(is_call.then(|| resume(site, subject)));
        Fate { returns: (!is_call).then_some(site), ..fate }
    }

    fn unknown_code_reads(&self, site: Pos, flow: Flow, subject: Subject) -> bool {
        let by_name = match flow {
            Flow::CallTo(PROBE_POINTER) if self.program.imports_probe => Some(PROBE_SIZE),
            Flow::JumpTo(_) => self.program.import_at(site).and_then(extra_argument),
            // A direct branch with no known target goes to a section that is not marked as code, not to an import.
            Flow::Jump(_) | Flow::Branch(_) | Flow::Call(_) => return true,
            _ => None,
        };
        by_name == Some(subject.reg) || READ_BY_UNKNOWN_CALLEE.contains(subject.reg) && !subject.is_no_argument
    }

    fn callers(&self, start: Pos, subject: Subject, needs: &mut Needs<Self>) {
        let code = self.program.code;
        let callers_of = |pos| ((Place::Callers(code.function(pos).start), subject), Via::Same);
        needs.extend(self.program.crossings_into(code.function(start)).map(|site| match code.flow(site) {
            Flow::Call(_) | Flow::CallTo(_) => ((Place::From(site + 1), subject), Via::Caller(site, subject)),
            _ => callers_of(site),
        }));
        needs.extend(code.falls_into(start).then(|| callers_of(start - 1)));
    }

    /// Adjusts the fate found after the call at `site`. If the code there has another way in, the call may
    /// be one that never returns, so a read there is only a doubt.
    fn resumed(&mut self, site: Pos, fate: Fate) -> Fate {
        let may_not_return = fate.read.is_some()
            && (self.program.is_join(site + 1) || self.dispatch.first_computed_branch(site).is_some());
        if may_not_return { fate.weakened(Cause::ReadAfterCall, |read| read) } else { fate }
    }
}
