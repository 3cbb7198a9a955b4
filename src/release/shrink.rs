//! `shrink` on every image of a release.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::dsyms::Dsyms;
use super::glob::Glob;
use super::place::Place;
use super::seal;
use super::sources::Sources;
use super::step::{Member, Packing, Progress, Reworked, Step, Walk};
use super::summary::{Entry, Summary};
use super::unsupported::open_macho;
use super::walk;
use crate::error::{Context, Refusal, Result, bail};
use crate::read::input::Input;
use crate::read::{DebugMap, DebugObject};
use crate::shrink::{self, Change, Dsym, Job, Options, Outcome, Preset, Report, arm64_slice, deflated_size};

/// Shrinks the image at `path`. It and its dSYM are written together or not at all.
pub fn shrink_path(path: &Path, job: &Job) -> Result<Outcome> {
    let input = open_macho(path)?;
    seal::refuse_sealed(&input, job.output.as_deref())?;
    let source = Sources::new(job.options.source.clone())?.require(&input).in_file(path)?;
    shrink::shrink_file(&input, &Job { options: Options { source, ..job.options.clone() }, ..job.clone() })
}

/// Shrinks images, wheels and `.ipa` files, and those under folders, in parallel.
///
/// Each dSYM under the paths is rewritten with the image that has its UUID. [`Dsym::Rewrite`] names
/// one more place to look. An image that is refused in a folder or an archive is
/// [declined](Entry::declined), which is no error. The call itself fails only if the job cannot
/// apply to these paths.
pub fn shrink_paths(
    paths: &[PathBuf],
    job: &Job,
    skip: &[Glob],
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Summary<Report>> {
    if let Some(path) = &job.address_map {
        bail!(Refused, "{} would describe one image, so name just that image", path.display());
    }
    let walk = Walk { paths, output: job.output.as_deref(), dry_run: job.dry_run, skip, progress };
    let sources = Sources::new(job.options.source.clone())?;
    walk.admit(sources.is_of_one_image() || !job.options.exclude.is_empty())?;
    let dsyms = match &job.dsym {
        Dsym::Discard => Dsyms::default(),
        Dsym::Rewrite(more) => Dsyms::pair(paths, Some(more))?,
        _ => Dsyms::pair(paths, None)?,
    };
    let mut summary = walk::run(&walk, &Shrink { job, sources, dsyms });
    // Unchanged images count towards the download too, so measure them.
    let is_unmeasured =
        |entry: &Entry<Report>| entry.member.is_none() && entry.download.is_none() && entry.installed.before > 0;
    summary.entries.par_iter_mut().filter(|entry| is_unmeasured(entry)).for_each(|entry| {
        entry.download = Input::open(&entry.path).ok().map(|input| Change::none(deflated_size(&input)))
    });
    Ok(summary)
}

/// Whether an image has no dSYM, and none can be made because the objects in its debug map are gone.
pub(super) fn has_only_a_dead_debug_map(input: &Input) -> Result<bool> {
    let objects = DebugMap::objects(&arm64_slice(input)?.1)?;
    Ok(!objects.is_empty() && !any_exists(&objects) && !shrink::has_dsym(input)?)
}

fn any_exists(objects: &[DebugObject<'_>]) -> bool {
    objects.iter().any(|object| object.file().exists())
}

struct Shrink<'a> {
    job: &'a Job,
    sources: Sources,
    dsyms: Dsyms,
}

impl Shrink<'_> {
    fn options_for(&self, image: &[u8]) -> Result<Options> {
        Ok(Options { source: self.sources.require(image)?, ..self.job.options.clone() })
    }
}

impl Step for Shrink<'_> {
    type Report = Report;
    const DECLINES: bool = true;

    fn packing(&self) -> Packing {
        match self.job.options.preset {
            Preset::Plain => Packing::NoLarger,
            Preset::Download => Packing::Smallest,
            Preset::Disk => Packing::MayGrow,
        }
    }

    fn file(&self, input: &Input) -> Result<Entry<Report>> {
        let path = input.path();
        let options = Options { compressed_size: true, ..self.options_for(input).in_file(path)? };
        let dsym = match (self.dsyms.of(&Place::file(path)).in_file(path)?, &self.job.dsym) {
            (Some(dwarf), _) => {
                seal::refuse_sealed_path(&dwarf.file).in_file(path)?;
                Dsym::Rewrite(dwarf.bundle().into())
            }
            (None, Dsym::Discard) => Dsym::Discard,
            (None, _) if has_only_a_dead_debug_map(input).in_file(path)? => Dsym::Discard,
            (None, Dsym::Rewrite(_)) => Dsym::Find { dsymutil: "dsymutil".into() },
            (None, other) => other.clone(),
        };
        let report = shrink::shrink_file(input, &Job { options, dsym, ..self.job.clone() })?.report;
        let (changed, installed, download) = (report.is_gain(), report.shipped, report.compressed);
        Ok(Entry { changed, installed, download, ..Entry::new(path, input.len(), Ok(report)) })
    }

    fn member(&self, member: &Member<'_>) -> Result<Reworked<Report>> {
        let has_live_map = any_exists(&DebugMap::objects(&arm64_slice(member.contents)?.1)?);
        let (options, dwarf) = (self.options_for(member.contents)?, self.dsyms.of(&member.place)?);
        if dwarf.is_none() && has_live_map && self.job.dsym != Dsym::Discard && !options.strip {
            let remedy = "run dsymutil on it and give --dsym, or give --no-dsym if that is not wanted";
            bail!(Refused(DebugInfo), "its debug map names objects that exist, and would be lost; {remedy}");
        }
        if dwarf.is_some_and(|dwarf| dwarf.member.is_none()) && self.job.output.is_some() {
            bail!(Refused(DebugInfo), "the input still needs its dSYM; copy both, and shrink the copies without -o");
        }
        let shrunk = shrink::shrink(member.contents, &options)?;
        if !shrunk.report.is_gain() {
            let report = shrunk.report.of_kept_input();
            return Ok(Reworked { installed: report.shipped, report, image: None, dwarf: None });
        }
        let rewrite = |dwarf: &Place| -> Result<_> {
            let bytes = shrink::rewrite_dwarf(&member.read_writable(dwarf)?, &arm64_slice(member.contents)?.1, &shrunk);
            Ok((dwarf.clone(), bytes.refusing(Refusal::DebugInfo).context(|| dwarf)?))
        };
        let dwarf = dwarf.map(rewrite).transpose()?;
        Ok(Reworked { installed: shrunk.report.shipped, report: shrunk.report, image: Some(shrunk.bytes), dwarf })
    }
}
