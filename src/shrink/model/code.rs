//! A code section as a list of operations, each at its old address.
//!
//! Most words are plain, and most passes care about few of the rest. So the words stay where they
//! are, with one bit for each kind that a pass may look for, and only what changes is stored.

use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::{Family, Flow, RET, TopBytes, is_udf, is_unallocated};
use crate::graph::Graph;
use crate::read::{Section, test_block};
use crate::shrink::model::jump_table::JumpTable;
use crate::shrink::model::op::Op;

/// What is known of 64 words, one bit for each.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    /// `b` and `bl`.
    pub jumps: u64,
    pub conditionals: u64,
    /// `adr`, `adrp` and literal loads.
    pub addresses: u64,
    /// The other words of the branch and system group but for `ret`, and words that are no instruction.
    pub oddities: u64,
    /// The words that are deleted, or that have moved to an outlined body.
    gone: u64,
    /// The words that now run in an outlined body.
    outlined: u64,
    /// The words that have an entry in [`Code::replacements`].
    replaced: u64,
    /// The replaced words that take more than four bytes.
    grown: u64,
    /// How many replacements come before these words.
    rank: usize,
}

impl Marks {
    fn of(words: &[[u8; 4]]) -> Self {
        let bytes = TopBytes::of(words);
        let (jumps, conditionals) = (bytes.matching(Family::JUMP_OR_CALL), bytes.matching(Family::CONDITIONAL));
        let odd = |word| Flow::in_branch_group(word) & (word != RET) | is_unallocated(word) | is_udf(word);
        Self {
            jumps,
            conditionals,
            addresses: bytes.matching(Family::PC_RELATIVE),
            oddities: test_block(words, odd) & !jumps & !conditionals,
            ..Self::default()
        }
    }

    /// The operations that may build or load from an address.
    #[inline]
    pub fn builders(&self) -> u64 {
        (self.addresses | self.replaced) & !self.gone
    }

    /// The operations that may refer out of a function that is not rigid.
    #[inline]
    pub fn references(&self) -> u64 {
        self.builders() | self.jumps & !self.gone
    }

    /// The words that do not take just their own four bytes any more.
    #[inline]
    pub fn resized(&self) -> u64 {
        self.gone | self.grown | self.outlined
    }

    /// The operations that may be direct branches or calls.
    #[inline]
    pub fn branches(&self) -> u64 {
        (self.jumps | self.conditionals) & !self.gone
    }
}

pub struct Code<'a> {
    start: Addr,
    words: &'a [[u8; 4]],
    marks: Vec<Marks>,
    /// The operations of the words that are marked `replaced`, ascending by address.
    replacements: Vec<Op>,
}

impl<'a> Code<'a> {
    pub fn new(section: &Section<'a>) -> Self {
        let words = section.data.as_chunks().0;
        let marks = words.par_chunks(64).with_min_len(1 << 10).map(Marks::of).collect();
        Self { start: section.addr, words, marks, replacements: Vec::new() }
    }

    pub fn range(&self) -> Range<Addr> {
        self.start..self.addr(self.words.len())
    }

    #[inline]
    fn index(&self, at: Addr) -> usize {
        (at - self.start) as usize / 4
    }

    #[inline]
    fn addr(&self, index: usize) -> Addr {
        self.start + 4 * index as u64
    }

    /// The index of a word's [`Marks`], and the word's bit in them.
    #[inline]
    fn bit(&self, at: Addr) -> (usize, u64) {
        (self.index(at) / 64, 1 << (self.index(at) % 64))
    }

    #[inline]
    fn bits(&self, range: &Range<Addr>) -> impl Iterator<Item = (usize, u64)> + use<> {
        bits_of(self.index(range.start)..self.index(range.end))
    }

    /// The word that the input has.
    #[inline]
    pub fn word(&self, at: Addr) -> u32 {
        u32::from_le_bytes(self.words[self.index(at)])
    }

