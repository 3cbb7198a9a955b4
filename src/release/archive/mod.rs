//! Wheels and `.ipa` files: zip archives whose images are optimised in memory.
//!
//! An image that is refused or damaged stays as it is, and the others go on. A fault in the
//! archive itself stops everything, since writing it again could hide that fault.

mod members;
mod record;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rayon::prelude::*;
use zip::write::PreparedZipFile;

use self::members::Members;
use self::record::{NewHash, Record};
use super::find::is_image;
use super::{Entry, Job, Progress, seal};
use crate::error::{Context, Error, Result, bail};
use crate::optimize::optimize;
use crate::read::fat;
use crate::read::input::Input;
use crate::write::{Like, Staged};

pub(super) fn is_archive(path: &Path) -> bool {
    has_extension(path, "whl") || has_extension(path, "ipa")
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

struct Archive<'a> {
    path: &'a Path,
    members: &'a Members<'a>,
    names: Vec<&'a [u8]>,
    /// The folders that hold a seal, each ending in a slash.
    sealed: BTreeSet<&'a [u8]>,
    /// A wheel's `RECORD`, and its index.
    record: Option<(usize, Record)>,
}

/// What became of one image.
struct Outcome {
    index: usize,
    entry: Entry,
    replacement: Option<PreparedZipFile>,
    hash: Option<NewHash>,
}

/// Optimises every image in an archive, and writes the archive if the job calls for it.
pub(super) fn optimize_members(input: &Input, job: &Job, progress: &(dyn Fn(Progress) + Sync)) -> Result<Vec<Entry>> {
    let members = Members::parse(input).in_file(input.path())?;
    let archive = Archive::new(input.path(), &members).in_file(input.path())?;
    let outcomes = input.unless_changed(archive.optimize(job, progress))?;

    let mut entries: Vec<_> = archive.sealed.iter().map(|folder| archive.sealed_entry(folder)).collect();
    let (mut replacements, mut hashes) = (BTreeMap::new(), Vec::new());
    for Outcome { index, entry, replacement, hash } in outcomes {
        entries.push(entry);
        replacements.extend(replacement.map(|replacement| (index, replacement)));
        hashes.extend(hash);
    }
    let Some(target) = job.target(input, !replacements.is_empty()) else { return Ok(entries) };
    let staged = if replacements.is_empty() {
        Staged::bytes(target, Like::Input(input), input)
    } else {
        Staged::with(target, Like::Input(input), |file| {
            if let Some((index, record)) = &archive.record {
                replacements.insert(*index, members.clone().replacement(*index, &record.with(hashes))?);
            }
            members.clone().write(replacements, file)
        })
    };
    staged?.commit()?;
    Ok(entries)
}

impl<'a> Archive<'a> {
    fn new(path: &'a Path, members: &'a Members<'a>) -> Result<Self> {
        let names = members.names();
        let sealed = names.iter().filter_map(|name| name.strip_suffix(seal::SEAL.as_bytes()));
        let sealed: BTreeSet<_> = sealed.filter(|folder| folder.ends_with(b"/")).collect();
        // What lies beside a sealed app, such as SwiftSupport, has to stay as Apple signed it too.
        if let Some(app) = sealed.iter().find(|folder| folder.starts_with(b"Payload/") && depth(folder) == 2) {
            return Err(seal::sealed_bundle()).context(|| text(&app[..app.len() - 1]));
        }
        let record = if has_extension(path, "whl") { Some(read_record(members, &names)?) } else { None };
        Ok(Self { path, members, names, sealed, record })
    }

    fn optimize(&self, job: &Job, progress: &(dyn Fn(Progress) + Sync)) -> Result<Vec<Outcome>> {
        let sniff = |index: usize| {
            let start = self.members.clone().first_bytes(index).context(|| text(self.names[index]));
            start.map(|start| fat::is_macho(&start).then_some(index)).transpose()
        };
        let unsealed = (0..self.names.len()).into_par_iter().filter(|&index| !self.is_sealed(self.names[index]));
        let binaries: Vec<usize> = first_error(unsealed.filter_map(sniff))?;
        progress(Progress::Found(binaries.len()));
        first_error(binaries.into_par_iter().with_max_len(1).filter_map(|index| {
            let outcome = self.optimize_member(index, job).context(|| text(self.names[index]));
            progress(Progress::Done);
            outcome.transpose()
        }))
    }

    fn optimize_member(&self, index: usize, job: &Job) -> Result<Option<Outcome>> {
        let (name, mut members) = (self.names[index], self.members.clone());
        let contents = members.contents(index)?;
        if !is_image(&contents) {
            return Ok(None);
        }
        let record = self.record.as_ref().map(|(_, record)| record);
        record.iter().try_for_each(|record| record.check(name, &contents))?;
        let optimized = match seal::refuse_sealing_image(&contents).and_then(|()| optimize(&contents, &job.options)) {
            Ok(optimized) => optimized,
            Err(error) => {
                return Ok(Some(Outcome {
                    index,
                    entry: self.failed(text(name), error),
                    replacement: None,
                    hash: None,
                }));
            }
        };
        let (mut replacement, mut hash) = (None, None);
        if !optimized.result.is_unchanged() && !job.dry_run {
            replacement = Some(members.replacement(index, &optimized.result)?);
            hash = record.map(|record| record.hash(name, &optimized.result)).transpose()?;
        }
        let entry = Entry { member: Some(text(name)), ..Entry::optimized(self.path, optimized) };
        Ok(Some(Outcome { index, entry, replacement, hash }))
    }

    fn is_sealed(&self, name: &[u8]) -> bool {
        memchr::memchr_iter(b'/', name).any(|slash| self.sealed.contains(&name[..=slash]))
    }

    fn sealed_entry(&self, folder: &[u8]) -> Entry {
        let bundle = seal::bundle_of(text(&folder[..folder.len() - 1]).as_ref());
        self.failed(bundle.display().to_string(), seal::sealed_bundle())
    }

    fn failed(&self, member: String, error: Error) -> Entry {
        let outcome = Err(error).context(|| &member).in_file(self.path);
        Entry { path: self.path.into(), member: Some(member), changed: false, outcome }
    }
}

fn read_record(members: &Members, names: &[&[u8]]) -> Result<(usize, Record)> {
    let find = |suffix: &'static [u8]| {
        (0..names.len()).filter(move |&index| names[index].ends_with(suffix) && depth(names[index]) == 1)
    };
    if let Some(index) = find(b".dist-info/RECORD.jws").chain(find(b".dist-info/RECORD.p7s")).next() {
        bail!(Refused, "{} signs the wheel, and any change would void that: run this step first", text(names[index]));
    }
    let [index] = find(b".dist-info/RECORD").collect::<Vec<_>>()[..] else {
        bail!(Malformed, "a wheel must have exactly one NAME.dist-info/RECORD");
    };
    let record = members.clone().contents(index).and_then(Record::parse).context(|| text(names[index]))?;
    Ok((index, record))
}

/// Collects values, or else the error that comes first in order, whichever thread met one first.
fn first_error<T: Send>(outcomes: impl ParallelIterator<Item = Result<T>>) -> Result<Vec<T>> {
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

fn depth(name: &[u8]) -> usize {
    memchr::memchr_iter(b'/', name).count()
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}
