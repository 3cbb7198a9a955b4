//! `__eh_frame`: DWARF call-frame programs, for frames that a compact encoding cannot describe.
//!
//! Each function has an FDE. What several FDEs have in common is in a CIE that comes before them.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EndianSlice, LittleEndian, Pointer, UnwindSection, Vendor};

use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::Image;

type Reader<'a> = EndianSlice<'a, LittleEndian>;

pub type Cie<'a> = gimli::CommonInformationEntry<Reader<'a>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fde {
    /// The FDE's offset in the section.
    pub offset: usize,
    /// An index into [`EhFrame::cies`].
    pub cie: usize,
    pub function: Range<Addr>,
    pub lsda: Option<Addr>,
}

#[derive(Clone, Default)]
pub struct EhFrame<'a> {
    pub addr: Addr,
    pub data: &'a [u8],
    /// In the section's order.
    pub cies: Vec<Cie<'a>>,
    /// In the section's order.
    pub fdes: Vec<Fde>,
}

impl<'a> EhFrame<'a> {
    /// Reads the image's `__eh_frame`. The result is empty if there is no such section.
    pub fn parse(image: &Image<'a>) -> Result<Self> {
        match image.section("__TEXT", "__eh_frame") {
            Some(section) => Self::from_bytes(section.data, section.addr),
            None => Ok(Self::default()),
        }
    }

    /// Reads a section that is loaded at `addr`.
    pub fn from_bytes(data: &'a [u8], addr: Addr) -> Result<Self> {
        let mut frames = Self { addr, data, ..Self::default() };
        frames.read().context(|| "__eh_frame")?;
        Ok(frames)
    }

    /// The section as `gimli` sees it, to run an FDE's program.
    pub fn gimli(&self) -> (gimli::EhFrame<Reader<'a>>, BaseAddresses) {
        let mut section = gimli::EhFrame::new(self.data, LittleEndian);
        section.set_address_size(8);
        section.set_vendor(Vendor::AArch64);
        (section, BaseAddresses::default().set_eh_frame(self.addr.0))
    }

    /// Whether an FDE or a CIE starts at `offset`. Either is a valid place for the unwinder to start searching.
    pub fn has_entry_at(&self, offset: usize) -> bool {
        self.fdes.binary_search_by_key(&offset, |fde| fde.offset).is_ok()
            || self.cies.binary_search_by_key(&offset, Cie::offset).is_ok()
    }

    /// The slot that points to an FDE's personality function.
    pub fn personality(&self, fde: &Fde) -> Option<Addr> {
        match self.cies[fde.cie].personality()? {
            Pointer::Indirect(slot) => Some(Addr(slot)),
            Pointer::Direct(_) => None,
        }
    }

    fn read(&mut self) -> Result<()> {
        let (section, bases) = self.gimli();
        let mut entries = section.entries(&bases);
        while let Some(entry) = entries.next()? {
            let partial = match entry {
                CieOrFde::Cie(cie) => {
                    self.cies.push(cie);
                    continue;
                }
                CieOrFde::Fde(partial) => partial,
            };
            let offset = partial.offset();
            let Ok(cie) = self.cies.binary_search_by_key(&partial.cie_offset().0, Cie::offset) else {
                bail!(Malformed, "the FDE at offset {offset:#x} has no CIE");
            };
            let fde = partial.parse(|_, _, _| Ok(self.cies[cie].clone()))?;
            let lsda = fde.lsda().map(Pointer::direct).transpose()?.map(Addr);
            // A field of zero means "no LSDA". If the field is pc-relative, that decodes as the field's own
            // address.
            let own_bytes = self.addr + offset as u64..self.addr + (offset + 4 + fde.entry_len()) as u64;
            let lsda = lsda.filter(|lsda| lsda.0 != 0 && !own_bytes.contains(lsda));
            self.fdes.push(Fde { offset, cie, function: Addr(fde.initial_address())..Addr(fde.end_address()), lsda });
        }
        Ok(())
    }
}
