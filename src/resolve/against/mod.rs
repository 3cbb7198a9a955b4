//! Comparing with a Mach-O linker.

use std::path::Path;

use super::*;

pub(super) fn compare(_files: &[InputFile], _image: &Path, _map: &Path) -> Result<Comparison> {
    bail!(Refused, "not built yet")
}
