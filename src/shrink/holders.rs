//! Everything outside the instructions that holds an address, and its rewriting.

use std::ops::Range;

use foldhash::HashMap;

use super::data::{Data, Role};
use super::jump_tables::JumpTable;
use super::layout::Layout;
use crate::addr::Addr;
use crate::emit::{self, ChainLayout, Linkedit, Table};
use crate::error::{Result, bail, error};
use crate::preserve::Preserved;
use crate::read::runtime::{self, Bind, EntryField, EntryPoint, Export, ExportTarget, Fixups, Rebase};
use crate::read::{DataInCode, Image, Section, data_in_code, function_starts};
use crate::reloc::{Check, Field};
use crate::remap::AddressMap;

/// A field that holds `referent + addend - subtrahend`.
#[derive(Clone, Copy, Debug)]
pub struct Difference {
    pub place: Addr,
    pub size: usize,
    pub referent: Addr,
    pub addend: i64,
    pub subtrahend: Addr,
}

pub struct Holders<'a> {
    pub fixups: Fixups<'a>,
    pub differences: Vec<Difference>,
    pub function_starts: Vec<Addr>,
    pub data_in_code: Vec<DataInCode>,
    /// The landing pads, ascending.
    pub pads: Vec<Addr>,
    exports: Vec<Export<'a>>,
    entry_points: Vec<EntryPoint>,
    preserved: Option<&'a Preserved>,
}

impl<'a> Holders<'a> {
    pub fn read(image: &Image<'a>, preserved: Option<&'a Preserved>) -> Result<Self> {
        let fixups = Fixups::parse(image)?;
        refuse_unmovable_pointers(image, &fixups)?;
        let method = |place: Addr| {
            let distance = image.word_at(place).filter(|&distance| distance != 0)? as i32;
            Some(Difference { place, size: 4, referent: place.offset(distance.into()), addend: 0, subtrahend: place })
        };
        let relocated = preserved.iter().flat_map(|all| &all.data_targets).filter_map(|target| {
            let (place, size, referent, addend) = (target.place, target.size.into(), target.referent, target.addend);
            Some(Difference { place, size, referent, addend, subtrahend: target.subtrahend? })
        });
        let methods = runtime::relative_methods(image, &fixups)?.into_iter().filter_map(method);
        Ok(Self {
            differences: relocated.chain(methods).collect(),
            preserved,
            fixups,
            function_starts: function_starts(image)?,
            data_in_code: data_in_code(image)?,
            pads: runtime::landing_pads(image)?.pads,
            exports: runtime::exports(image)?,
            entry_points: runtime::entry_points(image)?,
        })
    }

    /// How far the pointer at `place` leads from the symbol that it belongs to, as far as is known.
    #[inline]
    pub fn addend_at(&self, place: Addr) -> i64 {
        self.preserved.map_or(0, |preserved| preserved.addend_at(place))
    }

    /// The addresses that pointers and differences belong to.
    pub fn anchors(&self) -> impl Iterator<Item = Addr> {
        let pointers = self.fixups.rebases.iter().map(|rebase| rebase.target.offset(-self.addend_at(rebase.place)));
        pointers.chain(self.differences.iter().flat_map(|one| [one.referent, one.subtrahend]))
    }

    /// Forgets the differences in a section that is written anew.
    pub fn forget_differences_in(&mut self, section: Range<Addr>) {
        self.differences.retain(|difference| !section.contains(&difference.place));
    }

    /// The addresses that dyld calls or gives to other images.
    pub fn entries(&self) -> impl Iterator<Item = Addr> {
        self.exports.iter().flat_map(Export::addresses).chain(self.entry_points.iter().map(|entry| entry.addr))
    }

    /// Each bind that adds an offset to one of this image's own exports: its place, the export and the
    /// offset. The labels of a computed goto in a weak function are such binds. The offset cannot
    /// change, since another image's copy may be the one that is bound.
    pub fn binds_past_own_exports(&self) -> Vec<(Addr, Addr, i64)> {
        let mut binds = HashMap::<&[u8], Vec<&Bind>>::default();
        for bind in self.fixups.binds.iter().filter(|bind| bind.addend != 0) {
            binds.entry(bind.import.name).or_default().push(bind);
        }
        let mut found = Vec::new();
        for export in &self.exports {
            for bind in binds.get(&*export.name).into_iter().flatten() {
                found.extend(export.addresses().map(|addr| (bind.place, addr, bind.addend)));
            }
        }
        found
    }

    /// Rewrites the fields in `out`, which holds the new file's segments.
    pub fn rewrite_fields(&self, image: &Image<'_>, layout: &Layout, out: &mut [u8]) -> Result<()> {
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

    /// Rewrites the pointers in `out`, and gives the tables that list them if those change.
    pub fn rewrite_pointers(
        &self,
        image: &Image,
        data: &Data,
        layout: &Layout,
        out: &mut [u8],
    ) -> Result<Vec<(Table, Vec<u8>)>> {
        let map = &layout.map;
        let mut store = |place: Addr, word: u64| {
            out[layout.sections.offset_of(place)..][..8].copy_from_slice(&word.to_le_bytes());
        };
        let moved = |rebase: &Rebase| {
            let addend = self.addend_at(rebase.place);
            let target = map.address(rebase.target.offset(-addend)).offset(addend);
            Rebase { place: map.start(rebase.place), target, ..*rebase }
        };
        let standing = self.fixups.rebases.iter().filter(|rebase| data.survivor(rebase.place) == rebase.place);
        let fixups = Fixups {
            rebases: standing.map(moved).collect(),
            binds: self.fixups.binds.iter().map(|bind| Bind { place: map.start(bind.place), ..*bind }).collect(),
        };
        let segments: Vec<_> = layout.sections.segments.iter().map(|segment| segment.range.clone()).collect();
        if let Some((page_size, format)) = ChainLayout::style_of(image) {
            let chains = ChainLayout { segments: &segments, base: image.base(), page_size, format };
            return Ok(vec![(Table::ChainedFixups, emit::chained_fixups(&fixups, &chains, store)?)]);
        }
        fixups.rebases.iter().for_each(|rebase| store(rebase.place, rebase.pointer()));
        // Opcodes count from their segment's start, so they stay as they are unless something moves within one.
        let moves_within = |(section, role): (&Section, &Role)| {
            let (old, new) = (image.segments[section.segment].addr, segments[section.segment].start);
            old != image.base()
                && (matches!(role, Role::Constants(_)) || map.start(section.addr) - new != section.addr - old)
        };
        if !image.sections.iter().zip(&data.roles).any(moves_within) {
            return Ok(Vec::new());
        }
        let old = Linkedit::of(image)?;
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

fn refuse_unmovable_pointers(image: &Image<'_>, fixups: &Fixups<'_>) -> Result<()> {
    let [.., linkedit] = &image.segments[..] else { return Ok(()) };
    let data = image.segment("__TEXT").map_or(Addr(0), |text| text.range().end)..linkedit.addr;
    let places = fixups.rebases.iter().map(|rebase| rebase.place).chain(fixups.binds.iter().map(|bind| bind.place));
    for place in places {
        if !data.contains(&place) || image.bytes_from(place).is_none_or(|rest| rest.len() < 8) {
            bail!(Refused, "the pointer at {place} is not in the file's data segments");
        }
    }
    Ok(())
}

/// Rewrites each entry of a jump table for its target's new distance from the base.
pub fn rewrite_jump_table(table: &JumpTable, layout: &Layout, out: &mut [u8]) -> Result<()> {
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
