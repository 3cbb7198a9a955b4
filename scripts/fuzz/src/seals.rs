//! Makes a damaged file's checksums right, so that it reaches the code behind them.

use goblin::mach::fat::FAT_MAGIC;
use goblin::mach::header::MH_MAGIC_64;
use goblin::mach::load_command::LC_CODE_SIGNATURE;
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_128;

pub fn mend(file: &mut [u8]) {
    if file.starts_with(b"macho-opt\0rl") {
        if let Some((body, checksum)) = file.split_last_chunk_mut() {
            *checksum = XxHash3_128::oneshot(body).to_le_bytes();
        }
    } else if file.starts_with(&FAT_MAGIC.to_be_bytes()) {
        for entry in [8, 28] {
            big(file, entry + 8).and_then(|offset| rehash(file.get_mut(offset..)?));
        }
    } else {
        rehash(file);
    }
}

/// Rewrites the SHA-256 page hashes of a slice's first code directory, as far as it can be followed.
fn rehash(slice: &mut [u8]) -> Option<()> {
    little(slice, 0).filter(|&magic| magic == MH_MAGIC_64 as usize)?;
    let mut command = 32;
    while little(slice, command)? != LC_CODE_SIGNATURE as usize {
        command += little(slice, command + 4).filter(|&size| size > 0)?;
    }
    let (code, signature) = slice.split_at_mut_checked(little(slice, command + 8)?)?;
    let directory = signature.get_mut(big(signature, 16)?..)?;
    let page_size = 1 << directory.get(39).filter(|power| (12..=16).contains(*power))?;
    let hashes = directory.get_mut(big(directory, 16)?..)?;
    for (page, hash) in code.chunks(page_size).zip(hashes.as_chunks_mut().0) {
        *hash = Sha256::digest(page).into();
    }
    Some(())
}

fn little(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

fn big(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}
