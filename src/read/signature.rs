//! The code signature at the end of an image.
//!
//! `LC_CODE_SIGNATURE` names a space that holds a big-endian *superblob*, often with slack after it. The
//! superblob lists blobs by slot number. The main one is the *code directory*, which has a hash of each
//! page of the file up to the signature. Before those come its *special slots*: hashes of the other blobs
//! and of a bundle's files. An image may hold several directories, one for each hash function.
//!
//! Signing with an identity adds a CMS blob that signs the directories. An ad-hoc signature has none, so
//! anyone can make it again.

use std::ops::Range;

use goblin::mach::load_command::{LC_CODE_SIGNATURE, LinkeditDataCommand};
use object::BigEndian as BE;
use object::macho::{
    CS_ADHOC, CS_LINKER_SIGNED, CS_SUPPORTSRUNTIME, CSSLOT_CODEDIRECTORY, CSSLOT_RESOURCEDIR, CSSLOT_SIGNATURESLOT,
    CsSlot,
};
use object::read::macho::{CodeDirectory, CodeSignature};
use scroll::Pread;

use super::Image;
pub use super::page_hashes::HashKind;
use crate::error::{Context, Result, bail, error};
use crate::patched::Patched;

/// The magic number and the length that start every blob.
pub const BLOB_HEADER_SIZE: usize = 8;
/// Apple defines about twenty slots.
const MAX_SLOTS: usize = 64;
/// The newest directory version that Apple's own reader accepts.
const MAX_VERSION: u32 = 0x2_f000;

/// Who made a signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Signer {
    /// The linker: ad hoc, and replaced by later tools without asking.
    Linker,
    /// `codesign --sign -`.
    AdHoc,
    /// The owner of a certificate, who alone can sign again.
    Identity,
}

/// A signature whose structure is sound. Its hashes have not been checked.
pub struct Signature<'a> {
    /// The space that the image reserves for the signature, including any slack.
    pub space: Range<usize>,
    /// Every blob, the directories among them, in file order.
    pub blobs: Vec<Blob<'a>>,
    /// The code directories in slot order: the primary, then its alternates. There is at least one.
    pub directories: Vec<Directory<'a>>,
}

#[derive(Clone, Copy)]
pub struct Blob<'a> {
    pub slot: CsSlot,
    /// Where the blob starts in the slice.
    pub offset: usize,
    /// The blob's bytes, including its header.
    pub bytes: &'a [u8],
}

/// One code directory. It covers every byte before the signature.
pub struct Directory<'a> {
    pub slot: CsSlot,
    pub identifier: &'a [u8],
    pub flags: u32,
    pub hash: HashKind,
    pub page_size: usize,
    /// Where the hashed bytes end.
    pub code_limit: usize,
    /// One hash for each page.
    pub page_hashes: &'a [u8],
    /// Where `page_hashes` starts in the slice.
    pub page_hashes_offset: usize,
    /// The hashes of the special slots, highest slot first.
    pub special_hashes: &'a [u8],
    pub executable_segment_flags: u64,
    /// The version of the hardened runtime, or 0.
    pub runtime: u32,
    /// Whether the directory also lists the hashes that the pages had before App Store encryption.
    pub has_pre_encryption_hashes: bool,
}

impl<'a> Signature<'a> {
    /// The image's signature, or `None` if it is unsigned.
    pub fn read(image: &Image<'a>) -> Result<Option<Self>> {
        let Some(command) = image.command(LC_CODE_SIGNATURE) else { return Ok(None) };
        let offset = command.parse::<LinkeditDataCommand>()?.dataoff as usize;
        Self::parse(image.linkedit_data(LC_CODE_SIGNATURE)?, offset).map(Some).context(|| "the code signature")
    }

    /// Parses the contents of the signature's space, which starts at `offset` in the slice.
    pub fn parse(space: &'a [u8], offset: usize) -> Result<Self> {
        let length = CodeSignature::parse(space)?.header().length.get(BE) as usize;
        let Some(used) = space.get(..length) else { bail!(Malformed, "it is longer than its space") };
        let superblob = CodeSignature::parse(used)?;
        if superblob.index().len() > MAX_SLOTS {
            bail!(Malformed, "it lists more than {MAX_SLOTS} blobs");
        }
        let (mut blobs, mut directories) = (Vec::<Blob>::new(), Vec::new());
        for entry in superblob.blobs() {
            let entry = entry?;
            let blob = Blob { slot: entry.slot(), offset: offset + entry.offset() as usize, bytes: entry.data() };
            if blob.bytes.len() < BLOB_HEADER_SIZE || blobs.iter().any(|other| other.slot == blob.slot) {
                bail!(Malformed, "blob {:#x} is truncated or listed twice", blob.slot.0);
            }
            if blob.is_directory() {
                directories.push(Directory::parse(blob, offset)?);
            }
            blobs.push(blob);
        }
        blobs.sort_by_key(|blob| blob.offset);
        if blobs.windows(2).any(|pair| pair[0].offset + pair[0].bytes.len() > pair[1].offset) {
            bail!(Malformed, "its blobs overlap");
        }
        directories.sort_by_key(|directory| directory.slot.0);
        if directories.first().is_none_or(|primary| primary.slot != CSSLOT_CODEDIRECTORY) {
            bail!(Malformed, "it has no code directory");
        }
        Ok(Self { space: offset..offset + space.len(), blobs, directories })
    }

