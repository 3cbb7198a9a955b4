//! Checks from the headers that the new image keeps every property of the original's layout.
//!
//! The checker cannot launch the image, so the layout has to look like a linker's. Sections ascend, no gap is new or
//! wider than alignment asks for, and file offsets stay distances from the header.

use std::ops::Range;

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::*;

use super::linkedit::table_fields;
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::arm64::PAGE;
use crate::read::runtime::entry_points;
use crate::read::{Image, Section, Segment};
use crate::verify::bytes::commands_end;

/// The room for one more path, which `install_name_tool` may count on.
const LEAST_HEADER_PAD: i64 = 1024;

/// Checks all that the headers alone tell.
pub fn compare(before: &Image<'_>, after: &Image<'_>) -> Check {
    compare_identity(before, after)?;
    compare_segments(before, after)?;
    compare_sections(before, after)?;
    let room = |image: &Image<'_>| image.sections[0].addr - image.base() - commands_end(image) as i64;
    let keeps_room = room(after) >= room(before).min(LEAST_HEADER_PAD) && room(after) < room(before) + 2 * PAGE as i64;
    ensure(keeps_room, None, "the room after the load commands is lost, or has become a hole")?;
    let (Some(old), Some(new)) = (encrypted(before)?, encrypted(after)?) else { return Ok(()) };
    let is_inside =
        |range: &Range<Addr>, section: &Section<'_>| range.start <= section.addr && section.range().end <= range.end;
    let mut sections = before.sections.iter().zip(&after.sections).filter(|(old, _)| old.size > 0);
    let holds_the_same = sections.all(|(one, other)| is_inside(&old, one) == is_inside(&new, other));
    let fits =
        new.end <= after.segments[after.sections[0].segment].range().end && (new.end - old.end) % PAGE as i64 == 0;
    ensure(
        old.is_empty() && new.is_empty() || holds_the_same && fits,
        None,
        "the range to encrypt holds other sections",
    )
}

/// Checks that the second image is the first with other places and sizes, and has a new UUID.
pub fn compare_identity(before: &Image<'_>, after: &Image<'_>) -> Check {
    compare_commands(before, after)?;
    ensure(before.uuid().is_none() || before.uuid() != after.uuid(), None, "the UUID is still the original's")?;
    let starts_with_text = |image: &Image<'_>| {
        image.sections.first().is_some_and(|text| {
            let is_whole = (text.addr.0 | text.size) % 4 == 0 && text.size == text.data.len() as u64;
            text.name == b"__text" && text.is_code() && is_whole && image.segments[text.segment].addr == before.base()
        })
    };
    ensure(starts_with_text(before) && starts_with_text(after), None, "__text does not come first")
}

fn encrypted(image: &Image<'_>) -> Check<Option<Range<Addr>>> {
    let Some(command) = image.command(LC_ENCRYPTION_INFO_64) else { return Ok(None) };
    let EncryptionInfoCommand64 { cryptoff, cryptsize, .. } = command.parse()?;
    Ok(Some(image.base() + cryptoff.into()..image.base() + cryptoff.into() + cryptsize.into()))
}

fn compare_segments(before: &Image<'_>, after: &Image<'_>) -> Check {
    let pages = |size: u64| size.next_multiple_of(PAGE);
    let (mut file_ends, mut last) = ([0_usize; 2], None::<[Addr; 2]>);
    for (number, (old, new)) in before.segments.iter().zip(&after.segments).enumerate() {
        let (old_length, length) = (old.data.len() as u64, new.data.len() as u64);
        let tail = |image: &Image<'_>, segment: &Segment<'_>| {
            let last = image.sections.iter().rfind(|section| section.segment == number);
            segment.range().end - last.map_or(segment.addr, |last| last.range().end)
        };
        let is_sized = if old.name == b"__LINKEDIT" {
            number + 1 == after.segments.len() && new.size >= length
        } else {
            let keeps_rounding = |old: u64, new: u64| !old.is_multiple_of(PAGE) || new.is_multiple_of(PAGE);
            keeps_rounding(old.size, new.size)
                && keeps_rounding(old_length, length)
                && if old.size == old_length { new.size == length } else { new.size >= length }
                && tail(after, new) <= tail(before, old).max(PAGE as i64 - 1)
                && (before.sections.iter().any(|section| section.segment == number) || old.size == new.size)
        };
        ensure(is_sized, None, "a segment has the wrong size")?;
        let follows = last.map_or(old.addr == new.addr, |[old_end, new_end]| new.addr - new_end == old.addr - old_end);
        ensure(follows, None, "a gap between segments is new")?;
        let is_mapped_alike =
            |image: &Image<'_>, segment: &Segment<'_>| segment.addr - image.base() == segment.offset as i64;
        let is_last_mapped = old.name == b"__LINKEDIT" || old.data.is_empty();
        let [old_gap, new_gap] =
            [(before, old, file_ends[0]), (after, new, file_ends[1])].map(|(image, segment, end)| {
                let gap = image.data.get(pages(end as u64) as usize..segment.offset);
                gap.filter(|gap| gap.iter().all(|&byte| byte == 0)).map(<[u8]>::len)
            });
        // The kernel checks even an empty segment's offset against the size of the file.
        let is_empty_alike =
            new.data.is_empty() && (new.offset == 0) == (old.offset == 0) && new.offset <= after.data.len();
        let in_file = is_empty_alike || new_gap.is_some() && new_gap == old_gap;
        let keeps_offset = is_last_mapped || !is_mapped_alike(before, old) || is_mapped_alike(after, new);
        ensure(in_file && keeps_offset, None, "a segment's file offset is not where a linker puts it")?;
        file_ends =
            if new.data.is_empty() { file_ends } else { [old, new].map(|segment| segment.offset + segment.data.len()) };
        last = Some([old, new].map(|segment| segment.addr + pages(segment.size.min(1 << 62))));
    }
    ensure(file_ends[1] == after.data.len(), None, "the file does not end with its last segment")
}

fn compare_sections(before: &Image<'_>, after: &Image<'_>) -> Check {
    let unencrypted = encrypted(after)?.map(|range| range.end);
    for (index, (old, new)) in before.sections.iter().zip(&after.sections).enumerate() {
        let segment = after.segments[new.segment].range();
        let is_aligned = new.addr.0.trailing_zeros() >= new.header.align.min(old.addr.0.trailing_zeros());
        let is_mapped = segment.start <= new.addr && new.range().end <= segment.end;
        let in_file = new.data.is_empty() || after.offset_of(new.addr) == Some(new.offset);
        ensure(is_aligned && is_mapped && in_file, old.addr, "the section is out of place")?;
        let Some(previous) = index.checked_sub(1) else { continue };
        let gap = |image: &Image<'_>| {
            let (section, previous) = (&image.sections[index], &image.sections[previous]);
            section.addr - previous.range().end.max(image.segments[section.segment].addr)
        };
        let starts_page = unencrypted.is_some_and(|end| (end..end + PAGE).contains(&new.addr));
        let slack = if starts_page { 2 * PAGE } else { 1 << new.header.align.clamp(2, 31) };
        ensure(gap(after) >= 0, old.addr, "the sections do not ascend")?;
        ensure(gap(after) <= gap(before).max(slack as i64 - 1), old.addr, "the gap before this section is new")?;
    }
    Ok(())
}

/// Checks that the load commands are equal but for their places and sizes, which are checked by their meaning.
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
    same.then_some(()).ok_or(wrong(None, "the header or a load command differs"))
}
