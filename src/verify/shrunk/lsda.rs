//! What a function's LSDA does with an exception at each call.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader};

use crate::addr::Addr;
use crate::read::Image;
use crate::read::runtime::{CallSite, Lsda};

/// A longer list of catch clauses is taken for a loop.
const MAX_CLAUSES: usize = 1024;
const PC_RELATIVE: u8 = 0x10;

pub struct Handlers<'a> {
    image: &'a Image<'a>,
    lsda: Lsda<'a>,
    sites: Vec<CallSite>,
}

/// One step of what the personality reads for a call site.
#[derive(PartialEq)]
pub enum Clause {
    /// The number that the landing pad receives.
    Selector(i64),
    /// An encoded type; `None` catches everything.
    Type(u8, Option<Addr>),
}

impl<'a> Handlers<'a> {
    /// `None` if the LSDA is not understood.
    pub fn read(image: &'a Image<'a>, at: Addr, function: Range<Addr>) -> Option<Self> {
        let lsda = Lsda::parse(image, at).ok()?;
        let sites = lsda.call_sites(function).collect::<Result<_, _>>().ok()?;
        Some(Self { image, lsda, sites })
    }

    /// The bytes of the call-site table.
    fn table(&self) -> Range<Addr> {
        self.lsda.table_addr..self.lsda.table_addr + self.lsda.table.len() as u64
    }

    /// Where the last call site ends.
    pub fn end(&self) -> Addr {
        self.sites.iter().map(|site| site.range.end).max().unwrap_or_default()
    }

    /// The call site that covers a call. The personality function looks up the call's last byte.
    pub fn site_at(&self, call: Addr) -> Option<&CallSite> {
        let started = &self.sites[..self.sites.partition_point(|site| site.range.start <= call + 3)];
        started.last().filter(|site| call + 3 < site.range.end)
    }

    /// Whether no two call sites overlap, so that it does not matter which is found first.
    pub fn is_disjoint(&self) -> bool {
        self.sites.windows(2).all(|pair| pair[0].range.end <= pair[1].range.start)
    }

    fn bytes(&self, at: Addr) -> Option<EndianSlice<'a, LittleEndian>> {
        self.image.bytes_from(at).map(|bytes| EndianSlice::new(bytes, LittleEndian))
    }

    /// The clauses of an action. The address of each type is translated by `moved`.
    pub fn clauses(&self, action: u64, moved: &dyn Fn(Addr) -> Option<Addr>) -> Option<Vec<Clause>> {
        let (mut clauses, mut next) = (Vec::new(), action.checked_sub(1).map(|offset| self.table().end + offset));
        while let Some(at) = next.filter(|_| clauses.len() < MAX_CLAUSES) {
            let mut rest = self.bytes(at)?;
            let (before, selector) = (rest.len(), rest.read_sleb128().ok()?);
            let (link, distance) = (at + (before - rest.len()) as u64, rest.read_sleb128().ok()?);
            clauses.push(Clause::Selector(selector));
            if selector > 0 {
                clauses.push(self.type_at(selector as u64, moved)?);
            } else if selector < 0 {
                let mut list = self.bytes(self.lsda.types_end? + !selector as u64)?;
                while let number @ 1.. = list.read_uleb128().ok().filter(|_| clauses.len() < MAX_CLAUSES)? {
                    clauses.push(self.type_at(number, moved)?);
                }
            }
            next = (distance != 0).then(|| link.offset(distance));
        }
        next.is_none().then_some(clauses)
    }

    fn type_at(&self, number: u64, moved: &dyn Fn(Addr) -> Option<Addr>) -> Option<Clause> {
        let encoding = self.lsda.type_encoding.0;
        let size = if matches!(encoding & 0x0f, 0x03 | 0x0b) { 4 } else { 8 };
        let at = Addr(self.lsda.types_end?.0.checked_sub(number.checked_mul(size)?)?);
        let mut field = self.bytes(at)?;
        let value = if size == 4 { field.read_i32().ok()?.into() } else { field.read_i64().ok()? };
        let origin = if encoding & 0x70 == PC_RELATIVE { at } else { Addr(0) };
        Some(Clause::Type(encoding, if value == 0 { None } else { Some(moved(origin.offset(value))?) }))
    }
}
