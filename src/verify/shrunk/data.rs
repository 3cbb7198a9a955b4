//! Reads where the certificate says that the data went, and checks that every byte is there.

use std::ops::Range;

use goblin::mach::constants::{S_CSTRING_LITERALS, S_THREAD_LOCAL_REGULAR, S_THREAD_LOCAL_ZEROFILL};

use super::pair::Pair;
use super::{Check, ensure, within};
use crate::addr::Addr;
use crate::arm64::{ADRP_PAGE, PAGE};
use crate::buckets::Buckets;
use crate::certificate::{Certificate, Fate};
use crate::preserve::DataFacts;
use crate::read::runtime::Fixups;
use crate::read::{Image, Section};
use crate::verify::bytes::commands_end;

/// Old bytes that move together.
#[derive(Clone)]
struct Block {
    old: Range<Addr>,
    shift: i64,
}

impl Block {
    fn new_range(&self) -> Range<Addr> {
        self.old.start.offset(self.shift)..self.old.end.offset(self.shift)
    }
}

/// The new address of all that is not in `__text`.
pub struct DataMap {
    pub old_text: Range<Addr>,
    pub new_text: Range<Addr>,
    /// Ascending by old address. Each segment after `__TEXT` starts with an empty block.
    blocks: Vec<Block>,
    block_starts: Buckets,
    /// For each section, its blocks. An unwind table that is written anew has none.
    of_section: Vec<Range<usize>>,
    /// The old sections of which some bytes have no block.
    with_padding_dropped: Vec<Range<Addr>>,
    /// Whether data moves in a way that only the objects can show to be safe.
    pub moves_finely: bool,
}

impl DataMap {
    pub fn new(before: &Image<'_>, after: &Image<'_>, certificate: &Certificate) -> Check<Self> {
        let (old_text, new_text) = (before.sections[0].range(), after.sections[0].range());
        let (mut blocks, mut of_section) = (Vec::<Block>::new(), vec![0..0; before.sections.len()]);
        for (number, (old, new)) in before.segments.iter().zip(&after.segments).enumerate() {
            let own = || {
                before
                    .sections
                    .iter()
                    .zip(&after.sections)
                    .enumerate()
                    .skip(1)
                    .filter(|(_, (section, _))| section.segment == number)
            };
            if old.addr >= old_text.end {
                let end = if number + 1 == before.segments.len() { Addr(u64::MAX) } else { old.range().end };
                blocks.push(Block {
                    old: old.addr..if own().next().is_none() { end } else { old.addr },
                    shift: new.addr - old.addr,
                });
            }
            for (index, (old, new)) in own() {
                let first = blocks.len();
                for row in certificate.rows_from(old.addr).iter().take_while(|row| row.old < old.range().end) {
                    let block = Block { old: row.range(), shift: row.new - row.old };
                    let fits = |part: &Range<Addr>, all: Range<Addr>| all.start <= part.start && part.end <= all.end;
                    let is_inside = row.fate == Fate::Kept
                        && fits(&block.old, old.range())
                        && fits(&block.new_range(), new.range());
                    ensure(is_inside, row.old, "the address map takes this data out of its section")?;
                    blocks.push(block);
                }
                blocks.extend((old.size == 0).then(|| Block { old: old.range(), shift: new.addr - old.addr }));
                ensure(
                    blocks.len() > first || old.is_unwind_table(),
                    old.addr,
                    "the address map leaves out this section",
                )?;
                of_section[index] = first..blocks.len();
            }
        }
        let ascends = blocks.windows(2).all(|pair| pair[0].old.end <= pair[1].old.start);
        ensure(
            ascends && blocks.first().is_some_and(|first| first.old.start >= old_text.end),
            None,
            "the original's sections overlap",
        )?;
        let covered =
            |own: &Range<usize>| blocks[own.clone()].iter().map(|block| block.old.end - block.old.start).sum::<i64>();
        let cut = before
            .sections
            .iter()
            .zip(&of_section)
            .filter(|(old, own)| !own.is_empty() && covered(own) < old.size as i64);
        let with_padding_dropped = cut.map(|(old, _)| old.range()).collect();
        let block_starts = Buckets::new(&blocks, |block| block.old.start);
        let mut map =
            Self { old_text, new_text, blocks, block_starts, of_section, with_padding_dropped, moves_finely: false };
        map.moves_finely = map.needs_relocations(before);
        Ok(map)
    }

