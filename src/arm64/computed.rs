//! The forms that compute a value from several registers, as far as the analyses look into them.

use super::{MemOp, Reg, bits};

/// A decoded instruction of a kind that is never rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Computed {
    /// `add xd, xn, xm, lsl #shift`. With `signed_bits`, that many low bits of `xm` are extended.
    Sum {
        rn: Reg,
        rm: Reg,
        shift: u32,
        signed_bits: Option<u32>,
    },
    /// `sub xd, xn, xm`; `cmp xn, xm` if the result is not `kept`.
    Difference {
        kept: bool,
    },
    /// `csel xd, xn, xm, cond`.
    Select {
        rn: Reg,
        rm: Reg,
    },
    /// A load from `[xn, xm]`, however the index is scaled.
    IndexedLoad {
        op: MemOp,
        rn: Reg,
        rm: Reg,
    },
    /// `cmp rn, #imm`, of either width.
    Compare {
        rn: Reg,
        imm: u32,
    },
    /// `mov wd, wm`.
    NarrowMove {
        rd: Reg,
        rm: Reg,
    },
    /// A floating-point or vector operation.
    Vector,
    Other,
}

impl Computed {
    pub fn decode(word: u32) -> Self {
        let (rd, rn, rm) = (Reg::at(word, 0), Reg::at(word, 5), Reg::at(word, 16));
        if word & 0xffe0_0000 == 0x8b00_0000 {
            Self::Sum { rn, rm, shift: bits(word, 10, 6), signed_bits: None }
        } else if word & 0xffe0_0000 == 0x8b20_0000 {
            let signed_bits = (bits(word, 15, 1) == 1).then(|| 8 << bits(word, 13, 2));
            Self::Sum { rn, rm, shift: bits(word, 10, 3), signed_bits }
        } else if word & 0x5fe0_fc00 == 0x4b00_0000 {
            Self::Difference { kept: rd != Reg::SP_OR_ZR }
        } else if word & 0xffe0_0c00 == 0x9a80_0000 {
            Self::Select { rn, rm }
        } else if word & 0x3f20_0c00 == 0x3820_0800 {
            MemOp::of(word).filter(|op| op.is_load()).map_or(Self::Other, |op| Self::IndexedLoad { op, rn, rm })
        } else if word & 0x7fc0_001f == 0x7100_001f {
            Self::Compare { rn, imm: bits(word, 10, 12) }
        } else if word & 0xffe0_ffe0 == 0x2a00_03e0 {
            Self::NarrowMove { rd, rm }
        } else if bits(word, 25, 3) == 0b111 {
            Self::Vector
        } else {
            Self::Other
        }
    }
}
