//! Turns the paths that a user names into the files to work on.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::header::{MH_BUNDLE, MH_DYLIB, MH_EXECUTE, MH_MAGIC_64};
use scroll::{LE, Pread};
use walkdir::{DirEntry, WalkDir};

use super::{Glob, archive, glob, seal, unsupported};
use crate::error::{Context, Error, Refusal, Result, error};
use crate::read::fat;
use crate::read::input::Input;

/// A file to work on, or a path that cannot be.
pub(super) struct Found {
    pub path: PathBuf,
    /// Whether the user gave this very path.
    pub is_named: bool,
    pub problem: Option<Error>,
}

/// Each file once, in the order given and then by name; and the paths that `skip` matched.
///
/// A file that is named is taken whatever it is. A folder gives its arm64 images and its archives;
/// symbolic links inside it are not followed, since they may lead out of it.
pub(super) fn files(paths: &[PathBuf], skip: &[Glob]) -> (Vec<Found>, Vec<PathBuf>) {
    let (mut found, mut skipped) = (Vec::new(), Vec::new());
    for path in paths {
        if glob::matches(skip, path.components().as_path()) {
            skipped.push(path.clone());
        } else if !path.is_dir() {
            found.push(Found { path: path.clone(), is_named: true, problem: None });
        } else if let (false, Err(problem)) = (seal::is_sealed(path), seal::refuse_sealed_path(path)) {
            found.push(Found { path: path.clone(), is_named: true, problem: Some(problem) });
        } else {
            walk(path, skip, &mut found, &mut skipped);
        }
    }
    let mut seen = HashSet::new();
    found.retain(|file| seen.insert(file.path.canonicalize().unwrap_or_else(|_| file.path.clone())));
    (found, skipped)
}

fn walk(root: &Path, skip: &[Glob], found: &mut Vec<Found>, skipped: &mut Vec<PathBuf>) {
    let is_wanted = |entry: &DirEntry| {
        let is_skipped = glob::matches(skip, entry.path());
        skipped.extend(is_skipped.then(|| entry.path().into()));
        !is_skipped
    };
    let mut entries = WalkDir::new(root).sort_by_file_name().into_iter().filter_entry(is_wanted);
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
                let wanted = is_wanted_file(file.path());
                (file.into_path(), wanted)
            }
            Ok(_) => continue,
        };
        if !matches!(wanted, Ok(false)) {
            found.push(Found { is_named: path == root, path, problem: wanted.err() });
        }
    }
}

/// A static library in a framework is refused, since it stands where an image is expected.
fn is_wanted_file(path: &Path) -> Result<bool> {
    if archive::is_archive(path) || is_image_file(path)? {
        return Ok(true);
    }
    let is_framework = |folder: &Path| folder.extension().is_some_and(|one| one == "framework" || one == "xcframework");
    if path.extension().is_some_and(|extension| extension != "a") || !path.ancestors().any(is_framework) {
        return Ok(false);
    }
    match unsupported::explain(&Input::open(path)?) {
        Some(cause) if cause.refusal() == Some(Refusal::StaticLibrary) => Err(cause).in_file(path),
        _ => Ok(false),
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
