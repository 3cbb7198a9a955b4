//! The unwind tables of a compacted image.

use std::ops::Range;

use rayon::prelude::*;

use super::Unwind;
use crate::addr::Addr;
use crate::emit::{self, FunctionUnwind};
use crate::error::{Context, Result, bail};
use crate::read::runtime::{Lsda, LsdaUse, UnwindEntry, encoding};
use crate::remap::{AddressMap, eh_frame, lsda};

/// A function that the compaction adds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewFunction {
    /// In the new image.
    pub range: Range<Addr>,
    /// A compact encoding, with no personality or LSDA.
    pub encoding: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnwindTables {
    /// Empty if the image had none.
    pub unwind_info: Vec<u8>,
    pub eh_frame: Vec<u8>,
    /// Bytes to write over call-site tables, at their new addresses. LSDAs keep their size.
    pub lsda_patches: Vec<(Addr, Vec<u8>)>,
}

impl Unwind<'_> {
    /// The tables after `map`, with `__eh_frame` at `eh_frame_addr`. Their sizes do not depend on
    /// that address.
    pub fn rewrite(&self, map: &AddressMap, eh_frame_addr: Addr, added: &[NewFunction]) -> Result<UnwindTables> {
        if let Some(rigid) = self.rigid.iter().find(|rigid| !map.moves_whole(rigid.function.clone())) {
            bail!(Refused, "the function at {} cannot change, as {}", rigid.function.start, rigid.reason);
        }
        let frames = || -> Result<_> {
            let (eh_frame, offsets) = self.rewrite_eh_frame(map, eh_frame_addr)?;
            Ok((self.rewrite_unwind_info(map, &offsets, added)?, eh_frame))
        };
        let lsdas = || -> Vec<_> { self.lsdas.par_iter().filter_map(|used| self.rewrite_lsda(used, map)).collect() };
        let (frames, lsdas) = rayon::join(frames, lsdas);
        let (unwind_info, eh_frame) = frames?;
        Ok(UnwindTables { unwind_info, eh_frame, lsda_patches: lsdas.into_iter().collect::<Result<_>>()? })
    }

    /// The section, and the new offset of each frame that is left.
    fn rewrite_eh_frame(&self, map: &AddressMap, addr: Addr) -> Result<(Vec<u8>, Vec<Option<usize>>)> {
        let mut writer = eh_frame::Writer::new(addr, map);
        let offsets = self.frames.iter().map(|frame| {
            let function = &frame.fde.function;
            let is_needed = map.fold_of(function.start).is_none() && !map.range(function.clone()).is_empty();
            let pushed = is_needed.then(|| writer.push(&self.cies[frame.fde.cie], &frame.fde, frame.program));
            pushed.transpose().context(|| format!("the FDE for {}", function.start))
        });
        let offsets = offsets.collect::<Result<_>>()?;
        Ok((writer.out, offsets))
    }

    /// None if there is nothing to change.
    fn rewrite_lsda(&self, used: &LsdaUse, map: &AddressMap) -> Option<Result<(Addr, Vec<u8>)>> {
        let start = used.function.start;
        let is_rigid = self.rigid.binary_search_by_key(&start, |rigid| rigid.function.start).is_ok();
        if is_rigid || map.fold_of(start).is_some() || map.moves_whole(used.function.clone()) {
            return None;
        }
        let patch = Lsda::parse(self.image, used.lsda)
            .and_then(|old| Ok((map.address(old.table_addr), lsda::rewrite(&old, used.function.clone(), map)?)));
        Some(patch.context(|| format!("the LSDA for {start}")))
    }

    fn rewrite_unwind_info(&self, map: &AddressMap, fdes: &[Option<usize>], added: &[NewFunction]) -> Result<Vec<u8>> {
        if self.info.entries.is_empty() {
            return Ok(Vec::new());
        }
        // ld64 ends the table one byte past the last function.
        let old_end = Addr(self.info.end.0 & !3);
        let mut kept = Vec::with_capacity(self.info.entries.len());
        for (index, entry) in self.info.entries.iter().enumerate() {
            if !map.range(entry.start..self.info.end_of(index).min(old_end)).is_empty() {
                kept.push(self.map_entry(entry, map, fdes));
            }
        }
        let end = added.iter().map(|function| function.range.end).fold(map.end(old_end), Addr::max);
        emit::unwind_info(&self.with_added(kept, added, end), end, self.image.base(), self.image.header.cputype)
    }

    fn map_entry(&self, entry: &UnwindEntry, map: &AddressMap, fdes: &[Option<usize>]) -> FunctionUnwind {
        let mut new = FunctionUnwind {
            start: map.start(entry.start),
            encoding: entry.encoding,
            personality: self.info.personality(entry.encoding).map(|slot| map.address(slot)),
            // lld also lists the LSDAs of FDEs, without this bit, and the unwinder never looks at those.
            lsda: entry.lsda.filter(|_| entry.encoding & encoding::HAS_LSDA != 0).map(|lsda| map.address(lsda)),
        };
        if self.is_for_one_function(&new) && map.fold_of(entry.start).is_some() {
            return plain(new.start, encoding::ARM64_FRAMELESS);
        }
        if self.fde_offset(entry.encoding).is_some() {
            let offset = self.frame_index(entry.start).and_then(|index| fdes[index]);
            let offset = offset.filter(|&offset| offset <= encoding::FDE_OFFSET_MASK as usize).unwrap_or(0);
            new.encoding = entry.encoding & !encoding::FDE_OFFSET_MASK | offset as u32;
        }
        new
    }

    /// Merges in the new functions. After each, the entry that it interrupted takes over again.
    fn with_added(&self, kept: Vec<FunctionUnwind>, added: &[NewFunction], end: Addr) -> Vec<FunctionUnwind> {
        let resumed = added.iter().map(|function| function.range.end).filter(|&start| start < end).map(|start| {
            let before = kept[..kept.partition_point(|entry| entry.start <= start)].last();
            let shared = before.filter(|entry| !self.is_for_one_function(entry));
            shared.map_or(plain(start, 0), |&entry| FunctionUnwind { start, ..entry })
        });
        // Of the entries at one address the last counts, and the sort is stable.
        let mut all: Vec<_> = resumed.collect();
        all.extend(kept);
        all.extend(added.iter().map(|function| plain(function.range.start, function.encoding)));
        all.sort_by_key(|entry| entry.start);
        all
    }

    fn is_for_one_function(&self, entry: &FunctionUnwind) -> bool {
        entry.lsda.is_some() || self.fde_offset(entry.encoding).is_some()
    }
}

fn plain(start: Addr, encoding: u32) -> FunctionUnwind {
    FunctionUnwind { start, encoding, personality: None, lsda: None }
}
