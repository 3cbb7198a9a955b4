//! The address that a register holds, in either version.

use super::clobbers::Clobbers;
use super::code::{Pos, Side};
use super::dispatch::Dispatch;
use super::geometry::Geometry;
use super::program::Program;
use super::report::Cause;
use super::solver::{Analysis, Answer, Needs, Solver};
use super::trace::{Spot, Stop, Tracer};
use crate::addr::Addr;
use crate::arm64::convention::{CALLEE_SAVED, PLATFORM};
use crate::arm64::{Effects, Insn, MemOp, Reg};

/// A step that a proof lacks, and so has to assume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub cause: Cause,
    pub reg: Reg,
    pub at: Pos,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Held {
    /// No path to this point has been seen yet.
    #[default]
    Nothing,
    Address(Addr),
    Anything,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Value {
    held: Held,
    /// Whether the value is more than the bare result of an `adrp`.
    built: bool,
    /// Whether arithmetic has carried the address out of the object that it was derived from.
    pub is_biased: bool,
    /// The nearest changed word that helped to build the value.
    pub source: Option<Pos>,
    /// What must be assumed for the value to be right.
    pub gap: Option<Gap>,
}

impl Value {
    const NONE: Self = Self { held: Held::Nothing, built: false, is_biased: false, source: None, gap: None };
    const UNKNOWN: Self = Self { held: Held::Anything, ..Self::NONE };

    fn of(addr: Addr) -> Self {
        Self { held: Held::Address(addr), built: true, ..Self::NONE }
    }

    fn assuming(cause: Cause, reg: Reg, at: Pos) -> Self {
        Self { gap: Some(Gap { cause, reg, at }), ..Self::NONE }
    }

    pub fn addr(&self) -> Option<Addr> {
        if let Held::Address(addr) = self.held { Some(addr) } else { None }
    }

    pub fn is_bare_page(&self) -> bool {
        !self.built
    }

    /// This address with an offset added. An offset from a page is trusted to come from a relocation,
    /// unless `is_new` says that the rewrite made it.
    fn plus(self, offset: i64, geometry: &dyn Geometry, is_new: bool) -> Self {
        let leaves_object = self.addr().is_some_and(|base| match self.built {
            true => !geometry.keeps_distance(base, base.offset(offset)),
            false => is_new && !geometry.page_keeps_distance(base, base.offset(offset)),
        });
        Self { is_biased: self.is_biased || leaves_object, ..self.then(|base| Some(base.offset(offset))) }
    }

    /// The address that `step` makes of this one.
    fn then(self, step: impl FnOnce(Addr) -> Option<Addr>) -> Self {
        let held = self.addr().map_or(self.held, |addr| step(addr).map_or(Held::Anything, Held::Address));
        Self { held, built: true, ..self }
    }
}

impl Answer for Value {
    fn join(self, other: Self) -> Self {
        let held = match (self.held, other.held) {
            (Held::Nothing, held) | (held, Held::Nothing) => held,
            (one, another) if one == another => one,
            _ => Held::Anything,
        };
        let (source, gap) = (self.source.or(other.source), self.gap.or(other.gap));
        Self { held, built: self.built || other.built, is_biased: self.is_biased || other.is_biased, source, gap }
    }

    fn is_final(&self) -> bool {
        self.held == Held::Anything
    }
}

pub struct Values<'a>(Solver<ValueSearch<'a>>);

