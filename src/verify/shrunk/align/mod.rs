//! Lines one old function up with new code, and checks all that concerns that function alone.

mod quick;

use std::ops::Range;

use super::function::{Claim, Edit, Fate, Match, Original, Proof, Run, Use};
use super::pages::{self, Page};
use super::pair::{Pair, is_padding};
use super::restate::{Reader, Reading, is_deletable};
use super::stream::{Jump, Link, Stream};
use super::{Check, ensure, jump_tables, outlined, wrong};
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, Reg, RegSet, pc_relative};
use crate::preserve::{InstructionField, InstructionTarget, TargetReader};

/// The bits that make a `b` a `bl`, and a `br` a `blr`.
const DIRECT_LINK: u32 = 1 << 31;
const INDIRECT_LINK: u32 = 1 << 21;
const MAX_ATTEMPTS: usize = 3;
const DIFFERS: &str = "the new code does not have this instruction";

/// Gives a function that matches an old function, by its number, with the code at an entry, or else with
/// the code that a thunk there leads to. It is quickest if the numbers ascend.
pub fn aligner(pair: &Pair<'_>) -> impl FnMut(&Range<Addr>, usize, Addr) -> Check<Match> {
    let mut targets = TargetReader::new(pair.preserved);
    move |bodies, number, entry| {
        align(pair, bodies, &Original::new(pair, number, targets.within(&pair.function(number))), entry)
    }
}

fn align(pair: &Pair<'_>, bodies: &Range<Addr>, original: &Original<'_>, entry: Addr) -> Check<Match> {
    let attempt = |start| align_at(pair, bodies, original, start);
    let found = match pair.jump_at(entry).filter(|target| !bodies.contains(target) && pair.is_thunk(entry)) {
        // Any function that ends in a jump could pass for a thunk, if all before that counted as deleted.
        Some(target) if original.words.len() > 1 => attempt(target).or_else(|wrong| attempt(entry).map_err(|_| wrong)),
        _ => attempt(entry),
    }?;
    Ok(Match { entry, ..found })
}

/// Where one of two like words is deleted, only a branch to between them tells which. So a branch
/// that lands elsewhere than expected pins its target for another attempt.
fn align_at(pair: &Pair<'_>, bodies: &Range<Addr>, original: &Original<'_>, start: Addr) -> Check<Match> {
    let (mut pins, mut first_miss) = (Vec::new(), None);
    for _ in 0..MAX_ATTEMPTS {
        let stream =
            Stream::new(pair, bodies, start).ok_or_else(|| wrong(original.start, "no new function starts for it"))?;
        let mut aligner = Aligner::new(pair, original, stream, &pins);
        aligner.run().map_err(|wrong| first_miss.take().unwrap_or(wrong))?;
        let misses = |jump: &&Jump| aligner.found.way_in(original.addr(jump.to)) != Some(jump.new);
        let missed: Vec<_> = aligner.stream.jumps.iter().filter(misses).copied().collect();
        let Some(miss) = missed.first() else { return aligner.finish() };
        first_miss.get_or_insert(wrong(original.addr(miss.from), "the branch does not follow its target"));
        pins.extend(missed);
        pins.sort_by_key(|pin: &Jump| pin.to);
    }
    Err(first_miss.expect("an attempt was made"))
}

struct Aligner<'a> {
    pair: &'a Pair<'a>,
    original: &'a Original<'a>,
    stream: Stream<'a>,
    pins: &'a [Jump],
    data: &'a [(Addr, bool)],
    /// The next old word, and the relocations from the first that may be its own.
    index: usize,
    relocations: &'a [InstructionTarget],
    found: Match,
    pages: Vec<Page>,
    /// The old words that are a `br`.
    indirect: Vec<usize>,
    /// The branches that now go to its own start.
    restarts: Vec<usize>,
    /// The registers whose `adrp` has just changed to another page.
    repaged: RegSet,
    has_data: bool,
}

/// Whether a word's meaning depends on its address, or it is a `br`.
#[inline]
fn is_notable(word: u32) -> bool {
    Flow::in_branch_group(word) | Insn::refers_by_pc(word)
}

impl<'a> Aligner<'a> {
    fn new(pair: &'a Pair<'a>, original: &'a Original<'a>, stream: Stream<'a>, pins: &'a [Jump]) -> Self {
        let (old, new, falls_out) = (original.range(), stream.outer..stream.outer, original.falls_out);
        let data = pair.data_in(&old);
        Self {
            found: Match {
                old,
                new,
                falls_out,
                calls: Vec::with_capacity(
                    original.relocations.iter().filter(|one| one.field == InstructionField::Branch26).count(),
                ),
                ..Match::default()
            },
            pair,
            original,
            stream,
            pins,
            data,
            index: 0,
            relocations: original.relocations,
            pages: Vec::new(),
            indirect: Vec::new(),
            restarts: Vec::new(),
            repaged: RegSet::NONE,
            has_data: !data.is_empty(),
        }
    }

