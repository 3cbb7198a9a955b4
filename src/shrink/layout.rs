//! Gives everything its new address.
//!
//! `__text` is laid out from its end, which stays against the next section. Each piece moves up by
//! what is freed after it, and outlined bodies go before them all. So no distance from code to data
//! grows, and a literal load, which has no longer form, stays in reach.

use std::ops::Range;

use rayon::prelude::*;

use super::admit::PAGE;
use super::code::Marks;
use super::graph::Graph;
use super::op::{Op, is_adrp};
use super::pieces::Piece;
use super::program::Program;
use crate::addr::Addr;
use crate::arm64::{Insn, Reg};
use crate::read::{Section, Segment};
use crate::reloc::arm64::ADR21;
use crate::remap::{AddressMap, MapBuilder};

/// Each round of joining brings fewer new pairs into reach.
const JOIN_ROUNDS: usize = 2;

pub struct Layout {
    pub map: AddressMap,
    /// How far the block moves down.
    pub shift: u64,
    /// The whole pages that the unwind tables free at the end of `__TEXT`.
    pub cut: u64,
    /// The old `__TEXT`.
    text_segment: Range<Addr>,
}

impl Layout {
    /// Lays the program out, choosing for each address the shortest form that reaches.
    /// `None` if it does not fit where `__text` was, after `reserved` bytes.
    pub fn relax(program: &mut Program, text: &Section, text_segment: &Segment, reserved: u64) -> Option<Self> {
        let mut layout = Self::new(program, text, text_segment, reserved)?;
        let editable = program.pieces.par_iter().filter(|piece| piece.is_editable());
        let saved = text.size.saturating_sub((layout.map.new_text().end - layout.map.new_text().start) as u64);
        let mut sites: Vec<_> = editable.flat_map_iter(|piece| sites_of(program, piece, saved)).collect();
        // Joining stops first and nothing is split twice, so this ends.
        for round in 0.. {
            let reform = |site: &mut Site| site.reform(&layout.map, round < JOIN_ROUNDS).into_iter().flatten();
            let changes: Vec<_> = sites.par_iter_mut().with_min_len(1 << 10).flat_map_iter(reform).collect();
            if changes.is_empty() {
                break;
            }
            program.code.replace(changes);
            layout = Self::new(program, text, text_segment, reserved)?;
        }
        Some(layout)
    }

    fn new(program: &Program, text: &Section, text_segment: &Segment, reserved: u64) -> Option<Self> {
        let (old, pieces) = (text.range(), &program.pieces);
        let sizes = program.sizes();
        let mut paddings = vec![0; pieces.len()];
        let (mut rise, mut next) = (0, old.end);
        for (index, piece) in pieces.iter().enumerate().rev() {
            let freed = piece.len() as i64 - sizes[index] as i64;
            let room = rise + freed + if piece.glued { 0 } else { next - piece.range.end };
            let is_gone = piece.survivor.is_some() && !piece.taken;
            let padding = if is_gone { 0 } else { room.rem_euclid(piece.align as i64) };
            (paddings[index], rise, next) = (padding as u64, room - padding, piece.range.start);
        }
        let first = next.offset(rise);
        let start = Addr(first.offset(-(program.outlined.size() as i64)).0 & u64::MAX << text.header.align);
        let unit = PAGE.max(program.align);
        let shift = u64::try_from(start - (old.start + reserved)).ok()? / unit * unit;

        let mut builder = MapBuilder::new(old.clone());
        builder.insert((first - start) as u64);
        builder.delete((next - old.start) as u64);
        for (index, piece) in pieces.iter().enumerate() {
            match piece.survivor {
                Some(survivor) => builder.fold(piece.len(), pieces[survivor].range.start, piece.taken),
                None => describe(program, piece, &mut builder),
            }
            let gap = (pieces.get(index + 1).map_or(old.end, |next| next.range.start) - piece.range.end) as u64;
            if piece.glued {
                builder.keep(gap)
            } else {
                builder.delete(gap)
            }
            builder.insert(paddings[index]);
        }
        let map = builder.finish(start.offset(-(shift as i64)), -(shift as i64));
        Some(Self { map, shift, cut: 0, text_segment: text_segment.range() })
    }

