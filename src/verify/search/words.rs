//! Lines the words of one old function up with new code, by their shapes alone.

use std::ops::Range;

use foldhash::HashSet;

use super::new_code::{Cursor, NewCode, NewWord};
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, NOP, Reg, RegSet, page_offset_field, pc_relative};
use crate::certificate::{Fate, Row};
use crate::preserve::{InstructionField, Preserved, Rewrite};
use crate::verify::shrunk::original::{OldCode, Original};

/// Attempts for each old word, on average, before an alignment is given up.
const ATTEMPTS_PER_WORD: usize = 16;
/// How many words ahead the search for the user of a restored instruction looks.
const MAX_USER_DISTANCE: usize = 256;

/// A reference that leads to `old` in the original, and seems to lead to `new` in the new image.
#[derive(Clone, Copy)]
pub struct Reference {
    pub old: Addr,
    pub new: Addr,
    pub usage: Use,
}

/// What a reference does with its target.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// The reference is a branch, which may now go to any equal function.
    Branch,
    /// The reference is a symbol. A folded function's symbol is at its thunk, or else at the function that survived.
    Name,
    /// The reference takes the address, so a function that it leads to keeps an address of its own.
    Address,
}

/// An old function that has been lined up with new code.
pub struct Aligned {
    /// Where the new code is.
    pub new: Range<Addr>,
    /// The size of the old function in bytes.
    pub size: u64,
    /// The least range that holds the outlined instructions. It is empty if there are none.
    pub bodies: Range<Addr>,
    /// Whether the new function ends with the old one, and differs from it only where an address is seen to be used.
    pub is_exact: bool,
    pub rows: Vec<Row>,
    pub references: Vec<Reference>,
    pub restored: Vec<Rewrite>,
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
    /// The cursor at each old word so far, and at the next one.
    cursors: Vec<Cursor>,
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
    let (new, cursors, spans) = (Vec::new(), vec![Cursor::at(start)], Vec::new());
    let mut aligner = Aligner { old, original, code, may_restore: preserved.is_none(), new, cursors, spans };
    let end = aligner.search()?;
    aligner.prefer_readers();
    aligner.prefer_last_nops();
    let outlined = aligner.new.iter().filter(|new| new.is_outlined());
    Some(Aligned {
        new: start..end,
        size: 4 * original.words.len() as u64,
        bodies: outlined.fold(Range::default(), |all, new| hull(&all, &(new.pc..new.pc + 4))),
        is_exact: code.ends_function(end) && aligner.is_exact(),
        rows: aligner.rows(end),
        references: aligner.references(preserved, end),
        restored: aligner.restored(),
    })
}

