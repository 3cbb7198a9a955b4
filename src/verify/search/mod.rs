//! Finds where everything went in a shrunk image, for a check that was given no address map.
//!
//! Nothing here is trusted: the result goes to the checker like any other certificate. So the search
//! may guess, and a wrong guess can only make `verify` fail.
//!
//! Symbols, exports and pointers give the first pairs of an old and a new address. Each function
//! (`words`) and constant (`constants`) that is paired gives more, through its references. What
//! nothing refers to is found by its place in the order.

mod constants;
mod words;

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;

use self::constants::Constants;
use self::words::{Aligned, NewCode, Reference};
use super::shrunk::linkedit::compare_symbols;
use super::shrunk::original::{OldCode, Original};
use super::shrunk::stored::{bytes_of, differences, new_referent, sorted_exports};
use super::shrunk::{Check, wrong};
use crate::addr::Addr;
use crate::certificate::{Certificate, Fate, Row};
use crate::preserve::{Preserved, TargetReader};
use crate::read::runtime::{Fixups, entry_points};
use crate::read::{Image, function_starts};

/// What is known of one old function.
#[derive(Default)]
struct Function {
    /// The new address at which the function's code is looked for.
    entry: Option<Addr>,
    /// The new address that a pointer to the function, or its symbol, has. It may be that of a thunk.
    address: Option<Addr>,
    is_taken: bool,
    aligned: Option<Aligned>,
}

struct CertificateSearch<'a> {
    old: &'a OldCode<'a>,
    new: NewCode<'a>,
    preserved: Option<&'a Preserved>,
    functions: Vec<Function>,
    constants: Constants<'a>,
    /// The functions that have an entry, and have not been aligned yet.
    pending: Vec<usize>,
}

/// Guesses the certificate that `shrink` made when it turned `before` into `after`.
pub fn find_certificate(before: &Image<'_>, after: &Image<'_>, preserved: Option<&Preserved>) -> Check<Certificate> {
    let (fixups, new_fixups, symbols) =
        (Fixups::parse(before)?, Fixups::parse(after)?, compare_symbols(before, after)?);
    let differences = differences(before, preserved, &fixups)?;
    let old = &OldCode::new(before, preserved, &fixups, differences.iter().map(bytes_of))?;
    let mut search = CertificateSearch {
        old,
        new: NewCode::new(after)?,
        preserved,
        functions: std::iter::repeat_with(Function::default).take(old.code.function_count()).collect(),
        constants: Constants::new([before, after], [&fixups, &new_fixups], old, preserved),
        pending: Vec::new(),
    };
    symbols.addresses.iter().for_each(|&(old, new)| search.name(old, new));
    let exports = sorted_exports(before)?.into_iter().zip(sorted_exports(after)?);
    let exports = exports.flat_map(|(old, new)| old.addresses().zip(new.addresses()).collect::<Vec<_>>());
    let entries = entry_points(before)?.into_iter().zip(entry_points(after)?).map(|(old, new)| (old.addr, new.addr));
    exports.chain(entries).for_each(|(old, new)| search.suggest(Reference { old, new, is_taken: true }));
    search.constants.pointers_of_whole_sections().into_iter().for_each(|reference| search.suggest(reference));
    for difference in &differences {
        let new = new_referent(difference, [before, after], |old| search.constants.forward(old));
        new.into_iter().for_each(|new| search.suggest(Reference { old: difference.referent, new, is_taken: true }));
    }

    let text = after.sections[0].range();
    let mut starts = function_starts(after)?;
    starts.retain(|start| text.contains(start));
    if let Some(start) = symbols.outlined.or(symbols.is_stripped.then_some(text.start)) {
        search.new.bodies = start..search.end_of_bodies(start, &starts, text.end);
        starts.retain(|start| !search.new.bodies.contains(start));
    }
    search.align_pending()?;
    search.place_in_order(&starts)?;
    search.into_certificate()
}

