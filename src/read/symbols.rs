//! The symbol table and the indirect symbol table, read on demand.

use goblin::mach::load_command::{DysymtabCommand, LC_DYSYMTAB, LC_SYMTAB, SymtabCommand};
use goblin::mach::symbols::{N_EXT, N_SECT, N_STAB, N_TYPE, SIZEOF_NLIST_64};

use super::Image;
use super::limits::Allowance;
use crate::addr::Addr;
use crate::error::{Context, Result};

/// If every piece of this size in a string table holds a zero byte, all its names are short and need no budget.
const PROBED_SIZE: usize = 16 << 10;

#[derive(Clone, Copy, Default)]
pub struct Symbols<'a> {
    pub entries: &'a [[u8; SIZEOF_NLIST_64]],
    pub strings: &'a [u8],
}

/// An `nlist_64`. Its name is looked up separately, since most passes never need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub name_offset: u32,
    /// `n_type`.
    pub kind: u8,
    /// The section's number, counted from 1, or 0 for none.
    pub section: u8,
    pub desc: u16,
    pub value: u64,
}

impl Symbol {
    fn decode(entry: &[u8; SIZEOF_NLIST_64]) -> Self {
        let [n0, n1, n2, n3, kind, section, d0, d1, value @ ..] = *entry;
        Self {
            name_offset: u32::from_le_bytes([n0, n1, n2, n3]),
            kind,
            section,
            desc: u16::from_le_bytes([d0, d1]),
            value: u64::from_le_bytes(value),
        }
    }

    /// Whether the symbol belongs to the debug map.
    pub fn is_stab(&self) -> bool {
        self.kind & N_STAB != 0
    }

    pub fn is_external(&self) -> bool {
        !self.is_stab() && self.kind & N_EXT != 0
    }

    /// The symbol's address, if it is defined in a section.
    pub fn addr(&self) -> Option<Addr> {
        (self.kind & (N_STAB | N_TYPE) == N_SECT).then_some(Addr(self.value))
    }
}

impl<'a> Symbols<'a> {
    /// Reads the symbol table. The result is empty if the image has none.
    pub fn parse(image: &Image<'a>) -> Result<Self> {
        let Some(command) = image.command(LC_SYMTAB) else { return Ok(Self::default()) };
        let table: SymtabCommand = command.parse()?;
        let size = u64::from(table.nsyms) * SIZEOF_NLIST_64 as u64;
        let symbols = Self {
            entries: image.bytes(table.symoff.into(), size, "the symbol table")?.as_chunks().0,
            strings: image.bytes(table.stroff.into(), table.strsize.into(), "the string table")?,
        };
        if symbols.strings.chunks_exact(PROBED_SIZE).any(|piece| memchr::memchr(0, piece).is_none()) {
            let mut names = Allowance::of_name_bytes(image.data);
            symbols
                .iter()
                .try_for_each(|symbol| names.spend(symbols.name(&symbol).len()))
                .context(|| "the symbol table")?;
        }
        Ok(symbols)
    }

    pub fn get(&self, index: usize) -> Option<Symbol> {
        self.entries.get(index).map(Symbol::decode)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Symbol> + use<'a> {
        self.entries.iter().map(Symbol::decode)
    }

    /// Whether any defined symbol is local, as none is after `strip -x`.
    pub fn has_locals(&self) -> bool {
        self.iter().any(|symbol| symbol.addr().is_some() && !symbol.is_external())
    }

    /// The address and name of a defined symbol, unless the name is empty or an assembler's label such as `ltmp0`.
    pub fn label(&self, symbol: &Symbol) -> Option<(Addr, &'a [u8])> {
        Some((symbol.addr()?, self.name(symbol))).filter(|(_, name)| !name.is_empty() && !name.starts_with(b"ltmp"))
    }

    /// The symbol's name. It is empty if it lies outside the string table.
    pub fn name(&self, symbol: &Symbol) -> &'a [u8] {
        let rest = self.strings.get(symbol.name_offset as usize..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
    }
}

/// The symbol index of each stub and pointer slot, little-endian. A section's entries start at
/// its `reserved1`.
pub fn indirect_symbols<'a>(image: &Image<'a>) -> Result<&'a [[u8; 4]]> {
    let Some(command) = image.command(LC_DYSYMTAB) else { return Ok(&[]) };
    let table: DysymtabCommand = command.parse()?;
    let size = u64::from(table.nindirectsyms) * 4;
    Ok(image.bytes(table.indirectsymoff.into(), size, "the indirect symbol table")?.as_chunks().0)
}
