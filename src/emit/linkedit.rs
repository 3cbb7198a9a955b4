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

use super::commands::{Extent, move_segment};
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::{Image, LC_ATOM_INFO};
use crate::sign::Fresh;

const SIGNATURE_ALIGN: usize = 16;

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
    /// The size of the unit in which the table's load command counts it.
    fn unit(self) -> usize {
        match self {
            Self::Symbols => SIZEOF_NLIST_64,
            Self::IndirectSymbols => 4,
            _ => 1,
        }
    }

    /// The tables that a load command points to, each with the position of its offset field. A count
    /// follows that field.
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

    /// The size of all the tables, which is a multiple of eight.
    pub fn size(&self) -> usize {
        self.extent(Table::Strings).end
    }

    /// Where a table lies in the segment, with its padding.
    pub fn extent(&self, table: Table) -> Range<usize> {
        let room = |bytes: &[u8]| bytes.len().next_multiple_of(8);
        let start = self.tables[..table as usize].iter().map(|bytes| room(bytes)).sum();
        start..start + room(self.get(table))
    }

    /// Lays out the tables and the signature, for a segment that starts at `offset` in its slice and is
    /// mapped in pages of `page` bytes.
    pub fn place(&self, offset: usize, signature: Option<&Fresh>, page: u64) -> Result<LinkeditPlace> {
        let tables_end = offset + self.size();
        let signature = signature.map_or(tables_end..tables_end, |signature| {
            let start = tables_end.next_multiple_of(SIGNATURE_ALIGN);
            start..start + signature.size(start)
        });
        if u32::try_from(signature.end).is_err() {
            bail!(Refused, "the image would be {} bytes, and Mach-O allows 4 GiB", signature.end);
        }
        Ok(LinkeditPlace { offset, signature, page })
    }

    /// Writes the tables into `slice`, and points its load commands at them. The caller still has to sign the slice.
    pub fn write(&self, slice: &mut [u8], place: &LinkeditPlace) -> Result<()> {
        let mut at = place.offset;
        for table in &self.tables {
            let (content, padding) = slice[at..][..table.len().next_multiple_of(8)].split_at_mut(table.len());
            content.copy_from_slice(table);
            padding.fill(0);
            at += content.len() + padding.len();
        }
        self.update_commands(slice, place)
    }

    /// Sets the extents of the tables, the signature and the segment in `header`, the start of an image.
    pub fn update_commands(&self, header: &mut [u8], place: &LinkeditPlace) -> Result<()> {
        let mut command = SIZEOF_HEADER_64;
        for _ in 0..header.pread_with::<u32>(16, LE)? {
            let kind = header.pread_with(command, LE)?;
            let mut point = |at: usize, offset: usize, count: usize| -> Result<()> {
                header.pwrite_with(offset as u32, command + at, LE)?;
                header.pwrite_with(count as u32, command + at + 4, LE)?;
                Ok(())
            };
            for &(table, at) in Table::in_command(kind) {
                let extent = self.extent(table);
                let count = if table.unit() == 1 { extent.len() } else { self.get(table).len() / table.unit() };
                // These commands give an absent table an offset of zero; the others give it an empty range.
                let absent = count == 0 && matches!(kind, LC_DYLD_INFO | LC_DYLD_INFO_ONLY | LC_DYSYMTAB);
                point(at, if absent { 0 } else { place.offset + extent.start }, count)?;
            }
            if kind == LC_CODE_SIGNATURE {
                point(8, place.signature.start, place.signature.len())?;
            } else if kind == LC_SEGMENT_64 {
                place.update_segment(header, command)?;
            }
            command += header.pread_with::<u32>(command + 4, LE)? as usize;
        }
        Ok(())
    }
}

/// Where `__LINKEDIT` lies in its slice. It is the last thing in the slice.
pub struct LinkeditPlace {
    offset: usize,
    /// The space for the signature. If there is none, this is an empty range at the end of the tables.
    signature: Range<usize>,
    page: u64,
}

impl LinkeditPlace {
    pub fn file_size(&self) -> usize {
        self.signature.end
    }

    /// Resizes the segment whose command is at `at`, if that segment is `__LINKEDIT`. Its address does not change.
    fn update_segment(&self, header: &mut [u8], at: usize) -> Result<()> {
        let segment: SegmentCommand64 = header.pread_with(at, LE)?;
        if !segment.segname.starts_with(b"__LINKEDIT\0") || segment.fileoff != self.offset as u64 {
            return Ok(());
        }
        let (offset, file_size) = (self.offset as u64, (self.file_size() - self.offset) as u64);
        let size = file_size.next_multiple_of(self.page);
        move_segment(header, at, Extent { addr: Addr(segment.vmaddr), size, offset, file_size })
    }
}
