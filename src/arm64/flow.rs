//! Where control goes after an instruction.

use super::{Family, Reg, bits};
use crate::reloc::arm64::{BRANCH14, BRANCH26, OFFSET19};

/// Whether compilers emit `brk` with this code to end a program. The codes are those of LLVM's trap, GCC's
/// trap, the sanitiser and pointer authentication. After any other `brk`, a debugger or a signal handler
/// may resume.
const fn is_fatal(code: u32) -> bool {
    matches!(code, 1 | 1000 | 0x5500..=0x55ff | 0xc470..=0xc47f)
}

/// Where control goes after an instruction. Distances are in bytes from the instruction itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// On to the following instruction.
    Next,
    /// `b`.
    Jump(i64),
    /// `b.cond`, `cbz`, `cbnz`, `tbz`, `tbnz`: there, or on to the following instruction.
    Branch(i64),
    /// `bl`.
    Call(i64),
    /// `br`, or a `ret` through a register other than `x30`.
    JumpTo(Reg),
    /// `blr`.
    CallTo(Reg),
    /// `ret`.
    Return,
    /// `hlt`, `udf`, or a `brk` that ends the program.
    Trap,
    /// A transfer of control that the model lacks.
    Unknown,
}

impl Flow {
    /// Whether `word` is in the group of branch, exception and system instructions. Every word outside that
    /// group has [`Flow::Next`], except `udf`.
    #[inline]
    pub const fn in_branch_group(word: u32) -> bool {
        Family::BRANCH_GROUP.contains(word)
    }

    #[inline(always)]
    pub fn of(word: u32) -> Self {
        if !Self::in_branch_group(word) {
            return if word >> 16 == 0 { Self::Trap } else { Self::Next };
        }
        let wide = u64::from(word);
        match word >> 24 {
            0x14..=0x17 => Self::Jump(BRANCH26.decode(wide)),
            0x94..=0x97 => Self::Call(BRANCH26.decode(wide)),
            0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Self::Branch(OFFSET19.decode(wide)),
            0x36 | 0x37 | 0xb6 | 0xb7 => Self::Branch(BRANCH14.decode(wide)),
            0xd4 if bits(word, 21, 3) == 0b001 && !is_fatal(bits(word, 5, 16)) => Self::Next,
            0xd4 if matches!(bits(word, 21, 3), 0b001 | 0b010) => Self::Trap,
            0xd4 | 0xd5 => Self::Next,
            0xd6 | 0xd7 => Self::through_register(word),
            _ => Self::Unknown,
        }
    }

    #[inline]
    fn through_register(word: u32) -> Self {
        let target = Reg::at(word, 5);
        let authenticated = bits(word, 11, 1) == 1;
        match bits(word, 21, 3) {
            0b000 => Self::JumpTo(target),
            0b001 => Self::CallTo(target),
            0b010 if target == Reg::LR || authenticated => Self::Return,
            0b010 => Self::JumpTo(target),
            _ => Self::Unknown,
        }
    }

    /// Whether the following instruction can run next, or once a call returns.
    #[inline]
    pub const fn falls_through(self) -> bool {
        !matches!(self, Self::Jump(_) | Self::JumpTo(_) | Self::Return | Self::Trap)
    }
}

/// The `b` for a `bl` and the `br` for a `blr`. Any other word stays as it is.
#[inline]
pub fn without_link(word: u32) -> u32 {
    match Flow::of(word) {
        Flow::Call(_) => word & !(1 << 31),
        Flow::CallTo(_) => word & !(1 << 21),
        _ => word,
    }
}

/// The `bl` for a `b` and the `blr` for a `br`. Any other word stays as it is.
pub fn with_link(word: u32) -> u32 {
    match Flow::of(word) {
        Flow::Jump(_) => word | 1 << 31,
        Flow::JumpTo(_) => word | 1 << 21,
        _ => word,
    }
}
