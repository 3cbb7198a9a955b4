//! `LC_FUNCTION_STARTS` and `LC_DATA_IN_CODE`.

use super::{image_offset, leb128, padded};
use crate::addr::Addr;
use crate::error::{Result, error};
use crate::read::DataInCode;

/// Encodes ascending addresses. A repeated address is written once, since a step of zero ends the table.
pub fn function_starts(starts: impl IntoIterator<Item = Addr>, base: Addr) -> Vec<u8> {
    let mut table = Vec::new();
    let mut previous = base;
    for start in starts {
        debug_assert!(start >= previous, "function starts must ascend");
        if start > previous {
            leb128::push_unsigned(&mut table, (start - previous) as u64);
            previous = start;
        }
    }
    table.push(0);
    padded(table)
}

pub fn data_in_code(entries: &[DataInCode], base: Addr) -> Result<Vec<u8>> {
    let mut table = Vec::with_capacity(entries.len() * 8);
    for DataInCode { range, kind } in entries {
        let size = u16::try_from(range.end - range.start)
            .map_err(|_| error!(Refused, "the data in code at {} is too long for its table", range.start))?;
        table.extend(image_offset(range.start, base)?.to_le_bytes());
        table.extend(size.to_le_bytes());
        table.extend(kind.to_le_bytes());
    }
    Ok(table)
}
