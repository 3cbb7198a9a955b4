//! The limits on input, which `docs/limits.md` lists. Each is far above what real tools write.

use crate::error::{Result, bail};

/// The most that an input may have of something.
pub struct Limit {
    max: u64,
    unit: &'static str,
}

pub const FILE: Limit = Limit { max: 8 << 30, unit: "bytes" };
/// A slice's file offsets have 32 bits.
pub const SLICE: Limit = Limit { max: u32::MAX as u64, unit: "bytes" };
pub const LOAD_COMMANDS: Limit = Limit { max: 65_536, unit: "load commands" };
pub const SEGMENTS: Limit = Limit { max: 255, unit: "segments" };
pub const SECTIONS: Limit = Limit { max: 1024, unit: "sections" };
pub const ZIP_ENTRIES: Limit = Limit { max: 500_000, unit: "entries" };
pub const LINK_MAP: Limit = Limit { max: 4 << 30, unit: "bytes" };
pub const SIDECAR: Limit = Limit { max: 1 << 30, unit: "bytes" };
/// A snapshot, a list of names, a text stub, a code block, or all the response files of a command.
pub const TEXT: Limit = Limit { max: 256 << 20, unit: "bytes" };

impl Limit {
    pub fn admit(&self, count: usize) -> Result<()> {
        if count as u64 > self.max {
            let max = match self.max.trailing_zeros() {
                30.. => format!("{} GiB", self.max >> 30),
                20.. => format!("{} MiB", self.max >> 20),
                _ => self.max.to_string(),
            };
            bail!(Refused(Limit), "has {count} {}, over the limit of {max}", self.unit);
        }
        Ok(())
    }
}

/// A budget that keeps work in proportion to the file's size, where a few bytes of a table could ask for
/// any amount.
pub struct Allowance {
    left: usize,
    excess: &'static str,
}

impl Allowance {
    /// A budget of fixups. Opcodes can repeat one slot 2^64 times, and damaged chains can run into each other.
    pub fn of_pointers(file: &[u8]) -> Self {
        Self { left: file.len() / 8, excess: "more fixups than the file has pointers" }
    }

    /// A budget of bytes in names. Any number of names can share one long string.
    pub fn of_name_bytes(file: &[u8]) -> Self {
        Self { left: file.len() * 64, excess: "the names add up to more than 64 times the size of the file" }
    }

    #[inline]
    pub fn spend(&mut self, amount: usize) -> Result<()> {
        let Some(left) = self.left.checked_sub(amount) else { bail!(Malformed, "{}", self.excess) };
        self.left = left;
        Ok(())
    }
}
