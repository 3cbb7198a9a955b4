//! Builds the new file from the edited program and its layout.

use goblin::mach::header::SIZEOF_HEADER_64;
use goblin::mach::load_command::*;
use goblin::mach::symbols::N_SECT;
use scroll::{LE, Pwrite};
use twox_hash::XxHash3_128;

use super::fields::rewrite_jump_table;
use crate::addr::Addr;
use crate::arm64::PAGE;
use crate::emit::{EditedSymbols, Extent, Linkedit, Table, move_section, move_segment, set_uuid};
use crate::error::Result;
use crate::read::{Image, Segment, Symbol};
use crate::shrink::lower::encode;
use crate::shrink::model::data::Role;
use crate::shrink::model::fields::Fields;
use crate::shrink::model::module::Module;
use crate::shrink::place::layout::Placement;
use crate::sign::{Fresh, uuid_from_hash};

/// The one symbol over all the outlined bodies. A symbol for each would cost more bytes than most bodies save.
const OUTLINED_SYMBOL: &[u8] = b"_OUTLINED_CODE";

/// All that the new file is made from.
pub struct Parts<'a> {
    pub image: &'a Image<'a>,
    pub module: &'a Module<'a>,
    pub fields: &'a Fields<'a>,
    pub layout: &'a Placement,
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
            self.symbols()
        };
        let (symbols, fixups) = rayon::join(lists, || self.write_segments(&mut out));
        symbols?.install(image, &mut out, &mut linkedit)?;
        fixups?.into_iter().for_each(|(table, bytes)| linkedit.set(table, bytes));

        let place = linkedit.place(linkedit_start, self.signature, PAGE)?;
        out.resize(place.file_size(), 0);
        self.update_commands(&mut out)?;
        linkedit.write(&mut out, &place)?;
        self.renew_uuid(&mut out);
        self.signature.iter().try_for_each(|signature| signature.sign(&mut out))?;
        Ok(out)
    }

    /// The symbols at their new addresses, after the added ones.
    ///
    /// The old debug map is dropped: `dsymutil` would combine it with the objects' old offsets, succeed, and
    /// give wrong lines. `debug_map` may add a new one to the finished image.
    fn symbols(&self) -> Result<EditedSymbols> {
        let in_text = |addr: Addr| Symbol { name_offset: 0, kind: N_SECT, section: 1, desc: 0, value: addr.0 };
        let added: Vec<_> = self.added_symbols().into_iter().map(|(name, addr)| (name, in_text(addr))).collect();
        EditedSymbols::new(self.image, &added, |_, symbol| {
            let value = symbol.addr().map_or(symbol.value, |addr| self.layout.map.address(addr).0);
            (!symbol.is_stab()).then_some(Symbol { value, ..symbol })
        })
    }

    fn old_linkedit(&self) -> &Segment<'_> {
        self.image.segments.last().expect("an admitted image ends with __LINKEDIT")
    }

    /// Writes all but `__LINKEDIT` and the changes to the load commands. Returns the new tables of fixups.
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
        let has_no_section =
            |&(index, _): &(usize, &Segment)| image.sections.iter().all(|section| section.segment != index);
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

    fn update_commands(&self, out: &mut [u8]) -> Result<()> {
        let Self { image, layout, .. } = *self;
        for (segment, new) in image.segments.iter().zip(&layout.sections.segments) {
            let file = new.offset as u64..(new.offset + new.file_size) as u64;
            move_segment(out, segment.header_offset, Extent::new(&new.range, &file))?;
        }
        for (section, new) in image.sections.iter().zip(&layout.sections.ranges) {
            let segment = &layout.sections.segments[section.segment];
            let offset =
                if section.header.offset == 0 { 0 } else { segment.offset as i64 + (new.start - segment.range.start) };
            move_section(out, section.header_offset, new.start, (new.end - new.start) as u64, offset as u32)?;
        }
        if let Some(command) = image.command(LC_ENCRYPTION_INFO_64) {
            out.pwrite_with(self.encryptable(command.parse()?), command.offset, LE)?;
        }
        Ok(())
    }

    /// The new encryption command. The range that the App Store may encrypt starts where it did, and ends with the
    /// same data.
    fn encryptable(&self, old: EncryptionInfoCommand64) -> EncryptionInfoCommand64 {
        let size = (self.layout.sections.encrypted_end - self.image.base()) as u32;
        EncryptionInfoCommand64 {
            cryptsize: if old.cryptsize == 0 { 0 } else { size.saturating_sub(old.cryptoff) },
            ..old
        }
    }

    /// Sets the UUID to a hash of the new `__TEXT`. The hashed bytes include the old UUID, which stands for the other
    /// segments.
    fn renew_uuid(&self, out: &mut [u8]) {
        let Some(command) = self.image.command(LC_UUID).filter(|_| self.image.uuid().is_some()) else { return };
        let size = self.layout.sections.segments[self.image.sections[0].segment].file_size;
        set_uuid(out, command.offset, uuid_from_hash(&XxHash3_128::oneshot(&out[..size]).to_be_bytes()));
    }
}
