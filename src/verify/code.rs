//! The code of both versions: its words, their addresses, and the functions they belong to.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};

use super::bitmap::Bitmap;
use crate::addr::Addr;
use crate::arm64::{Flow, Insn};
use crate::error::{Result, bail};
use crate::read::{self, Image, data_in_code};

/// The place of a word: its offset in the slice, divided by four. It is narrow, since millions are kept.
pub type Pos = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Before,
    After,
}

pub struct Code<'a> {
    original: read::Code<'a>,
    /// The words of code sections, less the marked data.
    instructions: Bitmap,
    /// The largest section, in which nearly every branch starts and lands.
    main: Range<Pos>,
    /// From the lowest address of code to the highest.
    hull: Range<Addr>,
    changed: Bitmap,
    new_words: HashMap<Pos, u32>,
    /// The targets of changed words that reach them only from their place in a shrunk image.
    far_targets: HashMap<Pos, Addr>,
}

fn narrow(range: Range<read::Pos>) -> Range<Pos> {
    range.start as Pos..range.end as Pos
}

impl<'a> Code<'a> {
    /// The code of `image`, with room for a number of changes.
    pub fn new(image: &Image<'a>, changes: usize) -> Result<Self> {
        let original = read::Code::with_stubs(image)?;
        if original.end() > Pos::MAX as usize / 2 {
            bail!(Refused, "its code ends past 8 GiB");
        }
        let (len, addresses) = (original.end() as Pos, original.sections().map(|section| original.addresses(section)));
        let mut code = Self {
            instructions: Bitmap::new(len),
            main: original.sections().max_by_key(Range::len).map_or(0..0, narrow),
            hull: addresses.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or_default(),
            changed: Bitmap::new(len),
            new_words: HashMap::with_capacity(changes),
            far_targets: HashMap::new(),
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

    /// Records a word of the new version. It must lie in a code section.
    pub fn change(&mut self, pos: Pos, word: u32) {
        self.changed.set(pos);
        self.new_words.insert(pos, word);
    }

    /// Gives a changed `adr` or literal load, whose distance is zero, a target that it cannot hold.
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
            self.new_words[&pos]
        } else {
            self.original.word(pos as usize)
        }
    }

    #[inline]
    pub fn insn(&self, side: Side, pos: Pos) -> Insn {
        let far = (side == Side::After && self.is_changed(pos)).then(|| self.far_targets.get(&pos)).flatten();
        Insn::decode(self.word(side, pos), far.copied().unwrap_or_else(|| self.addr(pos)))
    }

    /// The same in both versions, or the change is wrong in any case.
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
        let near = site.wrapping_add((distance >> 2) as Pos);
        let target = match self.main.contains(&site) && self.main.contains(&near) {
            true => near,
            false => self.original.target(site as usize, distance)? as Pos,
        };
        self.is_instruction(target).then_some(target)
    }

    /// The function that holds `pos`, a word of a code section.
    #[inline]
    pub fn function(&self, pos: Pos) -> Range<Pos> {
        narrow(self.original.function_around(pos as usize))
    }

    pub fn function_starts(&self) -> impl Iterator<Item = Pos> {
        (0..self.original.function_count()).map(|number| self.original.function(number).start as Pos)
    }

    /// Visits the original's instructions in `range` whose words are `wanted`, in order.
    #[inline]
    pub fn for_each(&self, range: Range<Pos>, wanted: impl Fn(u32) -> bool, mut visit: impl FnMut(Pos, u32)) {
        for section in self.original.sections() {
            let start = section.start.max(range.start as usize);
            let words = start..section.end.min(range.end as usize).max(start);
            if !words.is_empty() {
                self.original.for_each(words, &wanted, |pos, word| {
                    if self.is_instruction(pos as Pos) {
                        visit(pos as Pos, word);
                    }
                });
            }
        }
    }
}
