//! What the changed instructions of one function mean.
//!
//! A changed instruction may only have been re-aimed at its target's new address. Otherwise it is an
//! *edit*: another way to the same address, which is put back into the original's layout for `judge`.
//! Where no relocation ties a page offset to its `adrp`, the page is followed forwards to every
//! instruction that adds an offset to it.

use foldhash::HashSet;

use super::compare::MISSES_TARGET;
use super::correspondence::Correspondence;
use super::function::{Edit, Match, Unpaired};
use super::original::Original;
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::arm64::convention::{CALLEE_SAVED, FRAME_POINTER};
use crate::arm64::{Effects, Flow, Insn, MemOp, Reg, page_offset_field};
use crate::preserve::InstructionField;
use crate::read::{Survival, may_reuse_page};

/// The search budget for each word of a function, shared by all its pages. The check fails if the budget runs out.
const STEPS_PER_WORD: usize = 256;
const UNTOLD: &str = "what this page is used for cannot be told";

/// An instruction that is new, or whose meaning depends on its place.
#[derive(Clone, Copy)]
pub struct Change {
    pub index: usize,
    /// What the new code has, in new addresses. An `adrp` and its `add` count as one `adr`.
    pub insn: Insn,
    pub word: u32,
    /// The new page offset, if the word differs from the old one in nothing else.
    pub offset: Option<i64>,
    /// Whether that offset is known to follow its target.
    pub follows: bool,
}

#[derive(Default)]
pub struct Changes {
    /// Ascending by index.
    pub words: Vec<Change>,
    /// The index and new page of each `adrp` whose users have to be found.
    pub pages: Vec<(usize, Addr)>,
    pub has_deletions: bool,
    /// Whether some address moves differently from the bytes that lay there, as when an addend leads out of its symbol.
    pub is_biased: bool,
}

struct Context<'a> {
    moves: &'a Correspondence<'a>,
    original: &'a Original<'a>,
    /// The branches and the cases of jump tables, as ascending (from, to), if the function changed inside.
    edges: &'a [(usize, usize)],
}

impl Changes {
    /// Checks that each change keeps its address, and adds those that are edits to `found`.
    pub fn explain(
        mut self,
        moves: &Correspondence<'_>,
        original: &Original<'_>,
        edges: &[(usize, usize)],
        found: &mut Match,
    ) -> Check {
        let (context, mut budget) = (Context { moves, original, edges }, STEPS_PER_WORD * found.len());
        for (index, new) in std::mem::take(&mut self.pages) {
            self.follow_page(&context, index, new, found, &mut budget)?;
        }
        for &change in &self.words {
            let edit = self.meaning(&context, change, found)?;
            found.edits.extend(edit.map(|insn| Edit { index: change.index, insn }));
        }
        found.edits.sort_by_key(|edit| edit.index);
        // The judge takes an address to belong to whatever lies there, which is false of a biased address.
        ensure(
            !self.is_biased || found.edits.is_empty(),
            original.start,
            "it builds a biased address, and has been rewritten",
        )
    }

    /// The changed instruction as it would be in the original's layout. `None` if it was only re-aimed.
    fn meaning(
        &self,
        Context { moves, original, .. }: &Context<'_>,
        change: Change,
        found: &mut Match,
    ) -> Check<Option<Insn>> {
        let Change { index, insn, word, offset, follows } = change;
        let (at, old) = (original.addr(index), original.insn(index));
        let base = Reg::rn(word);
        let definition = || original.definition(&|at| original.insn(at), index, base);
        let lost_its_base = || self.has_deletions && definition().is_some_and(|def| found.is_deleted(def));
        let (old_target, new_target, edit) = match insn {
            // A page offset that follows its target is no edit, unless the `adrp` of its base was deleted.
            _ if follows && (offset.is_none() || !lost_its_base()) => return Ok(None),
            // If that `adrp` only repeated an earlier one, the word is the same, and the judge checks the page.
            _ if follows
                && word == original.word(index)
                && original.old_address(index).is_some_and(|old| moves.pair.data.page_shift(old.page()).is_some()) =>
            {
                return Ok(None);
            }
            Insn::Adr { rd, target } => {
                let old = original.old_result(index);
                (old, target, old.map(|target| Insn::Adr { rd, target }))
            }
            Insn::Literal { op, rt, target } => {
                let old = original.old_address(index);
                (old, target, old.map(|target| Insn::Literal { op, rt, target }))
            }
            _ => {
                let may_be_unpaired =
                    moves.pair.preserved.is_none() && moves.pair.takes_data_on_trust() && base != Reg::SP_OR_ZR;
                if let Some(new) = offset.filter(|_| may_be_unpaired && !lost_its_base()) {
                    let old = page_offset_field(word).map_or(0, |field| field.decode(original.word(index).into()));
                    let (unpaired, may_be_page) =
                        (Unpaired { old, new, at, reg: base }, |def| may_give_page(original, def));
                    if definition().is_none_or(may_be_page) {
                        found.unpaired_offsets.push(unpaired);
                        return Ok(None);
                    } else if original.seen_definition(index, base).is_none() {
                        found.offsets_past_branches.push(unpaired);
                        return Ok(None);
                    }
                }
                ensure(
                    matches!(insn, Insn::Add { .. } | Insn::Access { .. }),
                    at,
                    "the new code does not have this instruction",
                )?;
                return Ok(Some(insn));
            }
        };
        let old_target = old_target.filter(|&old| moves.follows(old, new_target)).ok_or(wrong(at, MISSES_TARGET))?;
        found.taken.extend(moves.pair.data.old_text.contains(&old_target).then_some(old_target));
        Ok(edit.filter(|&edit| edit != old))
    }