    /// Whether data moves by other than whole pages, changes inside a section, or moves away from a neighbouring
    /// section.
    ///
    /// Without relocations, not every page offset can be found, and neighbours may rely on their distance.
    fn needs_relocations(&self, before: &Image<'_>) -> bool {
        let text_segment = before.sections[0].segment;
        let mut last = None;
        before.sections.iter().zip(&self.of_section).skip(1).any(|(section, own)| match &self.blocks[own.clone()] {
            [] => {
                last = None;
                false
            }
            [block] if block.old == section.range() => {
                let in_text = section.segment == text_segment;
                let is_tied =
                    |&(was_in_text, _): &(bool, i64)| was_in_text == in_text && section.header.align <= PAGE.ilog2();
                let parts =
                    last.replace((in_text, block.shift)).filter(is_tied).is_some_and(|(_, shift)| shift != block.shift);
                block.shift % ADRP_PAGE as i64 != 0 || parts && !(in_text && section.addr.0.is_multiple_of(PAGE))
            }
            _ => true,
        })
    }

    /// The new address of anything outside `__text`. An address that is in no block is mapped only if it
    /// is the end of a block, or if the blocks around it keep their distance.
    #[inline]
    pub fn forward(&self, old: Addr) -> Option<Addr> {
        if old < self.old_text.end {
            return (old < self.old_text.start).then_some(old);
        }
        let (earlier, later) =
            self.blocks.split_at(self.block_starts.count_up_to(&self.blocks, old, |block| block.old.start));
        let shift = match (earlier.last(), later.first()) {
            (Some(block), _) if old <= block.old.end => block.shift,
            (Some(block), Some(next)) if block.shift == next.shift => block.shift,
            (None, Some(next)) => next.shift,
            _ => return None,
        };
        Some(old.offset(shift))
    }

    /// How far a page of `adrp` moves, if it holds no code of `__text` and moves whole.
    #[inline]
    pub fn page_shift(&self, page: Addr) -> Option<i64> {
        self.shift_from(page).filter(|_| page >= self.old_text.end)
    }

    /// How far the data from an address to the end of its page moves, if all of it moves alike and by whole pages.
    #[inline]
    pub fn shift_from(&self, from: Addr) -> Option<i64> {
        let rest = &self.blocks[self.blocks.partition_point(|block| block.old.end <= from && block.old.start < from)..];
        let mut on_page =
            rest.iter().take_while(|block| block.old.start < from.page() + ADRP_PAGE).map(|block| block.shift);
        let shift = on_page.next().or_else(|| Some(self.forward(from)? - from))?;
        (shift % ADRP_PAGE as i64 == 0 && on_page.all(|other| other == shift)).then_some(shift)
    }

    /// Whether a section is an unwind table that is written anew.
    pub fn is_rewritten(&self, section: usize) -> bool {
        section > 0 && self.of_section[section].is_empty()
    }

    /// The block that holds all of a range.
    fn holding(&self, old: &Range<Addr>) -> Option<&Block> {
        let block = self.blocks[..self.blocks.partition_point(|block| block.old.start <= old.start)].last()?;
        (old.end <= block.old.end).then_some(block)
    }

    /// Whether the byte at an address was dropped as padding.
    #[inline]
    pub fn is_dropped(&self, old: Addr) -> bool {
        self.with_padding_dropped.iter().any(|section| section.contains(&old))
            && self.holding(&(old..old + 1)).is_none()
    }

    /// The new place of a field.
    pub fn field(&self, old: Range<Addr>) -> Option<Addr> {
        self.holding(&old).map(|block| old.start.offset(block.shift))
    }
}