impl<'a> Values<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        let (tracer, dispatch) = (Tracer::new(program), Dispatch::new(program));
        Self(Solver::new(ValueSearch { program, tracer, dispatch, clobbers: Clobbers::new(program.code) }))
    }

    /// What `reg` holds just before the instruction at `pos`.
    pub fn held(&mut self, side: Side, pos: Pos, reg: Reg) -> Value {
        self.0.ask_once(Question::Operand { spot: Spot::before(side, pos, reg), takes_offset: false })
    }

    /// The address that `insn`, the instruction at `pos`, builds or accesses.
    #[inline]
    pub fn address(&mut self, side: Side, pos: Pos, insn: Insn) -> Value {
        let search = &self.0.analysis;
        match search.formula(side, pos, insn) {
            Formula::Constant(value) => value,
            Formula::Sum(question, offset) => {
                let geometry = search.program.geometry;
                self.0.ask_once(question).plus(offset, geometry, side == Side::After)
            }
            Formula::Copy(question) => self.0.ask_once(question),
        }
    }

    /// The address in the constant GOT slot at `slot`.
    pub fn loaded_from(&self, slot: Value) -> Value {
        slot.then(|slot| self.0.analysis.program.constant_at(slot))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Question {
    /// What the register holds at a spot, counting only direct branches and fall-through.
    Direct(Spot),
    /// What an instruction finds in a register, however it is reached.
    Operand { spot: Spot, takes_offset: bool },
}

/// How an instruction gets its address.
enum Formula {
    Constant(Value),
    Sum(Question, i64),
    Copy(Question),
}

/// What is done to a needed value on its way to the question that needs it.
#[derive(Clone, Copy)]
enum Step {
    Same,
    Add(i64),
    /// A load of 64 bits at this offset.
    Load(i64),
    /// The value reaches an instruction that adds a page offset, in a function with a computed branch.
    Landing {
        spot: Spot,
        branch: Pos,
    },
}

struct ValueSearch<'a> {
    program: &'a Program<'a>,
    tracer: Tracer<'a>,
    dispatch: Dispatch<'a>,
    clobbers: Clobbers<'a>,
}

impl Analysis for ValueSearch<'_> {
    type Question = Question;
    type Dependency = Step;
    type Answer = Value;

    fn open(&mut self, question: Question, needs: &mut Needs<Self>) -> Value {
        match question {
            Question::Direct(spot) => self.direct(spot, needs),
            Question::Operand { spot, takes_offset } => self.operand(spot, takes_offset, needs),
        }
    }

    fn carry(&mut self, step: Step, value: Value, _: &mut Needs<Self>) -> Value {
        match step {
            Step::Same => value,
            Step::Add(offset) => value.plus(offset, self.program.geometry, false),
            Step::Load(offset) => value.then(|base| self.program.constant_at(base.offset(offset))),
            Step::Landing { spot: Spot { side, reg, pos, .. }, branch } => {
                let Some(page) = value.addr() else { return value };
                let function = self.program.code.function(pos);
                let threat = match value.built || side == Side::Before && self.follows_reader(pos, reg) {
                    true => Some(branch),
                    false => self.dispatch.brings_other_than(page, side, &function, reg),
                };
                threat.map_or(value, |branch| value.join(Value::assuming(Cause::ComputedBranch, reg, branch)))
            }
        }
    }
}

