//! Checks that a map describes the image, and sorts its rows by the object that they came from.

use std::ops::Range;

use goblin::mach::constants::cputype::{CPU_SUBTYPE_MASK, get_arch_name_from_types};
use goblin::mach::constants::{
    S_CSTRING_LITERALS, S_LAZY_SYMBOL_POINTERS, S_NON_LAZY_SYMBOL_POINTERS, S_SYMBOL_STUBS,
    S_THREAD_LOCAL_VARIABLE_POINTERS,
};
use rayon::prelude::*;

use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::link_map::{LinkMap, MapSection, Row};
use crate::read::{Image, Section};

pub(crate) struct MapLayout<'a> {
    pub image: &'a Image<'a>,
    pub map: &'a LinkMap<'a>,
    /// For each of the map's files, its rows in the sections that are filled from objects.
    pub rows: Vec<Rows<'a>>,
    /// The numeric literals that ld64 has merged and placed among other constants.
    pub literals: Vec<Range<Addr>>,
}

/// Some of a map's rows, kept as runs of consecutive rows.
#[derive(Clone, Default)]
pub(crate) struct Rows<'a>(Vec<&'a [Row<'a>]>);

impl<'a> Rows<'a> {
    pub fn iter(&self) -> impl Iterator<Item = &'a Row<'a>> {
        self.0.iter().copied().flatten()
    }

    pub fn push(&mut self, row: &'a Row<'a>) {
        self.0.push(std::slice::from_ref(row));
    }
}

/// Which of a layout's lists a row belongs in.
#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    File(usize),
    Literals,
    Neither,
}

impl<'a> MapLayout<'a> {
    pub fn new(image: &'a Image<'a>, map: &'a LinkMap<'a>) -> Result<Self> {
        check_same_link(image, map)?;
        if image.section("__TEXT", "__lazy_helpers").is_some() {
            bail!(Refused(Layout), "the image loads a library lazily, by slots that no fixup names; link it plainly");
        }
        let (mut rows, mut literals) = (vec![Rows::default(); map.files.len()], Vec::new());
        let parts: Vec<_> = map.rows.par_iter().map(|part| runs(image, part)).collect();
        for (list, run) in parts.into_iter().flatten() {
            match list {
                List::File(file) => rows[file].0.push(run),
                List::Literals => literals.extend(run.iter().map(|row| row.addr..row.addr + row.size)),
                List::Neither => {}
            }
        }
        Ok(Self { image, map, rows, literals })
    }

    /// Whether one of the map's files is an object. The others are dylibs, which need not be available, raw
    /// section contents, and names for the linker's own work.
    pub fn is_object(&self, file: usize) -> bool {
        let name = self.map.files[file];
        let is_raw = |row: &Row| row.name == b"opaque_section" || row.name.starts_with(b"l<sect-create>");
        // Apple's current linker lists the code that it writes to reach a library under that library's name.
        let is_delay_init_code = |row: &Row| self.image.section_at(row.addr).is_some_and(Section::is_delay_init);
        let has_atoms = || self.rows[file].iter().any(|row| row.size > 0 && !is_raw(row) && !is_delay_init_code(row));
        !self.is_linker(file)
            && !name.ends_with(b".tbd")
            && (name.ends_with(b".o") || name.ends_with(b")") || has_atoms())
    }

    /// Whether one of the map's files stands for the linker's own work.
    pub fn is_linker(&self, file: usize) -> bool {
        let name = self.map.files[file];
        matches!(name, b"linker synthesized" | b"(null)") || name.ends_with(b"-file") && !name.contains(&b'/')
    }
}

/// Cuts `rows` wherever the list that they belong in changes.
fn runs<'a>(image: &Image, rows: &'a [Row<'a>]) -> Vec<(List, &'a [Row<'a>])> {
    let (mut section, mut from_linker) = (Addr(0)..Addr(0), false);
    let mut runs: Vec<(List, &[Row])> = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        if !section.contains(&row.addr) {
            // The header's symbols, and labels at the very end of a section, lie in no section.
            let found = image.section_at(row.addr);
            section = found.map_or(row.addr..row.addr, Section::range);
            from_linker = found.is_some_and(is_made_by_linker);
        }
        let list = match row.size {
            4 | 8 | 16 if row.name.ends_with(b"-byte-literal") => List::Literals,
            1.. if from_linker => List::Neither,
            _ => List::File(row.file),
        };
        match runs.last_mut() {
            Some((last, run)) if *last == list => *run = &rows[index - run.len()..=index],
            _ => runs.push((list, &rows[index..=index])),
        }
    }
    runs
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