    fn run(&mut self) -> Check {
        let (words, mut branches_stay) = (self.original.words, true);
        self.original
            .for_each_branch(self.pair, 0..words.len(), Flow::is_conditional, |_, to| branches_stay &= to.is_some());
        while self.index < words.len() {
            let is_simple = self.repaged.is_empty() && self.pins.is_empty() && self.data.is_empty();
            if is_simple && branches_stay && self.stream.link().is_none() {
                self.skip_same();
            }
            match words.get(self.index).map(|&word| u32::from_le_bytes(word)) {
                None => break,
                Some(old) if is_simple && self.stream.peek(0) == Some(old) && !is_notable(old) => self.keep(1)?,
                Some(_) => self.step()?,
            }
            self.index += 1;
        }
        self.found.new.end = self.stream.outer;
        let ended = self.stream.link().is_none() && is_padding(self.stream.rest());
        ensure(ended, self.original.start, "the new function has more instructions")
    }

    /// Places have to be asked about in order.
    #[inline]
    fn is_relocated(&mut self, at: Addr) -> bool {
        self.relocations = &self.relocations[self.relocations.iter().take_while(|one| one.place < at).count()..];
        self.relocations.first().is_some_and(|one| one.place == at)
    }

    #[inline]
    fn mark(&mut self, fate: Fate) {
        let (index, new) = (self.index as u32, self.stream.outer);
        let continues = self.found.runs.last().is_some_and(|last| {
            let length = if fate == Fate::Kept { index - last.index } else { 0 };
            last.fate == fate && last.new + 4 * u64::from(length) == new
        });
        if !continues {
            self.found.runs.push(Run { index, fate, new });
        }
    }

    /// The next `count` new words stand for the next old one.
    #[inline]
    fn keep(&mut self, count: usize) -> Check {
        self.mark(match self.stream.link() {
            None => Fate::Kept,
            Some(_) if self.stream.is_inside() => Fate::Inside,
            Some(_) => Fate::Head,
        });
        self.stream.take(count, self.index, self.original.addr(self.index), self.original.word(self.index))
    }

    fn delete(&mut self) -> Check {
        let insn = self.original.insn(self.index);
        ensure(is_deletable(insn), self.original.addr(self.index), DIFFERS)?;
        self.mark(if self.stream.is_inside() { Fate::Inside } else { Fate::Deleted });
        if let Some(earlier) = self.lookalike_before(insn) {
            self.found.edits.push(Edit { index: self.index - 1, insn: earlier, proof: Proof::JudgeAndBase });
        }
        if insn != Insn::Nop {
            self.edit(Insn::Nop, Proof::Judge);
        }
        Ok(())
    }

    /// Of `add x8, x8, #a; add x8, x8, #b`, the first may go and the second be restated as its very
    /// word, from another value of `x8`. It then passed for unchanged, and has to be judged after all.
    fn lookalike_before(&self, deleted: Insn) -> Option<Insn> {
        let (before, edits) = (self.index.checked_sub(1)?, &self.found.edits);
        let earlier = self.original.insn(before);
        let (Insn::Add { rd, rn, .. }, Insn::Add { rd: again, .. }) = (earlier, deleted) else { return None };
        let lost_base = |edit: &Edit| edit.insn == Insn::Nop && Reg::at(self.original.word(edit.index), 0) == rn;
        let is_suspect = rd == again && edits.last()?.index < before && edits.iter().rev().take(4).any(lost_base);
        is_suspect.then_some(earlier)
    }

    fn edit(&mut self, insn: Insn, proof: Proof) {
        self.found.edits.push(Edit { index: self.index, insn, proof });
    }

    #[inline]
    fn claim(&mut self, kind: Use, old: Addr, new: Addr) {
        self.found.claims.push(Claim { index: self.index as u32, kind, old, new });
    }

    fn step(&mut self) -> Check {
        let (at, old) = (self.original.addr(self.index), self.original.word(self.index));
        if let Some(is_field) = self.as_data(at, old) {
            self.has_data = true;
            ensure(self.stream.peek(0).is_some_and(|new| is_field || new == old), at, "this data in code differs")?;
            return self.keep(1);
        }
        if self.is_pinned_out() {
            return self.delete();
        }
        self.stream.enter(old);
        let Some(new) = self.stream.peek(0) else { return self.delete() };
        let is_called = matches!(self.stream.link(), Some(Link::Call | Link::Saved(_)));
        if Flow::is_call(old) || Flow::is_direct_branch(old) {
            return self.branch(at, if is_called && Flow::is_call(old) { old & !DIRECT_LINK } else { old }, new);
        }
        match Flow::of(old) {
            Flow::CallTo(_) if is_called => ensure(new == old & !INDIRECT_LINK, at, DIFFERS)?,
            Flow::Next => return self.other(old, new),
            flow => {
                self.indirect.extend(matches!(flow, Flow::JumpTo(_)).then_some(self.index));
                ensure(new == old, at, DIFFERS)?;
            }
        }
        self.keep(1)
    }

