//! The DWARF sections that hold addresses and can be read without their units.

use std::ops::Range;

use foldhash::HashMap;
use gimli::{ArangeHeader, BaseAddresses, CieOrFde, DebugAranges, DebugFrame, Reader as _, UnwindSection};

use super::{check_encoding, close_record, moved_ranges, moved_set};
use crate::addr::Addr;
use crate::error::{Result, bail, error};
use crate::remap::{AddressMap, Reader, frame_program, reader};

/// Rewrites `__debug_addr`. An entry for code may serve as the start of one range and the end of another.
/// It is mapped as a start, which differs from an end only where a function ends.
pub(super) fn addresses(section: &[u8], map: &AddressMap) -> Result<Vec<u8>> {
    let (mut rest, mut out) = (reader(section), Vec::with_capacity(section.len()));
    while !rest.is_empty() {
        let length = rest.read_u32()?;
        let ([version, _, 8, 0], entries) =
            rest.split(length as usize)?.slice().split_first_chunk().unwrap_or((&[0; 4], &[]))
        else {
            bail!(Refused, "a table is not one of 8-byte addresses");
        };
        out.extend(length.to_le_bytes());
        out.extend([*version, 0, 8, 0]);
        let (entries, remainder) = entries.as_chunks();
        let moved = |old| if map.old_text().contains(&old) { map.start(old) } else { map.address(old) };
        out.extend(entries.iter().flat_map(|&old| moved(Addr(u64::from_le_bytes(old))).0.to_le_bytes()));
        out.extend_from_slice(remainder);
    }
    Ok(out)
}

/// `__debug_aranges`: the code of each unit.
pub(super) fn unit_ranges(section: &[u8], map: &AddressMap) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(section.len());
    for header in DebugAranges::from(reader(section)).headers() {
        let header = header?;
        check_encoding(header.encoding())?;
        push_unit_ranges(&mut out, header.debug_info_offset().0 as u32, &moved_set(map, ranges_of(&header)?));
    }
    Ok(out)
}

/// Appends the table of the unit at the offset `unit`.
pub(super) fn push_unit_ranges(out: &mut Vec<u8>, unit: u32, ranges: &[Range<Addr>]) {
    let start = out.len();
    out.extend([0, 0, 0, 0, 2, 0]); // the length and the version
    out.extend(unit.to_le_bytes());
    out.extend([8, 0, 0, 0, 0, 0]); // the sizes of an address and a segment, and padding
    for range in ranges {
        out.extend([range.start.0, (range.end - range.start) as u64].map(u64::to_le_bytes).as_flattened());
    }
    out.extend([0; 16]);
    close_record(out, start);
}

pub(super) fn ranges_of(header: &ArangeHeader<Reader<'_>>) -> gimli::Result<Vec<gimli::Range>> {
    header.entries().map(|entry| Ok(entry?.range())).collect()
}

/// `__debug_frame`: like `__eh_frame`, but with plain addresses and offsets.
pub(super) fn frames(section: &[u8], map: &AddressMap) -> Result<Vec<u8>> {
    /// The length, the CIE's offset, the function's address and its size.
    const FDE_HEADER: usize = 24;
    let mut frames = DebugFrame::from(reader(section));
    frames.set_address_size(8);
    let (bases, mut cies, mut out) = (BaseAddresses::default(), HashMap::default(), Vec::with_capacity(section.len()));
    for entry in frames.entries(&bases) {
        let start = out.len();
        let partial = match entry? {
            CieOrFde::Cie(cie) => {
                check_encoding(cie.encoding())?;
                out.extend_from_slice(&section[cie.offset()..][..4 + cie.entry_len()]);
                cies.insert(cie.offset(), (start as u32, cie));
                continue;
            }
            CieOrFde::Fde(partial) => partial,
        };
        let cie = cies.get(&partial.cie_offset().0).filter(|(_, cie)| cie.augmentation().is_none());
        let (cie_offset, cie) = cie.ok_or_else(|| error!(Refused, "an FDE does not follow a plain CIE"))?;
        let fde = partial.parse(|_, _, _| Ok(cie.clone()))?;
        let old = Addr(fde.initial_address())..Addr(fde.end_address());
        let mut moved = moved_ranges(map, old.clone());
        let Some(new) = moved.next() else { continue };
        if moved.next().is_some() {
            bail!(Refused, "the FDE at {} describes functions that were moved apart", old.start);
        }
        out.extend([0, *cie_offset].map(u32::to_le_bytes).as_flattened());
        out.extend([new.start.0, (new.end - new.start) as u64].map(u64::to_le_bytes).as_flattened());
        // A thunk has the frame of any first instruction, which is the CIE's.
        if map.fold_of(old.start).is_none() {
            let program = &section[fde.offset()..][FDE_HEADER..4 + fde.entry_len()];
            frame_program::rewrite(program, cie.code_alignment_factor(), old, map, &mut out)?;
        }
        out.resize(start + (out.len() - start).next_multiple_of(8), 0);
        close_record(&mut out, start);
    }
    Ok(out)
}
