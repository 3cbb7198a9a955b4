//! Which addresses stay the same distance apart, in this image or when `shrink` later moves its contents.
//!
//! An address belongs to the object that it was derived from, wherever the arithmetic lands. Two
//! equal addresses are therefore not the same if one was carried there from another object.

use std::ops::Range;

use crate::addr::Addr;
use crate::read::Image;

pub trait Geometry: Sync {
    /// Whether two addresses always move by the same amount.
    fn keeps_distance(&self, one: Addr, other: Addr) -> bool;
    /// Whether `page`, the result of an `adrp`, moves as a whole and by the same amount as `sum`.
    fn page_keeps_distance(&self, page: Addr, sum: Addr) -> bool;
}

/// An image in which nothing has moved yet. The blocks are the stretches of each segment that hold
/// neither code nor unwind tables.
pub struct InPlace(Vec<Range<Addr>>);

impl InPlace {
    pub fn new(image: &Image<'_>) -> Self {
        let mut blocks = Vec::new();
        for (number, segment) in image.segments.iter().enumerate() {
            let mut start = segment.addr;
            let own = image.sections.iter().filter(|section| section.segment == number);
            for barrier in own.filter(|section| section.is_code() || section.is_unwind_table()) {
                blocks.push(start..barrier.addr);
                start = barrier.range().end;
            }
            blocks.push(start..segment.range().end);
        }
        Self(blocks)
    }
}

impl Geometry for InPlace {
    fn keeps_distance(&self, one: Addr, other: Addr) -> bool {
        one == other || self.0.iter().any(|block| block.contains(&one) && block.contains(&other))
    }

    /// Always true, because `shrink` ties a page to the addresses that are built from it.
    fn page_keeps_distance(&self, _: Addr, _: Addr) -> bool {
        true
    }
}
