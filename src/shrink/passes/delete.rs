//! Runs the optimiser, and deletes the instructions that it can do without.
//!
//! ```text
//! adrp x8, s@PAGE
//! add  x0, x8, s@PAGEOFF      adr x0, s
//! ```

use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::convention::FRAME_POINTER;
use crate::arm64::{ADRP_PAGE, Insn, NOP, is_adrp};
use crate::candidates::{self, Claims};
use crate::error::{Result, bail};
use crate::facts::{self, CarriedPages, Facts, Geometry, Known, Sources, Values};
use crate::plan::Plan;
use crate::preserve::Preserved;
use crate::read::runtime::Fixups;
use crate::read::{self, Image, Pos, UnmarkedData};
use crate::reloc::arm64::OFFSET19;
use crate::remap::Unwind;
use crate::shrink::model::REACH_MARGIN;
use crate::shrink::model::code::{Code, Marks};
use crate::shrink::model::data::Data;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;
use crate::shrink::model::order::Order;
use crate::shrink::model::reason::Reason;

/// `optimize`, paused between its analysis and its plan. Folding runs in between, as the analysis limits what may
/// fold, and folding limits what may be rewritten.
pub struct Optimiser<'a> {
    candidates: Vec<candidates::Piece>,
    facts: Facts<'a>,
    claims: Claims<'a>,
}

impl<'a> Optimiser<'a> {
    pub fn new(
        image: &'a Image<'a>,
        code: &'a read::Code<'a>,
        fixups: &'a Fixups<'a>,
        preserved: Option<&'a Preserved>,
    ) -> Result<Self> {
        let candidates = candidates::find(code);
        let facts = Facts::gather(Sources { image, code, fixups, preserved, excluded: &[] }, &candidates)?;
        Ok(Self { candidates, facts, claims: Claims::new(preserved.map_or(&[], |preserved| &preserved.hints)) })
    }

    /// Makes rigid what may be read as data, or entered at a distance.
    pub fn protect(&self, module: &mut Module) -> Result<()> {
        for protected in &self.facts.protected {
            let Range { start, end } = protected.range;
            let reason = match protected.reason {
                facts::Reason::SelfHashing if module.hold_unchanged(&protected.range) => continue,
                facts::Reason::SelfHashing => {
                    bail!(Refused(SelfHashing), "it may hash its own code, from {start} to {end}")
                }
                facts::Reason::Data | facts::Reason::MayBeData => Reason::DataInCode,
                facts::Reason::ComputedBranch => Reason::ComputedBranch,
                facts::Reason::Entered => Reason::SeveralEntries,
                _ => continue,
            };
            module.atoms.overlapping(&protected.range).for_each(|atom| atom.hold(reason));
        }
        for branch in self.facts.branches_past_start.iter().map(|&pos| self.facts.code.addr_of(pos)) {
            module.atoms.overlapping(&(branch..branch + 4)).for_each(|atom| atom.hold(Reason::ComputedBranch));
        }
        module.atoms.settle();
        Ok(())
    }

    /// Without the objects, a word that the program reads may be a constant, however much it looks like an instruction.
    /// So the image is refused if such a word would be re-encoded.
    pub fn refuse_constants_that_would_change(
        &self,
        module: &Module,
        unwind: &Unwind,
        unmarked: &UnmarkedData,
    ) -> Result<()> {
        let references = |range: Range<Addr>| {
            let text = module.code.range();
            let [start, end] =
                [range.start.0, range.end.0.next_multiple_of(4)].map(|at| Addr(at).clamp(text.start, text.end));
            module.code.marked_ops(&(start..end), Marks::references).collect::<Vec<_>>()
        };
        // A word of data may look like a literal load, and reads nothing.
        let inline = self.facts.inline_constants.iter().filter(|constant| !unmarked.is_data(constant.reference));
        let surely_read = inline.flat_map(|constant| references(constant.range.clone()));
        // A protected range is often a whole function, so its words pass where unwind data or a branch shows code.
        let is_code = |at: Addr| {
            unwind.describes(at) || self.facts.code.pos_of(at).is_some_and(|pos| self.facts.is_branched_to(pos))
        };
        let data = self.facts.protected.iter().filter(|protected| protected.reason == facts::Reason::Data);
        let perhaps_read = data.flat_map(|protected| references(protected.range.clone()));
        for (at, op) in surely_read.chain(perhaps_read.filter(|&(at, _)| !is_code(at))) {
            if let Op::Relative { word, target } = op
                && (is_adrp(word) || module.atoms.index_at(at) != module.atoms.index_at(target))
            {
                bail!(
                    Refused(NeedsObjects),
                    "the word at {at} is read as data, and may refer to {target}; give --map or --relocs"
                );
            }
        }
        Ok(())
    }

