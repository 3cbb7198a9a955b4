//! Signing, on images and signatures built field by field, and checked without the reader.

use object::macho::{CSSLOT_ENTITLEMENTS, CSSLOT_INFOSLOT, CSSLOT_REQUIREMENTS, CSSLOT_SIGNATURESLOT};
use sha2::Digest;

use super::*;
use crate::error::ErrorKind;

const CODE_LIMIT: usize = 40_000;
const SPACE: usize = 2_000;
const UUID_OFFSET: usize = 56;
const AD_HOC: u32 = 0x2;
const KILL: u32 = 0x200;
const RUNTIME: u32 = 0x1_0000;
const ENTITLEMENTS: &[u8] = b"\xfa\xde\x71\x71\0\0\0\x10<plist/>";
const REQUIREMENTS: &[u8] = b"\xfa\xde\x0c\x01\0\0\0\x14\0\0\0\0TEAM1234";
const CMS: &[u8] = b"\xfa\xde\x0b\x01\0\0\0\x13certificate";

fn words(words: &[u32], order: fn(u32) -> [u8; 4]) -> Vec<u8> {
    words.iter().flat_map(|&word| order(word)).collect()
}

/// An executable with a UUID, random contents and an empty space for its signature.
fn blank_image() -> Vec<u8> {
    let header = [0xfeed_facf, 0x0100_000c, 0, 2, 2, 40, 0, 0];
    let commands = [0x1d, 16, CODE_LIMIT as u32, SPACE as u32, 0x1b, 24, 0, 0, 0, 0];
    let mut data = words(&[&header[..], &commands].concat(), u32::to_le_bytes);
    let mut random = fastrand::Rng::with_seed(1);
    data.resize_with(CODE_LIMIT, || random.u8(..));
    data.resize(CODE_LIMIT + SPACE, 0);
    data
}

fn directory(code: &[u8], flags: u32, hash_type: u8, page_bits: u8) -> Vec<u8> {
    let hash = |data: &[u8]| match hash_type {
        1 => sha1::Sha1::digest(data).to_vec(),
        _ => sha2::Sha256::digest(data).to_vec(),
    };
    let size = hash(b"").len();
    let special = [hash(ENTITLEMENTS), vec![0; 2 * size], hash(REQUIREMENTS), hash(b"Info.plist")].concat();
    let pages: Vec<u8> = code.chunks(1 << page_bits).flat_map(hash).collect();
    let names = b"org.example.tool\0TEAM1234\0";
    let hashes = (96 + names.len() + special.len()) as u32;
    let (length, count) = (hashes + pages.len() as u32, (pages.len() / size) as u32);
    let sizes = u32::from_be_bytes([size as u8, hash_type, 0, page_bits]);
    let start = [0xfade_0c02, length, 0x2_0500, flags, hashes, 96, 5, count, code.len() as u32, sizes];
    let later = [0, 0, 113, 0, 0, 0, 0, 0, 0, 0, 0, 0x41, 0xe_0000, 0];
    [words(&[&start[..], &later].concat(), u32::to_be_bytes), names.into(), special, pages].concat()
}

/// Signs with SHA-1 and SHA-256 directories, entitlements and requirements, and leaves slack.
fn signed(mut data: Vec<u8>, flags: u32, page_bits: u8) -> Vec<u8> {
    let [sha1, sha256] = [1, 2].map(|hash_type| directory(&data[..CODE_LIMIT], flags, hash_type, page_bits));
    let mut blobs = vec![(0, &sha1[..]), (2, REQUIREMENTS), (5, ENTITLEMENTS), (0x1000, &sha256)];
    blobs.extend((flags & AD_HOC == 0).then_some((0x1_0000, CMS)));
    let (mut index, mut contents) = (Vec::new(), Vec::new());
    for (slot, bytes) in &blobs {
        index.extend([*slot, (12 + 8 * blobs.len() + contents.len()) as u32]);
        contents.extend_from_slice(bytes);
    }
    let header = [0xfade_0cc0, (12 + 4 * index.len() + contents.len()) as u32, blobs.len() as u32];
    let superblob = [words(&[&header[..], &index].concat(), u32::to_be_bytes), contents].concat();
    data[CODE_LIMIT..][..superblob.len()].copy_from_slice(&superblob);
    data
}

fn signature(data: &[u8]) -> Result<Signature<'_>> {
    Ok(Signature::read(&Image::parse(data)?)?.unwrap())
}

/// Changes a word that straddles two pages, and the last bytes of the short last page.
fn changed(data: &[u8]) -> Patched<'_> {
    let mut result = Patched::new(data);
    result.put(16_382, b"abcd");
    result.put(CODE_LIMIT - 4, b"efgh");
    result
}

