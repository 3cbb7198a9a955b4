//! Data that assembly keeps among its instructions, in an image whose objects are not at hand.
//!
//! Such data has no mark, and some of its words read as branches or as `adrp`s. Retargeting such a word would damage
//! the data, and not retargeting a real instruction would break the code. So in each function that does not look
//! compiled, every word is put in one of three classes:
//!
//! | Class | Evidence |
//! |---|---|
//! | Data | It is no instruction, it refers outside the image, or control would run from it into such a word |
//! | Code | Control links it to the start of a function with unwind data, or to a word rare in data, like `ret` |
//! | Doubtful | Neither |
//!
//! A doubtful word stays as it is and keeps its distance to what it may refer to, which is right for data and code
//! alike. Where that cannot be arranged, the image is refused.

use std::ops::Range;

use rayon::prelude::*;

use super::code::is_stubs;
use super::runtime::{UnwindInfo, encoding};
use super::{Code, Image, Pos, data_in_code};
use crate::addr::Addr;
use crate::arm64::{
    Flow, Insn, NOP, is_adrp, is_instruction, is_padding, is_table_entry, is_udf, is_unallocated, is_vector_extension,
    pc_relative, stores_link,
};
use crate::error::{Result, bail};

/// How many words on each side of an apparent reference are examined to tell whether it lies among instructions.
const NEIGHBOURS: usize = 6;

/// A function of up to this many bytes may be a slot in a table of trampolines. A larger one may be a slot only if its
/// size is a power of two.
const MAX_SLOT: i64 = 256;

/// What may be data among an image's instructions. Each list ascends.
#[derive(Default)]
pub struct UnmarkedData {
    /// The functions that do not look compiled.
    pub functions: Vec<Range<Addr>>,
    /// The words of those functions that are data or doubtful.
    pub words: Vec<Addr>,
    /// Pairs of addresses in different functions that have to keep their distance.
    pub spans: Vec<Range<Addr>>,
}

impl UnmarkedData {
    /// No file of assembly is taken to hold more code than this.
    pub const NEAR: i64 = 1 << 16;

    pub fn find(image: &Image<'_>, code: &Code<'_>) -> Result<Self> {
        let surroundings = Surroundings { image, code };
        let mut odd: Vec<_> =
            code.pieces().into_par_iter().flat_map_iter(|piece| surroundings.odd_functions(piece)).collect();
        odd.sort_unstable_by_key(|function| function.start);
        odd.dedup();
        odd.retain(|function| !image.section_at(code.addr_of(function.start)).is_some_and(is_stubs));
        let mut found = Self::default();
        if odd.is_empty() {
            return Ok(found);
        }
        let (unwind, mut marked) = (UnwindInfo::parse(image)?, data_in_code(image)?);
        marked.sort_by_key(|entry| entry.range.start);
        let is_marked = |at: Addr| {
            marked[..marked.partition_point(|entry| entry.range.start <= at)]
                .last()
                .is_some_and(|entry| at < entry.range.end)
        };
        for whole in odd {
            let (range, positions) = (code.addresses(whole.clone()), surroundings.without_padding(whole));
            let encoding = unwind.entry_at(range.start).map_or(0, |entry| entry.encoding);
            let function = Function::new(surroundings, positions, encoding, is_marked);
            let known = found.words.len();
            function.add_to(&mut found)?;
            // Data at the end of a function may go on under the next label, or be a prefix of the next function, so it
            // keeps its distance to that function. A compiler's jump table does neither.
            let is_table = |&at: &Addr| image.word_at(at).is_some_and(is_table_entry);
            let is_compiled = found.words[known..].iter().all(is_table) && !surroundings.starts_with_data(range.end);
            let last = found.words[known..]
                .last()
                .filter(|&&last| !is_compiled && last + 4 == code.addr_of(function.positions.end));
            found
                .spans
                .extend(last.filter(|_| image.sections[0].range().contains(&range.end)).map(|&last| last..range.end));
            found.functions.push(range);
        }
        found.spans.sort_unstable_by_key(|span| span.start);
        Ok(found)
    }

