//! Keeps one copy of equal constants whose address the language leaves unspecified.
//!
//! ```text
//! l_.str:    "cannot open\0"           l_.str:    "cannot "
//! l_.str.1:  "open\0"                  l_.str.1:  "open\0"
//! l_anon.1:  .quad file, 7             l_anon.1:
//! l_anon.9:  .quad file, 7             l_anon.9:  .quad file, 7
//! ```
//!
//! A section is cut into *units*, which keep their order. Named data is never folded, and keeps its
//! distance from the named data beside it. A cut is made only where a pointer or a plain
//! `adrp` pair leads, so that `verify` can find every unit again without the objects.

use std::ops::Range;

use foldhash::HashMap;
use goblin::mach::constants::{S_CSTRING_LITERALS, S_LAZY_SYMBOL_POINTERS, S_REGULAR};
use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::Reg;
use crate::buckets::Buckets;
use crate::preserve::{DataAtom, DataFacts, InstructionField, Preserved, TargetReader};
use crate::read::{Image, Section};
use crate::shrink::model::code::{Code, within};
use crate::shrink::model::fields::Fields;

/// Each round folds the constants that point to those folded in the round before.
const MAX_ROUNDS: usize = 8;
/// Text of up to this size may be a number or a key, and no message.
const MAX_KEY_BYTES: usize = 16;

/// A section of constants, with a new offset for each unit.
pub struct Constants {
    pub range: Range<Addr>,
    pub size: u64,
    /// The units, ascending. The first starts the section.
    pub units: Vec<Unit>,
    unit_starts: Buckets,
}

#[derive(Clone)]
pub struct Unit {
    /// The unit's old bytes, without the linker's padding after them.
    pub range: Range<Addr>,
    /// The offset of the unit's bytes in the new section.
    pub offset: u64,
    /// If the unit is folded, the old address of the same bytes in the unit that stays.
    pub survivor: Option<Addr>,
    /// A unit that `may_fold` is placed at a multiple of this, which also suits the units folded into it. Any other
    /// unit moves by a multiple of this.
    align: u64,
    may_fold: bool,
}

impl Unit {
    pub fn len(&self) -> u64 {
        (self.range.end - self.range.start) as u64
    }
}

/// A reference to data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Reference {
    /// The address of the symbol that is referred to.
    anchor: Addr,
    addend: i64,
    /// Whether the image alone shows the reference, as it does a pointer or an `adrp` pair.
    is_plain: bool,
    /// Whether the target may not be folded: it is an export, a bound, an end of a difference or a jump table.
    pins: bool,
}

/// The sections that folding makes smaller, each with its index.
pub fn fold_all(
    image: &Image,
    code: &Code,
    fields: &Fields,
    preserved: &Preserved,
    facts: &DataFacts,
) -> Vec<(usize, Constants)> {
    let candidates = image.sections.iter().enumerate().filter(|(index, _)| may_compact(image, *index, facts));
    let (indices, sections): (Vec<_>, Vec<_>) = candidates.unzip();
    let references = references(&sections, code, fields, preserved, facts);
    let cut = |section: &&Section| Constants::cut(section, facts, fields, &references);
    let mut folded: Vec<_> = sections.par_iter().map(cut).collect();
    folded.par_iter_mut().zip(&sections).for_each(|(constants, section)| constants.fold_plain(section, fields));
    for _ in 0..MAX_ROUNDS {
        let mut folds = 0;
        for (index, section) in sections.iter().enumerate() {
            let equal = equal_with_pointers(&folded, &folded[index], section, fields);
            folds += equal.len();
            equal.into_iter().for_each(|Duplicate { unit, host }| folded[index].fold(unit, host, 0));
        }
        if folds == 0 {
            break;
        }
    }
    folded.iter_mut().for_each(Constants::lay_out);
    // A section of nothing but padding stays as it is, as no linker writes one that is empty.
    let gains = |(_, constants): &(usize, Constants)| {
        constants.size > 0 && constants.range.start + constants.size < constants.range.end
    };
    indices.into_iter().zip(folded).filter(gains).collect()
}