    /// Where a byte of the old file is in the new one, unless it is in `__LINKEDIT` or an unwind table.
    pub fn file_offset(&self, old: usize) -> usize {
        let (base, addr) = (self.text_segment.start, self.text_segment.start + old as u64);
        if addr < self.text_segment.end {
            (self.map.start(addr) - base) as usize
        } else {
            old - (self.shift + self.cut) as usize
        }
    }

    /// A segment's new addresses.
    pub fn segment(&self, old: &Segment) -> Range<Addr> {
        let cut = if old.addr == self.text_segment.start && old.size > 0 { self.shift + self.cut } else { 0 };
        let start = self.map.start(old.addr);
        start..start + (old.size - cut)
    }
}

/// Tells the map which of a piece's instructions are gone or have grown.
fn describe(program: &Program, piece: &Piece, builder: &mut MapBuilder) {
    for (old, size) in program.code.resized(&piece.range) {
        builder.keep((old.start - builder.old_position()) as u64);
        if size == 0 { builder.delete((old.end - old.start) as u64) } else { builder.replace(size) }
    }
    builder.keep((piece.range.end - builder.old_position()) as u64);
}

/// A place that builds an address, in one instruction or in two.
struct Site {
    /// Of the `adr`, or of the `add`.
    at: Addr,
    rd: Reg,
    target: Addr,
    form: Form,
}

enum Form {
    Pair,
    Adr,
    Split,
}

impl Site {
    /// The changes that join a pair which has come into reach, or split an `adr` that has left it.
    fn reform(&mut self, map: &AddressMap, join: bool) -> [Option<(Addr, Op)>; 2] {
        let Self { at, rd, target, .. } = *self;
        match (&self.form, ADR21.range().contains(&(map.address(target) - map.start(at)))) {
            (Form::Pair, true) if join => {
                self.form = Form::Adr;
                [Some((at.offset(-4), Op::Gone)), Some((at, Op::adr(rd, target)))]
            }
            (Form::Adr, false) => {
                self.form = Form::Split;
                [None, Some((at, Op::Far { rd, target }))]
            }
            _ => [None; 2],
        }
    }
}

/// Each `adr` of a piece, and each pair that saving so many bytes may bring into reach.
fn sites_of(program: &Program, piece: &Piece, saved: u64) -> Vec<Site> {
    let (mut sites, mut graph) = (Vec::new(), None);
    for (at, op) in program.code.marked_ops(&piece.range, Marks::builders) {
        if let Some((rd, target)) = op.as_adr() {
            sites.push(Site { at, rd, target, form: Form::Adr });
        } else if let Op::Relative { word, target } = op
            && is_adrp(word)
            && (target - at).unsigned_abs() <= *ADR21.range().end() as u64 + saved + PAGE
            && let Some((rd, target)) = pair_at(program, piece, at)
        {
            let tables = || program.tables_in(&piece.range);
            let graph = graph.get_or_insert_with(|| Graph::new(&program.code, &piece.range).with_tables(tables()));
            let second = at + 4..at + 8;
            if program.pads_in(&second).is_empty() && graph.edges_into(second).is_empty() {
                sites.push(Site { at: at + 4, rd, target, form: Form::Pair });
            }
        }
    }
    sites
}

/// The register and address of an `adrp xd; add xd, xd` at `at`.
fn pair_at(program: &Program, piece: &Piece, at: Addr) -> Option<(Reg, Addr)> {
    let Op::Relative { word, target } = program.code.op(at) else { return None };
    let (page, text_end) = (Reg::at(word, 0), program.code.range().end);
    let second = (is_adrp(word) && at + 4 < piece.range.end).then(|| program.code.op(at + 4))?;
    match (Insn::decode(second.word(), at), second) {
        (Insn::Add { rd, rn, .. }, _) if rd != page || rn != page || page == Reg::SP_OR_ZR => None,
        (Insn::Add { .. }, Op::Offset { target: same, .. }) if same == target => Some((page, target)),
        (Insn::Add { imm, .. }, Op::Plain(_)) if target >= text_end => {
            Some((page, target.page().offset(imm))).filter(|&(_, sum)| sum >= text_end)
        }
        _ => None,
    }
}
