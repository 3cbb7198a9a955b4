//! The totals of a run.

use serde::Serialize;

use super::Skip;
use crate::facts::{Protected, Reason};
use crate::plan::{Kind, Plan, Verdict};
use crate::read::signature::Signer;

/// What `optimize` did to a file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Instructions that became `nop`s, in all slices.
    pub removed: usize,
    /// One report for each slice, in the file's order.
    pub slices: Vec<SliceReport>,
}

/// What `optimize` did to one architecture's part of a file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct SliceReport {
    /// The architecture, as `lipo` names it.
    pub arch: &'static str,
    /// Why the slice was passed through, if it was.
    pub skipped: Option<Skip>,
    /// Who had signed the input, if anyone.
    pub signer: Option<Signer>,
    /// The sequences considered.
    pub candidates: usize,
    /// The sequences rewritten.
    pub applied: usize,
    /// How many of `applied` rely on a hint that a register is dead.
    pub vouched: usize,
    /// Instructions that became `nop`s.
    pub removed: usize,
    /// The same totals for each kind that has a candidate.
    pub kinds: Vec<KindCount>,
    /// Why the other candidates were left alone, commonest first.
    pub reasons: Vec<ReasonCount>,
    /// The ranges of code that were not touched at all.
    pub protected: Vec<Protected>,
}

/// The totals for one kind of sequence.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct KindCount {
    /// The kind.
    pub kind: Kind,
    /// The sequences considered.
    pub candidates: usize,
    /// The sequences rewritten.
    pub applied: usize,
    /// The sequences left alone.
    pub left: usize,
    /// Instructions that became `nop`s.
    pub removed: usize,
}

/// How many candidates were left alone for one reason.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct ReasonCount {
    /// The reason.
    pub reason: Reason,
    /// The candidates.
    pub count: usize,
}

impl Report {
    pub(super) fn add(&mut self, slice: SliceReport) {
        self.removed += slice.removed;
        self.slices.push(slice);
    }
}

impl SliceReport {
    pub(crate) fn skipped(arch: &'static str, skip: Skip) -> Self {
        Self { arch, skipped: Some(skip), ..Self::default() }
    }

    pub(crate) fn new(arch: &'static str, plan: &Plan, signer: Option<Signer>) -> Self {
        let mut kinds = Kind::ALL.map(|kind| KindCount { kind, candidates: 0, applied: 0, left: 0, removed: 0 });
        let mut reasons: Vec<_> = Reason::ALL.iter().map(|&reason| ReasonCount { reason, count: 0 }).collect();
        let mut vouched = 0;
        for outcome in plan.outcomes() {
            let row = &mut kinds[outcome.kind as usize];
            row.candidates += 1;
            match outcome.verdict {
                Verdict::Left(reason) => {
                    row.left += 1;
                    reasons[reason as usize].count += 1;
                }
                verdict => {
                    row.applied += 1;
                    row.removed += usize::from(outcome.removed);
                    vouched += usize::from(verdict == Verdict::Vouched);
                }
            }
        }
        reasons.retain(|row| row.count > 0);
        reasons.sort_by_key(|row| std::cmp::Reverse(row.count));
        Self {
            arch,
            skipped: None,
            signer,
            candidates: kinds.iter().map(|row| row.candidates).sum(),
            applied: kinds.iter().map(|row| row.applied).sum(),
            vouched,
            removed: kinds.iter().map(|row| row.removed).sum(),
            kinds: kinds.into_iter().filter(|row| row.candidates > 0).collect(),
            reasons,
            protected: plan.protected.clone(),
        }
    }
}
