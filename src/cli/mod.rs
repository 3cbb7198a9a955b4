//! The command line. Each subcommand's module holds its arguments and how it prints its result.

mod audit;
mod completions;
mod diff;
mod link;
mod manual;
mod many;
mod optimize;
mod preserve;
mod resolve;
mod shrink;
mod shrink_summary;
mod signals;
mod size;
mod summary;
mod targets;
mod terminal;
mod timing;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use macho_opt::ErrorKind;

/// A difference was found, or a verification failed.
const DIFFERENT: u8 = 1;
/// The input is bad, or was refused.
const REFUSED: u8 = 2;

/// Improves arm64 Mach-O binaries after they are linked.
#[derive(Parser)]
#[command(
    version,
    after_help = "Start with `macho-opt shrink --image-only --dry-run PATH`, which writes nothing.\n\n\
                  Exit status: 0 for success or nothing to gain, 1 for a difference or a failed verification, \
                  2 for bad input or a refusal."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print how long each phase and pass took, on the standard error
    #[arg(long, global = true, display_order = 900)]
    time: bool,
}

#[derive(Subcommand)]
enum Command {
    Optimize(optimize::Args),
    Shrink(shrink::Args),
    Size(size::Args),
    Preserve(preserve::Args),
    Verify(verify::Args),
    Audit(audit::Args),
    Diff(diff::Args),
    Link(link::Args),
    Resolve(resolve::Args),
    Completions(completions::Args),
    Manual(manual::Args),
}

impl Command {
    fn wants_json(&self) -> bool {
        match self {
            Self::Optimize(args) => args.json,
            Self::Shrink(args) => args.json,
            Self::Size(args) => args.is_json(),
            Self::Preserve(args) => args.json,
            Self::Verify(args) => args.json,
            Self::Audit(args) => args.output.is_json(),
            Self::Diff(args) => args.output.is_json(),
            Self::Link(args) => args.json,
            Self::Resolve(args) => args.json,
            Self::Completions(_) | Self::Manual(_) => false,
        }
    }
}

pub fn run() -> ExitCode {
    signals::install();
    if let Some(outcome) = link::stand_in().transpose() {
        return finish(outcome, false);
    }
    let Cli { command, time } = Cli::parse();
    let json = command.wants_json();
    finish(if time { timing::show(|| dispatch(command)) } else { dispatch(command) }, json)
}

fn dispatch(command: Command) -> macho_opt::Result<ExitCode> {
    match command {
        Command::Optimize(args) => optimize::run(args),
        Command::Shrink(args) => shrink::run(args),
        Command::Size(args) => size::run(args),
        Command::Preserve(args) => preserve::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Link(args) => link::run(args),
        Command::Resolve(args) => resolve::run(args),
        Command::Completions(args) => completions::run(args),
        Command::Manual(args) => manual::run(args),
    }
}

fn finish(outcome: macho_opt::Result<ExitCode>, json: bool) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        terminal::print_error(&error);
        if json {
            // The exit status reports the failure even if the JSON cannot be written.
            let fields =
                serde_json::json!({ "error": error.to_string(), "kind": error.kind(), "refusal": error.refusal() });
            let _ = terminal::print_json(&fields);
        }
        ExitCode::from(status_of(error.kind()))
    })
}

fn status_of(kind: ErrorKind) -> u8 {
    if kind == ErrorKind::Verification { DIFFERENT } else { REFUSED }
}
