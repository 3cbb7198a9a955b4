//! Finds string and numeric literals by their content, since a linker keeps only one copy of each value.

use std::ops::Range;

use foldhash::HashMap;

use super::pieces::Treatment;
use crate::addr::Addr;
use crate::read::Image;

/// One literal of an object, and an offset into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Literal<'a> {
    /// The literal's bytes. Those of a string include its terminator.
    bytes: &'a [u8],
    is_string: bool,
    offset: i64,
}

impl<'a> Literal<'a> {
    /// The literal at `offset` in a section's `data`. The section's literals have `size` bytes, or are
    /// strings if that is 0.
    pub fn at(data: &'a [u8], size: usize, offset: i64) -> Option<Self> {
        let inside = (offset.max(0) as usize).min(data.len().checked_sub(1)?);
        let range = match size {
            0 if inside == 0 || data[inside - 1] == 0 => inside..inside + memchr::memchr(0, &data[inside..])? + 1,
            0 => {
                memchr::memrchr(0, &data[..inside]).map_or(0, |end| end + 1)
                    ..inside + memchr::memchr(0, &data[inside..])? + 1
            }
            _ => inside / size * size..inside / size * size + size,
        };
        Some(Self { offset: offset.wrapping_sub(range.start as i64), bytes: data.get(range)?, is_string: size == 0 })
    }

    /// Whether `addr` is at this offset into a copy of the literal.
    pub fn is_at(&self, image: &Image, addr: Addr) -> bool {
        image.bytes_from(addr.offset(self.offset.wrapping_neg())).is_some_and(|there| there.starts_with(self.bytes))
    }
}

/// The image's literals, by their bytes and whether they are strings.
pub(super) struct Literals<'a>(HashMap<(&'a [u8], bool), FirstCopy>);

/// The first copy of a literal in the image.
#[derive(Clone, Copy)]
pub(super) struct FirstCopy {
    pub addr: Addr,
    /// Whether the image has no other copy.
    pub is_unique: bool,
}

impl<'a> Literals<'a> {
    /// `listed` are the numeric literals to which the map gives rows of their own.
    pub fn new(image: &Image<'a>, listed: &[Range<Addr>]) -> Self {
        let mut index = HashMap::default();
        let mut add = |bytes: &'a [u8], is_string, addr| {
            let known = index.entry((bytes, is_string)).or_insert(FirstCopy { addr, is_unique: true });
            known.is_unique &= known.addr == addr;
        };
        for section in &image.sections {
            let sizes: &[usize] = match Treatment::of(section) {
                Treatment::Literals(0) => {
                    let mut start = 0;
                    for end in memchr::memchr_iter(0, section.data) {
                        add(&section.data[start..=end], true, section.addr + start as u64);
                        start = end + 1;
                    }
                    continue;
                }
                Treatment::Literals(size) => &[size],
                // lld's pool has all three sizes, and nothing shows where each starts.
                _ if section.name == b"__literals" => &[4, 8, 16],
                _ => continue,
            };
            for &size in sizes {
                for (number, bytes) in section.data.chunks_exact(size).enumerate() {
                    add(bytes, false, section.addr + (number * size) as u64);
                }
            }
        }
        for range in listed {
            let bytes =
                image.bytes_from(range.start).and_then(|rest| rest.get(..(range.end - range.start).min(16) as usize));
            bytes.into_iter().for_each(|bytes| add(bytes, false, range.start));
        }
        Self(index)
    }

    /// Finds a copy of the literal. The address includes the literal's offset.
    pub fn find(&self, literal: &Literal<'a>) -> Option<FirstCopy> {
        self.0
            .get(&(literal.bytes, literal.is_string))
            .map(|&copy| FirstCopy { addr: copy.addr.offset(literal.offset), ..copy })
    }
}