/// Checks that all data is at its new place. The fields in `explained`, given by their old addresses, have
/// been compared by their meaning, so their bytes may differ.
pub fn compare(pair: &Pair<'_>, new_fixups: &Fixups<'_>, mut explained: Vec<Range<Addr>>) -> Check {
    let Pair { before, after, data, .. } = pair;
    let code = before.sections.iter().filter(|section| section.is_code());
    explained.extend(code.map(|section| section.addr..section.addr + (section.size & !3)));
    explained.sort_by_key(|range| range.start);
    explained.dedup_by(|next, last| {
        let overlaps = next.start <= last.end;
        last.end = if overlaps { last.end.max(next.end) } else { last.end };
        overlaps
    });
    for ((old, new), own) in before.sections.iter().zip(&after.sections).zip(&data.of_section) {
        let blocks = &data.blocks[own.clone()];
        let is_whole = matches!(blocks, [block] if block.old == old.range()) && old.size == new.size;
        if !is_whole && !blocks.is_empty() {
            check_constants(pair, [old, new], blocks, new_fixups)?;
        }
        for block in blocks.iter().filter(|_| !old.is_zerofill()) {
            let (old_bytes, new_bytes) = (bytes_of(old, &block.old), bytes_of(new, &block.new_range()));
            ensure(old_bytes.len() == new_bytes.len(), block.old.start, "the data is not in the file")?;
            let at = first_difference(block.old.start, old_bytes, new_bytes, &explained);
            let unexplained = "the data differs, which only a map or sidecar could explain";
            ensure(at.is_none(), at, if pair.preserved.is_some() { "the data differs" } else { unexplained })?;
        }
    }
    let is_template =
        |section: &&Section<'_>| matches!(section.kind(), S_THREAD_LOCAL_REGULAR | S_THREAD_LOCAL_ZEROFILL);
    let shifts: Vec<_> = before
        .sections
        .iter()
        .filter(is_template)
        .map(|section| data.forward(section.addr).map(|new| new - section.addr))
        .collect();
    ensure(shifts.windows(2).all(|pair| pair[0] == pair[1]), None, "the thread-local variables have moved apart")?;
    if let Some((preserved, facts)) = pair.preserved.zip(pair.data_facts()) {
        check_bounds(pair, facts)?;
        let mut anchors = pair.fixups.rebases.iter().map(|rebase| rebase.anchor(preserved.addend_at(rebase.place)));
        anchors.try_for_each(|anchor| pair.check_is_kept(anchor))?;
    }
    compare_outside_sections(before, after)
}

fn bytes_of<'a>(section: &Section<'a>, range: &Range<Addr>) -> &'a [u8] {
    section.data.get((range.start - section.addr) as usize..(range.end - section.addr) as usize).unwrap_or_default()
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) == 0
}

/// Whether all of a section outside some ranges, which ascend by their starts, is zeros.
fn is_blank_outside(section: &Section<'_>, ranges: impl Iterator<Item = Range<Addr>>) -> bool {
    let mut done = section.addr;
    ranges.chain([section.range().end..section.range().end]).all(|range| {
        let gap = done.min(range.start)..range.start;
        done = done.max(range.end);
        is_blank(bytes_of(section, &gap))
    })
}

/// Checks a section that has changed inside: it holds only constants, and only anonymous ones were folded.
fn check_constants(pair: &Pair<'_>, [old, new]: [&Section<'_>; 2], blocks: &[Block], new_fixups: &Fixups<'_>) -> Check {
    let is_strings = old.kind() == S_CSTRING_LITERALS && old.name == b"__cstring";
    ensure(is_strings || old.name == b"__const" && !old.is_code(), old.addr, "the section has changed inside")?;
    let mut places: Vec<_> = blocks.iter().map(Block::new_range).collect();
    places.sort_unstable_by_key(|place| place.start);
    ensure(
        is_blank_outside(old, blocks.iter().map(|block| block.old.clone())),
        old.addr,
        "data of this section is lost",
    )?;
    ensure(is_blank_outside(new, places.into_iter()), old.addr, "this section has gained data")?;
    let count = |fixups: &Fixups<'_>, range: &Range<Addr>| {
        let near = range.start.offset(-7)..range.end;
        let (rebases, binds) =
            (within(&fixups.rebases, &near, |one| one.place), within(&fixups.binds, &near, |one| one.place));
        rebases.len() + binds.len()
    };
    for block in blocks {
        let same = count(pair.fixups, &block.old) == count(new_fixups, &block.new_range());
        ensure(same, block.old.start, "the data has other pointers")?;
        // A string can be folded only whole, into the end of another.
        let ends_string = !is_strings || bytes_of(old, &block.old).last() == Some(&0);
        ensure(ends_string, block.old.start, "the string is cut short")?;
    }
    match pair.data_facts() {
        Some(facts) if !is_strings => check_atoms(pair, old, facts),
        Some(_) => check_string_alignment(old, blocks),
        None => Ok(()),
    }
}

