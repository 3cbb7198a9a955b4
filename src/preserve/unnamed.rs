//! Finds the extent of the constants that an object leaves unnamed. Nothing else gives the length of a jump table.

use std::ops::Range;

use goblin::mach::relocation::ARM64_RELOC_PAGEOFF12;

use super::link::{FinishedLink, Placed, Treatment};
use crate::addr::Addr;
use crate::error::Result;
use crate::read::link_inputs::{Referent, Relocation};

/// One object's `__TEXT,__const`, and the offsets in it that its live code builds.
pub(super) struct Constants<'p, 'a> {
    placed: &'p Placed<'a>,
    section: Option<usize>,
    used: Vec<u64>,
}

/// The offsets in the section that relocations refer to.
#[derive(Default)]
struct Targets {
    /// Where a constant starts. An assembler writes a private label as the symbol before it plus an addend, and a
    /// compiler gives an instruction no other addend that leads out of its symbol.
    starts: Vec<u64>,
    /// Where a constant may or may not start: a pointer such as `array - 1` can lie in the middle of a jump table.
    doubtful: Vec<u64>,
}

impl<'p, 'a> Constants<'p, 'a> {
    pub fn new(placed: &'p Placed<'a>) -> Self {
        let mut names = placed.object.image.sections.iter().map(|section| (section.segment_name, section.name));
        Self { placed, section: names.position(|names| names == (b"__TEXT", b"__const")), used: Vec::new() }
    }

    /// Records a relocation of a live piece.
    #[inline]
    pub fn note(&mut self, relocation: &Relocation, in_code: bool) {
        if in_code && relocation.r_type == ARM64_RELOC_PAGEOFF12 {
            self.used.extend(self.offset(relocation.referent, relocation.addend));
        }
    }

    /// The used constants that have no name, hold no relocation and have a sure end, in image addresses.
    pub fn unnamed(mut self) -> Result<Vec<Range<Addr>>> {
        let (Some(number), object) = (self.section.filter(|_| !self.used.is_empty()), &self.placed.object) else {
            return Ok(Vec::new());
        };
        let section = &object.image.sections[number];
        let (mut named, mut bounds) = (Vec::new(), vec![section.size]);
        for (index, symbol) in object.symbols.iter().enumerate() {
            let Some(offset) = self.offset(Referent::Symbol(index as u32), 0) else { continue };
            let is_label =
                [&b"ltmp"[..], b"lJTI", b"LJTI"].iter().any(|start| object.symbols.name(&symbol).starts_with(start));
            bounds.push(offset);
            named.extend((!is_label).then_some(offset));
        }
        named.sort_unstable();
        self.used.sort_unstable();
        self.used.dedup();
        self.used.retain(|offset| *offset < section.size && named.binary_search(offset).is_err());
        if self.used.is_empty() {
            return Ok(Vec::new());
        }
        let Targets { starts, mut doubtful } = self.all_targets()?;
        doubtful.sort_unstable();
        bounds.extend(starts);
        bounds.sort_unstable();
        let fields = self.placed.sorted_relocations(section)?;
        let extent = |&start: &u64| {
            let end = bounds[bounds.partition_point(|&bound| bound <= start)];
            let next_field =
                fields.get(fields.partition_point(|field| u64::from(field.offset) + u64::from(field.size) <= start));
            let piece = self.placed.piece_at(number, start as i64).filter(|piece| piece.is_live)?;
            let next_doubtful = doubtful.get(doubtful.partition_point(|&target| target <= start));
            if next_doubtful.is_some_and(|&target| target < end) {
                return None;
            }
            next_field
                .is_none_or(|field| u64::from(field.offset) >= end)
                .then_some(piece.addr_of(start)?..piece.addr_of(end)?)
        };
        Ok(self.used.iter().filter_map(extent).collect())
    }

    /// The offsets in the section that any relocation of the object refers to, even one in dead code. An offset that
    /// has a symbol may be left out.
    fn all_targets(&self) -> Result<Targets> {
        let mut targets = Targets::default();
        for (section, &treatment) in self.placed.object.image.sections.iter().zip(&self.placed.treatments) {
            if !matches!(treatment, Treatment::Dropped | Treatment::Unwind) {
                let mut relocations = self.placed.object.relocations(section)?;
                loop {
                    // A common relocation refers to a symbol, and every symbol is a bound already.
                    relocations.take_common(|_| true);
                    let Some(Relocation { referent, addend, .. }) = relocations.next().transpose()? else { break };
                    let list =
                        if section.is_code() && addend >= 0 { &mut targets.starts } else { &mut targets.doubtful };
                    list.extend(self.offset(referent, addend));
                }
            }
        }
        Ok(targets)
    }

    #[inline]
    fn offset(&self, referent: Referent, addend: i64) -> Option<u64> {
        let (number, object) = (self.section?, &self.placed.object);
        match referent {
            Referent::Section(index) => (index as usize == number).then_some(addend as u64),
            Referent::Symbol(index) => {
                let symbol =
                    object.symbols.get(index as usize).filter(|symbol| usize::from(symbol.section) == number + 1)?;
                Some((symbol.addr()?.offset(addend) - object.image.sections[number].addr) as u64)
            }
        }
    }
}

/// Drops the ranges that the linker has folded another constant into.
pub(super) fn unshared(link: &FinishedLink, mut ranges: Vec<Range<Addr>>) -> Vec<Range<Addr>> {
    if ranges.is_empty() {
        return ranges;
    }
    let folded =
        link.placed().flat_map(|(_, placed)| &placed.pieces).filter(|piece| !piece.is_live && piece.size() > 0);
    let mut shared: Vec<_> = folded.filter_map(|piece| Some((piece.addr?, piece.addr? + piece.size()))).collect();
    shared.sort_unstable();
    ranges.retain(|range| {
        shared[..shared.partition_point(|copy| copy.0 < range.end)].last().is_none_or(|copy| copy.1 <= range.start)
    });
    ranges
}
