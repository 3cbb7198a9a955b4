//! What became of each file. `docs/optimize.md` describes its JSON form.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::ser::{SerializeMap, Serializer};

use crate::error::{Error, Result};
use crate::optimize::{Optimized, Report};

/// The outcome of a run.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// Whether nothing was written, whatever the entries say.
    pub dry_run: bool,
    /// In the order that the paths were given, then by name or in an archive's own order.
    pub entries: Vec<Entry>,
}

/// The outcome for one image, or for a path that could not be worked on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The file or folder.
    pub path: PathBuf,
    /// The image's name, if `path` is an archive that holds it.
    pub member: Option<String>,
    /// Whether the result differs from the input.
    pub changed: bool,
    /// An error names its own file.
    pub outcome: Result<Report>,
}

impl Summary {
    /// Instructions removed from all images.
    pub fn removed(&self) -> usize {
        self.entries.iter().flat_map(|entry| &entry.outcome).map(|report| report.removed).sum()
    }

    /// How many images changed.
    pub fn changed(&self) -> usize {
        self.entries.iter().filter(|entry| entry.changed).count()
    }

    /// What failed or was refused.
    pub fn errors(&self) -> impl Iterator<Item = &Error> {
        self.entries.iter().filter_map(|entry| entry.outcome.as_ref().err())
    }
}

impl Entry {
    pub(super) fn optimized(path: &Path, optimized: Optimized) -> Self {
        let changed = !optimized.result.is_unchanged();
        Self { path: path.into(), member: None, changed, outcome: Ok(optimized.report) }
    }

    pub(super) fn failed(path: &Path, error: Error) -> Self {
        Self { path: path.into(), member: None, changed: false, outcome: Err(error) }
    }

    /// `PATH`, or `ARCHIVE: MEMBER`.
    pub fn name(&self) -> String {
        match &self.member {
            Some(member) => format!("{}: {member}", self.path.display()),
            None => self.path.display().to_string(),
        }
    }
}

impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("dry_run", &self.dry_run)?;
        map.serialize_entry("removed", &self.removed())?;
        map.serialize_entry("changed", &self.changed())?;
        map.serialize_entry("failed", &self.errors().count())?;
        map.serialize_entry("files", &self.entries)?;
        map.end()
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let nothing = Report::default();
        let report = self.outcome.as_ref().unwrap_or(&nothing);
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("path", &self.path.to_string_lossy())?;
        map.serialize_entry("member", &self.member)?;
        map.serialize_entry("changed", &self.changed)?;
        map.serialize_entry("error", &self.outcome.as_ref().err().map(Error::to_string))?;
        map.serialize_entry("removed", &report.removed)?;
        map.serialize_entry("slices", &report.slices)?;
        map.end()
    }
}
