//! The instructions of every function that may be outlined, as one string to search for repeats.

use std::ops::Range;

use rayon::prelude::*;

use super::cold::{Exit, NoReturn, cold_instructions, in_loops, spread};
use super::sequence::MAX_LEN;
use super::token::{Reach, Token};
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, LINK_STASH, Reg, RegSet, ignores_register, is_exclusive, is_udf, stores_link};
use crate::graph::liveness::{Transfer, live_before_each};
use crate::remap::Unwind;
use crate::shrink::model::atoms::Atom;
use crate::shrink::model::code::{Code, Marks};
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;

/// Functions are read, and later cut into sites, so many at a time.
const FUNCTIONS_IN_PART: usize = 64;
/// An [`Item::entered_from`] that no sequence spans.
const OUTSIDE: u8 = u8::MAX;

#[derive(Clone, Copy)]
pub struct Item {
    pub token: Token,
    /// Its old place, counted from the start of `__text`.
    pub offset: u32,
    /// Those of `x0` to `x15` that it reads or changes, and those that are dead after it.
    pub named: u16,
    pub spare: u16,
    /// How many items back the earliest branch to it is. A sequence that holds it, other than
    /// first, has to hold that branch too.
    entered_from: u8,
    pub link_is_dead_after: bool,
}

impl Item {
    /// Stands before each function.
    const START: Self =
        Self { token: Token::BARRIER, offset: 0, named: 0, spare: 0, entered_from: OUTSIDE, link_is_dead_after: false };

    #[inline]
    pub fn is_barrier(&self) -> bool {
        self.token == Token::BARRIER
    }

    /// Whether it can only be the first of a sequence.
    #[inline]
    pub fn starts_block(&self) -> bool {
        self.entered_from == OUTSIDE
    }

    /// The position of the earliest branch to it, or else `position`, which is its own.
    #[inline]
    pub fn first_entry(&self, position: usize) -> usize {
        position.saturating_sub(self.entered_from.into())
    }
}

/// Limits outlining to cold code.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub no_return: &'a NoReturn,
    /// Whether code that is in no loop counts too.
    pub takes_straight_code: bool,
}

impl Scope<'_> {
    /// Whether each instruction of a function may be outlined.
    fn instructions(self, exits: &[Exit], edges: &[(usize, usize)]) -> Vec<bool> {
        let mut in_scope = cold_instructions(exits, edges);
        if self.takes_straight_code {
            in_scope.iter_mut().zip(in_loops(exits.len(), edges)).for_each(|(in_scope, in_loop)| *in_scope |= !in_loop);
        }
        in_scope
    }
}

pub struct Items {
    pub all: Vec<Item>,
    /// Ranges that cover them, each of whole functions.
    pub parts: Vec<Range<usize>>,
}

impl Items {
    pub fn new(module: &Module, atoms: &[&Atom], unwind: &Unwind, reach: Reach, scope: Option<Scope>) -> Self {
        let reader = || {
            let (exits, edges, steps, live, indices) = Default::default();
            Reader { module, unwind, reach, scope, exits, edges, steps, live, indices }
        };
        let read = |reader: &mut Reader, atoms: &[&Atom]| {
            let mut items = Vec::new();
            for atom in atoms {
                let first = items.len() + 1;
                items.resize(first + module.code.count(&atom.range), Item::START);
                reader.read(atom, &mut items[first..]);
            }
            // Little code is cold, and one barrier does as well as many.
            if scope.is_some_and(|scope| !scope.takes_straight_code) {
                items.dedup_by(|next, last| next.is_barrier() && last.is_barrier());
            }
            items
        };
        let parts: Vec<_> = atoms.par_chunks(FUNCTIONS_IN_PART).map_init(reader, read).collect();
        let ranges = parts.iter().scan(0, |end, part| Some(std::mem::replace(end, *end + part.len())..*end));
        Self { parts: ranges.collect(), all: parts.concat() }
    }
}

