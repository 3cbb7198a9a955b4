//! One function, as it stands while it is being rewritten, with walks over its direct flow.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::ops::{ControlFlow, Range};

use foldhash::HashSet;

use super::Reason;
use super::marks::Marks;
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, Reg, is_bystander};
use crate::read::{Code, Pos};

pub struct Body<'a> {
    pub range: Range<Pos>,
    addr: Addr,
    words: Cow<'a, [[u8; 4]]>,
    code: &'a Code<'a>,
    joins: &'a Marks,
    /// For each block of 64 positions, the words that are or once were [landmarks](is_landmark).
    landmarks: Vec<u64>,
    /// Built on the first walk back to a join: most functions never need it.
    sources: OnceCell<Sources>,
    /// The ends of the straight run that was last found reachable.
    pub(super) reached: Cell<Option<(Pos, Pos)>>,
}

/// The branches within a function, as a linked list for each target. Links count from 1.
struct Sources {
    first: Vec<u32>,
    /// A branch's position, and the next link.
    links: Vec<(u32, u32)>,
}

/// Whether a look back for nearby addresses must stop at `word`: it builds one, or is a call, or
/// may not fall through.
#[inline]
fn is_landmark(word: u32) -> bool {
    Insn::is_adr_or_adrp(word) | Flow::in_branch_group(word) & !Flow::is_conditional(word)
}

/// What a walk does after an instruction.
pub enum Step<T> {
    Continue,
    /// This path ends; others go on.
    Prune,
    /// The whole walk ends with an answer.
    Stop(T),
}

/// The joins that a walk has passed. Most walks pass few, which need no hashing or allocation.
#[derive(Default)]
pub struct Seen {
    few: [u64; 8],
    count: usize,
    many: Option<HashSet<u64>>,
}

impl Seen {
    pub fn clear(&mut self) {
        self.count = 0;
        self.many.iter_mut().for_each(HashSet::clear);
    }

    /// Whether `key` is new.
    #[inline]
    pub fn insert(&mut self, key: u64) -> bool {
        if self.few[..self.count].contains(&key) {
            return false;
        }
        if self.count == self.few.len() {
            return self
                .many
                .get_or_insert_with(|| HashSet::with_capacity_and_hasher(100, Default::default()))
                .insert(key);
        }
        self.few[self.count] = key;
        self.count += 1;
        true
    }
}

impl<'a> Body<'a> {
    pub(super) fn new(code: &'a Code<'a>, joins: &'a Marks, range: Range<Pos>) -> Self {
        let (addr, words) = (code.addr_of(range.start), code.words(range.clone()).into());
        let landmarks = code.test_blocks(range.clone(), is_landmark).collect();
        Self { range, addr, words, code, joins, landmarks, sources: OnceCell::new(), reached: Cell::new(None) }
    }

    /// The present word at any position in code, in this function or not.
    #[inline]
    pub fn word(&self, pos: Pos) -> u32 {
        match self.words.get(pos.wrapping_sub(self.range.start)) {
            Some(word) => u32::from_le_bytes(*word),
            None => self.code.word(pos),
        }
    }

    /// Replaces an instruction that is not a branch by another.
    pub fn set(&mut self, pos: Pos, word: u32) {
        self.words.to_mut()[pos - self.range.start] = word.to_le_bytes();
        self.landmarks[pos / 64 - self.range.start / 64] |= u64::from(is_landmark(word)) << (pos % 64);
    }

    /// The nearest position before `pos` that holds a landmark or is among `entries`, as the function's start
    /// is. It is never below `floor`.
    #[inline]
    pub(super) fn landmark_before(&self, pos: Pos, entries: &Marks, floor: Pos) -> Pos {
        let (mut block, mut wanted) = ((pos - 1) / 64, u64::MAX >> (63 - (pos - 1) % 64));
        loop {
            let found = (self.landmarks[block - self.range.start / 64] | entries.block(block)) & wanted;
            if found != 0 || block * 64 <= floor {
                return floor.max(block * 64 + (found | 1).ilog2() as usize);
            }
            (block, wanted) = (block - 1, u64::MAX);
        }
    }

