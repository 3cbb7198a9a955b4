//! What makes two instructions the same for outlining, and what each may be in a sequence.

use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, Reg, RegSet};
use crate::shrink::model::op::{Link, Op};
use crate::shrink::place::layout::REACH_MARGIN;

/// `mov x29, x29`, which the Objective-C runtime looks for after a call.
const AUTORELEASE_MARKER: u32 = 0xaa1d_03fd;
const FRAME_POINTER: Reg = Reg(29);

/// Equal for instructions that can share a copy: the word, and above it what the word refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Token(u64);

/// What an instruction can be in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Inner,
    /// A conditional branch, forward by this many instructions.
    Skip(usize),
    /// The last, which returns.
    Call,
    /// The last, which leaves the function.
    Exit,
}

impl Token {
    /// Whatever no sequence may hold.
    pub const BARRIER: Self = Self(0);
    const ADDRESS: u32 = 1 << 30;
    const BODY: u32 = 2 << 30;
    const SKIP: u32 = 3 << 30;

    fn new(word: u32, referent: u32) -> Self {
        Self(u64::from(referent) << 32 | u64::from(word))
    }

    /// For anything but a branch within its function.
    #[inline]
    pub fn of(op: Op, effects: Effects, flow: Flow, reach: Reach) -> Self {
        let word = op.word();
        let movable = match flow {
            Flow::Next => !Flow::in_branch_group(word) && word != AUTORELEASE_MARKER,
            Flow::Jump(_) | Flow::Call(_) | Flow::Return | Flow::JumpTo(_) => true,
            Flow::CallTo(reg) => reg != Reg::LR,
            Flow::Branch(_) | Flow::Trap | Flow::Unknown => false,
        };
        match op {
            _ if !movable || effects == Effects::UNKNOWN => Self::BARRIER,
            Op::Plain(word) => Self::new(word, 0),
            Op::Relative { target, .. } if Insn::is_literal(word) && !reach.covers(target) => Self::BARRIER,
            Op::Relative { target, .. } | Op::Offset { target, .. } => {
                let offset = u32::try_from(target - reach.base).ok().filter(|&offset| offset < Self::ADDRESS);
                offset.map_or(Self::BARRIER, |offset| Self::new(word, Self::ADDRESS | offset))
            }
            Op::Outlined { .. } | Op::Biased { .. } | Op::Far { .. } | Op::Gone => Self::BARRIER,
        }
    }

    pub fn skip(word: u32, distance: usize) -> Self {
        Self::new(word, Self::SKIP | distance as u32)
    }

    pub fn outlined(body: u32, link: Link) -> Self {
        match link {
            Link::Saved(_) => Self::BARRIER,
            _ => Self::new(Op::Outlined { body, link }.word(), Self::BODY | body),
        }
    }

    pub fn word(self) -> u32 {
        self.0 as u32
    }

    /// How far it goes, if it is a [`Role::Skip`].
    #[inline]
    pub fn skipped(self) -> Option<usize> {
        ((self.0 >> 32) as u32).checked_sub(Self::SKIP).map(|distance| distance as usize)
    }

    /// Whether a sequence may go on after it.
    #[inline]
    pub fn leads_on(self) -> bool {
        (self != Self::BARRIER) & (!Flow::in_branch_group(self.word()) | self.skipped().is_some())
    }

    #[inline]
    pub fn role(self) -> Role {
        match self.skipped() {
            Some(distance) => Role::Skip(distance),
            None if self.leads_on() => Role::Inner,
            None if matches!(Flow::of(self.word()), Flow::Call(_) | Flow::CallTo(_)) => Role::Call,
            None => Role::Exit,
        }
    }

    /// The registers that it reads or changes, a call's own use of `x30` aside; and whether it has
    /// to do with the frame or the return address, which only a tail may.
    pub fn needs(self) -> (RegSet, bool) {
        let effects = Effects::of(self.word());
        let named = if self.role() == Role::Call { effects.reads } else { effects.reads | effects.clobbers };
        (named, named.contains(Reg::LR) || effects.clobbers.contains(FRAME_POINTER) || may_write_sp(self.word()))
    }

    /// Spreads pairs evenly, in the same way on every run.
    #[inline]
    pub fn hash_with(self, next: Self) -> u32 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        ((self.0.wrapping_mul(ODD).rotate_left(31) ^ next.0).wrapping_mul(ODD) >> 32) as u32
    }
}

/// Which addresses a body can refer to in one instruction, wherever it ends up.
#[derive(Clone, Copy)]
pub struct Reach {
    base: Addr,
    text_end: Addr,
}

impl Reach {
    pub fn new(base: Addr, text_end: Addr) -> Self {
        Self { base, text_end }
    }

    /// Bodies lie between the header and the code, and no distance from the header grows past the old end of `__text`.
    pub fn covers(self, target: Addr) -> bool {
        (0..(1 << 20) - REACH_MARGIN).contains(&(target.max(self.text_end) - self.base))
    }
}

fn may_write_sp(word: u32) -> bool {
    if Effects::memory_base(word) == Some(Reg::SP_OR_ZR) {
        // It loads two registers at most, so only a writeback changes each of three bases.
        let changes_base =
            |base: u8| Effects::of(word & !(31 << 5) | u32::from(base) << 5).clobbers.contains(Reg(base));
        return (0..3).all(changes_base);
    }
    let is_integer = word >> 26 & 7 == 0b100 || word >> 25 & 7 == 0b101;
    let sets_flags = word & 1 << 29 != 0 && word & (1 << 30 | 1 << 24) != 0;
    is_integer && Reg::at(word, 0) == Reg::SP_OR_ZR && !sets_flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_a_change_of_sp_from_a_use() {
        let writes = [
            0xd100_83ff, // sub sp, sp, #32
            0x9100_013f, // mov sp, x9
            0x927b_e93f, // and sp, x9, #-32
            0xb240_013f, // orr sp, x9, #1
            0xcb29_63ff, // sub sp, sp, x9
            0xa9bf_07e0, // stp x0, x1, [sp, #-16]!
            0xf841_07e0, // ldr x0, [sp], #16
            0x6cc1_23e9, // ldp d9, d8, [sp], #16
        ];
        let uses = [
            0x9100_23e0, // add x0, sp, #8
            0xa940_07e0, // ldp x0, x1, [sp]
            0xf900_07ff, // str xzr, [sp, #8]
            0xf100_041f, // cmp x0, #1
            0xb100_041f, // cmn x0, #1
            0xf240_001f, // tst x0, #1
            0xeb01_001f, // cmp x0, x1
        ];
        assert!(writes.into_iter().all(may_write_sp));
        assert!(!uses.into_iter().any(may_write_sp));
    }
}
