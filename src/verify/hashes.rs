//! Checks a signature's hashes, with none of the signer's code.

use object::macho::CSSLOT_SIGNATURESLOT;
use rayon::prelude::*;
use sha2::Digest;

use super::report::Fault;
use crate::patched::Patched;
use crate::read::signature::{Directory, HashKind, Signature, Signer};

const PAGES_PER_TASK: usize = 32;

/// Checks that `signature` matches `contents`, and returns the first fault.
///
/// With `base_is_signed`, the `original` signature is trusted to match the unpatched bytes of `contents`. A
/// page that keeps both its bytes and its hash is then not hashed again.
pub fn check(
    contents: &Patched<'_>,
    signature: &Signature<'_>,
    original: Option<&Signature<'_>>,
    base_is_signed: bool,
) -> Option<Fault> {
    let fault = |offset, message| Some(Fault { offset: Some(offset), message });
    for directory in &signature.directories {
        let same_form = |old: &&Directory<'_>| (old.hash, old.page_size) == (directory.hash, directory.page_size);
        let trusted = original.filter(|_| base_is_signed).and_then(|old| old.directories.iter().find(same_form));
        if let Some(offset) = first_stale_page(contents, directory, trusted) {
            return fault(offset, format!("the page at offset {offset:#x} does not match the code signature"));
        }
        for blob in &signature.blobs {
            if directory.special_hash(blob.slot).is_some_and(|hash| !hashes_to(directory.hash, blob.bytes, hash)) {
                return fault(
                    blob.offset,
                    format!("blob {} of the code signature does not match its hash", blob.slot.0),
                );
            }
        }
    }
    let old = original.filter(|_| signature.signer() == Signer::Identity)?;
    let rehashed = old.directories[0].page_hashes != signature.directories[0].page_hashes;
    if rehashed && old.blob(CSSLOT_SIGNATURESLOT) == signature.blob(CSSLOT_SIGNATURESLOT) {
        return fault(signature.space.start, "the identity's signature is still that of the original's hashes".into());
    }
    None
}

fn first_stale_page(
    contents: &Patched<'_>,
    directory: &Directory<'_>,
    trusted: Option<&Directory<'_>>,
) -> Option<usize> {
    let is_stale = |buffer: &mut Vec<u8>, index: usize| {
        let (page, hash) = (directory.page(index), directory.page_hash(index));
        let kept = trusted.is_some_and(|old| old.page_hash(index) == hash)
            && contents.patches_in(page.clone()).next().is_none();
        (!kept && !hashes_to(directory.hash, contents.read(page.clone(), buffer), hash)).then_some(page.start)
    };
    let pages = (0..directory.page_count()).into_par_iter().with_min_len(PAGES_PER_TASK);
    pages.map_init(Vec::new, is_stale).flatten_iter().min()
}

fn hashes_to(kind: HashKind, data: &[u8], hash: &[u8]) -> bool {
    match kind {
        HashKind::Sha1 => sha1::Sha1::digest(data).starts_with(hash),
        HashKind::Sha256 | HashKind::Sha256Truncated => sha2::Sha256::digest(data).starts_with(hash),
        HashKind::Sha384 => sha2::Sha384::digest(data).starts_with(hash),
    }
}
