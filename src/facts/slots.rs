//! The GOT slots whose content is the same in every run, apart from the image's slide.

use goblin::mach::constants::{S_NON_LAZY_SYMBOL_POINTERS, VM_PROT_WRITE};
use object::macho::SG_READ_ONLY;

use crate::addr::Addr;
use crate::read::Image;
use crate::read::runtime::Fixups;

pub struct Slots {
    /// Where the GOT sections are.
    tables: Vec<std::ops::Range<Addr>>,
    /// Each slot that is read-only, rebased and never bound, with its target. Ascending.
    constant: Vec<(Addr, Addr)>,
}

impl Slots {
    pub fn new(image: &Image<'_>, fixups: &Fixups<'_>) -> Self {
        let mut slots = Self { tables: Vec::new(), constant: Vec::new() };
        for section in image.sections.iter().filter(|section| section.kind() == S_NON_LAZY_SYMBOL_POINTERS) {
            slots.tables.push(section.range());
            let segment = &image.segments[section.segment];
            if segment.flags & SG_READ_ONLY.0 != 0 || segment.initial_protection & VM_PROT_WRITE == 0 {
                let places = (0..section.data.len() as u64 / 8).map(|index| section.addr + index * 8);
                let rebases = places.filter_map(|place| fixups.fixed_rebase_at(place)).filter(|rebase| rebase.tag == 0);
                slots.constant.extend(rebases.map(|rebase| (rebase.place, rebase.target)));
            }
        }
        slots.constant.sort_unstable();
        slots
    }

    /// Whether `addr` is in a GOT, constant or not.
    pub fn holds(&self, addr: Addr) -> bool {
        self.tables.iter().any(|table| table.contains(&addr))
    }

    /// Whether any slot is constant. Few are, because linkers relax most loads of a local address.
    pub fn any(&self) -> bool {
        !self.constant.is_empty()
    }

    /// What a constant slot points at.
    pub fn target(&self, slot: Addr) -> Option<Addr> {
        self.constant.binary_search_by_key(&slot, |entry| entry.0).ok().map(|index| self.constant[index].1)
    }
}
