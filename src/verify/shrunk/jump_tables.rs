//! The indirect branches of a function that changed inside. Each must go through a pointer, or
//! through a table whose every entry has followed its target.

use std::ops::Range;

use foldhash::{HashSet, HashSetExt};

use super::addresses::Changes;
use super::function::{Fate, Match};
use super::original::Original;
use super::pair::Pair;
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::arm64::convention::CALLEE_SAVED;
use crate::arm64::{Effects, Entries, Flow, Insn, Reg, is_sum_or_difference};
use crate::preserve::InstructionField;
use crate::read::{Image, Survival};

/// How far a `br` may be from the sum that it goes to.
const MAX_SUM_DISTANCE: usize = 16;
/// Steps of search for each instruction, which keeps a function with very many tables linear.
const SEARCH_BUDGET: usize = 1024;
const UNKNOWN_TABLE: &str = "the function changed inside, and the table of this branch is not known";

struct Dispatch {
    /// The index of the `adr`.
    start: usize,
    /// The index of the `br`.
    branch: usize,
    base: Addr,
    table: Reg,
    size: usize,
    /// Where the table is, once that is found.
    place: Option<Addr>,
}

/// Checks the `br`s at `branches`, and adds where their tables lead to `edges`.
pub fn check(
    pair: &Pair<'_>,
    original: &Original<'_>,
    branches: &[usize],
    changes: &mut Changes,
    found: &mut Match,
    edges: &mut Vec<(usize, usize)>,
) -> Check {
    let mut dispatches = Vec::new();
    for &branch in branches {
        let Some(sum) = sum_before(original, branch) else { continue };
        let dispatch = Dispatch::read(original, sum, branch);
        let in_place = |one: &Dispatch| (one.start..sum).all(|index| found.fate(index) == Fate::Kept);
        dispatches.push(dispatch.filter(in_place).ok_or(wrong(original.addr(branch), UNKNOWN_TABLE))?);
    }
    // The base of a dispatch is the only address inside itself that the function may build.
    let mut wrong_base = None;
    changes.words.retain(|change| {
        let Ok(number) = dispatches.binary_search_by_key(&change.index, |dispatch| dispatch.start) else { return true };
        let rd = Reg::rd(original.word(change.index));
        let expected = found.new_branch_target(dispatches[number].base).map(|target| Insn::Adr { rd, target });
        wrong_base = wrong_base.or((expected != Some(change.insn)).then(|| original.addr(change.index)));
        false
    });
    ensure(wrong_base.is_none(), wrong_base, "the base of the jump table does not follow")?;
    // The paths to a dispatch may lead through tables, so the search is repeated until it finds no new table.
    let (mut budget, mut grew) = (SEARCH_BUDGET * found.len(), !dispatches.is_empty());
    while std::mem::take(&mut grew) {
        let mut incoming: Vec<_> = edges.iter().map(|&(from, to)| (to, from)).collect();
        incoming.sort_unstable();
        for dispatch in &mut dispatches {
            let unknown = wrong(original.addr(dispatch.branch), UNKNOWN_TABLE);
            let place = dispatch.find_table(original, &incoming, &mut budget).ok_or(unknown)?;
            if let Some(place) = place.filter(|_| dispatch.place.is_none()) {
                let table = dispatch.compare_table(pair, found, place, edges)?;
                found.tables.push(table);
                (dispatch.place, grew) = (Some(place), true);
            }
        }
    }
    dispatches.iter().try_for_each(|one| ensure(one.place.is_some(), original.addr(one.branch), UNKNOWN_TABLE))
}

/// The `add` of two registers that gives a `br` its target, in a straight line.
fn sum_before(original: &Original<'_>, branch: usize) -> Option<usize> {
    let (reg, earlier) = (Reg::rn(original.word(branch)), (0..branch).rev().take(MAX_SUM_DISTANCE));
    let mut line = earlier.take_while(|&index| Flow::of(original.word(index)) == Flow::Next);
    let writer = line.find(|&index| Effects::of(original.word(index)).clobbers.contains(reg))?;
    is_sum_or_difference(original.word(writer)).then_some(writer)
}

impl Dispatch {
    fn read(original: &Original<'_>, sum: usize, branch: usize) -> Option<Self> {
        let start = sum.checked_sub(2)?;
        let Insn::Adr { rd, target: base } = original.insn(start) else { return None };
        let (load, add) = (original.word(start + 1), original.word(sum));
        let size = Entries::read_by(load, add)?.field().size;
        let (entry, table) = (Reg::rd(load), Reg::rn(load));
        let connected = [Reg::rd(add), Reg::rn(add), Reg::rm(add)] == [rd, rd, entry] && entry != rd && table != rd;
        connected.then_some(Self { start, branch, base, table, size, place: None })
    }

