//! A whole new ad-hoc signature, packed as `codesign` packs one.

use std::ops::Range;

use goblin::mach::header::MH_EXECUTE;
use goblin::mach::load_command::{LC_CODE_SIGNATURE, LC_UUID, LinkeditDataCommand};
use object::macho::{
    CS_ADHOC, CS_EXECSEG_MAIN_BINARY, CS_LINKER_SIGNED, CS_RUNTIME, CS_SUPPORTSEXECSEG, CS_SUPPORTSRUNTIME,
    CSMAGIC_BLOBWRAPPER, CSMAGIC_CODEDIRECTORY, CSMAGIC_EMBEDDED_SIGNATURE, CSMAGIC_REQUIREMENTS, CSSLOT_CODEDIRECTORY,
    CSSLOT_DER_ENTITLEMENTS, CSSLOT_ENTITLEMENTS, CSSLOT_INFOSLOT, CSSLOT_REQUIREMENTS, CSSLOT_RESOURCEDIR,
    CSSLOT_SIGNATURESLOT, CsSlot,
};

use super::admit;
use crate::error::{Result, bail};
use crate::patched::Patched;
use crate::read::Image;
use crate::read::signature::{Directory, HashKind, Signature, Signer, pages};

/// Slots below this are hashed into each directory.
const SPECIAL_SLOT_LIMIT: u32 = 64;

/// Makes a UUID from the first 16 bytes of a hash. Like linkers, it sets version 3 and the RFC 4122 variant.
pub fn uuid_from_hash(hash: &[u8]) -> [u8; 16] {
    let mut uuid: [u8; 16] = std::array::from_fn(|index| hash[index]);
    (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x30, uuid[8] & 0x3f | 0x80);
    uuid
}

/// All that an ad-hoc signature holds, apart from the page hashes.
///
/// To use it, reserve [`size`](Self::size) bytes at the end of `__LINKEDIT`, starting at a multiple of 16,
/// and name them in `LC_CODE_SIGNATURE`. Once the rest of the image is final, call [`sign`](Self::sign).
pub struct Fresh {
    identifier: Vec<u8>,
    flags: u32,
    runtime: u32,
    /// What the entitlements allow, such as JIT compilation.
    executable_segment_flags: u64,
    directories: Vec<Recipe>,
    /// Every blob except the directories.
    blobs: Vec<(CsSlot, Vec<u8>)>,
}

/// What differs from one code directory to the next.
struct Recipe {
    slot: CsSlot,
    hash: HashKind,
    page_size: usize,
    /// The hashes of the special slots, highest slot first, as they are stored.
    special_hashes: Vec<u8>,
}

impl Fresh {
    /// The signature that a linker gives a new image. Linkers use the file's name as `identifier`.
    pub fn linker(identifier: &[u8]) -> Self {
        let directory =
            Recipe { slot: CSSLOT_CODEDIRECTORY, hash: HashKind::Sha256, page_size: 4096, special_hashes: Vec::new() };
        Self {
            identifier: identifier.into(),
            flags: CS_ADHOC.0 | CS_LINKER_SIGNED.0,
            runtime: 0,
            executable_segment_flags: 0,
            directories: vec![directory],
            blobs: Vec::new(),
        }
    }

    /// A signature with the identifier, flags, entitlements and hash functions of an old one.
    ///
    /// A signature made with an identity must pass [`admit`]. Whatever depends on its certificate is then
    /// dropped: the team, the requirements, the launch constraints, and every flag except the hardened
    /// runtime's.
    pub fn replacing(old: &Signature, resign: bool) -> Result<Self> {
        admit(old, resign)?;
        let primary = &old.directories[0];
        let mut flags = primary.flags;
        let mut blobs: Vec<_> =
            old.blobs.iter().filter(|blob| !blob.is_directory()).map(|blob| (blob.slot, blob.bytes.to_vec())).collect();
        if old.signer() == Signer::Identity {
            flags = flags & CS_RUNTIME.0 | CS_ADHOC.0;
            blobs.retain(|(slot, _)| [CSSLOT_ENTITLEMENTS, CSSLOT_DER_ENTITLEMENTS].contains(slot));
            blobs.push((CSSLOT_REQUIREMENTS, big_endian([CSMAGIC_REQUIREMENTS, 12, 0])));
            blobs.push((CSSLOT_SIGNATURESLOT, big_endian([CSMAGIC_BLOBWRAPPER, 8])));
        }
        Ok(Self {
            identifier: primary.identifier.into(),
            flags,
            runtime: primary.runtime,
            executable_segment_flags: primary.executable_segment_flags,
            directories: old.directories.iter().map(|directory| Recipe::like(directory, &blobs)).collect(),
            blobs,
        })
    }