    /// Whether any word of `range`, as far as it lies in this function, differs from the image's.
    #[inline]
    pub fn is_edited(&self, range: Range<Pos>) -> bool {
        let range = range.start..range.end.min(self.range.end);
        matches!(&self.words, Cow::Owned(words) if words[range.start - self.range.start..][..range.len()] != *self.code.words(range))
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
    fn branch_target(&self, pos: Pos, flow: Flow) -> Option<Pos> {
        let (Flow::Jump(distance) | Flow::Branch(distance)) = flow else { return None };
        Some(pos.wrapping_add_signed(distance as isize / 4)).filter(|to| self.range.contains(to))
    }

    /// The instruction before `pos`, if control can fall from it.
    #[inline]
    pub fn falls_from(&self, pos: Pos) -> Option<Pos> {
        (pos > self.range.start && Flow::of(self.word(pos - 1)).falls_through()).then(|| pos - 1)
    }

    /// The branches of this function that land on `pos`.
    #[inline]
    pub fn branches_to(&self, pos: Pos) -> impl Iterator<Item = Pos> {
        let sources = self.joins.get(pos).then(|| self.sources.get_or_init(|| self.find_sources()));
        let mut link = sources.map_or(0, |sources| sources.first[pos - self.range.start]);
        std::iter::from_fn(move || {
            let (source, next) = sources?.links[link.checked_sub(1)? as usize];
            link = next;
            Some(source as Pos)
        })
    }

    fn find_sources(&self) -> Sources {
        let mut sources = Sources { first: vec![0; self.range.len()], links: Vec::with_capacity(self.range.len() / 4) };
        self.code.for_each(self.range.clone(), Flow::is_direct_branch, |pos, word| {
            if let Some(to) = self.branch_target(pos, Flow::Jump(Flow::distance(word))) {
                let first = &mut sources.first[to - self.range.start];
                sources.links.push((pos as u32, *first));
                *first = sources.links.len() as u32;
            }
        });
        sources
    }

    /// Visits the instructions that can run before any of `ends`, nearest first on each path,
    /// but for some that plainly leave `reg` alone. Each takes `fuel`. `arrive` is asked at each
    /// instruction, the ends too, before the walk goes back from it.
    #[inline]
    pub fn walk_back<T>(
        &self,
        reg: Reg,
        ends: impl IntoIterator<Item = Pos>,
        fuel: &Cell<usize>,
        mut arrive: impl FnMut(Pos) -> ControlFlow<T>,
        mut visit: impl FnMut(Pos) -> Step<T>,
    ) -> Result<Option<T>, Reason> {
        let spend = || fuel.get().checked_sub(1).map(|left| fuel.set(left)).ok_or(Reason::SearchLimit);
        let (mut seen, mut pending) = (Seen::default(), Vec::new());
        for mut pos in ends {
            'paths: loop {
                if let ControlFlow::Break(answer) = arrive(pos) {
                    return Ok(Some(answer));
                }
                let is_join = self.joins.get(pos);
                if !is_join && pos > self.range.start && is_bystander(self.word(pos - 1), reg) {
                    spend()?;
                    pos -= 1;
                    continue;
                }
                let mut next = None;
                if !is_join || seen.insert(pos as u64) {
                    self.branches_to(pos).try_for_each(|source| spend().map(|()| pending.push(source)))?;
                    next = self.falls_from(pos);
                }
                loop {
                    let Some(before) = next.take().or_else(|| pending.pop()) else { break 'paths };
                    spend()?;
                    match visit(before) {
                        Step::Continue => break pos = before,
                        Step::Prune => {}
                        Step::Stop(answer) => return Ok(Some(answer)),
                    }
                }
            }
        }
        Ok(None)
    }

    /// Visits the instructions of this function that the value which `def` puts in `reg` can
    /// reach, but for some that plainly leave it alone. Calls are passed over. Each takes `fuel`.
    #[inline]
    pub fn walk_on<T>(
        &self,
        def: Pos,
        reg: Reg,
        fuel: &mut usize,
        mut visit: impl FnMut(Pos, Effects) -> ControlFlow<T>,
    ) -> Result<Option<T>, Reason> {
        let (mut seen, mut pending) = (Seen::default(), Vec::new());
        let mut next = Some(def + 1);
        while let Some(pos) = next.take().or_else(|| pending.pop()) {
            *fuel = fuel.checked_sub(1).ok_or(Reason::SearchLimit)?;
            if pos >= self.range.end || self.joins.get(pos) && !seen.insert(pos as u64) {
                continue;
            }
            let word = self.word(pos);
            if is_bystander(word, reg) {
                next = Some(pos + 1);
                continue;
            }
            let effects = Effects::of(word);
            if let ControlFlow::Break(answer) = visit(pos, effects) {
                return Ok(Some(answer));
            }
            if !effects.writes.contains(reg) {
                let flow = Flow::of(word);
                pending.extend(self.branch_target(pos, flow));
                next = flow.falls_through().then_some(pos + 1);
            }
        }
        Ok(None)
    }
}
