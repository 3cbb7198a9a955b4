//! Rewrites all that holds an address outside the instructions.

use crate::addr::Addr;
use crate::emit::{self, ChainLayout, Linkedit, Table};
use crate::error::{Result, error};
use crate::read::runtime::{self, Bind, EntryField, Export, ExportTarget, Fixups, Rebase};
use crate::read::{DataInCode, Image, Section};
use crate::reloc::{Check, Field};
use crate::remap::AddressMap;
use crate::shrink::model::data::{Data, Role};
use crate::shrink::model::fields::{Difference, Fields};
use crate::shrink::model::jump_table::JumpTable;
use crate::shrink::place::layout::Placement;

impl Fields<'_> {
    /// Rewrites the fields in `out`, which holds the new file's segments.
    pub fn rewrite_fields(&self, image: &Image<'_>, layout: &Placement, out: &mut [u8]) -> Result<()> {
        let map = &layout.map;
        for &Difference { place, size, referent, subtrahend, .. } in &self.differences {
            let change = (map.address(referent) - referent) - (map.address(subtrahend) - subtrahend);
            let Some(offset) = image.offset_of(place).filter(|_| change != 0) else { continue };
            let field = Field::word(size, Check::Signed);
            let old = field.read(image.data, offset);
            old.and_then(|old| field.write(out, layout.offset_of(place), old.wrapping_add(change)))
                .map_err(|misfit| error!(Refused, "the difference at {place}: {misfit}"))?;
        }
        for entry in &self.entry_points {
            let (size, origin) = match entry.field {
                EntryField::Offset64 => (8, image.base()),
                EntryField::Address64 => (8, Addr(0)),
                EntryField::Offset32 => (4, image.base()),
            };
            let value = (map.address(entry.addr) - origin).to_le_bytes();
            // Load commands stay where they are, and so does all else before `__text`.
            out[layout.offset_of(old_address(image, entry.offset))..][..size].copy_from_slice(&value[..size]);
        }
        Ok(())
    }

    /// Rewrites the pointers in `out`, and returns the fixup tables that change.
    pub fn rewrite_pointers(
        &self,
        image: &Image,
        data: &Data,
        layout: &Placement,
        out: &mut [u8],
    ) -> Result<Vec<(Table, Vec<u8>)>> {
        let map = &layout.map;
        let mut store = |place: Addr, word: u64| {
            out[layout.sections.offset_of(place)..][..8].copy_from_slice(&word.to_le_bytes());
        };
        let moved = |rebase: &Rebase| {
            let anchor = rebase.anchor(self.addend_at(rebase.place));
            Rebase::new(map.start(rebase.place), rebase.pointer().wrapping_add_signed(map.address(anchor) - anchor))
        };
        let unfolded = self.fixups.rebases.iter().filter(|rebase| data.survivor(rebase.place) == rebase.place);
        let fixups = Fixups {
            rebases: unfolded.map(moved).collect(),
            binds: self.fixups.binds.iter().map(|bind| Bind { place: map.start(bind.place), ..*bind }).collect(),
        };
        let segments: Vec<_> = layout.sections.segments.iter().map(|segment| segment.range.clone()).collect();
        if let Some((page_size, format)) = ChainLayout::style_of(image) {
            let chains = ChainLayout { segments: &segments, base: image.base(), page_size, format };
            return Ok(vec![(Table::ChainedFixups, emit::chained_fixups(&fixups, &chains, store)?)]);
        }
        fixups.rebases.iter().for_each(|rebase| store(rebase.place, rebase.pointer()));
        // Fixup opcodes count from their segment's start, so they stay as they are unless data moves within a segment.
        let moves_within = |(section, role): (&Section, &Role)| {
            let (old, new) = (image.segments[section.segment].addr, segments[section.segment].start);
            old != image.base()
                && (matches!(role, Role::Constants(_)) || map.start(section.addr) - new != section.addr - old)
        };
        let old = Linkedit::of(image)?;
        if !image.sections.iter().zip(&data.roles).any(moves_within) {
            // lld does not combine the opcodes of its binds, so those may still be worth writing anew.
            let binds = emit::bind_opcodes(&fixups.binds, &segments).ok();
            let shorter = binds.filter(|binds| binds.len() < old.get(Table::Bind).len());
            return Ok(shorter.map(|binds| (Table::Bind, binds)).into_iter().collect());
        }
        let overrides = runtime::occupied::weak_overrides(old.get(Table::WeakBind))?;
        Ok(vec![
            (Table::Rebase, emit::rebase_opcodes(&fixups.rebases, &segments)?),
            (Table::Bind, emit::bind_opcodes(&fixups.binds, &segments)?),
            (Table::WeakBind, emit::weak_bind_opcodes(&fixups.binds, &overrides, &segments)?),
        ])
    }

    /// Replaces the tables of `__LINKEDIT` that list code. `added` are the starts of new functions.
    pub fn rewrite_lists(&self, base: Addr, map: &AddressMap, added: &[Addr], linkedit: &mut Linkedit) -> Result<()> {
        if !linkedit.get(Table::Exports).is_empty() {
            let moved: Vec<_> = self.exports.iter().map(|export| moved_export(export, map)).collect();
            linkedit.set(Table::Exports, emit::export_trie(&moved, base)?);
        }
        if !linkedit.get(Table::FunctionStarts).is_empty() {
            let stays = |start: &&Addr| map.fold_of(**start).is_none_or(|fold| fold.thunk);
            let moved = self.function_starts.iter().filter(stays).map(|&start| map.start(start));
            let mut starts: Vec<_> = added.iter().copied().chain(moved).collect();
            starts.sort();
            linkedit.set(Table::FunctionStarts, emit::function_starts(starts, base));
        }
        let moved = |entry: &DataInCode| DataInCode { range: map.range(entry.range.clone()), kind: entry.kind };
        let mut marked: Vec<_> = self.data_in_code.iter().map(moved).collect();
        marked.sort_by_key(|entry| entry.range.start);
        linkedit.set(Table::DataInCode, emit::data_in_code(&marked, base)?);
        Ok(())
    }
}

/// The address at which a byte of the file is mapped.
fn old_address(image: &Image, offset: usize) -> Addr {
    let segment = image.segments.iter().rfind(|segment| !segment.data.is_empty() && segment.offset <= offset);
    segment.map_or(image.base(), |segment| segment.addr + (offset - segment.offset) as u64)
}

fn moved_export<'a>(export: &'a Export<'_>, map: &AddressMap) -> Export<'a> {
    let target = match export.target {
        ExportTarget::Address(addr) => ExportTarget::Address(map.address(addr)),
        ExportTarget::Resolver { stub, resolver } => {
            ExportTarget::Resolver { stub: map.address(stub), resolver: map.address(resolver) }
        }
        other => other,
    };
    Export { name: export.name.as_ref().into(), flags: export.flags, target }
}

/// Rewrites each entry of a jump table for its target's new distance from the base.
pub fn rewrite_jump_table(table: &JumpTable, layout: &Placement, out: &mut [u8]) -> Result<()> {
    let (entries, base) = (table.dispatch.entries, layout.map.address(table.dispatch.base));
    let (field, start) = (entries.field(), layout.offset_of(table.place));
    for (index, &target) in table.targets.iter().enumerate() {
        let value = (layout.map.address(target) - base) / entries.unit();
        field
            .write(out, start + index * field.size, value)
            .map_err(|misfit| error!(Refused, "the jump table at {}: {misfit}", table.place))?;
    }
    Ok(())
}
