//! Phase 3: what can be known about the linked code, with no trust in any hint.
//!
//! One pass over the whole image finds the entries to code, each function's callers, and the ranges that
//! must not change. Finer facts, such as who reads a register and what it holds, come from bounded searches
//! made on demand. `docs/soundness.md` argues that these answers are enough.

mod addresses;
mod body;
mod branches;
mod carried_pages;
mod conventions;
mod dispatch;
mod entries;
mod geometry;
mod imports;
mod indirect_reads;
mod liveness;
mod pads;
mod protected;
mod reason;
mod slots;
mod values;

use std::ops::Range;

use rayon::prelude::*;

use self::addresses::{Finding, Tracer};
pub use self::body::Body;
use self::branches::{Branches, Callers, Edge};
pub use self::carried_pages::CarriedPages;
pub use self::conventions::may_hide_code;
use self::dispatch::Destination;
use self::entries::ListedEntries;
pub use self::geometry::Geometry;
use self::imports::Behaviour;
pub use self::imports::Imports;
use self::indirect_reads::IndirectReads;
pub use self::liveness::{Liveness, Question};
use self::pads::Pads;
pub use self::protected::Protected;
use self::protected::ProtectedRanges;
pub use self::reason::Reason;
use self::slots::Slots;
pub use self::values::{Known, Values};
use crate::addr::Addr;
use crate::arm64::{Flow, RegSet};
use crate::candidates::Piece;
use crate::error::Result;
use crate::graph::{Marks, Sites};
use crate::preserve::Preserved;
use crate::read::runtime::Fixups;
use crate::read::{Code, Image, Pos, RustFunctions};

/// What holds for the image as a whole.
pub struct Facts<'a> {
    pub code: &'a Code<'a>,
    pub slots: Slots,
    /// The ranges that must not change, ascending and disjoint.
    pub protected: Vec<Protected>,
    /// Instructions that may be reached with unknown registers.
    entries: Marks,
    joins: Marks,
    indirect: Sites,
    /// Each `br` that may land anywhere in its function.
    computed: Sites,
    /// The functions that have such a `br`, by their index.
    with_computed_branch: Marks,
    /// Each `br` that may go to a distance from its function's start. No distance in such a function may change.
    pub branches_past_start: Vec<Pos>,
    pub inline_constants: Vec<InlineConstant>,
    callers: Callers,
    imports: Imports,
    pads: Pads,
    rust_functions: RustFunctions<'a>,
    /// Whether a `nop` may be a DTrace probe, which reads its arguments.
    has_probes: bool,
    /// Each `br` or `blr` whose target is a known address in the image, with that target. Ascending.
    known_targets: Vec<(Pos, Pos)>,
    pub geometry: Geometry<'a>,
}

/// Bytes inside a function that are read as data.
pub struct InlineConstant {
    pub range: Range<Addr>,
    /// The `adr` or literal load that leads to the bytes.
    pub reference: Addr,
}

/// What the analysis starts from.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub image: &'a Image<'a>,
    pub code: &'a Code<'a>,
    pub fixups: &'a Fixups<'a>,
    pub preserved: Option<&'a Preserved>,
    pub excluded: &'a [Range<Addr>],
}

