//! Wheels and `.ipa` files: zip archives whose images are worked on in memory.
//!
//! An image that is refused or damaged stays as it is, and work goes on with the others. A fault in the
//! archive itself stops everything, since writing it again could hide that fault.

mod members;
mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::Seek;
use std::path::Path;

use rayon::prelude::*;

pub(super) use self::members::Members;
use self::members::Replacement;
use self::record::{NewRow, Record};
use super::file_kind::{has_extension, is_image};
use super::place::{Place, path_of};
use super::step::{Member, Packing, Progress, Reworked, Step, Walk};
use super::summary::{ArchiveSize, Entry, Summary};
use super::{glob, seal};
use crate::error::{Context, Error, Refusal, Result, bail, error, in_order};
use crate::read::fat;
use crate::read::input::Input;
use crate::shrink::Change;
use crate::write::{Like, Staged, commit_all};

struct Archive<'a> {
    path: &'a Path,
    members: &'a Members<'a>,
    names: Vec<&'a [u8]>,
    /// The folders that hold a seal, each ending in a slash.
    sealed: BTreeSet<&'a [u8]>,
    /// A wheel's `RECORD`, and its index.
    record: Option<(usize, Record)>,
}

/// Everything that is to be written.
#[derive(Default)]
struct Changes {
    /// The new members, by index.
    replacements: BTreeMap<usize, Replacement>,
    rows: Vec<NewRow>,
    /// The dSYMs that lie outside the archive.
    files: Vec<(Place, Vec<u8>)>,
}

/// Applies `step` to every image in an archive, and writes the result unless this is a dry run.
pub(super) fn rework<S: Step>(input: &Input, walk: &Walk<'_>, step: &S) -> Result<Summary<S::Report>> {
    let path = input.path();
    let members = Members::parse(input).in_file(path)?;
    let archive = Archive::new(path, &members).in_file(path)?;
    let skipped_part = |name| glob::matched_in(walk.skip, path, path_of(name));
    let outcomes = input.unless_changed(|| archive.rework(|name| skipped_part(name).is_none(), walk, step))?;

    let sealed = archive.sealed.iter().filter(|folder| skipped_part(&folder[..folder.len() - 1]).is_none());
    let mut entries: Vec<_> = sealed.map(|folder| archive.sealed_entry(folder)).collect();
    let mut changes = Changes::default();
    for (entry, of_member) in outcomes {
        entries.push(entry);
        changes.replacements.extend(of_member.replacements);
        changes.rows.extend(of_member.rows);
        changes.files.extend(of_member.files);
    }
    let after = match archive.write(input, changes, walk, step.packing()) {
        // The new `RECORD` and headers can cost more than the images save.
        Err(error) if error.refusal() == Some(Refusal::Download) => {
            for entry in entries.iter_mut().filter(|entry| entry.changed) {
                let member = entry.member.take().unwrap_or_default();
                *entry = archive.failed(member, entry.installed.before as usize, would_grow("the archive"));
            }
            archive.write(input, Changes::default(), walk, Packing::MayGrow)?
        }
        size => size?,
    };
    let size = Change { before: input.len() as u64, after };
    let skipped: BTreeSet<_> = archive.names.iter().filter_map(|name| skipped_part(name)).collect();
    let skipped = skipped.into_iter().map(|part| path.join(part)).collect();
    Ok(Summary { entries, archives: vec![ArchiveSize { path: path.into(), size }], skipped, ..Summary::default() })
}

impl<'a> Archive<'a> {
    fn new(path: &'a Path, members: &'a Members<'a>) -> Result<Self> {
        let names = members.names();
        let sealed = names.iter().filter_map(|name| name.strip_suffix(seal::SEAL.as_bytes()));
        let sealed: BTreeSet<_> = sealed.filter(|folder| folder.ends_with(b"/")).collect();
        // The files beside a sealed app, such as SwiftSupport, must also stay as Apple signed them.
        if let Some(app) = sealed.iter().find(|folder| folder.starts_with(b"Payload/") && depth(folder) == 2) {
            return Err(seal::sealed_bundle()).context(|| text(&app[..app.len() - 1]));
        }
        let record = if has_extension(path, "whl") { Some(read_record(members, &names)?) } else { None };
        Ok(Self { path, members, names, sealed, record })
    }

    /// Reads a member that is about to be replaced. It fails if a seal covers the member.
    fn read_writable(&self, name: &[u8]) -> Result<Vec<u8>> {
        if self.is_sealed(name) {
            bail!(Refused(Sealed), "is inside a sealed bundle");
        }
        let contents = self.members.clone().contents(self.index_of(name)?)?;
        self.record.iter().try_for_each(|(_, record)| record.check(name, &contents))?;
        Ok(contents)
    }

    fn index_of(&self, name: &[u8]) -> Result<usize> {
        self.members.index_of(name).ok_or_else(|| error!(Mismatch, "has left the archive since it was listed"))
    }

