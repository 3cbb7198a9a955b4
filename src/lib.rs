//! Improves arm64 Mach-O binaries after they are linked.
//!
//! Each command of `macho-opt` is a module here. [`optimize`], [`shrink`] and [`verify`] work on
//! bytes, and [`release`] on files, folders and archives. Work runs on rayon's current thread pool.
//!
//! ```
//! use macho_opt::optimize::{Options, optimize};
//!
//! let before = std::fs::read("testdata/sample/lld-nohints")?;
//! let optimized = optimize(&before, &Options::default())?;
//! assert!(optimized.report.removed > 0);
//!
//! // `optimize` has verified its result already. Anyone else can too, from the two files alone.
//! let after = optimized.result.to_vec();
//! assert!(macho_opt::verify::verify(&before, &after, &Default::default())?.passed);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Options may gain fields, so end each literal with `..Default::default()`. The examples run from
//! the crate's root, where `testdata` is. `examples/shrink.rs` is a whole program that shrinks an image.

#![warn(missing_docs, unnameable_types)]

pub mod audit;
pub mod certificate;
pub mod optimize;
pub mod preserve;
pub mod release;
pub mod resolve;
pub mod shrink;
pub mod size;
pub mod timing;
pub mod verify;

mod addr;
mod apply;
mod arm64;
mod buckets;
mod candidates;
mod emit;
mod error;
mod facts;
mod graph;
mod patched;
mod plan;
mod read;
mod reloc;
mod remap;
mod sign;
#[cfg(test)]
mod tests;
mod text;
mod write;

pub use addr::Addr;
pub use error::{Error, ErrorKind, Refusal, Result};
pub use patched::Patched;
pub use read::input::Input;
pub use text::{JSON_VERSION, printable};
