//! Reading and replacing the members of a zip file. Nothing is ever extracted to disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Cursor, Read, Write};

use scroll::{LE, Pread};
use zip::result::ZipError;
use zip::write::{PreparedZipFile, ZipFileBuilder};
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::error::{Error, Result, bail, error};
use crate::read::{fat, limits};
use crate::release::file_kind::first_bytes;
use crate::release::step::Packing;
use crate::shrink::Change;

/// The most that all members together may unpack to.
const MAX_TOTAL_SIZE: u128 = 32 << 30;
/// The most that one member may unpack to, if it has to be held in memory.
const MAX_MEMBER_SIZE: u64 = 2 << 30;
/// The ID of the extra field that holds 64-bit sizes. The writer adds that field itself.
const ZIP64_FIELD: u16 = 1;
/// The only level at which zlib-rs beats zlib's default, which most archives are made with.
const DEFLATE_LEVEL: i64 = 9;
/// One round of Zopfli, which packs arm64 images 3 to 6% better still.
const ZOPFLI_LEVEL: i64 = 10;
/// Zopfli takes seconds for each MiB, so it is not used on members larger than this.
const MAX_ZOPFLI_SIZE: usize = 4 << 20;
/// Zopfli's memory use grows with the size of each write, so members are written in chunks of this size.
const CHUNK_SIZE: usize = 1 << 20;

impl Packing {
    fn is_content_with(self, packed: Change) -> bool {
        match self {
            Self::MayGrow => packed.after <= packed.before + packed.before / 100,
            Self::NoLarger => packed.after <= packed.before,
            Self::Smallest => false,
        }
    }
}

/// A member's new contents, compressed.
pub struct Replacement {
    file: PreparedZipFile,
    /// The member's compressed size, without its headers.
    pub packed: Change,
}

/// A zip file that is within the limits on input. Clones share the directory, and read independently.
#[derive(Clone)]
pub struct Members<'a>(ZipArchive<Cursor<&'a [u8]>>);

impl From<ZipError> for Error {
    fn from(cause: ZipError) -> Self {
        match cause {
            ZipError::Io(cause) => cause.into(),
            ZipError::UnsupportedArchive(_) => error!(Refused, "{cause}"),
            _ => error!(Malformed, "{cause}"),
        }
    }
}

/// The number of entries according to the ZIP64 end record, which any archive of over 65,535 entries has.
/// It is read here because the `zip` crate gives a count only after loading every entry into memory.
fn zip64_entries(data: &[u8]) -> Option<usize> {
    // That record is followed only by the two other end records and a comment of up to 64 KiB.
    let tail = &data[data.len().saturating_sub(65 << 10)..];
    let record = memchr::memmem::rfind(tail, b"PK\x06\x06\x2c\0\0\0\0\0\0\0")?;
    Some(tail.pread_with::<u64>(record + 32, LE).ok()? as usize)
}

