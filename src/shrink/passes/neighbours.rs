//! Puts similar functions side by side, where a compressor sees their repeats.
//!
//! ```text
//! _push_u32:  ldr w8, [x1] ...        _push_u32:  ldr w8, [x1] ...
//! _parse:     stp x29, x30 ...        _push_i32:  ldr w8, [x1] ...
//! _push_i32:  ldr w8, [x1] ...        _parse:     stp x29, x30 ...
//! ```
//!
//! Deflate looks back 32 KiB, so two instances of one template compress well only if they are neighbours. The pass
//! imitates the compressor: it keeps a fading memory of the *features* (runs of one or two instructions) that it has
//! placed, and places next the function with the most features in that memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use rayon::prelude::*;

use crate::shrink::model::code::Marks;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;
use crate::shrink::model::order::Order;

/// In code that is several times this size, only a sample of the features is used.
const UNSAMPLED_BYTES: u64 = 4 << 20;
/// The bytes of code after which the memory of a feature has faded by half.
const HALF_LIFE: f32 = 8192.0;
/// A feature that was credited within this many bytes is not credited again.
const FRESH: u64 = 4096;
/// The most chains that are credited when a feature is placed, which keeps the time linear.
const MAX_CREDITED: usize = 64;
/// A chain's score is divided by this power of its number of features. At 1, tiny functions would always win.
const SIZE_PENALTY: f64 = 0.8;
/// Of the chains that one placement credits, only this many of the best compete for the next places.
const SHORTLIST: usize = 32;

/// Reorders the chains that are neither named nor marked in `must_stay`. Those that must stay go last, in their order.
pub fn order_for_compression(module: &Module, order: &mut Order, must_stay: &[bool]) {
    let rest = order.chains.split_off(order.named);
    let (staying, free): (Vec<_>, Vec<_>) =
        rest.into_iter().partition(|chain| must_stay[chain.clone()].contains(&true));
    let size = |chain: &Range<usize>| module.atoms[chain.clone()].iter().map(|atom| module.size_of(atom)).sum();
    let sizes: Vec<u64> = free.par_iter().map(size).collect();
    let sampling = (sizes.iter().sum::<u64>() / UNSAMPLED_BYTES).max(1).next_power_of_two() as u32;
    let features: Vec<_> = free.par_iter().map(|chain| features(module, chain.clone(), sampling)).collect();
    order.chains.extend(arrange(Index::new(&features), &sizes).into_iter().map(|number| free[number].clone()));
    order.chains.extend(staying);
}

