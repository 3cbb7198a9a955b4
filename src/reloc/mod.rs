//! The relocation table: each kind is a value formula plus a field encoding.
//!
//! Every system does the same two things at a relocated place. It works out a value from a few
//! addresses (a [`Formula`]), and scatters the value's bits over an instruction or a data word (a
//! [`Field`]). A [`Kind`] pairs the two, and shared code evaluates, checks, writes and reads back
//! every kind. Supporting a new kind takes a new row in its system's module.

/// Declares one static [`Kind`] for each row, and `ROWS`, which lists them.
macro_rules! rows {
    ($($(#[$doc:meta])* $name:ident = $row:expr;)*) => {
        $($(#[$doc])* pub static $name: Kind = $row;)*
        #[cfg(test)]
        pub(crate) static ROWS: &[&Kind] = &[$(&$name),*];
    };
}

pub mod arm64;
pub mod elf_arm;
pub mod factor;
mod field;
mod formula;
mod kind;
pub mod macho_arm64;
pub mod macho_x86_64;
#[cfg(test)]
mod tests;

pub use field::{Bits, Check, Field, Misfit, Sign};
pub use formula::{Formula, Operands, Origin, Target};
pub use kind::{Kind, Via};
