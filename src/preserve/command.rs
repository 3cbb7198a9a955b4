//! The `preserve` command, which writes a sidecar from an image and its map.

use std::path::Path;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;

use super::{Preserved, Source};
use crate::error::{Context, Result, bail};
use crate::read::Image;
use crate::read::input::Input;
use crate::read::link_inputs::slice_for;
use crate::write::{Like, Staged, is_same_file};

/// What a sidecar holds.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Objects and archive members.
    pub objects: usize,
    /// Atoms of code.
    pub atoms: usize,
    /// Relocation targets, in code and in data.
    pub targets: usize,
    /// Hints in live code.
    pub hints: usize,
    /// The size of the file.
    pub bytes: usize,
}

/// Writes to `sidecar` the targets of the arm64 slice of `image`, recovered from `map`.
pub fn preserve(image: &Path, map: &Path, sidecar: &Path) -> Result<Summary> {
    let input = Input::open(image)?;
    let slice = arm64_image(&input).in_file(image)?;
    if is_same_file(sidecar, image) || is_same_file(sidecar, map) {
        bail!(Refused, "{}: the sidecar would replace the image or its map", sidecar.display());
    }
    let preserved = Preserved::load(&slice, &Source::Map(map.into()))?;
    let bytes = input.unless_changed(|| preserved.to_sidecar(&slice))?;
    Staged::bytes(sidecar, Like::Data, &bytes)?.commit()?;
    Ok(Summary {
        objects: preserved.owners.len(),
        atoms: preserved.atoms.len(),
        targets: preserved.packed_targets().count() + preserved.data_targets.len(),
        hints: preserved.hints.len(),
        bytes: bytes.len(),
    })
}

fn arm64_image(file: &[u8]) -> Result<Image<'_>> {
    let image = Image::parse(slice_for(file, CPU_TYPE_ARM64)?)?;
    if !image.is_arm64() || !image.is_linked() {
        bail!(Refused, "not an arm64 executable, dylib or bundle");
    }
    Ok(image)
}
