//! `LC_DYLD_CHAINED_FIXUPS`: the table of chain starts and imports, and the chains themselves.

use std::ops::Range;

use foldhash::HashMap;
use goblin::mach::load_command::LC_DYLD_CHAINED_FIXUPS;
use object::LittleEndian as LE;
use object::macho::{self, BIND_SPECIAL_DYLIB_WEAK_LOOKUP, DYLD_CHAINED_PTR_START_NONE};
use object::read::macho::DyldChainedFixups;

use super::{SegmentOffset, locate, padded};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::Image;
use crate::read::runtime::{Bind, BindKind, Fixups, Import, Rebase};

const HEADER_SIZE: usize = 32;
const STARTS_HEADER_SIZE: usize = 22;
const NEXT_SHIFT: u32 = 51;
const IS_BIND: u64 = 1 << 63;

/// How a rebase stores its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointerFormat {
    /// `DYLD_CHAINED_PTR_64`: as an address.
    Address = 2,
    /// `DYLD_CHAINED_PTR_64_OFFSET`: as a distance from the header.
    Offset = 6,
}

pub struct ChainLayout<'s> {
    pub segments: &'s [Range<Addr>],
    pub base: Addr,
    /// 4 KiB or 16 KiB.
    pub page_size: u64,
    pub format: PointerFormat,
}

impl ChainLayout<'_> {
    /// The page size and pointer format of an image's chains. `None` if the image uses opcodes instead.
    pub fn style_of(image: &Image<'_>) -> Option<(u64, PointerFormat)> {
        let table = DyldChainedFixups::parse(LE, image.linkedit_data(LC_DYLD_CHAINED_FIXUPS).ok()?).ok()?;
        let Some(starts) = table.segments(LE).ok()?.next().ok()? else { return Some((0x4000, PointerFormat::Address)) };
        let by_offset = starts.header().pointer_format.get(LE) == macho::DYLD_CHAINED_PTR_64_OFFSET;
        let format = if by_offset { PointerFormat::Offset } else { PointerFormat::Address };
        Some((starts.header().page_size.get(LE).into(), format))
    }

    fn encode_rebase(&self, rebase: &Rebase) -> Result<u64> {
        let origin = if self.format == PointerFormat::Offset { self.base } else { Addr(0) };
        let target = (rebase.target - origin) as u64;
        if target >> 36 != 0 {
            bail!(Refused, "the pointer at {} to {} does not fit a chained fixup", rebase.place, rebase.target);
        }
        Ok(target | u64::from(rebase.tag) << 36)
    }
}

/// Builds the table, and calls `write` with the word that each place must hold, in ascending order. Each
/// place must have only one fixup, and no bind may be lazy.
pub fn chained_fixups(
    fixups: &Fixups<'_>,
    layout: &ChainLayout<'_>,
    mut write: impl FnMut(Addr, u64),
) -> Result<Vec<u8>> {
    if ![0x1000, 0x4000].contains(&layout.page_size) {
        bail!(Refused, "chained fixups cannot have pages of {} bytes", layout.page_size);
    }
    let mut imports = Imports::default();
    let mut links = Vec::with_capacity(fixups.rebases.len() + fixups.binds.len());
    for rebase in &fixups.rebases {
        links.push((rebase.place, layout.encode_rebase(rebase)?));
    }
    for bind in &fixups.binds {
        links.push((bind.place, imports.encode(bind)?));
    }
    links.sort_by_key(|&(place, _)| place);

    let mut page_starts = vec![Vec::new(); layout.segments.len()];
    for (index, &(place, word)) in links.iter().enumerate() {
        let SegmentOffset { segment, offset } = locate(layout.segments, place)?;
        let (page, within) = ((offset / layout.page_size) as usize, offset % layout.page_size);
        let step = links.get(index + 1).map_or(u64::MAX, |&(next, _)| (next - place) as u64);
        let step_in_page = if step < layout.page_size - within { step } else { 0 };
        if step < 8 || step_in_page % 4 != 0 || within + 8 > layout.page_size {
            bail!(Refused, "the pointer at {place} overlaps the next, is not aligned with it or crosses a page");
        }
        if page_starts[segment].len() <= page {
            page_starts[segment].resize(page, DYLD_CHAINED_PTR_START_NONE);
            page_starts[segment].push(within as u16);
        }
        write(place, word | (step_in_page / 4) << NEXT_SHIFT);
    }

    let starts = starts_in_image(&page_starts, layout)?;
    let EncodedImports { format: import_format, entries, names } = imports.finish();
    let (imports_at, names_at) = (HEADER_SIZE + starts.len(), HEADER_SIZE + starts.len() + entries.len());
    let header = [0, HEADER_SIZE, imports_at, names_at, imports.list.len(), import_format, 0, 0];
    let header = header.map(|field| (field as u32).to_le_bytes());
    Ok(padded([header.as_flattened(), &starts, &entries, &names].concat()))
}

