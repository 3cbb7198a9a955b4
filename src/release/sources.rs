//! Pairs images with their sidecars.

use std::collections::HashMap;
use std::path::PathBuf;

use walkdir::WalkDir;

use crate::error::{Context, Result, bail, error};
use crate::preserve::{SidecarKey, Source};
use crate::read::input::Input;
use crate::shrink::arm64_slice;

/// What `--map` or `--relocs` gave: the source of one image, or a folder of sidecars.
///
/// A sidecar is found by its image's UUID and load commands, whatever either file is called.
#[derive(Debug)]
pub struct Sources {
    given: Option<Source>,
    folder: Option<HashMap<SidecarKey, PathBuf>>,
}

impl Sources {
    /// Reads the sidecars under a folder, if `given` names one. Other files in the folder are ignored.
    pub fn new(given: Option<Source>) -> Result<Self> {
        let Some(Source::Sidecar(root)) = &given else { return Ok(Self { given, folder: None }) };
        if !root.is_dir() {
            return Ok(Self { given, folder: None });
        }
        let mut sidecars = HashMap::new();
        for entry in WalkDir::new(root).sort_by_file_name() {
            let path = entry.map_err(|problem| error!(Io, "{problem}"))?.into_path();
            if path.is_file() {
                sidecars.extend(SidecarKey::of_file(&Input::open(&path)?).in_file(&path)?.map(|key| (key, path)));
            }
        }
        if sidecars.is_empty() {
            bail!(Mismatch, "{}: holds no sidecar; `macho-opt preserve` writes them", root.display());
        }
        Ok(Self { given, folder: Some(sidecars) })
    }

    /// Whether the source is a map or a single sidecar.
    pub fn is_of_one_image(&self) -> bool {
        self.given.is_some() && self.folder.is_none()
    }

    /// The source for a Mach-O file, if there is one.
    pub fn of(&self, file: &[u8]) -> Option<Source> {
        let Some(sidecars) = &self.folder else { return self.given.clone() };
        sidecars.get(&SidecarKey::of_image(&arm64_slice(file).ok()?.1)).cloned().map(Source::Sidecar)
    }

    /// As [`Sources::of`], but it is an error if the folder has no sidecar for the file. Shrinking without
    /// a sidecar rests on a promise that only the user can make.
    pub fn require(&self, file: &[u8]) -> Result<Option<Source>> {
        match (self.of(file), &self.given) {
            (None, Some(Source::Sidecar(root))) => {
                arm64_slice(file)?;
                let remedy = "`macho-opt preserve` writes one, and --image-only does without";
                bail!(Refused(NoSidecar), "no sidecar in {} has its UUID; {remedy}", root.display())
            }
            (source, _) => Ok(source),
        }
    }
}
