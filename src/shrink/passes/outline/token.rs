//! What makes two instructions the same for outlining, and what each may be in a sequence.

use crate::addr::Addr;
use crate::arm64::opcode::AUTORELEASE_MARKER;
use crate::arm64::{Effects, Flow, Insn, Reg, RegSet, stores_link};
use crate::shrink::model::REACH_MARGIN;
use crate::shrink::model::op::Op;

/// A key that is equal for instructions that can share a copy. The low half is the word, and the high half says what
/// the word refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Token(u64);

/// What an instruction can be in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Inner,
    /// A conditional branch, forward by this many instructions.
    Skip(usize),
    /// A call, which can only end a sequence.
    Call,
    /// A return or a jump out of the function, which can only end a sequence.
    Exit,
}

impl Token {
    /// The token of any instruction that no sequence may hold.
    pub const BARRIER: Self = Self(0);
    const ADDRESS: u32 = 1 << 30;
    const SKIP: u32 = 2 << 30;

    fn new(word: u32, referent: u32) -> Self {
        Self(u64::from(referent) << 32 | u64::from(word))
    }

    /// The token of any instruction but a branch within its function.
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

    pub fn word(self) -> u32 {
        self.0 as u32
    }

    /// How many instructions forward the branch goes, if this is a [`Role::Skip`].
    #[inline]
    pub fn skipped(self) -> Option<usize> {
        ((self.0 >> 32) as u32).checked_sub(Self::SKIP).map(|distance| distance as usize)
    }

    /// Whether a sequence may continue after this instruction.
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

    /// The registers that the instruction reads or changes, aside from `x30` in a call or in a prologue's store.
    pub fn named(self) -> RegSet {
        let effects = Effects::of(self.word());
        match self.role() {
            Role::Call => effects.reads,
            _ if stores_link(self.word()) => effects.reads - RegSet::of(Reg::LR),
            _ => effects.reads | effects.clobbers,
        }
    }

    /// Whether the instruction is PC-relative, so that its encoding differs from place to place and a compressor
    /// cannot match it.
    #[inline]
    pub fn is_relative(self) -> bool {
        Flow::is_jump_or_call(self.word()) | Insn::refers_by_pc(self.word())
    }

    /// A hash of this token and the next, which is the same on every run.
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

    /// Whether `target` is in reach. Bodies lie between the header and the old end of `__text`, which bounds the
    /// distance.
    pub fn covers(self, target: Addr) -> bool {
        (0..(1 << 20) - REACH_MARGIN).contains(&(target.max(self.text_end) - self.base))
    }
}
