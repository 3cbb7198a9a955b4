//! Sizes, a comparison and the verdict of a gate, in four formats.

mod html;
mod json;
mod markdown;
mod screen;
mod text;

pub(crate) use self::html::Rewrites;
use super::compare::Comparison;
use super::gate::{Check, Gate};
use super::model::Sizes;

/// All that `macho-opt size` prints.
#[derive(Debug)]
pub struct Report {
    sizes: Sizes,
    comparison: Option<Comparison>,
    checks: Vec<Check>,
}

impl Report {
    /// Puts the sizes, and their comparison with another build if there is one, to a gate.
    pub fn new(sizes: Sizes, comparison: Option<Comparison>, gate: &Gate) -> Self {
        Self { checks: gate.check(&sizes, comparison.as_ref()), sizes, comparison }
    }

    /// Whether it keeps to every limit of the gate.
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }
}
