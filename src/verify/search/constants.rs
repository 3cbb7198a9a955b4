//! Finds the new place of the data.
//!
//! A section that has kept its size has moved whole. Any other holds folded constants. It is cut into
//! parts wherever the original refers into it, and each reference that is paired places one part.

use std::ops::Range;

use rayon::prelude::*;

use super::words::{Reference, Use, page_sum};
use crate::addr::Addr;
use crate::arm64::{Insn, RegSet};
use crate::certificate::{Fate, Row};
use crate::preserve::{Preserved, TargetReader};
use crate::read::runtime::Fixups;
use crate::read::{Image, Section};
use crate::verify::shrunk::original::{OldCode, Original};
use crate::verify::shrunk::within;

/// How many parts without a place may lie between a part and the neighbour that it is guessed to move with.
const MAX_UNPLACED: usize = 16;

struct Part {
    section: usize,
    old: Range<Addr>,
    shift: Option<i64>,
}

pub struct Constants<'a> {
    images: [&'a Image<'a>; 2],
    fixups: [&'a Fixups<'a>; 2],
    preserved: Option<&'a Preserved>,
    /// All the data, ascending.
    parts: Vec<Part>,
    /// Parts, by index, with a suggested shift at which their bytes differ. A jump table's bytes differ even at the
    /// right shift.
    doubtful: Vec<(usize, i64)>,
}

impl<'a> Constants<'a> {
    pub fn new(
        images: [&'a Image<'a>; 2],
        fixups: [&'a Fixups<'a>; 2],
        code: &OldCode,
        preserved: Option<&'a Preserved>,
    ) -> Self {
        let (mut parts, mut cuts) = (Vec::new(), None);
        for (section, (old, new)) in images[0].sections.iter().zip(&images[1].sections).enumerate().skip(1) {
            // Exception tables that cannot be written anew are copied.
            let is_copied = old.name == b"__gcc_except_tab" && old.data == new.data;
            if old.is_unwind_table() && !is_copied || old.size == 0 {
                continue;
            }
            if old.size == new.size {
                parts.push(Part { section, old: old.range(), shift: Some(new.addr - old.addr) });
                continue;
            }
            let cuts = within(cuts.get_or_insert_with(|| targets(code, fixups[0], preserved)), &old.range(), |&at| at);
            let mut bounds = [&[old.addr], cuts, &[old.range().end]].concat();
            bounds.dedup();
            let first = parts.len();
            parts.extend(bounds.windows(2).map(|pair| Part { section, old: pair[0]..pair[1], shift: None }));
            parts[first].shift = Some(new.addr - old.addr);
        }
        Self { images, fixups, preserved, parts, doubtful: Vec::new() }
    }

    fn part_at(&self, old: Addr) -> Option<usize> {
        let index = self.parts.partition_point(|part| part.old.start <= old).checked_sub(1)?;
        (old < self.parts[index].old.end).then_some(index)
    }

    pub fn forward(&self, old: Addr) -> Option<Addr> {
        Some(old.offset(self.parts[self.part_at(old)?].shift?))
    }

    /// Whether a reference to `old` may now lead to `new`, for all that is known of the data.
    pub fn may_have_moved(&self, old: Addr, new: Addr) -> bool {
        let Some(part) = self.part_at(old).map(|index| &self.parts[index]) else { return true };
        let is_end = || self.forward(old.offset(-1)) == Some(new.offset(-1));
        part.shift.map_or_else(|| self.is_at(part, new - old), |shift| shift == new - old) || is_end()
    }

    pub fn part_count(&self) -> usize {
        self.parts.len()
    }

    /// Guesses that a part with pointers, which has no place yet, has moved with the part before it. Returns that guess
    /// as a reference, followed by the pointers that the part would have.
    pub fn guess_from_neighbour(&self, index: usize) -> Option<Vec<Reference>> {
        let part = Some(&self.parts[index]).filter(|part| part.shift.is_none())?;
        let shift = self.parts[..index].iter().rev().take(MAX_UNPLACED).find_map(|earlier| earlier.shift)?;
        let own = Reference { old: part.old.start, new: part.old.start.offset(shift), usage: Use::Address };
        let pointers = self.pointers(part, shift);
        (!pointers.is_empty()).then(|| [vec![own], pointers].concat())
    }

    /// The pointers in the data whose new place is known before the search begins.
    pub fn pointers_of_whole_sections(&self) -> Vec<Reference> {
        self.parts.iter().filter_map(|part| Some(self.pointers(part, part.shift?))).flatten().collect()
    }

    fn pointers(&self, part: &Part, shift: i64) -> Vec<Reference> {
        let own = within(&self.fixups[0].rebases, &part.old, |rebase| rebase.place).iter();
        let pairs = own.filter_map(|old| {
            let (new, addend) = (
                self.fixups[1].rebase_at(old.place.offset(shift))?,
                self.preserved.map_or(0, |preserved| preserved.addend_at(old.place)),
            );
            let anchor = old.anchor(addend);
            Some(Reference { old: anchor, new: old.anchor_of_moved(anchor, new), usage: Use::Address })
        });
        pairs.collect()
    }

    /// Places the part that holds `old`, if its bytes are at `new`. Returns the pointers in that part.
    pub fn suggest(&mut self, old: Addr, new: Addr) -> Vec<Reference> {
        let Some(index) = self.part_at(old).filter(|&index| self.parts[index].shift.is_none()) else {
            return Vec::new();
        };
        if !self.is_at(&self.parts[index], new - old) {
            self.doubtful.push((index, new - old));
            return Vec::new();
        }
        self.place(index, new - old)
    }

