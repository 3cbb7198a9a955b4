//! Puts the restated and deleted instructions back at their old addresses, and has them judged there.

use super::correspondence::Correspondence;
use super::function::{EncodedEdit, Match};
use super::{Check, wrong};
use crate::verify::code::Code;
use crate::verify::judge::{Wanted, judge};
use crate::verify::program::Program;
use crate::verify::report::Region;

pub fn judge_all(moves: &Correspondence<'_>, matches: &[Option<Match>], wanted: Wanted) -> Check<Vec<Region>> {
    let (pair, count) = (moves.pair, matches.iter().flatten().map(|found| found.edits.len()).sum());
    if count == 0 {
        return Ok(Vec::new());
    }
    let (mut code, mut changes) = (Code::new(pair.before)?, Vec::with_capacity(count));
    for found in matches.iter().flatten() {
        for edit in &found.edits {
            let at = found.old.start + 4 * edit.index as u64;
            let unknown = || wrong(at, "the new instruction is not understood");
            let (pos, EncodedEdit { word, far_target }) = code.pos(at).zip(edit.encode(at)).ok_or_else(unknown)?;
            far_target.into_iter().for_each(|target| code.aim(pos, target));
            changes.push((pos, word));
        }
    }
    let changes = code.change(changes)?;
    Ok(judge(&Program::new(pair.before, pair.fixups, &code, moves)?, &changes, wanted))
}
