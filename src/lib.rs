//! Improves arm64 Mach-O binaries after they are linked.
//!
//! Each command of `macho-opt` is a module here. [`optimize`], [`shrink`] and [`verify`] work on
//! bytes, and [`release`] on files, folders and archives.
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
//! assert!(macho_opt::verify::files(&before, &after)?.counts().passes(true));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod audit;
pub mod optimize;
pub mod preserve;
pub mod release;
pub mod resolve;
pub mod shrink;
pub mod verify;

// The command and the tests reach into these, but they are not part of the API.
#[doc(hidden)]
pub mod arm64;
#[doc(hidden)]
pub mod emit;
#[doc(hidden)]
pub mod plan;
#[doc(hidden)]
pub mod read;
#[doc(hidden)]
pub mod remap;
#[doc(hidden)]
pub mod sign;
#[doc(hidden)]
pub mod write;

mod addr;
mod apply;
mod candidates;
mod error;
mod facts;
mod patched;
mod reloc;
mod text;

pub use addr::Addr;
pub use error::{Error, ErrorKind, Result};
pub use patched::Patched;
pub use text::printable;
