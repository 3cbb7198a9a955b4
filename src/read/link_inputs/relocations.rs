//! An object's relocations, each folded into one value.
//!
//! On disk an addend may lie in the bytes at the place, or in an `ADDEND` record before the real
//! one, and a difference takes a `SUBTRACTOR` record and an `UNSIGNED` one. A record that names a
//! section instead of a symbol leaves the target's old address in the bytes.

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::relocation::{
    ARM64_RELOC_ADDEND, ARM64_RELOC_BRANCH26, ARM64_RELOC_PAGE21, ARM64_RELOC_PAGEOFF12, ARM64_RELOC_SUBTRACTOR,
    ARM64_RELOC_UNSIGNED, X86_64_RELOC_BRANCH, X86_64_RELOC_SIGNED_1, X86_64_RELOC_SIGNED_2, X86_64_RELOC_SIGNED_4,
    X86_64_RELOC_SUBTRACTOR,
};

use super::Object;
use crate::error::{Context, Result, bail, error};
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
    /// From the start of the section. The whole field lies inside it.
    pub offset: u32,
    /// `ARM64_RELOC_*` or `X86_64_RELOC_*`. A folded difference has the `SUBTRACTOR` type.
    pub r_type: u8,
    /// In bytes: 4 or 8, or 1 for a short x86-64 branch.
    pub size: u8,
    pub pcrel: bool,
    pub referent: Referent,
    pub subtrahend: Option<Referent>,
    /// For `SIGNED_1`, `_2` and `_4` too, `referent + addend` is the address that is meant: the
    /// field holds its distance from the end of the instruction.
    pub addend: i64,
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

impl Object<'_> {
    /// The relocations of one of this object's sections, in file order, which usually descends.
    #[inline]
    pub fn relocations<'s>(&'s self, section: &'s Section) -> Result<impl Iterator<Item = Result<Relocation>> + 's> {
        let size = u64::from(section.header.nreloc) * 8;
        let table = self.image.bytes(section.header.reloff.into(), size, "a relocation table")?;
        let mut records = table.as_chunks().0.iter().map(Record::decode);
        Ok(std::iter::from_fn(
            #[inline(always)]
            move || {
                let first = records.next()?;
                let place = || format!("the relocation at {}+{:#x}", section.full_name(), first.offset);
                Some(self.fold(section, first, &mut records).context(place))
            },
        ))
    }

    #[inline(always)]
    fn fold(&self, section: &Section, first: Record, rest: &mut impl Iterator<Item = Record>) -> Result<Relocation> {
        let arm64 = self.image.header.cputype == CPU_TYPE_ARM64;
        let mut partner = |types: &[u8]| {
            let fits = |next: &Record| next.offset == first.offset && types.contains(&next.r_type());
            rest.next().filter(fits).ok_or_else(|| error!(Malformed, "the second record of its pair is missing"))
        };
        let (mut record, mut r_type, mut subtrahend, mut addend) = (first, first.r_type(), None, 0);
        if arm64 && r_type == ARM64_RELOC_ADDEND {
            record = partner(&[ARM64_RELOC_BRANCH26, ARM64_RELOC_PAGE21, ARM64_RELOC_PAGEOFF12])?;
            (r_type, addend) = (record.r_type(), explicit_addend(first.number()));
        } else if r_type == if arm64 { ARM64_RELOC_SUBTRACTOR } else { X86_64_RELOC_SUBTRACTOR } {
            record = partner(&[UNSIGNED])?;
            subtrahend = Some(self.referent(first)?);
        }
        let (offset, size, pcrel) = (record.offset, record.size(), record.pcrel());
        let is_legal_size = size >= 4 || !arm64 && size == 1 && r_type == X86_64_RELOC_BRANCH;
        let Some(field) = section.data.get(offset as usize..offset as usize + size as usize).filter(|_| is_legal_size)
        else {
            bail!(Malformed, "its field of {size} bytes is too small, or lies outside the section");
        };
        let mut relocation =
            Relocation { offset, r_type, size, pcrel, referent: self.referent(record)?, subtrahend, addend };
        if !arm64 || record.r_type() == UNSIGNED {
            relocation.addend = self.stored_addend(section, &relocation, field);
        } else if !record.names_symbol() {
            bail!(Malformed, "its type must name a symbol, but it names a section");
        }
        Ok(relocation)
    }

    #[inline]
    fn referent(&self, record: Record) -> Result<Referent> {
        let number = record.number();
        match record.names_symbol() {
            true if (number as usize) < self.symbols.entries.len() => Ok(Referent::Symbol(number)),
            false if (1..=self.image.sections.len()).contains(&(number as usize)) => Ok(Referent::Section(number - 1)),
            _ => Err(error!(Malformed, "it names symbol or section {number}, which does not exist")),
        }
    }

    /// The addend that `field` holds, with the object's own section addresses taken out.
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
