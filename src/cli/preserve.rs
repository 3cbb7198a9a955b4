//! `macho-opt preserve`.

use std::process::ExitCode;

use macho_opt::{Error, ErrorKind, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    Err(Error::new(ErrorKind::Refused, "preserve is not built yet"))
}
