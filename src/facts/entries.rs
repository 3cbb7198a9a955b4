//! The entries to code that the image's own tables list: symbols, exports, pointers and landing pads.

use std::ops::Range;

use super::pads::Pads;
use crate::addr::Addr;
use crate::error::Result;
use crate::graph::Marks;
use crate::preserve::Preserved;
use crate::read::runtime::{Fixups, entry_points, for_each_bound_target, landing_pads};
use crate::read::{Code, Image, Pos, Symbols};

/// What those tables show, besides the entries themselves.
pub struct ListedEntries {
    /// The places inside functions that data points at. They are labels of computed gotos, or else data.
    pub labels: Vec<Pos>,
    /// The functions whose start data points at, by their index.
    pub pointed_starts: Marks,
    /// The functions whose exception tables are not understood, so that a landing pad may be anywhere in them.
    pub unknown_handlers: Vec<Range<Addr>>,
    pub pads: Pads,
}

impl ListedEntries {
    /// Reads the tables, and adds every place that they list to `entries`.
    pub fn read(
        image: &Image<'_>,
        code: &Code<'_>,
        fixups: &Fixups<'_>,
        preserved: Option<&Preserved>,
        entries: &Marks,
    ) -> Result<Self> {
        let enter = |addr| code.pos_of(addr).into_iter().for_each(|pos| entries.set(pos));
        let mut bound = Vec::new();
        let named = || -> Result<()> {
            Symbols::parse(image)?.iter().filter_map(|symbol| symbol.addr()).for_each(enter);
            entry_points(image)?.into_iter().for_each(|entry| enter(entry.addr));
            for_each_bound_target(image, fixups, |addr, addend| match addend {
                0 if code.pos_of(addr).is_none_or(|pos| !code.is_bound(pos)) => enter(addr),
                _ => bound.push(addr.offset(addend)),
            })
        };
        let (handlers, named) = rayon::join(|| landing_pads(image), named);
        let (handlers, ()) = (handlers?, named?);
        let pads: Vec<_> = handlers.pads.iter().filter_map(|&pad| code.pos_of(pad)).collect();
        pads.iter().for_each(|&pad| entries.set(pad));

        let pointers = fixups.rebases.iter().map(|rebase| rebase.target).chain(bound);
        // The addend of a relative pointer may be a distance to the pointer's own place, so only the symbol
        // that it names is sure to be an entry.
        let relative = preserved.iter().flat_map(|preserved| &preserved.data_targets).map(|target| target.referent);
        relative.for_each(enter);
        let (mut labels, pointed_starts) = (Vec::new(), Marks::new(code.function_count()));
        for pos in pointers.filter_map(|addr| code.pos_of(addr)) {
            if code.is_bound(pos) { pointed_starts.set(code.function_of(pos)) } else { labels.push(pos) }
        }
        labels.iter().for_each(|&pos| entries.set(pos));
        Ok(Self { labels, pointed_starts, unknown_handlers: handlers.unknown, pads: Pads::new(code, pads) })
    }
}
