//! The report for a terminal.

use std::io::{self, Write};

use super::Report;
use super::screen::Grid;
use crate::size::names::shorten;
use crate::text::printable;

/// Wide enough for `Installed` and for `< 4.10 KB`, so that the columns of all tables line up.
const FIGURE_WIDTH: usize = 9;
/// However narrow the terminal is, a name gets this many characters.
const MIN_NAME_WIDTH: usize = 24;

impl Report {
    /// Writes about one screen of text, in which every name is printable. A name that would pass
    /// `width` columns loses its middle.
    pub fn write_text(&self, out: &mut dyn Write, width: usize) -> io::Result<()> {
        let screen = self.screen();
        screen.summary.iter().try_for_each(|sentence| writeln!(out, "{}", printable(&sentence.to_string())))?;
        screen.tables.iter().try_for_each(|table| write_grid(out, table, width))?;
        if !screen.remarks.is_empty() || !screen.verdicts.is_empty() {
            writeln!(out)?;
        }
        let mut last = screen.remarks.iter().chain(&screen.verdicts);
        last.try_for_each(|sentence| writeln!(out, "{}", printable(&sentence.to_string())))
    }
}

fn write_grid(out: &mut dyn Write, Grid { headings, rows }: &Grid, width: usize) -> io::Result<()> {
    let (name_heading, headings) = headings.split_last().expect("a table has a column of names");
    let figures = |cells: &mut dyn Iterator<Item = &str>| cells.map(|cell| format!("{cell:>FIGURE_WIDTH$} ")).collect();
    let heading: String = figures(&mut headings.iter().copied());
    writeln!(out, "\n{heading} {name_heading}")?;
    let indent = heading.len() + 1;
    for row in rows {
        let (cells, name) = (figures(&mut row.figures.iter().map(String::as_str)), row.name.to_string());
        match &row.command {
            Some(command) => writeln!(out, "{cells} {name}\n{:indent$}$ {}", "", printable(command)),
            None => writeln!(
                out,
                "{cells} {}",
                shorten(&printable(&name), width.saturating_sub(indent).max(MIN_NAME_WIDTH))
            ),
        }?;
    }
    Ok(())
}
