//! Range lists and location lists, in the formats of DWARF 4 and 5.

use std::ops::Range;

use gimli::{Encoding, Expression};

use super::{close_record, expression};
use crate::addr::Addr;
use crate::emit::leb128::push_unsigned;
use crate::remap::{AddressMap, Reader};

/// One unit's part of a section of lists.
pub(super) struct Lists<'m> {
    out: Vec<u8>,
    map: &'m AddressMap,
    encoding: Encoding,
    /// The new `DW_AT_low_pc` of the unit, from which every list starts out counting.
    unit_base: Addr,
    /// The address from which the open list counts now.
    base: Addr,
}

impl<'m> Lists<'m> {
    pub fn new(map: &'m AddressMap, encoding: Encoding, unit_base: Addr) -> Self {
        Self { out: Vec::new(), map, encoding, unit_base, base: unit_base }
    }

    /// Starts a list, and gives its offset.
    pub fn open(&mut self) -> usize {
        if self.out.is_empty() && self.encoding.version >= 5 {
            // The length, the version, the sizes of an address and a segment, and no offsets.
            self.out.extend([0, 0, 0, 0, 5, 0, 8, 0, 0, 0, 0, 0]);
        }
        self.base = self.unit_base;
        self.out.len()
    }

    /// Adds a range of new addresses, with its old expression if this is a location list.
    pub fn push(&mut self, range: Range<Addr>, location: Option<Expression<Reader<'_>>>) {
        let is_new_format = self.encoding.version >= 5;
        if range.start < self.base || is_new_format && self.base == Addr(0) {
            self.base = range.start;
            match (is_new_format, location) {
                (true, Some(_)) => self.out.push(gimli::DW_LLE_base_address.0),
                (true, None) => self.out.push(gimli::DW_RLE_base_address.0),
                (false, _) => self.out.extend(u64::MAX.to_le_bytes()),
            }
            self.out.extend(self.base.0.to_le_bytes());
        }
        let offsets = [range.start, range.end].map(|addr| (addr - self.base) as u64);
        if is_new_format {
            self.out.push(gimli::DW_RLE_offset_pair.0); // and DW_LLE_offset_pair
            offsets.iter().for_each(|&offset| push_unsigned(&mut self.out, offset));
        } else {
            self.out.extend(offsets.map(u64::to_le_bytes).as_flattened());
        }
        let Some(location) = location else { return };
        if is_new_format {
            push_unsigned(&mut self.out, location.0.len() as u64);
        } else {
            self.out.extend((location.0.len() as u16).to_le_bytes());
        }
        let start = self.out.len();
        self.out.extend_from_slice(&location.0);
        expression::rewrite(location, self.encoding, self.map, &mut self.out[start..]);
    }

    pub fn close(&mut self) {
        self.out.extend_from_slice(&[0; 16][..if self.encoding.version >= 5 { 1 } else { 16 }]);
    }

    pub fn finish(mut self) -> Vec<u8> {
        if !self.out.is_empty() && self.encoding.version >= 5 {
            close_record(&mut self.out, 0);
        }
        self.out
    }
}
