//! The check of a shrunk image, in which code has moved. `docs/shrink-reference.md` says what such an image may look
//! like.
//!
//! A [`Certificate`] says where each byte went, and none of it is trusted. The checker proves that it
//! covers both images (`correspondence`, `data`), that each function's new code is its old code word
//! by word, read through outlined bodies (`compare`), and that each stored address follows its target (`stored`).
//! The new instructions, put back at their old addresses, go to the same judge as `optimize`'s
//! (`rewrites`). So a wrong certificate can only cause a rejection.
//!
//! Folding needs no rule of its own: several old functions are simply checked against one new one.

mod addresses;
mod compare;
mod correspondence;
mod data;
mod distances;
pub(super) mod frames;
mod function;
mod jump_tables;
mod layout;
pub(super) mod linkedit;
mod lsda;
pub(super) mod original;
mod outlined;
mod pair;
mod rewrites;
pub(super) mod stored;
pub(super) mod stream;
mod unwind;

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use self::correspondence::Correspondence;
use self::data::DataMap;
use self::frames::Tables;
use self::function::Match;
use self::original::Original;
use self::pair::Pair;
use self::stored::StoredAddresses;
use super::hashes;
use super::judge::Wanted;
use super::report::{Fault, Note, SliceReport};
use crate::addr::Addr;
use crate::certificate::Certificate;
use crate::error::{Error, Result, in_order};
use crate::patched::Patched;
use crate::preserve::{Preserved, TargetReader};
use crate::read::runtime::Fixups;
use crate::read::signature::Signature;
use crate::read::{Image, Names};

/// What became of one function of a shrunk image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Moved {
    /// The function's instructions in the original, without padding.
    pub before: Range<Addr>,
    /// The function's new range: its code, or a branch to an equal function. `None` if the function is gone.
    pub after: Option<Range<Addr>>,
    /// The original's address of the equal function whose code it now shares.
    pub folded_into: Option<Addr>,
    /// How many of the function's instructions were deleted.
    pub deleted: usize,
    /// The sequences of the original that are now in outlined bodies.
    pub outlined: Vec<Range<Addr>>,
}

/// A requirement that the new image fails, and the original's address that it concerns.
#[derive(Debug)]
pub(super) struct Wrong {
    at: Option<Addr>,
    what: Cow<'static, str>,
}

pub(super) type Check<T = ()> = std::result::Result<T, Wrong>;

impl Wrong {
    pub(super) fn into_fault(self, before: &Image<'_>) -> Result<Fault> {
        let place = self.at.map(|at| Names::new(before).map(|names| names.describe(at))).transpose()?;
        let message = place.map_or_else(|| self.what.to_string(), |place| format!("{place}: {}", self.what));
        Ok(Fault { offset: self.at.and_then(|at| before.offset_of(at)), message })
    }
}

impl From<Error> for Wrong {
    fn from(error: Error) -> Self {
        Self { at: None, what: error.to_string().into() }
    }
}

#[cold]
pub(super) fn wrong(at: impl Into<Option<Addr>>, what: &'static str) -> Wrong {
    Wrong { at: at.into(), what: what.into() }
}

#[inline]
fn ensure(holds: bool, at: impl Into<Option<Addr>>, what: &'static str) -> Check {
    if holds { Ok(()) } else { Err(wrong(at, what)) }
}

/// The items of a list, sorted by address, that lie in a range.
pub(super) fn within<'a, T>(items: &'a [T], range: &Range<Addr>, place: impl Fn(&T) -> Addr) -> &'a [T] {
    let before = |end| items.partition_point(|item| place(item) < end);
    &items[before(range.start)..before(range.end.max(range.start))]
}

/// Whether the headers of `after` are those of a shrunk `before`.
pub(super) fn has_layout(before: &Image<'_>, after: &Image<'_>) -> bool {
    layout::compare_identity(before, after).is_ok()
}

/// Whether `after` passes the checks that need no certificate: those of its layout, symbols and signature.
pub(super) fn may_have_certificate(before: &Image<'_>, after: &Image<'_>) -> Result<bool> {
    let is_signed = check_signature(after, Signature::read(before)?.as_ref()).is_none();
    Ok(is_signed && layout::compare(before, after).is_ok() && linkedit::compare_symbols(before, after).is_ok())
}