fn check_string_alignment(section: &Section<'_>, blocks: &[Block]) -> Check {
    for block in blocks.iter().filter(|block| block.shift.trailing_zeros() < section.header.align) {
        let bytes = bytes_of(section, &block.old);
        let starts = (0..bytes.len()).filter(|&at| bytes[at] != 0 && (at == 0 || bytes[at - 1] == 0));
        for start in starts.map(|at| block.old.start + at as u64) {
            let align = section.header.align.min(start.0.trailing_zeros());
            ensure(block.shift.trailing_zeros() >= align, start, "the string has lost its alignment")?;
        }
    }
    Ok(())
}

/// Checks that each atom moves whole and keeps its alignment, and that no two named atoms share bytes.
fn check_atoms(pair: &Pair<'_>, section: &Section<'_>, facts: &DataFacts) -> Check {
    let (mut named, mut last) = (Vec::new(), None);
    for atom in within(&facts.atoms, &section.range(), |atom| atom.addr) {
        let shift = pair.data.holding(&atom.range()).map(|block| block.shift);
        let Some(shift) = shift.filter(|shift| shift.trailing_zeros() >= atom.align.into()) else {
            return ensure(false, atom.addr, "the constant is cut apart, or has lost its alignment");
        };
        let follows = atom.is_anonymous || last.is_none_or(|earlier| earlier == shift);
        let is_exported = || pair.exported.binary_search(&atom.addr).is_ok();
        last = (!atom.is_anonymous).then_some(shift);
        ensure(follows, atom.addr, "named data has moved away from its neighbour")?;
        named.extend((!atom.is_anonymous || is_exported()).then(|| (atom.addr.offset(shift), atom)));
    }
    let shared = named
        .windows(2)
        .find(|pair| pair[0].1.range().end <= pair[1].1.addr && pair[0].0 + pair[0].1.size.into() > pair[1].0);
    ensure(shared.is_none(), shared.map(|pair| pair[1].1.addr), "named data shares its address, or is out of order")
}

/// Checks that a symbol which marks an edge, such as `section$end$...`, still touches the data on both of its sides.
fn check_bounds(pair: &Pair<'_>, facts: &DataFacts) -> Check {
    facts.bounds.iter().try_for_each(|&bound| {
        let before = pair.data.holding(&(bound.offset(-1)..bound)).map(|block| bound.offset(block.shift));
        ensure(
            before.is_none() || before == pair.data.forward(bound),
            bound,
            "the data on the two sides of this symbol has parted",
        )
    })
}

/// Checks that the bytes outside the sections are zeros in both images. A segment with no sections has to be unchanged.
fn compare_outside_sections(before: &Image<'_>, after: &Image<'_>) -> Check {
    let last = before.segments.len() - 1;
    for (number, (old, new)) in before.segments.iter().zip(&after.segments).enumerate().take(last) {
        let is_padded = |image: &Image<'_>| {
            let segment = &image.segments[number];
            let mut done = if segment.addr == image.base() { commands_end(image) } else { 0 };
            let own = image.sections.iter().filter(|section| section.segment == number && !section.data.is_empty());
            let ranges = own.map(|section| ((section.addr - segment.addr) as usize, section.data.len()));
            ranges.chain([(segment.data.len(), 0)]).all(|(start, size)| {
                is_blank(segment.data.get(std::mem::replace(&mut done, start + size)..start).unwrap_or_default())
            })
        };
        let has_sections = before.sections.iter().any(|section| section.segment == number);
        let same = if has_sections { is_padded(before) && is_padded(after) } else { old.data == new.data };
        ensure(same, old.addr, "this segment holds bytes outside its sections, or has lost some")?;
    }
    Ok(())
}

/// The address of the first byte that differs outside `explained`, whose ranges ascend and are disjoint.
fn first_difference(start: Addr, old: &[u8], new: &[u8], explained: &[Range<Addr>]) -> Option<Addr> {
    let end = start + old.len() as u64;
    let offset = |addr: Addr| (addr.clamp(start, end) - start) as usize;
    let own =
        explained[explained.partition_point(|range| range.end <= start)..].iter().take_while(|range| range.start < end);
    let mut done = 0;
    for skipped in own.map(|range| offset(range.start)..offset(range.end)).chain(Some(old.len()..old.len())) {
        let mut same = done..skipped.start;
        if old[same.clone()] != new[same.clone()] {
            return same.find(|&at| old[at] != new[at]).map(|at| start + at as u64);
        }
        done = skipped.end;
    }
    None
}
