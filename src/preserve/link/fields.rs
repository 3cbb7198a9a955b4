//! Works out the value of one relocated field, and checks it against the image.

use foldhash::HashSet;
use goblin::mach::constants::{S_THREAD_LOCAL_REGULAR, S_THREAD_LOCAL_VARIABLES, S_THREAD_LOCAL_ZEROFILL};
use goblin::mach::relocation::ARM64_RELOC_BRANCH26;

use super::choices::Choices;
use super::derived::{Derived, Verdict, is_half_of_pair};
use super::finished::{FinishedLink, Located, Location, Pointee};
use super::indirect::holds_slots;
use super::locator::Locator;
use super::pieces::Placed;
use crate::addr::Addr;
use crate::arm64::Reg;
use crate::read::Section;
use crate::read::link_inputs::{Common, Referent};
use crate::reloc::{Kind, Operands, Origin, Target, Via, macho_arm64, macho_x86_64};

const UNLISTED: Verdict = Verdict::Assumed("the map does not place the referent");

/// The state of one object's replay.
pub(super) struct Replay<'l, 'a> {
    pub link: &'l FinishedLink<'a>,
    pub placed: &'l Placed<'a>,
    pub choices: Choices,
    pub locator: Locator<'l, 'a>,
    /// The stubs and thunks that have been followed, each with the referent and addend that it reaches.
    pub followed: HashSet<(Addr, Referent, i64)>,
    /// Where the next pointer is likely to be among the image's rebases.
    pub next_rebase: usize,
}

