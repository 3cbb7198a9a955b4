//! Reads the images of folders and archives, for the commands that change nothing and so ignore seals.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use walkdir::WalkDir;

use super::archive::Members;
use super::file_kind::{is_archive, is_image, is_image_file};
use super::glob::{self, Glob};
use super::place::path_of;
use crate::error::{Context, Result, error, in_order};
use crate::read::fat;
use crate::read::input::Input;

/// Whether `path` is a folder, a bundle, a wheel or an `.ipa`, and not one image.
pub fn holds_images(path: &Path) -> bool {
    path.is_dir() || is_archive(path)
}

/// Calls `visit` with each arm64 image in a folder or an archive, and its name there, in order of name.
pub fn for_each_image(root: &Path, skip: &[Glob], mut visit: impl FnMut(&Path, &Input) -> Result<()>) -> Result<()> {
    side_by_side(&[Some(root)], Path::new(""), skip, &mut |name, images| {
        images.into_iter().flatten().try_for_each(|image| visit(name, &image))
    })
}

/// As [`for_each_image`], with the two images that have the same name under `before` and `after`. `visit`
/// gets an error for a name that only one of them has.
///
/// A folder may be compared with an archive of the same files.
pub fn for_each_pair(
    before: &Path,
    after: &Path,
    skip: &[Glob],
    mut visit: impl FnMut(&Path, Result<(&Input, &Input)>) -> Result<()>,
) -> Result<()> {
    side_by_side(&[Some(before), Some(after)], Path::new(""), skip, &mut |name, images| match &images[..] {
        [Some(old), Some(new)] => visit(name, Ok((old, new))),
        _ => {
            let lacking = if images[0].is_none() { before } else { after };
            visit(name, Err(error!(Mismatch, "{} has no image {}", lacking.display(), name.display())))
        }
    })
}

/// A file of a folder, or a member of an archive.
pub(crate) struct Contents {
    pub size: u64,
    /// A member's compressed size. `None` for a file of a folder.
    pub packed: Option<u64>,
    /// `None` for a member of an archive that is not an image.
    pub input: Option<Input>,
}

impl Contents {
    pub fn image(&self) -> Option<&Input> {
        self.input.as_ref().filter(|input| fat::is_macho(input) && is_image(input))
    }
}

/// What `work` makes of every file in a folder or an archive, in order of name. It runs on all threads.
pub(crate) fn map_files<T: Send>(root: &Path, work: impl Fn(&Path, Contents) -> Result<T> + Sync) -> Result<Vec<T>> {
    let archive = (!root.is_dir()).then(|| Input::open(root)).transpose()?;
    let side = Side::new(root, archive.as_ref())?;
    let mut names = side.names(&[])?;
    names.retain(|name| !name.as_os_str().as_bytes().ends_with(b"/"));
    names.sort();
    in_order(names.par_iter().with_max_len(1).map(|name| work(name, side.contents(name)?)))
}

type Visitor<'a> = dyn FnMut(&Path, Vec<Option<Input>>) -> Result<()> + 'a;

/// Visits each name that is an image under any of `roots`, with the image that each root has under that name.
/// A root is `None` for an archive that only the other side has.
fn side_by_side(roots: &[Option<&Path>], prefix: &Path, skip: &[Glob], visit: &mut Visitor<'_>) -> Result<()> {
    let open = |root: &Option<&Path>| root.filter(|root| !root.is_dir()).map(Input::open).transpose();
    let archives = roots.iter().map(open).collect::<Result<Vec<_>>>()?;
    let sides = roots
        .iter()
        .zip(&archives)
        .map(|(root, archive)| root.map(|root| Side::new(root, archive.as_ref())).transpose());
    let (sides, mut names) = (sides.collect::<Result<Vec<_>>>()?, BTreeSet::new());
    sides.iter().flatten().try_for_each(|side| side.names(skip).map(|own| names.extend(own)))?;
    for name in names {
        if is_archive(&name) && roots.iter().all(|root| root.is_some_and(Path::is_dir)) {
            let inner: Vec<_> =
                roots.iter().map(|&root| Some(root?.join(&name)).filter(|path| path.exists())).collect();
            side_by_side(&inner.iter().map(Option::as_deref).collect::<Vec<_>>(), &name, skip, visit)?;
            continue;
        }
        let images = sides
            .iter()
            .map(|side| side.as_ref().map_or(Ok(None), |side| side.image(&name)))
            .collect::<Result<Vec<_>>>()?;
        if images.iter().any(Option::is_some) {
            visit(&prefix.join(name), images)?;
        }
    }
    Ok(())
}

enum Side<'a> {
    Folder(&'a Path),
    Archive(&'a Input, Members<'a>),
}

impl<'a> Side<'a> {
    fn new(root: &'a Path, archive: Option<&'a Input>) -> Result<Self> {
        match archive {
            None => Ok(Self::Folder(root)),
            Some(input) if is_archive(root) => Ok(Self::Archive(input, Members::parse(input).in_file(root)?)),
            Some(_) => Err(error!(Refused, "is one file, and the other path holds several")).in_file(root),
        }
    }

    /// The names of all the files that are not skipped.
    fn names(&self, skip: &[Glob]) -> Result<Vec<PathBuf>> {
        match self {
            Self::Folder(root) => {
                let is_wanted = |entry: &walkdir::DirEntry| entry.depth() == 0 || !glob::matches(skip, entry.path());
                let entries = WalkDir::new(root).into_iter().filter_entry(is_wanted);
                let files = entries.filter(|entry| entry.as_ref().map_or(true, |entry| entry.file_type().is_file()));
                let name = |entry: walkdir::DirEntry| entry.path().strip_prefix(root).unwrap_or(entry.path()).into();
                files.map(|entry| entry.map(name).map_err(|problem| error!(Io, "{problem}"))).collect()
            }
            Self::Archive(input, members) => {
                let names = members.names().into_iter().map(path_of);
                Ok(names.filter(|name| glob::matched_in(skip, input.path(), name).is_none()).map(Into::into).collect())
            }
        }
    }

    /// `name` is one of [`Side::names`].
    fn contents(&self, name: &Path) -> Result<Contents> {
        match self {
            Self::Folder(root) => {
                let input = Input::open(&root.join(name))?;
                Ok(Contents { size: input.len() as u64, packed: None, input: Some(input) })
            }
            Self::Archive(input, members) => {
                let index = members.index_of(name.as_os_str().as_bytes()).expect("the archive listed this name");
                let (size, packed) = members.clone().size_and_packed_size(index).in_file(name).in_file(input.path())?;
                Ok(Contents { size, packed: Some(packed), input: self.image(name)? })
            }
        }
    }

    fn image(&self, name: &Path) -> Result<Option<Input>> {
        match self {
            Self::Folder(root) => {
                let path = root.join(name);
                (path.is_file() && is_image_file(&path)?).then(|| Input::open(&path)).transpose()
            }
            Self::Archive(input, members) => {
                let Some(index) = members.index_of(name.as_os_str().as_bytes()) else { return Ok(None) };
                let contents = members.clone().macho(index).in_file(name).in_file(input.path())?;
                Ok(contents.filter(|contents| is_image(contents)).map(|contents| input.member(name, contents)))
            }
        }
    }
}
