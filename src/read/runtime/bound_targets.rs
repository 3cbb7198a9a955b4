//! The addresses in an image that dyld can reach by name.

use foldhash::HashMap;

use super::{Fixups, for_each_export};
use crate::addr::Addr;
use crate::error::Result;
use crate::read::Image;

/// Visits each export's address with an addend of 0, and again with each addend that the image's own binds
/// give it. A weak or flat-namespace function points at its own labels through such binds.
pub fn for_each_bound_target(image: &Image<'_>, fixups: &Fixups<'_>, mut visit: impl FnMut(Addr, i64)) -> Result<()> {
    let mut addends: HashMap<&[u8], Vec<i64>> = HashMap::default();
    for bind in fixups.binds.iter().filter(|bind| bind.addend != 0) {
        addends.entry(bind.import.name).or_default().push(bind.addend);
    }
    for_each_export(image, |export| {
        let addends = addends.remove(&*export.name).unwrap_or_default();
        for addr in export.addresses() {
            [0].iter().chain(&addends).for_each(|&addend| visit(addr, addend));
        }
    })
}