    /// Checks that each sum of the page at `start` and an offset is the new address of the old sum.
    fn follow_page(
        &mut self,
        context: &Context<'_>,
        start: usize,
        new: Addr,
        found: &mut Match,
        budget: &mut usize,
    ) -> Check {
        let Context { moves, original, edges } = *context;
        let (at, data) = (original.addr(start), &moves.pair.data);
        let Insn::Adrp { rd: reg, page } = original.insn(start) else { return Err(wrong(at, UNTOLD)) };
        if reg == Reg::SP_OR_ZR {
            return Ok(());
        }
        // The judge sees only the old layout, and assumes that an `adrp` of a page that moves whole has moved with it.
        self.is_biased |= data.page_shift(page).is_some_and(|shift| shift != new - page);
        let is_relocated = original.relocation(start, InstructionField::Page21).is_some();
        let holds_code = page < data.old_text.end;
        let (mut seen, mut pending) = (HashSet::default(), vec![start + 1]);
        let (mut is_used, mut is_read_otherwise, mut may_leave) = (false, false, false);
        // The edges to landing pads are not known, nor are those of a `br` in a function that moves whole.
        let mut is_partial = false;
        while let Some(index) = pending.pop() {
            if index >= original.words.len() || !seen.insert(index) {
                continue;
            }
            *budget = budget.checked_sub(1).ok_or(wrong(at, "the search for the users of this page has run out"))?;
            let word = original.word(index);
            let (effects, flow) = (Effects::of(word), Flow::of(word));
            let offset =
                page_offset_field(word).filter(|_| Reg::rn(word) == reg).map(|field| field.decode(word.into()));
            match offset.or_else(|| original.insn(index).offset_from(reg)) {
                Some(offset) => {
                    is_used = true;
                    self.check_sum(context, index, [page, new], offset, found)?;
                    let is_told = is_relocated || page.offset(offset) >= data.old_text.end;
                    let is_sure = is_told || always_holds(original, index, reg, page, budget);
                    ensure(is_sure, original.addr(index), "this may or may not take a page offset")?;
                }
                None => is_read_otherwise |= effects.reads.contains(reg),
            }
            let is_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_));
            may_leave |= !effects.writes.contains(reg)
                && (is_call || !matches!(flow, Flow::Next | Flow::Trap) && original.branch_target(index).is_none());
            let mut survives = !effects.writes.contains(reg);
            let is_tail_call = matches!(flow, Flow::Jump(_)) && original.branch_target(index).is_none();
            if is_call || is_tail_call && holds_code {
                let effect = original.call_effect(index, reg);
                let builds_code = effect.least_offset.is_some_and(|offset| page.offset(offset) < data.old_text.end);
                ensure(is_relocated || !builds_code, at, UNTOLD)?;
                is_read_otherwise |= effect.least_offset.is_some();
                is_partial |= is_call && CALLEE_SAVED.contains(reg);
                let after = (index + 1..original.words.len()).map(|later| original.word(later));
                survives &= effect.survival != Survival::Overwritten
                    && (CALLEE_SAVED.contains(reg) || holds_code && may_reuse_page(after, reg));
            }
            if survives {
                let cases =
                    edges[edges.partition_point(|edge| edge.0 < index)..].iter().take_while(|edge| edge.0 == index);
                is_partial |= matches!(flow, Flow::JumpTo(_));
                pending.extend(cases.map(|edge| edge.1).chain(original.branch_target(index)));
                pending.extend(flow.falls_through().then_some(index + 1));
            }
        }
        if is_partial && !is_relocated && holds_code {
            *budget = budget.checked_sub(original.words.len() / 16).ok_or(wrong(at, UNTOLD))?;
            let unseen = (1..original.words.len()).filter(|index| !seen.contains(index));
            let mut sums = unseen.filter(|&index| may_build_function(context, index, reg, page));
            ensure(sums.next().is_none(), at, UNTOLD)?;
        }
        let moves_with_data =
            page == data.old_text.end.page() && data.shift_from(data.old_text.end) == Some(new - page);
        let is_trusted = moves.pair.takes_data_on_trust() && page >= data.old_text.end.page();
        if is_trusted && (is_read_otherwise || may_leave) {
            found.unpaired_pages.push(Unpaired { old: page.0 as i64, new: new.0 as i64, at, reg });
        }
        ensure(
            is_used && !is_read_otherwise
                || is_relocated
                || moves_with_data
                || is_trusted && (is_read_otherwise || may_leave),
            at,
            UNTOLD,
        )
    }

    fn check_sum(
        &mut self,
        context: &Context<'_>,
        index: usize,
        [page, new_page]: [Addr; 2],
        offset: i64,
        found: &mut Match,
    ) -> Check {
        let Context { moves, original, .. } = *context;
        let change = self.words.binary_search_by_key(&index, |change| change.index).ok().map(|at| &mut self.words[at]);
        let is_relocated = original.relocation(index, InstructionField::PageOff12).is_some();
        let new = match (change, original.insn(index)) {
            _ if is_relocated || found.is_deleted(index) => return Ok(()),
            (None, _) => new_page.offset(offset),
            (Some(Change { offset: Some(offset), follows, .. }), _) => {
                *follows = true;
                new_page.offset(*offset)
            }
            // A linker may let one `adrp` serve several addresses. Each `add` but one then becomes an `adr`.
            (Some(Change { insn: Insn::Adr { rd, target }, follows, .. }), Insn::Add { rd: same, .. })
                if *rd == same =>
            {
                *follows = true;
                *target
            }
            (Some(_), _) => return Ok(()),
        };
        let old = page.offset(offset);
        found.taken.extend(moves.pair.data.old_text.contains(&old).then_some(old));
        ensure(moves.follows(old, new), original.addr(index), MISSES_TARGET)
    }
}

