//! One old function, and how its words line up with new code.

use std::ops::Range;

use super::pair::Pair;
use super::stream::Sequence;
use crate::addr::Addr;
use crate::arm64::{Flow, Insn, NOP, Reg};
use crate::preserve::{InstructionField, InstructionTarget};

/// How far back [`Original::guess`] looks.
const GUESS_WINDOW: usize = 4096;

/// The words of an old function, without the padding after them.
pub struct Original<'a> {
    pub start: Addr,
    pub words: &'a [[u8; 4]],
    pub relocations: &'a [InstructionTarget],
    /// Whether control runs off its end, into the next function.
    pub falls_out: bool,
}

impl<'a> Original<'a> {
    pub fn new(pair: &Pair<'a>, number: usize, relocations: &'a [InstructionTarget]) -> Self {
        let (range, words) = (pair.function(number), pair.old.words(pair.old.function(number)));
        let mut function = Self { start: range.start, words, relocations, falls_out: false };
        if pair.layout.old_text.contains(&range.start) {
            function.trim(pair, &range);
        }
        function
    }

    /// Compilers end a function with a call only if it never returns.
    fn trim(&mut self, pair: &Pair<'_>, range: &Range<Addr>) {
        let all = self.words.len();
        let mut len = (0..all).rfind(|&index| !matches!(self.word(index), 0 | NOP)).map_or(0, |last| last + 1);
        let data_end = pair.data_in(range).last().map_or(self.start, |word| word.0 + 4);
        // A small negative number is an entry of an unmarked table, and no instruction.
        let runs_on = |word: u32| word >> 20 != 0xfff && matches!(Flow::of(word), Flow::Next | Flow::Branch(_));
        if len == 0 || self.addr(len) > data_end && runs_on(self.word(len - 1)) {
            let trap = (len..all).find(|&index| self.word(index) == 0);
            (len, self.falls_out) = (trap.map_or(all, |trap| trap + 1), trap.is_none());
        }
        if len < all {
            let end = pair.atoms_in(range).last().map_or(data_end, |atom| atom.range().end.max(data_end));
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

    /// The word that starts at an address, if it is one of these.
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

    /// Visits the direct branches of a kind among some of its words, each with its target if that is inside.
    #[inline]
    pub fn for_each_branch(
        &self,
        pair: &Pair<'_>,
        words: Range<usize>,
        kind: impl Fn(u32) -> bool,
        mut visit: impl FnMut(usize, Option<usize>),
    ) {
        let first = pair.old.pos_of(self.start).unwrap_or(0);
        pair.old.for_each(first + words.start..first + words.end, kind, |pos, word| {
            let to = (pos - first).wrapping_add((Flow::distance(word) >> 2) as usize);
            visit(pos - first, Some(to).filter(|&to| to < self.words.len()));
        });
    }

    pub fn relocation(&self, index: usize, field: InstructionField) -> Option<Addr> {
        let found = self.relocations.binary_search_by_key(&self.addr(index), |one| one.place).ok()?;
        Some(self.relocations[found]).filter(|one| one.field == field).map(|one| one.target)
    }

    /// The address that `reg` probably holds before `index`, going by the order of the words alone.
    pub fn guess(&self, index: usize, mut reg: Reg) -> Option<Addr> {
        let mut sum = 0;
        for earlier in (index.saturating_sub(GUESS_WINDOW)..index).rev() {
            if Reg::at(self.word(earlier), 0) != reg {
                continue;
            }
            match self.insn(earlier) {
                Insn::Adrp { page: addr, .. } | Insn::Adr { target: addr, .. } => return Some(addr.offset(sum)),
                Insn::Add { rn, imm, .. } if rn != Reg::SP_OR_ZR => (reg, sum) = (rn, sum + imm),
                _ => {}
            }
        }
        None
    }

    /// The address that the word at `index` probably builds or accesses.
    pub fn guess_address(&self, index: usize) -> Option<Addr> {
        match self.insn(index) {
            Insn::Adr { target, .. } | Insn::Literal { target, .. } => Some(target),
            Insn::Add { rn, imm: offset, .. } | Insn::Access { rn, offset, .. } => self
                .relocation(index, InstructionField::PageOff12)
                .or_else(|| Some(self.guess(index, rn)?.offset(offset))),
            _ => None,
        }
    }
}

/// What stands for an old word.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Kept,
    Deleted,
    /// It is the first of an outlined sequence.
    Head,
    /// It is further inside one, where nothing else may lead.
    Inside,
}

/// Old words of one fate, up to the next run.
#[derive(Clone, Copy)]
pub struct Run {
    pub index: u32,
    pub fate: Fate,
    /// The first one's new address; that of the next word if it is deleted, or of the site if it is outlined.
    pub new: Addr,
}

/// A new instruction that is not the old one, as it would be in the original's layout.
#[derive(Clone, Copy)]
pub struct Edit {
    pub index: usize,
    pub insn: Insn,
    pub proof: Proof,
}

/// What shows that an [`Edit`] is right.
#[derive(Clone, Copy, PartialEq)]
pub enum Proof {
    Judge,
    /// The judge, provided that its base and its address moved together.
    JudgeAndBase,
    /// It only follows a page of code, and so counts as the old instruction.
    Page,
}

impl Edit {
    /// Its word at `pc`, and its target if that is out of the word's reach.
    pub fn encode(&self, pc: Addr) -> Option<(u32, Option<Addr>)> {
        self.insn.encode(pc).map(|word| (word, None)).or_else(|| match self.insn {
            Insn::Adr { target, .. } | Insn::Literal { target, .. } => Some((self.insn.encode(target)?, Some(target))),
            _ => None,
        })
    }
}

/// That the new code has `new` where the original has `old`, an address in `__text`.
#[derive(Clone, Copy)]
pub struct Claim {
    pub index: u32,
    pub kind: Use,
    pub old: Addr,
    pub new: Addr,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Branch,
    Address,
    /// The page of the address alone.
    Page,
    /// The offset in that page alone.
    PageOffset,
    /// A word with no relocation: data, or a distance that the assembler worked out.
    Distance,
}

/// That the new code calls `new` where the original calls the start of a function in `__text`.
/// These outnumber all other claims, and so are kept small.
#[derive(Clone, Copy)]
pub struct Call {
    pub index: u32,
    pub callee: u32,
    /// Counted from the new `__text`.
    pub new: u32,
}

/// An old function and the new code that does its work, provided that the claims and edits hold.
#[derive(Default)]
pub struct Match {
    pub old: Range<Addr>,
    pub new: Range<Addr>,
    /// Where it was looked for: the start of `new`, or a branch to there.
    pub entry: Addr,
    pub falls_out: bool,
    pub runs: Vec<Run>,
    /// Ascending.
    pub edits: Vec<Edit>,
    pub claims: Vec<Claim>,
    pub calls: Vec<Call>,
    pub sequences: Vec<Sequence>,
    /// The jump tables that were compared entry by entry.
    pub tables: Vec<Range<Addr>>,
    /// The addresses of unnamed constants that it refers to.
    pub constants: Vec<Addr>,
}

impl Match {
    /// Whether every distance inside it stays.
    pub fn is_whole(&self) -> bool {
        self.runs.len() <= 1
            && self.runs.iter().all(|run| run.fate == Fate::Kept)
            && self.old.end - self.old.start == self.new.end - self.new.start
    }

    pub fn len(&self) -> usize {
        (self.old.end - self.old.start) as usize / 4
    }

    /// The fate and new address of one of its words.
    #[inline]
    pub fn fate(&self, index: usize) -> (Fate, Addr) {
        let run = self.runs[self.runs.partition_point(|run| run.index as usize <= index) - 1];
        let within = if run.fate == Fate::Kept { index as u64 - u64::from(run.index) } else { 0 };
        (run.fate, run.new + 4 * within)
    }

    /// Where control must go to continue at an old address inside it.
    #[inline]
    pub fn way_in(&self, old: Addr) -> Option<Addr> {
        let inside = self.old.contains(&old) && old.0.is_multiple_of(4);
        let (fate, new) = inside.then(|| self.fate((old - self.old.start) as usize / 4))?;
        (fate != Fate::Inside && new < self.new.end).then_some(new)
    }

    pub fn edit_at(&self, index: usize) -> Option<usize> {
        self.edits.binary_search_by_key(&index, |edit| edit.index).ok()
    }
}
