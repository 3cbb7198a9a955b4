//! Finds every sequence that repeats often enough to pay.
//!
//! This is a radix sort of the string's suffixes that stops where a sequence has to. Positions
//! that agree so far form a range of one array, and each longer sequence is a part of that range,
//! so a repeat is described by a range and a length, however often it occurs.

use std::ops::Range;

use rayon::prelude::*;

use super::items::{Item, MAX_LEN, Role, Token};
use crate::arm64::{Reg, RegSet};
use crate::read::runtime::encoding::ARM64_FRAMELESS;
use crate::shrink::code::Link;

/// Groups smaller than this are not worth handing to another thread.
const PARALLEL_GROUP: usize = 1 << 12;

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
        i64::from(self.len) - if matches!(link, Link::Saved(_)) { 3 } else { 1 }
    }

    /// The instructions of its body.
    pub fn cost(&self) -> i64 {
        i64::from(self.len) + i64::from(matches!(self.shape, Shape::Plain | Shape::OptionalCall))
    }
}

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
    needs_tail: bool,
    named: RegSet,
    last: Role,
}

impl Prefix {
    const EMPTY: Self = Self { len: 0, reaches: 0, needs_tail: false, named: RegSet::NONE, last: Role::Inner };

    fn then(self, token: Token) -> Self {
        let last = token.role();
        Self {
            len: self.len + 1,
            reaches: if let Role::Skip(distance) = last { self.reaches.max(self.len + distance) } else { self.reaches },
            needs_tail: self.needs_tail || token.needs_tail(),
            named: self.named | token.registers(),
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
            _ if self.needs_tail => None,
            Role::Call if self.reaches == self.len => Some(Shape::OptionalCall),
            Role::Call => Some(Shape::Call),
            _ => Some(Shape::Plain),
        }
    }
}

/// The search of one string.
pub struct Search<'a> {
    pub items: &'a [Item],
    /// The compact unwind encoding at an item.
    pub encoding_at: &'a (dyn Fn(&Item) -> Option<u32> + Sync),
}

impl Search<'_> {
    pub fn run(&self) -> Repeats {
        let starts_one = |&position: &u32| {
            let [first, second] = [0, 1].map(|index| self.next(position, index));
            first != Token::BARRIER && matches!(first.role(), Role::Inner | Role::Skip(_)) && second != Token::BARRIER
        };
        let count = self.items.len().saturating_sub(1) as u32;
        let mut positions: Vec<_> = (0..count).into_par_iter().filter(starts_one).collect();
        let list = self.split(&mut positions, 0, Prefix::EMPTY);
        Repeats { positions, list }
    }

    /// The token that would make the sequence at a position one longer than `len`.
    #[inline]
    fn next(&self, position: u32, len: usize) -> Token {
        let item = &self.items[position as usize + len];
        if len == 0 || usize::from(item.entered_from) <= len { item.token } else { Token::BARRIER }
    }

    /// Divides a group by its next token, and searches each part. `start` is its place in the array.
    fn split(&self, group: &mut [u32], start: u32, prefix: Prefix) -> Vec<Repeat> {
        let in_parallel = group.len() >= PARALLEL_GROUP;
        let key = |&position: &u32| (self.next(position, prefix.len), position);
        let mut keyed: Vec<_> =
            if in_parallel { group.par_iter().map(key).collect() } else { group.iter().map(key).collect() };
        if in_parallel {
            keyed.par_sort_unstable()
        } else {
            keyed.sort_unstable()
        }
        group.iter_mut().zip(&keyed).for_each(|(position, keyed)| *position = keyed.1);

        let (mut parts, mut rest, mut start) = (Vec::new(), group, start);
        for run in keyed.chunk_by(|one, other| one.0 == other.0) {
            let part = rest.split_off_mut(..run.len()).expect("the runs cover the group");
            if run.len() > 1 && run[0].0 != Token::BARRIER {
                parts.push((part, start, prefix.then(run[0].0)));
            }
            start += run.len() as u32;
        }
        drop(keyed);
        let search = |(part, start, prefix): (&mut [u32], u32, Prefix)| self.extend(part, start, prefix);
        if in_parallel {
            parts.into_par_iter().flat_map_iter(search).collect()
        } else {
            parts.into_iter().flat_map(search).collect()
        }
    }

    /// Lengthens a group's sequence for as long as all of it agrees, and then splits it.
    fn extend(&self, group: &mut [u32], start: u32, mut prefix: Prefix) -> Vec<Repeat> {
        let (mut found, mut longest_plain) = (Vec::new(), None);
        let is_leftmost = !self.all_follow_one_instruction(group);
        loop {
            match prefix.shape() {
                Some(Shape::Plain) => longest_plain = Some(prefix),
                Some(Shape::Tail) => self.tails(group, start, prefix, &mut found),
                Some(_) => found.extend(self.repeat(group, start, prefix, ARM64_FRAMELESS)),
                None => {}
            }
            let token = if prefix.can_grow() { self.next(group[0], prefix.len) } else { Token::BARRIER };
            if token == Token::BARRIER || group.iter().any(|&position| self.next(position, prefix.len) != token) {
                break;
            }
            prefix = prefix.then(token);
        }
        found.extend(longest_plain.and_then(|prefix| self.repeat(group, start, prefix, ARM64_FRAMELESS)));
        if !is_leftmost {
            found.clear();
        }
        if prefix.can_grow() {
            found.extend(self.split(group, start, prefix));
        }
        found
    }

    /// Whether a longer sequence, starting one earlier, occurs just as often.
    fn all_follow_one_instruction(&self, group: &[u32]) -> bool {
        let before = |position: u32| {
            let token = self.items[position.checked_sub(1)? as usize].token;
            (token != Token::BARRIER && self.items[position as usize].entered_from == 0).then_some(token)
        };
        let Some(first) = before(group[0]).filter(|token| token.role() == Role::Inner && !token.needs_tail()) else {
            return false;
        };
        group.iter().all(|&position| before(position) == Some(first))
    }

    /// A tail is shared only by sites with one kind of frame, which its body then has too.
    fn tails(&self, group: &mut [u32], mut start: u32, prefix: Prefix, found: &mut Vec<Repeat>) {
        let encoding = |position: &u32| (self.encoding_at)(&self.items[*position as usize]);
        group.sort_by_cached_key(encoding);
        for part in group.chunk_by(|one, other| encoding(one) == encoding(other)) {
            found.extend(encoding(&part[0]).and_then(|encoding| self.repeat(part, start, prefix, encoding)));
            start += part.len() as u32;
        }
    }

    fn repeat(&self, group: &[u32], start: u32, prefix: Prefix, encoding: u32) -> Option<Repeat> {
        let (range, named) = (start..start + group.len() as u32, prefix.named.bits() as u16);
        let repeat = Repeat { range, len: prefix.len as u8, shape: prefix.shape()?, named, encoding };
        (repeat.gain(Link::Call) * group.len() as i64 > repeat.cost()).then_some(repeat)
    }
}
