//! Reads the linker's choice of address from an `adrp` and its partner.
//!
//! Where the map leaves a referent open, a pointer or a displacement shows the whole address. Each
//! instruction of a pair shows only a part, and either may have been rewritten since. So the
//! evidence of all references in a piece is gathered first, and if that is not enough, in its section.

use foldhash::HashMap;

use super::fields::is_half_of_pair;
use super::replay::Replay;
use super::{Derived, Location, Piece, Pointee};
use crate::addr::Addr;
use crate::arm64::{Insn, Reg};
use crate::error::Result;
use crate::preserve::trace::{Words, trace};
use crate::read::link_inputs::{Referent, Relocation};
use crate::reloc::{Kind, Origin, Target};

/// How many instructions past a removed `add` its users are looked for.
const USER_SPAN: usize = 1024;

/// A referent, an addend, and whether the reference asks for a slot.
type Key = (Referent, i64, bool);

/// The choices for one object.
#[derive(Default)]
pub(super) struct Choices {
    /// The referent's or slot's address, without the addend.
    made: HashMap<Key, Addr>,
    /// The section whose references have all been read.
    surveyed: Option<usize>,
    /// Empty between pieces.
    evidence: HashMap<Key, Evidence>,
}

/// What the references to one address show. All of it includes the addend.
#[derive(Clone, Copy, Default)]
struct Evidence {
    /// What an instruction ends up with, or accesses.
    whole: Option<Addr>,
    /// What took the place of the `adrp` builds. ld64 may have folded a user's offset into it.
    early: Option<Addr>,
    /// What the last `adrp` leaves, and where.
    page: Option<(Reg, Addr)>,
    low: Option<u64>,
}

/// One piece of code, in the object and in the image.
struct Versions<'w> {
    own: Words<'w>,
    linked: Words<'w>,
    /// The address that each instruction of the image builds or uses, once one has been asked for.
    made: Vec<Option<Addr>>,
}

impl<'a> Replay<'_, 'a> {
    /// The referent's or slot's address, as [`Replay::read_choices`] found it.
    pub(super) fn choice(&self, relocation: &Relocation, via_slot: bool) -> Option<Addr> {
        self.choices.made.get(&(relocation.referent, relocation.addend, via_slot)).copied()
    }

    /// Makes the choices that some of a piece's fields need.
    pub(super) fn read_choices<'f>(
        &mut self,
        piece: &Piece,
        addr: Addr,
        linked: &[u8],
        fields: impl Iterator<Item = &'f Derived>,
    ) -> Result<()> {
        if self.choices.surveyed == Some(piece.section) {
            return Ok(());
        }
        // A survey ends in guesses, which another section's evidence may beat.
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
        let (placed, section) = (self.placed, &self.placed.object.image.sections[number]);
        let mut relocations = placed.object.ascending_relocations(section)?;
        for piece in placed.pieces_in(number) {
            let Some((addr, linked)) = self.linked(piece)? else { continue };
            let mut code = self.versions(piece, addr, linked);
            relocations.skip_to(piece.range.start);
            while let Some(relocation) = relocations.next_before(piece.range.end).transpose()? {
                let place = addr + (u64::from(relocation.offset) - piece.range.start);
                self.note(&mut code, place, self.link.kind(section, &relocation)?, &relocation);
            }
        }
        self.choices.surveyed = Some(number);
        Ok(())
    }

    fn versions<'w>(&self, piece: &Piece, addr: Addr, linked: &'w [u8]) -> Versions<'w>
    where
        'a: 'w,
    {
        Versions { own: Words::new(addr, self.placed.bytes(piece)), linked: Words::new(addr, linked), made: Vec::new() }
    }

    /// Takes in the image's instruction at one reference.
    #[inline]
    fn note(&mut self, code: &mut Versions, place: Addr, kind: &Kind, relocation: &Relocation) {
        let key = (relocation.referent, relocation.addend, kind.formula.target == Target::Slot);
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
        // Tracing is slow, and a pair that is as the compiler wrote it needs none.
        let is_intact = u64::from(word ^ code.own.word(index)) & !kind.field.mask() == 0;
        let joined = seen.page.filter(|&(reg, _)| is_intact && reg == Reg::rn(word)).map(|(_, page)| page + low);
        seen.whole = joined
            .filter(|&addr| self.is_possible(key, addr))
            .or_else(|| self.made_at(code, index).filter(|&addr| self.is_possible(key, addr)));
    }

    /// The result of the `add` at `index`, which is gone, from an instruction that took over its work.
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
            trace([*linked], &self.link.fixed_slots, |index, [step]| made[index] = step.accessed.or(step.result));
        }
        made[index]
    }

    #[inline]
    fn is_open(&mut self, (referent, addend, via_slot): Key) -> bool {
        match self.locate(referent, addend).0 {
            Location::Known(_) if !via_slot => false,
            Location::Known(pointee @ Pointee::Local(_)) => !self.link.slots_for(pointee).is_empty(),
            Location::Known(pointee) => self.link.slots_for(pointee).len() > 1,
            Location::Literal(_) | Location::Namesake(_) | Location::Unlisted => true,
            Location::Missing => false,
        }
    }

    /// `addr` includes the addend.
    fn is_possible(&mut self, (referent, addend, via_slot): Key, addr: Addr) -> bool {
        match self.locate(referent, addend) {
            (Location::Known(pointee), _) => self.link.slots_for(pointee).contains(&addr),
            (_, _) if via_slot => self.link.admits(Location::Unlisted, addr),
            (location, addend) => self.link.admits(location, addr.offset(addend.wrapping_neg())),
        }
    }

    fn conclude(&mut self, key: Key, seen: &Evidence) -> Option<Addr> {
        let (location, addend) = self.locate(key.0, key.1);
        let page = seen.page.map(|(_, page)| page);
        let joined = || page.zip(seen.low).map(|(page, low)| page + low).filter(|&addr| self.is_possible(key, addr));
        let shown = seen.whole.or(seen.early).or_else(joined).map(|addr| addr.offset(addend.wrapping_neg()));
        shown.or_else(|| match location {
            // Rewrites have removed every use, or left only one that another instruction makes.
            Location::Literal(literal) => Some(self.link.literals.find(&literal)?.0),
            Location::Namesake(name) => self.link.namesakes(name).first().copied(),
            Location::Unlisted => {
                Some((page.unwrap_or(self.link.image.base()) + seen.low.unwrap_or(0)).offset(addend.wrapping_neg()))
            }
            _ => None,
        })
    }
}
