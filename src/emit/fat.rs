//! A fat file in which one slice has changed its size.

use scroll::{BE, Pread, Pwrite};

use crate::error::{Result, bail};
use crate::read::fat;

/// The greatest alignment that `lipo` gives a slice, as a power of two.
const MAX_ALIGN: u32 = 15;

/// A copy of the file `data` in which slice number `replaced` is `replacement`.
pub fn with_slice(data: &[u8], replaced: usize, replacement: Vec<u8>) -> Result<Vec<u8>> {
    if !fat::is_fat(data) {
        return Ok(replacement);
    }
    let mut slices: Vec<_> = fat::slices(data)?.into_iter().enumerate().collect();
    slices.sort_by_key(|(_, slice)| slice.offset);
    let is_wide = data.pread_with::<u32>(0, BE)? != goblin::mach::fat::FAT_MAGIC;
    let (mut out, mut old_end) = (data[..slices[0].1.offset].to_vec(), 0);
    for (index, slice) in slices {
        if slice.align > MAX_ALIGN {
            bail!(Refused, "slice {index} is aligned to more than 32 KiB");
        }
        if old_end > 0 && data[old_end..slice.offset].iter().any(|&byte| byte != 0) {
            bail!(Refused, "the bytes before slice {index} belong to no slice, and may be an embedded payload");
        }
        let bytes = if index == replaced { &replacement } else { slice.data };
        let offset = out.len().next_multiple_of(1 << slice.align);
        if is_wide {
            out.pwrite_with(offset as u64, 16 + index * 32, BE)?;
            out.pwrite_with(bytes.len() as u64, 24 + index * 32, BE)?;
        } else if let (Ok(offset), Ok(size)) = (u32::try_from(offset), u32::try_from(bytes.len())) {
            out.pwrite_with(offset, 16 + index * 20, BE)?;
            out.pwrite_with(size, 20 + index * 20, BE)?;
        } else {
            bail!(Refused, "slice {index} would lie past 4 GiB");
        }
        out.resize(offset, 0);
        out.extend_from_slice(bytes);
        old_end = slice.offset + slice.data.len();
    }
    if data[old_end..].iter().any(|&byte| byte != 0) {
        bail!(Refused, "{} bytes follow the last slice", data.len() - old_end);
    }
    Ok(out)
}