fn may_compact(image: &Image, index: usize, facts: &DataFacts) -> bool {
    let section = &image.sections[index];
    let is_constant = match (section.segment_name, section.name, section.kind()) {
        (b"__TEXT", b"__cstring", S_CSTRING_LITERALS) => true,
        (b"__TEXT" | b"__DATA_CONST" | b"__DATA", b"__const", S_REGULAR) => !section.is_code(),
        _ => false,
    };
    // The stub helper holds offsets into the table of lazy pointers, which therefore must not change.
    let moves_lazy_pointers = image.sections[index..]
        .iter()
        .any(|later| later.segment == section.segment && later.kind() == S_LAZY_SYMBOL_POINTERS);
    // A program that takes the section's bounds may walk through it.
    // The segment's end may be the bound of a later section, and would part from the start of the next segment.
    let edges = [section.addr, section.range().end, image.segments[section.segment].range().end];
    let is_bounded = edges.iter().any(|edge| facts.bounds.binary_search(edge).is_ok());
    let is_aligned = section.addr.0.trailing_zeros() >= section.header.align && section.header.align <= 12;
    is_constant && !section.data.is_empty() && is_aligned && !moves_lazy_pointers && !is_bounded
}

/// Every reference whose anchor or target is in one of the sections, ascending.
fn references(
    sections: &[&Section],
    code: &Code,
    fields: &Fields,
    preserved: &Preserved,
    facts: &DataFacts,
) -> Vec<Reference> {
    let is_near = |at: Addr| sections.iter().any(|section| section.range().contains(&at));
    let reference = |anchor: Addr, addend, is_plain| {
        (is_near(anchor) || is_near(anchor.offset(addend))).then_some(Reference {
            anchor,
            addend,
            is_plain,
            pins: false,
        })
    };
    let from_code = preserved.atoms.par_chunks(256).flat_map_iter(|atoms| {
        let (mut targets, mut found) = (TargetReader::new(Some(preserved)), Vec::new());
        for atom in atoms {
            let mut pages = [None; 32];
            let relocations = targets.within(&atom.range());
            for relocation in relocations.iter().filter(|relocation| relocation.field != InstructionField::Branch26) {
                let word = Some(relocation.place).filter(|at| code.range().contains(at)).map(|at| code.word(at));
                if relocation.field == InstructionField::Page21 {
                    word.into_iter().for_each(|word| pages[Reg::rd(word).index()] = Some(relocation.target));
                } else {
                    let is_plain = word.is_some_and(|word| pages[Reg::rn(word).index()] == Some(relocation.target));
                    let addend = preserved.addend_at(relocation.place);
                    found.extend(reference(relocation.target.offset(-addend), addend, is_plain));
                }
            }
        }
        found
    });
    let mut references: Vec<_> = from_code.collect();
    references.extend(fields.fixups.rebases.iter().filter_map(|rebase| {
        let addend = preserved.addend_at(rebase.place);
        reference(rebase.anchor(addend), addend, true)
    }));
    let differences = fields.differences.iter();
    let ends = differences.flat_map(|field| [(field.referent, field.addend), (field.subtrahend, 0), (field.place, 0)]);
    let bounds = facts.bounds.iter().map(|&bound| (bound.offset(-1), 1));
    // A jump table has no symbol, so it may lie in the atom of the constant before it. Its bytes will change.
    let tables = preserved.unnamed_data.iter().map(|table| table.start);
    let pins = ends.chain(bounds).chain(fields.entries().chain(tables).map(|at| (at, 0))).filter(|pin| is_near(pin.0));
    // The addend of a self-relative field is only the field's offset in its atom, so it ties no units together.
    references.extend(pins.map(|(anchor, addend)| Reference {
        anchor,
        addend: addend.clamp(0, 1),
        is_plain: false,
        pins: true,
    }));
    references.par_sort_unstable();
    references.dedup();
    references
}

