//! Finds room for the new `__unwind_info` and `__eh_frame`.
//!
//! Nothing but the unwinder refers to them, so they alone in the block may change size. What they
//! free at the end of `__TEXT` leaves the file but stays in memory as a gap, which dyld allows:
//! closing it would change the distances from constants to data. For the same reason they cannot
//! grow in place, and Apple's linker leaves them no slack. `__unwind_info` then moves out of the
//! block, to where `__text` began.

use std::ops::{Range, RangeInclusive};

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::{LC_CODE_SIGNATURE, SIZEOF_LINKEDIT_DATA_COMMAND};

use super::admit::PAGE;
use super::layout::Layout;
use super::program::Program;
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::{Image, Section};
use crate::remap::{NewFunction, Unwind, UnwindTables};

pub struct Frames {
    /// Each table's index among the sections, its new address and its bytes.
    pub sections: Vec<(usize, Addr, Vec<u8>)>,
    pub lsda_patches: Vec<(Addr, Vec<u8>)>,
}

pub fn is_unwind_table(section: &Section<'_>) -> bool {
    section.segment_name == b"__TEXT" && matches!(section.name, b"__unwind_info" | b"__eh_frame")
}

/// From the first unwind table to the end of `__TEXT`: where the block does not simply move.
pub fn tail(image: &Image<'_>) -> RangeInclusive<Addr> {
    let end = image.segments[image.sections[0].segment].range().end;
    image.sections.iter().find(|section| is_unwind_table(section)).map_or(end, |table| table.addr)..=end
}

/// Lays out the code and its unwind tables. `None` if the code does not fit.
pub fn lay_out(image: &Image<'_>, unwind: &Unwind<'_>, program: &mut Program) -> Result<Option<(Layout, Frames)>> {
    let (text, mut reserved) = (&image.sections[0], 0);
    loop {
        let Some(mut layout) = Layout::relax(program, text, &image.segments[text.segment], reserved) else {
            return Ok(None);
        };
        let start = layout.map.new_text().start;
        let body = |(range, encoding): &(Range<u64>, u32)| NewFunction {
            range: start + range.start..start + range.end,
            encoding: *encoding,
        };
        let bodies: Vec<_> = program.outlined.frames.iter().map(body).collect();
        let mut tables = unwind.rewrite(&layout.map, start, &bodies)?;
        let needed = tables.unwind_info.len() as u64;
        let Some(places) = place(image, &tables, &mut layout, reserved >= needed) else {
            if reserved >= needed {
                bail!(Refused, "__eh_frame would outgrow the room that it has");
            }
            require_room_to_sign(image)?;
            reserved = needed;
            continue;
        };
        // That address may mean `segment$end$__TEXT` or the next segment's start, so no gap may part them.
        if program.taken_in_tail.contains(tail(image).end()) {
            layout.cut = 0;
        }
        // `__eh_frame` counts from itself, and only now is its place known.
        let eh_frame = places.iter().find(|&&(index, _)| image.sections[index].name == b"__eh_frame");
        if let Some(&(_, addr)) = eh_frame.filter(|_| !tables.eh_frame.is_empty()) {
            tables = unwind.rewrite(&layout.map, addr, &bodies)?;
        }
        let with_bytes = |(index, addr)| (index, addr, bytes_of(&image.sections[index], &tables).to_vec());
        let sections = places.into_iter().map(with_bytes).collect();
        let frames = Frames { sections, lsda_patches: tables.lsda_patches };
        frames.require_same_bounds(image, &layout, &program.taken_in_tail)?;
        return Ok(Some((layout, frames)));
    }
}

impl Frames {
    /// An address in a table moves with the block, as `section$start$__TEXT$__eh_frame` does. The table may not.
    fn require_same_bounds(&self, image: &Image<'_>, layout: &Layout, taken: &[Addr]) -> Result<()> {
        for (index, start, bytes) in &self.sections {
            let (table, next) = (&image.sections[*index], image.sections.get(index + 1));
            let (old, new) = (table.range(), *start..*start + bytes.len() as u64);
            let starts_more = old.end == *tail(image).end() || next.is_some_and(|next| next.addr == old.end);
            let is_stale = |&at: &Addr| match at {
                _ if at == old.start => layout.map.start(at) != new.start,
                _ if at == old.end => layout.map.start(at) != new.end && !starts_more,
                _ => old.contains(&at),
            };
            if let Some(at) = taken.iter().copied().find(is_stale) {
                bail!(Refused, "it takes the address {at} in {}, which is written afresh", table.full_name());
            }
        }
        Ok(())
    }
}

/// `codesign` takes all before `__text` for free room, and would add its command over a table there.
fn require_room_to_sign(image: &Image<'_>) -> Result<()> {
    let needed = SIZEOF_HEADER_64 + image.header.sizeofcmds as usize + SIZEOF_LINKEDIT_DATA_COMMAND;
    if image.command(LC_CODE_SIGNATURE).is_none() && image.sections[0].offset < needed {
        bail!(Refused, "__unwind_info has to follow the load commands, which have no room for a signature's");
    }
    Ok(())
}

fn bytes_of<'a>(section: &Section<'_>, tables: &'a UnwindTables) -> &'a [u8] {
    if section.name == b"__eh_frame" { &tables.eh_frame } else { &tables.unwind_info }
}

/// Packs each run of tables from its old start, and sets the layout's `cut`. `None` if they do not fit.
fn place(image: &Image<'_>, tables: &UnwindTables, layout: &mut Layout, move_out: bool) -> Option<Vec<(usize, Addr)>> {
    let (mut places, mut run_end) = (Vec::new(), None);
    for (index, section) in image.sections.iter().enumerate().filter(|(_, section)| is_unwind_table(section)) {
        let (mut end, bytes) = (run_end.take().unwrap_or(layout.map.start(section.addr)), bytes_of(section, tables));
        if move_out && section.name == b"__unwind_info" && !bytes.is_empty() {
            places.push((index, layout.map.old_text().start));
        } else {
            let addr = Addr(end.0.next_multiple_of(1 << section.header.align));
            places.push((index, addr));
            end = addr + bytes.len() as u64;
        }
        let segment_end = layout.map.end(image.segments[section.segment].range().end);
        match image.sections.get(index + 1).filter(|next| next.segment == section.segment) {
            Some(next) if is_unwind_table(next) => run_end = Some(end),
            Some(next) if end > layout.map.start(next.addr) => return None,
            Some(_) => {}
            None => layout.cut = u64::try_from(segment_end - end).ok()? / PAGE * PAGE,
        }
    }
    Some(places)
}
