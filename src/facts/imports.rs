//! The imports that take an argument outside the usual convention.

use goblin::mach::constants::S_SYMBOL_STUBS;

use crate::addr::Addr;
use crate::arm64::{Insn, Reg, RegSet};
use crate::read::Image;
use crate::read::runtime::Fixups;

/// Carries the frame size to `___chkstk_darwin`.
const PROBE_SIZE: RegSet = RegSet::of(Reg(9));
/// Compilers call `___chkstk_darwin` through this register.
const PROBE_ADDRESS: Reg = Reg(16);

pub struct UnusualImports {
    /// The stubs that may lead to one, with what it reads. Ascending.
    stubs: Vec<(Addr, RegSet)>,
    /// What those named for their register read, taken together.
    named: RegSet,
}

/// `objc_retain_x9` and its kin save a `mov` by taking their object in the register that they name.
fn named_register(import: &[u8]) -> RegSet {
    let digits = import.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let (stem, number) = import.split_at(import.len() - digits);
    let number = str::from_utf8(number).ok().and_then(|number| number.parse().ok());
    number.filter(|&number| number < 31 && stem.ends_with(b"_x")).map_or(RegSet::NONE, |number| RegSet::of(Reg(number)))
}

impl UnusualImports {
    pub fn new(image: &Image<'_>, fixups: &Fixups<'_>) -> Self {
        let (mut slots, mut named) = (Vec::new(), RegSet::NONE);
        for bind in &fixups.binds {
            let by_name = named_register(bind.import.name);
            let reads = if bind.import.name == b"___chkstk_darwin" { PROBE_SIZE } else { by_name };
            slots.extend((!reads.is_empty()).then_some((bind.place, reads)));
            named |= by_name;
        }
        let insn = |addr| image.word_at(addr).map(|word| Insn::decode(word, addr));
        let read_via = |slot| reads_at(&slots, slot);
        let read_by = |stub: Addr| match (insn(stub), insn(stub + 4)) {
            (Some(Insn::Adrp { page, .. }), Some(Insn::Access { offset, .. })) => read_via(page.offset(offset)),
            (_, Some(Insn::Literal { target, .. })) => read_via(target),
            _ => named | PROBE_SIZE,
        };
        let mut stubs = Vec::new();
        for section in image.sections.iter().filter(|section| section.kind() == S_SYMBOL_STUBS && !slots.is_empty()) {
            let offsets = (0..section.data.len() as u64).step_by(section.header.reserved2.max(4) as usize);
            let all = offsets.map(|offset| (section.addr + offset, read_by(section.addr + offset)));
            stubs.extend(all.filter(|(_, reads)| !reads.is_empty()));
        }
        stubs.sort_by_key(|stub| stub.0);
        Self { stubs, named }
    }

    pub fn read_by_stub(&self, stub: Addr) -> RegSet {
        reads_at(&self.stubs, stub)
    }

    /// What an import that is reached through a register may read.
    pub fn read_through(&self, target: Reg) -> RegSet {
        if target == PROBE_ADDRESS { self.named | PROBE_SIZE } else { self.named }
    }
}

fn reads_at(sorted: &[(Addr, RegSet)], addr: Addr) -> RegSet {
    sorted.binary_search_by_key(&addr, |entry| entry.0).map_or(RegSet::NONE, |index| sorted[index].1)
}