    /// The words that the input has.
    #[inline]
    pub fn words(&self, range: &Range<Addr>) -> &'a [[u8; 4]] {
        &self.words[self.index(range.start)..self.index(range.end)]
    }

    /// The control-flow graph that a function has in the input, with edges to the cases of `tables`.
    #[inline]
    pub fn graph(&self, function: &Range<Addr>, tables: &[JumpTable]) -> Graph<'a> {
        let mut graph = Graph::new(self.words, self.index(function.start)..self.index(function.end), function.start);
        tables.iter().for_each(|table| graph.add_cases(table.dispatch.branch, &table.targets));
        graph
    }

    #[inline(always)]
    pub fn op(&self, at: Addr) -> Op {
        let (block, bit) = self.bit(at);
        let marks = &self.marks[block];
        if (marks.gone | marks.replaced) & bit == 0 {
            Op::decode(self.word(at), at)
        } else if marks.gone & bit != 0 {
            Op::Gone
        } else {
            self.replacements[marks.rank + (marks.replaced & (bit - 1)).count_ones() as usize]
        }
    }

    /// The addresses of the words in a range whose bits `choose` selects, ascending.
    #[inline]
    pub fn marked(&self, range: &Range<Addr>, choose: impl Fn(&Marks) -> u64) -> impl Iterator<Item = Addr> {
        let (mut blocks, mut first, mut rest) = (self.bits(range), 0, 0u64);
        std::iter::from_fn(move || {
            while rest == 0 {
                let (block, bits) = blocks.next()?;
                (first, rest) = (64 * block, choose(&self.marks[block]) & bits);
            }
            let index = first + rest.trailing_zeros() as usize;
            rest &= rest - 1;
            Some(self.addr(index))
        })
    }

    /// As [`Self::marked`], with their operations.
    #[inline]
    pub fn marked_ops(&self, range: &Range<Addr>, choose: impl Fn(&Marks) -> u64) -> impl Iterator<Item = (Addr, Op)> {
        self.marked(range, choose).map(|at| (at, self.op(at)))
    }

    /// The addresses of the operations of a range that are not gone.
    #[inline]
    pub fn remaining(&self, range: &Range<Addr>) -> impl Iterator<Item = Addr> {
        self.marked(range, |marks| !marks.gone)
    }

    /// The operations of a range that are not gone.
    #[inline]
    pub fn ops(&self, range: &Range<Addr>) -> impl Iterator<Item = (Addr, Op)> {
        self.remaining(range).map(|at| (at, self.op(at)))
    }

    /// How many operations of a range are not gone.
    pub fn count(&self, range: &Range<Addr>) -> usize {
        self.bits(range).map(|(block, bits)| (bits & !self.marks[block].gone).count_ones() as usize).sum()
    }

    /// Each run of words that is gone and each word that has grown, with the bytes that it takes now.
    #[inline]
    pub fn resized(&self, range: &Range<Addr>) -> impl Iterator<Item = (Range<Addr>, u64)> {
        let mut rest = range.clone();
        std::iter::from_fn(move || {
            let first = self.marked(&rest, |marks| marks.gone | marks.grown).next()?;
            let stays = self.remaining(&(first..rest.end)).next().unwrap_or(rest.end);
            rest.start = stays.max(first + 4);
            Some((first..rest.start, if stays == first { self.op(first).size() } else { 0 }))
        })
    }

    /// The bytes that a range takes now.
    pub fn size(&self, range: &Range<Addr>) -> u64 {
        let growth = self.marked_ops(range, |marks| marks.grown & !marks.gone).map(|(_, op)| op.size() - 4);
        4 * self.count(range) as u64 + growth.sum::<u64>()
    }

    #[inline]
    pub fn delete(&mut self, range: &Range<Addr>) {
        self.bits(range).for_each(|(block, bits)| self.marks[block].gone |= bits);
    }

    /// Deletes what is left of a range, since a body now holds it.
    #[inline]
    pub fn move_to_body(&mut self, range: &Range<Addr>) {
        self.bits(range).for_each(|(block, bits)| self.marks[block].outlined |= bits & !self.marks[block].gone);
        self.delete(range);
    }

    #[inline]
    pub fn is_outlined(&self, at: Addr) -> bool {
        let (block, bit) = self.bit(at);
        self.marks[block].outlined & bit != 0
    }

    /// Replaces operations. Of several changes to one word, the last counts.
    ///
    /// One call goes over the whole section, so a pass gathers its changes first.
    pub fn replace(&mut self, mut changes: Vec<(Addr, Op)>) {
        if changes.is_empty() {
            return;
        }
        changes.sort_by_key(|change| change.0);
        let (old, mut copied) = (&self.replacements, 0);
        let mut merged = Vec::with_capacity(old.len() + changes.len());
        for &(at, op) in changes.chunk_by(|one, other| one.0 == other.0).filter_map(<[_]>::last) {
            let (block, bit) = self.bit(at);
            let marks = &self.marks[block];
            let rank = marks.rank + (marks.replaced & (bit - 1)).count_ones() as usize;
            merged.extend_from_slice(&old[copied..rank]);
            merged.push(op);
            copied = rank + usize::from(marks.replaced & bit != 0);
        }
        merged.extend_from_slice(&old[copied..]);
        self.replacements = merged;
        for (at, op) in changes {
            let (block, bit) = self.bit(at);
            let marks = &mut self.marks[block];
            marks.replaced |= bit;
            marks.gone = marks.gone & !bit | if op == Op::Gone { bit } else { 0 };
            marks.grown = marks.grown & !bit | if op.size() > 4 { bit } else { 0 };
        }
        let mut rank = 0;
        for marks in &mut self.marks {
            marks.rank = rank;
            rank += marks.replaced.count_ones() as usize;
        }
    }
}

