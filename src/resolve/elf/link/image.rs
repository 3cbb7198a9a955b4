//! The bytes of the linked file.

use goblin::elf32::header::{self, EM_ARM, ET_DYN, ET_EXEC};
use goblin::elf32::program_header::{self as ph, PF_R, PF_W, PF_X};
use goblin::elf32::section_header as sh;
use goblin::elf32::sym;
use memmap2::MmapMut;
use rayon::prelude::*;

use super::dynamic::Strings;
use super::layout::{EXIDX, Loaded, Output, PAGE, Piece, Segment};
use super::{ElfLink, bytes_of};
use crate::addr::Addr;
use crate::error::{Result, in_order};
use crate::reloc::{Operands, elf_arm};
use crate::resolve::elf::file::SHT_ARM_EXIDX;
use crate::resolve::elf::program::{Definition, SymbolId};

const EF_ARM_EABI_VER5: u32 = 0x0500_0000;
const EXIDX_CANTUNWIND: u32 = 1;

/// What follows the sections in the file: the symbols, the strings and the section table.
struct Trailer {
    /// Where `bytes` start in the file.
    start: usize,
    bytes: Vec<u8>,
    /// Where the section table is in the file.
    sections_at: u32,
    section_count: usize,
}

/// The contents of `.symtab` and `.strtab`.
struct SymbolTable {
    entries: Vec<u8>,
    strings: Strings,
    /// How many entries at the start are local.
    locals: u32,
}

