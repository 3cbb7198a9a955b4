//! Reads, from an `adrp` and its partner, which address the linker chose for a referent.
//!
//! Sometimes the map does not say where a referent is, as with a string that has several copies. A pointer
//! or a displacement then shows the whole address. But each instruction of a pair shows only a part of it,
//! and either may have been rewritten since the link. So the evidence of all the references in a piece is
//! gathered first. If that is not enough, the whole section is surveyed.

use foldhash::HashMap;

use super::derived::{Derived, is_half_of_pair};
use super::finished::{Located, Location, Pointee};
use super::locator::Locator;
use super::pieces::Piece;
use crate::addr::Addr;
use crate::arm64::{Insn, Reg};
use crate::error::Result;
use crate::preserve::trace::{Words, trace};
use crate::read::link_inputs::{Referent, Relocation};
use crate::reloc::{Kind, Origin, Target};

/// How many instructions after a removed `add` are searched for its users.
const USER_SPAN: usize = 1024;

/// What the references that share one choice have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    referent: Referent,
    addend: i64,
    /// Whether the references go through a GOT slot.
    via_slot: bool,
}

/// The linker's choices for the references of one object.
#[derive(Default)]
pub(super) struct Choices {
    /// The address chosen for each referent or its slot, without the addend.
    made: HashMap<Key, Addr>,
    /// The section whose references have all been read.
    surveyed: Option<usize>,
    /// The evidence for choices not yet made. It is empty between pieces.
    evidence: HashMap<Key, Evidence>,
}

/// What the references to one address show. Every address here includes the addend.
#[derive(Clone, Copy, Default)]
struct Evidence {
    /// The whole address, as an instruction builds or accesses it.
    whole: Option<Addr>,
    /// The address built by an instruction that replaced the `adrp`. ld64 may have folded a user's offset into it.
    early: Option<Addr>,
    /// The register and the page of the last `adrp`.
    page: Option<(Reg, Addr)>,
    /// The page offset in the `adrp`'s partner.
    low: Option<u64>,
}

/// One piece of code, in the object and in the image.
struct Versions<'w> {
    own: Words<'w>,
    linked: Words<'w>,
    /// The address that each instruction of the image builds or uses. It is filled in on first use.
    made: Vec<Option<Addr>>,
}

impl Choices {
    /// The address of the referent or its slot, as [`ChoiceReader::read`] found it.
    pub(super) fn get(&self, relocation: &Relocation, via_slot: bool) -> Option<Addr> {
        self.made.get(&Key { referent: relocation.referent, addend: relocation.addend, via_slot }).copied()
    }
}

/// Reads choices from the image into `choices`.
pub(super) struct ChoiceReader<'r, 'l, 'a> {
    pub locator: &'r mut Locator<'l, 'a>,
    pub choices: &'r mut Choices,
}

