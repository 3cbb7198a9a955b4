//! The order in which one function's candidates are tried.
//!
//! The first pass makes sequences pc-relative, which frees their registers for good. Only then
//! does the second let one sequence lean on another's register: the other way round, the first
//! `adrp` of a page would have to stay for the sake of those that repeat it.
//!
//! One rewrite can enable another, so both passes repeat until nothing changes, and a second run
//! of the program finds nothing. Each round retries only what an edit could have helped.

use super::editor::{Definition, Done, Editor, Origin};
use super::shape::{FOLLOWER_LIMIT, Shape, follower};
use super::{Edit, Kind, Outcome, Verdict};
use crate::addr::Addr;
use crate::arm64::{Insn, NOP};
use crate::candidates::{Claim, Piece};
use crate::facts::{Facts, Known, Liveness, Reason};
use crate::read::Pos;

/// Real functions settle in three rounds; the limit keeps a contrived one linear.
const ROUNDS: usize = 16;
/// How far a page can be from an `adrp` whose users still reach into it.
const REACH: u64 = (1 << 20) + (1 << 13);

struct Candidate {
    pos: Pos,
    claim: Claim,
    /// As the code now stands, while the `adrp` is there.
    shape: Option<Shape>,
    /// Whether it began with a user. If that has been restated for another `adrp`, this one may be spare.
    had_user: bool,
    /// Whether the `adrp`, and then its `add`, is needed for a reason that no edit can take away.
    needed: [bool; 2],
    /// How many edits there were when it last found no neighbour, and the highest position it looked at.
    alone: Option<(usize, Pos)>,
    outcome: Outcome,
}

/// Plans functions one after another, gathering the results.
pub struct FunctionPlanner<'a> {
    facts: &'a Facts<'a>,
    hints_only: bool,
    liveness: Liveness,
    candidates: Vec<Candidate>,
    touched: Vec<(Pos, Addr)>,
    pub outcomes: Vec<Outcome>,
    pub edits: Vec<Edit>,
}

impl<'a> FunctionPlanner<'a> {
    pub fn new(facts: &'a Facts<'a>, hints_only: bool, piece: &Piece) -> Self {
        let (outcomes, edits) = (Vec::with_capacity(piece.pages.len()), Vec::new());
        let (liveness, candidates, touched) = (Liveness::new(piece.range.len()), Vec::new(), Vec::new());
        Self { facts, hints_only, liveness, candidates, touched, outcomes, edits }
    }

    pub fn plan(&mut self, function: usize, pages: impl Iterator<Item = (Pos, Claim)>) {
        let Self { facts, hints_only, liveness, candidates, touched, .. } = self;
        let mut passes = Passes { editor: Editor::new(facts, function, liveness), hints_only: *hints_only, touched };
        candidates.extend(pages.filter_map(|(pos, claim)| passes.candidate(pos, claim)));
        for _ in 0..ROUNDS {
            let changes = passes.touched.len();
            candidates.iter_mut().for_each(|candidate| passes.shorten(candidate));
            candidates.iter_mut().for_each(|candidate| passes.share(candidate));
            if passes.touched.len() == changes {
                break;
            }
            passes.editor.refresh();
            passes.wake(candidates);
        }
        self.outcomes.extend(candidates.drain(..).map(|candidate| candidate.outcome));

        // An instruction that changed twice belongs to the candidate that changed it last.
        let Passes { editor: Editor { body, .. }, touched, .. } = passes;
        touched.reverse();
        touched.sort_by_key(|&(pos, _)| pos);
        touched.dedup_by_key(|&mut (pos, _)| pos);
        let edit = |(pos, candidate)| Edit {
            addr: body.addr(pos),
            before: facts.code.word(pos),
            after: body.word(pos),
            candidate,
        };
        self.edits.extend(touched.drain(..).map(edit).filter(|edit| edit.before != edit.after));
    }
}

struct Passes<'a> {
    editor: Editor<'a>,
    hints_only: bool,
    /// Each change in turn, with the candidate that made it.
    touched: &'a mut Vec<(Pos, Addr)>,
}

