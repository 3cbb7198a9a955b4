//! `macho-opt link`.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::{env, io};

use macho_opt::Result;
use macho_opt::optimize::{Exclusion, Options};
use macho_opt::release::{Link, implied_link_command};

use super::{shrink, summary, terminal};

/// Run a link command, and optimise its output while the objects still exist
///
/// The command's diagnostics and exit status are passed on. A link that does not give an arm64
/// Mach-O image is left as it is.
///
/// `macho-opt` can also stand where only a program's name fits, as in cargo's `linker` setting.
/// It then runs `cc`, or the command in the environment variable MACHO_OPT_LINKER.
#[derive(clap::Args, Default)]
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

impl Args {
    /// The link to run, if this program was started with a linker's arguments.
    pub fn implied() -> Option<Self> {
        let arguments: Vec<_> = env::args_os().skip(1).collect();
        let command = implied_link_command(&arguments, env::var_os("MACHO_OPT_LINKER").as_deref())?;
        Some(Self { command, ..Self::default() })
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let passes = macho_opt::shrink::Options { exclude: args.exclude.clone(), ..args.passes.options()? };
    let link = Link::run(&args.command, if args.json { io::stderr().into() } else { Stdio::inherit() })?;
    let dsymutil = (!args.no_dsym).then(|| args.dsymutil.unwrap_or_else(|| "dsymutil".into()));
    let shrunk = if args.shrink { link.shrink(&passes, dsymutil.as_deref())? } else { None };
    // Where no page is saved, the output is optimised instead. Its dSYM stays valid.
    if let Some(outcome) = shrunk.filter(|outcome| !outcome.written.is_empty()) {
        if args.json {
            terminal::print_json(&outcome)?;
        } else if args.verbose {
            terminal::print(|out| shrink::write(out, &outcome, false))?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let options = Options { exclude: args.exclude, ..Options::default() };
    let summary = link.optimize(&options, |cause| {
        terminal::print_warning(format_args!("macho-opt could not use the link map, and did without it: {cause}"));
    });
    let status = summary::print_errors(&summary);
    if args.json {
        terminal::print_json(&summary)?;
    } else if args.verbose && link.status.success() {
        terminal::print(|out| summary::write(out, &summary))?;
    }
    Ok(if link.status.success() { status } else { as_a_shell_reports(link.status) })
}

fn as_a_shell_reports(status: ExitStatus) -> ExitCode {
    (status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8).into()
}
