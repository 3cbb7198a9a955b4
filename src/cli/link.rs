//! `macho-opt link`.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus, Stdio};
use std::{env, io};

use clap::Parser;
use macho_opt::optimize::{Exclusion, Options};
use macho_opt::release::{Link, StandIn, Summary};
use macho_opt::shrink::Dropped;
use macho_opt::{Error, ErrorKind, Result};

use super::{shrink, summary, terminal};

const STAND_IN_USAGE: &str = "as a linker, macho-opt takes the flags of `macho-opt link`: \
                              as --macho-opt-FLAG[=VALUE] among its arguments, or in MACHO_OPT_FLAGS";

/// Run a link command, and optimise its output while the objects still exist
///
/// The command's diagnostics and exit status are passed on. A link that does not give an arm64
/// Mach-O image is left as it is.
///
/// `macho-opt` can also stand where only a program's name fits, as in cargo's `linker` setting or
/// clang's --ld-path. It then runs `cc` or `ld`, or the command in the environment variable
/// MACHO_OPT_LINKER. It takes the flags below from MACHO_OPT_FLAGS, and from those of the linker's
/// arguments that are spelled --macho-opt-FLAG or --macho-opt-FLAG=VALUE.
#[derive(clap::Args)]
#[command(mut_group("Passes", |passes| passes.requires("shrink")))]
pub struct Args {
    /// Leave a function or a range of hexadecimal addresses alone; may be repeated
    #[arg(long, value_name = "SYMBOL|START-END")]
    exclude: Vec<Exclusion>,
    /// Shrink the output, after making OUTPUT.dSYM if it has debugging information
    #[arg(long)]
    shrink: bool,
    /// With --shrink, the program that makes the dSYM [default: dsymutil]
    #[arg(long, value_name = "PROGRAM", requires = "shrink")]
    dsymutil: Option<PathBuf>,
    /// With --shrink, make no dSYM; none can be made afterwards
    #[arg(long, requires = "shrink", conflicts_with = "dsymutil")]
    no_dsym: bool,
    #[command(flatten)]
    passes: shrink::Passes,
    /// Print the report; by default a link that succeeds prints nothing
    #[arg(short, long)]
    verbose: bool,
    /// Print the report as JSON, and send the command's own output to standard error
    #[arg(long, conflicts_with = "verbose")]
    pub json: bool,
    /// A linker or a compiler driver, with its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "LINK-COMMAND")]
    command: Vec<OsString>,
}

/// The flags of a link in which this program stands in for the linker.
#[derive(Parser)]
#[command(name = "macho-opt", args_override_self = true, override_usage = STAND_IN_USAGE)]
struct StandInFlags {
    #[command(flatten)]
    args: Args,
}

/// Runs the link, if this program was started with a linker's arguments.
pub fn stand_in() -> Result<Option<ExitCode>> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [linker, flags] = ["MACHO_OPT_LINKER", "MACHO_OPT_FLAGS"].map(env::var_os);
    let Some(link) = StandIn::parse(&arguments, linker.as_deref(), flags.as_deref())? else { return Ok(None) };
    let words = [&["macho-opt".into()], &link.flags[..], &["--".into()], &link.command[..]].concat();
    let StandInFlags { args } = StandInFlags::parse_from(words);
    if args.command != link.command {
        let cause = format_args!("MACHO_OPT_FLAGS holds {}, which is no flag", args.command[0].display());
        return Err(Error::new(ErrorKind::Refused, cause));
    }
    run(args).map(Some)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let passes = macho_opt::shrink::Options { exclude: args.exclude.clone(), ..args.passes.options()? };
    let stdout = || if args.json { io::stderr().into() } else { Stdio::inherit() };
    let link = match args.shrink {
        true => Link::run_for_shrinking(&args.command, stdout)?,
        false => Link::run(&args.command, stdout())?,
    };
    let dsymutil = (!args.no_dsym).then(|| args.dsymutil.unwrap_or_else(|| "dsymutil".into()));
    let mut dropped = Vec::new();
    if let (true, Some(image)) = (args.shrink, &link.image) {
        // No build setting would make a passed-through image shrinkable, so such an image does not fail the build.
        if let Some(skip) = link.passed_through()? {
            dropped.push(Dropped::new("shrink", skip.to_string()));
        } else if let Some(outcome) = link.shrink(&passes, dsymutil.as_deref())? {
            dropped.clone_from(&outcome.report.dropped);
            if !outcome.written.is_empty() {
                warn_of(&dropped, image);
                if args.json {
                    terminal::print_json(&outcome)?;
                } else if args.verbose {
                    terminal::print(|out| shrink::write(out, &outcome, false))?;
                }
                return Ok(ExitCode::SUCCESS);
            }
        }
        warn_of(&dropped, image);
    }
    // An output that was not shrunk is optimised instead. Its dSYM stays valid.
    let options = Options { exclude: args.exclude, ..Options::default() };
    let summary = link.optimize(&options, |cause| {
        terminal::print_warning(format_args!("macho-opt could not use the link map, and did without it: {cause}"));
    });
    let status = summary::print_errors(&summary);
    if args.json {
        terminal::print_json(&Optimized { summary: &summary, dropped: &dropped })?;
    } else if args.verbose && link.status.success() {
        terminal::print(|out| shrink::write_dropped(out, &dropped).and_then(|()| summary::write(out, &summary)))?;
    }
    Ok(if link.status.success() { status } else { as_a_shell_reports(link.status) })
}

/// The JSON of a link that was not shrunk.
#[derive(serde::Serialize)]
struct Optimized<'a> {
    #[serde(flatten)]
    summary: &'a Summary,
    dropped: &'a [Dropped],
}

fn warn_of(dropped: &[Dropped], image: &Path) {
    for Dropped { pass, cause, .. } in dropped.iter().filter(|pass| !pass.was_needless) {
        terminal::print_warning(format_args!("{}: macho-opt did not apply --{pass}: {cause}", image.display()));
    }
}

fn as_a_shell_reports(status: ExitStatus) -> ExitCode {
    (status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8).into()
}
