//! The report as a comment on a pull request.
//!
//! Every name stands in a code span, where GitHub makes nothing of markup, `@mentions` or links.

use std::io::{self, Write};

use super::Report;
use super::screen::Grid;
use crate::size::names::shorten;
use crate::size::sentence::{Sentence, Span};
use crate::text::printable;

/// A comment may have 65,536 characters, which a few templates' names could use up.
const MAX_NAME_LEN: usize = 400;
/// How many tables are shown at once. The others are folded into a `<details>` element.
const OPEN_TABLES: usize = 2;

impl Report {
    /// Writes the report in GitHub's Markdown.
    pub fn write_markdown(&self, out: &mut dyn Write) -> io::Result<()> {
        let screen = self.screen();
        writeln!(out, "### Size of {}", code(&self.sizes.title))?;
        let mut sentences = screen.verdicts.iter().chain(&screen.summary);
        sentences.try_for_each(|sentence| writeln!(out, "\n{}", render(sentence)))?;
        let open = if self.sizes.savings.is_some() { screen.tables.len() } else { OPEN_TABLES };
        let (open, folded) = screen.tables.split_at(open.min(screen.tables.len()));
        open.iter().try_for_each(|table| write_grid(out, table))?;
        if !folded.is_empty() {
            writeln!(out, "\n<details><summary>More tables</summary>")?;
            folded.iter().try_for_each(|table| write_grid(out, table))?;
            writeln!(out, "\n</details>")?;
        }
        screen.remarks.iter().try_for_each(|sentence| writeln!(out, "\n{}", render(sentence)))
    }
}

fn write_grid(out: &mut dyn Write, Grid { headings, rows }: &Grid) -> io::Result<()> {
    writeln!(out, "\n| {} |\n|{}---|", headings.join(" | "), "--:|".repeat(headings.len() - 1))?;
    for row in rows {
        let command = row.command.as_deref().map(|command| format!("<br>{}", span(&printable(command))));
        // In a table, a bar ends the cell even inside a code span.
        let name = (render(&row.name) + &command.unwrap_or_default()).replace('|', "\\|");
        writeln!(out, "| {} | {name} |", row.figures.join(" | ").replace('<', "&lt;"))?;
    }
    Ok(())
}

fn render(Sentence(spans): &Sentence) -> String {
    let part = |span: &Span| match span {
        Span::Words(words) => words.clone(),
        Span::Quoted(name) => code(name),
    };
    spans.iter().map(part).collect()
}

fn code(name: &str) -> String {
    span(&shorten(&printable(name), MAX_NAME_LEN))
}

/// A code span, fenced by more backticks than `text` has in a row. Markdown drops the spaces that keep the
/// fence apart from a backtick in the text.
fn span(text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, space) = ("`".repeat(longest_run + 1), if longest_run > 0 || text.is_empty() { " " } else { "" });
    format!("{fence}{space}{text}{space}{fence}")
}
