//! The check of a shrunk image, in which code has moved. `docs/shrink.md` says what one may look like.
//!
//! It has two halves. A search, which nothing trusts, finds the new code of each old function
//! (`pairing`) and lines the two up word by word, reading through outlined bodies (`align`). Then
//! everything that holds an address is checked against that correspondence, and the new
//! instructions, put back at their old addresses, go to the same judge as `optimize`'s (`rewrites`).
//!
//! Folding needs no rule of its own: several old functions are simply checked against one new one.

mod align;
mod block;
mod correspondence;
mod distances;
mod frames;
mod function;
mod holders;
mod jump_tables;
mod layout;
mod linkedit;
mod lsda;
mod outlined;
mod pages;
mod pair;
mod pairing;
mod restate;
mod rewrites;
mod stream;
mod unwind;

use std::borrow::Cow;
use std::ops::Range;

use self::correspondence::Correspondence;
use self::frames::Tables;
use self::holders::Holders;
use self::layout::Layout;
use self::pair::Pair;
use super::hashes;
use super::judge::Wanted;
use super::report::{Fault, Note, SliceReport};
use crate::addr::Addr;
use crate::error::{Error, Result};
use crate::patched::Patched;
use crate::preserve::Preserved;
use crate::read::runtime::Fixups;
use crate::read::signature::Signature;
use crate::read::{Image, Names};

/// What became of one function of a shrunk image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Moved {
    /// Its instructions in the original, without padding.
    pub before: Range<Addr>,
    /// What stands in its place: its code, or a branch to an equal function. `None` if it is gone.
    pub after: Option<Range<Addr>>,
    /// The original's address of the equal function whose code it now shares.
    pub folded_into: Option<Addr>,
    /// How many of its instructions were deleted.
    pub deleted: usize,
    /// The sequences of the original that are now in outlined bodies.
    pub outlined: Vec<Range<Addr>>,
}

/// Something that does not hold, and the original's address that it concerns.
#[derive(Debug)]
struct Wrong {
    at: Option<Addr>,
    what: Cow<'static, str>,
}

type Check<T = ()> = std::result::Result<T, Wrong>;

impl From<Error> for Wrong {
    fn from(error: Error) -> Self {
        Self { at: None, what: error.to_string().into() }
    }
}

#[cold]
fn wrong(at: impl Into<Option<Addr>>, what: &'static str) -> Wrong {
    Wrong { at: at.into(), what: what.into() }
}

#[inline]
fn ensure(holds: bool, at: impl Into<Option<Addr>>, what: &'static str) -> Check {
    if holds { Ok(()) } else { Err(wrong(at, what)) }
}

/// The items of a list, sorted by address, that lie in a range.
fn within<'a, T>(items: &'a [T], range: &Range<Addr>, place: impl Fn(&T) -> Addr) -> &'a [T] {
    let before = |end| items.partition_point(|item| place(item) < end);
    &items[before(range.start)..before(range.end.max(range.start))]
}

/// Whether the headers of `after` are those of a shrunk `before`.
pub(super) fn has_layout(before: &Image<'_>, after: &Image<'_>) -> bool {
    Layout::compare(before, after).is_ok()
}

/// An error means that the original is damaged.
pub(super) fn check(
    before: &Image<'_>,
    after: &Image<'_>,
    preserved: Option<&Preserved>,
    wanted: Wanted,
) -> Result<SliceReport> {
    let (original, fixups) = (Signature::read(before)?, Fixups::parse(before)?);
    let mut report = SliceReport::default();
    let (contents, signature) = rayon::join(
        || check_contents(before, after, preserved, &fixups, wanted, &mut report),
        || check_signature(after, original.as_ref()),
    );
    if let Err(Wrong { at, what }) = contents {
        let place = at.map(|at| Names::new(before).map(|names| names.describe(at))).transpose()?;
        let message = place.map_or_else(|| what.to_string(), |place| format!("{place}: {what}"));
        report.faults.push(Fault { offset: at.and_then(|at| before.offset_of(at)), message });
    }
    report.faults.extend(signature);
    report.note(Note::Shrunk);
    report.notes.extend(preserved.is_none().then_some(Note::PointersAssumed));
    report.notes.extend(before.uuid().map(|_| Note::NewUuid));
    report.notes.extend(original.map(|_| Note::NewSignature));
    Ok(report)
}

fn check_contents(
    before: &Image<'_>,
    after: &Image<'_>,
    preserved: Option<&Preserved>,
    fixups: &Fixups<'_>,
    wanted: Wanted,
    report: &mut SliceReport,
) -> Check {
    let layout = Layout::compare(before, after)?;
    let holders = Holders::read(before, after, &layout, preserved, fixups)?;
    let pair = Pair::new(before, after, layout, preserved, fixups, &holders)?;
    let moves = pairing::pair_functions(&pair, &holders)?;
    let (rewrites, rest) =
        rayon::join(|| rewrites::judge_all(&pair, &moves, wanted), || check_tables(&moves, &holders));
    report.regions = rewrites?;
    if wanted == Wanted::Everything {
        report.functions = moves.summary();
    }
    // Freeing so many small lists takes a while, and nothing has to wait for it.
    let functions = moves.functions;
    rayon::spawn(move || drop(functions));
    rest
}

fn check_tables(moves: &Correspondence<'_>, holders: &Holders) -> Check {
    let check_addresses = || -> Check<_> {
        moves.check_code()?;
        Ok([holders.check(moves)?, jump_tables::check_owners(moves)?].concat())
    };
    let check_frames = || -> Check<_> {
        let (old, new) = rayon::join(|| Tables::read(moves.pair.before), || Tables::read(moves.pair.after));
        let (old, new) = (old?, new?);
        let (distances, sites) =
            rayon::join(|| distances::check(moves, holders, &old), || unwind::check(moves, &old, &new));
        distances.and(sites)
    };
    let (fields, sites) = rayon::join(check_addresses, check_frames);
    let explained = [fields?, sites?].concat();
    linkedit::check_lists(moves)?;
    block::compare(moves.pair, explained)
}

fn check_signature(after: &Image<'_>, original: Option<&Signature<'_>>) -> Option<Fault> {
    let fault = |message| Some(Fault { offset: None, message });
    match Signature::read(after) {
        Ok(Some(signature)) => hashes::check(&Patched::new(after.data), &signature, original, false),
        Ok(None) => original.and_then(|_| fault("the code signature is gone".into())),
        Err(error) => fault(error.to_string()),
    }
}