/// Makes the items of one function after another, in the same buffers.
struct Reader<'a, 'u> {
    module: &'a Module<'a>,
    unwind: &'a Unwind<'u>,
    reach: Reach,
    scope: Option<Scope<'a>>,
    exits: Vec<Exit>,
    /// The branches within the function, as ascending (from, to).
    edges: Vec<(usize, usize)>,
    steps: Vec<Transfer>,
    live: Vec<RegSet>,
    /// For each old word, the item that stands for it or follows it.
    indices: Vec<u32>,
}

impl Reader<'_, '_> {
    /// `items` are all [`Item::START`] so far, and stay so if the function is to be left alone.
    fn read(&mut self, atom: &Atom, items: &mut [Item]) {
        let (module, range) = (self.module, &atom.range);
        if module.code.words(range).iter().fold(false, |any, &word| any | is_exclusive(u32::from_le_bytes(word))) {
            return;
        }
        self.read_flow(atom, items);
        let in_scope = match self.scope {
            Some(scope) => scope.instructions(&self.exits, &self.edges),
            None => vec![true; items.len()],
        };
        self.read_operations(atom, &in_scope, items);
        self.note_entries(atom, &in_scope, items);
        live_before_each(&self.steps, &self.edges, &mut self.live);
        // With no frame, `x30` is the only record of the caller. A crash report needs it even if nothing returns.
        let has_frame = !self.unwind.is_frameless(range.clone());
        for (item, after) in items.iter_mut().zip(&self.live[1..]) {
            (item.spare, item.link_is_dead_after) = (!after.bits() as u16, has_frame && !after.contains(Reg::LR));
        }
    }

    /// The item that stands for the old word at `at`, or follows it.
    #[inline]
    fn index_of(&self, atom: &Atom, at: Addr) -> usize {
        self.indices[(at - atom.range.start) as usize / 4] as usize
    }

    /// Gives each item its place, and finds the function's control flow.
    fn read_flow(&mut self, atom: &Atom, items: &mut [Item]) {
        let (code, range) = (&self.module.code, &atom.range);
        let text_start = code.range().start;
        self.indices.clear();
        self.exits.clear();
        for (index, (at, item)) in (0..).zip(code.remaining(range).zip(&mut *items)) {
            (item.offset, item.entered_from) = ((at - text_start) as u32, 0);
            // No pass before this one makes or changes a branch, so the old word tells the flow.
            let word = code.word(at);
            let may_end_block = Flow::in_branch_group(word) & !Flow::is_conditional(word) | is_udf(word);
            self.exits.push(if may_end_block { self.exit(code.op(at), range) } else { Exit::Next });
            while self.indices.len() <= (at - range.start) as usize / 4 {
                self.indices.push(index);
            }
        }
        self.indices.resize(atom.len() as usize / 4, items.len() as u32);

        self.edges.clear();
        for (at, op) in code.marked_ops(range, Marks::branches) {
            let Some(to) = op.jump_target().filter(|to| range.contains(to)) else { continue };
            self.edges.push((self.index_of(atom, at), self.index_of(atom, to)));
        }
        for table in self.module.tables_in(range) {
            let branch = self.index_of(atom, table.dispatch.branch);
            self.exits[branch] = Exit::Branch;
            table.targets.iter().for_each(|&to| self.edges.push((branch, self.index_of(atom, to))));
        }
        self.edges.sort();
        self.edges.dedup();
    }

    fn exit(&self, op: Op, function: &Range<Addr>) -> Exit {
        match op {
            _ if self.scope.is_some_and(|scope| scope.no_return.ends(op)) => Exit::Ends,
            _ if Flow::of(op.word()).falls_through() => Exit::Next,
            _ if op.jump_target().is_some_and(|to| function.contains(&to)) => Exit::Branch,
            _ => Exit::Leaves,
        }
    }

