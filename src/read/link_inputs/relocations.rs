//! An object's relocations, with the records of each combined into one value.
//!
//! On disk, an addend may lie in the bytes at the place, or in an `ADDEND` record before the real one. A
//! difference takes a `SUBTRACTOR` record and an `UNSIGNED` one. A record that names a section instead of a
//! symbol leaves the target's address within the object in the bytes at the place.

use std::borrow::Cow;
use std::cmp::Reverse;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::relocation::{
    ARM64_RELOC_ADDEND, ARM64_RELOC_BRANCH26, ARM64_RELOC_PAGE21, ARM64_RELOC_PAGEOFF12, ARM64_RELOC_SUBTRACTOR,
    ARM64_RELOC_UNSIGNED, X86_64_RELOC_BRANCH, X86_64_RELOC_SIGNED_1, X86_64_RELOC_SIGNED_2, X86_64_RELOC_SIGNED_4,
    X86_64_RELOC_SUBTRACTOR,
};

use super::Object;
use crate::error::{Error, Result, error};
use crate::read::Section;
use crate::reloc::macho_arm64::explicit_addend;

/// `UNSIGNED` has this number on both architectures.
const UNSIGNED: u8 = ARM64_RELOC_UNSIGNED;

/// What a relocation counts from. The index is always in range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Referent {
    /// An index into [`Object::symbols`].
    Symbol(u32),
    /// The start of a section: an index, from 0, into the object's sections.
    Section(u32),
}

/// A field that must refer to `referent + addend`, less `subtrahend` if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation {
    /// The field's offset from the start of the section. The whole field lies inside the section.
    pub offset: u32,
    /// `ARM64_RELOC_*` or `X86_64_RELOC_*`. A difference, which takes two records, has the `SUBTRACTOR` type.
    pub r_type: u8,
    /// In bytes: 4 or 8, or 1 for a short x86-64 branch.
    pub size: u8,
    pub pcrel: bool,
    pub referent: Referent,
    pub subtrahend: Option<Referent>,
    /// `referent + addend` is always the address that is meant. That holds for `SIGNED_1`, `_2` and `_4`
    /// too, whose fields store a distance from the end of the instruction.
    pub addend: i64,
}

/// A relocation of the kinds that make up nine tenths of an arm64 link: a call, an `adrp` or its partner,
/// which refers to a symbol and has no addend. Passes that care for speed have a fast path for these.
#[derive(Clone, Copy)]
pub struct Common {
    /// The whole instruction lies inside the section.
    pub offset: u32,
    pub r_type: u8,
    /// An index into [`Object::symbols`].
    pub symbol: u32,
}

impl From<Common> for Relocation {
    #[inline(always)]
    fn from(Common { offset, r_type, symbol }: Common) -> Self {
        let (pcrel, referent) = (r_type != ARM64_RELOC_PAGEOFF12, Referent::Symbol(symbol));
        Self { offset, r_type, size: 4, pcrel, referent, subtrahend: None, addend: 0 }
    }
}

/// A `relocation_info`.
#[derive(Clone, Copy)]
struct Record {
    offset: u32,
    info: u32,
}

impl Record {
    #[inline]
    fn decode(bytes: &[u8; 8]) -> Self {
        let both = u64::from_le_bytes(*bytes);
        Self { offset: both as u32, info: (both >> 32) as u32 }
    }

    fn number(self) -> u32 {
        self.info & 0xff_ffff
    }

    fn pcrel(self) -> bool {
        self.info >> 24 & 1 == 1
    }

    fn size(self) -> u8 {
        1 << (self.info >> 25 & 3)
    }

    fn names_symbol(self) -> bool {
        self.info >> 27 & 1 == 1
    }

    fn r_type(self) -> u8 {
        (self.info >> 28) as u8
    }
}

/// Why a record cannot be read. This is much smaller than an [`Error`], which keeps the usual case fast.
#[derive(Clone, Copy)]
enum Fault {
    Unpaired,
    Outside { size: u8 },
    NeedsSymbol,
    NoReferent { number: u32 },
}

impl Fault {
    #[cold]
    fn at(self, section: &Section, record: Record) -> Error {
        let cause = match self {
            Self::Unpaired => "the second record of its pair is missing".into(),
            Self::Outside { size } => format!("its field of {size} bytes is too small, or lies outside the section"),
            Self::NeedsSymbol => "its type must name a symbol, but it names a section".into(),
            Self::NoReferent { number } => format!("it names symbol or section {number}, which does not exist"),
        };
        error!(Malformed, "the relocation at {}+{:#x}: {cause}", section.full_name(), record.offset)
    }
}

