//! `macho-opt resolve`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use macho_opt::resolve::{self, Arch, Fixups, Linked, Options};
use macho_opt::{Addr, Result, printable};

use super::{DIFFERENT, terminal};

/// Resolve the relocations of unlinked inputs: list them, check a linker's, or write an image
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("mode").args(["against", "output"]))]
pub struct Args {
    /// Objects, archives and libraries (Mach-O with .tbd stubs, or 32-bit ARM ELF), or a Factor code block
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Check each result against the image that a real linker made from the inputs
    #[arg(long, value_name = "IMAGE", requires = "map", conflicts_with = "Layout")]
    against: Option<PathBuf>,
    /// With --against, that linker's map; with -o, where to write one
    #[arg(long, requires = "mode")]
    map: Option<PathBuf>,
    /// Write an image that loads and runs
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    layout: Layout,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Layout")]
struct Layout {
    /// The address at which the image starts
    #[arg(long, value_name = "ADDR", value_parser = address)]
    base: Option<Addr>,
    /// Give a symbol an absolute address
    #[arg(long, value_name = "SYMBOL=ADDR", value_parser = definition)]
    define: Vec<(String, Addr)>,
    /// Where the program starts [default: _main for Mach-O, _start for ELF]
    #[arg(long, value_name = "SYMBOL", conflicts_with = "dylib")]
    entry: Option<String>,
    /// Make a dylib or shared library
    #[arg(long)]
    dylib: bool,
    /// The library's install name or soname
    #[arg(long, value_name = "NAME", requires = "dylib")]
    install_name: Option<String>,
    /// Add a folder in which the loader looks for libraries
    #[arg(long, value_name = "PATH")]
    rpath: Vec<String>,
    /// Leave a symbol for the loader to look up
    #[arg(long, value_name = "SYMBOL")]
    allow_undefined: Vec<String>,
    /// How dyld learns what to rebase and bind (Mach-O) [default: chained, if the target system loads them]
    #[arg(long)]
    fixups: Option<Fixups>,
    /// The slice to take from universal inputs (Mach-O)
    #[arg(long)]
    arch: Option<Arch>,
    /// Leave out code and data that nothing refers to (Mach-O)
    #[arg(long)]
    dead_strip: bool,
}

pub fn run(Args { inputs, against, map, output, json, layout }: Args) -> Result<ExitCode> {
    if let (Some(image), Some(map)) = (&against, &map) {
        let comparison = resolve::compare(&inputs, image, map)?;
        if json { terminal::print_json(&comparison) } else { terminal::print(|out| comparison.write_text(out)) }?;
        return Ok(if comparison.mismatches.is_empty() { ExitCode::SUCCESS } else { DIFFERENT.into() });
    }
    let options = layout.into_options(map);
    if let Some(output) = output {
        let linked = resolve::link(&inputs, &output, &options)?;
        if json { terminal::print_json(&linked) } else { print_linked(&output, &linked) }?;
    } else {
        resolve::list(&inputs, &options, |listing| {
            terminal::print(|out| if json { listing.write_json(out) } else { listing.write_text(out) })
        })?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Layout {
    fn into_options(self, map: Option<PathBuf>) -> Options {
        let Self {
            base,
            define: defines,
            entry,
            dylib,
            install_name,
            rpath: rpaths,
            allow_undefined,
            fixups,
            arch,
            dead_strip,
        } = self;
        Options { base, defines, entry, dylib, install_name, rpaths, allow_undefined, fixups, arch, dead_strip, map }
    }
}

fn print_linked(path: &Path, linked: &Linked) -> Result<()> {
    let Linked { objects, relocations, got_slots, stubs, thunks, removed, bytes, notes, .. } = linked;
    terminal::print(|out| {
        writeln!(out, "wrote {} ({bytes} bytes)", printable(&path.to_string_lossy()))?;
        writeln!(
            out,
            "objects {objects}, relocations {relocations}, GOT slots {got_slots}, stubs {stubs}, thunks {thunks}"
        )?;
        if *removed > 0 {
            writeln!(out, "hints removed {removed} instructions")?;
        }
        notes.iter().try_for_each(|note| writeln!(out, "note: {}", printable(note)))
    })
}

fn address(text: &str) -> Result<Addr, &'static str> {
    resolve::parse_address(text).ok_or("expected a decimal address, or a hexadecimal one after 0x")
}

fn definition(text: &str) -> Result<(String, Addr), &'static str> {
    let (symbol, addr) =
        text.rsplit_once('=').filter(|(symbol, _)| !symbol.is_empty()).ok_or("expected SYMBOL=ADDR")?;
    Ok((symbol.into(), address(addr)?))
}
