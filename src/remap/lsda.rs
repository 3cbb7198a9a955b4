//! Rewrites an LSDA's call sites in place, and tells whether two LSDAs mean the same.

use std::ops::Range;

use gimli::Reader as _;

use super::eh_frame::pointer_size;
use super::{AddressMap, Reader, reader};
use crate::addr::Addr;
use crate::emit::leb128::{push_padded, push_signed, push_unsigned, unsigned_size};
use crate::error::{Result, bail};
use crate::read::Image;
use crate::read::runtime::Lsda;

/// Enough for any 32-bit number, and so for every reader.
const MAX_WIDTH: usize = 5;
/// A longer list of catch clauses is taken for a loop.
const MAX_CLAUSES: usize = 256;

/// The new call-site table. It has the size of the old one, since the actions follow it directly.
pub(super) fn rewrite(lsda: &Lsda<'_>, function: Range<Addr>, map: &AddressMap) -> Result<Vec<u8>> {
    let new = map.range(function.clone());
    let offset = |addr: Addr| (addr.clamp(new.start, new.end) - new.start) as u64;
    let mut sites = Vec::new();
    for site in lsda.call_sites(function) {
        let site = site?;
        let range = map.range(site.range);
        let pad = site.landing_pad.map(|pad| offset(map.start(pad)));
        if pad == Some(0) {
            bail!(Refused, "a landing pad would start its function, where it reads as none");
        }
        sites.push([offset(range.start), offset(range.end) - offset(range.start), pad.unwrap_or(0), site.action]);
    }

    let is_uleb = |field: usize| lsda.uses_uleb || field == 3;
    let fields = || sites.iter().flat_map(|site| site.iter().copied().enumerate());
    let needed: usize = fields().map(|(field, value)| if is_uleb(field) { unsigned_size(value) } else { 4 }).sum();
    let mut slack = lsda.table.len().saturating_sub(needed);
    let mut table = Vec::with_capacity(lsda.table.len());
    for (field, value) in fields() {
        if is_uleb(field) {
            let padding = slack.min(MAX_WIDTH.saturating_sub(unsigned_size(value)));
            push_padded(&mut table, value, unsigned_size(value) + padding);
            slack -= padding;
        } else {
            table.extend((value as u32).to_le_bytes());
        }
    }
    if table.len() != lsda.table.len() {
        bail!(Refused, "its call sites no longer fit their table");
    }
    Ok(table)
}

/// Appends bytes that are equal for LSDAs that mean the same, wherever they and their functions are.
pub(super) fn describe(image: &Image<'_>, addr: Addr, function: Range<Addr>, out: &mut Vec<u8>) -> Option<()> {
    let lsda = Lsda::parse(image, addr).ok()?;
    let actions = Actions { image, lsda: &lsda };
    out.push(lsda.type_encoding.0);
    for site in lsda.call_sites(function.clone()) {
        let site = site.ok()?;
        for addr in [site.range.start, site.range.end, site.landing_pad.unwrap_or(function.start)] {
            push_signed(out, addr - function.start);
        }
        if site.action != 0 {
            actions.describe_chain(lsda.table_addr + lsda.table.len() as u64 + (site.action - 1), out)?;
        }
        out.push(0);
    }
    Some(())
}

struct Actions<'r, 'a> {
    image: &'r Image<'a>,
    lsda: &'r Lsda<'a>,
}

impl<'a> Actions<'_, 'a> {
    fn bytes(&self, addr: Addr) -> Option<Reader<'a>> {
        self.image.bytes_from(addr).map(reader)
    }

    /// An action is a selector, which the landing pad receives, and the distance to the next action.
    /// A positive selector picks a type to catch, and a negative one a list of types to let through.
    fn describe_chain(&self, mut action: Addr, out: &mut Vec<u8>) -> Option<()> {
        for _ in 0..MAX_CLAUSES {
            let mut rest = self.bytes(action)?;
            let before = rest.len();
            let selector = rest.read_sleb128().ok()?;
            let link = action + (before - rest.len()) as u64;
            out.push(1);
            push_signed(out, selector);
            match selector {
                0 => {}
                1.. => self.describe_type(selector as u64, out)?,
                ..0 => self.describe_list(self.lsda.types_end? + !selector as u64, out)?,
            }
            match rest.read_sleb128().ok()? {
                0 => return Some(()),
                distance => action = link.offset(distance),
            }
        }
        None
    }

    fn describe_list(&self, list: Addr, out: &mut Vec<u8>) -> Option<()> {
        let mut rest = self.bytes(list)?;
        for _ in 0..MAX_CLAUSES {
            let number = rest.read_uleb128().ok()?;
            push_unsigned(out, number);
            if number == 0 {
                return Some(());
            }
            self.describe_type(number, out)?;
        }
        None
    }

    fn describe_type(&self, number: u64, out: &mut Vec<u8>) -> Option<()> {
        let size = pointer_size(self.lsda.type_encoding).ok()?;
        let place = Addr(self.lsda.types_end?.0.checked_sub(number.checked_mul(size as u64)?)?);
        let mut field = self.bytes(place)?;
        let distance = if size == 4 { field.read_i32().ok()?.into() } else { field.read_i64().ok()? };
        // Zero catches everything.
        push_unsigned(out, if distance == 0 { 0 } else { place.offset(distance).0 });
        Some(())
    }
}
