//! Finds the new code of each old function.
//!
//! Symbols, pointers and exports give the first pairs, and each aligned function gives those of its
//! callees. What is left over, which nothing refers to, is found by its place in the order.

use std::collections::hash_map::Entry;
use std::ops::Range;

use foldhash::{HashMap, HashMapExt, HashSet};
use rayon::prelude::*;

use super::align::aligner;
use super::correspondence::Correspondence;
use super::function::{Match, Use};
use super::holders::{Holders, new_referent};
use super::pair::Pair;
use super::{Check, ensure};
use crate::addr::Addr;
use crate::read::function_starts;

/// How many times over the code may be aligned in trials that fail.
const TRIAL_BUDGET: usize = 16;
/// How many unnamed functions in a row may be gone at the start of `__text`.
const MAX_GONE: usize = 32;

struct Search<'a> {
    pair: &'a Pair<'a>,
    bodies: Range<Addr>,
    /// For each old function, where it is to be looked for, where its address says it is, and its code.
    entries: Vec<Option<Addr>>,
    places: Vec<Option<Addr>>,
    matches: Vec<Option<Match>>,
    /// The functions that have an entry and no match yet.
    pending: Vec<usize>,
    budget: usize,
}

pub fn pair_functions<'a>(pair: &'a Pair<'a>, holders: &Holders) -> Check<Correspondence<'a>> {
    let (count, text) = (pair.old.function_count(), &pair.layout.new_text);
    let mut search = Search {
        pair,
        bodies: text.start..text.start,
        entries: vec![None; count],
        places: vec![None; count],
        matches: std::iter::repeat_with(|| None).take(count).collect(),
        pending: Vec::new(),
        budget: TRIAL_BUDGET * pair.old.end(),
    };
    search.seed(holders);
    let mut starts = function_starts(pair.after)?;
    starts.retain(|start| text.contains(start));
    starts.iter_mut().for_each(|start| start.0 &= !3);
    starts.dedup();
    if let Some(start) = holders.symbols.outlined {
        ensure(start == text.start, None, "the outlined bodies do not start __text")?;
        search.bodies.end = search.end_of_bodies(&starts, 1);
    } else if holders.symbols.is_stripped {
        search.bodies.end = search.end_of_bodies(&starts, 0);
    }
    search.spread()?;
    let own = search.place_in_order(&starts[starts.partition_point(|&start| start < search.bodies.end)..])?;
    Ok(Correspondence { pair, bodies: search.bodies, functions: search.matches, own })
}