/// The relocations of one section, to be taken in the order of their offsets.
pub struct Ascending<'s> {
    object: &'s Object<'s>,
    section: &'s Section<'s>,
    /// The records in descending order, as assemblers write them. They are taken from the end.
    records: Cow<'s, [[u8; 8]]>,
    left: usize,
}

impl Ascending<'_> {
    /// Takes the next relocation, if its offset is less than `end`.
    #[inline(always)]
    pub fn next_before(&mut self, end: u64) -> Option<Result<Relocation>> {
        let (last, before) = self.records[..self.left].split_last()?;
        let last = Some(Record::decode(last)).filter(|last| u64::from(last.offset) < end)?;
        let prefix = before.last().map(Record::decode).filter(|&record| self.object.is_prefix(record));
        self.left -= 1 + usize::from(prefix.is_some());
        let first = prefix.unwrap_or(last);
        let folded = self.object.fold(self.section, first, || prefix.and(Some(last)));
        Some(folded.map_err(|fault| fault.at(self.section, first)))
    }

    /// As [`Ascending::next_before`], but only if the next relocation is a [`Common`] one.
    #[inline(always)]
    pub fn next_common_before(&mut self, end: u64) -> Option<Common> {
        let (last, before) = self.records[..self.left].split_last()?;
        let common = self.object.common(self.section, Record::decode(last))?;
        if u64::from(common.offset) + 4 > end
            || before.last().is_some_and(|record| self.object.is_prefix(Record::decode(record)))
        {
            return None;
        }
        self.left -= 1;
        Some(common)
    }

    /// Skips the relocations whose offsets are less than `start`.
    #[inline]
    pub fn skip_to(&mut self, start: u64) {
        let is_before = |record: &&[u8; 8]| u64::from(Record::decode(record).offset) < start;
        self.left -= self.records[..self.left].iter().rev().take_while(is_before).count();
    }
}

impl Iterator for Ascending<'_> {
    type Item = Result<Relocation>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.next_before(u64::MAX)
    }
}

/// The relocations of one section, in file order, which usually descends.
pub struct Relocations<'s> {
    object: &'s Object<'s>,
    section: &'s Section<'s>,
    records: std::slice::Iter<'s, [u8; 8]>,
}

impl Relocations<'_> {
    /// Consumes [`Common`] relocations for as long as `take` accepts them.
    #[inline(always)]
    pub fn take_common(&mut self, mut take: impl FnMut(Common) -> bool) {
        while let [record, rest @ ..] = self.records.as_slice()
            && self.object.common(self.section, Record::decode(record)).is_some_and(&mut take)
        {
            self.records = rest.iter();
        }
    }
}

impl Iterator for Relocations<'_> {
    type Item = Result<Relocation>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let first = Record::decode(self.records.next()?);
        let folded = self.object.fold(self.section, first, || self.records.next().map(Record::decode));
        Some(folded.map_err(|fault| fault.at(self.section, first)))
    }
}

