//! The one page for sizes and for rewrites. It is a single file, and its data goes in columns,
//! which a browser parses quickly.

use std::cmp::Reverse;
use std::io::{self, Write};

use foldhash::HashMap;
use rayon::prelude::*;
use serde::Serialize;

use super::Report;
use super::json::Overview;
use crate::addr::Addr;
use crate::size::compare::Comparison;
use crate::size::model::{Charge, File, NO_LIBRARY, Owner, Size, Texts};
use crate::size::snapshot::stable_symbol;
use crate::size::table::View;
use crate::text::printable;

/// What `audit` adds to the page, below the sizes.
pub struct Rewrites<T> {
    pub markup: &'static str,
    /// This script runs after the page's own, and finds `data` as `page.rewrites`.
    pub script: &'static str,
    pub data: T,
}

#[derive(Serialize)]
struct Page<'a, T> {
    #[serde(flatten)]
    overview: Overview<'a>,
    holds_files: bool,
    /// The addresses of symbols count from here.
    base: Addr,
    texts: Vec<String>,
    symbols: Symbols,
    parts: Parts,
    rewrites: Option<T>,
}

/// Each column has one entry for each owner. A group, scope, generic, library or file is an index into
/// `texts`. A missing offset, scope or generic is -1.
#[derive(Default, Serialize)]
struct Symbols {
    name: Vec<String>,
    offset: Vec<i64>,
    file: Vec<u32>,
    group: Vec<u32>,
    scope: Vec<i64>,
    generic: Vec<i64>,
    library: Vec<u32>,
    saved: Vec<i64>,
    /// Empty if there is no comparison.
    growth: Vec<i64>,
    /// How many entries of [`Parts`] the owner has.
    parts: Vec<usize>,
}

/// The bytes of each owner in each section, in the order of the owners.
#[derive(Default, Serialize)]
struct Parts {
    section: Vec<u32>,
    installed: Vec<u64>,
    download: Vec<u64>,
}

impl Report {
    /// Writes the report as an HTML page that needs no other file.
    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_page::<()>(out, None)
    }

    pub(crate) fn write_page<T: Serialize>(
        &self,
        out: &mut dyn Write,
        rewrites: Option<Rewrites<T>>,
    ) -> io::Result<()> {
        let (markup, more_script) = rewrites.as_ref().map_or(("", ""), |rewrites| (rewrites.markup, rewrites.script));
        let owners: Vec<_> = self.sizes.owners().filter(|(_, owner)| owner.size != Size::default()).collect();
        let base = owners.iter().filter_map(|(_, owner)| owner.addr).min().unwrap_or_default();
        let (mut texts, mut symbols, mut parts) = (Texts::default(), Symbols::default(), Parts::default());
        symbols.name = owners.par_iter().map(|(file, owner)| printable(&file.label(owner)).into_owned()).collect();
        symbols.offset = owners.iter().map(|(_, owner)| owner.addr.map_or(-1, |addr| addr - base)).collect();
        symbols.growth = self.comparison.as_ref().map(|found| growth_of_each(&owners, found)).unwrap_or_default();
        self.sizes.files.iter().for_each(|file| add_file(file, &mut texts, &mut symbols, &mut parts));

        let (overview, holds_files) = (self.overview(), self.sizes.holds_files);
        let rewrites = rewrites.map(|rewrites| rewrites.data);
        let page = Page { overview, holds_files, base, texts: texts.all, symbols, parts, rewrites };
        // With no `<`, no name can end the script element or open a comment in it.
        let data = serde_json::to_string(&page)?.replace('<', "\\u003c");
        let scripts = [include_str!("page/page.js"), include_str!("page/treemap.js"), include_str!("page/lists.js")];
        let (style, script) = (include_str!("page/style.css"), scripts.concat() + more_script);
        write!(out, include_str!("page/page.html"), style = style, rewrites = markup, data = data, script = script)
    }
}

fn add_file(file: &File, texts: &mut Texts, symbols: &mut Symbols, parts: &mut Parts) {
    let mut add = |text: &str| texts.add(&printable(text)).0;
    let (name, no_library) = (add(&file.name), add(NO_LIBRARY));
    let indices: Vec<_> = file.texts.all.iter().map(|text| add(text)).collect();
    let mut charges: Vec<_> = file.charges.iter().filter(|charge| charge.size != Size::default()).collect();
    charges.par_sort_by_key(|charge| (charge.owner, charge.section.0));
    for own in charges.chunk_by(|one, next| one.owner == next.owner) {
        let (owner, first_part) = (&file.owners[own[0].owner as usize], parts.section.len());
        for in_section in own.chunk_by(|one: &&Charge, next| one.section == next.section) {
            let size: Size = in_section.iter().map(|charge| charge.size).sum();
            parts.section.push(indices[in_section[0].section.0 as usize]);
            parts.installed.push(size.installed);
            parts.download.push(size.download);
        }
        let [scope, generic, library] =
            [owner.scope, owner.generic, owner.library].map(|text| text.map(|text| indices[text.0 as usize]));
        symbols.file.push(name);
        symbols.group.push(indices[owner.group.0 as usize]);
        symbols.scope.push(scope.map_or(-1, i64::from));
        symbols.generic.push(generic.map_or(-1, i64::from));
        symbols.library.push(library.unwrap_or(no_library));
        symbols.saved.push(owner.saved);
        symbols.parts.push(parts.section.len() - first_part);
    }
}

/// Owners that are compared under one name cannot be told apart, so the largest takes the growth of all.
fn growth_of_each(owners: &[(&File, &Owner)], comparison: &Comparison) -> Vec<i64> {
    let mut unclaimed: HashMap<_, _> =
        comparison.of(View::Symbol).iter().map(|row| (&*row.name, row.growth())).collect();
    let names: Vec<_> = owners.par_iter().map(|(file, owner)| stable_symbol(file, owner)).collect();
    let mut largest_first: Vec<_> = (0..owners.len()).collect();
    largest_first.sort_by_key(|&index| Reverse(owners[index].1.size.installed));
    let mut growth = vec![0; owners.len()];
    largest_first.into_iter().for_each(|index| growth[index] = unclaimed.remove(&*names[index]).unwrap_or(0));
    growth
}
