//! Finds the user's inputs among the files that a map names.

use std::path::{Path, PathBuf};

use foldhash::HashSet;

use crate::error::{Result, bail};
use crate::preserve::link::{Files, MapLayout, beside_map};
use crate::resolve::InputFile;

pub(super) struct Opened<'a> {
    pub files: Files<'a>,
    /// For each of the map's files, whether the user gave it as an input.
    pub is_input: Vec<bool>,
}

/// Opens the map's files, and finds which of them are among the user's `inputs`. An input that the map does
/// not name, because it was moved or copied, stands for the file of the same name. The map's other files
/// are read if they are available, for the symbols that they define.
pub(super) fn open<'a>(inputs: &[InputFile], layout: &MapLayout<'a>, map: &Path) -> Result<Opened<'a>> {
    let real = |path: &Path| path.canonicalize().ok();
    let real_paths_of = |files: &Files| (0..layout.rows.len()).map(|file| real(files.path(file)?)).collect::<Vec<_>>();
    let given: Vec<PathBuf> = inputs.iter().filter_map(|input| real(input.path)).collect();
    let mut files = Files::open(layout, |path| beside_map(map, path), false)?;
    let mut real_paths = real_paths_of(&files);
    let named: HashSet<_> = real_paths.iter().flatten().collect();
    let (claimed, moved): (Vec<_>, Vec<_>) = given.iter().partition(|path| named.contains(path));
    if !moved.is_empty() {
        let claimed: HashSet<_> = claimed.into_iter().collect();
        let locate = |path: &Path| {
            let found = beside_map(map, path);
            let is_claimed = found.as_deref().and_then(real).is_some_and(|found| claimed.contains(&found));
            namesake(path, &moved).filter(|_| !is_claimed).or(found)
        };
        files = Files::open(layout, locate, false)?;
        real_paths = real_paths_of(&files);
    }
    let given: HashSet<_> = given.iter().collect();
    let is_input: Vec<_> =
        real_paths.iter().map(|real_path| real_path.as_ref().is_some_and(|path| given.contains(path))).collect();
    if !is_input.contains(&true) {
        bail!(Mismatch, "{}: names none of the inputs", map.display());
    }
    Ok(Opened { files, is_input })
}

/// The candidate that has the file name of `path`, and shares the most folder names with it.
fn namesake(path: &Path, candidates: &[&PathBuf]) -> Option<PathBuf> {
    let shared = |candidate: &Path| candidate.iter().rev().zip(path.iter().rev()).take_while(|(a, b)| a == b).count();
    let best = candidates.iter().max_by_key(|candidate| shared(candidate))?;
    (shared(best) > 0).then(|| best.to_path_buf())
}
