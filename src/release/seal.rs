//! Signed bundles. `codesign` lists the hash of every file of a bundle in `CodeResources`, and
//! signs that list with the main binary. Changing any binary inside would break the seal.

use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result, error};
use crate::read::input::Input;
use crate::read::signature::Signature;
use crate::read::{Image, fat};

/// The seal's path within the folder that it seals: an iOS bundle, `Contents`, or a framework's `Versions/A`.
pub(super) const SEAL: &str = "_CodeSignature/CodeResources";

/// Refuses an image that lies in a sealed bundle, or seals one, or would be written into one.
pub(super) fn refuse_sealed(input: &Input, output: Option<&Path>) -> Result<()> {
    refuse_sealed_paths(input, output)?;
    refuse_sealing_image(input).in_file(input.path())
}

pub(super) fn refuse_sealed_paths(input: &Input, output: Option<&Path>) -> Result<()> {
    [input.path()].into_iter().chain(output).try_for_each(refuse_sealed_path)
}

/// Refuses a path, which need not exist, inside a sealed bundle.
pub(super) fn refuse_sealed_path(path: &Path) -> Result<()> {
    let real = std::path::absolute(path).in_file(path)?.ancestors().find_map(|known| known.canonicalize().ok());
    match real.iter().flat_map(|real| real.ancestors()).filter(|folder| is_sealed(folder)).last() {
        Some(folder) => Err(refusal(format_args!("is inside {}, a sealed bundle", bundle_of(folder).display()))),
        None => Ok(()),
    }
    .in_file(path)
}

/// Refuses the main binary of a sealed bundle, even if it has been copied out of the bundle.
pub(super) fn refuse_sealing_image(data: &[u8]) -> Result<()> {
    let seals = |slice: &fat::Slice| {
        let signature = Image::parse(slice.data).and_then(|image| Signature::read(&image));
        signature.is_ok_and(|signature| signature.is_some_and(|signature| signature.seals_bundle()))
    };
    match fat::slices(data)?.iter().any(seals) {
        true => Err(refusal("is the main binary of a sealed bundle")),
        false => Ok(()),
    }
}

pub(super) fn is_sealed(folder: &Path) -> bool {
    folder.join(SEAL).exists()
}

/// The bundle that a sealed folder belongs to.
pub(super) fn bundle_of(folder: &Path) -> PathBuf {
    let mut bundle = folder.to_path_buf();
    if bundle.ends_with("Contents") {
        bundle.pop();
    } else if bundle.parent().is_some_and(|parent| parent.ends_with("Versions")) {
        bundle.pop();
        bundle.pop();
    }
    bundle
}

pub(super) fn sealed_bundle() -> Error {
    refusal("is a sealed bundle")
}

fn refusal(fact: impl std::fmt::Display) -> Error {
    error!(Refused(Sealed), "{fact}, and any change would break the seal: run this step before signing with codesign")
}
