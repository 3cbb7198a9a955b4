//! What is known about the slots that dyld fills: which are constant, and which is the stack probe.

use goblin::mach::constants::{S_NON_LAZY_SYMBOL_POINTERS, S_SYMBOL_STUBS, VM_PROT_WRITE};

use object::macho::SG_READ_ONLY;

use crate::addr::Addr;
use crate::arm64::Insn;
use crate::read::Image;
use crate::read::runtime::Fixups;

pub struct Slots {
    /// Where the GOT sections are.
    tables: Vec<std::ops::Range<Addr>>,
    /// Each slot that is read-only, rebased and never bound, with its target. Ascending.
    constant: Vec<(Addr, Addr)>,
    stack_probe_stubs: Vec<Addr>,
}

impl Slots {
    pub fn new(image: &Image<'_>, fixups: &Fixups<'_>) -> Self {
        let mut slots = Self {
            tables: Vec::new(),
            constant: Vec::new(),
            stack_probe_stubs: stubs_of(image, fixups, b"___chkstk_darwin"),
        };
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

    /// Whether any slot is constant. Linkers relax most loads that would need one.
    pub fn any(&self) -> bool {
        !self.constant.is_empty()
    }

    pub fn is_stack_probe(&self, stub: Addr) -> bool {
        self.stack_probe_stubs.contains(&stub)
    }

    /// What a constant slot points at.
    pub fn target(&self, slot: Addr) -> Option<Addr> {
        self.constant.binary_search_by_key(&slot, |entry| entry.0).ok().map(|index| self.constant[index].1)
    }
}

/// The stubs that may lead to an import: all but those seen to load another slot.
fn stubs_of(image: &Image<'_>, fixups: &Fixups<'_>, import: &[u8]) -> Vec<Addr> {
    let slots: Vec<_> =
        fixups.binds.iter().filter(|bind| bind.import.name == import).map(|bind| bind.place).take(64).collect();
    let insn = |addr| image.word_at(addr).map(|word| Insn::decode(word, addr));
    let may_lead_there = |&stub: &Addr| match (insn(stub), insn(stub + 4)) {
        (Some(Insn::Adrp { page, .. }), Some(Insn::Access { offset, .. })) => slots.contains(&page.offset(offset)),
        (_, Some(Insn::Literal { target, .. })) => slots.contains(&target),
        _ => true,
    };
    let sections = image.sections.iter().filter(|section| section.kind() == S_SYMBOL_STUBS && !slots.is_empty());
    let stubs = sections.flat_map(|section| {
        (0..section.data.len() as u64)
            .step_by(section.header.reserved2.max(4) as usize)
            .map(|offset| section.addr + offset)
    });
    stubs.filter(may_lead_there).collect()
}
