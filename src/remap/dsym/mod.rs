//! Rewrites a dSYM to match a compacted image.
//!
//! Every entry of `__debug_info` keeps its size and place, with only its addresses and its offsets
//! into other sections changed. So references between entries, and the accelerator tables, stay
//! valid untouched. Line programs and lists hold numbers of variable length, and are written anew.
//!
//! The map is monotone within a function, so scopes stay nested. What spans several functions, such
//! as a unit or a sequence of lines, is split where they part. A function that was folded away is
//! left with an empty range, or with its thunk's four bytes, and its symbol names the copy that stays.

mod abbreviations;
mod added;
mod address_tables;
mod container;
mod expression;
mod lines;
mod lists;
mod object;
mod relocation_map;
mod units;

use std::ops::Range;

use gimli::SectionId;
use goblin::mach::header::MH_DSYM;

pub use self::added::added_functions;
pub use self::object::debug_object;
pub use self::relocation_map::rewrite_relocation_map;
use super::{AddressMap, close_record, reader};
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::{Image, Section, function_starts};

const DWARF_SEGMENT: &[u8] = b"__DWARF";

/// The DWARF file for `new`, given the one for `old`. `added_symbols` name new functions.
pub fn rewrite_dsym(
    dsym: &Image<'_>,
    old: &Image<'_>,
    new: &Image<'_>,
    map: &AddressMap,
    added_symbols: &[(impl AsRef<[u8]>, Addr)],
) -> Result<Vec<u8>> {
    if dsym.header.filetype != MH_DSYM {
        bail!(Mismatch, "not the DWARF file of a dSYM");
    }
    if dsym.uuid().is_none() || dsym.uuid() != old.uuid() {
        bail!(Mismatch, "the dSYM is for another build: its UUID is not the image's");
    }
    let mut rewritten = rewrite_dwarf(dsym, map, &function_starts(old)?)?;
    let added = added_functions(old, new, map, added_symbols)?;
    // A dSYM that holds only symbols gains no DWARF.
    if !section_data(dsym, SectionId::DebugInfo).is_empty() {
        added::describe(&added, &mut rewritten);
    }
    // A unit that is split may be the first to need a list.
    let lacks = |id| !dsym.sections.iter().any(|section| has_name(section, id));
    let missing = rewritten.iter().filter(|(id, bytes)| !bytes.is_empty() && lacks(*id));
    let missing: Vec<_> = missing.map(|(id, bytes)| (macho_name(*id), &bytes[..])).collect();
    let sections = dsym.sections.iter().map(|section| {
        rewritten.iter().find(|&&(id, _)| has_name(section, id)).map_or(section.data, |(_, bytes)| bytes)
    });
    container::write(dsym, new, &sections.collect::<Vec<_>>(), &missing, container::symbols(dsym, map, &added)?)
}

/// The new contents of the DWARF sections that change.
fn rewrite_dwarf(dsym: &Image<'_>, map: &AddressMap, functions: &[Addr]) -> Result<Vec<(SectionId, Vec<u8>)>> {
    let data = |id| section_data(dsym, id);
    if !data(SectionId::DebugTypes).is_empty() {
        bail!(Refused, "__debug_types is not supported");
    }
    let dwarf = gimli::Dwarf::load(|id| Ok::<_, gimli::Error>(reader(data(id))))?;
    let mut sections = units::rewrite(&dwarf, data, map, functions)?;
    type Rewrite = fn(&[u8], &AddressMap) -> Result<Vec<u8>>;
    for (id, rewrite) in [
        (SectionId::DebugAddr, address_tables::addresses as Rewrite),
        (SectionId::DebugAranges, address_tables::unit_ranges),
        (SectionId::DebugFrame, address_tables::frames),
    ] {
        sections.push((id, rewrite(data(id), map).context(|| id.name())?));
    }
    Ok(sections)
}

/// What is left of a range: no range at all, one, or several if its functions were moved apart.
pub fn moved_ranges(map: &AddressMap, old: Range<Addr>) -> impl Iterator<Item = Range<Addr>> {
    let mut parts = map.parts(old).map(|part| map.range(part)).filter(|part| !part.is_empty()).peekable();
    std::iter::from_fn(move || {
        let mut range = parts.next()?;
        while let Some(next) = parts.next_if(|next| next.start == range.end) {
            range.end = next.end;
        }
        Some(range)
    })
}

/// What is left of several ranges, ascending and with none that touch.
fn moved_set(map: &AddressMap, old: impl IntoIterator<Item = gimli::Range>) -> Vec<Range<Addr>> {
    let mut new: Vec<_> = old.into_iter().flat_map(|old| moved_ranges(map, Addr(old.begin)..Addr(old.end))).collect();
    new.sort_unstable_by_key(|range| range.start);
    new.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = last.end.max(next.end)).is_some());
    new
}

/// The bytes of a DWARF section, which are empty if the dSYM lacks it.
fn section_data<'a>(dsym: &Image<'a>, id: SectionId) -> &'a [u8] {
    dsym.sections.iter().find(|section| has_name(section, id)).map_or(&[], |section| section.data)
}

/// Mach-O spells `.debug_info` as `__debug_info`, and cuts or pads the name to 16 bytes.
fn macho_name(id: SectionId) -> [u8; 16] {
    let mut spelled = b"__".iter().copied().chain(id.name().bytes().skip(1));
    std::array::from_fn(|_| spelled.next().unwrap_or(0))
}

fn has_name(section: &Section<'_>, id: SectionId) -> bool {
    section.segment_name == DWARF_SEGMENT && section.header.sectname == macho_name(id)
}

/// Refuses any encoding but the one that dsymutil writes for arm64.
fn check_encoding(encoding: gimli::Encoding) -> Result<()> {
    if encoding.format != gimli::Format::Dwarf32 || encoding.address_size != 8 {
        bail!(Refused, "only 32-bit DWARF with 8-byte addresses is supported");
    }
    Ok(())
}
