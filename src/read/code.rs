//! An image's instructions, divided into functions.

use std::ops::Range;

use goblin::mach::constants::S_SYMBOL_STUBS;

use super::word_scan::Wanted;
use super::{Image, Section, function_starts};
use crate::addr::Addr;
use crate::error::{Result, bail};

/// The position of an instruction: its offset in the slice, divided by four.
pub type Pos = usize;

/// The code sections of an image. By default the linker's stubs are left out, and so count as code outside it.
pub struct Code<'a> {
    words: &'a [[u8; 4]],
    /// The positions and the start address of each section, ascending and disjoint.
    sections: Vec<(Range<Pos>, Addr)>,
    /// The largest section, in which nearly every branch starts and lands.
    main: (Range<Pos>, Addr),
    /// Every function start and both ends of every section, ascending. Function `i` runs from bound `i` to
    /// bound `i + 1`. A gap between two sections gets a number too, but holds no code.
    bounds: Vec<u32>,
    /// For each block of 64 positions: how many bounds come before the block, and a bit for each bound in it.
    ranks: Vec<(u32, u64)>,
}

pub(super) fn is_stubs(section: &Section<'_>) -> bool {
    section.kind() == S_SYMBOL_STUBS || matches!(section.name, b"__stub_helper" | b"__objc_stubs")
}

impl<'a> Code<'a> {
    pub fn new(image: &Image<'a>) -> Result<Self> {
        Self::of_sections(image, |section| !is_stubs(section), &[])
    }

    /// As [`Code::new`], but the stubs count as code. The verifier needs that to check a tool that rewrites
    /// them, as ld64 does.
    pub fn with_stubs(image: &Image<'a>) -> Result<Self> {
        Self::with_stubs_and_cuts(image, &[])
    }

    /// As [`Code::with_stubs`], with a function also starting at each of `cuts`.
    pub fn with_stubs_and_cuts(image: &Image<'a>, cuts: &[Addr]) -> Result<Self> {
        Self::of_sections(image, |_| true, cuts)
    }

