//! Writers for the header and the tables of a linked image, each the inverse of a reader in [`crate::read`].
//!
//! Where a writer takes `segments`, they are the address ranges of all of the image's segments, in
//! load-command order. Tables for `__LINKEDIT` come padded to eight bytes.

mod chained_fixups;
mod code_tables;
mod commands;
mod dyld_opcodes;
mod edited_symbols;
mod export_trie;
mod fat;
pub(crate) mod leb128;
mod linkedit;
mod symbols;
mod unwind_info;

pub use chained_fixups::{ChainLayout, PointerFormat, chained_fixups};
pub use code_tables::{data_in_code, function_starts};
pub use commands::{Commands, Extent, Identity, blank_section, move_section, move_segment, set_uuid};
pub use dyld_opcodes::{LazyBinds, bind_opcodes, lazy_bind_opcodes, rebase_opcodes, weak_bind_opcodes};
pub use edited_symbols::{EditedSymbols, share_names};
pub use export_trie::export_trie;
pub use fat::with_slice;
pub use linkedit::{Linkedit, Table};
pub use symbols::{EncodedSymbols, SymbolTable};
pub use unwind_info::{FunctionUnwind, unwind_info};

use std::ops::Range;

use crate::addr::Addr;
use crate::error::{Result, error};

fn padded(mut table: Vec<u8>) -> Vec<u8> {
    table.resize(table.len().next_multiple_of(8), 0);
    table
}

/// A place as dyld's tables give it.
#[derive(Clone, Copy, PartialEq)]
struct SegmentOffset {
    /// An index into the segments.
    segment: usize,
    offset: u64,
}

/// Finds the segment that holds the pointer at `place`.
fn locate(segments: &[Range<Addr>], place: Addr) -> Result<SegmentOffset> {
    let index = segments.iter().position(|segment| segment.contains(&place));
    let index = index.ok_or_else(|| error!(Malformed, "the pointer at {place} is in no segment"))?;
    Ok(SegmentOffset { segment: index, offset: (place - segments[index].start) as u64 })
}

/// An address as the 32-bit offset from the header that several tables store.
fn image_offset(addr: Addr, base: Addr) -> Result<u32> {
    u32::try_from(addr - base).map_err(|_| error!(Refused, "{addr} is not within 4 GiB of the header at {base}"))
}
