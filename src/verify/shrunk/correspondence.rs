//! Reads where the certificate says that each function went, and checks that those places fill the new `__text`.

use std::ops::Range;

use rayon::prelude::*;

use super::function::{Fate, Match};
use super::original::Original;
use super::pair::{Pair, is_padding};
use super::{Check, Moved, ensure, wrong};
use crate::addr::Addr;
use crate::certificate::{self, Certificate};
use crate::error::in_order;
use crate::verify::geometry::Geometry;

/// What the certificate says of one old function.
#[derive(Clone)]
pub struct Place {
    /// The function's words in the original, without padding.
    pub old: Range<Addr>,
    /// The start of the new code that does the function's work.
    pub code: Addr,
    /// The function's address, if it still has one of its own: that of its code, or of a thunk.
    pub own: Option<Addr>,
    /// The old function that this one was folded into.
    pub survivor: Option<Addr>,
    /// Whether every distance inside the function stays.
    pub is_whole: bool,
}

/// The map from old addresses to new ones, as the certificate claims it.
pub struct Correspondence<'a> {
    pub pair: &'a Pair<'a>,
    pub certificate: &'a Certificate,
    /// The place of each old function. It is `None` if the function is gone, and then nothing may refer to the
    /// function.
    pub places: Vec<Option<Place>>,
}

impl<'a> Correspondence<'a> {
    pub fn new(pair: &'a Pair<'a>, certificate: &'a Certificate) -> Check<Self> {
        let bodies = &certificate.bodies;
        let text = &pair.data.new_text;
        let is_inside =
            text.start <= bodies.start && bodies.end <= text.end && (bodies.start.0 | bodies.end.0).is_multiple_of(4);
        ensure(bodies.is_empty() || is_inside, None, "the outlined bodies lie outside __text")?;
        let numbers = (0..pair.old.code.function_count()).into_par_iter().with_min_len(1 << 10);
        Ok(Self { pair, certificate, places: in_order(numbers.map(|number| Place::read(pair, certificate, number)))? })
    }

    /// The place of the function that holds an old address, and the offset into it.
    #[inline]
    pub fn place_at(&self, old: Addr) -> Option<(&Place, u64)> {
        let (number, offset) = self.pair.old.function_at(old)?;
        Some((self.places[number].as_ref()?, offset))
    }

    /// What an old address becomes, where the program may compare it or add to it.
    ///
    /// `None` inside a function that has changed, and for a function that was folded and left no thunk.
    #[inline]
    pub fn address(&self, old: Addr) -> Option<Addr> {
        if !self.pair.data.old_text.contains(&old) {
            return self.pair.data.forward(old);
        }
        let (place, offset) = self.place_at(old)?;
        let own = place.own?;
        (offset == 0 || place.is_whole && own == place.code).then_some(own + offset)
    }

    /// Whether a reference to `old` may now lead to `new`. Only the objects tell the end of one constant
    /// from the start of the next, so without them the reference may follow either.
    #[inline]
    pub fn follows(&self, old: Addr, new: Addr) -> bool {
        let may_be_end =
            || self.pair.takes_data_on_trust() && self.pair.data.forward(old.offset(-1)) == Some(new.offset(-1));
        self.address(old) == Some(new) || may_be_end()
    }

    /// Whether a branch to `old` may now go to `new`.
    #[inline]
    pub fn branch_follows(&self, old: Addr, new: Addr) -> bool {
        match self.place_at(old) {
            Some((place, 0)) => self.pair.are_equivalent_targets(new, place.code),
            _ => self.address(old) == Some(new),
        }
    }

    /// Whether a symbol at `old` may now be at `new`.
    pub fn may_name(&self, old: Addr, new: Addr) -> bool {
        let Some((number, _)) = self.pair.old.function_at(old).filter(|_| self.pair.data.old_text.contains(&old))
        else {
            // The symbols of tables that are written anew are checked with those tables.
            return self.pair.data.forward(old) == Some(new) || self.pair.rewritten_table_at(old).is_some();
        };
        self.places[number].as_ref().is_some_and(|place| match self.address(old) {
            Some(expected) if old < place.old.end => expected == new,
            // A function that was folded and left no thunk gives its symbol to the survivor.
            None if old == place.old.start => new == place.code,
            // A symbol inside an outlined sequence may go anywhere in the site, which has up to three instructions.
            _ if old < place.old.end => {
                self.certificate.translate(old).is_some_and(|site| (site..=site + 12).contains(&new))
            }
            expected => expected == Some(new) || (place.code..=place.code.offset(old - place.old.start)).contains(&new),
        })
    }

    /// Whether every distance stays in the function that holds an address. True if no function holds it.
    pub fn is_whole_at(&self, old: Addr) -> bool {
        self.pair
            .old
            .function_at(old)
            .is_none_or(|(number, _)| self.places[number].as_ref().is_some_and(|place| place.is_whole))
    }