impl Object<'_> {
    /// The relocations of one of this object's sections.
    pub fn relocations<'s>(&'s self, section: &'s Section) -> Result<Relocations<'s>> {
        Ok(Relocations { object: self, section, records: self.records(section)?.iter() })
    }

    /// As [`Object::relocations`], in the order of their offsets.
    pub fn ascending_relocations<'s>(&'s self, section: &'s Section) -> Result<Ascending<'s>> {
        let (mut records, key) =
            (Cow::from(self.records(section)?), |record: &_| Reverse(Record::decode(record).offset));
        if !records.is_sorted_by_key(key) {
            // The sort is stable, which keeps each pair together.
            records.to_mut().sort_by_key(key);
        }
        Ok(Ascending { object: self, section, left: records.len(), records })
    }

    fn records(&self, section: &Section) -> Result<&[[u8; 8]]> {
        let size = u64::from(section.header.nreloc) * 8;
        Ok(self.image.bytes(section.header.reloff.into(), size, "a relocation table")?.as_chunks().0)
    }

    #[inline(always)]
    fn is_arm64(&self) -> bool {
        self.image.header.cputype == CPU_TYPE_ARM64
    }

    #[inline(always)]
    fn common(&self, section: &Section, record: Record) -> Option<Common> {
        let (offset, r_type, symbol) = (record.offset, record.r_type(), record.number());
        let is_common = matches!(r_type, ARM64_RELOC_BRANCH26 | ARM64_RELOC_PAGE21 | ARM64_RELOC_PAGEOFF12)
            & (record.pcrel() == (r_type != ARM64_RELOC_PAGEOFF12))
            & (record.size() == 4)
            & record.names_symbol();
        let is_in_range = (symbol as usize) < self.symbols.entries.len() && offset as usize + 4 <= section.data.len();
        (is_common && is_in_range && self.is_arm64()).then_some(Common { offset, r_type, symbol })
    }

    /// Whether a record only modifies the next one.
    #[inline(always)]
    fn is_prefix(&self, record: Record) -> bool {
        match self.is_arm64() {
            true => matches!(record.r_type(), ARM64_RELOC_ADDEND | ARM64_RELOC_SUBTRACTOR),
            false => record.r_type() == X86_64_RELOC_SUBTRACTOR,
        }
    }

    #[inline(always)]
    fn fold(
        &self,
        section: &Section,
        first: Record,
        next: impl FnOnce() -> Option<Record>,
    ) -> Result<Relocation, Fault> {
        let arm64 = self.is_arm64();
        let (mut record, mut r_type, mut subtrahend, mut addend) = (first, first.r_type(), None, 0);
        if self.is_prefix(first) {
            record = next().filter(|next| next.offset == first.offset).ok_or(Fault::Unpaired)?;
            match (r_type, record.r_type()) {
                (ARM64_RELOC_ADDEND, ARM64_RELOC_BRANCH26 | ARM64_RELOC_PAGE21 | ARM64_RELOC_PAGEOFF12) => {
                    (r_type, addend) = (record.r_type(), explicit_addend(first.number()));
                }
                (ARM64_RELOC_ADDEND, _) => return Err(Fault::Unpaired),
                (_, UNSIGNED) => subtrahend = Some(self.referent(first)?),
                _ => return Err(Fault::Unpaired),
            }
        }
        let (offset, size, pcrel) = (record.offset, record.size(), record.pcrel());
        let is_legal_size = size >= 4 || !arm64 && size == 1 && r_type == X86_64_RELOC_BRANCH;
        let field = section.data.get(offset as usize..offset as usize + size as usize);
        let field = field.filter(|_| is_legal_size).ok_or(Fault::Outside { size })?;
        let mut relocation =
            Relocation { offset, r_type, size, pcrel, referent: self.referent(record)?, subtrahend, addend };
        if !arm64 || record.r_type() == UNSIGNED {
            relocation.addend = self.stored_addend(section, &relocation, field);
        } else if !record.names_symbol() {
            return Err(Fault::NeedsSymbol);
        }
        Ok(relocation)
    }

    #[inline(always)]
    fn referent(&self, record: Record) -> Result<Referent, Fault> {
        let number = record.number();
        match record.names_symbol() {
            true if (number as usize) < self.symbols.entries.len() => Ok(Referent::Symbol(number)),
            false if (1..=self.image.sections.len()).contains(&(number as usize)) => Ok(Referent::Section(number - 1)),
            _ => Err(Fault::NoReferent { number }),
        }
    }

    /// The addend that `field` holds, with the object's own section addresses taken out.
    #[inline(always)]
    fn stored_addend(&self, section: &Section, relocation: &Relocation, field: &[u8]) -> i64 {
        let stored = match *field {
            [byte] => (byte as i8).into(),
            [a, b, c, d] => i32::from_le_bytes([a, b, c, d]).into(),
            _ => field.first_chunk().copied().map_or(0, i64::from_le_bytes),
        };
        let old_address = |referent| match referent {
            Referent::Section(index) => self.image.sections[index as usize].addr.0,
            Referent::Symbol(_) => 0,
        };
        let immediate_size = match relocation.r_type {
            X86_64_RELOC_SIGNED_1 => 1,
            X86_64_RELOC_SIGNED_2 => 2,
            X86_64_RELOC_SIGNED_4 => 4,
            _ => 0,
        };
        let origin = match (relocation.referent, relocation.subtrahend) {
            (_, Some(subtrahend)) => old_address(subtrahend),
            (Referent::Section(_), None) if relocation.pcrel => {
                (section.addr + (u64::from(relocation.offset) + u64::from(relocation.size))).0
            }
            _ => 0,
        };
        stored.wrapping_add(immediate_size).wrapping_add_unsigned(origin.wrapping_sub(old_address(relocation.referent)))
    }
}
