//! Checks that an exception or a backtrace finds the same frame and the same handlers at every call.

use std::cell::OnceCell;
use std::ops::Range;

use foldhash::HashSet;
use gimli::UnwindContext;
use rayon::prelude::*;

use super::correspondence::{Correspondence, Place};
use super::frames::{Description, Frame, Row, Tables, rules_at};
use super::function::{Fate, Match};
use super::lsda::Handlers;
use super::stream::Linkage;
use super::{Check, ensure, within};
use crate::addr::Addr;
use crate::arm64::Flow;
use crate::read::Image;
use crate::read::runtime::encoding;

const FRAME_DIFFERS: &str = "the unwinder finds another frame here";
const HANDLERS_DIFFER: &str = "an exception is handled differently here";

pub fn check<'a>(
    moves: &'a Correspondence<'a>,
    matches: &[Option<Match>],
    old: &'a Tables<'a>,
    new: &'a Tables<'a>,
) -> Check {
    ensure(new.is_complete(), None, "__unwind_info names an FDE, an LSDA or a personality that does not exist")?;
    let moved = |old: Range<Addr>| moves.address(old.start).map(|start| start..start.offset(old.end - old.start));
    let inherited: HashSet<_> = old.overlaps().map(|pair| pair.map(moved)).collect();
    ensure(new.overlaps().all(|pair| inherited.contains(&pair.map(Some))), None, "two FDEs describe the same code")?;
    let check_part = |functions: &[Option<Match>]| {
        let mut checker = Checker { moves, old, new, context: UnwindContext::new(), frameless: Range::default() };
        functions.iter().flatten().try_for_each(|found| checker.function(found))
    };
    matches.par_chunks(256).find_map_first(|part| check_part(part).err()).map_or(Ok(()), Err)
}

/// Checks that the symbol of an LSDA names the new LSDA of one of its functions, or else the start of the section.
pub fn check_symbols(
    moves: &Correspondence<'_>,
    symbols: &[(Addr, Addr)],
    old: &Tables<'_>,
    new: &Tables<'_>,
) -> Check {
    let moved = OnceCell::new();
    let find_moved = || -> HashSet<_> {
        let lsdas = |place: &Place| old.describe(place.old.start).lsda.zip(new.describe(place.code).lsda);
        // A function that is missing from the function starts lies inside another's place, which then moves whole.
        let inner = |start: Addr| old.describe(start).lsda.zip(new.describe(moves.address(start)?).lsda);
        let inner = old.info.entries.iter().filter_map(|entry| inner(entry.start));
        moves.places.iter().flatten().filter_map(lsdas).chain(inner).collect()
    };
    symbols.iter().try_for_each(|&(old, new)| {
        let Some(table) = moves.pair.rewritten_table_at(old) else { return Ok(()) };
        let follows = new == moves.pair.after.sections[table].addr || moves.address(old) == Some(new);
        ensure(follows || moved.get_or_init(find_moved).contains(&(old, new)), old, "its symbol does not follow it")
    })
}

struct Checker<'a> {
    moves: &'a Correspondence<'a>,
    old: &'a Tables<'a>,
    new: &'a Tables<'a>,
    context: UnwindContext<usize>,
    /// New code that is known to have no frame and no LSDA.
    frameless: Range<Addr>,
}

/// A description with its rows and its LSDA parsed, which is kept for the next call in the same function.
struct Reading<'a> {
    description: Description<'a>,
    /// The addresses for which the unwinder is known to find this description.
    covers: Range<Addr>,
    rows: Vec<Row<'a>>,
    handlers: Option<Handlers<'a>>,
}

impl<'a> Checker<'a> {
    fn function(&mut self, found: &Match) -> Check {
        let (old, new) = (self.old.describe(found.old.start), self.new.describe(found.new.start));
        let (old_covers, new_covers) = (old.valid_until >= found.old.end, new.valid_until >= found.new.end);
        if old.lsda.is_some()
            && old.range.start < found.old.start
            && new.frame == Frame::Missing
            && old_covers
            && new_covers
        {
            // A linker gave this function no unwind entry, so the entry of the function before it covered it.
            let is_beyond = |handlers: Handlers<'_>| handlers.end() <= found.old.start;
            let handlers = old.lsda.and_then(|lsda| Handlers::read(self.moves.pair.before, lsda, old.range.clone()));
            return ensure(handlers.is_some_and(is_beyond), found.old.start, HANDLERS_DIFFER);
        }
        let is_one_frame = match old.frame {
            Frame::Compact(_) => old_covers,
            Frame::Missing => old_covers && new_covers,
            Frame::Dwarf(_) => false,
        };
        let is_same = new_covers && old.frame == new.frame && self.has_moved(old.personality, new.personality);
        ensure(!is_one_frame || is_same, found.old.start, FRAME_DIFFERS)?;
        if !is_one_frame || old.lsda.or(new.lsda).is_some() {
            self.compare_calls(found)?;
        }
        self.check_bodies(found)
    }

