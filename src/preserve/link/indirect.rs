//! What the linker put between a reference and its referent: pointers, slots, stubs and thunks.

use foldhash::HashMap;
use goblin::mach::constants::{
    S_LAZY_SYMBOL_POINTERS, S_NON_LAZY_SYMBOL_POINTERS, S_SYMBOL_STUBS, S_THREAD_LOCAL_VARIABLE_POINTERS,
};
use goblin::mach::load_command::LC_DYLD_CHAINED_FIXUPS;
use scroll::{LE, Pread};

use super::finished::{FinishedLink, Indirections, Pointee};
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, MemOp};
use crate::error::Result;
use crate::read::Section;
use crate::read::runtime::{BindKind, ExportTarget, exports};

/// A bound on the number of islands that a branch across 4 GiB passes through.
const MAX_HOPS: usize = 40;

/// Where a stub, thunk or island goes.
enum Hop {
    To(Addr),
    Through(Addr),
}

pub(super) fn holds_slots(section: &Section) -> bool {
    matches!(section.kind(), S_NON_LAZY_SYMBOL_POINTERS | S_THREAD_LOCAL_VARIABLE_POINTERS)
}

impl<'a> FinishedLink<'a> {
    /// Finds the addresses of the merged symbols that the image binds to itself, as it does with a flat
    /// namespace. A pointer to such a symbol gives only its name, so the address comes from the export
    /// trie.
    pub(super) fn place_bound_merged_globals(&mut self) -> Result<()> {
        let bound = self.fixups.binds.iter().filter_map(|bind| self.merged_globals.get_key_value(bind.import.name));
        let bound: HashMap<_, _> = bound.map(|(&name, &location)| (name, location)).collect();
        if bound.is_empty() {
            return Ok(());
        }
        for export in exports(self.image)? {
            if let (Some((&name, &location)), ExportTarget::Address(addr)) =
                (bound.get_key_value(&*export.name), export.target)
                && self.admits(location, addr)
            {
                self.globals.insert(name, Pointee::Local(addr));
            }
        }
        Ok(())
    }

    pub(super) fn find_indirections(&self) -> Indirections<'a> {
        let mut found = Indirections::default();
        found.imports.extend(self.fixups.binds.iter().map(|bind| bind.import.name));
        for section in &self.image.sections {
            if holds_slots(section) {
                for slot in (0..section.data.len() as u64 / 8).map(|index| section.addr + index * 8) {
                    self.pointee(slot)
                        .into_iter()
                        .for_each(|pointee| found.slots.entry(pointee).or_default().push(slot));
                }
            }
        }
        found
    }

    /// What the pointer at `place` points to. `None` if the place is not in the file, or its bytes and
    /// fixups disagree.
    pub fn pointee(&self, place: Addr) -> Option<Pointee<'a>> {
        self.pointee_near(place, &mut 0)
    }

    /// As [`FinishedLink::pointee`], but quick if `place` has the rebase at index `next`. Advances `next`.
    #[inline]
    pub(super) fn pointee_near(&self, place: Addr, next: &mut usize) -> Option<Pointee<'a>> {
        let rebases = &self.fixups.rebases;
        if rebases.get(*next).is_none_or(|rebase| rebase.place != place) {
            *next = rebases.partition_point(|rebase| rebase.place < place);
        }
        let rebase = rebases.get(*next).filter(|rebase| rebase.place == place);
        *next += usize::from(rebase.is_some());
        let rebased = rebase.map(|rebase| Pointee::Local(Addr(rebase.pointer())));
        let stored = || self.image.bytes_from(place)?.pread_with::<u64>(0, LE).ok();
        let Some(bind) = self.fixups.binds_at(place).first() else {
            return rebased.or_else(|| stored().map(Pointee::Absolute));
        };
        let bound = match self.globals.get(bind.import.name) {
            Some(&Pointee::Local(addr)) => Pointee::Local(addr.offset(bind.addend)),
            Some(&Pointee::Absolute(value)) => Pointee::Absolute(value.wrapping_add_signed(bind.addend)),
            _ => Pointee::Import(bind.import.name, bind.addend),
        };
        let is_lazy = || self.image.section_at(place).is_some_and(|section| section.kind() == S_LAZY_SYMBOL_POINTERS);
        let agrees = match rebased {
            _ if bind.kind == BindKind::Lazy || is_lazy() => true,
            Some(Pointee::Local(default)) if bound == Pointee::Absolute(default.0) => true,
            Some(default) => default == bound,
            None if self.image.command(LC_DYLD_CHAINED_FIXUPS).is_some() => true,
            // dyld overwrites the bytes. ld64 may leave the symbol's address in them, and lld its stub's.
            None => {
                let left = Addr(stored()?);
                let base = left.offset(bind.addend.wrapping_neg());
                left.0 == 0
                    || base.0 == 0
                    || [Pointee::Local(left), Pointee::Absolute(left.0)].contains(&bound)
                    || self.is_stub(base)
            }
        };
        agrees.then_some(bound)
    }

    /// Whether a branch to `addr` ends up at something `wanted`, passing through only the linker's own code.
    pub fn branch_reaches(&self, mut addr: Addr, wanted: impl Fn(Pointee) -> bool) -> bool {
        for _ in 0..MAX_HOPS {
            if wanted(Pointee::Local(addr)) {
                return true;
            }
            match self.hop(addr).filter(|_| self.is_stub(addr) || self.is_synthesized(addr)) {
                Some(Hop::To(next)) => addr = next,
                Some(Hop::Through(slot)) => return self.pointee(slot).is_some_and(wanted),
                None => break,
            }
        }
        false
    }

    fn is_stub(&self, addr: Addr) -> bool {
        self.image.section_at(addr).is_some_and(|section| section.kind() == S_SYMBOL_STUBS)
    }

    fn is_synthesized(&self, addr: Addr) -> bool {
        let before = &self.synthesized[..self.synthesized.partition_point(|range| range.start <= addr)];
        before.last().is_some_and(|range| addr < range.end)
    }

    fn hop(&self, addr: Addr) -> Option<Hop> {
        if !self.is_arm64 {
            // An x86-64 stub is `jmp *slot(%rip)`.
            let displacement: i32 = self.image.bytes_from(addr)?.strip_prefix(b"\xff\x25")?.pread_with(0, LE).ok()?;
            return Some(Hop::Through((addr + 6).offset(displacement.into())));
        }
        let addr = match self.delay_init_exit(addr) {
            Some((exit, Flow::JumpTo(_))) => exit.offset(-8),
            _ => addr,
        };
        // A stub or thunk builds one address in one register, and hints may have shortened it.
        let mut built = None;
        for place in (0..4).map(|index| addr + index * 4) {
            let word = self.image.word_at(place)?;
            built = match (Insn::decode(word, place), Flow::of(word), built) {
                (_, Flow::Jump(distance), _) => return Some(Hop::To(place.offset(distance))),
                (_, Flow::JumpTo(_), built) => return built,
                (Insn::Nop, _, built) => built,
                (Insn::Adrp { page: target, .. } | Insn::Adr { target, .. }, ..) => Some(Hop::To(target)),
                (Insn::Add { imm, .. }, _, Some(Hop::To(base))) => Some(Hop::To(base.offset(imm))),
                (Insn::Access { op: MemOp::LOAD_X, offset, .. }, _, Some(Hop::To(base))) => {
                    Some(Hop::Through(base.offset(offset)))
                }
                (Insn::Literal { op: MemOp::LOAD_X, target, .. }, ..) => Some(Hop::Through(target)),
                _ => return None,
            };
        }
        None
    }
}
