//! What a linker adds for Objective-C and Swift: one image info for all objects, and selector stubs.
//!
//! Both are written as one more object, so that the later phases need not know of them.
//!
//! ```text
//! _objc_msgSend$area:  adrp x1, reference@PAGE         reference:  .quad name
//!                      ldr  x1, [x1, reference@PAGEOFF]     name:  .asciz "area"
//!                      b    _objc_msgSend
//! ```

use object::macho::{
    ARM64_RELOC_BRANCH26, ARM64_RELOC_PAGE21, ARM64_RELOC_PAGEOFF12, ARM64_RELOC_UNSIGNED, S_ATTR_NO_DEAD_STRIP,
};
use object::write::{Mangling, Object, Relocation, SectionId, Symbol, SymbolId, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, RelocationFlags, SectionFlags, SectionKind, SymbolFlags, SymbolKind,
    SymbolScope,
};
use scroll::{LE, Pread};

use super::globals::{Definition, Globals};
use super::unit::{IMAGE_INFO, Unit};
use crate::arm64::opcode::SELECTOR_STUB;
use crate::error::{Context, Result, bail};
use crate::resolve::Arch;

const STUB_PREFIX: &[u8] = b"_objc_msgSend$";

/// The fields of the image info's second word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ImageInfo {
    /// Flags that each promise something about all the metadata, such as that categories list their class
    /// properties.
    promises: u8,
    /// Zero without Swift.
    swift_abi: u8,
    swift_language: u16,
}

impl ImageInfo {
    fn of(unit: &Unit) -> Result<Option<Self>> {
        let Some(section) = unit.object.image.sections.iter().find(|section| section.name == IMAGE_INFO) else {
            return Ok(None);
        };
        let flags: u32 = section.data.pread_with(4, LE).context(|| section.full_name())?;
        Ok(Some(Self { promises: flags as u8, swift_abi: (flags >> 8) as u8, swift_language: (flags >> 16) as u16 }))
    }

    fn merge(self, other: Self) -> Result<Self> {
        if self.swift_abi != other.swift_abi && self.swift_abi.min(other.swift_abi) != 0 {
            bail!(Mismatch, "it has version {} of Swift's ABI, and others have {}", other.swift_abi, self.swift_abi);
        }
        let languages = [self.swift_language, other.swift_language].into_iter().filter(|&version| version != 0);
        Ok(Self {
            promises: self.promises & other.promises,
            swift_abi: self.swift_abi.max(other.swift_abi),
            swift_language: languages.min().unwrap_or(0),
        })
    }

    fn to_bytes(self) -> Vec<u8> {
        [&[0, 0, 0, 0, self.promises, self.swift_abi][..], &self.swift_language.to_le_bytes()].concat()
    }
}

/// The object that a link needs besides its inputs, if it needs one.
pub fn object_for(units: &[Unit], globals: &Globals, arch: Arch) -> Result<Option<Vec<u8>>> {
    let mut info: Option<ImageInfo> = None;
    for unit in units {
        if let Some(own) = ImageInfo::of(unit).context(|| unit.origin)? {
            info = Some(info.unwrap_or(own).merge(own).context(|| unit.origin)?);
        }
    }
    let is_arm64 = arch == Arch::Arm64;
    let undefined = globals.all.iter().filter(|global| is_arm64 && global.definition == Definition::Undefined);
    let selectors: Vec<_> = undefined.filter_map(|global| global.name.strip_prefix(STUB_PREFIX)).collect();
    if info.is_none() && selectors.is_empty() {
        return Ok(None);
    }
    let architecture = if is_arm64 { Architecture::Aarch64 } else { Architecture::X86_64 };
    let mut object = Object::new(BinaryFormat::MachO, architecture, Endianness::Little);
    object.set_mangling(Mangling::None);
    object.set_subsections_via_symbols();
    if let Some(info) = info {
        let section = object.add_section(b"__DATA_CONST".into(), IMAGE_INFO.into(), SectionKind::Data);
        object.section_mut(section).flags = SectionFlags::MachO { flags: S_ATTR_NO_DEAD_STRIP, reserved2: 0 };
        object.append_section_data(section, &info.to_bytes(), 4);
    }
    if !selectors.is_empty() {
        add_stubs(&mut object, &selectors);
    }
    Ok(Some(object.write().expect("Mach-O can hold these sections and relocations")))
}

fn add_stubs(object: &mut Object, selectors: &[&[u8]]) {
    let stubs = object.add_section(b"__TEXT".into(), b"__objc_stubs".into(), SectionKind::Text);
    let names = object.add_section(b"__TEXT".into(), b"__objc_methname".into(), SectionKind::ReadOnlyString);
    let references = object.add_section(b"__DATA".into(), b"__objc_selrefs".into(), SectionKind::Data);
    let send = object.add_symbol(symbol(b"_objc_msgSend".into(), SymbolScope::Dynamic));
    for selector in selectors {
        let mut define = |prefix: &[u8], scope, section: SectionId, bytes: &[u8], align| -> (SymbolId, u64) {
            let id = object.add_symbol(symbol([prefix, selector].concat(), scope));
            (id, object.add_symbol_data(id, section, bytes, align))
        };
        let (name, _) = define(b"l_name$", SymbolScope::Compilation, names, &[selector, &b"\0"[..]].concat(), 1);
        let (reference, slot) = define(b"l_selector$", SymbolScope::Compilation, references, &[0; 8], 8);
        let (_, stub) =
            define(STUB_PREFIX, SymbolScope::Linkage, stubs, SELECTOR_STUB.map(u32::to_le_bytes).as_flattened(), 4);
        for (section, offset, r_type, symbol) in [
            (references, slot, ARM64_RELOC_UNSIGNED, name),
            (stubs, stub, ARM64_RELOC_PAGE21, reference),
            (stubs, stub + 4, ARM64_RELOC_PAGEOFF12, reference),
            (stubs, stub + 8, ARM64_RELOC_BRANCH26, send),
        ] {
            let r_pcrel = [ARM64_RELOC_PAGE21, ARM64_RELOC_BRANCH26].contains(&r_type);
            let flags = RelocationFlags::MachO { r_type, r_pcrel, r_length: if section == stubs { 2 } else { 3 } };
            let relocation = Relocation { offset, symbol, addend: 0, flags };
            object.add_relocation(section, relocation).expect("a relocation with no addend fits");
        }
    }
}

/// A symbol that is undefined until it is given data.
fn symbol(name: Vec<u8>, scope: SymbolScope) -> Symbol {
    let (kind, section, flags) = (SymbolKind::Data, SymbolSection::Undefined, SymbolFlags::None);
    Symbol { name, value: 0, size: 0, kind, scope, weak: false, section, flags }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_promises_only_what_all_its_objects_do() {
        let info = |promises, swift_abi, swift_language| ImageInfo { promises, swift_abi, swift_language };
        let merged = info(0x40, 7, 0x600).merge(info(0, 0, 0)).and_then(|both| both.merge(info(0x40, 7, 0x509)));
        assert_eq!(merged.unwrap().to_bytes(), [0, 0, 0, 0, 0, 7, 9, 5]);
        assert!(info(0x40, 7, 0x600).merge(info(0x40, 6, 0x402)).is_err());
    }
}
