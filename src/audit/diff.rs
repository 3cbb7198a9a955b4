//! The listing of how two images of one link differ, whoever rewrote it.

use std::ops::Range;

use super::builder::{Builder, Item, code_size};
use super::listing::{Class, Listing, Verdict, Word, name_of};
use super::names::{Naming, Table};
use super::sequence::classify;
use super::shrunk::{DELETE, FOLD, OUTLINE};
use super::{open, size_options};
use crate::addr::Addr;
use crate::arm64::NOP;
use crate::certificate::Certificate;
use crate::error::{Context, Result};
use crate::plan::Kind;
use crate::preserve::{Preserved, Source};
use crate::read::input::Input;
use crate::read::runtime::Fixups;
use crate::read::{Image, Names, Section, fat};
use crate::size::file_name;
use crate::verify::{self, Moved, Region, SliceReport};

/// What tells the classes of entries apart.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// A rewritten sequence, with the verifier's cause if it is not proved.
    Sequence { kind: Kind, verdict: Verdict, cause: Option<u8> },
    /// What a pass of `shrink` did to a function.
    Pass { name: &'static str, verdict: Verdict },
}

/// Explains how `after` differs from `before`. Either may be fat.
///
/// `source` is the map or the sidecar of `before`. It names the objects, and the pointers that shrinking must
/// have moved.
pub fn diff<'a>(before: &'a Input, after: &Input, source: Option<&Source>) -> Result<Listing<'a>> {
    diff_with(before, after, source, None)
}

/// As [`diff`]. If `after` was shrunk, `certificate` says where everything went.
pub fn diff_with<'a>(
    before: &'a Input,
    after: &Input,
    source: Option<&Source>,
    certificate: Option<&Certificate>,
) -> Result<Listing<'a>> {
    let (old, skipped) = open(before).in_file(before.path())?;
    let (new, _) = open(after).in_file(after.path())?;
    let list = || -> Result<_> {
        let check = || -> Result<_> {
            let preserved = old.as_ref().zip(source).map(|(old, source)| Preserved::load(old, source)).transpose()?;
            Ok((
                verify::files_with(before, after, verify::Evidence { preserved: preserved.as_ref(), certificate })?,
                preserved,
            ))
        };
        let tables = |old| Ok((Builder::new(old, Table::new(old, None, Naming::Exact)?)?, Fixups::parse(old)?));
        let (checked, tables): (_, Result<_>) = rayon::join(check, || old.as_ref().map(tables).transpose());
        let (report, preserved) = checked?;
        let mut listing = match (&old, &new, tables?) {
            (Some(old), Some(new), Some((mut builder, fixups))) => {
                preserved.iter().for_each(|preserved| builder.add_owners(preserved));
                compare(&mut builder, old, new, &report)?;
                builder.finish(old, &fixups)
            }
            _ => Listing::default(),
        };
        for slice in &report.slices {
            listing.unexplained.extend(slice.faults.iter().map(|fault| format!("{}: {}", slice.arch, fault.message)));
            listing.notes.extend(slice.notes.iter().map(ToString::to_string));
        }
        listing.same_code = Some(code_of(before)? == code_of(after)?);
        Ok(listing)
    };
    let mut listing = list().in_file(before.path())?;
    listing.notes.extend(skipped);
    listing.title = format!("{} and {}", file_name(before.path()), file_name(after.path()));
    listing.measurable = old.map(|_| (before, size_options(source, None)));
    Ok(listing)
}

fn code_sections<'i, 'a>(image: &'i Image<'a>) -> impl Iterator<Item = &'i Section<'a>> {
    image.sections.iter().filter(|section| section.is_code())
}

/// The code sections of every slice. A slice that is not a 64-bit image counts whole.
fn code_of(data: &[u8]) -> Result<Vec<(Addr, &[u8])>> {
    let sections = |data| match Image::parse(data) {
        Ok(image) => code_sections(&image).map(|section| (section.addr, section.data)).collect(),
        Err(_) => vec![(Addr(0), data)],
    };
    Ok(fat::slices(data)?.into_iter().flat_map(|slice| sections(slice.data)).collect())
}

fn compare(builder: &mut Builder<'_, Key>, old: &Image<'_>, new: &Image<'_>, report: &verify::Report) -> Result<()> {
    let has_changes = |slice: &&SliceReport| !slice.regions.is_empty() || !slice.functions.is_empty();
    let place = |section: &Section<'_>| (section.addr, section.data.len());
    let in_place = code_sections(old).map(place).eq(code_sections(new).map(place));
    // The verifier stops early if the files differ in more than code, as they do after `strip`. It is then
    // given the old file with the new code in it.
    let must_retry = in_place && !report.slices.iter().any(|slice| has_changes(&slice));
    let retried = must_retry.then(|| verify::files(old.data, &with_code_of(old, new))).transpose()?;
    builder.listing.code.after = code_size(new);
    if let Some(slice) = retried.as_ref().unwrap_or(report).slices.iter().find(has_changes) {
        add_changes(builder, old, slice)?;
    }
    Ok(())
}

