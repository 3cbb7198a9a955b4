//! Finds every sequence that repeats often enough to pay.
//!
//! This is a radix sort of the string's suffixes that stops where a sequence has to. Positions
//! that agree so far form a range of one array, and each longer sequence is a part of that range,
//! so a repeat is described by a range and a length, however often it occurs.

use std::ops::Range;

use rayon::prelude::*;

use super::items::{Item, MAX_LEN};
use super::token::{Role, Token};
use crate::arm64::{Reg, RegSet, stores_link};
use crate::read::runtime::encoding::ARM64_FRAMELESS;
use crate::shrink::model::op::Link;

/// Positions are dealt out to parts that fit in a cache: this many at a time, to so many parts.
const DEALT: usize = 1 << 18;
const PARTS: usize = 1 << 10;

/// How a sequence ends, and so how it is entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Tail,
    Call,
    /// A call that a branch of the sequence may skip.
    OptionalCall,
    Plain,
}

#[derive(Clone, Debug)]
pub struct Repeat {
    /// Where its positions are in [`Repeats::positions`].
    pub range: Range<u32>,
    pub len: u8,
    pub shape: Shape,
    /// Whether it is a prologue, whose body stores `x30` from another register.
    pub stashes_link: bool,
    /// Those of `x0` to `x15` that it reads or changes.
    named: u16,
    /// The compact unwind encoding of its body.
    pub encoding: u32,
}

impl Repeat {
    /// How the sequence at a position would enter its body, if it can gain by that.
    #[inline]
    pub fn link_at(&self, items: &[Item], position: u32) -> Option<Link> {
        let last = || &items[position as usize + usize::from(self.len) - 1];
        match self.shape {
            Shape::Tail => Some(Link::Jump),
            _ if self.stashes_link => {
                (self.len > 2 && (self.shape == Shape::Call || last().link_is_dead_after)).then_some(Link::Stashed)
            }
            Shape::Call => Some(Link::Call),
            _ if last().link_is_dead_after => Some(Link::Call),
            Shape::Plain if self.len > 3 && last().spare & !self.named != 0 => {
                Some(Link::Saved(Reg((last().spare & !self.named).ilog2() as u8)))
            }
            _ => None,
        }
    }

    /// The instructions that one site saves.
    pub fn gain(&self, link: Link) -> i64 {
        i64::from(self.len) - link.len() as i64
    }

    /// The instructions of its body.
    pub fn cost(&self) -> i64 {
        i64::from(self.len) + i64::from(matches!(self.shape, Shape::Plain | Shape::OptionalCall))
    }
}

#[derive(Default)]
pub struct Repeats {
    pub positions: Vec<u32>,
    pub list: Vec<Repeat>,
}

/// What the positions of a group have in common.
#[derive(Clone, Copy)]
struct Prefix {
    len: usize,
    /// The furthest instruction that its branches go to.
    reaches: usize,
    stores_link: bool,
    named: RegSet,
    last: Role,
}

impl Prefix {
    const EMPTY: Self = Self { len: 0, reaches: 0, stores_link: false, named: RegSet::NONE, last: Role::Inner };

    fn then(self, token: Token) -> Self {
        let (last, named) = (token.role(), token.named());
        Self {
            len: self.len + 1,
            reaches: if let Role::Skip(distance) = last { self.reaches.max(self.len + distance) } else { self.reaches },
            stores_link: self.stores_link || stores_link(token.word()),
            named: self.named | named,
            last,
        }
    }

    fn can_grow(self) -> bool {
        matches!(self.last, Role::Inner | Role::Skip(_)) && self.len < MAX_LEN && self.reaches <= MAX_LEN
    }

    fn shape(self) -> Option<Shape> {
        match self.last {
            _ if self.len < 2 || self.reaches > self.len => None,
            Role::Exit => (self.reaches < self.len).then_some(Shape::Tail),
            _ if self.named.contains(Reg::LR) => None,
            Role::Call if self.reaches == self.len => Some(Shape::OptionalCall),
            Role::Call => Some(Shape::Call),
            _ => Some(Shape::Plain),
        }
    }
}

/// The compact unwind encoding at an item.
type Encodings<'a> = &'a (dyn Fn(&Item) -> Option<u32> + Sync);

pub fn search(items: &[Item], encoding_at: Encodings) -> Repeats {
    let starts: Vec<_> = (0..items.len()).step_by(DEALT).collect();
    let hands: Vec<_> = starts.par_iter().map(|&start| Hand::deal(items, start)).collect();
    let parts = (0..PARTS).into_par_iter().map(|part| {
        let pairs = hands.iter().map(|hand| &hand.pairs[hand.ends[part]..hand.ends[part + 1]]).collect::<Vec<_>>();
        Search { items, encoding_at, found: Repeats::default(), keyed: Vec::new() }.run(pairs.concat())
    });
    let mut all = Repeats::default();
    for Repeats { positions, list } in parts.collect::<Vec<_>>() {
        let moved =
            |range: Range<u32>| range.start + all.positions.len() as u32..range.end + all.positions.len() as u32;
        all.list.extend(list.into_iter().map(|repeat| Repeat { range: moved(repeat.range), ..repeat }));
        all.positions.extend(positions);
    }
    all
}

/// The token that would make a sequence one longer than `len`.
#[inline]
fn next(items: &[Item], position: u32, len: usize) -> Token {
    let item = &items[position as usize + len];
    if len == 0 || usize::from(item.entered_from) <= len { item.token } else { Token::BARRIER }
}

