//! Sizes by names that stay the same from one build to the next, and the text file that stores them.
//!
//! ```text
//! macho-opt size snapshot 1
//! floor: 1024
//! group [smaller rows]: 1830
//! group hexyl: 91022
//! ...
//! total: 1098432
//! ```

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use rayon::prelude::*;

use super::model::{File, Owner, Sizes};
use super::table::View;
use crate::error::{Context, Result, bail, error};
use crate::read::input::Input;
use crate::read::limits;
use crate::text::{printable, trimmed_lines, without_numbers};
use crate::write::{Like, Staged};

const HEADER: &str = "macho-opt size snapshot ";
const VERSION: &str = "1";
const REMEDY: &str = "restore it, or write it again with --update";
/// The row that sums all the rows that are smaller than the floor.
pub const SMALLER: &str = "[smaller rows]";
/// The floor is the total divided by this, rounded up to a power of two so that it seldom moves.
const MAX_ROWS: u64 = 1000;
/// Every snapshot has these views, and may have those of libraries and files.
const REQUIRED: [View; 3] = [View::Symbol, View::Group, View::Section];

/// The sizes of one build, to compare another with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub(super) total: u64,
    pub(super) download: Option<u64>,
    /// Rows of fewer bytes are folded into [`SMALLER`].
    pub(super) floor: u64,
    /// Installed bytes. The rows of each view add up to the total.
    pub(super) views: BTreeMap<View, BTreeMap<String, u64>>,
}

impl Snapshot {
    /// A snapshot that is small enough to commit: it folds the rows of under a thousandth of the total.
    pub fn of(sizes: &Sizes) -> Self {
        let mut snapshot = Self::complete(sizes);
        snapshot.floor = (snapshot.total / MAX_ROWS).next_power_of_two();
        for rows in snapshot.views.values_mut() {
            fold(rows, |_, bytes| bytes < snapshot.floor);
        }
        snapshot
    }

    /// A snapshot with every row, however small.
    pub fn complete(sizes: &Sizes) -> Self {
        let by_name = |rows: Vec<(String, u64)>| {
            let mut sums = BTreeMap::new();
            rows.into_iter().filter(|row| row.1 > 0).for_each(|(name, bytes)| *sums.entry(name).or_default() += bytes);
            sums
        };
        let symbol = |(file, owner): (&File, &Owner)| (stable_symbol(file, owner), owner.size.installed);
        let symbols = sizes.owners().collect::<Vec<_>>().into_par_iter().map(symbol).collect();
        let mut views = BTreeMap::from([(View::Symbol, by_name(symbols))]);
        for view in [View::Group, View::Library, View::Section, View::File] {
            let rows = sizes.sums(view).into_iter().map(|(name, sum)| (stable_name(name), sum.size.installed));
            views.insert(view, by_name(rows.collect()));
        }
        views.retain(|view, rows| match view {
            View::Library => sizes.knows_libraries(),
            View::File => sizes.holds_files && !rows.is_empty(),
            _ => !rows.is_empty(),
        });
        let total = sizes.total();
        Self { total: total.installed, download: sizes.has_download.then_some(total.download), floor: 0, views }
    }

    /// Reads a stored snapshot.
    pub fn read(path: &Path) -> Result<Self> {
        if !path.try_exists().in_file(path)? {
            bail!(Io, "{}: there is no such snapshot; write it with --update", path.display());
        }
        Self::parse(&Input::open(path)?).in_file(path)
    }

