//! Shrinks a file on disk, together with its dSYM.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use goblin::mach::symbols::N_OSO;
use serde::Serialize;
use walkdir::WalkDir;

use super::slices::{arm64_slice, with_slice};
use super::{Options, Report, Shrunk, shrink_and_stage};
use crate::error::{Context, Error, Result, bail, error};
use crate::read::input::Input;
use crate::read::{Image, Symbols, fat};
use crate::remap;
use crate::write::{Like, Staged, commit_all};

const DWARF_FOLDER: &str = "Contents/Resources/DWARF";
/// Lists old addresses, and serves only to link the image into another.
const RELOCATIONS_FOLDER: &str = "Contents/Resources/Relocations";
/// A dSYM is named after the bundle that holds its image: `A.app/Contents/MacOS/A` has `A.app.dSYM`.
const BUNDLE_DEPTH: usize = 4;

/// What becomes of an image's debugging information.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Dsym {
    /// There should be none: refuse an image that has a debug map, or a dSYM beside it.
    #[default]
    Unexpected,
    /// It is not wanted.
    Discard,
    /// Rewrite this bundle or DWARF file. If the image goes to another path, the dSYM goes beside it.
    Rewrite(PathBuf),
}

/// A shrink of one file.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// How to shrink.
    pub options: Options,
    /// Where to write; by default the input is replaced, if a page is saved.
    pub output: Option<PathBuf>,
    /// What becomes of the debugging information.
    pub dsym: Dsym,
    /// Write nothing.
    pub dry_run: bool,
}

/// What a [`Job`] did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The image and the dSYM that were written, if any were.
    pub written: Vec<String>,
    /// What was done, or would be.
    #[serde(flatten)]
    pub report: Report,
}

/// Shrinks `input`. If the image or its dSYM cannot be written, neither is.
///
/// A kill can still come between the two. The image goes last, so the same job can then be run again.
pub fn shrink_file(input: &Input, job: &Job) -> Result<Outcome> {
    let path = input.path();
    let (_, old) = arm64_slice(input).in_file(path)?;
    let dwarf = match &job.dsym {
        Dsym::Rewrite(dsym) => Some((dsym, Dwarf::find(dsym, &old))),
        Dsym::Unexpected if !job.dry_run => refuse_stranding(path, &old).map(|()| None).in_file(path)?,
        _ => None,
    };
    let elsewhere = job.output.as_deref().filter(|output| !is_same_file(output, path));
    let stage = |shrunk: &Shrunk| -> Result<_> {
        let (_, new) = arm64_slice(&shrunk.bytes)?;
        let dwarf = match &dwarf {
            // An interrupted run has rewritten it already.
            Some((dsym, Err(_))) if elsewhere.is_none() && Dwarf::find(dsym, &new).is_ok() => None,
            Some((_, Err(error))) => return Err(Error::new(error.kind(), error)),
            Some((_, Ok(dwarf))) => Some((dwarf, dwarf.input.unless_changed(dwarf.rewrite(&old, shrunk))?)),
            None => None,
        };
        let is_wanted = !job.dry_run && (job.output.is_some() || shrunk.report.is_gain());
        is_wanted
            .then(|| Outputs::stage(input, job.output.as_deref().unwrap_or(path), &shrunk.bytes, dwarf))
            .transpose()
    };
    let (shrunk, outputs) = input.unless_changed(shrink_and_stage(input, &job.options, stage))?;

    let mut written = Vec::new();
    if let Some(mut outputs) = outputs? {
        written = std::mem::take(&mut outputs.paths);
        commit_all(std::mem::take(&mut outputs.staged))?;
        if let (Dsym::Rewrite(bundle), None) = (&job.dsym, elsewhere) {
            // Most bundles have no such folder.
            let _ = fs::remove_dir_all(bundle.join(RELOCATIONS_FOLDER));
        }
    }
    let is_kept = job.output.is_none() && !shrunk.report.is_gain();
    Ok(Outcome { written, report: if is_kept { shrunk.report.of_kept_input() } else { shrunk.report } })
}

/// The files of a job, written but not yet in place.
#[derive(Default)]
struct Outputs<'a> {
    /// The image comes last.
    staged: Vec<Staged<'a>>,
    /// Declared after `staged`, so that it is dropped after the files in its folders.
    folders: NewFolders,
    paths: Vec<String>,
}

