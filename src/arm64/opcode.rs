//! The instructions that are written whole. Their distances and offsets are left empty, for a
//! [`Field`](crate::reloc::Field) to fill.

use super::Reg;

pub const NOP: u32 = 0xd503_201f; // nop
pub const RET: u32 = 0xd65f_03c0; // ret
pub const B: u32 = 0x1400_0000; // b .
pub const BL: u32 = 0x9400_0000; // bl .
/// The Objective-C runtime looks for this at a return address.
pub const AUTORELEASE_MARKER: u32 = 0xaa1d_03fd; // mov x29, x29

#[inline]
pub const fn adr(rd: Reg) -> u32 {
    0x1000_0000 | rd.0 as u32 // adr xd, .
}

#[inline]
pub const fn adrp(rd: Reg) -> u32 {
    0x9000_0000 | rd.0 as u32 // adrp xd, .
}

#[inline]
pub const fn add(rd: Reg, rn: Reg) -> u32 {
    0x9100_0000 | (rn.0 as u32) << 5 | rd.0 as u32 // add xd, xn, #0
}

#[inline]
pub const fn movz(rd: Reg) -> u32 {
    0xd280_0000 | rd.0 as u32 // movz xd, #0
}

/// A linker's jump to an import.
pub const STUB: [u32; 3] = [
    0x9000_0010, // adrp x16, pointer@page
    0xf940_0210, // ldr  x16, [x16, pointer@pageoff]
    0xd61f_0200, // br   x16
];

/// The part of the stub helper that calls dyld's binder.
pub const HELPER_HEADER: [u32; 6] = [
    0x9000_0011, // adrp x17, cache@page
    0x9100_0231, // add  x17, x17, cache@pageoff
    0xa9bf_47f0, // stp  x16, x17, [sp, #-16]!
    0x9000_0010, // adrp x16, binder@page
    0xf940_0210, // ldr  x16, [x16, binder@pageoff]
    0xd61f_0200, // br   x16
];

/// The part of the stub helper where a lazy pointer starts out.
pub const HELPER_ENTRY: [u32; 3] = [
    0x1800_0050, // ldr  w16, 1f
    0x1400_0000, // b    header
    0x0000_0000, // 1: .long program
];

/// A linker's way into `objc_msgSend` with one selector.
pub const SELECTOR_STUB: [u32; 3] = [
    0x9000_0001, // adrp x1, reference@page
    0xf940_0021, // ldr  x1, [x1, reference@pageoff]
    0x1400_0000, // b    _objc_msgSend
];

/// A jump to a target that is too far for `b`.
pub const THUNK: [u32; 3] = [
    0x9000_0010, // adrp x16, target@page
    0x9100_0210, // add  x16, x16, target@pageoff
    0xd61f_0200, // br   x16
];
