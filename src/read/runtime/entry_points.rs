//! Where dyld or the kernel starts code, other than through a pointer with a fixup.

use goblin::mach::constants::cputype::{CPU_TYPE_ARM64, CPU_TYPE_X86_64};
use goblin::mach::load_command::{LC_MAIN, LC_ROUTINES_64, LC_THREAD, LC_UNIXTHREAD, cmd_to_str};
use scroll::{LE, Pread};

use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::{Command, Image, S_INIT_FUNC_OFFSETS};

const ARM_THREAD_STATE64: u32 = 6;
const X86_THREAD_STATE64: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryPoint {
    pub addr: Addr,
    /// The file offset at which the entry point is stored.
    pub offset: usize,
    pub field: EntryField,
}

/// How an entry point is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryField {
    /// `LC_MAIN`: 64 bits, counted from the header.
    Offset64,
    /// `LC_UNIXTHREAD` and `LC_ROUTINES_64`.
    Address64,
    /// `__init_offsets`: 32 bits, counted from the header.
    Offset32,
}

/// The main entry point and the initialisers. Those in `__mod_init_func` are not included, as they are rebases.
pub fn entry_points(image: &Image<'_>) -> Result<Vec<EntryPoint>> {
    let base = image.base();
    let mut entries = Vec::new();
    for command in &image.commands {
        let (at, origin, field) = match command.kind {
            LC_MAIN => (8, base, EntryField::Offset64),
            LC_ROUTINES_64 => (8, Addr(0), EntryField::Address64),
            LC_UNIXTHREAD | LC_THREAD => (program_counter(image, command)?, Addr(0), EntryField::Address64),
            _ => continue,
        };
        let value = command.bytes.pread_with(at, LE).context(|| cmd_to_str(command.kind))?;
        entries.push(EntryPoint { addr: origin + value, offset: command.offset + at, field });
    }
    for section in image.sections.iter().filter(|section| section.kind() == S_INIT_FUNC_OFFSETS) {
        entries.extend(section.data.as_chunks().0.iter().enumerate().map(|(index, word)| EntryPoint {
            addr: base + u32::from_le_bytes(*word).into(),
            offset: section.offset + index * 4,
            field: EntryField::Offset32,
        }));
    }
    Ok(entries)
}

/// The position of `pc` or `rip` in a thread command.
fn program_counter(image: &Image<'_>, command: &Command<'_>) -> Result<usize> {
    let flavor: u32 = command.bytes.pread_with(8, LE).context(|| cmd_to_str(command.kind))?;
    match (image.header.cputype, flavor) {
        (CPU_TYPE_ARM64, ARM_THREAD_STATE64) => Ok(16 + 32 * 8),
        (CPU_TYPE_X86_64, X86_THREAD_STATE64) => Ok(16 + 16 * 8),
        _ => bail!(Refused, "{} has a thread state of unknown flavour {flavor}", cmd_to_str(command.kind)),
    }
}
