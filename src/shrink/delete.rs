//! Runs the optimiser, and deletes the `nop`s that it and the linker leave.

use std::ops::Range;

use rayon::prelude::*;

use super::code::{Code, within};
use super::op::{Op, is_adrp};
use super::pages;
use super::program::Program;
use super::report::Reason;
use crate::addr::Addr;
use crate::arm64::{Effects, Insn, NOP, Reg};
use crate::candidates::{self, Claims};
use crate::error::{Result, bail};
use crate::facts::{self, Facts, Sources};
use crate::plan::Plan;
use crate::preserve::{InstructionField, Preserved, Rewrite};
use crate::read::runtime::Fixups;
use crate::read::{self, Image, Pos};

/// `optimize`, stopped between its analysis and its plan. The first limits folding, and folding the second.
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

    /// Makes rigid what may be read as data.
    pub fn protect(&self, program: &mut Program) -> Result<()> {
        for protected in &self.facts.protected {
            let Range { start, end } = protected.range;
            let reason = match protected.reason {
                facts::Reason::SelfHashing => {
                    bail!(Refused(SelfHashing), "it may hash its own code, from {start} to {end}")
                }
                facts::Reason::Data | facts::Reason::MayBeData => Reason::DataInCode,
                facts::Reason::ComputedBranch => Reason::ComputedBranch,
                facts::Reason::Entered => Reason::SeveralEntries,
                _ => continue,
            };
            program.pieces.overlapping(&protected.range).for_each(|piece| piece.hold(reason));
        }
        program.pieces.settle();
        Ok(())
    }

    /// Plans the rewrites of the functions that may change.
    ///
    /// A survivor returns to the callers of all its copies, and they may read registers that its own
    /// callers do not. So each folded function counts as a branch to its survivor.
    pub fn plan(mut self, program: &Program) -> Plan {
        let (code, pieces) = (self.facts.code, &program.pieces);
        self.facts.add_branches(pieces.iter().filter_map(|piece| {
            code.function_at(pieces[piece.survivor?].range.start)
                .and_then(|to| Some((code.function_at(piece.range.start)?, to)))
        }));
        let mut is_held = vec![false; code.function_count()];
        let held = pieces.iter().filter(|piece| !piece.is_editable()).map(|piece| piece.range.clone());
        for range in held.chain(program.others.iter().map(Code::range)) {
            if let Some((first, last)) = code.function_at(range.start).zip(code.function_at(range.end.offset(-1))) {
                is_held[first..=last].fill(true);
            }
        }
        let may_change = |&pos: &u32| !is_held[code.function_of(pos as Pos)];
        self.candidates.par_iter_mut().for_each(|piece| piece.pages.retain(may_change));
        Plan::new(&self.facts, &self.candidates, &self.claims, false)
    }
}

/// Makes the plan's edits, and deletes each `nop` that was an instruction in the object.
pub fn apply(program: &mut Program, plan: &Plan, preserved: Option<&Preserved>) -> Result<()> {
    let (text_end, mut restated) = (program.code.range().end, Vec::new());
    for edit in &plan.edits {
        match Op::decode(edit.after, edit.addr) {
            Op::Plain(NOP) => program.code.delete(&(edit.addr..edit.addr + 4)),
            Op::Relative { word, target } if is_adrp(word) && target < text_end => {
                bail!(Refused, "the rewrite at {} would build a page of code", edit.addr)
            }
            op => restated.push((edit.addr, op)),
        }
    }
    program.code.replace(restated);
    let Some(preserved) = preserved else { return Ok(()) };
    for code in [&mut program.code].into_iter().chain(&mut program.others) {
        let (section, mut restored) = (code.range(), Vec::new());
        for rewrite in within(&preserved.rewrites, &section, |rewrite| rewrite.place) {
            let (at, piece) =
                (rewrite.place, program.pieces.index_at(rewrite.place).map(|index| &program.pieces[index]));
            if code.op(at) != Op::Plain(NOP) || piece.is_some_and(|piece| piece.survivor.is_some()) {
                continue;
            }
            match needed_again(code, piece.map_or(&section, |piece| &piece.range), rewrite, text_end, preserved)? {
                Some(adrp) => restored.push((at, adrp)),
                None if piece.is_some_and(|piece| piece.is_editable()) => code.delete(&(at..at + 4)),
                None => {}
            }
        }
        code.replace(restored);
    }
    Ok(())
}

/// A linker drops an `adrp` whose register holds that page already. If it is a page of code, the
/// two addresses may now part, so the `adrp` comes back.
fn needed_again(
    code: &Code,
    function: &Range<Addr>,
    &Rewrite { place: at, original }: &Rewrite,
    text_end: Addr,
    preserved: &Preserved,
) -> Result<Option<Op>> {
    let Op::Relative { word, target: page } = Op::decode(original, at) else { return Ok(None) };
    if !is_adrp(word) || page >= text_end {
        return Ok(None);
    }
    let reg = Reg::at(word, 0);
    let users = pages::users(code, function, at, reg).offsets;
    // An earlier `optimize` may have restated them all, to count from what the register held before.
    let earlier = (1..=(at - function.start) / 4).map(|back| at.offset(-4 * back));
    let holds_page = || {
        let def = { earlier }.find(|&def| Effects::of(code.word(def)).clobbers.contains(reg));
        def.is_some_and(|def| Insn::decode(code.word(def), def) == Insn::Adrp { rd: reg, page: page.page() })
    };
    if users.is_empty() || users.iter().all(|&(user, _)| preserved.original(user).is_some()) && !holds_page() {
        return Ok(None);
    }
    match preserved.instruction_targets_in(at..at + 4).find(|one| one.field == InstructionField::Page21) {
        Some(relocation) => Ok(Some(Op::Relative { word, target: relocation.target.min(text_end) })),
        None => bail!(Refused, "the adrp that was at {at} gave a page of code, and has no relocation"),
    }
}
