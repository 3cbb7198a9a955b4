//! What the user may choose about a layout or a link.

use std::path::PathBuf;

use crate::addr::Addr;

/// How a Mach-O image tells dyld what to rebase and bind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Fixups {
    /// Chained fixups, bound at launch.
    Chained,
    /// Rebase and bind opcodes, with lazy binding through a stub helper.
    Opcodes,
}

/// The slice to take from universal inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Arch {
    /// Apple silicon.
    Arm64,
    /// Intel.
    #[value(name = "x86_64")]
    X86_64,
}

/// Choices for [`list`](super::list) and [`link`](super::link).
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where the image or code block starts, if not at its format's usual address.
    pub base: Option<Addr>,
    /// Absolute addresses for symbols, which override the inputs' own.
    pub defines: Vec<(String, Addr)>,
    /// Where a program starts, if not at `_main` (Mach-O) or `_start` (ELF).
    pub entry: Option<String>,
    /// Make a dylib or shared library, not a program.
    pub dylib: bool,
    /// The name by which programs will ask for the library: its install name or soname.
    pub install_name: Option<String>,
    /// Folders in which the loader looks for libraries.
    pub rpaths: Vec<String>,
    /// Symbols that may stay undefined, for the loader to look up.
    pub allow_undefined: Vec<String>,
    /// The format of a Mach-O image's fixups. By default they are chained if the target system can load that.
    pub fixups: Option<Fixups>,
    /// The architecture to link for. Mach-O only.
    pub arch: Option<Arch>,
    /// Leave out what nothing refers to. Mach-O only.
    pub dead_strip: bool,
    /// Where to write a link map. Mach-O only.
    pub map: Option<PathBuf>,
}

impl Options {
    /// The flag of the first Mach-O-only choice that was made.
    pub(super) fn macho_only(&self) -> Option<&'static str> {
        let given = [
            (self.fixups.is_some(), "--fixups"),
            (self.arch.is_some(), "--arch"),
            (self.dead_strip, "--dead-strip"),
            (self.map.is_some(), "--map with -o"),
        ];
        given.into_iter().find_map(|(given, flag)| given.then_some(flag))
    }
}

/// An address as people write it: in decimal, or in hexadecimal after `0x`.
pub fn parse_address(text: &str) -> Option<Addr> {
    let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    u64::from_str_radix(hex.unwrap_or(text), if hex.is_some() { 16 } else { 10 }).ok().map(Addr)
}
