//! `macho-opt verify`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use macho_opt::preserve::{Preserved, Source};
use macho_opt::read::input::Input;
use macho_opt::read::{Image, fat};
use macho_opt::verify::{self, Counts, Fault, Note, Problem, SliceReport};
use macho_opt::{Error, ErrorKind, Result, printable};
use serde::Serialize;

use super::targets::Targets;
use super::{DIFFERENT, terminal};

/// Decide from the two files alone whether AFTER behaves as BEFORE
///
/// Each change is proved, wrong, or assumed: nothing is found against it, but the proof has a gap.
/// A new UUID, signature or debug-map time is reported and allowed. For a shrunk AFTER, BEFORE's
/// map or sidecar tells of every pointer to code that must have moved.
#[derive(clap::Args)]
pub struct Args {
    /// The original image
    before: PathBuf,
    /// The rewritten image
    after: PathBuf,
    #[command(flatten)]
    targets: Targets,
    /// Also fail on assumed changes, and list them
    #[arg(long)]
    strict: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    passed: bool,
    strict: bool,
    #[serde(flatten)]
    counts: Counts,
    slices: Vec<Slice<'a>>,
}

#[derive(Serialize)]
struct Slice<'a> {
    arch: &'a str,
    #[serde(flatten)]
    counts: Counts,
    changed_words: usize,
    notes: &'a [Note],
    faults: &'a [Fault],
    problems: Vec<Problem>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (before, after) = (open(&args.before)?, open(&args.after)?);
    // What is wrong with the other's tables is a finding, and no error.
    let in_original = |error| in_file(&args.before, error);
    let originals = fat::slices(&before)?;
    let source = args.targets.source();
    let preserved = source.map(|source| load(&originals, &source)).transpose().map_err(in_original)?;
    let report = verify::files_with(&before, &after, preserved.as_ref()).map_err(in_original)?;
    let list_assumed = args.strict || args.json;
    let slices = report.slices.iter().zip(originals).map(|(slice, old)| Slice::new(slice, old.data, list_assumed));
    let (counts, slices) = (report.counts(), slices.collect::<Result<_>>().map_err(in_original)?);
    let document = Document { version: 1, passed: counts.passes(args.strict), strict: args.strict, counts, slices };
    if args.json {
        terminal::print_json(&document)?;
    } else {
        terminal::print(|out| document.write(out))?;
    }
    Ok(if document.passed { ExitCode::SUCCESS } else { ExitCode::from(DIFFERENT) })
}

/// A file whose headers are sound.
fn open(path: &Path) -> Result<Input> {
    let input = Input::open(path)?;
    verify::admit(&input).map_err(|error| in_file(path, error))?;
    Ok(input)
}

fn load(slices: &[fat::Slice<'_>], source: &Source) -> Result<Preserved> {
    let slice = slices.iter().find(|slice| slice.arch() == "arm64");
    let slice = slice.ok_or_else(|| Error::new(ErrorKind::Refused, "it has no arm64 slice for the map or sidecar"))?;
    Preserved::load(&Image::parse(slice.data)?, source)
}

fn in_file(path: &Path, error: Error) -> Error {
    Error::new(error.kind(), format_args!("{}: {error}", path.display()))
}

impl<'a> Slice<'a> {
    fn new(report: &'a SliceReport, original: &[u8], list_assumed: bool) -> Result<Self> {
        let changed_words = report.regions.iter().map(|region| region.words.len()).sum();
        let problems =
            if changed_words > 0 { report.problems(&Image::parse(original)?, list_assumed)? } else { vec![] };
        let SliceReport { arch, notes, faults, .. } = report;
        Ok(Self { arch, counts: report.counts(), changed_words, notes, faults, problems })
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.problems.iter().try_for_each(|problem| write!(out, "{problem}"))?;
        self.faults.iter().try_for_each(|fault| writeln!(out, "wrong: {}", printable(&fault.message)))?;
        self.notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))?;
        match self.counts {
            Counts { proved: 0, assumed: 0, wrong: 0 } if !self.notes.contains(&Note::Shrunk) => {
                writeln!(out, "{}: no change to the code", self.arch)
            }
            Counts { proved, assumed, wrong } => {
                writeln!(out, "{}: {proved} proved, {assumed} assumed, {wrong} wrong", self.arch)
            }
        }
    }
}

impl Document<'_> {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.slices.iter().try_for_each(|slice| slice.write(out))?;
        match (self.passed, self.counts.assumed) {
            (true, 0) => writeln!(out, "Passed."),
            (true, _) => writeln!(out, "Passed, with assumptions that --strict lists."),
            (false, _) => writeln!(out, "Failed."),
        }
    }
}
