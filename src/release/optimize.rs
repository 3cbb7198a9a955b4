//! `optimize` on every image of a release.

use std::path::{Path, PathBuf};

use super::glob::Glob;
use super::sources::Sources;
use super::step::{Member, Packing, Progress, Reworked, Step, Walk};
use super::summary::{Entry, Summary};
use super::walk;
use crate::error::Result;
use crate::optimize::{Options, Report, optimize, optimize_and_stage};
use crate::patched::Patched;
use crate::read::input::Input;
use crate::shrink::Change;
use crate::write::{Like, Staged};

/// How to optimise, and where the results go.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// A map, a sidecar and exclusions each describe one image, and are refused for several.
    /// A folder of sidecars serves any number.
    pub options: Options,
    /// Where to write the single result, even if it is unchanged. By default, each file that changes is replaced.
    pub output: Option<PathBuf>,
    /// Do everything but write.
    pub dry_run: bool,
    /// The paths to leave out.
    pub skip: Vec<Glob>,
}

/// Optimises images, wheels and `.ipa` files, and those under folders, in parallel.
///
/// A file that fails is left as it was, and has its error in the summary. The call itself fails
/// only if the job cannot apply to these paths.
pub fn optimize_paths(paths: &[PathBuf], job: &Job, progress: &(dyn Fn(Progress) + Sync)) -> Result<Summary> {
    let walk = Walk { paths, output: job.output.as_deref(), dry_run: job.dry_run, skip: &job.skip, progress };
    let sources = Sources::new(job.options.source.clone())?;
    walk.admit(sources.is_of_one_image() || !job.options.exclude.is_empty())?;
    Ok(walk::run(&walk, &Optimize { job, sources }))
}

pub(super) fn optimize_image(input: &Input, job: &Job) -> Result<Entry> {
    let stage = |result: &Patched<'_>| {
        let target = job.output.as_deref().or((!result.is_unchanged()).then_some(input.path()));
        target.filter(|_| !job.dry_run).map(|target: &Path| Staged::patched(target, Like::Input(input), result))
    };
    let (optimized, staged) = input.unless_changed(|| optimize_and_stage(input, &job.options, stage))?;
    staged.into_iter().try_for_each(|staged| staged?.commit())?;
    let entry = Entry::new(input.path(), input.len(), Ok(optimized.report));
    Ok(Entry { changed: !optimized.result.is_unchanged(), ..entry })
}

struct Optimize<'a> {
    job: &'a Job,
    sources: Sources,
}

impl Optimize<'_> {
    /// An image that has no sidecar is optimised from its own bytes.
    fn options_for(&self, image: &[u8]) -> Options {
        Options { source: self.sources.of(image), ..self.job.options.clone() }
    }
}

impl Step for Optimize<'_> {
    type Report = Report;
    const DECLINES: bool = false;

    fn packing(&self) -> Packing {
        Packing::MayGrow
    }

    fn file(&self, input: &Input) -> Result<Entry> {
        optimize_image(input, &Job { options: self.options_for(input), ..self.job.clone() })
    }

    fn member(&self, member: &Member<'_>) -> Result<Reworked<Report>> {
        let optimized = optimize(member.contents, &self.options_for(member.contents))?;
        let image = (!optimized.result.is_unchanged()).then(|| optimized.result.to_vec());
        let installed = Change::none(member.contents.len() as u64);
        Ok(Reworked { report: optimized.report, installed, image, dwarf: None })
    }
}