/// The hashes of the runs of one or two instructions in `atoms`, ascending. One hash in `sampling` is kept.
fn features(module: &Module, atoms: Range<usize>, sampling: u32) -> Vec<u32> {
    let mut features = Vec::new();
    for atom in module.atoms[atoms].iter().filter(|atom| atom.survivor.is_none()) {
        let mut words: Vec<_> = module.code.words(&atom.range).iter().map(|&word| u32::from_le_bytes(word)).collect();
        // The distance to an outside target differs from place to place, so it is left out.
        for (at, op) in module.code.marked_ops(&atom.range, Marks::references) {
            if let Op::Relative { word, target } = op
                && !atom.range.contains(&target)
            {
                words[(at - atom.range.start) as usize / 4] = word;
            }
        }
        let hash = |run: &[u32]| {
            (run.iter().fold(0, |hash: u64, &word| {
                (hash.rotate_left(23) ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            }) >> 32) as u32
        };
        features
            .extend(words.windows(1).chain(words.windows(2)).map(hash).filter(|hash| hash.is_multiple_of(sampling)));
    }
    features.sort_unstable();
    features.dedup();
    features
}

/// Which chains have each feature, and the reverse. Features that one chain alone has are left out.
struct Index {
    /// The chains of each feature, one feature after another.
    owners: Vec<u32>,
    /// For each feature, where its chains are in `owners`.
    ranges: Vec<Range<u32>>,
    /// For each chain, the features that it shares with another.
    features: Vec<Vec<u32>>,
    /// How many features each chain has, including those that it shares with no other.
    counts: Vec<u32>,
}

impl Index {
    fn new(features: &[Vec<u32>]) -> Self {
        let pairs = features
            .iter()
            .zip(0..)
            .flat_map(|(own, chain)| own.iter().map(move |&hash| u64::from(hash) << 32 | chain));
        let mut pairs: Vec<_> = pairs.collect();
        pairs.par_sort_unstable();
        let counts = features.iter().map(|own| own.len() as u32).collect();
        let mut index =
            Self { owners: Vec::new(), ranges: Vec::new(), features: vec![Vec::new(); features.len()], counts };
        for group in pairs.chunk_by(|one, other| one >> 32 == other >> 32).filter(|group| group.len() > 1) {
            let start = index.owners.len() as u32;
            for chain in group.iter().map(|&pair| pair as u32) {
                index.owners.push(chain);
                index.features[chain as usize].push(index.ranges.len() as u32);
            }
            index.ranges.push(start..index.owners.len() as u32);
        }
        index
    }

    /// Visits the first chains with a feature that are not placed yet, and forgets the placed ones on the way.
    fn visit_unplaced(&mut self, feature: usize, is_placed: &[bool], mut visit: impl FnMut(usize)) {
        let range = &mut self.ranges[feature];
        let mut at = range.start as usize;
        while at < (range.end as usize).min(range.start as usize + MAX_CREDITED) {
            match self.owners[at] as usize {
                chain if is_placed[chain] => {
                    self.owners[at] = self.owners[range.start as usize];
                    range.start += 1;
                }
                chain => visit(chain),
            }
            at += 1;
        }
    }
}

fn fade(age: u64) -> f32 {
    (-(age as f32) / HALF_LIFE).exp2()
}

/// How much of each chain the compressor remembers. All memories fade alike, so rather than lower every
/// score as code is placed, this makes each new credit count for more.
struct Scores {
    values: Vec<f64>,
    /// The time, in bytes placed, at which the factor for a new credit is 1.
    epoch: u64,
}

impl Scores {
    /// The factor for a credit that is given after `time` bytes.
    fn boost(&mut self, time: u64) -> f64 {
        const MAX_DOUBLINGS: f64 = 500.0;
        let doublings = (time - self.epoch) as f64 / f64::from(HALF_LIFE);
        if doublings < MAX_DOUBLINGS {
            return doublings.exp2();
        }
        let fading = (-doublings).exp2();
        self.values.iter_mut().for_each(|value| *value *= fading);
        self.epoch = time;
        1.0
    }

    /// A heap key by which a current score can be compared with scores of any other time.
    fn key(&self, score: f64) -> i64 {
        ((score.log2() + self.epoch as f64 / f64::from(HALF_LIFE)) * 1024.0) as i64
    }
}

/// The numbers of the chains in their new order.
fn arrange(mut index: Index, sizes: &[u64]) -> Vec<usize> {
    let count = sizes.len();
    // A feature that many chains have says little about any of them.
    let weights: Vec<_> = index.ranges.iter().map(|owners| (owners.len() as f32).sqrt().recip()).collect();
    let penalties: Vec<_> = index.counts.iter().map(|&runs| (f64::from(runs) + 4.0).powf(-SIZE_PENALTY)).collect();
    let (mut seen_at, mut is_placed) = (vec![None::<u64>; weights.len()], vec![false; count]);
    let (mut scores, mut credits) = (Scores { values: vec![0.0; count], epoch: 0 }, vec![0_f32; count]);
    let (mut heap, mut credited) = (BinaryHeap::new(), Vec::<(f64, usize)>::new());
    let (mut placed, mut time, mut as_linked) = (Vec::with_capacity(count), 0, 0..count);
    loop {
        let best = std::iter::from_fn(|| heap.pop()).map(|(_, Reverse(chain))| chain);
        let Some(chain) = best.chain(&mut as_linked).find(|&chain| !is_placed[chain]) else { return placed };
        is_placed[chain] = true;
        placed.push(chain);
        time += sizes[chain];
        for feature in std::mem::take(&mut index.features[chain]).into_iter().map(|feature| feature as usize) {
            let age = seen_at[feature].map(|at| time - at);
            if age.is_none_or(|age| age >= FRESH) {
                seen_at[feature] = Some(time);
                let credit = weights[feature] * (1.0 - age.map_or(0.0, fade));
                index.visit_unplaced(feature, &is_placed, |other| {
                    if credits[other] == 0.0 {
                        credited.push((0.0, other));
                    }
                    credits[other] += credit;
                });
            }
        }
        let boost = scores.boost(time);
        for (score, other) in &mut credited {
            scores.values[*other] += boost * f64::from(std::mem::take(&mut credits[*other]));
            *score = scores.values[*other] * penalties[*other];
        }
        if credited.len() > SHORTLIST {
            credited.select_nth_unstable_by(SHORTLIST, |one, other| other.0.total_cmp(&one.0));
            credited.truncate(SHORTLIST);
        }
        heap.extend(credited.drain(..).map(|(score, other)| (scores.key(score), Reverse(other))));
    }
}