fn add_changes(builder: &mut Builder<'_, Key>, old: &Image<'_>, slice: &SliceReport) -> Result<()> {
    let mut regions = &slice.regions[..];
    // Names are read only if some region is not proved, since only its explanation needs them.
    let names =
        regions.iter().any(|region| region.verdict().reason().is_some()).then(|| Names::new(old)).transpose()?;
    // The verifier stops at the first fault in a shrunk image, so then no move counts as proved.
    let verdict = if slice.faults.is_empty() { Verdict::Proved } else { Verdict::Unexplained };
    for function in &slice.functions {
        let earlier;
        (earlier, regions) = regions.split_at(regions.partition_point(|region| region.addr() < function.before.start));
        earlier.iter().for_each(|region| add_region(builder, old, names.as_ref(), region));
        let own = regions.iter().take_while(|region| region.addr() < function.before.end);
        for (kind, item) in losses(function, own.map(removed_by).sum()) {
            builder.add(Key::Pass { name: kind, verdict }, || Class::new(kind, verdict), item, []);
        }
    }
    regions.iter().for_each(|region| add_region(builder, old, names.as_ref(), region));
    if !slice.functions.is_empty() {
        let listing = &mut builder.listing;
        let rest = 4 * listing.totals().total.removed - listing.code.saved();
        listing.notes.push(format!("outlined bodies and padding change the code by {rest:+} bytes"));
    }
    Ok(())
}

/// An entry for each pass that took instructions from a shrunk function. `listed` is how many of them the
/// entries of its rewritten sequences account for already.
fn losses(function: &Moved, listed: i32) -> impl Iterator<Item = (&'static str, Item)> {
    let words = |range: &Range<Addr>| ((range.end - range.start) / 4) as i32;
    let unlisted = words(&function.before) - function.after.as_ref().map_or(0, words) - listed;
    let deleted = if function.outlined.is_empty() { unlisted } else { function.deleted as i32 - listed };
    let parts = match function.folded_into {
        Some(_) => [(FOLD, unlisted), (DELETE, 0)],
        None => [(DELETE, deleted), (OUTLINE, unlisted - deleted)],
    };
    let (addr, target) = (function.before.start, function.folded_into.map(|survivor| (survivor, None)));
    let parts = parts.into_iter().filter(|&(kind, removed)| kind == FOLD || removed != 0);
    parts.map(move |(kind, removed)| (kind, Item { addr, target, removed, detail: None }))
}

fn removed_by(region: &Region) -> i32 {
    region.words.iter().map(|word| i32::from(word.after == NOP) - i32::from(word.before == NOP)).sum()
}

/// The old file with the new one's code.
fn with_code_of(old: &Image<'_>, new: &Image<'_>) -> Vec<u8> {
    let mut data = old.data.to_vec();
    for (old, new) in code_sections(old).zip(code_sections(new)).filter(|(old, _)| !old.data.is_empty()) {
        data[old.offset..][..new.data.len()].copy_from_slice(new.data);
    }
    data
}

fn judged(verdict: verify::Verdict) -> Verdict {
    match verdict {
        verify::Verdict::Proved => Verdict::Proved,
        verify::Verdict::Assumed(_) => Verdict::Assumed,
        verify::Verdict::Wrong(_) => Verdict::Unexplained,
    }
}

fn add_region(builder: &mut Builder<'_, Key>, old: &Image<'_>, names: Option<&Names<'_>>, region: &Region) {
    let words: Vec<_> =
        region.words.iter().map(|word| Word { addr: word.addr, before: word.before, after: word.after }).collect();
    let (verdict, reason) = (judged(region.verdict()), region.verdict().reason());
    let (kind, target) = classify(old, &words, region.words[0].target);
    let class = || Class { reason: reason.map(|reason| name_of(reason.cause)), ..Class::new(kind, verdict) };
    let detail = reason.zip(names).map(|(reason, names)| reason.explain(|addr| names.describe(addr)).into());
    let item = Item { addr: region.addr(), target, removed: removed_by(region), detail };
    builder.add(Key::Sequence { kind, verdict, cause: reason.map(|reason| reason.cause as u8) }, class, item, words);
}
