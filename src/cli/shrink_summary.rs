//! The report of `shrink` on folders, archives or several files: a line for each image, and the totals.

use std::io::{self, Write};

use anstyle::Style;
use macho_opt::printable;
use macho_opt::release::{Entry, Summary};
use macho_opt::shrink::{Change, Report};

use super::shrink::share;
use super::{summary, terminal};

pub fn write(out: &mut dyn Write, summary: &Summary<Report>) -> io::Result<()> {
    let bold = terminal::styled(Style::new().bold());
    let row = |out: &mut dyn Write, size: Change, name: &str| {
        writeln!(out, "{:>12}{:>12}{}  {}", size.before, size.after, share(size.saved(), size.before), printable(name))
    };
    if summary.entries.is_empty() {
        return summary::write_skipped(out, summary).and_then(|()| writeln!(out, "no arm64 image found"));
    }
    writeln!(out, "{bold}{:>12}{:>12}{:>9}{bold:#}", "before", "after", "saved")?;
    for entry in &summary.entries {
        match &entry.outcome {
            Ok(_) => row(out, entry.installed, &entry.name())?,
            Err(_) => {
                let fate = if entry.declined { "declined" } else { "failed" };
                writeln!(out, "{:>12}{fate:>21}  {}", entry.installed.before, printable(&entry.name()))?;
            }
        }
    }
    writeln!(out)?;
    summary.archives.iter().try_for_each(|archive| row(out, archive.size, &archive.path.to_string_lossy()))?;
    row(out, summary.installed(), "installed: these images")?;
    let download = match (summary.archives.is_empty(), summary.entries.iter().any(|entry| entry.download.is_some())) {
        (true, _) => "download: these images, deflated",
        (false, false) => "download: these archives",
        (false, true) => "download: these archives, and the other images deflated",
    };
    row(out, summary.download(), download)?;
    writeln!(out)?;
    summary.entries.iter().try_for_each(|entry| write_causes(out, entry))?;
    summary::write_skipped(out, summary)?;

    let (shrunk, declined, failed) = (summary.changed(), summary.declined(), summary.errors().count());
    let kept = summary.entries.len() - shrunk - declined - failed;
    writeln!(out, "{bold}{shrunk} shrunk{bold:#}, {kept} with nothing to gain, {declined} declined, {failed} failed.")?;
    if summary.dry_run { writeln!(out, "Dry run: nothing was written.") } else { Ok(()) }
}

/// Writes why an image was declined, or why a pass was dropped. An image with nothing to gain is only counted.
fn write_causes(out: &mut dyn Write, entry: &Entry<Report>) -> io::Result<()> {
    match &entry.outcome {
        Err(cause) if entry.declined => writeln!(out, "Declined: {}", printable(&cause.to_string())),
        Ok(report) if entry.changed => report.dropped.iter().try_for_each(|dropped| {
            let line = format!("{}: {}: {}", entry.name(), dropped.pass, dropped.cause);
            writeln!(out, "Not done: {}", printable(&line))
        }),
        _ => Ok(()),
    }
}