impl<'a> Members<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        limits::ZIP_ENTRIES.admit(zip64_entries(data).unwrap_or(0))?;
        let mut zip = ZipArchive::new(Cursor::new(data))?;
        limits::ZIP_ENTRIES.admit(zip.len())?;
        let mut total = 0;
        for index in 0..zip.len() {
            let entry = zip.by_index_data(index)?;
            let name = entry.name_raw();
            if name.starts_with(b"/") || name.split(|byte| b"/\\".contains(byte)).any(|part| part == b"..") {
                bail!(Malformed, "the entry {} points outside the archive", name.escape_ascii());
            }
            total += u128::from(entry.size());
        }
        if total > MAX_TOTAL_SIZE {
            bail!(Refused(Limit), "unpacks to {total} bytes, over the limit of {} GiB", MAX_TOTAL_SIZE >> 30);
        }
        if zip.has_duplicate_names() || zip.has_overlapping_files()? {
            bail!(Malformed, "two entries share a name or their contents");
        }
        Ok(Self(zip))
    }

    /// The names of the members, in index order.
    pub fn names(&self) -> Vec<&[u8]> {
        self.0.file_names_raw().collect()
    }

    pub fn index_of(&self, name: &[u8]) -> Option<usize> {
        self.0.index_for_name_raw(name)
    }

    /// A member's size, and its compressed size without its headers.
    pub fn size_and_packed_size(&mut self, index: usize) -> Result<(u64, u64)> {
        let member = self.0.by_index_raw(index)?;
        Ok((member.size(), member.compressed_size()))
    }

    /// The first bytes of a member. They are empty if the member is not a regular file.
    pub fn first_bytes(&mut self, index: usize) -> Result<Vec<u8>> {
        let member = self.0.by_index(index)?;
        Ok(if member.is_file() { first_bytes(member)? } else { Vec::new() })
    }

    /// A member's contents, checked against its CRC.
    pub fn contents(&mut self, index: usize) -> Result<Vec<u8>> {
        let member = self.0.by_index(index)?;
        let (size, mut contents) = (member.size(), Vec::new());
        if size > MAX_MEMBER_SIZE || contents.try_reserve_exact(size as usize + 1).is_err() {
            bail!(
                Refused(Limit),
                "unpacks to {size} bytes, over the limit of {} GiB or free memory",
                MAX_MEMBER_SIZE >> 30
            );
        }
        if member.take(size + 1).read_to_end(&mut contents)? as u64 != size {
            bail!(Malformed, "does not unpack to its stated size, {size} bytes");
        }
        Ok(contents)
    }

    /// A member's contents, if it is a Mach-O file.
    pub fn macho(&mut self, index: usize) -> Result<Option<Vec<u8>>> {
        fat::is_macho(&self.first_bytes(index)?).then(|| self.contents(index)).transpose()
    }

    /// Compresses new contents for a member, keeping its method, mode, times and comment.
    pub fn replacement(&mut self, index: usize, contents: &[u8], packing: Packing) -> Result<Replacement> {
        let quick = self.compress(index, contents, DEFLATE_LEVEL)?;
        if packing.is_content_with(quick.packed) || contents.len() > MAX_ZOPFLI_SIZE {
            return Ok(quick);
        }
        let thorough = self.compress(index, contents, ZOPFLI_LEVEL)?;
        Ok(std::cmp::min_by_key(quick, thorough, |replacement| replacement.packed.after))
    }

    fn compress(&mut self, index: usize, contents: &[u8], level: i64) -> Result<Replacement> {
        let member = self.0.by_index_raw(index)?;
        let level = (member.compression() == CompressionMethod::Deflated).then_some(level);
        let options =
            member.options().compression_level(level).with_zopfli_buffer(None).large_file(false).into_full_options();
        let mut options = options.validate_extra_fields(false).with_file_comment(member.comment());
        let (fields, offset) = (member.extra_data().unwrap_or_default(), &mut 0);
        while *offset < fields.len() {
            let (id, size): (u16, u16) = (fields.gread_with(offset, LE)?, fields.gread_with(offset, LE)?);
            let field: &[u8] = fields.gread_with(offset, size.into()).unwrap_or_default();
            if id != ZIP64_FIELD {
                options.add_extra_field(id, field, false)?;
            }
        }
        let mut builder = ZipFileBuilder::new(member.name()?, options)?;
        contents.chunks(CHUNK_SIZE).try_for_each(|chunk| builder.write_all(chunk))?;
        let file = builder.finish()?;
        Ok(Replacement { packed: Change { before: member.compressed_size(), after: file.compressed_size() }, file })
    }

    /// Writes every member in order. Those with no replacement are copied without being recompressed.
    pub fn write(&mut self, mut replacements: BTreeMap<usize, Replacement>, file: &mut File) -> Result<()> {
        let mut writer = ZipWriter::new(BufWriter::with_capacity(1 << 18, file));
        writer.set_raw_comment(self.0.comment().into())?;
        for index in 0..self.0.len() {
            match replacements.remove(&index) {
                Some(replacement) => writer.add_prepared_file(replacement.file)?,
                None => writer.raw_copy_file(self.0.by_index_raw(index)?)?,
            }
        }
        Ok(writer.finish()?.flush()?)
    }
}
