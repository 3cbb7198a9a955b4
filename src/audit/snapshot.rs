//! The rewrites as sorted lines for code review. No line holds an address, a total or a neighbour's
//! name, so a line changes only if its own rewrites do.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::listing::{Listing, Word, name_of};
use crate::arm64::Insn;
use crate::error::{Context, Result, bail};
use crate::read::input::Input;
use crate::read::limits;
use crate::text::{printable, trimmed_lines};
use crate::write::{Like, Staged};

const HEADER: &str = "macho-opt snapshot ";
const VERSION: &str = "1";

/// The rewrites of an image, by function and referent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// Sorted.
    lines: Vec<String>,
}

/// A line that only one of two snapshots has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change<'a> {
    /// Only the stored snapshot has the line.
    Removed(&'a str),
    /// Only the new snapshot has the line.
    Added(&'a str),
}

impl Snapshot {
    /// Functions that share a name are counted together, since only their order could tell them apart.
    pub(super) fn of(listing: &Listing<'_>) -> Self {
        let mut sums = BTreeMap::<_, (usize, i64)>::new();
        for entry in &listing.entries {
            let names = listing.names_of(&listing.functions[entry.function as usize]);
            let function = names.first().map_or("<unnamed>", |name| name.text.trim());
            let referent = listing.referent_of(entry).map(|referent| &*referent.name);
            let (count, removed) =
                sums.entry((function, entry.class, referent, form(listing.words_of(entry)))).or_default();
            (*count, *removed) = (*count + 1, *removed + i64::from(entry.removed));
        }
        let verdicts: Vec<_> = listing.classes.iter().map(|class| name_of(class.verdict)).collect();
        let mut lines = Vec::with_capacity(sums.len());
        for ((function, index, referent, form), (count, removed)) in sums {
            let (class, verdict) = (&listing.classes[index as usize], &verdicts[index as usize]);
            let subject = referent.or(class.reason.as_deref()).map(|name| format!(" {name}")).unwrap_or_default();
            let removed = if removed == 0 { String::new() } else { format!(", {removed} removed") };
            lines.push(
                printable(&format!("{function}: {}{subject}{form}: {count} {verdict}{removed}", class.kind))
                    .into_owned(),
            );
        }
        lines.sort_unstable();
        Self { lines }
    }

    /// Reads a stored snapshot.
    pub fn read(path: &Path) -> Result<Self> {
        if !path.try_exists().in_file(path)? {
            bail!(Io, "{}: there is no such snapshot; write it with --update", path.display());
        }
        Self::parse(&Input::open(path)?).in_file(path)
    }

    /// Line endings, a byte-order mark, blank lines, space around a line and the order of lines do not matter.
    fn parse(bytes: &[u8]) -> Result<Self> {
        limits::TEXT.admit(bytes.len())?;
        let Some(lines) = trimmed_lines(bytes) else { bail!(Malformed, "it is not UTF-8 text, as a snapshot is") };
        let mut lines = lines.map(|(_, line)| line);
        match lines.next().and_then(|line| line.strip_prefix(HEADER)) {
            Some(VERSION) => {}
            Some(version) => bail!(Refused, "it is a snapshot of version {version}, and this program reads {VERSION}"),
            None => bail!(Malformed, "it is not a snapshot: it does not start with `{HEADER}{VERSION}`"),
        }
        let mut lines: Vec<_> = lines.map(String::from).collect();
        lines.sort_unstable();
        Ok(Self { lines })
    }

    /// Stores the snapshot, unless the file matches already. Returns whether it wrote.
    /// A file that holds something else, such as the image, is refused.
    pub fn update(&self, path: &Path) -> Result<bool> {
        if path.metadata().is_ok_and(|found| found.len() > 0) && Self::read(path)? == *self {
            return Ok(false);
        }
        let text = self.lines.iter().fold(format!("{HEADER}{VERSION}\n"), |text, line| text + line + "\n");
        limits::TEXT.admit(text.len()).in_file(path)?;
        Staged::bytes(path, Like::Data, text.as_bytes())?.commit()?;
        Ok(true)
    }

    /// What differs from `stored`, in the order of the lines.
    pub fn changes_from<'a>(&'a self, stored: &'a Self) -> Vec<Change<'a>> {
        let (mut old, mut new) = (stored.lines.iter().peekable(), self.lines.iter().peekable());
        let mut changes = Vec::new();
        loop {
            match (old.peek(), new.peek()) {
                (None, None) => return changes,
                (old_line, new_line) if old_line == new_line => drop((old.next(), new.next())),
                (Some(old_line), new_line) if new_line.is_none_or(|new_line| old_line < new_line) => {
                    changes.extend(old.next().map(|line| Change::Removed(line)));
                }
                _ => changes.extend(new.next().map(|line| Change::Added(line))),
            }
        }
    }
}

/// The operations that the changed words become, such as ` -> nop adr`. They tell apart the ways of reaching
/// one referent. Operands are left out, as they hold addresses.
fn form(words: &[Word]) -> String {
    let operation = |word: &Word| match Insn::decode(word.after, word.addr) {
        Insn::Nop => " nop",
        Insn::Adrp { .. } => " adrp",
        Insn::Adr { .. } => " adr",
        Insn::Add { .. } | Insn::Move { .. } => " add",
        Insn::Literal { .. } => " literal",
        Insn::Access { op, .. } if op.is_load() => " load",
        Insn::Access { .. } => " store",
        Insn::Other => " other",
    };
    let changed = words.iter().filter(|word| word.before != word.after).map(operation);
    (!words.is_empty()).then_some(" ->").into_iter().chain(changed).collect()
}
