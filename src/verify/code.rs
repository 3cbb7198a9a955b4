//! The code of both versions: its words, their addresses, and the functions they belong to.

use std::ops::Range;

use foldhash::HashMap;

use super::bitmap::Bitmap;
use crate::addr::Addr;
use crate::arm64::{Flow, Insn};
use crate::error::{Result, bail};
use crate::read::{self, Image, data_in_code};

/// The position of a word: its offset in the slice, divided by four. It has only 32 bits because millions
/// are kept.
pub type Pos = u32;

/// One of the two versions of the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Before,
    After,
}

pub struct Code<'a> {
    original: read::Code<'a>,
    /// The words of the code sections, except those marked as data.
    instructions: Bitmap,
    /// The range from the lowest address of code to the highest.
    hull: Range<Addr>,
    changed: Bitmap,
    /// The new value of each changed word, in order of position.
    new_words: Vec<u32>,
    /// For each 64 words that hold a change, how many changes come before them.
    earlier_changes: Vec<u32>,
    /// The targets of changed words that are in reach only from the word's new place in a shrunk image.
    far_targets: HashMap<Pos, Addr>,
}

fn narrow(range: Range<read::Pos>) -> Range<Pos> {
    range.start as Pos..range.end as Pos
}

impl<'a> Code<'a> {
    /// The code of `image`, with nothing changed yet.
    pub fn new(image: &Image<'a>) -> Result<Self> {
        let original = read::Code::with_stubs(image)?;
        if original.end() > Pos::MAX as usize / 2 {
            bail!(Refused, "its code ends past 8 GiB");
        }
        let (len, addresses) = (original.end() as Pos, original.sections().map(|section| original.addresses(section)));
        let mut code = Self {
            instructions: Bitmap::new(len),
            hull: addresses.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or_default(),
            changed: Bitmap::new(len),
            new_words: Vec::new(),
            earlier_changes: vec![0; len.div_ceil(64) as usize],
            far_targets: HashMap::default(),
            original,
        };
        for section in code.original.sections() {
            code.instructions.fill(narrow(section), true);
        }
        for data in data_in_code(image)? {
            code.instructions.fill(code.positions(data.range), false);
        }
        Ok(code)
    }

    /// Where the last code section ends.
    pub fn end(&self) -> Pos {
        self.original.end() as Pos
    }

    pub fn in_section(&self, pos: Pos) -> bool {
        self.original.section_of(pos as usize).is_some()
    }

    /// Records every changed word, each of which must lie in a code section. Returns their positions, ascending.
    pub fn change(&mut self, mut words: Vec<(Pos, u32)>) -> Result<Vec<Pos>> {
        words.sort_unstable();
        for (count, &(pos, _)) in words.iter().enumerate().rev() {
            if self.changed.get(pos) {
                bail!(Verification, "the word at {} has two new versions", self.addr(pos));
            }
            self.changed.set(pos);
            self.earlier_changes[pos as usize / 64] = count as u32;
        }
        let places;
        (places, self.new_words) = words.into_iter().unzip();
        Ok(places)
    }

    /// Sets the target of a changed `adr` or literal load that is too far away to encode at its old
    /// position. The word itself must hold a distance of zero.
    pub fn aim(&mut self, pos: Pos, target: Addr) {
        self.far_targets.insert(pos, target);
    }

    #[inline]
    pub fn is_changed(&self, pos: Pos) -> bool {
        self.changed.get(pos)
    }

    #[inline]
    pub fn is_instruction(&self, pos: Pos) -> bool {
        self.instructions.get(pos)
    }

    #[inline]
    pub fn word(&self, side: Side, pos: Pos) -> u32 {
        if side == Side::After && self.is_changed(pos) {
            let in_block = (self.changed.0[pos as usize / 64] & !(u64::MAX << (pos % 64))).count_ones();
            self.new_words[(self.earlier_changes[pos as usize / 64] + in_block) as usize]
        } else {
            self.original.word(pos as usize)
        }
    }

