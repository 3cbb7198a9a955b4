//! Lifts an image into a [`Module`]: finds every reference, and the atoms that cannot change inside.

mod jump_tables;
mod pages;
mod scan;
mod stored_distances;
mod suspects;

use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::Flow;
use crate::error::{Result, bail};
use crate::preserve::Preserved;
use crate::read::Image;
use crate::remap::Unwind;
use crate::shrink::admit::possible_distances;
use crate::shrink::lift::scan::{Findings, Surroundings, scan, unnamed_range};
use crate::shrink::model::area::Area;
use crate::shrink::model::atoms::{Atoms, has_objects};
use crate::shrink::model::code::{Code, addresses, within};
use crate::shrink::model::data::{Data, Freedom, MAX_BIAS, Mobility};
use crate::shrink::model::fields::{Difference, Fields};
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;
use crate::shrink::model::reason::Reason;

impl<'a> Module<'a> {
    pub fn read(
        image: &'a Image<'a>,
        fields: &Fields,
        unwind: &mut Unwind,
        preserved: Option<&Preserved>,
        freedom: Freedom,
    ) -> Result<Self> {
        let text = &image.sections[0];
        let code = Code::new(text);
        let atoms = Atoms::cut(text, &code, &fields.function_starts, preserved)?;
        if atoms.is_empty() {
            bail!(Refused, "__text holds no code");
        }
        let mut module = Self {
            data: Data::new(
                image,
                &code,
                fields,
                unwind,
                preserved,
                freedom,
                possible_distances(image, &fields.fixups),
            )?,
            code,
            atoms,
            others: Vec::new(),
            pads: fields.pads.clone(),
            tables: Vec::new(),
            outlined: Area::default(),
            sequences: Vec::new(),
            start_is_bound: false,
            has_prefixes: false,
        };
        if preserved.is_none() {
            module.guard_biased_pointers(fields, image.base())?;
            module.atoms.align_assembly(&fields.unmarked_data.functions, 1 << text.header.align);
        }
        module.hold_spans(fields.unmarked_data.spans.clone());
        module.follow_pointers(image, fields)?;
        fields.differences.iter().for_each(|difference| module.follow_difference(difference));
        let mut between_runs = module.scan(image, fields, preserved)?;
        let bounds = preserved.and_then(|preserved| preserved.data.as_ref()).map_or(&[][..], |data| &data.bounds);
        between_runs
            .extend(fields.anchors().chain(bounds.iter().copied()).filter(|&at| module.data.is_between_runs(at)));
        if fields.anchors().any(|at| at == text.range().end && module.data.mobility != Mobility::Free) {
            module.atoms.take(text.range().end);
        }
        // If the last atom keeps its distance to the end of `__text`, that end must keep its distance to the data.
        between_runs.extend(module.atoms.last().filter(|last| last.is_tied_to_next).map(|_| text.range().end));
        if !between_runs.is_empty() && module.data.mobility == Mobility::Free {
            // The references were lifted for data that moves freely, so they are read again.
            return Self::read(image, fields, unwind, preserved, Freedom::Pages);
        }
        module.data.keep_distances_around(&between_runs, unwind, preserved.is_some())?;
        module.start_is_bound = match preserved.and_then(|preserved| preserved.data.as_ref()) {
            Some(facts) => facts.bounds.contains(&text.addr),
            // Without the objects, the start is taken for a bound of `__text` only if the end's address is taken too.
            None => module.atoms[0].taken && module.atoms.last().is_some_and(|last| last.is_tied_to_next),
        };
        module.atoms[0].taken |= module.start_is_bound;
        for rigid in unwind.rigid() {
            module.atoms.overlapping(&rigid.function).for_each(|atom| atom.hold(Reason::Unwind));
        }
        let spans = unwind.spans().filter(|span| !span.is_empty() && text.range().contains(&span.start));
        let spans =
            spans.filter_map(|span| module.atoms.index_at(span.start).zip(module.atoms.index_at(span.end.offset(-1))));
        for (first, last) in spans.filter(|(first, last)| first < last).collect::<Vec<_>>() {
            module.atoms.hold_together(first, last, Reason::Unwind);
        }
        suspects::hold(&mut module, image, unwind, fields, preserved)?;
        for addr in fields.entries().filter(|addr| text.range().contains(addr)) {
            module.atoms.enter(addr);
            module.atoms.take(addr);
        }
        if module.has_prefixes {
            module.atoms.hold_prefixes();
        }
        module.atoms.settle();
        if preserved.is_none() {
            module.atoms.forget_chance_alignment();
        }
        Ok(module)
    }

