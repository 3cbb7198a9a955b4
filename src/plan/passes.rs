//! The order in which one function's candidates are tried.
//!
//! The first pass makes sequences pc-relative, which frees their registers for good. Only then
//! does the second let one sequence lean on another's register: the other way round, the first
//! `adrp` of a page would have to stay for the sake of those that repeat it.

use super::editor::{Definition, Done, Editor, Origin};
use super::shape::{Shape, first_user, follower};
use super::{Edit, Kind, Outcome, Verdict};
use crate::addr::Addr;
use crate::arm64::{Insn, NOP};
use crate::candidates::Claim;
use crate::facts::{Facts, Known, Liveness, Reason};
use crate::read::Pos;

/// The passes repeat until nothing changes, so that a second run finds nothing. Real functions
/// settle in three rounds; the limit keeps a contrived one linear.
const ROUNDS: usize = 16;
/// How far a page can be from an `adrp` whose users still reach into it.
const REACH: u64 = (1 << 20) + (1 << 13);

struct Candidate {
    pos: Pos,
    claim: Claim,
    /// As the code now stands.
    shape: Option<Shape>,
    /// Whether it began with a user. If that has been restated for another `adrp`, this one may be spare.
    had_user: bool,
    /// The value of [`Passes::new_addresses`] when it was last seen to have no neighbour.
    alone_at: Option<u32>,
    outcome: Outcome,
}

/// Plans functions one after another, gathering the results.
pub struct FunctionPlanner<'a> {
    facts: &'a Facts<'a>,
    hints_only: bool,
    liveness: Liveness,
    candidates: Vec<Candidate>,
    pub outcomes: Vec<Outcome>,
    pub edits: Vec<Edit>,
}

impl<'a> FunctionPlanner<'a> {
    pub fn new(facts: &'a Facts<'a>, hints_only: bool, expected: usize) -> Self {
        let outcomes = Vec::with_capacity(expected);
        Self { facts, hints_only, liveness: Liveness::default(), candidates: Vec::new(), outcomes, edits: Vec::new() }
    }

    pub fn plan(&mut self, function: usize, pages: impl Iterator<Item = (Pos, Claim)>) {
        let editor = Editor::new(self.facts, function, &mut self.liveness);
        let mut passes = Passes { editor, hints_only: self.hints_only, touched: Vec::new(), new_addresses: 0 };
        self.candidates.clear();
        self.candidates.extend(pages.filter_map(|(pos, claim)| passes.candidate(pos, claim)));
        for _ in 0..ROUNDS {
            let changes = passes.touched.len();
            self.candidates.iter_mut().for_each(|candidate| passes.shorten(candidate));
            self.candidates.iter_mut().for_each(|candidate| passes.share(candidate));
            if passes.touched.len() == changes {
                break;
            }
            passes.editor.refresh();
            self.candidates.iter_mut().for_each(|candidate| passes.reshape(candidate));
        }
        self.outcomes.extend(self.candidates.iter().map(|candidate| candidate.outcome));

        // An instruction that changed twice belongs to the candidate that changed it last.
        let Passes { editor: Editor { body, .. }, mut touched, .. } = passes;
        touched.reverse();
        touched.sort_by_key(|&(pos, _)| pos);
        touched.dedup_by_key(|&mut (pos, _)| pos);
        let edit = |(pos, candidate)| Edit {
            addr: body.addr(pos),
            before: self.facts.code.word(pos),
            after: body.word(pos),
            candidate,
        };
        self.edits.extend(touched.into_iter().map(edit).filter(|edit| edit.before != edit.after));
    }
}

struct Passes<'a> {
    editor: Editor<'a>,
    hints_only: bool,
    /// Each change in turn, with the candidate that made it.
    touched: Vec<(Pos, Addr)>,
    /// Counts the rewrites that wrote an `adr` or `adrp`, and so may have given others a neighbour.
    new_addresses: u32,
}

