//! `macho-opt audit`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anstyle::AnsiColor;
use macho_opt::audit::{self, Change, Filter, Listing, Place, Snapshot, Subject};
use macho_opt::optimize::{self, Exclusion};
use macho_opt::release::{for_each_image, holds_images, open_macho};
use macho_opt::size::Dsyms;
use macho_opt::{Error, ErrorKind, Result, printable, shrink};

use super::many::{self, Reports, Skip};
use super::shrink::Passes;
use super::targets::Targets;
use super::{DIFFERENT, terminal};

/// Show what `optimize` or `shrink` would do to an image, and why the rest is left alone
///
/// It never changes the image. Each filter may be repeated; an entry must match one value of each.
#[derive(clap::Args)]
#[command(mut_group("Passes", |passes| passes.requires("shrink")))]
pub struct Args {
    /// An executable, dylib or bundle, or a folder, wheel or .ipa that holds some
    image: PathBuf,
    #[command(flatten)]
    targets: Targets,
    /// The dSYM that has a stripped image's names, or a folder of dSYMs
    #[arg(long, value_name = "PATH")]
    dsym: Option<PathBuf>,
    /// Consider only the sequences that a compiler's hint names
    #[arg(long, requires = "source", conflicts_with = "shrink")]
    hints_only: bool,
    /// Leave a function or a range of hexadecimal addresses alone; may be repeated
    #[arg(long, value_name = "SYMBOL|START-END")]
    exclude: Vec<Exclusion>,
    #[command(flatten)]
    skip: Skip,
    /// Compare the rewrites with this stored snapshot, and exit with 1 if they differ
    #[arg(long, value_name = "FILE", conflicts_with = "summary")]
    snapshot: Option<PathBuf>,
    /// Write the snapshot instead
    #[arg(long, requires = "snapshot")]
    update: bool,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten, next_help_heading = "Filters")]
    filters: Filters,
    /// Show what `shrink` would do; with no map or sidecar, as with --image-only
    #[arg(long, help_heading = "Shrinking")]
    shrink: bool,
    #[command(flatten, next_help_heading = "Shrinking")]
    passes: Passes,
}

#[derive(clap::Args)]
struct Filters {
    /// Only functions with a name that contains this, mangled or not
    #[arg(long, value_name = "TEXT")]
    symbol: Vec<String>,
    /// Only entries whose referent's name contains this
    #[arg(long, value_name = "TEXT")]
    referent: Vec<String>,
    /// Only the entries at a hexadecimal address or in a range
    #[arg(long, value_name = "ADDRESS|START-END")]
    address: Vec<Place>,
    /// Only this kind, such as AdrpAdd or Fold
    #[arg(long, value_delimiter = ',')]
    kind: Vec<String>,
    /// Only this verdict: proved, vouched, planned or left
    #[arg(long, value_delimiter = ',')]
    verdict: Vec<String>,
    /// Only what is left for this reason, such as out-of-reach
    #[arg(long, value_delimiter = ',')]
    reason: Vec<String>,
}

/// How a listing is printed.
#[derive(clap::Args)]
pub struct Output {
    /// What to print; html is one self-contained page
    #[arg(long, value_enum, default_value_t, default_value_if("json", "true", "json"))]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Leave out the listing, and print only the totals and the functions that lose most
    #[arg(long)]
    summary: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Html,
}

impl Output {
    pub fn is_json(&self) -> bool {
        self.format == Format::Json
    }

    pub fn print(&self, listing: &Listing<'_>) -> Result<()> {
        if self.summary && self.format == Format::Html {
            return Err(Error::new(ErrorKind::Refused, "--summary prints text or JSON, not HTML"));
        }
        terminal::print(|out| self.write(out, listing))
    }

    pub fn write(&self, out: &mut dyn Write, listing: &Listing<'_>) -> io::Result<()> {
        match self.format {
            Format::Text if self.summary => listing.write_summary(out),
            Format::Json if self.summary => listing.write_json_summary(out),
            Format::Text => listing.write_text(out),
            Format::Json => listing.write_json(out),
            Format::Html => listing.write_html(out),
        }
    }

