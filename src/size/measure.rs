//! Measures an image, or each file of a folder or an archive, using any dSYM, map or sidecar for names.

use std::path::{Path, PathBuf};

use super::advice::{Traits, advise};
use super::compare::Comparison;
use super::download::Curve;
use super::dsyms::Dsyms;
use super::image::{self, Evidence, main_slice};
use super::model::{File, Size, Sizes, UNEXPLAINED};
use super::savings::{Outcomes, Savings, trials};
use super::sentence::Sentence;
use super::snapshot::Snapshot;
use crate::addr::Addr;
use crate::error::{Context, ErrorKind, Result, bail};
use crate::preserve::{Preserved, Source};
use crate::read::Symbols;
use crate::read::input::Input;
use crate::read::link_map::LinkMap;
use crate::release::{Contents, Sources, holds_images, map_files, open_macho};
use crate::shrink::{Dwarf, deflated_size};

const OTHER_FILES: &str = "[other files]";
const ZIP_HEADERS: &str = "[zip headers]";

/// How to measure.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The image's link map or sidecar, or a folder of sidecars. It shows which library each symbol came
    /// from, and `savings` shrinks with it.
    pub source: Option<Source>,
    /// The image's dSYM, or a folder of them. By default, dSYMs are looked for where builds put them.
    pub dsym: Option<PathBuf>,
    /// Leave out the download size, which takes most of the time.
    pub no_download: bool,
    /// Also run `shrink` and stripping in memory, and look for what only the build can save.
    pub savings: bool,
}

/// The results for one file. Only an image that was measured with [`Options::savings`] has `savings`.
struct Measured {
    file: File,
    notes: Vec<Sentence>,
    savings: Option<(Outcomes, Traits)>,
}

struct Job<'a> {
    options: &'a Options,
    sources: Sources,
    dsyms: Option<Dsyms>,
}

/// Finds where the bytes of an image, a folder, a bundle, a wheel or an `.ipa` are. Nothing is written.
pub fn measure(path: &Path, options: &Options) -> Result<Sizes> {
    let job = Job::new(path, options)?;
    let sizes = job.run(path)?;
    job.dsyms.iter().try_for_each(Dsyms::require_used)?;
    Ok(sizes)
}

/// Measures `path`, and compares it with another build, whose dSYMs and sidecars may be in the same folders.
pub fn compare(path: &Path, baseline: &Path, options: &Options) -> Result<(Sizes, Comparison)> {
    let sizes = measure(path, options)?;
    // A map of only one side would name its bytes differently, which would look like a change.
    let is_of_one_side = Sources::new(options.source.clone())?.is_of_one_image();
    let source = options.source.clone().filter(|_| !is_of_one_side);
    let alike = Options { source, savings: false, ..options.clone() };
    let before = Snapshot::complete(&Job::new(baseline, &alike)?.run(baseline)?);
    let unmapped = is_of_one_side.then(|| measure(path, &alike)).transpose()?;
    let comparison = Comparison::new(unmapped.as_ref().unwrap_or(&sizes), &before, &baseline.to_string_lossy());
    Ok((sizes, comparison))
}

/// Measures an image that is open already, for the page of its rewrites. `saved` gives the bytes that the
/// rewrites remove at each address.
pub(crate) fn measure_input(
    input: &Input,
    options: &Options,
    saved: impl Iterator<Item = (Addr, i64)>,
) -> Result<Sizes> {
    let job = Job::new(input.path(), options)?;
    let mut measured = job.image(&file_name(input.path()), input, None).in_file(input.path())?;
    measured.file.credit(saved);
    Ok(job.gather(input.path(), vec![measured]))
}

impl<'a> Job<'a> {
    fn new(path: &Path, options: &'a Options) -> Result<Self> {
        let sources = Sources::new(options.source.clone())?;
        if holds_images(path) && sources.is_of_one_image() {
            bail!(Refused, "a map or a sidecar describes one image; --relocs also takes a folder of sidecars");
        }
        Ok(Self { options, sources, dsyms: options.dsym.as_deref().map(Dsyms::open).transpose()? })
    }