    /// Checks that no two functions share a place unless one is folded, and that all else in `__text` is padding.
    pub fn check_coverage(&self, matches: &[Option<Match>]) -> Check {
        let (text, new) = (&self.pair.data.new_text, &self.pair.new);
        let pairs = self.places.iter().flatten().zip(matches.iter().flatten());
        let own = pairs.filter(|(place, _)| self.pair.data.old_text.contains(&place.old.start)).filter_map(
            |(place, found)| {
                Some(if place.survivor.is_some() { place.own?..place.own? + 4 } else { found.new.clone() })
            },
        );
        let mut ranges: Vec<_> =
            own.chain([self.certificate.bodies.clone()]).filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        let (first, mut done) = (new.pos_of(text.start).unwrap_or(0), text.start);
        let pos = |at: Addr| first + (at - text.start) as usize / 4;
        for range in ranges.into_iter().chain([text.end..text.end]) {
            ensure(
                done <= range.start && range.end <= text.end,
                None,
                "two functions have the same place in the address map",
            )?;
            let is_padding = is_padding(new.words(pos(done)..pos(range.start)));
            ensure(is_padding, None, "__text has code that stands for none of the original")?;
            done = range.end;
        }
        Ok(())
    }

    /// What became of each function of `__text`.
    pub fn summary(&self, matches: &[Option<Match>]) -> Vec<Moved> {
        let moved = |(number, (place, found)): (usize, (&Option<Place>, &Option<Match>))| {
            let gone = Moved {
                before: self.pair.old.function(number),
                after: None,
                folded_into: None,
                deleted: 0,
                outlined: Vec::new(),
            };
            match place.as_ref().zip(found.as_ref()) {
                None => gone,
                Some((Place { old, own, survivor: folded_into @ Some(_), .. }, _)) => {
                    Moved { before: old.clone(), after: own.map(|own| own..own + 4), folded_into: *folded_into, ..gone }
                }
                Some((_, found)) => describe(found),
            }
        };
        let in_text = |moved: &Moved| self.pair.data.old_text.contains(&moved.before.start);
        self.places.iter().zip(matches).enumerate().map(moved).filter(in_text).collect()
    }
}

impl Place {
    fn read(pair: &Pair<'_>, certificate: &Certificate, number: usize) -> Check<Option<Self>> {
        let Some(original) = Original::new(&pair.old, number, &[]) else { return Ok(None) };
        let (old, start) = (original.range(), original.start);
        if !pair.data.old_text.contains(&start) {
            let code = pair.data.forward(start).ok_or(wrong(start, "the address map leaves out this code"))?;
            return Ok(Some(Self { old, code, own: Some(code), survivor: None, is_whole: true }));
        }
        let Some(row) = certificate.row_at(start) else { return Ok(None) };
        let certificate::Fate::Folded { survivor } = row.fate else {
            let code = certificate.translate(start).unwrap_or_default();
            let is_whole = row.fate == certificate::Fate::Kept && old.end <= row.range().end;
            return Ok(Some(Self { old, code, own: Some(code), survivor: None, is_whole }));
        };
        let stands =
            certificate.row_at(survivor).is_some_and(|row| !matches!(row.fate, certificate::Fate::Folded { .. }));
        let is_function = pair.data.old_text.contains(&survivor)
            && pair.old.function_at(survivor).is_some_and(|(_, offset)| offset == 0);
        let covers = row.old == start && (old.end..=pair.old.function(number).end).contains(&row.range().end);
        ensure(stands && is_function && covers, start, "the address map folds it into no function")?;
        let code = certificate.translate(survivor).unwrap_or_default();
        let own = Some(row.new).filter(|&own| own != code);
        let is_thunk = |own| pair.jump_at(own).is_some_and(|target| pair.are_equivalent_targets(target, code));
        ensure(own.is_none_or(is_thunk), start, "its address does not lead to its code")?;
        Ok(Some(Self { old, code, own, survivor: Some(survivor), is_whole: false }))
    }
}

impl Geometry for Correspondence<'_> {
    fn keeps_distance(&self, one: Addr, other: Addr) -> bool {
        let shift = |old: Addr| self.address(old).map(|new| new - old);
        one == other || shift(one).is_some() && shift(one) == shift(other)
    }

    fn page_keeps_distance(&self, page: Addr, sum: Addr) -> bool {
        self.pair.data.page_shift(page).is_some_and(|shift| sum == page || self.address(sum) == Some(sum.offset(shift)))
    }
}

fn describe(found: &Match) -> Moved {
    let deleted = found.spans().filter(|(run, _)| run.fate == Fate::Deleted || run.fate == Fate::DeletedInside);
    let addr = |index: usize| found.old.start + 4 * index as u64;
    Moved {
        before: found.old.clone(),
        after: Some(found.new.clone()),
        folded_into: None,
        deleted: deleted.map(|(_, words)| words.len()).sum(),
        outlined: found.sequences.iter().map(|one| addr(one.words.start)..addr(one.words.end)).collect(),
    }
}