    /// Starts a report on several images, which HTML cannot show.
    pub fn reports(&self) -> Result<Reports> {
        match self.format {
            Format::Html => Err(Error::new(ErrorKind::Refused, "an HTML page shows one image; name that image")),
            _ => Ok(Reports::new(self.is_json())),
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { image, targets, hints_only, exclude, skip, snapshot, update, output, filters, shrink, .. } = args;
    let (passes, dsyms) = (args.passes.options()?, args.dsym.as_deref().map(Dsyms::open).transpose()?);
    let (dsyms, require_dsym_used) = (dsyms.as_ref(), || dsyms.iter().try_for_each(Dsyms::require_used));
    let subject = |source| match (shrink, exclude.clone()) {
        (true, exclude) => Subject::Shrink(shrink::Options { source, exclude, ..passes.clone() }),
        (false, exclude) => Subject::Optimize(optimize::Options { source, hints_only, exclude, ..Default::default() }),
    };
    let Filters { symbol, referent, address, kind, verdict, reason } = filters;
    let filter = Filter {
        symbols: symbol,
        referents: referent,
        places: address,
        kinds: kind,
        verdicts: verdict,
        reasons: reason,
    };
    if holds_images(&image) {
        if snapshot.is_some() || !exclude.is_empty() {
            return Err(Error::new(ErrorKind::Refused, "--snapshot and --exclude describe one image; name that image"));
        }
        let (sources, mut reports) = (many::sources(targets)?, output.reports()?);
        for_each_image(&image, &skip.globs, |name, input| {
            let source = if shrink { sources.require(input) } else { Ok(sources.of(input)) };
            match source.and_then(|source| audit::audit_with(input, &subject(source), &filter, dsyms)) {
                Ok(listing) => reports.add(name, 0, |out| output.write(out, &listing)),
                // As in a run of `shrink`, an image that is declined does not fail the command.
                Err(error) => reports.add_error(name, &error, error.refusal().filter(|_| shrink).map(|_| 0)),
            }
        })?;
        require_dsym_used()?;
        return reports
            .finish(&image, |passed| if passed { "Nothing was written." } else { "Some could not be read." });
    }
    let input = open_macho(&image)?;
    let subject = subject(targets.source_of(&input)?);
    let Some(path) = snapshot else {
        // A dSYM of another build explains why a filter finds no name, so that error comes first.
        let listing = audit::audit_with(&input, &subject, &filter, dsyms);
        output.print(&require_dsym_used().and(listing)?)?;
        return Ok(ExitCode::SUCCESS);
    };
    if output.format == Format::Html {
        return Err(Error::new(ErrorKind::Refused, "--snapshot prints text or JSON, not HTML"));
    }
    let snapshot = audit::snapshot_with(&input, &subject, &filter, dsyms);
    let (snapshot, json) = (require_dsym_used().and(snapshot)?, output.is_json());
    if update { store(&snapshot, &path, json) } else { compare(&snapshot, &path, json) }
}

fn store(snapshot: &Snapshot, path: &Path, json: bool) -> Result<ExitCode> {
    let (written, name) = (snapshot.update(path)?, path.to_string_lossy());
    match (json, written) {
        (true, _) => terminal::print_json(&serde_json::json!({ "written": written })),
        (false, true) => terminal::print(|out| writeln!(out, "Wrote {}", printable(&name))),
        (false, false) => terminal::print(|out| writeln!(out, "{} is up to date.", printable(&name))),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn compare(snapshot: &Snapshot, path: &Path, json: bool) -> Result<ExitCode> {
    let (stored, name) = (Snapshot::read(path)?, path.to_string_lossy());
    let changes = snapshot.changes_from(&stored);
    if json {
        terminal::print_json(&serde_json::json!({ "equal": changes.is_empty(), "changes": changes }))?;
    } else {
        let [red, green] = [AnsiColor::Red, AnsiColor::Green].map(|colour| terminal::styled(colour.on_default()));
        terminal::print(|out| {
            changes.iter().try_for_each(|change| match change {
                Change::Removed(line) => writeln!(out, "{red}-{}{red:#}", printable(line)),
                Change::Added(line) => writeln!(out, "{green}+{line}{green:#}"),
            })?;
            match changes.len() {
                0 => writeln!(out, "The rewrites match {}.", printable(&name)),
                count => writeln!(out, "Lines that differ from {}: {count}. --update accepts them.", printable(&name)),
            }
        })?;
    }
    Ok(if changes.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(DIFFERENT) })
}