    pub fn signer(&self) -> Signer {
        let flags = self.directories[0].flags;
        let certified = self.blob(CSSLOT_SIGNATURESLOT).is_some_and(|cms| cms.len() > BLOB_HEADER_SIZE);
        if certified || flags & CS_ADHOC.0 == 0 {
            Signer::Identity
        } else if flags & CS_LINKER_SIGNED.0 != 0 {
            Signer::Linker
        } else {
            Signer::AdHoc
        }
    }

    /// Whether the image is the main binary of a bundle, and vouches for the bundle's other files.
    pub fn seals_bundle(&self) -> bool {
        self.directories[0].special_hash(CSSLOT_RESOURCEDIR).is_some()
    }

    /// The blob in a slot, with its header.
    pub fn blob(&self, slot: CsSlot) -> Option<&'a [u8]> {
        self.blobs.iter().find(|blob| blob.slot == slot).map(|blob| blob.bytes)
    }
}

impl Blob<'_> {
    pub fn is_directory(&self) -> bool {
        self.slot == CSSLOT_CODEDIRECTORY || self.slot.is_alternate_codedirectory()
    }
}

impl<'a> Directory<'a> {
    fn parse(blob: Blob<'a>, code_limit: usize) -> Result<Self> {
        let raw = CodeDirectory::parse(blob.bytes)?;
        let header = raw.header();
        if raw.version().0 > MAX_VERSION || raw.scatter_offset().is_some_and(|offset| offset != 0) {
            bail!(Refused, "its code directory (version {:#x}) has an unsupported form", raw.version().0);
        }
        let hash = [HashKind::Sha1, HashKind::Sha256, HashKind::Sha256Truncated, HashKind::Sha384]
            .into_iter()
            .find(|&kind| kind as u8 == header.hash_type.0 && kind.size() == usize::from(header.hash_size))
            .ok_or_else(|| {
                error!(Malformed, "unknown hash type {} of {} bytes", header.hash_type.0, header.hash_size)
            })?;
        if !(12..=16).contains(&header.page_size) {
            bail!(Malformed, "its page size, 2^{}, is not between 4 and 64 KiB", header.page_size);
        }
        let page_size = 1 << header.page_size;
        let pages = header.n_code_slots.get(BE) as usize;
        if raw.code_limit() != code_limit as u64 || pages != code_limit.div_ceil(page_size) {
            bail!(Malformed, "it does not cover the {code_limit} bytes before it");
        }
        let (start, specials) = (header.hash_offset.get(BE) as usize, header.n_special_slots.get(BE) as usize);
        let special_hashes = start.checked_sub(specials * hash.size()).and_then(|first| blob.bytes.get(first..start));
        let page_hashes = blob.bytes.get(start..start + pages * hash.size());
        let (Some(special_hashes), Some(page_hashes), ..=MAX_SLOTS) = (special_hashes, page_hashes, specials) else {
            bail!(Malformed, "its hashes lie outside their code directory");
        };
        let runtime_field = |at| match raw.version() >= CS_SUPPORTSRUNTIME {
            true => blob.bytes.pread_with::<u32>(at, scroll::BE),
            false => Ok(0),
        };
        Ok(Self {
            slot: blob.slot,
            identifier: raw.ident()?,
            flags: header.flags.get(BE).0,
            hash,
            page_size,
            code_limit,
            page_hashes,
            page_hashes_offset: blob.offset + start,
            special_hashes,
            executable_segment_flags: raw.exec_seg().map_or(0, |segment| segment.exec_seg_flags.get(BE).0),
            runtime: runtime_field(88)?,
            has_pre_encryption_hashes: runtime_field(92)? != 0,
        })
    }

    /// The bytes of the slice that each page holds.
    pub fn pages(&self) -> Vec<Range<usize>> {
        pages(self.page_size, self.code_limit)
    }

    /// Where in `page_hashes` the hash of one of [`Directory::pages`] is.
    pub fn hash_place(&self, page: &Range<usize>) -> Range<usize> {
        let start = page.start / self.page_size * self.hash.size();
        start..start + self.hash.size()
    }

    /// The first of `pages` whose bytes in `contents` do not have the hash that the directory lists.
    pub fn first_stale_page(&self, contents: &Patched<'_>, pages: &[Range<usize>]) -> Option<Range<usize>> {
        let hashes = self.hash.of_pages(contents, pages);
        let mut hashed = pages.iter().zip(hashes.chunks(self.hash.size()));
        hashed.find(|&(page, hash)| self.page_hashes[self.hash_place(page)] != *hash).map(|(page, _)| page.clone())
    }

    /// The hash in a special slot, unless the slot is absent or empty.
    pub fn special_hash(&self, slot: CsSlot) -> Option<&'a [u8]> {
        let hash = self.special_hashes.rchunks(self.hash.size()).nth((slot.0 as usize).checked_sub(1)?)?;
        hash.iter().any(|&byte| byte != 0).then_some(hash)
    }
}

/// Cuts the bytes before `limit` into pages. The last may be short.
pub fn pages(page_size: usize, limit: usize) -> Vec<Range<usize>> {
    (0..limit).step_by(page_size).map(|start| start..limit.min(start + page_size)).collect()
}
