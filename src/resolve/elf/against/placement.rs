//! Matches the rows of the map to the input sections.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use goblin::elf32::section_header::SHF_COMPRESSED;

use super::map::{InputRow, Map};
use super::merged::is_mergeable;
use crate::error::{Result, bail};
use crate::resolve::InputFile;
use crate::resolve::elf::inputs::Unit;
use crate::resolve::elf::program::Program;

/// An input's path as the user gave it, and a member's name.
type Source<'a> = (&'a Path, Option<&'a [u8]>);

/// The rows that are still unclaimed, by source and section name.
pub(super) struct Rows<'a> {
    unclaimed: HashMap<(Source<'a>, &'a [u8]), VecDeque<&'a InputRow<'a>>>,
    sources: HashSet<Source<'a>>,
}

/// Finds the input that a path in the map stands for. The map spells paths as the linker was given them,
/// perhaps from another folder or machine. The match is the same file, or else the only input with that
/// file name.
struct Inputs<'a> {
    by_identity: HashMap<PathBuf, &'a Path>,
    by_name: HashMap<&'a OsStr, Option<&'a Path>>,
}

impl<'a> Inputs<'a> {
    fn new(files: &[InputFile<'a>], spelled: impl Iterator<Item = &'a [u8]>) -> Self {
        let by_identity: HashMap<_, _> =
            files.iter().filter_map(|file| Some((file.path.canonicalize().ok()?, file.path))).collect();
        let exact: HashSet<_> =
            spelled.filter_map(|path| by_identity.get(&as_path(path).canonicalize().ok()?)).collect();
        let mut by_name = HashMap::default();
        for &path in by_identity.values().filter(|path| !exact.contains(path)) {
            by_name.entry(path.file_name().unwrap_or_default()).and_modify(|only| *only = None).or_insert(Some(path));
        }
        Self { by_identity, by_name }
    }

    fn find(&self, path: &[u8]) -> Option<&'a Path> {
        let same = as_path(path).canonicalize().ok().and_then(|identity| self.by_identity.get(&identity).copied());
        same.or_else(|| *self.by_name.get(as_path(path).file_name()?)?)
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// `path(member)` as its two parts.
fn split_member(file: &[u8]) -> (&[u8], Option<&[u8]>) {
    let split = file.strip_suffix(b")").and_then(|rest| Some(rest.split_at(memchr::memrchr(b'(', rest)?)));
    split.map_or((file, None), |(path, member)| (path, Some(&member[1..])))
}

impl<'a> Rows<'a> {
    pub fn new(map: &'a Map<'a>, files: &[InputFile<'a>]) -> Self {
        let rows = || map.inputs.iter().filter_map(|row| Some((split_member(row.file?), row)));
        let spelled: HashSet<_> = rows().map(|((path, _), _)| path).collect();
        let inputs = Inputs::new(files, spelled.iter().copied());
        let paths: HashMap<_, _> = spelled.into_iter().filter_map(|path| Some((path, inputs.find(path)?))).collect();
        let mut unclaimed: HashMap<_, VecDeque<_>> = HashMap::default();
        for ((path, member), row) in rows() {
            if let Some(&path) = paths.get(path) {
                unclaimed.entry(((path, member), row.section.name)).or_default().push_back(row);
            }
        }
        Self { sources: unclaimed.keys().map(|key| key.0).collect(), unclaimed }
    }

    pub fn mention(&self, unit: &Unit<'a>) -> bool {
        self.sources.contains(&(unit.path, unit.member))
    }

    /// Gives each section its row, and makes live those that are in the image.
    pub fn claim(mut self, program: &mut Program<'a>) -> Result<Vec<Option<&'a InputRow<'a>>>> {
        let mut placed = Vec::with_capacity(program.sections.len());
        for section in &mut program.sections {
            let unit = &program.objects[section.object].unit;
            let fits = |row: &&InputRow| row.section.size == section.size() || section.has(SHF_COMPRESSED);
            let rows = self.unclaimed.get_mut(&((unit.path, unit.member), section.name));
            let row = rows.and_then(|rows| rows.remove(rows.iter().position(fits)?));
            section.live = row.is_some() || is_mergeable(section);
            placed.push(row);
        }
        // These rows stand for no whole section of their object.
        let is_section = |name: &[u8]| name != b"COMMON" && !name.starts_with(b".eh_frame");
        let left = self.unclaimed.values().flatten().filter(|row| is_section(row.section.name));
        if let Some(row) = left.min_by_key(|row| (row.output, row.section.addr, row.section.name, row.file)) {
            let (file, name) = (String::from_utf8_lossy(row.file.unwrap_or_default()), row.section.name.escape_ascii());
            bail!(Mismatch, "{file} no longer has the {name} of {} bytes that was linked", row.section.size);
        }
        Ok(placed)
    }
}
