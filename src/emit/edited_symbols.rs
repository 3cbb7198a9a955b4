//! The symbol table of an image, with symbols added, changed or dropped.

use goblin::mach::load_command::{DysymtabCommand, LC_DYSYMTAB};
use goblin::mach::symbols::SIZEOF_NLIST_64;
use object::macho::{INDIRECT_SYMBOL_ABS, INDIRECT_SYMBOL_LOCAL};
use rayon::prelude::*;
use scroll::{LE, Pwrite};

use super::{EncodedSymbols, Linkedit, SymbolTable, Table};
use crate::arm64::PAGE;
use crate::error::{Result, bail, error};
use crate::read::{Image, Symbol, Symbols, indirect_symbols};
use crate::sign::Fresh;

/// How many times the image's size its symbols' names may add up to. They can exceed it, as names share bytes.
const MAX_NAME_REUSE: usize = 16;

pub struct EditedSymbols {
    entries: Vec<u8>,
    strings: Vec<u8>,
    indirect: Vec<u8>,
    /// For each old index, and one past the last: the new index of the first symbol from there on that is kept.
    indices: Vec<u32>,
}

impl EditedSymbols {
    /// Builds a table of the local symbols `added`, followed by the old symbols as `edit` returns them.
    /// `edit` gets each symbol with its index, and drops it by returning `None`.
    pub fn new(
        image: &Image<'_>,
        added: &[(&[u8], Symbol)],
        edit: impl Fn(usize, Symbol) -> Option<Symbol>,
    ) -> Result<Self> {
        let old = Symbols::parse(image)?;
        let (mut symbols, mut indices) = (added.to_vec(), Vec::with_capacity(old.entries.len() + 1));
        let mut name_bytes = 0;
        for (index, symbol) in old.iter().enumerate() {
            indices.push(symbols.len() as u32);
            let Some(symbol) = edit(index, symbol) else { continue };
            let name = old.name(&symbol);
            name_bytes += name.len();
            if name_bytes > MAX_NAME_REUSE * image.data.len() {
                bail!(Malformed, "the symbols' names overlap each other many times over");
            }
            symbols.push((name, symbol));
        }
        indices.push(symbols.len() as u32);
        let EncodedSymbols { entries, strings } = share_names(&symbols, old.strings.len());
        let mut indirect = Vec::new();
        for index in indirect_symbols(image)?.iter().map(|entry| u32::from_le_bytes(*entry)) {
            let is_special = index & (INDIRECT_SYMBOL_LOCAL | INDIRECT_SYMBOL_ABS).0 != 0;
            let new = if is_special { Some(&index) } else { indices[..old.entries.len()].get(index as usize) };
            indirect
                .extend(new.ok_or_else(|| error!(Malformed, "indirect symbol {index} does not exist"))?.to_le_bytes());
        }
        Ok(Self { entries, strings, indirect, indices })
    }

    pub fn count(&self) -> usize {
        self.entries.len() / SIZEOF_NLIST_64
    }

    /// The bytes of the arm64 `image`, with these symbols in place of its own. The UUID stays, as it does
    /// under `strip`.
    pub fn replace_in(self, image: &Image<'_>, signature: Option<&Fresh>) -> Result<Vec<u8>> {
        let segment = image.segments.last().expect("a linked image ends with __LINKEDIT");
        let (mut out, mut linkedit) = (image.data[..segment.offset].to_vec(), Linkedit::of(image)?);
        self.install(image, &mut out, &mut linkedit)?;
        let place = linkedit.place(segment.offset, signature, PAGE)?;
        out.resize(place.file_size(), 0);
        linkedit.write(&mut out, &place)?;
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

/// Encodes `symbols`, whose old names took `old_size` bytes. A name that equals or ends another shares its bytes, as
/// `_free` does with `_js_free`. The strings stay in the order of their symbols, which suits a compressor.
pub fn share_names(symbols: &[(&[u8], Symbol)], old_size: usize) -> EncodedSymbols {
    let name = |index: usize| symbols[index].0;
    // Sorted by their ends, each name comes just before those that it ends. The last 16 bytes settle most comparisons.
    let end_of =
        |index| name(index).iter().rev().chain(&[0; 16]).take(16).fold(0, |end, &byte| end << 8 | byte as u128);
    let mut by_end: Vec<_> = (0..symbols.len()).map(|index| (end_of(index), index)).collect();
    by_end.par_sort_unstable_by(|&(one_end, one), &(other_end, other)| {
        one_end.cmp(&other_end).then_with(|| name(one).iter().rev().cmp(name(other).iter().rev())).then(one.cmp(&other))
    });
    let mut hosts: Vec<_> = (0..symbols.len()).collect();
    for (&(_, index), &(_, next)) in by_end.iter().zip(by_end.iter().skip(1)).rev() {
        if !name(index).is_empty() && name(next).ends_with(name(index)) {
            hosts[index] = hosts[next];
        }
    }
    let (mut table, mut offsets) = (SymbolTable::with_capacity(symbols.len(), old_size), vec![None; symbols.len()]);
    for (&(own, symbol), host) in symbols.iter().zip(hosts) {
        let offset = *offsets[host].get_or_insert_with(|| table.add_name(name(host)));
        table.push_named(Symbol { name_offset: offset + (name(host).len() - own.len()) as u32, ..symbol });
    }
    table.finish()
}
