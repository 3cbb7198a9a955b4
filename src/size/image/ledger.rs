//! Charges the file to its owners, from the first byte to the last.
//!
//! The ledger has one cursor that only moves forward, and every byte that it passes is charged.
//! So the charges add up to the file, whatever its tables claim.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::{
    DyldInfoCommand, LC_CODE_SIGNATURE, LC_DATA_IN_CODE, LC_DYLD_CHAINED_FIXUPS, LC_DYLD_EXPORTS_TRIE, LC_DYLD_INFO,
    LC_DYLD_INFO_ONLY, LC_DYLIB_CODE_SIGN_DRS, LC_FUNCTION_STARTS, LC_LINKER_OPTIMIZATION_HINT, LC_SEGMENT_SPLIT_INFO,
};
use goblin::mach::symbols::SIZEOF_NLIST_64;

use super::owners::Owners;
use super::sections::{Content, Part, Sections};
use super::tables::Tables;
use crate::error::Result;
use crate::read::runtime::{BindKind, UnwindEntry, encoding};
use crate::read::{Image, LC_ATOM_INFO, fat};
use crate::size::download::Curve;
use crate::size::model::{DEBUG_MAP, EXPORTS, File, PADDING, Size, UNEXPLAINED};

/// The group of what an image needs as a whole: its header, its signature, and the indexes of its tables.
const OVERHEAD: &str = "[headers and tables]";
const HEADERS: &str = "[headers]";
const FIXUPS: &str = "[fixups]";
/// The tables of `__LINKEDIT` that each count as one row, and are not divided among symbols.
const UNSHARED: [(u32, &str); 6] = [
    (LC_CODE_SIGNATURE, "[code signature]"),
    (LC_DATA_IN_CODE, "[data in code]"),
    (LC_SEGMENT_SPLIT_INFO, "[split-seg information]"),
    (LC_DYLIB_CODE_SIGN_DRS, "[signing requirements]"),
    (LC_LINKER_OPTIMIZATION_HINT, "[optimisation hints]"),
    (LC_ATOM_INFO, "[mergeable library atoms]"),
];

// What one entry takes in a table. Fixup opcodes vary in length, so the last two sizes are only typical.
const UNWIND_ENTRY_SIZE: usize = 4;
const LSDA_ENTRY_SIZE: usize = 8;
const INDIRECT_ENTRY_SIZE: usize = 4;
const REBASE_RUN_SIZE: usize = 2;
const BIND_SIZE: usize = 3;

/// An owner and a number of bytes. With no owner, the bytes go to [`Region::rest`].
type Share = (Option<u32>, usize);

/// A section, a table or a slice.
struct Region {
    /// Offsets in the whole file, not in the slice.
    range: Range<usize>,
    name: String,
    /// The shares are laid out one after another, and scaled down if they would not fit.
    shares: Vec<Share>,
    /// Who gets the bytes that the shares leave.
    rest: u32,
}

pub struct Ledger<'a, 'i> {
    data: &'a [u8],
    owners: Owners<'i>,
    curve: &'a Curve,
    regions: Vec<Region>,
    /// The owners that we name ourselves.
    plain: HashMap<String, u32>,
    cursor: usize,
}

impl<'a, 'i> Ledger<'a, 'i> {
    pub fn new(data: &'a [u8], owners: Owners<'i>, curve: &'a Curve) -> Self {
        Self { data, owners, curve, regions: Vec::new(), plain: HashMap::default(), cursor: 0 }
    }

    pub fn fill(mut self, slice: fat::Slice, sections: &Sections, tables: &Tables<'i>) -> Result<File> {
        let image = sections.image;
        self.add_table(fat::header(self.data), HEADERS, Vec::new());
        self.add_table(&image.data[..SIZEOF_HEADER_64 + image.header.sizeofcmds as usize], HEADERS, Vec::new());
        for other in fat::slices(self.data)?.into_iter().filter(|other| other.offset != slice.offset) {
            let name = format!("[{} slice]", other.arch());
            let rest = self.plain(&name, &name);
            self.add(other.data, name, Vec::new(), rest);
        }
        sections.parts.iter().for_each(|part| self.add_section(part, tables, slice.cpu_type));
        self.add_symbols(tables);
        self.add_dyld_tables(image, tables)?;
        self.add_function_starts(image)?;
        for (command, name) in UNSHARED {
            self.add_table(image.linkedit_data(command)?, name, Vec::new());
        }

        let mut regions = std::mem::take(&mut self.regions);
        regions.sort_by_key(|region| region.range.start);
        for region in regions {
            self.charge_gap(region.range.start);
            self.charge_region(region);
        }
        self.charge_gap(self.data.len());
        Ok(self.owners.file)
    }