    fn place(&mut self, index: usize, shift: i64) -> Vec<Reference> {
        self.parts[index].shift = Some(shift);
        self.pointers(&self.parts[index], shift)
    }

    /// Places the doubtful parts for which nothing better has been suggested, and returns the pointers in them.
    pub fn accept_doubtful(&mut self) -> Vec<Reference> {
        let mut references = Vec::new();
        for (index, shift) in std::mem::take(&mut self.doubtful) {
            if self.parts[index].shift.is_none() {
                references.extend(self.place(index, shift));
            }
        }
        references
    }

    fn sections(&self, part: &Part) -> [&Section<'a>; 2] {
        self.images.map(|image| &image.sections[part.section])
    }

    /// The old bytes of a part, and the rest of the new section from where `shift` would put the part.
    fn bytes(&self, part: &Part, shift: i64) -> [&[u8]; 2] {
        let [old, new] = self.sections(part);
        let old = old.data.get((part.old.start - old.addr) as usize..(part.old.end - old.addr) as usize);
        [old, new.data.get((part.old.start.offset(shift) - new.addr) as usize..)].map(Option::unwrap_or_default)
    }

    /// The offsets of the pointers in a range, ascending. `side` is 0 for the old image and 1 for the new one.
    fn places(&self, side: usize, range: Range<Addr>) -> Vec<usize> {
        let rebases = within(&self.fixups[side].rebases, &range, |one| one.place).iter().map(|one| one.place);
        let binds = within(&self.fixups[side].binds, &range, |one| one.place).iter().map(|one| one.place);
        let mut places: Vec<_> = rebases.chain(binds).map(|place| (place - range.start) as usize).collect();
        places.sort_unstable();
        places
    }

    /// The length of a part without the zeros that end it, which may be padding.
    fn least_size(&self, part: &Part) -> usize {
        let last_byte = self.bytes(part, 0)[0].iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        self.places(0, part.old.clone()).last().map_or(0, |place| place + 8).max(last_byte)
    }

    /// Whether the new image has a part's bytes, and pointers in the same places, at this shift.
    fn is_at(&self, part: &Part, shift: i64) -> bool {
        let ([old, new], size, start) = (self.bytes(part, shift), self.least_size(part).max(1), part.old.start);
        let places = self.places(0, start..start + size as u64);
        let mut done = 0;
        let mut between =
            places.iter().chain([&size]).map(|&place| std::mem::replace(&mut done, place + 8).min(place)..place);
        new.len() >= size
            && places == self.places(1, start.offset(shift)..start.offset(shift) + size as u64)
            && between.all(|range| old.get(range.clone()) == new.get(range))
    }

    /// The certificate's rows for all data. A part that nothing has placed moves with the part before it.
    pub fn into_rows(self) -> Vec<Row> {
        let (mut rows, mut shift) = (Vec::new(), 0);
        for part in &self.parts {
            shift = part.shift.unwrap_or(shift);
            let [old, new] = self.sections(part);
            let (start, mut size) = (part.old.start.offset(shift), (part.old.end - part.old.start) as usize);
            if old.size != new.size {
                let (least, [_, new]) = (self.least_size(part), self.bytes(part, shift));
                let zeros = new.iter().take(size).skip(least).take_while(|&&byte| byte == 0).count();
                let tail = start + least as u64..start + (least + zeros) as u64;
                size = size.min(least + self.places(1, tail).first().map_or(zeros, |&place| place));
            }
            let row = Row { old: part.old.start, size: size as u64, new: start, fate: Fate::Kept };
            if row.old == old.addr { rows.push(row) } else { row.push_to(&mut rows) }
        }
        rows.retain(|row| row.size > 0);
        rows
    }
}

/// Every address that the original's pointers hold or its code builds, ascending.
fn targets(code: &OldCode, fixups: &Fixups, preserved: Option<&Preserved>) -> Vec<Addr> {
    let of_function = |targets: &mut TargetReader, number| {
        let original = Original::new(code, number, targets.within(&code.function(number)));
        original.map_or_else(Vec::new, |original| addresses_built(&original))
    };
    let functions = (0..code.code.function_count()).into_par_iter();
    let mut addresses: Vec<_> =
        functions.map_init(|| TargetReader::new(preserved), of_function).flatten_iter().collect();
    // A pointer belongs to its symbol, wherever the addend carries it.
    let addend = |place| preserved.map_or(0, |preserved| preserved.addend_at(place));
    addresses.extend(fixups.rebases.iter().map(|rebase| rebase.anchor(addend(rebase.place))));
    addresses.par_sort_unstable();
    addresses.dedup();
    addresses
}

/// The addresses that an old function builds from a page or from its own place.
pub fn addresses_built(original: &Original) -> Vec<Addr> {
    let insns = || (0..original.words.len()).map(|index| (index, original.insn(index)));
    let with_page = |all, (_, insn)| if let Insn::Adrp { rd, .. } = insn { all | RegSet::of(rd) } else { all };
    let pages = insns().fold(RegSet::NONE, with_page);
    let built = insns().filter_map(|(index, insn)| match insn {
        Insn::Adr { target, .. } | Insn::Literal { target, .. } => Some(target),
        Insn::Add { rn, .. } | Insn::Access { rn, .. } if pages.contains(rn) => page_sum(original, index),
        _ => None,
    });
    built.collect()
}
