//! The symbol table, moved and without its debug map.
//!
//! `dsymutil` would take the debug map's addresses and the objects' offsets, succeed, and give
//! wrong lines. So that map goes, and `debug_map` may add another to the finished image.

use foldhash::{HashMap, HashMapExt, HashSet};
use goblin::mach::load_command::{
    DysymtabCommand, LC_CODE_SIGNATURE, LC_DYSYMTAB, LinkeditDataCommand, SegmentCommand64,
};
use goblin::mach::symbols::{N_SECT, SIZEOF_NLIST_64};
use object::macho::{INDIRECT_SYMBOL_ABS, INDIRECT_SYMBOL_LOCAL};
use scroll::{LE, Pread, Pwrite};

use super::Shrunk;
use super::admit::PAGE;
use crate::addr::Addr;
use crate::emit::{Linkedit, SymbolTable, Table};
use crate::error::{Result, bail, error};
use crate::read::{Image, Symbol, Symbols, indirect_symbols};
use crate::remap::AddressMap;
use crate::sign::Fresh;

const SIGNATURE_ALIGN: usize = 16;

/// Drops from `shrunk`, a finished slice, what `strip -x` drops: every symbol that is not external, but
/// for any that the indirect table needs.
pub fn strip(old: &Image<'_>, shrunk: &mut Shrunk, signature: Option<&Fresh>) -> Result<()> {
    let new = Image::parse(&shrunk.bytes)?;
    let needed: HashSet<_> = indirect_symbols(&new)?.iter().map(|&entry| u32::from_le_bytes(entry) as usize).collect();
    let keep = |index, symbol: Symbol| (symbol.is_external() || needed.contains(&index)).then_some(symbol);
    let symbols = NewSymbols::edited(&new, &[], keep)?;
    shrunk.report.stripped = Symbols::parse(old)?.entries.len() - symbols.entries.len() / SIZEOF_NLIST_64;
    shrunk.bytes = symbols.replace_in(&new, signature)?;
    Ok(())
}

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
        let in_text = |addr: Addr| Symbol { name_offset: 0, kind: N_SECT, section: 1, desc: 0, value: addr.0 };
        let added: Vec<_> = added.iter().map(|&(name, addr)| (name, in_text(addr))).collect();
        Self::edited(image, &added, |_, symbol| {
            let value = symbol.addr().map_or(symbol.value, |addr| map.address(addr).0);
            (!symbol.is_stab()).then_some(Symbol { value, ..symbol })
        })
    }

    /// `added`, which are local, and then what `edit` leaves of each old symbol, given its index.
    pub fn edited(
        image: &Image<'_>,
        added: &[(&[u8], Symbol)],
        edit: impl Fn(usize, Symbol) -> Option<Symbol>,
    ) -> Result<Self> {
        let old = Symbols::parse(image)?;
        let mut table = SymbolTable::with_capacity(old.entries.len() + added.len(), old.strings.len());
        for &(name, symbol) in added {
            table.push(name, symbol);
        }
        let mut indices = Vec::with_capacity(old.entries.len() + 1);
        // Symbols that shared a name still do.
        let (mut names, mut name_bytes) = (HashMap::with_capacity(old.entries.len()), 0);
        for (index, symbol) in old.iter().enumerate() {
            indices.push(table.count());
            let Some(symbol) = edit(index, symbol) else { continue };
            let name_offset = *names.entry(symbol.name_offset).or_insert_with(|| {
                name_bytes += old.name(&symbol).len();
                table.add_name(old.name(&symbol))
            });
            if name_bytes > 4 * image.data.len() {
                bail!(Malformed, "the symbols' names overlap each other many times over");
            }
            table.push_named(Symbol { name_offset, ..symbol });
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

    /// `image` with these symbols in place of its own. The UUID stays, as it does under `strip`.
    pub fn replace_in(self, image: &Image<'_>, signature: Option<&Fresh>) -> Result<Vec<u8>> {
        let segment = image.segments.last().expect("an admitted image ends with __LINKEDIT");
        let (mut out, mut linkedit) = (image.data[..segment.offset].to_vec(), Linkedit::of(image)?);
        self.install(image, &mut out, &mut linkedit)?;
        linkedit.update_commands(&mut out, segment.offset)?;
        linkedit.pieces().for_each(|piece| out.extend_from_slice(piece));
        if let Some((signature, command)) = signature.zip(image.command(LC_CODE_SIGNATURE)) {
            let start = out.len().next_multiple_of(SIGNATURE_ALIGN);
            let (dataoff, datasize) = (start as u32, signature.size(start) as u32);
            out.pwrite_with(LinkeditDataCommand { dataoff, datasize, ..command.parse()? }, command.offset, LE)?;
            out.resize(start + datasize as usize, 0);
        }
        let (command, filesize) = (out.pread_with(segment.header_offset, LE)?, (out.len() - segment.offset) as u64);
        let command = SegmentCommand64 { filesize, vmsize: filesize.next_multiple_of(PAGE), ..command };
        out.pwrite_with(command, segment.header_offset, LE)?;
        signature.iter().try_for_each(|signature| signature.sign(&mut out))?;
        Ok(out)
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
