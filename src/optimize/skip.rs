//! The slices that are passed through untouched.

use std::fmt;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;
use goblin::mach::header::filetype_to_str;
use goblin::mach::load_command::{EncryptionInfoCommand64, LC_ENCRYPTION_INFO_64, LC_REQ_DYLD, LC_SEGMENT_SPLIT_INFO};
use serde::Serialize;

use crate::error::{Result, bail};
use crate::read::fat::Slice;
use crate::read::{Image, LC_ATOM_INFO};

const LC_TARGET_TRIPLE: u32 = 0x39;
const LC_LAZY_LOAD_DYLIB_INFO: u32 = 0x3a;

/// Why a whole slice is left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Skip {
    /// The slice is for another processor.
    OtherArchitecture,
    /// The code uses pointer authentication.
    Arm64e,
    /// The code cannot be read.
    Encrypted,
    /// The shared cache builder may move the image's segments apart, and patches its `adrp`s by address.
    SplitSegments,
    /// Go has its own calling convention, and may hash its own code.
    Go,
    /// A later link may merge the library into another image, and then fills in its `adrp`s again.
    Mergeable,
    /// A runtime reads registers, or enters functions, at places that only LLVM's maps list.
    StackMaps,
    /// A load command is not understood, and may refer to instructions or GOT slots.
    UnknownCommand,
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherArchitecture => "it is not arm64",
            Self::Arm64e => "arm64e code uses pointer authentication",
            Self::Encrypted => "it is encrypted",
            Self::SplitSegments => "it has split-seg information, so its segments may be moved apart",
            Self::Go => "Go code has its own calling convention, and may hash itself",
            Self::Mergeable => "it is a mergeable library, whose instructions a later link may patch",
            Self::StackMaps => "it has stack maps or fault maps, through which a runtime reads its registers",
            Self::UnknownCommand => "it has a load command that is not understood",
        })
    }
}

/// Whether `command` is a load command that dyld-1378 knows. Those of function variants do not count,
/// because dyld overwrites GOT slots for them.
fn is_understood(command: u32) -> bool {
    matches!(command & !LC_REQ_DYLD, 0..=LC_ATOM_INFO | LC_TARGET_TRIPLE | LC_LAZY_LOAD_DYLIB_INFO)
}

/// Parses a slice, or says why it is to be left alone.
pub fn open(slice: Slice<'_>) -> Result<Result<Image<'_>, Skip>> {
    if slice.cpu_type != CPU_TYPE_ARM64 {
        return Ok(Err(Skip::OtherArchitecture));
    }
    let image = Image::parse(slice.data)?;
    if !image.is_linked() {
        let kind = filetype_to_str(image.header.filetype);
        bail!(Refused, "not a linked executable, dylib or bundle (its type is {kind})");
    }
    let encryption = image.command(LC_ENCRYPTION_INFO_64).map(|command| command.parse::<EncryptionInfoCommand64>());
    let is_go = |name: &[u8]| name == b"__gopclntab" || name.starts_with(b"__go_");
    Ok(if !image.is_arm64() {
        Err(Skip::Arm64e)
    } else if encryption.transpose()?.is_some_and(|encryption| encryption.cryptid != 0) {
        Err(Skip::Encrypted)
    } else if !image.linkedit_data(LC_SEGMENT_SPLIT_INFO)?.is_empty() {
        // An empty table is how a linker marks a library as not for the shared cache.
        Err(Skip::SplitSegments)
    } else if image.sections.iter().any(|section| is_go(section.name)) {
        Err(Skip::Go)
    } else if image.command(LC_ATOM_INFO).is_some() {
        Err(Skip::Mergeable)
    } else if image.sections.iter().any(|section| matches!(section.name, b"__llvm_stackmaps" | b"__llvm_faultmaps")) {
        Err(Skip::StackMaps)
    } else if image.commands.iter().any(|command| !is_understood(command.kind)) {
        Err(Skip::UnknownCommand)
    } else {
        Ok(image)
    })
}
