//! What each relocation refers to, and the way by which it gets there.
//!
//! Every pass reads relocations through [`MachOLink::for_each_reference`], so the pass that reserves a
//! stub or slot and the pass that uses it cannot disagree. Decoding twice is cheaper than storing.

use goblin::mach::constants::{S_THREAD_LOCAL_REGULAR, S_THREAD_LOCAL_VARIABLES, S_THREAD_LOCAL_ZEROFILL};

use super::globals::Definition;
use super::link::{MachOLink, Reach, Referee};
use super::unit::{Fate, Meaning, Role, Spot};
use crate::error::{Context, Error, Result, bail, error};
use crate::read::Section;
use crate::read::link_inputs::{Common, Referent, Relocation};
use crate::reloc::{Kind, Origin, Via, macho_arm64, macho_x86_64};
use crate::resolve::Arch;

/// The way by which a reference gets to its referee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The field holds the referee's address, or a distance to it.
    Direct,
    /// A whole pointer, which dyld slides or binds.
    Pointer,
    /// A load from a slot, relaxed into an instruction that builds the address itself.
    Relaxed,
    Stub,
    Got,
    ThreadPointer,
    /// A thread-local's offset in the template that each thread copies.
    ThreadOffset,
}

/// A relocation with its names resolved.
#[derive(Clone, Copy)]
pub struct Reference {
    pub relocation: Relocation,
    /// Where the relocated field is.
    pub place: Spot,
    /// The kind of relocation. For a page offset this is always the kind for an `add`, because reading the
    /// instruction to learn its scale would make every pass touch all the code. [`MachOLink::exact_kind`] gives
    /// the real kind.
    pub kind: &'static Kind,
    pub referee: Referee,
    /// The distance from the referee. For a section-relative relocation, the referee is the start of an atom.
    pub addend: i64,
    pub subtrahend: Option<Referee>,
}

/// A referee, and the part of the addend that still has to be added to its address.
pub struct Resolved {
    pub referee: Referee,
    pub addend: i64,
}

/// A reference in words.
pub struct Description {
    pub place: String,
    /// The name of the referent.
    pub name: String,
}

/// A [`Common`] relocation whose route is [`Route::Direct`], and that has no [`MachOLink::objection`].
#[derive(Clone, Copy)]
pub struct Direct {
    pub r_type: u8,
    pub place: Spot,
    pub referee: Referee,
}

