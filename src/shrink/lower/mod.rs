//! Turns the edited model into the bytes of a new file, and into its certificate.

pub mod assemble;
pub mod certify;
pub mod encode;
mod fields;
