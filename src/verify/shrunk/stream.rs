//! A new function's instructions, with its outlined bodies read in place of the branches to them.

use std::ops::Range;

use super::outlined::may_outline;
use super::pair::Pair;
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, LINK_STASH, RET, Reg, RegSet};

/// A body may continue in another through a `b`. This limit only ends a chain that loops.
const MAX_JUMPS: usize = 8;

/// How a body is entered.
#[derive(Clone, Copy, PartialEq)]
pub enum Linkage {
    Jump,
    Call,
    /// A call, with `x30` kept in this register meanwhile.
    Saved(Reg),
    /// A call of a prologue, which finds `x30` in [`LINK_STASH`].
    Stashed,
}

impl Linkage {
    /// How the words at `pc` would enter a body, and the address of that body.
    pub fn at(words: &[[u8; 4]], pc: Addr) -> Option<(Self, Addr)> {
        let word = |index: usize| words.get(index).map(|&word| u32::from_le_bytes(word));
        match (Flow::of(word(0)?), Insn::decode(word(0)?, pc)) {
            (Flow::Jump(distance), _) => Some((Self::Jump, pc.offset(distance))),
            (Flow::Call(distance), _) => Some((Self::Call, pc.offset(distance))),
            (_, Insn::Move { rd: LINK_STASH, rm: Reg::LR }) => {
                let Flow::Call(distance) = Flow::of(word(1)?) else { return None };
                Some((Self::Stashed, pc.offset(4 + distance)))
            }
            (_, Insn::Move { rd, rm: Reg::LR }) if rd.0 < 16 => {
                let Flow::Call(distance) = Flow::of(word(1)?) else { return None };
                let restores = Insn::decode(word(2)?, pc) == Insn::Move { rd: Reg::LR, rm: rd };
                restores.then_some((Self::Saved(rd), pc.offset(4 + distance)))
            }
            _ => None,
        }
    }

    /// The number of words that a site takes to enter a body in this way.
    pub fn len(self) -> usize {
        match self {
            Self::Jump | Self::Call => 1,
            Self::Stashed => 2,
            Self::Saved(_) => 3,
        }
    }
}

/// Old words that now run in an outlined body.
#[derive(Clone)]
pub struct Sequence {
    pub words: Range<usize>,
    pub link: Linkage,
    pub body: Addr,
    /// Whether the body's own `ret` can be reached, so that `x30` is not as the original leaves it.
    pub returns: bool,
}

/// A branch inside a function. `from` and `to` are indices of old words, and `new` is the new branch's target.
#[derive(Clone, Copy)]
pub struct Jump {
    pub from: usize,
    pub to: usize,
    pub new: Addr,
}

/// A cursor in the new code. A sequence is *open* from the branch to its body until the body ends.
pub struct Stream<'a> {
    bodies: &'a Range<Addr>,
    body_words: &'a [[u8; 4]],
    /// The function's words from `outer` on.
    rest: &'a [[u8; 4]],
    /// The address of the next word in the function itself, or of the open sequence's site.
    pub outer: Addr,
    /// How the body that is being read was entered. `None` while the function itself is read.
    open: Option<Linkage>,
    /// The address of the next word in the open body.
    inner: Addr,
    /// The old word and body address of each instruction of the open sequence.
    steps: Vec<(usize, Addr)>,
    /// The conditional branches of the open sequence.
    skips: Vec<Jump>,
    /// The registers that the open sequence reads or changes.
    named: RegSet,
    pub sequences: Vec<Sequence>,
    /// The branches whose targets are not in a body.
    pub jumps: Vec<Jump>,
}

impl<'a> Stream<'a> {
    /// `None` unless `start` is in the new code.
    pub fn new(pair: &'a Pair<'a>, bodies: &'a Range<Addr>, start: Addr) -> Option<Self> {
        let pos = pair.new.pos_of(start).filter(|_| start.0.is_multiple_of(4))?;
        let (first, end) = (pair.new.pos_of(bodies.start).unwrap_or(0), pair.new.section_of(pos)?.end);
        (!bodies.contains(&start)).then(|| Self {
            bodies,
            body_words: pair.new.words(first..first + (bodies.end - bodies.start) as usize / 4),
            rest: pair.new.words(pos..end),
            outer: start,
            open: None,
            inner: start,
            steps: Vec::new(),
            skips: Vec::new(),
            named: RegSet::NONE,
            sequences: Vec::new(),
            jumps: Vec::new(),
        })
    }

    #[inline]
    pub fn link(&self) -> Option<Linkage> {
        self.open
    }

