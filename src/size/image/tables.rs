//! The image's own tables, read once for all phases.

use crate::addr::Addr;
use crate::error::{ErrorKind, Result};
use crate::read::runtime::{EhFrame, Fixups, UnwindInfo, for_each_export, relative_methods};
use crate::read::{Image, Symbol, Symbols, indirect_symbols};

/// Roughly what an export's node takes in the trie besides its letters: flags, address and the edge to it.
const TRIE_NODE_SIZE: usize = 11;

pub struct Tables<'a> {
    pub symbols: Symbols<'a>,
    pub indirect: &'a [[u8; 4]],
    pub fixups: Fixups<'a>,
    pub unwind_info: UnwindInfo,
    pub eh_frame: EhFrame<'a>,
    /// The places of the fields of Objective-C's relative method lists.
    pub method_fields: Vec<Addr>,
    /// The address of each export, and roughly the bytes that it adds to the trie.
    pub exports: Vec<(Addr, usize)>,
}

impl<'a> Tables<'a> {
    pub fn read(image: &Image<'a>) -> Result<Self> {
        let fixups = unless_unsupported(Fixups::parse(image))?;
        Ok(Self {
            symbols: Symbols::parse(image)?,
            indirect: indirect_symbols(image)?,
            unwind_info: unless_unsupported(UnwindInfo::parse(image))?,
            eh_frame: EhFrame::parse(image)?,
            method_fields: unless_unsupported(relative_methods(image, &fixups))?,
            exports: unless_unsupported(exports(image))?,
            fixups,
        })
    }

    /// The symbol of an entry of the indirect symbol table, unless the entry is marked as local.
    pub fn indirect_symbol(&self, entry: usize) -> Option<Symbol> {
        self.symbols.get(u32::from_le_bytes(*self.indirect.get(entry)?) as usize)
    }
}

/// A table in a form that we do not read, such as arm64e's fixups, only leaves more bytes unexplained.
fn unless_unsupported<T: Default>(table: Result<T>) -> Result<T> {
    table.or_else(|error| if error.kind() == ErrorKind::Refused { Ok(T::default()) } else { Err(error) })
}

fn exports(image: &Image<'_>) -> Result<Vec<(Addr, usize)>> {
    let (mut exports, mut previous) = (Vec::new(), Vec::new());
    for_each_export(image, |export| {
        // The prefix that a name shares with the name before it is in the trie already.
        let shared = std::iter::zip(export.name.iter(), &previous).take_while(|(a, b)| a == b).count();
        exports.extend(export.addresses().next().map(|addr| (addr, export.name.len() - shared + TRIE_NODE_SIZE)));
        previous = export.name.into_owned();
    })?;
    Ok(exports)
}
