//! What a step of a release does to each image, and what it is asked to work on.

use std::path::{Path, PathBuf};

use super::file_kind::is_archive;
use super::glob::Glob;
use super::place::Place;
use super::seal;
use super::summary::Entry;
use crate::error::{Context, Result, bail};
use crate::read::input::Input;
use crate::shrink::Change;

/// An event for a progress bar. The total grows as archives are opened.
#[derive(Clone, Copy, Debug)]
pub enum Progress {
    /// There are this many more files or members to do.
    Found(usize),
    /// One file or member is done.
    Done,
}

/// What a step requires of an archive's size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    MayGrow,
    NoLarger,
    /// No larger, and as small as it can be made in a tolerable time.
    Smallest,
}

/// What is done to each image.
pub(super) trait Step: Sync {
    type Report: Send;
    /// Whether a refused image is merely listed, and is no error, if the user did not name it.
    const DECLINES: bool;

    fn packing(&self) -> Packing;

    /// Works on a file, and writes the result.
    fn file(&self, input: &Input) -> Result<Entry<Self::Report>>;

    /// Works on a member of an archive, and writes nothing.
    fn member(&self, member: &Member<'_>) -> Result<Reworked<Self::Report>>;
}

/// An image in an archive.
pub(super) struct Member<'a> {
    /// Reads another member of the same archive by name, unless a seal covers it.
    pub read_sibling: &'a dyn Fn(&[u8]) -> Result<Vec<u8>>,
    pub place: Place,
    pub contents: &'a [u8],
}

/// What a step made of a [`Member`].
pub(super) struct Reworked<R> {
    pub report: R,
    pub installed: Change,
    /// The new image, or `None` if it stays as it is.
    pub image: Option<Vec<u8>>,
    /// The place and the new contents of the DWARF file that has to be replaced along with the image.
    pub dwarf: Option<(Place, Vec<u8>)>,
}

impl Member<'_> {
    /// Reads a file, or another member, that is about to be replaced. It fails if a seal covers `place`.
    pub fn read_writable(&self, place: &Place) -> Result<Vec<u8>> {
        match &place.member {
            Some(name) => (self.read_sibling)(name).context(|| place),
            None => seal::refuse_sealed_path(&place.file).and_then(|()| Ok(Input::open(&place.file)?.to_vec())),
        }
    }
}

/// The paths to work on, and where the results go.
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
        if describes_one_image && (!one_file || is_archive(&self.paths[0])) {
            let what = "--map, --exclude and a sidecar describe one image, not a folder, an archive or several files";
            bail!(Refused, "{what}; --relocs also takes a folder of sidecars");
        }
        Ok(())
    }
}