    fn rework<S: Step>(
        &self,
        is_wanted: impl Fn(&'a [u8]) -> bool + Sync,
        walk: &Walk<'_>,
        step: &S,
    ) -> Result<Vec<(Entry<S::Report>, Changes)>> {
        let sniff = |index: usize| {
            let start = self.members.clone().first_bytes(index).context(|| text(self.names[index]));
            start.map(|start| fat::is_macho(&start).then_some(index)).transpose()
        };
        let is_open = |&index: &usize| !self.is_sealed(self.names[index]) && is_wanted(self.names[index]);
        let binaries: Vec<usize> = in_order((0..self.names.len()).into_par_iter().filter(is_open).filter_map(sniff))?;
        (walk.progress)(Progress::Found(binaries.len()));
        in_order(binaries.into_par_iter().with_max_len(1).filter_map(|index| {
            let outcome = self.rework_member(index, step).context(|| text(self.names[index]));
            (walk.progress)(Progress::Done);
            outcome.transpose()
        }))
    }

    fn rework_member<S: Step>(&self, index: usize, step: &S) -> Result<Option<(Entry<S::Report>, Changes)>> {
        let (name, contents) = (self.names[index], &self.members.clone().contents(index)?);
        if !is_image(contents) {
            return Ok(None);
        }
        self.record.iter().try_for_each(|(_, record)| record.check(name, contents))?;
        let read_sibling = &|name: &[u8]| self.read_writable(name);
        let member = Member { read_sibling, place: Place::member(self.path, name), contents };
        let mut changes = Changes::default();
        let reworked = seal::refuse_sealing_image(contents).and_then(|()| step.member(&member));
        let Reworked { report, installed, image, dwarf } = match reworked {
            Ok(reworked) => reworked,
            Err(error) => return Ok(Some((self.failed(text(name), contents.len(), error), changes))),
        };
        image.iter().try_for_each(|image| self.replace(index, image, step.packing(), &mut changes))?;
        match dwarf {
            Some((Place { member: Some(name), .. }, bytes)) => {
                self.replace(self.index_of(&name)?, &bytes, step.packing(), &mut changes)?
            }
            outside => changes.files.extend(outside),
        }
        let packed: Change = changes.replacements.values().map(|replacement| replacement.packed).sum();
        if packed.saved() < 0 && step.packing() != Packing::MayGrow {
            let error = would_grow(format_args!("compressed, it takes {} bytes more, so the archive", -packed.saved()));
            return Ok(Some((self.failed(text(name), contents.len(), error), Changes::default())));
        }
        let entry = Entry::new(self.path, contents.len(), Ok(report));
        Ok(Some((Entry { member: Some(text(name)), changed: image.is_some(), installed, ..entry }, changes)))
    }

    fn replace(&self, index: usize, contents: &[u8], packing: Packing, changes: &mut Changes) -> Result<()> {
        changes.replacements.insert(index, self.members.clone().replacement(index, contents, packing)?);
        changes
            .rows
            .extend(self.record.as_ref().map(|(_, record)| record.row(self.names[index], contents)).transpose()?);
        Ok(())
    }

    /// Writes the archive and the dSYMs outside it, or else none of them. Returns the archive's new size.
    fn write(&self, input: &Input, changes: Changes, walk: &Walk<'_>, packing: Packing) -> Result<u64> {
        let Changes { mut replacements, rows, files } = changes;
        let mut size = input.len() as u64;
        if replacements.is_empty() {
            let output = walk.output.filter(|_| !walk.dry_run);
            return output
                .iter()
                .try_for_each(|to| Staged::bytes(to, Like::Input(input), input)?.commit())
                .map(|()| size);
        }
        if let Some((index, record)) = &self.record {
            replacements.insert(*index, self.members.clone().replacement(*index, &record.with(rows), packing)?);
        }
        let fill = |file: &mut File| {
            self.members.clone().write(replacements, file)?;
            size = file.seek(std::io::SeekFrom::End(0))?;
            if packing == Packing::MayGrow || size <= input.len() as u64 {
                Ok(())
            } else {
                Err(would_grow("the archive"))
            }
        };
        if walk.dry_run {
            tempfile::tempfile().map_err(Error::from).and_then(|mut file| fill(&mut file)).in_file(self.path)?;
        } else {
            let dsyms = files.iter().map(|(place, bytes)| Staged::bytes(&place.file, Like::Data, bytes));
            let archive = Staged::with(walk.output.unwrap_or(self.path), Like::Input(input), fill);
            commit_all(dsyms.chain([archive]).collect::<Result<_>>()?)?;
        }
        Ok(size)
    }

    fn is_sealed(&self, name: &[u8]) -> bool {
        memchr::memchr_iter(b'/', name).any(|slash| self.sealed.contains(&name[..=slash]))
    }

    fn sealed_entry<R>(&self, folder: &[u8]) -> Entry<R> {
        let bundle = seal::bundle_of(text(&folder[..folder.len() - 1]).as_ref());
        self.failed(bundle.display().to_string(), 0, seal::sealed_bundle())
    }

    fn failed<R>(&self, member: String, size: usize, error: Error) -> Entry<R> {
        let outcome = Err(error).context(|| &member).in_file(self.path);
        Entry { member: Some(member), ..Entry::new(self.path, size, outcome) }
    }
}

fn would_grow(subject: impl Display) -> Error {
    error!(Refused(Download), "{subject} would grow; give --for disk if the installed size matters more")
}

fn read_record(members: &Members, names: &[&[u8]]) -> Result<(usize, Record)> {
    let find = |suffix: &'static [u8]| {
        (0..names.len()).filter(move |&index| names[index].ends_with(suffix) && depth(names[index]) == 1)
    };
    if let Some(index) = find(b".dist-info/RECORD.jws").chain(find(b".dist-info/RECORD.p7s")).next() {
        bail!(
            Refused(Sealed),
            "{} signs the wheel, and any change would void that: run this step first",
            text(names[index])
        );
    }
    let [index] = find(b".dist-info/RECORD").collect::<Vec<_>>()[..] else {
        bail!(Malformed, "a wheel must have exactly one NAME.dist-info/RECORD");
    };
    let record = members.clone().contents(index).and_then(Record::parse).context(|| text(names[index]))?;
    Ok((index, record))
}

fn depth(name: &[u8]) -> usize {
    memchr::memchr_iter(b'/', name).count()
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}
