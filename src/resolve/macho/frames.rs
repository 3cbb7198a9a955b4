//! How to unwind each of an object's functions.
//!
//! `__compact_unwind` gives most functions a 32-bit encoding. The rest have an FDE in `__eh_frame`, whose
//! pointers are distances from their own place. x86-64 objects have no relocations for those pointers.
//! arm64 objects have relocations that count from the start of the section, which is wrong once records are
//! dropped. So this module reads what each pointer means, and the link writes it anew.

use gimli::constants::{DW_EH_PE_absptr, DW_EH_PE_pcrel, DW_EH_PE_sdata4, DW_EH_PE_sdata8, DwEhPe};
use scroll::{LE, Pread};

use super::unit::{Fde, FdePointer, Frame, Frames, Role, SectionOffset, Spot, Unit};
use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};
use crate::read::Section;
use crate::read::link_inputs::{Referent, Relocation};
use crate::read::runtime::{EhFrame, encoding};
use crate::resolve::Arch;

const RECORD_SIZE: usize = 32;

/// The compact encoding that defers to an FDE, whose offset goes in the low 24 bits.
pub fn dwarf_mode(arch: Arch) -> u32 {
    match arch {
        Arch::Arm64 => encoding::ARM64_DWARF,
        Arch::X86_64 => encoding::X86_64_DWARF,
    }
}

pub fn read(unit: &Unit, arch: Arch) -> Result<Frames> {
    let mut frames = Frames::default();
    for (index, section) in unit.object.image.sections.iter().enumerate() {
        let place = || format!("section {}", section.full_name());
        if (section.segment_name, section.name) == (b"__LD", b"__compact_unwind") {
            read_compact(unit, section, &mut frames.all).context(place)?;
        } else if unit.input_sections[index].role == Role::EhFrame {
            read_dwarf(unit, index, arch, &mut frames).context(place)?;
        }
    }
    // A real compact encoding is preferred to an FDE, and an FDE to a record that says nothing.
    let says_nothing = |frame: &Frame| frame.encoding == 0 || frame.encoding & encoding::MODE_MASK == dwarf_mode(arch);
    frames.all.retain(|frame| frame.length > 0);
    frames.all.sort_by_key(|frame| (frame.function, says_nothing(frame), frame.fde.is_none()));
    frames.all.dedup_by_key(|frame| frame.function);
    Ok(frames)
}

/// Each record is a function, a length, an encoding, a personality and an LSDA.
fn read_compact(unit: &Unit, section: &Section, frames: &mut Vec<Frame>) -> Result<()> {
    let (records, []) = section.data.as_chunks::<RECORD_SIZE>() else { bail!(Malformed, "a record is truncated") };
    let mut pointers = vec![(None, None, None); records.len()];
    let mut near = 0;
    for relocation in unit.object.relocations(section)? {
        let relocation = relocation?;
        let (function, personality, lsda) = &mut pointers[relocation.offset as usize / RECORD_SIZE];
        match relocation.offset as usize % RECORD_SIZE {
            0 => *function = Some(own_spot(unit, &relocation, &mut near)?),
            16 => *personality = Some(personality_symbol(unit, &relocation)?),
            24 => *lsda = Some(own_spot(unit, &relocation, &mut 0)?),
            _ => bail!(Malformed, "the relocation at {:#x} is not on a pointer", relocation.offset),
        }
    }
    frames.reserve(records.len());
    for (record, (function, personality, lsda)) in records.iter().zip(pointers) {
        let function = function.ok_or_else(|| error!(Malformed, "a record names no function"))?;
        let (length, encoding) = (record.pread_with(8, LE)?, record.pread_with(12, LE)?);
        frames.push(Frame { function, length, encoding, personality, lsda, fde: None });
    }
    Ok(())
}

fn own_spot(unit: &Unit, relocation: &Relocation, near: &mut u32) -> Result<Spot> {
    let place = unit.own_place(relocation.referent);
    let spot = place.and_then(|SectionOffset { section, offset }| {
        unit.spot_near(section, offset.wrapping_add(relocation.addend), near)
    });
    spot.ok_or_else(|| error!(Malformed, "the pointer at {:#x} leads outside the object", relocation.offset))
}

