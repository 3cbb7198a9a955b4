//! Resolving the relocations of unlinked inputs: arm64 and x86-64 Mach-O, 32-bit ARM ELF, and
//! Factor code blocks.
//!
//! Each format lays its inputs out and finds each relocation's operands in its own way. The
//! arithmetic and the encodings all come from the table in `src/reloc`.
//!
//! ```
//! use macho_opt::resolve::compare;
//!
//! let inputs = ["main.o", "relative.o", "libparts.a"].map(|name| format!("testdata/preserve/obj/{name}").into());
//! let comparison = compare(&inputs, "testdata/preserve/lld".as_ref(), "testdata/preserve/lld.map".as_ref())?;
//! assert!(comparison.compared > 0 && comparison.mismatches.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod against;
mod comparison;
mod elf;
pub mod factor;
mod listing;
mod macho;
mod options;
mod render;

use std::path::{Path, PathBuf};

use rayon::prelude::*;

pub use comparison::{Comparison, Mismatch};
pub use listing::{Entry, Listing};
pub use options::{Arch, Fixups, Options, parse_address};

use crate::error::{Context, Result, bail, in_order};
use crate::read::input::Input;
use crate::read::link_inputs;
use crate::write::is_same_file;

/// What [`link`] wrote.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Linked {
    /// Objects in the image, archive members included.
    pub objects: usize,
    /// Relocations resolved.
    pub relocations: u64,
    /// Entries in the GOT.
    pub got_slots: usize,
    /// Stubs or PLT entries.
    pub stubs: usize,
    /// Thunks or veneers.
    pub thunks: usize,
    /// Instructions that the objects' hints allowed the link to remove.
    pub removed: usize,
    /// The size of the file.
    pub bytes: u64,
    /// What could not be done, though the image is right without it.
    pub notes: Vec<String>,
}

/// Lays `inputs` out, resolves every relocation, and lends the result to `show`.
pub fn list(inputs: &[PathBuf], options: &Options, show: impl FnOnce(&Listing) -> Result<()>) -> Result<()> {
    let files = open(inputs)?;
    match format_of(&files, options)? {
        Format::MachO => macho::list(&files, options, show),
        Format::Elf => elf::list(&files, options, show),
        Format::Factor => factor::list(&files, options, show),
    }
}

/// Checks each relocation of `inputs` against the bytes of `image`, which a real linker made from
/// them and described in `map`.
pub fn compare(inputs: &[PathBuf], image: &Path, map: &Path) -> Result<Comparison> {
    let files = open(inputs)?;
    match format_of(&files, &Options::default())? {
        Format::MachO => against::compare(&files, image, map),
        Format::Elf => elf::compare(&files, image, map),
        Format::Factor => bail!(Refused, "no linker makes Factor code blocks, so there is no image to compare with"),
    }
}

/// Links `inputs` and writes the image to `out`.
pub fn link(inputs: &[PathBuf], out: &Path, options: &Options) -> Result<Linked> {
    let files = open(inputs)?;
    [out].into_iter().chain(options.map.as_deref()).try_for_each(|output| refuse_to_replace(&files, output))?;
    match format_of(&files, options)? {
        Format::MachO => macho::link(files, out, options),
        Format::Elf => elf::link(&files, out, options),
        Format::Factor => factor::link(&files, out, options),
    }
}

/// A file named on the command line.
pub(crate) struct InputFile<'a> {
    pub path: &'a Path,
    pub data: Input,
}

fn open(inputs: &[PathBuf]) -> Result<Vec<InputFile<'_>>> {
    in_order(inputs.par_iter().map(|path| Ok(InputFile { path, data: Input::open(path)? })))
}

fn refuse_to_replace(files: &[InputFile], output: &Path) -> Result<()> {
    if output.exists() && files.iter().any(|file| is_same_file(output, file.path)) {
        bail!(Refused, "{}: is one of the inputs, so it cannot be written", output.display());
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    MachO,
    Elf,
    Factor,
}

/// The format of the first input that is not an empty archive. Each format's reader then refuses
/// any input that is not its own; Mach-O's also explains files of no known format.
fn format_of(files: &[InputFile], options: &Options) -> Result<Format> {
    for InputFile { path, data } in files {
        let content = if link_inputs::is_archive(data) {
            link_inputs::members(data).in_file(path)?.first().map(|first| first.data)
        } else {
            Some(&data[..])
        };
        let format = match content {
            None => continue,
            Some(content) if content.starts_with(goblin::elf::header::ELFMAG) => Format::Elf,
            Some(content) if factor::is_block_file(content) => Format::Factor,
            Some(_) => return Ok(Format::MachO),
        };
        if let Some(flag) = options.macho_only() {
            bail!(Refused, "{}: {flag} applies only to Mach-O inputs", path.display());
        }
        return Ok(format);
    }
    bail!(Refused, "the inputs hold no object to resolve")
}
