//! The functions of the original, and what their instructions seem to do with addresses.

use std::cell::OnceCell;
use std::ops::{Range, RangeInclusive};
use std::sync::OnceLock;

use foldhash::HashSet;
use goblin::mach::constants::S_NON_LAZY_SYMBOL_POINTERS;

use super::{Check, within};
use crate::addr::Addr;
use crate::arm64::convention::CALLEE_SAVED;
use crate::arm64::{Effects, Family, Flow, Insn, MemOp, NOP, Reg, is_small_negative};
use crate::buckets::Buckets;
use crate::preserve::{Atom, InstructionField, InstructionTarget, Preserved};
use crate::read::runtime::Fixups;
use crate::read::{CallEffect, Code, Image, Pos, Section, Survival, UnmarkedData, data_in_code};

/// How many instructions [`Original::definition`] visits. The optimiser gives up far sooner.
const MAX_STEPS: usize = 1 << 13;
/// The longest chain of addresses, built one from another, that is followed.
const MAX_DEPTH: usize = 32;

/// The original's code, cut at every function start and at every atom of the objects.
pub struct OldCode<'a> {
    image: &'a Image<'a>,
    pub code: Code<'a>,
    pub text: Range<Addr>,
    atoms: &'a [Atom],
    atom_ends: Buckets,
    fixups: &'a Fixups<'a>,
    /// The words of code that are data, ascending.
    data: Vec<DataWord>,
    /// Empty if the objects are at hand.
    pub unmarked: UnmarkedData,
    /// The sections of non-lazy pointers.
    slots: Vec<Range<Addr>>,
    /// The addresses past `__text` that the program is seen to refer to, ascending. They are found on first use.
    data_in_use: OnceLock<Vec<Addr>>,
}

#[derive(Clone, Copy)]
pub struct DataWord {
    pub addr: Addr,
    /// Whether the word holds a difference, which is compared by its meaning.
    pub is_field: bool,
}

impl<'a> OldCode<'a> {
    /// `fields` are the bytes that hold differences.
    pub fn new(
        image: &'a Image<'a>,
        preserved: Option<&'a Preserved>,
        fixups: &'a Fixups<'a>,
        fields: impl Iterator<Item = Range<Addr>>,
    ) -> Check<Self> {
        let atoms = preserved.map_or(&[][..], |preserved| &preserved.atoms);
        let synthesized = preserved.iter().flat_map(|all| &all.synthesized).map(|range| range.start);
        let cuts: Vec<_> = atoms.iter().map(|atom| atom.addr).chain(synthesized).collect();
        let code = Code::with_stubs_and_cuts(image, &cuts)?;
        let unmarked = if preserved.is_none() { UnmarkedData::find(image, &code)? } else { UnmarkedData::default() };
        let marked = data_in_code(image)?.into_iter().map(|data| data.range);
        let marked = marked.chain(unmarked.words.iter().map(|&at| at..at + 4)).map(|range| (range, false));
        let mut ranges: Vec<_> = marked
            .chain(fields.map(|field| (field, true)))
            .filter(|(range, _)| code.pos_of(range.start).is_some())
            .collect();
        ranges.sort_by_key(|(range, is_field)| (!is_field, range.start));
        let (mut data, mut last) = (Vec::new(), (Addr(0), true));
        for (range, is_field) in ranges {
            let start = if last.1 == is_field { range.start.max(last.0) } else { range.start };
            data.extend((start.0 & !3..range.end.0).step_by(4).map(|at| DataWord { addr: Addr(at), is_field }));
            last = (range.end.max(start), is_field);
        }
        data.sort_by_key(|word| word.addr);
        data.dedup_by_key(|word| word.addr);
        let slots = image.sections.iter().filter(|section| section.kind() == S_NON_LAZY_SYMBOL_POINTERS);
        Ok(Self {
            image,
            code,
            text: image.sections[0].range(),
            atoms,
            atom_ends: Buckets::new(atoms, |atom| atom.range().end),
            data_in_use: OnceLock::new(),
            fixups,
            data,
            unmarked,
            slots: slots.map(Section::range).collect(),
        })
    }

    pub fn data_in(&self, range: &Range<Addr>) -> &[DataWord] {
        within(&self.data, range, |word| word.addr)
    }

