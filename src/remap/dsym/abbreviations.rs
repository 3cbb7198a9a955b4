//! Abbreviations that give an entry a list of ranges in place of its one range, in the same bytes.

use std::collections::BTreeSet;

use gimli::Reader as _;
use gimli::constants::*;

use crate::emit::leb128::{push_signed, push_unsigned};
use crate::error::Result;
use crate::remap::reader;

/// The forms of `DW_AT_high_pc` that have room for the offset of a list.
pub(super) const WIDE_ENOUGH: [DwForm; 3] = [DW_FORM_data4, DW_FORM_data8, DW_FORM_addr];

/// A copy of the abbreviations at the start of `table`, in which those numbered `codes` have `DW_AT_ranges`
/// in place of `DW_AT_high_pc`.
pub(super) fn with_ranges(table: &[u8], codes: &BTreeSet<u64>, version: u16) -> Result<Vec<u8>> {
    let offset_form = if version >= 4 { DW_FORM_sec_offset } else { DW_FORM_data4 };
    let (mut rest, mut out) = (reader(table), Vec::new());
    while !rest.is_empty()
        && let code @ 1.. = rest.read_uleb128()?
    {
        push_unsigned(&mut out, code);
        push_unsigned(&mut out, rest.read_uleb128()?); // the tag
        out.push(rest.read_u8()?); // whether it has children
        loop {
            let (name, form) = (DwAt(rest.read_uleb128_u16()?), DwForm(rest.read_uleb128_u16()?));
            let mut push =
                |name: DwAt, form: DwForm| [name.0, form.0].map(|number| push_unsigned(&mut out, number.into()));
            if name != DW_AT_high_pc || !codes.contains(&code) {
                push(name, form);
            } else {
                push(DW_AT_ranges, offset_form);
                if form != DW_FORM_data4 {
                    // Readers skip a vendor's attribute, so such an attribute fills the other four bytes.
                    push(DW_AT_hi_user, DW_FORM_data4);
                }
            }
            if form == DW_FORM_implicit_const {
                push_signed(&mut out, rest.read_sleb128()?);
            } else if (name, form) == (DW_AT_null, DW_FORM_null) {
                break;
            }
        }
    }
    out.push(0);
    Ok(out)
}
