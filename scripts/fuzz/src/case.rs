//! One way to damage one fixture, and what to run on the result.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, panic, thread};

use crate::seals;

/// Takes the damaged file's path and bytes. Returns false for an error, which is a right answer too.
pub type Command = Arc<dyn Fn(&Path, &[u8]) -> bool + Send + Sync>;

/// What an input replaces.
#[derive(Clone)]
pub enum Part {
    /// The file, which may change its length.
    Whole,
    /// These ranges, in turn, for as long as the input lasts.
    Ranges(Vec<Range<usize>>),
}

pub struct Case {
    pub path: PathBuf,
    pub original: Vec<u8>,
    command: Command,
    part: Part,
}

impl Case {
    /// A case for each of the fixture's `parts` with each command.
    pub fn all(path: &str, parts: impl Fn(&[u8]) -> Vec<Part>, commands: &[Command]) -> Vec<Self> {
        let original = fs::read(path).expect(path);
        let case = |part: &Part, command: &Command| Self {
            path: path.into(),
            original: original.clone(),
            command: command.clone(),
            part: part.clone(),
        };
        parts(&original).iter().flat_map(|part| commands.iter().map(|command| case(part, command))).collect()
    }

    /// The payload that leaves the fixture as it is.
    pub fn seed(&self) -> Vec<u8> {
        match &self.part {
            Part::Whole => self.original.clone(),
            Part::Ranges(ranges) => ranges.iter().flat_map(|range| &self.original[range.clone()]).copied().collect(),
        }
    }

    /// Runs the command with `file` in the fixture's place. Fails if it panics.
    pub fn run(&self, file: &[u8]) -> thread::Result<bool> {
        fs::write(&self.path, file).unwrap();
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| (self.command)(&self.path, file)));
        fs::write(&self.path, &self.original).unwrap();
        outcome
    }

    pub fn damaged(&self, mut payload: &[u8]) -> Vec<u8> {
        let mut file = match &self.part {
            Part::Whole => payload.to_vec(),
            Part::Ranges(ranges) => ranges.iter().fold(self.original.clone(), |mut file, range| {
                let piece = payload.split_off(..range.len().min(payload.len())).unwrap_or_default();
                file[range.start..][..piece.len()].copy_from_slice(piece);
                file
            }),
        };
        seals::mend(&mut file);
        file
    }
}
