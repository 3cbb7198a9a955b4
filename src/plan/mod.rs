//! Phase 4: which instructions to change. Each function is planned alone, in parallel.

mod editor;
mod outcome;
mod passes;
mod shape;

use rayon::prelude::*;

pub use self::outcome::{Edit, Kind, Outcome, Plan, Verdict};
use self::passes::FunctionPlanner;
use crate::addr::Addr;
use crate::candidates::{Claims, Piece};
use crate::facts::{Facts, Reason};
use crate::read::{Code, Pos};

impl Plan {
    /// With `hints_only`, only the sequences that a hint names are candidates.
    pub(crate) fn new(facts: &Facts<'_>, candidates: &[Piece], claims: &Claims<'_>, hints_only: bool) -> Self {
        let code = facts.code;
        let plan_piece = |piece: &Piece| {
            let mut planner = FunctionPlanner::new(facts, hints_only, piece);
            let mut claim_on = claims.reader(code.addr_of(piece.range.start));
            let mut rest = &piece.pages[..];
            while let Some(&first) = rest.first() {
                let function = code.function_of(first as Pos);
                let end = code.function(function).end;
                let own =
                    rest.split_off(..rest.iter().take_while(|&&pos| (pos as Pos) < end).count()).unwrap_or_default();
                planner.plan(function, own.iter().map(|&pos| (pos as Pos, claim_on(code.addr_of(pos as Pos)))));
            }
            (planner.outcomes, planner.edits)
        };
        let mut parts: Vec<_> = candidates.par_iter().map(plan_piece).collect();
        parts.sort_by_key(|(outcomes, _)| outcomes.first().map(|outcome| outcome.addr));
        let (outcomes, edits): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        Self { outcomes, edits: edits.concat(), protected: facts.protected.clone() }
    }

    /// Drops the edits in the functions that contain `places`. No other function's edits depend on them,
    /// since each function is planned against the original code of the rest.
    pub(crate) fn withdraw(&mut self, code: &Code<'_>, places: impl Iterator<Item = Addr>) {
        let functions: foldhash::HashSet<_> = places.map(|addr| code.function_at(addr)).collect();
        self.edits.retain(|edit| !functions.contains(&code.function_at(edit.addr)));
        for outcome in self.outcomes.iter_mut().flatten() {
            if !matches!(outcome.verdict, Verdict::Left(_)) && functions.contains(&code.function_at(outcome.addr)) {
                (outcome.verdict, outcome.removed) = (Verdict::Left(Reason::Unconfirmed), 0);
            }
        }
    }
}