/// Whether an anonymous constant may really be a `static`, whose address may serve as a sentinel or a key. LLVM merges a
/// Rust `static` with an equal anonymous constant, and the object then shows only the anonymous name. So only what
/// compilers make in numbers is trusted: messages, and records that point to other things.
fn may_be_static(section: &Section, atom: &DataAtom, fields: &Fields) -> bool {
    let rest = &section.data[(atom.addr - section.addr) as usize..];
    let bytes = &rest[..rest.len().min(atom.size as usize)];
    let unpadded = &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
    let is_message = unpadded.len() > MAX_KEY_BYTES
        && unpadded.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    section.kind() != S_CSTRING_LITERALS
        && !is_message
        && within(&fields.fixups.rebases, &atom.range(), |rebase| rebase.place).is_empty()
}

/// The strings of a section, and the empty ones that something refers to.
fn strings(section: &Section, references: &[Reference]) -> Vec<DataAtom> {
    let mut start = 0;
    let strings = memchr::memchr_iter(0, section.data).filter_map(|end| {
        let (addr, size) = (section.addr + start as u64, (end + 1 - std::mem::replace(&mut start, end + 1)) as u32);
        let align = section.header.align.min(addr.0.trailing_zeros()) as u8;
        let is_used = size > 1 || references.binary_search_by_key(&addr, |reference| reference.anchor).is_ok();
        is_used.then_some(DataAtom { addr, size, align, is_anonymous: true })
    });
    strings.collect()
}

impl Constants {
    /// Cuts a section into units. None is folded yet.
    fn cut(section: &Section, facts: &DataFacts, fields: &Fields, references: &[Reference]) -> Self {
        let range = section.range();
        let own = within(references, &range, |reference| reference.anchor);
        let atoms = match section.kind() {
            S_CSTRING_LITERALS => strings(section, own),
            _ => within(&facts.atoms, &range, |atom| atom.addr).to_vec(),
        };
        // A reference with an addend ties together all from its symbol to its target, so that `table + 4` still marks
        // the end of `table`.
        let span = |reference: &Reference| {
            reference.anchor.min(reference.anchor.offset(reference.addend))
                ..=reference.anchor.max(reference.anchor.offset(reference.addend))
        };
        let mut spans: Vec<_> = own.iter().filter(|reference| reference.addend != 0).map(span).collect();
        spans.retain(|span| range.contains(span.start()) && range.contains(span.end()));
        spans.sort_unstable_by_key(|span| *span.start());

        let section_align = 1 << section.header.align;
        let opaque = |range| Unit { range, offset: 0, survivor: None, align: section_align, may_fold: false };
        let (mut units, mut spans, mut tied_to) = (vec![opaque(range.start..range.start)], &spans[..], Addr(0));
        let mut follows_anonymous = false;
        for atom in atoms.iter().map(Some).chain([None]) {
            let (start, last) = (atom.map_or(range.end, |atom| atom.addr), units.len() - 1);
            while let Some((span, rest)) = spans.split_first().filter(|(span, _)| *span.start() < start) {
                (tied_to, spans) = (tied_to.max(*span.end()), rest);
            }
            // Bytes that no atom covers are a linker's literals, unless they are zeros that nothing refers to.
            let gap = units[last].range.end.min(start)..start;
            let bytes = &section.data[(gap.start - range.start) as usize..(gap.end - range.start) as usize];
            let is_tied = !gap.is_empty() && tied_to >= gap.start;
            let has_fixup = !within(&fields.fixups.rebases, &gap, |rebase| rebase.place).is_empty()
                || !within(&fields.fixups.binds, &gap, |bind| bind.place).is_empty();
            if is_tied
                || has_fixup
                || bytes.iter().any(|&byte| byte != 0)
                || !within(own, &gap, |reference| reference.anchor).is_empty()
            {
                (units[last], follows_anonymous) = (opaque(units[last].range.start..start), follows_anonymous);
            }
            let Some(atom) = atom else { break };
            let inside = within(own, &atom.range(), |reference| reference.anchor);
            let may_fold = atom.is_anonymous
                && !may_be_static(section, atom, fields)
                && !inside.iter().any(|reference| reference.pins)
                && within(&fields.fixups.binds, &atom.range(), |bind| bind.place).is_empty();
            let is_plain =
                inside.iter().any(|reference| reference.anchor == start && reference.addend == 0 && reference.is_plain);
            let (end, align) = (atom.range().end.min(range.end), 1 << atom.align);
            let unit = &mut units[last];
            if is_plain
                && tied_to < start
                && unit.range.end <= start
                && start > range.start
                && (may_fold || follows_anonymous)
            {
                units.push(Unit { range: start..end, align, may_fold, ..opaque(start..end) });
            } else {
                (unit.range.end, unit.align) = (unit.range.end.max(end), unit.align.max(align));
                unit.may_fold &= may_fold && unit.range.start.0.is_multiple_of(align);
            }
            follows_anonymous = may_fold;
        }
        Self { size: section.size, range, unit_starts: Buckets::new(&units, |unit| unit.range.start), units }
    }

