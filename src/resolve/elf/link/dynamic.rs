//! What the dynamic loader reads to find libraries and symbols.

use std::collections::BTreeMap;

use foldhash::HashMap;
use goblin::elf::dynamic as dt;
use goblin::elf::symver::{VER_NDX_GLOBAL, VER_NDX_LOCAL};
use goblin::elf32::sym::SIZEOF_SYM;

use super::tables::Table;
use super::{ElfLink, Mode};
use crate::resolve::Options;
use crate::resolve::elf::program::{Definition, Program, SymbolId};
use crate::resolve::elf::site::Access;

const EF_ARM_ABI_FLOAT_SOFT: u32 = 0x200;

/// A string table.
pub(super) struct Strings {
    pub bytes: Vec<u8>,
}

impl Default for Strings {
    fn default() -> Self {
        Self { bytes: vec![0] }
    }
}

impl Strings {
    pub fn add(&mut self, name: &[u8]) -> u32 {
        let offset = self.bytes.len() as u32;
        self.bytes.extend(name.iter().chain(&[0]));
        offset
    }
}

/// The parts of the dynamic tables that do not depend on the layout.
#[derive(Default)]
pub(super) struct Dynamic<'a> {
    pub strings: Strings,
    /// Each dynamic symbol but the null one, with its name's offset.
    symbols: Vec<(SymbolId, u32)>,
    pub indices: HashMap<SymbolId, u32>,
    /// For each dynamic symbol, the number of its version.
    pub versions: Vec<u16>,
    /// The versions needed from each library, keyed by the offset of the library's name. Each version has its number
    /// and its own name's offset.
    needed: BTreeMap<u32, BTreeMap<&'a [u8], (u16, u32)>>,
    /// The entries of `.dynamic` that name a string.
    named: Vec<(u64, u32)>,
}

impl<'a> Dynamic<'a> {
    pub fn new(program: &Program<'a>, mode: &Mode, options: &Options) -> Self {
        let mut dynamic = Self { versions: vec![VER_NDX_LOCAL], ..Self::default() };
        let runpath = (!options.rpaths.is_empty()).then(|| options.rpaths.join(":"));
        let libraries = program.libraries.iter().map(|library| (dt::DT_NEEDED, library.soname));
        let own = [(dt::DT_SONAME, &options.install_name), (dt::DT_RUNPATH, &runpath)];
        for (tag, name) in
            libraries.chain(own.into_iter().filter_map(|(tag, name)| Some((tag, name.as_ref()?.as_bytes()))))
        {
            dynamic.named.push((tag, dynamic.strings.add(name)));
        }
        let mut last_version = VER_NDX_GLOBAL;
        for (id, symbol) in program.symbols.iter().enumerate().filter(|(_, symbol)| mode.is_dynamic(symbol)) {
            dynamic.symbols.push((id, dynamic.strings.add(symbol.name)));
            dynamic.indices.insert(id, dynamic.symbols.len() as u32);
            // A reference that names no version would get the library's oldest.
            let version = symbol.import.and_then(|(library, export)| {
                let version = export.version?;
                let number = || {
                    last_version = last_version.saturating_add(1);
                    (last_version, dynamic.strings.add(version))
                };
                Some(
                    dynamic.needed.entry(dynamic.named[library].1).or_default().entry(version).or_insert_with(number).0,
                )
            });
            dynamic.versions.push(version.unwrap_or(VER_NDX_GLOBAL));
        }
        dynamic
    }

    pub fn libraries_with_versions(&self) -> u32 {
        self.needed.len() as u32
    }

    /// `.gnu.version_r`: a chain of libraries, each followed by a chain of versions.
    pub fn needed_versions(&self) -> Vec<u32> {
        const RECORD: u32 = 16;
        let mut words = Vec::new();
        for (library, (&name, versions)) in (1..).zip(&self.needed) {
            let count = versions.len() as u32;
            let next = if library == self.needed.len() { 0 } else { RECORD * (1 + count) };
            words.extend([count << 16 | 1, name, RECORD, next]);
            for (index, (version, &(number, name))) in (1..).zip(versions) {
                words.extend([
                    elf_hash(version),
                    u32::from(number) << 16,
                    name,
                    if index == count { 0 } else { RECORD },
                ]);
            }
        }
        words
    }

