//! An input file in memory, and what is needed to tell later whether it is still the same file.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::ops::Deref;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use rustix::fs::OFlags;

use super::limits;
use crate::error::{Context, Result, bail};

/// For a file smaller than this, one `read` costs less than mapping, faulting and unmapping.
const MIN_MAPPED_SIZE: u64 = 32 << 10;

/// macOS may kill a process that touches a mapped page of a file whose signature has gone stale.
const MAY_MAP: bool = !cfg!(target_vendor = "apple");

/// The bytes of a regular file. No descriptor stays open, so thousands can be held at once.
///
/// Except on macOS, a large file is mapped into memory. If another process truncates it meanwhile, this process gets
/// `SIGBUS`.
pub struct Input {
    bytes: Bytes,
    path: PathBuf,
    metadata: Metadata,
}

enum Bytes {
    Read(Vec<u8>),
    Mapped(Mmap),
}

impl Input {
    /// Opens a file, refusing folders, devices, pipes and anything over 8 GiB.
    pub fn open(path: &Path) -> Result<Self> {
        Self::load(path).in_file(path)
    }

    fn load(path: &Path) -> Result<Self> {
        // Without `O_NONBLOCK`, opening a pipe would wait for a writer.
        let file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
        let metadata = file.metadata()?;
        let len = metadata.len();
        if metadata.is_dir() {
            bail!(Refused, "is a folder, not a file");
        } else if !metadata.is_file() {
            bail!(Refused, "is not a regular file");
        }
        limits::FILE.admit(len as usize)?;
        let bytes = if len < MIN_MAPPED_SIZE || !MAY_MAP {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(len as usize).map_err(std::io::Error::from)?;
            file.take(len).read_to_end(&mut bytes)?;
            Bytes::Read(bytes)
        } else {
            // SAFETY: the mapping is only read, and every offset into it is checked against its
            // length. If another process writes to the file, `check_unchanged` discards the result.
            Bytes::Mapped(unsafe { Mmap::map(&file) }?)
        };
        Ok(Self { bytes, path: path.into(), metadata })
    }

    /// An input for a member of this archive. Its path is formed as if the archive were a folder.
    pub(crate) fn member(&self, name: &Path, contents: Vec<u8>) -> Self {
        Self { bytes: Bytes::Read(contents), path: self.path.join(name), metadata: self.metadata.clone() }
    }

    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file's mode, owner and times when it was opened.
    pub(crate) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Fails if the file was written to, replaced or removed since it was opened.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let stamp = |file: &Metadata| (file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        if !fs::metadata(&self.path).is_ok_and(|now| stamp(&now) == stamp(&self.metadata)) {
            bail!(Mismatch, "{}: changed while it was being read, so nothing was written", self.path.display());
        }
        Ok(())
    }

    /// Returns the result of `work`, unless the file has changed since it was opened. A file that changes while it is
    /// read looks damaged, fails verification or breaks an invariant, so the change is reported in place of all those.
    pub(crate) fn unless_changed<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        self.check_unchanged()?;
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)).in_file(&self.path)
    }
}

impl Deref for Input {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Read(bytes) => bytes,
            Bytes::Mapped(bytes) => bytes,
        }
    }
}

/// Brings `items` into the processor's cache before they are read in random order. Reading them once in
/// order is several times as quick as missing the cache on each.
pub(crate) fn warm<T: Copy>(items: &[T]) {
    const CACHE_LINE: usize = 64;
    items.iter().step_by((CACHE_LINE / size_of::<T>()).max(1)).for_each(|&item| _ = std::hint::black_box(item));
}
