//! An independent check that a rewritten image behaves as the original.
//!
//! It sees only bytes, and shares only the readers and the instruction model with the optimiser.
//! It errs towards alarm: a change that it does not understand is wrong. `docs/soundness.md` says
//! what counts as a proof, and `docs/verify.md` what is reported.
//!
//! `slice` finds the words that differ, and `program` scans the original once. Then `judge` takes
//! each changed word, and asks `values` what registers hold before it and `reads` what becomes of
//! them after it. Those two look only as far from a change as they must.
//!
//! ```
//! use macho_opt::verify::{Options, verify};
//!
//! // lld's own hint pass breaks this program.
//! let before = std::fs::read("testdata/sample/hazards/hint-page-reg-used-later")?;
//! let after = std::fs::read("testdata/sample/hazards/hint-page-reg-used-later-hinted")?;
//! let outcome = verify(&before, &after, &Options::default())?;
//! assert!(!outcome.passed);
//! println!("{}", outcome.slices[0].problems[0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bitmap;
mod bytes;
mod clobbers;
mod code;
mod dispatch;
mod edges;
mod geometry;
mod hashes;
mod judge;
mod modules;
mod outcome;
mod pads;
mod program;
mod reads;
mod report;
mod scan;
mod search;
mod show;
mod shrunk;
mod slice;
mod solver;
mod trace;
mod values;

use std::borrow::Cow;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;

pub use outcome::{Options, Outcome, SliceOutcome, verify, verify_files, verify_inputs};
pub use report::{Cause, Counts, Fault, Note};
pub(crate) use report::{Region, Report, SliceReport, Verdict};
pub use show::{Line, Problem};
pub(crate) use shrunk::Moved;

use self::judge::Wanted;
use crate::certificate::Certificate;
use crate::error::Result;
use crate::patched::Patched;
use crate::preserve::{self, Preserved, Rewrite};
use crate::read::Image;
use crate::read::fat::{self, Slice};
use crate::read::runtime::Fixups;

/// Decides whether the Mach-O file `after` behaves as `before`. Either may be fat.
///
/// An error means that a file is damaged; all that is wrong with a change is in the report.
pub(crate) fn files(before: &[u8], after: &[u8]) -> Result<Report> {
    files_with(before, after, Evidence::default())
}

/// What may be known of a shrunk arm64 slice, beyond its bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Evidence<'a> {
    /// The targets of the original's relocations. They show which references must have followed what moved.
    pub preserved: Option<&'a Preserved>,
    /// The address map that `shrink` made. Without one, a search finds where everything went.
    pub certificate: Option<&'a Certificate>,
}

/// As [`files`], with more evidence.
pub(crate) fn files_with(before: &[u8], after: &[u8], evidence: Evidence<'_>) -> Result<Report> {
    let old = fat::slices(before)?;
    let new = fat::slices(after)?;
    let architecture = |slice: &Slice<'_>| (slice.cpu_type, slice.cpu_subtype);
    let same_slices = old.iter().map(architecture).eq(new.iter().map(architecture));
    let check = |(index, slice): (usize, &Slice<'_>)| {
        let report = match same_slices {
            true => check_slice(slice, &new[index], evidence)?,
            false => SliceReport::failed("the files do not hold the same architectures"),
        };
        Ok(SliceReport { arch: slice.arch(), ..report })
    };
    Ok(Report { slices: old.iter().enumerate().map(check).collect::<Result<_>>()? })
}

/// Checks one arm64 slice before it is written. `after` is a patched and signed view of `image`, and
/// `fixups` are those of `image`. The original's own signature is trusted.
///
/// The report holds only the changes that are wrong or, with `strict`, assumed.
pub(crate) fn objections(
    image: &Image<'_>,
    fixups: &Fixups<'_>,
    after: &Patched<'_>,
    strict: bool,
) -> Result<SliceReport> {
    slice::check_patched(image, fixups, after, Wanted::Failures { strict })
}

/// Checks the result of `shrink`, and reports only the failures. `before` must have its instructions as
/// they were first linked. Without `preserved`, a rewrite that can only be assumed fails too.
pub(crate) fn check_shrunk(
    before: &Image<'_>,
    after: &Image<'_>,
    preserved: Option<&Preserved>,
    certificate: &Certificate,
) -> Result<SliceReport> {
    shrunk::check(before, after, preserved, certificate, Wanted::Failures { strict: preserved.is_none() })
}