    fn bytes<'a>(&self, section: &Section<'a>, unit: usize) -> &'a [u8] {
        let unit = &self.units[unit];
        &section.data[(unit.range.start - self.range.start) as usize..][..unit.len() as usize]
    }

    /// The indices of the units that may be folded, and have not been yet.
    fn foldable(&self) -> impl Iterator<Item = usize> {
        (0..self.units.len()).filter(|&index| self.units[index].may_fold && self.units[index].survivor.is_none())
    }

    /// Among the units without pointers, folds each that equals another but for padding, and then each that ends
    /// another. One that only begins another stays, as no linker gives two different strings the same address.
    fn fold_plain(&mut self, section: &Section, fields: &Fields) {
        let lacks_pointers =
            |unit: &Unit| within(&fields.fixups.rebases, &unit.range, |rebase| rebase.place).is_empty();
        let plain = self.foldable().filter(|&index| lacks_pointers(&self.units[index]));
        let mut units: Vec<_> = plain.map(|index| (self.bytes(section, index), index)).collect();
        // Of equal units the first stays, so it has to sort last.
        units.par_sort_unstable_by(|one, other| one.0.cmp(other.0).then(other.1.cmp(&one.1)));
        self.fold_into_neighbours(&units, |part, whole| {
            whole.strip_prefix(part)?.iter().all(|&byte| byte == 0).then_some(0)
        });
        units.retain(|unit| self.units[unit.1].survivor.is_none());
        units.par_sort_unstable_by(|one, other| one.0.iter().rev().cmp(other.0.iter().rev()));
        self.fold_into_neighbours(&units, |part, whole| whole.ends_with(part).then(|| whole.len() - part.len()));
    }

    /// Folds each unit into a later one that contains it, at the offset that `find` gives. `units` must be sorted so
    /// that each comes just before those that contain it.
    fn fold_into_neighbours(&mut self, units: &[(&[u8], usize)], find: impl Fn(&[u8], &[u8]) -> Option<usize>) {
        let mut host: Option<(&[u8], usize)> = None;
        for &(bytes, index) in units.iter().rev() {
            let found = host.and_then(|(whole, host)| Some((host, find(bytes, whole)? as u64)));
            match found {
                Some((host, offset)) if offset.is_multiple_of(self.units[index].align) => {
                    self.fold(index, host, offset)
                }
                _ => host = Some((bytes, index)),
            }
        }
    }

    fn fold(&mut self, unit: usize, host: usize, offset: u64) {
        self.units[unit].survivor = Some(self.units[host].range.start + offset);
        self.units[host].align = self.units[host].align.max(self.units[unit].align);
    }

    fn lay_out(&mut self) {
        let (start, mut size) = (self.range.start, 0_u64);
        for unit in self.units.iter_mut().filter(|unit| unit.survivor.is_none()) {
            let phase = if unit.may_fold { 0 } else { (unit.range.start - start) as u64 };
            unit.offset = size + phase.wrapping_sub(size) % unit.align;
            size = unit.offset + unit.len();
        }
        for index in 0..self.units.len() {
            if let Some(survivor) = self.units[index].survivor.map(|first| self.survivor(first)) {
                (self.units[index].survivor, self.units[index].offset) = (Some(survivor), self.offset_of(survivor));
            }
        }
        self.size = size;
    }

    #[inline]
    fn unit_at(&self, at: Addr) -> &Unit {
        &self.units[self.unit_starts.count_up_to(&self.units, at, |unit| unit.range.start) - 1]
    }

    /// The address of the same byte in the unit that stays, or `at` itself if its unit is not folded.
    pub fn survivor(&self, mut at: Addr) -> Addr {
        while let Unit { survivor: Some(survivor), range, .. } = self.unit_at(at) {
            at = survivor.offset(at - range.start);
        }
        at
    }

    /// Where a byte is in the new section.
    pub fn offset_of(&self, at: Addr) -> u64 {
        let unit = self.unit_at(at);
        unit.offset + (at - unit.range.start) as u64
    }

    /// The ranges in which every distance stays, ascending.
    pub fn blocks(&self) -> impl Iterator<Item = Range<Addr>> {
        let stays_beside = |one: &Unit, next: &Unit| {
            let is_kept = one.survivor.is_none() && next.survivor.is_none();
            is_kept && next.offset as i64 - one.offset as i64 == next.range.start - one.range.start
        };
        self.units.chunk_by(stays_beside).map(|run| run[0].range.start..run[run.len() - 1].range.end)
    }

    pub fn folded_count(&self) -> usize {
        self.units.iter().filter(|unit| unit.survivor.is_some()).count()
    }
}