/// Checks `after` against `before`, which has its instructions as first linked.
///
/// An error means that `before` is damaged. Whatever is wrong with `after` is in the report.
pub(super) fn check(
    before: &Image<'_>,
    after: &Image<'_>,
    preserved: Option<&Preserved>,
    certificate: &Certificate,
    wanted: Wanted,
) -> Result<SliceReport> {
    let (original, fixups) = (Signature::read(before)?, Fixups::parse(before)?);
    let mut report = SliceReport::default();
    let (contents, signature) = rayon::join(
        || check_contents([before, after], preserved, certificate, &fixups, wanted, &mut report),
        || check_signature(after, original.as_ref()),
    );
    report.faults.extend(contents.err().map(|wrong| wrong.into_fault(before)).transpose()?);
    report.faults.extend(signature);
    report.note(Note::Shrunk);
    if preserved.is_none() && wanted == Wanted::Everything {
        report.note(Note::PointersAssumed);
    }
    report.notes.extend(before.uuid().map(|_| Note::NewUuid));
    report.notes.extend(original.map(|_| Note::NewSignature));
    Ok(report)
}

fn check_contents(
    images @ [before, after]: [&Image<'_>; 2],
    preserved: Option<&Preserved>,
    certificate: &Certificate,
    fixups: &Fixups<'_>,
    wanted: Wanted,
    report: &mut SliceReport,
) -> Check {
    let uuids = before.uuid().zip(after.uuid()).map(|(old, new)| [old, new].map(u128::from_be_bytes));
    ensure(certificate.uuids.is_none() || certificate.uuids == uuids, None, "the address map is for other images")?;
    layout::compare(before, after)?;
    let (data, new_fixups) = (DataMap::new(before, after, certificate)?, Fixups::parse(after)?);
    let stored = StoredAddresses::read(images, &data, preserved, [fixups, &new_fixups])?;
    let pair = Pair::new(images, data, preserved, fixups, &stored)?;
    if pair.takes_data_on_trust() {
        ensure(
            wanted == Wanted::Everything,
            None,
            "data has moved in a way that only the objects can show to be safe",
        )?;
        report.note(Note::PointersAssumed);
    }
    let moves = Correspondence::new(&pair, certificate)?;
    let matches = compare_functions(&moves)?;
    let check_rest = || -> Check {
        let check_addresses = || -> Check {
            moves.check_coverage(&matches)?;
            addresses::check_unpaired(&moves, &matches)?;
            let explained = [stored.check(&moves)?, jump_tables::check_owners(&pair, &matches)?].concat();
            linkedit::check_lists(&moves)?;
            data::compare(&pair, &new_fixups, explained)
        };
        let (addresses, frames) = rayon::join(check_addresses, || check_frames(&moves, &matches, &stored));
        addresses.and(frames)
    };
    let (rewrites, rest) = rayon::join(|| rewrites::judge_all(&moves, &matches, wanted), check_rest);
    report.regions = rewrites?;
    if wanted == Wanted::Everything {
        report.functions = moves.summary(&matches);
    }
    // Freeing so many small lists takes a while, and nothing has to wait for it.
    rayon::spawn(move || drop(matches));
    rest
}

/// Compares every old function with its new code. A function that is gone has no match.
fn compare_functions(moves: &Correspondence<'_>) -> Check<Vec<Option<Match>>> {
    let (pair, places) = (moves.pair, moves.places.par_iter().enumerate().with_min_len(64));
    let compared = places.map_init(
        || TargetReader::new(pair.preserved),
        |targets, (number, place)| {
            let original = Original::new(&pair.old, number, targets.within(&pair.old.function(number)));
            match (place, original) {
                (Some(place), Some(original)) => compare::compare(moves, place, &original).map(Some),
                _ => Ok(None),
            }
        },
    );
    in_order(compared)
}

fn check_frames(moves: &Correspondence<'_>, matches: &[Option<Match>], stored: &StoredAddresses) -> Check {
    let (old, new) = rayon::join(|| Tables::read(moves.pair.before), || Tables::read(moves.pair.after));
    let (old, new) = (old?, new?);
    let (distances, sites) =
        rayon::join(|| distances::check(moves, matches, stored, &old), || unwind::check(moves, matches, &old, &new));
    distances.and(sites)?;
    unwind::check_symbols(moves, &stored.symbols.addresses, &old, &new)
}

fn check_signature(after: &Image<'_>, original: Option<&Signature<'_>>) -> Option<Fault> {
    let fault = |message| Some(Fault { offset: None, message });
    match Signature::read(after) {
        Ok(Some(signature)) => hashes::check(&Patched::new(after.data), &signature, original, false),
        Ok(None) => original.and_then(|_| fault("the code signature is gone".into())),
        Err(error) => fault(error.to_string()),
    }
}
