//! What fits one screen: the sentences and the tables that the text and the Markdown both show.

use rayon::prelude::*;

use super::Report;
use crate::shrink::Change;
use crate::size::amount::{Bytes, grouped, percent, signed};
use crate::size::compare::{Comparison, Difference};
use crate::size::gate::Limit;
use crate::size::model::{NO_LIBRARY, NOT_GENERIC, Size, Sizes, UNEXPLAINED, is_ours, is_overhead};
use crate::size::savings::{Savings, Trial};
use crate::size::sentence::Sentence;
use crate::size::snapshot::SMALLER;
use crate::size::table::{Row, Table, View};

/// The lines that the tables share. With the sentences around them, they make about forty.
const TABLE_LINES: usize = 36;
/// A table's heading, the last row that sums the rest, and the blank line between tables.
const LINES_AROUND_ROWS: usize = 3;
/// The most pieces of advice, and the most notes.
const MAX_REMARKS: usize = 5;

pub struct Screen {
    pub summary: Vec<Sentence>,
    pub tables: Vec<Grid>,
    pub remarks: Vec<Sentence>,
    pub verdicts: Vec<Sentence>,
}

/// Columns of figures, and last a column of names.
pub struct Grid {
    pub headings: Vec<&'static str>,
    pub rows: Vec<Line>,
}

pub struct Line {
    pub figures: Vec<String>,
    pub name: Sentence,
    /// A second line under the name, which is never cut.
    pub command: Option<String>,
}

impl Report {
    pub(super) fn screen(&self) -> Screen {
        let Self { sizes, comparison, checks } = self;
        let mut tables = Vec::new();
        match (comparison, &sizes.savings) {
            (Some(comparison), _) => tables.extend(changes(comparison)),
            (None, None) => tables.extend(largest(sizes)),
            (None, Some(_)) => {}
        }
        tables.extend(sizes.savings.iter().flat_map(|savings| savings_table(sizes, savings)));
        let mut remarks = sizes.notes[..sizes.notes.len().min(MAX_REMARKS)].to_vec();
        if let left_out @ 1.. = sizes.notes.len() - remarks.len() {
            remarks.push(Sentence::new(format!("The JSON and the HTML have {left_out} more such notes.")));
        }
        remarks.extend(sizes.savings.iter().flat_map(advice));
        let mut verdicts: Vec<_> = checks.iter().map(|check| check.message.clone()).collect();
        let is_of_snapshot = comparison.as_ref().is_some_and(|comparison| comparison.floor > 0);
        if is_of_snapshot && checks.iter().any(|check| !check.passed && check.limit == Limit::MaxGrowth) {
            verdicts.push(
                Sentence::new("To accept the growth, write the snapshot again with ").quote("--update").words("."),
            );
        }
        Screen { summary: self.summary(), tables, remarks, verdicts }
    }

    fn summary(&self) -> Vec<Sentence> {
        let (sizes, Size { installed, download }) = (&self.sizes, self.sizes.total());
        let download = if sizes.has_download { format!(", {} to download", Bytes(download)) } else { String::new() };
        let totals = format!(": {} installed ({} bytes){download}", Bytes(installed), grouped(installed));
        let unexplained = format!("; {} unexplained.", percent(sizes.unexplained(), installed));
        let mut summary = vec![Sentence::default().quote(&sizes.title).words(totals + &unexplained)];
        if sizes.unnamed() > installed / 20 {
            let share = percent(sizes.unnamed(), installed);
            summary.push(Sentence::new(format!("{share} is in functions without names; --dsym would name them.")));
        }
        summary.extend(self.comparison.as_ref().map(growth_summary));
        summary
    }
}

fn growth_summary(comparison: &Comparison) -> Sentence {
    let show = |Change { before, after }| match after.abs_diff(before) {
        0 => "+0 B".into(),
        bytes => format!("{} ({})", signed(after as i64 - before as i64), percent(bytes, before)),
    };
    let download = comparison.download.map(|change| format!(", {} to download", show(change))).unwrap_or_default();
    Sentence::new("Since ")
        .quote(&comparison.baseline)
        .words(format!(": {} installed{download}.", show(comparison.installed)))
}

/// Cuts the tables down to the lines that there are. Files, symbols and groups get twice the others' share.
fn share_lines<T>(tables: &mut [Candidates<T>]) {
    let mut left = TABLE_LINES.saturating_sub(LINES_AROUND_ROWS * tables.len());
    let mut limits = vec![0; tables.len()];
    let turns = |view| if matches!(view, View::Symbol | View::Group | View::File) { 2 } else { 1 };
    for _ in 0..TABLE_LINES {
        for (limit, table) in limits.iter_mut().zip(&*tables) {
            let more = turns(table.view).min(table.rows.len() - *limit).min(left);
            (*limit, left) = (*limit + more, left - more);
        }
    }
    tables.iter_mut().zip(limits).for_each(|(table, limit)| table.rows.truncate(limit));
}

/// A row gets no line of its own if it is only a remainder, or if another table shows it.
fn is_worth_a_line(view: View, name: &str) -> bool {
    let is_shown_elsewhere = view == View::Symbol && is_overhead(name);
    !is_shown_elsewhere && ![SMALLER, NOT_GENERIC, NO_LIBRARY].contains(&name)
}

/// The rows of a view that the screen may show.
struct Candidates<T> {
    view: View,
    rows: Vec<T>,
    /// How many rows the whole view has.
    count: usize,
}

