//! The files of a job, written but not yet in place.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Context, Result};
use crate::write::{Like, Staged, commit_all};

/// Staged files, which are put in place in the order that they were added. Dropping them leaves no trace.
#[derive(Default)]
pub struct Outputs<'a> {
    staged: Vec<Staged<'a>>,
    /// Declared after `staged`, so that it is dropped after the files in its folders.
    folders: NewFolders,
    /// The paths that the report lists.
    listed: Vec<String>,
}

impl<'a> Outputs<'a> {
    pub fn add(&mut self, path: &Path, like: Like<'a>, bytes: &[u8]) -> Result<()> {
        self.staged.push(Staged::bytes(path, like, bytes)?);
        Ok(())
    }

    pub fn add_listed(&mut self, path: &Path, like: Like<'a>, bytes: &[u8]) -> Result<()> {
        self.listed.push(path.display().to_string());
        self.add(path, like, bytes)
    }

    /// Adds a listed file that was last changed at `time`, if that is given.
    pub fn add_dated(&mut self, path: &Path, time: Option<SystemTime>, bytes: &[u8]) -> Result<()> {
        self.listed.push(path.display().to_string());
        self.staged.push(Staged::with(path, Like::Data, |file| {
            file.write_all(bytes)?;
            Ok(time.map_or(Ok(()), |time| file.set_modified(time))?)
        })?);
        Ok(())
    }

    pub fn create_folder(&mut self, folder: &Path) -> Result<()> {
        let missing = folder.ancestors().take_while(|folder| !folder.as_os_str().is_empty() && !folder.exists());
        let missing: Vec<_> = missing.map(Path::to_owned).collect();
        self.folders.0.extend(missing.into_iter().rev());
        fs::create_dir_all(folder).in_file(folder)
    }

    /// Puts every file in place, and returns the listed paths from the last to the first.
    pub fn commit(self) -> Result<Vec<String>> {
        commit_all(self.staged)?;
        Ok(self.listed.into_iter().rev().collect())
    }
}

/// Folders made for a new bundle. Those that stay empty are taken away again.
#[derive(Default)]
struct NewFolders(Vec<PathBuf>);

impl Drop for NewFolders {
    fn drop(&mut self) {
        for folder in self.0.iter().rev() {
            // Removal fails if the folder holds a file, and then the folder should stay.
            let _ = fs::remove_dir(folder);
        }
    }
}
