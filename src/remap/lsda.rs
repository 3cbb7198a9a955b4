//! Exception tables (LSDAs): what each means, and `__gcc_except_tab` written anew.
//!
//! Only the unwind tables refer to an LSDA. So each is written in just the room that it needs, and
//! functions whose new tables are equal share one.

use std::ops::Range;

use foldhash::HashMap;
use gimli::{DW_EH_PE_omit, DW_EH_PE_udata4, DW_EH_PE_uleb128, DwEhPe, Reader as _};

use super::eh_frame::{RelativeField, pointer_size};
use super::{AddressMap, reader};
use crate::addr::Addr;
use crate::emit::leb128::{push_padded, push_signed, push_unsigned, unsigned_size};
use crate::error::{Result, bail};
use crate::read::Image;
use crate::read::runtime::{CallSite, Lsda, LsdaUse};

/// A longer list of catch clauses is taken for a loop.
const MAX_CLAUSES: usize = 256;
/// Compilers align the table of types to this many bytes.
const TYPE_ALIGN: usize = 4;

/// One function's LSDA, with no more of each part than its call sites lead to.
pub(super) struct Handlers<'a> {
    function: Range<Addr>,
    sites: Vec<CallSite>,
    uses_uleb: bool,
    type_encoding: DwEhPe,
    actions: &'a [u8],
    /// The type that each selector from 1 up catches. `None` catches everything.
    types: Vec<Option<Addr>>,
    /// The lists of types that negative selectors let through.
    filters: &'a [u8],
}

/// The bytes of an LSDA, with its types left blank.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Encoded {
    bytes: Vec<u8>,
    /// The field of each type, but for those that catch everything.
    types: Vec<RelativeField>,
}

/// A row of a new call-site table. Offsets count from the start of the function.
struct SiteRow {
    start: u64,
    length: u64,
    /// Zero if the call site has no landing pad.
    landing_pad: u64,
    action: u64,
}

impl<'a> Handlers<'a> {
    /// Reads an LSDA. Returns `None` if the table is not understood.
    pub fn read(image: &Image<'a>, used: &LsdaUse) -> Option<Self> {
        let lsda = Lsda::parse(image, used.lsda).ok()?;
        let sites: Vec<_> = lsda.call_sites(used.function.clone()).collect::<Result<_>>().ok()?;
        let actions = &image.bytes_from(lsda.table_addr)?[lsda.table.len()..];
        let filters = lsda.types_end.and_then(|end| image.bytes_from(end)).unwrap_or_default();
        let mut extent = Extent::default();
        for first in sites.iter().filter_map(|site| site.action.checked_sub(1)) {
            extent.follow(actions, filters, first as usize)?;
        }
        let read_type = |number: u64| {
            let size = pointer_size(lsda.type_encoding).ok()?;
            let place = Addr(lsda.types_end?.0.checked_sub(number * size as u64)?);
            let mut field = reader(image.bytes_from(place).filter(|_| place >= lsda.table_addr)?);
            let distance = if size == 4 { field.read_i32().ok()?.into() } else { field.read_i64().ok()? };
            Some((distance != 0).then(|| place.offset(distance)))
        };
        Some(Self {
            function: used.function.clone(),
            sites,
            uses_uleb: lsda.uses_uleb,
            type_encoding: lsda.type_encoding,
            actions: &actions[..extent.actions],
            types: (1..=extent.types).map(read_type).collect::<Option<_>>()?,
            filters: &filters[..extent.filters],
        })
    }

    /// From the start of the function to the last address that the table names.
    pub fn span(&self) -> Range<Addr> {
        let ends = self.sites.iter().flat_map(|site| [Some(site.range.end), site.landing_pad]).flatten();
        self.function.start..ends.max().unwrap_or(self.function.start)
    }

    /// Appends bytes that are equal for LSDAs that mean the same, wherever they and their functions are.
    pub fn describe(&self, out: &mut Vec<u8>) {
        let start = self.function.start;
        out.push(self.type_encoding.0);
        for length in [self.sites.len(), self.actions.len(), self.types.len(), self.filters.len()] {
            push_unsigned(out, length as u64);
        }
        for site in &self.sites {
            for addr in [site.range.start, site.range.end, site.landing_pad.unwrap_or(start)] {
                push_signed(out, addr - start);
            }
            push_unsigned(out, site.action);
        }
        self.types.iter().for_each(|target| push_unsigned(out, target.unwrap_or_default().0));
        out.extend([self.actions, self.filters].concat());
    }

    /// The table for the function's new code.
    pub fn encode(&self, map: &AddressMap) -> Result<Encoded> {
        let sites = self.call_site_table(map)?;
        let mut rest = vec![if self.uses_uleb { DW_EH_PE_uleb128.0 } else { DW_EH_PE_udata4.0 }];
        push_unsigned(&mut rest, sites.len() as u64);
        rest.extend([&sites, self.actions].concat());
        let mut encoded = Encoded { bytes: vec![DW_EH_PE_omit.0, self.type_encoding.0], types: Vec::new() };
        let size = if self.types.is_empty() { 0 } else { pointer_size(self.type_encoding)? };
        if self.type_encoding != DW_EH_PE_omit {
            // The types are aligned by padding the LEB128 that holds the distance to their end. That distance
            // counts from after the LEB128, so the padding does not change it.
            let distance = (rest.len() + size * self.types.len()) as u64;
            let unpadded = encoded.bytes.len() + unsigned_size(distance) + rest.len();
            let padding = if size == 0 { 0 } else { unpadded.wrapping_neg() % TYPE_ALIGN };
            push_padded(&mut encoded.bytes, distance, unsigned_size(distance) + padding);
        }
        encoded.bytes.extend(rest);
        for target in self.types.iter().rev() {
            encoded.types.extend(target.map(|target| RelativeField { offset: encoded.bytes.len(), size, target }));
            encoded.bytes.resize(encoded.bytes.len() + size, 0);
        }
        encoded.bytes.extend(self.filters);
        Ok(encoded)
    }