    /// Parses a snapshot's text. Line endings, a byte-order mark, blank lines, space around a line and the
    /// order of lines do not matter.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let lines = lines_of_snapshot(text)?;
        let (mut figures, mut views) = (BTreeMap::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
        for (number, line) in lines.into_iter().filter(|(_, line)| !line.starts_with(HEADER)) {
            let damaged = |cause| error!(Malformed, "line {number} {cause}; {REMEDY}");
            let unreadable = || damaged("is not `KIND NAME: BYTES`");
            let (key, bytes) = line.rsplit_once(':').ok_or_else(unreadable)?;
            // A size must fit an `i64`, so that the difference of two sizes does too.
            let bytes = bytes.trim().parse::<i64>().ok().and_then(|bytes| u64::try_from(bytes).ok());
            let bytes = bytes.ok_or_else(unreadable)?;
            let earlier = match key.split_once(' ') {
                None if ["total", "download", "floor"].contains(&key) => figures.insert(key, bytes),
                None => return Err(unreadable()),
                Some((kind, name)) => {
                    let view = View::ALL.into_iter().find(|view| view.name() == kind).ok_or_else(unreadable)?;
                    views.entry(view).or_default().insert(printable(name).into_owned(), bytes)
                }
            };
            if earlier.is_some() {
                return Err(damaged("repeats a name"));
            }
        }
        let figure =
            |key| figures.get(key).copied().ok_or_else(|| error!(Malformed, "it has no `{key}` line; {REMEDY}"));
        let (total, floor) = (figure("total")?, figure("floor")?);
        for view in REQUIRED.iter().chain(views.keys()) {
            let sum: u128 = views.get(view).iter().flat_map(|rows| rows.values()).map(|&bytes| u128::from(bytes)).sum();
            if sum != total.into() {
                bail!(Malformed, "its `{}` lines add up to {sum}, and its total is {total}; {REMEDY}", view.name());
            }
        }
        Ok(Self { total, download: figures.get("download").copied(), floor, views })
    }

    /// The text of the file: a header, and then sorted lines.
    pub fn to_text(&self) -> String {
        let mut lines = vec![format!("total: {}", self.total), format!("floor: {}", self.floor)];
        lines.extend(self.download.map(|bytes| format!("download: {bytes}")));
        for (view, rows) in &self.views {
            lines.extend(rows.iter().map(|(name, bytes)| format!("{} {name}: {bytes}", view.name())));
        }
        lines.sort_unstable();
        let mut text = format!("{HEADER}{VERSION}\n");
        lines.iter().try_for_each(|line| writeln!(text, "{line}")).expect("a string takes anything");
        text
    }

    /// Stores the snapshot, unless the file matches already. Returns whether it wrote.
    ///
    /// A damaged snapshot, such as one with a merge conflict, is replaced. Any other file is refused.
    pub fn update(&self, path: &Path) -> Result<bool> {
        if path.metadata().is_ok_and(|found| found.len() > 0) {
            let stored = Input::open(path)?;
            lines_of_snapshot(&stored).in_file(path)?;
            if Self::parse(&stored).is_ok_and(|stored| stored == *self) {
                return Ok(false);
            }
        }
        let text = self.to_text();
        limits::TEXT.admit(text.len()).in_file(path)?;
        Staged::bytes(path, Like::Data, text.as_bytes())?.commit()?;
        Ok(true)
    }
}

/// The numbered lines of a file that has our header. The header may be on any line, since sorting the file moves it.
fn lines_of_snapshot(text: &[u8]) -> Result<Vec<(usize, &str)>> {
    limits::TEXT.admit(text.len())?;
    let Some(lines) = trimmed_lines(text) else { bail!(Malformed, "it is not UTF-8 text, as a size snapshot is") };
    let lines: Vec<_> = lines.collect();
    match lines.iter().filter_map(|(_, line)| line.strip_prefix(HEADER)).max_by_key(|&version| version != VERSION) {
        Some(VERSION) => Ok(lines),
        Some(version) => bail!(Refused, "it is a size snapshot of version {version}, and this program reads {VERSION}"),
        None => bail!(Malformed, "it is not a size snapshot: it has no line `{HEADER}{VERSION}`"),
    }
}

/// Sums the rows that `is_small` picks into one.
pub fn fold(rows: &mut BTreeMap<String, u64>, is_small: impl Fn(&str, u64) -> bool) {
    let folded: u64 = rows.extract_if(.., |name, bytes| is_small(name, *bytes)).map(|(_, bytes)| bytes).sum();
    if folded > 0 {
        *rows.entry(SMALLER.into()).or_default() += folded;
    }
}

/// The name by which an owner is matched with one of another build.
pub fn stable_symbol(file: &File, owner: &Owner) -> String {
    stable_name(&file.bare_label(owner))
}

/// A name without hashes or serial numbers, and without the version in a wheel's `NAME-VERSION.data` and `.dist-info`.
pub fn stable_name(name: &str) -> String {
    let unversioned = name.split_once('/').and_then(|(folder, inside)| {
        let (stem, extension) = folder.rsplit_once('.').filter(|(_, end)| ["data", "dist-info"].contains(end))?;
        Some(format!("{}.{extension}/{inside}", stem.split_once('-')?.0))
    });
    printable(&without_numbers(unversioned.as_deref().unwrap_or(name))).into_owned()
}
