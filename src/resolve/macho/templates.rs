//! The machine code of stubs, the stub helper and thunks, for each architecture.

use crate::addr::Addr;
use crate::arm64::opcode;
use crate::error::Result;
use crate::reloc::{Kind, Operands, macho_arm64 as arm64, macho_x86_64 as x86_64};
use crate::resolve::Arch;

pub const THUNK_SIZE: u64 = 12;

/// Code with holes. Each hole is an offset, the kind that fills it, and which argument goes there.
pub struct Template {
    name: &'static str,
    code: &'static [&'static [u8]],
    holes: &'static [(usize, &'static Kind, usize)],
}

/// The `N` bytes of some arm64 instructions.
const fn bytes_of<const N: usize>(words: &[u32]) -> [u8; N] {
    assert!(N == 4 * words.len());
    let (mut bytes, mut index) = ([0; N], 0);
    while index < N {
        bytes[index] = words[index / 4].to_le_bytes()[index % 4];
        index += 1;
    }
    bytes
}

static ARM64_STUB: Template = Template {
    name: "a stub",
    code: &[&bytes_of::<12>(&opcode::STUB)],
    holes: &[(0, &arm64::PAGE21, 0), (4, &arm64::PAGEOFF12[3], 0)],
};

static ARM64_HELPER_HEADER: Template = Template {
    name: "the stub helper",
    code: &[&bytes_of::<24>(&opcode::HELPER_HEADER)],
    holes: &[
        (0, &arm64::PAGE21, 0),
        (4, &arm64::PAGEOFF12[0], 0),
        (12, &arm64::PAGE21, 1),
        (16, &arm64::PAGEOFF12[3], 1),
    ],
};

static ARM64_HELPER_ENTRY: Template = Template {
    name: "the stub helper",
    code: &[&bytes_of::<12>(&opcode::HELPER_ENTRY)],
    holes: &[(4, &arm64::BRANCH26, 0), (8, &arm64::UNSIGNED32, 1)],
};

pub static THUNK: Template = Template {
    name: "a thunk",
    code: &[&bytes_of::<12>(&opcode::THUNK)],
    holes: &[(0, &arm64::PAGE21, 0), (4, &arm64::PAGEOFF12[0], 0)],
};

static X86_64_STUB: Template = Template {
    name: "a stub",
    code: &[&[0xff, 0x25, 0, 0, 0, 0]], // jmp *pointer(%rip)
    holes: &[(2, &x86_64::SIGNED, 0)],
};

static X86_64_HELPER_HEADER: Template = Template {
    name: "the stub helper",
    code: &[
        &[0x4c, 0x8d, 0x1d, 0, 0, 0, 0], // lea  cache(%rip), %r11
        &[0x41, 0x53],                   // push %r11
        &[0xff, 0x25, 0, 0, 0, 0],       // jmp  *binder(%rip)
        &[0x90],                         // nop
    ],
    holes: &[(3, &x86_64::SIGNED, 0), (11, &x86_64::SIGNED, 1)],
};

static X86_64_HELPER_ENTRY: Template = Template {
    name: "the stub helper",
    code: &[
        &[0x68, 0, 0, 0, 0], // push $program
        &[0xe9, 0, 0, 0, 0], // jmp  header
    ],
    holes: &[(6, &x86_64::BRANCH, 0), (1, &x86_64::UNSIGNED32, 1)],
};

pub struct Sizes {
    pub stub: u64,
    pub helper_header: u64,
    pub helper_entry: u64,
}

impl Sizes {
    #[inline]
    pub fn of(arch: Arch) -> Self {
        let [stub, helper_header, helper_entry] = templates(arch).map(Template::size);
        Self { stub, helper_header, helper_entry }
    }
}

/// The stub, the helper's header and its entry.
#[inline]
pub fn templates(arch: Arch) -> [&'static Template; 3] {
    match arch {
        Arch::Arm64 => [&ARM64_STUB, &ARM64_HELPER_HEADER, &ARM64_HELPER_ENTRY],
        Arch::X86_64 => [&X86_64_STUB, &X86_64_HELPER_HEADER, &X86_64_HELPER_ENTRY],
    }
}

impl Template {
    #[inline]
    pub fn size(&self) -> u64 {
        self.code.iter().map(|instruction| instruction.len() as u64).sum()
    }

    /// Writes the code for address `addr` at the start of `out`, filling its holes from `arguments`.
    pub fn write(&self, out: &mut [u8], addr: Addr, arguments: &[Addr]) -> Result<()> {
        let bytes = &mut out[..self.size() as usize];
        bytes.copy_from_slice(&self.code.concat());
        for &(offset, kind, argument) in self.holes {
            let operands = Operands { s: arguments[argument], p: addr + offset as u64, ..Operands::default() };
            let failure = |misfit| kind.error(format_args!("{} at {addr}", self.name), operands.s, misfit);
            kind.apply(bytes, offset, &operands).map_err(failure)?;
        }
        Ok(())
    }
}
