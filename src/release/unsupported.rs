//! Explains what a file is if it holds no linked image, and what to do instead.

use std::path::Path;

use goblin::mach::header::{MH_DSYM, MH_OBJECT};
use scroll::{LE, Pread};

use crate::error::{Context, Error, ErrorKind, Result, error};
use crate::read::fat;
use crate::read::input::Input;
use crate::read::link_inputs::is_archive;

const LINK_IT: &str = "work on the program or dylib that is linked from it, as `macho-opt link --shrink` does";
const UNPACK_IT: &str = "work on its contents before they are packed, or unpack it and name the folder";
const NOT_APPLE: &str = "only images for Apple's arm64 systems can be worked on";

/// For each other kind of file: its first bytes, its description, and the remedy.
const OTHERS: [(&[u8], &str, &str); 12] = [
    (b"\x7fELF", "an ELF file", NOT_APPLE),
    (b"MZ", "a Windows program", NOT_APPLE),
    (b"\0asm", "WebAssembly", NOT_APPLE),
    (b"BC\xc0\xde", "LLVM bitcode", LINK_IT),
    (b"\xde\xc0\x17\x0b", "LLVM bitcode", LINK_IT),
    (b"--- !tapi", "a library's text stub, with no code", "name the library itself"),
    (b"#!", "a script", "name the program that it runs"),
    (b"PK\x03\x04", "a zip file whose name ends in neither .whl nor .ipa", UNPACK_IT),
    (b"xar!", "an installer package", UNPACK_IT),
    (b"\x1f\x8b", "a gzip file", UNPACK_IT),
    (b"\xfd7zXZ", "an xz file", UNPACK_IT),
    (b"\x28\xb5\x2f\xfd", "a zstd file", UNPACK_IT),
];

/// Opens a file that should hold a linked Mach-O image. If it is something else, the error says what.
pub fn open_macho(path: &Path) -> Result<Input> {
    let input = Input::open(path)?;
    explain(&input).map_or(Ok(()), Err).in_file(path)?;
    Ok(input)
}

/// The error for a file of a known, unsupported kind. `None` for an image, or a file that is damaged or unknown.
pub(super) fn explain(file: &[u8]) -> Option<Error> {
    let slices = fat::slices(file).unwrap_or_default();
    if is_archive(file) || slices.iter().any(|slice| is_archive(slice.data)) {
        return Some(error!(Refused(StaticLibrary), "is a static library, whose code is not linked yet; {LINK_IT}"));
    }
    let is_disk_image = file.len().checked_sub(512).is_some_and(|trailer| file[trailer..].starts_with(b"koly"));
    let (what, remedy) = match slices.first().map(|slice| slice.data.pread_with(12, LE)) {
        Some(Ok(MH_OBJECT)) => {
            return Some(error!(
                Refused(NotAnImage),
                "is an object, not a linked executable, dylib or bundle; {LINK_IT}"
            ));
        }
        Some(Ok(MH_DSYM)) => {
            return Some(error!(
                Refused(NotAnImage),
                "is a dSYM, not a linked executable, dylib or bundle; name the image that it describes"
            ));
        }
        Some(_) => return None,
        None if is_disk_image => ("a disk image", UNPACK_IT),
        None => OTHERS.iter().find(|other| file.starts_with(other.0)).map(|other| (other.1, other.2))?,
    };
    Some(Error::new(ErrorKind::Malformed, format_args!("not a Mach-O file, but {what}; {remedy}")))
}
