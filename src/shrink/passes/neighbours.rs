//! Puts similar functions side by side, where a compressor sees their repeats.
//!
//! Deflate looks back 32 KiB, so two instances of one template compress well only if they are
//! neighbours. This plays the compressor's part: it keeps a fading memory of the runs of
//! instructions that it has placed, and always places next the function of which most is in that memory.

use std::collections::BinaryHeap;
use std::ops::Range;

use rayon::prelude::*;

use crate::shrink::model::code::Marks;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;
use crate::shrink::model::order::Order;

fn knob(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |v| v.parse().unwrap())
}

/// Reorders the chains that are neither named nor marked in `must_stay`. Those that must stay go last, in their order.
pub fn order_for_compression(module: &Module, order: &mut Order, must_stay: &[bool]) {
    let rest = order.chains.split_off(order.named);
    let (staying, free): (Vec<_>, Vec<_>) =
        rest.into_iter().partition(|chain| must_stay[chain.clone()].contains(&true));
    let size = |chain: &Range<usize>| module.atoms[chain.clone()].iter().map(|atom| module.size_of(atom)).sum();
    let sizes: Vec<u64> = free.par_iter().map(size).collect();
    let sampling = (sizes.iter().sum::<u64>() / knob("S", 4 << 20)).max(1).next_power_of_two() as u32;
    let gram = knob("G", 2) as usize;
    let features: Vec<_> = free.par_iter().map(|chain| features(module, chain.clone(), sampling, gram)).collect();
    order.chains.extend(arrange(&Index::new(&features), &sizes).into_iter().map(|number| free[number].clone()));
    order.chains.extend(staying);
}

/// A hash for each short run of instructions in some atoms, of which one in `sampling` is kept. Ascending.
fn features(module: &Module, atoms: Range<usize>, sampling: u32, gram: usize) -> Vec<u32> {
    let mut features = Vec::new();
    for atom in module.atoms[atoms].iter().filter(|atom| atom.survivor.is_none()) {
        let mut words: Vec<_> = module.code.words(&atom.range).iter().map(|&word| u32::from_le_bytes(word)).collect();
        // A distance to something outside is another number in every place.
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
        features.extend(words.windows(gram).map(hash).filter(|hash| hash.is_multiple_of(sampling)));
    }
    features.sort_unstable();
    features.dedup();
    features
}

/// Which chains have each feature, and the reverse. Features that one chain alone has are left out.
struct Index {
    /// The chains of each feature, one feature after another.
    owners: Vec<u32>,
    /// Where those of each feature are.
    ranges: Vec<Range<u32>>,
    features: Vec<Vec<u32>>,
    /// How many features each chain has, its own included.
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
}

fn arrange(index: &Index, sizes: &[u64]) -> Vec<usize> {
    let (half_life, cap, refresh, bias, rare) =
        (knob("H", 8192), knob("C", 32) as usize, knob("R", 4096), knob("K", 4) as f32, knob("W", 1));
    let count = sizes.len();
    let (mut owners, mut ranges) = (index.owners.clone(), index.ranges.clone());
    let mut seen_at = vec![None::<u64>; ranges.len()];
    let (mut scores, mut stamps, mut is_placed) = (vec![0f32; count], vec![0u64; count], vec![false; count]);
    let (mut heap, mut touched, mut gains) = (BinaryHeap::new(), Vec::new(), vec![0f32; count]);
    let (mut placed, mut time, mut first_free) = (Vec::with_capacity(count), 0u64, 0);
    let fade = |age: u64| (-(age as f32) / half_life as f32).exp2();
    while placed.len() < count {
        let best = std::iter::from_fn(|| heap.pop())
            .map(|(_, std::cmp::Reverse(chain))| chain)
            .find(|&chain: &usize| !is_placed[chain]);
        let chain = best.unwrap_or_else(|| {
            first_free += is_placed[first_free..].iter().take_while(|&&placed| placed).count();
            first_free
        });
        is_placed[chain] = true;
        placed.push(chain);
        time += sizes[chain];
        for &feature in &index.features[chain] {
            let feature = feature as usize;
            let age = seen_at[feature].map(|at| time - at);
            if age.is_some_and(|age| age < refresh) {
                continue;
            }
            seen_at[feature] = Some(time);
            let total = index.ranges[feature].len() as f32;
            let weight = (1.0 - age.map_or(0.0, fade))
                * match rare {
                    0 => 1.0,
                    1 => 1.0 / total.log2(),
                    2 => 1.0 / total.sqrt(),
                    _ => 1.0 / total,
                };
            let range = &mut ranges[feature];
            let mut at = range.start as usize;
            while at < range.end as usize && at < range.start as usize + cap {
                let other = owners[at] as usize;
                if is_placed[other] {
                    owners[at] = owners[range.start as usize];
                    range.start += 1;
                } else {
                    if gains[other] == 0.0 {
                        touched.push(other);
                    }
                    gains[other] += weight;
                }
                at += 1;
            }
        }
        for other in touched.drain(..) {
            scores[other] = scores[other] * fade(time - stamps[other]) + std::mem::take(&mut gains[other]);
            stamps[other] = time;
            let share = scores[other] / (index.counts[other] as f32 + bias).powf(knob_p());
            let key = (f64::from(share).log2() + time as f64 / half_life as f64) * 1024.0;
            heap.push((key as i64, std::cmp::Reverse(other)));
        }
    }
    placed
}

fn knob_p() -> f32 {
    static P: std::sync::OnceLock<f32> = std::sync::OnceLock::new();
    *P.get_or_init(|| knob("P", 100) as f32 / 100.0)
}
