//! An image's code in the form that the passes edit, with all that limits them.

use std::ops::Range;

use rayon::prelude::*;

use super::code::{Code, addresses, within};
use super::holders::{Difference, Holders};
use super::jump_tables::JumpTable;
use super::op::Op;
use super::outline::Area;
use super::pieces::{Piece, Pieces, has_objects};
use super::report::Reason;
use super::scan::{Findings, Surroundings, scan, unnamed_range};
use super::{frames, suspects};
use crate::addr::Addr;
use crate::arm64::Flow;
use crate::error::{Result, bail};
use crate::preserve::Preserved;
use crate::read::{Image, Section};
use crate::remap::Unwind;

pub struct Program<'a> {
    /// `__text`.
    pub code: Code<'a>,
    pub pieces: Pieces,
    /// The other code sections, which move with the block.
    pub others: Vec<Code<'a>>,
    /// The landing pads, ascending.
    pads: Vec<Addr>,
    /// Ascending by dispatch.
    pub tables: Vec<JumpTable>,
    pub outlined: Area,
    /// The addresses that code or data holds, from the first unwind table to the end of `__TEXT`.
    pub taken_in_tail: Vec<Addr>,
    /// The largest alignment of any section, which the block's shift has to keep.
    pub align: u64,
}

impl<'a> Program<'a> {
    pub fn read(
        image: &Image<'a>,
        text: &Section<'a>,
        holders: &Holders,
        unwind: &Unwind,
        preserved: Option<&Preserved>,
    ) -> Result<Self> {
        let code = Code::new(text);
        let pieces = Pieces::cut(text, &code, &holders.function_starts, preserved)?;
        if pieces.is_empty() {
            bail!(Refused, "__text holds no code");
        }
        let mut program = Self {
            code,
            pieces,
            others: Vec::new(),
            pads: holders.pads.clone(),
            tables: Vec::new(),
            outlined: Area::default(),
            taken_in_tail: Vec::new(),
            align: 1 << image.sections.iter().map(|section| section.header.align).max().unwrap_or(0),
        };
        if preserved.is_none() {
            program.refuse_biased_pointers(holders, image.base())?;
        }
        program.follow_pointers(holders, preserved)?;
        holders.differences.iter().for_each(|difference| program.follow_difference(difference));
        for rigid in unwind.rigid() {
            program.pieces.overlapping(&rigid.function).for_each(|piece| piece.hold(Reason::Unwind));
        }
        program.scan(image, holders, preserved)?;
        suspects::hold(&mut program, unwind, &holders.fixups, preserved);
        for addr in holders.entries().filter(|addr| text.range().contains(addr)) {
            program.pieces.enter(addr);
            program.pieces.take(addr);
        }
        program.pieces.settle();
        Ok(program)
    }

    pub fn tables_in(&self, function: &Range<Addr>) -> &[JumpTable] {
        within(&self.tables, function, |table| table.dispatch.start)
    }

    pub fn pads_in(&self, range: &Range<Addr>) -> &[Addr] {
        within(&self.pads, range, |&pad| pad)
    }

    /// The bytes that a piece takes now.
    pub fn size_of(&self, piece: &Piece) -> u64 {
        match piece.survivor {
            Some(_) => 4 * u64::from(piece.taken),
            None => self.code.size(&piece.range),
        }
    }

    pub fn sizes(&self) -> Vec<u64> {
        self.pieces.par_iter().map(|piece| self.size_of(piece)).collect()
    }

    /// Whether an address is in `__text`, or is its end.
    fn touches(&self, at: Addr) -> bool {
        (self.code.range().start..=self.code.range().end).contains(&at)
    }

    /// Whether an address is before `__text`, in it or in the block, which all move apart.
    fn zone(&self, at: Addr) -> (bool, bool) {
        (at >= self.code.range().start, at >= self.code.range().end)
    }

    /// A pointer before a table, as `table - first_index` is, would be moved with the wrong thing.
    fn refuse_biased_pointers(&self, holders: &Holders, base: Addr) -> Result<()> {
        let text = self.code.range();
        let is_stray = |at: Addr| {
            let Some(piece) = self.pieces.index_at(at).map(|index| &self.pieces[index].range) else {
                return at < text.start && at != base;
            };
            // A label of a computed goto has a `br` near it, and an unlisted function follows another's end.
            let flow = |at| Flow::of(self.code.word(at));
            let has_br = || addresses(piece).any(|at| matches!(flow(at), Flow::JumpTo(_)));
            !at.0.is_multiple_of(4) || at != piece.start && flow(at.offset(-4)) == Flow::Next && !has_br()
        };
        match holders.fixups.rebases.iter().find(|rebase| is_stray(rebase.target)) {
            Some(rebase) => bail!(Refused, "what the pointer at {} refers to cannot be told", rebase.place),
            None => Ok(()),
        }
    }

    fn follow_pointers(&mut self, holders: &Holders, preserved: Option<&Preserved>) -> Result<()> {
        let text = self.code.range();
        for rebase in holders.fixups.rebases.iter().filter(|rebase| text.contains(&rebase.target)) {
            self.pieces.take(rebase.target);
        }
        let relocated = preserved.iter().flat_map(|all| &all.data_targets).filter(|one| one.subtrahend.is_none());
        let relocated = relocated.filter(|one| one.addend != 0).map(|one| (one.place, one.referent, one.addend));
        for (place, referent, addend) in relocated.chain(holders.binds_past_own_exports()) {
            let target = referent.offset(addend);
            if self.code.range().contains(&referent) && self.touches(target) {
                self.hold_span(referent, target);
                self.pieces.take(target);
            } else if self.zone(referent) != self.zone(target) {
                bail!(Refused, "the pointer at {} has an offset that leads into, out of or past __text", place);
            }
        }
        Ok(())
    }

