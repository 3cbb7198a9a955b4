//! Works out one relocated field.

use goblin::mach::constants::{S_THREAD_LOCAL_REGULAR, S_THREAD_LOCAL_VARIABLES, S_THREAD_LOCAL_ZEROFILL};
use goblin::mach::relocation::ARM64_RELOC_BRANCH26;

use super::indirect::holds_slots;
use super::replay::Replay;
use super::{Link, Location, Pointee};
use crate::addr::Addr;
use crate::arm64::Reg;
use crate::error::{Result, error};
use crate::read::Section;
use crate::read::link_inputs::{Common, Referent, Relocation};
use crate::reloc::{Kind, Operands, Origin, Target, Via, macho_arm64, macho_x86_64};

/// How a field of the image compares with what its relocation asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It does, perhaps through a stub or thunk, or with a slot bypassed.
    Agrees,
    /// The image's value was taken on trust, for this reason.
    Assumed(&'static str),
    Differs,
}

/// A relocation with its operands.
#[derive(Clone, Copy)]
pub(crate) struct Derived {
    pub relocation: Relocation,
    /// The row that the linker applied, after any relaxation.
    pub kind: &'static Kind,
    pub place: Addr,
    /// The address used: the referent's, or its stub's, thunk's or slot's. `None` for an import.
    pub referent: Option<Addr>,
    pub addend: i64,
    /// What a difference or a distance counts from.
    pub origin: Option<Addr>,
    pub verdict: Verdict,
}

impl Derived {
    #[inline(always)]
    pub(super) fn new(relocation: Relocation, kind: &'static Kind, place: Addr, referent: Option<Addr>) -> Self {
        Self { relocation, kind, place, referent, addend: 0, origin: None, verdict: Verdict::Agrees }
    }
}

const UNLISTED: Verdict = Verdict::Assumed("the map does not place the referent");

impl Link<'_> {
    /// The table's row for a relocation.
    #[inline(always)]
    pub fn kind(&self, section: &Section, relocation: &Relocation) -> Result<&'static Kind> {
        let &Relocation { offset, r_type, size, pcrel, .. } = relocation;
        let length = size.trailing_zeros() as u8;
        let kind = match self.is_arm64 {
            true => macho_arm64::lookup(r_type, length, pcrel, &section.data[offset as usize..]),
            false => macho_x86_64::lookup(r_type, length, pcrel),
        };
        kind.ok_or_else(|| {
            error!(Malformed, "the relocation at {}+{offset:#x} is of no known kind", section.full_name())
        })
    }
}

impl<'a> Replay<'_, 'a> {
    /// The short way through [`Replay::derive`], for an instruction that goes straight to a symbol in the
    /// map. If this is one, fills it in and returns the row and the symbol's address.
    #[inline(always)]
    pub(super) fn derive_direct(
        &mut self,
        Common { r_type, symbol, .. }: Common,
        place: Addr,
        ours: &mut [u8],
        linked: &[u8],
    ) -> Option<(&'static Kind, Addr)> {
        let &Location::Known(Pointee::Local(s)) = self.locate_symbol(symbol) else { return None };
        let word = ours.first_chunk_mut()?;
        let kind = macho_arm64::apply_common(r_type, word, &Operands { s, p: place, ..Operands::default() })?;
        // A branch that differs may go through a stub or a thunk.
        (r_type != ARM64_RELOC_BRANCH26 || linked.first_chunk() == Some(word)).then_some((kind, s))
    }

    /// Fills in `field` and its bytes at `at` in `ours`. `linked` is the same piece in the image.
    /// A pointer or an assumed field takes the image's bytes, so that only the verdict counts.
    #[inline]
    pub(super) fn derive(&mut self, field: &mut Derived, section: &Section, ours: &mut [u8], linked: &[u8], at: usize) {
        let (location, addend) = self.locate(field.relocation.referent, field.relocation.addend);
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

    /// A thread-local descriptor points to its variable by an offset into the threads' template.
    fn is_thread_offset(&self, section: &Section, location: Location) -> bool {
        section.kind() == S_THREAD_LOCAL_VARIABLES
            && matches!(location, Location::Known(Pointee::Local(addr)) if self.link.image.section_at(addr).is_some_and(is_thread_template))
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
        match self.locate(subtrahend, 0).0 {
            Location::Known(Pointee::Local(addr)) => field.origin = Some(addr),
            Location::Known(Pointee::Absolute(value)) => field.origin = Some(Addr(value)),
            Location::Known(Pointee::Import(..)) | Location::Namesake(_) | Location::Missing => {
                field.verdict = Verdict::Differs
            }
            Location::Literal(_) | Location::Unlisted => field.verdict = UNLISTED,
        }
    }

    /// `seen` is where the image's branch goes, less the addend.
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
        if self.followed.contains(&route) || link.leads_to(first_hop, wanted) && self.followed.insert(route) {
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
        let chosen = if is_half_of_pair(field.kind) { self.choice(&field.relocation, true) } else { Some(seen()) };
        match (chosen.filter(|slot| slots.contains(slot)), pointee) {
            (None, Pointee::Local(addr)) if field.kind.relaxed().is_some() => {
                field.kind = field.kind.relax(ours, at).ok()?;
                Some(addr)
            }
            (slot, _) => slot.or(slots.first().copied()),
        }
    }

    /// The same, if the map leaves the referent open.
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

    /// The linker's choice for a referent that the map leaves open, if it is a possible one.
    fn take_choice(&self, field: &mut Derived, location: Location<'a>, seen: impl Fn() -> Addr) -> Option<Addr> {
        if location == Location::Unlisted {
            field.verdict = UNLISTED;
        }
        if field.relocation.subtrahend.is_some() && field.origin.is_none() {
            return None;
        }
        let via_slot = field.kind.formula.target == Target::Slot;
        let chosen = if is_half_of_pair(field.kind) { self.choice(&field.relocation, via_slot) } else { Some(seen()) };
        let chosen = chosen.filter(|&addr| self.link.admits(location, addr));
        if chosen.is_none() {
            field.verdict = Verdict::Differs;
        }
        chosen
    }
}

/// Whether the field holds only a page, or only an offset in one.
#[inline]
pub(super) fn is_half_of_pair(kind: &Kind) -> bool {
    matches!(kind.formula.origin, Origin::Page | Origin::OwnPage)
}

fn is_thread_template(section: &Section) -> bool {
    matches!(section.kind(), S_THREAD_LOCAL_REGULAR | S_THREAD_LOCAL_ZEROFILL)
}
