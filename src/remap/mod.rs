//! Where each address goes when code is compacted, and the tables rewritten to follow it.

mod address_map;
mod compact_frame;
mod dsym;
mod eh_frame;
mod frame_program;
mod lsda;
mod unwind;

pub use address_map::{AddressMap, MapBuilder};
pub use dsym::{added_functions, debug_object, moved_ranges, rewrite_dsym, rewrite_relocation_map};
pub use lsda::ExceptionTables;
pub use unwind::{NewFunction, Unwind};

type Reader<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

fn reader(bytes: &[u8]) -> Reader<'_> {
    Reader::new(bytes, gimli::LittleEndian)
}

/// Fills in the length of the DWARF record that starts at `start` and ends `out`.
fn close_record(out: &mut [u8], start: usize) {
    let length = (out.len() - start - 4) as u32;
    out[start..][..4].copy_from_slice(&length.to_le_bytes());
}
