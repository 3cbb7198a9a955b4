//! Keeps a changed image's code signature valid.
//!
//! An ad-hoc signature is only a list of page hashes, so [`update`] rehashes the pages that changed
//! and leaves all else as it was. A newly laid-out image gets a [`Fresh`] signature instead.
//! Either would make damage look valid, so [`check`] the input first.

mod fresh;
#[cfg(test)]
mod tests;

use rayon::prelude::*;

pub use fresh::{Fresh, uuid_from_hash};

use crate::error::{Result, bail};
use crate::patched::Patched;
use crate::read::Image;
use crate::read::signature::{Directory, HashKind, Signature, Signer};

/// Hashing fewer pages than this takes less time than waking another thread.
const PAGES_PER_TASK: usize = 32;

/// Fails unless every hash in `signature` matches `data`, the slice that it signs.
pub fn check(data: &[u8], signature: &Signature) -> Result<()> {
    const ADVICE: &str = "the file is damaged, or was changed after it was signed";
    for directory in &signature.directories {
        let differs = |&page: &usize| !directory.hash.matches(&data[directory.page(page)], directory.page_hash(page));
        if let Some(page) = (0..directory.page_count()).into_par_iter().with_min_len(PAGES_PER_TASK).find_first(differs)
        {
            let offset = directory.page(page).start;
            bail!(Malformed, "the page at offset {offset:#x} does not match the code signature: {ADVICE}");
        }
        for blob in &signature.blobs {
            if directory.special_hash(blob.slot).is_some_and(|hash| !directory.hash.matches(blob.bytes, hash)) {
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
    if result.patches_in(signature.space.clone()).next().is_some() {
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
    let mut hashes = directory.page_hashes.to_vec();
    let changed = |index| Some(directory.page(index)).filter(|page| result.patches_in(page.clone()).next().is_some());
    hash_pages(result, directory.hash, changed, &mut hashes);
    hashes
}

/// Writes the hash of `page(i)` as element `i` of `hashes`. Where `page` gives `None`, the old hash stays.
fn hash_pages(
    contents: &Patched,
    kind: HashKind,
    page: impl Fn(usize) -> Option<std::ops::Range<usize>> + Sync,
    hashes: &mut [u8],
) {
    hashes.par_chunks_mut(kind.size()).enumerate().with_min_len(PAGES_PER_TASK).for_each_init(
        Vec::new,
        |buffer, (index, hash)| {
            page(index).into_iter().for_each(|page| kind.write(contents.read(page, buffer), hash));
        },
    );
}