impl Candidates<Row> {
    /// `None` if the table would say nothing, as that of one file or of a C program's namespaces would.
    fn largest(sizes: &Sizes, view: View) -> Option<Self> {
        // Spare rows are fetched, since some of the largest are dropped below, and each file may add such a row.
        let Table { mut rows, folded, .. } = sizes.table(view, 2 * TABLE_LINES + sizes.files.len());
        let count = rows.len() + folded;
        rows.retain(|row| is_worth_a_line(view, &row.name) && row.file.as_ref() != Some(&row.name));
        let says_something = match view {
            View::File => sizes.holds_files,
            View::Library => sizes.knows_libraries(),
            View::Generic | View::Group => rows.iter().any(|row| !is_ours(&row.name)),
            View::Symbol | View::Section => true,
        };
        says_something.then_some(Self { view, rows, count })
    }
}

fn largest(sizes: &Sizes) -> Vec<Grid> {
    let (total, has_download) = (sizes.total(), sizes.has_download);
    let mut tables: Vec<_> = View::ALL.into_par_iter().filter_map(|view| Candidates::largest(sizes, view)).collect();
    tables.sort_by_key(|table| table.view != View::File);
    share_lines(&mut tables);
    let line = |size: Size, name| {
        let download = has_download.then(|| Bytes(size.download).to_string());
        let figures = [Bytes(size.installed).to_string(), percent(size.installed, total.installed)];
        Line { figures: figures.into_iter().chain(download).collect(), name, command: None }
    };
    let grid = |Candidates { view, rows: shown, count }: Candidates<Row>| {
        let name = |row: &Row| match (view, row.file.as_deref().and_then(|file| file.rsplit('/').next())) {
            (_, Some(file)) => Sentence::default().quote(&row.name).words(" in ").quote(file),
            (View::Generic, _) => Sentence::new(format!("{} × ", row.symbols)).quote(&row.name),
            _ => Sentence::default().quote(&row.name),
        };
        let mut rows: Vec<_> = shown.iter().map(|row| line(row.size, name(row))).collect();
        let unexplained = (view == View::Symbol).then(|| sizes.unexplained_size());
        let rest = total - shown.iter().map(|row| row.size).chain(unexplained).sum();
        let tail = match view {
            View::Generic => "everything else".into(),
            _ => format!("{} more", grouped((count - shown.len()) as u64)),
        };
        rows.extend((rest != Size::default()).then(|| line(rest, Sentence::new(tail))));
        rows.extend(unexplained.map(|size| line(size, Sentence::default().quote(UNEXPLAINED))));
        let headings = ["Installed", "Share"].into_iter().chain(has_download.then_some("Download"));
        Grid { headings: headings.chain([view.heading()]).collect(), rows }
    };
    tables.into_iter().map(grid).collect()
}

fn changes(comparison: &Comparison) -> Vec<Grid> {
    let candidates = |view| {
        let rows: Vec<_> = comparison.of(view).iter().filter(|row| is_worth_a_line(view, &row.name)).collect();
        let says_something = rows.iter().any(|row| view != View::Group || !is_ours(&row.name));
        says_something.then(|| Candidates { view, rows, count: comparison.of(view).len() })
    };
    let mut tables: Vec<_> = View::ALL.into_iter().filter_map(candidates).collect();
    share_lines(&mut tables);
    let line = |row: &&Difference| {
        let absent = if comparison.floor == 0 { "new".into() } else { format!("< {}", Bytes(comparison.floor)) };
        let show = |bytes, absent| if bytes == 0 { absent } else { Bytes(bytes).to_string() };
        let figures = vec![signed(row.growth()), show(row.size.before, absent), show(row.size.after, "gone".into())];
        Line { figures, name: Sentence::default().quote(&row.name), command: None }
    };
    let grid = |Candidates { view, rows: shown, count }: Candidates<&Difference>| {
        let mut rows: Vec<_> = shown.iter().map(line).collect();
        if count > shown.len() {
            let rest = comparison.growth() - shown.iter().map(|row| row.growth()).sum::<i64>();
            let tail = match comparison.floor {
                0 => format!("{} more", grouped((count - shown.len()) as u64)),
                _ => "everything else".into(),
            };
            let figures = vec![signed(rest), String::new(), String::new()];
            rows.push(Line { figures, name: Sentence::new(tail), command: None });
        }
        Grid { headings: vec!["Change", "Before", "After", view.heading()], rows }
    };
    tables.into_iter().map(grid).collect()
}

fn savings_table(sizes: &Sizes, savings: &Savings) -> Option<Grid> {
    let total = sizes.total();
    let cells = |before: u64, after: u64| {
        let sign = ["-", "", "+"][(after.cmp(&before) as i8 + 1) as usize];
        [Bytes(after).to_string(), format!("{sign}{}", percent(after.abs_diff(before), before))]
    };
    let line = |trial: &Trial| {
        let download = sizes.has_download.then(|| cells(total.download, trial.size.download));
        let figures = [cells(total.installed, trial.size.installed)].into_iter().chain(download).flatten().collect();
        let name = Sentence::default().quote(trial.name).words(format!(": {}", trial.cost));
        Line { figures, name, command: Some(trial.command.clone()) }
    };
    let download = sizes.has_download.then_some(["Download", "Change"]);
    let headings =
        [["Installed", "Change"]].into_iter().chain(download).flatten().chain(["Step, its cost and its command"]);
    let rows: Vec<_> = savings.trials.iter().map(line).collect();
    (!rows.is_empty()).then(|| Grid { headings: headings.collect(), rows })
}

fn advice(savings: &Savings) -> impl Iterator<Item = Sentence> {
    savings.advice.iter().take(MAX_REMARKS).map(|advice| {
        let mut sentence = Sentence::new(format!("The build could save {}. ", Bytes(advice.bytes)));
        sentence.0.extend(advice.message.0.iter().cloned());
        sentence
    })
}
