//! Finds where everything went in a shrunk image, for a check that was given no address map.
//!
//! Nothing here is trusted: the result goes to the checker like any other certificate. So the search
//! may guess, and a wrong guess can only make `verify` fail.
//!
//! Symbols, exports and pointers give the first pairs of an old and a new address. Each function
//! (`words`) and constant (`constants`) that is paired gives more, through its references. A function
//! that nothing refers to is found by its shape (`unreferenced`). The outlined bodies lie wherever the
//! paired functions are seen to branch for their missing instructions (`new_code`).

mod constants;
mod new_code;
mod unreferenced;
mod words;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::HashMap;
use rayon::prelude::*;

use self::constants::Constants;
use self::new_code::NewCode;
use self::words::{Aligned, Reference, Use, hull};
use super::shrunk::frames::Tables;
use super::shrunk::linkedit::compare_symbols;
use super::shrunk::original::{OldCode, Original};
use super::shrunk::stored::{bytes_of, differences, new_referent, sorted_exports};
use super::shrunk::{Check, within, wrong};
use crate::addr::Addr;
use crate::certificate::{Certificate, Fate, Row};
use crate::preserve::{Preserved, TargetReader};
use crate::read::runtime::{Fixups, entry_points};
use crate::read::{Image, function_starts};

/// The most places at which a function is looked for. This keeps the time linear.
const MAX_MISFITS: usize = 4;
const NOT_FOUND: &str = "no new code was found that has the instructions of this function";

/// What is known of one old function.
#[derive(Default)]
struct Function {
    /// The new address at which the function was found. It may be that of a thunk.
    entry: Option<Addr>,
    /// The new address that a pointer to the function, or its symbol, has. It may be that of a thunk.
    address: Option<Addr>,
    is_taken: bool,
    aligned: Option<Aligned>,
    /// The suggested places at which the function was not found.
    misfits: Vec<Addr>,
}

impl Function {
    fn is_unplaced(&self) -> bool {
        self.aligned.is_none()
    }
}

struct CertificateSearch<'a> {
    old: &'a OldCode<'a>,
    new: NewCode<'a>,
    preserved: Option<&'a Preserved>,
    functions: Vec<Function>,
    constants: Constants<'a>,
    /// Pairs of old addresses in assembly that keep their distance. The list is sorted, and has each pair in both
    /// orders.
    ties: Vec<(Addr, Addr)>,
    /// The references to functions that have no place yet.
    pending: Vec<Reference>,
    /// The entries and addresses of the functions that have been found.
    claimed: BTreeSet<Addr>,
    /// The least range that holds the outlined instructions of those functions.
    bodies: Range<Addr>,
}

/// Guesses the certificate that `shrink` made when it turned `before` into `after`.
pub fn find_certificate(before: &Image<'_>, after: &Image<'_>, preserved: Option<&Preserved>) -> Check<Certificate> {
    let (fixups, new_fixups, symbols) =
        (Fixups::parse(before)?, Fixups::parse(after)?, compare_symbols(before, after)?);
    let differences = differences(before, preserved, &fixups)?;
    let old = &OldCode::new(before, preserved, &fixups, differences.iter().map(bytes_of))?;
    let text = after.sections[0].range();
    let first_body = symbols.outlined.or(symbols.is_stripped.then_some(text.start));
    let mut ties: Vec<_> =
        old.unmarked.spans.iter().flat_map(|span| [(span.start, span.end), (span.end, span.start)]).collect();
    ties.sort_unstable();
    let mut search = CertificateSearch {
        old,
        new: NewCode::new(after, first_body.unwrap_or(text.end)..text.end)?,
        preserved,
        functions: std::iter::repeat_with(Function::default).take(old.code.function_count()).collect(),
        constants: Constants::new([before, after], [&fixups, &new_fixups], old, preserved),
        ties,
        pending: Vec::new(),
        claimed: BTreeSet::new(),
        bodies: Range::default(),
    };
    for &(old, new) in &symbols.addresses {
        // A symbol inside a function does not tell how far it now is from the function's start.
        if search.function_at(old).is_none_or(|(_, offset)| offset == 0) {
            search.suggest(Reference { old, new, usage: Use::Name });
        }
    }
    let exports = sorted_exports(before)?.into_iter().zip(sorted_exports(after)?);
    let exports = exports.flat_map(|(old, new)| old.addresses().zip(new.addresses()).collect::<Vec<_>>());
    let entries = entry_points(before)?.into_iter().zip(entry_points(after)?).map(|(old, new)| (old.addr, new.addr));
    exports.chain(entries).for_each(|(old, new)| search.suggest(Reference { old, new, usage: Use::Address }));
    search.constants.pointers_of_whole_sections().into_iter().for_each(|reference| search.suggest(reference));
    for difference in &differences {
        if let Some(new) = new_referent(difference, [before, after], |old| search.constants.forward(old)) {
            search.suggest(Reference { old: difference.referent, new, usage: Use::Address });
        }
    }
    search.follow_references();
    search.narrow_room_for_bodies();
    let starts = function_starts(after)?.into_iter().filter(|start| text.contains(start));
    search.place_unreferenced(starts.collect(), &fixups, &[Tables::read(before)?, Tables::read(after)?]);
    search.settle_thunks();
    search.into_certificate()
}