/// The blocks of 64 bits that cover a range, each with the bits that lie in it.
#[inline]
pub fn bits_of(Range { start, end }: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (start / 64..end.div_ceil(64)).map(move |block| {
        let (before, after) = (start.saturating_sub(64 * block), (64 * block + 64).saturating_sub(end));
        (block, u64::MAX << before & u64::MAX >> after)
    })
}

/// The address of each word in a range.
#[inline]
pub fn addresses(range: &Range<Addr>) -> impl DoubleEndedIterator<Item = Addr> + use<> {
    let start = range.start;
    (0..(range.end - start) as u64 / 4).map(move |index| start + 4 * index)
}

/// The items of a list, sorted by address, that lie in a range.
pub fn within<'a, T>(items: &'a [T], range: &Range<Addr>, place: impl Fn(&T) -> Addr) -> &'a [T] {
    let rest = &items[items.partition_point(|item| place(item) < range.start)..];
    &rest[..rest.iter().take_while(|item| place(item) < range.end).count()]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arm64::Reg;

    #[test]
    fn edits_agree_with_a_plain_list() {
        let (mut random, words) = (fastrand::Rng::with_seed(3), [RET.to_le_bytes(); 200]);
        let marks = words.chunks(64).map(Marks::of).collect();
        let mut code = Code { start: Addr(0), words: &words, marks, replacements: Vec::new() };
        let mut list = [Op::Plain(RET); 200];
        let addr = |index: usize| Addr(4 * index as u64);
        for _ in 0..300 {
            let start = random.usize(..200);
            let end = random.usize(start..=200.min(start + 9));
            code.delete(&(addr(start)..addr(end)));
            list[start..end].fill(Op::Gone);
            let choices = [Op::Gone, Op::Plain(random.u32(..)), Op::Far { rd: Reg(1), target: addr(start) }];
            let changes: Vec<_> = (0..8).map(|_| (random.usize(..200), choices[random.usize(..3)])).collect();
            changes.iter().for_each(|&(index, op)| list[index] = op);
            code.replace(changes.into_iter().map(|(index, op)| (addr(index), op)).collect());

            let end = random.usize(start..=200);
            let (range, size) = (addr(start)..addr(end), list[start..end].iter().map(|op| op.size()).sum::<u64>());
            let left = (start..end).map(|index| (addr(index), list[index])).filter(|(_, op)| *op != Op::Gone);
            assert!(code.ops(&range).eq(left));
            let change = code.resized(&range).map(|(old, size)| size as i64 - (old.end - old.start)).sum::<i64>();
            assert_eq!([code.size(&range), (range.end - range.start + change) as u64], [size; 2]);
        }
    }
}