    /// The atoms that overlap a range.
    pub fn atoms_in(&self, range: &Range<Addr>) -> &'a [Atom] {
        let rest = &self.atoms[self.atom_ends.count_up_to(self.atoms, range.start, |atom| atom.range().end)..];
        &rest[..rest.iter().take_while(|atom| atom.addr < range.end).count()]
    }

    /// The number of the function that holds an address in code, and the offset into it.
    #[inline]
    pub fn function_at(&self, old: Addr) -> Option<(usize, u64)> {
        let pos = self.code.pos_of(old)?;
        let number = self.code.function_of(pos);
        Some((number, 4 * (pos - self.code.function(number).start) as u64 + old.0 % 4))
    }

    pub fn function(&self, number: usize) -> Range<Addr> {
        self.code.addresses(self.code.function(number))
    }

    /// The first address of data after `at` that the program is seen to refer to.
    pub fn next_data_in_use(&self, at: Addr) -> Option<Addr> {
        let all = self.data_in_use.get_or_init(|| {
            let mut found: Vec<_> = self.fixups.rebases.iter().map(|rebase| rebase.target).collect();
            for section in self.code.sections() {
                let is_instruction = |pos| self.data_in(&self.code.addresses(pos..pos + 1)).is_empty();
                self.code.for_each(section, Family::PC_RELATIVE, |pos, _| {
                    found.extend(self.referent(pos).filter(|_| is_instruction(pos)))
                });
            }
            found.retain(|&addr| addr >= self.text.end);
            found.sort_unstable();
            found
        });
        all.get(all.partition_point(|&addr| addr <= at)).copied()
    }

    /// The address that an `adr` or a literal load gives, or an `adrp` together with its first user in a straight line.
    fn referent(&self, pos: Pos) -> Option<Addr> {
        const MAX_USER_DISTANCE: usize = 32;
        match Insn::decode(self.code.word(pos), self.code.addr_of(pos)) {
            Insn::Adr { target, .. } | Insn::Literal { target, .. } => Some(target),
            Insn::Adrp { rd, page } => {
                let later = (pos + 1..self.code.end()).take(MAX_USER_DISTANCE).map(|pos| self.code.word(pos));
                let mut line = later.take_while(|&word| Flow::of(word).falls_through());
                let user = line.find(|&word| (Effects::of(word).reads | Effects::of(word).clobbers).contains(rd))?;
                Some(page.offset(Insn::decode(user, page).offset_from(rd)?))
            }
            _ => None,
        }
    }

    /// The address in a non-lazy pointer to the image itself.
    pub fn slot_target(&self, slot: Addr) -> Option<Addr> {
        self.slots.iter().find(|slots| slots.contains(&slot))?;
        self.fixups.rebase_at(slot).map(|rebase| rebase.target)
    }
}

/// The words of an old function, without the padding after them.
pub struct Original<'a> {
    all: &'a OldCode<'a>,
    pub start: Addr,
    pub words: &'a [[u8; 4]],
    pub relocations: &'a [InstructionTarget],
    /// Whether control runs off the function's end, into the next function.
    pub falls_out: bool,
    /// Each direct branch inside the function, as ascending (to, from).
    incoming: OnceCell<Vec<(usize, usize)>>,
}

/// The paths along which a definition is sought.
#[derive(Clone, Copy, PartialEq)]
enum Paths {
    /// Only direct branches, and falling through where the register is kept.
    Seen,
    /// Also from any instruction to the next, as if through a jump table.
    Likely,
}

/// The instruction at each index, in the original or in the new code.
pub type Version<'v> = &'v dyn Fn(usize) -> Insn;

impl<'a> Original<'a> {
    /// `None` if the number stands for a gap between two sections.
    pub fn new(all: &'a OldCode<'a>, number: usize, relocations: &'a [InstructionTarget]) -> Option<Self> {
        let positions = all.code.function(number);
        all.code.section_of(positions.start)?;
        let (range, words) = (all.function(number), all.code.words(positions));
        let mut function =
            Self { all, start: range.start, words, relocations, falls_out: false, incoming: OnceCell::new() };
        if all.text.contains(&range.start) {
            function.trim(&range);
        }
        Some(function)
    }

