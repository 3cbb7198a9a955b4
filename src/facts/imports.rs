//! What the name of an import tells about it: that it takes an argument outside the usual convention, reads
//! memory through an argument, finds a loaded image, or never returns.

use std::ops::Range;

use goblin::mach::constants::S_SYMBOL_STUBS;

use crate::addr::Addr;
use crate::arm64::convention::{NEVER_RETURN, PROBE_NAME, PROBE_POINTER, PROBE_SIZE};
use crate::arm64::{Insn, Reg, RegSet};
use crate::read::Image;
use crate::read::runtime::Fixups;

/// The imports whose third argument is the number of bytes that they read.
const TAKE_LENGTH_THIRD: [&[u8]; 7] =
    [b"_memcmp", b"_bcmp", b"_bcopy", b"_memcpy", b"_memmove", b"___memcpy_chk", b"___memmove_chk"];

/// What is known about one import.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Behaviour {
    /// The registers that the import reads besides the usual arguments.
    pub reads: RegSet,
    /// The arguments that point at bytes which the import reads.
    pub scans: RegSet,
    /// The argument that holds the number of those bytes, if the import only copies or compares them.
    pub length: Option<Reg>,
    /// Whether the import stops reading at the first zero byte.
    pub reads_string: bool,
    /// Whether the import takes a checksum of those bytes.
    pub hashes: bool,
    /// Whether the import returns the address of a loaded image, or of a section in one.
    pub finds_image: bool,
    pub never_returns: bool,
}

pub struct Imports {
    /// The stubs that may go to an import about which something is known. Ascending.
    stubs: Vec<(Addr, Behaviour)>,
    /// The registers that any import such as `objc_retain_x9` reads.
    named: RegSet,
    /// The sections that are marked as code, stubs included.
    code: Vec<Range<Addr>>,
}

/// The register that `import` is named for. `objc_retain_x9` and its relatives save their callers a `mov`
/// by taking the object in that register.
fn named_register(import: &[u8]) -> RegSet {
    let digits = import.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
    let (stem, number) = import.split_at(import.len() - digits);
    let number = str::from_utf8(number).ok().and_then(|number| number.parse().ok());
    number.filter(|&number| number < 31 && stem.ends_with(b"_x")).map_or(RegSet::NONE, |number| RegSet::of(Reg(number)))
}

fn is_checksum(import: &[u8]) -> bool {
    [&b"_CC_SHA"[..], b"_CC_MD", b"_CCHmac", b"_crc32", b"_adler32"].iter().any(|start| import.starts_with(start))
}

fn finds_image(import: &[u8]) -> bool {
    import.starts_with(b"_getsect")
        || matches!(import, b"_dladdr" | b"__dyld_get_image_header" | b"__NSGetMachExecuteHeader")
}

/// The arguments through which `import` reads memory, if a program might use it to read or hash its own code.
fn scanned_arguments(import: &[u8]) -> RegSet {
    match import {
        b"_memcmp" | b"_bcmp" | b"_strcmp" => RegSet::span(0, 1),
        b"_memchr" | b"_memmem" | b"_strlen" | b"_bcopy" | b"_fwrite" => RegSet::of(Reg(0)),
        b"_memcpy" | b"_memmove" | b"___memcpy_chk" | b"___memmove_chk" => RegSet::of(Reg(1)),
        b"_write" | b"_pwrite" | b"_send" | b"_vm_copy" | b"_mach_vm_copy" => RegSet::of(Reg(1)),
        b"_vm_read" | b"_vm_read_overwrite" | b"_mach_vm_read" | b"_mach_vm_read_overwrite" => RegSet::of(Reg(1)),
        b"_crc32" | b"_crc32_z" | b"_adler32" | b"_adler32_z" | b"_CCHmacUpdate" => RegSet::of(Reg(1)),
        b"_vm_write" | b"_mach_vm_write" => RegSet::of(Reg(2)),
        b"_CCHmac" => RegSet::of(Reg(3)),
        _ if import.starts_with(b"_CC_") && is_checksum(import) => RegSet::of(Reg(import.ends_with(b"_Update").into())),
        _ => RegSet::NONE,
    }
}

impl Imports {
    pub fn new(image: &Image<'_>, fixups: &Fixups<'_>) -> Self {
        let (mut slots, mut named) = (Vec::new(), RegSet::NONE);
        for bind in &fixups.binds {
            let name = bind.import.name;
            let reads = if name == PROBE_NAME { RegSet::of(PROBE_SIZE) } else { named_register(name) };
            let behaviour = Behaviour {
                reads,
                scans: scanned_arguments(name),
                length: TAKE_LENGTH_THIRD.contains(&name).then_some(Reg(2)),
                reads_string: matches!(name, b"_strcmp" | b"_strlen"),
                hashes: is_checksum(name),
                finds_image: finds_image(name),
                never_returns: NEVER_RETURN.contains(&name),
            };
            slots.extend((behaviour != Behaviour::default()).then_some((bind.place, behaviour)));
            named |= named_register(name);
        }
        let insn = |addr| image.word_at(addr).map(|word| Insn::decode(word, addr));
        let behaviour_of = |stub: Addr| match (insn(stub), insn(stub + 4)) {
            (Some(Insn::Adrp { page, .. }), Some(Insn::Access { offset, .. })) => {
                behaviour_at(&slots, page.offset(offset))
            }
            (_, Some(Insn::Literal { target, .. })) => behaviour_at(&slots, target),
            _ => Behaviour { reads: named | RegSet::of(PROBE_SIZE), ..Behaviour::default() },
        };
        let mut stubs = Vec::new();
        for section in image.sections.iter().filter(|section| section.kind() == S_SYMBOL_STUBS && !slots.is_empty()) {
            let offsets = (0..section.data.len() as u64).step_by(section.header.reserved2.max(4) as usize);
            let all = offsets.map(|offset| (section.addr + offset, behaviour_of(section.addr + offset)));
            stubs.extend(all.filter(|(_, behaviour)| *behaviour != Behaviour::default()));
        }
        stubs.sort_by_key(|stub| stub.0);
        let code = image.sections.iter().filter(|section| section.is_code()).map(|section| section.range()).collect();
        Self { stubs, named, code }
    }

    /// What is known about the code at `stub`. Code outside every code section may read any register.
    pub fn behind(&self, stub: Addr) -> Behaviour {
        match self.code.iter().any(|section| section.contains(&stub)) {
            true => behaviour_at(&self.stubs, stub),
            false => Behaviour { reads: RegSet::ALL, ..Behaviour::default() },
        }
    }

    /// The unusual arguments that an unknown import may read when it is reached through the register `target`.
    pub fn read_through(&self, target: Reg) -> RegSet {
        if target == PROBE_POINTER { self.named | RegSet::of(PROBE_SIZE) } else { self.named }
    }
}

fn behaviour_at(sorted: &[(Addr, Behaviour)], addr: Addr) -> Behaviour {
    sorted.binary_search_by_key(&addr, |entry| entry.0).map_or(Behaviour::default(), |index| sorted[index].1)
}
