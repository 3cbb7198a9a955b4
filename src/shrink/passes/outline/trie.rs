//! Every sequence that occurs twice, in a trie that is read from the last instruction to the first.
//!
//! Bodies that end alike share their ends, so this trie is also what the outlined code would look like
//! if all of it were kept. It is built by a radix sort of the positions at which sequences end.
//!
//! ```text
//! mov x1, x20 ─┐
//!              ├─ mov x0, x19 ── bl _release
//! mov w1, #0 ──┘
//! ```

use std::ops::Range;

use rayon::prelude::*;

use super::items::Item;
use super::sequence::Sequence;
use super::token::{Role, Token};

/// How many positions one [`Batch`] sorts.
const BATCH_LEN: usize = 1 << 18;
/// The positions are divided by hash into this many parts, so that each part fits in a cache.
const PARTS: usize = 1 << 10;
/// The instructions that deflate looks back over.
const WINDOW: u32 = 8192;
/// The number of the empty sequence, which is the parent of every sequence of two instructions.
pub const ROOT: u32 = 0;

/// A run of instructions that, wherever it occurs before its parent's sequence, occurs whole.
#[derive(Clone, Copy, Default)]
pub struct Node {
    /// The parent's number, which is always lower than the node's own.
    pub parent: u32,
    pub occurrences: u32,
    /// The occurrences that have no earlier one within a compressor's window.
    pub distant: u32,
    /// The number of instructions from the node's first to the end of the sequence.
    pub len: u8,
    /// How many of those `len` instructions are PC-relative.
    pub relatives: u8,
    /// How many of the ancestors' instructions the node's branches skip. A body cannot share those with another.
    pub skipped: u8,
    /// Whether the node's instructions, laid out alone, would need a branch or a `ret` after them.
    pub falls_through: bool,
}

pub struct Trie {
    pub nodes: Vec<Node>,
    /// For each item, the node of the longest repeat that ends with it.
    pub longest: Vec<u32>,
}

/// The compact unwind encoding at an item. A tail is shared only by sites with one kind of frame.
type Encodings<'a> = &'a (dyn Fn(&Item) -> Option<u32> + Sync);

impl Trie {
    pub fn new(items: &[Item], encoding_at: Encodings) -> Self {
        let starts: Vec<_> = (0..items.len()).step_by(BATCH_LEN).collect();
        let batches: Vec<_> = starts.par_iter().map(|&start| Batch::new(items, start)).collect();
        let parts = (0..PARTS).into_par_iter().map(|part| {
            let pairs: Vec<_> =
                batches.iter().map(|batch| &batch.pairs[batch.ends[part]..batch.ends[part + 1]]).collect();
            let (nodes, longest, keyed, pending) = Default::default();
            Part { items, nodes, longest, keyed, pending }.build(pairs.concat(), encoding_at)
        });
        let mut trie = Self { nodes: vec![Node::default()], longest: vec![ROOT; items.len()] };
        for Part { nodes, longest, .. } in parts.collect::<Vec<_>>() {
            let earlier = trie.nodes.len() as u32 - 1;
            let renumber = |number| if number == ROOT { ROOT } else { number + earlier };
            trie.nodes.extend(nodes.into_iter().map(|node| Node { parent: renumber(node.parent), ..node }));
            longest.into_iter().for_each(|(end, node)| trie.longest[end as usize] = renumber(node));
        }
        trie
    }
}

/// The token before the `len` items that end at `end`, or a barrier if no sequence spans the gap between them.
#[inline]
fn before(items: &[Item], end: u32, len: usize) -> Token {
    let first = end as usize + 1 - len;
    if items[first].starts_block() { Token::BARRIER } else { items[first - 1].token }
}

/// Whether a sequence that mostly overlaps itself, as in an unrolled loop, is longer than pays. To cut `n`
/// instructions into sites of `len` takes `n / len + len`, which is least where the two terms are equal.
fn is_unrolled_too_far(occurrences: &[(Token, u32)], len: usize) -> bool {
    let after = |&at: &usize| {
        let (end, rest) = (occurrences[at].1, &occurrences[at..]);
        rest.iter().position(|next| next.1 >= end + len as u32).map(|distance| at + distance)
    };
    let count = std::iter::successors(Some(0), after).take(len).count();
    count < len && 2 * count <= occurrences.len()
}

/// Some of the positions at which a sequence may end, grouped by part.
struct Batch {
    /// Pairs of the hash of a sequence's last two tokens and the position of its end.
    pairs: Vec<(u32, u32)>,
    /// The bounds of the parts in `pairs`: zero, and then where each part ends.
    ends: Vec<usize>,
}

