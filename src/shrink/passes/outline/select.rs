//! Chooses among repeats that overlap.
//!
//! If each body had a known price for one use, the best way to cut a function into sites would be a
//! shortest path. But a body's price is its size divided among its users, and those depend on the paths.
//! So the functions are cut three times:
//!
//! 1. with every occurrence of a repeat counted as a user;
//! 2. with the users that the first cut gave, which drops the bodies that do not pay;
//! 3. with the remaining bodies and all their ends free, since they are there anyway.
//!
//! More rounds gain nothing on real programs.

use std::ops::Range;

use rayon::prelude::*;

use super::items::{Item, Items};
use super::sequence::{MAX_LEN, Sequence};
use super::trie::{Node, ROOT, Trie};
use crate::shrink::model::op::BodyLink;

/// A body is priced a little below its cost. Of two equally short cuts, the one with more code in bodies then wins,
/// and leaves more endings for others to share.
const DISCOUNT: f32 = 0.99;

/// What each thing costs, in the unit that is minimised: instructions, or deflated bits.
#[derive(Clone, Copy)]
pub struct Costs {
    /// An instruction that stays in its function.
    word: f32,
    /// The extra cost of a PC-relative instruction, whose encoding differs from place to place.
    distance: f32,
    /// A whole sequence that stays, if a compressor has just seen it.
    matched: Option<f32>,
    /// The branch to a body.
    site: f32,
    /// Each further instruction at a site.
    link_move: f32,
    body_word: f32,
}

impl Costs {
    pub const INSTRUCTIONS: Self =
        Self { word: 1.0, distance: 0.0, matched: None, site: 1.0, link_move: 1.0, body_word: 1.0 };
    /// About the bits that deflate spends.
    pub const DEFLATED: Self =
        Self { word: 10.0, distance: 22.0, matched: Some(20.0), site: 35.0, link_move: 15.0, body_word: 12.0 };

    #[inline]
    fn of_body(&self, len: usize, relatives: usize) -> f32 {
        self.body_word * len as f32 + self.distance * relatives as f32
    }
}

/// A sequence of items that is replaced.
#[derive(Clone, Copy)]
pub struct Site {
    pub start: u32,
    pub len: u8,
    /// The trie node that holds the sequence's first instruction.
    pub node: u32,
    pub link: BodyLink,
}

impl Site {
    pub fn items(self) -> Range<usize> {
        self.start as usize..self.start as usize + usize::from(self.len)
    }
}

/// What one site pays for a body that starts in a node: `base`, and `share` of the whole body's cost.
#[derive(Clone, Copy, Default)]
struct Price {
    base: f32,
    share: f32,
    /// The share of the node's occurrences that a compressor cannot match with an earlier one.
    distant: f32,
    parent: u32,
    /// The nearest of the node and its ancestors that has a body on offer.
    offered: u32,
    /// The longest body that is on offer.
    limit: u8,
}

impl Price {
    /// A price of zero for the bodies of node `number` that have up to `limit` instructions. A limit of zero offers
    /// no body.
    fn free(number: usize, node: &Node, limit: u8, earlier: &[Self]) -> Self {
        let offered = if limit > 0 { number as u32 } else { earlier[node.parent as usize].offered };
        let distant = node.distant as f32 / node.occurrences as f32;
        Self { base: 0.0, share: 0.0, distant, parent: node.parent, offered, limit }
    }
}

/// How a cut uses a node.
#[derive(Clone, Copy, Default)]
struct Usage {
    /// The sites whose bodies hold some of the node.
    sites: u32,
    /// The longest of those bodies, up to the node's own length.
    len: u8,
}

/// Chooses the sites to outline, ascending.
pub fn select(items: &Items, trie: &Trie, costs: Costs) -> Vec<Site> {
    let nodes = &trie.nodes;
    let cut = |prices: Vec<Price>| -> Vec<Site> {
        let cutter = || Cutter { items: &items.all, longest: &trie.longest, prices: &prices, costs, best: Vec::new() };
        items.parts.par_iter().map_init(cutter, |cutter, part| cutter.cut(part.clone())).flatten_iter().collect()
    };
    let hoped = usage(nodes, &cut(shared_prices(nodes, &costs, |number| nodes[number].occurrences)));
    let paying = usage(nodes, &cut(shared_prices(nodes, &costs, |number| hoped[number].sites)));
    let mut prices = vec![Price::default(); nodes.len()];
    for (number, node) in nodes.iter().enumerate().skip(1) {
        prices[number] = Price::free(number, node, paying[number].len, &prices);
    }
    cut(prices)
}

fn usage(nodes: &[Node], sites: &[Site]) -> Vec<Usage> {
    let mut usage = vec![Usage::default(); nodes.len()];
    for site in sites {
        let own = &mut usage[site.node as usize];
        *own = Usage { sites: own.sites + 1, len: own.len.max(site.len) };
    }
    for (number, node) in nodes.iter().enumerate().skip(1).rev() {
        let (sites, parent) = (usage[number].sites, node.parent as usize);
        if sites > 0 {
            usage[parent] = Usage { sites: usage[parent].sites + sites, len: nodes[parent].len };
        }
    }
    usage
}

