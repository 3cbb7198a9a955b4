//! Gives each section and segment its address, once the sizes are known.
//!
//! No test launches the result on a Mac, so it has to look like a linker's: sections ascend, no gap
//! is wider than alignment asks for, and file offsets stay distances from the header. The slack of
//! the last page goes where the input had it: before `__text` for Apple's linkers, and last for lld.

use std::ops::Range;

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::*;

use crate::addr::Addr;
use crate::arm64::{ADRP_PAGE, PAGE};
use crate::error::{Result, bail};
use crate::read::{Image, Section};
use crate::shrink::model::data::{Data, Mobility, Role};

/// The room that `-headerpad_max_install_names` leaves for each library's path.
const MAX_PATH: u64 = 1024;
/// Apple's linkers end `__TEXT` this close to a page boundary, or closer.
const FLUSH: i64 = 64;

/// The new place of each section and segment.
pub struct Sections {
    pub ranges: Vec<Range<Addr>>,
    pub segments: Vec<SegmentPlace>,
    /// The end of what the App Store may encrypt.
    pub encrypted_end: Addr,
}

#[derive(Clone)]
pub struct SegmentPlace {
    pub range: Range<Addr>,
    pub offset: usize,
    pub file_size: usize,
}

/// The rules for placing sections, which do not depend on their new sizes.
pub struct Rules<'a> {
    image: &'a Image<'a>,
    data: &'a Data<'a>,
    /// The lowest address for `__text`.
    floor: Addr,
    slack_goes_first: bool,
    /// The first section of `__TEXT` that the App Store leaves unencrypted. It starts a page.
    unencrypted: Option<usize>,
}

fn align_of(section: &Section) -> u64 {
    1 << section.header.align
}

/// The first address from `from` on that is a whole number of `modulus` away from `old`.
pub fn congruent(from: Addr, old: Addr, modulus: u64) -> Addr {
    from + (old - from).rem_euclid(modulus as i64) as u64
}

impl<'a> Rules<'a> {
    /// With `close_to_data`, the slack always goes first, so that no distance from code to data grows.
    pub fn new(image: &'a Image<'a>, data: &'a Data<'a>, header_pad: u64, close_to_data: bool) -> Result<Self> {
        let text = &image.sections[0];
        let encrypted = match image.command(LC_ENCRYPTION_INFO_64).map(|command| command.parse()).transpose()? {
            Some(EncryptionInfoCommand64 { cryptoff, cryptsize: size @ 1.., .. }) => {
                image.base() + cryptoff.into()..image.base() + cryptoff.into() + size.into()
            }
            _ => image.base()..image.segments[text.segment].range().end,
        };
        let in_text = || image.sections.iter().take_while(|section| section.segment == text.segment);
        let unencrypted = in_text().position(|section| section.addr >= encrypted.end).filter(|&index| index > 0);
        let last = in_text().take(unencrypted.unwrap_or(usize::MAX)).last().unwrap_or(text);
        let has_slack_first = encrypted.end - last.range().end < FLUSH;

        // Where the slack comes first, nothing tells it apart from the room that `-headerpad` asked for.
        let commands_end = image.base() + (SIZEOF_HEADER_64 as u64 + u64::from(image.header.sizeofcmds));
        let kinds = [LC_ID_DYLIB, LC_LOAD_DYLIB, LC_LOAD_WEAK_DYLIB, LC_REEXPORT_DYLIB, LC_LOAD_UPWARD_DYLIB];
        let paths = image.commands.iter().filter(|command| kinds.contains(&command.kind)).count().max(1) as u64;
        let may_be_slack = has_slack_first && text.addr - commands_end < PAGE as i64;
        let floor = if may_be_slack { commands_end + header_pad.max(MAX_PATH * paths) } else { text.addr };
        let floor = floor.max(encrypted.start).min(text.addr);
        Ok(Self { image, data, floor, slack_goes_first: has_slack_first || close_to_data, unencrypted })
    }

    /// Whether a section keeps its distance from the one before it.
    fn follows(&self, index: usize) -> bool {
        let is_block = self.data.mobility == Mobility::Block;
        let is_tied = self.data.is_copied(index - 1) && Some(index) != self.unencrypted;
        !self.data.starts_afresh(index) && (is_tied || is_block && index > 1)
    }

