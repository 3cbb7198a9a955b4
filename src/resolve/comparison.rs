//! The result of checking our values against a real linker's bytes, shared by all formats.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::Entry;
use super::render::dump;
use crate::addr::Addr;
use crate::text::printable;

/// What was compared, what was not, and what differed.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Relocations checked against the image, mismatches included.
    pub compared: u64,
    /// Relocations in the image that could not be checked.
    pub uncompared: u64,
    /// Relocations in code or data that the linker left out.
    pub dead: u64,
    /// `compared`, by kind.
    pub kinds: BTreeMap<&'static str, u64>,
    /// `uncompared`, by reason.
    pub reasons: BTreeMap<&'static str, u64>,
    /// The mismatches, in the order of the inputs.
    pub mismatches: Vec<Mismatch>,
}

/// A place where the image does not hold what we worked out.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Mismatch {
    /// The object.
    pub file: String,
    /// The section of the object.
    pub section: String,
    /// The place's offset from the start of that section.
    pub offset: u64,
    /// The address in the image.
    pub place: Addr,
    /// The relocation's name.
    pub kind: &'static str,
    /// The symbol or section referred to.
    pub referent: String,
    /// What differs.
    pub cause: String,
}

impl Mismatch {
    /// A mismatch at `entry`, explained in words.
    pub(crate) fn new(entry: &Entry, cause: impl ToString) -> Self {
        Self {
            file: entry.file.into(),
            section: String::from_utf8_lossy(entry.section).into(),
            offset: entry.offset,
            place: entry.operands.p,
            kind: entry.kind.name,
            referent: String::from_utf8_lossy(entry.referent).into(),
            cause: cause.to_string(),
        }
    }

    /// A mismatch in which the image holds `found` and we expected `entry.after`.
    pub(crate) fn of_bytes(entry: &Entry, found: &[u8]) -> Self {
        Self::new(entry, format_args!("expected bytes {}, found {}", dump(entry.after), dump(found)))
    }
}

impl Comparison {
    /// Counts relocations of the kind named `kind` as compared, whether or not they matched.
    pub(crate) fn count(&mut self, kind: &'static str, relocations: u64) {
        self.compared += relocations;
        *self.kinds.entry(kind).or_default() += relocations;
    }

    /// Counts live relocations that cannot be compared.
    pub(crate) fn skip(&mut self, reason: &'static str, relocations: u64) {
        self.uncompared += relocations;
        *self.reasons.entry(reason).or_default() += relocations;
    }

    /// Joins the results of two parts, as a parallel `reduce` needs.
    pub(crate) fn merge(mut self, later: Self) -> Self {
        later.kinds.into_iter().for_each(|(kind, count)| self.count(kind, count));
        later.reasons.into_iter().for_each(|(reason, count)| self.skip(reason, count));
        self.dead += later.dead;
        self.mismatches.extend(later.mismatches);
        self
    }

    /// Writes the counts, and the first mismatches.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        const SHOWN: usize = 20;
        for Mismatch { file, section, offset, place, kind, referent, cause } in self.mismatches.iter().take(SHOWN) {
            let line = format!("mismatch at {place}: {file}:({section}+{offset:#x}): {kind} to {referent}: {cause}");
            writeln!(out, "{}", printable(&line))?;
        }
        if self.mismatches.len() > SHOWN {
            writeln!(out, "and {} more, which --json lists", self.mismatches.len() - SHOWN)?;
        }
        writeln!(out, "{:>10}  compared", self.compared)?;
        self.kinds.iter().try_for_each(|(kind, count)| writeln!(out, "{count:>10}    {kind}"))?;
        let share = 100.0 * self.uncompared as f64 / (self.compared + self.uncompared).max(1) as f64;
        writeln!(out, "{:>10}  not compared ({share:.2}% of those in the image)", self.uncompared)?;
        self.reasons.iter().try_for_each(|(reason, count)| writeln!(out, "{count:>10}    {reason}"))?;
        writeln!(out, "{:>10}  left out by the linker", self.dead)?;
        writeln!(out, "{:>10}  mismatched", self.mismatches.len())
    }
}