impl CertificateSearch<'_> {
    /// The numbers of the functions in `__text`.
    fn in_text(&self) -> Range<usize> {
        let number = |addr| self.old.function_at(addr).map(|(number, _)| number);
        number(self.old.text.start)
            .zip(number(self.old.text.end.offset(-4)))
            .map_or(0..0, |(first, last)| first..last + 1)
    }

    /// Notes that a symbol has moved from `old` to `new`.
    fn name(&mut self, old: Addr, new: Addr) {
        match self.old.function_at(old).filter(|_| self.old.text.contains(&old)) {
            Some((number, 0)) => _ = self.functions[number].address.get_or_insert(new),
            Some(_) => return,
            None => {}
        }
        self.suggest(Reference { old, new, is_taken: false });
    }

    /// Notes that an old address seems to have become a new one.
    fn suggest(&mut self, first: Reference) {
        let mut references = vec![first];
        while let Some(Reference { old, new, is_taken }) = references.pop() {
            let Some((number, offset)) = self.old.function_at(old).filter(|_| self.old.text.contains(&old)) else {
                references.extend(self.constants.suggest(old, new));
                continue;
            };
            let (function, start) = (&mut self.functions[number], new.offset(-(offset as i64)));
            if is_taken && offset == 0 && !std::mem::replace(&mut function.is_taken, true) {
                function.address.get_or_insert(start);
            }
            if function.entry.is_none() {
                function.entry = Some(start);
                self.pending.push(number);
            }
        }
    }

    /// Where the outlined bodies that begin at `start` end. That is at the next function, which may be one that
    /// nothing has referred to yet.
    fn end_of_bodies(&mut self, start: Addr, starts: &[Addr], text_end: Addr) -> Addr {
        const MAX_UNKNOWN: usize = 32;
        let known = self.functions.iter().filter_map(|function| function.entry).filter(|&entry| entry >= start).min();
        let earlier = &starts[starts.partition_point(|&one| one < start)
            ..starts.partition_point(|&one| one < known.unwrap_or(text_end))];
        let unknown: Vec<_> = self.in_text().take_while(|&number| self.functions[number].entry != known).collect();
        let unknown: Vec<_> = unknown.into_iter().filter(|&number| self.functions[number].entry.is_none()).collect();
        for first in earlier.len().saturating_sub(unknown.len())..earlier.len() {
            self.new.bodies = start..earlier[first];
            let (mut rest, mut targets) = (unknown.iter(), TargetReader::new(self.preserved));
            let mut fits =
                |entry| rest.by_ref().take(MAX_UNKNOWN).any(|&one| self.align(&mut targets, one, entry).is_some());
            if earlier[first..].iter().take(MAX_UNKNOWN).all(|&entry| fits(entry)) {
                return earlier[first];
            }
        }
        known.unwrap_or(text_end)
    }

    fn align(&self, targets: &mut TargetReader, number: usize, entry: Addr) -> Option<Aligned> {
        let original = Original::new(self.old, number, targets.within(&self.old.function(number)))?;
        let attempt = |start| words::align(self.old, &original, &self.new, start, self.preserved);
        // The target of a thunk is tried first. Otherwise a function that ends in a jump could match the thunk
        // itself, with all its other instructions counted as deleted.
        self.new.thunk_target(entry).filter(|_| original.words.len() > 1).and_then(attempt).or_else(|| attempt(entry))
    }

    /// Aligns every function that has an entry, and so finds the entries of more.
    fn align_pending(&mut self) -> Check {
        loop {
            while !self.pending.is_empty() {
                let mut round = std::mem::take(&mut self.pending);
                round.sort_unstable();
                let align =
                    |targets: &mut _, &number: &usize| self.align(targets, number, self.functions[number].entry?);
                let aligned: Vec<_> =
                    round.par_iter().with_min_len(16).map_init(|| TargetReader::new(self.preserved), align).collect();
                for (number, aligned) in round.into_iter().zip(aligned) {
                    let start = self.old.function(number).start;
                    self.adopt(
                        number,
                        aligned.ok_or(wrong(start, "the new code does not have the instructions of this function"))?,
                    );
                }
            }
            let references = self.constants.accept_doubtful();
            if references.is_empty() {
                return Ok(());
            }
            references.into_iter().for_each(|reference| self.suggest(reference));
        }
    }

    fn adopt(&mut self, number: usize, mut aligned: Aligned) {
        let references = std::mem::take(&mut aligned.references);
        self.functions[number].entry.get_or_insert(aligned.start);
        self.functions[number].aligned = Some(aligned);
        references.into_iter().for_each(|reference| self.suggest(reference));
    }

    /// Pairs each new function start that no reference has reached with the next unplaced old function that fits it.
    fn place_in_order(&mut self, mut starts: &[Addr]) -> Check {
        let places = |function: &Function| [function.address, function.aligned.as_ref().map(|aligned| aligned.start)];
        let mut claimed: HashSet<_> = self.functions.iter().flat_map(places).flatten().collect();
        let mut targets = TargetReader::new(self.preserved);
        for number in self.in_text() {
            let Some(&next) = starts.first() else { break };
            let [address, code] = places(&self.functions[number]);
            if code.is_none() && !claimed.contains(&next) {
                let agrees = |reference: &Reference| {
                    let callee =
                        self.old.function_at(reference.old).filter(|&(_, offset)| offset == 0 && !reference.is_taken);
                    let known = callee.and_then(|(callee, _)| self.functions[callee].aligned.as_ref());
                    known.is_none_or(|known| known.start == reference.new || known.size == 4)
                };
                if let Some(aligned) =
                    self.align(&mut targets, number, next).filter(|aligned| aligned.references.iter().all(agrees))
                {
                    self.functions[number].address = Some(next);
                    self.adopt(number, aligned);
                    self.align_pending()?;
                }
            } else if address.is_none()
                && !claimed.contains(&next)
                && code.is_some()
                && self.new.thunk_target(next) == code
            {
                self.functions[number].address = Some(next);
            }
            if places(&self.functions[number]).contains(&Some(next)) {
                claimed.insert(next);
                starts = &starts[1..];
            }
        }
        Ok(())
    }

    fn into_certificate(mut self) -> Check<Certificate> {
        // Equal functions of one instruction keep their addresses, though their callers may be folded.
        let mut targets = TargetReader::new(self.preserved);
        for number in self.in_text() {
            let Function { address: Some(address), aligned: Some(aligned), .. } = &self.functions[number] else {
                continue;
            };
            if aligned.size == 4 && aligned.start != *address {
                self.functions[number].aligned = self.align(&mut targets, number, *address);
            }
        }
        let mut survivors = HashMap::default();
        for must_be_taken in [true, false] {
            for (number, function) in
                self.functions.iter().enumerate().filter(|(_, one)| one.is_taken || !must_be_taken)
            {
                let code = function
                    .aligned
                    .as_ref()
                    .map(|aligned| aligned.start)
                    .filter(|&code| function.address.is_none_or(|own| own == code));
                code.into_iter().for_each(|code| _ = survivors.entry(code).or_insert(number));
            }
        }
        let mut certificate = Certificate { bodies: self.new.bodies.clone(), ..Certificate::default() };
        for (number, function) in self.functions.into_iter().enumerate() {
            let (Some(aligned), old) = (function.aligned, self.old.function(number).start) else { continue };
            let survivor = *survivors
                .get(&aligned.start)
                .ok_or(wrong(old, "the function that it was folded into is not found"))?;
            if survivor == number {
                certificate.rows.extend(aligned.rows);
            } else {
                let fate = Fate::Folded { survivor: self.old.function(survivor).start };
                certificate.rows.push(Row {
                    old,
                    size: aligned.size,
                    new: function.address.unwrap_or(aligned.start),
                    fate,
                });
            }
            certificate.restored.extend(aligned.restored);
        }
        certificate.rows.extend(self.constants.into_rows());
        Ok(certificate)
    }
}
