//! From an address back to the symbol that covers it, for reports and messages.

use rayon::slice::ParallelSliceMut;

use super::{Image, Symbols};
use crate::addr::Addr;
use crate::error::Result;
use crate::text::demangle;

/// The image's defined symbols, sorted by address.
pub struct Names<'a> {
    image: &'a Image<'a>,
    /// One name for each address. Among aliases it is the first in byte order, so that link order does not matter.
    sorted: Vec<(Addr, &'a [u8])>,
}

impl<'a> Names<'a> {
    pub fn new(image: &'a Image<'a>) -> Result<Self> {
        let symbols = Symbols::parse(image)?;
        let mut sorted: Vec<_> = symbols.iter().filter_map(|symbol| symbols.label(&symbol)).collect();
        sorted.par_sort_unstable();
        sorted.dedup_by_key(|entry| entry.0);
        Ok(Self { image, sorted })
    }

    /// The nearest symbol at or before `addr` in the same section, with its address.
    pub fn covering(&self, addr: Addr) -> Option<(Addr, &'a [u8])> {
        let &(start, name) = self.sorted[..self.sorted.partition_point(|entry| entry.0 <= addr)].last()?;
        (start >= self.image.section_at(addr)?.addr).then_some((start, name))
    }

    /// Describes `addr` as `symbol+0x10`, demangled, or as the bare address if no symbol covers it.
    pub fn describe(&self, addr: Addr) -> String {
        match self.covering(addr) {
            Some((start, name)) if start == addr => demangle(name).into_owned(),
            Some((start, name)) => format!("{}+{:#x}", demangle(name), addr - start),
            None => addr.to_string(),
        }
    }
}