fn updated(data: &[u8], resign: bool) -> Result<Vec<u8>> {
    let mut result = changed(data);
    update(&Image::parse(data)?, &mut result, resign)?;
    Ok(result.to_vec())
}

#[test]
fn an_update_equals_signing_the_changed_file() {
    for page_bits in [12, 14] {
        let flags = AD_HOC | KILL | RUNTIME;
        let expected = signed(changed(&blank_image()).to_vec(), flags, page_bits);
        assert!(updated(&signed(blank_image(), flags, page_bits), false).unwrap() == expected);
    }
}

#[test]
fn an_identity_is_refused_unless_it_may_be_replaced() {
    let data = signed(blank_image(), KILL | RUNTIME, 14);
    assert_eq!(updated(&data, false).unwrap_err().kind(), ErrorKind::Refused);

    let result = updated(&data, true).unwrap();
    let (old, new) = (signature(&data).unwrap(), signature(&result).unwrap());
    check(&result, &new).unwrap();
    assert_eq!((old.signer(), new.signer()), (Signer::Identity, Signer::AdHoc));
    assert_eq!(new.blob(CSSLOT_ENTITLEMENTS), Some(ENTITLEMENTS));
    assert_eq!([CSSLOT_REQUIREMENTS, CSSLOT_SIGNATURESLOT].map(|slot| new.blob(slot).unwrap().len()), [12, 8]);
    assert_eq!(memchr::memmem::find(&result, b"TEAM1234"), None);
    assert_eq!(new.directories.len(), 2);
    for (old, new) in old.directories.iter().zip(&new.directories) {
        assert_eq!((new.identifier, new.flags, new.runtime), (&b"org.example.tool"[..], AD_HOC | RUNTIME, 0xe_0000));
        assert_eq!((new.hash, new.page_size, new.executable_segment_flags), (old.hash, 16_384, 0x41));
        for slot in [CSSLOT_INFOSLOT, CSSLOT_ENTITLEMENTS] {
            assert_eq!(new.special_hash(slot).unwrap(), old.special_hash(slot).unwrap());
        }
    }
}

#[test]
fn a_fresh_signature_carries_over_an_ad_hoc_one() {
    let old = signed(blank_image(), AD_HOC | KILL, 12);
    let fresh = Fresh::replacing(&signature(&old).unwrap(), false).unwrap();
    let mut data = changed(&blank_image()).to_vec();
    fresh.sign(&mut data).unwrap();
    let new = signature(&data).unwrap();
    check(&data, &new).unwrap();
    assert_eq!((new.directories[1].flags, new.blob(CSSLOT_REQUIREMENTS)), (AD_HOC | KILL, Some(REQUIREMENTS)));
    let last = new.blobs.last().unwrap();
    assert_eq!(fresh.size(CODE_LIMIT), (last.offset + last.bytes.len() - CODE_LIMIT).next_multiple_of(16));
}

#[test]
fn a_new_uuid_follows_the_contents_and_is_signed() {
    let [first, second] = [blank_image(), changed(&blank_image()).to_vec()].map(|data| {
        let data = Fresh::linker(b"tool").sign_with_new_uuid(&data).unwrap().to_vec();
        let signature = signature(&data).unwrap();
        assert_eq!(signature.signer(), Signer::Linker);
        assert_eq!(&signature.directories[0].page_hashes[..32], &sha2::Sha256::digest(&data[..4096])[..]);
        data[UUID_OFFSET..][..16].to_vec()
    });
    assert_ne!(first, second);
}

#[test]
fn damage_to_a_page_or_a_hashed_blob_is_found() {
    let data = signed(blank_image(), AD_HOC, 12);
    check(&data, &signature(&data).unwrap()).unwrap();
    for offset in [100, 4096, CODE_LIMIT - 1, memchr::memmem::find(&data, b"<plist").unwrap()] {
        let mut damaged = data.clone();
        damaged[offset] ^= 1;
        assert_eq!(check(&damaged, &signature(&damaged).unwrap()).unwrap_err().kind(), ErrorKind::Malformed);
    }
}

#[test]
fn no_damaged_signature_byte_causes_a_panic() {
    let data = signed(blank_image(), RUNTIME, 14);
    let mut refused = 0;
    for offset in CODE_LIMIT..CODE_LIMIT + 900 {
        for flip in [0x02, 0xff] {
            let mut damaged = data.clone();
            damaged[offset] ^= flip;
            refused += usize::from(updated(&damaged, true).is_err());
        }
    }
    assert!(refused > 100);
}
