//! Writes each output as a new file, and renames it into place once it is complete.
//!
//! The target is therefore always the old file or the whole new one. macOS needs this anyway: it
//! caches a signature with the file's inode, and kills a program that was changed in place. A
//! symbolic link is followed and stays; other hard links keep the old contents, as after `strip`.

mod attributes;
mod draft;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use self::draft::Draft;
use crate::error::{Context, Result, bail};
use crate::patched::Patched;
use crate::read::input::Input;

/// The size of each write. It is small enough to stay in the processor's cache between patching and writing.
const CHUNK_SIZE: usize = 256 << 10;
/// The longest chain of symbolic links that is followed, as on Linux.
const MAX_LINKS: usize = 40;

/// Where an output's mode, owner and extended attributes come from.
#[derive(Clone, Copy)]
pub enum Like<'a> {
    /// From the input that the output is a new version of. If that input changes meanwhile, nothing is committed.
    Input(&'a Input),
    /// From the file that the output replaces. If there is none, the output is an ordinary new file.
    Data,
    /// From nowhere: the output is a new executable file.
    Program,
}

/// A complete output that is not yet in place. Dropping it leaves no trace.
#[must_use = "nothing is written until it is committed"]
pub struct Staged<'a> {
    draft: Draft,
    /// The path as the user gave it.
    path: PathBuf,
    /// The path with symbolic links followed.
    target: PathBuf,
    like: Like<'a>,
}

impl<'a> Staged<'a> {
    /// Stages what `fill` writes. The file is unbuffered; it can seek, and be read back.
    pub fn with(path: &Path, like: Like<'a>, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<Self> {
        let stage = || -> Result<Self> {
            let target = follow_links(path)?;
            let mut draft = Draft::new(&target, if matches!(like, Like::Program) { 0o777 } else { 0o666 })?;
            let model = match like {
                Like::Input(input) => Some((input.path(), input.metadata().clone())),
                Like::Data => fs::metadata(&target).ok().map(|metadata| (&*target, metadata)),
                Like::Program => None,
            };
            fill(draft.file())?;
            if let Some((model, metadata)) = model {
                attributes::copy(model, &metadata, draft.file())?;
            }
            Ok(Self { draft, path: path.into(), target, like })
        };
        stage().in_file(path)
    }

    /// Stages bytes that are in memory.
    pub fn bytes(path: &Path, like: Like<'a>, bytes: &[u8]) -> Result<Self> {
        Self::patched(path, like, &Patched::new(bytes))
    }

    /// Stages a patched file without building it in memory.
    pub fn patched(path: &Path, like: Like<'a>, contents: &Patched) -> Result<Self> {
        Self::with(path, like, |file| {
            draft::reserve(file, contents.base().len());
            Ok(in_chunks(contents, |chunk| file.write_all(chunk))?)
        })
    }

    /// Stages `bytes` with the patches that `finish` returns. `finish` runs while the unpatched bytes are
    /// being written.
    pub fn while_finishing<'b>(
        path: &Path,
        like: Like<'a>,
        bytes: &'b [u8],
        finish: impl FnOnce() -> Result<Patched<'b>> + Send,
    ) -> Result<Self> {
        Self::with(path, like, |file| {
            draft::reserve(file, bytes.len());
            let (written, finished) = rayon::join(|| file.write_all(bytes), finish);
            written?;
            Ok(finished?.patches().try_for_each(|(offset, patch)| file.write_all_at(patch, offset as u64))?)
        })
    }

    /// Puts the output in place.
    pub fn commit(self) -> Result<()> {
        commit_all(vec![self])
    }
}

/// Puts several outputs in place, in order. If one fails, those before it are taken back.
pub fn commit_all(outputs: Vec<Staged>) -> Result<()> {
    for output in &outputs {
        if let Like::Input(input) = output.like {
            input.check_unchanged()?;
        }
    }
    let last = outputs.len().saturating_sub(1);
    let mut undo = Vec::new();
    for (index, Staged { draft, path, target, .. }) in outputs.into_iter().enumerate() {
        let previous = (index < last).then(|| draft::Previous::keep(&target));
        if let Err(error) = draft.rename(&target) {
            undo.into_iter().for_each(draft::Previous::restore);
            return Err(error).in_file(&path);
        }
        undo.extend(previous);
    }
    Ok(())
}

/// Whether both paths exist and reach one file, by any kind of link.
pub fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino()));
    identity(one).is_ok_and(|one| identity(other).is_ok_and(|other| one == other))
}

/// Passes the whole of a patched file to `take`, chunk by chunk.
pub(crate) fn in_chunks(contents: &Patched, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let (len, mut buffer) = (contents.base().len(), Vec::new());
    (0..len).step_by(CHUNK_SIZE).try_for_each(|at| take(contents.read(at..len.min(at + CHUNK_SIZE), &mut buffer)))
}

/// The regular file that writing to `path` would reach. It need not exist yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        bail!(Refused, "is not a regular file, so it cannot be replaced");
    }
    let mut target = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(link) = fs::read_link(&target) else { return Ok(target) };
        target.pop();
        target.push(link);
    }
    bail!(Io, "too many levels of symbolic links")
}
