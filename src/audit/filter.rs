//! Narrows a listing to what was asked about.

use std::ops::Range;
use std::str::FromStr;

use memchr::memmem;

use super::listing::{Class, Entry, Function, Listing, Shown, Verdict, name_of};
use super::shrunk;
use crate::addr::Addr;
use crate::error::{Error, Result, bail};
use crate::facts::Reason;
use crate::plan::Kind;

/// Which entries to list. An entry is kept if it matches some value in each list that is not empty.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Part of a function's name, mangled or not.
    pub symbols: Vec<String>,
    /// Part of the referent's name.
    pub referents: Vec<String>,
    /// Addresses of the entry's code.
    pub places: Vec<Place>,
    /// Names of kinds.
    pub kinds: Vec<String>,
    /// Names of verdicts.
    pub verdicts: Vec<String>,
    /// Names of reasons.
    pub reasons: Vec<String>,
}

/// A place in the code. It parses from `ADDRESS` or `START-END`, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place(Range<Addr>);

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = match text.split_once('-') {
            Some((start, end)) => Addr::from_hex(start).zip(Addr::from_hex(end)).map(|(start, end)| start..end),
            None => Addr::from_hex(text).map(|addr| addr..addr + 1),
        };
        match range {
            Some(range) if !range.is_empty() => Ok(Self(range)),
            _ => bail!(Malformed, "it is not a hexadecimal address, or START-END with END after START"),
        }
    }
}

impl Place {
    fn overlaps(&self, range: &Range<Addr>) -> bool {
        self.0.start < range.end && range.start < self.0.end
    }
}

/// An empty list admits everything.
fn admits<T>(values: &[T], matches: impl FnMut(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(matches)
}

impl Filter {
    pub(super) fn apply(&self, listing: &mut Listing<'_>) -> Result<()> {
        self.check(listing)?;
        let by_place = !self.symbols.is_empty() || !self.places.is_empty();
        let by_entry =
            [&self.referents, &self.kinds, &self.verdicts, &self.reasons].iter().any(|list| !list.is_empty());
        if !by_place && !by_entry {
            return Ok(());
        }
        let classes: Vec<_> = listing.classes.iter().map(|class| self.admits_class(class)).collect();
        let (mut kept, mut shown) = (Vec::with_capacity(listing.entries.len()), Vec::new());
        for (function, entries) in listing.by_function(0..listing.functions.len()) {
            let wanted = admits(&self.symbols, |text| is_named(listing, function, text))
                && admits(&self.places, |place| place.overlaps(&function.range));
            let start = kept.len();
            kept.extend(entries.iter().map(|entry| {
                wanted
                    && classes[entry.class as usize]
                    && admits(&self.referents, |text| {
                        listing.referent_of(entry).is_some_and(|to| to.name.contains(text))
                    })
                    && admits(&self.places, |place| place.overlaps(&extent(listing, function, entries, entry)))
            }));
            shown.push(match (wanted && !by_entry, kept[start..].contains(&true)) {
                (true, _) => Shown::Requested,
                (false, true) => Shown::Yes,
                (false, false) => Shown::No,
            });
        }
        let mut kept = kept.into_iter();
        listing.entries.retain(|_| kept.next() == Some(true));
        listing.functions.iter_mut().zip(shown).for_each(|(function, shown)| function.shown = shown);
        let functions = &listing.functions;
        listing.protected.retain(|protected| {
            let rest = &functions[functions.partition_point(|function| function.range.end <= protected.range.start)..];
            let mut inside = rest.iter().take_while(|function| function.range.start < protected.range.end);
            inside.any(|function| function.shown != Shown::No)
        });
        Ok(())
    }

    /// Refuses a value that can match nothing, since a typing mistake would otherwise look like a clean result.
    fn check(&self, listing: &Listing<'_>) -> Result<()> {
        let passes = [shrunk::DELETE, shrunk::FOLD, shrunk::OUTLINE, shrunk::RIGID].map(String::from);
        let reasons = Reason::ALL.iter().map(name_of).chain(shrunk::REASONS.map(name_of));
        require_known("kind", &self.kinds, Kind::ALL.map(name_of).into_iter().chain(passes))?;
        require_known("verdict", &self.verdicts, Verdict::ALL.map(name_of).into_iter())?;
        require_known("reason", &self.reasons, reasons)?;
        let functions = || listing.functions.iter();
        if let Some(text) =
            self.symbols.iter().find(|text| !functions().any(|function| is_named(listing, function, text)))
        {
            bail!(Mismatch, "no function's name contains {text}; in a stripped image, give an address");
        }
        if let Some(place) =
            self.places.iter().find(|place| !functions().any(|function| place.overlaps(&function.range)))
        {
            bail!(Mismatch, "no code lies at {}", place.0.start);
        }
        Ok(())
    }

    fn admits_class(&self, class: &Class) -> bool {
        let is = |wanted: &[String], name: &str| admits(wanted, |text| text.eq_ignore_ascii_case(name));
        is(&self.kinds, &class.kind)
            && is(&self.verdicts, &name_of(class.verdict))
            && is(&self.reasons, class.reason.as_deref().unwrap_or_default())
    }
}

fn require_known(what: &str, given: &[String], known: impl Iterator<Item = String>) -> Result<()> {
    let mut known: Vec<_> = known.collect();
    known.sort();
    known.dedup();
    match given.iter().find(|text| !known.iter().any(|name| name.eq_ignore_ascii_case(text))) {
        Some(text) => bail!(Malformed, "there is no {what} {text}; there are {}", known.join(", ")),
        None => Ok(()),
    }
}

fn is_named(listing: &Listing<'_>, function: &Function, text: &str) -> bool {
    let mut names = listing.names_of(function).iter();
    names.any(|name| name.text.contains(text) || memmem::find(&name.symbol, text.as_bytes()).is_some())
}

/// The addresses at which `--address` finds an entry: its own instructions, and everything up to the next
/// entry or the end of the function.
fn extent(listing: &Listing<'_>, function: &Function, entries: &[Entry], entry: &Entry) -> Range<Addr> {
    let next = entries.get(entries.partition_point(|other| other.addr <= entry.addr));
    let end = next.map_or(function.range.end, |next| next.addr);
    entry.addr..listing.words_of(entry).iter().map(|word| word.addr + 4).fold(end, Addr::max)
}
