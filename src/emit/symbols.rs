//! The symbol table and its strings.

use goblin::mach::symbols::SIZEOF_NLIST_64;

use super::padded;
use crate::read::Symbol;

/// Symbols in the order they are added, which for an image is locals and the debug map, then
/// external definitions, then undefined symbols.
pub struct SymbolTable {
    entries: Vec<u8>,
    strings: Vec<u8>,
}

/// The bytes of a finished symbol table and of its string table.
pub struct EncodedSymbols {
    pub entries: Vec<u8>,
    pub strings: Vec<u8>,
}

impl SymbolTable {
    /// Offset 0 means "no name" to some tools, so linkers keep the empty name at offset 1.
    const FIRST_STRINGS: &[u8] = b" \0";
    const EMPTY_NAME: u32 = 1;

    pub fn with_capacity(symbols: usize, name_bytes: usize) -> Self {
        let mut strings = Vec::with_capacity(name_bytes + symbols + 16);
        strings.extend_from_slice(Self::FIRST_STRINGS);
        Self { entries: Vec::with_capacity(symbols * SIZEOF_NLIST_64), strings }
    }

    /// The number of symbols, which is the next one's index.
    pub fn count(&self) -> u32 {
        (self.entries.len() / SIZEOF_NLIST_64) as u32
    }

    /// Stores a name and gives its offset.
    #[inline]
    pub fn add_name(&mut self, name: &[u8]) -> u32 {
        if name.is_empty() {
            return Self::EMPTY_NAME;
        }
        let offset = self.strings.len() as u32;
        self.strings.extend_from_slice(name);
        self.strings.push(0);
        offset
    }

    /// Adds `symbol` under `name`, ignoring its `name_offset`, and returns its index.
    #[inline]
    pub fn push(&mut self, name: &[u8], symbol: Symbol) -> u32 {
        let name_offset = self.add_name(name);
        self.push_named(Symbol { name_offset, ..symbol })
    }

    /// Adds a symbol whose `name_offset` came from [`add_name`](Self::add_name), so that names can be shared.
    #[inline]
    pub fn push_named(&mut self, symbol: Symbol) -> u32 {
        let index = self.count();
        self.entries.extend_from_slice(&Self::encode(symbol));
        index
    }

    /// One `nlist_64`.
    #[inline]
    pub fn encode(symbol: Symbol) -> [u8; SIZEOF_NLIST_64] {
        let head = u64::from(symbol.name_offset)
            | u64::from(symbol.kind) << 32
            | u64::from(symbol.section) << 40
            | u64::from(symbol.desc) << 48;
        (u128::from(head) | u128::from(symbol.value) << 64).to_le_bytes()
    }

    pub fn finish(self) -> EncodedSymbols {
        EncodedSymbols { entries: self.entries, strings: padded(self.strings) }
    }
}