/// Fails if the headers of `file` are damaged. Once both files have passed this, any error from [`files`]
/// is about the original.
fn admit(file: &[u8]) -> Result<()> {
    fat::slices(file)?.iter().try_for_each(|slice| arm64_image(slice).map(drop))
}

fn arm64_image<'a>(slice: &Slice<'a>) -> Result<Option<Image<'a>>> {
    Ok((slice.cpu_type == CPU_TYPE_ARM64).then(|| Image::parse(slice.data)).transpose()?.filter(Image::is_arm64))
}

/// Chooses the checker for one pair of slices.
fn check_slice(old: &Slice<'_>, new: &Slice<'_>, evidence: Evidence<'_>) -> Result<SliceReport> {
    match (arm64_image(old)?, arm64_image(new)?) {
        (Some(before), Some(after)) => check_images(&before, &after, evidence),
        _ if old.data == new.data => Ok(SliceReport::default()),
        _ => Ok(SliceReport::failed("only an arm64 slice may differ")),
    }
}

/// Checks two images as rewritten in place or as shrunk, whichever fits. The headers alone do not always
/// tell, because padding can absorb all that shrinking deletes.
fn check_images(before: &Image<'_>, after: &Image<'_>, evidence: Evidence<'_>) -> Result<SliceReport> {
    if evidence.certificate.is_some() {
        return check_moved(before, after, evidence);
    }
    let in_place = slice::check_images(before, after)?;
    if in_place.counts().wrong == 0 || !shrunk::has_layout(before, after) {
        return Ok(in_place);
    }
    let shrunk = check_moved(before, after, evidence)?;
    let has_moved = before.sections[0].range() != after.sections[0].range();
    Ok(if has_moved || shrunk.counts().wrong == 0 { shrunk } else { in_place })
}

/// Checks a shrunk image. A failure is the search's as likely as the image's, unless no certificate could avoid it.
fn check_moved(before: &Image<'_>, after: &Image<'_>, evidence: Evidence<'_>) -> Result<SliceReport> {
    let mut report = check_restored_and_moved(before, after, evidence)?;
    if evidence.certificate.is_none() && report.counts().wrong > 0 && shrunk::may_have_certificate(before, after)? {
        report.note(Note::CodeNotFound);
    }
    Ok(report)
}

/// `shrink` first restores the instructions that a linker or `optimize` had rewritten, so the same is
/// done here. The objects say what those were. A restoration that only the certificate claims is judged
/// like any other rewrite.
fn check_restored_and_moved(
    before: &Image<'_>,
    after: &Image<'_>,
    Evidence { preserved, certificate: given }: Evidence<'_>,
) -> Result<SliceReport> {
    let mut linked = preserve::restore(before, preserved.map_or(&[], |preserved| &preserved.rewrites));
    let certificate = match given {
        Some(given) => Cow::Borrowed(given),
        None => match search::find_certificate(&Image::parse(&linked)?, after, preserved) {
            Ok(found) => Cow::Owned(found),
            Err(wrong) => {
                return Ok(SliceReport {
                    faults: vec![wrong.into_fault(before)?],
                    notes: vec![Note::Shrunk],
                    ..SliceReport::default()
                });
            }
        },
    };
    if let Some(rewrites) = preserved.map(|preserved| &preserved.rewrites).filter(|_| given.is_some()) {
        let is_known = |one: &Rewrite| {
            rewrites.binary_search_by_key(&one.place, |known| known.place).is_ok_and(|at| rewrites[at] == *one)
        };
        if !certificate.restored.iter().all(is_known) {
            return Ok(SliceReport::failed("the address map restores an instruction that the objects do not have"));
        }
    } else if preserved.is_none() && !certificate.restored.is_empty() {
        linked = preserve::restore(before, &certificate.restored);
        let report = slice::check_restored(before, &linked)?;
        if report.counts().wrong > 0 {
            return Ok(report);
        }
    }
    shrunk::check(&Image::parse(&linked)?, after, preserved, &certificate, Wanted::Everything)
}
