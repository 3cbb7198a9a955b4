//! Builds the whole image in memory.

use memmap2::{MmapMut, MmapOptions};
use rayon::prelude::*;

use super::code_tables;
use super::commands::{self, Totals};
use super::debug_map::Source;
use super::fixups::{self, Dependencies, Encoded};
use super::hints;
use super::layout::MachOLayout;
use super::relocate;
use super::sections::Synthetic;
use super::stubs;
use super::symtab;
use super::thunk_search;
use crate::emit::{Linkedit, Table};
use crate::error::{Result, in_order};
use crate::preserve::Preserved;
use crate::sign::Fresh;

/// Room for `codesign` or `install_name_tool` to add a load command.
const HEADER_PADDING: u64 = 256;

/// Repeats the layout until `__unwind_info` fits. That table's size depends on the addresses of the code.
fn settle(layout: &mut MachOLayout, dependencies: &Dependencies) -> Result<()> {
    layout.header_size = commands::build(layout, dependencies, &Totals::default(), true).len() as u64 + HEADER_PADDING;
    let mut measured = None;
    loop {
        thunk_search::place_with_thunks(layout)?;
        // The table usually comes after all the code, so its growth moves no code and one more round is enough.
        let code: Option<Vec<_>> = Some(layout.code_runs().map(|run| run.range.clone()).collect());
        if layout.synthetic_size(Synthetic::UnwindInfo).is_none() || code == measured {
            return Ok(());
        }
        let needed = code_tables::unwind_info(layout)?.len() as u64;
        match layout.synthetic_size(Synthetic::UnwindInfo) {
            Some(size) if *size < needed => (*size, measured) = (needed, code),
            _ => return Ok(()),
        }
    }
}

/// An image that needs nothing more from its inputs.
pub struct Relocated {
    /// The header here names no signature, since the optimiser would refuse one that is still blank.
    bytes: MmapMut,
    signed_header: Vec<u8>,
    preserved: Preserved,
}

impl Relocated {
    /// Applies the hints. The image then lacks only its UUID and its signature, for which it has room.
    pub fn finish(self) -> Result<(MmapMut, hints::Applied)> {
        let Self { mut bytes, signed_header, preserved } = self;
        let applied = hints::apply_all(preserved, &mut bytes)?;
        bytes[..signed_header.len()].copy_from_slice(&signed_header);
        Ok((bytes, applied))
    }
}

pub fn build(layout: &mut MachOLayout, signature: &Fresh) -> Result<Relocated> {
    let dependencies = Dependencies::of(layout.link)?;
    settle(layout, &dependencies)?;
    let unwind_room = layout.synthetic_size(Synthetic::UnwindInfo).copied();
    let layout = &*layout;
    let unwind_info = || unwind_room.map(|_| code_tables::unwind_info(layout)).transpose();
    let (tables, (unwind_info, preserved)) =
        rayon::join(|| linkedit(layout, &dependencies), || rayon::join(unwind_info, || hints::preserved(layout)));
    let (linkedit, fixups, totals) = tables?;
    let place = linkedit.place(
        layout.end().file_offset as usize,
        Some(signature),
        layout.link.settings.target.arch.page_size(),
    )?;
    let write_header = |image: &mut [u8], is_signed| {
        let header = commands::build(layout, &dependencies, &totals, is_signed);
        image[..header.len()].copy_from_slice(&header);
    };

    // Asking for all the pages at once spares the page faults, which otherwise cost as much as the copying.
    let mut bytes = MmapOptions::new().len(place.file_size()).populate().map_anon()?;
    write_runs(layout, &mut bytes)?;
    stubs::write(layout, &fixups.lazy_programs, &mut bytes)?;
    let mut put = |addr, content: &[u8]| bytes[layout.offset_of(addr)..][..content.len()].copy_from_slice(content);
    if let Some((table, room)) = unwind_info?.zip(unwind_room) {
        assert!(table.len() as u64 <= room, "__unwind_info has grown though no code has moved");
        put(layout.synthetic(Synthetic::UnwindInfo), &table);
    }
    for (index, initializer) in (0..).zip(&layout.needs.initializers) {
        let offset = layout.address(initializer.referee).offset(initializer.addend) - layout.link.settings.base;
        put(layout.synthetic(Synthetic::InitOffsets) + 4 * index, &(offset as u32).to_le_bytes());
    }
    fixups.words.iter().for_each(|&(place, word)| put(place, &word.to_le_bytes()));
    write_header(&mut bytes, true);
    linkedit.write(&mut bytes, &place)?;
    let signed_header = bytes[..layout.header_size as usize].to_vec();
    write_header(&mut bytes, false);
    linkedit.update_commands(&mut bytes, &place)?;
    Ok(Relocated { bytes, signed_header, preserved: preserved? })
}

fn linkedit<'a>(
    layout: &MachOLayout<'_, 'a>,
    dependencies: &Dependencies<'a>,
) -> Result<(Linkedit<'static>, Encoded, Totals)> {
    let names = || -> Result<_> {
        let (exported, sources) = (symtab::exported(layout), in_order(layout.link.units.par_iter().map(Source::of))?);
        let (symtab, trie) = rayon::join(
            || symtab::build(layout, dependencies, &exported, &sources),
            || symtab::export_trie(layout, &exported),
        );
        let is_weak = |&id: &u32| {
            layout.link.globals.all[id as usize].overrides || layout.link.globals.all[id as usize].is_coalesced()
        };
        Ok((symtab, trie?, exported.iter().any(is_weak)))
    };
    let addresses = || -> Result<_> {
        let fixups = fixups::encode(layout, dependencies, &commands::segment_ranges(layout))?;
        Ok((fixups, code_tables::function_starts(layout), code_tables::data_in_code(layout)?))
    };
    let (names, addresses) = rayon::join(names, addresses);
    let ((symtab, trie, defines_weak), (mut fixups, starts, data_in_code)) = (names?, addresses?);
    let mut linkedit = Linkedit::default();
    let others = [(Table::Exports, trie), (Table::FunctionStarts, starts), (Table::DataInCode, data_in_code)];
    fixups.tables.drain(..).chain(symtab.tables).chain(others).for_each(|(table, bytes)| linkedit.set(table, bytes));
    let totals = Totals { symbols: symtab.counts, defines_weak, binds_to_weak: fixups.binds_to_weak };
    Ok((linkedit, fixups, totals))
}

fn write_runs(layout: &MachOLayout, image: &mut [u8]) -> Result<()> {
    let (mut rest, mut rest_offset, mut jobs) = (image, 0, Vec::with_capacity(layout.runs.len()));
    for run in layout.runs.iter().filter(|run| !layout.sections[run.output].is_zerofill()) {
        let section = &layout.sections[run.output];
        let offset = section.file_offset as usize + (run.range.start - section.addr) as usize;
        let (own, after) = rest[offset - rest_offset..].split_at_mut((run.range.end - run.range.start) as usize);
        (rest, rest_offset) = (after, offset + own.len());
        jobs.push((run, own));
    }
    in_order(jobs.into_par_iter().with_max_len(16).map(|(run, bytes)| relocate::write_run(layout, run, bytes, None)))
        .map(drop)
}
