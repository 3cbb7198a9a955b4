//! Shrinks a file on disk, together with its debugging information.

mod dsym;
mod outputs;
mod places;

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use serde::Serialize;
use tempfile::TempDir;

use self::dsym::run_dsymutil;
pub use self::dsym::{Dwarf, has_dsym, make_dsym, rewrite_dwarf};
use self::outputs::Outputs;
use self::places::Places;
use super::debug_map::object_time;
use super::slices::arm64_slice;
use super::{Options, Report, Shrunk, shrink_and_stage};
use crate::error::{Context, Error, Result, bail};
use crate::read::input::Input;
use crate::read::{DebugMap, DebugObject, Image};
use crate::write::{Like, is_same_file};

/// What becomes of an image's debugging information.
///
/// If the information is rewritten, an image that has a debug map gets a new one. The new map names one new
/// file, which takes the place of the link's objects.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Dsym {
    /// Expect no debugging information: refuse an image that has a debug map or a dSYM.
    #[default]
    Unexpected,
    /// Drop the debug map, and leave any dSYM as it is.
    Discard,
    /// Rewrite this bundle or DWARF file. If the image goes to another path, the dSYM goes beside it.
    Rewrite(PathBuf),
    /// Rewrite the dSYM with the image's UUID, from wherever builds keep it.
    Find {
        /// The program that makes the dSYM, if the image has a debug map and none is found.
        dsymutil: PathBuf,
    },
}

/// A shrink of one file.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// How to shrink.
    pub options: Options,
    /// Where to write. By default the input is replaced, if the result [is a gain](Report::is_gain).
    pub output: Option<PathBuf>,
    /// What becomes of the debugging information.
    pub dsym: Dsym,
    /// Where to write the [`Certificate`](crate::certificate::Certificate), if the image is written.
    pub address_map: Option<PathBuf>,
    /// Write nothing.
    pub dry_run: bool,
}

/// What a [`Job`] did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The image, its dSYM and the object that its debug map names, as far as they were written.
    pub written: Vec<String>,
    /// What was done, or would be.
    #[serde(flatten)]
    pub report: Report,
}

/// Shrinks `input`. If the image or its debugging information cannot be written, neither is.
///
/// A kill can still come between the two. The image is replaced last, so the same job can then be run again.
pub fn shrink_file(input: &Input, job: &Job) -> Result<Outcome> {
    let files = Files::new(input, job)?;
    let object_name = files.writes_object().then(|| files.object_name());
    let made = OnceLock::new();
    let stage = |shrunk: &Shrunk| files.stage(shrunk, &made);
    let object_name = object_name.as_ref().map(|name| name.as_os_str().as_bytes());
    let (shrunk, outputs) = input.unless_changed(|| shrink_and_stage(input, &job.options, object_name, stage))?;

    let written = outputs?.map(Outputs::commit).transpose()?.unwrap_or_default();
    if !written.is_empty() && !files.writes_object() && !files.old_image_needs_object() {
        remove_debug_object(files.output)?;
    }
    let is_kept = job.output.is_none() && !shrunk.report.is_gain();
    Ok(Outcome { written, report: if is_kept { shrunk.report.of_kept_input() } else { shrunk.report } })
}

/// Removes the object that an earlier image at this path named in its debug map, if there is one.
pub fn remove_debug_object(image: &Path) -> Result<()> {
    let object = Places::of(image)?.debug_object();
    if object.is_file() { fs::remove_file(&object).in_file(&object) } else { Ok(()) }
}

/// Where the DWARF comes from.
enum Source<'a> {
    Nowhere,
    /// These DWARF files, of which there is at least one.
    Dsyms(Vec<Dwarf>),
    /// A dSYM that does not match the input, with the error that says so. An interrupted run may have rewritten
    /// it already, and it then matches the output.
    Mismatched(&'a Path, Error),
    /// The objects of the debug map, from which the `dsymutil` at this path makes a dSYM.
    Objects(&'a Path),
}

/// What a job reads, and where it writes.
struct Files<'a> {
    job: &'a Job,
    input: &'a Input,
    old: Image<'a>,
    /// The objects that the old debug map names.
    objects: Vec<DebugObject<'a>>,
    source: Source<'a>,
    output: &'a Path,
    places: Places,
}

