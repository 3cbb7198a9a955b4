//! The two images, and what is known of them before any code is compared.

use std::ops::Range;

use foldhash::HashMap;
use goblin::mach::constants::S_NON_LAZY_SYMBOL_POINTERS;

use super::holders::{Holders, bytes_of};
use super::layout::Layout;
use super::{Check, within};
use crate::addr::Addr;
use crate::arm64::{Flow, NOP};
use crate::preserve::{Atom, Preserved};
use crate::read::runtime::Fixups;
use crate::read::{Code, Image, Pos, Section, data_in_code};

/// A chain of thunks is short; this only bounds a loop.
const MAX_JUMPS: usize = 32;

pub struct Pair<'a> {
    pub before: &'a Image<'a>,
    pub after: &'a Image<'a>,
    pub layout: Layout,
    pub preserved: Option<&'a Preserved>,
    pub fixups: &'a Fixups<'a>,
    pub old: Code<'a>,
    pub new: Code<'a>,
    /// The words of code that are data, ascending, each with whether it holds a difference.
    data: Vec<(Addr, bool)>,
    /// The sections of non-lazy pointers.
    slots: Vec<Range<Addr>>,
    /// The old address of each new one in `__text` that such a pointer holds.
    pub slot_targets: HashMap<Addr, Addr>,
}

impl<'a> Pair<'a> {
    pub fn new(
        before: &'a Image<'a>,
        after: &'a Image<'a>,
        layout: Layout,
        preserved: Option<&'a Preserved>,
        fixups: &'a Fixups<'a>,
        holders: &Holders,
    ) -> Check<Self> {
        let (old, new) = rayon::join(|| Code::with_stubs(before), || Code::with_stubs(after));
        let (old, new) = (old?, new?);
        let marked = data_in_code(before)?.into_iter().map(|data| (data.range, false));
        let fields = holders.differences.iter().map(|difference| (bytes_of(difference), true));
        let mut ranges: Vec<_> = marked.chain(fields).filter(|(range, _)| old.pos_of(range.start).is_some()).collect();
        ranges.sort_by_key(|(range, is_field)| (!is_field, range.start));
        let (mut data, mut last) = (Vec::new(), (Addr(0), true));
        for (range, is_field) in ranges {
            let start = if last.1 == is_field { range.start.max(last.0) } else { range.start };
            data.extend((start.0 & !3..range.end.0).step_by(4).map(|at| (Addr(at), is_field)));
            last = (range.end.max(start), is_field);
        }
        data.sort_by_key(|word| word.0);
        data.dedup_by_key(|word| word.0);

        let slots = before.sections.iter().filter(|section| section.kind() == S_NON_LAZY_SYMBOL_POINTERS);
        let slots: Vec<_> = slots.map(Section::range).collect();
        let in_slot = |place: Addr| slots.iter().any(|slots| slots.contains(&place));
        let held = holders.pointers.iter().filter(|pointer| pointer.place.is_some_and(in_slot));
        let slot_targets = held.map(|pointer| (pointer.new, pointer.old)).collect();
        Ok(Self { before, after, layout, preserved, fixups, old, new, data, slots, slot_targets })
    }

    pub fn data_in(&self, range: &Range<Addr>) -> &[(Addr, bool)] {
        within(&self.data, range, |word| word.0)
    }

    /// The atoms that overlap a range of the original.
    pub fn atoms_in(&self, range: &Range<Addr>) -> &'a [Atom] {
        let atoms = self.preserved.map_or(&[][..], |preserved| &preserved.atoms);
        let rest = &atoms[atoms.partition_point(|atom| atom.range().end <= range.start)..];
        &rest[..rest.iter().take_while(|atom| atom.addr < range.end).count()]
    }

    /// Whether an atom may have been written by hand, so that any of its words may be data.
    pub fn is_assembly(&self, atom: &Atom) -> bool {
        !atom.section_has_hints || self.preserved.is_some_and(|all| !all.owners[atom.owner as usize].subsections)
    }

    pub fn has_slots_in(&self, range: Range<Addr>) -> bool {
        self.slots.iter().any(|slots| slots.start < range.end && range.start < slots.end)
    }

    /// The number of the old function that holds an address in code, and the offset into it.
    #[inline]
    pub fn function_at(&self, old: Addr) -> Option<(usize, u64)> {
        let pos = self.old.pos_of(old)?;
        let number = self.old.function_of(pos);
        Some((number, 4 * (pos - self.old.function(number).start) as u64 + old.0 % 4))
    }

    pub fn function(&self, number: usize) -> Range<Addr> {
        self.old.addresses(self.old.function(number))
    }

    /// Where the new code goes, if it has a `b` at an address.
    pub fn jump_at(&self, new: Addr) -> Option<Addr> {
        match Flow::of(self.new.word(self.new.pos_of(new)?)) {
            Flow::Jump(distance) => Some(new.offset(distance)),
            _ => None,
        }
    }

    /// Whether a branch to one new address does what a branch to the other does. Equal functions of
    /// one instruction are not folded if their addresses are taken, and yet their callers are.
    #[inline]
    pub fn lead_alike(&self, one: Addr, other: Addr) -> bool {
        one == other || self.outcome(one) == self.outcome(other)
    }

    /// Follows each `b`, and each function that is one `bl`, which therefore never returns.
    fn outcome(&self, mut at: Addr) -> (bool, Outcome) {
        let (start, mut has_called) = (at, false);
        for _ in 0..MAX_JUMPS {
            let Some(pos) = self.new.pos_of(at).filter(|_| at.0.is_multiple_of(4)) else { break };
            match Flow::of(self.new.word(pos)) {
                Flow::Jump(distance) => at = at.offset(distance),
                Flow::Call(distance) if self.is_one_word(pos) => {
                    (at, has_called) = (at.offset(distance), true);
                }
                Flow::Return if has_called => return (false, Outcome::Runs(start)),
                Flow::Return | Flow::Trap | Flow::JumpTo(_) => return (has_called, Outcome::Ends(self.new.word(pos))),
                _ => return (has_called, Outcome::Runs(at)),
            }
        }
        (has_called, if self.jump_at(at) == Some(at) { Outcome::Spins } else { Outcome::Runs(at) })
    }

    /// Whether a new function starts at a word and holds no other.
    fn is_one_word(&self, pos: Pos) -> bool {
        let function = self.new.function_around(pos);
        function.start == pos && is_padding(self.new.words(pos + 1..function.end))
    }

    /// Whether the new function at an address is one `b`.
    pub fn is_thunk(&self, start: Addr) -> bool {
        self.jump_at(start).and(self.new.pos_of(start)).is_some_and(|pos| self.is_one_word(pos))
    }
}

#[derive(PartialEq)]
enum Outcome {
    Runs(Addr),
    /// In this word, which means the same anywhere.
    Ends(u32),
    Spins,
}

pub fn is_padding(words: &[[u8; 4]]) -> bool {
    words.iter().all(|&word| matches!(u32::from_le_bytes(word), 0 | NOP))
}
