//! The code blocks of the Factor language's virtual machine.
//!
//! Factor compiles each word to a block of machine code with a table of fixups. An entry's
//! [`Type`] says what it refers to and its [`Class`] how that address is stored; any type goes with
//! any class. Blocks are fixed up when they are made, and again whenever one moves.
//!
//! ```
//! use macho_opt::Addr;
//! use macho_opt::resolve::factor::{Class, CodeBlock, Cpu, Literal, Relocation, Symbols, Type};
//!
//! let call = Relocation { target: Type::Xt, class: Class::Relative, argument: 0, offset: 1 };
//! let mut block = CodeBlock {
//!     cpu: Cpu::X86_64,
//!     code: vec![0xe8, 0, 0, 0, 0], // call dup
//!     relocation: call.pack(Cpu::X86_64).into(),
//!     literals: vec![Literal::Name("dup".into())],
//! };
//! let symbols = Symbols::from([("xt:dup".into(), Addr(0x2000))]);
//!
//! block.relocate(Addr(0x1000), &symbols)?;
//! assert_eq!(block.code, [0xe8, 0xfb, 0x0f, 0, 0]);
//!
//! block.relocate(Addr(0x3000), &symbols)?;
//! assert_eq!(block.code, [0xe8, 0xfb, 0xef, 0xff, 0xff]);
//! # Ok::<(), macho_opt::Error>(())
//! ```

mod block;
mod entry;
mod file;

use std::path::Path;

pub use block::{CodeBlock, Literal, Symbols};
pub use entry::{Class, Cpu, Relocation, Type};
use file::BlockFile;
pub(super) use file::is_block_file;

use super::{Entry, InputFile, Linked, Listing, Options};
use crate::error::{Context, Result, bail};
use crate::write::{Like, Staged};

pub(super) fn list(files: &[InputFile], options: &Options, show: impl FnOnce(&Listing) -> Result<()>) -> Result<()> {
    let (path, BlockFile { block, base, symbols }) = load(files, options)?;
    let name = path.to_string_lossy();
    show(&Listing::new(1, &|_, emit: &mut dyn FnMut(&Entry)| {
        block.resolve(&name, base, &symbols, emit).map(drop).in_file(path)
    })?)
}

/// Writes the relocated code alone.
pub(super) fn link(files: &[InputFile], out: &Path, options: &Options) -> Result<Linked> {
    let (path, BlockFile { mut block, base, symbols }) = load(files, options)?;
    block.relocate(base, &symbols).in_file(path)?;
    Staged::bytes(out, Like::Data, &block.code)?.commit()?;
    let relocations = (block.relocation.len() / Relocation::SIZE) as u64;
    Ok(Linked { objects: 1, relocations, bytes: block.code.len() as u64, ..Linked::default() })
}

/// The block, with the command line's addresses in place of its own.
fn load<'a>(files: &[InputFile<'a>], options: &Options) -> Result<(&'a Path, BlockFile)> {
    let [InputFile { path, data }] = files else { bail!(Refused, "a Factor code block must be the only input") };
    if options.dylib || options.entry.is_some() || !options.rpaths.is_empty() || !options.allow_undefined.is_empty() {
        bail!(Refused, "{}: only --base and --define apply to a Factor code block", path.display());
    }
    let mut file = BlockFile::parse(data).in_file(path)?;
    file.base = options.base.unwrap_or(file.base);
    file.symbols.extend(options.defines.iter().cloned());
    Ok((path, file))
}