    fn call_site_table(&self, map: &AddressMap) -> Result<Vec<u8>> {
        let own = map.parts(self.function.clone()).next().unwrap_or_default();
        let new = map.range(own.clone());
        let offset = |old: Addr| (if old < own.end { map.start(old) } else { new.end } - new.start) as u64;
        let mut rows = Vec::<SiteRow>::with_capacity(self.sites.len());
        for site in &self.sites {
            let (start, end, pad) = (offset(site.range.start), offset(site.range.end), site.landing_pad.map(offset));
            if pad == Some(0) {
                bail!(Refused, "a landing pad would start its function, where it reads as none");
            }
            let (landing_pad, action) = (pad.unwrap_or(0), site.action);
            match rows.last_mut() {
                _ if start >= end => {}
                Some(last)
                    if (last.start + last.length, last.landing_pad, last.action) == (start, landing_pad, action) =>
                {
                    last.length += end - start;
                }
                _ => rows.push(SiteRow { start, length: end - start, landing_pad, action }),
            }
        }
        let mut table = Vec::with_capacity(6 * rows.len());
        for SiteRow { start, length, landing_pad, action } in rows {
            for value in [start, length, landing_pad] {
                if self.uses_uleb {
                    push_unsigned(&mut table, value)
                } else {
                    table.extend((value as u32).to_le_bytes())
                }
            }
            push_unsigned(&mut table, action);
        }
        Ok(table)
    }
}

/// How much of each table after the call sites is in use. Nothing in an LSDA says where those tables end.
#[derive(Default)]
struct Extent {
    actions: usize,
    types: u64,
    filters: usize,
}

impl Extent {
    /// An action is a selector, which the landing pad receives, and the distance to the next action.
    /// A positive selector picks a type to catch, and a negative one a list of types to let through.
    fn follow(&mut self, actions: &[u8], filters: &[u8], mut action: usize) -> Option<()> {
        for _ in 0..MAX_CLAUSES {
            let mut rest = reader(actions.get(action..)?);
            let selector = rest.read_sleb128().ok()?;
            let (link, distance) = (actions.len() - rest.len(), rest.read_sleb128().ok()?);
            self.actions = self.actions.max(actions.len() - rest.len());
            match u64::try_from(selector) {
                Ok(number) => self.types = self.types.max(number),
                Err(_) => self.follow_filter(filters, !selector as usize)?,
            }
            if distance == 0 {
                return Some(());
            }
            action = link.checked_add_signed(distance as isize)?;
        }
        None
    }

    fn follow_filter(&mut self, filters: &[u8], start: usize) -> Option<()> {
        let mut rest = reader(filters.get(start..)?);
        for _ in 0..MAX_CLAUSES {
            let number = rest.read_uleb128().ok()?;
            (self.types, self.filters) = (self.types.max(number), self.filters.max(filters.len() - rest.len()));
            if number == 0 {
                return Some(());
            }
        }
        None
    }
}

/// The new `__gcc_except_tab`, before it has an address.
#[derive(Default)]
pub struct ExceptionTables {
    bytes: Vec<u8>,
    types: Vec<RelativeField>,
    /// For each use of an LSDA, where its table is. A function that is folded has none.
    pub(super) offsets: Vec<Option<u32>>,
}

impl ExceptionTables {
    /// Lays out `tables` in their order, with one copy of equal ones. Each comes with the index of its use.
    pub(super) fn new(use_count: usize, tables: &[(usize, Encoded)]) -> Self {
        let mut section = Self { offsets: vec![None; use_count], ..Self::default() };
        let mut written = HashMap::default();
        for (index, table) in tables {
            section.offsets[*index] = Some(*written.entry(table).or_insert_with(|| section.push(table)));
        }
        section.bytes.resize(section.bytes.len().next_multiple_of(TYPE_ALIGN), 0);
        section
    }

    fn push(&mut self, table: &Encoded) -> u32 {
        let start = self.bytes.len().next_multiple_of(if table.types.is_empty() { 1 } else { TYPE_ALIGN });
        self.bytes.resize(start, 0);
        self.bytes.extend(&table.bytes);
        self.types.extend(table.types.iter().map(|&field| RelativeField { offset: start + field.offset, ..field }));
        start as u32
    }

    /// The section's bytes at `addr`.
    pub fn bytes_at(&self, addr: Addr, map: &AddressMap) -> Result<Vec<u8>> {
        let mut bytes = self.bytes.clone();
        for &RelativeField { offset, size, target } in &self.types {
            let distance = map.address(target) - (addr + offset as u64);
            if size == 4 && i32::try_from(distance).is_err() {
                bail!(Refused, "the type at {target} is out of an exception table's reach");
            }
            bytes[offset..][..size].copy_from_slice(&distance.to_le_bytes()[..size]);
        }
        Ok(bytes)
    }
}
