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
    /// Checks the sizes, and any comparison with another build, against the limits of `gate`.
    pub fn new(sizes: Sizes, comparison: Option<Comparison>, gate: &Gate) -> Self {
        Self { checks: gate.check(&sizes, comparison.as_ref()), sizes, comparison }
    }

    /// Whether the build keeps to every limit of the gate.
    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }
}
