//! That every byte which nothing else explains is the same, or is zero where the code was.

use std::ops::Range;

use super::layout::is_unwind_table;
use super::pair::Pair;
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::read::Section;
use crate::verify::bytes::commands_end;

/// `explained` holds the original's addresses of the fields that were compared by their meaning.
pub fn compare(pair: &Pair<'_>, mut explained: Vec<Range<Addr>>) -> Check {
    let Pair { before, after, layout, .. } = pair;
    let rewritten = before.sections.iter().filter(|section| section.is_code() || is_unwind_table(section));
    explained.extend(rewritten.map(|section| section.addr..section.addr + (section.size & !3)));
    let tables = || after.sections.iter().filter(|section| is_unwind_table(section)).map(Section::range);
    explained.extend(tables().filter_map(|table| Some(layout.back(table.start)?..layout.back(table.end)?)));
    explained.sort_by_key(|range| range.start);

    let offset = |addr: Addr| (addr - before.base()) as usize;
    let padding = commands_end(before)..offset(layout.old_text.start);
    let same = before.data.get(padding.clone()) == after.data.get(padding);
    ensure(same, None, "the padding after the load commands differs")?;
    let vacated = tables().filter(|table| table.start == layout.old_text.start).map(|table| table.end).max();
    let vacated = after.data.get(offset(vacated.unwrap_or(layout.old_text.start))..offset(layout.new_text.start));
    let is_blank = vacated.is_some_and(|bytes| bytes.iter().fold(0, |all, byte| all | byte) == 0);
    ensure(is_blank, None, "the room that __text gave up is not blank")?;

    for (old, new) in before.segments.iter().zip(&after.segments).filter(|(old, _)| old.name != b"__LINKEDIT") {
        let start = old.addr.max(layout.old_text.end);
        let old_bytes = old.data.get((start - old.addr) as usize..).unwrap_or_default();
        let new_bytes = new.data.get((start - (new.addr + layout.shift)) as usize..).unwrap_or_default();
        if let Some(at) = first_difference(start, old_bytes, new_bytes, &explained) {
            let unexplained = "the data differs, which only a map or sidecar could explain";
            return Err(wrong(at, if pair.preserved.is_some() { "the data differs" } else { unexplained }));
        }
    }
    Ok(())
}

fn first_difference(start: Addr, old: &[u8], new: &[u8], explained: &[Range<Addr>]) -> Option<Addr> {
    let length = old.len().min(new.len());
    let offset = |addr: Addr| (addr.max(start) - start).min(length as i64) as usize;
    let mut done = 0;
    for skipped in explained.iter().map(|range| offset(range.start)..offset(range.end)).chain(Some(length..length)) {
        let mut same = done..skipped.start.max(done);
        if old[same.clone()] != new[same.clone()] {
            return same.find(|&at| old[at] != new[at]).map(|at| start + at as u64);
        }
        done = done.max(skipped.end);
    }
    None
}
