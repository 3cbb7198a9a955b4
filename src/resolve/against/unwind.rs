//! The relocations of `__compact_unwind` and `__eh_frame`.
//!
//! A linker builds new tables from these sections, so their fields have no place in the image.
//! Each is compared with what the image's tables say about the same function.

use foldhash::HashMap;
use scroll::{LE, Pread};

use super::Tally;
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::preserve::link::{Located, Location, Pointee};
use crate::read::link_inputs::{Referent, Relocation};
use crate::read::runtime::{EhFrame, Fde, UnwindEntry, UnwindInfo, encoding};
use crate::read::{Image, Section};

/// The offsets of the fields of a `__compact_unwind` record. The function's address is at 0.
const LENGTH: usize = 8;
const ENCODING: usize = 12;
const PERSONALITY: u32 = 16;
const RECORD_SIZE: u32 = 32;
/// Where an FDE holds its function's address.
const FDE_FUNCTION: u32 = 8;

pub(super) struct Tables<'a> {
    info: UnwindInfo,
    frames: EhFrame<'a>,
    /// For each function's address, an index into the FDEs.
    fdes: HashMap<Addr, usize>,
    dwarf_mode: u32,
}

impl<'a> Tables<'a> {
    pub fn new(image: &Image<'a>) -> Result<Self> {
        let frames = EhFrame::parse(image)?;
        let fdes = frames.fdes.iter().enumerate().map(|(index, fde)| (fde.function.start, index)).collect();
        let dwarf_mode = if image.is_arm64() { encoding::ARM64_DWARF } else { encoding::X86_64_DWARF };
        Ok(Self { info: UnwindInfo::parse(image)?, frames, fdes, dwarf_mode })
    }

    fn fde(&self, function: Addr) -> Option<&Fde> {
        self.fdes.get(&function).map(|&index| &self.frames.fdes[index])
    }

    fn is_dwarf(&self, encoding: u32) -> bool {
        encoding & encoding::MODE_MASK == self.dwarf_mode
    }

    /// The image's unwind entry for a function, if it covers the whole function and describes the frame `wanted`.
    fn entry(&self, function: Addr, length: u32, wanted: u32) -> Option<&UnwindEntry> {
        let index = self.info.index_at(function)?;
        let entry = &self.info.entries[index];
        let by_linker = encoding::PERSONALITY_MASK | encoding::HAS_LSDA | encoding::NOT_FUNCTION_START;
        let same_frame = match self.fde(function) {
            Some(fde) if self.is_dwarf(entry.encoding) => {
                [fde.offset, 0].contains(&((entry.encoding & encoding::FDE_OFFSET_MASK) as usize))
            }
            // ld64 makes a compact encoding from an FDE where it can.
            _ if self.is_dwarf(wanted) => !self.is_dwarf(entry.encoding),
            _ => (entry.encoding ^ wanted) & !by_linker == 0,
        };
        (same_frame && function + length.into() <= self.info.end_of(index)).then_some(entry)
    }
}

impl Tally<'_, '_> {
    pub(super) fn take_unwind(&mut self, section: &Section, tables: &Tables) -> Result<()> {
        let relocations = self.placed.sorted_relocations(section)?;
        if section.name == b"__eh_frame" {
            return self.take_frames(section, &relocations, tables).context(|| "__eh_frame");
        }
        for fields in relocations.chunk_by(|a, b| a.offset / RECORD_SIZE == b.offset / RECORD_SIZE) {
            self.take_record(section, fields, tables).context(|| "__compact_unwind")?;
        }
        Ok(())
    }

    fn take_record(&mut self, section: &Section, fields: &[Relocation], tables: &Tables) -> Result<()> {
        let start = fields[0];
        if !start.offset.is_multiple_of(RECORD_SIZE) {
            bail!(Malformed, "the record at offset {:#x} names no function", start.offset);
        }
        let word = |at| section.data.pread_with::<u32>(start.offset as usize + at, LE);
        let (length, wanted) = (word(LENGTH)?, word(ENCODING)?);
        // Code that cannot be unwound needs no entry.
        let function = self.placed.live_addr(start.referent, start.addend).filter(|_| wanted != 0 && length > 0);
        let Some(function) = function.filter(|_| !tables.info.entries.is_empty()) else {
            self.comparison.dead += fields.len() as u64;
            return Ok(());
        };
        if tables.info.entry_at(function).is_some_and(|entry| entry.start == function && entry.encoding == 0) {
            // lld may do this for a second label at the function's address.
            self.comparison.skip("the linker gave the function an empty unwind entry", fields.len() as u64);
            return Ok(());
        }
        let entry = tables.entry(function, length, wanted);
        let fde = tables.fde(function).filter(|_| entry.is_some_and(|entry| tables.is_dwarf(entry.encoding)));
        self.judge(section, &start, function, entry.is_some(), "__unwind_info gives the function another frame")?;
        for field in &fields[1..] {
            if field.offset % RECORD_SIZE == PERSONALITY {
                let slot = entry.and_then(|entry| tables.info.personality(entry.encoding));
                self.judge_personality(section, field, function, slot.or_else(|| tables.frames.personality(fde?)))?;
            } else {
                let lsda = entry.filter(|entry| entry.start == function).and_then(|entry| entry.lsda);
                self.judge_lsda(section, field, function, lsda.or_else(|| fde?.lsda))?;
            }
        }
        Ok(())
    }

