//! Compares one old function with the new code that the certificate gives it, word by word.
//!
//! Branches and relocated fields are checked at once. An instruction that builds or uses an address
//! in any other new way is noted, and `addresses` then works out what it means.

use std::ops::Range;

use super::addresses::{Change, Changes};
use super::correspondence::{Correspondence, Place};
use super::function::{Edit, Fate, Match};
use super::original::{DataWord, Original};
use super::stream::{Jump, Linkage, Stream};
use super::{Check, ensure, jump_tables, outlined, wrong};
use crate::addr::Addr;
use crate::arm64::{
    Flow, Insn, MemOp, RET, Reg, page_offset_field, pc_relative, stores_link, with_stashed_link, without_link,
};
use crate::preserve::{InstructionField, InstructionTarget};
use crate::read::test_block;

const DIFFERS: &str = "the new code does not have this instruction";
pub const MISSES_TARGET: &str = "the instruction does not follow its target";

pub fn compare(moves: &Correspondence<'_>, place: &Place, original: &Original<'_>) -> Check<Match> {
    let found = Match::new(moves.certificate, place)?;
    let stream = Stream::new(moves.pair, &moves.certificate.bodies, place.code)
        .ok_or(wrong(original.start, "its new place is not in the code"))?;
    let data = moves.pair.old.data_in(&found.old);
    let (changes, indirect, restarts) = Default::default();
    let relocations = original.relocations;
    let mut comparison = Comparison {
        moves,
        original,
        stream,
        found,
        data,
        relocations,
        changes,
        indirect,
        restarts,
        has_data: !data.is_empty(),
    };
    for number in 0..comparison.found.runs.len() {
        comparison.run(number)?;
    }
    comparison.finish()
}

struct Comparison<'a> {
    moves: &'a Correspondence<'a>,
    original: &'a Original<'a>,
    stream: Stream<'a>,
    found: Match,
    data: &'a [DataWord],
    /// The function's relocations, less those of the words that have been compared.
    relocations: &'a [InstructionTarget],
    changes: Changes,
    /// The indices of the old words that are a `br`.
    indirect: Vec<usize>,
    /// The indices of the branches that now go to the function's own start.
    restarts: Vec<usize>,
    has_data: bool,
}

/// Whether a word needs checking even if it is unchanged: it is pc-relative, or in the branch group and not `ret`.
#[inline]
fn needs_checking(word: u32) -> bool {
    Flow::in_branch_group(word) & (word != RET) | Insn::refers_by_pc(word)
}

