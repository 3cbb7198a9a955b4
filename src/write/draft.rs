//! A file being written, kept out of sight so that even `kill -9` leaves nothing to be shipped.
//!
//! On Linux a draft has no name until it is complete. It gets a temporary name just before the rename, and
//! on macOS it has one from the start. That name is in the system's temporary folder, unless the target is
//! on another volume.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

const PREFIX: &str = ".macho-opt-";

pub(super) struct Draft {
    file: File,
    name: Option<TempPath>,
}

impl Draft {
    /// Starts a draft of `target`, an absolute path. The umask applies to `mode`.
    pub fn new(target: &Path, mode: u32) -> io::Result<Self> {
        let folder = target.parent().unwrap_or(target);
        if let Some(file) = unnamed_file(folder, mode) {
            return Ok(Self { file, name: None });
        }
        // Linux cannot rename between two mounts of one volume, which look alike from here. So there a
        // named draft always goes beside its target.
        let scratch = std::env::temp_dir();
        let same_volume = fs::metadata(folder)?.dev() == fs::metadata(&scratch).map_or(u64::MAX, |found| found.dev());
        let place = if same_volume && !cfg!(target_os = "linux") { &scratch } else { folder };
        rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?;
        let named = Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(mode)).tempfile_in(place)?;
        let (file, name) = named.into_parts();
        Ok(Self { file, name: Some(name) })
    }

    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    pub fn rename(self, target: &Path) -> io::Result<()> {
        let name = match self.name {
            Some(name) => name,
            None => temporary_link(target, |name| link_open_file(&self.file, name))?,
        };
        Ok(name.persist(target)?)
    }
}

/// What a target held before a commit, in case the commit has to be taken back.
pub(super) struct Previous {
    target: PathBuf,
    link: io::Result<TempPath>,
}

impl Previous {
    pub fn keep(target: &Path) -> Self {
        Self { target: target.into(), link: temporary_link(target, |name| fs::hard_link(target, name)) }
    }

    /// Puts the old contents back if it can. Errors are ignored, because the failure that led here is the
    /// one to report.
    pub fn restore(self) {
        match self.link {
            Ok(link) => drop(link.persist(&self.target)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => drop(fs::remove_file(&self.target)),
            Err(_) => {}
        }
    }
}

/// Calls `link` to make a hard link under a temporary name, which can later be renamed to `target`.
fn temporary_link(target: &Path, link: impl Fn(&Path) -> io::Result<()>) -> io::Result<TempPath> {
    let link_in = |folder: &Path| Builder::new().prefix(PREFIX).make_in(folder, &link);
    let named = link_in(&std::env::temp_dir()).or_else(|_| link_in(target.parent().unwrap_or(target)))?;
    Ok(named.into_temp_path())
}

fn link_open_file(file: &File, name: &Path) -> io::Result<()> {
    use rustix::fs::{AtFlags, CWD, linkat};
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    Ok(linkat(CWD, format!("/proc/self/fd/{descriptor}"), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

#[cfg(target_os = "linux")]
fn unnamed_file(folder: &Path, mode: u32) -> Option<File> {
    use rustix::fs::{Mode, OFlags, open};
    fs::metadata("/proc/self/fd").ok()?;
    open(folder, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::from_raw_mode(mode)).ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn unnamed_file(_: &Path, _: u32) -> Option<File> {
    None
}

/// Allocates a file's blocks at once, which makes writing and renaming it faster. Errors are ignored, since
/// any that matters will recur when the file is written.
pub(super) fn reserve(file: &File, len: usize) {
    let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, len as u64);
}
