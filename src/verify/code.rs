//! The code of both versions: its words, their addresses, and the functions they belong to.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};

use super::bitmap::Bitmap;
use crate::addr::Addr;
use crate::arm64::{Flow, Insn};
use crate::error::{Result, bail};
use crate::read::{Image, data_in_code, function_starts};

/// The place of a word: its offset in the slice, divided by four.
pub type Pos = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Before,
    After,
}

/// Code sections that lie as far apart in the file as in memory, with whatever is between them.
struct Span {
    positions: Range<Pos>,
    addr: Addr,
}

pub struct Code<'a> {
    /// Every word of the original slice.
    pub words: &'a [[u8; 4]],
    /// The words of code sections, less the marked data.
    pub instructions: Bitmap,
    /// Where functions start and code sections end, ascending.
    pub bounds: Vec<Pos>,
    /// Ascending.
    sections: Vec<Range<Pos>>,
    spans: Vec<Span>,
    changed: Bitmap,
    new_words: HashMap<Pos, u32>,
}

impl<'a> Code<'a> {
    /// The code of `image`, with room for a number of changes.
    pub fn new(image: &Image<'a>, changes: usize) -> Result<Self> {
        let (sections, spans) = lay_out(image)?;
        let len = sections.last().map_or(0, |last| last.end);
        let mut code = Self {
            words: image.data.as_chunks().0,
            instructions: Bitmap::new(len),
            bounds: sections.iter().flat_map(|section| [section.start, section.end]).collect(),
            sections,
            spans,
            changed: Bitmap::new(len),
            new_words: HashMap::with_capacity(changes),
        };
        for section in &code.sections {
            code.instructions.fill(section.clone(), true);
        }
        for data in data_in_code(image)? {
            code.instructions.fill(code.positions(data.range), false);
        }
        let starts: Vec<Pos> = function_starts(image)?.into_iter().filter_map(|start| code.pos(start)).collect();
        code.bounds.extend(starts);
        code.bounds.sort();
        code.bounds.dedup();
        Ok(code)
    }

    /// Where the last code section ends.
    pub fn end(&self) -> Pos {
        self.sections.last().map_or(0, |last| last.end)
    }

    pub fn in_section(&self, pos: Pos) -> bool {
        let index = self.sections.partition_point(|section| section.end <= pos);
        self.sections.get(index).is_some_and(|section| section.start <= pos)
    }

    /// Records a word of the new version. It must lie in a code section.
    pub fn change(&mut self, pos: Pos, word: u32) {
        self.changed.set(pos);
        self.new_words.insert(pos, word);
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
            u32::from_le_bytes(self.words[pos as usize])
        }
    }

    #[inline]
    pub fn insn(&self, side: Side, pos: Pos) -> Insn {
        Insn::decode(self.word(side, pos), self.addr(pos))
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
        let span = self.spans.iter().rfind(|span| span.positions.start <= pos).unwrap_or(&self.spans[0]);
        span.addr + u64::from(pos.wrapping_sub(span.positions.start)) * 4
    }

    /// The word that holds `addr`, if it is in or between the code sections.
    #[inline]
    pub fn pos(&self, addr: Addr) -> Option<Pos> {
        self.spans.iter().find_map(|span| {
            let index = (addr - span.addr) as u64 / 4;
            (index < span.positions.len() as u64).then(|| span.positions.start + index as Pos)
        })
    }

    /// The words of code that overlap `range`.
    pub fn positions(&self, range: Range<Addr>) -> Range<Pos> {
        let overlap = |span: &Span| {
            let size = span.positions.len() as i64 * 4;
            let (start, end) = ((range.start - span.addr).clamp(0, size), (range.end - span.addr).clamp(0, size));
            let first = span.positions.start;
            (start < end).then(|| first + (start / 4) as Pos..first + ((end + 3) / 4) as Pos)
        };
        self.spans.iter().find_map(overlap).unwrap_or(0..0)
    }

    /// The instruction `distance` bytes from `site`, if there is one.
    #[inline]
    pub fn reach(&self, site: Pos, distance: i64) -> Option<Pos> {
        self.pos(self.addr(site).offset(distance)).filter(|&target| self.is_instruction(target))
    }

    /// The function that holds `pos`, a word of a code section.
    pub fn function(&self, pos: Pos) -> Range<Pos> {
        let next = self.bounds.partition_point(|&bound| bound <= pos);
        self.bounds[next - 1]..self.bounds[next]
    }
}

fn lay_out(image: &Image<'_>) -> Result<(Vec<Range<Pos>>, Vec<Span>)> {
    let aligned = |offset: usize, addr: Addr| offset.is_multiple_of(4) && addr.0.is_multiple_of(4);
    let mut code: Vec<_> = image.sections.iter().filter(|s| s.is_code() && s.data.len() >= 4).collect();
    code.retain(|section| aligned(section.offset, section.addr));
    code.sort_by_key(|section| section.offset);
    let (mut sections, mut spans) = (Vec::<Range<Pos>>::new(), Vec::<Span>::new());
    for section in code {
        let start = (section.offset / 4) as Pos;
        let end = Pos::try_from((section.offset + section.data.len()) / 4).ok().filter(|&end| end <= Pos::MAX / 2);
        let Some(end) = end.filter(|_| sections.last().is_none_or(|last| last.end <= start)) else {
            bail!(Malformed, "section {} overlaps another, or ends past 8 GiB", section.full_name());
        };
        match spans.last_mut() {
            Some(span) if span.addr + u64::from(start - span.positions.start) * 4 == section.addr => {
                span.positions.end = end;
            }
            _ => spans.push(Span { positions: start..end, addr: section.addr }),
        }
        sections.push(start..end);
    }
    Ok((sections, spans))
}
