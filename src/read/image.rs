//! The header, load commands, segments and sections of one 64-bit Mach-O file or slice.

use std::ops::Range;

use goblin::mach::constants::cputype::{CPU_SUBTYPE_ARM64_E, CPU_SUBTYPE_MASK, CPU_TYPE_ARM64};
use goblin::mach::constants::{
    S_ATTR_PURE_INSTRUCTIONS, S_ATTR_SOME_INSTRUCTIONS, S_DTRACE_DOF, S_GB_ZEROFILL, S_THREAD_LOCAL_ZEROFILL,
    S_ZEROFILL, SECTION_TYPE,
};
use goblin::mach::header::{Header64, MH_BUNDLE, MH_DSYM, MH_DYLIB, MH_EXECUTE, MH_MAGIC_64, SIZEOF_HEADER_64};
use goblin::mach::load_command::{
    LC_DYLD_INFO, LC_DYLD_INFO_ONLY, LC_SEGMENT_64, LC_UUID, LinkeditDataCommand, SIZEOF_SECTION_64,
    SIZEOF_SEGMENT_COMMAND_64, Section64, SegmentCommand64, cmd_to_str,
};
use scroll::ctx::TryFromCtx;
use scroll::{Endian, LE, Pread};

use super::{limits, structure};
use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};

/// A parsed Mach-O file: a linked image, an object or a dSYM. Every segment and section that it lists lies
/// inside [`Image::data`], and no two sections overlap.
pub struct Image<'a> {
    /// The whole slice; file offsets count from its start.
    pub data: &'a [u8],
    pub header: Header64,
    pub commands: Vec<Command<'a>>,
    pub segments: Vec<Segment<'a>>,
    /// In load-command order, so a symbol's `n_sect` is an index plus one.
    pub sections: Vec<Section<'a>>,
}

/// One load command, undecoded.
#[derive(Clone, Copy)]
pub struct Command<'a> {
    pub kind: u32,
    pub offset: usize,
    pub bytes: &'a [u8],
}

pub struct Segment<'a> {
    pub name: &'a [u8],
    pub addr: Addr,
    pub size: u64,
    pub offset: usize,
    /// The part that the file holds; the rest is zero-filled.
    pub data: &'a [u8],
    pub initial_protection: u32,
    pub flags: u32,
    /// Where its load command starts in the file.
    pub header_offset: usize,
}

pub struct Section<'a> {
    pub name: &'a [u8],
    pub segment_name: &'a [u8],
    /// An index into [`Image::segments`].
    pub segment: usize,
    pub addr: Addr,
    pub size: u64,
    pub offset: usize,
    /// The section's bytes. They are empty if the file holds none for it.
    pub data: &'a [u8],
    /// The header as stored, for its alignment, flags, relocations and reserved fields.
    pub header: Section64,
    pub header_offset: usize,
}

impl<'a> Command<'a> {
    /// Decodes the command as one of goblin's load-command structures.
    pub fn parse<T: TryFromCtx<'a, Endian, Error = scroll::Error>>(&self) -> Result<T> {
        self.bytes.pread_with(0, LE).context(|| cmd_to_str(self.kind))
    }
}

impl Segment<'_> {
    pub fn range(&self) -> Range<Addr> {
        self.addr..self.addr + self.size
    }
}

impl Section<'_> {
    pub fn range(&self) -> Range<Addr> {
        self.addr..self.addr + self.size
    }

    /// The `S_*` section type.
    pub fn kind(&self) -> u32 {
        self.header.flags & SECTION_TYPE
    }

    pub fn is_code(&self) -> bool {
        self.header.flags & (S_ATTR_PURE_INSTRUCTIONS | S_ATTR_SOME_INSTRUCTIONS) != 0
    }

    /// Whether the section holds the stubs or helpers that initialise a library on its first use.
    pub fn is_delay_init(&self) -> bool {
        matches!(self.name, b"__delay_stubs" | b"__delay_helper")
    }

    pub fn is_zerofill(&self) -> bool {
        matches!(self.kind(), S_ZEROFILL | S_GB_ZEROFILL | S_THREAD_LOCAL_ZEROFILL)
    }

    /// Whether the section is one that only the unwinder reads.
    pub fn is_unwind_table(&self) -> bool {
        self.segment_name == b"__TEXT" && matches!(self.name, b"__unwind_info" | b"__eh_frame" | b"__gcc_except_tab")
    }

    /// `__SEGMENT,__section`, for messages.
    pub fn full_name(&self) -> String {
        format!("{},{}", self.segment_name.escape_ascii(), self.name.escape_ascii())
    }
}