impl ElfLink<'_> {
    pub fn image(&self) -> Result<MmapMut> {
        let entry = self.entry_point()?;
        let Trailer { start, bytes: trailer, sections_at, section_count } = self.trailer();
        // A large alignment can make most of the image padding, which takes no memory in a mapping.
        let mut image = MmapMut::map_anon(start + trailer.len())?;
        self.fill(&mut image[..self.layout.file_size as usize])?;
        image[start..].copy_from_slice(&trailer);
        let segments = self.program_headers();
        let e_type = if self.mode.shared { ET_DYN } else { ET_EXEC };
        let halves = |low: usize, high: usize| (high << 16 | low) as u32;
        let header = [
            u32::from_le_bytes(*header::ELFMAG),
            u32::from_le_bytes([header::ELFCLASS32, header::ELFDATA2LSB, header::EV_CURRENT, 0]),
            0,
            0,
            halves(e_type.into(), EM_ARM.into()),
            header::EV_CURRENT.into(),
            entry,
            header::SIZEOF_EHDR as u32,
            sections_at,
            self.program.libraries.first().map_or(EF_ARM_EABI_VER5, |library| library.flags),
            halves(header::SIZEOF_EHDR, ph::SIZEOF_PHDR),
            halves(segments.len(), sh::SIZEOF_SHDR),
            halves(section_count, section_count - 1),
        ];
        let headers = bytes_of(header.into_iter().chain(segments.into_iter().flatten()));
        image[..headers.len()].copy_from_slice(&headers);
        Ok(image)
    }

    /// Writes every piece of every section, in parallel.
    fn fill(&self, image: &mut [u8]) -> Result<()> {
        let (mut rest, mut jobs) = (image, Vec::new());
        for output in self.layout.outputs.iter().rev().filter(|output| output.is_stored()) {
            for &(piece, offset) in output.pieces.iter().rev() {
                let (before, room) = rest.split_at_mut((output.offset + offset) as usize);
                jobs.push((piece, output.addr + offset, room));
                rest = before;
            }
        }
        jobs.reverse();
        in_order(jobs.into_par_iter().map(|(piece, addr, room)| self.write(piece, addr, room))).map(drop)
    }

    fn write(&self, piece: Piece, addr: Addr, room: &mut [u8]) -> Result<()> {
        let mut put = |offset: usize, bytes: &[u8]| room[offset..][..bytes.len()].copy_from_slice(bytes);
        match piece {
            Piece::Table(table) => put(0, &self.table(table)),
            Piece::Veneers(pool) => put(0, &bytes_of(self.veneer_words(&self.layout.pools[pool]))),
            Piece::CannotUnwind(code, offset) => {
                put(4, &EXIDX_CANTUNWIND.to_le_bytes());
                let operands =
                    Operands { s: self.layout.placements[code].addr + offset, p: addr, ..Operands::default() };
                let misfit = |misfit| elf_arm::PREL31.error("the unwind table", self.program.place(code, 0), misfit);
                elf_arm::PREL31.apply(room, 0, &operands).map_err(misfit)?;
            }
            Piece::Input(section) => {
                put(0, self.program.sections[section].data);
                for site in self.program.sites(section) {
                    let site = site?;
                    let patch = self.resolve(&site)?;
                    if !site.is_marker() {
                        put(site.offset, patch.bytes());
                    }
                }
            }
        }
        Ok(())
    }

    fn program_headers(&self) -> Vec<[u32; 8]> {
        let layout = &self.layout;
        let entry = |p_type, flags, start: Addr, stored: u64, size: u64, align: u64| {
            let (offset, addr) = ((start - layout.base) as u32, start.0 as u32);
            [p_type, offset, addr, addr, stored as u32, size as u32, flags, align as u32]
        };
        let section = |p_type, name: &[u8], flags| {
            let output = &layout.outputs[layout.index_of(name)?];
            Some(entry(p_type, flags, output.addr, output.size, output.size, 4))
        };
        let mut headers = Vec::from_iter(section(ph::PT_INTERP, b".interp", PF_R));
        let mut relro = None;
        // A loader honours an alignment above a page only if the segments ask for it.
        let greatest_align = layout.outputs.iter().map(|output| output.align).fold(PAGE, u64::max);
        let align = 1 << (greatest_align | layout.base.0).trailing_zeros();
        for Loaded { segment, range, stored } in layout.segments().filter(|loaded| !loaded.range.is_empty()) {
            let size = range.end.0 - range.start.0;
            let flags = match segment {
                Segment::Code => PF_R | PF_X,
                Segment::Relocated | Segment::Writable => PF_R | PF_W,
                Segment::ReadOnly | Segment::Unloaded => PF_R,
            };
            headers.push(entry(ph::PT_LOAD, flags, range.start, stored, size, align));
            if segment == Segment::Relocated {
                relro = Some(entry(ph::PT_GNU_RELRO, PF_R, range.start, stored, size.next_multiple_of(PAGE), 1));
            }
        }
        let tls = layout.origins.tls;
        let tls_size = |of: fn(&&Output) -> bool| {
            layout
                .outputs
                .iter()
                .filter(|output| output.is_thread_local())
                .rfind(of)
                .map(|last| last.range().end.0 - tls.0)
        };
        let stored = tls_size(|output| output.is_stored()).unwrap_or(0);
        headers.extend(
            tls_size(|_| true).map(|size| entry(ph::PT_TLS, PF_R, tls, stored, size, layout.origins.tls_align)),
        );
        headers.extend(section(ph::PT_DYNAMIC, b".dynamic", PF_R | PF_W));
        headers.extend(section(ph::PT_ARM_EXIDX, EXIDX, PF_R));
        headers.extend(relro);
        headers.push([ph::PT_GNU_STACK, 0, 0, 0, 0, 0, PF_R | PF_W, 0]);
        let size = ((headers.len() + 1) * ph::SIZEOF_PHDR) as u64;
        headers.insert(0, entry(ph::PT_PHDR, PF_R, layout.base + header::SIZEOF_EHDR as u64, size, size, 4));
        headers
    }

    fn trailer(&self) -> Trailer {
        let mut names = Strings::default();
        let mut headers = vec![[0; 10]];
        headers.extend(self.layout.outputs.iter().map(|output| self.section_header(output, names.add(output.name))));
        let SymbolTable { entries: symbols, strings, locals } = self.symbol_table();
        let [symtab, strtab, shstrtab] = [".symtab", ".strtab", ".shstrtab"].map(|name| names.add(name.as_bytes()));
        let tables = [
            (symtab, sh::SHT_SYMTAB, symbols, headers.len() as u32 + 1, locals, sym::SIZEOF_SYM as u32),
            (strtab, sh::SHT_STRTAB, strings.bytes, 0, 0, 0),
            (shstrtab, sh::SHT_STRTAB, names.bytes, 0, 0, 0),
        ];
        let (start, mut bytes) = ((self.layout.file_size as usize).next_multiple_of(4), Vec::new());
        for (name, sh_type, table, link, info, entry_size) in tables {
            headers.push([
                name,
                sh_type,
                0,
                0,
                (start + bytes.len()) as u32,
                table.len() as u32,
                link,
                info,
                4,
                entry_size,
            ]);
            bytes.extend(table);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
        }
        let (sections_at, section_count) = ((start + bytes.len()) as u32, headers.len());
        bytes.extend(bytes_of(headers.into_iter().flatten()));
        Trailer { start, bytes, sections_at, section_count }
    }

    fn section_header(&self, output: &Output, name: u32) -> [u32; 10] {
        let number = |name: &[u8]| self.layout.index_of(name).map_or(0, |index| index as u32 + 1);
        let (link, info, entry_size) = match output.sh_type {
            sh::SHT_DYNSYM => (number(b".dynstr"), 1, sym::SIZEOF_SYM as u32),
            sh::SHT_HASH => (number(b".dynsym"), 0, 4),
            sh::SHT_GNU_VERSYM => (number(b".dynsym"), 0, 2),
            sh::SHT_GNU_VERNEED => (number(b".dynstr"), self.dynamic.libraries_with_versions(), 0),
            sh::SHT_REL => (number(b".dynsym"), 0, 8),
            sh::SHT_DYNAMIC => (number(b".dynstr"), 0, 8),
            SHT_ARM_EXIDX => (number(b".text"), 0, 0),
            _ => (0, 0, 0),
        };
        let [addr, offset, size, align] = [output.addr.0, output.offset, output.size, output.align].map(|n| n as u32);
        [name, output.sh_type, output.flags, addr, offset, size, link, info, align, entry_size]
    }

    fn symbol_table(&self) -> SymbolTable {
        let symbols = self.program.symbols.iter().enumerate().filter(|(_, symbol)| {
            let unnamed = symbol.name.is_empty() || symbol.name.starts_with(b".L");
            !unnamed && symbol.kind != sym::STT_SECTION && symbol.definition != Definition::Discarded
        });
        let (locals, globals): (Vec<_>, Vec<_>) = symbols.partition(|(_, symbol)| symbol.binding == sym::STB_LOCAL);
        let mut strings = Strings::default();
        let entries =
            locals.iter().chain(&globals).flat_map(|(id, symbol)| self.symbol_entry(*id, strings.add(symbol.name)));
        SymbolTable { entries: bytes_of([0; 4].into_iter().chain(entries)), strings, locals: locals.len() as u32 + 1 }
    }

    pub(super) fn symbol_entry(&self, id: SymbolId, name: u32) -> [u32; 4] {
        let symbol = &self.program.symbols[id];
        let section = match symbol.definition {
            Definition::InSection(section, _) => self.layout.placements[section].output as u32 + 1,
            Definition::StartOf(name) | Definition::EndOf(name) => self.layout.index_of(name).unwrap_or(0) as u32 + 1,
            Definition::Absolute(_) => sh::SHN_ABS,
            _ => sh::SHN_UNDEF,
        };
        let (mut value, mut kind) = (self.definition(id).pointer(), symbol.kind);
        if self.plt_entry(id).is_some() && (self.needs.canonical.contains(&id) || !self.is_preemptible(id)) {
            (value, kind) = (self.address(id).pointer(), sym::STT_FUNC);
        } else if kind == sym::STT_TLS && section != sh::SHN_UNDEF {
            value = value.wrapping_sub(self.layout.origins.tls.0 as u32);
        }
        [
            name,
            value,
            symbol.size,
            section << 16 | u32::from(symbol.visibility) << 8 | u32::from(symbol.binding << 4 | kind),
        ]
    }
}
