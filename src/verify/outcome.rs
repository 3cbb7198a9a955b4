//! The verdict on two whole files, as callers and `--json` see it.

use std::path::Path;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use serde::Serialize;

use super::{Counts, Evidence, Fault, Note, Problem, SliceReport, admit, files_with};
use crate::certificate::Certificate;
use crate::error::{Context, Result};
use crate::preserve::{Preserved, Source};
use crate::read::input::Input;
use crate::read::link_inputs::slice_for;
use crate::read::{Image, fat};

/// How to verify.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The original's map or sidecar. It lists every pointer to code, each of which shrinking must have updated.
    pub source: Option<Source>,
    /// The address map that `shrink` made. Without it, the verifier searches for where everything went.
    pub certificate: Option<Certificate>,
    /// Fail on assumed changes too.
    pub strict: bool,
}

/// Whether one file behaves as another.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Whether nothing is wrong and, if `strict`, nothing is assumed.
    pub passed: bool,
    /// As in the options.
    pub strict: bool,
    /// The totals of all slices.
    #[serde(flatten)]
    pub counts: Counts,
    /// One for each slice of the original, in header order.
    pub slices: Vec<SliceOutcome>,
}

/// The findings for one architecture.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SliceOutcome {
    /// The architecture, as `lipo` names it.
    pub arch: &'static str,
    /// The totals of this slice.
    #[serde(flatten)]
    pub counts: Counts,
    /// The instructions that differ.
    pub changed_words: usize,
    /// Differences that do not change behaviour.
    pub notes: Vec<Note>,
    /// What is wrong outside the code.
    pub faults: Vec<Fault>,
    /// The changes to code that are wrong or assumed, ascending.
    pub problems: Vec<Problem>,
}

/// Decides whether the Mach-O file `after` behaves as `before`. Either may be fat.
///
/// An error means that a file is damaged; all that is wrong with a change is in the outcome.
pub fn verify(before: &[u8], after: &[u8], options: &Options) -> Result<Outcome> {
    verify_named((before, "the original".as_ref()), (after, "the rewritten image".as_ref()), options)
}

/// As [`verify`], for files on disk.
pub fn verify_files(before: &Path, after: &Path, options: &Options) -> Result<Outcome> {
    verify_inputs(&Input::open(before)?, &Input::open(after)?, options)
}

/// As [`verify`], for files or members of archives that are open.
pub fn verify_inputs(before: &Input, after: &Input, options: &Options) -> Result<Outcome> {
    verify_named((before, before.path()), (after, after.path()), options)
}

fn verify_named(before: (&[u8], &Path), after: (&[u8], &Path), options: &Options) -> Result<Outcome> {
    [before, after].into_iter().try_for_each(|(data, name)| admit(data).in_file(name))?;
    // Damage to the tables of the rewritten image is reported as a finding, so any error is about the original.
    Outcome::new(before.0, after.0, options).in_file(before.1)
}

impl Outcome {
    fn new(before: &[u8], after: &[u8], &Options { ref source, ref certificate, strict }: &Options) -> Result<Self> {
        let originals = fat::slices(before)?;
        let load = |source| Preserved::load(&Image::parse(slice_for(before, CPU_TYPE_ARM64)?)?, source);
        let preserved = source.as_ref().map(load).transpose()?;
        let report =
            files_with(before, after, Evidence { preserved: preserved.as_ref(), certificate: certificate.as_ref() })?;
        let counts = report.counts();
        let slices = report.slices.into_iter().zip(originals).map(|(slice, old)| SliceOutcome::new(slice, old.data));
        Ok(Self { passed: counts.passes(strict), strict, counts, slices: slices.collect::<Result<_>>()? })
    }
}

impl SliceOutcome {
    fn new(report: SliceReport, original: &[u8]) -> Result<Self> {
        let changed_words = report.regions.iter().map(|region| region.words.len()).sum();
        let problems = if changed_words > 0 { report.problems(&Image::parse(original)?, true)? } else { vec![] };
        let counts = report.counts();
        let SliceReport { arch, notes, faults, .. } = report;
        Ok(Self { arch, counts, changed_words, notes, faults, problems })
    }
}
