//! An image's dSYM on disk: finding it, having `dsymutil` make it, and staging its new files.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use walkdir::WalkDir;

use super::outputs::Outputs;
use super::places::Places;
use crate::emit::with_slice;
use crate::error::{Context, Result, bail, error};
use crate::read::input::Input;
use crate::read::{DebugMap, DebugObject, Image, fat};
use crate::remap::{self, AddressMap};
use crate::shrink::Shrunk;
use crate::shrink::slices::arm64_slice;
use crate::write::{Like, is_same_file};

const DWARF_FOLDER: &str = "Contents/Resources/DWARF";
const RELOCATIONS_FOLDER: &str = "Contents/Resources/Relocations/aarch64";

/// The DWARF file that belongs to an image.
pub struct Dwarf {
    pub input: Input,
    slice: usize,
    bundle: Option<PathBuf>,
    /// Whether the file belongs to this image alone, and so is replaced along with the image.
    pub is_own: bool,
}

impl Dwarf {
    /// Opens the DWARF file for `image`. `path` is a dSYM bundle, or that file itself.
    pub fn open(path: &Path, image: &Image<'_>) -> Result<Self> {
        let bundle = path.is_dir().then(|| path.to_owned());
        let mut files = vec![path.to_owned()];
        if bundle.is_some() {
            let folder = path.join(DWARF_FOLDER);
            let entries = fs::read_dir(&folder).in_file(&folder)?;
            files = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>().in_file(&folder)?;
            files.retain(|file| file.is_file());
            files.sort();
        }
        for file in files {
            let input = Input::open(&file)?;
            if bundle.is_some() && !fat::is_macho(&input) {
                continue;
            }
            if let Some(slice) = slice_of(&input, image).in_file(&file)? {
                return Ok(Self { input, slice, bundle, is_own: true });
            }
        }
        Err(error!(Mismatch, "it is not the dSYM of this image: the UUIDs differ")).in_file(path)
    }

    /// Finds the image's own dSYMs or, if it has none, a dSYM that belongs to a copy of the image.
    pub fn find(path: &Path, image: &Image<'_>) -> Result<Vec<Self>> {
        let mut candidates = Places::of(path)?.candidates();
        if path.is_symlink() {
            candidates.extend(Places::of(&path.canonicalize().in_file(path)?)?.candidates());
        }
        candidates.sort_by_key(|candidate| !candidate.is_own);
        let mut found: Vec<Self> = Vec::new();
        for candidate in candidates {
            if !candidate.is_own && !found.is_empty() {
                break;
            }
            match Self::open(&candidate.path, image) {
                Ok(dwarf) if found.iter().any(|other| other.real_path() == dwarf.real_path()) => {}
                Ok(dwarf) => found.push(Self { is_own: candidate.is_own, ..dwarf }),
                // The candidate belongs to another image, or is damaged.
                Err(_) => {}
            }
        }
        Ok(found)
    }

    /// The slice that describes the image.
    pub fn image(&self) -> Result<Image<'_>> {
        Image::parse(fat::slices(&self.input)?[self.slice].data)
    }

    /// The path of the bundle, or of the DWARF file if it is in none.
    pub fn path(&self) -> &Path {
        self.bundle.as_deref().unwrap_or(self.input.path())
    }

    /// Whether the bundle is a symbolic link to the dSYM of a copy of `image`, as cargo leaves it.
    pub fn is_link_to_a_copys(&self, image: &Input) -> bool {
        let uuid = |data: &[u8]| arm64_slice(data).ok().and_then(|(_, image)| image.uuid());
        let target = self.path().canonicalize().ok().filter(|_| self.path().is_symlink());
        let owner = target.map(|dsym| dsym.with_extension("")).filter(|owner| !is_same_file(owner, image.path()));
        owner.is_some_and(|owner| Input::open(&owner).is_ok_and(|other| uuid(&other) == uuid(image)))
    }

    fn real_path(&self) -> Option<PathBuf> {
        self.input.path().canonicalize().ok()
    }

    /// The bytes of this file, rewritten for the new image.
    pub fn rewrite(&self, old: &Image<'_>, shrunk: &Shrunk) -> Result<Vec<u8>> {
        self.input.unless_changed(|| rewrite_dwarf(&self.input, old, shrunk))
    }

    /// The object that the debug map of `image` names. `bytes` are this file as rewritten for `image`.
    pub fn debug_object(&self, bytes: &[u8], image: &Image<'_>) -> Result<Vec<u8>> {
        let dsym = Image::parse(fat::slices(bytes)?[self.slice].data)?;
        remap::debug_object(&dsym, image).in_file(self.input.path())
    }

    /// Stages `bytes` in this file's place.
    pub fn stage_in_place<'a>(&'a self, bytes: &[u8], map: &AddressMap, outputs: &mut Outputs<'a>) -> Result<()> {
        outputs.add_listed(self.input.path(), Like::Input(&self.input), bytes)?;
        if let Some(path) = self.relocation_map().filter(|path| path.is_file()) {
            outputs.add(&path, Like::Data, &remap::rewrite_relocation_map(&Input::open(&path)?, map))?;
        }
        Ok(())
    }

    /// Stages the bundle `new` for the image `output`, with `bytes` and every other file of this one.
    pub fn stage_copy<'a>(
        &'a self,
        new: &Path,
        output: &Path,
        bytes: &[u8],
        map: &AddressMap,
        outputs: &mut Outputs<'a>,
    ) -> Result<()> {
        let target = new.join(DWARF_FOLDER).join(output.file_name().unwrap_or_default());
        if is_same_file(self.path(), new) || self.real_path() == target.canonicalize().ok() {
            bail!(Refused(DebugInfo), "{} is the input's dSYM, so the output's cannot go there", new.display());
        }
        outputs.create_folder(&new.join(DWARF_FOLDER))?;
        if let Some(old) = &self.bundle {
            for entry in WalkDir::new(old).min_depth(1).follow_links(true) {
                let entry = entry.map_err(io::Error::from).in_file(old)?;
                let (path, copy) = (entry.path(), new.join(entry.path().strip_prefix(old).unwrap_or(entry.path())));
                if entry.file_type().is_dir() {
                    outputs.create_folder(&copy)?;
                } else if Some(path) == self.relocation_map().as_deref() {
                    outputs.add(&copy, Like::Data, &remap::rewrite_relocation_map(&Input::open(path)?, map))?;
                } else if path != self.input.path() && copy != target {
                    outputs.add(&copy, Like::Data, &Input::open(path)?)?;
                }
            }
        }
        outputs.add_listed(&target, Like::Input(&self.input), bytes)
    }

    fn relocation_map(&self) -> Option<PathBuf> {
        let name = self.input.path().file_name()?;
        Some(self.bundle.as_ref()?.join(RELOCATIONS_FOLDER).join(name).with_added_extension("yml"))
    }
}

