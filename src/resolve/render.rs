//! A listing's rows as text or JSON. `std::fmt` would take most of the run, so what repeats is
//! rendered once and numbers are written directly.

use std::ptr;

use super::Entry;
use crate::reloc::Kind;
use crate::text::{HEX_DIGITS, printable, push_hex};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    Text,
    Json,
}

/// The rendered rows of one part of a listing.
pub(super) struct Rows {
    out: Text,
    /// The file and section of the last row, if there was one.
    heading: Option<(String, Vec<u8>)>,
    /// How each JSON row under that heading opens.
    opening: Text,
    formulas: Vec<(&'static Kind, String)>,
}

impl Rows {
    pub fn new(style: Style) -> Self {
        let empty = || Text { style, bytes: Vec::new() };
        Self { out: empty(), heading: None, opening: empty(), formulas: Vec::new() }
    }

    pub fn text(&self) -> &[u8] {
        &self.out.bytes
    }

    pub fn clear(&mut self) {
        self.out.bytes.clear();
        self.heading = None;
    }

    pub fn push(&mut self, entry: &Entry) {
        if !self.heading.as_ref().is_some_and(|(file, section)| file == entry.file && section == entry.section) {
            self.start_section(entry);
        }
        let index = self.formulas.iter().position(|known| ptr::eq(known.0, entry.kind)).unwrap_or_else(|| {
            self.formulas.push((entry.kind, entry.kind.formula.to_string()));
            self.formulas.len() - 1
        });
        let formula = &self.formulas[index].1;
        match self.out.style {
            Style::Text => self.out.text_row(entry, formula),
            Style::Json => {
                self.out.bytes.extend_from_slice(&self.opening.bytes);
                self.out.json_row(entry, formula);
            }
        }
    }

    fn start_section(&mut self, entry: &Entry) {
        self.heading = Some((entry.file.into(), entry.section.into()));
        self.opening.bytes.clear();
        let file = entry.file.as_bytes();
        match self.out.style {
            Style::Text => self.out.put("\n").name(file).put(" ").name(entry.section).put(":\n"),
            Style::Json => self.opening.put(",\n{\"file\":").name(file).put(",\"section\":").name(entry.section),
        };
    }
}

struct Text {
    style: Style,
    bytes: Vec<u8>,
}

impl Text {
    fn text_row(&mut self, entry: &Entry, formula: &str) {
        const PADDING: &str = "                                 ";
        let (name, addend) = (entry.kind.name, entry.operands.a);
        self.put("  ").hex(entry.operands.p.0).put("  ").put(name).put(&PADDING[name.len().min(PADDING.len() - 1)..]);
        self.name(entry.referent);
        if let Some(minus) = entry.minus {
            self.put(" - ").name(minus);
        }
        if addend != 0 {
            self.put(if addend < 0 { " - " } else { " + " }).hex(addend.unsigned_abs());
        }
        if let Some(through) = entry.through {
            self.put(" (").put(through).put(")");
        }
        self.put(": ").put(formula).put(" = ").signed_hex(entry.value());
        if !entry.before.is_empty() {
            self.put(", ").dump(entry.before).put(" -> ").dump(entry.after);
        }
        self.put("\n");
    }

    fn json_row(&mut self, entry: &Entry, formula: &str) {
        self.put(",\"offset\":").put(itoa::Buffer::new().format(entry.offset));
        self.put(",\"place\":\"").hex(entry.operands.p.0).put("\",\"kind\":\"").put(entry.kind.name);
        self.put("\",\"referent\":").name(entry.referent);
        if let Some(minus) = entry.minus {
            self.put(",\"minus\":").name(minus);
        }
        if let Some(through) = entry.through {
            self.put(",\"through\":\"").put(through).put("\"");
        }
        self.put(",\"addend\":").put(itoa::Buffer::new().format(entry.operands.a));
        self.put(",\"formula\":\"").put(formula).put("\",\"value\":\"").signed_hex(entry.value());
        self.put("\",\"before\":\"").dump(entry.before).put("\",\"after\":\"").dump(entry.after).put("\"}");
    }

    #[inline]
    fn put(&mut self, text: &str) -> &mut Self {
        self.bytes.extend_from_slice(text.as_bytes());
        self
    }

    /// A name from an input, escaped for the style.
    fn name(&mut self, name: &[u8]) -> &mut Self {
        match self.style {
            // This avoids `all`, whose early exit would keep the loop from being vectorised.
            Style::Text if name.iter().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~')) => {
                self.bytes.extend_from_slice(name);
            }
            Style::Text => self.bytes.extend_from_slice(printable(&String::from_utf8_lossy(name)).as_bytes()),
            Style::Json => {
                serde_json::to_writer(&mut self.bytes, &String::from_utf8_lossy(name))
                    .expect("memory takes any string");
            }
        }
        self
    }

    #[inline]
    fn hex(&mut self, number: u64) -> &mut Self {
        push_hex(&mut self.bytes, number);
        self
    }

    fn signed_hex(&mut self, number: i64) -> &mut Self {
        if number < 0 {
            self.put("-");
        }
        self.hex(number.unsigned_abs())
    }

    /// Bytes in the order of the file.
    #[inline]
    fn dump(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes
            .extend(bytes.iter().flat_map(|&byte| [byte >> 4, byte & 15].map(|half| HEX_DIGITS[usize::from(half)])));
        self
    }
}

/// Bytes in the order of the file, as a listing shows them.
pub(super) fn dump(bytes: &[u8]) -> String {
    let mut text = Text { style: Style::Text, bytes: Vec::new() };
    String::from_utf8_lossy(&text.dump(bytes).bytes).into_owned()
}
