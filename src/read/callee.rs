//! What a call does to one register, where the callee may be an outlined function.
//!
//! An outlined function is a piece of its caller, and follows no calling convention. It may overwrite a callee-saved
//! register, or take a page from any register:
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
use crate::arm64::{Effects, Flow, Insn, NOP, Reg, stores_link};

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
}

impl CallEffect {
    /// The effect on `reg` of the `bl`, `blr` or tail call at `call`.
    pub fn of(image: &Image<'_>, call: Addr, reg: Reg) -> Self {
        Self::read(|at| image.word_at(at), call, reg)
    }

    fn read(word_at: impl Fn(Addr) -> Option<u32>, call: Addr, reg: Reg) -> Self {
        let mut effect = Self { survival: Survival::Unknown, least_offset: None };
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
            let next = next.or_else(|| callers.pop().map(|(resume, _)| resume));
            let Some(next) = next.filter(|_| !callers.is_empty()) else {
                return Self { survival: Survival::Kept, ..effect };
            };
            (line_start, at) = (if next == at + 4 { line_start } else { next }, next);
        }
        effect
    }
}

/// Whether the words `after` a call may use the page that the caller-saved `reg` held before it.
///
/// An outlined function, a thread-local getter and a `preserve_most` function all keep such registers. A compiler may
/// then hint that a later `adrp` in the same basic block repeats an earlier one, and the linker makes it a `nop`.
pub fn may_reuse_page(after: impl Iterator<Item = u32>, reg: Reg) -> bool {
    // Inline assembly may branch within what the compiler takes for one block.
    let block = after.take_while(|&word| Flow::of(word) != Flow::Return && !Effects::of(word).writes.contains(reg));
    block.enumerate().any(|(step, word)| word == NOP || step == MAX_STEPS)
}

#[cfg(test)]
mod tests {
    use super::Survival::*;
    use super::*;
    use crate::arm64::RET;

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
    fn only_a_nop_before_the_next_write_may_be_a_dropped_adrp() {
        let may_reuse = |words: &[u32]| may_reuse_page(words.iter().copied(), Reg(19));
        assert!(may_reuse(&[LOAD_THROUGH, CALL_NEXT, SKIP, NOP, LOAD_THROUGH]));
        assert!(!may_reuse(&[WRITE, NOP]) && !may_reuse(&[RET, NOP]) && !may_reuse(&[LOAD_THROUGH]));
    }
}
