//! The Mach-O header and load commands: building those of a new image, and changing those of an old one.

use std::ops::Range;

use goblin::mach::header::{MH_MAGIC_64, SIZEOF_HEADER_64};
use goblin::mach::load_command::*;
use scroll::ctx::IntoCtx;
use scroll::{LE, Pread, Pwrite};

use crate::addr::Addr;
use crate::error::Result;

/// Where a segment lies in memory and in its slice.
#[derive(Clone, Copy)]
pub struct Extent {
    pub addr: Addr,
    pub size: u64,
    pub offset: u64,
    pub file_size: u64,
}

impl Extent {
    pub fn new(memory: &Range<Addr>, file: &Range<u64>) -> Self {
        let (size, file_size) = (memory.end.0 - memory.start.0, file.end - file.start);
        Self { addr: memory.start, size, offset: file.start, file_size }
    }
}

/// Gives the segment whose command is at `at` a new extent.
pub fn move_segment(header: &mut [u8], at: usize, extent: Extent) -> Result<()> {
    let Extent { addr: Addr(vmaddr), size: vmsize, offset: fileoff, file_size: filesize } = extent;
    header.pwrite_with(SegmentCommand64 { vmaddr, vmsize, fileoff, filesize, ..header.pread_with(at, LE)? }, at, LE)?;
    Ok(())
}

/// Gives the section whose header is at `at` a new place. An `offset` of zero means that the file does not hold it.
pub fn move_section(header: &mut [u8], at: usize, addr: Addr, size: u64, offset: u32) -> Result<()> {
    header.pwrite_with(Section64 { addr: addr.0, size, offset, ..header.pread_with(at, LE)? }, at, LE)?;
    Ok(())
}

/// Replaces the value of the `LC_UUID` at `at`.
pub fn set_uuid(header: &mut [u8], at: usize, uuid: [u8; 16]) {
    header[at + 8..][..16].copy_from_slice(&uuid);
}

/// The header of a section that has nothing but a name.
pub fn blank_section(segment: &[u8], name: &[u8]) -> Section64 {
    let blank = [0; SIZEOF_SECTION_64].pread_with(0, LE).expect("any bytes are a section's header");
    Section64 { sectname: padded_name(name), segname: padded_name(segment), ..blank }
}

fn padded_name(name: &[u8]) -> [u8; 16] {
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}

/// What the header says of an image.
pub struct Identity {
    pub file_type: u32,
    pub cpu: u32,
    pub subtype: u32,
    pub flags: u32,
}

/// The load commands of a new image, in the order that they are added.
#[derive(Default)]
pub struct Commands {
    bytes: Vec<u8>,
    count: u32,
}

impl Commands {
    fn add(&mut self, kind: u32, content: &[&[u8]]) {
        let start = self.bytes.len();
        let size = (8 + content.iter().map(|part| part.len()).sum::<usize>()).next_multiple_of(8);
        self.bytes.extend(little_endian(&[kind, size as u32]));
        content.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.bytes.resize(start + size, 0);
        self.count += 1;
    }

    /// A command of 32-bit fields.
    pub fn plain(&mut self, kind: u32, fields: &[u32]) {
        self.add(kind, &[&little_endian(fields)]);
    }

    /// A command of 64-bit fields.
    pub fn wide(&mut self, kind: u32, fields: &[u64]) {
        self.add(kind, &[&fields.iter().flat_map(|field| field.to_le_bytes()).collect::<Vec<_>>()]);
    }

    /// A command that starts with the offset of its string, and ends with the string.
    pub fn with_string(&mut self, kind: u32, fields: &[u32], string: &[u8]) {
        let offset = 12 + 4 * fields.len() as u32;
        self.add(kind, &[&offset.to_le_bytes(), &little_endian(fields), string, &[0]]);
    }

    pub fn segment(&mut self, name: &[u8], extent: Extent, protection: u32, flags: u32, sections: &[Section64]) {
        let extent = [extent.addr.0, extent.size, extent.offset, extent.file_size].map(u64::to_le_bytes);
        let fields = little_endian(&[protection, protection, sections.len() as u32, flags]);
        let mut headers = vec![[0; SIZEOF_SECTION_64]; sections.len()];
        sections.iter().zip(&mut headers).for_each(|(section, header)| section.into_ctx(header, LE));
        self.add(LC_SEGMENT_64, &[&padded_name(name), extent.as_flattened(), &fields, headers.as_flattened()]);
    }

    /// The header, and the commands after it.
    pub fn finish(self, Identity { file_type, cpu, subtype, flags }: Identity) -> Vec<u8> {
        let fields: [_; SIZEOF_HEADER_64 / 4] =
            [MH_MAGIC_64, cpu, subtype, file_type, self.count, self.bytes.len() as u32, flags, 0];
        [little_endian(&fields), self.bytes].concat()
    }
}

fn little_endian(fields: &[u32]) -> Vec<u8> {
    fields.iter().flat_map(|field| field.to_le_bytes()).collect()
}
