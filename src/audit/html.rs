//! A listing as the lower part of the page that [`crate::size`] writes. The data goes in columns,
//! which a browser parses quickly.

use std::borrow::Cow;
use std::io::{self, Write};

use foldhash::HashMap;
use serde::Serialize;

use super::listing::{Class, Entry, Function, Listing};
use super::output::Buffer;
use super::totals::Totals;
use crate::addr::Addr;
use crate::arm64::{Insn, Reg};
use crate::size::{Gate, Report, Rewrites, Sizes, measure_input};
use crate::text::printable;

#[derive(Serialize)]
struct Data<'a> {
    totals: Totals<'a>,
    /// The offsets of functions count from this address.
    base: Addr,
    classes: &'a [Class],
    #[serde(flatten)]
    columns: Columns<'a>,
}

/// A text is an index into `texts`. Entries follow the order of their functions, and words that of their entries.
#[derive(Default, Serialize)]
struct Columns<'a> {
    texts: Vec<Cow<'a, str>>,
    #[serde(skip)]
    indices: HashMap<Cow<'a, str>, u32>,
    /// The texts of `adrp`s, by register and page. Nearly every entry has one, and few are distinct.
    #[serde(skip)]
    pages: HashMap<(Reg, Addr), u32>,
    function_name: Vec<u32>,
    function_aliases: Vec<u32>,
    function_offset: Vec<i64>,
    function_entries: Vec<usize>,
    /// Counted from the start of the entry's function.
    entry_offset: Vec<i64>,
    entry_class: Vec<u32>,
    entry_referent: Vec<u32>,
    entry_detail: Vec<u32>,
    entry_removed: Vec<i32>,
    entry_words: Vec<usize>,
    /// Counted from the address of the word's entry.
    word_offset: Vec<i64>,
    word_before: Vec<u32>,
    word_after: Vec<u32>,
}

impl Listing<'_> {
    /// Writes the listing as an HTML page that needs no other file, with the sizes of the image above it.
    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        let base = self.functions.first().map_or(Addr(0), |function| function.range.start);
        let mut columns = Columns::default();
        columns.indices.reserve(self.functions.len() + self.referents.len());
        columns.text("".into());
        let referents: Vec<_> =
            self.referents.iter().map(|referent| columns.text(referent.name.as_str().into())).collect();
        for (function, entries) in self.by_function(0..self.functions.len()) {
            columns.add_function(self, function, entries.len(), base);
            entries.iter().for_each(|entry| columns.add_entry(self, function, entry, &referents));
        }
        let data = Data { totals: self.totals(), base, classes: &self.classes, columns };
        let (markup, script) = (include_str!("page/rewrites.html"), include_str!("page/rewrites.js"));
        let sizes = self.sizes().map_err(io::Error::other)?;
        Report::new(sizes, None, &Gate::default()).write_page(out, Some(Rewrites { markup, script, data }))
    }

    fn sizes(&self) -> crate::Result<Sizes> {
        let Some((input, options)) = &self.measurable else { return Ok(Sizes::default()) };
        let saved = |entry: &Entry| (self.functions[entry.function as usize].range.start, 4 * i64::from(entry.removed));
        measure_input(input, options, self.entries.iter().map(saved))
    }
}

impl<'a> Columns<'a> {
    fn text(&mut self, text: Cow<'a, str>) -> u32 {
        *self.indices.entry(text).or_insert_with_key(|text| {
            self.texts.push(match *text {
                Cow::Borrowed(text) => printable(text),
                Cow::Owned(ref text) => printable(text).into_owned().into(),
            });
            self.texts.len() as u32 - 1
        })
    }

    fn instruction(&mut self, word: u32, pc: Addr) -> u32 {
        let page = match Insn::decode(word, pc) {
            Insn::Adrp { rd, page } => Some((rd, page)),
            _ => None,
        };
        page.and_then(|page| self.pages.get(&page).copied()).unwrap_or_else(|| {
            let index =
                self.text(String::from_utf8_lossy(&Buffer::default().instruction(word, pc).0).into_owned().into());
            self.pages.extend(page.map(|page| (page, index)));
            index
        })
    }

    fn add_function(&mut self, listing: &'a Listing<'_>, function: &Function, entries: usize, base: Addr) {
        let aliases: Vec<&str> = listing.aliases_of(function).iter().map(|name| &*name.text).collect();
        let (name, aliases) = (self.text(listing.label(function)), self.text(aliases.join("; ").into()));
        self.function_name.push(name);
        self.function_aliases.push(aliases);
        self.function_offset.push(function.range.start - base);
        self.function_entries.push(entries);
    }

    fn add_entry(&mut self, listing: &Listing<'_>, function: &Function, entry: &'a Entry, referents: &[u32]) {
        let detail = entry.detail.as_ref().map_or(0, |detail| self.text((**detail).into()));
        self.entry_offset.push(entry.addr - function.range.start);
        self.entry_class.push(entry.class);
        self.entry_referent.push(entry.referent.map_or(0, |index| referents[index as usize]));
        self.entry_detail.push(detail);
        self.entry_removed.push(entry.removed);
        self.entry_words.push(entry.words.len());
        for word in listing.words_of(entry) {
            let before = self.instruction(word.before, word.addr);
            let after = if word.before == word.after { 0 } else { self.instruction(word.after, word.addr) };
            self.word_offset.push(word.addr - entry.addr);
            self.word_before.push(before);
            self.word_after.push(after);
        }
    }
}
