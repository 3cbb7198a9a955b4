//! An image's three unwind tables as one: what they allow a compaction to do, and their new form.

mod rewrite;

use std::ops::Range;
use std::sync::OnceLock;

use rayon::prelude::*;

pub use rewrite::NewFunction;

use super::compact_frame::{self, Row};
use super::eh_frame::CieRecord;
use super::frame_program;
use super::lsda::Handlers;
use crate::addr::Addr;
use crate::arm64::NOP;
use crate::buckets::Buckets;
use crate::error::{Context, Result, bail};
use crate::read::Image;
use crate::read::runtime::{EhFrame, Fde, LandingPads, LsdaUse, UnwindEntry, UnwindInfo, encoding, lsda_uses};

/// The bits of an encoding that describe the frame.
const FRAME_BITS: u32 = !(encoding::PERSONALITY_MASK | encoding::HAS_LSDA);

/// Code that may move only as a whole, because a table about it cannot be rewritten.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rigid {
    pub function: Range<Addr>,
    pub reason: &'static str,
}

/// An FDE with its program, and its rows once they are asked for.
struct Frame<'a> {
    fde: Fde,
    program: &'a [u8],
    rows: OnceLock<Vec<Row>>,
}

/// The unwind tables of an arm64 image.
pub struct Unwind<'a> {
    image: &'a Image<'a>,
    info: UnwindInfo,
    /// An index of the entries of `info`.
    entry_starts: Buckets,
    eh_frame: EhFrame<'a>,
    cies: Vec<CieRecord<'a>>,
    /// Ascending and disjoint.
    frames: Vec<Frame<'a>>,
    lsdas: Vec<LsdaUse>,
    /// What each of `lsdas` means. `None` if the old `__gcc_except_tab` has to stay as it is.
    handlers: Option<Vec<Handlers<'a>>>,
    rigid: Vec<Rigid>,
    /// The starts of the FDEs that begin inside another, ascending.
    misplaced: Vec<Addr>,
}

impl<'a> Unwind<'a> {
    pub fn read(image: &'a Image<'a>) -> Result<Self> {
        let (info, eh_frame) = (UnwindInfo::parse(image)?, EhFrame::parse(image)?);
        let unknown_lsdas = LandingPads::from_tables(image, &info, &eh_frame)?.unknown;
        let lsdas = lsda_uses(&info, &eh_frame);
        let mut unwind = Self {
            image,
            info,
            entry_starts: Buckets::default(),
            eh_frame,
            cies: Vec::new(),
            frames: Vec::new(),
            lsdas,
            handlers: None,
            rigid: Vec::new(),
            misplaced: Vec::new(),
        };
        unwind.read_frames().context(|| "__eh_frame")?;
        unwind.give_each_fde_an_entry();
        unwind.index_entries();
        unknown_lsdas.into_iter().for_each(|function| unwind.hold(function, "its LSDA is not understood"));
        unwind.read_lsdas();
        unwind.rigid.sort_by_key(|rigid| rigid.function.start);
        Ok(unwind)
    }

    fn read_frames(&mut self) -> Result<()> {
        let eh_frame = &self.eh_frame;
        self.cies = eh_frame.cies.iter().map(|cie| CieRecord::parse(eh_frame, cie)).collect::<Result<_>>()?;
        let cies_understood: Vec<_> =
            self.cies.iter().map(|cie| frame_program::is_understood(cie.program)).collect::<Result<_>>()?;
        for fde in eh_frame.fdes.iter().filter(|fde| !fde.function.is_empty()) {
            let program = self.cies[fde.cie].program_of(eh_frame, fde)?;
            let understood = frame_program::is_understood(program).context(|| fde.function.start)?;
            if !(understood && cies_understood[fde.cie]) {
                self.rigid.push(Rigid { function: fde.function.clone(), reason: "its FDE is not understood" });
            }
            self.frames.push(Frame { fde: fde.clone(), program, rows: OnceLock::new() });
        }
        self.frames.sort_by_key(|frame| frame.fde.function.start);
        // A linker that folds functions can leave each one's FDE.
        self.frames
            .dedup_by(|a, b| a.fde.function == b.fde.function && a.fde.lsda == b.fde.lsda && a.program == b.program);
        // Apple's linker gives a wrong start to the FDE of a subroutine with no symbol, as AWS-LC has.
        for index in 1..self.frames.len() {
            let [first, second] = [index - 1, index].map(|index| self.frames[index].fde.function.clone());
            if first.start == second.start {
                bail!(Refused, "two FDEs describe the code at {}", first.start);
            } else if second.start < first.end {
                self.misplaced.push(second.start);
                let function = first.start..first.end.max(second.end);
                self.rigid.push(Rigid { function, reason: "its FDE overlaps another" });
            }
        }
        let is_lost = |word| self.fde_offset(word).is_some_and(|offset| !eh_frame.has_entry_at(offset));
        if let Some(entry) = self.info.entries.iter().find(|entry| is_lost(entry.encoding)) {
            bail!(Malformed, "it lacks the FDE that __unwind_info names for {}", entry.start);
        }
        Ok(())
    }

