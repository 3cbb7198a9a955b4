//! The symbol table, moved and without its debug map.
//!
//! `dsymutil` would take the debug map's addresses and the objects' offsets, succeed, and give
//! wrong lines. So the map goes.

use foldhash::{HashMap, HashMapExt};
use goblin::mach::load_command::{DysymtabCommand, LC_DYSYMTAB};
use goblin::mach::symbols::N_SECT;
use object::macho::{INDIRECT_SYMBOL_ABS, INDIRECT_SYMBOL_LOCAL};
use scroll::{LE, Pwrite};

use crate::addr::Addr;
use crate::emit::{Linkedit, SymbolTable, Table};
use crate::error::{Result, bail, error};
use crate::read::{Image, Symbol, Symbols, indirect_symbols};
use crate::remap::AddressMap;

pub struct NewSymbols {
    entries: Vec<u8>,
    strings: Vec<u8>,
    indirect: Vec<u8>,
    /// For each old index and the end, the new index of the first symbol that stays from there on.
    indices: Vec<u32>,
}

impl NewSymbols {
    /// `added` become the first local symbols, in `__text`.
    pub fn new(image: &Image<'_>, map: &AddressMap, added: &[(&[u8], Addr)]) -> Result<Self> {
        let old = Symbols::parse(image)?;
        let mut table = SymbolTable::with_capacity(old.entries.len(), old.strings.len());
        for &(name, addr) in added {
            table.push(name, Symbol { name_offset: 0, kind: N_SECT, section: 1, desc: 0, value: addr.0 });
        }
        let mut indices = Vec::with_capacity(old.entries.len() + 1);
        // Symbols that shared a name still do.
        let (mut names, mut name_bytes) = (HashMap::with_capacity(old.entries.len()), 0);
        for symbol in old.iter() {
            indices.push(table.count());
            if symbol.is_stab() {
                continue;
            }
            let name_offset = *names.entry(symbol.name_offset).or_insert_with(|| {
                name_bytes += old.name(&symbol).len();
                table.add_name(old.name(&symbol))
            });
            if name_bytes > 4 * image.data.len() {
                bail!(Malformed, "the symbols' names overlap each other many times over");
            }
            let value = symbol.addr().map_or(symbol.value, |addr| map.address(addr).0);
            table.push_named(Symbol { name_offset, value, ..symbol });
        }
        indices.push(table.count());
        let mut indirect = Vec::new();
        for index in indirect_symbols(image)?.iter().map(|entry| u32::from_le_bytes(*entry)) {
            let is_special = index & (INDIRECT_SYMBOL_LOCAL | INDIRECT_SYMBOL_ABS).0 != 0;
            let new = if is_special { Some(&index) } else { indices[..old.entries.len()].get(index as usize) };
            indirect
                .extend(new.ok_or_else(|| error!(Malformed, "indirect symbol {index} does not exist"))?.to_le_bytes());
        }
        let (entries, strings) = table.finish();
        Ok(Self { entries, strings, indirect, indices })
    }

    /// Puts the tables in `linkedit`, and the ranges of each kind of symbol in the new header.
    pub fn install(self, image: &Image<'_>, header: &mut [u8], linkedit: &mut Linkedit) -> Result<()> {
        if let Some(command) = image.command(LC_DYSYMTAB) {
            let mut table: DysymtabCommand = command.parse()?;
            let count = self.indices.len() as u64 - 1;
            let externals_end = u64::from(table.nlocalsym) + u64::from(table.nextdefsym);
            if table.ilocalsym != 0 || externals_end + u64::from(table.nundefsym) != count {
                bail!(Refused, "its symbols are not grouped as local, external and undefined");
            }
            let [external, undefined, end] =
                [table.nlocalsym.into(), externals_end, count].map(|old| self.indices[old as usize]);
            (table.nlocalsym, table.iextdefsym, table.nextdefsym) = (external, external, undefined - external);
            (table.iundefsym, table.nundefsym) = (undefined, end - undefined);
            header.pwrite_with(table, command.offset, LE)?;
        }
        linkedit.set(Table::Symbols, self.entries);
        linkedit.set(Table::Strings, self.strings);
        linkedit.set(Table::IndirectSymbols, self.indirect);
        Ok(())
    }
}