impl Passes<'_> {
    fn candidate(&self, pos: Pos, claim: Claim) -> Option<Candidate> {
        if self.hints_only && !claim.exists() {
            return None;
        }
        let Editor { facts, body, .. } = &self.editor;
        let shape = Shape::of(facts, body, pos)?;
        let had_user = shape.user.is_some();
        let reason =
            self.editor.may_change(pos).err().unwrap_or(if had_user { Reason::OutOfReach } else { Reason::NoUser });
        let Shape { referent, kind, .. } = shape;
        let outcome =
            Outcome { addr: body.addr(pos), referent, kind, hinted: claim.exists(), verdict: Verdict::Left(reason) };
        Some(Candidate { pos, claim, shape: Some(shape), had_user, alone_at: None, outcome })
    }

    fn reshape(&self, candidate: &mut Candidate) {
        let Editor { facts, body, .. } = &self.editor;
        let is_intact = |pos| body.word(pos) == facts.code.word(pos);
        let user = candidate.pos + 1;
        if !candidate.shape.is_some_and(|shape| shape.user == Some(user) && is_intact(candidate.pos) && is_intact(user))
        {
            candidate.shape = Shape::of(facts, body, candidate.pos);
        }
    }

    /// The `adrp` as a definition, while it is there and worth trying.
    fn page_of(&self, candidate: &Candidate) -> Option<(Definition, Shape)> {
        let shape = candidate.shape.filter(|_| candidate.had_user && self.editor.body.word(candidate.pos) != NOP)?;
        let value = Known { addr: shape.page, is_page: true };
        Some((Definition { pos: candidate.pos, reg: shape.reg, value, only_user: candidate.claim.users[0] }, shape))
    }

    /// The first pass: each sequence on its own.
    fn shorten(&mut self, candidate: &mut Candidate) {
        let Some((page, shape)) = self.page_of(candidate) else { return };
        if self.hints_only && candidate.claim.users[0].is_none() {
            return;
        }
        let pc = candidate.outcome.addr;
        let slot_target = self.editor.facts.slots.target(shape.referent);
        if [Some(shape.page), slot_target].into_iter().flatten().any(|target| (target - pc).unsigned_abs() < REACH) {
            let result = self.editor.remove(page, Origin::Pc);
            if self.record(candidate, page.pos, result, Origin::Page) {
                return;
            }
        }
        if slot_target.is_some() {
            let result = self.editor.bypass_slot(page);
            if self.record(candidate, page.pos, result, Origin::Page) {
                candidate.shape = Shape::of(self.editor.facts, &self.editor.body, page.pos);
                return;
            }
        }
        if let Some(user) = shape.user.filter(|_| shape.may_fold) {
            self.fold(candidate, user, Origin::Page);
        }
    }

    /// The second pass: sequences that can lean on an earlier one.
    fn share(&mut self, candidate: &mut Candidate) {
        let Some((page, shape)) = self.page_of(candidate) else { return };
        let has_neighbour = candidate.alone_at != Some(self.new_addresses)
            && !self.editor.facts.has_computed_branch(self.editor.body.range.start)
            && self.editor.values().has_neighbour(shape.user.unwrap_or(page.pos), shape.page, page.pos);
        candidate.alone_at = (!has_neighbour).then_some(self.new_addresses);
        let may_repeat = candidate.claim.repeats || has_neighbour && !self.hints_only;
        // With no user, the page may be an argument, and an earlier hint must not vouch for its death.
        let may_repeat = may_repeat && first_user(&self.editor.body, page.pos, page.reg).is_some();
        if may_repeat && let Ok(done) = self.editor.remove_repeat(page) {
            self.record(candidate, page.pos, Ok(done), Origin::Page);
            candidate.outcome.kind = Kind::AdrpAdrp;
        } else if !self.hints_only
            && shape.user.is_none_or(|user| has_neighbour && self.editor.may_lean(page, user, shape.referent))
        {
            let result = self.editor.remove(page, Origin::Neighbour);
            match result.as_ref().map(|done| done.origin) {
                Ok(Origin::Pc) => {}
                Ok(Origin::Page) => candidate.outcome.kind = Kind::AdrpAdrp,
                Ok(Origin::Neighbour) => candidate.outcome.kind = Kind::NearBase,
                // Whether the neighbour was near enough is not known, so this failure explains nothing.
                Err(_) => return,
            }
            self.record(candidate, page.pos, result, Origin::Neighbour);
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
        let value = self.editor.values().result(pos);
        let result = value.and_then(|value| self.editor.remove(Definition { pos, reg, value, only_user }, origin));
        if result.is_ok() || candidate.outcome.verdict == Verdict::Left(Reason::OutOfReach) {
            self.record(candidate, pos, result, origin);
        }
    }

    /// Notes how an attempt on `def` went, and goes on to its users. Returns whether it succeeded.
    fn record(&mut self, candidate: &mut Candidate, def: Pos, result: Result<Done, Reason>, origin: Origin) -> bool {
        let verdict = &mut candidate.outcome.verdict;
        let done = match result {
            Ok(done) => done,
            Err(reason) => {
                if let Verdict::Left(_) = verdict {
                    *verdict = Verdict::Left(reason);
                }
                return false;
            }
        };
        *verdict = if done.vouched || *verdict == Verdict::Vouched { Verdict::Vouched } else { Verdict::Proved };
        let changed = done.users.iter().map(|&(pos, _)| pos).chain([def]);
        self.touched.extend(changed.clone().map(|pos| (pos, candidate.outcome.addr)));
        self.new_addresses += u32::from({ changed }.any(|pos| Insn::is_adr_or_adrp(self.editor.body.word(pos))));
        if def == candidate.pos {
            done.users.into_iter().for_each(|(user, _)| self.fold(candidate, user, origin));
        }
        true
    }
}