/// The symbol of a personality routine. The routine needs a GOT slot, and so a symbol, even if the record
/// names only its section.
fn personality_symbol(unit: &Unit, relocation: &Relocation) -> Result<u32> {
    let section = match relocation.referent {
        Referent::Symbol(index) => return Ok(index),
        Referent::Section(index) => &unit.object.image.sections[index as usize],
    };
    let addr = section.addr.offset(relocation.addend);
    let found = (0..).zip(unit.object.symbols.iter()).filter(|(_, symbol)| symbol.addr() == Some(addr)).last();
    found.map(|(index, _)| index).ok_or_else(|| error!(Malformed, "the personality at {addr} has no symbol"))
}

fn read_dwarf(unit: &Unit, index: usize, arch: Arch, frames: &mut Frames) -> Result<()> {
    let section = &unit.object.image.sections[index];
    let atom_at = |offset: usize| unit.atom_at(index, offset as i64).unwrap_or_default();
    let mut bytes = section.data.to_vec();
    let mut personalities = foldhash::HashMap::default();
    for relocation in unit.object.relocations(section)? {
        let relocation = relocation?;
        let offset = relocation.offset as usize;
        if let Some(subtrahend) = relocation.subtrahend {
            let value =
                own_address(unit, relocation.referent)?.offset(relocation.addend) - own_address(unit, subtrahend)?;
            bytes[offset..][..relocation.size.into()].copy_from_slice(&value.to_le_bytes()[..relocation.size.into()]);
        } else {
            personalities.insert(atom_at(offset), personality_symbol(unit, &relocation)?);
        }
    }
    let parsed = EhFrame::from_bytes(&bytes, section.addr)?;
    for fde in &parsed.fdes {
        let cie = &parsed.cies[fde.cie];
        let pointer = |offset, encoding, addr: Addr| -> Result<_> {
            let target =
                unit.spot_at(addr, &mut 0).ok_or_else(|| error!(Malformed, "an FDE points outside the object"))?;
            Ok(FdePointer { offset, size: pointer_size(encoding)?, target })
        };
        // After the length and the CIE come the function, its size, a one-byte count and the LSDA.
        let function = pointer(8, cie.fde_address_encoding(), fde.function.start)?;
        let lsda = fde.lsda.map(|addr| pointer(9 + 2 * function.size, cie.lsda_encoding(), addr)).transpose()?;
        let (atom, cie_atom) = (atom_at(fde.offset), atom_at(cie.offset()));
        let personality = personalities.get(&cie_atom).copied();
        if cie.personality().is_some() && personality.is_none() {
            bail!(Refused, "a CIE names its personality other than through the GOT");
        }
        frames.all.push(Frame {
            function: function.target,
            length: (fde.function.end - fde.function.start) as u32,
            encoding: dwarf_mode(arch),
            personality,
            lsda: lsda.map(|lsda| lsda.target),
            fde: Some(frames.fdes.len() as u32),
        });
        frames.fdes.push(Fde { atom, cie_atom, function, lsda });
    }
    Ok(())
}

fn own_address(unit: &Unit, referent: Referent) -> Result<Addr> {
    match unit.own_place(referent) {
        Some(SectionOffset { section, offset }) => Ok(unit.object.image.sections[section].addr.offset(offset)),
        None => bail!(Refused, "it describes {}, which another object defines", unit.name_of(referent)),
    }
}

fn pointer_size(encoding: Option<DwEhPe>) -> Result<u32> {
    match encoding.filter(|encoding| encoding.application() == DW_EH_PE_pcrel).map(DwEhPe::format) {
        Some(format) if format == DW_EH_PE_absptr || format == DW_EH_PE_sdata8 => Ok(8),
        Some(format) if format == DW_EH_PE_sdata4 => Ok(4),
        _ => bail!(Refused, "an FDE has a pointer that is not a 4- or 8-byte distance"),
    }
}
