//! `--strip`, which works on a finished slice.

use foldhash::HashSet;

use super::Shrunk;
use crate::emit::EditedSymbols;
use crate::error::Result;
use crate::read::{Image, Symbol, Symbols, indirect_symbols};
use crate::sign::Fresh;

/// Drops from `shrunk`, a finished slice, what `strip -x` drops: every symbol that is not external, but
/// for any that the indirect table needs.
pub fn strip(old: &Image<'_>, shrunk: &mut Shrunk, signature: Option<&Fresh>) -> Result<()> {
    let new = Image::parse(&shrunk.bytes)?;
    let needed: HashSet<_> = indirect_symbols(&new)?.iter().map(|&entry| u32::from_le_bytes(entry) as usize).collect();
    let keep = |index, symbol: Symbol| (symbol.is_external() || needed.contains(&index)).then_some(symbol);
    let symbols = EditedSymbols::new(&new, &[], keep)?;
    shrunk.report.stripped = Symbols::parse(old)?.entries.len() - symbols.count();
    shrunk.bytes = symbols.replace_in(&new, signature)?;
    Ok(())
}
