//! The sections that the link itself fills: the GOT, the PLT and their dynamic relocations.

use goblin::elf::reloc as r;
use goblin::elf32::section_header::{self as sh, SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE};

use super::{ElfLink, bytes_of};
use crate::addr::Addr;
use crate::resolve::elf::program::{Definition, SymbolId};
use crate::resolve::elf::site::Access;

const PLT_HEADER_SIZE: u64 = 32;
const PLT_ENTRY_SIZE: u64 = 16;
/// `.got.plt` opens with the address of `.dynamic` and two words for the loader.
const RESERVED_SLOTS: u64 = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Table {
    Interpreter,
    Symbols,
    Strings,
    Hash,
    Versions,
    NeededVersions,
    Relocations,
    PltRelocations,
    Plt,
    Dynamic,
    Got,
    PltGot,
}

/// The output section that holds a [`Table`].
pub(super) struct TableSection {
    pub name: &'static str,
    pub sh_type: u32,
    pub flags: u32,
}

impl Table {
    /// The section's name, type and flags.
    pub fn section(self) -> TableSection {
        const DATA: u32 = SHF_ALLOC | SHF_WRITE;
        let (name, sh_type, flags) = match self {
            Self::Interpreter => (".interp", sh::SHT_PROGBITS, SHF_ALLOC),
            Self::Symbols => (".dynsym", sh::SHT_DYNSYM, SHF_ALLOC),
            Self::Strings => (".dynstr", sh::SHT_STRTAB, SHF_ALLOC),
            Self::Hash => (".hash", sh::SHT_HASH, SHF_ALLOC),
            Self::Versions => (".gnu.version", sh::SHT_GNU_VERSYM, SHF_ALLOC),
            Self::NeededVersions => (".gnu.version_r", sh::SHT_GNU_VERNEED, SHF_ALLOC),
            Self::Relocations => (".rel.dyn", sh::SHT_REL, SHF_ALLOC),
            Self::PltRelocations => (".rel.plt", sh::SHT_REL, SHF_ALLOC),
            Self::Plt => (".plt", sh::SHT_PROGBITS, SHF_ALLOC | SHF_EXECINSTR),
            Self::Dynamic => (".dynamic", sh::SHT_DYNAMIC, DATA),
            Self::Got => (".got", sh::SHT_PROGBITS, DATA),
            Self::PltGot => (".got.plt", sh::SHT_PROGBITS, DATA),
        };
        TableSection { name, sh_type, flags }
    }
}

/// Work for the loader at one word: a relocation type, and a symbol if it is to be looked up.
pub(super) type Fixup = (u32, Option<SymbolId>);

