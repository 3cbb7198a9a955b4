//! One pass over the relocations before layout, to learn what the linker must add for them.

use foldhash::HashMap;
use rayon::prelude::*;

use super::diagnose::{self, Mention};
use super::globals::Definition;
use super::inputs::in_order;
use super::link::Link;
use super::reference::{Reach, Referee, Reference, Route};
use super::sections::is_writable;
use super::unit::{Role, Spot};
use crate::error::{Context, Result};
use crate::read::link_inputs::Referent;
use crate::reloc::Origin;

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
    /// It points to the referee's GOT slot.
    pub is_to_slot: bool,
}

#[derive(Default)]
pub struct Needs {
    pub stubs: Slots,
    pub got: Slots,
    pub thread_pointers: Slots,
    /// The stubs that bind at their first call.
    pub lazy: Slots,
    /// For each unit.
    pub pointers: Vec<Vec<Pointer>>,
    /// What `__init_offsets` lists, in the order that they run.
    pub initializers: Vec<Pointer>,
    pub relocations: u64,
    undefined: Vec<Mention>,
}

impl Needs {
    pub fn scan(link: &Link) -> Result<Self> {
        let mut all = Self::default();
        for own in in_order((0..link.units.len() as u32).into_par_iter().map(|unit| Self::of_unit(link, unit)))? {
            all.stubs.add_all(&own.stubs);
            all.got.add_all(&own.got);
            all.thread_pointers.add_all(&own.thread_pointers);
            all.pointers.extend(own.pointers);
            all.initializers.extend(own.initializers);
            all.undefined.extend(own.undefined);
            all.relocations += own.relocations;
        }
        diagnose::undefined(link, &all.undefined)?;
        for &referee in &all.stubs.entries {
            match referee {
                _ if link.settings.is_chained => all.got.add(referee),
                Referee::Global(id) if !link.globals.all[id as usize].is_coalesced() => all.lazy.add(referee),
                _ => {}
            }
        }
        if let Some(binder) = link.stub_binder.filter(|_| all.lazy.count() > 0) {
            all.got.add(Referee::Global(binder));
        }
        Ok(all)
    }

    fn of_unit(link: &Link, index: u32) -> Result<Self> {
        let unit = &link.units[index as usize];
        let (mut needs, mut pointers) = (Self::default(), Vec::new());
        for (section_index, section) in unit.object.image.sections.iter().enumerate() {
            let is_initializers = unit.pieces[section_index].role == Role::Initializers;
            let mut own = Vec::new();
            link.for_each_reference(index, section_index, |reference| {
                needs.relocations += 1;
                let &Reference { place, referee, addend, kind, .. } = reference;
                let reach = link.reach(referee);
                let is_undefined = reach == Reach::Undefined
                    || reference.subtrahend.is_some_and(|s| link.reach(s) == Reach::Undefined);
                if is_undefined && link.settings.is_image() {
                    let both = [referee].into_iter().chain(reference.subtrahend);
                    both.for_each(|referee| needs.note_if_undefined(link, referee, index, place));
                    return Ok(());
                }
                let route = link.route(section, reference);
                if let Some(why) = link.objection(reference, route, reach) {
                    return Err(link.refusal(index, reference, why));
                }
                match route {
                    Route::Stub => needs.stubs.add(referee),
                    Route::Got => needs.got.add(referee),
                    Route::ThreadPointer => needs.thread_pointers.add(referee),
                    Route::Direct | Route::Pointer | Route::Relaxed | Route::ThreadOffset => {}
                }
                let is_to_slot = route == Route::Got && kind.formula.origin == Origin::Zero;
                if is_initializers && (route != Route::Pointer || link.home(referee).is_none()) {
                    return Err(link.refusal(index, reference, "an initialiser must be a function in the image"));
                }
                if (is_to_slot || route == Route::Pointer && reach != Reach::Absolute) && link.settings.is_image() {
                    if !is_initializers && !is_writable(section.segment_name, section.is_code()) {
                        return Err(link.refusal(
                            index,
                            reference,
                            "dyld cannot adjust a pointer in a read-only segment",
                        ));
                    }
                    own.push(Pointer { place, referee, addend, is_to_slot });
                }
                Ok(())
            })?;
            own.sort_unstable_by_key(|pointer| pointer.place);
            if is_initializers { needs.initializers.append(&mut own) } else { pointers.append(&mut own) }
        }
        needs.pointers.push(pointers);
        for frame in unit.frames.all.iter().filter(|frame| frame.fde.is_none()) {
            if let Some(symbol) = frame.personality {
                let (referee, _) = link.referee(index, Referent::Symbol(symbol), 0).context(|| unit.origin)?;
                needs.note_if_undefined(link, referee, index, frame.function);
                needs.got.add(referee);
            }
        }
        Ok(needs)
    }

    fn note_if_undefined(&mut self, link: &Link, referee: Referee, unit: u32, place: Spot) {
        if let Referee::Global(global) = referee
            && link.globals.all[global as usize].definition == Definition::Undefined
        {
            self.undefined.push(Mention { global, unit, place });
        }
    }
}
