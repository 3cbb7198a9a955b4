//! Lines the words of one old function up with new code, by their shapes alone.

use std::ops::Range;

use foldhash::HashSet;

use crate::addr::Addr;
use crate::arm64::{
    Flow, Insn, NOP, RET, Reg, RegSet, page_offset_field, pc_relative, with_link, without_stashed_link,
};
use crate::certificate::{Fate, Row};
use crate::error::Result;
use crate::preserve::{InstructionField, Preserved, Rewrite};
use crate::read::{Code, Image};
use crate::verify::shrunk::original::{OldCode, Original};
use crate::verify::shrunk::stream::Linkage;

/// No outlined body is longer.
const MAX_BODY: usize = 1 << 12;
/// Attempts for each old word, on average, before an alignment is given up.
const ATTEMPTS_PER_WORD: usize = 16;
/// How far the user of a restored instruction is looked for.
const MAX_USER_DISTANCE: usize = 256;

/// A reference that leads to `old` in the original, and seems to lead to `new` in the new image.
#[derive(Clone, Copy)]
pub struct Reference {
    pub old: Addr,
    pub new: Addr,
    /// Whether the reference takes an address. A branch, in contrast, may go to any equal function.
    pub is_taken: bool,
}

/// An old function that has been lined up with new code.
pub struct Aligned {
    /// Where the new code is.
    pub start: Addr,
    /// The size of the old function in bytes.
    pub size: u64,
    pub rows: Vec<Row>,
    pub references: Vec<Reference>,
    pub restored: Vec<Rewrite>,
}

pub struct NewCode<'a> {
    code: Code<'a>,
    pub bodies: Range<Addr>,
}

/// A new instruction, as the original would have it.
#[derive(Clone, Copy)]
struct NewWord {
    word: u32,
    pc: Addr,
    /// The word's place in the new function: its own address, or that of the branch to its outlined body.
    place: Addr,
}

impl NewWord {
    fn insn(self) -> Insn {
        Insn::decode(self.word, self.pc)
    }
}

impl<'a> NewCode<'a> {
    pub fn new(image: &Image<'a>) -> Result<Self> {
        Ok(Self { code: Code::with_stubs(image)?, bodies: Range::default() })
    }

    fn word(&self, at: Addr) -> Option<u32> {
        self.code.pos_of(at).map(|pos| self.code.word(pos))
    }

    /// Where the function at an address leads, if it is one `b` to another function.
    pub fn thunk_target(&self, start: Addr) -> Option<Addr> {
        let pos = self.code.pos_of(start)?;
        let Flow::Jump(distance) = Flow::of(self.code.word(pos)) else { return None };
        let is_alone = (pos + 1..self.code.function_around(pos).end).all(|pos| matches!(self.code.word(pos), 0 | NOP));
        Some(start.offset(distance)).filter(|target| is_alone && !self.bodies.contains(target))
    }

    /// Appends the instructions that the code at `place` stands for, and gives the next place.
    fn expand(&self, place: Addr, out: &mut Vec<NewWord>) -> Option<Addr> {
        let pos = self.code.pos_of(place)?;
        let (words, first) = (self.code.words(pos..self.code.end().min(pos + 3)), out.len());
        if let Some((link, mut pc)) = Linkage::at(words, place).filter(|(_, body)| self.bodies.contains(body)) {
            for _ in 0..MAX_BODY {
                let word = self.word(pc)?;
                match Flow::of(word) {
                    Flow::Jump(distance) if self.bodies.contains(&pc.offset(distance)) => pc = pc.offset(distance),
                    _ if word == RET && link != Linkage::Jump => return Some(place + 4 * link.len() as u64),
                    flow if flow.falls_through() => {
                        let word = without_stashed_link(word).filter(|_| link == Linkage::Stashed).unwrap_or(word);
                        out.push(NewWord { word, pc, place });
                        pc = pc + 4;
                    }
                    // A body that ends in a call is never entered with `x30` saved, so the move is the original's.
                    _ if matches!(link, Linkage::Saved(_)) => break,
                    _ => {
                        out.push(NewWord {
                            word: if link == Linkage::Jump { word } else { with_link(word) },
                            pc,
                            place,
                        });
                        return Some(place + 4 * link.len() as u64);
                    }
                }
            }
        }
        out.truncate(first);
        out.push(NewWord { word: self.code.word(pos), pc: place, place });
        Some(place + 4)
    }
}

/// What may have become of an old word.
#[derive(Clone, Copy, PartialEq)]
enum Reading {
    Kept,
    /// A rewrite had removed an `adrp` here.
    RestoredPage,
    /// The word has become an `adrp` and an `add`.
    Split,
    Deleted,
    /// A rewrite had removed an `add` here.
    RestoredSum,
}

