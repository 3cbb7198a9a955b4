//! Finds room for the new `__unwind_info` and `__eh_frame`.
//!
//! Nothing but the unwinder refers to them, so they alone in the block may change size. What they
//! free at the end of `__TEXT` leaves the file but stays in memory as a gap, which dyld allows:
//! closing it would change the distances from constants to data. For the same reason they cannot
//! grow in place, and Apple's linker leaves them no slack. `__unwind_info` then moves out of the
//! block, to where `__text` began.

use std::ops::Range;

use super::admit::PAGE;
use super::layout::Layout;
use super::program::Program;
use crate::addr::Addr;
use crate::arm64::Insn;
use crate::error::{Result, bail};
use crate::read::runtime::Fixups;
use crate::read::{Code, Image, Section};
use crate::remap::{NewFunction, Unwind, UnwindTables};

pub struct Frames {
    /// Each table's index among the sections, its new address and its bytes.
    pub sections: Vec<(usize, Addr, Vec<u8>)>,
    pub lsda_patches: Vec<(Addr, Vec<u8>)>,
}

pub fn is_unwind_table(section: &Section<'_>) -> bool {
    section.segment_name == b"__TEXT" && matches!(section.name, b"__unwind_info" | b"__eh_frame")
}

/// Lays out the code and its unwind tables. `None` if the code does not fit.
pub fn lay_out(
    image: &Image<'_>,
    fixups: &Fixups<'_>,
    unwind: &Unwind<'_>,
    program: &mut Program,
) -> Result<Option<(Layout, Frames)>> {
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
            reserved = needed;
            continue;
        };
        if layout.cut > 0 && takes_address(image, fixups, image.segments[text.segment].range().end)? {
            layout.cut = 0;
        }
        // `__eh_frame` counts from itself, and only now is its place known.
        let eh_frame = places.iter().find(|&&(index, _)| image.sections[index].name == b"__eh_frame");
        if let Some(&(_, addr)) = eh_frame.filter(|_| !tables.eh_frame.is_empty()) {
            tables = unwind.rewrite(&layout.map, addr, &bodies)?;
        }
        let with_bytes = |(index, addr)| (index, addr, bytes_of(&image.sections[index], &tables).to_vec());
        let sections = places.into_iter().map(with_bytes).collect();
        return Ok(Some((layout, Frames { sections, lsda_patches: tables.lsda_patches })));
    }
}

/// Whether a pointer or an instruction holds the address at which `__TEXT` ends. That may mean
/// `segment$end$__TEXT` or the next segment's start, so no gap may come between the two.
fn takes_address(image: &Image<'_>, fixups: &Fixups<'_>, end: Addr) -> Result<bool> {
    /// Instructions searched for the `add`. Most users of that page are loads from the GOT.
    const WINDOW: usize = 32;
    let code = Code::new(image)?;
    let insn = |pos| Insn::decode(code.word(pos), code.addr_of(pos));
    let mut is_taken = fixups.rebases.iter().any(|rebase| rebase.target == end);
    for section in code.sections() {
        code.for_each(section.clone(), Insn::is_adr_or_adrp, |pos, _| {
            is_taken |= match insn(pos) {
                Insn::Adr { target, .. } => target == end,
                Insn::Adrp { rd, page } if page == end => (pos + 1..section.end)
                    .take(WINDOW)
                    .any(|user| matches!(insn(user), Insn::Add { rn, imm: 0, .. } if rn == rd)),
                _ => false,
            }
        });
    }
    Ok(is_taken)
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
