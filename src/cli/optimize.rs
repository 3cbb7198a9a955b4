//! `macho-opt optimize`.

use std::path::PathBuf;
use std::process::ExitCode;

use macho_opt::Result;
use macho_opt::optimize::{Exclusion, Options};
use macho_opt::release::{self, Job};

use super::many::Skip;
use super::targets::Targets;
use super::{summary, terminal};

/// Remove instructions from linked images, then verify and sign the results
///
/// With only the image, it applies the rewrites that it can prove. A link map or a sidecar adds
/// the compiler's hints. No address moves and the UUID stays, so an existing dSYM stays valid.
#[derive(clap::Args)]
pub struct Args {
    /// Images, wheels and .ipa files, or folders and bundles to search for them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    targets: Targets,
    /// Write the result here, even if nothing was gained, instead of replacing the input
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Consider only the sequences that a compiler's hint names
    #[arg(long, requires = "source")]
    hints_only: bool,
    /// Leave a function or a range of hexadecimal addresses alone; may be repeated
    #[arg(long, value_name = "SYMBOL|START-END")]
    exclude: Vec<Exclusion>,
    #[command(flatten)]
    skip: Skip,
    /// Replace a signature made with an identity by an ad-hoc one, instead of refusing the image
    #[arg(long)]
    resign: bool,
    /// Report what would change, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { paths, targets, output, hints_only, exclude, skip, resign, dry_run, json } = args;
    let source = targets.source();
    let job = Job { options: Options { source, hints_only, resign, exclude }, output, dry_run, skip: skip.globs };
    let summary = terminal::with_progress(|progress| release::optimize_paths(&paths, &job, progress))?;
    let status = summary::print_errors(&summary);
    if json { terminal::print_json(&summary) } else { terminal::print(|out| summary::write(out, &summary)) }?;
    Ok(status)
}