impl<'a> Files<'a> {
    fn new(input: &'a Input, job: &'a Job) -> Result<Self> {
        let path = input.path();
        let (_, old) = arm64_slice(input).in_file(path)?;
        let objects = DebugMap::objects(&old).in_file(path)?;
        let source = match &job.dsym {
            Dsym::Rewrite(dsym) => Dwarf::open(dsym, &old)
                .map_or_else(|error| Source::Mismatched(dsym, error), |dwarf| Source::Dsyms(vec![dwarf])),
            Dsym::Find { dsymutil } => match Dwarf::find(path, &old)? {
                found if !found.is_empty() => Source::Dsyms(found),
                _ if !objects.is_empty() => Source::Objects(dsymutil),
                _ => Source::Nowhere,
            },
            Dsym::Unexpected if !job.dry_run => {
                refuse_stranding(path, &old, &objects).map(|()| Source::Nowhere).in_file(path)?
            }
            Dsym::Unexpected | Dsym::Discard => Source::Nowhere,
        };
        let output = job.output.as_deref().unwrap_or(path);
        Ok(Self { job, input, old, objects, source, output, places: Places::of(output)? })
    }

    fn is_in_place(&self) -> bool {
        self.output.canonicalize().is_ok_and(|output| self.input.path().canonicalize().is_ok_and(|path| path == output))
    }

    fn old_image_stays(&self) -> bool {
        !self.is_in_place() || self.input.metadata().nlink() > 1
    }

    fn old_image_needs_object(&self) -> bool {
        let object = self.places.debug_object();
        self.old_image_stays() && self.objects.iter().any(|old| is_same_file(old.file(), &object))
    }

    fn writes_object(&self) -> bool {
        !self.objects.is_empty() && !self.job.options.strip && !matches!(self.source, Source::Nowhere)
    }

    /// The path by which the new debug map names its object. If the link named objects relative to the current
    /// folder, as reproducible builds do, this path is relative too.
    fn object_name(&self) -> PathBuf {
        let path = self.places.debug_object();
        let root = env::current_dir().ok().filter(|_| self.objects.iter().any(|object| object.file().is_relative()));
        root.and_then(|root| path.strip_prefix(root).ok()).unwrap_or(&path).to_owned()
    }

    /// Writes every output under a temporary name. `None` if nothing is to be written.
    ///
    /// `made` keeps the dSYM alive if one had to be made first.
    fn stage<'s>(&'s self, shrunk: &Shrunk, made: &'s OnceLock<(TempDir, Dwarf)>) -> Result<Option<Outputs<'s>>> {
        let (_, new) = arm64_slice(&shrunk.bytes)?;
        let is_wanted = !self.job.dry_run && (self.job.output.is_some() || shrunk.report.is_gain());
        let mut outputs = Outputs::default();
        let dsyms = match &self.source {
            Source::Dsyms(dsyms) => &dsyms[..if self.is_in_place() { dsyms.len() } else { 1 }],
            Source::Objects(dsymutil) if is_wanted => {
                let linked = self.link_objects(dsymutil)?;
                std::slice::from_ref(&made.get_or_init(|| linked).1)
            }
            Source::Mismatched(dsym, error) => {
                let rewritten = Dwarf::open(dsym, &new).ok().filter(|_| self.is_in_place());
                let dwarf = rewritten.ok_or_else(|| Error::new(error.kind(), error))?;
                if is_wanted {
                    self.stage_object(&dwarf, &dwarf.input, &new, &mut outputs)?;
                }
                &[]
            }
            Source::Objects(_) | Source::Nowhere => &[],
        };
        for (index, dwarf) in dsyms.iter().enumerate() {
            let bytes = dwarf.rewrite(&self.old, shrunk)?;
            if is_wanted && index == 0 {
                self.stage_object(dwarf, &bytes, &new, &mut outputs)?;
            }
            if is_wanted {
                self.stage_dsym(dwarf, &bytes, shrunk, &mut outputs)?;
            }
        }
        if let Some(path) = self.job.address_map.as_deref().filter(|_| is_wanted) {
            if [self.input.path(), self.output].into_iter().any(|image| image == path || is_same_file(image, path)) {
                bail!(Refused, "{} is the image, so the address map cannot go there", path.display());
            }
            outputs.add_listed(path, Like::Data, shrunk.certificate.to_string().as_bytes())?;
        }
        is_wanted
            .then(|| outputs.add_listed(self.output, Like::Input(self.input), &shrunk.bytes).map(|()| outputs))
            .transpose()
    }

