//! The layout of `__LINKEDIT`, and the load-command fields that point into it.
//!
//! Apple's `strip` and `codesign_allocate` accept only one order of tables, with no gaps between
//! them, and dyld wants each aligned. So a table's padding is counted in its size.

use std::borrow::Cow;
use std::ops::Range;

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::*;
use goblin::mach::symbols::SIZEOF_NLIST_64;
use scroll::{LE, Pread, Pwrite};

use crate::error::{Context, Result, bail};
use crate::read::Image;

const LC_ATOM_INFO: u32 = 0x36;

/// The tables, in the order that they are laid out. The signature follows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Rebase,
    Bind,
    WeakBind,
    LazyBind,
    ChainedFixups,
    Exports,
    SplitInfo,
    FunctionStarts,
    DataInCode,
    AtomInfo,
    SigningRequirements,
    Hints,
    Symbols,
    IndirectSymbols,
    Strings,
}

const TABLES: usize = Table::Strings as usize + 1;

impl Table {
    /// The size of what its load command counts.
    fn unit(self) -> usize {
        match self {
            Self::Symbols => SIZEOF_NLIST_64,
            Self::IndirectSymbols => 4,
            _ => 1,
        }
    }

    /// The tables that a load command points to, with the position of each offset. A count follows it.
    fn in_command(kind: u32) -> &'static [(Self, usize)] {
        match kind {
            LC_DYLD_INFO | LC_DYLD_INFO_ONLY => {
                &[(Self::Rebase, 8), (Self::Bind, 16), (Self::WeakBind, 24), (Self::LazyBind, 32), (Self::Exports, 40)]
            }
            LC_DYLD_CHAINED_FIXUPS => &[(Self::ChainedFixups, 8)],
            LC_DYLD_EXPORTS_TRIE => &[(Self::Exports, 8)],
            LC_SEGMENT_SPLIT_INFO => &[(Self::SplitInfo, 8)],
            LC_FUNCTION_STARTS => &[(Self::FunctionStarts, 8)],
            LC_DATA_IN_CODE => &[(Self::DataInCode, 8)],
            LC_ATOM_INFO => &[(Self::AtomInfo, 8)],
            LC_DYLIB_CODE_SIGN_DRS => &[(Self::SigningRequirements, 8)],
            LC_LINKER_OPTIMIZATION_HINT => &[(Self::Hints, 8)],
            LC_SYMTAB => &[(Self::Symbols, 8), (Self::Strings, 16)],
            LC_DYSYMTAB => &[(Self::IndirectSymbols, 56)],
            _ => &[],
        }
    }
}

/// The content of `__LINKEDIT`, up to the signature.
#[derive(Clone, Default)]
pub struct Linkedit<'a> {
    tables: [Cow<'a, [u8]>; TABLES],
}

impl<'a> Linkedit<'a> {
    /// The tables that an image has now.
    pub fn of(image: &Image<'a>) -> Result<Self> {
        if let Some(command) = image.command(LC_DYSYMTAB) {
            let table: DysymtabCommand = command.parse()?;
            if [table.ntoc, table.nmodtab, table.nextrefsyms, table.nextrel, table.nlocrel] != [0; 5] {
                bail!(Refused, "LC_DYSYMTAB lists modules or relocations");
            }
        }
        let mut linkedit = Self::default();
        for command in &image.commands {
            let name = cmd_to_str(command.kind);
            for &(table, at) in Table::in_command(command.kind) {
                let field = |at| command.bytes.pread_with::<u32>(at, LE).map(u64::from).context(|| name);
                let bytes = image.bytes(field(at)?, field(at + 4)? * table.unit() as u64, name)?;
                if !bytes.is_empty() {
                    linkedit.set(table, bytes);
                }
            }
        }
        Ok(linkedit)
    }

    pub fn set(&mut self, table: Table, bytes: impl Into<Cow<'a, [u8]>>) {
        self.tables[table as usize] = bytes.into();
    }

    pub fn get(&self, table: Table) -> &[u8] {
        &self.tables[table as usize]
    }

    /// A multiple of eight.
    pub fn size(&self) -> usize {
        self.extent(Table::Strings).end
    }

    /// Where a table lies in the segment, with its padding.
    pub fn extent(&self, table: Table) -> Range<usize> {
        let room = |bytes: &[u8]| bytes.len().next_multiple_of(8);
        let start = self.tables[..table as usize].iter().map(|bytes| room(bytes)).sum();
        start..start + room(self.get(table))
    }

    /// The segment's bytes, in order.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.tables.iter().flat_map(|bytes| [&bytes[..], &[0; 8][..bytes.len().wrapping_neg() % 8]])
    }

    /// Fills the first [`size`](Self::size) bytes of `out`.
    pub fn write(&self, out: &mut [u8]) {
        let mut at = 0;
        for piece in self.pieces() {
            out[at..][..piece.len()].copy_from_slice(piece);
            at += piece.len();
        }
    }

    /// Points the load commands in `header`, the start of an image, at these tables, given the
    /// segment's file offset. The segment's own command and the signature's are left to the caller.
    pub fn update_commands(&self, header: &mut [u8], file_offset: usize) -> Result<()> {
        if u32::try_from(file_offset + self.size()).is_err() {
            bail!(Refused, "__LINKEDIT would end past 4 GiB");
        }
        let mut command = SIZEOF_HEADER_64;
        for _ in 0..header.pread_with::<u32>(16, LE)? {
            let kind = header.pread_with(command, LE)?;
            for &(table, at) in Table::in_command(kind) {
                let extent = self.extent(table);
                let count = if table.unit() == 1 { extent.len() } else { self.get(table).len() / table.unit() };
                // These two commands give an absent table no offset; the others give it an empty range.
                let absent = count == 0 && matches!(kind, LC_DYLD_INFO | LC_DYLD_INFO_ONLY | LC_DYSYMTAB);
                header.pwrite_with(if absent { 0 } else { (file_offset + extent.start) as u32 }, command + at, LE)?;
                header.pwrite_with(count as u32, command + at + 4, LE)?;
            }
            command += header.pread_with::<u32>(command + 4, LE)? as usize;
        }
        Ok(())
    }
}