impl<'a> Facts<'a> {
    pub fn gather(sources: Sources<'a>, candidates: &[Piece]) -> Result<Self> {
        let Sources { image, code, fixups, preserved, excluded } = sources;
        let (entries, imports) = (Marks::of(code.bound_bits()), Imports::new(image, fixups));
        let read_tables =
            || (ListedEntries::read(image, code, fixups, preserved, &entries), ProtectedRanges::new(image, code));
        let scan_code = || {
            let branches = Branches::scan(code, &entries);
            let findings = trace_addresses(sources, &branches.joins, &imports, candidates);
            (branches, findings)
        };
        let ((listed, protected_ranges), (branches, findings)) = rayon::join(read_tables, scan_code);
        let (listed, mut protected_ranges, Branches { joins, indirect, mut edges }) =
            (listed?, protected_ranges?, branches);

        let reached = findings.iter().filter_map(|finding| match *finding {
            Finding::Reached { at, addr } => Some((at, code.pos_of(addr)?)),
            _ => None,
        });
        let known_targets: Vec<_> = reached.collect();
        edges.push(
            known_targets
                .iter()
                .map(|&(from, to)| Edge { from: from as u32, function: code.function_of(to) as u32 })
                .collect(),
        );
        let inline_constants = findings.iter().filter_map(|finding| match *finding {
            Finding::InlineConstant { at, addr, size } => {
                Some(InlineConstant { range: addr..addr + u64::from(size), reference: code.addr_of(at) })
            }
            _ => None,
        });
        let mut facts = Self {
            code,
            slots: Slots::new(image, fixups),
            protected: Vec::new(),
            entries,
            joins,
            indirect,
            computed: Sites::default(),
            with_computed_branch: Marks::new(code.function_count()),
            branches_past_start: Vec::new(),
            inline_constants: inline_constants.collect(),
            callers: Callers::new(code, &edges),
            imports,
            pads: listed.pads,
            rust_functions: RustFunctions::new(image)?,
            has_probes: image.has_probes(),
            known_targets,
            geometry: Geometry::without_objects(image),
        };

        excluded.iter().for_each(|range| protected_ranges.add(range.clone(), Reason::Excluded));
        listed.unknown_handlers.into_iter().for_each(|range| protected_ranges.add(range, Reason::UnknownHandlers));
        facts
            .unconventional_code(sources)
            .into_iter()
            .for_each(|(pos, reason)| protected_ranges.add_function_around(pos, reason));
        let computed = [
            facts.note_labels(&listed.labels, &mut protected_ranges),
            facts.note_addresses(&findings, &listed.pointed_starts),
            facts.note_dispatches(image, &listed.pointed_starts, &mut protected_ranges),
        ]
        .concat();
        computed.iter().for_each(|&branch| facts.with_computed_branch.set(code.function_of(branch)));
        facts.computed = Sites::new(computed);
        protected_ranges.add_findings(&findings);
        facts.protected = protected_ranges.finish();
        // Data is never run, so the code after it is reached in some unseen way and counts as an entry.
        let data = facts.protected.iter().filter(|protected| protected.reason == Reason::Data);
        data.filter_map(|protected| code.pos_of(protected.range.end)).for_each(|pos| facts.entries.set(pos));
        Ok(facts)
    }

    /// Records, for each pair, that the first function branches to the second. The second then returns to
    /// the callers of both.
    pub fn add_branches(&mut self, pairs: impl Iterator<Item = (usize, usize)>) {
        let code = self.code;
        // An edge needs a source instruction, and any that is not a call counts as a branch. A function of
        // nothing but calls never returns, so it needs no edge.
        let edges = pairs.filter_map(|(from, to)| {
            let from = code
                .function(from)
                .find(|&pos| !matches!(Flow::of(code.word(pos)), Flow::Call(_) | Flow::CallTo(_)))?;
            Some(Edge { from: from as u32, function: to as u32 })
        });
        self.callers.add(edges.collect());
    }

    /// Returns each `br` of the functions that data points into. Such a `br` is computed, as other code may add a
    /// distance to the label first. A function with no `br` is protected, as the pointer probably leads to data.
    fn note_labels(&self, labels: &[Pos], protected_ranges: &mut ProtectedRanges<'_>) -> Vec<Pos> {
        let unmarked = labels.iter().filter(|&&pos| !protected_ranges.is_marked(self.code.addr_of(pos)));
        let mut starts: Vec<_> = unmarked.map(|&pos| self.code.function_around(pos).start).collect();
        starts.sort_unstable();
        starts.dedup();
        let mut computed = Vec::new();
        for start in starts {
            match self.indirect.within(self.code.function_around(start)) {
                [] => protected_ranges.add_function_around(start, Reason::MayBeData),
                branches => computed.extend(branches),
            }
        }
        computed
    }