impl<'a> Image<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        if data.pread_with::<u32>(0, LE).ok() != Some(MH_MAGIC_64) {
            bail!(Malformed, "not a 64-bit Mach-O file");
        }
        let header: Header64 = bytes_at(data, 0, SIZEOF_HEADER_64 as u64, "the header")?.pread_with(0, LE)?;
        limits::SLICE.admit(data.len())?;
        limits::LOAD_COMMANDS.admit(header.ncmds as usize)?;
        let mut image = Self { data, header, commands: Vec::new(), segments: Vec::new(), sections: Vec::new() };
        let mut rest = image.bytes(SIZEOF_HEADER_64 as u64, header.sizeofcmds.into(), "the load command table")?;
        let mut offset = SIZEOF_HEADER_64;
        for index in 0..header.ncmds {
            let size = rest.pread_with::<u32>(4, LE).unwrap_or(0) as usize;
            let Some((bytes, after)) = rest.split_at_checked(size).filter(|_| size >= 8) else {
                bail!(Malformed, "load command {index} has an impossible size, {size}");
            };
            let command = Command { kind: bytes.pread_with(0, LE)?, offset, bytes };
            if command.kind == LC_SEGMENT_64 {
                image.add_segment(command)?;
            }
            image.commands.push(command);
            (rest, offset) = (after, offset + size);
        }
        structure::check(&image)?;
        Ok(image)
    }

    fn add_segment(&mut self, command: Command<'a>) -> Result<()> {
        let raw: SegmentCommand64 = command.parse()?;
        let name = fixed_name(&command.bytes[8..]);
        limits::SEGMENTS.admit(self.segments.len() + 1)?;
        limits::SECTIONS.admit(self.sections.len() + raw.nsects as usize)?;
        let place = || format!("segment {}", name.escape_ascii());
        let data = self.bytes(raw.fileoff, raw.filesize, "its content").context(place)?;
        let headers = command.bytes[SIZEOF_SEGMENT_COMMAND_64..].chunks_exact(SIZEOF_SECTION_64);
        if headers.len() < raw.nsects as usize || raw.vmaddr.checked_add(raw.vmsize).is_none() {
            bail!(Malformed, "{} has an impossible size or section count", place());
        }
        for (index, bytes) in headers.take(raw.nsects as usize).enumerate() {
            let header: Section64 = bytes.pread_with(0, LE)?;
            let mut section = Section {
                name: fixed_name(bytes),
                segment_name: fixed_name(&bytes[16..]),
                segment: self.segments.len(),
                addr: Addr(header.addr),
                size: header.size,
                offset: header.offset as usize,
                data: &[],
                header,
                header_offset: command.offset + SIZEOF_SEGMENT_COMMAND_64 + index * SIZEOF_SECTION_64,
            };
            if header.addr.checked_add(header.size).is_none() {
                bail!(Malformed, "section {} has an impossible size", section.full_name());
            }
            // A dSYM lists its image's sections without their bytes.
            let listed_only = self.header.filetype == MH_DSYM && header.offset == 0;
            if !section.is_zerofill() && !listed_only && header.size > 0 {
                section.data = self
                    .bytes(header.offset.into(), header.size, "its content")
                    .context(|| format!("section {}", section.full_name()))?;
            }
            self.sections.push(section);
        }
        self.segments.push(Segment {
            name,
            addr: Addr(raw.vmaddr),
            size: raw.vmsize,
            offset: raw.fileoff as usize,
            data,
            initial_protection: raw.initprot,
            flags: raw.flags,
            header_offset: command.offset,
        });
        Ok(())
    }

    /// Whether the image is for plain arm64, and not arm64e.
    pub fn is_arm64(&self) -> bool {
        self.header.cputype == CPU_TYPE_ARM64 && self.header.cpusubtype & !CPU_SUBTYPE_MASK != CPU_SUBTYPE_ARM64_E
    }

    /// Whether the image is an executable, a dylib or a bundle, as opposed to an object or a dSYM.
    pub fn is_linked(&self) -> bool {
        matches!(self.header.filetype, MH_EXECUTE | MH_DYLIB | MH_BUNDLE)
    }

    /// Whether the linker has turned calls into `nop`s at which DTrace may read the arguments.
    pub fn has_probes(&self) -> bool {
        self.sections.iter().any(|section| section.kind() == S_DTRACE_DOF)
    }

    /// The first load command of a kind.
    pub fn command(&self, kind: u32) -> Option<Command<'a>> {
        self.commands.iter().find(|command| command.kind == kind).copied()
    }

    /// The command that lists dyld's opcode streams, in either of its two spellings.
    pub fn dyld_info(&self) -> Option<Command<'a>> {
        self.command(LC_DYLD_INFO_ONLY).or_else(|| self.command(LC_DYLD_INFO))
    }

    /// The bytes that a `linkedit_data_command` of this kind points at; empty if there is none.
    pub fn linkedit_data(&self, kind: u32) -> Result<&'a [u8]> {
        let Some(command) = self.command(kind) else { return Ok(&[]) };
        let table: LinkeditDataCommand = command.parse()?;
        self.bytes(table.dataoff.into(), table.datasize.into(), cmd_to_str(kind))
    }

    /// A range of the file. If the range passes the end, the error calls it `what`.
    pub fn bytes(&self, offset: u64, size: u64, what: &str) -> Result<&'a [u8]> {
        bytes_at(self.data, offset, size, what)
    }

    pub fn uuid(&self) -> Option<[u8; 16]> {
        self.command(LC_UUID)?.bytes.get(8..24)?.try_into().ok()
    }

    /// The address of the Mach-O header, from which most tables count.
    pub fn base(&self) -> Addr {
        let maps_header = |segment: &&Segment| segment.offset == 0 && !segment.data.is_empty();
        self.segments.iter().find(maps_header).map_or(Addr(0), |segment| segment.addr)
    }

    pub fn segment(&self, name: &str) -> Option<&Segment<'a>> {
        self.segments.iter().find(|segment| segment.name == name.as_bytes())
    }

    pub fn section(&self, segment: &str, name: &str) -> Option<&Section<'a>> {
        self.sections
            .iter()
            .find(|section| section.name == name.as_bytes() && section.segment_name == segment.as_bytes())
    }

    pub fn segment_at(&self, addr: Addr) -> Option<&Segment<'a>> {
        self.segments.iter().find(|segment| segment.range().contains(&addr))
    }

    pub fn section_at(&self, addr: Addr) -> Option<&Section<'a>> {
        self.sections.iter().find(|section| section.range().contains(&addr))
    }

    /// The file offset of an address, unless it is unmapped or zero-filled.
    pub fn offset_of(&self, addr: Addr) -> Option<usize> {
        let segment = self.segment_at(addr)?;
        let within = (addr - segment.addr) as usize;
        (within < segment.data.len()).then(|| segment.offset + within)
    }

    /// The file's bytes from an address to the end of its segment.
    pub fn bytes_from(&self, addr: Addr) -> Option<&'a [u8]> {
        let segment = self.segment_at(addr)?;
        segment.data.get((addr - segment.addr) as usize..)
    }

    /// The little-endian word that the file holds at an address.
    pub fn word_at(&self, addr: Addr) -> Option<u32> {
        self.bytes_from(addr)?.first_chunk().copied().map(u32::from_le_bytes)
    }
}

/// A range of `data`, or an error that calls it `what`.
pub(super) fn bytes_at<'a>(data: &'a [u8], offset: u64, size: u64, what: &str) -> Result<&'a [u8]> {
    if size == 0 {
        return Ok(&[]);
    }
    data.get(offset as usize..).and_then(|rest| rest.get(..size as usize)).ok_or_else(|| {
        let len = data.len();
        error!(
            Malformed,
            "{what} ({size} bytes at offset {offset}) passes the end of the file ({len} bytes): truncated or damaged"
        )
    })
}

/// A segment or section name: 16 bytes, padded with zeros.
fn fixed_name(field: &[u8]) -> &[u8] {
    let field = &field[..16];
    &field[..memchr::memchr(0, field).unwrap_or(16)]
}
