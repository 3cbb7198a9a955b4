//! A 32-bit little-endian ARM ELF file of any type, as sections and symbols.

use goblin::elf32::header::{self, Header};
use goblin::elf32::section_header::{self as sh, SectionHeader};
use goblin::elf32::sym::{self, Sym};
use scroll::{LE, Pread};

use crate::error::{Context, Result, bail, error};
use crate::read::link_inputs::is_bitcode;

pub(super) const SHT_ARM_EXIDX: u32 = 0x7000_0001;

pub(super) struct Elf<'a> {
    pub header: Header,
    pub sections: Vec<Section<'a>>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Section<'a> {
    pub name: &'a [u8],
    pub header: SectionHeader,
    /// Empty if the section is zero-filled.
    pub data: &'a [u8],
}

#[derive(Clone, Copy, Default)]
pub(super) struct Named<'a> {
    pub name: &'a [u8],
    pub sym: Sym,
}

/// A relocation record. The addend is at the place.
#[derive(Clone, Copy)]
pub(super) struct Rel {
    pub offset: u32,
    pub r_type: u32,
    pub symbol: usize,
}

impl<'a> Elf<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let header = read_header(data)?;
        let stored = |index| {
            let at = header.e_shoff as usize + index * sh::SIZEOF_SHDR;
            let header: SectionHeader = data.pread_with(at, LE).context(|| "the section table is truncated")?;
            let stored = !matches!(header.sh_type, sh::SHT_NOBITS | sh::SHT_NULL);
            let start = header.sh_offset as usize;
            let data = if stored { data.get(start..start + header.sh_size as usize) } else { Some(&[][..]) };
            let data = data.ok_or_else(|| error!(Malformed, "section {index} passes the end of the file"))?;
            Ok(Section { name: &[], header, data })
        };
        let sections = (0..header.e_shnum.into()).map(stored).collect::<Result<_>>()?;
        let mut elf = Self { header, sections };
        let names = elf.section(header.e_shstrndx.into())?.data;
        for section in &mut elf.sections {
            section.name = string_at(names, section.header.sh_name)?;
        }
        Ok(elf)
    }

    pub fn is_object(&self) -> bool {
        self.header.e_type == header::ET_REL
    }

    pub fn section(&self, index: u32) -> Result<&Section<'a>> {
        self.sections.get(index as usize).ok_or_else(|| error!(Malformed, "section {index} does not exist"))
    }

    pub fn of_type(&self, sh_type: u32) -> impl Iterator<Item = &Section<'a>> {
        self.sections.iter().filter(move |section| section.header.sh_type == sh_type)
    }

    /// The entries of `SHT_SYMTAB` or `SHT_DYNSYM`; none if the file has no such table.
    pub fn symbols(&self, sh_type: u32) -> Result<Vec<Named<'a>>> {
        let Some(table) = self.of_type(sh_type).next() else { return Ok(Vec::new()) };
        let names = self.section(table.header.sh_link)?.data;
        let named = |entry: &[u8]| {
            let sym: Sym = entry.pread_with(0, LE)?;
            let name = string_at(names, sym.st_name)?;
            // `name@@VERSION` is the definition that plain references to `name` get.
            let plain = memchr::memchr(b'@', name).filter(|&at| name.get(at + 1) == Some(&b'@'));
            Ok(Named { name: &name[..plain.unwrap_or(name.len())], sym })
        };
        table.data.chunks_exact(sym::SIZEOF_SYM).map(named).collect()
    }
}

fn read_header(data: &[u8]) -> Result<Header> {
    if is_bitcode(data) {
        bail!(Refused, "LLVM bitcode is not supported: compile without -flto");
    } else if memchr::memmem::find(&data[..data.len().min(64)], b"GNU ld script").is_some() {
        bail!(Refused, "linker scripts are not supported: name the libraries that this one lists");
    } else if !data.starts_with(header::ELFMAG) {
        bail!(Malformed, "not an ELF file, as the other inputs are");
    }
    let header: Header = data.pread(0).context(|| "the ELF header is damaged")?;
    let (class, order) = (header.e_ident[header::EI_CLASS], header.e_ident[header::EI_DATA]);
    if (class, order, header.e_machine) != (header::ELFCLASS32, header::ELFDATA2LSB, header::EM_ARM) {
        let machine = header::machine_to_str(header.e_machine);
        bail!(Refused, "ELF for {machine} in this form is not supported, only 32-bit little-endian ARM");
    } else if header.e_shnum == 0 {
        bail!(Refused, "a file with no section table, or with 65,280 sections or more, is not supported");
    }
    Ok(header)
}

impl Section<'_> {
    pub fn has(&self, flag: u32) -> bool {
        self.header.sh_flags & flag != 0
    }

    pub fn size(&self) -> u64 {
        self.header.sh_size.into()
    }

    pub fn align(&self) -> u64 {
        self.header.sh_addralign.max(1).into()
    }
}

impl Named<'_> {
    pub fn binding(&self) -> u8 {
        sym::st_bind(self.sym.st_info)
    }

    pub fn kind(&self) -> u8 {
        sym::st_type(self.sym.st_info)
    }

    pub fn visibility(&self) -> u8 {
        sym::st_visibility(self.sym.st_other)
    }

    pub fn is_defined(&self) -> bool {
        u32::from(self.sym.st_shndx) != sh::SHN_UNDEF
    }

    pub fn is_global(&self) -> bool {
        self.binding() != sym::STB_LOCAL
    }
}

pub(super) fn string_at(table: &[u8], offset: u32) -> Result<&[u8]> {
    let string = table.get(offset as usize..).and_then(|rest| Some(&rest[..memchr::memchr(0, rest)?]));
    string.ok_or_else(|| error!(Malformed, "the name at offset {offset} passes the end of its table"))
}

pub(super) fn words(data: &[u8]) -> impl Iterator<Item = u32> {
    data.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
}

/// The word at `offset`; bytes past the end read as zero.
#[inline]
pub(super) fn word_at(data: &[u8], offset: usize) -> u32 {
    let rest = data.get(offset..).unwrap_or_default();
    let short = || rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    rest.first_chunk().map_or_else(short, |&word| u32::from_le_bytes(word))
}

pub(super) fn rels(data: &[u8]) -> impl ExactSizeIterator<Item = Rel> {
    data.as_chunks::<8>().0.iter().map(|record| {
        let info = word_at(record, 4);
        Rel { offset: word_at(record, 0), r_type: info & 0xff, symbol: (info >> 8) as usize }
    })
}