    fn run(&self, path: &Path) -> Result<Sizes> {
        if !holds_images(path) {
            let input = open_macho(path)?;
            let measured = input.unless_changed(|| self.image(&file_name(path), &input, None))?;
            return Ok(self.gather(path, vec![measured]));
        }
        let mut files = map_files(path, |name, contents| self.file(&name.to_string_lossy(), contents))?;
        if files.is_empty() {
            bail!(Refused, "{}: holds no file", path.display());
        }
        if !path.is_dir() && !self.options.no_download {
            let members: u64 = files.iter().map(|measured| measured.file.size().download).sum();
            let size = Size { installed: 0, download: path.metadata().in_file(path)?.len().saturating_sub(members) };
            files.push(File::whole(ZIP_HEADERS, ZIP_HEADERS, ZIP_HEADERS, size).into());
        }
        Ok(self.gather(path, files))
    }

    fn file(&self, name: &str, contents: Contents) -> Result<Measured> {
        let size = || {
            let deflated = || contents.input.as_deref().map_or(0, deflated_size);
            let download = if self.options.no_download { 0 } else { contents.packed.unwrap_or_else(deflated) };
            Size { installed: contents.size, download }
        };
        let Some(input) = contents.image() else {
            let extension = Path::new(name).extension().map(|extension| extension.to_string_lossy().to_lowercase());
            let group = extension.map_or(OTHER_FILES.into(), |extension| format!("[.{extension} files]"));
            return Ok(File::whole(name, OTHER_FILES, &group, size()).into());
        };
        match self.image(name, input, contents.packed) {
            // One image that cannot be read should not hide the sizes of all the others.
            Err(error) if matches!(error.kind(), ErrorKind::Malformed | ErrorKind::Refused) => {
                let note = Sentence::default().quote(name).words(" is not looked into: ").quote(error.to_string());
                Ok(Measured { notes: vec![note], ..File::whole(name, UNEXPLAINED, UNEXPLAINED, size()).into() })
            }
            outcome => outcome.in_file(input.path()),
        }
    }

    /// `packed` is the image's size in its archive.
    fn image(&self, name: &str, input: &Input, packed: Option<u64>) -> Result<Measured> {
        let ((_, image), source) = (main_slice(input)?, self.sources.of(input));
        let dsym = match self.dsyms.iter().find_map(|dsyms| dsyms.file_of(&image)) {
            Some(file) => Some(Dwarf::open(file, &image)?),
            None if Symbols::parse(&image)?.has_locals() => None,
            None => Dwarf::find(input.path(), &image)?.into_iter().next(),
        };
        let mut evidence = Evidence { dsym: dsym.as_ref().map(|dsym| dsym.image()).transpose()?, ..Default::default() };
        let map;
        match &source {
            Some(Source::Map(path)) => {
                map = Input::open(path)?;
                evidence.map = Some(LinkMap::parse(&map).in_file(path)?);
            }
            Some(sidecar) => evidence.preserved = Some(Preserved::load(&image, sidecar)?),
            None => {}
        }
        let has_download = !self.options.no_download;
        let curve = || if has_download { Curve::measure(input, packed) } else { Curve::default() };
        let mut measured = Measured::from(image::measure(name, input, &evidence, curve)?);
        if self.options.savings {
            let mut outcomes = Outcomes::of(input, &mut measured.file, &self.sources, has_download)?;
            measured.notes.append(&mut outcomes.notes);
            measured.savings = Some((outcomes, Traits::of(input)?));
        }
        Ok(measured)
    }

    fn gather(&self, path: &Path, measured: Vec<Measured>) -> Sizes {
        let (holds_files, has_download) = (holds_images(path), !self.options.no_download);
        let mut sizes = Sizes { title: file_name(path), holds_files, has_download, ..Sizes::default() };
        let (mut outcomes, mut traits) = (Vec::new(), Vec::new());
        for Measured { file, notes, savings } in measured {
            if let Some((tried, found)) = savings {
                outcomes.push(tried);
                traits.push((sizes.files.len(), found));
            }
            sizes.files.push(file);
            sizes.notes.extend(notes);
        }
        if self.options.savings {
            let trials = trials(&mut sizes, &outcomes, path, self.options.source.as_ref());
            let images: Vec<_> = traits.iter().map(|(index, traits)| (&sizes.files[*index], traits)).collect();
            sizes.savings = Some(Savings { trials, advice: advise(&images) });
        }
        sizes
    }
}

impl From<File> for Measured {
    fn from(file: File) -> Self {
        Self { file, notes: Vec::new(), savings: None }
    }
}

/// A file's name without its folder, so that a report does not tell where it was made.
pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}
