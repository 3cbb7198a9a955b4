//! Where each old address went, and that the code agrees with that.

use std::ops::Range;

use foldhash::HashMap;
use rayon::prelude::*;

use super::function::{Claim, Fate, Match, Use};
use super::pair::Pair;
use super::{Check, Moved, ensure};
use crate::addr::Addr;

pub struct Correspondence<'a> {
    pub pair: &'a Pair<'a>,
    /// The outlined bodies.
    pub bodies: Range<Addr>,
    /// The code of each old function. One that is gone has none if nothing refers to it.
    pub functions: Vec<Option<Match>>,
    /// The address of each old function that still has one. No two are the same.
    pub own: Vec<Option<Addr>>,
}

impl Correspondence<'_> {
    pub fn matches(&self) -> impl Iterator<Item = &Match> {
        self.functions.iter().flatten()
    }

    /// The new form of an address that may be compared or added to.
    pub fn address(&self, old: Addr) -> Option<Addr> {
        self.pair.layout.forward(old).or_else(|| {
            let (number, offset) = self.pair.function_at(old)?;
            let (own, found) = (self.own[number]?, self.functions[number].as_ref()?);
            (offset == 0 || found.is_whole() && own == found.new.start).then_some(own + offset)
        })
    }

    /// Whether a symbol may have moved so.
    pub fn may_name(&self, old: Addr, new: Addr) -> bool {
        let found = self.pair.function_at(old).and_then(|(number, _)| self.functions[number].as_ref());
        match (self.address(old), found) {
            (Some(expected), _) if found.is_none_or(|found| old < found.old.end) => expected == new,
            (_, Some(found)) if old == found.old.start => found.new.start == new,
            (expected, Some(found)) => expected == Some(new) || (found.new.start..=found.new.end).contains(&new),
            (_, None) => false,
        }
    }

    /// Whether every distance stays in the function that holds an address, if any does.
    pub fn is_whole_at(&self, old: Addr) -> bool {
        self.pair
            .function_at(old)
            .is_none_or(|(number, _)| self.functions[number].as_ref().is_some_and(Match::is_whole))
    }

    /// Checks every reference from one function to another, and what ties functions to their places.
    pub fn check_code(&self) -> Check {
        let starts: Vec<_> = self.functions.iter().map(|found| found.as_ref().map(|found| found.new.start)).collect();
        let check =
            |(number, found): (usize, &Option<Match>)| self.check_function(number, found.as_ref()?, &starts).err();
        let failure = self.functions.par_iter().enumerate().with_min_len(256).find_map_first(check);
        failure.map_or(Ok(()), Err)
    }

    /// `starts` tells where the code of each function is.
    fn check_function(&self, number: usize, found: &Match, starts: &[Option<Addr>]) -> Check {
        let require = |holds, index: u32| {
            ensure(holds, found.old.start + 4 * u64::from(index), "the instruction does not follow its target")
        };
        found.claims.iter().try_for_each(|claim| require(self.holds(claim), claim.index))?;
        for call in &found.calls {
            let new = self.pair.layout.new_text.start + call.new.into();
            require(starts[call.callee as usize].is_some_and(|start| self.pair.lead_alike(new, start)), call.index)?;
        }
        let is_reached = |own| self.pair.lead_alike(own, found.new.start);
        ensure(self.own[number].is_none_or(is_reached), found.old.start, "its address does not lead to its code")?;
        let runs_on = !found.falls_out || self.address(found.old.end) == Some(found.new.end);
        ensure(runs_on, found.old.start, "it no longer runs on into the same code")
    }

    #[inline]
    fn holds(&self, &Claim { kind, old, new, .. }: &Claim) -> bool {
        match (kind, self.pair.function_at(old)) {
            (Use::Branch, Some((number, 0))) => {
                self.functions[number].as_ref().is_some_and(|found| self.pair.lead_alike(new, found.new.start))
            }
            (Use::Branch | Use::Address | Use::Distance, _) => self.address(old) == Some(new),
            (Use::Page, _) => self.address(old).map(Addr::page) == Some(new),
            (Use::PageOffset, _) => self.address(old).is_some_and(|moved| moved - moved.page() == new.0 as i64),
        }
    }

    /// What became of each function of `__text`.
    pub fn summary(&self) -> Vec<Moved> {
        let pairs = || self.functions.iter().zip(&self.own);
        let owners: HashMap<_, _> =
            pairs().filter_map(|(found, own)| Some(((*own)?, found.as_ref()?.old.start))).collect();
        let moved = |(number, (found, &own)): (usize, (&Option<Match>, &Option<Addr>))| {
            let (before, after) = (self.pair.function(number), own.map(|own| own..own + 4));
            let gone = Moved { before, after, folded_into: None, deleted: 0, outlined: Vec::new() };
            match found {
                None => gone,
                Some(found) if own == Some(found.new.start) => describe(found),
                Some(found) => {
                    Moved { before: found.old.clone(), folded_into: owners.get(&found.new.start).copied(), ..gone }
                }
            }
        };
        let in_text = |moved: &Moved| self.pair.layout.old_text.contains(&moved.before.start);
        pairs().enumerate().map(moved).filter(in_text).collect()
    }
}

fn describe(found: &Match) -> Moved {
    let ends = found.runs.iter().skip(1).map(|run| run.index as usize).chain([found.len()]);
    let deleted = found.runs.iter().zip(ends).filter(|(run, _)| run.fate == Fate::Deleted);
    let addr = |index: usize| found.old.start + 4 * index as u64;
    Moved {
        before: found.old.clone(),
        after: Some(found.new.clone()),
        folded_into: None,
        deleted: deleted.map(|(run, end)| end - run.index as usize).sum(),
        outlined: found.sequences.iter().map(|one| addr(one.words.start)..addr(one.words.end)).collect(),
    }
}
