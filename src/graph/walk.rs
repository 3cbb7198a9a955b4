//! Walks that follow one register through a function, backwards or forwards.

use std::cell::Cell;
use std::ops::ControlFlow;

use foldhash::HashSet;
use smallvec::SmallVec;

use super::Graph;
use crate::arm64::{Effects, Flow, Reg, ignores_register};
use crate::read::Pos;

/// A walk took all the steps that it was allowed, so it has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfFuel;

/// What a walk does after an instruction.
pub enum Step<T> {
    Continue,
    /// This path ends; others go on.
    Prune,
    /// The whole walk ends with an answer.
    Stop(T),
}

/// The paths that a walk has yet to take.
type Pending = SmallVec<[Pos; 16]>;

/// The joins that a walk has passed. Most walks pass few, which need no hashing or allocation.
#[derive(Default)]
pub struct Seen {
    few: [u64; 8],
    count: usize,
    /// Every key, once `few` is full.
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
        if self.count == self.few.len() {
            return self.insert_among_many(key);
        }
        let is_new = !self.few[..self.count].contains(&key);
        self.few[self.count] = key;
        self.count += usize::from(is_new);
        is_new
    }

    fn insert_among_many(&mut self, key: u64) -> bool {
        let many = self.many.get_or_insert_with(|| HashSet::with_capacity_and_hasher(100, Default::default()));
        if many.is_empty() {
            many.extend(self.few);
        }
        many.insert(key)
    }
}

impl Graph<'_> {
    /// Walks backwards from each of `ends` along every path, and calls `visit` on each instruction.
    /// Instructions that plainly ignore `reg` may be skipped. Each step uses one unit of `fuel`.
    ///
    /// `arrive` is called at each instruction, including the ends, before the walk goes back from it.
    #[inline]
    pub fn walk_back<T>(
        &self,
        reg: Reg,
        ends: impl IntoIterator<Item = Pos>,
        fuel: &Cell<usize>,
        mut arrive: impl FnMut(Pos) -> ControlFlow<T>,
        mut visit: impl FnMut(Pos) -> Step<T>,
    ) -> Result<Option<T>, OutOfFuel> {
        let spend = || fuel.get().checked_sub(1).map(|left| fuel.set(left)).ok_or(OutOfFuel);
        let (mut seen, mut pending) = (Seen::default(), Pending::new());
        for mut pos in ends {
            'paths: loop {
                if let ControlFlow::Break(answer) = arrive(pos) {
                    return Ok(Some(answer));
                }
                let is_join = self.is_join(pos);
                if !is_join && pos > self.range.start && ignores_register(self.word(pos - 1), reg) {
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

    /// Walks forwards from `def` until `reg` is overwritten, and calls `visit` on each instruction of this
    /// function that it reaches. Instructions that plainly ignore `reg` may be skipped. The walk steps over
    /// calls and does not follow a `br`. Each step uses one unit of `fuel`.
    #[inline]
    pub fn walk_forward<T>(
        &self,
        def: Pos,
        reg: Reg,
        fuel: &mut usize,
        mut visit: impl FnMut(Pos, Effects) -> Step<T>,
    ) -> Result<Option<T>, OutOfFuel> {
        let (mut seen, mut pending) = (Seen::default(), Pending::new());
        let mut next = Some(def + 1);
        while let Some(pos) = next.take().or_else(|| pending.pop()) {
            *fuel = fuel.checked_sub(1).ok_or(OutOfFuel)?;
            if pos >= self.range.end || self.is_join(pos) && !seen.insert(pos as u64) {
                continue;
            }
            let word = self.word(pos);
            if ignores_register(word, reg) {
                next = Some(pos + 1);
                continue;
            }
            let effects = Effects::of(word);
            match visit(pos, effects) {
                Step::Continue if !effects.writes.contains(reg) => {
                    let flow = Flow::of(word);
                    self.branch_target(pos, flow).into_iter().for_each(|target| pending.push(target));
                    next = flow.falls_through().then_some(pos + 1);
                }
                Step::Continue | Step::Prune => {}
                Step::Stop(answer) => return Ok(Some(answer)),
            }
        }
        Ok(None)
    }
}