/// A unit and the equal unit that stays, both by index.
struct Duplicate {
    unit: usize,
    host: usize,
}

/// The units of `own` that hold pointers, and that equal another unit once the pointers lead to survivors.
fn equal_with_pointers(all: &[Constants], own: &Constants, section: &Section, fields: &Fields) -> Vec<Duplicate> {
    let survivor = |at: Addr| {
        all.iter().find(|constants| constants.range.contains(&at)).map_or(at, |constants| constants.survivor(at))
    };
    let key = |index: usize| {
        let unit = &own.units[index];
        let (mut bytes, mut pointers) = (own.bytes(section, index).to_vec(), Vec::new());
        for rebase in within(&fields.fixups.rebases, &unit.range, |rebase| rebase.place) {
            let (offset, addend) = ((rebase.place - unit.range.start) as usize, fields.addend_at(rebase.place));
            bytes.get_mut(offset..offset + 8)?.fill(0);
            pointers.push((offset, survivor(rebase.anchor(addend)), addend, rebase.tag));
        }
        // Zeros at the end may be padding, so they are not compared. The longest copy stays, and has them all.
        bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        (!pointers.is_empty()).then_some(((bytes, pointers), index))
    };
    let mut keyed: Vec<_> = own.foldable().collect::<Vec<_>>().into_par_iter().filter_map(key).collect();
    keyed.sort_by_key(|&(_, index)| std::cmp::Reverse(own.units[index].len()));
    let mut hosts = HashMap::default();
    let folds =
        keyed.into_iter().map(|(key, index)| Duplicate { unit: index, host: *hosts.entry(key).or_insert(index) });
    folds.filter(|Duplicate { unit, host }| unit != host).collect()
}