    /// Makes a dSYM in a temporary folder.
    fn link_objects(&self, dsymutil: &Path) -> Result<(TempDir, Dwarf)> {
        let folder = TempDir::with_prefix("macho-opt-").context(|| "cannot make a folder for the dSYM")?;
        let dsym = std::path::absolute(folder.path().join("input.dSYM"))?;
        run_dsymutil(dsymutil, self.input.path(), &self.objects, &dsym)?;
        let mut dwarf = Dwarf::open(&dsym, &self.old)?;
        dwarf.is_own = false;
        Ok((folder, dwarf))
    }

    fn stage_dsym<'s>(&self, dwarf: &'s Dwarf, bytes: &[u8], shrunk: &Shrunk, outputs: &mut Outputs<'s>) -> Result<()> {
        if !self.is_in_place() || !dwarf.is_own {
            self.create_folder(outputs)?;
            return dwarf.stage_copy(
                &self.places.as_given(&self.places.dsym()),
                self.output,
                bytes,
                &shrunk.map,
                outputs,
            );
        }
        let was_named = matches!(self.job.dsym, Dsym::Rewrite(_));
        if self.old_image_stays() || !was_named && dwarf.is_link_to_a_copys(self.input) {
            return refuse_to_replace(dwarf.path());
        }
        dwarf.stage_in_place(bytes, &shrunk.map, outputs)
    }

    /// Makes the folder for the debugging information, which an `.xcarchive` may lack. The output's own folder
    /// has to exist already.
    fn create_folder(&self, outputs: &mut Outputs<'_>) -> Result<()> {
        fs::metadata(std::path::absolute(self.output)?.with_file_name("")).in_file(self.output)?;
        outputs.create_folder(&self.places.folder())
    }

    fn stage_object(&self, dwarf: &Dwarf, bytes: &[u8], new: &Image<'_>, outputs: &mut Outputs<'_>) -> Result<()> {
        if !self.writes_object() {
            return Ok(());
        }
        let (path, seconds) = (self.places.debug_object(), object_time(&self.objects));
        if self.old_image_needs_object() {
            return refuse_to_replace(&path);
        }
        let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds)).filter(|_| seconds != 0);
        self.create_folder(outputs)?;
        outputs.add_dated(&self.places.as_given(&path), time, &dwarf.debug_object(bytes, new)?)
    }
}

fn refuse_to_replace(path: &Path) -> Result<()> {
    let advice = "the old image stays under another name, and needs it; give -o with a new name";
    bail!(Refused(DebugInfo), "{} cannot be replaced: {advice}", path.display())
}

/// Refuses an image that has a dSYM or a debug map. Every address changes, so either would be silently wrong if it
/// were left behind.
fn refuse_stranding(path: &Path, image: &Image<'_>, objects: &[DebugObject<'_>]) -> Result<()> {
    let advice = "have it rewritten, or discarded if it is not wanted";
    if let Some(dwarf) = Dwarf::find(path, image)?.first() {
        bail!(Refused(DebugInfo), "{} would no longer match; {advice}", dwarf.path().display());
    }
    if !objects.is_empty() {
        bail!(Refused(DebugInfo), "its debug map would no longer match; {advice}");
    }
    Ok(())
}
