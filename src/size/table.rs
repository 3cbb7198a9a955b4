//! The ways of summing the owners' bytes.

use std::cmp::Reverse;

use foldhash::HashMap;
use rayon::prelude::*;
use serde::Serialize;

use super::model::{File, NO_LIBRARY, NOT_GENERIC, Owner, Size, Sizes, Text};

/// What the rows of a table are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum View {
    /// Functions and variables, each with its constants, tables and name.
    Symbol,
    /// Generics and templates that have several instances.
    Generic,
    /// Rust crates, Swift modules, outermost C++ namespaces and Objective-C classes.
    Group,
    /// The archives and objects of the link.
    Library,
    /// Sections, and the tables of `__LINKEDIT`.
    Section,
    /// The files of a folder or an archive.
    File,
}

/// A row of a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// The demangled name. A name in square brackets is not from the program, as in `[padding]`.
    pub name: String,
    /// The row's bytes.
    #[serde(flatten)]
    pub size: Size,
    /// How many symbols the row sums, such as the instances of a generic. Zero for a section.
    pub symbols: usize,
    /// For a symbol in a folder or an archive, the file that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
}

/// The largest rows of a view, and the sum of the others.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Table {
    /// Largest first.
    pub rows: Vec<Row>,
    /// How many rows were left out.
    pub folded: usize,
    /// The bytes of the rows that were left out.
    pub rest: Size,
}

impl View {
    /// From the finest to the coarsest.
    pub const ALL: [Self; 6] = [Self::Symbol, Self::Generic, Self::Group, Self::Library, Self::Section, Self::File];

    /// The view's name in a snapshot and in JSON.
    pub fn name(self) -> &'static str {
        ["symbol", "generic", "group", "library", "section", "file"][self as usize]
    }

    pub(super) fn heading(self) -> &'static str {
        let generic = "Generic or template, with its instances";
        ["Symbol", generic, "Crate, module, namespace or class", "Library", "Section", "File"][self as usize]
    }
}

impl Sizes {
    /// At most `limit` rows of a view. With those that are folded, they add up to [`Sizes::total`].
    pub fn table(&self, view: View, limit: usize) -> Table {
        let (rows, count) = if view == View::Symbol { self.symbol_rows(limit) } else { self.summed_rows(view, limit) };
        let rest = self.total() - rows.iter().map(|row| row.size).sum();
        Table { folded: count - rows.len(), rest, rows }
    }

    /// The largest rows, and how many rows there are in all. Only the symbols that are shown get demangled.
    fn symbol_rows(&self, limit: usize) -> (Vec<Row>, usize) {
        let mut owners: Vec<_> = self.owners().filter(|(_, owner)| owner.size != Size::default()).enumerate().collect();
        let count = owners.len();
        let order = |&(index, (_, owner)): &(usize, (&File, &Owner))| (Reverse(owner.size.installed), index);
        if limit < count {
            owners.select_nth_unstable_by_key(limit, order);
            owners.truncate(limit);
        }
        owners.sort_unstable_by_key(order);
        let row = |(_, (file, owner)): (_, (&File, &Owner))| Row {
            name: file.label(owner).into_owned(),
            size: owner.size,
            symbols: 1,
            file: self.holds_files.then(|| file.name.clone()),
        };
        (owners.into_par_iter().map(row).collect(), count)
    }

    fn summed_rows(&self, view: View, limit: usize) -> (Vec<Row>, usize) {
        let mut sums = self.sums(view);
        let count = sums.len();
        sums.sort_unstable_by(|one, other| (other.1.size.installed, one.0).cmp(&(one.1.size.installed, other.0)));
        let row = |(name, Sum { size, symbols }): (&str, Sum)| Row { name: name.into(), size, symbols, file: None };
        (sums.into_iter().take(limit).map(row).collect(), count)
    }

    /// The rows of any view but that of symbols, in no order.
    pub(super) fn sums(&self, view: View) -> Vec<(&str, Sum)> {
        let mut sums = HashMap::<&str, Sum>::default();
        for file in &self.files {
            // The last slot is for the owners that have no name in this view.
            let mut by_text = vec![Sum::default(); file.texts.all.len() + 1];
            let mut add = |text: Option<Text>, size, symbols| {
                by_text[text.map_or(file.texts.all.len(), |text| text.0 as usize)].add(Sum { size, symbols });
            };
            let owners = file.owners.iter().filter(|owner| owner.size != Size::default());
            match view {
                View::Section => file.charges.iter().for_each(|charge| add(Some(charge.section), charge.size, 0)),
                View::Group => owners.for_each(|owner| add(Some(owner.group), owner.size, 1)),
                View::Generic => owners.for_each(|owner| add(owner.generic, owner.size, 1)),
                View::Library => owners.for_each(|owner| add(owner.library, owner.size, 1)),
                View::File | View::Symbol => owners.for_each(|owner| add(None, owner.size, 1)),
            }
            let fallback = match view {
                View::Generic => NOT_GENERIC,
                View::Library => NO_LIBRARY,
                _ => &file.name,
            };
            let names = file.texts.all.iter().map(String::as_str).chain([fallback]);
            for (name, sum) in names.zip(by_text).filter(|(_, sum)| sum.size != Size::default()) {
                sums.entry(name).or_default().add(sum);
            }
        }
        if view == View::Generic {
            let mut single = Sum::default();
            sums.extract_if(|&name, sum| sum.symbols < 2 || name == NOT_GENERIC).for_each(|(_, sum)| single.add(sum));
            sums.extend((single.symbols > 0).then_some((NOT_GENERIC, single)));
        }
        sums.into_iter().collect()
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Sum {
    pub size: Size,
    symbols: usize,
}

impl Sum {
    fn add(&mut self, other: Self) {
        self.size += other.size;
        self.symbols += other.symbols;
    }
}
