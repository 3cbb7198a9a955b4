//! Keeps a changed image's code signature valid.
//!
//! An ad-hoc signature is only a list of page hashes, so [`update`] rehashes the pages that changed
//! and leaves all else as it was. A newly laid-out image gets a [`Fresh`] signature instead.
//! Either would make damage look valid, so [`check`] the input first.

mod fresh;
#[cfg(test)]
mod tests;

pub use fresh::{Fresh, uuid_from_hash};

use crate::error::{Result, bail};
use crate::patched::Patched;
use crate::read::Image;
use crate::read::signature::{Directory, Signature, Signer};

/// Fails unless every hash in `signature` matches `data`, the slice that it signs.
pub fn check(data: &[u8], signature: &Signature) -> Result<()> {
    const ADVICE: &str = "the file is damaged, or was changed after it was signed";
    for directory in &signature.directories {
        if let Some(page) = directory.first_stale_page(&Patched::new(data), &directory.pages()) {
            let offset = page.start;
            bail!(Malformed, "the page at offset {offset:#x} does not match the code signature: {ADVICE}");
        }
        for blob in &signature.blobs {
            if directory.special_hash(blob.slot).is_some_and(|hash| directory.hash.of(blob.bytes) != hash) {
                bail!(Malformed, "blob {} of the code signature does not match its hash: {ADVICE}", blob.slot.0);
            }
        }
    }
    Ok(())
}

/// Refuses a signature that a change would void, unless `resign` allows an ad-hoc one to replace it.
pub fn admit(signature: &Signature, resign: bool) -> Result<()> {
    if needs_replacing(signature) && !resign {
        bail!(
            Refused(Identity),
            "signed with an identity, which any change would void: run this step before codesign, \
             or pass --resign for an ad-hoc signature instead"
        );
    }
    Ok(())
}

fn needs_replacing(signature: &Signature) -> bool {
    signature.signer() == Signer::Identity
        || signature.directories.iter().any(|directory| directory.has_pre_encryption_hashes)
}

/// Brings the signature of `result`, a view of `image`, up to date within its old space.
///
/// An unsigned or unchanged image is left as it is. A signature made with an identity must pass [`admit`].
pub fn update(image: &Image, result: &mut Patched, resign: bool) -> Result<()> {
    let Some(signature) = Signature::read(image)?.filter(|_| !result.is_unchanged()) else { return Ok(()) };
    admit(&signature, resign)?;
    if result.touches(&signature.space) {
        bail!(Malformed, "the code signature overlaps the image's contents");
    }
    let hashes: Vec<_> = signature.directories.iter().map(|directory| updated_hashes(directory, result)).collect();
    if needs_replacing(&signature) {
        let space = Fresh::replacing(&signature, resign)?.build(image, signature.space.clone(), &hashes)?;
        result.put(signature.space.start, &space);
        return Ok(());
    }
    for (directory, hashes) in signature.directories.iter().zip(hashes) {
        result.put(directory.page_hashes_offset, &hashes);
    }
    Ok(())
}

/// A directory's page hashes, with new ones for the pages that `result` changes.
fn updated_hashes(directory: &Directory, result: &Patched) -> Vec<u8> {
    let (mut hashes, mut changed) = (directory.page_hashes.to_vec(), directory.pages());
    changed.retain(|page| result.touches(page));
    for (page, hash) in changed.iter().zip(directory.hash.of_pages(result, &changed).chunks(directory.hash.size())) {
        hashes[directory.hash_place(page)].copy_from_slice(hash);
    }
    hashes
}
