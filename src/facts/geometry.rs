//! Which distances a rewrite may rely on.
//!
//! An address belongs to the object that it was derived from, wherever the arithmetic lands: for
//! `names[c - 128]` a compiler builds `names` and subtracts 640. `shrink` moves objects apart, and
//! may follow `optimize`, so no rewrite may turn such a sum into an address of whatever lies there.

use std::ops::Range;

use crate::addr::Addr;
use crate::read::Image;

/// A section that is aligned to more than a page of 16 KiB moves on its own.
const MAX_PAGE_ALIGN: u32 = 14;

/// What stays the same about the image's layout if `shrink` moves its contents.
pub struct Geometry<'a> {
    /// The ranges of data that move as one, so that every distance inside a range is kept. Ascending.
    pub blocks: Vec<Range<Addr>>,
    /// The ranges that move only by whole pages, so that each address keeps its page offset and its
    /// neighbours on the page.
    pub whole_pages: Vec<Range<Addr>>,
    /// Tells whether a literal load at the first address will still reach the second after the move. `None`
    /// if no instruction is about to move.
    pub literal_reaches: Option<&'a (dyn Fn(Addr, Addr) -> bool + Sync)>,
}

impl Geometry<'_> {
    /// The geometry of `shrink` when it has no object files: the data of one segment stays together, except
    /// that unwind tables divide it.
    pub fn without_objects(image: &Image<'_>) -> Self {
        let first_code = image.sections.iter().filter(|section| section.is_code()).map(|section| section.addr).min();
        let (mut blocks, mut whole_pages) = (Vec::new(), Vec::new());
        for (index, segment) in image.segments.iter().enumerate() {
            let own = || image.sections.iter().filter(move |section| section.segment == index);
            let code_end = own().filter(|section| section.is_code()).map(|section| section.range().end).max();
            let (mut start, end) = (code_end.unwrap_or(segment.addr), segment.range().end);
            if Some(start) <= first_code {
                continue;
            }
            whole_pages.push(start..end);
            for table in own().filter(|section| section.is_unwind_table() || section.header.align > MAX_PAGE_ALIGN) {
                blocks.push(start..table.addr);
                start = start.max(if table.is_unwind_table() { table.range().end } else { table.addr });
            }
            blocks.push(start..end);
        }
        blocks.retain(|block| !block.is_empty());
        blocks.sort_by_key(|block| block.start);
        Self { blocks, whole_pages, literal_reaches: None }
    }

    /// Whether `one` and `other` will stay the same distance apart.
    #[inline]
    pub fn keeps_distance(&self, one: Addr, other: Addr) -> bool {
        let block = self.blocks[..self.blocks.partition_point(|block| block.start <= one)].last();
        one == other || block.is_some_and(|block| one < block.end && block.contains(&other))
    }

    /// Whether `at` will keep its offset in its page.
    #[inline]
    pub fn keeps_page(&self, at: Addr) -> bool {
        self.whole_pages.iter().any(|pages| pages.contains(&at))
    }

    /// Whether the instructions are about to move. A rewrite is then useful only if it removes an instruction.
    pub fn moves(&self) -> bool {
        self.literal_reaches.is_some()
    }
}