impl Passes<'_> {
    fn candidate(&self, pos: Pos, claim: Claim) -> Option<Candidate> {
        if self.hints_only && !claim.exists() {
            return None;
        }
        let Editor { facts, body, .. } = &self.editor;
        let shape = Shape::of(facts, body, pos)?;
        let Shape { referent, kind, user, .. } = shape;
        let protection = self.editor.may_change(pos).err();
        let reason = protection.unwrap_or(if user.is_some() { Reason::OutOfReach } else { Reason::NoUser });
        let outcome = Outcome {
            addr: body.addr(pos),
            referent,
            kind,
            hinted: claim.exists(),
            removed: 0,
            verdict: Verdict::Left(reason),
        };
        let shape = protection.is_none().then_some(shape);
        Some(Candidate { pos, claim, shape, had_user: user.is_some(), needed: [false; 2], alone: None, outcome })
    }

    /// Brings the candidates up to date for another round.
    fn wake(&self, candidates: &mut [Candidate]) {
        let mut lowest_since: Vec<Pos> = self.touched.iter().map(|&(pos, _)| pos).chain([Pos::MAX]).collect();
        for index in (0..self.touched.len()).rev() {
            lowest_since[index] = lowest_since[index].min(lowest_since[index + 1]);
        }
        for candidate in candidates {
            candidate.alone.take_if(|&mut (edits, highest)| lowest_since[edits] <= highest);
            self.reshape(candidate, FOLLOWER_LIMIT);
        }
    }

    /// Looks at a sequence again, unless it is a pair that, with `more` words after it, is unedited.
    #[inline]
    fn reshape(&self, candidate: &mut Candidate, more: usize) {
        let Editor { facts, body, .. } = &self.editor;
        let (adrp, Some(shape)) = (candidate.pos, candidate.shape) else { return };
        if shape.user != Some(adrp + 1) || body.is_edited(adrp..adrp + 2 + more) {
            candidate.shape = Shape::of(facts, body, adrp);
            candidate.alone.take_if(|_| candidate.shape.is_none_or(|now| now.user != shape.user));
        }
    }

    /// The `adrp` as a definition, while it is there and worth trying.
    fn page_of(candidate: &Candidate) -> Option<(Definition, Shape)> {
        let shape = candidate.shape.filter(|shape| candidate.had_user || shape.user.is_some())?;
        let value = Known { addr: shape.page, is_page: true, is_biased: false };
        Some((Definition { pos: candidate.pos, reg: shape.reg, value, only_user: candidate.claim.users[0] }, shape))
    }

    /// The first pass: each sequence on its own.
    #[inline]
    fn shorten(&mut self, candidate: &mut Candidate) {
        let Some((page, shape)) = Self::page_of(candidate) else { return };
        if self.hints_only && candidate.claim.users[0].is_none() {
            return;
        }
        let pc = candidate.outcome.addr;
        let slot_target = self.editor.facts.slots.target(shape.referent);
        let in_reach = |target: Addr| (target - pc).unsigned_abs() < REACH;
        if !candidate.needed[0] && (in_reach(shape.page) || slot_target.is_some_and(in_reach)) {
            let result = self.editor.remove(page, Origin::Pc);
            if self.record(candidate, page, result, Origin::Page) {
                return;
            }
        }
        if !candidate.needed[0] && slot_target.is_some() {
            let result = self.editor.bypass_slot(page);
            if self.record(candidate, page, result, Origin::Page) {
                return;
            }
        }
        if let Some(user) = shape.user.filter(|_| shape.may_fold && !candidate.needed[1]) {
            self.fold(candidate, user, Origin::Page);
        }
    }

    /// The second pass: sequences that can lean on an earlier one.
    #[inline]
    fn share(&mut self, candidate: &mut Candidate) {
        if candidate.alone.is_some() {
            return;
        }
        self.reshape(candidate, 0);
        let Some((page, shape)) = Self::page_of(candidate) else { return };
        let Some(user) = shape.user else {
            // It is not removed as a repeat: with no user, the page may be an argument, which a
            // hint on the earlier `adrp` knows nothing of.
            if !self.hints_only && !candidate.needed[0] {
                let result = self.editor.remove(page, Origin::Pc);
                self.record(candidate, page, result, Origin::Pc);
            }
            return;
        };
        let origin = if self.hints_only { Origin::Page } else { Origin::Neighbour };
        let neighbours = self.editor.values().neighbours(user, shape.page, page.pos);
        if (candidate.claim.repeats || neighbours.same_page)
            && let Ok(done) = self.editor.remove_repeat(page)
        {
            candidate.outcome.kind = Kind::AdrpAdrp;
            self.record(candidate, page, Ok(done), Origin::Page);
        } else if !neighbours.any || candidate.needed[0] || !self.editor.may_lean(page, user, shape.referent, origin) {
            candidate.alone = Some((self.touched.len(), neighbours.highest));
        } else {
            // A hint speaks for its own rewrite, not for leaning on another sequence.
            let page = Definition { only_user: None, ..page };
            let result = self.editor.remove(page, origin);
            match result.as_ref().map(|done| done.origin) {
                Ok(Origin::Page) => candidate.outcome.kind = Kind::AdrpAdrp,
                Ok(Origin::Neighbour) => candidate.outcome.kind = Kind::NearBase,
                Ok(Origin::Pc) | Err(_) => {}
            }
            self.record(candidate, page, result, origin);
        }
    }

    /// Tries to remove the instruction at `pos` as well, if it builds an address only to add to it.
    fn fold(&mut self, candidate: &mut Candidate, pos: Pos, origin: Origin) {
        let body = &self.editor.body;
        let only_user = candidate.claim.users[1].filter(|_| candidate.claim.users[0] == Some(body.addr(pos)));
        let (Insn::Adr { rd: reg, .. } | Insn::Add { rd: reg, .. }) = body.insn(pos) else { return };
        if self.hints_only && only_user.is_none() || follower(body, pos, reg).is_none() {
            return;
        }
        let result = match self.editor.values().result(pos) {
            Ok(value) => {
                let def = Definition { pos, reg, value, only_user };
                let result = self.editor.remove(def, origin);
                candidate.needed[1] = result.as_ref().is_err_and(|&reason| def.is_needed_for_good(reason));
                result
            }
            Err(reason) => Err(reason),
        };
        match result {
            Ok(done) => self.note_edits(candidate, pos, &done),
            Err(reason) if candidate.outcome.verdict == Verdict::Left(Reason::OutOfReach) => {
                candidate.outcome.verdict = Verdict::Left(reason);
            }
            Err(_) => {}
        }
    }

    /// Notes how an attempt on the `adrp` went, and goes on to its users. Returns whether it succeeded.
    fn record(
        &mut self,
        candidate: &mut Candidate,
        page: Definition,
        result: Result<Done, Reason>,
        origin: Origin,
    ) -> bool {
        match result {
            Ok(done) => {
                self.note_edits(candidate, page.pos, &done);
                done.users.into_iter().for_each(|(user, _)| self.fold(candidate, user, origin));
                let is_gone = self.editor.body.word(page.pos) == NOP;
                candidate.shape =
                    if is_gone { None } else { Shape::of(self.editor.facts, &self.editor.body, page.pos) };
                true
            }
            Err(reason) => {
                candidate.needed[0] = page.is_needed_for_good(reason);
                if let Verdict::Left(_) = candidate.outcome.verdict {
                    candidate.outcome.verdict = Verdict::Left(reason);
                }
                false
            }
        }
    }

    fn note_edits(&mut self, candidate: &mut Candidate, def: Pos, done: &Done) {
        let outcome = &mut candidate.outcome;
        outcome.verdict =
            if done.vouched || outcome.verdict == Verdict::Vouched { Verdict::Vouched } else { Verdict::Proved };
        outcome.removed += u16::from(self.editor.body.word(def) == NOP);
        self.touched.extend(done.users.iter().map(|&(pos, _)| pos).chain([def]).map(|pos| (pos, outcome.addr)));
    }
}