    /// Whether an address lies in a function that does not look compiled.
    pub fn is_in_assembly(&self, at: Addr) -> bool {
        self.functions[..self.functions.partition_point(|one| one.start <= at)].last().is_some_and(|one| at < one.end)
    }

    /// Whether a function with no unwind data may be assembly, which can count on the distances to its neighbours.
    /// Compilers may omit unwind data too, so the function must also lie near assembly or look like a slot of a table.
    pub fn may_be_assembly(&self, image: &Image<'_>, function: Range<Addr>) -> bool {
        let later = &self.functions
            [self.functions.partition_point(|assembly| assembly.end + Self::NEAR as u64 <= function.start)..];
        let size = function.end - function.start;
        let words = image.bytes_from(function.start).and_then(|bytes| bytes.get(..size as usize)).unwrap_or_default();
        let has_frame = || words.as_chunks().0.iter().any(|&word| stores_link(u32::from_le_bytes(word)));
        later.first().is_some_and(|assembly| assembly.start - function.end < Self::NEAR)
            || (size <= MAX_SLOT || size.count_ones() == 1) && !has_frame()
    }

    pub fn is_data(&self, at: Addr) -> bool {
        self.words.binary_search(&Addr(at.0 & !3)).is_ok()
    }
}

#[derive(Clone, Copy)]
struct Surroundings<'a> {
    image: &'a Image<'a>,
    code: &'a Code<'a>,
}

impl Surroundings<'_> {
    fn without_padding(self, function: Range<Pos>) -> Range<Pos> {
        let last = function.clone().rfind(|&pos| !is_padding(self.code.word(pos)));
        function.start..last.map_or(function.start, |last| last + 1)
    }

    /// What the word at `pos` would refer to, were it an instruction.
    fn target(self, pos: Pos) -> Option<Addr> {
        let (word, at) = (self.code.word(pos), self.code.addr_of(pos));
        match Insn::decode(word, at) {
            Insn::Adrp { page, .. } => Some(page),
            _ => pc_relative(word).map(|field| at.offset(field.decode(word.into()))),
        }
    }

    /// Whether `at` is the start of a function, or lies in a code section other than `__text`, as stubs do.
    fn is_entry(self, at: Addr) -> bool {
        match self.image.sections[0].range().contains(&at) {
            true => self.code.pos_of(at).is_some_and(|pos| self.code.is_bound(pos)),
            false => self.image.section_at(at).is_some_and(|section| section.is_code()),
        }
    }

    /// The functions of `piece` that do not look compiled, and any others that `piece` may load a constant from.
    fn odd_functions(self, piece: Range<Pos>) -> Vec<Range<Pos>> {
        let code = self.code;
        let own = (code.function_of(piece.start)..=code.function_of(piece.end - 1)).map(|number| code.function(number));
        let mut odd: Vec<_> = own.filter(|function| !self.looks_compiled(function.clone())).collect();
        code.for_each(
            piece,
            |word| Insn::refers_by_pc(word) & !is_adrp(word),
            |pos, word| {
                let Some(to) = self.target(pos).and_then(|target| code.pos_of(target)) else { return };
                let function = code.function_around(to);
                odd.extend(
                    (Insn::is_literal(word) || to != function.start && !function.contains(&pos)).then_some(function),
                );
            },
        );
        odd
    }

    /// Whether the function holds only the base instruction set, and ends as a compiler ends a function.
    fn looks_compiled(self, function: Range<Pos>) -> bool {
        let function = self.without_padding(function);
        let Some(last) = function.clone().last() else { return true };
        let words = self.code.words(function.clone()).iter().map(|&word| u32::from_le_bytes(word));
        let has_other = words.fold(false, |any, word| any | is_unallocated(word) | is_udf(word));
        let is_own = |at: Addr| self.code.pos_of(at).is_some_and(|pos| function.contains(&pos));
        !has_other
            && match Flow::of(self.code.word(last)) {
                Flow::Return | Flow::JumpTo(_) | Flow::CallTo(_) | Flow::Trap => true,
                Flow::Jump(_) | Flow::Call(_) => self.target(last).is_some_and(|to| is_own(to) || self.is_entry(to)),
                Flow::Next | Flow::Branch(_) | Flow::Unknown => false,
            }
    }

    /// Whether the word at `pos` could be an instruction, whatever its neighbours are.
    fn may_be_instruction(self, pos: Pos) -> bool {
        let word = self.code.word(pos);
        let end = self.image.segments.last().map_or(Addr(0), |last| last.range().end);
        let reaches_something = self.target(pos).is_none_or(|target| match Flow::in_branch_group(word) {
            true => self.image.section_at(target).is_some_and(|section| section.is_code()),
            false => (self.image.base()..=end).contains(&target),
        });
        reaches_something && !is_udf(word) && (is_vector_extension(word) || is_instruction(word))
    }

    fn starts_with_data(self, function: Addr) -> bool {
        self.code.pos_of(function).is_some_and(|pos| !self.may_be_instruction(pos))
    }

    /// Whether the word at `pos` is strong evidence of code: fewer than one in ten million random words would pass.
    fn is_telling(self, pos: Pos) -> bool {
        let word = self.code.word(pos);
        match Insn::decode(word, Addr(0)) {
            Insn::Adrp { rd, .. } if pos + 1 < self.code.end() => {
                matches!(Insn::decode(self.code.word(pos + 1), Addr(0)), Insn::Add { rn, .. } if rn == rd)
            }
            _ => stores_link(word) || matches!(Flow::of(word), Flow::Return | Flow::JumpTo(_) | Flow::CallTo(_)),
        }
    }
}