/// The readings, in the order in which they are tried.
const READINGS: [Reading; 5] =
    [Reading::Kept, Reading::RestoredPage, Reading::Split, Reading::Deleted, Reading::RestoredSum];

struct Aligner<'a> {
    old: &'a OldCode<'a>,
    original: &'a Original<'a>,
    code: &'a NewCode<'a>,
    /// Whether the original may hold a linker's or `optimize`'s rewrites, which `shrink` has undone.
    may_restore: bool,
    new: Vec<NewWord>,
    /// The place after the last of `new`.
    end: Option<Addr>,
    /// For each old word so far, the words of `new` that stand for it.
    spans: Vec<Range<usize>>,
}

/// Lines `original` up with the new code at `start`. `None` if their shapes differ.
pub fn align(
    old: &OldCode,
    original: &Original,
    code: &NewCode,
    start: Addr,
    preserved: Option<&Preserved>,
) -> Option<Aligned> {
    let (may_restore, capacity) = (preserved.is_none(), original.words.len());
    let mut aligner = Aligner {
        old,
        original,
        code,
        may_restore,
        new: Vec::with_capacity(capacity),
        end: Some(start),
        spans: Vec::with_capacity(capacity),
    };
    aligner.search()?;
    aligner.prefer_readers();
    let references = aligner.references(preserved);
    Some(Aligned { start, size: 4 * capacity as u64, rows: aligner.rows()?, references, restored: aligner.restored() })
}

fn destination(insn: Insn) -> Option<Reg> {
    match insn {
        Insn::Adr { rd, .. } | Insn::Add { rd, .. } | Insn::Access { rt: rd, .. } | Insn::Literal { rt: rd, .. } => {
            Some(rd)
        }
        _ => None,
    }
}

