//! An input file, mapped into memory.

use std::fs::File;
use std::ops::Deref;
use std::path::Path;

use memmap2::Mmap;

use crate::error::{Context, Result};

/// The bytes of a file.
pub struct Input(Mmap);

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).in_file(path)?;
        // SAFETY: the mapping is only read, and every offset into it is checked against its length.
        Ok(Self(unsafe { Mmap::map(&file) }.in_file(path)?))
    }
}

impl Deref for Input {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}
