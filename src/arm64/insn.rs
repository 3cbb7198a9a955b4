//! The instruction forms that build or use an address: all that a rewrite reads or writes.

use super::{Family, Flow, NOP, Reg, bits};
use crate::addr::Addr;
use crate::reloc::Field;
use crate::reloc::arm64::{ADR21, BRANCH14, BRANCH26, OFFSET19, PAGE21, SCALED12, UNSCALED9};

/// A decoded instruction, with its pc-relative operand made absolute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Insn {
    Nop,
    /// `adrp xd, page`.
    Adrp {
        rd: Reg,
        page: Addr,
    },
    /// `adr xd, target`.
    Adr {
        rd: Reg,
        target: Addr,
    },
    /// `add xd, xn, #imm`, or `sub` if it is negative: 64-bit, setting no flags. 31 is `sp`.
    Add {
        rd: Reg,
        rn: Reg,
        imm: i64,
    },
    /// `mov xd, xm`, 64-bit. 31 is `xzr`.
    Move {
        rd: Reg,
        rm: Reg,
    },
    /// One register loaded or stored at `[xn, #offset]`, with no writeback. A base of 31 is `sp`.
    Access {
        op: MemOp,
        rt: Reg,
        rn: Reg,
        offset: i64,
    },
    /// `ldr rt, target`.
    Literal {
        op: MemOp,
        rt: Reg,
        target: Addr,
    },
    Other,
}

/// What a load or store moves: direction, width, extension and register file. These are the
/// `size`, `V` and `opc` bits, in their places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemOp(u32);

impl MemOp {
    const MASK: u32 = 0xc4c0_0000;
    const VECTOR: u32 = 1 << 26;
    /// `ldr xt`.
    pub const LOAD_X: Self = Self(0xc040_0000);
    /// The operations that have a literal form, each with that form's opcode.
    const LITERAL_FORMS: [(Self, u32); 6] = [
        (Self(0x8040_0000), 0x1800_0000), // ldr wt
        (Self::LOAD_X, 0x5800_0000),      // ldr xt
        (Self(0x8080_0000), 0x9800_0000), // ldrsw xt
        (Self(0x8440_0000), 0x1c00_0000), // ldr st
        (Self(0xc440_0000), 0x5c00_0000), // ldr dt
        (Self(0x04c0_0000), 0x9c00_0000), // ldr qt
    ];

    /// `None` for prefetches and unallocated encodings.
    #[inline]
    pub(super) fn of(word: u32) -> Option<Self> {
        let (size, opc) = (bits(word, 30, 2), bits(word, 22, 2));
        let valid = opc < 2 || if word & Self::VECTOR != 0 { size == 0 } else { size + opc < 5 };
        valid.then_some(Self(word & Self::MASK))
    }

    /// Whether the register moved is a floating-point or vector one.
    #[inline]
    pub const fn is_vector(self) -> bool {
        self.0 & Self::VECTOR != 0
    }

    #[inline]
    pub const fn is_load(self) -> bool {
        bits(self.0, 22, if self.is_vector() { 1 } else { 2 }) != 0
    }

    /// Whether a load extends the sign of what it reads.
    pub const fn is_signed(self) -> bool {
        !self.is_vector() && bits(self.0, 23, 1) == 1
    }

    /// The access is of `2^scale` bytes.
    #[inline]
    pub const fn scale(self) -> usize {
        if self.is_vector() && bits(self.0, 23, 1) == 1 { 4 } else { bits(self.0, 30, 2) as usize }
    }
}

impl Insn {
    /// A quick test for scans, true exactly when `word` decodes as `adr` or `adrp`.
    #[inline]
    pub const fn is_adr_or_adrp(word: u32) -> bool {
        Family::ADR_OR_ADRP.contains(word)
    }

    /// A quick test for scans: a literal load or prefetch.
    #[inline]
    pub const fn is_literal(word: u32) -> bool {
        Family::LITERAL.contains(word)
    }

    /// A quick test for scans: `adr`, `adrp`, or a literal load or prefetch.
    #[inline]
    pub const fn refers_by_pc(word: u32) -> bool {
        Family::PC_RELATIVE.contains(word)
    }