impl MachOLink<'_> {
    /// Visits the relocations of one input section that lie in kept atoms. A [`Direct`] relocation is first
    /// offered to `shortcut`, which returns whether it has dealt with it. Both callbacks get `state`.
    #[inline(always)]
    pub fn for_each_reference<S: ?Sized>(
        &self,
        unit_index: u32,
        section_index: usize,
        state: &mut S,
        shortcut: impl Fn(&mut S, Direct) -> bool,
        mut visit: impl FnMut(&mut S, &Reference) -> Result<()>,
    ) -> Result<()> {
        let unit = &self.units[unit_index as usize];
        let (section, input) = (&unit.object.image.sections[section_index], &unit.input_sections[section_index]);
        if section.header.nreloc == 0 || input.role == Role::Omitted {
            return Ok(());
        }
        let mut index = input.atoms.end - 1;
        let mut kept_place = |offset: u32| {
            if offset.wrapping_sub(unit.atoms[index].offset) >= unit.atoms[index].size {
                index = unit
                    .spot_near(section_index, offset.into(), &mut (index as u32))
                    .map_or(index, |s| s.atom as usize);
            }
            let atom = &unit.atoms[index];
            (atom.fate == Fate::Kept).then(|| Spot { atom: index as u32, offset: offset - atom.offset })
        };
        let mut relocations = unit.object.relocations(section).context(|| unit.origin)?;
        loop {
            relocations.take_common(|Common { offset, r_type, symbol }| {
                let Some(place) = kept_place(offset) else { return true };
                let referee = self.direct_referee(unit_index, unit.meanings[symbol as usize]);
                referee.is_some_and(|referee| shortcut(state, Direct { r_type, place, referee }))
            });
            let Some(relocation) = relocations.next().transpose().context(|| unit.origin)? else { return Ok(()) };
            if let Some(place) = kept_place(relocation.offset)
                && (input.role != Role::EhFrame || relocation.subtrahend.is_none())
            {
                let reference = self.reference(unit_index, relocation, place);
                visit(state, &reference.context(|| unit.describe(section_index, relocation.offset))?)?;
            }
        }
    }

    /// The referee, if any instruction may refer straight to it.
    #[inline(always)]
    fn direct_referee(&self, unit: u32, meaning: Meaning) -> Option<Referee> {
        match meaning {
            Meaning::Local(spot) => Some(Referee::Local { unit, spot }),
            Meaning::Global(id) => self.is_direct[id as usize].then_some(Referee::Global(id)),
            Meaning::Absolute | Meaning::Nothing => None,
        }
    }

    /// The kind of a relocation, given the bytes from its place on.
    #[inline(always)]
    pub fn exact_kind(&self, relocation: &Relocation, at: &[u8]) -> Option<&'static Kind> {
        let (r_type, length, pcrel) = (relocation.r_type, relocation.size.trailing_zeros() as u8, relocation.pcrel);
        match self.settings.target.arch {
            Arch::Arm64 => macho_arm64::lookup(r_type, length, pcrel, at),
            Arch::X86_64 => macho_x86_64::lookup(r_type, length, pcrel),
        }
    }

    #[inline(always)]
    fn reference(&self, unit: u32, relocation: Relocation, place: Spot) -> Result<Reference> {
        let Relocation { r_type, size, pcrel, .. } = relocation;
        let Some(kind) = self.exact_kind(&relocation, &[0; 4]) else {
            let relative = if pcrel { "pc-relative" } else { "absolute" };
            bail!(Refused, "relocation type {r_type} is not defined for a {size}-byte {relative} field");
        };
        let Resolved { referee, addend } = self.referee(unit, relocation.referent, relocation.addend)?;
        let subtrahend = match relocation.subtrahend {
            Some(referent) => Some(self.referee(unit, referent, 0)?.referee),
            None => None,
        };
        Ok(Reference { relocation, place, kind, referee, addend, subtrahend })
    }

    /// Resolves one of a unit's referents.
    #[inline(always)]
    pub fn referee(&self, unit: u32, referent: Referent, addend: i64) -> Result<Resolved> {
        let own = &self.units[unit as usize];
        let found = match referent {
            Referent::Symbol(index) => match own.meanings[index as usize] {
                Meaning::Local(spot) => Some((Referee::Local { unit, spot }, addend)),
                Meaning::Global(id) => Some((Referee::Global(id), addend)),
                Meaning::Absolute => Some((Referee::Absolute(own.symbol(index).value), addend)),
                Meaning::Nothing => None,
            },
            Referent::Section(index) => own.atom_at(index as usize, addend).map(|atom| {
                let rest = addend.wrapping_sub(own.atoms[atom as usize].offset.into());
                (Referee::Local { unit, spot: Spot { atom, offset: 0 } }, rest)
            }),
        };
        found
            .map(|(referee, addend)| Resolved { referee, addend })
            .ok_or_else(|| error!(Refused, "it refers to {}, which has no place in an image", own.name_of(referent)))
    }

    fn section_kind(&self, referee: Referee) -> Option<u32> {
        self.home(referee).map(|(unit, spot)| self.units[unit as usize].section_of(spot.atom).kind())
    }

    /// Chooses the route of a reference whose field lies in `section`.
    #[inline(always)]
    pub fn route(&self, section: &Section, reference: &Reference) -> Route {
        let &Reference { kind, referee, addend, .. } = reference;
        match kind.via {
            Via::Direct if kind.field.size != 8 || kind.formula.origin != Origin::Zero => Route::Direct,
            Via::Direct
                if section.kind() == S_THREAD_LOCAL_VARIABLES
                    && matches!(self.section_kind(referee), Some(S_THREAD_LOCAL_REGULAR | S_THREAD_LOCAL_ZEROFILL)) =>
            {
                Route::ThreadOffset
            }
            Via::Direct => Route::Pointer,
            Via::Branch
                if addend == 0
                    && matches!(self.reach(referee), Reach::Import | Reach::Coalesced | Reach::Undefined) =>
            {
                Route::Stub
            }
            Via::Branch => Route::Direct,
            _ if addend == 0 && kind.relaxed().is_some() && self.reach(referee) == Reach::Inside => Route::Relaxed,
            Via::Got => Route::Got,
            Via::ThreadLocal => Route::ThreadPointer,
        }
    }

    /// Why a reference cannot work at run time, if it cannot.
    #[inline(always)]
    pub fn objection(&self, reference: &Reference, route: Route, reach: Reach) -> Option<&'static str> {
        let &Reference { kind, referee, subtrahend, .. } = reference;
        let slides = self.settings.is_image();
        if route == Route::Direct {
            let other = subtrahend.map(|subtrahend| self.reach(subtrahend));
            if reach == Reach::Import || other == Some(Reach::Import) {
                return Some("only dyld knows the address, so it needs a pointer, a GOT load or a plain call");
            }
            let origin_slides = other.map_or(kind.formula.is_pc_relative(), |other| other != Reach::Absolute);
            if slides && kind.formula.origin != Origin::OwnPage && origin_slides == (reach == Reach::Absolute) {
                return Some("the value would change when dyld slides the image, and dyld adjusts only whole pointers");
            }
        }
        let is_thread_local = match referee {
            Referee::Global(id) => match &self.globals.all[id as usize] {
                global
                    if matches!(
                        global.definition,
                        Definition::Import { dylib: None, .. } | Definition::Absolute(_) | Definition::Undefined
                    ) =>
                {
                    return None;
                }
                global => global.is_thread_local,
            },
            _ if kind.via == Via::ThreadLocal => self.section_kind(referee) == Some(S_THREAD_LOCAL_VARIABLES),
            _ => return None,
        };
        match (kind.via == Via::ThreadLocal, is_thread_local) {
            (true, false) => Some("it is used as a thread-local variable, but defined as an ordinary symbol"),
            (false, true) if route != Route::Pointer => {
                Some("it is a thread-local variable, but used as an ordinary symbol")
            }
            _ => None,
        }
    }

    /// An error that gives a reference's place, kind and symbol.
    #[cold]
    pub fn refusal(&self, unit: u32, reference: &Reference, why: &str) -> Error {
        let Description { place, name } = self.describe(unit, reference);
        error!(Refused, "{place}: {} to {name}: {why}", reference.kind.name)
    }

    /// Describes a reference's place and referent, for a message.
    #[cold]
    pub fn describe(&self, unit: u32, reference: &Reference) -> Description {
        let unit = &self.units[unit as usize];
        let section = unit.atoms[reference.place.atom as usize].section.into();
        Description {
            place: unit.describe(section, reference.relocation.offset),
            name: unit.name_of(reference.relocation.referent),
        }
    }
}
