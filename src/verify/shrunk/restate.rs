//! Decides whether a new instruction stands for the next old one, or that one was deleted.
//!
//! This is a search, and may guess: whatever it makes of the two is judged afterwards.

use super::function::Original;
use super::pair::Pair;
use crate::addr::Addr;
use crate::arm64::{Effects, Insn, MemOp, Reg, RegSet};

/// The longest run of deleted words that is looked through.
const LOOKAHEAD: usize = 16;
const PAGE: u64 = 0x1000;

pub struct Reading {
    /// How many new words it takes.
    pub count: usize,
    /// What they do, in the original's addresses.
    pub insn: Insn,
    /// The address in `__text` that they build or load from, old and new.
    pub code_address: Option<(Addr, Addr)>,
    /// The new page, if it is an `adrp` of one that begins before the block.
    pub code_page: Option<Addr>,
}

impl Reading {
    fn of(insn: Insn) -> Self {
        Self { count: 1, insn, code_address: None, code_page: None }
    }
}

/// The register that an instruction writes, if it may do no more than put an address there.
fn destination(insn: Insn) -> Option<Reg> {
    match insn {
        Insn::Adr { rd, .. } | Insn::Add { rd, .. } => Some(rd),
        Insn::Access { op: MemOp::LOAD_X, rt, .. } | Insn::Literal { op: MemOp::LOAD_X, rt, .. } => Some(rt),
        _ => None,
    }
}

fn access(insn: Insn) -> Option<(MemOp, Reg)> {
    match insn {
        Insn::Access { op, rt, .. } | Insn::Literal { op, rt, .. } => Some((op, rt)),
        _ => None,
    }
}

pub fn is_deletable(insn: Insn) -> bool {
    matches!(insn, Insn::Nop | Insn::Adrp { .. }) || destination(insn).is_some()
}

pub struct Reader<'a> {
    pub pair: &'a Pair<'a>,
    pub original: &'a Original<'a>,
    pub index: usize,
    /// The registers whose `adrp` has just changed to another page.
    pub repaged: RegSet,
}

impl Reader<'_> {
    /// `None` if `word`, which is at `pc` and before `following`, cannot stand for the old word.
    pub fn read(&self, word: u32, following: Option<u32>, pc: Addr) -> Option<Reading> {
        let (old, new) = (self.original.insn(self.index), Insn::decode(word, pc));
        let old_word = self.original.word(self.index);
        match (old, new) {
            (Insn::Adrp { rd, page }, Insn::Adrp { rd: same, page: new }) if rd == same => self.page(rd, page, new),
            (Insn::Nop, Insn::Adrp { rd, page }) => self.restored(rd, page),
            (_, Insn::Adrp { rd, page }) if destination(old) == Some(rd) => match Insn::decode(following?, pc) {
                Insn::Add { rd: sum, rn, imm } if sum == rd && rn == rd && rd != Reg::SP_OR_ZR => Some(Reading {
                    count: 2,
                    ..self.address(old, page.offset(imm), |target| Insn::Adr { rd, target })?
                }),
                _ => None,
            },
            (_, Insn::Adr { rd, target }) if destination(old) == Some(rd) => {
                self.address(old, target, |target| Insn::Adr { rd, target })
            }
            (_, Insn::Add { rd, .. }) if destination(old) == Some(rd) && word != old_word => {
                let is_later = following != Some(word) && self.ahead().any(|index| self.original.word(index) == word);
                (!is_later && !matches!(old, Insn::Adr { .. })).then(|| Reading::of(new))
            }
            _ if access(old).is_some() && access(old) == access(new) => match new {
                _ if self.is_dropped_slot_load(old, new) => None,
                Insn::Literal { op, rt, target } => {
                    self.address(old, target, |target| Insn::Literal { op, rt, target })
                }
                _ => Some(Reading::of(new)),
            },
            _ => (word == old_word && !Insn::is_literal(word)).then(|| Reading::of(old)),
        }
    }

    /// The old words that may be next if this one is deleted.
    fn ahead(&self) -> impl Iterator<Item = usize> {
        let later = self.index + 1..self.original.words.len().min(self.index + LOOKAHEAD);
        later.take_while(|&index| is_deletable(self.original.insn(index - 1)))
    }

    fn page(&self, rd: Reg, old: Addr, new: Addr) -> Option<Reading> {
        let layout = &self.pair.layout;
        match (old < layout.old_text.end, new < layout.new_text.end) {
            (true, true) => Some(Reading { code_page: Some(new), ..Reading::of(Insn::Adrp { rd, page: old }) }),
            (false, false) if new + layout.shift == old || self.pair.has_slots_in(old..old + PAGE) => {
                Some(Reading::of(Insn::Adrp { rd, page: new + layout.shift }))
            }
            _ => None,
        }
    }

    /// A linker's `nop` becomes the `adrp` that it was, unless that belongs to a later word.
    fn restored(&self, rd: Reg, new: Addr) -> Option<Reading> {
        let layout = &self.pair.layout;
        let page = (new < layout.new_text.end).then(|| self.original.guess(self.index, rd))??;
        let mut effects = self.ahead().map(|index| Effects::of(self.original.word(index)));
        let next = effects.find(|effects| (effects.reads | effects.writes).contains(rd));
        (page < layout.old_text.end && page == page.page() && next.is_none_or(|next| next.reads.contains(rd)))
            .then(|| Reading { code_page: Some(new), ..Reading::of(Insn::Adrp { rd, page }) })
    }

    /// An instruction that builds or loads from the address `new`.
    fn address(&self, old: Insn, new: Addr, insn: impl Fn(Addr) -> Insn) -> Option<Reading> {
        let is_slot_load = access(old).is_some() && access(insn(new)).is_none();
        let reading = match self.pair.layout.back(new) {
            Some(target) => Reading::of(insn(target)),
            None => {
                let slot = is_slot_load.then(|| self.pair.slot_targets.get(&new).copied());
                let target = slot.unwrap_or_else(|| self.original.guess_address(self.index))?;
                self.pair.layout.old_text.contains(&target).then_some(())?;
                Reading { code_address: Some((target, new)), ..Reading::of(insn(target)) }
            }
        };
        let is_relative = matches!(old, Insn::Adr { .. } | Insn::Literal { .. });
        (!is_relative || is_slot_load || reading.insn == old).then_some(reading)
    }

    /// In `ldr x8, [slot]; ldr x8, [x8]` the first load may go, and the second then looks like it.
    fn is_dropped_slot_load(&self, old: Insn, new: Insn) -> bool {
        if destination(old).is_none() || !self.ahead().any(|index| access(self.original.insn(index)) == access(old)) {
            return false;
        }
        let is_slot =
            |&slot: &Addr| self.pair.has_slots_in(slot..slot + 8) && self.pair.fixups.rebase_at(slot).is_some();
        let Some(slot) = self.original.guess_address(self.index).filter(is_slot) else { return false };
        match new {
            Insn::Literal { target, .. } => self.pair.layout.back(target) != Some(slot),
            Insn::Access { rn, .. } if self.repaged.contains(rn) => true,
            Insn::Access { rn, offset, .. } => self.original.guess(self.index, rn) != Some(slot.offset(-offset)),
            _ => false,
        }
    }
}