/// Whether `reg` holds `page` on every direct path to `index`. A page that is no longer needed can reach an ordinary
/// `add` on a path that never runs.
fn always_holds(original: &Original<'_>, index: usize, reg: Reg, page: Addr, budget: &mut usize) -> bool {
    let (mut seen, mut pending) = (HashSet::default(), vec![index]);
    while let Some(at) = pending.pop() {
        let is_overwritten = at != index && Effects::of(original.word(at)).writes.contains(reg);
        if is_overwritten || at == 0 || *budget == 0 {
            return false;
        }
        *budget -= 1;
        let before_page = |&earlier: &usize| original.insn(earlier) != Insn::Adrp { rd: reg, page };
        pending.extend(original.predecessors(at).filter(before_page).filter(|&earlier| seen.insert(earlier)));
    }
    true
}

/// Whether the word at `index` would build the address of a function, were `page` in `reg` there.
fn may_build_function(Context { moves, original, .. }: &Context<'_>, index: usize, reg: Reg, page: Addr) -> bool {
    let Insn::Add { rn, imm, .. } = original.insn(index) else { return false };
    let has_own_page = matches!(original.insn(index - 1), Insn::Adrp { rd, .. } if rd == reg);
    let sum = page.offset(imm);
    let is_start = || moves.pair.old.function_at(sum).is_some_and(|(_, offset)| offset == 0);
    // No instruction takes a page offset on one path and an ordinary offset on another.
    let has_other_base = || original.seen_definition(index, reg).is_some_and(|def| !may_give_page(original, def));
    let is_suspect = rn == reg && !has_own_page && moves.pair.data.old_text.contains(&sum) && is_start();
    is_suspect && !(moves.pair.takes_data_on_trust() && has_other_base())
}

/// Whether the instruction at `index` may leave a bare page in a register, as a reload from the stack may.
fn may_give_page(original: &Original<'_>, index: usize) -> bool {
    match original.insn(index) {
        Insn::Access { op: MemOp::LOAD_X, rn, .. } => rn == Reg::SP_OR_ZR || rn == FRAME_POINTER,
        Insn::Adr { .. } | Insn::Add { .. } | Insn::Access { .. } | Insn::Literal { .. } => false,
        _ => true,
    }
}

/// Without the objects, a page offset cannot be paired with an `adrp` whose result was spilled or passed on.
/// Each such offset has to follow its target with one of the pages that escape in that way.
pub fn check_unpaired(moves: &Correspondence<'_>, matches: &[Option<Match>]) -> Check {
    let mut pages: Vec<_> =
        matches.iter().flatten().flat_map(|found| &found.unpaired_pages).map(|page| (page.old, page.new)).collect();
    pages.sort_unstable();
    pages.dedup();
    let mut budget = STEPS_PER_WORD * moves.pair.old.code.end();
    for found in matches.iter().flatten() {
        let mut pair_with = |offset: &Unpaired, candidates: &mut dyn Iterator<Item = (i64, i64)>| -> Check {
            let fits = |(old, new): (i64, i64)| {
                moves.follows(Addr((old + offset.old) as u64), Addr((new + offset.new) as u64))
            };
            budget -= candidates.take(budget).position(fits).ok_or(wrong(offset.at, MISSES_TARGET))?;
            Ok(())
        };
        let (own, values) = (&found.unpaired_pages, |page: &Unpaired| (page.old, page.new));
        for offset in &found.unpaired_offsets {
            pair_with(offset, &mut own.iter().map(values).chain(pages.iter().copied()))?;
        }
        for offset in &found.offsets_past_branches {
            pair_with(offset, &mut own.iter().filter(|page| page.reg == offset.reg).map(values))?;
        }
    }
    Ok(())
}
