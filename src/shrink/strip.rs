//! `--strip`, which works on a finished slice.

use std::borrow::Cow;

use foldhash::HashSet;

use super::Shrunk;
use super::slices::arm64_slice;
use crate::emit::{EditedSymbols, with_slice};
use crate::error::Result;
use crate::read::signature::Signature;
use crate::read::{Image, Symbol, Symbols, indirect_symbols};
use crate::sign::Fresh;

/// Which symbols go. Any that the indirect table needs stay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stripping {
    /// The stabs, as with `strip -S`.
    DebugMap,
    /// Every symbol that is not external, as with `strip -x`.
    Locals,
}

/// Drops the local symbols from `shrunk`, a finished slice.
pub fn strip(old: &Image<'_>, shrunk: &mut Shrunk, signature: Option<&Fresh>) -> Result<()> {
    let new = Image::parse(&shrunk.bytes)?;
    let symbols = kept_symbols(&new, Stripping::Locals)?;
    shrunk.report.stripped = Symbols::parse(old)?.entries.len() - symbols.count();
    shrunk.bytes = symbols.replace_in(&new, signature)?;
    Ok(())
}

/// A file with its arm64 slice stripped, and signed ad hoc if it was signed.
pub fn stripped(file: &[u8], stripping: Stripping) -> Result<Cow<'_, [u8]>> {
    let (index, image) = arm64_slice(file)?;
    let symbols = kept_symbols(&image, stripping)?;
    if symbols.count() == Symbols::parse(&image)?.entries.len() {
        return Ok(file.into());
    }
    let signature = Signature::read(&image)?.map(|old| Fresh::replacing(&old, true)).transpose()?;
    Ok(with_slice(file, index, symbols.replace_in(&image, signature.as_ref())?)?.into())
}

fn kept_symbols(image: &Image<'_>, stripping: Stripping) -> Result<EditedSymbols> {
    let needed: HashSet<_> = indirect_symbols(image)?.iter().map(|&entry| u32::from_le_bytes(entry) as usize).collect();
    let stays = |symbol: Symbol| if stripping == Stripping::Locals { symbol.is_external() } else { !symbol.is_stab() };
    EditedSymbols::new(image, &[], |index, symbol| (stays(symbol) || needed.contains(&index)).then_some(symbol))
}
