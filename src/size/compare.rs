//! What grew, shrank, came and went between two builds.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::model::Sizes;
use super::snapshot::{Snapshot, fold};
use super::table::View;
use crate::shrink::Change;

/// The difference of two builds, matched by name.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The name of the build or the snapshot that came before.
    pub baseline: String,
    /// The total installed size.
    pub installed: Change,
    /// The total download size, if both sides measured it.
    pub download: Option<Change>,
    /// The baseline does not name rows of fewer bytes than this. Zero unless the baseline is a stored snapshot.
    pub floor: u64,
    /// For each view that both sides have, the rows that differ, largest difference first.
    pub changes: BTreeMap<View, Vec<Difference>>,
}

/// A row whose installed size differs. The row is new if `before` is zero, and gone if `after` is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The row's name, with `N` in place of each hash and serial number.
    pub name: String,
    /// The row's installed bytes.
    #[serde(flatten)]
    pub size: Change,
}

impl Difference {
    /// The change in the row's size, which is negative if the row shrank.
    pub fn growth(&self) -> i64 {
        -self.size.saved()
    }
}

impl Comparison {
    /// Compares `sizes` with an earlier build, which reports will call `baseline`.
    pub fn new(sizes: &Sizes, before: &Snapshot, baseline: &str) -> Self {
        let after = Snapshot::complete(sizes);
        let compare = |(view, mut new): (View, BTreeMap<String, u64>)| {
            let old = before.views.get(&view)?;
            // A row that the baseline folded would otherwise look new as soon as it passed the floor.
            fold(&mut new, |name, bytes| bytes / 2 < before.floor && !old.contains_key(name));
            Some((view, differences(old, new)))
        };
        Self {
            baseline: baseline.into(),
            installed: Change { before: before.total, after: after.total },
            download: before.download.zip(after.download).map(|(before, after)| Change { before, after }),
            floor: before.floor,
            changes: after.views.into_iter().filter_map(compare).collect(),
        }
    }

    /// The change in the installed size, which is negative if it shrank.
    pub fn growth(&self) -> i64 {
        -self.installed.saved()
    }

    pub(super) fn of(&self, view: View) -> &[Difference] {
        self.changes.get(&view).map_or(&[], Vec::as_slice)
    }
}

fn differences(old: &BTreeMap<String, u64>, mut new: BTreeMap<String, u64>) -> Vec<Difference> {
    let mut rows = Vec::new();
    for (name, &before) in old {
        let after = new.remove(name).unwrap_or(0);
        rows.extend((before != after).then(|| Difference { name: name.clone(), size: Change { before, after } }));
    }
    rows.extend(new.into_iter().map(|(name, after)| Difference { name, size: Change { before: 0, after } }));
    rows.sort_by_key(|row| Reverse((row.growth().unsigned_abs(), row.growth())));
    rows
}
