//! The one instruction of a prologue that needs the return address.

use super::Reg;

/// The register that holds the return address while a shared prologue runs. A linker's branch island may
/// overwrite it on the way into any function, so no caller keeps a value there.
pub const LINK_STASH: Reg = Reg(16);

/// Whether a word is `stp x29, x30, [sp, #offset]`, with or without writeback before it.
#[inline]
pub const fn stores_link(word: u32) -> bool {
    word & 0xff40_7fff == 0xa900_7bfd
}

/// That `stp` with [`LINK_STASH`] in the place of `x30`.
#[inline]
pub const fn with_stashed_link(word: u32) -> u32 {
    word & !(31 << 10) | (LINK_STASH.0 as u32) << 10
}

/// The reverse of [`with_stashed_link`]. `None` if `word` is not a possible result of that function.
pub fn without_stashed_link(word: u32) -> Option<u32> {
    let original = word & !(31 << 10) | u32::from(Reg::LR.0) << 10;
    (stores_link(original) && with_stashed_link(original) == word).then_some(original)
}
