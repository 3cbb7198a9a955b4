//! The debug map. DWARF stays in the objects; these stabs tell a debugger or `dsymutil` which
//! objects they were, and where each of their symbols went.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gimli::{EndianSlice, LittleEndian};
use goblin::mach::symbols::{N_BNSYM, N_ENSYM, N_FUN, N_GSYM, N_OSO, N_SO, N_STSYM};

use super::unit::{Spot, Unit};
use crate::emit::SymbolTable;
use crate::error::{Context, Result};
use crate::read::Symbol;

/// What the debug map says of one object.
pub struct Source {
    /// The source file's folder, with a final slash.
    folder: Vec<u8>,
    file: Vec<u8>,
    object: Vec<u8>,
}

impl Source {
    /// `None` if the unit has no debug information.
    pub fn of(unit: &Unit) -> Result<Option<Self>> {
        let Some(path) = source_path(unit).context(|| format!("{}: its debug information", unit.origin))? else {
            return Ok(None);
        };
        let (folder, file) = path.split_at(memchr::memrchr(b'/', &path).map_or(0, |slash| slash + 1));
        let object = unit.origin.spelled_with(&std::path::absolute(unit.origin.path)?);
        Ok(Some(Self { folder: folder.into(), file: file.into(), object }))
    }
}

/// The source path of the object's first compilation unit.
fn source_path(unit: &Unit) -> Result<Option<Vec<u8>>> {
    let image = &unit.object.image;
    if image.section("__DWARF", "__debug_info").is_none() {
        return Ok(None);
    }
    let dwarf = gimli::Dwarf::load(|id| -> Result<_> {
        // Mach-O spells `.debug_x` as `__debug_x`, cut to 16 bytes.
        let name = format!("__{:.14}", &id.name()[1..]);
        Ok(EndianSlice::new(image.section("__DWARF", &name).map_or(&[], |section| section.data), LittleEndian))
    })?;
    let Some(header) = dwarf.units().next()? else { return Ok(None) };
    let compiled = dwarf.unit(header)?;
    let path = |text: Option<EndianSlice<'_, _>>| {
        Path::new(std::ffi::OsStr::from_bytes(text.map_or(&[], |text| text.slice()))).to_owned()
    };
    Ok(Some(path(compiled.comp_dir).join(path(compiled.name)).as_os_str().as_bytes().into()))
}

#[derive(Default)]
pub struct DebugMap {
    pub stabs: Vec<Symbol>,
}

impl DebugMap {
    /// Adds the stabs of one object. `symbols` has the image's entry for each of the object's symbols, and
    /// `tentatives` has the names of its tentative definitions.
    pub fn add(
        &mut self,
        names: &mut SymbolTable,
        unit: &Unit,
        source: &Source,
        symbols: &mut [(Spot, Symbol)],
        tentatives: &[&[u8]],
    ) {
        if symbols.is_empty() && tentatives.is_empty() {
            return;
        }
        let mut stab =
            |kind, name: &[u8]| Symbol { name_offset: names.add_name(name), kind, section: 0, desc: 0, value: 0 };
        let blank = stab(N_SO, b"");
        self.stabs.extend((!source.folder.is_empty()).then(|| stab(N_SO, &source.folder)));
        self.stabs.push(stab(N_SO, if source.file.is_empty() { &source.object } else { &source.file }));
        // A modification time of zero turns the debugger's check off, and keeps the link reproducible.
        self.stabs.push(Symbol {
            section: unit.object.image.header.cpusubtype as u8,
            desc: 1,
            ..stab(N_OSO, &source.object)
        });
        self.stabs.extend(tentatives.iter().map(|name| stab(N_GSYM, name)));
        symbols.sort_by_key(|&(spot, _)| spot);
        for &(spot, symbol) in symbols.iter() {
            let symbol_as = |kind| Symbol { kind, desc: 0, ..symbol };
            if unit.section_of(spot.atom).is_code() {
                let next = symbols
                    .get(symbols.partition_point(|other| other.0 <= spot))
                    .filter(|next| next.0.atom == spot.atom);
                let size = next.map_or(unit.atoms[spot.atom as usize].size, |next| next.0.offset) - spot.offset;
                let bracket = |kind| Symbol { name_offset: blank.name_offset, ..symbol_as(kind) };
                self.stabs.extend([
                    bracket(N_BNSYM),
                    symbol_as(N_FUN),
                    Symbol { kind: N_FUN, value: size.into(), ..blank },
                    bracket(N_ENSYM),
                ]);
            } else if symbol.is_external() {
                // Readers take a global's address from its ordinary symbol.
                self.stabs.push(Symbol { section: 0, value: 0, ..symbol_as(N_GSYM) });
            } else {
                self.stabs.push(symbol_as(N_STSYM));
            }
        }
        self.stabs.push(Symbol { section: 1, ..blank });
    }
}
