//! Chooses among repeats that overlap.

use std::collections::BinaryHeap;

use rayon::prelude::*;

use super::items::Item;
use super::repeats::{Repeat, Repeats};
use crate::shrink::code::Link;

/// A repeat with the positions at which it is replaced.
pub struct Choice<'a> {
    pub repeat: &'a Repeat,
    pub sites: Vec<(u32, Link)>,
}

/// Takes the best repeat again and again. Each one taken can only make the others worse, so a
/// repeat's worth is worked out anew only when it comes to the top.
pub fn select<'a>(items: &[Item], repeats: &'a Repeats) -> Vec<Choice<'a>> {
    let mut taken = vec![false; items.len()];
    let sites_of = |repeat: &Repeat, taken: &[bool]| {
        let len = u32::from(repeat.len);
        let positions = &repeats.positions[repeat.range.start as usize..repeat.range.end as usize];
        let free = positions.iter().filter(|&&position| !taken[position as usize..][..len as usize].contains(&true));
        let mut sites: Vec<_> =
            free.filter_map(|&position| Some((position, repeat.link_at(items, position)?))).collect();
        sites.sort_unstable_by_key(|site| site.0);
        sites.dedup_by(|next, kept| next.0 < kept.0 + len);
        sites
    };
    let rank = |(index, repeat)| Some((worth(repeat, &sites_of(repeat, &taken))?, index));
    let mut heap = BinaryHeap::from(repeats.list.par_iter().enumerate().filter_map(rank).collect::<Vec<_>>());
    let mut choices = Vec::new();
    while let Some((before, index)) = heap.pop() {
        let repeat = &repeats.list[index];
        let sites = sites_of(repeat, &taken);
        match worth(repeat, &sites) {
            Some(now) if now < before => heap.push((now, index)),
            Some(_) => {
                sites.iter().for_each(|site| taken[site.0 as usize..][..repeat.len.into()].fill(true));
                choices.push(Choice { repeat, sites });
            }
            None => {}
        }
    }
    choices
}

/// The share of the instructions that it covers which it saves, or `None` if it saves none.
/// Ranking by the whole saving would let a common pair break up every longer repeat around it.
fn worth(repeat: &Repeat, sites: &[(u32, Link)]) -> Option<u64> {
    let saving = sites.iter().map(|site| repeat.gain(site.1)).sum::<i64>() - repeat.cost();
    let covered = sites.len() as u64 * u64::from(repeat.len);
    (saving > 0).then(|| ((saving as u64) << 24) / covered)
}