impl ValueSearch<'_> {
    /// Whether the straight line before `pos` has already read the value in `reg`. The instruction at `pos` may then
    /// be the start of a case, and take no page offset at all.
    fn follows_reader(&self, pos: Pos, reg: Reg) -> bool {
        let code = self.program.code;
        let line = (1..=pos).rev().take_while(|&pos| code.falls_into(pos));
        let effects = line.map(|pos| Effects::of(code.word(Side::Before, pos - 1)));
        effects.take_while(|effects| !effects.clobbers.contains(reg)).any(|effects| effects.reads.contains(reg))
    }

    fn operand(&mut self, spot: Spot, takes_offset: bool, needs: &mut Needs<Self>) -> Value {
        let Spot { reg, pos, .. } = spot;
        if reg == Reg::SP_OR_ZR || reg == PLATFORM {
            return Value::UNKNOWN;
        }
        let branch = self.dispatch.first_computed_branch(pos);
        let value = match branch {
            None => self.direct(spot, needs),
            Some(branch) if takes_offset => {
                needs.push((Question::Direct(spot), Step::Landing { spot, branch }));
                Value::NONE
            }
            Some(branch) => self.direct(spot, needs).join(Value::assuming(Cause::ComputedBranch, reg, branch)),
        };
        match self.program.unknown_pads.get(pos) {
            true => value.join(Value::assuming(Cause::UnseenEntry, reg, pos)),
            false => value,
        }
    }

    fn direct(&mut self, spot: Spot, needs: &mut Needs<Self>) -> Value {
        let Spot { side, reg, .. } = spot;
        let same = |spot| (Question::Direct(spot), Step::Same);
        match self.tracer.walk(spot) {
            Stop::Write(pos) => return self.written(side, pos, needs),
            Stop::Join if self.program.entries.get(spot.pos) => return Value::UNKNOWN,
            Stop::Join => needs.extend(self.tracer.ways_in(spot).map(same)),
            Stop::Shared(earlier) => needs.push(same(earlier)),
            Stop::DeadEnd(pos) => return Value::assuming(Cause::UnseenEntry, reg, pos),
            Stop::Call(pos) => {
                let clobbered = self.clobbers.by_call(side, pos, reg);
                if clobbered && !CALLEE_SAVED.contains(reg) {
                    return Value::UNKNOWN;
                }
                needs.push(same(Spot::before(side, pos, reg)));
                if clobbered {
                    return Value::assuming(Cause::KeptByCallee, reg, pos);
                }
            }
        }
        Value::NONE
    }

    /// What the instruction at `pos` leaves in the one register that it writes.
    fn written(&self, side: Side, pos: Pos, needs: &mut Needs<Self>) -> Value {
        let code = self.program.code;
        let insn = code.insn(side, pos);
        let loads = match insn {
            Insn::Access { op: MemOp::LOAD_X, .. } | Insn::Literal { op: MemOp::LOAD_X, .. } => true,
            Insn::Access { .. } | Insn::Literal { .. } => return Value::UNKNOWN,
            _ => false,
        };
        let mut value = Value::NONE;
        match self.formula(side, pos, insn) {
            Formula::Constant(slot) if loads => value = slot.then(|slot| self.program.constant_at(slot)),
            Formula::Constant(constant) => value = constant,
            Formula::Sum(base, offset) => {
                needs.push((base, if loads { Step::Load(offset) } else { Step::Add(offset) }))
            }
            Formula::Copy(original) => needs.push((original, Step::Same)),
        }
        Value { source: code.is_changed(pos).then_some(pos), ..value }
    }

    #[inline]
    fn formula(&self, side: Side, pos: Pos, insn: Insn) -> Formula {
        let code = self.program.code;
        let operand = |reg, takes_offset| Question::Operand { spot: Spot::before(side, pos, reg), takes_offset };
        // Only the original is assumed to add page offsets to nothing but pages. So the assumption covers
        // only the base register that the original used.
        let sum = |rn, offset| {
            let takes_offset = side == Side::Before || base_of(code.insn(Side::Before, pos)) == Some(rn);
            Formula::Sum(operand(rn, takes_offset), offset)
        };
        match insn {
            Insn::Adrp { page, .. } => Formula::Constant(Value { built: false, ..Value::of(page) }),
            Insn::Adr { target, .. } | Insn::Literal { target, .. } => Formula::Constant(Value::of(target)),
            Insn::Add { rn, imm: offset, .. } | Insn::Access { rn, offset, .. } => sum(rn, offset),
            Insn::Move { rm, .. } => Formula::Copy(operand(rm, false)),
            Insn::Nop | Insn::Other => Formula::Constant(Value::UNKNOWN),
        }
    }
}

/// The register from which an instruction gets its address.
pub fn base_of(insn: Insn) -> Option<Reg> {
    match insn {
        Insn::Add { rn, .. } | Insn::Access { rn, .. } | Insn::Move { rm: rn, .. } => Some(rn),
        _ => None,
    }
}
