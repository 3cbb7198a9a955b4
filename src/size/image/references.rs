//! Who refers to what: instructions, pointers, relative pointers and unwind tables.
//!
//! References only decide who pays for a byte. So one pass over each function in address order
//! will do, where a rewrite would have to follow every path.

use std::ops::Range;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use rayon::prelude::*;

use super::labels::{Evidence, Labels};
use super::sections::{Content, Offset, Part, Sections};
use super::tables::Tables;
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, Reg, RegSet, convention};
use crate::graph::Marks;
use crate::read::has_swift;
use crate::read::runtime::lsda_uses;

/// Swift points this far before a string literal, and tags the pointer.
const SWIFT_STRING_BIAS: u64 = 32;
/// Roughly how many bytes of code one task scans.
const TASK_SIZE: usize = 256 << 10;
/// The number of slots in [`Scanner::recent`].
const RECENT: usize = 61;

/// The bytes at `from` are a reason for those at `to` to be in the image.
#[derive(Clone, Copy)]
pub struct Reference {
    pub from: Offset,
    pub to: Offset,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Something may start at the target.
    Address,
    /// This many bytes are loaded or stored at the target.
    Access(u8),
    /// A branch, or a number that may be a pointer. It counts only if something is known to start at its target.
    Guess,
}

pub fn find(sections: &Sections, labels: &Labels, tables: &Tables, evidence: &Evidence) -> Vec<Reference> {
    let (mut references, in_data) = rayon::join(|| in_code(sections, labels), || in_data(sections, tables, evidence));
    references.extend(in_data);
    references
}

/// The references that the tables and the data make.
struct Found<'a> {
    sections: &'a Sections<'a>,
    references: Vec<Reference>,
}

impl Found<'_> {
    #[inline]
    fn add(&mut self, from: Addr, to: Addr, kind: Kind) {
        if let (Some(from), Some(to)) = (self.sections.offset_of(from), self.sections.offset_of(to)) {
            self.references.push(Reference { from, to, kind });
        }
    }

    /// An entry in a list, such as that of classes, exists for the sake of its target. So its reference is reversed.
    fn add_pointer(&mut self, place: Addr, target: Addr, kind: Kind) {
        match self.sections.offset_of(place).map(|offset| self.sections.at(offset).content) {
            Some(Content::PointerList | Content::RelativeList) => self.add(target, place, Kind::Address),
            _ => self.add(place, target, kind),
        }
    }
}

fn in_data(sections: &Sections, tables: &Tables, evidence: &Evidence) -> Vec<Reference> {
    let (image, mut found) = (sections.image, Found { sections, references: Vec::new() });
    let is_swift = has_swift(image);
    for rebase in &tables.fixups.rebases {
        let bias = if is_swift && rebase.tag != 0 { SWIFT_STRING_BIAS } else { 0 };
        found.add_pointer(rebase.place, rebase.target + bias, Kind::Address);
    }
    for used in lsda_uses(&tables.unwind_info, &tables.eh_frame) {
        found.add(used.function.start, used.lsda, Kind::Address);
    }
    for fde in &tables.eh_frame.fdes {
        let frames = &tables.eh_frame;
        found.add(fde.function.start, frames.addr + fde.offset as u64, Kind::Address);
        found.add(fde.function.start, frames.addr + frames.cies[fde.cie].offset() as u64, Kind::Address);
    }
    let relative_target = |place: Addr, word: u32| place.offset((word as i32).into());
    for &place in &tables.method_fields {
        found.add(place, relative_target(place, image.word_at(place).unwrap_or(0)), Kind::Address);
    }
    for target in evidence.preserved.iter().flat_map(|preserved| &preserved.data_targets) {
        found.add_pointer(target.place, target.referent, Kind::Guess);
    }
    for part in sections.parts.iter().filter(|part| is_swift && holds_swift_metadata(part)) {
        for (offset, word) in words(part, part.range.clone()).filter(|&(_, word)| word != 0) {
            let place = part.addr_of(offset);
            // A string may lie at any address, but in other pointers the low bits are flags. So both are tried.
            found.add_pointer(place, relative_target(place, word), Kind::Guess);
            if word & 3 != 0 {
                found.add_pointer(place, relative_target(place, word & !3), Kind::Guess);
            }
        }
    }
    found.references
}

fn holds_swift_metadata(part: &Part) -> bool {
    let name = part.section.name;
    let is_named_so = name.starts_with(b"__swift") || name == b"__constg_swiftt" || name == b"__const";
    is_named_so && part.section.segment_name == b"__TEXT" && part.content != Content::Strings
}

