//! One relocatable object, for arm64 or x86-64.

use goblin::mach::constants::cputype::{CPU_SUBTYPE_ARM64_E, CPU_SUBTYPE_MASK, CPU_TYPE_ARM64, CPU_TYPE_X86_64};
use goblin::mach::header::{MH_OBJECT, MH_SUBSECTIONS_VIA_SYMBOLS};

use crate::error::{Result, bail, error};
use crate::read::{Image, Symbols, fat};

/// An object file. Parsing reads only its load commands; the rest is decoded when asked for.
pub struct Object<'a> {
    pub image: Image<'a>,
    pub symbols: Symbols<'a>,
}

impl<'a> Object<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        if is_bitcode(data) {
            bail!(Refused, "this is LLVM bitcode, not machine code");
        }
        let image = Image::parse(data)?;
        if image.header.filetype != MH_OBJECT {
            bail!(Malformed, "not an object file");
        }
        if !matches!(image.header.cputype, CPU_TYPE_ARM64 | CPU_TYPE_X86_64) {
            bail!(Refused, "the object is for neither arm64 nor x86-64");
        }
        Ok(Self { symbols: Symbols::parse(&image)?, image })
    }

    /// Whether a linker may cut the object's sections at each symbol.
    pub fn has_subsections(&self) -> bool {
        self.image.header.flags & MH_SUBSECTIONS_VIA_SYMBOLS != 0
    }
}

/// Whether `data` is LLVM bitcode, bare or in Apple's wrapper.
pub fn is_bitcode(data: &[u8]) -> bool {
    data.starts_with(b"BC\xc0\xde") || data.starts_with(b"\xde\xc0\x17\x0b")
}

/// The part of a fat object, archive or dylib that a link for `cpu_type` takes. Any other file
/// comes back whole.
pub fn slice_for(data: &[u8], cpu_type: u32) -> Result<&[u8]> {
    if !fat::is_fat(data) {
        return Ok(data);
    }
    let is_arm64e = |subtype| cpu_type == CPU_TYPE_ARM64 && subtype & !CPU_SUBTYPE_MASK == CPU_SUBTYPE_ARM64_E;
    let slices = fat::slices(data)?;
    let slice = slices.iter().find(|slice| slice.cpu_type == cpu_type && !is_arm64e(slice.cpu_subtype));
    let arch = if cpu_type == CPU_TYPE_ARM64 { "arm64" } else { "x86_64" };
    slice.map(|slice| slice.data).ok_or_else(|| error!(Mismatch, "the fat file has no {arch} slice"))
}
