//! The relocation table: each kind is a value formula plus a field encoding.

pub mod arm64;
mod field;

pub use field::{Bits, Check, Field, Misfit};
