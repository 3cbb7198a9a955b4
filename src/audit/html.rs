//! A listing as one self-contained page. The data goes in columns, which a browser parses quickly,
//! and the page's script draws only what is in view.

use std::borrow::Cow;
use std::io::{self, Write};

use foldhash::HashMap;
use serde::Serialize;

use super::listing::{Class, Entry, Function, Listing};
use super::output::Buffer;
use super::text::short_owner;
use super::totals::Totals;
use crate::addr::Addr;
use crate::text::printable;

#[derive(Serialize)]
struct Page<'a> {
    totals: Totals<'a>,
    /// Other addresses count from here.
    base: Addr,
    classes: &'a [Class],
    owners: Vec<&'a str>,
    #[serde(flatten)]
    columns: Columns,
}

/// A text is an index into `texts`. Entries follow the order of their functions, and words that of their entries.
#[derive(Default, Serialize)]
struct Columns {
    texts: Vec<String>,
    #[serde(skip)]
    indices: HashMap<String, u32>,
    function_name: Vec<u32>,
    function_aliases: Vec<u32>,
    function_offset: Vec<i64>,
    function_size: Vec<u64>,
    function_owner: Vec<i64>,
    function_entries: Vec<usize>,
    /// From the function.
    entry_offset: Vec<i64>,
    entry_class: Vec<u32>,
    entry_referent: Vec<u32>,
    entry_detail: Vec<u32>,
    entry_removed: Vec<i32>,
    entry_words: Vec<usize>,
    /// From the entry.
    word_offset: Vec<i64>,
    word_before: Vec<u32>,
    word_after: Vec<u32>,
}

impl Listing<'_> {
    /// Writes the listing as an HTML page that needs no other file.
    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        let base = self.functions.first().map_or(Addr(0), |function| function.range.start);
        let mut columns = Columns::default();
        columns.text("");
        let referents: Vec<_> = self.referents.iter().map(|referent| columns.text(&referent.name)).collect();
        for (function, entries) in self.by_function(0..self.functions.len()) {
            columns.add_function(self, function, entries.len(), base);
            entries.iter().for_each(|entry| columns.add_entry(self, function, entry, &referents));
        }
        let owners = self.owners.iter().map(|name| short_owner(name)).collect();
        let page = Page { totals: self.totals(), base, classes: &self.classes, owners, columns };
        // With no `<`, no name can end the script element or open a comment in it.
        let data = serde_json::to_string(&page)?.replace('<', "\\u003c");
        let (style, script) = (include_str!("page/style.css"), include_str!("page/script.js"));
        write!(out, include_str!("page/page.html"), style = style, data = data, script = script)
    }
}

impl Columns {
    fn text(&mut self, text: &str) -> u32 {
        if let Some(&index) = self.indices.get(text) {
            return index;
        }
        self.indices.insert(text.into(), self.texts.len() as u32);
        self.texts.push(printable(text).into_owned());
        self.texts.len() as u32 - 1
    }

    fn add_function(&mut self, listing: &Listing<'_>, function: &Function, entries: usize, base: Addr) {
        let aliases: Vec<Cow<str>> = listing.aliases_of(function).iter().map(|name| (*name.text).into()).collect();
        let (name, aliases) = (self.text(&listing.label(function)), self.text(&aliases.join("; ")));
        self.function_name.push(name);
        self.function_aliases.push(aliases);
        self.function_offset.push(function.range.start - base);
        self.function_size.push(function.size());
        self.function_owner.push(function.owner.map_or(-1, i64::from));
        self.function_entries.push(entries);
    }

    fn add_entry(&mut self, listing: &Listing<'_>, function: &Function, entry: &Entry, referents: &[u32]) {
        let detail = entry.detail.as_ref().map_or(0, |detail| self.text(detail));
        self.entry_offset.push(entry.addr - function.range.start);
        self.entry_class.push(entry.class);
        self.entry_referent.push(entry.referent.map_or(0, |index| referents[index as usize]));
        self.entry_detail.push(detail);
        self.entry_removed.push(entry.removed);
        self.entry_words.push(entry.words.len());
        for word in listing.words_of(entry) {
            let mut text =
                |bits| self.text(&String::from_utf8_lossy(&Buffer::default().instruction(bits, word.addr).0));
            let (before, after) = (text(word.before), if word.before == word.after { 0 } else { text(word.after) });
            self.word_offset.push(word.addr - entry.addr);
            self.word_before.push(before);
            self.word_after.push(after);
        }
    }
}
