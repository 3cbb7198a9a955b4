//! One instruction, independent of its address.
//!
//! An [`Op`] says what an instruction means wherever it ends up. Passes replace operations, and
//! nothing has a new address until all of them are done.

use crate::addr::Addr;
use crate::arm64::opcode::{self, B, BL};
use crate::arm64::{Flow, Insn, NOP, Reg, is_adrp, is_bit_test};
use crate::reloc::Field;
use crate::reloc::arm64::{ADR21, BRANCH14, BRANCH26, OFFSET19, PAGE21, SCALED12};

/// What stands in one old instruction's place. A `target` is an old address, and the field of the
/// `word` beside it is empty, so that equal operations compare equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Gone,
    /// The same word at any address.
    Plain(u32),
    /// A branch, `adr` or literal load; or an `adrp`, for the page that `target` moves to.
    Relative {
        word: u32,
        target: Addr,
    },
    /// The page offset of an address whose page does not move whole.
    Offset {
        word: u32,
        target: Addr,
    },
    /// An `adrp` or a page offset for `anchor + addend`, which lies outside what moves with `anchor`.
    Biased {
        word: u32,
        anchor: Addr,
        addend: i32,
    },
    /// `adrp rd; add rd, rd`.
    Far {
        rd: Reg,
        target: Addr,
    },
    /// The way into an outlined body.
    Outlined {
        body: u32,
        link: BodyLink,
    },
}

/// How an outlined body is entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BodyLink {
    Jump,
    Call,
    /// A call, with `x30` kept in this register meanwhile.
    Saved(Reg),
    /// A call of a prologue, which finds `x30` in [`LINK_STASH`](crate::arm64::LINK_STASH).
    Stashed,
}

impl BodyLink {
    /// The number of instructions that a site takes to enter a body in this way.
    pub fn len(self) -> u64 {
        match self {
            Self::Jump | Self::Call => 1,
            Self::Stashed => 2,
            Self::Saved(_) => 3,
        }
    }
}

impl Op {
    #[inline(always)]
    pub fn decode(word: u32, pc: Addr) -> Self {
        let relative = |field: &Field, origin: Addr| Self::Relative {
            word: word & !(field.mask() as u32),
            target: origin.offset(field.decode(word.into())),
        };
        // Each form has a match arm of its own, so that its field is a compile-time constant.
        match word {
            _ if Flow::is_jump_or_call(word) => relative(&BRANCH26, pc),
            _ if is_adrp(word) => relative(&PAGE21, pc.page()),
            _ if is_bit_test(word) => relative(&BRANCH14, pc),
            _ if Flow::is_conditional(word) | Insn::is_literal(word) => relative(&OFFSET19, pc),
            _ if Insn::is_adr_or_adrp(word) => relative(&ADR21, pc),
            _ => Self::Plain(word),
        }
    }

    pub fn adr(rd: Reg, target: Addr) -> Self {
        Self::Relative { word: opcode::adr(rd), target }
    }

    pub fn offset(word: u32, target: Addr) -> Self {
        Self::Offset { word: word & !(SCALED12[0].mask() as u32), target }
    }

    /// An instruction with the same flow and effects on registers.
    #[inline]
    pub fn word(self) -> u32 {
        match self {
            Self::Gone => NOP,
            Self::Plain(word) | Self::Relative { word, .. } | Self::Offset { word, .. } | Self::Biased { word, .. } => {
                word
            }
            Self::Far { rd, .. } => opcode::adr(rd),
            Self::Outlined { link: BodyLink::Jump, .. } => B,
            Self::Outlined { .. } => BL,
        }
    }

    /// The size of the operation in bytes.
    #[inline]
    pub fn size(self) -> u64 {
        match self {
            Self::Gone => 0,
            Self::Far { .. } => 8,
            Self::Outlined { link, .. } => 4 * link.len(),
            _ => 4,
        }
    }

    /// The target, if the operation is a direct branch other than a call.
    #[inline]
    pub fn jump_target(self) -> Option<Addr> {
        match self {
            Self::Relative { word, target } if Flow::is_direct_branch(word) => Some(target),
            _ => None,
        }
    }

    /// The register and the target, if the operation is an `adr`.
    #[inline]
    pub fn as_adr(self) -> Option<(Reg, Addr)> {
        match self {
            Self::Relative { word, target } if word == opcode::adr(Reg::rd(word)) => Some((Reg::rd(word), target)),
            _ => None,
        }
    }
}
