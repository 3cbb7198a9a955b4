//! Applies one step to each image under some paths, with care for seals and for what an archive records.

use std::path::Path;

use rayon::prelude::*;

use super::archive;
use super::file_kind::is_archive;
use super::find::{self, Found};
use super::seal;
use super::step::{Progress, Step, Walk};
use super::summary::{Entry, Summary};
use super::unsupported::open_macho;
use crate::error::{ErrorKind, Refusal, Result};
use crate::read::input::Input;

/// Applies `step` to every image under the paths of `walk`, in parallel.
pub(super) fn run<S: Step>(walk: &Walk<'_>, step: &S) -> Summary<S::Report> {
    let (mut files, skipped) = find::files(walk.paths, walk.skip);
    let refusal_of = |found: &Found| found.problem.as_ref().and_then(|problem| problem.refusal());
    files.retain(|found| S::DECLINES || refusal_of(found) != Some(Refusal::StaticLibrary));
    (walk.progress)(Progress::Found(files.len()));
    let work = |Found { path, is_named, problem }| {
        let summary = problem.map_or_else(|| run_on_file(walk, &path, step), Err);
        (walk.progress)(Progress::Done);
        let mut summary = summary.unwrap_or_else(|error| Summary::of(Entry::failed(&path, error)));
        for entry in summary.entries.iter_mut().filter(|entry| !is_named || entry.member.is_some()) {
            entry.declined =
                S::DECLINES && entry.outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Refused);
        }
        summary
    };
    let mut whole = Summary { dry_run: walk.dry_run, skipped, ..Summary::default() };
    for part in files.into_par_iter().with_max_len(1).map(work).collect::<Vec<_>>() {
        whole.entries.extend(part.entries);
        whole.archives.extend(part.archives);
        whole.skipped.extend(part.skipped);
    }
    whole
}

fn run_on_file<S: Step>(walk: &Walk<'_>, path: &Path, step: &S) -> Result<Summary<S::Report>> {
    if is_archive(path) {
        let input = Input::open(path)?;
        seal::refuse_sealed_paths(&input, walk.output)?;
        return archive::rework(&input, walk, step);
    }
    let input = open_macho(path)?;
    seal::refuse_sealed(&input, walk.output)?;
    Ok(Summary::of(step.file(&input)?))
}