impl ElfLink<'_> {
    /// The tables that this image has.
    pub(super) fn tables(&self) -> Vec<Table> {
        let (dynamic, plt) = (self.mode.dynamic, !self.needs.plt.is_empty());
        let versioned = self.dynamic.libraries_with_versions() > 0;
        let wanted = [
            (Table::Interpreter, dynamic && !self.mode.shared),
            (Table::Symbols, dynamic),
            (Table::Strings, dynamic),
            (Table::Hash, dynamic),
            (Table::Versions, versioned),
            (Table::NeededVersions, versioned),
            (Table::Relocations, true),
            (Table::PltRelocations, dynamic && plt),
            (Table::Plt, plt),
            (Table::Dynamic, dynamic),
            (Table::Got, true),
            (Table::PltGot, plt),
        ];
        wanted.into_iter().filter_map(|(table, wanted)| wanted.then_some(table)).collect()
    }

    /// A table's bytes. Their length does not depend on any address.
    pub(super) fn table(&self, table: Table) -> Vec<u8> {
        match table {
            Table::Interpreter => self.interpreter().into(),
            Table::Symbols => bytes_of(self.dynamic_symbols()),
            Table::Strings => self.dynamic.strings.bytes.clone(),
            Table::Hash => bytes_of(self.dynamic.hash_table(&self.program)),
            Table::Versions => self.dynamic.versions.iter().flat_map(|version| version.to_le_bytes()).collect(),
            Table::NeededVersions => bytes_of(self.dynamic.needed_versions()),
            Table::Relocations => self.records(self.fixups()),
            Table::PltRelocations => self.records(self.plt_fixups(true)),
            Table::Plt => bytes_of(self.plt()),
            Table::Dynamic => bytes_of(self.dynamic_entries()),
            Table::Got => bytes_of(self.got().map(|(word, _)| word)),
            Table::PltGot => bytes_of(self.plt_got()),
        }
    }

    pub(super) fn start_of(&self, table: Table) -> Addr {
        self.layout.range_of(table.section().name.as_bytes()).start
    }

    pub(super) fn plt_entry(&self, symbol: SymbolId) -> Option<Addr> {
        let index = *self.needs.plt_indices.get(&symbol)? as u64;
        Some(self.start_of(Table::Plt) + PLT_HEADER_SIZE + PLT_ENTRY_SIZE * index)
    }

    fn plt_slot(&self, index: u64) -> Addr {
        self.start_of(Table::PltGot) + 4 * (RESERVED_SLOTS + index)
    }

    fn plt(&self) -> impl Iterator<Item = u32> {
        let start = self.start_of(Table::Plt);
        let header = [
            0xe52d_e004, // push {lr}
            0xe59f_e004, // ldr lr, [pc, #4]
            0xe08f_e00e, // add lr, pc, lr
            0xe5be_f008, // ldr pc, [lr, #8]!
            (self.start_of(Table::PltGot) - (start + 16)) as u32,
        ];
        let entry = move |index| {
            let pc = start + PLT_HEADER_SIZE + PLT_ENTRY_SIZE * index + 12;
            [
                0xe59f_c004, // ldr ip, [pc, #4]
                0xe08c_c00f, // add ip, ip, pc
                0xe59c_f000, // ldr pc, [ip]
                (self.plt_slot(index) - pc) as u32,
            ]
        };
        header.into_iter().chain([0; 3]).chain((0..self.needs.plt.len() as u64).flat_map(entry))
    }

    /// The words of `.got.plt`. A lazy slot points to the PLT's header until its first call, and each other
    /// slot holds its resolver.
    fn plt_got(&self) -> impl Iterator<Item = u32> {
        let slot = |&symbol| match self.is_preemptible(symbol) {
            true => self.start_of(Table::Plt).0 as u32,
            false => self.definition(symbol).pointer(),
        };
        [self.start_of(Table::Dynamic).0 as u32, 0, 0].into_iter().chain(self.needs.plt.iter().map(slot))
    }

    fn plt_fixups(&self, lazy: bool) -> impl Iterator<Item = (Addr, Fixup)> {
        let slots = (0..).zip(&self.needs.plt).filter(move |&(_, &symbol)| self.is_preemptible(symbol) == lazy);
        slots.map(move |(index, &symbol)| {
            (self.plt_slot(index), if lazy { (r::R_ARM_JUMP_SLOT, Some(symbol)) } else { (r::R_ARM_IRELATIVE, None) })
        })
    }

    /// Each word of the GOT, with what the loader must do to it.
    fn got(&self) -> impl Iterator<Item = (u32, Option<Fixup>)> {
        self.needs.got.iter().flat_map(|&(access, symbol)| {
            let (origins, shared) = (&self.layout.origins, self.mode.shared);
            let bound = |r_type| (0, Some((r_type, Some(symbol))));
            let defined = self.program.symbols[symbol].definition != Definition::Undefined;
            let from = |origin| if defined { (self.definition(symbol).addr - origin) as u32 } else { 0 };
            // A program is always module 1.
            let own_module = if shared { (0, Some((r::R_ARM_TLS_DTPMOD32, None))) } else { (1, None) };
            let (first, second) = match (access, self.is_preemptible(symbol)) {
                (Access::Address, true) => (bound(r::R_ARM_GLOB_DAT), None),
                (Access::Address, false) => ((self.address(symbol).pointer(), self.pointer_fixup(symbol)), None),
                (Access::InitialExec, true) => (bound(r::R_ARM_TLS_TPOFF32), None),
                (Access::InitialExec, false) if shared => {
                    ((from(origins.tls), Some((r::R_ARM_TLS_TPOFF32, None))), None)
                }
                (Access::InitialExec, false) => ((from(origins.thread_pointer()), None), None),
                (Access::GeneralDynamic, true) => (bound(r::R_ARM_TLS_DTPMOD32), Some(bound(r::R_ARM_TLS_DTPOFF32))),
                (Access::GeneralDynamic, false) => (own_module, Some((from(origins.tls), None))),
                (Access::LocalDynamic, _) => (own_module, Some((0, None))),
            };
            [first].into_iter().chain(second)
        })
    }

    /// What the loader must do to a pointer to `symbol`.
    pub(super) fn pointer_fixup(&self, symbol: SymbolId) -> Option<Fixup> {
        match self.program.symbols[symbol].definition {
            _ if self.is_preemptible(symbol) => Some((r::R_ARM_ABS32, Some(symbol))),
            Definition::Undefined | Definition::Absolute(_) | Definition::Discarded => None,
            _ => self.mode.shared.then_some((r::R_ARM_RELATIVE, None)),
        }
    }

    /// The dynamic relocations. Resolvers come last, since they may use what the others fill in.
    fn fixups(&self) -> impl Iterator<Item = (Addr, Fixup)> {
        let got =
            (0..).zip(self.got()).filter_map(|(index, (_, fixup))| Some((self.layout.origins.got + 4 * index, fixup?)));
        let pointers =
            self.needs.pointers.iter().filter_map(|site| Some((self.place(site), self.pointer_fixup(site.symbol)?)));
        let copies = self.needs.copies.iter().map(|&copy| (self.definition(copy).addr, (r::R_ARM_COPY, Some(copy))));
        got.chain(pointers).chain(copies).chain(self.plt_fixups(false))
    }

    fn records(&self, fixups: impl Iterator<Item = (Addr, Fixup)>) -> Vec<u8> {
        let index = |symbol: Option<SymbolId>| symbol.map_or(0, |symbol| self.dynamic.indices[&symbol]);
        bytes_of(fixups.flat_map(|(place, (r_type, symbol))| [place.0 as u32, index(symbol) << 8 | r_type]))
    }
}
