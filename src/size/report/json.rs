//! The report as one JSON document, with every row of every view.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::Report;
use crate::size::compare::Comparison;
use crate::size::gate::Check;
use crate::size::model::Size;
use crate::size::savings::Savings;
use crate::size::sentence::Sentence;
use crate::size::table::{Row, View};
use crate::text::JSON_VERSION;

/// All of a report but its rows, which the page takes in another form.
#[derive(Serialize)]
pub struct Overview<'a> {
    version: u32,
    title: &'a str,
    passed: bool,
    checks: &'a [Check],
    total: Size,
    has_download: bool,
    unexplained: u64,
    unnamed: u64,
    notes: &'a [Sentence],
    savings: Option<&'a Savings>,
    comparison: Option<&'a Comparison>,
}

impl Report {
    pub(super) fn overview(&self) -> Overview<'_> {
        let sizes = &self.sizes;
        Overview {
            version: JSON_VERSION,
            title: &sizes.title,
            passed: self.passed(),
            checks: &self.checks,
            total: sizes.total(),
            has_download: sizes.has_download,
            unexplained: sizes.unexplained(),
            unnamed: sizes.unnamed(),
            notes: &sizes.notes,
            savings: sizes.savings.as_ref(),
            comparison: self.comparison.as_ref(),
        }
    }

    /// Writes the report as JSON, with whole names and no row folded.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct Document<'a> {
            #[serde(flatten)]
            overview: Overview<'a>,
            rows: BTreeMap<View, Vec<Row>>,
        }
        let rows = View::ALL.into_iter().map(|view| (view, self.sizes.table(view, usize::MAX).rows)).collect();
        serde_json::to_writer_pretty(&mut *out, &Document { overview: self.overview(), rows })?;
        writeln!(out)
    }
}