    /// A section, with those that keep their distance from it, has to move by a multiple of this many bytes.
    fn modulus(&self, index: usize) -> u64 {
        let (sections, text_align) = (&self.image.sections, align_of(&self.image.sections[0]));
        let followers = (index + 1..sections.len()).take_while(|&next| self.follows(next));
        let own = followers.chain([index]).map(|member| align_of(&sections[member])).fold(4, u64::max);
        match self.data.mobility {
            _ if Some(index) == self.unencrypted => own.max(PAGE),
            Mobility::Block => sections.iter().map(align_of).fold(PAGE, u64::max),
            Mobility::Pages if self.data.is_copied(index) => own.max(ADRP_PAGE).max(text_align),
            _ => own,
        }
    }

    /// Places every section, given its least size. A section that is written anew is padded if a gap would follow it.
    pub fn place(&self, sizes: &[u64]) -> Result<Sections> {
        let (image, text) = (self.image, &self.image.sections[0]);
        let mut placed = Sections { ranges: Vec::new(), segments: Vec::new(), encrypted_end: Addr(0) };
        let (mut shift, mut file_shift) = (0, 0);
        for (number, segment) in image.segments.iter().enumerate() {
            let (start, first) = (segment.addr.offset(shift), placed.ranges.len());
            let own =
                first..first + image.sections[first..].iter().take_while(|section| section.segment == number).count();
            for index in own.clone() {
                self.place_section(index, sizes[index], start, &mut placed.ranges)?;
            }
            if number == text.segment && self.slack_goes_first {
                self.move_slack_first(&mut placed.ranges[..self.unencrypted.unwrap_or(own.end)]);
            }
            // A segment loses or gains whole pages, so one that ended short of a page still does.
            let resized = |old_size: u64, is_counted: &dyn Fn(&Section) -> bool| {
                let last = own.clone().rfind(|&index| is_counted(&image.sections[index]));
                let Some(last) = last else { return old_size };
                let (old, new) = (image.sections[last].range().end - segment.addr, placed.ranges[last].end - start);
                let round =
                    |size: i64| (size as u64).next_multiple_of(if old_size.is_multiple_of(PAGE) { PAGE } else { 1 });
                old_size.saturating_sub(round(old)) + round(new)
            };
            let size = resized(segment.size, &|_| true);
            let file_size = resized(segment.data.len() as u64, &|section| !section.data.is_empty());
            let offset = if segment.offset == 0 { 0 } else { segment.offset.wrapping_add_signed(file_shift as isize) };
            placed.segments.push(SegmentPlace { range: start..start + size, offset, file_size: file_size as usize });
            let pages = |size: u64| size.next_multiple_of(PAGE) as i64;
            shift += pages(size) - pages(segment.size);
            file_shift += pages(file_size) - pages(segment.data.len() as u64);
        }
        let text_end = placed.segments[text.segment].range.end;
        placed.encrypted_end =
            self.unencrypted.map_or(text_end, |index| Addr(placed.ranges[index].start.0 & !(PAGE - 1)));
        Ok(placed)
    }

    fn place_section(&self, index: usize, size: u64, segment_start: Addr, ranges: &mut Vec<Range<Addr>>) -> Result<()> {
        let (section, sections) = (&self.image.sections[index], &self.image.sections);
        let is_fixed = self.data.mobility == Mobility::Block && index > 0;
        if is_fixed && size > section.size {
            bail!(Refused, "{} would outgrow its room, and the data around it cannot move", section.full_name());
        }
        let size = if is_fixed { section.size } else { size };
        let Some(last) = ranges.last().cloned() else {
            let start = congruent(self.floor, Addr(0), align_of(section).max(4));
            ranges.push(start..start + size);
            return Ok(());
        };
        let previous = &sections[index - 1];
        let start = if previous.segment != section.segment {
            let old_segment = self.image.segments[section.segment].addr;
            let from =
                if align_of(section) > PAGE { segment_start } else { segment_start.offset(section.addr - old_segment) };
            congruent(from, section.addr, align_of(section))
        } else if self.follows(index) {
            last.start.offset(section.addr - previous.addr)
        } else {
            congruent(last.end, section.addr, self.modulus(index))
        };
        if previous.segment == section.segment && !self.follows(index) && Some(index) != self.unencrypted {
            self.close_gap(index, start, &mut ranges[index - 1]);
            self.require_own_pages(index, start, ranges)?;
        }
        ranges.push(start..start + size);
        Ok(())
    }