impl<'a> Outputs<'a> {
    fn stage(input: &'a Input, output: &Path, image: &[u8], dwarf: Option<(&'a Dwarf, Vec<u8>)>) -> Result<Self> {
        let mut outputs = Self::default();
        let Self { staged, folders, paths } = &mut outputs;
        staged.push(Staged::bytes(output, Like::Input(input), image)?);
        paths.push(output.display().to_string());
        if let Some((dwarf, bytes)) = dwarf {
            let in_place = output == input.path() || is_same_file(output, input.path());
            let target =
                if in_place { dwarf.input.path().to_owned() } else { dwarf.stage_bundle(output, folders, staged)? };
            // Under its other name, the old image would be left with no dSYM.
            let old_image_stays = !in_place || input.metadata().nlink() > 1;
            if old_image_stays && is_same_file(&target, dwarf.input.path()) {
                let advice = "the old image stays under another name, and needs it; give -o with a new name";
                bail!(Refused, "{} cannot be replaced: {advice}", target.display());
            }
            staged.push(Staged::bytes(&target, Like::Input(&dwarf.input), &bytes)?);
            paths.push(target.display().to_string());
        }
        staged.rotate_left(1);
        Ok(outputs)
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// Whether the symbol table names the objects that `dsymutil` would read.
pub fn has_debug_map(data: &[u8]) -> Result<bool> {
    Ok(Symbols::parse(&arm64_slice(data)?.1)?.iter().any(|symbol| symbol.kind == N_OSO))
}

pub fn dsym_beside(path: &Path) -> PathBuf {
    path.with_added_extension("dSYM")
}

/// Every address changes, so debugging information that is left behind would be silently wrong.
fn refuse_stranding(path: &Path, image: &Image<'_>) -> Result<()> {
    let advice = "give --dsym to rewrite it, or --no-dsym if it is not wanted";
    for name in [std::path::absolute(path)?, path.canonicalize()?] {
        let of_bundles = name.ancestors().skip(1).take(BUNDLE_DEPTH).map(dsym_beside);
        let mut others = of_bundles.chain([name.with_added_extension("dwarf")]);
        let own = Some(dsym_beside(&name)).filter(|dsym| dsym.exists());
        if let Some(dsym) = own.or_else(|| others.find(|dsym| dsym.exists() && Dwarf::find(dsym, image).is_ok())) {
            bail!(Refused, "{} would no longer match; {advice}", dsym.display());
        }
    }
    if has_debug_map(image.data)? {
        bail!(Refused, "it has a debug map, from which no dSYM can be made afterwards; run dsymutil and {advice}");
    }
    Ok(())
}

/// The DWARF file that belongs to an image.
struct Dwarf {
    input: Input,
    slice: usize,
    bundle: Option<PathBuf>,
}

impl Dwarf {
    fn find(path: &Path, image: &Image<'_>) -> Result<Self> {
        let bundle = path.is_dir().then(|| path.to_owned());
        let mut files = vec![path.to_owned()];
        if bundle.is_some() {
            let folder = path.join(DWARF_FOLDER);
            let entries = fs::read_dir(&folder).in_file(&folder)?;
            files = entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>().in_file(&folder)?;
            files.sort();
        }
        for file in files {
            let input = Input::open(&file)?;
            if bundle.is_some() && !fat::is_macho(&input) {
                continue;
            }
            let matches = |slice: &fat::Slice| {
                Image::parse(slice.data).is_ok_and(|dsym| dsym.uuid().is_some() && dsym.uuid() == image.uuid())
            };
            if let Some(slice) = fat::slices(&input).in_file(&file)?.iter().position(matches) {
                return Ok(Self { input, slice, bundle });
            }
        }
        Err(error!(Mismatch, "it is not the dSYM of this image: the UUIDs differ")).in_file(path)
    }

    fn rewrite(&self, old: &Image<'_>, shrunk: &Shrunk) -> Result<Vec<u8>> {
        let dsym = Image::parse(fat::slices(&self.input)?[self.slice].data)?;
        let (_, new) = arm64_slice(&shrunk.bytes)?;
        with_slice(&self.input, self.slice, remap::rewrite_dsym(&dsym, old, &new, &shrunk.map, &shrunk.added_symbols)?)
    }

    /// Stages the rest of the bundle beside `output`, and gives the path for the DWARF file.
    fn stage_bundle(&self, output: &Path, folders: &mut NewFolders, staged: &mut Vec<Staged>) -> Result<PathBuf> {
        let new = dsym_beside(output);
        if self.bundle.as_ref().is_some_and(|old| is_same_file(old, &new)) {
            bail!(Refused, "{} is the input's dSYM, so the output's cannot go there", new.display());
        }
        folders.create(&new.join(DWARF_FOLDER))?;
        if let Some(old) = &self.bundle {
            let is_copied = |path: &Path| ![DWARF_FOLDER, RELOCATIONS_FOLDER].iter().any(|name| path == old.join(name));
            for entry in WalkDir::new(old).min_depth(1).into_iter().filter_entry(|entry| is_copied(entry.path())) {
                let entry = entry.map_err(std::io::Error::from).in_file(old)?;
                let target = new.join(entry.path().strip_prefix(old).unwrap_or(entry.path()));
                if entry.file_type().is_dir() {
                    folders.create(&target)?;
                } else {
                    staged.push(Staged::bytes(&target, Like::Data, &Input::open(entry.path())?)?);
                }
            }
        }
        Ok(new.join(DWARF_FOLDER).join(output.file_name().unwrap_or_default()))
    }
}

/// Folders made for a new bundle. Those that stay empty are taken away again.
#[derive(Default)]
struct NewFolders(Vec<PathBuf>);

impl NewFolders {
    fn create(&mut self, folder: &Path) -> Result<()> {
        let missing = folder.ancestors().take_while(|folder| !folder.as_os_str().is_empty() && !folder.exists());
        let missing: Vec<_> = missing.map(Path::to_owned).collect();
        self.0.extend(missing.into_iter().rev());
        fs::create_dir_all(folder).in_file(folder)
    }
}

impl Drop for NewFolders {
    fn drop(&mut self) {
        for folder in self.0.iter().rev() {
            // It fails exactly where the folder is in use.
            let _ = fs::remove_dir(folder);
        }
    }
}
