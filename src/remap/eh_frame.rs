//! Writes `__eh_frame` anew: the FDEs that are still needed, and one copy of each CIE that they use.

use foldhash::HashMap;
use gimli::{DW_EH_PE_absptr, DW_EH_PE_pcrel, DW_EH_PE_sdata4, DW_EH_PE_sdata8, DW_EH_PE_udata8, DwEhPe, Reader as _};

use super::{AddressMap, close_record, frame_program, reader};
use crate::addr::Addr;
use crate::error::{Result, bail, error};
use crate::read::runtime::{Cie, EhFrame, Fde};

/// The length and the CIE pointer that open every record.
const RECORD_HEADER: usize = 8;

/// A field of an unwind table that holds the distance from itself to an address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct RelativeField {
    /// The field's offset in the bytes that hold it.
    pub offset: usize,
    pub size: usize,
    /// The old address that the field refers to.
    pub target: Addr,
}

/// A CIE. Only its personality field depends on where the record lies.
pub(super) struct CieRecord<'a> {
    bytes: &'a [u8],
    personality: Option<RelativeField>,
    pub program: &'a [u8],
    address_size: usize,
    /// The size of the LSDA field in the CIE's FDEs, or zero if they have none.
    lsda_size: usize,
    code_alignment: u64,
}

/// The size of a self-relative pointer. Any other kind would need a fixup, which `__TEXT` cannot have.
#[expect(non_upper_case_globals, reason = "the names are DWARF's")]
pub(super) fn pointer_size(encoding: DwEhPe) -> Result<usize> {
    match (encoding.application(), encoding.format()) {
        (DW_EH_PE_pcrel, DW_EH_PE_sdata4) => Ok(4),
        (DW_EH_PE_pcrel, DW_EH_PE_absptr | DW_EH_PE_udata8 | DW_EH_PE_sdata8) => Ok(8),
        _ => bail!(Refused, "pointer encoding {:#x} is not supported", encoding.0),
    }
}

/// The record at an offset that the reader has accepted.
fn record<'a>(frames: &EhFrame<'a>, offset: usize) -> Result<&'a [u8]> {
    let rest = &frames.data[offset..];
    let size = 4 + reader(rest).read_u32()? as usize;
    rest.get(..size).ok_or_else(|| error!(Refused, "64-bit records are not supported"))
}

impl<'a> CieRecord<'a> {
    pub fn parse(frames: &EhFrame<'a>, cie: &Cie<'a>) -> Result<Self> {
        let bytes = record(frames, cie.offset())?;
        let address_size = pointer_size(cie.fde_address_encoding().unwrap_or(DW_EH_PE_absptr))?;
        let mut rest = reader(bytes);
        rest.skip(RECORD_HEADER + 1)?;
        let augmentation = rest.read_null_terminated_slice()?;
        // Skips the two alignments and the return address column. That is a byte or a LEB128, which agree below 128.
        (0..3).try_for_each(|_| rest.skip_leb128())?;
        let size = rest.read_uleb128()?;
        let data_offset = bytes.len() - rest.len();
        rest.skip(size as usize)?;
        let mut personality = None;
        if let Some((encoding, pointer)) = cie.personality_with_encoding() {
            let letters_before = augmentation.iter().take_while(|&&letter| letter != b'P');
            let offset = data_offset + letters_before.filter(|letter| b"LR".contains(letter)).count() + 1;
            let field_size = pointer_size(encoding)?;
            if offset + field_size > bytes.len() {
                bail!(Malformed, "a CIE's personality passes its end");
            }
            personality = Some(RelativeField { offset, size: field_size, target: Addr(pointer.pointer()) });
        }
        let lsda_size = cie.lsda_encoding().map_or(Ok(0), pointer_size)?;
        let code_alignment = cie.code_alignment_factor();
        Ok(Self { bytes, personality, program: rest.slice(), address_size, lsda_size, code_alignment })
    }

    /// Appends bytes that are equal for CIEs that mean the same.
    pub fn describe(&self, out: &mut Vec<u8>) {
        let RelativeField { offset, size, target } = self.personality.unwrap_or_default();
        out.extend_from_slice(&self.bytes[..offset]);
        out.extend_from_slice(&self.bytes[offset + size..]);
        out.extend(target.0.to_le_bytes());
    }

    /// The call-frame program of an FDE that uses this CIE.
    pub fn program_of(&self, frames: &EhFrame<'a>, fde: &Fde) -> Result<&'a [u8]> {
        let mut rest = reader(record(frames, fde.offset)?);
        rest.skip(RECORD_HEADER + 2 * self.address_size)?;
        let size = rest.read_uleb128()?;
        rest.skip(size as usize)?;
        Ok(rest.slice())
    }
}

pub(super) struct Writer<'r> {
    pub out: Vec<u8>,
    addr: Addr,
    map: &'r AddressMap,
    /// Where each CIE was written, by its description.
    cies: HashMap<Vec<u8>, usize>,
    key: Vec<u8>,
}

impl<'r> Writer<'r> {
    pub fn new(addr: Addr, map: &'r AddressMap) -> Self {
        Self { out: Vec::new(), addr, map, cies: HashMap::default(), key: Vec::new() }
    }

    /// Writes an FDE, after its CIE if that is new, and returns its offset. `lsda` is a new address.
    pub fn push(&mut self, cie: &CieRecord<'_>, fde: &Fde, lsda: Option<Addr>, program: &[u8]) -> Result<usize> {
        let cie_offset = self.cie_offset(cie)?;
        let start = self.out.len();
        let function = self.map.range(fde.function.clone());
        self.out.extend([0; 4]);
        self.out.extend(((start + 4 - cie_offset) as u32).to_le_bytes());
        self.push_pointer(function.start, cie.address_size)?;
        self.out.extend_from_slice(&(function.end - function.start).to_le_bytes()[..cie.address_size]);
        self.out.push(cie.lsda_size as u8);
        match lsda {
            Some(lsda) => self.push_pointer(lsda, cie.lsda_size)?,
            None => self.out.extend_from_slice(&[0; 8][..cie.lsda_size]),
        }
        frame_program::rewrite(program, cie.code_alignment, fde.function.clone(), self.map, &mut self.out)?;
        self.out.resize(self.out.len().next_multiple_of(4), 0);
        close_record(&mut self.out, start);
        Ok(start)
    }

    fn cie_offset(&mut self, cie: &CieRecord<'_>) -> Result<usize> {
        self.key.clear();
        cie.describe(&mut self.key);
        if let Some(&offset) = self.cies.get(&self.key) {
            return Ok(offset);
        }
        let start = self.out.len();
        let RelativeField { offset, size, target } = cie.personality.unwrap_or_default();
        self.out.extend_from_slice(&cie.bytes[..offset]);
        if cie.personality.is_some() {
            self.push_pointer(self.map.address(target), size)?;
        }
        self.out.extend_from_slice(&cie.bytes[offset + size..]);
        self.cies.insert(self.key.clone(), start);
        Ok(start)
    }

    fn push_pointer(&mut self, target: Addr, size: usize) -> Result<()> {
        let distance = target - (self.addr + self.out.len() as u64);
        if size == 4 && i32::try_from(distance).is_err() {
            bail!(Refused, "{target} is out of reach");
        }
        self.out.extend_from_slice(&distance.to_le_bytes()[..size]);
        Ok(())
    }
}
