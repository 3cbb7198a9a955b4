//! The tables that dyld and the unwinder read at run time, one file for each format.
//!
//! Together they name every way into an image's code that its instructions do not show.

mod bound_targets;
mod chained_fixups;
mod dyld_opcodes;
mod eh_frame;
mod entry_points;
mod exports;
mod fixups;
mod landing_pads;
mod lsda;
mod objc_methods;
pub mod occupied;
mod unwind_info;

pub use bound_targets::for_each_bound_target;
pub use eh_frame::{Cie, EhFrame, Fde};
pub use entry_points::{EntryField, EntryPoint, entry_points};
pub use exports::{Export, ExportTarget, exports, for_each_export};
pub use fixups::{Bind, BindKind, Fixup, Fixups, Import, Rebase};
pub use landing_pads::{LandingPads, LsdaUse, landing_pads, lsda_uses};
pub use lsda::{CallSite, Lsda};
pub use objc_methods::relative_methods;
pub use unwind_info::{UnwindEntry, UnwindInfo, encoding};

use super::Command;
use crate::error::{Result, error};

/// A load command as one of the `object` crate's structures.
fn as_struct<'a, T: object::Pod>(command: Command<'a>) -> Result<&'a T> {
    let parsed = object::from_bytes(command.bytes);
    Ok(parsed.map_err(|()| error!(Malformed, "load command {:#x} is too short", command.kind))?.0)
}
