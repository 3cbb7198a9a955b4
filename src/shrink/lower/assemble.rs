//! Builds the new file from the edited program and its layout.

use std::ops::Range;

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::*;
use scroll::{LE, Pread, Pwrite};
use twox_hash::XxHash3_128;

use super::fields::rewrite_jump_table;
use crate::addr::Addr;
use crate::emit::{Linkedit, Table};
use crate::error::Result;
use crate::read::{Image, Segment};
use crate::shrink::admit::PAGE;
use crate::shrink::lower::encode;
use crate::shrink::model::data::Role;
use crate::shrink::model::fields::Fields;
use crate::shrink::model::module::Module;
use crate::shrink::place::layout::Layout;
use crate::shrink::symbols::NewSymbols;
use crate::sign::Fresh;

/// The one symbol over all the outlined bodies. A symbol for each would cost more than most save.
const OUTLINED_SYMBOL: &[u8] = b"_OUTLINED_CODE";
const SIGNATURE_ALIGN: usize = 16;

pub struct Parts<'a> {
    pub image: &'a Image<'a>,
    pub module: &'a Module<'a>,
    pub fields: &'a Fields<'a>,
    pub layout: &'a Layout,
    pub signature: Option<&'a Fresh>,
}

impl Parts<'_> {
    /// The symbols that the new image has beyond the old one's.
    pub fn added_symbols(&self) -> Vec<(&'static [u8], Addr)> {
        let any = self.module.outlined.size() > 0;
        any.then_some((OUTLINED_SYMBOL, self.layout.bodies)).into_iter().collect()
    }

    /// The whole file, signed.
    pub fn assemble(&self) -> Result<Vec<u8>> {
        let Self { image, layout, .. } = *self;
        let linkedit_start = layout.offset_of(self.old_linkedit().addr);
        // Zeroed pages cost nothing until they are written.
        let mut out = vec![0; linkedit_start + 2 * self.old_linkedit().data.len()];
        let mut linkedit = Linkedit::of(image)?;
        let lists = || -> Result<_> {
            let added: Vec<_> = self.module.outlined.starts.iter().map(|&offset| layout.bodies + offset).collect();
            self.fields.rewrite_lists(image.base(), &layout.map, &added, &mut linkedit)?;
            NewSymbols::new(image, &layout.map, &self.added_symbols())
        };
        let (symbols, fixups) = rayon::join(lists, || self.write_segments(&mut out));
        symbols?.install(image, &mut out, &mut linkedit)?;
        fixups?.into_iter().for_each(|(table, bytes)| linkedit.set(table, bytes));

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

    /// Writes all but `__LINKEDIT` and the load commands' changes. Gives the new tables of pointers.
    fn write_segments(&self, out: &mut [u8]) -> Result<Vec<(Table, Vec<u8>)>> {
        let Self { image, module, layout, .. } = *self;
        let text = layout.map.new_text();
        self.copy_data(out);
        encode::text(
            module,
            layout,
            &mut out[layout.sections.offset_of(text.start)..][..(text.end - text.start) as usize],
        )?;
        for code in module.others.iter().filter(|code| image.offset_of(code.range().start).is_some()) {
            encode::section(module, code, layout, &mut out[layout.offset_of(code.range().start)..])?;
        }
        for (index, bytes) in &layout.tables {
            out[layout.sections.offset_of(layout.sections.ranges[*index].start)..][..bytes.len()]
                .copy_from_slice(bytes);
        }
        module.tables.iter().try_for_each(|table| rewrite_jump_table(table, layout, out))?;
        self.fields.rewrite_fields(image, layout, out)?;
        self.fields.rewrite_pointers(image, &module.data, layout, out)
    }

    /// Copies the header and all data that stays. The image was admitted with only padding between its sections.
    fn copy_data(&self, out: &mut [u8]) {
        let Self { image, module, layout, .. } = *self;
        let mut copy = |old: Addr, bytes: &[u8]| {
            if !bytes.is_empty() {
                out[layout.offset_of(old)..][..bytes.len()].copy_from_slice(bytes);
            }
        };
        copy(image.base(), &image.data[..SIZEOF_HEADER_64 + image.header.sizeofcmds as usize]);
        let has_no_section = |&(index, _): &(usize, &Segment)| image.sections.iter().all(|one| one.segment != index);
        for (_, segment) in image.segments[..image.segments.len() - 1].iter().enumerate().filter(has_no_section) {
            copy(segment.addr, segment.data);
        }
        for (section, role) in image.sections.iter().zip(&module.data.roles) {
            match role {
                Role::Copied => copy(section.addr, section.data),
                Role::Constants(constants) => {
                    for unit in constants.units.iter().filter(|unit| unit.survivor.is_none()) {
                        copy(
                            unit.range.start,
                            &section.data[(unit.range.start - section.addr) as usize..][..unit.len() as usize],
                        );
                    }
                }
                Role::Text | Role::Table => {}
            }
        }
    }

    fn update_commands(&self, out: &mut [u8], signature: Range<usize>) -> Result<()> {
        let Self { image, layout, .. } = *self;
        for (segment, new) in image.segments.iter().zip(&layout.sections.segments) {
            let mut command: SegmentCommand64 = out.pread_with(segment.header_offset, LE)?;
            (command.vmaddr, command.vmsize) = (new.range.start.0, (new.range.end - new.range.start) as u64);
            (command.fileoff, command.filesize) = (new.offset as u64, new.file_size as u64);
            if segment.name == b"__LINKEDIT" {
                command.filesize = signature.end as u64 - command.fileoff;
                command.vmsize = command.filesize.next_multiple_of(PAGE);
            }
            out.pwrite_with(command, segment.header_offset, LE)?;
        }
        for (section, new) in image.sections.iter().zip(&layout.sections.ranges) {
            let segment = &layout.sections.segments[section.segment];
            let offset =
                if section.header.offset == 0 { 0 } else { segment.offset as i64 + (new.start - segment.range.start) };
            let (addr, size, offset) = (new.start.0, (new.end - new.start) as u64, offset as u32);
            out.pwrite_with(Section64 { addr, size, offset, ..section.header }, section.header_offset, LE)?;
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

    /// The pages that a store may encrypt start where they did, and end with the same data.
    fn encryptable(&self, old: EncryptionInfoCommand64) -> EncryptionInfoCommand64 {
        let size = (self.layout.sections.encrypted_end - self.image.base()) as u32;
        EncryptionInfoCommand64 {
            cryptsize: if old.cryptsize == 0 { 0 } else { size.saturating_sub(old.cryptoff) },
            ..old
        }
    }

    /// A hash of the new `__TEXT`, which still holds the old UUID and so stands for the rest too.
    fn renew_uuid(&self, out: &mut [u8]) {
        let Some(command) = self.image.command(LC_UUID).filter(|_| self.image.uuid().is_some()) else { return };
        let size = self.layout.sections.segments[self.image.sections[0].segment].file_size;
        let hash = XxHash3_128::oneshot(&out[..size]);
        let uuid = &mut out[command.offset + 8..][..16];
        uuid.copy_from_slice(&hash.to_be_bytes());
        // Marked as made from a name, as linkers mark theirs.
        (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x30, uuid[8] & 0x3f | 0x80);
    }
}