/// `dyld_chained_starts_in_image`, then a `dyld_chained_starts_in_segment` for each segment with fixups.
fn starts_in_image(page_starts: &[Vec<u16>], layout: &ChainLayout<'_>) -> Result<Vec<u8>> {
    let mut out = padded(vec![0; 4 + 4 * page_starts.len()]);
    out[..4].copy_from_slice(&(page_starts.len() as u32).to_le_bytes());
    for (index, pages) in page_starts.iter().enumerate().filter(|(_, pages)| !pages.is_empty()) {
        let Ok(page_count) = u16::try_from(pages.len()) else {
            bail!(Refused, "segment {index} has too many pages for chained fixups");
        };
        let position = out.len() as u32;
        out[4 + 4 * index..][..4].copy_from_slice(&position.to_le_bytes());
        out.extend(((STARTS_HEADER_SIZE + 2 * pages.len()) as u32).to_le_bytes());
        out.extend((layout.page_size as u16).to_le_bytes());
        out.extend((layout.format as u16).to_le_bytes());
        out.extend((layout.segments[index].start - layout.base).to_le_bytes());
        out.extend(0u32.to_le_bytes()); // max_valid_pointer, for 32-bit images
        out.extend(page_count.to_le_bytes());
        out.extend(pages.iter().flat_map(|start| start.to_le_bytes()));
        out = padded(out);
    }
    Ok(out)
}

struct EncodedImports {
    /// A `DYLD_CHAINED_IMPORT*` number.
    format: usize,
    entries: Vec<u8>,
    names: Vec<u8>,
}

/// Each distinct import, with any addend that is too large for the pointer itself.
#[derive(Default)]
struct Imports<'a> {
    list: Vec<(Import<'a>, i64)>,
    ordinals: HashMap<(Import<'a>, i64), usize>,
}

impl<'a> Imports<'a> {
    fn encode(&mut self, bind: &Bind<'a>) -> Result<u64> {
        let library = match bind.kind {
            BindKind::Weak => BIND_SPECIAL_DYLIB_WEAK_LOOKUP.0,
            BindKind::Eager | BindKind::Lazy => bind.import.library,
        };
        let inline = u8::try_from(bind.addend).unwrap_or(0);
        let key = (Import { library, ..bind.import }, bind.addend - i64::from(inline));
        let ordinal = *self.ordinals.entry(key).or_insert_with(|| {
            self.list.push(key);
            self.list.len() - 1
        });
        if ordinal >> 24 != 0 || library > 0xfff0 {
            bail!(Refused, "too many imports or libraries for chained fixups");
        }
        Ok(IS_BIND | ordinal as u64 | u64::from(inline) << 24)
    }

    /// Encodes the imports in the smallest format that holds them all.
    fn finish(&self) -> EncodedImports {
        let name_bytes: usize = self.list.iter().map(|(import, _)| import.name.len() + 1).sum();
        // The top 15 values of the library field are the negative, special ones.
        let is_large = |&(import, addend): &(Import, i64)| import.library > 0xf0 || i32::try_from(addend).is_err();
        let wide = name_bytes >> 23 != 0 || self.list.iter().any(is_large);
        let has_addends = self.list.iter().any(|&(_, addend)| addend != 0);
        let (mut entries, mut names) = (Vec::new(), Vec::with_capacity(name_bytes));
        for &(Import { library, name, weak_import }, addend) in &self.list {
            if wide {
                let entry = u64::from(library as u16) | u64::from(weak_import) << 16 | (names.len() as u64) << 32;
                entries.extend(entry.to_le_bytes());
                entries.extend(addend.to_le_bytes());
            } else {
                let entry = u32::from(library as u8) | u32::from(weak_import) << 8 | (names.len() as u32) << 9;
                entries.extend(entry.to_le_bytes());
                if has_addends {
                    entries.extend((addend as i32).to_le_bytes());
                }
            }
            names.extend_from_slice(name);
            names.push(0);
        }
        EncodedImports { format: if wide { 3 } else { 1 + usize::from(has_addends) }, entries, names }
    }
}
