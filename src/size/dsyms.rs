//! Finds the dSYM that has the names of an image, by its UUID.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Context, Result, bail};
use crate::read::Image;
use crate::release::dwarf_files;

/// The dSYMs that a user named, which are matched with images by UUID.
#[derive(Debug)]
pub struct Dsyms {
    given: PathBuf,
    /// The DWARF files, with their UUIDs.
    files: Vec<([u8; 16], PathBuf)>,
    is_used: AtomicBool,
}

impl Dsyms {
    /// `path` is a dSYM, its DWARF file, or a folder of dSYMs.
    pub fn open(path: &Path) -> Result<Self> {
        path.metadata().in_file(path)?;
        let files = dwarf_files(path);
        if files.is_empty() {
            bail!(Mismatch, "{}: is no arm64 dSYM, and holds none; `dsymutil` makes one", path.display());
        }
        Ok(Self { given: path.into(), files, is_used: false.into() })
    }

    pub(crate) fn file_of(&self, image: &Image<'_>) -> Option<&Path> {
        let (_, file) = self.files.iter().find(|(uuid, _)| Some(*uuid) == image.uuid())?;
        self.is_used.store(true, Ordering::Relaxed);
        Some(file)
    }

    /// Fails if no image so far matched any of the dSYMs. A dSYM of another build would otherwise seem just
    /// to lack names.
    pub fn require_used(&self) -> Result<()> {
        if !self.is_used.load(Ordering::Relaxed) {
            bail!(Mismatch, "{}: it is the dSYM of another build: the UUIDs differ", self.given.display());
        }
        Ok(())
    }
}