    fn of_sections(image: &Image<'a>, wanted: impl Fn(&Section<'_>) -> bool, cuts: &[Addr]) -> Result<Self> {
        let mut sections = Vec::new();
        for section in image.sections.iter().filter(|s| s.is_code() && wanted(s) && s.data.len() >= 4) {
            if image.offset_of(section.addr) != Some(section.offset)
                || section.offset % 4 != section.addr.0 as usize % 4
            {
                bail!(Malformed, "section {} is not where its segment maps it", section.full_name());
            }
            let skipped = section.offset.wrapping_neg() % 4;
            let range = section.offset.div_ceil(4)..(section.offset + section.data.len()) / 4;
            sections.push((range, section.addr + skipped as u64));
        }
        sections.sort_by_key(|(range, _)| range.start);
        let main = sections.iter().max_by_key(|(range, _)| range.len()).cloned().unwrap_or_default();
        let mut code = Self { words: image.data.as_chunks().0, sections, main, bounds: Vec::new(), ranks: Vec::new() };
        let mut ranks = vec![(0, 0u64); code.end() / 64 + 1];
        let starts =
            function_starts(image)?.into_iter().chain(cuts.iter().copied()).filter_map(|addr| code.pos_of(addr));
        let mut bounds: Vec<_> =
            starts.chain(code.sections().flat_map(|r| [r.start, r.end])).map(|pos| pos as u32).collect();
        bounds.sort();
        bounds.dedup();
        for &bound in &bounds {
            ranks[bound as usize / 64].1 |= 1 << (bound % 64);
        }
        for block in 1..ranks.len() {
            ranks[block].0 = ranks[block - 1].0 + ranks[block - 1].1.count_ones();
        }
        (code.bounds, code.ranks) = (bounds, ranks);
        Ok(code)
    }

    /// The position after the last instruction.
    pub fn end(&self) -> Pos {
        self.sections.last().map_or(0, |(range, _)| range.end)
    }

    pub fn sections(&self) -> impl Iterator<Item = Range<Pos>> {
        self.sections.iter().map(|(range, _)| range.clone())
    }

    #[inline]
    pub fn word(&self, pos: Pos) -> u32 {
        u32::from_le_bytes(self.words[pos])
    }

    #[inline]
    pub fn words(&self, range: Range<Pos>) -> &'a [[u8; 4]] {
        &self.words[range]
    }

    /// The code section that holds `pos`, if there is one.
    #[inline]
    pub fn section_of(&self, pos: Pos) -> Option<Range<Pos>> {
        self.sections().find(|range| range.contains(&pos))
    }

    /// The address of a position in code, or at the end of a section.
    #[inline]
    pub fn addr_of(&self, pos: Pos) -> Addr {
        let main = Some(&self.main).filter(|(range, _)| range.contains(&pos));
        let section = main.or_else(|| self.sections.iter().rfind(|(range, _)| range.start <= pos));
        section.map_or(Addr(0), |(range, addr)| *addr + (pos - range.start) as u64 * 4)
    }

    /// The addresses of a run of positions within one section.
    pub fn addresses(&self, range: Range<Pos>) -> Range<Addr> {
        let start = self.addr_of(range.start);
        start..start + range.len() as u64 * 4
    }

    /// The position of the word that holds `addr`. `None` if that is not code.
    #[inline]
    pub fn pos_of(&self, addr: Addr) -> Option<Pos> {
        self.sections.iter().find_map(|(range, start)| {
            let index = (addr - *start) as usize / 4;
            (index < range.len()).then(|| range.start + index)
        })
    }

    /// Where a branch at `from` lands. `None` if that is not code.
    #[inline]
    pub fn target(&self, from: Pos, distance: i64) -> Option<Pos> {
        let near = from.wrapping_add_signed(distance as isize >> 2);
        match self.main.0.contains(&from) && self.main.0.contains(&near) {
            true => Some(near),
            false => self.pos_of(self.addr_of(from).offset(distance)),
        }
    }

    /// One more than the highest function number.
    pub fn function_count(&self) -> usize {
        self.bounds.len().saturating_sub(1)
    }

    /// The number of the function that holds a position in code.
    #[inline]
    pub fn function_of(&self, pos: Pos) -> usize {
        let (before, block) = self.ranks[pos / 64];
        (before + (block << (63 - pos % 64)).count_ones() - 1) as usize
    }

    #[inline]
    pub fn function(&self, number: usize) -> Range<Pos> {
        self.bounds[number] as Pos..self.bounds[number + 1] as Pos
    }

    /// The number of the function that holds `addr`. `None` if that is not code.
    pub fn function_at(&self, addr: Addr) -> Option<usize> {
        self.pos_of(addr).map(|pos| self.function_of(pos))
    }

    /// The function that holds a position in code.
    #[inline]
    pub fn function_around(&self, pos: Pos) -> Range<Pos> {
        self.function(self.function_of(pos))
    }

    /// Whether a function starts, or a section ends, at `pos`.
    #[inline]
    pub fn is_bound(&self, pos: Pos) -> bool {
        self.ranks[pos / 64].1 >> (pos % 64) & 1 == 1
    }

    /// [`Code::is_bound`] for every position up to the end, 64 at a time.
    pub fn bound_bits(&self) -> impl Iterator<Item = u64> {
        self.ranks.iter().map(|&(_, bits)| bits)
    }

    /// Cuts all the code, at function boundaries, into pieces of a good size to share among threads.
    pub fn pieces(&self) -> Vec<Range<Pos>> {
        const WORDS: usize = 1 << 14;
        let mut pieces = Vec::new();
        for Range { mut start, end } in self.sections() {
            while start < end {
                let cut = self.function_around((start + WORDS).min(end - 1)).end;
                pieces.push(start..cut);
                start = cut;
            }
        }
        pieces
    }

    /// Calls `visit` with each word of `range` that is `wanted`, in order.
    #[inline(always)]
    pub fn for_each(&self, range: Range<Pos>, wanted: impl Wanted, mut visit: impl FnMut(Pos, u32)) {
        for (block, start) in self.words(range.clone()).chunks(64).zip(range.step_by(64)) {
            let mut mask = wanted.in_block(block);
            while mask != 0 {
                let index = mask.trailing_zeros() as usize;
                visit(start + index, u32::from_le_bytes(block[index]));
                mask &= mask - 1;
            }
        }
    }

    /// The whole blocks of 64 positions that `range` touches.
    #[inline]
    pub fn blocks(&self, range: Range<Pos>) -> impl Iterator<Item = &'a [[u8; 4]]> {
        self.words[range.start / 64 * 64..].chunks(64).take(range.end.div_ceil(64) - range.start / 64)
    }
}