    fn plain(&mut self, name: &str, group: &str) -> u32 {
        *self.plain.entry(name.into()).or_insert_with(|| self.owners.file.add_plain(name, group))
    }

    /// `bytes` must be a subslice of the file, since their address gives the region's offset.
    fn add(&mut self, bytes: &[u8], name: String, shares: Vec<Share>, rest: u32) {
        if let Some(start) = bytes.first().and_then(|first| self.data.element_offset(first)) {
            self.regions.push(Region { range: start..start + bytes.len(), name, shares, rest });
        }
    }

    fn add_table(&mut self, bytes: &[u8], name: &str, shares: Vec<Share>) {
        let rest = self.plain(name, OVERHEAD);
        self.add(bytes, name.into(), shares, rest);
    }

    fn add_section(&mut self, part: &Part, tables: &Tables, cpu_type: u32) {
        let (name, owners) = (part.section.full_name(), &self.owners);
        if part.content != Content::Whole {
            let starts = &owners.pieces.starts;
            let end = |piece: usize| starts.get(piece + 1).map_or(part.range.end, |next| next.0.min(part.range.end));
            let pieces = owners.pieces.at(part.range.start)..=owners.pieces.at(part.range.end - 1);
            let shares =
                pieces.map(|piece| (owners.of_piece(piece), (end(piece) - starts[piece].0) as usize)).collect();
            let rest = self.plain(&format!("[unexplained in {name}]"), UNEXPLAINED);
            return self.add(part.section.data, name, shares, rest);
        }
        let entries = tables.unwind_info.entries.iter().filter(|_| part.section.name == b"__unwind_info");
        let size = |entry: &UnwindEntry| {
            // An encoding that points to an FDE is like no other, so it takes an entry of its own.
            let has_fde = encoding::fde_offset(entry.encoding, cpu_type).is_some();
            UNWIND_ENTRY_SIZE * (1 + usize::from(has_fde)) + LSDA_ENTRY_SIZE * usize::from(entry.lsda.is_some())
        };
        let shares = entries.map(|entry| (owners.at(entry.start), size(entry))).collect();
        let rest = self.plain(&format!("[{name}]"), OVERHEAD);
        self.add(part.section.data, name, shares, rest);
    }

    /// A symbol's entry and name go to its owner. Those of the debug map have a row of their own,
    /// since `strip -S` removes them all at once.
    fn add_symbols(&mut self, tables: &Tables<'i>) {
        let (symbols, debug_map) = (tables.symbols, self.plain(DEBUG_MAP, DEBUG_MAP));
        let (mut entries, mut names) = (Vec::with_capacity(symbols.entries.len()), Vec::new());
        for symbol in symbols.iter() {
            let name = if symbol.is_stab() { &[] } else { symbols.name(&symbol) };
            let owner = if symbol.is_stab() { Some(debug_map) } else { self.owners.of_symbol(&symbol, name) };
            entries.push((owner, SIZEOF_NLIST_64));
            names.push((symbol.name_offset as usize, symbol.is_stab(), owner));
        }
        let owner_of_entry = |entry: &[u8; 4]| entries.get(u32::from_le_bytes(*entry) as usize)?.0;
        let indirect = tables.indirect.iter().map(|entry| (owner_of_entry(entry), INDIRECT_ENTRY_SIZE)).collect();
        self.add_table(tables.indirect.as_flattened(), "[indirect symbols]", indirect);
        self.add_table(symbols.entries.as_flattened(), "[symbol table]", entries);

        // Each name runs to the next. A stab often shares the name of the symbol that it describes.
        names.push((0, false, None));
        names.retain(|&(offset, ..)| offset < symbols.strings.len());
        names.sort_unstable();
        names.dedup_by_key(|&mut (offset, ..)| offset);
        let ends = names.iter().skip(1).map(|&(offset, ..)| offset).chain([symbols.strings.len()]);
        let shares = names.iter().zip(ends).map(|(&(offset, _, owner), end)| (owner, end - offset)).collect();
        self.add_table(symbols.strings, "[symbol names]", shares);
    }