#[inline]
fn words<'a>(part: &Part<'a>, range: Range<Offset>) -> impl Iterator<Item = (Offset, u32)> + use<'a> {
    let bytes = &part.section.data[(range.start - part.range.start) as usize..][..range.len()];
    let words = bytes.as_chunks().0.iter().enumerate();
    words.map(move |(index, word)| (range.start + 4 * index as Offset, u32::from_le_bytes(*word)))
}

fn in_code(sections: &Sections, labels: &Labels) -> Vec<Reference> {
    if sections.image.header.cputype != CPU_TYPE_ARM64 {
        return Vec::new();
    }
    let mut starts: Vec<_> = labels.named.iter().map(|(offset, _)| *offset).collect();
    starts.extend(&labels.unnamed_functions);
    starts.sort();
    let unnamed = Marks::new(sections.image.data.len() / 4);
    let aligned = labels.unnamed_functions.iter().filter(|offset| offset.is_multiple_of(4));
    aligned.for_each(|&offset| unnamed.set(offset as usize / 4));
    let mut references = Vec::new();
    for part in sections.parts.iter().filter(|part| part.content == Content::Code) {
        let inside = starts.iter().copied().filter(|start| part.range.contains(start));
        let bounds: Vec<_> = [part.range.start].into_iter().chain(inside).chain([part.range.end]).collect();
        let per_task = (bounds.len() * TASK_SIZE / part.range.len()).max(1);
        let tasks = bounds.par_windows(2).fold_chunks(per_task, Vec::new, |mut found, function| {
            Scanner { sections, part, unnamed: &unnamed, from: function[0], found: &mut found, recent: [0; RECENT] }
                .scan(function[1]);
            found
        });
        tasks.collect::<Vec<_>>().into_iter().for_each(|found| references.extend(found));
    }
    references
}

/// Finds the references of one function.
struct Scanner<'a> {
    sections: &'a Sections<'a>,
    part: &'a Part<'a>,
    /// The words of the file at which unnamed functions start. Calls are recorded only to these functions,
    /// since each is described by its callers.
    unnamed: &'a Marks,
    /// The start of the function.
    from: Offset,
    found: &'a mut Vec<Reference>,
    /// A cache of the targets that the function has called or taken the address of, so that most repeats are dropped.
    recent: [Offset; RECENT],
}

impl Scanner<'_> {
    fn scan(&mut self, end: Offset) {
        // The registers that hold a page from an `adrp`, and which page each holds.
        let (mut holding, mut pages) = (RegSet::NONE, [Addr(0); 32]);
        for (place, word) in words(self.part, self.from..end) {
            if Flow::is_jump_or_call(word) {
                // Code lies in one segment, so a distance in memory is the same in the file.
                let target = place.wrapping_add_signed(Flow::distance(word) as i32);
                let is_word = target.is_multiple_of(4) && (target as usize) < self.sections.image.data.len();
                if is_word && self.unnamed.get(target as usize / 4) {
                    self.add(target, Kind::Guess);
                }
                holding = if Flow::is_call(word) { holding - convention::CALLER_SAVED } else { holding };
                continue;
            }
            let (source, destination) = (Reg::rn(word), Reg::rd(word));
            if !(Insn::refers_by_pc(word) | holding.contains(source) | holding.contains(destination)) {
                continue;
            }
            let page = pages[source.index()];
            match Insn::decode(word, self.part.addr_of(place)) {
                Insn::Adrp { rd, page } => {
                    (holding, pages[rd.index()]) = (holding.with(rd), page);
                    continue;
                }
                Insn::Adr { target, .. } => self.add_address(target, Kind::Address),
                Insn::Literal { op, target, .. } => self.add_address(target, Kind::Access(1 << op.scale())),
                Insn::Add { rn, imm, .. } if holding.contains(rn) => self.add_address(page.offset(imm), Kind::Address),
                Insn::Access { op, rn, offset, .. } if holding.contains(rn) => {
                    self.add_address(page.offset(offset), Kind::Access(1 << op.scale()));
                }
                _ => {}
            }
            holding = holding - Effects::of(word).writes;
        }
    }

    fn add_address(&mut self, target: Addr, kind: Kind) {
        if let Some(to) = self.sections.offset_of(target) {
            self.add(to, kind);
        }
    }

    #[inline]
    fn add(&mut self, to: Offset, kind: Kind) {
        let recent = &mut self.recent[to as usize / 4 % RECENT];
        if matches!(kind, Kind::Access(_)) || std::mem::replace(recent, to) != to {
            self.found.push(Reference { from: self.from, to, kind });
        }
    }
}
