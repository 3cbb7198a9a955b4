//! The listing of how two images of one link differ, whoever rewrote it.

use super::builder::{Builder, Item, code_size};
use super::listing::{Class, Listing, Verdict, Word, name_of};
use super::names::Naming;
use super::sequence::classify;
use super::{file_name, open};
use crate::addr::Addr;
use crate::arm64::NOP;
use crate::error::{Context, Result};
use crate::plan::Kind;
use crate::read::input::Input;
use crate::read::runtime::Fixups;
use crate::read::{Image, Names, Section, fat};
use crate::verify::{self, Region};

/// A kind, a verdict and a cause.
type Key = (Result<Kind, &'static str>, Verdict, Option<u8>);

/// Explains how `after` differs from `before`. Either may be fat.
pub fn diff<'a>(before: &'a Input, after: &Input) -> Result<Listing<'a>> {
    let (old, skipped) = open(before).in_file(before.path())?;
    let (new, _) = open(after).in_file(after.path())?;
    let list = || -> Result<_> {
        let report = verify::files(before, after)?;
        let mut listing = match (&old, &new) {
            (Some(old), Some(new)) => compare(old, new, &report)?,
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
    listing.title = format!("{} and {}", file_name(before), file_name(after));
    Ok(listing)
}

fn code_sections<'i, 'a>(image: &'i Image<'a>) -> impl Iterator<Item = &'i Section<'a>> {
    image.sections.iter().filter(|section| section.is_code())
}

/// The code of every slice. One that is not a 64-bit image counts whole.
fn code_of(data: &[u8]) -> Result<Vec<(Addr, &[u8])>> {
    let sections = |data| match Image::parse(data) {
        Ok(image) => code_sections(&image).map(|section| (section.addr, section.data)).collect(),
        Err(_) => vec![(Addr(0), data)],
    };
    Ok(fat::slices(data)?.into_iter().flat_map(|slice| sections(slice.data)).collect())
}

fn compare<'a>(old: &Image<'a>, new: &Image<'_>, report: &verify::Report) -> Result<Listing<'a>> {
    let mut builder = Builder::new(old, Naming::Exact)?;
    builder.listing.code.after = code_size(new);
    let place = |section: &Section<'_>| (section.addr, section.data.len());
    if code_sections(old).map(place).eq(code_sections(new).map(place)) {
        // The verifier stops early at files that differ in more than code, as after `strip`.
        let found = report.slices.iter().any(|slice| !slice.regions.is_empty());
        let grafted = (!found).then(|| verify::files(old.data, &graft(old, new))).transpose()?;
        let names = Names::new(old)?;
        for region in grafted.as_ref().unwrap_or(report).slices.iter().flat_map(|slice| &slice.regions) {
            add_region(&mut builder, old, &names, region);
        }
    }
    Ok(builder.finish(old, &Fixups::parse(old)?))
}

/// The old file with the new one's code.
fn graft(old: &Image<'_>, new: &Image<'_>) -> Vec<u8> {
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

fn add_region(builder: &mut Builder<'_, Key>, old: &Image<'_>, names: &Names<'_>, region: &Region) {
    let words: Vec<_> =
        region.words.iter().map(|word| Word { addr: word.addr, before: word.before, after: word.after }).collect();
    let (verdict, reason) = (judged(region.verdict()), region.verdict().reason());
    let (kind, target) = classify(old, &words, region.words[0].target);
    let class = || Class { reason: reason.map(|reason| name_of(reason.cause)), ..Class::new(kind, verdict) };
    let removed = words.iter().map(|word| i32::from(word.after == NOP) - i32::from(word.before == NOP)).sum();
    let detail = reason.map(|reason| reason.explain(|addr| names.describe(addr)).into());
    let item = Item { addr: region.addr(), target, removed, detail };
    builder.add((Ok(kind), verdict, reason.map(|reason| reason.cause as u8)), class, item, words);
}
