//! Runs the jobs of a compiler driver one by one.
//!
//! A driver that compiles and links in one command deletes its objects as it exits. With `-###` it only
//! prints its jobs. If we run those ourselves, the objects stay for as long as they are needed. In a
//! universal link, running the jobs also lets the arm64 link have a map of its own.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::process::{Command, Stdio};

/// What a driver would do.
#[derive(Default)]
pub(super) struct Listing {
    pub jobs: Vec<Vec<OsString>>,
    /// The driver's own warnings, as it printed them.
    pub warnings: Vec<u8>,
}

/// The jobs of `driver`, with their temporary files in `folder`. There are none if the driver
/// rejects the command, or does not list jobs as clang does.
pub(super) fn list(mut driver: Command, folder: &Path) -> io::Result<Listing> {
    let listing = driver.arg("-###").env("TMPDIR", folder).stdin(Stdio::null()).output()?;
    Ok(if listing.status.success() { parse(&listing.stderr) } else { Listing::default() })
}

/// Parses the output of `-###`. A job is a line in which every word is quoted and follows a space.
fn parse(mut text: &[u8]) -> Listing {
    let Listing { mut jobs, mut warnings } = Listing::default();
    while !text.is_empty() {
        let mut job = Vec::new();
        while let Some(quoted) = text.strip_prefix(b" \"") {
            let (mut bytes, mut word) = (quoted.iter(), Vec::new());
            while let Some(&byte) = bytes.next().filter(|&&byte| byte != b'"') {
                word.extend(if byte == b'\\' { bytes.next() } else { Some(&byte) });
            }
            job.push(OsString::from_vec(word));
            text = bytes.as_slice();
        }
        let line;
        (line, text) = text.split_at(memchr::memchr(b'\n', text).map_or(text.len(), |end| end + 1));
        if !job.is_empty() {
            jobs.push(job);
        } else if memchr::memmem::find(line, b"warning: ").is_some() {
            warnings.extend(line);
        }
    }
    Listing { jobs, warnings }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_empty_words_quotes_and_line_breaks() {
        let text =
            b"clang version 22\nclang: warning: odd\n (in-process)\n \"cc\" \"\" \"A=\\\"b\nc\\$\\\"\"\n \"ld\"\n";
        let Listing { jobs, warnings } = parse(text);
        assert_eq!(jobs, [vec!["cc", "", "A=\"b\nc$\""], vec!["ld"]]);
        assert_eq!(warnings, b"clang: warning: odd\n");
    }
}
