//! A code section as a list of operations, each at its old address.
//!
//! An [`Op`] says what an instruction means wherever it ends up. Passes replace operations, and
//! nothing has a new address until all of them are done.

use std::ops::Range;

use crate::addr::Addr;
use crate::arm64::{Flow, Insn, NOP, Reg, pc_relative};
use crate::read::Section;
use crate::reloc::Field;
use crate::reloc::arm64::SCALED12;

/// `b`, `bl` and `adr x0` with empty fields, and `ret`.
pub const B: u32 = 0x1400_0000;
pub const BL: u32 = 0x9400_0000;
const ADR: u32 = 0x1000_0000;
pub const RET: u32 = 0xd65f_03c0;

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
    /// The page offset of an address in code or the header.
    Offset {
        word: u32,
        target: Addr,
    },
    /// `adrp rd; add rd, rd`.
    Far {
        rd: Reg,
        target: Addr,
    },
    /// The way into an outlined body.
    Outlined {
        body: u32,
        link: Link,
    },
}

/// How an outlined body is entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    Jump,
    Call,
    /// A call, with `x30` kept in this register meanwhile.
    Saved(Reg),
}

impl Op {
    #[inline]
    pub fn decode(word: u32, pc: Addr) -> Self {
        let Some(field) = pc_relative(word) else { return Self::Plain(word) };
        let origin = if is_adrp(word) { pc.page() } else { pc };
        Self::Relative { word: word & !(field.mask() as u32), target: origin.offset(field.decode(word.into())) }
    }

    pub fn adr(rd: Reg, target: Addr) -> Self {
        Self::Relative { word: ADR | u32::from(rd.0), target }
    }

    pub fn offset(word: u32, target: Addr) -> Self {
        Self::Offset { word: word & !(SCALED12[0].mask() as u32), target }
    }

    /// An instruction with the same flow and effects on registers.
    #[inline]
    pub fn word(self) -> u32 {
        match self {
            Self::Gone => NOP,
            Self::Plain(word) | Self::Relative { word, .. } | Self::Offset { word, .. } => word,
            Self::Far { rd, .. } => ADR | u32::from(rd.0),
            Self::Outlined { link: Link::Jump, .. } => B,
            Self::Outlined { .. } => BL,
        }
    }

    /// The bytes that it takes.
    #[inline]
    pub fn size(self) -> u64 {
        match self {
            Self::Gone => 0,
            Self::Far { .. } => 8,
            Self::Outlined { link: Link::Saved(_), .. } => 12,
            _ => 4,
        }
    }

    /// Where it goes, if it is a direct branch that does not return.
    #[inline]
    pub fn jump_target(self) -> Option<Addr> {
        match self {
            Self::Relative { word, target } if matches!(Flow::of(word), Flow::Jump(_) | Flow::Branch(_)) => {
                Some(target)
            }
            _ => None,
        }
    }

    /// Its register and target, if it is an `adr`.
    #[inline]
    pub fn as_adr(self) -> Option<(Reg, Addr)> {
        match self {
            Self::Relative { word, target } if word & !31 == ADR => Some((Reg::at(word, 0), target)),
            _ => None,
        }
    }
}

#[inline]
pub fn is_adrp(word: u32) -> bool {
    Insn::is_adr_or_adrp(word) && word >> 31 == 1
}

/// The field in which an `add`, load or store takes a page offset.
pub fn offset_field(word: u32) -> &'static Field {
    match Insn::decode(word, Addr(0)) {
        Insn::Access { op, .. } => &SCALED12[op.scale()],
        _ if word & 0xffc0_0000 == 0xf980_0000 => &SCALED12[3], // prfm
        _ => &SCALED12[0],
    }
}

/// The address of each word in a range.
#[inline]
pub fn addresses(range: &Range<Addr>) -> impl DoubleEndedIterator<Item = Addr> + use<> {
    let start = range.start;
    (0..(range.end - start) as u64 / 4).map(move |index| start + 4 * index)
}

pub struct Code<'a> {
    start: Addr,
    words: &'a [[u8; 4]],
    /// For each word: 0 if it is as the image has it, or else one more than its index in `replaced`.
    slots: Vec<u32>,
    replaced: Vec<Op>,
}

impl<'a> Code<'a> {
    pub fn new(section: &Section<'a>) -> Self {
        Self::from_bytes(section.addr, section.data)
    }

    pub fn from_bytes(start: Addr, bytes: &'a [u8]) -> Self {
        let words = bytes.as_chunks().0;
        Self { start, words, slots: vec![0; words.len()], replaced: vec![Op::Gone] }
    }

    pub fn range(&self) -> Range<Addr> {
        self.start..self.start + 4 * self.words.len() as u64
    }

    #[inline]
    fn index(&self, at: Addr) -> usize {
        (at - self.start) as usize / 4
    }

    /// The word that the input has.
    #[inline]
    pub fn word(&self, at: Addr) -> u32 {
        u32::from_le_bytes(self.words[self.index(at)])
    }

    /// The operation that a pass has put at an address, if any has.
    #[inline]
    pub fn replacement(&self, at: Addr) -> Option<Op> {
        self.slots[self.index(at)].checked_sub(1).map(|index| self.replaced[index as usize])
    }

    #[inline]
    pub fn op(&self, at: Addr) -> Op {
        self.replacement(at).unwrap_or_else(|| Op::decode(self.word(at), at))
    }

    /// The operations of a range that are not gone.
    #[inline]
    pub fn ops(&self, range: &Range<Addr>) -> impl Iterator<Item = (Addr, Op)> {
        addresses(range).map(|at| (at, self.op(at))).filter(|(_, op)| *op != Op::Gone)
    }

    /// The operations of a range that do not take four bytes, with what they take.
    pub fn resized(&self, range: &Range<Addr>) -> impl Iterator<Item = (Addr, u64)> {
        addresses(range).filter_map(|at| Some((at, self.replacement(at)?.size()))).filter(|&(_, size)| size != 4)
    }

    /// The bytes that a range takes now.
    pub fn size(&self, range: &Range<Addr>) -> u64 {
        self.resized(range).fold((range.end - range.start) as u64, |total, (_, size)| total + size - 4)
    }

    pub fn set(&mut self, at: Addr, op: Op) {
        if op != Op::Gone {
            self.replaced.push(op);
        }
        let index = self.index(at);
        self.slots[index] = if op == Op::Gone { 1 } else { self.replaced.len() as u32 };
    }
}

/// The items of a list, sorted by address, that lie in a range.
pub fn within<'a, T>(items: &'a [T], range: &Range<Addr>, place: impl Fn(&T) -> Addr) -> &'a [T] {
    let rest = &items[items.partition_point(|item| place(item) < range.start)..];
    &rest[..rest.iter().take_while(|item| place(item) < range.end).count()]
}