    fn has_moved(&self, old: Option<Addr>, new: Option<Addr>) -> bool {
        old.map(|old| self.moves.address(old)) == new.map(Some)
    }

    /// The reading for an address in the old or the new image. `reading` caches the last one.
    fn read<'r>(&mut self, reading: &'r mut Option<Reading<'a>>, is_new: bool, at: Addr) -> &'r Reading<'a> {
        let (tables, image): (_, &Image<'_>) =
            if is_new { (self.new, self.moves.pair.after) } else { (self.old, self.moves.pair.before) };
        reading.take_if(|reading| !reading.covers.contains(&at));
        reading.get_or_insert_with(|| {
            let description = tables.describe(at);
            let handlers = description.lsda.and_then(|lsda| Handlers::read(image, lsda, description.range.clone()));
            let (rows, covers) = (tables.rows(&description, &mut self.context), at..description.valid_until);
            Reading { description, covers, rows, handlers }
        })
    }

    fn compare_calls(&mut self, found: &Match) -> Check {
        let code = &self.moves.pair.old.code;
        let first = code.pos_of(found.old.start).unwrap_or(0);
        let (mut old, mut new, mut has_calls) = (None, None, false);
        let mut places = vec![0];
        let may_call = |word: u32| Flow::is_call(word) | Flow::goes_through_register(word);
        code.for_each(first..first + found.len(), may_call, |pos, _| places.push(pos - first));
        places.dedup();
        for index in places.into_iter().filter(|&index| index < found.len()) {
            let is_call = matches!(Flow::of(code.word(first + index)), Flow::Call(_) | Flow::CallTo(_));
            // The call of a shared prologue is the second instruction of its site.
            let sequence = found.sequences.get(found.sequences.partition_point(|sequence| sequence.words.end <= index));
            let is_stashed = is_call
                && sequence.is_some_and(|sequence| sequence.link == Linkage::Stashed && sequence.words.start <= index);
            let (at, site) = (found.old.start + 4 * index as u64, found.new_address(index) + 4 * u64::from(is_stashed));
            let (old, new) = (self.read(&mut old, false, at), self.read(&mut new, true, site));
            if index == 0 {
                self.compare_rows(found, old, new)?;
            }
            if is_call {
                has_calls = true;
                ensure(agree(old, at, new, site, found), at, FRAME_DIFFERS)?;
                self.compare_handlers(found, old, at, new, site)?;
            }
        }
        // A leaf has no call to compare at, so its new encoding must at least be one of its old rows.
        let (old, new) = (self.read(&mut old, false, found.old.start), self.read(&mut new, true, found.new.start));
        let is_among =
            has_calls || old.rows.iter().any(|row| row.rules.as_ref() == rules_at(&new.rows, found.new.start));
        let is_disjoint = |reading: &Reading<'_>| reading.handlers.as_ref().is_none_or(Handlers::is_disjoint);
        ensure(is_disjoint(new) || !is_disjoint(old), found.old.start, HANDLERS_DIFFER)?;
        ensure(is_among, found.old.start, FRAME_DIFFERS)
    }

    /// A function that keeps an FDE has exact rules between its calls too. So the old and new rules are compared
    /// on both sides of the start of each old row.
    fn compare_rows(&self, found: &Match, old: &Reading<'_>, new: &Reading<'_>) -> Check {
        let (Frame::Dwarf(_), Frame::Dwarf(_)) = (old.description.frame, new.description.frame) else { return Ok(()) };
        let overruns = old.description.range.end <= found.old.end && new.description.range.end > found.new.end;
        ensure(!overruns, found.old.start, "its FDE runs past its end")?;
        let starts = within(&old.rows, &found.old, |row| row.start).iter().map(|row| row.start);
        for at in starts.flat_map(|start| [start.offset(-4), start]).filter(|at| found.old.contains(at)) {
            let index = (at - found.old.start) as usize / 4;
            let (fate, site) = (found.fate(index), found.new_address(index));
            let is_covered = old.description.range.contains(&at);
            ensure(fate != Fate::Kept || !is_covered || agree(old, at, new, site, found), at, FRAME_DIFFERS)?;
        }
        Ok(())
    }

