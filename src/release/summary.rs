//! What became of each file. `docs/optimize.md` describes its JSON form.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

use super::file_kind::is_image_file;
use crate::error::{Error, ErrorKind, Result};
use crate::shrink::Change;
use crate::{optimize, shrink};

/// The outcome of a run, with a report of type `R` on each image.
#[derive(Debug)]
#[non_exhaustive]
pub struct Summary<R = optimize::Report> {
    /// Whether nothing was written, whatever the entries say.
    pub dry_run: bool,
    /// In the order that the paths were given, then by name or in an archive's own order.
    pub entries: Vec<Entry<R>>,
    /// Each wheel and `.ipa` that was opened.
    pub archives: Vec<ArchiveSize>,
    /// The folders and images that were skipped on request.
    pub skipped: Vec<PathBuf>,
}

/// The outcome for one image, or for a path that could not be worked on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Entry<R = optimize::Report> {
    /// The file or folder.
    pub path: PathBuf,
    /// The image's name, if `path` is an archive that holds it.
    pub member: Option<String>,
    /// Whether the result differs from the input.
    pub changed: bool,
    /// The report, or an error that names its own file.
    pub outcome: Result<R>,
    /// Whether the error is a refusal to shrink something found in a folder or an archive. That does not
    /// fail the run.
    pub declined: bool,
    /// The image's size, not counting its debug map if it was shrunk. It is zero for a folder or an archive.
    pub installed: Change,
    /// The image's size under deflate. Only `shrink` measures it, and not for an image in an archive.
    pub download: Option<Change>,
}

/// The size of a wheel or an `.ipa`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ArchiveSize {
    /// The input.
    pub path: PathBuf,
    /// The whole file.
    pub size: Change,
}

impl<R> Default for Summary<R> {
    fn default() -> Self {
        Self { dry_run: false, entries: Vec::new(), archives: Vec::new(), skipped: Vec::new() }
    }
}

impl<R> Summary<R> {
    pub(super) fn of(entry: Entry<R>) -> Self {
        Self { entries: vec![entry], ..Self::default() }
    }

    /// How many images changed.
    pub fn changed(&self) -> usize {
        self.entries.iter().filter(|entry| entry.changed).count()
    }

    /// The errors, except those of declined entries.
    pub fn errors(&self) -> impl Iterator<Item = &Error> {
        self.entries.iter().filter(|entry| !entry.declined).filter_map(|entry| entry.outcome.as_ref().err())
    }

    /// How many entries were declined.
    pub fn declined(&self) -> usize {
        self.entries.iter().filter(|entry| entry.declined).count()
    }

    /// The size of the images, changed or not. Those in a sealed bundle or that were skipped do not count.
    pub fn installed(&self) -> Change {
        self.entries.iter().map(|entry| entry.installed).sum()
    }

    fn serialize_files<M: SerializeMap>(&self, mut map: M) -> Result<M::Ok, M::Error>
    where
        Entry<R>: Serialize,
    {
        map.serialize_entry("changed", &self.changed())?;
        map.serialize_entry("failed", &self.errors().count())?;
        map.serialize_entry("archives", &self.archives)?;
        map.serialize_entry("skipped", &self.skipped.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>())?;
        map.serialize_entry("files", &self.entries)?;
        map.end()
    }
}

impl Summary {
    /// Instructions removed from all images.
    pub fn removed(&self) -> usize {
        self.entries.iter().flat_map(|entry| &entry.outcome).map(|report| report.removed).sum()
    }
}

impl Summary<shrink::Report> {
    /// The size of the archives, and of the other images under deflate.
    pub fn download(&self) -> Change {
        let archives = self.archives.iter().map(|archive| archive.size);
        self.entries.iter().filter_map(|entry| entry.download).chain(archives).sum()
    }
}

impl<R> Entry<R> {
    /// The entry of an image that stays as it is.
    pub(super) fn new(path: &Path, size: usize, outcome: Result<R>) -> Self {
        let installed = Change::none(size as u64);
        Self { path: path.into(), member: None, changed: false, outcome, declined: false, installed, download: None }
    }

    pub(super) fn failed(path: &Path, error: Error) -> Self {
        let is_image = path.is_file() && is_image_file(path).unwrap_or(false);
        Self::new(path, path.metadata().ok().filter(|_| is_image).map_or(0, |file| file.len() as usize), Err(error))
    }

    /// `PATH`, or `ARCHIVE: MEMBER`.
    pub fn name(&self) -> String {
        match &self.member {
            Some(member) => format!("{}: {member}", self.path.display()),
            None => self.path.display().to_string(),
        }
    }

    fn serialize_start<S: Serializer>(&self, serializer: S) -> Result<S::SerializeMap, S::Error> {
        let (mut map, error) = (serializer.serialize_map(None)?, self.outcome.as_ref().err());
        map.serialize_entry("path", &self.path.to_string_lossy())?;
        map.serialize_entry("member", &self.member)?;
        map.serialize_entry("changed", &self.changed)?;
        map.serialize_entry("error", &error.map(Error::to_string))?;
        map.serialize_entry::<_, Option<ErrorKind>>("kind", &error.map(Error::kind))?;
        map.serialize_entry("refusal", &error.and_then(Error::refusal))?;
        Ok(map)
    }
}

impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("dry_run", &self.dry_run)?;
        map.serialize_entry("removed", &self.removed())?;
        self.serialize_files(map)
    }
}

impl Serialize for Summary<shrink::Report> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("dry_run", &self.dry_run)?;
        map.serialize_entry("installed", &self.installed())?;
        map.serialize_entry("download", &self.download())?;
        map.serialize_entry("declined", &self.declined())?;
        self.serialize_files(map)
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let nothing = optimize::Report::default();
        let (mut map, report) = (self.serialize_start(serializer)?, self.outcome.as_ref().unwrap_or(&nothing));
        map.serialize_entry("removed", &report.removed)?;
        map.serialize_entry("slices", &report.slices)?;
        map.end()
    }
}

impl Serialize for Entry<shrink::Report> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = self.serialize_start(serializer)?;
        map.serialize_entry("declined", &self.declined)?;
        map.serialize_entry("installed", &self.installed)?;
        map.serialize_entry("download", &self.download)?;
        map.serialize_entry("report", &self.outcome.as_ref().ok())?;
        map.end()
    }
}

impl Serialize for ArchiveSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("path", &self.path.to_string_lossy())?;
        map.serialize_entry("before", &self.size.before)?;
        map.serialize_entry("after", &self.size.after)?;
        map.end()
    }
}
