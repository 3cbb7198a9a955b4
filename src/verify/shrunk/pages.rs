//! Addresses that `adrp` and a page offset build in code or the header.
//!
//! Two addresses on one page of code part when code moves. So each new page is followed to every
//! instruction that adds an offset to it, and the sum must be the new address of the old sum.

use foldhash::{HashSet, HashSetExt};

use super::function::{Claim, Match, Original, Proof, Use};
use super::pair::Pair;
use super::{Check, ensure};
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, Reg};
use crate::preserve::InstructionField;
use crate::verify::convention::CALLEE_SAVED;

/// Compilers put a page offset close to its `adrp`, so a longer search has lost its way.
const MAX_STEPS: usize = 1 << 14;

/// A new `adrp` of a page that begins before the block. The old word is one too, or a `nop`.
#[derive(Clone, Copy)]
pub struct Page {
    pub index: usize,
    pub new: Addr,
}

/// Adds the claims for a function's pages, which ascend, and for the offsets that relocations tell of.
pub fn follow(pair: &Pair<'_>, original: &Original<'_>, pages: &[Page], found: &mut Match) -> Check {
    let mut search = Search { pair, original, pages, found, restored: Vec::new() };
    for page in pages {
        if let Insn::Adrp { rd, page: old } = original.insn(page.index) {
            search.follow(*page, rd, old)?;
        }
    }
    for page in pages.iter().filter(|page| original.insn(page.index) == Insn::Nop) {
        let at = original.addr(page.index);
        let was_one = pair.preserved.is_none_or(|all| all.original(at).is_some_and(Insn::is_adr_or_adrp));
        ensure(was_one && search.restored.contains(&page.index), at, "the nop has become an adrp")?;
    }
    let in_code = original.relocations.iter().filter(|one| one.target < pair.layout.old_text.end);
    for relocation in in_code.filter(|one| one.field == InstructionField::PageOff12) {
        if let Some(index) = original.index(relocation.place)
            && let Some((_, offset)) = offsets(original.insn(index), search.insn(index))
        {
            search.settle(index, Proof::Page);
            search.claim(index, Use::PageOffset, relocation.target, Addr(offset as u64));
        }
    }
    Ok(())
}

/// The offsets of two instructions that differ in nothing else.
fn offsets(old: Insn, new: Insn) -> Option<(i64, i64)> {
    let split = |insn| match insn {
        Insn::Add { rd, rn, imm } => Some((Insn::Add { rd, rn, imm: 0 }, imm)),
        Insn::Access { op, rt, rn, offset } => Some((Insn::Access { op, rt, rn, offset: 0 }, offset)),
        _ => None,
    };
    let (old, new) = (split(old)?, split(new)?);
    (old.0 == new.0).then_some((old.1, new.1))
}

fn offset_from(insn: Insn, base: Reg) -> Option<i64> {
    match insn {
        Insn::Add { rn, imm: offset, .. } | Insn::Access { rn, offset, .. } => (rn == base).then_some(offset),
        _ => None,
    }
}

struct Search<'a, 'm> {
    pair: &'a Pair<'a>,
    original: &'a Original<'a>,
    pages: &'a [Page],
    found: &'m mut Match,
    /// The `nop`s turned into an `adrp` that an old page has been followed through.
    restored: Vec<usize>,
}

impl Search<'_, '_> {
    /// The new instruction for an old word.
    fn insn(&self, index: usize) -> Insn {
        self.found.edit_at(index).map_or_else(|| self.original.insn(index), |edit| self.found.edits[edit].insn)
    }

    fn settle(&mut self, index: usize, proof: Proof) {
        if let Some(edit) = self.found.edit_at(index) {
            self.found.edits[edit].proof = proof;
        }
    }

    fn claim(&mut self, index: usize, kind: Use, old: Addr, new: Addr) {
        self.found.claims.push(Claim { index: index as u32, kind, old, new });
    }

    fn follow(&mut self, start: Page, reg: Reg, old: Addr) -> Check {
        let (original, layout) = (self.original, &self.pair.layout);
        let (mut seen, mut pending, mut is_used) = (HashSet::new(), vec![(start.index + 1, start.new)], false);
        while let Some((index, mut new)) = pending.pop().filter(|_| reg != Reg::SP_OR_ZR) {
            if index >= original.words.len() || seen.len() > MAX_STEPS || !seen.insert((index, new)) {
                continue;
            }
            let (insn, word) = (self.insn(index), original.word(index));
            let edited = self.found.edit_at(index).and_then(|edit| self.found.edits[edit].encode(original.addr(index)));
            let mut is_lost = Effects::of(edited.map_or(word, |edited| edited.0)).writes.contains(reg);
            if let Some(offset) = offset_from(insn, reg) {
                self.add_offset(index, old, new, offset)?;
            } else if is_lost && original.insn(index) == Insn::Nop {
                let restored = self.pages.binary_search_by_key(&index, |page| page.index);
                (new, is_lost) = restored.map_or((new, true), |page| (self.pages[page].new, false));
                self.restored.push(index);
            } else if let (Insn::Adr { target, .. }, Insn::Add { rn, imm, .. }) = (insn, original.insn(index))
                && (rn, old.offset(imm)) == (reg, target)
                && self.keeps_every_page(reg)
            {
                self.settle(index, Proof::Page);
            }
            is_used |= offset_from(original.insn(index), reg).or(offset_from(insn, reg)).is_some();
            let flow = Flow::of(word);
            if !is_lost && (CALLEE_SAVED.contains(reg) || !matches!(flow, Flow::Call(_) | Flow::CallTo(_))) {
                let next = original.branch_target(index).into_iter().chain(flow.falls_through().then_some(index + 1));
                pending.extend(next.map(|index| (index, new)));
            }
        }
        match original.relocation(start.index, InstructionField::Page21).filter(|target| target.page() == old) {
            Some(target) => self.claim(start.index, Use::Page, target, start.new),
            None if is_used || start.new + layout.shift == old && old == layout.old_text.end.page() => {}
            None => ensure(false, original.addr(start.index), "what this page of code is used for cannot be told")?,
        }
        Ok(())
    }

    /// Whether no `adrp` into a register has been deleted, so that the original's use of it would still work.
    fn keeps_every_page(&self, reg: Reg) -> bool {
        let is_page = |index| matches!(self.original.insn(index), Insn::Adrp { rd, page } if rd == reg && page < self.pair.layout.old_text.end);
        self.found.edits.len() < MAX_STEPS && !self.found.edits.iter().any(|edit| is_page(edit.index))
    }

    fn add_offset(&mut self, index: usize, old: Addr, new: Addr, offset: i64) -> Check {
        let (layout, at) = (&self.pair.layout, self.original.addr(index));
        if new.offset(offset) >= layout.new_text.end {
            self.settle(index, Proof::Judge);
            return ensure(new + layout.shift == old, at, "its page has not moved with the block");
        }
        let Some((old_offset, _)) = offsets(self.original.insn(index), self.insn(index)) else {
            return ensure(false, at, "it counts from a page of code, and the original does not");
        };
        self.settle(index, Proof::Page);
        self.claim(index, Use::Address, old.offset(old_offset), new.offset(offset));
        Ok(())
    }
}