    /// `.hash`, with as many buckets as symbols.
    pub fn hash_table(&self, program: &Program) -> Vec<u32> {
        let count = self.symbols.len() + 1;
        let (mut buckets, mut chains) = (vec![0; count], vec![0]);
        for (index, &(symbol, _)) in (1..).zip(&self.symbols) {
            let bucket = &mut buckets[elf_hash(program.symbols[symbol].name) as usize % count];
            chains.push(std::mem::replace(bucket, index));
        }
        [vec![count as u32; 2], buckets, chains].concat()
    }
}

fn elf_hash(name: &[u8]) -> u32 {
    name.iter().fold(0, |hash: u32, &byte| {
        let hash = (hash << 4).wrapping_add(byte.into());
        (hash ^ (hash >> 24 & 0xf0)) & 0x0fff_ffff
    })
}

impl ElfLink<'_> {
    /// The path of the dynamic loader. It depends on the floating-point convention, which the libraries show.
    pub(super) fn interpreter(&self) -> &'static [u8] {
        let soft = self.program.libraries.iter().any(|library| library.flags & EF_ARM_ABI_FLOAT_SOFT != 0);
        if soft { b"/lib/ld-linux.so.3\0" } else { b"/lib/ld-linux-armhf.so.3\0" }
    }

    pub(super) fn dynamic_symbols(&self) -> impl Iterator<Item = u32> {
        [0; 4]
            .into_iter()
            .chain(self.dynamic.symbols.iter().flat_map(|&(symbol, name)| self.symbol_entry(symbol, name)))
    }

    pub(super) fn dynamic_entries(&self) -> impl Iterator<Item = u32> {
        let mut entries = self.dynamic.named.clone();
        let sections = [
            (Table::Symbols.section().name, dt::DT_SYMTAB, None),
            (Table::Strings.section().name, dt::DT_STRTAB, Some(dt::DT_STRSZ)),
            (Table::Hash.section().name, dt::DT_HASH, None),
            (Table::Versions.section().name, dt::DT_VERSYM, None),
            (Table::NeededVersions.section().name, dt::DT_VERNEED, None),
            (Table::Relocations.section().name, dt::DT_REL, Some(dt::DT_RELSZ)),
            (Table::PltRelocations.section().name, dt::DT_JMPREL, Some(dt::DT_PLTRELSZ)),
            (Table::PltGot.section().name, dt::DT_PLTGOT, None),
            (".preinit_array", dt::DT_PREINIT_ARRAY, Some(dt::DT_PREINIT_ARRAYSZ)),
            (".init_array", dt::DT_INIT_ARRAY, Some(dt::DT_INIT_ARRAYSZ)),
            (".fini_array", dt::DT_FINI_ARRAY, Some(dt::DT_FINI_ARRAYSZ)),
        ];
        for (name, start, size) in sections {
            let Some(output) = self.layout.index_of(name.as_bytes()).map(|index| &self.layout.outputs[index]) else {
                continue;
            };
            entries.push((start, output.addr.0 as u32));
            entries.extend(size.map(|size| (size, output.size as u32)));
        }
        for (tag, name) in [(dt::DT_INIT, b"_init"), (dt::DT_FINI, b"_fini")] {
            let ours = |&&id: &&SymbolId| matches!(self.program.symbols[id].definition, Definition::InSection(..));
            entries.extend(
                self.program.globals.get(&name[..]).filter(ours).map(|&id| (tag, self.definition(id).pointer())),
            );
        }
        let static_tls = self.mode.shared && self.needs.got.iter().any(|entry| entry.0 == Access::InitialExec);
        let versions = self.dynamic.libraries_with_versions();
        let constants = [
            (true, dt::DT_SYMENT, SIZEOF_SYM as u32),
            (true, dt::DT_RELENT, 8),
            (!self.needs.plt.is_empty(), dt::DT_PLTREL, dt::DT_REL as u32),
            (versions > 0, dt::DT_VERNEEDNUM, versions),
            (static_tls, dt::DT_FLAGS, dt::DF_STATIC_TLS as u32),
            (!self.mode.shared, dt::DT_DEBUG, 0),
            (true, dt::DT_NULL, 0),
        ];
        entries.extend(constants.into_iter().filter_map(|(wanted, tag, value)| wanted.then_some((tag, value))));
        entries.into_iter().flat_map(|(tag, value)| [tag as u32, value])
    }
}