    fn compare_handlers(&mut self, found: &Match, old: &Reading<'_>, at: Addr, new: &Reading<'_>, site: Addr) -> Check {
        let (old_entry, new_entry) = (&old.description, &new.description);
        ensure(self.has_moved(old_entry.personality, new_entry.personality), at, HANDLERS_DIFFER)?;
        // Only a table that is copied as data has an address to follow.
        let copied = old_entry.lsda.map(|lsda| self.moves.pair.data.field(lsda..lsda + 1));
        let is_same_lsda = copied == new_entry.lsda.map(Some);
        let (Some(before), Some(after)) = (&old.handlers, &new.handlers) else {
            let is_fixed = found.is_whole() && at - old_entry.range.start == site - new_entry.range.start;
            return ensure(
                is_same_lsda && (old_entry.lsda.is_none() || is_fixed && old.handlers.is_none()),
                at,
                HANDLERS_DIFFER,
            );
        };
        let same = match (before.site_at(at), after.site_at(site)) {
            (Some(old_site), Some(new_site)) => {
                let is_pad = |(old, new): (Addr, Addr)| {
                    found.new_branch_target(old).or_else(|| self.moves.address(old)) == Some(new)
                        || (old, new) == (found.old.end, found.new.end)
                };
                let same_pad = old_site
                    .landing_pad
                    .zip(new_site.landing_pad)
                    .map_or(old_site.landing_pad == new_site.landing_pad, is_pad);
                same_pad
                    && match before.clauses(old_site.action, &|old| self.moves.address(old)) {
                        Some(clauses) => Some(clauses) == after.clauses(new_site.action, &Some),
                        None => is_same_lsda && old_site.action == new_site.action,
                    }
            }
            (old_site, new_site) => old_site.is_none() && new_site.is_none(),
        };
        ensure(same, at, HANDLERS_DIFFER)
    }

    /// Checks that a body which is called is described as frameless, and that a tail has the frame of its site.
    fn check_bodies(&mut self, found: &Match) -> Check {
        let mut function = None;
        for sequence in found.sequences.iter().filter(|_| !self.new.info.entries.is_empty()) {
            if sequence.link != Linkage::Jump && self.frameless.contains(&sequence.body) {
                continue;
            }
            let (site, body) = (found.new_address(sequence.words.start), self.new.describe(sequence.body));
            if body.frame == Frame::Compact(encoding::ARM64_FRAMELESS) && body.lsda.is_none() {
                self.frameless = body.range.start..body.valid_until;
            }
            let fits = match (sequence.link, body.frame) {
                (Linkage::Call | Linkage::Saved(_) | Linkage::Stashed, frame) => {
                    frame == Frame::Compact(encoding::ARM64_FRAMELESS)
                }
                (Linkage::Jump, frame) if frame == self.new.describe(site).frame => true,
                (Linkage::Jump, _) => {
                    let rows = self.new.rows(&body, &mut self.context);
                    rules_at(&self.read(&mut function, true, site).rows, site) == rules_at(&rows, sequence.body)
                }
            };
            let at = found.old.start + 4 * sequence.words.start as u64;
            ensure(fits && body.lsda.is_none(), at, "the unwinder finds a wrong frame in this outlined sequence")?;
        }
        Ok(())
    }
}

/// Whether the old rules at `at` are the new ones at `site`. Rules that cannot be worked out count as the same
/// only if both are the same compact encoding, or FDEs of a function that moved whole.
fn agree(old: &Reading<'_>, at: Addr, new: &Reading<'_>, site: Addr, found: &Match) -> bool {
    match (rules_at(&old.rows, at), rules_at(&new.rows, site), old.description.frame, new.description.frame) {
        (None, None, Frame::Dwarf(_), Frame::Dwarf(_)) => found.is_whole(),
        (None, None, one, other) => one == other,
        (one, other, ..) => one == other && new.description.range.contains(&site),
    }
}
