//! Applies one step to each image under some paths, with care for seals and for what an archive records.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::archive::{self, Archive, Packing};
use super::dsyms::Place;
use super::find::{self, Found};
use super::{Entry, Glob, Summary, open_macho, seal};
use crate::error::{Context, ErrorKind, Refusal, Result, bail};
use crate::read::input::Input;
use crate::shrink::Change;

/// A step of a run. Archives add to the work as they are opened.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    /// There are this many more files or members to do.
    Found(usize),
    /// One is done.
    Done,
}

/// What is done to each image.
pub(super) trait Step: Sync {
    type Report: Send;
    /// Whether a refusal of something that was found, and not named, is only listed.
    const DECLINES: bool;

    fn packing(&self) -> Packing;

    /// Works on a file, and writes the result.
    fn file(&self, input: &Input) -> Result<Entry<Self::Report>>;

    /// Works on a member of an archive, and writes nothing.
    fn member(&self, member: &Member<'_>) -> Result<Reworked<Self::Report>>;
}

/// An image in an archive.
pub(super) struct Member<'a> {
    pub archive: &'a Archive<'a>,
    pub place: Place,
    pub contents: &'a [u8],
}

/// What a step made of a [`Member`].
pub(super) struct Reworked<R> {
    pub report: R,
    pub installed: Change,
    /// `None` if it stays as it is.
    pub image: Option<Vec<u8>>,
    /// The DWARF file that has to be replaced with it.
    pub dwarf: Option<(Place, Vec<u8>)>,
}

impl Member<'_> {
    /// The contents of a file, or of another member, that no seal covers.
    pub fn read_writable(&self, place: &Place) -> Result<Vec<u8>> {
        match &place.member {
            Some(name) => self.archive.read_writable(name).context(|| place),
            None => seal::refuse_sealed_path(&place.file).and_then(|()| Ok(Input::open(&place.file)?.to_vec())),
        }
    }
}

pub(super) struct Walk<'a> {
    pub paths: &'a [PathBuf],
    pub output: Option<&'a Path>,
    pub dry_run: bool,
    pub skip: &'a [Glob],
    pub progress: &'a (dyn Fn(Progress) + Sync),
}

impl Walk<'_> {
    /// Refuses options that cannot apply to the paths.
    pub fn admit(&self, describes_one_image: bool) -> Result<()> {
        let one_file = matches!(self.paths, [path] if !path.is_dir());
        if self.output.is_some() && !one_file {
            bail!(Refused, "-o needs exactly one input file; folders and several paths are changed in place");
        }
        if describes_one_image && (!one_file || archive::is_archive(&self.paths[0])) {
            let what = "--map, --exclude and a sidecar describe one image, not a folder, an archive or several files";
            bail!(Refused, "{what}; --relocs also takes a folder of sidecars");
        }
        Ok(())
    }

    pub fn run<S: Step>(&self, step: &S) -> Summary<S::Report> {
        let (mut files, skipped) = find::files(self.paths, self.skip);
        let is_library = |found: &Found| found.problem.as_ref().and_then(|problem| problem.refusal());
        files.retain(|found| S::DECLINES || is_library(found) != Some(Refusal::StaticLibrary));
        (self.progress)(Progress::Found(files.len()));
        let work = |Found { path, is_named, problem }| {
            let summary = problem.map_or_else(|| self.file(&path, step), Err);
            (self.progress)(Progress::Done);
            let mut summary = summary.unwrap_or_else(|error| Summary::of(Entry::failed(&path, error)));
            for entry in summary.entries.iter_mut().filter(|entry| !is_named || entry.member.is_some()) {
                entry.declined =
                    S::DECLINES && entry.outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Refused);
            }
            summary
        };
        let mut whole = Summary { dry_run: self.dry_run, skipped, ..Summary::default() };
        for part in files.into_par_iter().with_max_len(1).map(work).collect::<Vec<_>>() {
            whole.entries.extend(part.entries);
            whole.archives.extend(part.archives);
            whole.skipped.extend(part.skipped);
        }
        whole
    }

    fn file<S: Step>(&self, path: &Path, step: &S) -> Result<Summary<S::Report>> {
        if archive::is_archive(path) {
            let input = Input::open(path)?;
            seal::refuse_sealed_paths(&input, self.output)?;
            return archive::rework(&input, self, step);
        }
        let input = open_macho(path)?;
        seal::refuse_sealed(&input, self.output)?;
        Ok(Summary::of(step.file(&input)?))
    }
}