impl Batch {
    fn new(items: &[Item], start: usize) -> Self {
        let (mut unsorted, mut count) = (vec![(0, 0); BATCH_LEN.min(items.len())], 0);
        for end in start.max(1) as u32..(start + BATCH_LEN).min(items.len()) as u32 {
            let (first, last) = (before(items, end, 1), items[end as usize].token);
            unsorted[count] = (first.hash_with(last), end);
            count += usize::from(first.leads_on() & (last != Token::BARRIER));
        }
        let (part_of, mut ends) = (|hash: u32| hash as usize % PARTS, vec![0; PARTS + 2]);
        unsorted[..count].iter().for_each(|pair| ends[part_of(pair.0) + 2] += 1);
        (2..ends.len()).for_each(|part| ends[part] += ends[part - 1]);
        let mut pairs = vec![(0, 0); count];
        for &pair in &unsorted[..count] {
            let end = &mut ends[part_of(pair.0) + 1];
            pairs[*end] = pair;
            *end += 1;
        }
        Self { pairs, ends }
    }
}

/// Occurrences of one sequence, which still have to become a node.
struct Group {
    /// Where the occurrences are in [`Part::keyed`].
    members: Range<usize>,
    sequence: Sequence,
    node: Node,
    parent_len: usize,
}

impl Group {
    fn prepend(&mut self, token: Token) {
        self.sequence = self.sequence.after(token);
        self.node.relatives += u8::from(token.is_relative());
        let after_target = token.skipped().map_or(usize::MAX, |distance| self.sequence.len - distance);
        self.node.skipped = self.node.skipped.max(self.parent_len.saturating_sub(after_target) as u8);
    }
}

/// The nodes of the sequences whose last two tokens have certain hashes. They are numbered from 1.
struct Part<'a> {
    items: &'a [Item],
    nodes: Vec<Node>,
    /// Positions, each with the node of its longest repeat.
    longest: Vec<(u32, u32)>,
    /// Pairs of the token before an occurrence and the position of its end. Positions ascend within a group.
    keyed: Vec<(Token, u32)>,
    pending: Vec<Group>,
}

impl Part<'_> {
    fn build(mut self, mut pairs: Vec<(u32, u32)>, encoding_at: Encodings) -> Self {
        pairs.sort_unstable();
        let mut exact = Vec::new();
        for alike in pairs.chunk_by(|one, other| one.0 == other.0).filter(|alike| alike.len() > 1) {
            exact.clear();
            exact.extend(alike.iter().filter_map(|&(_, end)| {
                let last = &self.items[end as usize];
                let encoding = if last.token.role() == Role::Exit { encoding_at(last)? } else { 0 };
                Some(((before(self.items, end, 1), last.token, encoding), end))
            }));
            exact.sort_unstable();
            for same in exact.chunk_by(|one, other| one.0 == other.0).filter(|same| same.len() > 1) {
                let (first, last, _) = same[0].0;
                self.add_pair(first, last, same.iter().map(|member| member.1));
            }
        }
        Self { keyed: Vec::new(), ..self }
    }

    /// Adds every repeat that ends in the same two tokens.
    fn add_pair(&mut self, first: Token, last: Token, ends: impl Iterator<Item = u32>) {
        let sequence = Sequence::ending_in(last);
        if !Sequence::may_end_in(last) || !sequence.may_follow(first) {
            return;
        }
        self.keyed.clear();
        self.keyed.extend(ends.map(|end| (Token::BARRIER, end)));
        let (relatives, falls_through) = (last.is_relative().into(), sequence.returns());
        let node = Node { parent: ROOT, relatives, falls_through, ..Node::default() };
        let mut group = Group { members: 0..self.keyed.len(), sequence, node, parent_len: 0 };
        group.prepend(first);
        self.pending.push(group);
        while let Some(group) = self.pending.pop() {
            self.add_group(group);
        }
    }

    /// Lengthens a group's sequence while the same token precedes all its occurrences, and then splits the group.
    fn add_group(&mut self, mut group: Group) {
        let members = &mut self.keyed[group.members.clone()];
        loop {
            members.iter_mut().for_each(|(token, end)| *token = before(self.items, *end, group.sequence.len));
            let token = members[0].0;
            if members.iter().any(|member| member.0 != token) || !group.sequence.may_follow(token) {
                break;
            }
            group.prepend(token);
        }
        let Group { sequence, node, .. } = group;
        let distant = 1 + members.windows(2).filter(|pair| pair[1].1 - pair[0].1 >= WINDOW).count() as u32;
        self.nodes.push(Node { len: sequence.len as u8, occurrences: members.len() as u32, distant, ..node });
        let (parent, mut start) = (self.nodes.len() as u32, group.members.start);
        members.sort_unstable();
        for run in members.chunk_by(|one, other| one.0 == other.0) {
            if run.len() > 1 && sequence.may_follow(run[0].0) && !is_unrolled_too_far(run, sequence.len) {
                let node = Node { parent, relatives: node.relatives, falls_through: true, ..Node::default() };
                let mut child = Group { members: start..start + run.len(), sequence, node, parent_len: sequence.len };
                child.prepend(run[0].0);
                self.pending.push(child);
            } else {
                self.longest.extend(run.iter().map(|&(_, end)| (end, parent)));
            }
            start += run.len();
        }
    }
}
