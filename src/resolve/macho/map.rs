//! The link map, in the form that ld64 and lld share.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use goblin::mach::constants::S_CSTRING_LITERALS;

use super::globals::Definition;
use super::layout::MachOLayout;
use super::link::Referee;
use super::sections::Synthetic;
use super::symtab::indirect_tables;
use super::templates::{Sizes, THUNK_SIZE};
use super::unit::{Fate, Role};
use crate::addr::Addr;

struct Row {
    /// `None` for what was left out.
    addr: Option<Addr>,
    size: u64,
    /// A unit's index plus one; zero is the linker.
    file: u32,
    name: Vec<u8>,
}

pub fn write(layout: &MachOLayout, image: &Path, out: &mut impl Write) -> io::Result<()> {
    out.write_all(&[b"# Path: ", image.as_os_str().as_bytes(), b"\n"].concat())?;
    writeln!(out, "# Arch: {}\n# Object files:\n[  0] linker synthesized", layout.link.settings.target.arch.name())?;
    for (number, unit) in (1..).zip(&layout.link.units) {
        write!(out, "[{number:3}] ")?;
        out.write_all(&unit.origin.spelled_with(unit.origin.path))?;
        writeln!(out)?;
    }
    writeln!(out, "# Sections:\n# Address\tSize    \tSegment\tSection")?;
    for section in &layout.sections {
        let (segment, name) = (section.segment.escape_ascii(), section.name.escape_ascii());
        writeln!(out, "0x{:08X}\t0x{:08X}\t{segment}\t{name}", section.addr.0, section.size)?;
    }
    let mut rows = linker_rows(layout);
    (0..layout.link.units.len() as u32).for_each(|unit| add_unit_rows(layout, unit, &mut rows));
    rows.sort_by_key(|row| (row.addr.is_none(), row.addr));
    let (kept, dropped) = rows.split_at(rows.partition_point(|row| row.addr.is_some()));
    for (title, rows) in [("Symbols:\n# Address", kept), ("Dead Stripped Symbols:\n#        ", dropped)] {
        writeln!(out, "# {title}\tSize    \tFile  Name")?;
        for Row { addr, size, file, name } in rows {
            match addr {
                Some(addr) => write!(out, "0x{:08X}", addr.0)?,
                None => write!(out, "<<dead>>")?,
            }
            write!(out, "\t0x{size:08X}\t[{file:3}] ")?;
            out.write_all(name)?;
            writeln!(out)?;
        }
    }
    Ok(())
}

fn linker_rows(layout: &MachOLayout) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut add = |addr, size, name| rows.push(Row { addr: Some(addr), size, file: 0, name });
    for (index, thunk) in layout.thunks.all.iter().enumerate() {
        add(thunk.addr, THUNK_SIZE, layout.thunk_name(index));
    }
    for (table, slots) in indirect_tables(layout) {
        let size = if table == Synthetic::Stubs { Sizes::of(layout.link.settings.target.arch).stub } else { 8 };
        let prefix: &[u8] = if table == Synthetic::Got { b"non-lazy-pointer-to-local: " } else { b"" };
        for (index, &referee) in (0..).zip(&slots.entries) {
            add(layout.synthetic(table) + index * size, size, [prefix, layout.link.global_name(referee)].concat());
        }
    }
    for (id, global) in (0..).zip(&layout.link.globals.all).filter(|(_, global)| global.is_used) {
        if let Definition::Tentative { size, .. } = global.definition {
            add(layout.address(Referee::Global(id)), size, global.name.into());
        }
    }
    rows
}

/// Adds a row for each symbol and each string. A symbol's row extends to the next symbol in its atom.
fn add_unit_rows(layout: &MachOLayout, index: u32, rows: &mut Vec<Row>) {
    let unit = &layout.link.units[index as usize];
    let symbols = &unit.object.symbols;
    let mut add = |atom: usize, offset: u32, size: u32, name| {
        let addr = (unit.atoms[atom].fate != Fate::Dropped).then(|| layout.atoms[index as usize][atom] + offset.into());
        rows.push(Row { addr, size: size.into(), file: index + 1, name });
    };
    let is_listed = |atom: u32| match unit.input_sections[usize::from(unit.atoms[atom as usize].section)].role {
        Role::Plain => true,
        Role::Literals => unit.section_of(atom).kind() != S_CSTRING_LITERALS,
        Role::EhFrame | Role::Initializers | Role::Omitted => false,
    };
    let mut labels: Vec<_> =
        symbols.iter().filter_map(|s| Some((unit.definition(&s, &mut 0)?, symbols.name(&s)))).collect();
    labels.retain(|(spot, name)| is_listed(spot.atom) && !name.starts_with(b"ltmp"));
    labels.sort_by_key(|&(spot, _)| spot);
    for (at, &(spot, name)) in labels.iter().enumerate() {
        let next = labels.get(at + 1).filter(|next| next.0.atom == spot.atom);
        let end = next.map_or(unit.atoms[spot.atom as usize].size, |next| next.0.offset);
        add(spot.atom as usize, spot.offset, end - spot.offset, name.into());
    }
    for (section, input) in unit.object.image.sections.iter().zip(&unit.input_sections) {
        for atom in input.atoms.clone().filter(|_| input.role == Role::Literals && section.kind() == S_CSTRING_LITERALS)
        {
            let text = unit.bytes_of(&unit.atoms[atom]);
            let name = format!("literal string: {}", text.strip_suffix(b"\0").unwrap_or(text).escape_ascii());
            add(atom, 0, unit.atoms[atom].size, name.into());
        }
    }
}