    /// Drops the padding after the function, and finds whether control falls out of it.
    ///
    /// A last call does not fall out: compilers end a function with a call only if the callee never returns.
    fn trim(&mut self, range: &Range<Addr>) {
        let all = self.words.len();
        let mut len = (0..all).rfind(|&index| !matches!(self.word(index), 0 | NOP)).map_or(0, |last| last + 1);
        let data_end = self.all.data_in(range).last().map_or(self.start, |word| word.addr + 4);
        // A small negative number is an entry of an unmarked table, and no instruction.
        let runs_on = |word: u32| !is_small_negative(word) && matches!(Flow::of(word), Flow::Next | Flow::Branch(_));
        if len == 0 || self.addr(len) > data_end && runs_on(self.word(len - 1)) {
            let trap = (len..all).find(|&index| self.word(index) == 0);
            (len, self.falls_out) = (trap.map_or(all, |trap| trap + 1), trap.is_none());
        }
        if len < all {
            let end = self.all.atoms_in(range).last().map_or(data_end, |atom| atom.range().end.max(data_end));
            len = len.max(((end - self.start) as usize).div_ceil(4).min(all));
        }
        self.words = &self.words[..len];
    }

    pub fn range(&self) -> Range<Addr> {
        self.start..self.addr(self.words.len())
    }

    #[inline]
    pub fn addr(&self, index: usize) -> Addr {
        self.start + 4 * index as u64
    }

    /// The index of the word that starts at an address, if that is in the function.
    #[inline]
    pub fn index(&self, addr: Addr) -> Option<usize> {
        Some((addr - self.start) as usize / 4).filter(|&index| index < self.words.len() && addr.0.is_multiple_of(4))
    }