    #[inline(always)]
    pub fn decode(word: u32, pc: Addr) -> Self {
        let (rd, rn, wide) = (Reg::at(word, 0), Reg::at(word, 5), u64::from(word));
        let access = |op, field: &Field| Self::Access { op, rt: rd, rn, offset: field.decode(wide) };
        if Self::is_adr_or_adrp(word) {
            match word >> 31 {
                0 => Self::Adr { rd, target: pc.offset(ADR21.decode(wide)) },
                _ => Self::Adrp { rd, page: pc.page().offset(PAGE21.decode(wide)) },
            }
        } else if word & 0xbf80_0000 == 0x9100_0000 {
            let imm = SCALED12[0].decode(wide) << (12 * bits(word, 22, 1));
            Self::Add { rd, rn, imm: if bits(word, 30, 1) == 0 { imm } else { -imm } }
        } else if word & 0x3b00_0000 == 0x3900_0000 {
            let scaled = |op: MemOp| Self::Access { op, rt: rd, rn, offset: SCALED12[0].decode(wide) << op.scale() };
            MemOp::of(word).map_or(Self::Other, scaled)
        } else if word & 0x3b20_0c00 == 0x3800_0000 {
            MemOp::of(word).map_or(Self::Other, |op| access(op, &UNSCALED9))
        } else if word & 0xffe0_ffe0 == 0xaa00_03e0 {
            Self::Move { rd, rm: Reg::at(word, 16) }
        } else if Self::is_literal(word) {
            let form = MemOp::LITERAL_FORMS.iter().find(|form| form.1 == word & 0xff00_0000);
            form.map_or(Self::Other, |&(op, _)| Self::Literal { op, rt: rd, target: pc.offset(OFFSET19.decode(wide)) })
        } else if word == NOP {
            Self::Nop
        } else {
            Self::Other
        }
    }

    /// The offset that the instruction adds to `base`, if it uses that register in no other way.
    #[inline]
    pub fn offset_from(self, base: Reg) -> Option<i64> {
        match self {
            Self::Add { rn, imm, .. } if rn == base => Some(imm),
            Self::Access { op, rt, rn, offset } if rn == base && (op.is_load() || op.is_vector() || rt != base) => {
                Some(offset)
            }
            _ => None,
        }
    }

    /// The word that encodes this instruction at `pc`. `None` if an operand does not fit.
    #[inline]
    pub fn encode(self, pc: Addr) -> Option<u32> {
        let fill = |opcode: u32, rd: Reg, field: &Field, value: i64| {
            field.encode((opcode | u32::from(rd.0)).into(), value).ok().map(|word| word as u32)
        };
        let base = |rn: Reg| u32::from(rn.0) << 5;
        match self {
            Self::Nop => Some(NOP),
            Self::Adrp { rd, page } => fill(0x9000_0000, rd, &PAGE21, page - pc.page()),
            Self::Adr { rd, target } => fill(0x1000_0000, rd, &ADR21, target - pc),
            Self::Add { rd, rn, imm } => {
                let opcode = base(rn) | if imm < 0 { 0xd100_0000 } else { 0x9100_0000 }; // sub : add
                let size = imm.checked_abs()?;
                fill(opcode, rd, &SCALED12[0], size)
                    .or_else(|| (size & 0xfff == 0).then(|| fill(opcode | 1 << 22, rd, &SCALED12[0], size >> 12))?)
            }
            Self::Move { rd, rm } => Some(0xaa00_03e0 | u32::from(rm.0) << 16 | u32::from(rd.0)), // orr xd, xzr, xm
            Self::Access { op, rt, rn, offset } => {
                fill(0x3900_0000 | op.0 | base(rn), rt, &SCALED12[op.scale()], offset)
                    .or_else(|| fill(0x3800_0000 | op.0 | base(rn), rt, &UNSCALED9, offset))
            } // ldur, stur
            Self::Literal { op, rt, target } => {
                let &(_, opcode) = MemOp::LITERAL_FORMS.iter().find(|form| form.0 == op)?;
                fill(opcode, rt, &OFFSET19, target - pc)
            }
            Self::Other => None,
        }
    }
}

/// The field in which `word` holds a distance from itself, if it does. For `adrp` that is
/// [`PAGE21`], counted from the instruction's page.
#[inline]
pub fn pc_relative(word: u32) -> Option<&'static Field> {
    match Flow::of(word) {
        Flow::Jump(_) | Flow::Call(_) => Some(&BRANCH26),
        Flow::Branch(_) => Some(if bits(word, 25, 1) == 1 { &BRANCH14 } else { &OFFSET19 }),
        _ if Insn::is_adr_or_adrp(word) => Some(if word >> 31 == 0 { &ADR21 } else { &PAGE21 }),
        _ => Insn::is_literal(word).then_some(&OFFSET19),
    }
}

/// The field in which `word` can take a page offset: that of an `add`, or of a load, store or prefetch
/// with an unsigned offset.
#[inline]
pub fn page_offset_field(word: u32) -> Option<&'static Field> {
    if word & 0x7fc0_0000 == 0x1100_0000 {
        Some(&SCALED12[0])
    } else if word & 0x3b00_0000 == 0x3900_0000 {
        // A prefetch is scaled as a load of 64 bits is.
        Some(&SCALED12[MemOp::of(word).map_or(3, MemOp::scale)])
    } else {
        None
    }
}
