//! The hash functions of a code signature.

use std::ops::Range;

use rayon::prelude::*;
use sha2::Digest;

use crate::patched::Patched;

/// Hashing fewer pairs of pages than this takes less time than waking another thread.
const PAIRS_PER_TASK: usize = 16;
/// The bytes that SHA-1 and SHA-256 take at a time.
const BLOCK: usize = 64;

/// A directory's hash function, numbered as the format does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HashKind {
    Sha1 = 1,
    Sha256 = 2,
    Sha256Truncated = 3,
    Sha384 = 4,
}

impl HashKind {
    pub fn size(self) -> usize {
        match self {
            Self::Sha1 | Self::Sha256Truncated => 20,
            Self::Sha256 => 32,
            Self::Sha384 => 48,
        }
    }

    /// The hash of `data`.
    pub fn of(self, data: &[u8]) -> Vec<u8> {
        self.of_pages(&Patched::new(data), std::slice::from_ref(&(0..data.len())))
    }

    /// The hashes of `pages` of `contents`, one after another.
    pub fn of_pages(self, contents: &Patched<'_>, pages: &[Range<usize>]) -> Vec<u8> {
        let hash_pair = match self {
            Self::Sha1 => hash_pair::<sha1::Sha1>,
            Self::Sha256 | Self::Sha256Truncated => hash_pair::<sha2::Sha256>,
            Self::Sha384 => hash_pair::<sha2::Sha384>,
        };
        let mut hashes = vec![0; pages.len() * self.size()];
        let pairs = pages.par_chunks(2).zip(hashes.par_chunks_mut(2 * self.size())).with_min_len(PAIRS_PER_TASK);
        pairs.for_each_init(<[Vec<u8>; 2]>::default, |[buffer, other_buffer], (pair, hashes)| {
            let second = pair.get(1).map_or(&[][..], |page| contents.read(page.clone(), other_buffer));
            hash_pair([contents.read(pair[0].clone(), buffer), second], hashes, self.size());
        });
        hashes
    }
}

/// Writes the first `size` bytes of each page's hash to `hashes`, as far as that has room.
///
/// Each round of a hash waits for the one before. Feeding two hashes in turn lets the processor overlap them.
fn hash_pair<D: Digest>(pages: [&[u8]; 2], hashes: &mut [u8], size: usize) {
    let (mut states, mut done) = ([D::new(), D::new()], 0);
    for (one, other) in pages[0].as_chunks::<BLOCK>().0.iter().zip(pages[1].as_chunks::<BLOCK>().0) {
        states[0].update(one);
        states[1].update(other);
        done += BLOCK;
    }
    for ((state, page), hash) in states.into_iter().zip(pages).zip(hashes.chunks_mut(size)) {
        hash.copy_from_slice(&state.chain_update(&page[done..]).finalize()[..size]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_of_any_sizes_have_the_hashes_that_they_have_alone() {
        let mut random = fastrand::Rng::with_seed(1);
        let data: Vec<_> = (0..1000).map(|_| random.u8(..)).collect();
        for count in 0..40 {
            let pages: Vec<_> = (0..count).map(|_| random.usize(..500)..random.usize(500..=1000)).collect();
            let alone = |hash: fn(&[u8]) -> Vec<u8>| pages.iter().flat_map(|page| hash(&data[page.clone()])).collect();
            let expected: [(_, Vec<_>); 4] = [
                (HashKind::Sha1, alone(|page| sha1::Sha1::digest(page).to_vec())),
                (HashKind::Sha256, alone(|page| sha2::Sha256::digest(page).to_vec())),
                (HashKind::Sha256Truncated, alone(|page| sha2::Sha256::digest(page)[..20].to_vec())),
                (HashKind::Sha384, alone(|page| sha2::Sha384::digest(page).to_vec())),
            ];
            for (kind, hashes) in expected {
                assert_eq!(kind.of_pages(&Patched::new(&data), &pages), hashes, "{kind:?}");
            }
        }
    }
}
