//! Runs a link so that its output can be optimised from a map, while the objects still exist.

mod command;
mod response;
mod shrink;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use memchr::memmem;
use tempfile::TempDir;

use self::command::LinkCommand;
use super::find::is_image_file;
use super::{Entry, Job, Summary, optimize_image};
use crate::error::{Context, Error, ErrorKind, Result, bail};
use crate::optimize::Options;
use crate::preserve::Source;
use crate::read::input::Input;

/// A link that has run. Its map and LTO object last until this is dropped.
pub struct Link {
    /// How the command ended.
    pub status: ExitStatus,
    /// The output, if the link succeeded and wrote an arm64 Mach-O image.
    pub image: Option<PathBuf>,
    /// The image's link map, if there is one whose objects still exist.
    pub map: Option<PathBuf>,
    _extras: Extras,
}

/// Files that the link writes only because it was asked to here.
#[derive(Default)]
struct Extras {
    map_folder: Option<TempDir>,
    /// A file, or a folder under ThinLTO.
    lto_objects: Option<PathBuf>,
}

impl Link {
    /// Runs a linker or compiler driver. Its standard output goes to `stdout`; it inherits the rest.
    pub fn run(words: &[OsString], stdout: Stdio) -> Result<Self> {
        let Some((program, arguments)) = words.split_first() else { bail!(Refused, "the link command is empty") };
        let parsed = LinkCommand::parse(program, arguments)?;
        let mut command = Command::new(program);
        command.args(arguments).stdout(stdout);
        let mut extras = Extras::default();
        let map = if parsed.can_be_mapped() { extras.request(&parsed, &mut command)? } else { None };

        // A command such as `cc --version` succeeds, and must not touch an old output.
        let output = parsed.output();
        let stamp = || fs::metadata(&output).map(|file| (file.ino(), file.ctime(), file.ctime_nsec())).ok();
        let before = stamp();
        let status = command.status().context(|| format!("cannot run {}", program.display()))?;
        let linked = status.success() && stamp() != before && output.is_file() && is_image_file(&output)?;
        Ok(Self { status, image: linked.then_some(output), map: map.filter(|map| is_complete(map)), _extras: extras })
    }

    /// Optimises the output in place; `options.source` is the link's own map.
    ///
    /// A map that cannot be used is no reason to fail a build, since the image alone is enough for
    /// what can be proved: `warn` hears why. A bundle's old seal is ignored, as the link broke it.
    pub fn optimize(&self, options: &Options, warn: impl Fn(Error)) -> Summary {
        let optimize = |image: &Path| {
            let input = Input::open(image)?;
            let attempt = |source| {
                optimize_image(&input, &Job { options: Options { source, ..options.clone() }, ..Job::default() })
            };
            match attempt(self.map.clone().map(Source::Map)) {
                Err(cause) if self.map.is_some() && cause.kind() != ErrorKind::Verification => {
                    attempt(None).inspect(|_| warn(cause))
                }
                outcome => outcome,
            }
        };
        let entry = self.image.iter().map(|image| optimize(image).unwrap_or_else(|error| Entry::failed(image, error)));
        Summary { dry_run: false, entries: Vec::from_iter(entry) }
    }
}

impl Extras {
    /// Adds the flags that the command lacks, and returns where its map will be.
    fn request(&mut self, parsed: &LinkCommand, command: &mut Command) -> Result<Option<PathBuf>> {
        let own_map = parsed.value_of("-map").map(PathBuf::from);
        if own_map.is_some() && parsed.is_universal() {
            return Ok(None); // Each architecture overwrites the map of the one before.
        }
        if parsed.applies_hints() {
            // The linker would trust every hint, and its mistakes could not be taken back.
            forward(parsed, command, &["-ignore_optimization_hints".as_ref()]);
        }
        let output = parsed.output();
        let wants_objects = parsed.value_of("-object_path_lto").is_none() && parsed.can_keep_lto_objects();
        if wants_objects && output.metadata().map_or(true, |file| file.is_file()) {
            // The image's debug map records this name, so a random one would make builds differ.
            let lto_objects = self.lto_objects.insert(output.with_added_extension("macho-opt-lto"));
            forward(parsed, command, &["-object_path_lto".as_ref(), lto_objects.as_ref()]);
        }
        if own_map.is_some() {
            return Ok(own_map);
        }
        let folder = TempDir::with_prefix("macho-opt-").context(|| "cannot make a folder for the link map")?;
        let map = self.map_folder.insert(folder).path().join("link.map");
        forward(parsed, command, &["-map".as_ref(), map.as_ref()]);
        Ok(Some(map))
    }
}

impl Drop for Extras {
    fn drop(&mut self) {
        if let Some(path) = &self.lto_objects {
            // There is none unless the link did LTO.
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
    }
}

/// Whether a map exists, and does not use lld's or ld64's name for an LTO object that was not kept.
fn is_complete(map: &Path) -> bool {
    Input::open(map).is_ok_and(|text| {
        let objects = &text[..memmem::find(&text, b"# Sections:").unwrap_or(0)];
        ["] /tmp/lto.tmp\n", "] /tmp/lto.o\n"].iter().all(|name| memmem::find(objects, name.as_bytes()).is_none())
    })
}

/// Adds words for the arm64 link, through the driver if there is one.
fn forward(parsed: &LinkCommand, command: &mut Command, words: &[&OsStr]) {
    if parsed.is_linker() {
        command.args(words);
    } else if !parsed.is_universal() {
        command.args(words.iter().flat_map(|&word| ["-Xlinker".as_ref(), word]));
    } else if !words.iter().any(|word| word.as_bytes().contains(&b',')) {
        command.arg("-Xarch_arm64").arg([&["-Wl".as_ref()], words].concat().join(OsStr::new(",")));
    }
}

/// The link command that `arguments` belong to, if a build tool ran this program as its linker.
///
/// Cargo's `linker` setting names one executable and no arguments. The real linker is then
/// `linker`, a path or several words, or else the one that rustc would have chosen.
pub fn implied_link_command(arguments: &[OsString], linker: Option<&OsStr>) -> Option<Vec<OsString>> {
    let is_input = |word: &OsString| {
        let extension = Path::new(word).extension();
        word.as_bytes().starts_with(b"@") || extension.is_some_and(|found| found == "o" || found == "rlib")
    };
    let first = arguments.first()?;
    if !(first.as_bytes().starts_with(b"-") || is_input(first)) || !arguments.iter().any(is_input) {
        return None;
    }
    let default = if first == "-flavor" {
        "rust-lld"
    } else if LinkCommand::parse("cc".as_ref(), arguments).is_ok_and(|parsed| parsed.is_linker()) {
        "ld"
    } else {
        "cc"
    };
    let linker = linker.filter(|linker| !linker.is_empty()).unwrap_or(default.as_ref());
    let words = if Path::new(linker).is_file() { vec![linker.into()] } else { response::words(linker.as_bytes()) };
    Some([&words, arguments].concat())
}