impl Aligner<'_> {
    fn new_word(&mut self, index: usize) -> Option<NewWord> {
        while self.new.len() <= index {
            self.end = self.code.expand(self.end?, &mut self.new);
        }
        Some(self.new[index])
    }

    /// Tries the readings of each old word in turn, and backtracks where none fits.
    fn search(&mut self) -> Option<()> {
        let (mut choices, mut failed, mut first_reading) = (Vec::new(), HashSet::default(), 0);
        for _ in 0..ATTEMPTS_PER_WORD * self.original.words.len() + 1 {
            let (index, next) = (self.spans.len(), self.spans.last().map_or(0, |span| span.end));
            if index == self.original.words.len() {
                return Some(());
            }
            let is_hopeless = !failed.is_empty() && failed.contains(&(index, next));
            match (first_reading..READINGS.len())
                .filter(|_| !is_hopeless)
                .find_map(|number| Some((number, self.read(index, next, READINGS[number])?)))
            {
                Some((reading, count)) => {
                    if self.original.word(index) == NOP
                        || destination(self.original.insn(index)).is_some()
                        || Insn::refers_by_pc(self.original.word(index))
                    {
                        choices.push((index, reading + 1));
                    }
                    self.spans.push(next..next + count);
                    first_reading = 0;
                }
                None => {
                    failed.insert((index, next));
                    let (index, reading) = choices.pop()?;
                    self.spans.truncate(index);
                    first_reading = reading;
                }
            }
        }
        None
    }

    /// How many new words from `next` stand for an old word under one reading.
    fn read(&mut self, index: usize, next: usize, reading: Reading) -> Option<usize> {
        let old = self.original.insn(index);
        if reading == Reading::Deleted {
            return (old == Insn::Nop && self.may_restore || self.builds_address(index)).then_some(0);
        }
        let new = self.new_word(next)?;
        match (reading, new.insn()) {
            (Reading::Kept, _) => self.resembles(index, new).then_some(1),
            (Reading::Split, Insn::Adrp { rd, .. }) if destination(old) == Some(rd) && self.builds_address(index) => {
                let second = self.new_word(next + 1)?;
                matches!(second.insn(), Insn::Add { rd: sum, rn, .. } if sum == rd && rn == rd).then_some(2)
            }
            (Reading::RestoredPage, Insn::Adrp { rd, .. }) if self.may_restore => {
                let mut later = (index + 1..self.original.words.len()).map(|at| self.original.insn(at));
                let is_later = |insn: Insn| matches!(insn, Insn::Adrp { rd: same, .. } if same == rd);
                match old {
                    Insn::Nop => !later.find(|insn| *insn != Insn::Nop).is_some_and(is_later),
                    // A linker puts its `adr` in the place of the `adrp`, and a `nop` in that of the `add`.
                    Insn::Adr { .. } => later.take(MAX_USER_DISTANCE).any(|insn| insn == Insn::Nop),
                    _ => false,
                }
                .then_some(1)
            }
            (Reading::RestoredSum, Insn::Adr { .. } | Insn::Add { .. }) if self.may_restore => {
                (old == Insn::Nop).then_some(1)
            }
            _ => None,
        }
    }

    fn builds_address(&self, index: usize) -> bool {
        self.original.old_result(index).is_some()
    }

    fn resembles(&self, index: usize, new: NewWord) -> bool {
        let (old, at) = (self.original.word(index), self.original.addr(index));
        let differs_only_in = |field: Option<&crate::reloc::Field>| {
            field.is_some_and(|field| (old ^ new.word) & !field.mask() as u32 == 0)
        };
        if old == new.word || differs_only_in(pc_relative(old)) || differs_only_in(page_offset_field(old)) {
            return true;
        }
        match (self.original.insn(index), new.insn()) {
            (
                Insn::Access { op, rt, .. } | Insn::Literal { op, rt, .. },
                Insn::Access { op: new_op, rt: new_rt, .. } | Insn::Literal { op: new_op, rt: new_rt, .. },
            ) if (op, rt) == (new_op, new_rt) => self.original.old_address(index).is_some(),
            (old, Insn::Adr { rd, .. } | Insn::Add { rd, .. }) if destination(old) == Some(rd) => {
                self.builds_address(index)
            }
            _ => self.old.data_in(&(at..at + 4)).iter().any(|word| word.is_field),
        }
    }

    /// Where one word is left of `add x8, x8, #a; add x8, x8, #b`, lets that word stand for the second `add`.
    fn prefer_readers(&mut self) {
        for index in 1..self.spans.len() {
            let (kept, is_add) =
                (self.spans[index - 1].clone(), |at| matches!(self.original.insn(at), Insn::Add { .. }));
            let same_register = || destination(self.original.insn(index - 1)) == destination(self.original.insn(index));
            if self.spans[index].is_empty()
                && !kept.is_empty()
                && is_add(index)
                && same_register()
                && self.builds_address(index - 1)
            {
                (self.spans[index - 1], self.spans[index]) = (kept.start..kept.start, kept);
            }
        }
    }

    /// The new instruction that stands for an old word. An `adrp` with its `add` counts as an `adr`.
    fn new_insn(&self, index: usize) -> Insn {
        match self.new[self.spans[index].clone()] {
            [] => Insn::Nop,
            [first, second] => match (first.insn(), second.insn()) {
                (Insn::Adrp { rd, page }, Insn::Add { imm, .. }) => Insn::Adr { rd, target: page.offset(imm) },
                _ => Insn::Other,
            },
            [word, ..] => word.insn(),
        }
    }

    fn rows(&mut self) -> Option<Vec<Row>> {
        let mut rows = Vec::new();
        for index in 0..self.spans.len() {
            let span = self.spans[index].clone();
            let next = self.new_word(span.start);
            let fate = match next {
                _ if span.is_empty() => Fate::Deleted,
                Some(word) if word.pc != word.place => Fate::Outlined,
                _ => Fate::Kept,
            };
            Row { old: self.original.addr(index), size: 4, new: next?.place, fate }.push_to(&mut rows);
        }
        Some(rows)
    }

    /// The old and new target of each reference that leaves the function.
    fn references(&self, preserved: Option<&Preserved>) -> Vec<Reference> {
        let (original, mut references, mut bases) = (self.original, Vec::new(), RegSet::NONE);
        for index in 0..self.spans.len() {
            for insn in [original.insn(index), self.new_insn(index)] {
                if let Insn::Adrp { rd, .. } = insn {
                    bases |= RegSet::of(rd);
                }
            }
        }
        for (index, span) in self.spans.iter().enumerate().filter(|(_, span)| !span.is_empty()) {
            let (old, new, at) = (original.word(index), self.new[span.start], original.addr(index));
            let is_relocated = original.relocations.binary_search_by_key(&at, |one| one.place).is_ok();
            let may_be_data =
                preserved.is_some_and(|all| !is_relocated && pc_relative(old).is_some() && all.atom_at(at).is_some());
            if may_be_data
                || !self.old.data_in(&(at..at + 4)).is_empty()
                || preserved.is_some_and(|all| all.addend_at(at) != 0)
            {
                continue;
            }
            if Flow::is_call(old) || Flow::is_direct_branch(old) {
                let (old, new) = (at.offset(Flow::distance(old)), new.pc.offset(Flow::distance(new.word)));
                references.extend((!original.range().contains(&old)).then_some(Reference {
                    old,
                    new,
                    is_taken: false,
                }));
                continue;
            }
            let target = match self.new_insn(index) {
                Insn::Adr { .. } => original.old_result(index),
                Insn::Literal { .. } => original.old_address(index),
                Insn::Add { .. } | Insn::Access { .. } if old != new.word => original.old_address(index),
                Insn::Add { rn, .. } | Insn::Access { rn, .. } if bases.contains(rn) => page_sum(original, index),
                _ => None,
            };
            let pair = target.filter(|&old| old == original.start || !original.range().contains(&old));
            let pair = pair.and_then(|old| Some((old, original.address(&|at| self.new_insn(at), index)?)));
            references.extend(pair.map(|(old, new)| Reference { old, new, is_taken: true }));
        }
        references
    }

    /// The instructions as first linked, where the new code has one that a rewrite had removed.
    fn restored(&self) -> Vec<Rewrite> {
        let (original, mut restored) = (self.original, Vec::new());
        let mut restore = |index: usize, insn: Insn| {
            let place = original.addr(index);
            restored.extend(
                insn.encode(place)
                    .filter(|&word| word != original.word(index))
                    .map(|original| Rewrite { place, original }),
            );
        };
        // The address that the original has at a word which, in the new code, adds an offset to a register.
        let used = |user: usize| match (original.insn(user), self.new_insn(user)) {
            (Insn::Nop, Insn::Add { rd, .. }) => self.built_for_reader(user, rd),
            _ => original.old_address(user),
        };
        for index in (0..self.spans.len()).filter(|_| self.may_restore) {
            match (original.insn(index), self.new_insn(index)) {
                (Insn::Nop | Insn::Adr { .. }, Insn::Adrp { rd, .. }) => {
                    let Some((user, target)) = self.user_of(index, rd).and_then(|user| Some((user, used(user)?)))
                    else {
                        continue;
                    };
                    let (page, offset) = (target.page(), target - target.page());
                    restore(index, Insn::Adrp { rd, page });
                    match self.new_insn(user) {
                        Insn::Add { rd, rn, .. } => restore(user, Insn::Add { rd, rn, imm: offset }),
                        Insn::Access { op, rt, rn, .. } => restore(user, Insn::Access { op, rt, rn, offset }),
                        _ => {}
                    }
                }
                (Insn::Nop, Insn::Adr { rd, .. } | Insn::Add { rd, .. }) => {
                    let Some(target) = self.built_for_reader(index, rd) else { continue };
                    let base = self
                        .new_insn(index)
                        .offset_from(Reg::rn(self.new[self.spans[index].start].word))
                        .map(|_| Reg::rn(self.new[self.spans[index].start].word));
                    let is_page = |rn| {
                        original
                            .definition(&|at| self.new_insn(at), index, rn)
                            .is_some_and(|def| matches!(self.new_insn(def), Insn::Adrp { .. }))
                    };
                    match base.filter(|&rn| is_page(rn)) {
                        Some(rn) => restore(index, Insn::Add { rd, rn, imm: target - target.page() }),
                        None => restore(index, Insn::Adr { rd, target }),
                    }
                    if let Some(reader) =
                        self.user_of(index, rd).filter(|&reader| original.old_address(reader).is_some())
                    {
                        restore(reader, self.new_insn(reader));
                    }
                }
                _ => {}
            }
        }
        restored.sort_by_key(|rewrite| rewrite.place);
        restored.dedup_by_key(|rewrite| rewrite.place);
        restored
    }

    /// The next new instruction that adds an offset to what the one at `index` puts in `reg`.
    fn user_of(&self, index: usize, reg: Reg) -> Option<usize> {
        let later = (index + 1..self.spans.len()).take(MAX_USER_DISTANCE);
        let mut users = later.filter(|&at| self.new_insn(at).offset_from(reg).is_some());
        users.find(|&at| self.original.definition(&|at| self.new_insn(at), at, reg) == Some(index))
    }

    /// The old address that a restored instruction has to put in `reg`.
    fn built_for_reader(&self, index: usize, reg: Reg) -> Option<Addr> {
        let for_reader =
            |reader| Some(self.original.old_address(reader)?.offset(-self.new_insn(reader).offset_from(reg)?));
        self.user_of(index, reg).and_then(for_reader).or_else(|| self.original.old_held(index, reg))
    }
}

/// The address that an old instruction gets by adding its offset to the page of an `adrp`.
pub fn page_sum(original: &Original, index: usize) -> Option<Addr> {
    original.relocation(index, InstructionField::PageOff12).or_else(|| {
        let (Insn::Add { rn, imm: offset, .. } | Insn::Access { rn, offset, .. }) = original.insn(index) else {
            return None;
        };
        match original.insn(original.definition(&|at| original.insn(at), index, rn)?) {
            Insn::Adrp { page, .. } => Some(page.offset(offset)),
            _ => None,
        }
    })
}
