//! Factor code blocks.

use std::path::Path;

use super::*;

pub(super) fn list(_files: &[InputFile], _options: &Options, _show: impl FnOnce(&Listing) -> Result<()>) -> Result<()> {
    bail!(Refused, "not built yet")
}
pub(super) fn link(_files: &[InputFile], _out: &Path, _options: &Options) -> Result<Linked> {
    bail!(Refused, "not built yet")
}
pub(super) fn is_block_file(_data: &[u8]) -> bool {
    false
}