/// The least range that holds two others. An empty range holds nothing.
pub fn hull(one: &Range<Addr>, other: &Range<Addr>) -> Range<Addr> {
    match (one.is_empty(), other.is_empty()) {
        (true, _) => other.clone(),
        (_, true) => one.clone(),
        _ => one.start.min(other.start)..one.end.max(other.end),
    }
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
    /// Reads the new instruction that may stand for an old word.
    ///
    /// No outlined sequence starts with a `b` or `bl`. So a branch leads to a body if the original has no branch here.
    fn new_word(&self, index: usize, cursor: Cursor) -> Option<(NewWord, Cursor)> {
        let (old, at) = (self.original.word(index), self.original.addr(index));
        self.code.read(cursor, |_| {
            !Flow::is_jump_or_call(old)
                && self.code.word(cursor.pc) != Some(old)
                && self.old.data_in(&(at..at + 4)).is_empty()
        })
    }

    /// Tries the readings of each old word in turn, and backtracks where none fits. Returns the new function's end.
    fn search(&mut self) -> Option<Addr> {
        let (mut choices, mut failed, mut first_reading) = (Vec::new(), HashSet::default(), 0);
        for _ in 0..ATTEMPTS_PER_WORD * self.original.words.len() + 1 {
            let (index, first) = (self.spans.len(), self.new.len());
            let (cursor, is_done) = (self.cursors[index], index == self.original.words.len());
            if is_done && !cursor.is_in_body() {
                return Some(cursor.place);
            }
            let state = (index, cursor.place, cursor.pc);
            let is_hopeless = is_done || !failed.is_empty() && failed.contains(&state);
            match (first_reading..READINGS.len())
                .filter(|_| !is_hopeless)
                .find_map(|number| Some((number, self.read(index, cursor, READINGS[number])?)))
            {
                Some((reading, next)) => {
                    if self.original.word(index) == NOP
                        || destination(self.original.insn(index)).is_some()
                        || Insn::refers_by_pc(self.original.word(index))
                    {
                        choices.push((index, reading + 1));
                    }
                    self.spans.push(first..self.new.len());
                    self.cursors.push(next);
                    first_reading = 0;
                }
                None => {
                    failed.insert(state);
                    let (index, reading) = choices.pop()?;
                    self.new.truncate(self.spans[index].start);
                    self.spans.truncate(index);
                    self.cursors.truncate(index + 1);
                    first_reading = reading;
                }
            }
        }
        None
    }

    /// Appends the new words that stand for an old word under one reading, and gives the cursor after them.
    fn read(&mut self, index: usize, cursor: Cursor, reading: Reading) -> Option<Cursor> {
        let old = self.original.insn(index);
        if reading == Reading::Deleted {
            return (old == Insn::Nop && self.may_restore || self.builds_address(index)).then_some(cursor);
        }
        let (new, next) = self.new_word(index, cursor)?;
        let fits = match (reading, new.insn()) {
            (Reading::Kept, _) => self.resembles(index, new),
            (Reading::Split, Insn::Adrp { rd, .. }) if destination(old) == Some(rd) && self.builds_address(index) => {
                let (second, next) = self.new_word(index, next)?;
                matches!(second.insn(), Insn::Add { rd: sum, rn, .. } if sum == rd && rn == rd).then_some(())?;
                self.new.extend([new, second]);
                return Some(next);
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
            }
            (Reading::RestoredSum, Insn::Adr { .. } | Insn::Add { .. }) => self.may_restore && old == Insn::Nop,
            _ => false,
        };
        self.new.extend(fits.then_some(new));
        fits.then_some(next)
    }

    fn builds_address(&self, index: usize) -> bool {
        self.original.old_result(index).is_some()
    }

    fn resembles(&self, index: usize, new: NewWord) -> bool {
        let (old, at) = (self.original.word(index), self.original.addr(index));
        let differs_only_in = |field: Option<&crate::reloc::Field>| {
            field.is_some_and(|field| (old ^ new.word) & !field.mask() as u32 == 0)
        };
        if old == new.word {
            return true;
        }
        if let [data] = self.old.data_in(&(at..at + 4)) {
            return data.is_field;
        }
        if differs_only_in(pc_relative(old)) || differs_only_in(page_offset_field(old)) {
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
            _ => false,
        }
    }

    /// If only one word remains of `adr x8, a; nop; add x8, x8, #b`, pairs that word with the `add`.
    fn prefer_readers(&mut self) {
        let (original, mut earlier) = (self.original, None);
        for index in 0..self.spans.len() {
            let is_deleted = self.spans[index].is_empty();
            if is_deleted && original.word(index) == NOP {
                continue;
            }
            let Some(writer) = earlier.replace(index).filter(|_| is_deleted) else { continue };
            let Insn::Add { rd, .. } = original.insn(index) else { continue };
            let kept = self.spans[writer].clone();
            if !kept.is_empty() && destination(original.insn(writer)) == Some(rd) && self.builds_address(writer) {
                self.spans[writer..index].fill(kept.start..kept.start);
                self.spans[index] = kept;
            }
        }
    }

    /// Lets a restored `adrp` stand for the last of several `nop`s. An earlier `nop` may belong to the previous
    /// sequence.
    fn prefer_last_nops(&mut self) {
        for index in 1..self.spans.len() {
            let are_nops = self.original.word(index - 1) == NOP && self.original.word(index) == NOP;
            if are_nops && self.spans[index].is_empty() && matches!(self.new_insn(index - 1), Insn::Adrp { .. }) {
                let kept = self.spans[index - 1].clone();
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

    /// The place of the first new word at or after an old word.
    fn place(&self, index: usize, end: Addr) -> Addr {
        self.new.get(self.spans[index].start).map_or(end, |new| new.place)
    }

    /// Whether each changed offset is part of an address, and each branch inside the function follows its target.
    fn is_exact(&self) -> bool {
        let original = self.original;
        self.spans.iter().enumerate().filter(|(_, span)| !span.is_empty()).all(|(index, span)| {
            let new = self.new[span.start];
            match (original.branch_target(index), original.insn(index)) {
                (Some(to), _) if to > 0 && !new.is_outlined() => self
                    .new
                    .get(self.spans[to].start)
                    .is_none_or(|to| to.place == new.pc.offset(Flow::distance(new.word))),
                (_, Insn::Add { .. } | Insn::Access { .. }) if new.word != original.word(index) => {
                    original.old_address(index).is_some()
                }
                _ => true,
            }
        })
    }

    fn rows(&self, end: Addr) -> Vec<Row> {
        let mut rows = Vec::new();
        for (index, span) in self.spans.iter().enumerate() {
            let fate = match self.new[span.clone()] {
                [] => Fate::Deleted,
                [new, ..] if new.is_outlined() => Fate::Outlined,
                _ => Fate::Kept,
            };
            Row { old: self.original.addr(index), size: 4, new: self.place(index, end), fate }.push_to(&mut rows);
        }
        rows
    }

    /// The old and new target of each reference that leaves the function.
    fn references(&self, preserved: Option<&Preserved>, end: Addr) -> Vec<Reference> {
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
            let is_relocated = original.relocations.binary_search_by_key(&at, |relocation| relocation.place).is_ok();
            let may_be_data = preserved.is_some_and(|preserved| {
                !is_relocated && pc_relative(old).is_some() && preserved.atom_at(at).is_some()
            });
            if may_be_data
                || !self.old.data_in(&(at..at + 4)).is_empty()
                || preserved.is_some_and(|preserved| preserved.addend_at(at) != 0)
            {
                continue;
            }
            if Flow::is_call(old) || Flow::is_direct_branch(old) {
                let (old, new) = (at.offset(Flow::distance(old)), new.pc.offset(Flow::distance(new.word)));
                references.extend((!original.range().contains(&old)).then_some(Reference {
                    old,
                    new,
                    usage: Use::Branch,
                }));
                continue;
            }
            let target = match self.new_insn(index) {
                Insn::Adr { rd, .. } | Insn::Add { rd, .. } if old == NOP => self.built_for_reader(index, rd),
                Insn::Adr { .. } => original.old_result(index),
                Insn::Literal { .. } => original.old_address(index),
                Insn::Add { .. } | Insn::Access { .. } if old != new.word => original.old_address(index),
                Insn::Add { rn, .. } | Insn::Access { rn, .. } if bases.contains(rn) => page_sum(original, index),
                _ => None,
            };
            let pair = target.filter(|&old| old == original.start || !original.range().contains(&old));
            let pair = pair.and_then(|old| Some((old, original.address(&|at| self.new_insn(at), index)?)));
            references.extend(pair.map(|(old, new)| Reference { old, new, usage: Use::Address }));
        }
        let next = Reference { old: original.range().end, new: end, usage: Use::Branch };
        references.extend(original.falls_out.then_some(next));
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
        // The old address that a word builds or accesses, where the new word adds an offset to a register.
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
                    restore(index, self.restored_sum(index, rd, target));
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

    /// The instruction that put `target` in `rd` before a rewrite left a `nop` at `index`. That is an `add`
    /// if a register held the target's page, and otherwise an `adr`.
    fn restored_sum(&self, index: usize, rd: Reg, target: Addr) -> Insn {
        let original = self.original;
        let is_new_page = |&rn: &Reg| {
            let definition = original.definition(&|at| self.new_insn(at), index, rn);
            definition.is_some_and(|def| matches!(self.new_insn(def), Insn::Adrp { .. }))
        };
        let new_base = match self.new_insn(index) {
            Insn::Add { rn, .. } => Some(rn).filter(is_new_page),
            _ => None,
        };
        // A linker may have moved the page offset into the reader, which then has the page as its base.
        let old_base = || {
            let base = self.user_of(index, rd).map(|reader| Reg::rn(original.word(reader)));
            base.filter(|&rn| original.old_held(index, rn) == Some(target.page()))
        };
        match new_base.or_else(old_base) {
            Some(rn) => Insn::Add { rd, rn, imm: target - target.page() },
            None => Insn::Adr { rd, target },
        }
    }

    /// The next new instruction that adds an offset to the value that the instruction at `index` puts in `reg`.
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
