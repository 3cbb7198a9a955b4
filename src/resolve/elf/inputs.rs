//! The objects and shared libraries in the input files, and which of them a link needs.

use std::collections::VecDeque;
use std::path::Path;

use foldhash::{HashMap, HashSet};
use goblin::elf32::header::ET_DYN;
use goblin::elf32::section_header::{SHT_DYNSYM, SHT_SYMTAB};
use goblin::elf32::sym::STB_WEAK;
use rayon::prelude::*;

use super::file::{Elf, Named};
use crate::error::{Context, Result, bail, in_order};
use crate::read::link_inputs;
use crate::resolve::InputFile;

/// An object, an archive member or a shared library.
pub(super) struct Unit<'a> {
    pub name: String,
    pub path: &'a Path,
    pub member: Option<&'a [u8]>,
    pub elf: Elf<'a>,
    pub symbols: Vec<Named<'a>>,
}

impl<'a> Unit<'a> {
    fn parse(path: &'a Path, member: Option<&'a [u8]>, data: &'a [u8]) -> Result<Self> {
        let name = match member {
            Some(member) => format!("{}({})", path.display(), String::from_utf8_lossy(member)),
            None => path.display().to_string(),
        };
        let parse = || {
            let elf = Elf::parse(data)?;
            if !elf.is_object() && (elf.header.e_type != ET_DYN || member.is_some()) {
                bail!(Refused, "is a linked program, not an object or a shared library");
            }
            Ok((elf.symbols(if elf.is_object() { SHT_SYMTAB } else { SHT_DYNSYM })?, elf))
        };
        let (symbols, elf) = parse().context(|| &name)?;
        Ok(Self { name, path, member, elf, symbols })
    }

    fn definitions(&self) -> impl Iterator<Item = &'a [u8]> {
        self.symbols.iter().filter(|symbol| symbol.is_global() && symbol.is_defined()).map(|symbol| symbol.name)
    }

    /// The names that the unit needs. Weak references do not count, as they take nothing out of an archive.
    fn wants(&self) -> impl Iterator<Item = &'a [u8]> {
        let strong = |symbol: &&Named| symbol.is_global() && symbol.binding() != STB_WEAK;
        self.symbols.iter().filter(strong).filter(|symbol| !symbol.is_defined()).map(|symbol| symbol.name)
    }
}

/// Every unit, in the order of the command line.
pub(super) fn units<'a>(files: &'a [InputFile]) -> Result<Vec<Unit<'a>>> {
    let mut stored = Vec::new();
    for InputFile { path, data } in files {
        if link_inputs::is_archive(data) {
            let members = link_inputs::members(data).in_file(path)?;
            stored.extend(members.into_iter().map(|member| (*path, Some(member.name), member.data)));
        } else {
            stored.push((*path, None, &data[..]));
        }
    }
    in_order(stored.into_par_iter().map(|(path, member, data)| Unit::parse(path, member, data)))
}

/// Drops the archive members that neither `roots` nor the other units need. A symbol comes from the first
/// library that has it, wherever the reference is on the command line, so archives need no groups.
pub(super) fn needed<'a>(units: Vec<Unit<'a>>, roots: &[&'a [u8]], given: &[&'a [u8]]) -> Vec<Unit<'a>> {
    let mut providers = HashMap::default();
    for (index, unit) in units.iter().enumerate().rev() {
        if unit.member.is_some() || !unit.elf.is_object() {
            providers.extend(unit.definitions().map(|name| (name, index)));
        }
    }
    let mut loaded: Vec<_> = units.iter().map(|unit| unit.member.is_none()).collect();
    let named = || units.iter().filter(|unit| unit.member.is_none());
    let mut defined: HashSet<_> = named().filter(|unit| unit.elf.is_object()).flat_map(Unit::definitions).collect();
    defined.extend(given);
    let mut wanted: VecDeque<_> = roots.iter().copied().chain(named().flat_map(Unit::wants)).collect();
    while let Some(name) = wanted.pop_front() {
        if let Some(&index) = providers.get(name).filter(|&&index| !loaded[index] && !defined.contains(name)) {
            loaded[index] = true;
            defined.extend(units[index].definitions());
            wanted.extend(units[index].wants());
        }
    }
    units.into_iter().zip(loaded).filter_map(|(unit, loaded)| loaded.then_some(unit)).collect()
}
