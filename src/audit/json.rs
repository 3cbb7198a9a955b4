//! A listing as one JSON document, with a line for each function and each entry.

use std::io::{self, Write};

use super::listing::{Class, Entry, Function, Listing};
use super::output::Buffer;

impl Listing<'_> {
    /// Writes the listing as JSON.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let totals = serde_json::to_string_pretty(&self.totals())?;
        write!(out, "{},\n  \"functions\": [", totals.trim_end_matches(['\n', '}']))?;
        // Each item starts with a comma, which the first must lose.
        self.write_functions(out, 1, |buffer, function, _| self.function_json(buffer, function))?;
        write!(out, "\n  ],\n  \"entries\": [")?;
        let classes: Vec<_> = self.classes.iter().map(class_json).collect();
        self.write_functions(out, 1, |buffer, function, entries| {
            let mut name = 0..0;
            for entry in entries {
                let start = buffer.text(",\n{\"address\":\"").addr(entry.addr).text("\",\"function\":").0.len();
                if name.is_empty() {
                    name = start..buffer.json(&self.label(function)).0.len();
                } else {
                    buffer.0.extend_from_within(name.clone());
                }
                self.entry_json(buffer.text(&classes[entry.class as usize]), entry);
            }
        })?;
        writeln!(out, "\n  ]\n}}")
    }

    /// Writes the JSON of [`Listing::write_json`] without its functions and entries.
    pub fn write_json_summary(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut *out, &self.totals())?;
        writeln!(out)
    }

    fn function_json(&self, buffer: &mut Buffer, function: &Function) {
        buffer.text(",\n{\"address\":\"").addr(function.range.start).text("\",\"size\":").number(function.size());
        buffer.text(",\"names\":[");
        for (index, name) in self.names_of(function).iter().enumerate() {
            buffer.text(if index > 0 { "," } else { "" }).json(&name.text);
        }
        buffer.text("],\"object\":").json(&function.owner.map(|owner| &self.owners[owner as usize]));
        let target = function.thunk_to.map(|target| self.label(&self.functions[target as usize]));
        buffer.text(",\"branches_to\":").json(&target).text("}");
    }

    fn entry_json(&self, buffer: &mut Buffer, entry: &Entry) {
        buffer.number(entry.removed).text(",\"referent\":");
        match self.referent_of(entry) {
            Some(referent) => buffer.json(&referent.name).text(",\"target\":\"").addr(referent.addr).text("\""),
            None => buffer.text("null,\"target\":null"),
        };
        if let Some(detail) = &entry.detail {
            buffer.text(",\"detail\":").json(detail);
        }
        buffer.text(",\"words\":[");
        for (index, word) in self.words_of(entry).iter().enumerate() {
            buffer.text(if index > 0 { ",{\"address\":\"" } else { "{\"address\":\"" }).addr(word.addr);
            // Assembly holds nothing that JSON escapes.
            buffer.text("\",\"before\":\"").instruction(word.before, word.addr);
            if word.before == word.after {
                buffer.text("\",\"after\":null}");
            } else {
                buffer.text("\",\"after\":\"").instruction(word.after, word.addr).text("\"}");
            }
        }
        buffer.text("]}");
    }
}

fn class_json(class: &Class) -> String {
    let [kind, verdict, reason] =
        [serde_json::json!(class.kind), serde_json::json!(class.verdict), serde_json::json!(class.reason)];
    format!(",\"kind\":{kind},\"verdict\":{verdict},\"reason\":{reason},\"removed\":")
}
