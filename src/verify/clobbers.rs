//! Whether a call may change a register.

use super::code::{Code, Pos, Side};
use super::solver::{Analysis, Answer, Needs, Solver};
use crate::arm64::convention::LOST_IN_ANY_CALL;
use crate::arm64::{Effects, Flow, Reg};

pub struct Clobbers<'a>(Solver<ClobberSearch<'a>>);

impl<'a> Clobbers<'a> {
    pub fn new(code: &'a Code<'a>) -> Self {
        Self(Solver::new(ClobberSearch { code }))
    }

    /// Whether the call at `site` may change `reg`. It cannot if all the code that it runs is in the image,
    /// leaves `x30` alone and never writes `reg`.
    pub fn by_call(&mut self, side: Side, site: Pos, reg: Reg) -> bool {
        let code = self.0.analysis.code;
        let Flow::Call(distance) = code.flow(site) else { return true };
        LOST_IN_ANY_CALL.contains(reg) || code.reach(site, distance).is_none_or(|pos| self.0.ask((side, pos, reg)))
    }
}

impl Answer for bool {
    fn join(self, other: Self) -> Self {
        self || other
    }

    fn is_final(&self) -> bool {
        *self
    }
}

struct ClobberSearch<'a> {
    code: &'a Code<'a>,
}

impl Analysis for ClobberSearch<'_> {
    /// May the code from this word on write the register before it returns?
    type Question = (Side, Pos, Reg);
    type Dependency = ();
    type Answer = bool;

    fn open(&mut self, (side, mut pos, reg): Self::Question, needs: &mut Needs<Self>) -> bool {
        while self.code.is_instruction(pos) {
            let flow = self.code.flow(pos);
            let effects = Effects::of(self.code.word(side, pos));
            // Code that handles its return address, as a context switch does, may be resumed from anywhere.
            let handles_link = flow != Flow::Return && (effects.reads | effects.clobbers).contains(Reg::LR);
            if flow != Flow::Trap && (handles_link || effects.clobbers.contains(reg)) {
                return true;
            }
            match flow {
                Flow::Next | Flow::Return | Flow::Trap => {}
                Flow::Jump(distance) | Flow::Branch(distance) | Flow::Call(distance) => {
                    let Some(target) = self.code.reach(pos, distance) else { return true };
                    needs.push(((side, target, reg), ()));
                }
                Flow::JumpTo(_) | Flow::CallTo(_) | Flow::Unknown => return true,
            }
            pos += 1;
            if !flow.falls_through() {
                break;
            } else if pos.is_multiple_of(64) {
                needs.push(((side, pos, reg), ()));
                break;
            }
        }
        false
    }

    fn carry(&mut self, (): (), answer: bool, _: &mut Needs<Self>) -> bool {
        answer
    }
}
