//! What a Mach-O linker reads: objects, with their relocations and hints, and archives of them.

mod archive;
mod hints;
mod object;
mod relocations;

pub use archive::{is_archive, members};
pub(crate) use hints::uleb128;
pub use hints::{Hint, HintKind};
pub use object::{Object, is_bitcode, slice_for};
pub use relocations::{Ascending, Common, Referent, Relocation};