/// Some of the positions at which a sequence may start, each after a hash of its first two tokens.
struct Hand {
    /// By part.
    pairs: Vec<(u32, u32)>,
    /// Zero, and then where each part ends.
    ends: Vec<usize>,
}

impl Hand {
    fn deal(items: &[Item], start: usize) -> Self {
        let (mut unsorted, mut count) = (vec![(0, 0); DEALT.min(items.len())], 0);
        for position in start as u32..(start + DEALT).min(items.len() - 1) as u32 {
            let [first, second] = [0, 1].map(|len| next(items, position, len));
            unsorted[count] = (first.hash_with(second), position);
            count += usize::from(first.leads_on() & (second != Token::BARRIER));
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

/// The search of one part.
struct Search<'a> {
    items: &'a [Item],
    encoding_at: Encodings<'a>,
    found: Repeats,
    /// The positions of the group in hand, each after its next token.
    keyed: Vec<(Token, u32)>,
}

impl Search<'_> {
    fn run(mut self, mut pairs: Vec<(u32, u32)>) -> Repeats {
        pairs.sort_unstable_by_key(|pair| pair.0);
        let mut pending = Vec::new();
        for group in pairs.chunk_by(|one, other| one.0 == other.0).filter(|group| group.len() > 1) {
            let (start, known) = (self.found.positions.len(), self.found.list.len());
            self.found.positions.extend(group.iter().map(|pair| pair.1));
            pending.push((start..start + group.len(), Prefix::EMPTY));
            while let Some((group, prefix)) = pending.pop() {
                // Then so does every part of it, and the search from that instruction finds more.
                if !self.all_follow_one_instruction(&self.found.positions[group.clone()]) {
                    self.extend(group, prefix, &mut pending);
                }
            }
            if self.found.list.len() == known {
                self.found.positions.truncate(start);
            }
        }
        self.found
    }

    /// Lengthens a group's sequence for as long as all of it agrees, and then splits it.
    fn extend(&mut self, group: Range<usize>, mut prefix: Prefix, parts: &mut Vec<(Range<usize>, Prefix)>) {
        let mut longest_plain = None;
        loop {
            match prefix.shape() {
                Some(Shape::Plain) => longest_plain = Some(prefix),
                Some(Shape::Tail) => self.add_tails(group.clone(), prefix),
                Some(_) => self.add(group.clone(), prefix, ARM64_FRAMELESS),
                None => {}
            }
            if !prefix.can_grow() {
                break;
            }
            let positions = self.found.positions[group.clone()].iter();
            self.keyed.clear();
            self.keyed.extend(positions.map(|&position| (next(self.items, position, prefix.len), position)));
            let token = self.keyed[0].0;
            if token == Token::BARRIER || self.keyed.iter().any(|keyed| keyed.0 != token) {
                self.split(group.start, prefix, parts);
                break;
            }
            prefix = prefix.then(token);
        }
        longest_plain.into_iter().for_each(|prefix| self.add(group.clone(), prefix, ARM64_FRAMELESS));
    }

    /// Divides the group in hand by its next token. `start` is its place among the positions.
    fn split(&mut self, mut start: usize, prefix: Prefix, parts: &mut Vec<(Range<usize>, Prefix)>) {
        self.keyed.sort_unstable_by_key(|keyed| keyed.0);
        self.found.positions[start..].iter_mut().zip(&self.keyed).for_each(|(position, keyed)| *position = keyed.1);
        for run in self.keyed.chunk_by(|one, other| one.0 == other.0) {
            if run.len() > 1 && run[0].0 != Token::BARRIER {
                parts.push((start..start + run.len(), prefix.then(run[0].0)));
            }
            start += run.len();
        }
    }

    /// Whether a longer sequence, starting one earlier, occurs just as often.
    fn all_follow_one_instruction(&self, group: &[u32]) -> bool {
        let before = |position: u32| {
            let token = self.items[position.checked_sub(1)? as usize].token;
            (self.items[position as usize].entered_from == 0).then_some(token)
        };
        before(group[0]).is_some_and(|first| {
            first.role() == Role::Inner
                && group.iter().all(|&position| before(position) == Some(first))
                && !first.named().contains(Reg::LR)
                && !stores_link(first.word())
        })
    }

    /// A tail is shared only by sites with one kind of frame, which its body then has too.
    fn add_tails(&mut self, group: Range<usize>, prefix: Prefix) {
        let (positions, mut start) = (&mut self.found.positions[group.clone()], group.start);
        let framed = positions.iter().map(|&position| ((self.encoding_at)(&self.items[position as usize]), position));
        let mut framed: Vec<_> = framed.collect();
        framed.sort_unstable_by_key(|framed| framed.0);
        positions.iter_mut().zip(&framed).for_each(|(position, framed)| *position = framed.1);
        for part in framed.chunk_by(|one, other| one.0 == other.0) {
            part[0].0.into_iter().for_each(|encoding| self.add(start..start + part.len(), prefix, encoding));
            start += part.len();
        }
    }

    fn add(&mut self, group: Range<usize>, prefix: Prefix, encoding: u32) {
        let Some(shape) = prefix.shape() else { return };
        let (range, named) = (group.start as u32..group.end as u32, prefix.named.bits() as u16);
        let repeat = Repeat {
            range,
            len: prefix.len as u8,
            shape,
            stashes_link: prefix.stores_link && shape != Shape::Tail,
            named,
            encoding,
        };
        if repeat.gain(Link::Call) * group.len() as i64 > repeat.cost() {
            self.found.list.push(repeat);
        }
    }
}