impl<'a> ChoiceReader<'_, '_, 'a> {
    /// Reads the choices that `fields` depend on. The fields belong to `piece`, whose bytes in the image are `linked`.
    pub(super) fn read<'f>(
        &mut self,
        piece: &Piece,
        addr: Addr,
        linked: &[u8],
        fields: impl Iterator<Item = &'f Derived>,
    ) -> Result<()> {
        if self.choices.surveyed == Some(piece.section) {
            return Ok(());
        }
        // A survey may end in guesses. Forget the last section's guesses, as this section may have better evidence.
        if self.choices.surveyed.take().is_some() {
            self.choices.made.clear();
        }
        let mut code = self.versions(piece, addr, linked);
        fields.for_each(|field| self.note(&mut code, field.place, field.kind, &field.relocation));
        if self.choices.evidence.values().any(|seen| seen.whole.or(seen.early).is_none()) {
            self.survey(piece.section)?;
        }
        for (key, seen) in std::mem::take(&mut self.choices.evidence) {
            if let Some(addr) = self.conclude(key, &seen) {
                self.choices.made.insert(key, addr);
            }
        }
        Ok(())
    }

    fn survey(&mut self, number: usize) -> Result<()> {
        let (placed, section) = (self.locator.placed, &self.locator.placed.object.image.sections[number]);
        let mut relocations = placed.object.ascending_relocations(section)?;
        for piece in placed.pieces_in(number) {
            let Some((addr, linked)) = self.locator.linked(piece)? else { continue };
            let mut code = self.versions(piece, addr, linked);
            relocations.skip_to(piece.range.start);
            while let Some(relocation) = relocations.next_before(piece.range.end).transpose()? {
                let place = addr + (u64::from(relocation.offset) - piece.range.start);
                self.note(&mut code, place, self.locator.link.relocation_kind(section, &relocation)?, &relocation);
            }
        }
        self.choices.surveyed = Some(number);
        Ok(())
    }

    fn versions<'w>(&self, piece: &Piece, addr: Addr, linked: &'w [u8]) -> Versions<'w>
    where
        'a: 'w,
    {
        Versions {
            own: Words::new(addr, self.locator.placed.bytes(piece)),
            linked: Words::new(addr, linked),
            made: Vec::new(),
        }
    }

    /// Adds the evidence of the image's instruction at one reference.
    #[inline]
    fn note(&mut self, code: &mut Versions, place: Addr, kind: &Kind, relocation: &Relocation) {
        let key = Key {
            referent: relocation.referent,
            addend: relocation.addend,
            via_slot: kind.formula.target == Target::Slot,
        };
        if !is_half_of_pair(kind) || !self.is_open(key) || self.choices.made.contains_key(&key) {
            return;
        }
        let mut seen = self.choices.evidence.get(&key).copied().unwrap_or_default();
        if let Some(index) = code.linked.index(place).filter(|_| seen.whole.is_none()) {
            match (kind.formula.origin, code.linked.insn(index)) {
                (_, Insn::Adrp { rd, page }) => seen.page = Some((rd, page)),
                (Origin::Page, Insn::Adr { target, .. } | Insn::Literal { target, .. }) => {
                    seen.early = Some(target).filter(|&addr| self.is_possible(key, addr)).or(seen.early);
                }
                (Origin::Page, _) => {}
                (_, Insn::Nop) => seen.whole = self.shown_by_users(key, code, index),
                _ => self.note_low_half(key, kind, code, index, &mut seen),
            }
        }
        self.choices.evidence.insert(key, seen);
    }

    fn note_low_half(&mut self, key: Key, kind: &Kind, code: &mut Versions, index: usize, seen: &mut Evidence) {
        let word = code.linked.word(index);
        let low = match code.linked.insn(index) {
            Insn::Adr { target, .. } | Insn::Literal { target, .. } => {
                seen.whole = Some(target).filter(|&addr| self.is_possible(key, addr));
                return;
            }
            Insn::Add { imm, .. } => imm as u64,
            _ => kind.field.decode(word.into()) as u64,
        };
        seen.low = Some(low);
        // Tracing is slow, and is not needed for a pair that is still as the compiler wrote it.
        let is_intact = u64::from(word ^ code.own.word(index)) & !kind.field.mask() == 0;
        let joined = seen.page.filter(|&(reg, _)| is_intact && reg == Reg::rn(word)).map(|(_, page)| page + low);
        seen.whole = joined
            .filter(|&addr| self.is_possible(key, addr))
            .or_else(|| self.made_at(code, index).filter(|&addr| self.is_possible(key, addr)));
    }

    /// The result that the removed `add` at `index` would have had, found from an instruction that took
    /// over its work.
    fn shown_by_users(&mut self, key: Key, code: &mut Versions, index: usize) -> Option<Addr> {
        let Insn::Add { rd, .. } = code.own.insn(index) else { return None };
        for user in (index + 1..code.own.len()).take(USER_SPAN) {
            let (own, is_changed) = (code.own.insn(user), code.own.word(user) != code.linked.word(user));
            if let Some(offset) = own.offset_from(rd).filter(|_| is_changed)
                && let Some(addr) = self.made_at(code, user).map(|made| made.offset(-offset))
                && self.is_possible(key, addr)
            {
                return Some(addr);
            }
            if matches!(own, Insn::Adrp { rd: other, .. } if other == rd) {
                break;
            }
        }
        None
    }

    fn made_at(&self, Versions { linked, made, .. }: &mut Versions, index: usize) -> Option<Addr> {
        if made.is_empty() {
            made.resize(linked.len(), None);
            trace([*linked], &self.locator.link.fixed_slots, |index, [step]| {
                made[index] = step.accessed.or(step.result)
            });
        }
        made[index]
    }

    /// Whether the linker had a choice for this key, so that the map alone does not give the address.
    #[inline]
    fn is_open(&mut self, Key { referent, addend, via_slot }: Key) -> bool {
        match self.locator.locate(referent, addend).location {
            Location::Known(_) if !via_slot => false,
            Location::Known(pointee @ Pointee::Local(_)) => !self.locator.link.slots_for(pointee).is_empty(),
            Location::Known(pointee) => self.locator.link.slots_for(pointee).len() > 1,
            Location::Literal(_) | Location::Namesake(_) | Location::Unlisted => true,
            Location::Missing => false,
        }
    }

    /// Whether the linker can have chosen `addr`, which includes the addend.
    fn is_possible(&mut self, Key { referent, addend, via_slot }: Key, addr: Addr) -> bool {
        let Located { location, addend } = self.locator.locate(referent, addend);
        match location {
            Location::Known(pointee) => self.locator.link.slots_for(pointee).contains(&addr),
            _ if via_slot => self.locator.link.admits(Location::Unlisted, addr),
            _ => self.locator.link.admits(location, addr.offset(addend.wrapping_neg())),
        }
    }

    fn conclude(&mut self, key: Key, seen: &Evidence) -> Option<Addr> {
        let Located { location, addend } = self.locator.locate(key.referent, key.addend);
        let page = seen.page.map(|(_, page)| page);
        let joined = || page.zip(seen.low).map(|(page, low)| page + low).filter(|&addr| self.is_possible(key, addr));
        let shown = seen.whole.or(seen.early).or_else(joined).map(|addr| addr.offset(addend.wrapping_neg()));
        shown.or_else(|| match location {
            // Rewrites have removed every instruction that showed the address, so take any address that is
            // possible.
            Location::Literal(literal) => Some(self.locator.link.literals.find(&literal)?.addr),
            Location::Namesake(name) => self.locator.link.namesakes(name).first().copied(),
            Location::Unlisted => Some(
                (page.unwrap_or(self.locator.link.image.base()) + seen.low.unwrap_or(0)).offset(addend.wrapping_neg()),
            ),
            _ => None,
        })
    }
}
