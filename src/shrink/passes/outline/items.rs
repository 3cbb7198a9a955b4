//! The instructions of every function that may be outlined, as one string to search for repeats.

use rayon::prelude::*;

use super::cold::{Exit, NoReturn, cold_instructions, in_loops};
use super::token::{Reach, Token};
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, LINK_STASH, Reg, RegSet, is_exclusive, stores_link};
use crate::graph::liveness::{Transfer, live_before_each};
use crate::remap::Unwind;
use crate::shrink::model::atoms::Atom;
use crate::shrink::model::code::Marks;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Link;

/// The most instructions in one sequence. A longer repeat is outlined in parts.
pub const MAX_LEN: usize = 128;
/// An [`Item::entered_from`] that no sequence spans.
const OUTSIDE: u8 = u8::MAX;

#[derive(Clone, Copy)]
pub struct Item {
    pub token: Token,
    /// Its old place, counted from the start of `__text`.
    pub offset: u32,
    /// Those of `x0` to `x15` that are dead after it.
    pub spare: u16,
    /// How many items back the earliest branch to it is. A sequence that holds it, other than
    /// first, has to hold that branch too.
    pub entered_from: u8,
    pub link_is_dead_after: bool,
}

impl Item {
    /// Ends each function, and fills the room that outlining frees in it.
    const END: Self =
        Self { token: Token::BARRIER, offset: 0, spare: 0, entered_from: OUTSIDE, link_is_dead_after: false };
}

/// A sequence of items that is replaced.
#[derive(Clone, Copy)]
pub struct Site {
    pub position: u32,
    pub len: u8,
    /// Which of its items gives its place to the branch.
    pub anchor: u8,
    pub body: u32,
    pub link: Link,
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
    /// How many of them each function has.
    lengths: Vec<usize>,
}

impl Items {
    pub fn new(module: &Module, atoms: &[&Atom], unwind: &Unwind, reach: Reach, scope: Option<Scope>) -> Self {
        let lengths: Vec<_> = atoms.par_iter().map(|atom| module.code.count(&atom.range) + 1).collect();
        let mut items = Self { all: rayon::iter::repeat_n(Item::END, lengths.iter().sum()).collect(), lengths };
        let reader = || Reader {
            module,
            unwind,
            reach,
            scope,
            exits: Vec::new(),
            edges: Vec::new(),
            steps: Vec::new(),
            live: Vec::new(),
            indices: Vec::new(),
        };
        let functions = items.functions().into_par_iter().zip(atoms);
        functions.for_each_init(reader, |reader, ((_, items), atom)| reader.read(atom, items));
        items
    }

    /// The items of each function, with the position of the first.
    fn functions(&mut self) -> Vec<(usize, &mut [Item])> {
        let (mut rest, mut end) = (&mut self.all[..], 0);
        let functions = self.lengths.iter().map(|&length| {
            end += length;
            (end - length, rest.split_off_mut(..length).expect("the lengths add up"))
        });
        functions.collect()
    }

    /// Makes one item of each site, for the next round. `sites` ascend.
    ///
    /// What is dead stays dead: a site uses up only a register that nothing reads afterwards.
    pub fn contract(&mut self, sites: &[Site]) {
        self.functions().into_par_iter().for_each_init(Vec::new, |indices, (first, items)| {
            let before = |end| sites.partition_point(|site| (site.position as usize) < end);
            let own = &sites[before(first)..before(first + items.len())];
            if !own.is_empty() {
                contract(items, first, own, indices);
            }
        });
    }
}

fn contract(items: &mut [Item], first: usize, sites: &[Site], indices: &mut Vec<u32>) {
    let (mut sites, mut count, mut skips) = (sites.iter().peekable(), 0, Vec::new());
    indices.clear();
    while let Some(mut item) = items.get(indices.len()).copied() {
        let (old, mut len) = (indices.len(), 1);
        if let Some(site) = sites.next_if(|site| site.position as usize == first + old) {
            len = site.len.into();
            let (token, offset) = (Token::outlined(site.body, site.link), items[old + usize::from(site.anchor)].offset);
            item = Item { token, offset, entered_from: item.entered_from, ..items[old + len - 1] };
        }
        skips.extend(item.token.skipped().map(|distance| (count, old + distance)));
        items[count] = Item { entered_from: if item.entered_from == OUTSIDE { OUTSIDE } else { 0 }, ..item };
        indices.resize(old + len, count as u32);
        count += 1;
    }
    items[count..].fill(Item::END);
    skips.into_iter().for_each(|(from, to)| note_skip(items, items[from].token.word(), from, indices[to] as usize));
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
    /// `items` are all [`Item::END`] so far, and stay so if the function is to be left alone.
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
            if Flow::is_conditional(op.word()) && from < to && to - from <= MAX_LEN {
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
            items[index_of(at)].entered_from = OUTSIDE;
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
                items[to].entered_from = OUTSIDE;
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
            *item = Item { token, offset: (at - text_start) as u32, entered_from: 0, ..Item::END };
            let stays = op.jump_target().is_some_and(|to| range.contains(&to));
            named |= effects.reads | effects.clobbers;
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
        if named.contains(LINK_STASH) {
            items.iter_mut().filter(|item| stores_link(item.token.word())).for_each(|item| item.token = Token::BARRIER);
        }
        self.indices.resize(atom.len() as usize / 4, self.steps.len() as u32);
    }
}
