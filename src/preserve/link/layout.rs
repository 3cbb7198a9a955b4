//! A map, held against the image that it claims to describe.

use std::ops::Range;

use goblin::mach::constants::cputype::{CPU_SUBTYPE_MASK, get_arch_name_from_types};
use goblin::mach::constants::{
    S_CSTRING_LITERALS, S_LAZY_SYMBOL_POINTERS, S_NON_LAZY_SYMBOL_POINTERS, S_SYMBOL_STUBS,
    S_THREAD_LOCAL_VARIABLE_POINTERS,
};

use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::link_map::{LinkMap, MapSection, Row};
use crate::read::{Image, Section};

pub(crate) struct Layout<'a> {
    pub image: &'a Image<'a>,
    /// Its rows have moved to the two lists below.
    pub map: LinkMap<'a>,
    /// For each of the map's files, its rows in sections that objects fill.
    pub rows: Vec<Vec<Row<'a>>>,
    /// Where ld64 has put a merged number among other constants.
    pub literals: Vec<Range<Addr>>,
}

impl<'a> Layout<'a> {
    pub fn new(image: &'a Image<'a>, mut map: LinkMap<'a>) -> Result<Self> {
        check_same_link(image, &map)?;
        let (mut rows, mut literals) = (vec![Vec::new(); map.files.len()], Vec::new());
        let (mut section, mut from_linker) = (Addr(0)..Addr(0), false);
        for row in std::mem::take(&mut map.rows) {
            if !section.contains(&row.addr) {
                // The header's symbols, and labels at the end of a section, lie in none.
                let found = image.section_at(row.addr);
                section = found.map_or(row.addr..row.addr, Section::range);
                from_linker = found.is_some_and(is_made_by_linker);
            }
            if row.name.ends_with(b"-byte-literal") {
                literals.push(row.addr..row.addr + row.size);
            } else if !from_linker || row.size == 0 {
                rows[row.file].push(row);
            }
        }
        Ok(Self { image, map, rows, literals })
    }

    /// Whether one of the map's files is an object. The others are dylibs, which need not be at
    /// hand, raw section contents, and names for the linker's own work.
    pub fn is_object(&self, file: usize) -> bool {
        let name = self.map.files[file];
        let is_linker = name == b"linker synthesized" || name.ends_with(b"-file") && !name.contains(&b'/');
        let is_raw = |row: &Row| row.name == b"opaque_section" || row.name.starts_with(b"l<sect-create>");
        let has_atoms = self.rows[file].iter().any(|row| row.size > 0 && !is_raw(row));
        !is_linker && (has_atoms || name.ends_with(b".o") || name.ends_with(b")"))
    }
}

/// Whether the linker writes a section itself, or merges it so that no atom is left to place.
pub(crate) fn is_made_by_linker(section: &Section) -> bool {
    matches!(
        section.kind(),
        S_SYMBOL_STUBS
            | S_LAZY_SYMBOL_POINTERS
            | S_NON_LAZY_SYMBOL_POINTERS
            | S_THREAD_LOCAL_VARIABLE_POINTERS
            | S_CSTRING_LITERALS
    ) || matches!(
        section.name,
        b"__stub_helper" | b"__init_offsets" | b"__objc_stubs" | b"__unwind_info" | b"__eh_frame"
    )
}

fn check_same_link(image: &Image, map: &LinkMap) -> Result<()> {
    let arch = get_arch_name_from_types(image.header.cputype, image.header.cpusubtype & !CPU_SUBTYPE_MASK);
    let arch = arch.unwrap_or("unknown");
    if map.arch != arch.as_bytes() {
        bail!(Mismatch, "the map is of another link: it is for {}, and the image for {arch}", map.arch.escape_ascii());
    }
    let as_listed = |section: &Section| {
        let same_name =
            |listed: &&MapSection| (listed.segment_name, listed.name) == (section.segment_name, section.name);
        map.sections.iter().filter(same_name).any(|listed| (listed.addr, listed.size) == (section.addr, section.size))
    };
    if let Some(section) = image.sections.iter().find(|section| section.size > 0 && !as_listed(section)) {
        let (name, size, addr) = (section.full_name(), section.size, section.addr);
        bail!(Mismatch, "the map is of another link: it does not list the image's {name}, {size} bytes at {addr}");
    }
    Ok(())
}
