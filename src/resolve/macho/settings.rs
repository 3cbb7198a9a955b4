//! What a link is asked to make.

use super::target::Target;
use crate::addr::Addr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product<'a> {
    /// No image is made. Every section is laid out whole, so that every relocation has a place.
    Listing,
    Executable {
        entry: &'a [u8],
    },
    Dylib {
        install_name: &'a [u8],
    },
}

#[derive(Clone, Debug)]
pub struct Settings<'a> {
    pub target: Target,
    pub product: Product<'a>,
    /// Where the header goes, or in a listing the first section.
    pub base: Addr,
    pub is_chained: bool,
    pub dead_strip: bool,
    pub defines: Vec<(&'a [u8], u64)>,
    /// Names that dyld may find in any image.
    pub left_to_dyld: Vec<&'a [u8]>,
    pub rpaths: Vec<&'a [u8]>,
}

impl Settings<'_> {
    pub fn is_image(&self) -> bool {
        self.product != Product::Listing
    }
}
