//! A function's language-specific data area, in the format that C, C++, Objective-C and Rust share.
//!
//! Only its call-site table refers to code. The actions and types that follow are not read.

use std::ops::Range;

use gimli::{DW_EH_PE_omit, DW_EH_PE_sdata4, DW_EH_PE_udata4, DW_EH_PE_uleb128, DwEhPe};
use gimli::{EndianSlice, LittleEndian, Reader};

use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::Image;

/// Where an exception goes if it passes through a range of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSite {
    pub range: Range<Addr>,
    /// `None` if the exception just passes on to the caller.
    pub landing_pad: Option<Addr>,
    /// An offset into the action table, plus one; 0 for clean-up only.
    pub action: u64,
}

#[derive(Clone, Debug)]
pub struct Lsda<'a> {
    /// The encoding of the type table's entries.
    pub type_encoding: DwEhPe,
    /// The end of the type table, whose entries count backwards from it.
    pub types_end: Option<Addr>,
    /// Whether a call site's three offsets are ULEB128 numbers, and not 32-bit words.
    pub uses_uleb: bool,
    /// The call-site table. The action table follows it.
    pub table: &'a [u8],
    pub table_addr: Addr,
}

impl<'a> Lsda<'a> {
    pub fn parse(image: &Image<'a>, addr: Addr) -> Result<Self> {
        let Some(data) = image.bytes_from(addr) else { bail!(Malformed, "the LSDA at {addr} is outside the file") };
        Self::from_bytes(data, addr)
    }

    /// Reads the header from `data`, which is loaded at `addr`.
    pub fn from_bytes(data: &'a [u8], addr: Addr) -> Result<Self> {
        let mut rest = EndianSlice::new(data, LittleEndian);
        let position = |rest: &[u8]| addr + (data.len() - rest.len()) as u64;
        if DwEhPe(rest.read_u8()?) != DW_EH_PE_omit {
            bail!(Refused, "the LSDA at {addr} counts its landing pads from outside its function");
        }
        let type_encoding = DwEhPe(rest.read_u8()?);
        let mut types_end = None;
        if type_encoding != DW_EH_PE_omit {
            let distance = rest.read_uleb128()?;
            types_end = Some(position(&rest) + distance);
        }
        let site_encoding = DwEhPe(rest.read_u8()?);
        if ![DW_EH_PE_uleb128, DW_EH_PE_udata4, DW_EH_PE_sdata4].contains(&site_encoding) {
            bail!(Refused, "the LSDA at {addr} has call sites in unknown encoding {:#x}", site_encoding.0);
        }
        let size = rest.read_uleb128()?;
        let table_addr = position(&rest);
        let table = rest.split(size as usize)?.slice();
        Ok(Self { type_encoding, types_end, uses_uleb: site_encoding == DW_EH_PE_uleb128, table, table_addr })
    }

    /// The call sites, whose offsets count from the start of `function`. The first site that is out of order or outside
    /// the function is yielded as an error, and ends the iteration.
    pub fn call_sites(&self, function: Range<Addr>) -> impl Iterator<Item = Result<CallSite>> + use<'a> {
        let (mut rest, uses_uleb) = (EndianSlice::new(self.table, LittleEndian), self.uses_uleb);
        let size = function.end.0.saturating_sub(function.start.0);
        let mut previous = 0;
        let mut read = move |rest: &mut EndianSlice<'a, LittleEndian>| {
            let mut field = || if uses_uleb { rest.read_uleb128() } else { rest.read_u32().map(u64::from) };
            let (start, len, pad) = (field()?, field()?, field()?);
            if start < previous || start.saturating_add(len) > size || pad > size {
                bail!(Malformed, "a call site is out of order or outside the function at {}", function.start);
            }
            previous = start;
            Ok(CallSite {
                range: function.start + start..function.start + (start + len),
                landing_pad: (pad != 0).then(|| function.start + pad),
                action: rest.read_uleb128()?,
            })
        };
        std::iter::from_fn(move || (!rest.is_empty()).then(|| read(&mut rest).inspect_err(|_| rest.empty())))
    }
}
