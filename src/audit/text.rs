//! A listing for the terminal: each function with its entries, then the totals.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::listing::{Class, Entry, Function, Listing, Shown, Verdict, name_of};
use super::output::Buffer;
use super::totals::{Count, Totals};
use crate::text::printable;

/// The width of the column that shows each instruction as it was.
const BEFORE_WIDTH: usize = 32;
/// How many functions a summary names.
const SUMMARY_FUNCTIONS: usize = 8;

impl Listing<'_> {
    /// Writes the listing as text, in which every name is printable.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let classes: Vec<_> = self.classes.iter().map(class_text).collect();
        self.write_functions(out, 0, |buffer, function, entries| {
            let is_folded = function.names.len() > 1 || function.thunk_to.is_some();
            if !entries.is_empty() || function.shown == Shown::Requested || is_folded && self.same_code.is_none() {
                self.heading(buffer, function, entries);
                entries.iter().for_each(|entry| self.entry_text(buffer, entry, &classes[entry.class as usize]));
                buffer.text("\n");
            }
        })?;
        write_totals(out, &self.totals())
    }

    /// Writes the functions that lose the most code and then the totals, without the listing.
    pub fn write_summary(&self, out: &mut dyn Write) -> io::Result<()> {
        let saved = |entries: &[Entry]| entries.iter().map(|entry| 4 * i64::from(entry.removed)).sum::<i64>();
        let functions = self.by_function(0..self.functions.len()).map(|(function, entries)| (saved(entries), function));
        let mut functions: Vec<_> = functions.filter(|(saved, _)| *saved > 0).collect();
        functions.sort_by_key(|(saved, _)| Reverse(*saved));
        if !functions.is_empty() {
            writeln!(out, "{:>13}{:>10}  Function", "Bytes removed", "of")?;
            for (saved, function) in functions.iter().take(SUMMARY_FUNCTIONS) {
                writeln!(out, "{saved:>13}{:>10}  {}", function.size(), printable(&self.label(function)))?;
            }
            if let Some(rest @ [_, ..]) = functions.get(SUMMARY_FUNCTIONS..) {
                let size: u64 = rest.iter().map(|(_, function)| function.size()).sum();
                writeln!(
                    out,
                    "{:>13}{size:>10}  {} more",
                    rest.iter().map(|(saved, _)| saved).sum::<i64>(),
                    rest.len()
                )?;
            }
            writeln!(out)?;
        }
        write_totals(out, &self.totals())
    }

    fn heading(&self, buffer: &mut Buffer, function: &Function, entries: &[Entry]) {
        buffer.text(&printable(&self.label(function)));
        if let Some(owner) = function.owner {
            buffer.text("  in ").text(&printable(short_owner(&self.owners[owner as usize])));
        }
        buffer.text("\n");
        for alias in self.aliases_of(function) {
            buffer.text("  also named ").text(&printable(&alias.text)).text("\n");
        }
        if let Some(target) = function.thunk_to {
            buffer
                .text("  only branches to ")
                .text(&printable(&self.label(&self.functions[target as usize])))
                .text("\n");
        } else if entries.is_empty() && function.shown == Shown::Requested {
            buffer.text("  nothing here is a candidate\n");
        }
    }

    fn entry_text(&self, buffer: &mut Buffer, entry: &Entry, class: &str) {
        buffer.text("  ").addr(entry.addr).text(class);
        if let Some(referent) = self.referent_of(entry) {
            buffer.text("  ").text(&printable(&referent.name));
        }
        let words = self.words_of(entry);
        if words.is_empty() && entry.removed != 0 {
            buffer.text("  (").number(i64::from(entry.removed) * 4).text(" bytes saved)");
        }
        buffer.0.truncate(buffer.0.trim_ascii_end().len());
        buffer.text("\n");
        if let Some(detail) = &entry.detail {
            buffer.text("      ").text(&printable(detail)).text("\n");
        }
        for word in words.iter().filter(|word| word.before != word.after) {
            let start = buffer.text("      ").addr(word.addr).text("  ").0.len();
            let end = buffer.instruction(word.before, word.addr).0.len();
            buffer.0.resize(end.max(start + BEFORE_WIDTH), b' ');
            buffer.text(" -> ").instruction(word.after, word.addr).text("\n");
        }
    }
}

/// `dir/lib.a(x.o)` becomes `lib.a(x.o)`.
fn short_owner(name: &str) -> &str {
    let path = name.rfind('(').filter(|_| name.ends_with(')')).map_or(name, |member| &name[..member]);
    &name[path.rfind('/').map_or(0, |slash| slash + 1)..]
}

fn class_text(class: &Class) -> String {
    let verdict = match (&class.reason, class.verdict) {
        (Some(reason), verdict) => format!("{}: {reason}", name_of(verdict)),
        (None, Verdict::Vouched) => "vouched by a hint".into(),
        (None, verdict) => name_of(verdict),
    };
    format!("  {:<13}  {verdict:<21}", class.kind)
}

fn write_totals(out: &mut dyn Write, totals: &Totals<'_>) -> io::Result<()> {
    for protected in totals.protected {
        let (range, reason) = (&protected.range, protected.reason);
        writeln!(out, "protected: {}-{}: {reason}: {}", range.start, range.end, reason.explanation())?;
    }
    if totals.total.entries > 0 {
        writeln!(out, "{:<16}{:>10}{:>11}{:>15}{:>10}", "Kind", "entries", "rewritten", "words changed", "removed")?;
        for (kind, count) in totals.kinds.iter().map(|row| (row.kind, row.count)).chain([("total", totals.total)]) {
            let Count { entries, rewritten, changed_words, removed } = count;
            writeln!(out, "  {kind:<14}{entries:>10}{rewritten:>11}{changed_words:>15}{removed:>10}")?;
        }
        writeln!(out)?;
    }
    for (&verdict, count) in &totals.verdicts {
        writeln!(out, "{count:>8} {}", name_of(verdict))?;
        for row in totals.reasons.iter().filter(|row| row.verdict == verdict) {
            let explanation = row.explanation.map(|text| format!(": {text}")).unwrap_or_default();
            writeln!(out, "{:>12} {}{explanation}", row.count, row.reason)?;
        }
    }
    totals.unexplained.iter().try_for_each(|text| writeln!(out, "unexplained: {}", printable(text)))?;
    totals.notes.iter().try_for_each(|text| writeln!(out, "note: {text}"))?;
    if totals.code.saved() != 0 {
        writeln!(out, "The code goes from {} to {} bytes.", totals.code.before, totals.code.after)?;
    }
    match totals.same_code {
        Some(true) => writeln!(out, "The code is the same."),
        Some(false) => writeln!(out, "The code differs."),
        None if totals.code.saved() != 0 => Ok(()),
        None => writeln!(out, "Instructions that would be removed: {}.", totals.total.removed),
    }
}