/// Divides the cost of each node among its `users`.
fn shared_prices(nodes: &[Node], costs: &Costs, users: impl Fn(usize) -> u32) -> Vec<Price> {
    // One child of each node can lie just before it, and needs no branch to it.
    let mut adjacent = vec![ROOT; nodes.len()];
    for (number, node) in nodes.iter().enumerate().filter(|(_, node)| node.parent != ROOT) {
        let rival = &mut adjacent[node.parent as usize];
        if *rival == ROOT || users(number) > users(*rival as usize) {
            *rival = number as u32;
        }
    }
    let mut prices = vec![Price::default(); nodes.len()];
    for (number, node) in nodes.iter().enumerate().skip(1) {
        let (parent, above) = (&nodes[node.parent as usize], prices[node.parent as usize]);
        let is_adjacent = adjacent[node.parent as usize] == number as u32;
        let joint = if is_adjacent { 0 } else { usize::from(node.falls_through) + usize::from(node.skipped) };
        let share = DISCOUNT / users(number).max(1) as f32;
        let inherited = costs.of_body(parent.len.into(), parent.relatives.into());
        let base = above.base + above.share * inherited + share * (costs.of_body(joint, 0) - inherited);
        let limit = if users(number) > 1 { node.len } else { 0 };
        prices[number] = Price { base, share, ..Price::free(number, node, limit, &prices) };
    }
    prices
}

/// The cheapest way to write the items up to a given position.
#[derive(Clone, Copy)]
struct Best {
    cost: f32,
    /// The number of items in the last step.
    len: u8,
    /// The node and the link, if the last step is a site.
    site: Option<(u32, BodyLink)>,
}

/// Finds shortest paths, for one set of prices.
struct Cutter<'a> {
    items: &'a [Item],
    longest: &'a [u32],
    prices: &'a [Price],
    costs: Costs,
    best: Vec<Best>,
}

impl Cutter<'_> {
    /// Chooses the sites among the items of `part`. No sequence may cross either end of `part`.
    fn cut(&mut self, part: Range<usize>) -> Vec<Site> {
        self.best.clear();
        self.best.push(Best { cost: 0.0, len: 0, site: None });
        let mut path = Vec::with_capacity(MAX_LEN);
        for end in part.clone() {
            let mut node = self.prices[self.longest[end] as usize].offered;
            path.clear();
            while node != ROOT {
                path.push(node);
                node = self.prices[node as usize].parent;
            }
            let best = self.best_ending_at(end, &path);
            self.best.push(best);
        }
        let (mut sites, mut end) = (Vec::new(), part.len());
        while end > 0 {
            let Best { len, site, .. } = self.best[end];
            end -= usize::from(len);
            sites.extend(site.map(|(node, link)| Site { start: (part.start + end) as u32, len, node, link }));
        }
        sites.reverse();
        sites
    }

    /// The cheapest way to write the items up to and including `end`. `path` has the nodes of the repeats that end
    /// there, the longest first.
    #[inline]
    fn best_ending_at(&self, end: usize, path: &[u32]) -> Best {
        let (costs, last) = (&self.costs, &self.items[end]);
        let before = |len: usize| self.best[self.best.len() - len].cost;
        let mut relatives = usize::from(last.token.is_relative());
        // Costs start afresh after a barrier, which keeps the sums small and so exact enough.
        let cost = if last.is_barrier() { 0.0 } else { before(1) + costs.word + costs.distance * relatives as f32 };
        let mut best = Best { cost, len: 1, site: None };
        let (mut sequence, mut first_entry) = (Sequence::ending_in(last.token), last.first_entry(end));
        for &node in path.iter().rev() {
            let price = &self.prices[node as usize];
            while sequence.len < usize::from(price.limit) {
                let start = end - sequence.len;
                let item = &self.items[start];
                sequence = sequence.after(item.token);
                relatives += usize::from(item.token.is_relative());
                let (len, before) = (sequence.len, before(sequence.len));
                if let Some(matched) = costs.matched {
                    let words = price.distant * costs.word * len as f32 + (1.0 - price.distant) * matched;
                    let cost = before + words + costs.distance * relatives as f32;
                    if cost < best.cost {
                        best = Best { cost, len: len as u8, site: None };
                    }
                }
                let cost = before + costs.site + price.base + price.share * costs.of_body(len, relatives);
                if cost < best.cost
                    && first_entry >= start
                    && let Some(link) = sequence.link(&self.items[start..=end])
                    && let cost = cost + costs.link_move * (link.len() - 1) as f32
                    && cost < best.cost
                {
                    best = Best { cost, len: len as u8, site: Some((node, link)) };
                }
                first_entry = first_entry.min(item.first_entry(start));
            }
        }
        best
    }
}
