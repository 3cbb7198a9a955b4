//! The instructions of every function that may be outlined, as one string to search for repeats.

use std::ops::Range;

use rayon::prelude::*;

use super::cold::{Exit, NoReturn, cold_instructions, in_loops};
use super::sequence::MAX_LEN;
use super::token::{Reach, Token};
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, LINK_STASH, Reg, RegSet, is_exclusive, stores_link};
use crate::graph::liveness::{Transfer, live_before_each};
use crate::remap::Unwind;
use crate::shrink::model::atoms::Atom;
use crate::shrink::model::code::Marks;
use crate::shrink::model::module::Module;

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

fn note_skip(items: &mut [Item], word: u32, from: usize, to: usize) {
    items[from].token = Token::skip(word, to - from);
    items[to].entered_from = items[to].entered_from.max((to - from) as u8);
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
        self.read_ops(atom, items);
        let Self { edges, steps, live, indices, exits, .. } = self;
        let (index_of, tables) =
            (|at: Addr| indices[(at - range.start) as usize / 4] as usize, module.tables_in(range));
        edges.clear();
        for (at, op) in module.code.marked_ops(range, Marks::branches) {
            let Some(to) = op.jump_target().filter(|to| range.contains(to)).map(index_of) else { continue };
            let from = index_of(at);
            edges.push((from, to));
            if Flow::is_conditional(op.word()) && from < to && to - from <= MAX_LEN && to < items.len() {
                note_skip(items, op.word(), from, to);
            } else {
                items[from].token = Token::BARRIER;
            }
        }
        for table in tables {
            let (start, branch) = (index_of(table.dispatch.start), index_of(table.dispatch.branch));
            let word = module.code.word(table.dispatch.branch);
            steps[branch] = Transfer::new(Effects::of(word), Flow::of(word), !table.targets.is_empty());
            exits[branch] = Exit::Branch;
            edges.extend(table.targets.iter().map(|&to| (branch, index_of(to))));
            items[start..=branch].iter_mut().for_each(|item| item.token = Token::BARRIER);
        }
        let cases = tables.iter().flat_map(|table| table.targets.iter().copied().chain([table.dispatch.base]));
        for at in module.pads_in(range).iter().copied().chain(cases).chain(self.unwind.frame_changes(range.clone())) {
            items.get_mut(index_of(at)).into_iter().for_each(|item| item.entered_from = OUTSIDE);
        }
        edges.sort();
        edges.dedup();
        if let Some(scope) = self.scope {
            let (is_cold, in_loop) = (cold_instructions(exits, edges), in_loops(exits.len(), edges));
            let is_hot = |&index: &usize| !is_cold[index] && (in_loop[index] || !scope.takes_straight_code);
            (0..exits.len()).filter(is_hot).for_each(|index| items[index].token = Token::BARRIER);
        }
        for &(from, to) in edges.iter() {
            if items[from].token.skipped().is_none() {
                items.get_mut(to).into_iter().for_each(|item| item.entered_from = OUTSIDE);
            }
        }
        live_before_each(steps, edges, live);
        for (item, after) in items.iter_mut().zip(&live[1..]) {
            (item.spare, item.link_is_dead_after) = (!after.bits() as u16, !after.contains(Reg::LR));
        }
    }

    fn read_ops(&mut self, atom: &Atom, items: &mut [Item]) {
        let (code, range) = (&self.module.code, &atom.range);
        let (text_start, has_tables) = (code.range().start, !self.module.tables_in(range).is_empty());
        self.steps.clear();
        self.indices.clear();
        self.exits.clear();
        let mut named = RegSet::NONE;
        for (index, ((at, op), item)) in (0..).zip(code.ops(range).zip(&mut *items)) {
            let (effects, flow) = (Effects::of(op.word()), Flow::of(op.word()));
            let may_dispatch = has_tables && matches!(flow, Flow::JumpTo(_));
            let token = if may_dispatch { Token::BARRIER } else { Token::of(op, effects, flow, self.reach) };
            let (offset, own) = ((at - text_start) as u32, effects.reads | effects.clobbers);
            *item = Item { token, offset, named: own.bits() as u16, entered_from: 0, ..Item::START };
            let stays = op.jump_target().is_some_and(|to| range.contains(&to));
            named |= own;
            self.steps.push(Transfer::new(effects, flow, stays));
            self.exits.push(match flow {
                _ if self.scope.is_some_and(|scope| scope.no_return.ends(op)) => Exit::Ends,
                _ if flow.falls_through() => Exit::Next,
                _ if stays => Exit::Branch,
                _ => Exit::Leaves,
            });
            while self.indices.len() <= (at - range.start) as usize / 4 {
                self.indices.push(index);
            }
        }
        // The checker looks at the original, so an instruction that has been deleted or restated counts too.
        for at in code.marked(range, |marks| marks.resized() | marks.builders()) {
            let effects = Effects::of(code.word(at));
            named |= effects.reads | effects.clobbers;
        }
        if named.contains(LINK_STASH) {
            items.iter_mut().filter(|item| stores_link(item.token.word())).for_each(|item| item.token = Token::BARRIER);
        }
        self.indices.resize(atom.len() as usize / 4, self.steps.len() as u32);
    }
}
