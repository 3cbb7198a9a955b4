//! The headers: where `__text` went, and that all after it moved as one block.

use std::ops::Range;

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::*;

use super::linkedit::table_fields;
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::read::runtime::entry_points;
use crate::read::{Image, Section};
use crate::verify::bytes::commands_end;

const PAGE: u64 = 0x4000;

pub struct Layout {
    pub old_text: Range<Addr>,
    pub new_text: Range<Addr>,
    /// How far the block moved down.
    pub shift: u64,
}

pub fn is_unwind_table(section: &Section<'_>) -> bool {
    section.segment_name == b"__TEXT" && matches!(section.name, b"__unwind_info" | b"__eh_frame")
}

impl Layout {
    pub fn compare(before: &Image<'_>, after: &Image<'_>) -> Check<Self> {
        compare_commands(before, after)?;
        ensure(before.uuid().is_none() || before.uuid() != after.uuid(), None, "the UUID is still the original's")?;
        let text = |image: &Image<'_>| {
            let is_text = |text: &&Section<'_>| {
                text.name == b"__text" && text.is_code() && image.segments[text.segment].addr == image.base()
            };
            image.sections.first().filter(is_text).map(Section::range).ok_or(wrong(None, "__text does not come first"))
        };
        let (old_text, new_text) = (text(before)?, text(after)?);
        let shift = (old_text.end - new_text.end) as u64;
        let inside = old_text.start <= new_text.start && new_text.end <= old_text.end;
        let aligned = [old_text.start, old_text.end, new_text.start].iter().all(|addr| addr.0 % 4 == 0);
        ensure(inside && aligned && shift.is_multiple_of(PAGE), None, "__text is not where shrinking can put it")?;
        let layout = Self { old_text, new_text, shift };
        layout.compare_segments(before, after)?;
        layout.compare_sections(before, after)?;
        Ok(layout)
    }

    /// The new address of anything outside `__text`.
    #[inline]
    pub fn forward(&self, old: Addr) -> Option<Addr> {
        if old >= self.old_text.end {
            Some(Addr(old.0 - self.shift))
        } else {
            (old < self.old_text.start).then_some(old)
        }
    }

    /// The old address of anything outside `__text`.
    #[inline]
    pub fn back(&self, new: Addr) -> Option<Addr> {
        if new >= self.new_text.end { Some(new + self.shift) } else { (new < self.old_text.start).then_some(new) }
    }

    fn compare_segments(&self, before: &Image<'_>, after: &Image<'_>) -> Check {
        let mut file_end = 0_usize;
        for (index, (old, new)) in before.segments.iter().zip(&after.segments).enumerate() {
            let length = new.data.len() as u64;
            let sized = if index == before.sections[0].segment {
                new.size == length
                    && new.size % PAGE == old.size % PAGE
                    && new.size.saturating_add(self.shift) <= old.size
            } else if old.name == b"__LINKEDIT" {
                index + 1 == after.segments.len() && new.size >= length
            } else {
                (old.size, old.data.len()) == (new.size, new.data.len())
            };
            let in_file = new.data.is_empty() || new.offset == file_end.next_multiple_of(PAGE as usize);
            ensure(sized && in_file && self.forward(old.addr) == Some(new.addr), None, "a segment is out of place")?;
            file_end = if new.data.is_empty() { file_end } else { new.offset + new.data.len() };
        }
        ensure(file_end == after.data.len(), None, "the file does not end with its last segment")?;
        if let Some(command) = after.command(LC_ENCRYPTION_INFO_64) {
            let info: EncryptionInfoCommand64 = command.parse()?;
            let end = u64::from(info.cryptoff) + u64::from(info.cryptsize);
            let fits = info.cryptsize == 0 || end <= after.segments[after.sections[0].segment].size;
            ensure(fits, None, "the range to encrypt passes the end of __TEXT")?;
        }
        Ok(())
    }

    fn compare_sections(&self, before: &Image<'_>, after: &Image<'_>) -> Check {
        for (index, (old, new)) in before.sections.iter().zip(&after.sections).enumerate() {
            let placed = match index == 0 || is_unwind_table(old) {
                true => new.addr.0.trailing_zeros() >= new.header.align.min(old.addr.0.trailing_zeros()),
                false => self.forward(old.addr) == Some(new.addr) && old.size == new.size,
            };
            let segment = after.segments[new.segment].range();
            let mapped = segment.start <= new.addr && new.range().end <= segment.end;
            let in_file = new.data.is_empty() || after.offset_of(new.addr) == Some(new.offset);
            let movable = old.size == 0 || index == 0 || old.addr >= self.old_text.end;
            ensure(placed && movable && (new.size == 0 || mapped) && in_file, old.addr, "the section is out of place")?;
        }
        let mut ranges: Vec<_> = after.sections.iter().map(Section::range).filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        let apart = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
        ensure(apart && ranges.iter().all(|range| range.start >= self.old_text.start), None, "two sections overlap")
    }
}

/// All but the fields that hold places and sizes, which are checked by their meaning.
fn compare_commands(before: &Image<'_>, after: &Image<'_>) -> Check {
    let mut free: Vec<Range<usize>> = Vec::new();
    free.extend(before.segments.iter().map(|segment| segment.header_offset + 24..segment.header_offset + 56));
    free.extend(before.sections.iter().map(|section| section.header_offset + 32..section.header_offset + 52));
    let entries = entry_points(before)?.into_iter().map(|entry| entry.offset..entry.offset + 8);
    free.extend(entries.filter(|field| field.start < commands_end(before)));
    for command in &before.commands {
        let own = match command.kind {
            LC_UUID => 8..24,
            LC_DYSYMTAB => 8..32,
            LC_ENCRYPTION_INFO_64 => 12..16,
            _ => 0..0,
        };
        let fields = table_fields(command.kind).iter().map(|&(at, _)| at..at + 8).chain([own]);
        let end = command.offset + command.bytes.len();
        free.extend(fields.map(|field| (command.offset + field.start).min(end)..(command.offset + field.end).min(end)));
    }
    let masked = |image: &Image<'_>| {
        let mut bytes = image.data[..commands_end(image)].to_vec();
        free.iter().for_each(|field| bytes.get_mut(field.clone()).into_iter().for_each(|field| field.fill(0)));
        bytes
    };
    let same = before.data[..SIZEOF_HEADER_64] == after.data[..SIZEOF_HEADER_64] && masked(before) == masked(after);
    ensure(same, None, "the header or a load command differs")
}