    /// The space needed, a multiple of 16, by a signature that starts at `offset` in its slice.
    pub fn size(&self, offset: usize) -> usize {
        let directories = self.directories.iter().map(|recipe| self.directory_size(recipe, offset));
        let blobs = self.blobs.iter().map(|(_, bytes)| bytes.len());
        (12 + directories.chain(blobs).map(|size| 8 + size).sum::<usize>()).next_multiple_of(16)
    }

    /// Fills the space that `LC_CODE_SIGNATURE` names in `slice`, a finished image.
    pub fn sign(&self, slice: &mut [u8]) -> Result<()> {
        let (start, signature) = self.build_for(&Image::parse(slice)?)?;
        slice[start..][..signature.len()].copy_from_slice(&signature);
        Ok(())
    }

    /// Signs `slice`, and gives it a UUID that depends on everything that was signed. The UUID is made from
    /// the page hashes, so the file is read only once.
    pub fn sign_with_new_uuid<'a>(&self, slice: &'a [u8]) -> Result<Patched<'a>> {
        let image = Image::parse(slice)?;
        let (start, first) = self.build_for(&image)?;
        let (mut result, mut signature) = (Patched::new(slice), first.clone());
        if let Some(command) = image.command(LC_UUID).filter(|command| command.bytes.len() >= 24) {
            let directories = Signature::parse(&first, start)?.directories;
            let at = command.offset + 8;
            result.put(at, &uuid_from_hash(&HashKind::Sha256.of(directories[0].page_hashes)));
            for Directory { hash, page_size, page_hashes_offset, .. } in directories {
                let hashes =
                    hash.of_pages(&result, &pages(page_size, start.min((at + 16).next_multiple_of(page_size))));
                signature[page_hashes_offset - start..][..hashes.len()].copy_from_slice(&hashes);
            }
        }
        result.put(start, &signature);
        Ok(result)
    }

    /// The offset of the space that `LC_CODE_SIGNATURE` names, and the bytes for it.
    fn build_for(&self, image: &Image) -> Result<(usize, Vec<u8>)> {
        let Some(command) = image.command(LC_CODE_SIGNATURE) else { bail!(Malformed, "no space for a signature") };
        let start = command.parse::<LinkeditDataCommand>()?.dataoff as usize;
        let space = start..start + image.linkedit_data(LC_CODE_SIGNATURE)?.len();
        let hash_all = |&Recipe { hash, page_size, .. }: &Recipe| {
            hash.of_pages(&Patched::new(image.data), &pages(page_size, start))
        };
        if space.is_empty() {
            bail!(Malformed, "no space for a signature");
        }
        Ok((start, self.build(image, space, &self.directories.iter().map(hash_all).collect::<Vec<_>>())?))
    }

    /// The bytes for `space`, given each directory's hashes of all that comes before it.
    pub(super) fn build(&self, image: &Image, space: Range<usize>, hashes: &[Vec<u8>]) -> Result<Vec<u8>> {
        let directory =
            |(recipe, hashes): (&Recipe, &Vec<u8>)| (recipe.slot, self.directory(recipe, image, hashes, space.start));
        let directories = self.directories.iter().zip(hashes).map(directory);
        let mut blobs: Vec<_> = directories.chain(self.blobs.iter().cloned()).collect();
        blobs.sort_by_key(|(slot, _)| slot.0);
        let mut offset = 12 + 8 * blobs.len();
        let length = offset + blobs.iter().map(|(_, bytes)| bytes.len()).sum::<usize>();
        if length > space.len() {
            bail!(Refused, "an ad-hoc signature needs {length} bytes, and the image has room for {}", space.len());
        }
        let mut superblob = big_endian([CSMAGIC_EMBEDDED_SIGNATURE, length as u32, blobs.len() as u32]);
        for (slot, bytes) in &blobs {
            superblob.extend(big_endian([slot.0, offset as u32]));
            offset += bytes.len();
        }
        blobs.iter().for_each(|(_, bytes)| superblob.extend_from_slice(bytes));
        superblob.resize(space.len(), 0);
        Ok(superblob)
    }

    /// The version of the code directories.
    fn version(&self) -> u32 {
        if self.runtime == 0 { CS_SUPPORTSEXECSEG.0 } else { CS_SUPPORTSRUNTIME.0 }
    }

    /// The size of the fixed part of a code directory of that version.
    fn fixed_size(&self) -> usize {
        if self.runtime == 0 { 88 } else { 96 }
    }

    fn page_hashes_offset(&self, recipe: &Recipe) -> usize {
        self.fixed_size() + self.identifier.len() + 1 + recipe.special_hashes.len()
    }

    fn directory_size(&self, recipe: &Recipe, code_limit: usize) -> usize {
        self.page_hashes_offset(recipe) + code_limit.div_ceil(recipe.page_size) * recipe.hash.size()
    }

    fn directory(&self, recipe: &Recipe, image: &Image, hashes: &[u8], code_limit: usize) -> Vec<u8> {
        let &Recipe { hash, page_size, .. } = recipe;
        let (version, fixed_size) = (self.version(), self.fixed_size());
        let (size, page_hashes) = (self.directory_size(recipe, code_limit), self.page_hashes_offset(recipe));
        let text = image.segment("__TEXT").map_or([0, 0], |text| [text.offset as u64, text.data.len() as u64]);
        let main_binary = if image.header.filetype == MH_EXECUTE { CS_EXECSEG_MAIN_BINARY.0 } else { 0 };

        let mut out = big_endian([CSMAGIC_CODEDIRECTORY, size as u32, version, self.flags]);
        let counts = [recipe.special_hashes.len() / hash.size(), code_limit.div_ceil(page_size)];
        out.extend(big_endian([page_hashes, fixed_size, counts[0], counts[1], code_limit].map(|field| field as u32)));
        out.extend([hash.size() as u8, hash as u8, 0, page_size.ilog2() as u8]);
        out.resize(64, 0); // No scatter vector, team or 64-bit limit.
        out.extend(
            [text[0], text[1], self.executable_segment_flags | main_binary].map(u64::to_be_bytes).as_flattened(),
        );
        out.extend(big_endian([self.runtime, 0]));
        out.truncate(fixed_size);
        out.extend(self.identifier.iter().chain(&[0]).chain(&recipe.special_hashes));
        out.extend_from_slice(hashes);
        out
    }
}

impl Recipe {
    /// A recipe like that of `old`. It hashes `blobs` anew, and keeps the old hashes of files outside the
    /// signature.
    fn like(old: &Directory, blobs: &[(CsSlot, Vec<u8>)]) -> Self {
        let mut special_hashes = Vec::new();
        for slot in (1..SPECIAL_SLOT_LIMIT).rev().map(CsSlot) {
            let mut hash = vec![0; old.hash.size()];
            if let Some((_, bytes)) = blobs.iter().find(|(other, _)| *other == slot) {
                hash = old.hash.of(bytes);
            } else if let (CSSLOT_INFOSLOT | CSSLOT_RESOURCEDIR, Some(kept)) = (slot, old.special_hash(slot)) {
                hash.copy_from_slice(kept);
            } else if special_hashes.is_empty() {
                continue;
            }
            special_hashes.extend(hash);
        }
        Self { slot: old.slot, hash: old.hash, page_size: old.page_size, special_hashes }
    }
}

fn big_endian<const N: usize>(words: [u32; N]) -> Vec<u8> {
    words.map(u32::to_be_bytes).concat()
}
