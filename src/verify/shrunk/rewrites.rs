//! Puts the restated and deleted instructions back at their old addresses, and has them judged there.

use super::correspondence::Correspondence;
use super::function::Proof;
use super::pair::Pair;
use super::{Check, ensure, wrong};
use crate::verify::code::{Code, Side};
use crate::verify::judge::{Wanted, judge};
use crate::verify::program::Program;
use crate::verify::report::Region;
use crate::verify::values::{Values, base_of};

pub fn judge_all(pair: &Pair<'_>, moves: &Correspondence<'_>, wanted: Wanted) -> Check<Vec<Region>> {
    let count = moves.matches().map(|found| found.edits.len()).sum();
    let (mut code, mut changes, mut based) = (Code::new(pair.before)?, Vec::with_capacity(count), Vec::new());
    for found in moves.matches() {
        for edit in found.edits.iter().filter(|edit| edit.proof != Proof::Page) {
            let at = found.old.start + 4 * edit.index as u64;
            let unknown = || wrong(at, "the new instruction is not understood");
            let (pos, (word, far_target)) = code.pos(at).zip(edit.encode(at)).ok_or_else(unknown)?;
            far_target.into_iter().for_each(|target| code.aim(pos, target));
            changes.push((pos, word));
            based.extend(base_of(edit.insn).filter(|_| edit.proof == Proof::JudgeAndBase).map(|base| (pos, base)));
        }
    }
    if changes.is_empty() {
        return Ok(Vec::new());
    }
    let changes = code.change(changes)?;
    let program = Program::new(pair.before, pair.fixups, &code)?;
    // A distance from one address to another is right in the new layout only if both moved alike.
    let check_bases = || {
        let mut values = Values::new(&program);
        based.iter().try_for_each(|&(pos, base)| {
            let ends =
                [values.held(Side::After, pos, base), values.address(Side::After, pos, code.insn(Side::After, pos))];
            let in_block = ends.iter().all(|end| end.addr().is_none_or(|addr| addr >= pair.layout.old_text.end));
            ensure(in_block, code.addr(pos), "the new instruction counts a distance to or from code")
        })
    };
    let (regions, bases) = rayon::join(|| judge(&program, &changes, wanted), check_bases);
    bases.map(|()| regions)
}