    /// Adds the addresses that are taken to the entries, and to `pointed_starts` if they start a function. Returns the
    /// branches that the findings show to be computed.
    fn note_addresses(&self, findings: &[Finding], pointed_starts: &Marks) -> Vec<Pos> {
        let (mut computed, mut last_function) = (Vec::new(), None);
        for finding in findings {
            let Some(pos) = self.code.pos_of(finding.addr()) else { continue };
            match finding {
                Finding::Taken(_) if self.code.is_bound(pos) => pointed_starts.set(self.code.function_of(pos)),
                Finding::Taken(_) => self.entries.set(pos),
                Finding::BranchBase { at, .. } if self.indirect.contains(*at) => computed.push(*at),
                // A computed address may come back from memory to any `br` of its function.
                Finding::Stored(_) if !self.code.is_bound(pos) => {
                    let function = self.code.function_around(pos);
                    if last_function.replace(function.start) != Some(function.start) {
                        computed.extend(self.indirect.within(function));
                    }
                }
                _ => {}
            }
        }
        computed
    }

    /// Adds the cases of jump tables to the entries, and returns the branches that are computed.
    fn note_dispatches(
        &mut self,
        image: &Image<'_>,
        pointed_starts: &Marks,
        protected_ranges: &mut ProtectedRanges<'_>,
    ) -> Vec<Pos> {
        let code = self.code;
        let branches = self.indirect.within(0..code.end());
        let by_function = branches.par_chunk_by(|&a, &b| code.function_of(a) == code.function_of(b));
        let classify_all = |branches: &[Pos]| {
            let function = code.function_of(branches[0]);
            dispatch::classify_all(code, &self.body(function), branches, pointed_starts.get(function))
        };
        let (mut computed, mut tables) = (Vec::new(), Vec::new());
        for (branch, dispatch) in by_function.flat_map_iter(classify_all).collect::<Vec<_>>() {
            computed.push(branch);
            match dispatch {
                Destination::Table(Some(table)) => tables.push((table, code.function_of(branch))),
                Destination::Arithmetic => protected_ranges.add_function_around(branch, Reason::ComputedBranch),
                Destination::PastStart => self.branches_past_start.push(branch),
                Destination::Table(None) | Destination::Pointer => {}
            }
        }
        tables.sort_by_key(|(table, _)| table.addr);
        tables.par_iter().with_min_len(256).for_each(|(table, function)| {
            let next = tables.get(tables.partition_point(|(other, _)| other.addr <= table.addr));
            let targets = table.targets(image, code, *function, next.map(|(next, _)| next.addr));
            targets.into_iter().for_each(|pos| self.entries.set(pos));
        });
        computed
    }

