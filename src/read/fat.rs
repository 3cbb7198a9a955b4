//! The slices of a fat (universal) file. A thin file is its own one slice.

use goblin::mach::constants::cputype::{CPU_SUBTYPE_MASK, get_arch_name_from_types};
use goblin::mach::fat::FAT_MAGIC;
use goblin::mach::header::{MH_MAGIC, MH_MAGIC_64};
use scroll::{BE, LE, Pread};

use super::image::bytes_at;
use crate::error::{Context, Result, bail};

const FAT_MAGIC_64: u32 = 0xcafe_babf;
/// The most slices that a fat file may have. Java class files share the fat magic number, and hold a
/// version of 45 or more in the place of the count.
const MAX_SLICES: u32 = 44;

/// One architecture's part of a file.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    pub cpu_type: u32,
    pub cpu_subtype: u32,
    pub offset: usize,
    /// The alignment of `offset`, as a power of two. It is 0 in a thin file.
    pub align: u32,
    pub data: &'a [u8],
}

impl Slice<'_> {
    /// The name that `lipo` gives the architecture.
    pub fn arch(&self) -> &'static str {
        get_arch_name_from_types(self.cpu_type, self.cpu_subtype & !CPU_SUBTYPE_MASK).unwrap_or("unknown")
    }
}

pub fn is_fat(data: &[u8]) -> bool {
    matches!(data.pread_with(0, BE), Ok(FAT_MAGIC | FAT_MAGIC_64))
        && data.pread_with::<u32>(4, BE).is_ok_and(|count| count <= MAX_SLICES)
}

/// Whether the first eight bytes are those of a Mach-O file, thin or fat.
pub fn is_macho(data: &[u8]) -> bool {
    is_fat(data) || matches!(data.pread_with(0, LE), Ok(MH_MAGIC | MH_MAGIC_64))
}

/// The fat header with its list of slices. A thin file has none.
pub fn header(data: &[u8]) -> &[u8] {
    let count = data.pread_with::<u32>(4, BE).unwrap_or(0) as usize;
    data.get(..8 + count * entry_size(data)).filter(|_| is_fat(data)).unwrap_or_default()
}

fn entry_size(data: &[u8]) -> usize {
    if matches!(data.pread_with(0, BE), Ok(FAT_MAGIC_64)) { 32 } else { 20 }
}

/// The slices in header order. They do not overlap each other or the header.
pub fn slices(data: &[u8]) -> Result<Vec<Slice<'_>>> {
    if !is_macho(data) {
        bail!(Malformed, "not a Mach-O file");
    }
    if !is_fat(data) {
        let header = bytes_at(data, 0, 12, "the header")?;
        let (cpu_type, cpu_subtype) = (header.pread_with(4, LE)?, header.pread_with(8, LE)?);
        return Ok(vec![Slice { cpu_type, cpu_subtype, offset: 0, align: 0, data }]);
    }
    let wide = data.pread_with::<u32>(0, BE)? == FAT_MAGIC_64;
    let entry_size = entry_size(data);
    let count: u32 = data.pread_with(4, BE)?;
    let table = bytes_at(data, 8, u64::from(count) * entry_size as u64, "the fat header")?;
    let mut slices: Vec<Slice> = Vec::new();
    for (index, entry) in table.chunks(entry_size).enumerate() {
        let word = |at| entry.pread_with::<u32>(at, BE);
        let (offset, size, align) = if wide {
            (entry.pread_with(8, BE)?, entry.pread_with(16, BE)?, word(24)?)
        } else {
            (word(8)?.into(), word(12)?.into(), word(16)?)
        };
        let data = bytes_at(data, offset, size, "its content").context(|| format!("slice {index}"))?;
        let offset = offset as usize;
        let overlaps = |other: &Slice| offset < other.offset + other.data.len() && other.offset < offset + data.len();
        if data.is_empty() || offset < 8 + table.len() || slices.iter().any(overlaps) {
            bail!(Malformed, "slice {index} is empty, or overlaps the fat header or another slice");
        }
        slices.push(Slice { cpu_type: word(0)?, cpu_subtype: word(4)?, offset, align, data });
    }
    if slices.is_empty() {
        bail!(Malformed, "the fat header lists no slices");
    }
    Ok(slices)
}
