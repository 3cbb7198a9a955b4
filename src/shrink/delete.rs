//! Runs the optimiser, and deletes the `nop`s that it and the linker leave.

use std::borrow::Cow;
use std::ops::Range;

use super::code::{B, Code, Op, is_adrp};
use super::pages;
use super::program::Program;
use super::report::Reason;
use crate::addr::Addr;
use crate::arm64::{Effects, Insn, NOP, Reg};
use crate::error::{Result, bail};
use crate::facts;
use crate::optimize::{self, Scope};
use crate::plan::Plan;
use crate::preserve::{InstructionField, Preserved};
use crate::read::runtime::Fixups;
use crate::read::{self, Image};
use crate::reloc::arm64::BRANCH26;

/// Plans `optimize`'s rewrites for the pieces that may change.
///
/// A survivor returns to the callers of all its copies, and they may read registers that its own
/// callers do not. So the optimiser sees each folded function as a branch to its survivor.
pub fn plan(program: &Program, image: &Image, fixups: &Fixups, preserved: Option<&Preserved>) -> Result<Plan> {
    let mut data = Cow::Borrowed(image.data);
    for piece in program.pieces.iter() {
        let Some(survivor) = piece.survivor else { continue };
        let branch = BRANCH26.encode(B.into(), program.pieces[survivor].range.start - piece.range.start);
        let branch = branch.expect("a branch reaches across __text") as u32;
        data.to_mut()[(piece.range.start - image.base()) as usize..][..4].copy_from_slice(&branch.to_le_bytes());
    }
    let held = program.pieces.iter().filter(|piece| !piece.is_editable()).map(|piece| piece.range.clone());
    let excluded: Vec<_> = held.chain(program.others.iter().map(|code| code.range())).collect();
    let hints = preserved.map_or(&[][..], |preserved| &preserved.hints);
    let image = Image::parse(&data)?;
    let scope = Scope { hints, preserved, excluded: &excluded, hints_only: false };
    optimize::plan(&image, &read::Code::new(&image)?, fixups, scope)
}

/// Makes rigid what the optimiser finds may be read as data.
///
/// It is asked apart from [`plan`], since it gives one reason for each range, and there the ranges
/// that are excluded would hide the others.
pub fn protect(program: &mut Program, image: &Image, fixups: &Fixups, preserved: Option<&Preserved>) -> Result<()> {
    for protected in optimize::protected(image, fixups, preserved)? {
        let Range { start, end } = protected.range;
        let reason = match protected.reason {
            facts::Reason::SelfHashing => bail!(Refused, "it may hash its own code, from {start} to {end}"),
            facts::Reason::Data | facts::Reason::MayBeData => Reason::DataInCode,
            facts::Reason::ComputedBranch => Reason::ComputedBranch,
            _ => continue,
        };
        program.pieces.overlapping(&protected.range).for_each(|piece| piece.hold(reason));
    }
    program.pieces.settle();
    Ok(())
}

/// Makes the plan's edits, and deletes each `nop` that was an instruction in the object.
pub fn apply(program: &mut Program, plan: &Plan, preserved: Option<&Preserved>) -> Result<()> {
    let text_end = program.code.range().end;
    for edit in &plan.edits {
        let op = Op::decode(edit.after, edit.addr);
        if matches!(op, Op::Relative { word, target } if is_adrp(word) && target < text_end) {
            bail!(Refused, "the rewrite at {} would build a page of code", edit.addr);
        }
        program.code.set(edit.addr, op);
    }
    let by_linker = preserved.iter().flat_map(|all| &all.rewrites).map(|rewrite| (rewrite.place, rewrite.original));
    let freed: Vec<_> = by_linker.chain(plan.edits.iter().map(|edit| (edit.addr, edit.before))).collect();
    for (at, original) in freed {
        let (code, function, is_rigid) = match program.pieces.index_at(at).map(|index| &program.pieces[index]) {
            Some(piece) if piece.survivor.is_some() => continue,
            Some(piece) => (&mut program.code, piece.range.clone(), piece.rigid.is_some()),
            None => {
                let Some(code) = program.others.iter_mut().find(|code| code.range().contains(&at)) else { continue };
                let range = code.range();
                (code, range, true)
            }
        };
        if code.op(at) != Op::Plain(NOP) {
            continue;
        }
        if let Some(adrp) = needed_again(code, &function, at, original, text_end, preserved)? {
            code.set(at, adrp);
        } else if !is_rigid {
            code.set(at, Op::Gone);
        }
    }
    Ok(())
}

/// A linker drops an `adrp` whose register holds that page already. If it is a page of code, the
/// two addresses may now part, so the `adrp` comes back.
fn needed_again(
    code: &Code,
    function: &Range<Addr>,
    at: Addr,
    original: u32,
    text_end: Addr,
    preserved: Option<&Preserved>,
) -> Result<Option<Op>> {
    let Op::Relative { word, target: page } = Op::decode(original, at) else { return Ok(None) };
    let by_linker = code.word(at) == NOP;
    let Some(preserved) = preserved.filter(|_| by_linker && is_adrp(word) && page < text_end) else { return Ok(None) };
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
