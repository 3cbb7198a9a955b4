//! `macho-opt verify`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use macho_opt::release::{for_each_pair, holds_images, open_macho};
use macho_opt::verify::{Counts, Note, Options, Outcome, SliceOutcome, verify_inputs};
use macho_opt::{Result, printable};

use super::many::{self, Reports, Skip};
use super::targets::{AddressMap, Targets};
use super::{DIFFERENT, terminal};

/// Decide from the two files alone whether AFTER behaves as BEFORE
///
/// Each change is proved, wrong, or assumed: nothing is found against it, but the proof has a gap.
/// A new UUID, signature or debug-map time is reported and allowed. For a shrunk AFTER, BEFORE's
/// map or sidecar tells of every pointer to code that must have moved.
#[derive(clap::Args)]
pub struct Args {
    /// The original image, or a folder, wheel or .ipa
    before: PathBuf,
    /// The rewritten one
    after: PathBuf,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    address_map: AddressMap,
    #[command(flatten)]
    skip: Skip,
    /// Also fail on assumed changes, and list them
    #[arg(long)]
    strict: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

pub fn run(Args { before, after, targets, address_map, skip, strict, json }: Args) -> Result<ExitCode> {
    let status = |outcome: &Outcome| if outcome.passed { 0 } else { DIFFERENT };
    let report = |out: &mut dyn Write, outcome: &Outcome| match json {
        true => terminal::write_json(out, outcome),
        false => write(out, outcome),
    };
    let certificate = address_map.read()?;
    if !holds_images(&before) && !holds_images(&after) {
        let (before, after) = (open_macho(&before)?, open_macho(&after)?);
        let outcome =
            verify_inputs(&before, &after, &Options { source: targets.source_of(&before)?, certificate, strict })?;
        terminal::print(|out| report(out, &outcome))?;
        return Ok(status(&outcome).into());
    }
    let (sources, mut reports) = (many::sources(targets)?, Reports::new(json));
    for_each_pair(&before, &after, &skip.globs, |name, pair| {
        match pair.map(|(old, new)| {
            verify_inputs(old, new, &Options { source: sources.of(old), certificate: certificate.clone(), strict })
        }) {
            Ok(Ok(outcome)) => reports.add(name, status(&outcome), |out| report(out, &outcome)),
            Ok(Err(error)) => reports.add_error(name, &error, None),
            Err(missing) => reports.add_error(name, &missing, Some(DIFFERENT)),
        }
    })?;
    reports.finish(&before, |passed| if passed { "All passed. No other file was compared." } else { "Not all passed." })
}

fn write(out: &mut dyn Write, outcome: &Outcome) -> io::Result<()> {
    outcome.slices.iter().try_for_each(|slice| write_slice(out, slice, outcome.strict))?;
    match (outcome.passed, outcome.counts.assumed) {
        (true, 0) => writeln!(out, "Passed."),
        (true, _) => writeln!(out, "Passed, with assumptions that --strict lists."),
        (false, _) => writeln!(out, "Failed."),
    }
}

fn write_slice(out: &mut dyn Write, slice: &SliceOutcome, strict: bool) -> io::Result<()> {
    // If the search for moved code failed, the search may be at fault, so the image is not called wrong.
    let failure = if slice.notes.contains(&Note::CodeNotFound) { "unsettled" } else { "wrong" };
    for mut problem in slice.problems.iter().filter(|problem| strict || problem.verdict == "wrong").cloned() {
        if problem.verdict == "wrong" {
            problem.verdict = failure;
        }
        write!(out, "{problem}")?;
    }
    slice.faults.iter().try_for_each(|fault| writeln!(out, "{failure}: {}", printable(&fault.message)))?;
    slice.notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))?;
    match slice.counts {
        Counts { proved: 0, assumed: 0, wrong: 0 } if !slice.notes.contains(&Note::Shrunk) => {
            writeln!(out, "{}: no change to the code", slice.arch)
        }
        Counts { proved, assumed, wrong } => {
            writeln!(out, "{}: {proved} proved, {assumed} assumed, {wrong} {failure}", slice.arch)
        }
    }
}