impl Search<'_> {
    /// The numbers of the functions in `__text`.
    fn in_text(&self) -> Range<usize> {
        let text = &self.pair.layout.old_text;
        let number = |addr| self.pair.function_at(addr).map(|(number, _)| number);
        number(text.start).zip(number(text.end.offset(-4))).map_or(0..0, |(first, last)| first..last + 1)
    }

    fn seed(&mut self, holders: &Holders) {
        let (pair, layout) = (self.pair, &self.pair.layout);
        let in_text = |old: &Addr| layout.old_text.contains(old);
        let starts_function = |old| pair.function_at(old).is_some_and(|(_, offset)| offset == 0);
        let symbols = holders.symbols.addresses.iter().filter(|(old, _)| in_text(old) && starts_function(*old));
        symbols.for_each(|&(old, new)| self.suggest(old, new, false));
        for held in holders.pointers.iter().chain(&holders.entries) {
            self.suggest(held.old, held.new, true);
        }
        for difference in holders.differences.iter().filter(|difference| in_text(&difference.referent)) {
            let new = new_referent(difference, [pair.before, pair.after], |old| layout.forward(old));
            new.into_iter().for_each(|new| self.suggest(difference.referent, new, true));
        }
        for pos in pair
            .old
            .sections()
            .flat_map(|section| pair.old.function_of(section.start)..=pair.old.function_of(section.end - 1))
        {
            let start = pair.function(pos).start;
            layout.forward(start).into_iter().for_each(|new| self.suggest(start, new, true));
        }
    }

    /// Notes that an old address seems to have become a new one. `is_taken` if no other would do.
    #[inline]
    fn suggest(&mut self, old: Addr, new: Addr, is_taken: bool) {
        if let Some((number, offset)) = self.pair.function_at(old) {
            self.suggest_start(number, new.offset(-(offset as i64)), is_taken && offset == 0);
        }
    }

    #[inline]
    fn suggest_start(&mut self, number: usize, start: Addr, is_taken: bool) {
        if is_taken {
            self.places[number].get_or_insert(start);
        }
        if self.entries[number].is_none() {
            self.entries[number] = Some(start);
            self.pending.push(number);
        }
    }

    fn is_news(&self, &(number, _, is_taken): &(usize, Addr, bool)) -> bool {
        self.entries[number].is_none() || is_taken && self.places[number].is_none()
    }

    fn adopt(&mut self, number: usize, found: Match) {
        referents(self.pair, &found).for_each(|(number, start, is_taken)| self.suggest_start(number, start, is_taken));
        self.matches[number] = Some(found);
    }

    /// The bodies end at the first function, which may come before any that is known yet.
    fn end_of_bodies(&self, starts: &[Addr], fewest_bodies: usize) -> Addr {
        let (text, numbers) = (&self.pair.layout.new_text, self.in_text());
        let known = numbers.clone().filter_map(|number| Some((self.entries[number]?, std::cmp::Reverse(number)))).min();
        let (limit, first_known) = known.map_or((text.end, numbers.end), |(entry, number)| (entry, number.0));
        let unknown: Vec<_> = (numbers.start..first_known).filter(|&number| self.entries[number].is_none()).collect();
        let earlier = &starts[..starts.partition_point(|&start| start < limit)];
        let begins_functions = |&first: &usize| {
            let (bodies, mut rest) = (text.start..earlier[first], unknown.iter());
            let mut align = aligner(self.pair);
            let mut fits = |start| rest.by_ref().take(MAX_GONE).any(|&one| align(&bodies, one, start).is_ok());
            earlier[first..].iter().take(MAX_GONE).all(|&start| fits(start))
        };
        let first =
            (earlier.len().saturating_sub(unknown.len()).max(fewest_bodies)..earlier.len()).find(begins_functions);
        first.map_or(limit, |first| earlier[first]).clamp(text.start, text.end)
    }

    /// Aligns every function that has an entry, and so finds the entries of more.
    fn spread(&mut self) -> Check {
        while !self.pending.is_empty() {
            let mut round = std::mem::take(&mut self.pending);
            round.sort_unstable();
            // Most of what a function refers to is known, and is sifted out on all threads.
            let found = round.par_iter().with_min_len(16).map_init(
                || aligner(self.pair),
                |align, &number| -> Check<_> {
                    let entry = self.entries[number].expect("a pending function has an entry");
                    let found = align(&self.bodies, number, entry)?;
                    let news: Vec<_> = referents(self.pair, &found).filter(|referent| self.is_news(referent)).collect();
                    Ok((found, news))
                },
            );
            for (&number, found) in round.iter().zip(found.collect::<Vec<_>>()) {
                let (found, news) = found?;
                news.into_iter().for_each(|(number, start, is_taken)| self.suggest_start(number, start, is_taken));
                self.matches[number] = Some(found);
            }
        }
        Ok(())
    }

    /// Gives each new start to the old function whose place it is. Both keep their order.
    fn place_in_order(&mut self, mut starts: &[Addr]) -> Check<Vec<Option<Addr>>> {
        let (reserved, used): (HashSet<Addr>, HashSet<Addr>) = rayon::join(
            || self.places.iter().flatten().copied().collect(),
            || self.matches.iter().flatten().flat_map(|one| [one.entry, one.new.start]).collect(),
        );
        let mut own = self.places.clone();
        for number in self.in_text() {
            let next = starts.first().copied();
            let is_own = match (self.places[number], &self.matches[number], next) {
                (Some(place), ..) => {
                    let at = self.pair.function(number).start;
                    ensure(next == Some(place), at, "its address is taken, and it has no place of its own in order")?;
                    true
                }
                (_, _, None) => false,
                (_, _, Some(next)) if reserved.contains(&next) => false,
                (_, Some(found), Some(next)) if found.entry == next || found.new.start == next => true,
                (_, Some(found), Some(next)) => {
                    !used.contains(&next)
                        && self.pair.lead_alike(next, found.new.start)
                        && !self.is_next_unpaired(number)
                }
                (_, None, Some(next)) => self.try_out(number, next).is_some(),
            };
            own[number] = next.filter(|_| is_own);
            starts = &starts[usize::from(is_own)..];
        }
        ensure(starts.is_empty(), None, "__text has a function that stands for none of the original")?;
        Ok(own)
    }

    /// The thunk of a function that nothing refers to may look like that of the one before it.
    fn is_next_unpaired(&self, number: usize) -> bool {
        self.in_text().contains(&(number + 1)) && self.matches[number + 1].is_none()
    }

    /// Matches a function that nothing refers to with `entry`, if all that it refers to then matches too.
    fn try_out(&mut self, number: usize, entry: Addr) -> Option<()> {
        let (mut trial, mut pending) = (HashMap::<usize, Match>::new(), vec![(number, entry)]);
        while let Some((number, entry)) = pending.pop() {
            let found = match (&self.matches[number], trial.entry(number)) {
                (Some(found), _) => found,
                (_, Entry::Occupied(found)) => found.into_mut(),
                (_, Entry::Vacant(vacant)) => {
                    self.budget = self.budget.checked_sub(self.pair.old.function(number).len())?;
                    let found = vacant.insert(aligner(self.pair)(&self.bodies, number, entry).ok()?);
                    pending.extend(referents(self.pair, found).map(|(number, start, _)| (number, start)));
                    found
                }
            };
            self.pair.lead_alike(entry, found.new.start).then_some(())?;
        }
        let mut trial: Vec<_> = trial.into_iter().collect();
        trial.sort_by_key(|(number, _)| *number);
        trial.iter().for_each(|(number, found)| self.entries[*number] = Some(found.entry));
        trial.into_iter().for_each(|(number, found)| self.adopt(number, found));
        Some(())
    }
}

/// Each function that a match refers to, where that seems to start now, and whether its address is taken.
fn referents(pair: &Pair<'_>, found: &Match) -> impl Iterator<Item = (usize, Addr, bool)> {
    let called =
        found.calls.iter().map(|call| (call.callee as usize, pair.layout.new_text.start + call.new.into(), false));
    let exact = found.claims.iter().filter(|claim| matches!(claim.kind, Use::Branch | Use::Address));
    called.chain(exact.filter_map(|claim| {
        let (number, offset) = pair.function_at(claim.old)?;
        Some((number, claim.new.offset(-(offset as i64)), claim.kind == Use::Address && offset == 0))
    }))
}