    fn take_frames(&mut self, section: &Section, mut rest: &[Relocation], tables: &Tables) -> Result<()> {
        // The personality of each CIE that has one. Each is compared once a live FDE of its CIE is found.
        let mut personalities = std::collections::BTreeMap::new();
        let mut start = 0u32;
        while !rest.is_empty() {
            let word = |at: u32| section.data.pread_with::<u32>(start as usize + at as usize, LE);
            let (end, to_cie) = (start.saturating_add(word(0)?).saturating_add(4), word(4)?);
            let fields = rest.split_off(..rest.partition_point(|field| field.offset < end)).unwrap_or_default();
            if to_cie == 0 {
                personalities.extend(fields.first().map(|field| (start, field)));
            } else if let Some(fde) = self.take_fde(section, start, fields, tables)?
                && let Some(field) = personalities.remove(&(start + 4).wrapping_sub(to_cie))
            {
                self.judge_personality(section, field, fde.function.start, tables.frames.personality(fde))?;
            }
            start = end;
        }
        self.comparison.dead += personalities.len() as u64;
        Ok(())
    }

    /// Compares the relocations of one FDE. Returns the FDE that the image has for the same function.
    fn take_fde<'t>(
        &mut self,
        section: &Section,
        start: u32,
        fields: &[Relocation],
        tables: &'t Tables,
    ) -> Result<Option<&'t Fde>> {
        let (own, others) = fields.split_at(fields.partition_point(|field| field.offset <= start + FDE_FUNCTION));
        let function = match own.last().map(|field| self.as_pointer(section, field)) {
            Some(field) => self.placed.live_addr(field.referent, field.addend),
            None => self.unrelocated_function(section, start + FDE_FUNCTION),
        };
        let needs_fde = |function| tables.info.entry_at(function).is_some_and(|entry| tables.is_dwarf(entry.encoding));
        let fde = function.and_then(|function| tables.fde(function));
        let Some(function) = function.filter(|&function| fde.is_some() || needs_fde(function)) else {
            self.comparison.dead += fields.len() as u64;
            return Ok(None);
        };
        for field in own {
            self.judge(section, field, function, fde.is_some(), "the image has no FDE for the function")?;
        }
        for field in others {
            self.judge_lsda(section, &self.as_pointer(section, field), function, fde.and_then(|fde| fde.lsda))?;
        }
        Ok(fde)
    }

    /// The function of an FDE that has no relocation for it. On x86-64 the assembler works out that
    /// distance itself.
    fn unrelocated_function(&self, section: &Section, offset: u32) -> Option<Addr> {
        let old = (section.addr + offset.into()).offset(section.data.pread_with(offset as usize, LE).ok()?);
        let mut sections = self.placed.object.image.sections.iter().enumerate();
        let (number, code) = sections.find(|(_, section)| section.range().contains(&old))?;
        self.placed.live_addr(Referent::Section(number as u32), old - code.addr)
    }

    /// A field that holds a distance from itself, restated as a pointer to the same address.
    fn as_pointer(&self, section: &Section, field: &Relocation) -> Relocation {
        let origin = match field.subtrahend {
            Some(Referent::Symbol(index)) => {
                self.placed.object.symbols.get(index as usize).map(|symbol| Addr(symbol.value))
            }
            Some(Referent::Section(_)) => Some(section.addr),
            None => None,
        };
        let from_origin = origin.map_or(0, |origin| section.addr + field.offset.into() - origin);
        Relocation { addend: field.addend.wrapping_add(from_origin), ..*field }
    }

    fn judge_personality(
        &mut self,
        section: &Section,
        field: &Relocation,
        function: Addr,
        slot: Option<Addr>,
    ) -> Result<()> {
        let offset = if matches!(field.referent, Referent::Section(_)) { field.addend } else { 0 };
        let wanted = self.link.locate(self.placed, field.referent, offset).location;
        let agrees = slot.and_then(|slot| self.link.pointee(slot)).map(Location::Known) == Some(wanted);
        self.judge(section, field, function, agrees, "the image gives the function another personality")
    }

    fn judge_lsda(&mut self, section: &Section, field: &Relocation, function: Addr, found: Option<Addr>) -> Result<()> {
        let Located { location, addend } = self.link.locate(self.placed, field.referent, field.addend);
        let agrees = match location {
            Location::Known(Pointee::Local(addr)) => found == Some(addr.offset(addend)),
            Location::Unlisted if found.is_some() => {
                self.comparison.skip("the map does not place the referent", 1);
                return Ok(());
            }
            _ => false,
        };
        self.judge(section, field, function, agrees, "the image gives the function another LSDA")
    }

    fn judge(
        &mut self,
        section: &Section,
        field: &Relocation,
        function: Addr,
        agrees: bool,
        cause: &str,
    ) -> Result<()> {
        let kind = self.link.relocation_kind(section, field)?.name;
        if agrees {
            self.comparison.count(kind, 1)
        } else {
            self.differs(section, field, kind, function, cause.into())
        }
        Ok(())
    }
}