    /// Whether an address is in `__text`, or is its end.
    fn touches(&self, at: Addr) -> bool {
        (self.code.range().start..=self.code.range().end).contains(&at)
    }

    /// Refuses a pointer into the header or the middle of code that may be biased, as `table - first_index` is. Such
    /// a pointer would move with the wrong thing. One that may well be a label, and lies just before the data, keeps
    /// its distance to the data instead. That is right whichever it belongs to.
    fn guard_biased_pointers(&mut self, fields: &Fields, base: Addr) -> Result<()> {
        let text = self.code.range();
        let is_suspect = |at: Addr| {
            let Some(atom) = self.atoms.index_at(at).map(|index| &self.atoms[index].range) else {
                return at < text.start && at != base;
            };
            // A label of a computed goto has a `br` near it, and an unlisted function follows another's end.
            let flow = |at| Flow::of(self.code.word(at));
            let has_br = || addresses(atom).any(|at| matches!(flow(at), Flow::JumpTo(_)));
            !fields.unmarked_data.is_data(at)
                && (!at.0.is_multiple_of(4) || at != atom.start && flow(at.offset(-4)).falls_through() && !has_br())
        };
        if let Some(rebase) = fields.fixups.rebases.iter().find(|rebase| is_suspect(rebase.target)) {
            bail!(Refused, "what the pointer at {} refers to cannot be told", rebase.place);
        }
        let is_doubtful = |&at: &Addr| text.contains(&at) && text.end - at <= MAX_BIAS && !self.atoms.is_start(at);
        if let Some(first) = fields.fixups.rebases.iter().map(|rebase| rebase.target).filter(is_doubtful).min() {
            self.hold_span(first, text.end);
            if self.data.between_runs.iter().any(|gap| gap.end - first <= MAX_BIAS) {
                self.data.keep_every_distance();
            }
        }
        Ok(())
    }

    fn follow_pointers(&mut self, image: &Image, fields: &Fields) -> Result<()> {
        let text = self.code.range();
        let data_end = image.segments.last().map_or(text.end, |linkedit| linkedit.addr);
        for rebase in &fields.fixups.rebases {
            let addend = fields.addend_at(rebase.place);
            if rebase.anchor(addend) > data_end {
                bail!(
                    Refused,
                    "the pointer at {} leads past the data, and what it belongs to cannot be told",
                    rebase.place
                );
            }
            self.follow_pointer(rebase.anchor(addend), addend);
        }
        for (place, export, addend) in fields.binds_past_own_exports() {
            self.follow_pointer(export, addend);
            // dyld adds the offset, so the distance itself has to stay.
            if text.contains(&export) && !self.touches(export.offset(addend)) {
                bail!(Refused, "the pointer at {} has an offset that leads out of __text", place);
            }
        }
        Ok(())
    }

    /// Notes a pointer, which belongs to its symbol wherever the addend leads. If both are in `__text`, all that lies
    /// between them stays as it is.
    #[inline]
    fn follow_pointer(&mut self, anchor: Addr, addend: i64) {
        let target = anchor.offset(addend);
        if !self.code.range().contains(&anchor) {
            return;
        }
        self.atoms.take(anchor);
        if addend != 0 {
            let index = self.atoms.index_near(anchor);
            self.atoms[index].hold(Reason::AddressTaken);
        }
        if addend != 0 && self.touches(target) {
            self.hold_span(anchor, target);
            self.atoms.take(target);
        }
    }

    /// Keeps the distance between two addresses, if they are not in one atom.
    fn hold_span(&mut self, one: Addr, other: Addr) {
        let (first, last) = (self.atoms.index_near(one.min(other)), self.atoms.index_near(one.max(other)));
        if self.atoms.index_at(one) != self.atoms.index_at(other) {
            self.atoms.hold_together(first, last, Reason::AddressTaken);
            self.atoms.take(one.max(other));
        }
    }

