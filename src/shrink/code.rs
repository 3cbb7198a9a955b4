//! A code section as a list of operations, each at its old address.
//!
//! An [`Op`] says what an instruction means wherever it ends up. Passes replace operations, and
//! nothing has a new address until all of them are done.

use std::ops::Range;

use foldhash::HashMap;

use super::marks::Marks;
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, NOP, Reg, pc_relative};
use crate::read::Section;
use crate::reloc::Field;
use crate::reloc::arm64::{BRANCH26, PAGE21, SCALED12};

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
        let relative = |field: &Field, origin: Addr| Self::Relative {
            word: word & !(field.mask() as u32),
            target: origin.offset(field.decode(word.into())),
        };
        // The two common forms come first, so that their fields are constants.
        if word & 0x7c00_0000 == B {
            relative(&BRANCH26, pc)
        } else if is_adrp(word) {
            relative(&PAGE21, pc.page())
        } else if Flow::is_direct_branch(word) | may_refer_out(word) {
            pc_relative(word).map_or(Self::Plain(word), |field| relative(field, pc))
        } else {
            Self::Plain(word)
        }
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
            Self::Relative { word, target } if Flow::is_direct_branch(word) => Some(target),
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
    /// The words that may refer out of their function or have been replaced.
    references: Marks,
    /// The words whose operations do not take four bytes.
    resized: Marks,
    /// The words that are gone or are in `replacements`.
    replaced: Marks,
    replacements: HashMap<u32, Op>,
}

/// `b`, `bl`, `adr`, `adrp` and literal loads.
#[inline]
fn may_refer_out(word: u32) -> bool {
    (word & 0x7c00_0000 == B) | Insn::is_adr_or_adrp(word) | Insn::is_literal(word)
}

impl<'a> Code<'a> {
    pub fn new(section: &Section<'a>) -> Self {
        let words = section.data.as_chunks().0;
        let (resized, replaced) = (Marks::none(words.len()), Marks::none(words.len()));
        let references = Marks::of(words, may_refer_out);
        Self { start: section.addr, words, references, resized, replaced, replacements: HashMap::default() }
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

    /// The bytes that the input has.
    pub fn bytes(&self, range: &Range<Addr>) -> &'a [u8] {
        self.words[self.index(range.start)..self.index(range.end)].as_flattened()
    }

    #[inline]
    pub fn op(&self, at: Addr) -> Op {
        let index = self.index(at);
        if self.replaced.has(index) {
            self.replacements.get(&(index as u32)).copied().unwrap_or(Op::Gone)
        } else {
            Op::decode(self.word(at), at)
        }
    }

    /// Marks the input's words that pass a test.
    pub fn mark(&self, wanted: impl Fn(u32) -> bool + Sync) -> Marks {
        Marks::of(self.words, wanted)
    }

    #[inline]
    pub fn marked(&self, marks: &Marks, range: &Range<Addr>) -> impl Iterator<Item = Addr> {
        let start = self.start;
        marks.within(self.index(range.start)..self.index(range.end)).map(move |index| start + 4 * index as u64)
    }

    /// The operations of a range but for conditional branches and plain words, where those are as the input has them.
    #[inline]
    pub fn references(&self, range: &Range<Addr>) -> impl Iterator<Item = (Addr, Op)> {
        self.marked(&self.references, range).map(|at| (at, self.op(at)))
    }

    /// The operations of a range that are not gone.
    #[inline]
    pub fn ops(&self, range: &Range<Addr>) -> impl Iterator<Item = (Addr, Op)> {
        addresses(range).map(|at| (at, self.op(at))).filter(|(_, op)| *op != Op::Gone)
    }

    /// The operations of a range that do not take four bytes, with what they take.
    pub fn resized(&self, range: &Range<Addr>) -> impl Iterator<Item = (Addr, u64)> {
        self.marked(&self.resized, range).map(|at| (at, self.op(at).size())).filter(|&(_, size)| size != 4)
    }

    /// The bytes that a range takes now.
    pub fn size(&self, range: &Range<Addr>) -> u64 {
        self.resized(range).fold((range.end - range.start) as u64, |total, (_, size)| total + size - 4)
    }

    pub fn set(&mut self, at: Addr, op: Op) {
        let index = self.index(at);
        if op != Op::Gone {
            self.replacements.insert(index as u32, op);
        } else if self.replaced.has(index) {
            self.replacements.remove(&(index as u32));
        }
        if op.size() != 4 {
            self.resized.set(index);
        }
        self.replaced.set(index);
        self.references.set(index);
    }
}

/// The items of a list, sorted by address, that lie in a range.
pub fn within<'a, T>(items: &'a [T], range: &Range<Addr>, place: impl Fn(&T) -> Addr) -> &'a [T] {
    let rest = &items[items.partition_point(|item| place(item) < range.start)..];
    &rest[..rest.iter().take_while(|item| place(item) < range.end).count()]
}