/// What is known of each word of one function.
struct Function<'a> {
    around: Surroundings<'a>,
    positions: Range<Pos>,
    is_no_instruction: Vec<bool>,
    is_data: Vec<bool>,
    is_code: Vec<bool>,
}

impl<'a> Function<'a> {
    /// Classifies each word. `encoding` is the function's compact unwind encoding, or zero.
    fn new(around: Surroundings<'a>, positions: Range<Pos>, encoding: u32, is_marked: impl Fn(Addr) -> bool) -> Self {
        let (code, start) = (around.code, positions.start);
        let is_no_instruction: Vec<_> =
            positions.clone().map(|pos| is_marked(code.addr_of(pos)) || !around.may_be_instruction(pos)).collect();
        // Control surely takes the `certain` edges. A call may never return, so data may follow it.
        let (mut certain, mut returns) = (Vec::new(), Vec::new());
        for pos in positions.clone().filter(|pos| !is_no_instruction[pos - start]) {
            let flow = Flow::of(code.word(pos));
            let edge = |to: Pos| positions.contains(&to).then(|| (pos - start, to - start));
            match flow {
                Flow::Call(_) | Flow::CallTo(_) => returns.extend(edge(pos + 1)),
                _ => certain.extend(edge(pos + 1).filter(|_| flow.falls_through())),
            }
            if let Flow::Jump(distance) | Flow::Branch(distance) = flow {
                certain.extend(code.target(pos, distance).and_then(edge));
            }
        }
        let reversed = |edges: &[(usize, usize)]| edges.iter().map(|&(from, to)| (to, from)).collect::<Vec<_>>();
        let mut is_data = is_no_instruction.clone();
        spread(&mut is_data, reversed(&certain));

        let mut runs_off_end = vec![false; positions.len()];
        if let Some(last) = runs_off_end.last_mut() {
            *last = matches!(Flow::of(code.word(positions.end - 1)), Flow::Next | Flow::Branch(_));
        }
        spread(&mut runs_off_end, reversed(&certain));
        returns.retain(|&(_, to)| !runs_off_end[to]);

        // No edge leads to the cases of a switch or to a landing pad, so any block may be one.
        let has_pads = encoding & encoding::HAS_LSDA != 0 || encoding & encoding::MODE_MASK == encoding::ARM64_DWARF;
        let has_switch = positions.clone().any(|pos| matches!(Flow::of(code.word(pos)), Flow::JumpTo(_)));
        let may_be_entered = |index: usize| encoding != 0 && (has_pads || has_switch) && !runs_off_end[index];
        let is_sure = |index: usize| !is_data[index] && (may_be_entered(index) || around.is_telling(start + index));
        let mut is_code: Vec<_> = (0..positions.len()).map(is_sure).collect();
        let mut edges = [&certain[..], &returns[..]].concat();
        edges.retain(|&(from, to)| !is_data[from] && !is_data[to]);
        spread(&mut is_code, reversed(&edges));
        // A function with unwind data starts with an instruction, even if it may run into a `udf`.
        if encoding != 0 && is_no_instruction.first() == Some(&false) {
            is_code[0] = true;
            edges.extend(certain.into_iter().filter(|&(_, to)| !is_no_instruction[to]));
        }
        spread(&mut is_code, edges);
        Self { around, positions, is_no_instruction, is_data, is_code }
    }