    /// A function to analyse and edit.
    pub fn body(&self, function: usize) -> Body<'_> {
        Body::new(self.code, &self.joins, self.code.function(function))
    }

    /// Whether the function that starts at `start` has a `br` that may land anywhere in it.
    pub fn has_computed_branch(&self, start: Pos) -> bool {
        self.with_computed_branch.get(self.code.function_of(start))
    }

    /// Whether `function` seems to be code: something calls it or branches to it, or it ends as code does.
    /// The question arises because constants with a label of their own are listed as functions too.
    pub fn is_code(&self, function: usize) -> bool {
        self.callers.of(function).len() > 0 || protected::ends_like_code(self.code, self.code.function(function))
    }

    /// Whether some known path reaches `pos`. None reaches data that follows a `ret` or a `b`.
    pub fn is_reachable(&self, body: &Body<'_>, pos: Pos) -> bool {
        const LIMIT: usize = 1 << 14;
        let known = |pos| body.reached.get().filter(|&(first, last)| (first..=last).contains(&pos));
        let mut run = std::iter::successors(Some(pos), |&pos| body.falls_from(pos)).take(LIMIT);
        let Some(way_in) = run.find(|&pos| known(pos).is_some() || self.joins.get(pos) || self.entries.get(pos)) else {
            return self.has_computed_branch(body.range.start);
        };
        body.reached.set(Some(known(way_in).map_or((way_in, pos), |(first, last)| (first, last.max(pos)))));
        true
    }

    /// Whether a direct branch or a call leads to `pos`, or to code that falls through to it.
    pub fn is_branched_to(&self, pos: Pos) -> bool {
        let (function, body) = (self.code.function_of(pos), self.body(self.code.function_of(pos)));
        let mut run = std::iter::successors(Some(pos), |&pos| body.falls_from(pos));
        run.any(|pos| self.joins.get(pos) || pos == body.range.start && self.callers.of(function).len() > 0)
    }

    /// Whether the only way to reach `end` is to fall through from `start`.
    pub fn is_straight_run(&self, body: &Body<'_>, start: Pos, end: Pos) -> bool {
        start < end
            && !self.has_computed_branch(body.range.start)
            && (start + 1..=end).all(|pos| !self.joins.get(pos) && !self.entries.get(pos))
    }

    pub fn with_geometry(self, geometry: Geometry<'a>) -> Self {
        Self { geometry, ..self }
    }

    /// Whether code follows `pos`.
    fn has_next(&self, pos: Pos) -> bool {
        !self.code.is_bound(pos + 1) || self.code.section_of(pos + 1).is_some()
    }

    /// The last instruction of the code before `function`, if control can fall from it.
    fn falls_into(&self, function: usize) -> Option<Pos> {
        let last = self.code.function(function).start.checked_sub(1)?;
        (self.code.section_of(last).is_some() && Flow::of(self.code.word(last)).falls_through()).then_some(last)
    }

    fn known_targets(&self, branch: Pos) -> impl Iterator<Item = Pos> {
        let rest = &self.known_targets[self.known_targets.partition_point(|edge| edge.0 < branch)..];
        rest.iter().take_while(move |edge| edge.0 == branch).map(|edge| edge.1)
    }

    /// What is known of the import that the branch at `pos` goes to.
    fn import_at(&self, pos: Pos, distance: i64) -> Behaviour {
        self.imports.behind(self.code.addr_of(pos).offset(distance))
    }

    /// What the call or branch out of the image at `pos` may pass outside the usual convention.
    fn unusual_arguments(&self, pos: Pos) -> RegSet {
        match Flow::of(self.code.word(pos)) {
            Flow::Call(distance) | Flow::Jump(distance) | Flow::Branch(distance) => self.import_at(pos, distance).reads,
            Flow::CallTo(reg) | Flow::JumpTo(reg) => self.imports.read_through(reg),
            _ => RegSet::ALL,
        }
    }
}

/// Finds everything that the program does with addresses of its code. The findings are sorted.
fn trace_addresses(sources: Sources<'_>, joins: &Marks, imports: &Imports, candidates: &[Piece]) -> Vec<Finding> {
    let Sources { image, code, fixups, .. } = sources;
    let trace_all = |trace: &(dyn Fn(&Piece, &mut Tracer<'_>) + Sync)| -> Vec<_> {
        let trace_piece = |piece| {
            let mut tracer = Tracer::new(sources, joins, imports);
            trace(piece, &mut tracer);
            tracer.findings
        };
        candidates.par_iter().flat_map_iter(trace_piece).collect()
    };
    let mut findings =
        trace_all(&|piece, tracer| piece.code_references.iter().for_each(|&pos| tracer.trace(pos as Pos)));
    let indirect_reads = IndirectReads::new(image, code, fixups, imports, &findings);
    findings.extend(trace_all(&|piece, tracer| indirect_reads.follow_all(piece, tracer)));
    findings.par_sort_unstable();
    findings.dedup();
    findings
}