    /// Keeps the distance between two addresses, if they are not in one piece.
    fn hold_span(&mut self, one: Addr, other: Addr) {
        let (first, last) = (self.pieces.index_near(one.min(other)), self.pieces.index_near(one.max(other)));
        if self.pieces.index_at(one) != self.pieces.index_at(other) {
            self.pieces.hold_together(first, last, Reason::AddressTaken);
            self.pieces.take(one.max(other));
        }
    }

    /// As [`Self::hold_span`] for each, visiting no piece more than twice.
    fn hold_spans(&mut self, mut spans: Vec<Range<Addr>>) {
        spans.sort_unstable_by_key(|span| span.start);
        let mut done = Addr(0);
        for span in spans {
            if span.end > done {
                self.hold_span(span.start.max(done), span.end);
                done = span.end;
            }
        }
    }

    fn follow_difference(&mut self, difference: &Difference) {
        let Difference { place, referent, addend, subtrahend, .. } = *difference;
        let self_relative = subtrahend.offset(-addend) == place;
        // The addend may belong to either end, and offsets into the two may even cancel.
        for (symbol, meant) in [(referent, referent.offset(addend)), (subtrahend, subtrahend.offset(-addend))] {
            if !self.code.range().contains(&symbol) {
                continue;
            }
            self.pieces.take(symbol);
            if !self_relative {
                let index = self.pieces.index_near(symbol);
                self.pieces[index].hold(Reason::AddressTaken);
                if self.touches(meant) {
                    self.hold_span(symbol, meant);
                }
            }
        }
    }

    fn scan(&mut self, image: &Image<'a>, holders: &Holders, preserved: Option<&Preserved>) -> Result<()> {
        let data = data_words(holders);
        let (text, text_pieces) = (self.code.range(), &self.pieces);
        let tail = frames::tail(image);
        let ends = holders.differences.iter().flat_map(|one| [one.referent, one.subtrahend]);
        let held = holders.fixups.rebases.iter().map(|rebase| rebase.target).chain(ends);
        self.taken_in_tail = held.filter(|addr| tail.contains(addr)).collect();
        let around = Surroundings { image, preserved, text, text_pieces, data: &data, pads: &holders.pads, tail };
        let own = scan(&around, &self.code, &self.pieces, true)?;
        let mut foreign = Vec::new();
        for section in image.sections.iter().filter(|section| section.is_code() && section.addr >= around.text.end) {
            let mut code = Code::new(section);
            let pieces = Pieces::cut(section, &code, &holders.function_starts, preserved)?;
            let found = scan(&around, &code, &pieces, has_objects(section))?;
            code.replace(ops_of(&found));
            foreign.extend(found);
            self.others.push(code);
        }
        let pointed = preserved.into_iter().flat_map(|all| {
            holders.fixups.rebases.par_iter().filter_map(|rebase| unnamed_range(all, rebase.target)).collect::<Vec<_>>()
        });
        self.adopt(own, &foreign, pointed.collect());
        Ok(())
    }

    fn adopt(&mut self, own: Vec<(usize, Findings)>, foreign: &[(usize, Findings)], mut unnamed: Vec<Addr>) {
        self.code.replace(ops_of(&own));
        for (index, found) in &own {
            found.rigid.into_iter().for_each(|reason| self.pieces[*index].hold(reason));
        }
        for (_, found) in own.iter().chain(foreign) {
            self.taken_in_tail.extend(&found.in_tail);
            found.taken.iter().for_each(|&at| self.pieces.take(at));
            for &at in &found.entered {
                match self.pieces.index_at(at) {
                    Some(index) => self.pieces[index].hold(Reason::SeveralEntries),
                    None if self.code.range().contains(&at) => self.pieces.take(at),
                    None => {}
                }
            }
            unnamed.extend(&found.unnamed);
        }
        self.hold_spans(own.iter().flat_map(|(_, found)| found.spans.iter().cloned()).collect());
        unnamed.sort_unstable();
        for (index, found) in own.into_iter().filter(|(_, found)| !found.tables.is_empty()) {
            let is_own = |place: Addr| {
                within(&unnamed, &(place..place + 1), |&at| at).len()
                    == within(&found.unnamed, &(place..place + 1), |&at| at).len()
            };
            if found.tables.iter().all(|table| is_own(table.place)) {
                self.pieces[index].pinned = true;
                self.tables.extend(found.tables);
            } else {
                self.pieces[index].hold(Reason::JumpTable);
            }
        }
    }
}

fn ops_of(findings: &[(usize, Findings)]) -> Vec<(Addr, Op)> {
    findings.iter().flat_map(|(_, found)| &found.ops).copied().collect()
}

/// The words of code that are marked as data or hold a difference, ascending.
fn data_words(holders: &Holders) -> Vec<Addr> {
    let marked = holders.data_in_code.iter().map(|entry| entry.range.clone());
    let fields = holders.differences.iter().map(|one| one.place..one.place + one.size as u64);
    let whole = |range: Range<Addr>| addresses(&(Addr(range.start.0 & !3)..range.end + 3));
    let mut words: Vec<_> = marked.chain(fields).flat_map(whole).collect();
    words.sort_unstable();
    words.dedup();
    words
}