impl Comparison<'_> {
    /// Compares one run of words that the certificate gives the same fate.
    fn run(&mut self, number: usize) -> Check {
        let (run, mut words) = self.found.span(number);
        let (at, is_open) = (self.original.addr(words.start), self.stream.link().is_some());
        let belongs_inside = matches!(run.fate, Fate::Inside | Fate::DeletedInside);
        ensure(
            run.new == self.stream.outer && is_open == belongs_inside,
            at,
            "the address map is wrong about this instruction",
        )?;
        match run.fate {
            Fate::Deleted | Fate::DeletedInside => words.try_for_each(|index| self.delete(index)),
            Fate::Kept => self.keep(words),
            Fate::Head => {
                self.stream.enter().ok_or(wrong(at, "no branch to an outlined body stands for this instruction"))?;
                self.step(words.start)
            }
            Fate::Inside => words.try_for_each(|index| {
                ensure(
                    self.stream.link().is_some(),
                    self.original.addr(index),
                    "the outlined body ends before this instruction",
                )?;
                self.step(index)
            }),
        }
    }

    /// Compares a run of kept words. Most are unchanged and independent of their place, and are skipped 64 at a time.
    fn keep(&mut self, words: Range<usize>) -> Check {
        let (start, new) = (self.stream.outer, self.stream.rest());
        ensure(new.len() >= words.len(), self.original.start, DIFFERS)?;
        let old = &self.original.words[words.clone()];
        for (block, (old, new)) in old.chunks(64).zip(new.chunks(64)).enumerate() {
            let (first, mut changes) = (words.start + 64 * block, [[0; 4]; 64]);
            for ((change, old), new) in changes.iter_mut().zip(old).zip(new) {
                let (old, new) = (u32::from_le_bytes(*old), u32::from_le_bytes(*new));
                *change = (old ^ new | u32::from(needs_checking(old))).to_le_bytes();
            }
            let mut doubts = test_block(&changes, |change| change != 0);
            let range = self.original.addr(first)..self.original.addr(first + old.len());
            let relocated =
                self.relocations.iter().map(|relocation| relocation.place).take_while(|&place| place < range.end);
            relocated
                .filter(|&place| place >= range.start)
                .for_each(|place| doubts |= 1 << ((place - range.start) / 4));
            while doubts != 0 {
                let index = first + doubts.trailing_zeros() as usize;
                let pc = start + 4 * (index - words.start) as u64;
                ensure(self.stream.outer <= pc, self.original.addr(index), DIFFERS)?;
                self.stream.skip((pc - self.stream.outer) as usize / 4);
                if !self.is_unchanged_local_branch(index, &words) {
                    self.step(index)?;
                    let is_last = index + 1 == words.end;
                    ensure(is_last || self.stream.outer == pc + 4, self.original.addr(index), DIFFERS)?;
                }
                doubts &= doubts - 1;
            }
        }
        let end = start + 4 * words.len() as u64;
        self.stream.skip((end.max(self.stream.outer) - self.stream.outer) as usize / 4);
        Ok(())
    }

    /// Whether the next word is an unchanged branch within words that move together.
    #[inline]
    fn is_unchanged_local_branch(&self, index: usize, words: &Range<usize>) -> bool {
        let old = self.original.word(index);
        let to = || index.wrapping_add((Flow::distance(old) >> 2) as usize);
        Flow::is_direct_branch(old) && self.stream.peek(0) == Some(old) && to() > 0 && words.contains(&to())
    }

    fn delete(&mut self, index: usize) -> Check {
        let insn = self.original.insn(index);
        let builds_address = matches!(
            insn,
            Insn::Adrp { .. }
                | Insn::Adr { .. }
                | Insn::Add { .. }
                | Insn::Access { op: MemOp::LOAD_X, .. }
                | Insn::Literal { op: MemOp::LOAD_X, .. }
        );
        // With the objects at hand every instruction is as first linked, so a `nop` was in the object and has to stay.
        ensure(
            builds_address || insn == Insn::Nop && self.moves.pair.preserved.is_none(),
            self.original.addr(index),
            DIFFERS,
        )?;
        self.found.edits.extend(builds_address.then_some(Edit { index, insn: Insn::Nop }));
        self.changes.has_deletions = true;
        Ok(())
    }

    /// The relocation at an address. Successive calls must pass ascending addresses.
    #[inline]
    fn relocation(&mut self, at: Addr) -> Option<InstructionTarget> {
        self.relocations = &self.relocations[self.relocations.iter().take_while(|one| one.place < at).count()..];
        self.relocations.first().filter(|one| one.place == at).copied()
    }

    /// Compares one old word with the next new instruction.
    fn step(&mut self, index: usize) -> Check {
        let (at, old) = (self.original.addr(index), self.original.word(index));
        let (new, relocation) = (self.stream.peek(0).ok_or_else(|| wrong(at, DIFFERS))?, self.relocation(at));
        let is_called = self.stream.link().is_some_and(|link| link != Linkage::Jump);
        // A body that is called ends in a jump, since `x30` already leads back to its site.
        let expected = if is_called { without_link(old) } else { old };
        let mut count = 1;
        if let Some(is_field) = self.as_data(at, old, relocation.is_some())? {
            self.has_data = true;
            ensure(is_field || new == old, at, "this data in code differs")?;
        } else if stores_link(old) && self.stream.link() == Some(Linkage::Stashed) {
            ensure(new == with_stashed_link(old), at, DIFFERS)?;
        } else if Flow::is_call(old) || Flow::is_direct_branch(old) {
            self.branch(index, expected, new)?;
        } else if Flow::of(old) == Flow::Next {
            count = self.other(index, old, new, relocation)?;
        } else {
            self.indirect.extend(matches!(Flow::of(old), Flow::JumpTo(_)).then_some(index));
            ensure(new == expected, at, DIFFERS)?;
        }
        self.stream.take(count, index, at, old)
    }

    /// `None` if the word is an instruction. If it is data, says whether it holds a difference of two addresses.
    ///
    /// With the objects, a word is also data if it seems to refer out of its function and has no relocation.
    #[inline]
    fn as_data(&mut self, at: Addr, word: u32, is_relocated: bool) -> Check<Option<bool>> {
        if let Ok(found) = self.data.binary_search_by_key(&at, |word| word.addr) {
            return Ok(Some(self.data[found].is_field));
        }
        let Some((preserved, field)) = self
            .moves
            .pair
            .preserved
            .filter(|_| !is_relocated)
            .and_then(|preserved| Some((preserved, pc_relative(word)?)))
        else {
            return Ok(None);
        };
        let distance = field.decode(word.into());
        let (target, is_page) = (at.offset(distance), matches!(Insn::decode(word, at), Insn::Adrp { .. }));
        let origin = |at| preserved.atom_at(at).map(|atom| (atom.owner, atom.section));
        if !is_page && self.found.old.contains(&target) || origin(at).is_none() {
            return Ok(None);
        }
        // The word may also be an instruction whose distance the assembler worked out, so that distance has to stay.
        let is_resolved = origin(at) == origin(target) && !is_page;
        ensure(
            !is_resolved || self.moves.address(target) == Some(self.stream.outer.offset(distance)),
            at,
            MISSES_TARGET,
        )?;
        Ok(Some(false))
    }

    /// Compares a direct branch or call. `old` has the opcode that the new word must have.
    fn branch(&mut self, index: usize, old: u32, new: u32) -> Check {
        let (at, is_call) = (self.original.addr(index), Flow::is_call(self.original.word(index)));
        let field = pc_relative(old).map_or(0, |field| field.mask() as u32);
        ensure((old ^ new) & !field == 0, at, DIFFERS)?;
        let (target, new_target) = (at.offset(Flow::distance(old)), self.stream.pc().offset(Flow::distance(new)));
        let conditional = Flow::is_conditional(old);
        match self.original.index(target).filter(|&to| conditional || !is_call && to > 0) {
            Some(to) => self.stream.note_jump(Jump { from: index, to, new: new_target }, conditional),
            None => ensure(self.moves.branch_follows(target, new_target), at, "the branch does not follow its target")?,
        }
        if !is_call && new_target == self.found.new.start {
            self.restarts.push(index);
        }
        Ok(())
    }

    /// Compares an instruction that is not a branch, and returns the number of new words that stand for it.
    fn other(&mut self, index: usize, old: u32, new: u32, relocation: Option<InstructionTarget>) -> Check<usize> {
        let (at, pc, data) = (self.original.addr(index), self.stream.pc(), &self.moves.pair.data);
        let (before, mut after, mut count) = (Insn::decode(old, at), Insn::decode(new, pc), 1);
        let expected = relocation.map(|relocation| self.expected(relocation)).transpose()?;
        match (before, after) {
            (Insn::Adrp { rd, page }, Insn::Adrp { rd: same, page: new }) if rd == same => {
                let is_relocated = relocation.is_some_and(|relocation| {
                    relocation.field == InstructionField::Page21 && relocation.target.page() == page
                });
                ensure(!is_relocated || expected.is_some_and(|expected| expected.has_page(new)), at, MISSES_TARGET)?;
                let is_settled = match relocation.filter(|_| is_relocated) {
                    Some(relocation) => relocation.target >= data.old_text.end,
                    None => data.page_shift(page) == Some(new - page),
                };
                self.changes.pages.extend((!is_settled).then_some((index, new)));
                return Ok(1);
            }
            (Insn::Adrp { .. }, _) => return Err(wrong(at, DIFFERS)),
            (_, Insn::Adrp { rd, page }) => match self.stream.peek(1).map(|word| Insn::decode(word, pc)) {
                Some(Insn::Add { rd: sum, rn, imm }) if sum == rd && rn == rd && rd != Reg::SP_OR_ZR => {
                    (after, count) = (Insn::Adr { rd, target: page.offset(imm) }, 2);
                }
                _ => return Err(wrong(at, DIFFERS)),
            },
            (Insn::Other, _) if Insn::is_literal(old) => {
                // A prefetch has no other form.
                let field = pc_relative(old)
                    .filter(|field| (old ^ new) & !field.mask() as u32 == 0)
                    .ok_or(wrong(at, DIFFERS))?;
                ensure(
                    self.moves.follows(at.offset(field.decode(old.into())), pc.offset(field.decode(new.into()))),
                    at,
                    MISSES_TARGET,
                )?;
                return Ok(1);
            }
            _ => {}
        }
        let field = page_offset_field(old).filter(|field| (old ^ new) & !field.mask() as u32 == 0);
        let offset = field.map(|field| field.decode(new.into()));
        let expected =
            expected.filter(|_| relocation.is_some_and(|relocation| relocation.field == InstructionField::PageOff12));
        let follows = expected.zip(offset).is_some_and(|(expected, offset)| expected.has_offset(offset));
        if expected.is_some() && !(follows && self.found.runs.len() == 1)
            || expected.is_none() && (old != new || Insn::refers_by_pc(old))
        {
            self.changes.words.push(Change { index, insn: after, word: new, offset, follows });
        }
        Ok(count)
    }

    /// Where a relocation should lead now: to its symbol's new address plus the addend, wherever that sum lies.
    fn expected(&mut self, InstructionTarget { place, target, field }: InstructionTarget) -> Check<Expected> {
        let (moves, text) = (self.moves, &self.moves.pair.data.old_text);
        let addend = moves.pair.preserved.map_or(0, |preserved| preserved.addend_at(place));
        let anchor = target.offset(-addend);
        moves.pair.check_is_kept(anchor)?;
        let own = moves.address(anchor).map(|new| new.offset(addend));
        if addend != 0 {
            ensure(moves.is_whole_at(anchor), place, "it counts from a function that has changed inside")?;
            self.changes.is_biased |= own != moves.address(target);
        }
        self.found.taken.extend((field == InstructionField::PageOff12 && text.contains(&anchor)).then_some(anchor));
        let as_end = moves.pair.takes_data_on_trust().then(|| moves.pair.data.forward(target.offset(-1))).flatten();
        Ok(Expected([own, as_end.map(|last| last + 1)]))
    }

    /// Checks what needs the whole function: its branches, its jump tables and the registers that outlining uses.
    fn finish(self) -> Check<Match> {
        let Self { moves, original, stream, mut found, mut changes, .. } = self;
        let pair = moves.pair;
        ensure(stream.link().is_none(), original.start, "an outlined body runs on past the end of the function")?;
        (found.new.end, found.sequences) = (stream.outer, stream.sequences);
        for jump in stream.jumps {
            ensure(
                found.new_branch_target(original.addr(jump.to)) == Some(jump.new),
                original.addr(jump.from),
                "the branch does not follow its target",
            )?;
        }
        let runs_on = !original.falls_out || moves.address(found.old.end) == Some(found.new.end);
        ensure(runs_on, original.start, "it no longer runs on into the same code")?;

        let (mut edges, has_changed_inside) = (Vec::new(), !found.is_whole());
        if has_changed_inside && !(self.indirect.is_empty() && found.sequences.is_empty()) {
            edges.extend(original.branches().chain(self.restarts.iter().map(|&from| (from, 0))));
            jump_tables::check(pair, original, &self.indirect, &mut changes, &mut found, &mut edges)?;
            edges.sort_unstable();
        }
        changes.explain(moves, original, &edges, &mut found)?;
        found.constants = jump_tables::constants(pair, original);
        let takes_own =
            has_changed_inside && !self.indirect.is_empty() && found.taken.iter().any(|at| found.old.contains(at));
        ensure(
            !takes_own,
            original.start,
            "the function changed inside, and may branch to an offset from its own address",
        )?;

        let is_assembly = pair.old.atoms_in(&found.old).iter().any(|atom| pair.is_assembly(atom));
        let is_rigid = self.has_data || is_assembly || !pair.data.old_text.contains(&original.start);
        let untouched = !has_changed_inside && (!is_assembly || found.edits.is_empty());
        ensure(!is_rigid || untouched, original.start, "code that may hold data has changed inside")?;
        if !found.sequences.is_empty() {
            outlined::check_links(original, &found, &edges)?;
        }
        Ok(found)
    }
}

/// The new addresses that a relocation's target may have. Where addends are not known, the target may also be
/// one past the end of the constant before it, which gives a second address.
#[derive(Clone, Copy)]
struct Expected([Option<Addr>; 2]);

impl Expected {
    fn has_page(self, page: Addr) -> bool {
        self.0.iter().flatten().any(|address| address.page() == page)
    }

    fn has_offset(self, offset: i64) -> bool {
        self.0.iter().flatten().any(|&address| address - address.page() == offset)
    }
}
