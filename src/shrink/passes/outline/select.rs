//! Chooses among repeats that overlap.

use std::collections::BinaryHeap;

use rayon::prelude::*;

use super::items::Item;
use super::repeats::{Repeat, Repeats};
use crate::shrink::model::code::bits_of;
use crate::shrink::model::op::Link;

/// What a choice should make smaller.
#[derive(Clone, Copy)]
pub enum Goal {
    Instructions,
    Deflated,
}

/// A repeat with the positions at which it is replaced.
pub struct Choice<'a> {
    pub repeat: &'a Repeat,
    pub sites: Vec<(u32, Link)>,
}

/// Takes the best repeat again and again. Each one taken can only make the others worse, so a
/// repeat's worth is worked out anew only when it comes to the top.
pub fn select<'a>(items: &[Item], repeats: &'a Repeats, goal: Goal) -> Vec<Choice<'a>> {
    let mut taken = Taken(vec![0; items.len() / 64 + 1]);
    let find_sites = |repeat: &Repeat, taken: &Taken, sites: &mut Vec<(u32, Link)>| {
        let positions = &repeats.positions[repeat.range.start as usize..repeat.range.end as usize];
        let free = positions.iter().filter(|&&position| taken.is_free(position, repeat.len));
        sites.clear();
        sites.extend(free.filter_map(|&position| Some((position, repeat.link_at(items, position)?))));
        sites.sort_unstable_by_key(|site| site.0);
        sites.dedup_by(|next, kept| next.0 < kept.0 + u32::from(repeat.len));
        match goal {
            Goal::Instructions => worth(repeat, sites),
            Goal::Deflated => deflated_worth(items, repeat, sites),
        }
    };
    let rank = |sites: &mut _, (index, repeat)| Some((find_sites(repeat, &taken, sites)?, index as u32));
    let mut ranked: Vec<_> = repeats.list.par_iter().enumerate().map_init(Vec::new, rank).flatten_iter().collect();
    ranked.par_sort_unstable();
    // Most repeats come to the top only once, so the heap holds just those that have lost worth.
    let (mut demoted, mut choices, mut sites) = (BinaryHeap::new(), Vec::new(), Vec::new());
    while let Some((before, index)) = if ranked.last() > demoted.peek() { ranked.pop() } else { demoted.pop() } {
        let repeat = &repeats.list[index as usize];
        match find_sites(repeat, &taken, &mut sites) {
            Some(now) if now < before => demoted.push((now, index)),
            Some(_) => {
                sites.iter().for_each(|site| taken.take(site.0, repeat.len));
                choices.push(Choice { repeat, sites: sites.clone() });
            }
            None => {}
        }
    }
    choices
}

/// A bit for each item that is in a chosen sequence.
struct Taken(Vec<u64>);

impl Taken {
    fn is_free(&self, position: u32, len: u8) -> bool {
        bits_of(position as usize..position as usize + usize::from(len)).all(|(block, bits)| self.0[block] & bits == 0)
    }

    fn take(&mut self, position: u32, len: u8) {
        bits_of(position as usize..position as usize + usize::from(len))
            .for_each(|(block, bits)| self.0[block] |= bits);
    }
}

/// The share of the instructions that it covers which it saves, or `None` if it saves none.
/// Ranking by the whole saving would let a common pair break up every longer repeat around it.
fn worth(repeat: &Repeat, sites: &[(u32, Link)]) -> Option<u32> {
    let saving = sites.iter().map(|site| repeat.gain(site.1)).sum::<i64>() - repeat.cost();
    let covered = sites.len() as u64 * u64::from(repeat.len);
    (saving > 0).then(|| (((saving as u64) << 24) / covered) as u32)
}

/// About how many bits deflate spends on each of these.
mod bits {
    /// An instruction that is not part of a long match.
    pub const WORD: i64 = 10;
    /// A distance, which is another number in every place.
    pub const DISTANCE: i64 = 25;
    /// A match of a whole sequence.
    pub const MATCH: i64 = 20;
    /// The branch to a body.
    pub const SITE: i64 = 32;
    /// Each further instruction at a site.
    pub const MOVE: i64 = 15;
    /// An instruction of a body, which has no neighbours that are like it.
    pub const BODY_WORD: i64 = 20;
}

/// The instructions that deflate looks back over.
const WINDOW: u32 = 8192;

/// As [`worth`], for the bits of the deflated file. A site within the window of the last was cheap already.
fn deflated_worth(items: &[Item], repeat: &Repeat, sites: &[(u32, Link)]) -> Option<u32> {
    let own = &items[sites.first()?.0 as usize..][..repeat.len.into()];
    let len = own.len() as i64;
    let distances = bits::DISTANCE * own.iter().filter(|item| item.token.is_relative()).count() as i64;
    let (mut last, mut saving) = (None, -(bits::BODY_WORD * len + distances));
    for &(position, link) in sites {
        let is_near = last.replace(position).is_some_and(|last| position - last < WINDOW);
        let words = if is_near { bits::MATCH.min(bits::WORD * len) } else { bits::WORD * len };
        saving += distances + words - bits::SITE - bits::MOVE * (link.len() as i64 - 1);
    }
    (saving > 0).then(|| (((saving as u64) << 18) / (sites.len() as u64 * len as u64)) as u32)
}