impl CertificateSearch<'_> {
    /// The number of the function of `__text` that holds an old address, and the offset into it.
    fn function_at(&self, old: Addr) -> Option<(usize, u64)> {
        self.old.function_at(old).filter(|_| self.old.text.contains(&old))
    }

    /// The numbers of the functions in `__text`.
    fn in_text(&self) -> Range<usize> {
        let number = |addr| self.old.function_at(addr).map(|(number, _)| number);
        number(self.old.text.start)
            .zip(number(self.old.text.end.offset(-4)))
            .map_or(0..0, |(first, last)| first..last + 1)
    }

    fn original<'t>(&'t self, targets: &'t mut TargetReader, number: usize) -> Option<Original<'t>> {
        Original::new(self.old, number, targets.within(&self.old.function(number)))
    }

    /// Notes that an old address seems to have become a new one.
    fn suggest(&mut self, first: Reference) {
        let mut references = vec![first];
        while let Some(reference @ Reference { old, new, usage }) = references.pop() {
            let Some((number, offset)) = self.function_at(old) else {
                references.extend(self.constants.suggest(old, new));
                continue;
            };
            let function = &mut self.functions[number];
            // A symbol is no guess, so its address holds even if the function's code is found elsewhere.
            if usage == Use::Name {
                function.address.get_or_insert(new);
            }
            match function.entry {
                None => self.pending.push(reference),
                Some(entry) if offset == 0 && usage != Use::Branch && self.new.are_interchangeable(entry, new) => {
                    function.is_taken |= usage == Use::Address;
                    self.claimed.insert(*function.address.get_or_insert(new));
                }
                Some(_) => {}
            }
        }
    }

    /// Lines a function up with the code at `entry`, or with the code that a thunk there leads to.
    fn align(&self, targets: &mut TargetReader, number: usize, entry: Addr) -> Option<Aligned> {
        let original = self.original(targets, number)?;
        let attempt = |start| words::align(self.old, &original, &self.new, start, self.preserved);
        // The target of a thunk is tried first. Otherwise a function that ends in a jump could match the thunk
        // itself, with all its other instructions counted as deleted.
        let target = self.new.thunk_target(entry).filter(|_| original.words.len() > 1);
        let mut aligned = target.and_then(attempt).or_else(|| attempt(entry))?;
        let shift = aligned.new.start - original.start;
        let tied = within(&self.ties, &self.old.function(number), |tie| tie.0).iter();
        aligned.references.extend(tied.map(|&(_, old)| Reference { old, new: old.offset(shift), usage: Use::Branch }));
        Some(aligned)
    }

    /// Looks for each function where the pending references lead, and so finds more references.
    fn follow_references(&mut self) {
        loop {
            while !self.pending.is_empty() {
                self.align_round();
            }
            let references = self.constants.accept_doubtful();
            if references.is_empty() {
                return;
            }
            references.into_iter().for_each(|reference| self.suggest(reference));
        }
    }

    /// Tries the first pending reference to each function. If that one misleads, the next round tries another.
    fn align_round(&mut self) {
        let (mut waiting, mut round) = (std::mem::take(&mut self.pending), BTreeMap::new());
        waiting.retain(|reference| {
            let Some((number, offset)) = self.function_at(reference.old) else { return false };
            let (function, entry) = (&self.functions[number], reference.new.offset(-(offset as i64)));
            let is_open = function.misfits.len() < MAX_MISFITS && !function.misfits.contains(&entry);
            is_open.then(|| round.entry(number).or_insert(entry)).is_some()
        });
        let round = Vec::from_iter(round);
        let align = |targets: &mut _, &(number, entry): &_| self.align(targets, number, entry);
        let aligned: Vec<_> =
            round.par_iter().with_min_len(16).map_init(|| TargetReader::new(self.preserved), align).collect();
        let mut found = Vec::new();
        for ((number, entry), aligned) in round.into_iter().zip(aligned) {
            let Some(mut aligned) = aligned else {
                self.functions[number].misfits.push(entry);
                continue;
            };
            found.push(std::mem::take(&mut aligned.references));
            self.adopt(number, entry, aligned);
        }
        waiting.into_iter().chain(found.into_iter().flatten()).for_each(|reference| self.suggest(reference));
    }

    fn adopt(&mut self, number: usize, entry: Addr, aligned: Aligned) {
        self.claimed.insert(entry);
        self.bodies = hull(&self.bodies, &aligned.bodies);
        (self.functions[number].entry, self.functions[number].aligned) = (Some(entry), Some(aligned));
    }

    /// Aligns a function again, at exactly `entry`. If the code there does not match, the function loses its place.
    fn realign(&mut self, targets: &mut TargetReader, number: usize, entry: Addr) {
        let align = |original| words::align(self.old, &original, &self.new, entry, self.preserved);
        match self.original(targets, number).and_then(align) {
            Some(aligned) => self.adopt(number, entry, aligned),
            None => self.functions[number] = Function { misfits: vec![entry], ..Function::default() },
        }
    }

    /// Confines the bodies to the gap between claimed functions that most outlined instructions lie in. If a function
    /// seemed to have a body elsewhere, a callee was mistaken for a body, so that function is aligned again.
    fn narrow_room_for_bodies(&mut self) {
        let (mut votes, room) = (BTreeMap::<_, usize>::new(), self.new.room_for_bodies.clone());
        for aligned in self.functions.iter().filter_map(|function| function.aligned.as_ref()) {
            let gap_end = self.claimed.range(aligned.bodies.start..).next().map_or(room.end, |&next| next);
            *votes.entry(gap_end).or_default() += usize::from(!aligned.bodies.is_empty());
        }
        let Some((end, 1..)) = votes.into_iter().max_by_key(|&(_, count)| count) else { return };
        let room = self.claimed.range(..end).next_back().map_or(room.start, |&last| room.start.max(last + 4))..end;
        (self.new.room_for_bodies, self.bodies) = (room.clone(), Range::default());
        let mut targets = TargetReader::new(self.preserved);
        for number in self.in_text() {
            let Function { entry: Some(entry), aligned: Some(aligned), .. } = &self.functions[number] else { continue };
            if hull(&room, &aligned.bodies) == room {
                self.bodies = hull(&self.bodies, &aligned.bodies);
            } else {
                self.realign(&mut targets, number, *entry);
            }
        }
    }

    /// Takes back the guesses that only the whole picture shows to be wrong.
    fn settle_thunks(&mut self) {
        let mut targets = TargetReader::new(self.preserved);
        for number in self.in_text() {
            let Function { entry: Some(entry), address, aligned: Some(aligned), .. } = &self.functions[number] else {
                continue;
            };
            let (entry, code) = (*entry, aligned.new.start);
            match *address {
                // What was taken for a function is an outlined body, so the old function is gone.
                _ if self.bodies.contains(&entry) => self.functions[number] = Function::default(),
                // Equal functions of one instruction keep their addresses, though their callers may be folded.
                Some(address) if aligned.size == 4 && code != address => self.realign(&mut targets, number, address),
                // What was taken for a thunk leads to a body, so all of the function was outlined.
                _ if !self.claimed.contains(&code) || self.bodies.contains(&code) => {
                    self.realign(&mut targets, number, entry)
                }
                _ => {}
            }
        }
    }

    /// The range of the outlined instructions, widened to the function starts or the ends of functions around them.
    fn range_of_bodies(&self) -> Range<Addr> {
        let around = |at| self.new.function_around(at).filter(|_| !self.bodies.is_empty());
        let Some((first, last)) = around(self.bodies.start).zip(around(self.bodies.end.offset(-4))) else {
            return Range::default();
        };
        let ends = self.functions.iter().filter_map(|function| Some(function.aligned.as_ref()?.new.end));
        let start = ends.filter(|&end| end <= self.bodies.start).fold(first.start, Addr::max);
        start..self.claimed.range(self.bodies.end..).next().map_or(last.end, |&next| next.min(last.end))
    }

    /// For each start of new code, the old function that survives there. Any others with the same code were folded into
    /// it.
    fn survivors(&self) -> HashMap<Addr, usize> {
        let mut survivors = HashMap::default();
        for must_be_taken in [true, false] {
            for (number, Function { address, is_taken, aligned, .. }) in self.functions.iter().enumerate() {
                let Some(code) = aligned.as_ref().map(|aligned| aligned.new.start) else { continue };
                if address.is_none_or(|own| own == code) && (*is_taken || !must_be_taken) {
                    survivors.entry(code).or_insert(number);
                }
            }
        }
        survivors
    }

    fn into_certificate(self) -> Check<Certificate> {
        let survivors = self.survivors();
        let mut certificate = Certificate { bodies: self.range_of_bodies(), ..Certificate::default() };
        for (number, function) in self.functions.into_iter().enumerate() {
            let old = self.old.function(number).start;
            let aligned = match function.aligned {
                Some(aligned) => aligned,
                None if function.misfits.is_empty() => continue,
                None => return Err(wrong(old, NOT_FOUND)),
            };
            let code = aligned.new.start;
            let survivor =
                *survivors.get(&code).ok_or(wrong(old, "the function that it was folded into is not found"))?;
            if survivor == number {
                certificate.rows.extend(aligned.rows);
            } else {
                let fate = Fate::Folded { survivor: self.old.function(survivor).start };
                certificate.rows.push(Row { old, size: aligned.size, new: function.address.unwrap_or(code), fate });
            }
            certificate.restored.extend(aligned.restored);
        }
        certificate.rows.extend(self.constants.into_rows());
        Ok(certificate)
    }
}
