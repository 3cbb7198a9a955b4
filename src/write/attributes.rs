//! Gives a new file the owner, extended attributes and mode of an old one.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use xattr::FileExt;

const SET_USER_ID: u32 = 0o4000;
const SET_GROUP_ID: u32 = 0o2000;

/// Copies the attributes of `model` to `file`. The order matters: a change of owner clears set-ID bits, and
/// a read-only mode prevents setting extended attributes.
pub(super) fn copy(model: &Path, metadata: &Metadata, file: &File) -> io::Result<()> {
    let mut mode = metadata.mode() & 0o7777;
    // Only root may give a file away. A set-ID bit must not pass to another owner.
    if fchown(file, None, Some(metadata.gid())).is_err() {
        mode &= !SET_GROUP_ID;
    }
    if fchown(file, Some(metadata.uid()), None).is_err() {
        mode &= !SET_USER_ID;
    }
    for name in xattr::list_deref(model).into_iter().flatten() {
        if let Ok(Some(value)) = xattr::get_deref(model, &name) {
            where_allowed(file.set_xattr(&name, &value))?;
        }
    }
    where_allowed(file.set_permissions(Permissions::from_mode(mode)))
}

/// Ignores a refusal to set an attribute. The system reserves some for itself, and some file systems hold none.
fn where_allowed(outcome: io::Result<()>) -> io::Result<()> {
    let unsupported = |error: &io::Error| error.raw_os_error() == Some(rustix::io::Errno::NOTSUP.raw_os_error());
    match outcome {
        Err(error) if error.kind() == ErrorKind::PermissionDenied || unsupported(&error) => Ok(()),
        outcome => outcome,
    }
}