impl<'a> Replay<'_, 'a> {
    /// A fast path for [`Replay::derive`], for an instruction that refers straight to a symbol in the map.
    /// If this is such an instruction, fills in its field and returns its kind and the symbol's address.
    #[inline(always)]
    pub(super) fn derive_direct(
        &mut self,
        Common { r_type, symbol, .. }: Common,
        place: Addr,
        ours: &mut [u8],
        linked: &[u8],
    ) -> Option<(&'static Kind, Addr)> {
        let &Location::Known(Pointee::Local(s)) = self.locator.locate_symbol(symbol) else { return None };
        let word = ours.first_chunk_mut()?;
        let kind = macho_arm64::apply_common(r_type, word, &Operands { s, p: place, ..Operands::default() })?;
        // A branch that differs may go through a stub or a thunk.
        (r_type != ARM64_RELOC_BRANCH26 || linked.first_chunk() == Some(word)).then_some((kind, s))
    }

    /// Fills in `field`, and its bytes at offset `at` in `ours`. `linked` is the same piece in the image.
    ///
    /// A pointer or an assumed field is given the image's bytes, so that only its verdict can report a difference.
    #[inline]
    pub(super) fn derive(&mut self, field: &mut Derived, section: &Section, ours: &mut [u8], linked: &[u8], at: usize) {
        let Located { location, addend } = self.locator.locate(field.relocation.referent, field.relocation.addend);
        field.addend = addend;
        let mut kind = field.kind;
        if let (Location::Known(import @ Pointee::Import(..)), Origin::Page) = (location, kind.formula.origin)
            && let Some(&word) = ours[at..].first_chunk()
            && let Some(helper) = self.link.load_helper(field.place, Reg::rd(u32::from_le_bytes(word)), import)
        {
            (field.kind, field.referent) = (&macho_arm64::BRANCH26, Some(helper));
            return ours[at..at + 4].copy_from_slice(&linked[at..at + 4]);
        }
        if kind.formula.origin == Origin::Zero && kind.field.size == 8 {
            if !self.is_thread_offset(section, location) {
                self.derive_pointer(field, location);
                ours[at..at + 8].copy_from_slice(&linked[at..at + 8]);
                return;
            }
            kind = if self.link.is_arm64 { &macho_arm64::THREAD_OFFSET } else { &macho_x86_64::THREAD_OFFSET };
            field.origin =
                self.link.image.sections.iter().find(|section| is_thread_template(section)).map(|first| first.addr);
        } else if let Some(subtrahend) = field.relocation.subtrahend {
            self.derive_subtrahend(field, subtrahend);
        }
        field.kind = kind;
        let origin = field.origin.unwrap_or_default();
        let (place, stored) = (field.place, || kind.field.read(linked, at).unwrap_or_default());
        let seen = || kind.formula.solve(stored(), place, origin).offset(addend.wrapping_neg());
        field.referent = match (location, kind.formula.target) {
            _ if kind.via == Via::Branch => self.derive_branch(field, location, seen()),
            (_, Target::Slot) => self.derive_slot(field, location, seen, ours, at),
            (Location::Known(Pointee::Local(addr)), _) => Some(addr),
            (Location::Known(Pointee::Absolute(value)), _) => Some(Addr(value)),
            _ => self.take_choice(field, location, seen),
        };
        if location == Location::Unlisted && self.bypasses_class_reference(field) {
            field.kind = macho_arm64::GOT_LOAD_PAGEOFF12[3].relax(ours, at).unwrap_or(kind);
        }
        let operands = field.referent.map(|s| Operands { s, g: s, a: field.addend, p: place, origin, t: false });
        let filled = operands.is_some_and(|operands| field.kind.apply(ours, at, &operands).is_ok());
        if !filled || field.verdict == Verdict::Differs {
            let size = kind.field.size;
            ours[at..at + size].copy_from_slice(&linked[at..at + size]);
            if operands.is_some() || !matches!(field.verdict, Verdict::Assumed(_)) {
                field.verdict = Verdict::Differs;
            }
        } else if matches!(field.verdict, Verdict::Assumed(_))
            && field.relocation.subtrahend.is_some()
            && field.origin.is_none()
        {
            ours[at..at + kind.field.size].copy_from_slice(&linked[at..at + kind.field.size]);
        }
    }

    /// Apple's current linker treats a reference to an Objective-C class as a GOT slot, so a load
    /// from it may have become an `add` that builds the class's address.
    fn bypasses_class_reference(&self, field: &Derived) -> bool {
        let is_references = |section: &Section| section.name == b"__objc_classrefs";
        let (object, Referent::Symbol(index)) = (&self.placed.object, field.relocation.referent) else { return false };
        let home = object
            .symbols
            .get(index as usize)
            .and_then(|symbol| object.image.sections.get(usize::from(symbol.section).wrapping_sub(1)));
        let reached = || self.link.image.section_at(field.referent?);
        field.kind.formula.origin == Origin::OwnPage
            && home.is_some_and(is_references)
            && reached().is_some_and(|section| !is_references(section) && !holds_slots(section))
    }

    /// Whether a pointer in `section` is really an offset. A thread-local descriptor refers to its variable
    /// by an offset into the template that each thread copies.
    fn is_thread_offset(&self, section: &Section, location: Location) -> bool {
        let Location::Known(Pointee::Local(addr)) = location else { return false };
        section.kind() == S_THREAD_LOCAL_VARIABLES && self.link.image.section_at(addr).is_some_and(is_thread_template)
    }

    fn derive_pointer(&mut self, field: &mut Derived, location: Location<'a>) {
        let found = self.link.pointee_near(field.place, &mut self.next_rebase);
        let addend = field.addend;
        field.referent = match found {
            Some(Pointee::Local(addr)) => Some(addr.offset(addend.wrapping_neg())),
            _ => None,
        };
        let agrees = match (location, field.referent) {
            (Location::Known(wanted), slot) if field.kind.formula.target == Target::Slot => {
                slot.is_some_and(|slot| self.link.slots_for(wanted).contains(&slot))
            }
            (Location::Known(Pointee::Import(name, _)), _) => found == Some(Pointee::Import(name, addend)),
            (Location::Known(Pointee::Absolute(value)), _) => {
                found == Some(Pointee::Absolute(value.wrapping_add_signed(addend)))
            }
            (_, referent) => referent.is_some_and(|addr| self.link.admits(location, addr)),
        };
        field.verdict = match location {
            Location::Known(Pointee::Absolute(value)) if field.referent == Some(Addr(value)) => {
                Verdict::Assumed("the linker lets dyld slide an absolute symbol")
            }
            _ if !agrees => Verdict::Differs,
            Location::Unlisted => UNLISTED,
            _ => Verdict::Agrees,
        };
    }

    fn derive_subtrahend(&mut self, field: &mut Derived, subtrahend: Referent) {
        match self.locator.locate(subtrahend, 0).location {
            Location::Known(Pointee::Local(addr)) => field.origin = Some(addr),
            Location::Known(Pointee::Absolute(value)) => field.origin = Some(Addr(value)),
            Location::Known(Pointee::Import(..)) | Location::Namesake(_) | Location::Missing => {
                field.verdict = Verdict::Differs
            }
            Location::Literal(_) | Location::Unlisted => field.verdict = UNLISTED,
        }
    }

    /// The address that a branch goes to: the referent, or a stub or thunk that reaches it. `seen` is the
    /// target of the image's branch, less the addend.
    #[inline]
    fn derive_branch(&mut self, field: &mut Derived, location: Location<'a>, seen: Addr) -> Option<Addr> {
        match location {
            Location::Known(Pointee::Local(addr)) if addr == seen => return Some(addr),
            Location::Namesake(_) if self.link.admits(location, seen) => return Some(seen),
            Location::Known(_) | Location::Namesake(_) => {}
            Location::Missing if self.is_probe(field.relocation.referent) => {
                field.verdict = Verdict::Assumed("the linker replaces a DTrace probe");
                return None;
            }
            _ => return self.take_choice(field, location, || seen),
        }
        let (link, addend) = (self.link, field.addend);
        let wanted = |end: Pointee| match end {
            Pointee::Local(addr) => link.admits(location, addr.offset(addend.wrapping_neg())),
            _ => location == Location::Known(end),
        };
        let first_hop = seen.offset(addend);
        let route = (first_hop, field.relocation.referent, field.relocation.addend);
        if self.followed.contains(&route) || link.branch_reaches(first_hop, wanted) && self.followed.insert(route) {
            field.addend = 0;
            return Some(first_hop);
        }
        match location {
            Location::Known(Pointee::Local(addr)) => Some(addr),
            _ => None,
        }
    }

    fn is_probe(&self, referent: Referent) -> bool {
        self.placed.referent_name(referent).starts_with(b"___dtrace_")
    }

    /// The slot that the field goes through, or the referent if the linker relaxed the load.
    fn derive_slot(
        &self,
        field: &mut Derived,
        location: Location<'a>,
        seen: impl Fn() -> Addr,
        ours: &mut [u8],
        at: usize,
    ) -> Option<Addr> {
        let Location::Known(pointee) = location else { return self.derive_open_slot(field, location, seen, ours, at) };
        let slots = self.link.slots_for(pointee);
        let chosen = if is_half_of_pair(field.kind) { self.choices.get(&field.relocation, true) } else { Some(seen()) };
        match (chosen.filter(|slot| slots.contains(slot)), pointee) {
            (None, Pointee::Local(addr)) if field.kind.relaxed().is_some() => {
                field.kind = field.kind.relax(ours, at).ok()?;
                Some(addr)
            }
            (slot, _) => slot.or(slots.first().copied()),
        }
    }

    /// As [`Replay::derive_slot`], for a referent whose address the map does not give.
    fn derive_open_slot(
        &self,
        field: &mut Derived,
        location: Location<'a>,
        seen: impl Fn() -> Addr,
        ours: &mut [u8],
        at: usize,
    ) -> Option<Addr> {
        let link = self.link;
        let addr = self.take_choice(field, Location::Unlisted, seen).filter(|_| location != Location::Missing)?;
        let mut is_slot = link.image.section_at(addr).is_some_and(holds_slots);
        if let Location::Namesake(_) = location {
            // The end of one segment may be the first slot of the next.
            is_slot &= matches!(link.pointee(addr), Some(Pointee::Local(to)) if link.admits(location, to));
            field.verdict = if is_slot || link.admits(location, addr) { Verdict::Agrees } else { Verdict::Differs };
        }
        if !is_slot {
            field.kind = field.kind.relax(ours, at).ok()?;
        }
        Some(addr)
    }

    /// The address that the linker chose for a referent whose address the map does not give. If that choice
    /// is not a possible one, the field differs.
    fn take_choice(&self, field: &mut Derived, location: Location<'a>, seen: impl Fn() -> Addr) -> Option<Addr> {
        if location == Location::Unlisted {
            field.verdict = UNLISTED;
        }
        if field.relocation.subtrahend.is_some() && field.origin.is_none() {
            return None;
        }
        let via_slot = field.kind.formula.target == Target::Slot;
        let chosen =
            if is_half_of_pair(field.kind) { self.choices.get(&field.relocation, via_slot) } else { Some(seen()) };
        let chosen = chosen.filter(|&addr| self.link.admits(location, addr));
        if chosen.is_none() {
            field.verdict = Verdict::Differs;
        }
        chosen
    }
}

fn is_thread_template(section: &Section) -> bool {
    matches!(section.kind(), S_THREAD_LOCAL_REGULAR | S_THREAD_LOCAL_ZEROFILL)
}
