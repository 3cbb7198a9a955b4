//! Opens the objects and archives that a map names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rayon::prelude::*;

use super::layout::MapLayout;
use crate::error::{Context, Error, Result, error, in_order};
use crate::read::input::Input;
use crate::read::link_inputs::{is_archive, members, slice_for};

/// The objects and archives that a map names, each opened once.
pub(crate) struct Files<'a> {
    inputs: Vec<Input>,
    /// Indexed by the map's file numbers. `None` for a file that is not an object.
    entries: Vec<Option<Entry<'a>>>,
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    input: usize,
    member: Option<&'a [u8]>,
}

/// Resolves a path from a map: against the working directory, or else against the map's folder.
pub(crate) fn beside_map(map: &Path, path: &Path) -> Option<PathBuf> {
    path.exists().then(|| path.into()).or_else(|| Some(map.parent()?.join(path)).filter(|path| path.exists()))
}

impl<'a> Files<'a> {
    /// Opens the map's objects. `locate` gives the file that a path in the map stands for. With `all_needed`, an object
    /// that `locate` does not find is an error.
    pub fn open(
        layout: &MapLayout<'a>,
        locate: impl Fn(&Path) -> Option<PathBuf> + Sync,
        all_needed: bool,
    ) -> Result<Self> {
        let find = |(file, &name): (usize, &&'a [u8])| {
            if !layout.is_object(file) {
                return Ok(None);
            }
            let found = readings(name).find_map(|(path, member)| Some((locate(path)?, member)));
            if found.is_none() && all_needed { Err(missing(name)) } else { Ok(found) }
        };
        let found = in_order(layout.map.files.par_iter().enumerate().map(find))?;
        let (mut paths, mut numbers) = (Vec::new(), HashMap::default());
        let entries = found.iter().map(|found| {
            let (path, member) = found.as_ref()?;
            let input = *numbers.entry(path.as_os_str()).or_insert_with(|| {
                paths.push(path);
                paths.len() - 1
            });
            Some(Entry { input, member: *member })
        });
        let entries = entries.collect();
        Ok(Self { inputs: in_order(paths.par_iter().map(|path| Input::open(path)))?, entries })
    }

    /// The file that holds one of the map's objects.
    pub fn path(&self, file: usize) -> Option<&Path> {
        Some(self.inputs[self.entries[file]?.input].path())
    }

    /// For each of the map's files, the objects that it may be: an archive can have several
    /// members of one name.
    pub fn candidates(&self, cpu_type: u32) -> Result<Vec<Vec<&[u8]>>> {
        let contents = in_order(self.inputs.par_iter().map(|input| contents(input, cpu_type).in_file(input.path())))?;
        let of_entry = |Entry { input, member }| {
            let (whole, members) = &contents[input];
            let Some(member) = member else { return Ok(vec![*whole]) };
            members.get(member).cloned().ok_or_else(|| {
                let (path, member) = (self.inputs[input].path().display(), member.escape_ascii());
                error!(Mismatch, "{path}: has no member {member}, which the map names: it has changed since the link")
            })
        };
        self.entries.iter().map(|entry| entry.map_or(Ok(Vec::new()), of_entry)).collect()
    }
}

type MembersByName<'a> = HashMap<&'a [u8], Vec<&'a [u8]>>;

/// The slice of a file that was linked, and its members if it is an archive.
fn contents(file: &[u8], cpu_type: u32) -> Result<(&[u8], MembersByName<'_>)> {
    let (data, mut by_name) = (slice_for(file, cpu_type)?, MembersByName::default());
    if is_archive(data) {
        members(data)?.into_iter().for_each(|member| by_name.entry(member.name).or_default().push(member.data));
    }
    Ok((data, by_name))
}

/// Every way to split a name into a path and an archive member. There can be several, since both may
/// contain brackets. The forms are `x.o`, `lib.a(x.o)`, `lib.a[2](x.o)`, `lib.a[arm64][2](x.o)` and
/// `x.o[arm64]`.
fn readings(name: &[u8]) -> impl Iterator<Item = (&Path, Option<&[u8]>)> {
    let opening = memchr::memchr_iter(b'(', name).filter(|_| name.ends_with(b")")).take(16);
    let splits = opening.map(|at| (&name[..at], Some(&name[at + 1..name.len() - 1])));
    splits.chain([(name, None)]).flat_map(|(path, member)| {
        let shorter =
            std::iter::successors(Some(path), |path| Some(&path[..memchr::memrchr(b'[', path.strip_suffix(b"]")?)?]));
        shorter.take(3).map(move |path| (Path::new(OsStr::from_bytes(path)), member))
    })
}

fn missing(name: &[u8]) -> Error {
    let name = String::from_utf8_lossy(name);
    let advice = if name.contains("lto") {
        "link with `-object_path_lto` to keep the result of link-time optimisation"
    } else if name.contains(".rcgu.o") || name.ends_with("symbols.o") {
        "build with `-C save-temps`, or rustc deletes its objects"
    } else {
        "a relative path is tried from the working directory and from the map's folder"
    };
    error!(Io, "{name}: the map names this object, but it is missing; {advice}")
}