    fn add_to(&self, found: &mut UnmarkedData) -> Result<()> {
        let Surroundings { image, code } = self.around;
        let (own, text) = (code.addresses(code.function_around(self.positions.start)), image.sections[0].range());
        for (index, pos) in self.positions.clone().enumerate() {
            let (at, word, is_code) = (code.addr_of(pos), code.word(pos), self.is_code[index]);
            found.words.extend((!is_code).then_some(at));
            let Some(target) = self.around.target(pos).filter(|_| !self.is_no_instruction[index]) else { continue };
            let is_page = matches!(Insn::decode(word, at), Insn::Adrp { .. });
            if own.contains(&target) && !is_page {
                continue;
            }
            let may_run = is_code || !self.is_data[index];
            let is_far = is_page || Flow::is_jump_or_call(word) && self.around.is_entry(target);
            // Keeping a distance pins all the code that it spans. That is never done for an `adrp`. For a `b` or `bl`
            // to an entry, it is done only if the word may be data and the entry is near.
            let is_worth_it = !is_far || !is_code && !is_page && (target - at).abs() < UnmarkedData::NEAR;
            let can_keep_distance = is_worth_it && text.contains(&at) && text.contains(&target);
            if can_keep_distance {
                found.spans.extend((may_run || is_far).then(|| at.min(target)..at.max(target)));
                continue;
            }
            // In assembly only `adrp`, `b` and `bl` can refer out of their section. But a linker's hint pass writes an
            // `adr` or a literal load beside a `nop`, and `shrink` writes them too.
            let is_beside_nop = || {
                [pos.saturating_sub(1), pos + 1]
                    .iter()
                    .any(|&near| self.positions.contains(&near) && code.word(near) == NOP)
            };
            let may_be_real = match is_far {
                true => may_run || self.lies_among_instructions(index),
                false => {
                    may_run && Insn::refers_by_pc(word) && (is_beside_nop() || self.invalid_words_near(index) <= 1)
                }
            };
            if !is_code && may_be_real {
                bail!(
                    Refused(NeedsObjects),
                    "the word at {at} may be data, or may refer to {target}; give --map or --relocs"
                );
            }
        }
        Ok(())
    }

    /// Whether at most one word near `index` is no instruction. One is allowed so that code with an instruction that is
    /// newer than the decoder does not pass for data.
    fn lies_among_instructions(&self, index: usize) -> bool {
        let near = self.near(index);
        self.invalid_words_near(index) <= 1 && (near.len() > NEIGHBOURS || self.is_code[near].contains(&true))
    }

    fn invalid_words_near(&self, index: usize) -> usize {
        self.is_no_instruction[self.near(index)].iter().filter(|&&is_invalid| is_invalid).count()
    }

    fn near(&self, index: usize) -> Range<usize> {
        index.saturating_sub(NEIGHBOURS)..(index + NEIGHBOURS + 1).min(self.positions.len())
    }
}

/// Sets each flag that `edges`, as (from, to), lead to from one that is set.
fn spread(flags: &mut [bool], mut edges: Vec<(usize, usize)>) {
    edges.sort_unstable();
    let mut pending: Vec<_> = (0..flags.len()).filter(|&index| flags[index]).collect();
    while let Some(from) = pending.pop() {
        let own = edges[edges.partition_point(|edge| edge.0 < from)..].iter().take_while(|edge| edge.0 == from);
        pending.extend(own.map(|edge| edge.1).filter(|&to| !std::mem::replace(&mut flags[to], true)));
    }
}
