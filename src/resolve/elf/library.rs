//! A shared library as a link sees it: a name, and symbols with their versions.

use std::os::unix::ffi::OsStrExt;

use foldhash::HashMap;
use goblin::elf::dynamic::DT_SONAME;
use goblin::elf::symver::{VER_NDX_GLOBAL, VERSYM_HIDDEN};
use goblin::elf32::section_header::{SHT_DYNAMIC, SHT_GNU_VERDEF, SHT_GNU_VERSYM};
use scroll::{LE, Pread};

use super::file::{Elf, Named, string_at, word_at};
use super::inputs::Unit;
use crate::error::Result;

pub(super) struct Library<'a> {
    pub soname: &'a [u8],
    pub flags: u32,
    pub exports: Vec<Export<'a>>,
    /// The names that the library expects some other module to define.
    pub imports: Vec<&'a [u8]>,
}

#[derive(Clone, Copy)]
pub(super) struct Export<'a> {
    pub symbol: Named<'a>,
    pub version: Option<&'a [u8]>,
    /// What a copy of the variable must be aligned to.
    pub align: u32,
}

impl<'a> Library<'a> {
    pub fn new(unit: &Unit<'a>) -> Result<Self> {
        let (elf, versions) = (&unit.elf, version_names(&unit.elf)?);
        let indices = elf.of_type(SHT_GNU_VERSYM).next().map_or(&[][..], |table| table.data);
        let (mut exports, mut imports) = (Vec::new(), Vec::new());
        for (index, &symbol) in unit.symbols.iter().enumerate().filter(|(_, symbol)| symbol.is_global()) {
            let version = indices.pread_with(2 * index, LE).unwrap_or(VER_NDX_GLOBAL);
            if !symbol.is_defined() {
                imports.push(symbol.name);
            } else if version & VERSYM_HIDDEN == 0 {
                let most = elf.section(symbol.sym.st_shndx.into()).map_or(1, |section| section.align());
                let align = 1 << (u64::from(symbol.sym.st_value) | most | 1 << 12).trailing_zeros();
                exports.push(Export { symbol, version: versions.get(&version).copied(), align });
            }
        }
        let file_name = unit.path.file_name().unwrap_or_default().as_bytes();
        Ok(Self { soname: soname(elf)?.unwrap_or(file_name), flags: elf.header.e_flags, exports, imports })
    }
}

fn soname<'a>(elf: &Elf<'a>) -> Result<Option<&'a [u8]>> {
    let Some(dynamic) = elf.of_type(SHT_DYNAMIC).next() else { return Ok(None) };
    let entry = dynamic.data.chunks_exact(8).find(|entry| u64::from(word_at(entry, 0)) == DT_SONAME);
    entry.map(|entry| string_at(elf.section(dynamic.header.sh_link)?.data, word_at(entry, 4))).transpose()
}

/// The versions that the library defines, by index.
fn version_names<'a>(elf: &Elf<'a>) -> Result<HashMap<u16, &'a [u8]>> {
    let mut names = HashMap::default();
    let Some(table) = elf.of_type(SHT_GNU_VERDEF).next() else { return Ok(names) };
    let strings = elf.section(table.header.sh_link)?.data;
    let mut at = 0;
    loop {
        let field = |offset: usize| table.data.pread_with::<u32>(at + offset, LE);
        let (index, first_name, next) = (field(4)? as u16, field(12)?, field(16)?);
        if index > VER_NDX_GLOBAL {
            names.insert(index, string_at(strings, field(first_name as usize)?)?);
        }
        if next == 0 {
            return Ok(names);
        }
        at += next as usize;
    }
}
