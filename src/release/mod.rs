//! Optimising and shrinking as a step of a release: on files, folders, bundles and archives, or around a link.
//!
//! ```
//! use macho_opt::release::{Job, optimize_paths};
//!
//! # let folder = tempfile::tempdir()?;
//! std::fs::copy("testdata/sample/lld-nohints", folder.path().join("tool"))?;
//! let summary = optimize_paths(&[folder.path().into()], &Job::default(), &|_progress| ())?;
//! assert_eq!((summary.changed(), summary.errors().count()), (1, 0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod archive;
mod find;
mod link;
mod seal;
mod summary;

use std::path::{Path, PathBuf};

use rayon::prelude::*;

pub use link::{Link, StandIn, implied_link_command};
pub use summary::{Entry, Summary};

use crate::error::{Result, bail};
use crate::optimize::{Options, optimize_and_stage};
use crate::patched::Patched;
use crate::read::input::Input;
use crate::shrink;
use crate::write::{Like, Staged};

/// How to optimise, and where the results go.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// A map, a sidecar and exclusions each describe one image, and are refused for several.
    pub options: Options,
    /// Where the one result goes, gain or no gain. Without it, each file that gains is replaced.
    pub output: Option<PathBuf>,
    /// Do everything but write.
    pub dry_run: bool,
}

/// A step of a run. Archives add to the work as they are opened.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    /// There are this many more files or members to do.
    Found(usize),
    /// One is done.
    Done,
}

/// Optimises images, wheels and `.ipa` files, and those under folders, in parallel.
///
/// A file that fails is left as it was, and has its error in the summary. The call itself fails
/// only if the job cannot apply to these paths.
pub fn optimize_paths(paths: &[PathBuf], job: &Job, progress: &(dyn Fn(Progress) + Sync)) -> Result<Summary> {
    let one_file = matches!(paths, [path] if !path.is_dir());
    if job.output.is_some() && !one_file {
        bail!(Refused, "-o needs exactly one input file; folders and several paths are optimised in place");
    }
    let one_image = one_file && !archive::is_archive(&paths[0]);
    if (job.options.source.is_some() || !job.options.exclude.is_empty()) && !one_image {
        bail!(Refused, "--map, --relocs and --exclude describe one image, not a folder, an archive or several files");
    }
    let files = find::files(paths);
    progress(Progress::Found(files.len()));
    let entries = files.into_par_iter().with_max_len(1).flat_map_iter(|find::Found { path, problem }| {
        let entries = problem.map_or_else(|| optimize_file(&path, job, progress), Err);
        progress(Progress::Done);
        entries.unwrap_or_else(|error| vec![Entry::failed(&path, error)])
    });
    Ok(Summary { dry_run: job.dry_run, entries: entries.collect() })
}

/// Shrinks the image at `path`. It and its dSYM are written together or not at all.
pub fn shrink_path(path: &Path, job: &shrink::Job) -> Result<shrink::Outcome> {
    let input = Input::open(path)?;
    seal::refuse_sealed(&input, job.output.as_deref())?;
    shrink::shrink_file(&input, job)
}

fn optimize_file(path: &Path, job: &Job, progress: &(dyn Fn(Progress) + Sync)) -> Result<Vec<Entry>> {
    let input = Input::open(path)?;
    if archive::is_archive(path) {
        seal::refuse_sealed_paths(&input, job.output.as_deref())?;
        return archive::optimize_members(&input, job, progress);
    }
    seal::refuse_sealed(&input, job.output.as_deref())?;
    Ok(vec![optimize_image(&input, job)?])
}

fn optimize_image(input: &Input, job: &Job) -> Result<Entry> {
    let stage = |result: &Patched<'_>| {
        job.target(input, !result.is_unchanged()).map(|target| Staged::patched(target, Like::Input(input), result))
    };
    let (optimized, staged) = input.unless_changed(optimize_and_stage(input, &job.options, stage))?;
    staged.into_iter().try_for_each(|staged| staged?.commit())?;
    Ok(Entry::optimized(input.path(), optimized))
}

impl Job {
    /// Where the result for `input` is to be written, if anywhere.
    fn target<'a>(&'a self, input: &'a Input, changed: bool) -> Option<&'a Path> {
        self.output.as_deref().or(changed.then_some(input.path())).filter(|_| !self.dry_run)
    }
}