    /// The items that liveness must look at: those in scope, and all that they reach up to the next call, which
    /// counts as reading every register.
    fn relevant_to_liveness(&self, in_scope: &[bool], items: &[Item]) -> Vec<bool> {
        let code = &self.module.code;
        let is_call = |index: usize| Flow::is_call(code.word(code.range().start + items[index].offset.into()));
        let by_branch = self.edges.iter().filter(|&&(from, _)| in_scope[from]).map(|&(_, to)| to);
        let by_falling = in_scope.windows(2).enumerate().filter(|(_, pair)| *pair == [true, false]);
        let successors = by_branch.chain(by_falling.map(|(index, _)| index + 1)).collect();
        let mut is_relevant = in_scope.to_vec();
        spread(&mut is_relevant, successors, &self.edges, |index| self.exits[index] == Exit::Next && !is_call(index));
        is_relevant
    }

    /// Gives a token to each item that is in scope. The others stay barriers.
    fn read_operations(&mut self, atom: &Atom, in_scope: &[bool], items: &mut [Item]) {
        let (code, range, tables) = (&self.module.code, &atom.range, self.module.tables_in(&atom.range));
        let mut may_stash = None;
        self.steps.clear();
        self.steps.resize(items.len(), Transfer::READS_ALL);
        for (index, _) in
            self.relevant_to_liveness(in_scope, items).into_iter().enumerate().filter(|&(_, is_relevant)| is_relevant)
        {
            let item = &mut items[index];
            let op = code.op(code.range().start + item.offset.into());
            let (effects, flow) = (Effects::of(op.word()), Flow::of(op.word()));
            let stays = op.jump_target().is_some_and(|to| range.contains(&to));
            let may_dispatch = !tables.is_empty() && matches!(flow, Flow::JumpTo(_));
            let cannot_stash =
                stores_link(op.word()) && !*may_stash.get_or_insert_with(|| leaves_stash_alone(code, range));
            if in_scope[index] && !stays && !may_dispatch && !cannot_stash {
                item.token = Token::of(op, effects, flow, self.reach);
            }
            item.named = (effects.reads | effects.clobbers).bits() as u16;
            self.steps[index] = Transfer::new(effects, flow, stays);
        }
        for table in tables {
            let [start, branch] = [table.dispatch.start, table.dispatch.branch].map(|at| self.index_of(atom, at));
            let word = code.word(table.dispatch.branch);
            self.steps[branch] = Transfer::new(Effects::of(word), Flow::of(word), !table.targets.is_empty());
            items[start..=branch].iter_mut().for_each(|item| item.token = Token::BARRIER);
        }
    }

    /// Marks the short forward branches that a sequence may hold, and the items that any other way leads to.
    fn note_entries(&self, atom: &Atom, in_scope: &[bool], items: &mut [Item]) {
        let (module, range) = (self.module, &atom.range);
        for &(from, to) in self.edges.iter().filter(|&&(_, to)| to < in_scope.len()) {
            let is_short = in_scope[from] && from < to && to - from <= MAX_LEN;
            let word = is_short.then(|| module.code.op(module.code.range().start + items[from].offset.into()).word());
            let mut entered_from = OUTSIDE;
            if let Some(word) = word.filter(|&word| Flow::is_conditional(word)) {
                (items[from].token, entered_from) = (Token::skip(word, to - from), (to - from) as u8);
            }
            items[to].entered_from = items[to].entered_from.max(entered_from);
        }
        let bases = module.tables_in(range).iter().map(|table| table.dispatch.base);
        for at in module.pads_in(range).iter().copied().chain(bases).chain(self.unwind.frame_changes(range.clone())) {
            items.get_mut(self.index_of(atom, at)).into_iter().for_each(|item| item.entered_from = OUTSIDE);
        }
    }
}

/// Whether a function never names the register in which a shared prologue finds the return address. The checker
/// looks at the original, so an instruction that has been deleted or restated counts too.
fn leaves_stash_alone(code: &Code, function: &Range<Addr>) -> bool {
    let old = code.words(function).iter().map(|&word| u32::from_le_bytes(word));
    let new = code.marked_ops(function, Marks::builders).map(|(_, op)| op.word());
    old.chain(new).filter(|&word| !ignores_register(word, LINK_STASH)).all(|word| {
        let effects = Effects::of(word);
        !(effects.reads | effects.clobbers).contains(LINK_STASH)
    })
}
