//! Builds the new file from the edited program and its layout.

use std::ops::Range;

use goblin::mach::load_command::*;
use scroll::{LE, Pread, Pwrite};
use twox_hash::XxHash3_128;

use super::admit::PAGE;
use super::encode;
use super::frames::{Frames, is_unwind_table};
use super::holders::{Holders, rewrite_jump_table};
use super::layout::Layout;
use super::program::Program;
use super::symbols::NewSymbols;
use crate::addr::Addr;
use crate::emit::{Linkedit, Table};
use crate::error::Result;
use crate::read::{Image, Section, Segment};
use crate::sign::Fresh;

/// The one symbol over all the outlined bodies. A symbol for each would cost more than most save.
const OUTLINED_SYMBOL: &[u8] = b"_OUTLINED_CODE";
const SIGNATURE_ALIGN: usize = 16;

pub struct Parts<'a> {
    pub image: &'a Image<'a>,
    pub program: &'a Program<'a>,
    pub holders: &'a Holders<'a>,
    pub layout: &'a Layout,
    pub frames: &'a Frames,
    pub signature: Option<&'a Fresh>,
}

impl Parts<'_> {
    /// The symbols that the new image has beyond the old one's.
    pub fn added_symbols(&self) -> Vec<(&'static [u8], Addr)> {
        let any = self.program.outlined.size() > 0;
        any.then_some((OUTLINED_SYMBOL, self.layout.map.new_text().start)).into_iter().collect()
    }

    /// The whole file, signed.
    pub fn assemble(&self) -> Result<Vec<u8>> {
        let Self { image, layout, .. } = *self;
        let linkedit_start = layout.file_offset(self.old_linkedit().offset);
        // Zeroed pages cost nothing until they are written.
        let mut out = vec![0; linkedit_start + 2 * self.old_linkedit().data.len()];
        let mut linkedit = Linkedit::of(image)?;
        let lists = || -> Result<_> {
            let start = layout.map.new_text().start;
            let added: Vec<_> = self.program.outlined.starts.iter().map(|&offset| start + offset).collect();
            self.holders.rewrite_lists(image.base(), &layout.map, &added, &mut linkedit)?;
            NewSymbols::new(image, &layout.map, &self.added_symbols())
        };
        let (symbols, chains) = rayon::join(lists, || self.write_segments(&mut out));
        symbols?.install(image, &mut out, &mut linkedit)?;
        chains?.into_iter().for_each(|table| linkedit.set(Table::ChainedFixups, table));

        let tables_end = linkedit_start + linkedit.size();
        let signature = self.signature.map_or(tables_end..tables_end, |signature| {
            let start = tables_end.next_multiple_of(SIGNATURE_ALIGN);
            start..start + signature.size(start)
        });
        out.resize(signature.end, 0);
        linkedit.write(&mut out[linkedit_start..]);
        linkedit.update_commands(&mut out, linkedit_start)?;
        self.update_commands(&mut out, signature)?;
        self.renew_uuid(&mut out);
        self.signature.iter().try_for_each(|signature| signature.sign(&mut out))?;
        Ok(out)
    }

    fn old_linkedit(&self) -> &Segment<'_> {
        self.image.segments.last().expect("an admitted image ends with __LINKEDIT")
    }

    fn text_offset(&self, new: Addr) -> usize {
        (new - self.image.base()) as usize
    }

    /// Writes all but `__LINKEDIT` and the load commands' changes. Gives the table of the chains, if any.
    fn write_segments(&self, out: &mut [u8]) -> Result<Option<Vec<u8>>> {
        let Self { image, program, layout, .. } = *self;
        let (old_text, new_text) = (layout.map.old_text(), layout.map.new_text());
        out[..self.text_offset(old_text.start)].copy_from_slice(&image.data[..self.text_offset(old_text.start)]);
        self.copy_block(out);
        encode::text(program, &layout.map, &mut out[self.text_offset(new_text.start)..self.text_offset(new_text.end)])?;
        for code in &program.others {
            let Some(offset) = image.offset_of(code.range().start) else { continue };
            encode::section(program, code, &layout.map, &mut out[layout.file_offset(offset)..])?;
        }
        for (_, addr, bytes) in &self.frames.sections {
            out[self.text_offset(*addr)..][..bytes.len()].copy_from_slice(bytes);
        }
        for (addr, bytes) in &self.frames.lsda_patches {
            let old = image.offset_of(*addr + layout.shift).expect("the LSDA was read from the file");
            out[layout.file_offset(old)..][..bytes.len()].copy_from_slice(bytes);
        }
        program.tables.iter().try_for_each(|table| rewrite_jump_table(table, image, layout, out))?;
        self.holders.rewrite_fields(image, layout, out)?;
        self.holders.rewrite_pointers(image, layout, out)
    }

    /// Copies all from the end of `__text` to `__LINKEDIT`, but for the unwind tables and the pages cut.
    fn copy_block(&self, out: &mut [u8]) {
        let Self { image, layout, .. } = *self;
        let segment_end = image.segment("__TEXT").map_or(0, |segment| segment.data.len());
        let tables = image.sections.iter().filter(|section| is_unwind_table(section));
        let tables = tables.map(|table| self.text_offset(table.addr)..self.text_offset(table.range().end));
        let kept_end = segment_end - layout.cut as usize;
        let mut from = self.text_offset(layout.map.old_text().end);
        for skipped in tables.chain([kept_end..segment_end, self.old_linkedit().offset..0]) {
            let to = if from < segment_end { skipped.start.min(kept_end) } else { skipped.start };
            if from < to {
                out[layout.file_offset(from)..][..to - from].copy_from_slice(&image.data[from..to]);
            }
            from = from.max(skipped.end);
        }
    }

    fn update_commands(&self, out: &mut [u8], signature: Range<usize>) -> Result<()> {
        let Self { image, layout, .. } = *self;
        for segment in &image.segments {
            let mut command: SegmentCommand64 = out.pread_with(segment.header_offset, LE)?;
            let range = layout.segment(segment);
            command.vmaddr = range.start.0;
            command.fileoff = layout.file_offset(segment.offset) as u64;
            if segment.name == b"__TEXT" {
                (command.vmsize, command.filesize) = (range.end.0 - range.start.0, range.end.0 - range.start.0);
            } else if segment.name == b"__LINKEDIT" {
                command.filesize = signature.end as u64 - command.fileoff;
                command.vmsize = command.filesize.next_multiple_of(PAGE);
            }
            out.pwrite_with(command, segment.header_offset, LE)?;
        }
        for (index, section) in image.sections.iter().enumerate() {
            out.pwrite_with(self.section_header(index, section), section.header_offset, LE)?;
        }
        if let Some(command) = image.command(LC_CODE_SIGNATURE) {
            let (dataoff, datasize) = (signature.start as u32, signature.len() as u32);
            out.pwrite_with(LinkeditDataCommand { dataoff, datasize, ..command.parse()? }, command.offset, LE)?;
        }
        if let Some(command) = image.command(LC_ENCRYPTION_INFO_64) {
            out.pwrite_with(self.encryptable(command.parse()?), command.offset, LE)?;
        }
        Ok(())
    }

    fn section_header(&self, index: usize, section: &Section<'_>) -> Section64 {
        let map = &self.layout.map;
        let rewritten = match self.frames.sections.iter().find(|table| table.0 == index) {
            Some((_, addr, bytes)) => Some(*addr..*addr + bytes.len() as u64),
            None => (index == 0).then(|| map.new_text()),
        };
        let (addr, size, offset) = match rewritten {
            Some(range) => (range.start, range.end.0 - range.start.0, self.text_offset(range.start)),
            None => (map.start(section.addr), section.size, self.layout.file_offset(section.offset)),
        };
        Section64 { addr: addr.0, size, offset: offset as u32, ..section.header }
    }

    /// The pages that a store may encrypt start where they did, and end with the same data.
    fn encryptable(&self, old: EncryptionInfoCommand64) -> EncryptionInfoCommand64 {
        let segment_end = self.image.segment("__TEXT").map_or(0, |segment| segment.size);
        let old_end = u64::from(old.cryptoff) + u64::from(old.cryptsize);
        let end = old_end.min(segment_end - self.layout.cut).saturating_sub(self.layout.shift);
        EncryptionInfoCommand64 { cryptsize: (end as u32).saturating_sub(old.cryptoff), ..old }
    }

    /// A hash of the new `__TEXT`, which still holds the old UUID and so stands for the rest too.
    fn renew_uuid(&self, out: &mut [u8]) {
        let Some(command) = self.image.command(LC_UUID).filter(|_| self.image.uuid().is_some()) else { return };
        let size = self.image.segment("__TEXT").map_or(0, |segment| self.layout.file_offset(segment.data.len()));
        let hash = XxHash3_128::oneshot(&out[..size]);
        let uuid = &mut out[command.offset + 8..][..16];
        uuid.copy_from_slice(&hash.to_be_bytes());
        // Marked as made from a name, as linkers mark theirs.
        (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x30, uuid[8] & 0x3f | 0x80);
    }
}
