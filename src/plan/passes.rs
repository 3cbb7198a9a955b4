//! The order in which one function's candidates are tried.
//!
//! The first pass makes sequences pc-relative, which frees their registers for good. The second pass then
//! lets a sequence use an address that an earlier one left in a register. In the opposite order, the first
//! `adrp` of a page would have to stay, because later sequences would depend on it.
//!
//! One rewrite can enable another, so both passes repeat until nothing changes. A second run of `optimize`
//! therefore finds nothing, unless a very long function has used up the budget that its searches share. Each
//! round retries only the candidates that an edit could have helped.

use std::cell::RefCell;

use super::editor::{Base, Definition, Editor, Rewritten};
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
    /// The sequence as the code now stands. `None` if the `adrp` is gone or protected.
    shape: Option<Shape>,
    /// How many edits had been made when `shape` was last brought up to date.
    shaped_after: usize,
    /// Whether the `adrp` had a user at first. If that user now takes its page from another `adrp`, this
    /// one may be dead.
    had_user: bool,
    /// Whether the `adrp` must stay, for a reason that no later edit can take away.
    adrp_must_stay: bool,
    /// The same for the `add` that uses the `adrp`.
    add_must_stay: bool,
    /// Set if the last search found no nearby address. It need not be repeated until an edit lands on its path.
    no_neighbour: Option<FailedSearch>,
    outcome: Outcome,
}

/// A search for a nearby address that found none.
struct FailedSearch {
    /// How many edits had been made at the time.
    edits: usize,
    /// The highest position that the search looked at.
    highest: Pos,
}

/// Plans functions one after another, gathering the results.
pub struct FunctionPlanner<'a> {
    facts: &'a Facts<'a>,
    hints_only: bool,
    liveness: RefCell<Liveness>,
    candidates: Vec<Candidate>,
    touched: Vec<(Pos, Addr)>,
    pub outcomes: Vec<Outcome>,
    pub edits: Vec<Edit>,
}

impl<'a> FunctionPlanner<'a> {
    pub fn new(facts: &'a Facts<'a>, hints_only: bool, piece: &Piece) -> Self {
        let (outcomes, edits) = (Vec::with_capacity(piece.pages.len()), Vec::new());
        let (liveness, candidates, touched) = (Liveness::new(piece.range.len()).into(), Vec::new(), Vec::new());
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
            passes.start_round(candidates);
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
    /// Each changed position in order, with the address of the candidate that changed it.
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
        Some(Candidate {
            pos,
            claim,
            shape,
            shaped_after: 0,
            had_user: user.is_some(),
            adrp_must_stay: false,
            add_must_stay: false,
            no_neighbour: None,
            outcome,
        })
    }

    /// Brings the candidates up to date for another round.
    fn start_round(&self, candidates: &mut [Candidate]) {
        let mut lowest_since: Vec<Pos> = self.touched.iter().map(|&(pos, _)| pos).chain([Pos::MAX]).collect();
        for index in (0..self.touched.len()).rev() {
            lowest_since[index] = lowest_since[index].min(lowest_since[index + 1]);
        }
        for candidate in candidates {
            candidate.no_neighbour.take_if(|search| lowest_since[search.edits] <= search.highest);
            self.reshape(candidate, FOLLOWER_LIMIT);
        }
    }

    /// Recomputes the candidate's shape. That is skipped if nothing has been edited since the last time, and for an
    /// adjacent pair if neither it nor the `more` words after it have been edited at all.
    #[inline]
    fn reshape(&self, candidate: &mut Candidate, more: usize) {
        let Editor { facts, body, .. } = &self.editor;
        let (adrp, Some(shape)) = (candidate.pos, candidate.shape) else { return };
        let may_differ = || shape.user != Some(adrp + 1) || body.is_edited(adrp..adrp + 2 + more);
        if candidate.shaped_after != self.touched.len() && may_differ() {
            candidate.shaped_after = self.touched.len();
            candidate.shape = Shape::of(facts, body, adrp);
            candidate.no_neighbour.take_if(|_| candidate.shape.is_none_or(|now| now.user != shape.user));
        }
    }

    /// The candidate's `adrp` as a definition, with its shape, if it is still there and worth trying to remove.
    fn page_of(candidate: &Candidate) -> Option<(Definition, Shape)> {
        let shape = candidate.shape.filter(|shape| candidate.had_user || shape.user.is_some())?;
        let value = Known { addr: shape.page, is_page: true, is_biased: false };
        Some((Definition { pos: candidate.pos, reg: shape.reg, value, only_user: candidate.claim.users[0] }, shape))
    }

    /// The first pass, which shortens a sequence without help from any other.
    ///
    /// ```text
    /// Before                        After
    /// adrp x8, s@PAGE               nop
    /// add  x0, x8, s@PAGEOFF        adr  x0, s
    /// ```
    #[inline]
    fn shorten(&mut self, candidate: &mut Candidate) {
        let Some((page, shape)) = Self::page_of(candidate) else { return };
        if self.hints_only && candidate.claim.users[0].is_none() {
            return;
        }
        let pc = candidate.outcome.addr;
        let slot_target = self.editor.facts.slots.target(shape.referent);
        let in_reach = |target: Addr| (target - pc).unsigned_abs() < REACH;
        if !candidate.adrp_must_stay && (in_reach(shape.page) || slot_target.is_some_and(in_reach)) {
            let result = self.editor.remove(page, Base::Pc);
            if self.record(candidate, page, result, Base::Page) {
                return;
            }
        }
        if !candidate.adrp_must_stay && slot_target.is_some() {
            let result = self.editor.bypass_slot(page);
            if self.record(candidate, page, result, Base::Page) {
                return;
            }
        }
        if let Some(user) = shape.user.filter(|_| shape.may_fold && !candidate.add_must_stay) {
            self.fold(candidate, user, Base::Page);
        }
    }

