//! The rules by which a file's segments and sections must fit together, checked once for all readers.
//!
//! No byte of a file belongs to two sections. In a linked image no address does either, and a section's
//! bytes are the ones that its segment maps at its address. Without these rules we could rewrite one thing
//! while dyld runs another.

use std::ops::Range;

use goblin::mach::header::SIZEOF_HEADER_64;

use super::{Image, Section, Segment};
use crate::error::{Result, bail};

pub(super) fn check(image: &Image<'_>) -> Result<()> {
    let in_file = |offset: usize, data: &[u8]| offset as u64..(offset + data.len()) as u64;
    let segment_name = |segment: &Segment| format!("segment {}", segment.name.escape_ascii());
    let section_name = |section: &Section| format!("section {}", section.full_name());

    disjoint(&image.sections, |section| in_file(section.offset, section.data), section_name, "the file")?;
    let commands_end = SIZEOF_HEADER_64 + image.header.sizeofcmds as usize;
    if let Some(section) = image.sections.iter().find(|found| !found.data.is_empty() && found.offset < commands_end) {
        bail!(Malformed, "{} overlaps the load commands", section_name(section));
    }
    if !image.is_linked() {
        return Ok(());
    }

    disjoint(&image.segments, |segment| in_file(segment.offset, segment.data), segment_name, "the file")?;
    disjoint(&image.segments, |segment| segment.addr.0..segment.range().end.0, segment_name, "memory")?;
    // A segment of no size is not loaded. Go keeps its DWARF in one.
    if let Some(segment) = image.segments.iter().find(|found| (1..found.data.len() as u64).contains(&found.size)) {
        bail!(Malformed, "{} is larger in the file than in memory", segment_name(segment));
    }
    let is_loaded = |section: &Section| image.segments[section.segment].size > 0;
    let is_misplaced = |section: &&Section| is_loaded(section) && !maps(&image.segments[section.segment], section);
    if let Some(section) = image.sections.iter().find(is_misplaced) {
        bail!(Malformed, "{} is not where its segment maps it", section_name(section));
    }
    let in_memory = |section: &Section| if is_loaded(section) { section.addr.0..section.range().end.0 } else { 0..0 };
    disjoint(&image.sections, in_memory, section_name, "memory")
}

fn maps(segment: &Segment<'_>, section: &Section<'_>) -> bool {
    let Some(within) = section.addr.0.checked_sub(segment.addr.0) else { return false };
    let has_its_bytes =
        || within + section.size <= segment.data.len() as u64 && section.offset == segment.offset + within as usize;
    section.range().end <= segment.range().end && (section.data.is_empty() || has_its_bytes())
}

fn disjoint<T>(items: &[T], range: impl Fn(&T) -> Range<u64>, name: impl Fn(&T) -> String, space: &str) -> Result<()> {
    let mut sorted: Vec<_> = items.iter().filter(|item| !range(item).is_empty()).collect();
    sorted.sort_by_key(|item| range(item).start);
    match sorted.array_windows().find(|[one, next]| range(one).end > range(next).start) {
        Some([one, next]) => bail!(Malformed, "{} overlaps {} in {space}", name(one), name(next)),
        None => Ok(()),
    }
}
