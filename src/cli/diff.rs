//! `macho-opt diff`.

use std::path::PathBuf;
use std::process::ExitCode;

use macho_opt::{Input, Result, audit};

use super::DIFFERENT;
use super::audit::Output;
use super::targets::Targets;

/// Explain how two images of one link differ, whoever rewrote it
///
/// Whatever is not a known rewrite is listed as unexplained. The exit status is 0 if the code is
/// the same, and 1 if it is not.
#[derive(clap::Args)]
pub struct Args {
    /// The original image
    before: PathBuf,
    /// The rewritten image
    after: PathBuf,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    pub output: Output,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (before, after) = (Input::open(&args.before)?, Input::open(&args.after)?);
    let listing = audit::diff(&before, &after, args.targets.source().as_ref())?;
    args.output.print(&listing)?;
    Ok(if listing.code_differs() { ExitCode::from(DIFFERENT) } else { ExitCode::SUCCESS })
}
