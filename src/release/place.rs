//! Where a file is: on disk, or in an archive.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const DWARF_FOLDER: &str = "Contents/Resources/DWARF";

/// A file, or a member of an archive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    /// Symbolic links are resolved, so that each file has only one `Place`.
    pub file: PathBuf,
    pub member: Option<Vec<u8>>,
}

impl Place {
    pub fn file(path: &Path) -> Self {
        Self { file: path.canonicalize().unwrap_or_else(|_| path.into()), member: None }
    }

    pub fn member(archive: &Path, name: &[u8]) -> Self {
        Self { member: Some(name.into()), ..Self::file(archive) }
    }

    /// The dSYM bundle that contains this DWARF file, or the file itself if it is in none.
    pub fn bundle(&self) -> &Path {
        self.file.ancestors().nth(4).filter(|_| is_dwarf(&self.file)).unwrap_or(&self.file)
    }

    /// The place as one path, in which an archive counts as a folder.
    pub fn path(&self) -> PathBuf {
        self.member.iter().fold(self.file.clone(), |archive, name| archive.join(path_of(name)))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path().display().fmt(f)
    }
}

pub(super) fn is_dwarf(path: &Path) -> bool {
    path.parent().is_some_and(|folder| folder.ends_with(DWARF_FOLDER))
}

/// A member's name as a path.
pub(super) fn path_of(name: &[u8]) -> &Path {
    OsStr::from_bytes(name).as_ref()
}
