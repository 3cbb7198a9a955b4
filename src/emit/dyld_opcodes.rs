//! The four opcode streams of `LC_DYLD_INFO`. A stream with nothing to do is empty.

use std::ops::Range;

use goblin::mach::bind_opcodes::*;
use object::macho;

use super::leb128::{push_signed, push_unsigned};
use super::{SegmentOffset, locate, padded};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::runtime::{Bind, BindKind, Import, Rebase};

const MAX_IMMEDIATE: u64 = 15;

/// Encodes the places of `rebases`, which must be ascending. The caller writes each target at its place.
pub fn rebase_opcodes(rebases: &[Rebase], segments: &[Range<Addr>]) -> Result<Vec<u8>> {
    let mut out = vec![macho::REBASE_OPCODE_SET_TYPE_IMM.0 | macho::REBASE_TYPE_POINTER.0];
    let mut rest = rebases;
    while let Some(first) = rest.first() {
        let SegmentOffset { segment, offset } = locate(segments, first.place)?;
        set_segment(&mut out, macho::REBASE_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB.0, segment, offset)?;
        let (inside, after) = rest.split_at(rest.iter().take_while(|r| segments[segment].contains(&r.place)).count());
        if let Some(pair) = inside.windows(2).find(|pair| pair[1].place - pair[0].place < 8) {
            bail!(Malformed, "the pointers at {} and {} overlap or are out of order", pair[0].place, pair[1].place);
        }
        rebase_segment(&mut out, inside);
        rest = after;
    }
    Ok(finish(out, rebases.is_empty()))
}

/// Encodes the rebases of one segment as evenly spaced runs. dyld's position must be at the first place.
fn rebase_segment(out: &mut Vec<u8>, mut rest: &[Rebase]) {
    let step = |pair: &[Rebase]| (pair[1].place - pair[0].place) as u64;
    while !rest.is_empty() {
        let stride = rest.get(..2).map_or(8, step);
        let steps = rest.windows(2).take_while(|pair| step(pair) == stride).count();
        if stride == 8 {
            let count = steps as u64 + 1;
            if count <= MAX_IMMEDIATE {
                out.push(macho::REBASE_OPCODE_DO_REBASE_IMM_TIMES.0 | count as u8);
            } else {
                with_operands(out, macho::REBASE_OPCODE_DO_REBASE_ULEB_TIMES.0, &[count]);
            }
            match rest.get(steps..steps + 2).map(|pair| step(pair) - 8) {
                Some(gap) if gap % 8 == 0 && gap / 8 <= MAX_IMMEDIATE => {
                    out.push(macho::REBASE_OPCODE_ADD_ADDR_IMM_SCALED.0 | (gap / 8) as u8);
                }
                Some(gap) => with_operands(out, macho::REBASE_OPCODE_ADD_ADDR_ULEB.0, &[gap]),
                None => {}
            }
            rest = &rest[steps + 1..];
        } else {
            // These opcodes stop at the run's last place without rebasing it, since it may begin a better run.
            if steps == 1 {
                with_operands(out, macho::REBASE_OPCODE_DO_REBASE_ADD_ADDR_ULEB.0, &[stride - 8]);
            } else {
                let opcode = macho::REBASE_OPCODE_DO_REBASE_ULEB_TIMES_SKIPPING_ULEB.0;
                with_operands(out, opcode, &[steps as u64, stride - 8]);
            }
            rest = &rest[steps..];
        }
    }
}

