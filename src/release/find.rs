//! Turns the paths that a user names into the files to work on.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::file_kind::{is_archive, is_image_file};
use super::glob::{self, Glob};
use super::seal;
use super::unsupported;
use crate::error::{Context, Error, Refusal, Result, error};
use crate::read::input::Input;

/// A file to work on, or a path that cannot be worked on.
pub(super) struct Found {
    pub path: PathBuf,
    /// Whether the user named this path itself, and not a folder that contains it.
    pub is_named: bool,
    pub problem: Option<Error>,
}

/// Returns the files to work on, and the paths that `skip` matched. Each file comes once, in the order
/// given and then by name.
///
/// A file that the user names is always taken. A folder gives its arm64 images and its archives. Symbolic
/// links inside a folder are not followed, since they may point out of it.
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

/// Whether a file in a folder is an image or an archive. A static library in a framework is an error, since
/// it stands where an image is expected.
fn is_wanted_file(path: &Path) -> Result<bool> {
    if is_archive(path) || is_image_file(path)? {
        return Ok(true);
    }
    let is_framework = |folder: &Path| folder.extension().is_some_and(|ext| ext == "framework" || ext == "xcframework");
    if path.extension().is_some_and(|extension| extension != "a") || !path.ancestors().any(is_framework) {
        return Ok(false);
    }
    match unsupported::explain(&Input::open(path)?) {
        Some(cause) if cause.refusal() == Some(Refusal::StaticLibrary) => Err(cause).in_file(path),
        _ => Ok(false),
    }
}
