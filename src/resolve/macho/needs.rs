//! One pass over the relocations before layout, to learn what the linker must add for them.

use foldhash::HashMap;
use rayon::prelude::*;

use super::diagnose::{self, Mention};
use super::globals::Definition;
use super::link::{MachOLink, Reach, Referee};
use super::reference::{Reference, Route};
use super::segments::is_writable;
use super::unit::{Role, Spot};
use crate::error::{Context, Result, in_order};
use crate::read::Section;
use crate::read::link_inputs::Referent;
use crate::reloc::Origin;
use crate::resolve::Arch;

/// Referees in the order of their first use, each once.
#[derive(Default)]
pub struct Slots {
    pub entries: Vec<Referee>,
    indices: HashMap<Referee, u32>,
}

impl Slots {
    fn add(&mut self, referee: Referee) {
        self.indices.entry(referee).or_insert_with(|| {
            self.entries.push(referee);
            self.entries.len() as u32 - 1
        });
    }

    fn add_all(&mut self, other: &Self) {
        other.entries.iter().for_each(|&referee| self.add(referee));
    }

    /// The index of the slot for `referee`.
    ///
    /// # Panics
    /// If the scan reserved no slot for it.
    #[inline]
    pub fn index_of(&self, referee: Referee) -> u64 {
        self.indices[&referee].into()
    }

    pub fn contains(&self, referee: Referee) -> bool {
        self.indices.contains_key(&referee)
    }

    pub fn count(&self) -> u64 {
        self.entries.len() as u64
    }
}

/// A pointer in a unit's data.
#[derive(Clone, Copy)]
pub struct Pointer {
    pub place: Spot,
    pub referee: Referee,
    pub addend: i64,
    /// Whether the pointer points to the referee's GOT slot, and not to the referee.
    pub is_to_slot: bool,
}

#[derive(Default)]
pub struct Needs {
    pub stubs: Slots,
    pub got: Slots,
    pub thread_pointers: Slots,
    /// The stubs that bind at their first call.
    pub lazy: Slots,
    /// The pointers of each unit.
    pub pointers: Vec<Vec<Pointer>>,
    /// The initialisers that `__init_offsets` lists, in the order that they run.
    pub initializers: Vec<Pointer>,
    /// The differences of addresses in an arm64 image, each with its unit.
    pub differences: Vec<(u32, Reference)>,
    pub relocations: u64,
    undefined: Vec<Mention>,
}

impl Needs {
    pub fn scan(link: &MachOLink) -> Result<Self> {
        let mut needs = Self::default();
        for own in in_order((0..link.units.len() as u32).into_par_iter().map(|unit| Self::of_unit(link, unit)))? {
            needs.stubs.add_all(&own.stubs);
            needs.got.add_all(&own.got);
            needs.thread_pointers.add_all(&own.thread_pointers);
            needs.pointers.extend(own.pointers);
            needs.initializers.extend(own.initializers);
            needs.differences.extend(own.differences);
            needs.undefined.extend(own.undefined);
            needs.relocations += own.relocations;
        }
        diagnose::undefined(link, &needs.undefined)?;
        for &referee in &needs.stubs.entries {
            match referee {
                _ if link.settings.is_chained => needs.got.add(referee),
                Referee::Global(id) if !link.globals.all[id as usize].is_coalesced() => needs.lazy.add(referee),
                _ => {}
            }
        }
        if let Some(binder) = link.stub_binder.filter(|_| needs.lazy.count() > 0) {
            needs.got.add(Referee::Global(binder));
        }
        Ok(needs)
    }

    /// Whether every pointer is sure to land on a multiple of eight, as a chain of fixups needs.
    pub fn pointers_are_aligned(&self, link: &MachOLink) -> bool {
        link.units.iter().zip(&self.pointers).all(|(unit, pointers)| {
            pointers.iter().all(|Pointer { place, .. }| {
                let atom = &unit.atoms[place.atom as usize];
                (atom.offset + place.offset).is_multiple_of(8)
                    && unit.input_sections[usize::from(atom.section)].align >= 3
            })
        })
    }

    fn of_unit(link: &MachOLink, index: u32) -> Result<Self> {
        let unit = &link.units[index as usize];
        let (mut needs, mut pointers) = (Self::default(), Vec::new());
        for (number, (section, input)) in unit.object.image.sections.iter().zip(&unit.input_sections).enumerate() {
            let mut own = Vec::new();
            let count = |needs: &mut Self, _| {
                needs.relocations += 1;
                true
            };
            link.for_each_reference(index, number, &mut needs, count, |needs, reference| {
                let Some(pointer) = needs.note(link, index, section, reference)? else { return Ok(()) };
                if input.role == Role::Initializers && link.home(pointer.referee).is_none() {
                    return Err(link.refusal(index, reference, "an initialiser must be a function in the image"));
                }
                if input.role != Role::Initializers && !is_writable(section.segment_name, section.is_code()) {
                    return Err(link.refusal(index, reference, "dyld cannot adjust a pointer in a read-only segment"));
                }
                own.push(pointer);
                Ok(())
            })?;
            own.sort_unstable_by_key(|pointer| pointer.place);
            if input.role == Role::Initializers {
                needs.initializers.append(&mut own)
            } else {
                pointers.append(&mut own)
            }
        }
        needs.pointers.push(pointers);
        for frame in unit.frames.all.iter().filter(|frame| frame.fde.is_none()) {
            if let Some(symbol) = frame.personality {
                let referee = link.referee(index, Referent::Symbol(symbol), 0).context(|| unit.origin)?.referee;
                needs.note_if_undefined(link, referee, index, frame.function);
                needs.got.add(referee);
            }
        }
        Ok(needs)
    }

    /// Reserves what one reference needs. Returns it as a pointer if dyld must adjust it.
    #[inline(always)]
    fn note(
        &mut self,
        link: &MachOLink,
        unit: u32,
        section: &Section,
        reference: &Reference,
    ) -> Result<Option<Pointer>> {
        let &Reference { place, referee, addend, kind, subtrahend, .. } = reference;
        let (reach, is_image) = (link.reach(referee), link.settings.is_image());
        self.relocations += 1;
        if is_image
            && (reach == Reach::Undefined || subtrahend.is_some_and(|other| link.reach(other) == Reach::Undefined))
        {
            [referee]
                .into_iter()
                .chain(subtrahend)
                .for_each(|referee| self.note_if_undefined(link, referee, unit, place));
            return Ok(None);
        }
        let route = link.route(section, reference);
        if let Some(why) = link.objection(reference, route, reach) {
            return Err(link.refusal(unit, reference, why));
        }
        match route {
            Route::Stub => self.stubs.add(referee),
            Route::Got => self.got.add(referee),
            Route::ThreadPointer => self.thread_pointers.add(referee),
            Route::Direct if subtrahend.is_some() && link.settings.target.arch == Arch::Arm64 => {
                self.differences.push((unit, *reference));
            }
            Route::Direct | Route::Pointer | Route::Relaxed | Route::ThreadOffset => {}
        }
        let is_to_slot = route == Route::Got && kind.formula.origin == Origin::Zero;
        let is_adjusted = is_to_slot || route == Route::Pointer && reach != Reach::Absolute;
        Ok((is_image && is_adjusted).then_some(Pointer { place, referee, addend, is_to_slot }))
    }

    fn note_if_undefined(&mut self, link: &MachOLink, referee: Referee, unit: u32, place: Spot) {
        if let Referee::Global(global) = referee
            && link.globals.all[global as usize].definition == Definition::Undefined
        {
            self.undefined.push(Mention { global, unit, place });
        }
    }
}