/// The position of the slice of a DWARF file that has the UUID of `image`.
fn slice_of(file: &[u8], image: &Image<'_>) -> Result<Option<usize>> {
    let matches = |slice: &fat::Slice| {
        Image::parse(slice.data).is_ok_and(|dsym| dsym.uuid().is_some() && dsym.uuid() == image.uuid())
    };
    Ok(fat::slices(file)?.iter().position(matches))
}

/// What the DWARF file of `old` becomes for the new image.
pub fn rewrite_dwarf(file: &[u8], old: &Image<'_>, shrunk: &Shrunk) -> Result<Vec<u8>> {
    let index = slice_of(file, old)?.ok_or_else(|| error!(Mismatch, "it no longer has the image's UUID"))?;
    let (dsym, (_, new)) = (Image::parse(fat::slices(file)?[index].data)?, arm64_slice(&shrunk.bytes)?);
    with_slice(file, index, remap::rewrite_dsym(&dsym, old, &new, &shrunk.map, &shrunk.added_symbols)?)
}

/// Whether an image has a dSYM where builds keep them.
pub fn has_dsym(input: &Input) -> Result<bool> {
    Ok(!Dwarf::find(input.path(), &arm64_slice(input)?.1)?.is_empty())
}

/// Makes the dSYM of an image that has just been linked, if it has a debug map.
///
/// A compiler driver that was given sources has made the dSYM already, and deleted the objects.
pub fn make_dsym(dsymutil: &Path, input: &Input) -> Result<()> {
    let (path, (_, image)) = (input.path(), arm64_slice(input).in_file(input.path())?);
    let objects = DebugMap::objects(&image).in_file(path)?;
    let is_complete = objects.iter().all(|object| object.file().exists());
    if objects.is_empty() || !is_complete && !Dwarf::find(path, &image)?.is_empty() {
        return Ok(());
    }
    run_dsymutil(dsymutil, path, &objects, &Places::of(path)?.dsym())
}

/// Makes the bundle `dsym` for an image. `dsym` has to be absolute, so that it cannot be taken for a flag.
pub fn run_dsymutil(dsymutil: &Path, image: &Path, objects: &[DebugObject<'_>], dsym: &Path) -> Result<()> {
    // With none of the objects, dsymutil would succeed and leave the dSYM empty.
    if let Some(first) = objects.first().filter(|_| !objects.iter().any(|object| object.file().exists())) {
        let remedy = "give --dsym, or --no-dsym if debugging information is not wanted";
        let cause = error!(
            Refused(DebugInfo),
            "its debug map names no object that exists, such as {}; {remedy}",
            first.file().display()
        );
        return Err(cause).in_file(image);
    }
    let mut command = Command::new(dsymutil);
    let status = command.arg(std::path::absolute(image)?).arg("-o").arg(dsym).stdout(io::stderr()).status();
    let remedy = "give --dsymutil, or --no-dsym if debugging information is not wanted";
    let status = status.context(|| format!("cannot run {} to read the debug map; {remedy}", dsymutil.display()))?;
    if !status.success() {
        bail!(Refused(DebugInfo), "{} failed ({status}), so {} was not shrunk", dsymutil.display(), image.display());
    }
    Ok(())
}
