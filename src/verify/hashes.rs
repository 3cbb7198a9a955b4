//! Checks a signature's hashes. It decides for itself which pages may have changed, and does not ask the signer.

use object::macho::CSSLOT_SIGNATURESLOT;

use super::report::Fault;
use crate::patched::Patched;
use crate::read::signature::{Directory, Signature, Signer};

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
        let mut doubtful = directory.pages();
        doubtful.retain(|page| {
            let place = directory.hash_place(page);
            trusted.is_none_or(|old| old.page_hashes[place.clone()] != directory.page_hashes[place])
                || contents.touches(page)
        });
        if let Some(offset) = directory.first_stale_page(contents, &doubtful).map(|page| page.start) {
            return fault(offset, format!("the page at offset {offset:#x} does not match the code signature"));
        }
        for blob in &signature.blobs {
            if directory.special_hash(blob.slot).is_some_and(|hash| directory.hash.of(blob.bytes) != hash) {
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