    /// The address that the table's register holds on every path to the dispatch.
    ///
    /// `Some(None)` if no path is known yet. `None` if the paths disagree, or the budget runs out.
    fn find_table(
        &self,
        original: &Original<'_>,
        incoming: &[(usize, usize)],
        budget: &mut usize,
    ) -> Option<Option<Addr>> {
        let (mut place, mut seen, mut pending) = (None, HashSet::new(), vec![(self.start, self.table)]);
        while let Some((index, reg)) = pending.pop() {
            let falling = Some(index.checked_sub(1)?).filter(|&last| Flow::of(original.word(last)).falls_through());
            let branches = incoming[incoming.partition_point(|way| way.0 < index)..].iter();
            for from in branches.take_while(|way| way.0 == index).map(|way| way.1).chain(falling) {
                *budget = budget.checked_sub(1)?;
                let word = original.word(from);
                let source = match original.insn(from) {
                    _ if matches!(Flow::of(word), Flow::Call(_) | Flow::CallTo(_)) => (CALLEE_SAVED.contains(reg)
                        && original.call_effect(from, reg).survival == Survival::Kept)
                        .then_some(reg)?,
                    _ if !Effects::of(word).clobbers.contains(reg) => reg,
                    Insn::Move { rm, .. } => rm,
                    Insn::Adr { .. } | Insn::Add { .. } => {
                        let built = original.old_address(from)?;
                        (*place.get_or_insert(built) == built).then_some(())?;
                        continue;
                    }
                    _ => return None,
                };
                pending.extend(seen.insert((from, source)).then_some((from, source)));
            }
        }
        Some(place)
    }

    /// Where the entry at `at` leads, counted from `base`.
    fn entry(&self, image: &Image<'_>, at: Addr, base: Addr) -> Option<Addr> {
        let bytes = image.bytes_from(at)?.get(..self.size)?;
        let value = bytes.iter().rfold(0, |value, &byte| value << 8 | u32::from(byte));
        Some(base.offset(if self.size == 4 { (value as i32).into() } else { i64::from(value) * 4 }))
    }

    /// Checks that each entry follows its target, adds the cases to `edges`, and returns the table's extent.
    ///
    /// Only the objects tell that extent. Without them the table is taken to end where the program refers to other
    /// data, or at the first entry that does not fit.
    fn compare_table(
        &self,
        pair: &Pair<'_>,
        found: &Match,
        place: Addr,
        edges: &mut Vec<(usize, usize)>,
    ) -> Check<Range<Addr>> {
        let follows = |at: Addr| {
            let old = self.entry(pair.before, at, self.base)?;
            let new = self.entry(
                pair.after,
                pair.data.field(at..at + self.size as u64)?,
                found.new_branch_target(self.base)?,
            )?;
            (found.new_branch_target(old)? == new).then_some((self.branch, (old - found.old.start) as usize / 4))
        };
        let extent = pair.preserved.map(|all| {
            let known = all.unnamed_data.binary_search_by_key(&place, |data| data.start);
            known.map_or(0, |index| (all.unnamed_data[index].end - place) as usize / self.size)
        });
        let room = || pair.old.next_data_in_use(place).map_or(usize::MAX, |next| (next - place) as usize / self.size);
        let most = extent.unwrap_or_else(|| room().min(found.len() * SEARCH_BUDGET));
        let entries = (0..most).map(|index| place + (index * self.size) as u64);
        let before = edges.len();
        edges.extend(entries.map_while(follows));
        let count = edges.len() - before;
        let end = place + (count * self.size) as u64;
        ensure(count > 0 && extent.is_none_or(|all| all == count), end, "the jump table does not follow its targets")?;
        Ok(place..end)
    }
}

/// The addresses among the unnamed constants that a function refers to.
pub fn constants(pair: &Pair<'_>, original: &Original<'_>) -> Vec<Addr> {
    let all = pair.preserved.map_or(&[][..], |preserved| &preserved.unnamed_data);
    let hull = all.first().zip(all.last()).map_or(Addr(0)..Addr(0), |(first, last)| first.start..last.end);
    let offsets = original.relocations.iter().filter(|one| one.field == InstructionField::PageOff12);
    offsets.map(|one| one.target).filter(|target| hull.contains(target)).collect()
}

/// Checks that nothing else refers to a table that was compared, and gives those tables.
pub fn check_owners(pair: &Pair<'_>, matches: &[Option<Match>]) -> Check<Vec<Range<Addr>>> {
    let owned =
        matches.iter().flatten().flat_map(|found| found.tables.iter().map(|table| (table.clone(), found.old.start)));
    let mut tables: Vec<_> = owned.collect();
    tables.sort_by_key(|(table, _)| table.start);
    let by_code =
        matches.iter().flatten().flat_map(|found| found.constants.iter().map(|&at| (at, Some(found.old.start))));
    let rebases = pair.preserved.map_or(&[][..], |_| &pair.fixups.rebases);
    for (at, user) in by_code.chain(rebases.iter().map(|rebase| (rebase.target, None))) {
        let table = tables[..tables.partition_point(|(table, _)| table.start <= at)].last();
        let is_shared = table.is_some_and(|(table, owner)| at < table.end && user != Some(*owner));
        ensure(!is_shared, at, "the jump table of a function that changed inside has another user")?;
    }
    Ok(tables.into_iter().map(|(table, _)| table).collect())
}
