//! `macho-opt size`.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use macho_opt::size::{self, Bytes, Comparison, Gate, Growth, Options, Report, Snapshot};
use macho_opt::{Result, printable};

use super::targets::Targets;
use super::{DIFFERENT, terminal};

/// The columns that the text takes if it does not go to a terminal.
const DEFAULT_WIDTH: usize = 120;

/// Show where the bytes are, what could go and what changed, and guard the size in review
///
/// It changes no image. The exit status is 1 if the installed size passes a limit. Sizes are written as 4096, 100KB
/// or 1.5 MiB; a KB is 1000 bytes, and a KiB 1024.
#[derive(clap::Args)]
pub struct Args {
    /// An executable, dylib or bundle, or a folder, app, wheel or .ipa
    path: PathBuf,
    #[command(flatten)]
    targets: Targets,
    /// The dSYM that has a stripped image's names, or a folder of dSYMs, instead of looking beside the image
    #[arg(long, value_name = "PATH")]
    dsym: Option<PathBuf>,
    /// Run `shrink` and stripping without writing, and name what only the build can save
    #[arg(long)]
    savings: bool,
    /// List what grew, shrank, came and went since this other build
    #[arg(long, value_name = "PATH", group = "before")]
    baseline: Option<PathBuf>,
    /// The same since this stored snapshot; with neither limit below, any growth fails
    #[arg(long, value_name = "FILE", group = "before")]
    snapshot: Option<PathBuf>,
    /// Write the snapshot instead
    #[arg(long, requires = "snapshot", conflicts_with_all = ["baseline", "max_growth"])]
    update: bool,
    /// Fail if the installed size is over this
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,
    /// Fail if the installed size has grown by more than this
    #[arg(long, value_name = "SIZE|PERCENT", requires = "before")]
    max_growth: Option<Growth>,
    /// Leave out the download size, which takes most of the time
    #[arg(long)]
    no_download: bool,
    /// What to print; markdown is for a pull request, and html is one self-contained page
    #[arg(long, value_enum, default_value_t, default_value_if("json", "true", "json"))]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Markdown,
    Html,
}

impl Args {
    pub fn is_json(&self) -> bool {
        self.format == Format::Json
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { path, targets, dsym, savings, baseline, snapshot, update, budget, max_growth, no_download, .. } = args;
    let options = Options { source: targets.source(), dsym, no_download, savings };
    let mut gate = Gate { budget: budget.map(|Bytes(bytes)| bytes), max_growth };
    let (sizes, comparison) = match (baseline, &snapshot) {
        (Some(baseline), _) => size::compare(&path, &baseline, &options).map(|(sizes, found)| (sizes, Some(found)))?,
        (None, Some(file)) if !update => {
            let (stored, sizes) = (Snapshot::read(file)?, size::measure(&path, &options)?);
            // With no limit given, the check could never fail. So any growth is then a failure.
            gate.max_growth = max_growth.or(budget.is_none().then_some(Growth::Bytes(0)));
            let comparison = Comparison::new(&sizes, &stored, &file.to_string_lossy());
            (sizes, Some(comparison))
        }
        _ => (size::measure(&path, &options)?, None),
    };
    let stored = snapshot.filter(|_| update).map(|file| Snapshot::of(&sizes).update(&file).map(|wrote| (file, wrote)));
    let (stored, report) = (stored.transpose()?, Report::new(sizes, comparison, &gate));
    terminal::print(|out| match (args.format, &stored) {
        (Format::Json, _) => report.write_json(out),
        (Format::Markdown, _) => report.write_markdown(out),
        (Format::Html, _) => report.write_html(out),
        (Format::Text, None) => report.write_text(out, width()),
        (Format::Text, Some((file, wrote))) => {
            report.write_text(out, width())?;
            let name = printable(&file.to_string_lossy()).into_owned();
            if *wrote { writeln!(out, "\nWrote {name}") } else { writeln!(out, "\n{name} is up to date.") }
        }
    })?;
    Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::from(DIFFERENT) })
}

fn width() -> usize {
    terminal_size::terminal_size_of(io::stdout()).map_or(DEFAULT_WIDTH, |(width, _)| width.0.into())
}
