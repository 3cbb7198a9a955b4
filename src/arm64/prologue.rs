//! The instructions that make a frame, and the one among them that needs the return address.

use super::convention::FRAME_POINTER;
use super::{Effects, Reg, accesses_memory, bits};

/// The register that holds the return address while a shared prologue runs. A linker's branch island may
/// overwrite it on the way into any function, so no caller keeps a value there.
pub const LINK_STASH: Reg = Reg(16);

/// Whether a word may change `sp`, `x29` or `x30`, or save `x29`. Only such a word changes where an unwinder
/// finds the caller's frame and the return address.
pub fn may_change_frame(word: u32) -> bool {
    let moves_stack = match accesses_memory(word) {
        // A set of registers cannot hold `sp`, so a base of `x18` stands in for it.
        true => Reg::rn(word) == Reg::SP_OR_ZR && Effects::of(word & !(31 << 5) | 18 << 5).clobbers.contains(Reg(18)),
        // An instruction that sets the flags writes `xzr` in place of `sp`.
        false => Reg::rd(word) == Reg::SP_OR_ZR && bits(word, 29, 1) == 0,
    };
    let clobbers = Effects::of(word).clobbers;
    let saves_frame = accesses_memory(word) && Reg::rd(word) == FRAME_POINTER;
    moves_stack || saves_frame || clobbers.contains(FRAME_POINTER) || clobbers.contains(Reg::LR)
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_prologues_and_epilogues_change_the_frame() {
        let changing = [
            0xd100_83ff, // sub sp, sp, #32
            0xa9be_4ff4, // stp x20, x19, [sp, #-32]!
            0xf841_07f3, // ldr x19, [sp], #16
            0xa901_43fd, // stp x29, x16, [sp, #16]
            0xa941_7bfd, // ldp x29, x30, [sp, #16]
            0x9100_43fd, // add x29, sp, #16
            0x9100_027f, // mov sp, x19
        ];
        let others = [
            0xf940_07e0, // ldr x0, [sp, #8]
            0xf85f_83a0, // ldur x0, [x29, #-8]
            0xf100_041f, // cmp x0, #1
            0xf900_001f, // str xzr, [x0]
            0xd65f_03c0, // ret
        ];
        assert_eq!((changing.map(may_change_frame), others.map(may_change_frame)), ([true; 7], [false; 5]));
    }
}
