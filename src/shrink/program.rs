//! An image's code in the form that the passes edit, with all that limits them.

use std::ops::Range;

use rayon::prelude::*;

use super::code::{Code, addresses, within};
use super::data::{Data, Freedom, Mobility};
use super::holders::{Difference, Holders};
use super::jump_tables::JumpTable;
use super::op::Op;
use super::outline::Area;
use super::pieces::{Piece, Pieces, has_objects};
use super::report::Reason;
use super::scan::{Findings, Surroundings, scan, unnamed_range};
use super::suspects;
use crate::addr::Addr;
use crate::arm64::Flow;
use crate::error::{Result, bail};
use crate::preserve::Preserved;
use crate::read::Image;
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
    /// The old ranges that a branch to an outlined body stands for, ascending.
    pub sequences: Vec<Range<Addr>>,
    pub data: Data<'a>,
}

impl<'a> Program<'a> {
    pub fn read(
        image: &'a Image<'a>,
        holders: &Holders,
        unwind: &mut Unwind,
        preserved: Option<&Preserved>,
        freedom: Freedom,
    ) -> Result<Self> {
        let text = &image.sections[0];
        let code = Code::new(text);
        let pieces = Pieces::cut(text, &code, &holders.function_starts, preserved)?;
        if pieces.is_empty() {
            bail!(Refused, "__text holds no code");
        }
        let mut program = Self {
            data: Data::new(image, &code, holders, unwind, preserved, freedom),
            code,
            pieces,
            others: Vec::new(),
            pads: holders.pads.clone(),
            tables: Vec::new(),
            outlined: Area::default(),
            sequences: Vec::new(),
        };
        if preserved.is_none() {
            program.refuse_biased_pointers(holders, image.base())?;
        }
        program.follow_pointers(holders)?;
        holders.differences.iter().for_each(|difference| program.follow_difference(difference));
        let mut between_runs = program.scan(image, holders, preserved)?;
        let bounds = preserved.and_then(|all| all.data.as_ref()).map_or(&[][..], |data| &data.bounds);
        between_runs
            .extend(holders.anchors().chain(bounds.iter().copied()).filter(|&at| program.data.is_between_runs(at)));
        if holders.anchors().any(|at| at == text.range().end && program.data.mobility != Mobility::Free) {
            program.pieces.take(text.range().end);
        }
        // The last piece keeps its distance to the end of `__text`, which has to keep its own to what follows.
        between_runs.extend(program.pieces.last().filter(|last| last.glued).map(|_| text.range().end));
        if !between_runs.is_empty() && program.data.mobility == Mobility::Free {
            // The references were lifted for data that moves freely, so they are read again.
            return Self::read(image, holders, unwind, preserved, Freedom::Pages);
        }
        program.data.keep_distances_around(&between_runs, unwind)?;
        for rigid in unwind.rigid() {
            program.pieces.overlapping(&rigid.function).for_each(|piece| piece.hold(Reason::Unwind));
        }
        let spans = unwind.spans().filter(|span| !span.is_empty() && text.range().contains(&span.start));
        let spans = spans
            .filter_map(|span| program.pieces.index_at(span.start).zip(program.pieces.index_at(span.end.offset(-1))));
        for (first, last) in spans.filter(|(first, last)| first < last).collect::<Vec<_>>() {
            program.pieces.hold_together(first, last, Reason::Unwind);
        }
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

    fn follow_pointers(&mut self, holders: &Holders) -> Result<()> {
        let text = self.code.range();
        for rebase in &holders.fixups.rebases {
            let addend = holders.addend_at(rebase.place);
            self.follow_pointer(rebase.target.offset(-addend), addend);
        }
        for (place, export, addend) in holders.binds_past_own_exports() {
            self.follow_pointer(export, addend);
            // dyld adds the offset, so the distance itself has to stay.
            if text.contains(&export) && !self.touches(export.offset(addend)) {
                bail!(Refused, "the pointer at {} has an offset that leads out of __text", place);
            }
        }
        Ok(())
    }

    /// A pointer belongs to its symbol, wherever the addend leads. Within `__text`, all between stays as it is.
    #[inline]
    fn follow_pointer(&mut self, anchor: Addr, addend: i64) {
        let target = anchor.offset(addend);
        if !self.code.range().contains(&anchor) {
            return;
        }
        self.pieces.take(anchor);
        if addend != 0 {
            let index = self.pieces.index_near(anchor);
            self.pieces[index].hold(Reason::AddressTaken);
        }
        if addend != 0 && self.touches(target) {
            self.hold_span(anchor, target);
            self.pieces.take(target);
        }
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

    /// Gives the addresses between the runs of data that the code builds.
    fn scan(&mut self, image: &Image<'a>, holders: &Holders, preserved: Option<&Preserved>) -> Result<Vec<Addr>> {
        let (data_words, data) = (&data_words(holders, image), &self.data);
        let (text, text_pieces) = (self.code.range(), &self.pieces);
        let around = Surroundings { image, preserved, text, text_pieces, data_words, pads: &holders.pads, data };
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
        let between_runs = own.iter().chain(&foreign).flat_map(|(_, found)| &found.between_runs).copied().collect();
        self.adopt(own, &foreign, pointed.collect());
        Ok(between_runs)
    }

    fn adopt(&mut self, own: Vec<(usize, Findings)>, foreign: &[(usize, Findings)], mut unnamed: Vec<Addr>) {
        self.code.replace(ops_of(&own));
        for (index, found) in &own {
            found.rigid.into_iter().for_each(|reason| self.pieces[*index].hold(reason));
        }
        for (_, found) in own.iter().chain(foreign) {
            for &at in &found.held {
                let index = self.pieces.index_near(at);
                self.pieces[index].hold(Reason::AddressTaken);
            }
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
        let in_text = |span: &Range<Addr>| self.code.range().contains(&span.start);
        self.hold_spans(
            own.iter().chain(foreign).flat_map(|(_, found)| found.spans.iter().cloned()).filter(in_text).collect(),
        );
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
fn data_words(holders: &Holders, image: &Image) -> Vec<Addr> {
    let marked = holders.data_in_code.iter().map(|entry| entry.range.clone());
    let in_code = |one: &&Difference| image.section_at(one.place).is_some_and(|section| section.is_code());
    let fields = holders.differences.iter().filter(in_code).map(|one| one.place..one.place + one.size as u64);
    let whole = |range: Range<Addr>| addresses(&(Addr(range.start.0 & !3)..range.end + 3));
    let mut words: Vec<_> = marked.chain(fields).flat_map(whole).collect();
    words.sort_unstable();
    words.dedup();
    words
}
