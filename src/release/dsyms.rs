//! Pairs the images of a release with its dSYMs, by UUID.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use walkdir::WalkDir;

use super::archive::Members;
use super::file_kind::{is_archive, is_image_file};
use super::place::{Place, is_dwarf, path_of};
use crate::error::{Context, Result, bail};
use crate::read::input::Input;
use crate::read::{Image, fat};

#[derive(Default)]
pub(super) struct Dsyms {
    /// The DWARF file of each image that has one.
    by_image: HashMap<Place, Place>,
    /// The images of each DWARF file, including those that are sealed or skipped.
    images: HashMap<Place, Vec<Place>>,
}

impl Dsyms {
    /// Looks for images and dSYMs under `paths`, and for dSYMs alone under `more`. If several dSYMs match
    /// an image, the nearest is taken.
    ///
    /// A file that cannot be read is ignored here, and reported later when it is worked on.
    pub fn pair(paths: &[PathBuf], more: Option<&PathBuf>) -> Result<Self> {
        more.iter().try_for_each(|more| more.metadata().map(drop).in_file(more))?;
        let (files, others) = (files_under(paths), files_under(more));
        let is_named = |path: &Path| more.is_some_and(|more| more == path);
        let mut dwarfs = HashMap::<_, Vec<_>>::new();
        for (uuid, place) in uuids(files.iter().chain(&others), Kind::Dwarf, |path| is_dwarf(path) || is_named(path)) {
            dwarfs.entry(uuid).or_default().push(place);
        }
        let mut dsyms = Self::default();
        if dwarfs.is_empty() {
            return Ok(dsyms);
        }
        let holds_images = |path: &&PathBuf| is_archive(path) || is_image_file(path).unwrap_or(false);
        for (uuid, image) in uuids(files.iter().filter(holds_images), Kind::Image, |path| !is_dwarf(path)) {
            let in_reach = |dwarf: &&Place| dwarf.member.is_none() || dwarf.file == image.file;
            let nearness = |dwarf: &&Place| dwarf.path().iter().zip(&image.path()).take_while(|(a, b)| a == b).count();
            let nearest = dwarfs.get(&uuid).into_iter().flatten().filter(in_reach).max_by_key(nearness);
            if let Some(dwarf) = nearest.filter(|_| !dsyms.by_image.contains_key(&image)) {
                dsyms.images.entry(dwarf.clone()).or_default().push(image.clone());
                dsyms.by_image.insert(image, dwarf.clone());
            }
        }
        Ok(dsyms)
    }

    /// The DWARF file that is to be rewritten with an image.
    pub fn of(&self, image: &Place) -> Result<Option<&Place>> {
        let Some(dwarf) = self.by_image.get(image) else { return Ok(None) };
        if let Some(copy) = self.images[dwarf].iter().find(|&other| other != image) {
            let remedy = "shrink the image before it is copied, or give --no-dsym";
            bail!(Refused(DebugInfo), "it shares its dSYM with {copy}, and a dSYM fits one layout; {remedy}");
        }
        Ok(Some(dwarf))
    }
}

/// The DWARF files in a dSYM or a folder of them, or else `root` itself, each with its arm64 UUID.
pub(crate) fn dwarf_files(root: &Path) -> Vec<([u8; 16], PathBuf)> {
    let found = uuids(files_under([&root.to_owned()]).iter(), Kind::Dwarf, |path| is_dwarf(path) || path == root);
    found.into_iter().filter(|(_, place)| place.member.is_none()).map(|(uuid, place)| (uuid, place.file)).collect()
}

fn files_under<'a>(roots: impl IntoIterator<Item = &'a PathBuf>) -> Vec<PathBuf> {
    let entries = roots.into_iter().flat_map(|root| WalkDir::new(root).sort_by_file_name()).flatten();
    let files = entries.filter(|entry| entry.file_type().is_file() || entry.depth() == 0 && entry.path().is_file());
    files.map(|entry| entry.into_path()).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Image,
    Dwarf,
}

/// The arm64 UUID of each file and archive member of this `kind`. Only those with `wanted` names are read.
fn uuids<'a>(
    files: impl Iterator<Item = &'a PathBuf>,
    kind: Kind,
    wanted: impl Fn(&Path) -> bool,
) -> Vec<([u8; 16], Place)> {
    let mut found = Vec::new();
    for input in files.filter(|path| is_archive(path) || wanted(path)).flat_map(|path| Input::open(path)) {
        let path = input.path();
        if !is_archive(path) {
            found.extend(uuid_of(&input, kind).map(|uuid| (uuid, Place::file(path))));
        } else if let Ok(members) = Members::parse(&input) {
            for (index, name) in members.names().into_iter().enumerate().filter(|(_, name)| wanted(path_of(name))) {
                let uuid = members.clone().macho(index).ok().flatten().and_then(|contents| uuid_of(&contents, kind));
                found.extend(uuid.map(|uuid| (uuid, Place::member(path, name))));
            }
        }
    }
    found
}

fn uuid_of(file: &[u8], kind: Kind) -> Option<[u8; 16]> {
    let slices = fat::slices(file).ok()?.into_iter().filter(|slice| slice.cpu_type == CPU_TYPE_ARM64);
    let image = slices.flat_map(|slice| Image::parse(slice.data)).find(Image::is_arm64)?;
    image.uuid().filter(|_| image.is_linked() == (kind == Kind::Image))
}
