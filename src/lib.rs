//! Improves arm64 Mach-O binaries after they are linked.

mod addr;
pub mod apply;
pub mod arm64;
pub mod audit;
pub mod candidates;
pub mod emit;
mod error;
pub mod facts;
pub mod optimize;
mod patched;
pub mod plan;
pub mod preserve;
pub mod read;
pub mod release;
pub mod reloc;
pub mod remap;
pub mod resolve;
pub mod shrink;
pub mod sign;
mod text;
pub mod verify;
pub mod write;

pub use addr::Addr;
pub use error::{Error, ErrorKind, Result};
pub use patched::Patched;
pub use text::printable;
