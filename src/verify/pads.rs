//! Scratch registers that the unwinder hands to a landing pad, because a callee saved them.

use foldhash::HashMap;

use super::code::{Pos, Side};
use super::convention::SOMETIMES_SAVED;
use super::program::Program;
use crate::arm64::{Effects, Flow, Reg, RegSet};

/// How far each pad is followed.
const WINDOW: usize = 32;

/// What the pads of each function read, by the function's start.
#[derive(Default)]
pub struct PadReads(HashMap<Pos, RegSet>);

impl PadReads {
    /// Whether a pad is seen to read `reg`, should the call at `site` throw.
    pub fn after_call(&mut self, program: &Program<'_>, site: Pos, reg: Reg) -> bool {
        if !SOMETIMES_SAVED.contains(reg) || program.pads.is_empty() {
            return false;
        }
        let function = program.code.function(site);
        let of_all = || {
            let rest = &program.pads[program.pads.partition_point(|&pad| pad < function.start)..];
            let own = rest.iter().take_while(|&&pad| pad < function.end);
            own.fold(RegSet::NONE, |read, &pad| read | read_from(program, pad, function.end))
        };
        self.0.entry(function.start).or_insert_with(of_all).contains(reg)
    }
}

/// On the way that takes no conditional branch. A call before a join may be one that never returns.
fn read_from(program: &Program<'_>, pad: Pos, end: Pos) -> RegSet {
    let code = program.code;
    let next = |&pos: &Pos| match code.flow(pos) {
        Flow::Jump(distance) => code.reach(pos, distance),
        Flow::Call(_) | Flow::CallTo(_) if pos + 1 == end || program.is_join(pos + 1) => None,
        flow => flow.falls_through().then_some(pos + 1),
    };
    let (mut intact, mut read) = (SOMETIMES_SAVED, RegSet::NONE);
    let is_instruction = |&pos: &Pos| code.is_instruction(pos);
    for pos in
        std::iter::successors(Some(pad).filter(is_instruction), |pos| next(pos).filter(is_instruction)).take(WINDOW)
    {
        let effects = Effects::of(code.word(Side::Before, pos));
        if effects == Effects::UNKNOWN {
            break;
        }
        read |= effects.reads & intact;
        intact = intact - effects.clobbers;
    }
    read
}
