//! Who refers to what: instructions, pointers, relative pointers and unwind tables.
//!
//! These only decide whom a byte is charged to. So one pass over each function in address order
//! will do, where a rewrite would have to follow every path.

use std::ops::Range;

use foldhash::HashSet;
use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use rayon::prelude::*;

use super::labels::{Evidence, Labels};
use super::sections::{Content, Offset, Part, Sections};
use super::tables::Tables;
use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, Reg, RegSet, convention};
use crate::read::has_swift;
use crate::read::runtime::lsda_uses;

/// Swift points this far before a string literal, and tags the pointer.
const SWIFT_STRING_BIAS: u64 = 32;
/// About the bytes of code that one task scans.
const TASK_SIZE: usize = 256 << 10;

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
    /// So many bytes are loaded or stored there.
    Access(u8),
    /// A number that may be a relative pointer. It counts only if something is known to start at its target.
    Guess,
}

pub fn find(sections: &Sections, labels: &Labels, tables: &Tables, evidence: &Evidence) -> Vec<Reference> {
    let (mut references, in_data) = rayon::join(|| in_code(sections, labels), || in_data(sections, tables, evidence));
    references.extend(in_data);
    references
}

struct Found<'a> {
    sections: &'a Sections<'a>,
    references: Vec<Reference>,
}

impl<'a> Found<'a> {
    fn new(sections: &'a Sections<'a>) -> Self {
        Self { sections, references: Vec::new() }
    }

    #[inline]
    fn add(&mut self, from: Addr, to: Addr, kind: Kind) {
        if let (Some(from), Some(to)) = (self.sections.offset_of(from), self.sections.offset_of(to)) {
            self.references.push(Reference { from, to, kind });
        }
    }

    /// An entry of a list is there for its target, so that reference runs backwards.
    fn add_pointer(&mut self, place: Addr, target: Addr, kind: Kind) {
        match self.sections.offset_of(place).map(|offset| self.sections.at(offset).content) {
            Some(Content::PointerList | Content::RelativeList) => self.add(target, place, Kind::Address),
            _ => self.add(place, target, kind),
        }
    }
}

fn in_data(sections: &Sections, tables: &Tables, evidence: &Evidence) -> Vec<Reference> {
    let (image, mut found) = (sections.image, Found::new(sections));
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
        for (place, word) in words(part, part.range.clone()).filter(|&(_, word)| word != 0) {
            // Strings lie at any address. Elsewhere the low bits are flags.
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

fn words<'a>(part: &Part<'a>, range: Range<Offset>) -> impl Iterator<Item = (Addr, u32)> + use<'a> {
    let (start, skipped) = (part.addr_of(range.start), (range.start - part.range.start) as usize);
    let words = part.section.data[skipped..][..range.len()].as_chunks().0.iter().enumerate();
    words.map(move |(index, word)| (start + 4 * index as u64, u32::from_le_bytes(*word)))
}

fn in_code(sections: &Sections, labels: &Labels) -> Vec<Reference> {
    if sections.image.header.cputype != CPU_TYPE_ARM64 {
        return Vec::new();
    }
    let mut starts: Vec<_> = labels.named.iter().map(|(offset, _)| *offset).collect();
    starts.extend(&labels.unnamed_functions);
    starts.sort();
    // A call matters only if its target has no name, and so needs a user.
    let unnamed = labels.unnamed_functions.iter().map(|&offset| sections.at(offset).addr_of(offset)).collect();
    let mut references = Vec::new();
    for part in sections.parts.iter().filter(|part| part.content == Content::Code) {
        let inside = starts.iter().copied().filter(|start| part.range.contains(start));
        let bounds: Vec<_> = [part.range.start].into_iter().chain(inside).chain([part.range.end]).collect();
        let per_task = (bounds.len() * TASK_SIZE / part.range.len()).max(1);
        let tasks = bounds.par_windows(2).fold_chunks(
            per_task,
            || Found::new(sections),
            |mut found, function| {
                scan(words(part, function[0]..function[1]), &unnamed, &mut found);
                found
            },
        );
        tasks.collect::<Vec<_>>().into_iter().for_each(|found| references.extend(found.references));
    }
    references
}

fn scan(function: impl Iterator<Item = (Addr, u32)>, unnamed: &HashSet<Addr>, found: &mut Found) {
    // The registers that hold a page from an `adrp`, and which page each holds.
    let (mut holding, mut pages) = (RegSet::NONE, [Addr(0); 32]);
    for (pc, word) in function {
        if Flow::is_jump_or_call(word) {
            let target = pc.offset(Flow::distance(word));
            if unnamed.contains(&target) {
                found.add(pc, target, Kind::Guess);
            }
            if Flow::is_call(word) {
                holding = holding - convention::CALLER_SAVED;
            }
            continue;
        }
        let (source, destination) = (Reg::rn(word), Reg::rd(word));
        if !(Insn::refers_by_pc(word) | holding.contains(source) | holding.contains(destination)) {
            continue;
        }
        let page = pages[source.index()];
        match Insn::decode(word, pc) {
            Insn::Adrp { rd, page } => {
                (holding, pages[rd.index()]) = (holding.with(rd), page);
                continue;
            }
            Insn::Adr { target, .. } => found.add(pc, target, Kind::Address),
            Insn::Literal { op, target, .. } => found.add(pc, target, Kind::Access(1 << op.scale())),
            Insn::Add { rn, imm, .. } if holding.contains(rn) => found.add(pc, page.offset(imm), Kind::Address),
            Insn::Access { op, rn, offset, .. } if holding.contains(rn) => {
                found.add(pc, page.offset(offset), Kind::Access(1 << op.scale()));
            }
            _ => {}
        }
        holding = holding - Effects::of(word).writes;
    }
}