    /// A linker may let one entry of `__unwind_info` cover several FDEs. Their functions may move apart, so each
    /// gets an entry of its own.
    fn give_each_fde_an_entry(&mut self) {
        let starts = self.frames.iter().map(|frame| frame.fde.function.start);
        let lacking = starts.filter(|start| self.misplaced.binary_search(start).is_err()).filter_map(|start| {
            let entry = self.info.entry_at(start).filter(|entry| entry.start != start)?;
            self.fde_offset(entry.encoding).map(|_| UnwindEntry { start, lsda: None, ..*entry })
        });
        let lacking: Vec<_> = lacking.collect();
        self.info.entries.extend(lacking);
        self.info.entries.sort_by_key(|entry| entry.start);
    }

    fn index_entries(&mut self) {
        self.entry_starts = Buckets::new(&self.info.entries, |entry| entry.start);
    }

    /// As [`UnwindInfo::index_at`], with few reads of memory.
    fn index_at(&self, addr: Addr) -> Option<usize> {
        let count = self.entry_starts.count_up_to(&self.info.entries, addr, |entry| entry.start);
        count.checked_sub(1).filter(|_| addr < self.info.end)
    }

    fn read_lsdas(&mut self) {
        let section = self.image.section("__TEXT", "__gcc_except_tab").map(|section| section.range());
        let read = |used: &LsdaUse| {
            section.as_ref().filter(|section| section.contains(&used.lsda))?;
            Handlers::read(self.image, used)
        };
        self.handlers = self.lsdas.par_iter().with_min_len(256).map(read).collect();
        if self.handlers.is_none() {
            self.keep_lsdas();
        }
    }

    /// Leaves `__gcc_except_tab` as it is, so that no function with an LSDA can change inside.
    pub fn keep_lsdas(&mut self) {
        self.handlers = None;
        for used in self.lsdas.clone() {
            self.hold(used.function, "the exception tables cannot be written anew");
        }
        self.rigid.sort_by_key(|rigid| rigid.function.start);
    }

    /// Whether `__gcc_except_tab` is written anew.
    pub fn rewrites_lsdas(&self) -> bool {
        self.handlers.is_some()
    }

    /// Whether any LSDA stays as it is. Such an LSDA may hold distances to data.
    pub fn keeps_any_lsda(&self) -> bool {
        !self.rewrites_lsdas() && !self.lsdas.is_empty()
    }

    /// The ranges of code that one FDE or LSDA describes, which therefore have to stay together.
    pub fn spans(&self) -> impl Iterator<Item = Range<Addr>> {
        let frames = self.frames.iter().map(|frame| frame.fde.function.clone());
        let rigid = self.rigid.iter().map(|rigid| rigid.function.clone());
        frames.chain(rigid).chain(self.handlers.iter().flatten().map(Handlers::span))
    }

    fn use_index(&self, function: Addr, lsda: Addr) -> Option<usize> {
        self.lsdas.binary_search_by_key(&(function, lsda), |used| (used.function.start, used.lsda)).ok()
    }

    /// Makes a function rigid. An unwind entry runs up to the next function, so the padding is taken off first.
    fn hold(&mut self, mut function: Range<Addr>, reason: &'static str) {
        function.end.0 &= !3;
        while !function.is_empty() && matches!(self.image.word_at(function.end.offset(-4)), Some(0 | NOP)) {
            function.end = function.end.offset(-4);
        }
        self.rigid.push(Rigid { function, reason });
    }

    /// The functions that may move only as a whole, ascending.
    pub fn rigid(&self) -> &[Rigid] {
        &self.rigid
    }

    /// Appends a key to `out` that is equal for functions that unwind and catch alike. Returns false if
    /// that cannot be told, or if one FDE or LSDA covers the function together with its neighbours.
    pub fn describe(&self, function: Range<Addr>, out: &mut Vec<u8>) -> bool {
        self.try_describe(function, out).is_some()
    }

