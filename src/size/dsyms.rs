//! Finds the dSYM that has the names of an image, by its UUID.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Context, Result, bail};
use crate::read::{Image, Symbols};
use crate::release::dwarf_files;
use crate::shrink::Dwarf;

pub struct Dsyms {
    /// What the user named: a dSYM, its DWARF file, or a folder of dSYMs.
    given: Option<PathBuf>,
    /// The DWARF files there, with their UUIDs.
    files: Vec<([u8; 16], PathBuf)>,
    is_used: AtomicBool,
}

impl Dsyms {
    pub fn new(given: Option<&Path>) -> Result<Self> {
        given.iter().try_for_each(|path| path.metadata().map(drop).in_file(path))?;
        let files = given.map(dwarf_files).unwrap_or_default();
        Ok(Self { given: given.map(Into::into), files, is_used: false.into() })
    }

    /// The dSYM of the image at `path`: one that was given, or if the image is stripped, one that lies near it.
    pub fn of(&self, path: &Path, image: &Image<'_>) -> Result<Option<Dwarf>> {
        if let Some((_, file)) = self.files.iter().find(|(uuid, _)| Some(*uuid) == image.uuid()) {
            self.is_used.store(true, Ordering::Relaxed);
            return Dwarf::open(file, image).map(Some);
        }
        if Symbols::parse(image)?.has_locals() {
            return Ok(None);
        }
        Ok(Dwarf::find(path, image)?.into_iter().next())
    }

    /// A dSYM of another build would otherwise pass for one that has no names.
    pub fn require_used(&self) -> Result<()> {
        match &self.given {
            Some(path) if self.files.is_empty() => bail!(Mismatch, "{}: holds no arm64 dSYM", path.display()),
            Some(path) if !self.is_used.load(Ordering::Relaxed) => {
                bail!(Mismatch, "{}: it is the dSYM of another build: the UUIDs differ", path.display())
            }
            _ => Ok(()),
        }
    }
}
