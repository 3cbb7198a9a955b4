//! What loads and stores touch, for the forms that [`Insn::Access`] does not cover alone.

use super::convention::FRAME_POINTER;
use super::{Computed, Insn, Reg, bits};
use crate::addr::Addr;

/// An `ldp` or `stp`, of registers of any kind.
#[derive(Clone, Copy)]
pub struct Pair {
    pub is_load: bool,
    /// The constant in the instruction, in bytes.
    pub offset: i64,
    /// The bytes that both registers take together.
    pub size: i64,
    indexing: Indexing,
}

#[derive(Clone, Copy, PartialEq)]
enum Indexing {
    /// `[xn, #offset]`.
    Offset,
    /// `[xn, #offset]!`.
    Before,
    /// `[xn], #offset`.
    After,
}

impl Pair {
    pub fn decode(word: u32) -> Option<Self> {
        let scale = 2 + if bits(word, 26, 1) == 1 { word >> 30 } else { word >> 31 };
        (word & 0x3a00_0000 == 0x2800_0000).then(|| Self {
            is_load: bits(word, 22, 1) == 1,
            offset: i64::from((word << 10) as i32 >> 25) << scale,
            size: 2 << scale,
            indexing: match bits(word, 23, 2) {
                0b01 => Indexing::After,
                0b11 => Indexing::Before,
                _ => Indexing::Offset,
            },
        })
    }

    /// Whether it adds its offset to its base register.
    pub fn writes_back(self) -> bool {
        self.indexing != Indexing::Offset
    }

    /// Where the access starts, counted from the base's value before it.
    pub fn first_offset(self) -> i64 {
        if self.indexing == Indexing::After { 0 } else { self.offset }
    }
}

/// A load or store of one or two whole general registers, with no writeback.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub is_load: bool,
    pub base: Reg,
    offset: i64,
    regs: [Option<Reg>; 2],
}

impl Transfer {
    pub fn decode(word: u32) -> Option<Self> {
        let (base, first) = (Reg::rn(word), Some(Reg::rd(word)));
        match Insn::decode(word, Addr(0)) {
            Insn::Access { op, offset, .. } if op.scale() == 3 && !op.is_vector() => {
                Some(Self { is_load: op.is_load(), base, offset, regs: [first, None] })
            }
            _ if word >> 23 == 0x152 => {
                let pair = Pair::decode(word)?; // ldp or stp xt, xu, [xn, #offset]
                Some(Self { is_load: pair.is_load, base, offset: pair.offset, regs: [first, Some(Reg::at(word, 10))] })
            }
            _ => None,
        }
    }

    /// Each register that is loaded or stored, with its offset from the base.
    pub fn fields(self) -> impl Iterator<Item = (Reg, i64)> {
        self.regs.into_iter().flatten().zip([self.offset, self.offset + 8])
    }

    /// The register that is moved at this offset.
    pub fn at(self, offset: i64) -> Option<Reg> {
        self.fields().find(|field| field.1 == offset).map(|field| field.0)
    }

    pub fn is_in_frame(self) -> bool {
        [Reg::SP_OR_ZR, FRAME_POINTER].contains(&self.base)
    }
}

/// At most `size` bytes, at `offset` from a base register.
pub struct Extent {
    pub offset: i64,
    pub size: u64,
}

/// The bytes that an access may touch. `None` if the access has an index or changes its base.
pub fn extent(word: u32) -> Option<Extent> {
    match Insn::decode(word, Addr(0)) {
        Insn::Access { op, offset, .. } => Some(Extent { offset, size: 1 << op.scale() }),
        _ if word & 0xbe9f_0000 == 0x0c00_0000 => Some(Extent { offset: 0, size: 64 }), // ld1 to ld4
        _ if word & 0x3f00_0000 == 0x0800_0000 => Some(Extent { offset: 0, size: 16 }), // ldar, ldxr, cas
        _ => Pair::decode(word)
            .filter(|pair| !pair.writes_back())
            .map(|pair| Extent { offset: pair.offset, size: pair.size as u64 }),
    }
}

/// Whether a load is of the kind that a loop over an array makes: it advances its base, or has an index
/// that counts elements. A walk over load commands does not match, because it adds sizes in bytes.
pub fn steps_through_memory(word: u32) -> bool {
    let is_post_indexed = word & 0x3b60_0c00 == 0x3840_0400; // ldr rt, [xn], #step
    let is_scaled = word >> 12 & 1 == 1;
    is_post_indexed
        || matches!(Computed::decode(word), Computed::IndexedLoad { op, .. } if is_scaled || op.scale() == 0)
}