    fn try_describe(&self, function: Range<Addr>, out: &mut Vec<u8>) -> Option<()> {
        let first_rigid = self.rigid.partition_point(|rigid| rigid.function.start < function.start);
        let last = function.end.offset(-1);
        let index = self.index_at(function.start);
        if self.rigid.get(first_rigid).is_some_and(|rigid| rigid.function.start < function.end)
            || self.index_at(last).is_some_and(|other| Some(other) != index)
        {
            return None;
        }
        let entry = index.map(|index| &self.info.entries[index]);
        let word = entry.map_or(0, |entry| entry.encoding);
        let is_dwarf = self.fde_offset(word).is_some();
        out.extend((word & if is_dwarf { encoding::MODE_MASK } else { FRAME_BITS }).to_le_bytes());
        out.extend(self.info.personality(word).filter(|_| !is_dwarf).unwrap_or_default().0.to_le_bytes());
        let mut owner = entry.and_then(|entry| Some((entry.start, entry.lsda?)));
        if let Some(Frame { fde, program, .. }) = self.frame_at(function.start) {
            if fde.function.start != function.start || fde.function.end > function.end {
                return None;
            }
            self.cies[fde.cie].describe(out);
            let program = &program[..program.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
            out.extend([fde.function.end - fde.function.start, program.len() as i64].map(i64::to_le_bytes).concat());
            out.extend_from_slice(program);
            owner = fde.lsda.map(|lsda| (function.start, lsda)).or(owner);
        } else if is_dwarf {
            return None;
        }
        match owner {
            Some((start, addr)) if start == function.start => {
                self.handlers.as_ref()?[self.use_index(start, addr)?].describe(out);
                Some(())
            }
            Some(_) => None,
            None => Some(()),
        }
    }

    /// Replaces each FDE that has the same standard frame at every call by a compact encoding, and
    /// returns their number.
    pub fn compact_fdes(&mut self) -> usize {
        let found: Vec<_> = self.frames.par_iter().map(|frame| self.compact_form(frame)).collect();
        let before = self.frames.len();
        let mut found = found.into_iter();
        let (info, eh_frame) = (&mut self.info, &self.eh_frame);
        self.frames.retain(|Frame { fde, .. }| {
            let Some((entry, mut word)) = found.next().flatten() else { return true };
            if let Some(slot) = eh_frame.personality(fde) {
                let Some(bits) = info.name_personality(slot) else { return true };
                word |= bits;
            }
            word |= fde.lsda.map_or(0, |_| encoding::HAS_LSDA);
            (info.entries[entry].encoding, info.entries[entry].lsda) = (word, fde.lsda);
            false
        });
        before - self.frames.len()
    }

    /// The index of the entry that leads to an FDE, and the compact encoding that can replace the FDE.
    fn compact_form(&self, frame: &Frame<'_>) -> Option<(usize, u32)> {
        let function = frame.fde.function.clone();
        let entry = self.info.index_at(function.start)?;
        self.fde_offset(self.info.entries[entry].encoding)?;
        let is_covered = function.end <= self.info.end_of(entry);
        let personality_is_direct = self.eh_frame.cies[frame.fde.cie].personality().is_some()
            && self.eh_frame.personality(&frame.fde).is_none();
        let overlaps = self.misplaced.get(self.misplaced.partition_point(|&at| at < function.start));
        if !is_covered || personality_is_direct || overlaps.is_some_and(|&at| at < function.end) {
            return None;
        }
        Some((entry, compact_frame::function_encoding(self.image, function, self.rows(frame))?))
    }

    /// The compact encoding, with no personality or LSDA, of the frame at an instruction.
    pub fn encoding_at(&self, addr: Addr) -> Option<u32> {
        let word = self.info.entries[self.index_at(addr)?].encoding;
        match self.fde_offset(word) {
            Some(_) => compact_frame::encoding_at(self.rows(self.frame_at(addr)?), addr),
            None => Some(word & FRAME_BITS).filter(|&word| word != 0),
        }
    }

    /// Whether a compact encoding or an FDE covers an address, even if the frame there has no compact form.
    pub fn describes(&self, addr: Addr) -> bool {
        self.encoding_at(addr).is_some() || self.frame_at(addr).is_some()
    }

    /// Whether a function is described as never saving a register or moving `sp`.
    pub fn is_frameless(&self, function: Range<Addr>) -> bool {
        self.encoding_at(function.start) == Some(encoding::ARM64_FRAMELESS)
            && self.frame_changes(function).next().is_none()
    }

    /// The addresses inside a function at which its FDE starts a new row, ascending.
    pub fn frame_changes(&self, function: Range<Addr>) -> impl Iterator<Item = Addr> {
        let rows = self.frame_at(function.start).map_or(&[][..], |frame| self.rows(frame));
        let inside = &rows[rows.partition_point(|row| row.start <= function.start)..];
        inside.iter().map(|row| row.start).take_while(move |&start| start < function.end)
    }

    fn frame_index(&self, addr: Addr) -> Option<usize> {
        let index = self.frames.partition_point(|frame| frame.fde.function.start <= addr).checked_sub(1)?;
        (addr < self.frames[index].fde.function.end).then_some(index)
    }

    fn frame_at(&self, addr: Addr) -> Option<&Frame<'a>> {
        self.frame_index(addr).map(|index| &self.frames[index])
    }

    fn rows<'f>(&self, frame: &'f Frame<'_>) -> &'f [Row] {
        frame.rows.get_or_init(|| compact_frame::rows(&self.eh_frame, &frame.fde))
    }

    fn fde_offset(&self, word: u32) -> Option<usize> {
        encoding::fde_offset(word, self.image.header.cputype)
    }
}
