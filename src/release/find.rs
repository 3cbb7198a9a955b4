//! Turns the paths that a user names into the files to work on.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::header::{MH_BUNDLE, MH_DYLIB, MH_EXECUTE, MH_MAGIC_64};
use scroll::{LE, Pread};
use walkdir::WalkDir;

use super::{archive, seal};
use crate::error::{Context, Error, Result, error};
use crate::read::fat;
use crate::read::input::Input;

/// A file to work on, or a path that cannot be.
pub(super) struct Found {
    pub path: PathBuf,
    pub problem: Option<Error>,
}

/// Each file once, in the order given and then by name.
///
/// A file that is named is taken whatever it is. A folder gives its arm64 images and its archives;
/// symbolic links inside it are not followed, since they may lead out of it.
pub(super) fn files(paths: &[PathBuf]) -> Vec<Found> {
    let mut found = Vec::new();
    for path in paths {
        if !path.is_dir() {
            found.push(Found { path: path.clone(), problem: None });
        } else if let (false, Err(problem)) = (seal::is_sealed(path), seal::refuse_sealed_path(path)) {
            found.push(Found { path: path.clone(), problem: Some(problem) });
        } else {
            walk(path, &mut found);
        }
    }
    let mut seen = HashSet::new();
    found.retain(|file| seen.insert(file.path.canonicalize().unwrap_or_else(|_| file.path.clone())));
    found
}

fn walk(root: &Path, found: &mut Vec<Found>) {
    let mut entries = WalkDir::new(root).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let (path, wanted) = match entry {
            Err(problem) => (problem.path().unwrap_or(root).to_path_buf(), Err(error!(Io, "{problem}"))),
            Ok(folder) if folder.file_type().is_dir() && seal::is_sealed(folder.path()) => {
                entries.skip_current_dir();
                let bundle = seal::bundle_of(folder.path());
                let refusal = Err(seal::sealed_bundle()).in_file(&bundle);
                (bundle, refusal)
            }
            Ok(file) if file.file_type().is_file() => {
                let wanted = if archive::is_archive(file.path()) { Ok(true) } else { is_image_file(file.path()) };
                (file.into_path(), wanted)
            }
            Ok(_) => continue,
        };
        if !matches!(wanted, Ok(false)) {
            found.push(Found { path, problem: wanted.err() });
        }
    }
}

/// Applies [`is_image`] to a regular file, reading little of any that is not Mach-O.
pub(super) fn is_image_file(path: &Path) -> Result<bool> {
    let start = File::open(path).and_then(first_bytes).in_file(path)?;
    Ok(fat::is_macho(&start) && is_image(&Input::open(path)?))
}

/// As much as [`fat::is_macho`] needs.
pub(super) fn first_bytes(contents: impl Read) -> std::io::Result<Vec<u8>> {
    let mut start = Vec::new();
    contents.take(8).read_to_end(&mut start)?;
    Ok(start)
}

/// Whether a Mach-O file holds a linked arm64 image, unlike an object, a static library or a dSYM.
/// One too damaged to tell counts, so that it is reported.
pub(super) fn is_image(data: &[u8]) -> bool {
    let is_linked = |slice: &fat::Slice| {
        let word = |offset| slice.data.pread_with::<u32>(offset, LE).ok();
        slice.cpu_type == CPU_TYPE_ARM64
            && word(0) == Some(MH_MAGIC_64)
            && matches!(word(12), Some(MH_EXECUTE | MH_DYLIB | MH_BUNDLE) | None)
    };
    fat::slices(data).map_or(true, |slices| slices.iter().any(is_linked))
}
