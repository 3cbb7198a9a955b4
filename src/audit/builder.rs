//! Gathers a listing's entries, and names each referent once.

use std::hash::Hash;

use foldhash::HashMap;
use rayon::prelude::*;

use super::listing::{Class, Entry, Function, Listing, Referent, Shown, Word};
use super::names::Table;
use super::referent::Namer;
use crate::addr::Addr;
use crate::arm64::Flow;
use crate::error::Result;
use crate::preserve::Preserved;
use crate::read::runtime::Fixups;
use crate::read::{Code, Image};
use crate::shrink::Change;

/// An address that code refers to, with the size of the load from it if that is known.
pub type Target = (Addr, Option<u8>);

/// A listing under construction. Entries with equal `Key`s share one [`Class`].
pub struct Builder<'a, Key> {
    pub listing: Listing<'a>,
    /// The index of each class in the listing.
    classes: HashMap<Key, u32>,
    /// The index of each target in `in_order`, which is also the index that its referent will have in the listing.
    targets: HashMap<Target, u32>,
    in_order: Vec<Target>,
    /// The function that holds the last entry added.
    function: usize,
}

/// The fields of an [`Entry`] that the caller knows. The builder works out the indices.
pub struct Item {
    pub addr: Addr,
    pub target: Option<Target>,
    pub removed: i32,
    pub detail: Option<Box<str>>,
}

pub fn code_size(image: &Image<'_>) -> u64 {
    image.sections.iter().filter(|section| section.is_code()).map(|section| section.data.len() as u64).sum()
}

impl<'a, Key: Hash + Eq> Builder<'a, Key> {
    pub fn new(image: &Image<'a>, names: Table<'a>) -> Result<Self> {
        let (functions, size) = (functions(&Code::with_stubs(image)?, &names), code_size(image));
        let listing = Listing { code: Change { before: size, after: size }, names, functions, ..Listing::default() };
        let (classes, targets, in_order) = Default::default();
        Ok(Self { listing, classes, targets, in_order, function: 0 })
    }

    /// Notes which object of the link each function came from.
    pub fn add_owners(&mut self, preserved: &Preserved) {
        self.listing.owners = preserved.owners.iter().map(|owner| owner.name.clone()).collect();
        let owner =
            |function: &mut Function| function.owner = preserved.atom_at(function.range.start).map(|atom| atom.owner);
        self.listing.functions.par_iter_mut().for_each(owner);
    }

    /// Adds an entry. Its address must be in code, and no lower than that of the entry before it.
    pub fn add(&mut self, key: Key, class: impl FnOnce() -> Class, item: Item, words: impl IntoIterator<Item = Word>) {
        let Self { listing, in_order, .. } = self;
        let Item { addr, target, removed, detail } = item;
        while listing.functions.get(self.function + 1).is_some_and(|next| next.range.start <= addr) {
            self.function += 1;
        }
        let class = *self.classes.entry(key).or_insert_with(|| push(&mut listing.classes, class()));
        let referent = target.map(|target| *self.targets.entry(target).or_insert_with(|| push(in_order, target)));
        let start = listing.words.len() as u32;
        listing.words.extend(words);
        let (function, words) = (self.function as u32, start..listing.words.len() as u32);
        listing.entries.push(Entry { addr, function, class, referent, removed, words, detail });
    }

    /// Names the referents of all entries, and returns the finished listing.
    pub fn finish(self, image: &Image<'_>, fixups: &Fixups<'_>) -> Listing<'a> {
        let Self { mut listing, in_order, .. } = self;
        let namer = Namer { image, fixups, names: &listing.names };
        let referent = |&(addr, width): &Target| Referent { addr, name: namer.name(addr, width) };
        listing.referents = in_order.par_iter().map(referent).collect();
        listing
    }
}

/// Appends an item, and returns its index.
fn push<T>(table: &mut Vec<T>, item: T) -> u32 {
    table.push(item);
    table.len() as u32 - 1
}

/// The code, cut at each function start and each symbol.
fn functions(code: &Code<'_>, names: &Table<'_>) -> Vec<Function> {
    let listed = (0..code.function_count()).map(|number| code.function(number).start);
    let named = names.sorted.iter().filter_map(|name| code.pos_of(name.addr));
    let mut starts: Vec<_> = listed.chain(named).map(|pos| (code.addr_of(pos), pos)).collect();
    starts.retain(|&(_, pos)| code.section_of(pos).is_some());
    starts.sort();
    starts.dedup();
    let mut own = 0..0;
    let function = |(index, &(addr, start)): (usize, &(Addr, usize))| {
        let next = starts.get(index + 1).map(|next| next.1).filter(|&next| next > start);
        let end = code.function_around(start).end.min(next.unwrap_or(usize::MAX));
        let thunk_to = match Flow::of(code.word(start)) {
            Flow::Jump(distance) if end == start + 1 => {
                starts.binary_search_by_key(&addr.offset(distance), |start| start.0).ok().map(|index| index as u32)
            }
            _ => None,
        };
        own = names.run_from(own.end, addr);
        Function { range: code.addresses(start..end), names: own.clone(), owner: None, thunk_to, shown: Shown::Yes }
    };
    starts.iter().enumerate().map(function).collect()
}