    /// The second pass, which lets a sequence use the register of an earlier one.
    ///
    /// ```text
    /// Before                        After
    /// adrp x8, s@PAGE               adrp x8, s@PAGE
    /// add  x0, x8, s@PAGEOFF        add  x0, x8, s@PAGEOFF
    /// adrp x9, t@PAGE               nop                        ; t is on the same page as s
    /// ldr  x1, [x9, t@PAGEOFF]      ldr  x1, [x8, t@PAGEOFF]
    /// ```
    #[inline]
    fn share(&mut self, candidate: &mut Candidate) {
        if candidate.no_neighbour.is_some() {
            return;
        }
        self.reshape(candidate, 0);
        let Some((page, shape)) = Self::page_of(candidate) else { return };
        let Some(user) = shape.user else {
            // An `adrp` with no user is removed only if it is dead, never as a repeat. Its page may be an
            // argument to a call, which a hint on the earlier `adrp` would not account for.
            if !self.hints_only && !candidate.adrp_must_stay {
                let result = self.editor.remove(page, Base::Pc);
                self.record(candidate, page, result, Base::Pc);
            }
            return;
        };
        let allowed = if self.hints_only { Base::Page } else { Base::Neighbour };
        let neighbours = self.editor.values().neighbours(user, shape.page, page.pos);
        if (candidate.claim.repeats || neighbours.same_page)
            && let Ok(done) = self.editor.remove_repeat(page)
        {
            candidate.outcome.kind = Kind::AdrpAdrp;
            self.record(candidate, page, Ok(done), Base::Page);
        } else if !neighbours.any
            || candidate.adrp_must_stay
            || !self.editor.may_restate_without(page, user, shape.referent, allowed)
        {
            candidate.no_neighbour = Some(FailedSearch { edits: self.touched.len(), highest: neighbours.highest });
        } else {
            // A hint vouches only for the rewrite that it names, not for one that uses another sequence.
            let page = Definition { only_user: None, ..page };
            let result = self.editor.remove(page, allowed);
            match result.as_ref().map(|done| done.base) {
                Ok(Base::Page) => candidate.outcome.kind = Kind::AdrpAdrp,
                Ok(Base::Neighbour) => candidate.outcome.kind = Kind::NearBase,
                Ok(Base::Pc) | Err(_) => {}
            }
            self.record(candidate, page, result, allowed);
        }
    }

    /// Tries to remove the `adr` or `add` at `pos` as well, by folding its address into the instructions
    /// that use it.
    ///
    /// ```text
    /// Before                        After
    /// adr  x8, s                    nop
    /// ldr  x0, [x8, #8]             ldr  x0, s + 8
    /// ```
    fn fold(&mut self, candidate: &mut Candidate, pos: Pos, allowed: Base) {
        let body = &self.editor.body;
        let only_user = candidate.claim.users[1].filter(|_| candidate.claim.users[0] == Some(body.addr(pos)));
        let (Insn::Adr { rd: reg, .. } | Insn::Add { rd: reg, .. }) = body.insn(pos) else { return };
        if self.hints_only && only_user.is_none() || follower(body, pos, reg).is_none() {
            return;
        }
        let result = match self.editor.values().result(pos) {
            Ok(value) => {
                let def = Definition { pos, reg, value, only_user };
                let result = self.editor.remove(def, allowed);
                candidate.add_must_stay = result.as_ref().is_err_and(|&reason| def.is_needed_for_good(reason));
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

    /// Records the result of an attempt to remove the `adrp` and, on success, tries to fold its users too.
    /// Returns whether the attempt succeeded.
    fn record(
        &mut self,
        candidate: &mut Candidate,
        page: Definition,
        result: Result<Rewritten, Reason>,
        allowed: Base,
    ) -> bool {
        match result {
            Ok(done) => {
                self.note_edits(candidate, page.pos, &done);
                done.users.into_iter().for_each(|(user, _)| self.fold(candidate, user, allowed));
                let is_gone = self.editor.body.word(page.pos) == NOP;
                candidate.shape =
                    if is_gone { None } else { Shape::of(self.editor.facts, &self.editor.body, page.pos) };
                true
            }
            Err(reason) => {
                candidate.adrp_must_stay = page.is_needed_for_good(reason);
                if let Verdict::Left(_) = candidate.outcome.verdict {
                    candidate.outcome.verdict = Verdict::Left(reason);
                }
                false
            }
        }
    }

    fn note_edits(&mut self, candidate: &mut Candidate, def: Pos, done: &Rewritten) {
        let outcome = &mut candidate.outcome;
        outcome.verdict =
            if done.vouched || outcome.verdict == Verdict::Vouched { Verdict::Vouched } else { Verdict::Proved };
        outcome.removed += u16::from(self.editor.body.word(def) == NOP);
        self.touched.extend(done.users.iter().map(|&(pos, _)| pos).chain([def]).map(|pos| (pos, outcome.addr)));
    }
}
