//! Reads the linker's choice of address from an `adrp` and its partner.
//!
//! Where the map leaves a referent open, a pointer or a displacement shows the whole address. Each
//! instruction of a pair shows only a part, and either may have been rewritten since. So the
//! evidence of all references in a section is gathered first.

use foldhash::HashMap;
use goblin::mach::relocation::{ARM64_RELOC_BRANCH26, ARM64_RELOC_UNSIGNED};

use super::fields::is_half_of_pair;
use super::replay::Replay;
use super::{Location, Piece, Pointee};
use crate::addr::Addr;
use crate::arm64::Insn;
use crate::error::Result;
use crate::preserve::trace::{Words, trace};
use crate::read::Section;
use crate::read::link_inputs::{Referent, Relocation};
use crate::reloc::{Kind, Origin, Target};

/// A referent, an addend, and whether the reference asks for a slot.
pub(super) type Key = (Referent, i64, bool);

/// What the references to one address show. All of it includes the addend.
#[derive(Default)]
struct Evidence {
    whole: Option<Addr>,
    page: Option<Addr>,
    low: Option<u64>,
}

impl<'a> Replay<'_, 'a> {
    /// The referent's or slot's address, as [`Replay::read_choices`] found it.
    pub(super) fn choice(&self, relocation: &Relocation, via_slot: bool) -> Option<Addr> {
        self.choices.get(&(relocation.referent, relocation.addend, via_slot)).copied()
    }

    pub(super) fn read_choices(&mut self, section: &Section, pieces: &[(&Piece, &[Relocation])]) -> Result<()> {
        let mut evidence: HashMap<Key, Evidence> = HashMap::default();
        for &(piece, relocations) in pieces {
            let Some((addr, linked)) = self.linked(piece)? else { continue };
            let (code, mut traced) = (Words::new(addr, linked), None);
            for relocation in
                relocations.iter().filter(|r| !matches!(r.r_type, ARM64_RELOC_BRANCH26 | ARM64_RELOC_UNSIGNED))
            {
                let kind = self.link.kind(section, relocation)?;
                let key = (relocation.referent, relocation.addend, kind.formula.target == Target::Slot);
                if !is_half_of_pair(kind) || !self.is_open(key) {
                    continue;
                }
                let seen = evidence.entry(key).or_default();
                let index = piece.addr_of(relocation.offset.into()).and_then(|place| code.index(place));
                if let Some(index) = index.filter(|_| seen.whole.is_none()) {
                    let made = || traced.get_or_insert_with(|| self.addresses_made(code))[index];
                    let whole = seen.note(kind, code, index, made);
                    seen.whole = whole.filter(|&addr| self.is_possible(key, addr));
                }
            }
        }
        for (key, seen) in evidence {
            if let Some(addr) = self.conclude(key, &seen) {
                self.choices.insert(key, addr);
            }
        }
        Ok(())
    }

    #[inline]
    fn is_open(&mut self, (referent, addend, via_slot): Key) -> bool {
        match self.locate(referent, addend).0 {
            Location::Known(_) if !via_slot => false,
            Location::Known(pointee @ Pointee::Local(_)) => !self.link.slots_for(pointee).is_empty(),
            Location::Known(pointee) => self.link.slots_for(pointee).len() > 1,
            Location::Literal(_) | Location::Unlisted => true,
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
        let joined = seen.page.zip(seen.low).map(|(page, low)| page + low).filter(|&addr| self.is_possible(key, addr));
        let shown = seen.whole.or(joined).map(|addr| addr.offset(addend.wrapping_neg()));
        shown.or_else(|| match location {
            // Rewrites have removed every use, or left only one that another instruction makes.
            Location::Literal(literal) => Some(self.link.literals.find(&literal)?.0),
            Location::Unlisted => Some(
                (seen.page.unwrap_or(self.link.image.base()) + seen.low.unwrap_or(0)).offset(addend.wrapping_neg()),
            ),
            _ => None,
        })
    }

    fn addresses_made(&self, code: Words) -> Vec<Option<Addr>> {
        let mut made = vec![None; code.len()];
        trace([code], &self.link.fixed_slots, |index, [step]| made[index] = step.accessed.or(step.result));
        made
    }
}

impl Evidence {
    /// Takes in the image's instruction at one reference, and returns the whole address if it
    /// shows that. `made` is the address that the instruction builds or uses.
    fn note(&mut self, kind: &Kind, code: Words, index: usize, made: impl FnOnce() -> Option<Addr>) -> Option<Addr> {
        match code.insn(index) {
            Insn::Adrp { page, .. } => self.page = Some(page),
            Insn::Adr { target, .. } | Insn::Literal { target, .. } => return Some(target),
            Insn::Nop => {}
            _ if kind.formula.origin == Origin::Page => {}
            insn => {
                let low = match insn {
                    Insn::Add { imm, .. } => imm,
                    _ => kind.field.decode(code.word(index).into()),
                };
                self.low = Some(low as u64);
                return made();
            }
        }
        None
    }
}
