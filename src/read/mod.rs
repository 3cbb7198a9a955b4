//! Phase 1: reads input files. They are parsed on demand and borrowed from their bytes. Whether a change to
//! them is safe is decided elsewhere.

mod callee;
mod code;
mod data_in_code;
mod debug_map;
pub mod fat;
mod function_starts;
mod image;
pub mod input;
pub mod limits;
pub mod link_inputs;
pub mod link_map;
mod names;
mod page_hashes;
pub mod runtime;
mod rust;
pub mod signature;
mod structure;
mod swift;
mod symbols;
mod unmarked_data;
mod word_scan;

pub use callee::{CallEffect, Survival, may_reuse_page};
pub use code::{Code, Pos};
pub use data_in_code::{DataInCode, data_in_code};
pub use debug_map::{DebugEntry, DebugMap, DebugObject};
pub use function_starts::function_starts;
pub use image::{Command, Image, Section, Segment};
pub use names::Names;
pub use rust::{RustFunctions, is_rust_name};
pub use swift::{has_swift, swift_symbols};
pub use symbols::{Symbol, Symbols, indirect_symbols};
pub use unmarked_data::UnmarkedData;
pub use word_scan::{Sieve, Wanted, test_block};

/// The load command of a mergeable library's atoms.
pub const LC_ATOM_INFO: u32 = 0x36;
/// The type of a section that lists initialisers as 32-bit offsets from the header.
pub const S_INIT_FUNC_OFFSETS: u32 = 0x16;
