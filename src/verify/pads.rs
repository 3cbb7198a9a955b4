//! Scratch registers that the unwinder hands to a landing pad, because a callee saved them.

use super::code::{Pos, Side};
use super::program::Program;
use super::solver::{Analysis, Needs, Solver};
use crate::arm64::convention::{NEVER_RETURN, SOMETIMES_SAVED};
use crate::arm64::{Effects, Flow, Reg};

pub struct PadReads<'a>(Solver<PadSearch<'a>>);

impl<'a> PadReads<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        Self(Solver::new(PadSearch { program }))
    }

    /// Whether a landing pad may read `reg` if the call at `site` throws.
    pub fn after_call(&mut self, site: Pos, reg: Reg) -> bool {
        let program = self.0.analysis.program;
        SOMETIMES_SAVED.contains(reg)
            && !program.pads.is_empty()
            && self.0.ask((Start::PadsOf(program.code.function(site).start), reg))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Start {
    /// Every pad of the function that starts here.
    PadsOf(Pos),
    At(Pos),
}

struct PadSearch<'a> {
    program: &'a Program<'a>,
}

impl Analysis for PadSearch<'_> {
    /// May some path read the register before writing it? The search passes calls, as any callee may preserve it.
    type Question = (Start, Reg);
    type Dependency = ();
    type Answer = bool;

    fn open(&mut self, (start, reg): Self::Question, needs: &mut Needs<Self>) -> bool {
        let (code, pads) = (self.program.code, &self.program.pads);
        let from = |pos| ((Start::At(pos), reg), ());
        let mut pos = match start {
            Start::At(pos) => pos,
            Start::PadsOf(function) => {
                let before = |limit| pads.partition_point(|&pad| pad < limit);
                needs.extend(pads[before(function)..before(code.function(function).end)].iter().copied().map(from));
                return false;
            }
        };
        while code.is_instruction(pos) && code.flow(pos) != Flow::Trap {
            let (effects, flow) = (Effects::of(code.word(Side::Before, pos)), code.flow(pos));
            match flow {
                _ if effects.reads.contains(reg) => return true,
                _ if effects.writes.contains(reg) => break,
                Flow::Jump(distance) | Flow::Branch(distance) => needs.extend(code.reach(pos, distance).map(from)),
                Flow::Call(_) | Flow::CallTo(_) if self.never_returns(pos) => break,
                _ => {}
            }
            pos += 1;
            if !flow.falls_through() {
                break;
            } else if pos.is_multiple_of(64) {
                needs.push(from(pos));
                break;
            }
        }
        false
    }

    fn carry(&mut self, (): (), answer: bool, _: &mut Needs<Self>) -> bool {
        answer
    }
}

impl PadSearch<'_> {
    /// Whether the call ends its function, or goes to the stub of an import that is known not to return.
    fn never_returns(&self, call: Pos) -> bool {
        let (program, code) = (self.program, self.program.code);
        let is_branch = |&pos: &Pos| code.is_instruction(pos) && matches!(code.flow(pos), Flow::JumpTo(_));
        let stub_end = program.target(call).map(|stub| stub + 2).filter(is_branch);
        call + 1 == code.function(call).end
            || stub_end.and_then(|pos| program.import_at(pos)).is_some_and(|name| NEVER_RETURN.contains(&name))
    }
}