    /// Whether an offset carries an address out of its run of data. Version 0.1.0 of
    /// `optimize` writes such offsets, and leaves a `nop` in the function each time.
    pub fn adds_across_runs(&self, data: &Data) -> bool {
        let (facts, code) = (&self.facts, self.facts.code);
        let gaps = data.between_runs.iter().map(|gap| (gap.end - gap.start) as u64);
        let least_offset = gaps.min().unwrap_or(u64::MAX).saturating_sub(ADRP_PAGE);
        let has_nop = |function: &usize| code.words(code.function(*function)).contains(&NOP.to_le_bytes());
        (0..code.function_count()).into_par_iter().filter(has_nop).any(|function| {
            let (body, carried_pages) = (facts.body(function), CarriedPages::default());
            body.range.clone().any(|pos| match body.insn(pos) {
                Insn::Add { rn, imm: offset, .. } | Insn::Access { rn, offset, .. }
                    if rn != FRAME_POINTER && offset.unsigned_abs() >= least_offset =>
                {
                    Values::new(facts, &body)
                        .base(rn, pos, &carried_pages)
                        .is_ok_and(|base| leaves_run(data, base, offset))
                }
                _ => false,
            })
        })
    }

    /// Plans the rewrites of the functions that may change.
    ///
    /// A survivor returns to the callers of all its copies, and they may read registers that its own
    /// callers do not. So each folded function counts as a branch to its survivor.
    ///
    /// A literal load has no longer form to fall back on, so one is planned only if `order` keeps it in reach.
    pub fn plan(self, module: &Module, order: Option<&Order>, unconfirmed: &[Addr]) -> Plan {
        let (atoms, data, text_end) = (&module.atoms, &module.data, module.code.range().end);
        let distances = order.map(|order| order.distances_to_end(module));
        let literal_reaches = |pc: Addr, target: Addr| {
            let Some((distances, index)) = distances.as_ref().zip(atoms.index_at(pc)) else { return false };
            let distance =
                distances[index] as i64 - (pc - atoms[index].range.start) + (data.survivor(target) - text_end);
            target >= text_end && distance + REACH_MARGIN <= *OFFSET19.range().end() && data.keeps_word_aligned(target)
        };
        let Self { mut candidates, mut facts, claims } = self;
        let code = facts.code;
        facts.add_branches(atoms.iter().filter_map(|atom| {
            code.function_at(atoms[atom.survivor?].range.start)
                .and_then(|to| Some((code.function_at(atom.range.start)?, to)))
        }));
        let mut is_held = vec![false; code.function_count()];
        let held = atoms.iter().filter(|atom| !atom.is_editable()).map(|atom| atom.range.clone());
        let doubted = unconfirmed.iter().map(|&at| at..at + 4);
        for range in held.chain(module.others.iter().map(Code::range)).chain(doubted) {
            if let Some((first, last)) = code.function_at(range.start).zip(code.function_at(range.end.offset(-1))) {
                is_held[first..=last].fill(true);
            }
        }
        let may_change = |&pos: &u32| !is_held[code.function_of(pos as Pos)];
        candidates.par_iter_mut().for_each(|piece| piece.pages.retain(may_change));
        let (blocks, whole_pages) = (data.blocks.clone(), data.whole_pages.clone());
        let facts = facts.with_geometry(Geometry { blocks, whole_pages, literal_reaches: Some(&literal_reaches) });
        Plan::new(&facts, &candidates, &claims, false)
    }
}

fn leaves_run(data: &Data, base: Known, offset: i64) -> bool {
    let sum = base.addr.offset(offset);
    match base.is_page {
        true => sum.page() != base.addr && data.lie_in_different_runs(data.first_data_on_page(base.addr), sum),
        false => data.lie_in_different_runs(base.addr, sum),
    }
}

/// Makes the plan's edits.
pub fn apply(module: &mut Module, plan: &Plan) {
    let mut restated = Vec::new();
    for edit in &plan.edits {
        match Op::decode(edit.after, edit.addr) {
            Op::Plain(NOP) => module.code.delete(&(edit.addr..edit.addr + 4)),
            Op::Relative { word, target } => {
                restated.push((edit.addr, Op::Relative { word, target: module.data.survivor(target) }));
            }
            op => restated.push((edit.addr, op)),
        }
    }
    module.code.replace(restated);
}