    #[inline(always)]
    pub fn insn(&self, side: Side, pos: Pos) -> Insn {
        let far = (side == Side::After && !self.far_targets.is_empty()).then(|| self.far_targets.get(&pos)).flatten();
        Insn::decode(self.word(side, pos), far.copied().unwrap_or_else(|| self.addr(pos)))
    }

    /// The control flow of the word at `pos`. The original's serves both versions, as a change to it is
    /// always wrong.
    #[inline]
    pub fn flow(&self, pos: Pos) -> Flow {
        Flow::of(self.word(Side::Before, pos))
    }

    /// Whether the word before `pos` is an instruction that can continue there.
    #[inline]
    pub fn falls_into(&self, pos: Pos) -> bool {
        self.is_instruction(pos.wrapping_sub(1)) && self.flow(pos - 1).falls_through()
    }

    #[inline]
    pub fn addr(&self, pos: Pos) -> Addr {
        self.original.addr_of(pos as usize)
    }

    /// The word that holds `addr`, if it is in a code section.
    #[inline]
    pub fn pos(&self, addr: Addr) -> Option<Pos> {
        self.hull.contains(&addr).then(|| self.original.pos_of(addr))?.map(|pos| pos as Pos)
    }

    /// The words of one code section that overlap `range`.
    #[inline]
    pub fn positions(&self, range: Range<Addr>) -> Range<Pos> {
        let overlap = |section: Range<read::Pos>| {
            let all = self.original.addresses(section.clone());
            let (start, end) = (range.start.max(all.start), range.end.min(all.end));
            let pos = |addr: Addr| section.start + (addr - all.start) as usize / 4;
            (start < end).then(|| narrow(pos(start)..pos(end + 3)))
        };
        let near = range.start < self.hull.end && self.hull.start < range.end;
        near.then(|| self.original.sections().find_map(overlap)).flatten().unwrap_or(0..0)
    }

    /// The instruction `distance` bytes from `site`, if there is one.
    #[inline]
    pub fn reach(&self, site: Pos, distance: i64) -> Option<Pos> {
        let target = self.original.target(site as usize, distance)? as Pos;
        self.is_instruction(target).then_some(target)
    }

    /// The function that holds `pos`, a word of a code section.
    #[inline]
    pub fn function(&self, pos: Pos) -> Range<Pos> {
        narrow(self.original.function_around(pos as usize))
    }

    pub fn function_starts(&self) -> Bitmap {
        Bitmap(self.original.bound_bits().collect())
    }

    /// The parts of `range` that lie in code sections.
    fn in_sections(&self, range: Range<Pos>) -> impl Iterator<Item = Range<read::Pos>> {
        let clip = move |section: Range<read::Pos>| {
            section.start.max(range.start as usize)..section.end.min(range.end as usize)
        };
        self.original.sections().map(clip).filter(|words| !words.is_empty())
    }

    /// The original's words in `range`, as far as the last code section goes. They need not all be instructions.
    pub fn words(&self, range: Range<Pos>) -> &'a [[u8; 4]] {
        self.original.words(range.start.min(self.end()) as usize..range.end.min(self.end()) as usize)
    }

    /// Whether every word of `range` is an instruction.
    pub fn are_instructions(&self, range: Range<Pos>) -> bool {
        self.instructions.is_full(range)
    }

    /// Visits the original's instructions in `range` whose words are `wanted`, in order.
    #[inline(always)]
    pub fn for_each(&self, range: Range<Pos>, wanted: impl read::Wanted, mut visit: impl FnMut(Pos, u32)) {
        for words in self.in_sections(range) {
            self.original.for_each(words, wanted, |pos, word| {
                if self.is_instruction(pos as Pos) {
                    visit(pos as Pos, word);
                }
            });
        }
    }
}
