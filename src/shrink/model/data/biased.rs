//! Detects pointers that may belong to other data than they lead to, when no relocation gives their addend.
//!
//! `table - 100` may lead across a small unwind table, into the last constants of `__TEXT`. It then
//! looks like any other pointer to those, and would move with them instead of with `table`.

use std::ops::Range;

use goblin::mach::constants::{S_LAZY_SYMBOL_POINTERS, S_NON_LAZY_SYMBOL_POINTERS};

use crate::addr::Addr;
use crate::read::Image;
use crate::read::runtime::Rebase;

/// The farthest that an address is suspected of lying from its object: what one `add` or `sub` can do.
pub const MAX_BIAS: i64 = 0x1000;

/// Whether any pointer may have been biased across one of the `gaps` between runs, in either direction.
pub fn may_cross(image: &Image, rebases: &[Rebase], gaps: &[Range<Addr>]) -> bool {
    let text_end = image.sections[0].range().end;
    let is_slot = |place| {
        image
            .section_at(place)
            .is_some_and(|section| matches!(section.kind(), S_LAZY_SYMBOL_POINTERS | S_NON_LAZY_SYMBOL_POINTERS))
    };
    gaps.iter().filter(|gap| gap.end - gap.start <= MAX_BIAS).any(|gap| {
        let follows_data = image.sections.iter().any(|section| !section.is_code() && section.addr < gap.start);
        let reach = if follows_data { MAX_BIAS } else { -1 };
        let within_reach = gap.end.offset(-MAX_BIAS).max(text_end)..=gap.start.offset(reach);
        rebases.iter().any(|rebase| within_reach.contains(&rebase.target) && !is_slot(rebase.place))
    })
}
