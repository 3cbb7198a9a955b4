//! Runs `audit`, `diff` or `verify` on each image of folders and archives, and joins the reports.

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anstyle::Style;
use macho_opt::release::{Glob, Sources};
use macho_opt::{Error, ErrorKind, Result, printable};
use serde::Serialize;
use serde_json::value::RawValue;

use super::targets::Targets;
use super::{status_of, terminal};

/// `--skip`, which the commands that take folders share.
#[derive(clap::Args)]
pub struct Skip {
    /// In folders and archives, pass by each path that ends like this; may be repeated
    #[arg(long = "skip", value_name = "GLOB")]
    pub globs: Vec<Glob>,
}

/// The reports so far.
pub struct Reports {
    json: bool,
    /// Only for JSON; text is printed as it comes.
    files: Vec<File>,
    count: usize,
    status: u8,
}

#[derive(Serialize)]
struct File {
    name: String,
    error: Option<String>,
    report: Option<Box<RawValue>>,
}

/// The sources of several images.
pub fn sources(targets: Targets) -> Result<Sources> {
    let sources = Sources::new(targets.source())?;
    let cause = "a map or a sidecar describes one image; --relocs also takes a folder of sidecars";
    if sources.is_of_one_image() { Err(Error::new(ErrorKind::Refused, cause)) } else { Ok(sources) }
}

impl Reports {
    pub fn new(json: bool) -> Self {
        Self { json, files: Vec::new(), count: 0, status: 0 }
    }

    /// Adds an image's report, which `write` gives in the format wanted, and the status that it calls for.
    pub fn add(&mut self, name: &Path, status: u8, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        (self.count, self.status) = (self.count + 1, self.status.max(status));
        let (name, bold) = (name.to_string_lossy().into_owned(), terminal::styled(Style::new().bold()));
        if !self.json {
            return terminal::print(|out| {
                writeln!(out, "{bold}{}{bold:#}", printable(&name)).and_then(|()| write(out))?;
                writeln!(out)
            });
        }
        let mut report = Vec::new();
        write(&mut report)?;
        self.files.push(File { name, error: None, report: serde_json::from_slice(&report).map_err(io::Error::from)? });
        Ok(())
    }

    /// Adds an image that has an error and no report. `status` overrides the exit status that the error calls for.
    pub fn add_error(&mut self, name: &Path, error: &Error, status: Option<u8>) -> Result<()> {
        match status {
            Some(0) => terminal::print_warning(error),
            _ => terminal::print_error(error),
        }
        (self.count, self.status) = (self.count + 1, self.status.max(status.unwrap_or(status_of(error.kind()))));
        self.files.push(File { name: name.to_string_lossy().into(), error: Some(error.to_string()), report: None });
        Ok(())
    }

    /// Ends the document, with the `verdict` on all images. A check that found nothing to check has failed.
    pub fn finish(self, root: &Path, verdict: impl FnOnce(bool) -> &'static str) -> Result<ExitCode> {
        #[derive(Serialize)]
        struct Document {
            passed: bool,
            files: Vec<File>,
        }
        if self.count == 0 {
            return Err(Error::new(ErrorKind::Refused, format_args!("{}: holds no arm64 image", root.display())));
        }
        let passed = self.status == 0;
        match self.json {
            true => terminal::print_json(&Document { passed, files: self.files }),
            false => terminal::print(|out| writeln!(out, "Images: {}. {}", self.count, verdict(passed))),
        }?;
        Ok(self.status.into())
    }
}
