//! `macho-opt preserve`.

use std::path::PathBuf;
use std::process::ExitCode;

use macho_opt::preserve::preserve;
use macho_opt::{Result, printable};

use super::terminal;

/// Store a link's relocation targets and hints in a sidecar
///
/// A later stage can then run `optimize` or `shrink` with `--relocs`, and needs neither the map
/// nor the objects. The sidecar still matches the image after `strip` and after `optimize`.
#[derive(clap::Args)]
pub struct Args {
    /// The linked image; of a fat file, its arm64 slice
    image: PathBuf,
    /// The linker's map; the objects that it names must still be there
    #[arg(long)]
    map: PathBuf,
    /// Where to write the sidecar
    #[arg(short, long, value_name = "SIDECAR")]
    output: PathBuf,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let summary = preserve(&args.image, &args.map, &args.output)?;
    if args.json {
        terminal::print_json(&summary)?;
    } else {
        terminal::print(|out| {
            writeln!(out, "{:>10}  objects", summary.objects)?;
            writeln!(out, "{:>10}  atoms of code", summary.atoms)?;
            writeln!(out, "{:>10}  relocation targets", summary.targets)?;
            writeln!(out, "{:>10}  hints", summary.hints)?;
            writeln!(out, "{:>10}  bytes in {}", summary.bytes, printable(&args.output.to_string_lossy()))
        })?;
    }
    Ok(ExitCode::SUCCESS)
}
