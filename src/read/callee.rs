//! What a call does to one register, where the callee may be an outlined function.
//!
//! An outlined function is a piece of its caller, and follows no calling convention. It may overwrite a callee-saved
//! register, keep a caller-saved one, or take a page from any register:
//!
//! ```text
//! adrp x19, table@PAGE             outlined:  ldr q0, [x19, table@PAGEOFF]
//! bl   outlined                               mov x19, x0
//! add  x1, x19, #8   ; no page offset         ret
//! ```
//!
//! Such a function is a straight line, but for calls, a last jump and short forward branches. It never stores a frame
//! record, so a callee that does is an ordinary function. So is every callee that cannot be seen.

use super::Image;
use crate::addr::Addr;
use crate::arm64::convention::CALLEE_SAVED_VARIABLES;
use crate::arm64::{Effects, Flow, Insn, Reg, stores_link};

/// The most instructions that are read for one call.
const MAX_STEPS: usize = 1024;

/// Whether a callee-saved register still has its value after a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Survival {
    Kept,
    Overwritten,
    /// The callee writes the register only on some paths, or may restore it.
    Unknown,
}

/// What a call does to one register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallEffect {
    pub survival: Survival,
    /// The least offset that the callee adds to the caller's value, before it makes any frame.
    pub least_offset: Option<i64>,
    /// Whether an ordinary function runs, which is free to overwrite any caller-saved register.
    runs_ordinary_function: bool,
}

impl CallEffect {
    /// The effect on `reg` of the `bl`, `blr` or tail call at `call`.
    pub fn of(image: &Image<'_>, call: Addr, reg: Reg) -> Self {
        Self::read(|at| image.word_at(at), call, reg)
    }

    /// Whether the caller may go on using the value that `reg` had before the call.
    pub fn may_keep(&self, reg: Reg) -> bool {
        self.survival != Survival::Overwritten && (CALLEE_SAVED_VARIABLES.contains(reg) || !self.runs_ordinary_function)
    }

    fn read(word_at: impl Fn(Addr) -> Option<u32>, call: Addr, reg: Reg) -> Self {
        let mut effect = Self { survival: Survival::Unknown, least_offset: None, runs_ordinary_function: false };
        // After a branch a write may be skipped, and after a store of the register it may be undone.
        let mut is_certain = true;
        // For each call that is under way: where it returns to, and `is_certain` before it.
        let mut callers: Vec<(Addr, bool)> = Vec::new();
        let (mut at, mut line_start) = (call, call);
        for _ in 0..MAX_STEPS {
            let Some(word) = word_at(at) else { break };
            let (effects, flow) = (Effects::of(word), Flow::of(word));
            effect.least_offset = effect.least_offset.into_iter().chain(Insn::decode(word, at).offset_from(reg)).min();
            if effects != Effects::UNKNOWN && effects.clobbers.contains(reg) {
                let is_overwritten = is_certain && effects.writes.contains(reg);
                return if is_overwritten { Self { survival: Survival::Overwritten, ..effect } } else { effect };
            }
            is_certain &= !(Effects::memory_base(word).is_some_and(|base| base != reg) && effects.reads.contains(reg));
            let next = match flow {
                _ if stores_link(word) => {
                    // An ordinary function restores whatever it has saved.
                    is_certain = callers.last().is_none_or(|&(_, was_certain)| was_certain);
                    None
                }
                Flow::Call(distance) => {
                    callers.push((at + 4, is_certain));
                    Some(at.offset(distance))
                }
                Flow::Jump(distance) if callers.is_empty() => {
                    callers.push((at + 4, is_certain));
                    Some(at.offset(distance))
                }
                Flow::CallTo(_) if callers.is_empty() => None,
                // Only an ordinary function has a loop.
                Flow::Jump(distance) => Some(at.offset(distance)).filter(|to| !(line_start..=at).contains(to)),
                Flow::Branch(_) => {
                    is_certain = false;
                    Some(at + 4)
                }
                Flow::Next | Flow::CallTo(_) | Flow::Unknown => Some(at + 4),
                Flow::Return | Flow::JumpTo(_) | Flow::Trap => None,
            };
            effect.runs_ordinary_function |= next.is_none() && flow != Flow::Return || matches!(flow, Flow::CallTo(_));
            let next = next.or_else(|| callers.pop().map(|(resume, _)| resume));
            let Some(next) = next.filter(|_| !callers.is_empty()) else {
                return Self { survival: Survival::Kept, ..effect };
            };
            (line_start, at) = (if next == at + 4 { line_start } else { next }, next);
        }
        effect
    }
}

#[cfg(test)]
mod tests {
    use super::Survival::*;
    use super::*;
    use crate::arm64::{NOP, RET};

    const CALL_NEXT: u32 = 0x9400_0001; // bl .+4
    const CALL_THIRD: u32 = 0x9400_0003; // bl .+12
    const WRITE: u32 = 0xaa00_03f3; // mov x19, x0
    const LOAD_THROUGH: u32 = 0xf940_0660; // ldr x0, [x19, #8]
    const SAVE: u32 = 0xa9be_4ff4; // stp x20, x19, [sp, #-32]!
    const FRAME: u32 = 0xa901_7bfd; // stp x29, x30, [sp, #16]
    const SKIP: u32 = 0xb400_0040; // cbz x0, .+8
    const JUMP_OVER: u32 = 0x1400_0002; // b .+8
    const LOOP: u32 = 0x17ff_ffff; // b .-4

    fn effect(callee: &[u32]) -> CallEffect {
        let words = [&[CALL_NEXT], callee].concat();
        CallEffect::read(|at| words.get(at.0 as usize / 4).copied(), Addr(0), Reg(19))
    }

    #[test]
    fn only_an_ordinary_function_keeps_what_it_writes() {
        let cases: [(&[u32], _); 10] = [
            (&[NOP, RET], Kept),
            (&[SAVE, FRAME, WRITE, RET], Kept),
            (&[NOP, LOOP, WRITE], Kept),
            (&[WRITE, RET], Overwritten),
            (&[JUMP_OVER, RET, WRITE, RET], Overwritten),
            (&[CALL_THIRD, WRITE, RET, SAVE, FRAME, WRITE], Overwritten),
            (&[CALL_THIRD, WRITE, RET, SAVE, RET], Unknown),
            (&[SAVE, WRITE, RET], Unknown),
            (&[SKIP, WRITE, RET], Unknown),
            (&[NOP; 2 * MAX_STEPS], Unknown),
        ];
        for (callee, survival) in cases {
            assert_eq!(effect(callee).survival, survival, "{callee:x?}");
        }
    }

    #[test]
    fn an_offset_counts_only_while_the_callers_value_is_there() {
        assert_eq!(effect(&[LOAD_THROUGH, RET]).least_offset, Some(8));
        assert_eq!(effect(&[WRITE, LOAD_THROUGH, RET]).least_offset, None);
    }

    #[test]
    fn a_tail_call_is_read_as_a_call_is() {
        let words = [JUMP_OVER, RET, LOAD_THROUGH, RET];
        assert_eq!(
            CallEffect::read(|at| words.get(at.0 as usize / 4).copied(), Addr(0), Reg(19)).least_offset,
            Some(8)
        );
    }

    #[test]
    fn only_an_outlined_function_keeps_a_caller_saved_register() {
        assert!(effect(&[NOP, RET]).may_keep(Reg(8)));
        assert!(!effect(&[SAVE, FRAME, RET]).may_keep(Reg(8)));
        assert!(!effect(&[NOP, LOOP]).may_keep(Reg(8)));
    }
}
