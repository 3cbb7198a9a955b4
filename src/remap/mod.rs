//! Where each address goes when code is compacted, and the tables rewritten to follow it.

mod address_map;
mod compact_frame;
mod eh_frame;
mod frame_program;
mod lsda;
mod unwind;

pub use address_map::{AddressMap, Fold, MapBuilder};
pub use unwind::{NewFunction, Rigid, Unwind, UnwindTables};

type Reader<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

fn reader(bytes: &[u8]) -> Reader<'_> {
    Reader::new(bytes, gimli::LittleEndian)
}
