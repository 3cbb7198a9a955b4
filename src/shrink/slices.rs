//! The one slice of a file that is shrunk.

use crate::error::{Result, bail};
use crate::optimize::{self, Skip};
use crate::read::{Image, fat};

/// The slice that can be shrunk, with its index among the file's slices.
pub fn arm64_slice(data: &[u8]) -> Result<(usize, Image<'_>)> {
    let mut cause = Skip::OtherArchitecture;
    for (index, slice) in fat::slices(data)?.into_iter().enumerate() {
        match optimize::open(slice)? {
            Ok(image) => return Ok((index, image)),
            Err(Skip::OtherArchitecture) => {}
            Err(skip) => cause = skip,
        }
    }
    bail!(Refused(PassedThrough), "it cannot be shrunk: {cause}")
}
