//! A way to run the command, and to look into what it wrote.

use std::ffi::OsStr;
use std::ops::Range;
use std::process::Command;

use object::read::macho::MachOFile64;
use object::{Object, ObjectSection};

pub use crate::shared::{SAMPLE_LINKS, assert_snapshot, read, testdata};

pub const SAMPLE: &str = "testdata/sample/lld-nohints";
pub const SAMPLE_MAP: &str = "--map=testdata/sample/lld-nohints.map";
pub const SHRINKABLE: &str = "testdata/shrink/program";
pub const SHRINKABLE_MAP: &str = "--map=testdata/shrink/program.map";

#[derive(Debug)]
pub struct Run {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    #[track_caller]
    pub fn expect(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// The command, to be run from the project's root: the fixtures' maps name objects from there.
pub fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_macho-opt"));
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    command
}

pub fn finish(command: &mut Command) -> Run {
    let output = command.output().unwrap();
    Run {
        status: output.status.code().expect("killed by a signal"),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

/// Runs `macho-opt` with a mix of strings and paths.
pub fn run(args: &[&dyn AsRef<OsStr>]) -> Run {
    finish(command().args(args))
}

pub fn parse(image: &[u8]) -> MachOFile64<'_> {
    MachOFile64::parse(image).unwrap()
}

/// Where in the file each section of code lies.
pub fn code_ranges(image: &[u8]) -> Vec<Range<usize>> {
    let image = parse(image);
    let code = image.sections().filter(|section| matches!(section.name(), Ok("__text" | "__stubs" | "__stub_helper")));
    code.filter_map(|section| section.file_range()).map(|(start, len)| start as usize..(start + len) as usize).collect()
}