    #[inline]
    pub fn word(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.words[index])
    }

    #[inline]
    pub fn insn(&self, index: usize) -> Insn {
        Insn::decode(self.word(index), self.addr(index))
    }

    /// Where the word at `index` branches to, if that is inside the function.
    pub fn branch_target(&self, index: usize) -> Option<usize> {
        let word = self.word(index);
        Flow::is_direct_branch(word).then(|| self.index(self.addr(index).offset(Flow::distance(word))))?
    }

    /// Each direct branch inside the function, as ascending (from, to).
    pub fn branches(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.words.len()).filter_map(|from| Some((from, self.branch_target(from)?)))
    }

    /// The direct branches inside the function that go to any of `targets`, ascending by target.
    fn branches_to(&self, targets: RangeInclusive<usize>) -> impl Iterator<Item = usize> {
        let incoming = self.incoming.get_or_init(|| {
            let mut ways: Vec<_> = self.branches().map(|(from, to)| (to, from)).collect();
            ways.sort_unstable();
            ways
        });
        let ways = &incoming[incoming.partition_point(|way| way.0 < *targets.start())..];
        ways.iter().take_while(move |way| way.0 <= *targets.end()).map(|way| way.1)
    }

    /// The instructions from which a direct branch or a fall-through leads to `index`.
    pub fn predecessors(&self, index: usize) -> impl Iterator<Item = usize> {
        let falling = index.checked_sub(1).filter(|&earlier| Flow::of(self.word(earlier)).falls_through());
        self.branches_to(index..=index).chain(falling)
    }

    pub fn relocation(&self, index: usize, field: InstructionField) -> Option<Addr> {
        let found = self.relocations.binary_search_by_key(&self.addr(index), |one| one.place).ok()?;
        Some(self.relocations[found]).filter(|one| one.field == field).map(|one| one.target)
    }

    /// What the call at `index` does to `reg`.
    pub fn call_effect(&self, index: usize, reg: Reg) -> CallEffect {
        CallEffect::of(self.all.image, self.addr(index), reg)
    }

    /// The instruction that gives `reg` its value on one path to `index`. The answer is a guess, and the
    /// judge decides later whether all paths agree.
    pub fn definition(&self, version: Version, index: usize, reg: Reg) -> Option<usize> {
        self.definition_on(Paths::Likely, version, index, reg)
    }

    /// As [`Original::definition`], but only on a path that control is seen to take. The definition may be a call.
    pub fn seen_definition(&self, index: usize, reg: Reg) -> Option<usize> {
        self.definition_on(Paths::Seen, &|at| self.insn(at), index, reg)
    }

    fn definition_on(&self, paths: Paths, version: Version, index: usize, reg: Reg) -> Option<usize> {
        let writes = |at: usize| match version(at) {
            Insn::Nop => false,
            Insn::Adrp { rd, .. } | Insn::Adr { rd, .. } | Insn::Add { rd, .. } => rd == reg,
            _ => Effects::of(self.word(at)).clobbers.contains(reg),
        };
        let (mut pending, mut seen, mut steps) = (Vec::new(), HashSet::default(), 0);
        // A `b` that is put off as the word before a line must still be followed at once as a branch.
        let (mut seen_before_line, mut overwriting_call) = (HashSet::default(), None);
        let mut next = Some(index).filter(|_| reg != Reg::SP_OR_ZR);
        while let Some(line_end) = next {
            let mut at = line_end;
            while at > 0 && matches!(Flow::of(self.word(at - 1)), Flow::Next | Flow::Branch(_)) && steps < MAX_STEPS {
                (at, steps) = (at - 1, steps + 1);
                if writes(at) {
                    return Some(at);
                }
            }
            // A branch to this word is tried first, and then one into the rest of the line, as a loop may be entered in
            // its middle. The word before the line may be a call that never returns, or a `br`.
            let into_line = pending.len();
            pending.extend(self.branches_to(at + 1..=line_end).filter(|&from| seen.insert(from)));
            pending[into_line..].reverse();
            let first = pending.len();
            pending.extend(self.branches_to(at..=at).filter(|&from| seen.insert(from)));
            pending[first..].reverse();
            if let Some(earlier) = at.checked_sub(1).filter(|&earlier| seen_before_line.insert(earlier)) {
                let keeps = Flow::of(self.word(earlier)).falls_through() && CALLEE_SAVED.contains(reg);
                if keeps
                    && Flow::is_call(self.word(earlier))
                    && self.call_effect(earlier, reg).survival == Survival::Overwritten
                {
                    overwriting_call = overwriting_call.or(Some(earlier));
                } else if keeps || paths == Paths::Likely {
                    pending.insert(if keeps { first } else { 0 }, earlier);
                }
            }
            steps += 1;
            next = pending.pop().filter(|_| steps < MAX_STEPS);
        }
        overwriting_call
    }

    /// The address that `reg` seems to hold in the original before `index`.
    pub fn old_held(&self, index: usize, reg: Reg) -> Option<Addr> {
        self.held_at_depth(&|at| self.insn(at), index, reg, 0)
    }

    fn held_at_depth(&self, version: Version, index: usize, reg: Reg, depth: usize) -> Option<Addr> {
        let def = self.definition(version, index, reg).filter(|_| depth < MAX_DEPTH)?;
        match version(def) {
            Insn::Move { rm, .. } => self.held_at_depth(version, def, rm, depth + 1),
            _ => self.result_at_depth(version, def, depth + 1),
        }
    }

    /// The address that the instruction at `index` seems to build or access.
    pub fn address(&self, version: Version, index: usize) -> Option<Addr> {
        self.address_at_depth(version, index, 0)
    }

    fn address_at_depth(&self, version: Version, index: usize, depth: usize) -> Option<Addr> {
        match version(index) {
            Insn::Adrp { page: target, .. } | Insn::Adr { target, .. } | Insn::Literal { target, .. } => Some(target),
            Insn::Add { rn, imm: offset, .. } | Insn::Access { rn, offset, .. } => {
                Some(self.held_at_depth(version, index, rn, depth)?.offset(offset))
            }
            _ => None,
        }
    }

    fn result_at_depth(&self, version: Version, index: usize, depth: usize) -> Option<Addr> {
        match version(index) {
            Insn::Access { op: MemOp::LOAD_X, .. } | Insn::Literal { op: MemOp::LOAD_X, .. }
                if !self.all.slots.is_empty() =>
            {
                self.all.slot_target(self.address_at_depth(version, index, depth)?)
            }
            Insn::Access { .. } | Insn::Literal { .. } => None,
            _ => self.address_at_depth(version, index, depth),
        }
    }

    /// The address that the original's instruction at `index` builds or accesses: as its relocation says,
    /// or else as it seems.
    pub fn old_address(&self, index: usize) -> Option<Addr> {
        self.relocation(index, InstructionField::PageOff12).or_else(|| self.address(&|at| self.insn(at), index))
    }

    /// The address that the original's instruction at `index` leaves in a register.
    pub fn old_result(&self, index: usize) -> Option<Addr> {
        match self.insn(index) {
            Insn::Access { op: MemOp::LOAD_X, .. } | Insn::Literal { op: MemOp::LOAD_X, .. } => {
                self.all.slot_target(self.old_address(index)?)
            }
            Insn::Access { .. } | Insn::Literal { .. } => None,
            _ => self.old_address(index),
        }
    }
}