    /// Moves `__text` up to the section after it, and pads whatever else would leave a gap.
    fn close_gap(&self, index: usize, start: Addr, previous: &mut Range<Addr>) {
        let (section, old) = (&self.image.sections[index], &self.image.sections[index - 1]);
        let old_gap = (section.addr - old.range().end) as u64;
        if index == 1 {
            let (align, kept) = (align_of(old).max(4), if self.data.mobility == Mobility::Block { old_gap } else { 0 });
            let rise = ((start - previous.end) as u64).saturating_sub(kept) / align * align;
            *previous = previous.start + rise..previous.end + rise;
        }
        if (start - previous.end) as u64 > old_gap.max(align_of(section) - 1) && !self.data.is_copied(index - 1) {
            previous.end = Addr(start.0 & !3).max(previous.end);
        }
    }

    /// Refuses to move apart two runs that share a page, since an `adrp` of that page can follow only one of them.
    fn require_own_pages(&self, index: usize, start: Addr, ranges: &[Range<Addr>]) -> Result<()> {
        let (sections, section) = (&self.image.sections, &self.image.sections[index]);
        let parts = |earlier: usize| {
            sections[earlier].range().end >= section.addr.page()
                && ranges[earlier].start - sections[earlier].addr != start - section.addr
        };
        let last_copied = (1..index).rfind(|&earlier| self.data.is_copied(earlier));
        if self.data.mobility == Mobility::Pages && self.data.is_copied(index) && last_copied.is_some_and(parts) {
            bail!(Refused, "a table before {} would outgrow its room", section.full_name());
        }
        Ok(())
    }

    /// Moves the sections of `__TEXT` up towards the end of their last page, as far as their alignments allow.
    fn move_slack_first(&self, ranges: &mut [Range<Addr>]) {
        let starts = (1..ranges.len()).filter(|&index| !self.follows(index));
        let unit = starts.map(|index| self.modulus(index)).fold(align_of(&self.image.sections[0]).max(4), u64::max);
        let end = ranges[ranges.len() - 1].end.0;
        let rise = (end.next_multiple_of(PAGE) - end) / unit * unit;
        ranges.iter_mut().for_each(|range| *range = range.start + rise..range.end + rise);
    }
}

impl Sections {
    /// Where a new address is in the new file.
    #[inline]
    pub fn offset_of(&self, new: Addr) -> usize {
        let segment = self.segments.iter().rfind(|segment| segment.range.start <= new && segment.file_size > 0);
        segment.map_or(0, |segment| segment.offset + (new - segment.range.start) as usize)
    }

    /// The old and new start of each block of data, for the address map.
    pub fn blocks(&self, image: &Image, data: &Data) -> Vec<(Addr, Addr)> {
        let text = &image.sections[0];
        let after_text = image.sections.get(1).filter(|next| next.segment == text.segment);
        let shift = after_text.map_or(self.ranges[0].end - text.range().end, |next| self.ranges[1].start - next.addr);
        let mut blocks = vec![(text.range().end, text.range().end.offset(shift))];
        let segments = image.segments.iter().zip(&self.segments).filter(|(old, _)| old.addr >= text.range().end);
        blocks.extend(segments.map(|(old, new)| (old.addr, new.range.start)));
        for ((section, role), new) in image.sections.iter().zip(&data.roles).zip(&self.ranges).skip(1) {
            blocks.push((section.addr, new.start));
            if let Role::Constants(constants) = role {
                blocks.extend(constants.units.iter().map(|unit| (unit.range.start, new.start + unit.offset)));
            }
        }
        // Of several blocks at one address, the last counts. A block that moves as far as the one before it is
        // dropped.
        blocks.sort_by_key(|block| block.0);
        blocks.reverse();
        blocks.dedup_by_key(|block| block.0);
        blocks.reverse();
        blocks.dedup_by_key(|block| block.1 - block.0);
        blocks
    }
}
