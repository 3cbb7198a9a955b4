//! Tells images and archives from other files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::header::{MH_BUNDLE, MH_DYLIB, MH_EXECUTE, MH_MAGIC_64};
use scroll::{LE, Pread};

use crate::error::{Context, Result};
use crate::read::fat;
use crate::read::input::Input;

pub(super) fn is_archive(path: &Path) -> bool {
    has_extension(path, "whl") || has_extension(path, "ipa")
}

pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

/// Applies [`is_image`] to a regular file, reading little of any that is not Mach-O.
pub(super) fn is_image_file(path: &Path) -> Result<bool> {
    let start = File::open(path).and_then(first_bytes).in_file(path)?;
    Ok(fat::is_macho(&start) && is_image(&Input::open(path)?))
}

/// Reads as many bytes as [`fat::is_macho`] needs.
pub(super) fn first_bytes(contents: impl Read) -> std::io::Result<Vec<u8>> {
    let mut start = Vec::new();
    contents.take(8).read_to_end(&mut start)?;
    Ok(start)
}

/// Whether a Mach-O file holds a linked arm64 image, as opposed to an object, a static library or a dSYM. A
/// file that is too damaged to tell counts as an image, so that the damage is reported.
pub(super) fn is_image(data: &[u8]) -> bool {
    let is_linked = |slice: &fat::Slice| {
        let word = |offset| slice.data.pread_with::<u32>(offset, LE).ok();
        slice.cpu_type == CPU_TYPE_ARM64
            && word(0) == Some(MH_MAGIC_64)
            && matches!(word(12), Some(MH_EXECUTE | MH_DYLIB | MH_BUNDLE) | None)
    };
    fat::slices(data).map_or(true, |slices| slices.iter().any(is_linked))
}
