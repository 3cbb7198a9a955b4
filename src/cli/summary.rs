//! The report of `optimize` and `link`: a table of kinds for one image, a line each for several.

use std::io::{self, Write};
use std::process::ExitCode;

use anstyle::Style;
use macho_opt::optimize::{Report, Skip, SliceReport};
use macho_opt::printable;
use macho_opt::release::{ArchiveSize, Entry, Summary};

use super::{status_of, terminal};

/// How many reasons for leaving code alone are shown. `audit` lists them all.
const REASONS_SHOWN: usize = 4;

/// Prints each error, and returns the highest exit status that any of them calls for.
pub fn print_errors<R>(summary: &Summary<R>) -> ExitCode {
    summary.errors().for_each(terminal::print_error);
    summary.errors().map(|error| status_of(error.kind())).max().unwrap_or(0).into()
}

pub fn write_skipped<R>(out: &mut dyn Write, summary: &Summary<R>) -> io::Result<()> {
    summary.skipped.iter().try_for_each(|path| writeln!(out, "Skipped: {}", printable(&path.to_string_lossy())))
}

pub fn write(out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
    write_skipped(out, summary)?;
    match &summary.entries[..] {
        [] => writeln!(out, "no arm64 image found"),
        [Entry { outcome: Err(_), .. }] => Ok(()),
        [entry @ Entry { outcome: Ok(report), .. }] => write_one(out, entry, report, summary.dry_run),
        _ => write_many(out, summary),
    }?;
    summary.archives.iter().try_for_each(|ArchiveSize { path, size, .. }| {
        let (name, growth) = (path.to_string_lossy(), -100.0 * size.saved() as f64 / size.before as f64);
        writeln!(out, "{}: from {} to {} bytes ({:+.2}%)", printable(&name), size.before, size.after, growth + 0.0)
    })
}

fn write_one(out: &mut dyn Write, entry: &Entry, report: &Report, dry_run: bool) -> io::Result<()> {
    for slice in &report.slices {
        match slice.skipped {
            Some(skip) => writeln!(out, "{}: left alone: {skip}", slice.arch)?,
            None if slice.candidates > 0 => write_slice(out, slice)?,
            None => {}
        }
    }
    let bold = terminal::styled(Style::new().bold());
    let gain = if entry.changed { gain(report.removed, dry_run) } else { "nothing to gain".into() };
    writeln!(out, "{}: {bold}{gain}{bold:#}", printable(&entry.name()))
}

fn write_slice(out: &mut dyn Write, slice: &SliceReport) -> io::Result<()> {
    let bold = terminal::styled(Style::new().bold());
    let row = |out: &mut dyn Write, name: &str, counts: [usize; 4]| {
        let [candidates, applied, left, removed] = counts;
        writeln!(out, "{name:<14}{candidates:>11}{applied:>9}{left:>12}{removed:>9}")
    };
    writeln!(out, "{bold}{:<14} candidates  applied  left alone  removed{bold:#}", slice.arch)?;
    for kind in &slice.kinds {
        row(out, &kind.kind.to_string(), [kind.candidates, kind.applied, kind.left, kind.removed])?;
    }
    row(out, "total", [slice.candidates, slice.applied, slice.candidates - slice.applied, slice.removed])?;
    if slice.vouched > 0 {
        writeln!(out, "{} of those applied rest on a hint; the others are proved", slice.vouched)?;
    }
    if !slice.reasons.is_empty() {
        writeln!(out, "\n{bold}left alone{bold:#}")?;
    }
    let (shown, others) = slice.reasons.split_at(slice.reasons.len().min(REASONS_SHOWN));
    for row in shown {
        writeln!(out, "{:>7}  {}: {}", row.count, row.reason, row.reason.explanation())?;
    }
    if !others.is_empty() {
        let count: usize = others.iter().map(|row| row.count).sum();
        writeln!(out, "{count:>7}  for other reasons, which `macho-opt audit` lists")?;
    }
    writeln!(out)
}

fn write_many(out: &mut dyn Write, summary: &Summary) -> io::Result<()> {
    let bold = terminal::styled(Style::new().bold());
    writeln!(out, "{bold}candidates  applied  removed  image{bold:#}")?;
    for entry in &summary.entries {
        let name = entry.name();
        let Ok(report) = &entry.outcome else {
            writeln!(out, "{:>28}  {}", "failed", printable(&name))?;
            continue;
        };
        let candidates: usize = report.slices.iter().map(|slice| slice.candidates).sum();
        let applied: usize = report.slices.iter().map(|slice| slice.applied).sum();
        write!(out, "{candidates:>10}{applied:>9}{:>9}  {}", report.removed, printable(&name))?;
        for slice in &report.slices {
            if let Some(skip) = slice.skipped.filter(|&skip| skip != Skip::OtherArchitecture || candidates == 0) {
                write!(out, " ({} left alone: {skip})", slice.arch)?;
            }
        }
        writeln!(out)?;
    }
    let (changed, failed) = (summary.changed(), summary.errors().count());
    let unchanged = summary.entries.len() - changed - failed;
    let gain = gain(summary.removed(), summary.dry_run);
    writeln!(out, "\n{changed} optimised, {unchanged} with nothing to gain, {failed} failed: {bold}{gain}{bold:#}")
}

fn gain(removed: usize, dry_run: bool) -> String {
    let plural = if removed == 1 { "" } else { "s" };
    format!("{removed} instruction{plural} {}", if dry_run { "would be removed (dry run)" } else { "removed" })
}
