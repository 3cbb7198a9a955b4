//! The unwind tables of a compacted image.

use std::ops::Range;

use rayon::prelude::*;

use super::Unwind;
use crate::addr::Addr;
use crate::emit::{self, FunctionUnwind};
use crate::error::{Context, Result, bail};
use crate::read::runtime::{UnwindEntry, encoding};
use crate::remap::{AddressMap, ExceptionTables, eh_frame};

/// A function that the compaction adds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NewFunction {
    /// The function's range in the new image.
    pub range: Range<Addr>,
    /// A compact encoding, with no personality or LSDA.
    pub encoding: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnwindTables {
    /// Empty if the image had none.
    pub unwind_info: Vec<u8>,
    pub eh_frame: Vec<u8>,
}

/// The new address of the LSDA of a function, given the old addresses of both.
type NewLsda<'a> = &'a dyn Fn(Addr, Addr) -> Option<Addr>;

impl Unwind<'_> {
    /// The new `__gcc_except_tab`, in the order of the new code. It is empty if the old one stays.
    pub fn exception_tables(&self, map: &AddressMap) -> Result<ExceptionTables> {
        if let Some(rigid) = self.rigid.iter().find(|rigid| !map.moves_whole(rigid.function.clone())) {
            bail!(Refused, "the function at {} cannot change, as {}", rigid.function.start, rigid.reason);
        }
        let handlers = self.handlers.as_deref().unwrap_or_default();
        let start = |index: usize| self.lsdas[index].function.start;
        let mut needed: Vec<_> = (0..handlers.len()).filter(|&index| map.fold_of(start(index)).is_none()).collect();
        needed.sort_by_cached_key(|&index| map.start(start(index)));
        let encode = |&index: &usize| {
            Ok((index, handlers[index].encode(map).context(|| format!("the LSDA for {}", start(index)))?))
        };
        let tables: Vec<_> = needed.par_iter().with_min_len(256).map(encode).collect();
        Ok(ExceptionTables::new(handlers.len(), &tables.into_iter().collect::<Result<Vec<_>>>()?))
    }

    /// The old and new address of each LSDA that is still in use, ascending, with `lsdas` at `start`.
    pub fn moved_lsdas(&self, lsdas: &ExceptionTables, start: Addr) -> Vec<(Addr, Addr)> {
        let uses = self.lsdas.iter().zip(&lsdas.offsets);
        let mut moved: Vec<_> =
            uses.filter_map(|(used, offset)| Some((used.lsda, start + (*offset)?.into()))).collect();
        moved.sort_unstable();
        moved
    }

    /// The new `__unwind_info` and `__eh_frame`, with the LSDAs and `__eh_frame` at the addresses given.
    ///
    /// Their sizes depend neither on those addresses nor on where the data goes.
    pub fn rewrite(
        &self,
        map: &AddressMap,
        (lsdas, lsdas_addr): (&ExceptionTables, Addr),
        eh_frame_addr: Addr,
        added: &[NewFunction],
    ) -> Result<UnwindTables> {
        let new_lsda = |function: Addr, old: Addr| match self.rewrites_lsdas() {
            true => Some(lsdas_addr + lsdas.offsets[self.use_index(function, old)?]?.into()),
            false => Some(map.address(old)),
        };
        let (eh_frame, offsets) = self.rewrite_eh_frame(map, eh_frame_addr, &new_lsda)?;
        Ok(UnwindTables { unwind_info: self.rewrite_unwind_info(map, &offsets, &new_lsda, added)?, eh_frame })
    }

    /// The new `__eh_frame`, in the order of the new code, and the new offset of each FDE that is left.
    fn rewrite_eh_frame(&self, map: &AddressMap, addr: Addr, lsda: NewLsda) -> Result<(Vec<u8>, Vec<Option<usize>>)> {
        let function = |index: usize| self.frames[index].fde.function.clone();
        let is_needed =
            |&index: &usize| map.fold_of(function(index).start).is_none() && !map.range(function(index)).is_empty();
        let mut needed: Vec<_> = (0..self.frames.len()).filter(is_needed).collect();
        needed.sort_by_cached_key(|&index| map.start(function(index).start));
        let (mut writer, mut offsets) = (eh_frame::Writer::new(addr, map), vec![None; self.frames.len()]);
        for index in needed {
            let (frame, start) = (&self.frames[index], function(index).start);
            let lsda = frame.fde.lsda.and_then(|old| lsda(start, old));
            let pushed = writer.push(&self.cies[frame.fde.cie], &frame.fde, lsda, frame.program);
            offsets[index] = Some(pushed.context(|| format!("the FDE for {start}"))?);
        }
        Ok((writer.out, offsets))
    }

    /// The new `__unwind_info`. Code that has left its old neighbour cannot share that neighbour's entry any
    /// more, so each part of the address map starts with an entry.
    fn rewrite_unwind_info(
        &self,
        map: &AddressMap,
        fdes: &[Option<usize>],
        lsda: NewLsda,
        added: &[NewFunction],
    ) -> Result<Vec<u8>> {
        let Some(first) = self.info.entries.first() else { return Ok(Vec::new()) };
        // ld64 ends the table one byte past the last function.
        let (text, old_end) = (map.old_text(), Addr(self.info.end.0 & !3));
        let surviving = |old: Range<Addr>| {
            let parts = map.parts(old.start..old.end.max(old.start));
            parts.map(|part| (part.start, map.range(part))).filter(|(_, new)| !new.is_empty())
        };
        let mut entries: Vec<_> = added.iter().map(|new| plain(new.range.start, new.encoding)).collect();
        let mut end = added.iter().map(|function| function.range.end).fold(map.new_text().start, Addr::max);
        for (index, entry) in self.info.entries.iter().enumerate() {
            for (old, new) in surviving(entry.start..self.info.end_of(index).min(old_end)) {
                // An FDE or an LSDA is for the first function of its entry, and says nothing of a later part.
                let is_orphan = old != entry.start && self.is_for_one_function(entry);
                entries.push(if is_orphan {
                    plain(new.start, 0)
                } else {
                    self.map_entry(entry, new.start, map, fdes, lsda)
                });
                end = end.max(new.end);
            }
        }
        let described = entries.iter().map(|entry| entry.start).min().unwrap_or(end)..end;
        let undescribed = surviving(text.start..first.start.min(text.end)).chain(surviving(old_end..text.end));
        entries
            .extend(undescribed.filter(|(_, new)| described.contains(&new.start)).map(|(_, new)| plain(new.start, 0)));
        entries.sort_by_key(|entry| entry.start);
        emit::unwind_info(&entries, end, self.image.base(), self.image.header.cputype)
    }

    fn map_entry(
        &self,
        entry: &UnwindEntry,
        start: Addr,
        map: &AddressMap,
        fdes: &[Option<usize>],
        lsda: NewLsda,
    ) -> FunctionUnwind {
        if self.is_for_one_function(entry) && map.fold_of(entry.start).is_some() {
            return plain(start, encoding::ARM64_FRAMELESS);
        }
        let mut word = entry.encoding;
        if self.fde_offset(word).is_some() {
            let offset = self.frame_index(entry.start).and_then(|index| fdes[index]);
            let offset = offset.filter(|&offset| offset <= encoding::FDE_OFFSET_MASK as usize).unwrap_or(0);
            word = word & !encoding::FDE_OFFSET_MASK | offset as u32;
        }
        FunctionUnwind {
            start,
            encoding: word,
            personality: self.info.personality(word).map(|slot| map.address(slot)),
            lsda: entry.lsda.and_then(|old| lsda(entry.start, old)),
        }
    }

    fn is_for_one_function(&self, entry: &UnwindEntry) -> bool {
        entry.lsda.is_some() || self.fde_offset(entry.encoding).is_some()
    }
}

fn plain(start: Addr, encoding: u32) -> FunctionUnwind {
    FunctionUnwind { start, encoding, personality: None, lsda: None }
}