/// Encodes those of `binds` that are [`BindKind::Eager`].
pub fn bind_opcodes(binds: &[Bind<'_>], segments: &[Range<Addr>]) -> Result<Vec<u8>> {
    let mut eager: Vec<_> = binds.iter().filter(|bind| bind.kind == BindKind::Eager).collect();
    eager.sort_unstable_by_key(|bind| (bind.import, bind.addend, bind.place));
    let mut stream = BindStream::new(segments);
    for group in eager.chunk_by(|a, b| a.import == b.import) {
        stream.set_library(group[0].import.library);
        stream.set_import(&group[0].import);
        group.iter().try_for_each(|bind| stream.bind(bind))?;
    }
    Ok(finish(stream.out, eager.is_empty()))
}

/// Encodes those of `binds` that are [`BindKind::Weak`], and the names that this image defines
/// strongly in place of another's weak definition. dyld merges these streams by name, so they are sorted.
pub fn weak_bind_opcodes(binds: &[Bind<'_>], overrides: &[&[u8]], segments: &[Range<Addr>]) -> Result<Vec<u8>> {
    let weak = binds.iter().filter(|bind| bind.kind == BindKind::Weak).map(|bind| (bind.import.name, Some(bind)));
    let mut entries: Vec<_> = weak.chain(overrides.iter().map(|&name| (name, None))).collect();
    entries.sort_unstable_by_key(|&(name, bind)| (name, bind.map(|bind| bind.place)));
    let mut stream = BindStream::new(segments);
    for group in entries.chunk_by(|a, b| a.0 == b.0 && a.1.is_some() == b.1.is_some()) {
        let (name, first) = group[0];
        stream.set_symbol(name, if first.is_some() { 0 } else { BIND_SYMBOL_FLAGS_NON_WEAK_DEFINITION });
        group.iter().filter_map(|&(_, bind)| bind).try_for_each(|bind| stream.bind(bind))?;
    }
    Ok(finish(stream.out, entries.is_empty()))
}

pub struct LazyBinds {
    pub opcodes: Vec<u8>,
    /// Where each bind starts in `opcodes`. Each is a program of its own, whose offset the stub helper passes to dyld.
    pub offsets: Vec<u32>,
}

/// Encodes those of `binds` that are [`BindKind::Lazy`], in the order given.
pub fn lazy_bind_opcodes(binds: &[Bind<'_>], segments: &[Range<Addr>]) -> Result<LazyBinds> {
    let (mut out, mut offsets) = (Vec::new(), Vec::new());
    for bind in binds.iter().filter(|bind| bind.kind == BindKind::Lazy) {
        if bind.addend != 0 {
            bail!(Refused, "the lazy pointer to {} has an addend", bind.import.name.escape_ascii());
        }
        offsets.push(out.len() as u32);
        let mut stream = BindStream { out, segments, library: None, addend: 0, position: None, last_bind_end: None };
        stream.move_to(bind.place)?;
        stream.set_library(bind.import.library);
        stream.set_import(&bind.import);
        out = stream.out;
        out.extend([BIND_OPCODE_DO_BIND, BIND_OPCODE_DONE]);
    }
    Ok(LazyBinds { opcodes: padded(out), offsets })
}

/// A bind program, with the state that dyld will be in at its end.
struct BindStream<'s> {
    out: Vec<u8>,
    segments: &'s [Range<Addr>],
    library: Option<i32>,
    addend: i64,
    position: Option<(usize, u64)>,
    /// The length that `out` had just after its last plain bind.
    last_bind_end: Option<usize>,
}

impl<'s> BindStream<'s> {
    fn new(segments: &'s [Range<Addr>]) -> Self {
        let out = vec![BIND_OPCODE_SET_TYPE_IMM | BIND_TYPE_POINTER];
        Self { out, segments, library: None, addend: 0, position: None, last_bind_end: None }
    }

    fn set_library(&mut self, library: i32) {
        match library {
            _ if self.library == Some(library) => {}
            ..=0 => self.out.push(BIND_OPCODE_SET_DYLIB_SPECIAL_IMM | library as u8 & BIND_IMMEDIATE_MASK),
            1..=15 => self.out.push(BIND_OPCODE_SET_DYLIB_ORDINAL_IMM | library as u8),
            _ => with_operands(&mut self.out, BIND_OPCODE_SET_DYLIB_ORDINAL_ULEB, &[library as u64]),
        }
        self.library = Some(library);
    }

    fn set_import(&mut self, import: &Import<'_>) {
        self.set_symbol(import.name, if import.weak_import { BIND_SYMBOL_FLAGS_WEAK_IMPORT } else { 0 });
    }

    fn set_symbol(&mut self, name: &[u8], flags: u8) {
        self.out.push(BIND_OPCODE_SET_SYMBOL_TRAILING_FLAGS_IMM | flags);
        self.out.extend_from_slice(name);
        self.out.push(0);
    }

    /// Moves dyld's position to `place`, which the next opcode must bind.
    fn move_to(&mut self, place: Addr) -> Result<()> {
        let SegmentOffset { segment, offset } = locate(self.segments, place)?;
        match self.position.replace((segment, offset + 8)) {
            Some(current) if current == (segment, offset) => {}
            Some((current, at)) if current == segment && at < offset => self.skip(offset - at),
            _ => set_segment(&mut self.out, BIND_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB, segment, offset)?,
        }
        Ok(())
    }

    /// Advances dyld's position. Directly after a bind, one opcode does both.
    fn skip(&mut self, gap: u64) {
        if self.last_bind_end != Some(self.out.len()) {
            return with_operands(&mut self.out, BIND_OPCODE_ADD_ADDR_ULEB, &[gap]);
        }
        self.out.pop();
        self.last_bind_end = None;
        if gap.is_multiple_of(8) && gap / 8 <= MAX_IMMEDIATE {
            self.out.push(BIND_OPCODE_DO_BIND_ADD_ADDR_IMM_SCALED | (gap / 8) as u8);
        } else {
            with_operands(&mut self.out, BIND_OPCODE_DO_BIND_ADD_ADDR_ULEB, &[gap]);
        }
    }

    fn bind(&mut self, bind: &Bind<'_>) -> Result<()> {
        if std::mem::replace(&mut self.addend, bind.addend) != bind.addend {
            self.out.push(BIND_OPCODE_SET_ADDEND_SLEB);
            push_signed(&mut self.out, bind.addend);
        }
        self.move_to(bind.place)?;
        self.out.push(BIND_OPCODE_DO_BIND);
        self.last_bind_end = Some(self.out.len());
        Ok(())
    }
}

fn set_segment(out: &mut Vec<u8>, opcode: u8, segment: usize, offset: u64) -> Result<()> {
    if segment as u64 > MAX_IMMEDIATE {
        bail!(Refused, "dyld opcodes can name only the first 16 segments");
    }
    with_operands(out, opcode | segment as u8, &[offset]);
    Ok(())
}

fn with_operands(out: &mut Vec<u8>, opcode: u8, operands: &[u64]) {
    out.push(opcode);
    operands.iter().for_each(|&operand| push_unsigned(out, operand));
}

/// Ends a stream; zero is "done" in all of them.
fn finish(mut out: Vec<u8>, is_empty: bool) -> Vec<u8> {
    out.push(0);
    if is_empty { Vec::new() } else { padded(out) }
}
