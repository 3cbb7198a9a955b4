//! The linker's table of the places where code holds data.

use std::ops::Range;

use goblin::mach::load_command::LC_DATA_IN_CODE;
use scroll::{LE, Pread};

use super::Image;
use crate::addr::Addr;
use crate::error::Result;

/// An entry of `LC_DATA_IN_CODE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataInCode {
    pub range: Range<Addr>,
    /// A `DICE_KIND_*` value.
    pub kind: u16,
}

/// The ranges of code that are marked as data. In the table, they count from the header in an image and
/// from zero in an object.
pub fn data_in_code(image: &Image<'_>) -> Result<Vec<DataInCode>> {
    let base = image.base();
    let entries = image.linkedit_data(LC_DATA_IN_CODE)?.chunks_exact(8).map(|entry| {
        let start = base + entry.pread_with::<u32>(0, LE)?.into();
        let end = start + entry.pread_with::<u16>(4, LE)?.into();
        Ok(DataInCode { range: start..end, kind: entry.pread_with(6, LE)? })
    });
    entries.collect()
}
