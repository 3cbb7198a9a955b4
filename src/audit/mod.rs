//! What was rewritten and why, as text, JSON, HTML or a snapshot.
//!
//! Three sources make a [`Listing`]: the optimiser's plan, a trial run of `shrink`, and the
//! difference between two images. The filters and the formats know only the listing.
//!
//! ```
//! use macho_opt::Input;
//! use macho_opt::audit::{Filter, Subject, audit};
//!
//! let image = Input::open("testdata/sample/lld-nohints".as_ref())?;
//! let filter = Filter { symbols: vec!["main".into()], ..Filter::default() };
//! let mut text = Vec::new();
//! audit(&image, &Subject::Optimize(Default::default()), &filter)?.write_text(&mut text)?;
//! assert!(String::from_utf8(text)?.contains("adrp"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod builder;
mod diff;
mod filter;
mod html;
mod json;
mod listing;
mod names;
mod output;
mod planned;
mod referent;
mod sequence;
mod shrunk;
mod snapshot;
mod text;
mod totals;

use std::path::Path;

pub use self::diff::{diff, diff_with};
pub use self::filter::{Filter, Place};
pub use self::listing::Listing;
use self::names::{Naming, Table};
pub use self::snapshot::{Change, Snapshot};
use crate::error::{Context, Result, bail};
use crate::preserve::Source;
use crate::read::input::Input;
use crate::read::{Image, fat};
use crate::shrink::Dwarf;
use crate::size::{Dsyms, file_name};
use crate::{optimize, shrink, size};

/// The command whose work is to be shown.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Subject {
    /// Every candidate, rewritten or left.
    Optimize(optimize::Options),
    /// Every function that loses code, is folded or is held rigid.
    Shrink(shrink::Options),
}

/// Lists what a command would do to a file, thin or fat. Nothing is written.
pub fn audit<'a>(input: &'a Input, subject: &Subject, filter: &Filter) -> Result<Listing<'a>> {
    audit_with(input, subject, filter, None)
}

/// As [`audit`], also taking names from the image's dSYM if `dsyms` has it.
pub fn audit_with<'a>(
    input: &'a Input,
    subject: &Subject,
    filter: &Filter,
    dsyms: Option<&Dsyms>,
) -> Result<Listing<'a>> {
    list(input, subject, filter, dsyms, Naming::Exact).in_file(input.path())
}

/// What [`audit`] lists, in terms that do not depend on where the linker put things.
pub fn snapshot(input: &Input, subject: &Subject, filter: &Filter) -> Result<Snapshot> {
    snapshot_with(input, subject, filter, None)
}

/// As [`snapshot`], also taking names from the image's dSYM if `dsyms` has it.
pub fn snapshot_with(input: &Input, subject: &Subject, filter: &Filter, dsyms: Option<&Dsyms>) -> Result<Snapshot> {
    Ok(Snapshot::of(&list(input, subject, filter, dsyms, Naming::Stable).in_file(input.path())?))
}

fn list<'a>(
    input: &'a Input,
    subject: &Subject,
    filter: &Filter,
    dsyms: Option<&Dsyms>,
    naming: Naming,
) -> Result<Listing<'a>> {
    let (image, notes) = open(input)?;
    let mut listing = Listing::default();
    if let Some(image) = image {
        let dsym = dsyms.and_then(|dsyms| dsyms.file_of(&image));
        let dwarf = dsym.map(|file| Dwarf::open(file, &image)).transpose()?;
        let dsym_image = dwarf.as_ref().map(Dwarf::image).transpose()?;
        let names = || Table::new(&image, dsym_image.as_ref(), naming);
        let source;
        (listing, source) = match subject {
            Subject::Optimize(options) => (planned::list(&image, options, names)?, &options.source),
            Subject::Shrink(options) => (shrunk::list(&image, options, names()?)?, &options.source),
        };
        listing.measurable = Some((input, size_options(source.as_ref(), dsym)));
    }
    listing.title = file_name(input.path());
    listing.notes.extend(notes);
    filter.apply(&mut listing)?;
    Ok(listing)
}

fn size_options(source: Option<&Source>, dsym: Option<&Path>) -> size::Options {
    size::Options { source: source.cloned(), dsym: dsym.map(Into::into), no_download: true, savings: false }
}

/// The slice that can be rewritten, and a note on each slice that is passed through.
fn open(data: &[u8]) -> Result<(Option<Image<'_>>, Vec<String>)> {
    let (mut found, mut notes) = (None, Vec::new());
    for slice in fat::slices(data)? {
        match optimize::open(slice)? {
            Ok(_) if found.is_some() => bail!(Refused, "it has two arm64 slices; take one out with lipo"),
            Ok(image) => found = Some(image),
            Err(skip) => notes.push(format!("{} is passed through: {skip}", slice.arch())),
        }
    }
    Ok((found, notes))
}
