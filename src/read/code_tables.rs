//! The linker's two tables about code: where functions start, and where code holds data.

use std::ops::Range;

use goblin::mach::load_command::{LC_DATA_IN_CODE, LC_FUNCTION_STARTS};
use scroll::{LE, Pread, Uleb128};

use super::Image;
use crate::addr::Addr;
use crate::error::{Context, Result, error};

/// The addresses in `LC_FUNCTION_STARTS`, ascending. Some may be data that has a label.
pub fn function_starts(image: &Image<'_>) -> Result<Vec<Addr>> {
    let table = image.linkedit_data(LC_FUNCTION_STARTS)?;
    let mut starts = Vec::with_capacity(table.len() / 2);
    let (mut addr, mut at) = (image.base().0, 0);
    while at < table.len() {
        let step = Uleb128::read(table, &mut at).context(|| "LC_FUNCTION_STARTS")?;
        if step == 0 {
            break;
        }
        addr = addr.checked_add(step).ok_or_else(|| error!(Malformed, "LC_FUNCTION_STARTS: an address overflows"))?;
        starts.push(Addr(addr));
    }
    Ok(starts)
}

/// An entry of `LC_DATA_IN_CODE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataInCode {
    pub range: Range<Addr>,
    /// A `DICE_KIND_*` value.
    pub kind: u16,
}

/// The marked data in code. Entries count from the header in an image, and from zero in an object.
pub fn data_in_code(image: &Image<'_>) -> Result<Vec<DataInCode>> {
    let base = image.base();
    let entries = image.linkedit_data(LC_DATA_IN_CODE)?.chunks_exact(8).map(|entry| {
        let start = base + entry.pread_with::<u32>(0, LE)?.into();
        let end = start + entry.pread_with::<u16>(4, LE)?.into();
        Ok(DataInCode { range: start..end, kind: entry.pread_with(6, LE)? })
    });
    entries.collect()
}
