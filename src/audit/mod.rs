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

pub use self::diff::{diff, diff_with};
pub use self::filter::{Filter, Place};
pub use self::listing::Listing;
use self::names::Naming;
pub use self::snapshot::{Change, Snapshot};
use crate::error::{Context, Result, bail};
use crate::read::input::Input;
use crate::read::{Image, fat};
use crate::{optimize, shrink};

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
    list(input, subject, filter, Naming::Exact).in_file(input.path())
}

/// The same, in terms that do not depend on where the linker put things.
pub fn snapshot(input: &Input, subject: &Subject, filter: &Filter) -> Result<Snapshot> {
    Ok(Snapshot::of(&list(input, subject, filter, Naming::Stable).in_file(input.path())?))
}

fn list<'a>(input: &'a Input, subject: &Subject, filter: &Filter, naming: Naming) -> Result<Listing<'a>> {
    let (image, notes) = open(input)?;
    let mut listing = match (image, subject) {
        (None, _) => Listing::default(),
        (Some(image), Subject::Optimize(options)) => planned::list(&image, options, naming)?,
        (Some(image), Subject::Shrink(options)) => shrunk::list(&image, options, naming)?,
    };
    listing.title = file_name(input);
    listing.notes.extend(notes);
    filter.apply(&mut listing)?;
    Ok(listing)
}

/// The slice that can be rewritten, and a note on each that is passed through.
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

/// Without its folder, so that a report does not tell where it was made.
fn file_name(input: &Input) -> String {
    input.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
}
