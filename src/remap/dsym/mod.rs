//! Rewrites a dSYM to match a compacted image.
//!
//! Every entry of `__debug_info` keeps its size and place, with only its addresses and its offsets
//! into other sections changed. So references between entries, and the accelerator tables, stay
//! valid untouched. Line programs and lists hold numbers of variable length, and are written anew.
//!
//! Since the map is monotone, scopes stay nested. A function that was folded away is left with an
//! empty range, or with its thunk's four bytes, and its symbol names the copy that stays.

mod address_tables;
mod container;
mod expression;
mod lines;
mod lists;
mod units;

use gimli::SectionId;
use goblin::mach::header::MH_DSYM;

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
    let rewritten = rewrite_dwarf(dsym, map, &function_starts(old)?)?;
    let sections = dsym.sections.iter().map(|section| {
        rewritten.iter().find(|&&(id, _)| has_name(section, id)).map_or(section.data, |(_, bytes)| bytes)
    });
    let added: Vec<_> = added_symbols.iter().map(|(name, addr)| (name.as_ref(), *addr)).collect();
    container::write(dsym, new, &sections.collect::<Vec<_>>(), container::symbols(dsym, map, &added)?)
}

/// The sections that change.
fn rewrite_dwarf(dsym: &Image<'_>, map: &AddressMap, functions: &[Addr]) -> Result<Vec<(SectionId, Vec<u8>)>> {
    let data = |id| dsym.sections.iter().find(|section| has_name(section, id)).map_or(&[][..], |section| section.data);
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

/// Mach-O spells `.debug_info` as `__debug_info`, and cuts the name at 16 bytes.
fn has_name(section: &Section<'_>, id: SectionId) -> bool {
    let name = &id.name().as_bytes()[1..];
    section.segment_name == DWARF_SEGMENT && section.name.strip_prefix(b"__") == Some(&name[..name.len().min(14)])
}

/// What dsymutil writes for arm64.
fn check_encoding(encoding: gimli::Encoding) -> Result<()> {
    if encoding.format != gimli::Format::Dwarf32 || encoding.address_size != 8 {
        bail!(Refused, "only 32-bit DWARF with 8-byte addresses is supported");
    }
    Ok(())
}