    /// If the word is data, whether it holds a difference. With the objects at hand, so is a word
    /// that seems to refer out of its function and has no relocation.
    #[inline]
    fn as_data(&mut self, at: Addr, word: u32) -> Option<bool> {
        if let Ok(found) = self.data.binary_search_by_key(&at, |word| word.0) {
            return Some(self.data[found].1);
        }
        let preserved = self.pair.preserved.filter(|_| !self.is_relocated(at))?;
        let distance = match Flow::is_direct_branch(word) {
            true => Flow::distance(word),
            false => pc_relative(word)?.decode(word.into()),
        };
        let (target, is_page) = (at.offset(distance), Insn::is_adr_or_adrp(word) && word >> 31 == 1);
        if !is_page && self.found.old.contains(&target) || preserved.original(at).is_some() {
            return None;
        }
        let origin = |at| preserved.atom_at(at).map(|atom| (atom.owner, atom.section));
        if Some(origin(at)?) == origin(target) && !is_page {
            self.claim(Use::Distance, target, self.stream.outer.offset(distance));
        }
        Some(false)
    }

    /// Whether the next new word belongs to a later old one.
    #[inline]
    fn is_pinned_out(&mut self) -> bool {
        self.pins = &self.pins[self.pins.iter().take_while(|pin| pin.to <= self.index).count()..];
        self.pins.first().is_some_and(|pin| pin.new == self.stream.outer && !self.stream.is_inside())
    }

    /// `old` is in the form that the new word must have.
    fn branch(&mut self, at: Addr, old: u32, new: u32) -> Check {
        let conditional = old & 0x7c00_0000 != 0x1400_0000;
        let field = pc_relative(old).map_or(0, |field| field.mask() as u32);
        ensure((old ^ new) & !field == 0, at, DIFFERS)?;
        let (target, new_target) = (at.offset(Flow::distance(old)), self.stream.pc().offset(Flow::distance(new)));
        let is_call = Flow::is_call(self.original.word(self.index));
        match self.original.index(target).filter(|&to| conditional || !is_call && to > 0) {
            Some(to) => self.stream.note_jump(Jump { from: self.index, to, new: new_target }, conditional),
            None => match self.pair.layout.forward(target) {
                Some(moved) => ensure(moved == new_target, at, "the branch does not follow its target")?,
                None => self.claim(Use::Branch, target, new_target),
            },
        }
        if !is_call && new_target == self.found.new.start {
            self.restarts.push(self.index);
        }
        self.keep(1)
    }

    fn other(&mut self, old: u32, new: u32) -> Check {
        let uses_repaged = self.repaged.contains(Reg::at(old, 5));
        if old == new && !uses_repaged && pc_relative(old).is_none() {
            return self.keep(1);
        }
        let reader = Reader { pair: self.pair, original: self.original, index: self.index, repaged: self.repaged };
        let reading = reader.read(new, self.stream.peek(1), self.stream.pc());
        if uses_repaged {
            self.repaged = self.repaged - RegSet::of(Reg::at(old, 5));
        }
        let Some(Reading { count, insn, code_address, code_page }) = reading else { return self.delete() };
        if let Some((old, new)) = code_address {
            self.claim(Use::Address, old, new);
        }
        self.pages.extend(code_page.map(|new| Page { index: self.index, new }));
        match insn {
            _ if insn == self.original.insn(self.index) => {}
            Insn::Adrp { .. } if code_page.is_some() => self.edit(insn, Proof::Page),
            Insn::Adrp { rd, .. } => {
                self.repaged |= RegSet::of(rd);
                self.edit(insn, Proof::Judge);
            }
            Insn::Add { .. } | Insn::Access { .. } => self.edit(insn, Proof::JudgeAndBase),
            _ => self.edit(insn, Proof::Judge),
        }
        self.keep(count)
    }

    fn finish(self) -> Check<Match> {
        let Self { pair, original, stream, mut found, .. } = self;
        found.sequences = stream.sequences;
        pages::follow(pair, original, &self.pages, &mut found)?;
        found.constants = jump_tables::constants(pair, original);
        let is_assembly = pair.atoms_in(&found.old).iter().any(|atom| pair.is_assembly(atom));
        let is_rigid = self.has_data || is_assembly || !pair.layout.old_text.contains(&original.start);
        let untouched = found.is_whole() && (!is_assembly || found.edits.iter().all(|edit| edit.proof == Proof::Page));
        ensure(!is_rigid || untouched, original.start, "code that may hold data has changed inside")?;
        if found.is_whole() || self.indirect.is_empty() && found.sequences.is_empty() {
            return Ok(found);
        }
        let mut edges: Vec<_> = self.restarts.iter().map(|&from| (from, 0)).collect();
        original.for_each_branch(pair, 0..found.len(), Flow::is_direct_branch, |from, to| {
            edges.extend(to.map(|to| (from, to)))
        });
        jump_tables::check(pair, original, &self.indirect, &mut found, &mut edges)?;
        if !found.sequences.is_empty() {
            edges.sort_unstable();
            outlined::check_links(original, &found, &edges)?;
        }
        Ok(found)
    }
}