    fn add_dyld_tables(&mut self, image: &Image, tables: &Tables) -> Result<()> {
        let exports = || tables.exports.iter().map(|&(addr, size)| (self.owners.at(addr), size)).collect();
        let binds = |kind: Option<BindKind>, size_of_each: usize| {
            let mut named = HashSet::default();
            let binds = tables.fixups.binds.iter().filter(|bind| kind.is_none_or(|kind| bind.kind == kind));
            // A table spells a name once, and its first user pays for that.
            let mut spelling = |name| if named.insert(name) { <[u8]>::len(name) + 1 + BIND_SIZE } else { 0 };
            binds.map(|bind| (self.owners.at(bind.place), size_of_each + spelling(bind.import.name))).collect()
        };
        let mut shared: Vec<(&[u8], &str, Vec<Share>)> = Vec::new();
        if let Some(command) = image.command(LC_DYLD_INFO_ONLY).or_else(|| image.command(LC_DYLD_INFO)) {
            let info: DyldInfoCommand = command.parse()?;
            let rebases = tables.fixups.rebases.chunk_by(|one, next| one.place + 8 == next.place);
            let rebases = rebases.map(|run| (self.owners.at(run[0].place), REBASE_RUN_SIZE)).collect();
            for (offset, size, name, shares) in [
                (info.rebase_off, info.rebase_size, FIXUPS, rebases),
                (info.bind_off, info.bind_size, FIXUPS, binds(Some(BindKind::Eager), BIND_SIZE)),
                (info.weak_bind_off, info.weak_bind_size, FIXUPS, binds(Some(BindKind::Weak), BIND_SIZE)),
                (info.lazy_bind_off, info.lazy_bind_size, FIXUPS, binds(Some(BindKind::Lazy), BIND_SIZE)),
                (info.export_off, info.export_size, EXPORTS, exports()),
            ] {
                shared.push((image.bytes(offset.into(), size.into(), name)?, name, shares));
            }
        } else {
            // A chained fixup is in its pointer, so the table holds little but the names of the imports.
            shared.push((image.linkedit_data(LC_DYLD_CHAINED_FIXUPS)?, FIXUPS, binds(None, 0)));
            shared.push((image.linkedit_data(LC_DYLD_EXPORTS_TRIE)?, EXPORTS, exports()));
        }
        shared.into_iter().for_each(|(bytes, name, shares)| self.add_table(bytes, name, shares));
        Ok(())
    }

    /// The table holds the distance from each function to the next, seven bits to a byte.
    fn add_function_starts(&mut self, image: &Image) -> Result<()> {
        let starts = crate::read::function_starts(image)?;
        let size = |distance: i64| (distance.max(1).ilog2() / 7 + 1) as usize;
        let shares = starts.array_windows().map(|&[start, next]| (self.owners.at(start), size(next - start))).collect();
        self.add_table(image.linkedit_data(LC_FUNCTION_STARTS)?, "[function starts]", shares);
        Ok(())
    }

    /// What lies between regions is padding only if it is all zeros.
    fn charge_gap(&mut self, end: usize) {
        if let Some(gap) = self.data.get(self.cursor..end).filter(|gap| !gap.is_empty()) {
            let name = if gap.iter().all(|&byte| byte == 0) { PADDING } else { UNEXPLAINED };
            let rest = self.plain(name, name);
            self.charge_region(Region { range: self.cursor..end, name: name.into(), shares: Vec::new(), rest });
        }
    }

    /// Of regions that overlap, the first keeps the bytes.
    fn charge_region(&mut self, Region { range, name, shares, rest }: Region) {
        let (start, file) = (self.cursor, &mut self.owners.file);
        let (room, section) = (range.end.saturating_sub(start), file.texts.add(&name));
        let wanted: usize = shares.iter().map(|(_, size)| size).sum();
        let (mut given, mut download) = (0, self.curve.before(start));
        for (owner, size) in shares.into_iter().chain([(None, room.saturating_sub(wanted))]) {
            given += size;
            let end =
                start + if wanted > room { (given as u128 * room as u128 / wanted as u128) as usize } else { given };
            if end > self.cursor {
                let download_before = std::mem::replace(&mut download, self.curve.before(end));
                let size = Size { installed: (end - self.cursor) as u64, download: download - download_before };
                file.charge(section, owner.unwrap_or(rest), size);
                self.cursor = end;
            }
        }
    }
}