    #[inline]
    pub fn pc(&self) -> Addr {
        if self.open.is_some() { self.inner } else { self.outer }
    }

    /// The words of the function itself that are still to come.
    #[inline]
    pub fn rest(&self) -> &'a [[u8; 4]] {
        self.rest
    }

    /// The next word, or the one `ahead` words after it.
    #[inline]
    pub fn peek(&self, ahead: usize) -> Option<u32> {
        match self.open {
            None => self.rest.get(ahead).map(|&word| u32::from_le_bytes(word)),
            Some(_) => self.body_word(self.inner + 4 * ahead as u64),
        }
    }

    #[inline]
    fn body_word(&self, at: Addr) -> Option<u32> {
        self.body_words.get((at - self.bodies.start) as usize / 4).map(|&word| u32::from_le_bytes(word))
    }

    #[inline]
    pub fn skip(&mut self, count: usize) {
        (self.rest, self.outer) = (&self.rest[count..], self.outer + 4 * count as u64);
    }

    /// Opens the sequence that the next words lead into. `None` if they do not enter a body.
    pub fn enter(&mut self) -> Option<()> {
        let (link, body) = Linkage::at(self.rest, self.outer).filter(|(_, body)| self.bodies.contains(body))?;
        (self.open, self.inner, self.named) = (Some(link), self.through_jumps(body), RegSet::NONE);
        Some(())
    }

    #[inline]
    fn through_jumps(&self, mut at: Addr) -> Addr {
        for _ in 0..MAX_JUMPS {
            match self.body_word(at).filter(|&word| Flow::is_jump(word)).map(|jump| at.offset(Flow::distance(jump))) {
                Some(target) if self.bodies.contains(&target) => at = target,
                _ => break,
            }
        }
        at
    }

    /// Notes that the next word is a branch within the function.
    #[inline]
    pub fn note_jump(&mut self, jump: Jump, conditional: bool) {
        if self.open.is_some() && conditional { self.skips.push(jump) } else { self.jumps.push(jump) }
    }

    /// Moves past `count` new words. They stand for the word `old`, which the original has at `index` and address `at`.
    #[inline]
    pub fn take(&mut self, count: usize, index: usize, at: Addr, old: u32) -> Check {
        match self.open {
            None => self.skip(count),
            Some(link) => self.take_outlined(link, count, index, at, old)?,
        }
        Ok(())
    }

    fn take_outlined(&mut self, link: Linkage, count: usize, index: usize, at: Addr, old: u32) -> Check {
        let (flow, is_tail) = (Flow::of(old), link == Linkage::Jump);
        let is_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_));
        let ends = is_call || !flow.falls_through();
        let fits = !ends || if is_call { matches!(link, Linkage::Call | Linkage::Stashed) } else { is_tail };
        for ahead in 0..count {
            let named = may_outline(self.peek(ahead).unwrap_or(0), is_tail).filter(|_| fits);
            self.named |= named.ok_or_else(|| wrong(at, "this instruction may not be outlined in this way"))?;
        }
        let is_noted = !matches!(flow, Flow::Branch(_)) || self.skips.last().is_some_and(|skip| skip.from == index);
        ensure(is_noted, at, "an outlined branch leaves its function")?;
        self.steps.push((index, self.inner));
        self.inner = self.through_jumps(self.inner + 4 * count as u64);
        if ends || !is_tail && self.peek(0) == Some(RET) {
            self.close(link, index + 1, !ends)
                .ok_or_else(|| wrong(at, "the outlined sequence that ends here is not the original"))?;
        }
        Ok(())
    }

    /// Ends the open sequence before the old word `end`. `None` if one of its branches goes astray, or if it
    /// names the register that holds `x30`.
    fn close(&mut self, link: Linkage, end: usize, mut returns: bool) -> Option<()> {
        let (first, body) = self.steps[0];
        self.skip(link.len());
        for &skip in &self.skips {
            let target = self.through_jumps(skip.new);
            match self.steps.get(self.steps.partition_point(|step| step.0 < skip.to)) {
                Some(step) if skip.to > skip.from && step.1 == target => {}
                None if link != Linkage::Jump && self.body_word(target) == Some(RET) => {
                    self.jumps.push(Jump { new: self.outer, ..skip });
                    returns = true;
                }
                _ => return None,
            }
        }
        self.sequences.push(Sequence { words: first..end, link, body, returns });
        self.steps.clear();
        self.skips.clear();
        self.open = None;
        (!matches!(link, Linkage::Saved(spare) if self.named.contains(spare))).then_some(())
    }
}
