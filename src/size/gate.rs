//! The limits that a build must keep to, and what is to blame if it does not.

use serde::Serialize;

use super::amount::{Bytes, Growth, grouped, signed};
use super::compare::Comparison;
use super::model::{NO_GROUP, Sizes};
use super::sentence::Sentence;
use super::snapshot::SMALLER;
use super::table::View;

/// The most names that are blamed.
const MAX_BLAMED: usize = 3;

/// Limits on the installed size.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gate {
    /// The most bytes in all.
    pub budget: Option<u64>,
    /// The most that the size may have grown. This applies only if there is a build to compare with.
    pub max_growth: Option<Growth>,
}

/// The outcome of one limit.
#[derive(Debug, Serialize)]
pub struct Check {
    pub limit: Limit,
    allowed: u64,
    actual: i64,
    pub passed: bool,
    pub message: Sentence,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    Budget,
    MaxGrowth,
}

impl Gate {
    pub(super) fn check(&self, sizes: &Sizes, comparison: Option<&Comparison>) -> Vec<Check> {
        let budget = self.budget.map(|budget| check_budget(budget, sizes, comparison));
        let growth = self.max_growth.zip(comparison).map(|(limit, comparison)| check_growth(limit, comparison));
        budget.into_iter().chain(growth).collect()
    }
}

fn check_budget(allowed: u64, sizes: &Sizes, comparison: Option<&Comparison>) -> Check {
    let (actual, budget) = (sizes.total().installed, Bytes(allowed));
    let message = match (actual.checked_sub(allowed), comparison.filter(|comparison| comparison.growth() > 0)) {
        (None | Some(0), _) => Sentence::new(format!(
            "Passed: the installed size is {} under the budget of {budget}.",
            Bytes(allowed - actual)
        )),
        (Some(excess), grown) => {
            let failed = format!("Failed: the installed size is {} over the budget of {budget}.", Bytes(excess));
            match grown {
                Some(comparison) => blame_growth(Sentence::new(failed), comparison),
                None => blame_size(Sentence::new(failed), sizes),
            }
        }
    };
    Check { limit: Limit::Budget, allowed, actual: actual as i64, passed: actual <= allowed, message }
}

fn check_growth(limit: Growth, comparison: &Comparison) -> Check {
    let (allowed, actual) = (limit.of(comparison.installed.before), comparison.growth());
    let passed = actual <= 0 || actual as u64 <= allowed;
    let limit = match limit {
        Growth::Percent(percent) => format!("the limit is {percent}%, or {} bytes", grouped(allowed)),
        Growth::Bytes(0) => "no growth is allowed".into(),
        Growth::Bytes(_) => format!("the limit is {} bytes", grouped(allowed)),
    };
    let grew = format!("the installed size grew by {} bytes, and {limit}.", grouped(actual.unsigned_abs()));
    let message = match actual {
        ..=0 => Sentence::new("Passed: the installed size did not grow."),
        _ if passed => Sentence::new(format!("Passed: {grew}")),
        _ => blame_growth(Sentence::new(format!("Failed: {grew}")), comparison),
    };
    Check { limit: Limit::MaxGrowth, allowed, actual, passed, message }
}

/// Names the symbols if a few of them make up half of the growth, and otherwise the groups.
fn blame_growth(sentence: Sentence, comparison: &Comparison) -> Sentence {
    let grown = |view| {
        let rows = comparison.of(view).iter().filter(|row| row.growth() > 0 && row.name != SMALLER);
        rows.take(MAX_BLAMED).map(|row| (row.name.clone(), row.growth())).collect()
    };
    blame(sentence.words(" Most to blame:"), comparison.growth(), grown, signed)
}

fn blame_size(sentence: Sentence, sizes: &Sizes) -> Sentence {
    let largest = |view| {
        let rows = sizes.table(view, MAX_BLAMED).rows.into_iter();
        rows.map(|row| (row.name, row.size.installed as i64)).collect()
    };
    let total = sizes.total().installed as i64;
    blame(sentence.words(" Largest:"), total, largest, |bytes| Bytes(bytes as u64).to_string())
}

fn blame(
    mut sentence: Sentence,
    total: i64,
    largest: impl Fn(View) -> Vec<(String, i64)>,
    show: impl Fn(i64) -> String,
) -> Sentence {
    let (symbols, groups) = (largest(View::Symbol), largest(View::Group));
    let symbols_explain_it = symbols.iter().map(|row| i128::from(row.1)).sum::<i128>() >= i128::from(total / 2);
    let has_groups = groups.first().is_some_and(|(name, _)| name != NO_GROUP);
    let mut rows = if has_groups && (symbols.is_empty() || !symbols_explain_it) { groups } else { symbols };
    let first = rows.first().map_or(0, |row| row.1);
    rows.retain(|row| row.1 >= first / 10);
    for (index, (name, bytes)) in rows.iter().enumerate() {
        sentence =
            sentence.words(if index == 0 { " " } else { ", " }).quote(name).words(format!(" ({})", show(*bytes)));
    }
    sentence.words(if rows.is_empty() { " many small rows." } else { "." })
}
