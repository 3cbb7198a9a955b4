//! The control flow of one function, and the searches over it that `optimize` and `shrink` share.
//!
//! A [`Graph`] has no basic blocks. Its nodes are the instructions themselves, and a walk decodes each
//! one's successors when it gets there. Only the edges into each instruction are stored, and they are built
//! on first use. The verifier has its own control flow, and uses nothing here.

pub mod dispatch;
pub mod liveness;
mod marks;
#[cfg(test)]
mod tests;
mod walk;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::ops::Range;

pub use self::marks::{Marks, Sites};
pub use self::walk::{Seen, Step};
use crate::addr::Addr;
use crate::arm64::{Family, Flow, Insn};
use crate::read::{Code, Pos, Sieve};

pub struct Graph<'a> {
    pub range: Range<Pos>,
    addr: Addr,
    /// The function's words as they are now.
    words: Cow<'a, [[u8; 4]]>,
    /// The input's words, indexed by position. They cover other functions too.
    original: &'a [[u8; 4]],
    /// The targets of branches within functions, if the whole image was scanned for them.
    joins: Option<&'a Marks>,
    /// The branches to each word. They are found on first use, and with `joins` most functions never need them.
    sources: OnceCell<Sources>,
}

/// The branches within a function, as a linked list for each target. Links count from 1.
struct Sources {
    /// For each word, the link to the last branch that goes there.
    first: Vec<u32>,
    /// A branch's position, and the next link.
    links: Vec<(u32, u32)>,
}

impl Sources {
    /// Adds an edge to the word `index` places from the function's start.
    #[inline]
    fn add(&mut self, from: Pos, index: usize) {
        let next = std::mem::replace(&mut self.first[index], self.links.len() as u32 + 1);
        self.links.push((from as u32, next));
    }

    /// Whether the last edge to that word comes from `from`.
    fn repeats(&self, from: Pos, index: usize) -> bool {
        self.first[index].checked_sub(1).is_some_and(|link| self.links[link as usize].0 == from as u32)
    }
}

impl<'a> Graph<'a> {
    /// The function that takes `range` of `words`, and starts at `addr`.
    #[inline]
    pub fn new(words: &'a [[u8; 4]], range: Range<Pos>, addr: Addr) -> Self {
        Self { words: words[range.clone()].into(), range, addr, original: words, joins: None, sources: OnceCell::new() }
    }

    /// A function of an image whose `joins` are known.
    #[inline]
    pub fn in_image(code: &Code<'a>, joins: &'a Marks, range: Range<Pos>) -> Self {
        let addr = code.addr_of(range.start);
        Self { joins: Some(joins), ..Self::new(code.words(0..code.end()), range, addr) }
    }

    /// Adds the edges from the `br` at `branch` to the cases of its table, which lie in the function.
    pub fn add_cases(&mut self, branch: Addr, cases: &[Addr]) {
        let mut sources = self.sources.take().unwrap_or_else(|| self.find_sources());
        for index in cases.iter().map(|&case| self.pos(case) - self.range.start) {
            if !sources.repeats(self.pos(branch), index) {
                sources.add(self.pos(branch), index);
            }
        }
        (self.sources, self.joins) = (sources.into(), None);
    }

    /// The current word at `pos`, which may be in another function.
    #[inline]
    pub fn word(&self, pos: Pos) -> u32 {
        u32::from_le_bytes(*self.words.get(pos.wrapping_sub(self.range.start)).unwrap_or_else(|| &self.original[pos]))
    }

    /// Replaces the instruction at `pos`. Neither the old nor the new instruction may be a branch.
    pub fn set(&mut self, pos: Pos, word: u32) {
        self.words.to_mut()[pos - self.range.start] = word.to_le_bytes();
    }

    /// The position of an address in the function.
    #[inline]
    pub fn pos(&self, addr: Addr) -> Pos {
        self.range.start + (addr - self.addr) as usize / 4
    }

    /// Whether any word of `range`, as far as it lies in this function, differs from the image's.
    #[inline]
    pub fn is_edited(&self, range: Range<Pos>) -> bool {
        let range = range.start..range.end.min(self.range.end);
        let Cow::Owned(words) = &self.words else { return false };
        words[range.start - self.range.start..][..range.len()] != self.original[range]
    }

    #[inline]
    pub fn addr(&self, pos: Pos) -> Addr {
        self.addr + (pos - self.range.start) as u64 * 4
    }

    #[inline]
    pub fn insn(&self, pos: Pos) -> Insn {
        Insn::decode(self.word(pos), self.addr(pos))
    }

    /// Where the branch at `pos` lands, if in this function.
    #[inline]
    pub fn branch_target(&self, pos: Pos, flow: Flow) -> Option<Pos> {
        let (Flow::Jump(distance) | Flow::Branch(distance)) = flow else { return None };
        Some(pos.wrapping_add_signed(distance as isize / 4)).filter(|to| self.range.contains(to))
    }

    /// The instruction before `pos`, if control can fall from it.
    #[inline]
    pub fn falls_from(&self, pos: Pos) -> Option<Pos> {
        (pos > self.range.start && Flow::of(self.word(pos - 1)).falls_through()).then(|| pos - 1)
    }

    /// The branches in this function that land on `pos`, including each `br` given to [`Graph::add_cases`].
    #[inline]
    pub fn branches_to(&self, pos: Pos) -> impl Iterator<Item = Pos> {
        let sources = self.is_join(pos).then(|| self.sources());
        let mut link = sources.map_or(0, |sources| sources.first[pos - self.range.start]);
        std::iter::from_fn(move || {
            let (source, next) = sources?.links[link.checked_sub(1)? as usize];
            link = next;
            Some(source as Pos)
        })
    }

    /// The instructions that can run just before `pos`, landing pads aside.
    #[inline]
    pub fn predecessors(&self, pos: Pos) -> impl Iterator<Item = Pos> {
        self.branches_to(pos).chain(self.falls_from(pos))
    }

    /// Whether control can reach `pos` from within the function other than by falling to it.
    #[inline]
    pub fn is_join(&self, pos: Pos) -> bool {
        match self.joins {
            Some(joins) => joins.get(pos),
            None => self.sources().first[pos - self.range.start] != 0,
        }
    }

    #[inline]
    fn sources(&self) -> &Sources {
        self.sources.get_or_init(|| self.find_sources())
    }

    fn find_sources(&self) -> Sources {
        let (mut sieve, mut branches) = (Sieve::default(), Vec::with_capacity(self.range.len() / 2));
        sieve.load(&self.words, self.range.start);
        sieve.select(Family::DIRECT_BRANCH, &mut branches);
        let mut sources = Sources { first: vec![0; self.range.len()], links: Vec::with_capacity(branches.len()) };
        for pos in branches.into_iter().map(|pos| pos as Pos) {
            if let Some(to) = self.branch_target(pos, Flow::Jump(Flow::distance(self.word(pos)))) {
                sources.add(pos, to - self.range.start);
            }
        }
        sources
    }
}