    /// Calls [`Self::hold_span`] for each span, visiting no atom more than twice.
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
            self.atoms.take(symbol);
            if !self_relative {
                let index = self.atoms.index_near(symbol);
                self.atoms[index].hold(Reason::AddressTaken);
                if self.touches(meant) {
                    self.hold_span(symbol, meant);
                }
            }
        }
    }

    /// Scans all code sections and records the findings. Returns the addresses that the code builds between the runs
    /// of data.
    fn scan(&mut self, image: &Image<'a>, fields: &Fields, preserved: Option<&Preserved>) -> Result<Vec<Addr>> {
        let (data_words, data) = (&data_words(fields, image), &self.data);
        let (text, text_atoms) = (self.code.range(), &self.atoms);
        let (pads, unmarked) = (&fields.pads, &fields.unmarked_data);
        let around = Surroundings { image, preserved, text, text_atoms, data_words, unmarked, pads, data };
        let own = scan(&around, &self.code, &self.atoms, true)?;
        let mut foreign = Vec::new();
        for section in image.sections.iter().filter(|section| section.is_code() && section.addr >= around.text.end) {
            let mut code = Code::new(section);
            let atoms = Atoms::cut(section, &code, &fields.function_starts, preserved)?;
            let found = scan(&around, &code, &atoms, has_objects(section))?;
            code.replace(ops_of(&found));
            foreign.extend(found);
            self.others.push(code);
        }
        let pointed = preserved.into_iter().flat_map(|preserved| {
            // A sidecar of version 1 ends a table at any pointer's target, even one in the middle of the table.
            let may_have_cut =
                |target: Addr| unnamed_range(preserved, target.offset(-1)).filter(|_| preserved.data.is_none());
            let targets = fields.fixups.rebases.par_iter().map(|rebase| rebase.target);
            targets
                .flat_map_iter(|target| [unnamed_range(preserved, target), may_have_cut(target)])
                .flatten_iter()
                .collect::<Vec<_>>()
        });
        let between_runs = own.iter().chain(&foreign).flat_map(|(_, found)| &found.between_runs).copied().collect();
        self.adopt(own, &foreign, pointed.collect());
        Ok(between_runs)
    }

    /// Records the findings for `__text` (`own`) and for the other code sections (`foreign`). `unnamed` has the start
    /// of each range of unnamed data that a pointer leads into.
    fn adopt(&mut self, own: Vec<(usize, Findings)>, foreign: &[(usize, Findings)], mut unnamed: Vec<Addr>) {
        self.code.replace(ops_of(&own));
        for (index, found) in &own {
            self.atoms[*index].hold_for(found.reasons);
        }
        for (_, found) in own.iter().chain(foreign) {
            for &at in &found.held {
                let index = self.atoms.index_near(at);
                self.atoms[index].hold(Reason::AddressTaken);
            }
            found.taken.iter().for_each(|&at| self.atoms.take(at));
            for &at in &found.entered {
                match self.atoms.index_at(at) {
                    Some(index) => self.atoms[index].hold(Reason::SeveralEntries),
                    None if self.code.range().contains(&at) => self.atoms.take(at),
                    None => {}
                }
            }
            unnamed.extend(&found.unnamed);
            self.has_prefixes |= found.checks_prefix;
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
                self.atoms[index].pinned = true;
                self.tables.extend(found.tables);
            } else {
                self.atoms[index].hold(Reason::JumpTable);
            }
        }
    }
}

fn ops_of(findings: &[(usize, Findings)]) -> Vec<(Addr, Op)> {
    findings.iter().flat_map(|(_, found)| &found.ops).copied().collect()
}

/// The words of code that are data or hold a difference, ascending.
fn data_words(fields: &Fields, image: &Image) -> Vec<Addr> {
    let marked = fields.data_in_code.iter().map(|entry| entry.range.clone());
    let in_code =
        |difference: &&Difference| image.section_at(difference.place).is_some_and(|section| section.is_code());
    let differences = fields
        .differences
        .iter()
        .filter(in_code)
        .map(|difference| difference.place..difference.place + difference.size as u64);
    let whole = |range: Range<Addr>| addresses(&(Addr(range.start.0 & !3)..range.end + 3));
    let mut words: Vec<_> = marked.chain(differences).flat_map(whole).collect();
    words.extend(&fields.unmarked_data.words);
    words.sort_unstable();
    words.dedup();
    words
}
