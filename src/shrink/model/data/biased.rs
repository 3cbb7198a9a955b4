//! Detects pointers that may belong to other data than they lead to, when no relocation gives their addend.
//!
//! `table - 100` may lead across a small unwind table, into the last constants of `__TEXT`. It then
//! looks like any other pointer to those, and would move with them instead of with `table`.

use std::ops::Range;

use goblin::mach::constants::{S_CSTRING_LITERALS, S_LAZY_SYMBOL_POINTERS, S_NON_LAZY_SYMBOL_POINTERS};

use crate::addr::Addr;
use crate::error::Result;
use crate::read::runtime::Rebase;
use crate::read::{Image, Symbols};

/// The farthest that an address is suspected of lying before its object: what one `sub` can take off.
pub const MAX_BIAS: i64 = 0x1000;

/// Whether any pointer may have been biased across one of the `gaps` between runs: it leads to just before a
/// gap, and to the start of no symbol or string.
pub fn may_cross(image: &Image, rebases: &[Rebase], gaps: &[Range<Addr>]) -> Result<bool> {
    let is_near_next_run = |at: Addr| gaps.iter().any(|gap| at + 1 < gap.start && gap.end - at <= MAX_BIAS);
    let is_slot = |place| {
        image
            .section_at(place)
            .is_some_and(|section| matches!(section.kind(), S_LAZY_SYMBOL_POINTERS | S_NON_LAZY_SYMBOL_POINTERS))
    };
    let may_be_biased = |at: Addr| {
        image.section_at(at).filter(|section| section.addr > image.sections[0].addr).is_some_and(|section| {
            let before = section.data.get(..(at - section.addr) as usize).unwrap_or_default();
            section.kind() != S_CSTRING_LITERALS || before.last().is_some_and(|&byte| byte != 0)
        })
    };
    let near = rebases.iter().filter(|rebase| is_near_next_run(rebase.target) && !is_slot(rebase.place));
    let suspects: Vec<_> = near.map(|rebase| rebase.target).filter(|&target| may_be_biased(target)).collect();
    if suspects.is_empty() {
        return Ok(false);
    }
    let mut named: Vec<_> = Symbols::parse(image)?.iter().filter_map(|symbol| symbol.addr()).collect();
    named.sort_unstable();
    Ok(suspects.iter().any(|target| named.binary_search(target).is_err()))
}
