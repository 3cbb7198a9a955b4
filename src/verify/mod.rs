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
mod convention;
mod dispatch;
mod edges;
mod hashes;
mod judge;
mod modules;
mod outcome;
mod pads;
mod program;
mod reads;
mod report;
mod scan;
mod show;
mod shrunk;
mod slice;
mod solver;
mod trace;
mod values;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;

pub use outcome::{Options, Outcome, SliceOutcome, verify, verify_files, verify_inputs};
pub use report::{Cause, Counts, Fault, Note};
pub(crate) use report::{Region, Report, SliceReport, Verdict};
pub use show::{Line, Problem};
pub(crate) use shrunk::Moved;

use self::judge::Wanted;
use crate::error::Result;
use crate::patched::Patched;
use crate::preserve::Preserved;
use crate::read::Image;
use crate::read::fat::{self, Slice};
use crate::read::runtime::Fixups;

/// Decides whether the Mach-O file `after` behaves as `before`. Either may be fat.
///
/// An error means that a file is damaged; all that is wrong with a change is in the report.
pub(crate) fn files(before: &[u8], after: &[u8]) -> Result<Report> {
    files_with(before, after, None)
}

/// As [`files`], with the preserved targets of the arm64 slice of `before`. They tell of the
/// pointers to code that a shrunk image must have moved.
pub(crate) fn files_with(before: &[u8], after: &[u8], preserved: Option<&Preserved>) -> Result<Report> {
    let old = fat::slices(before)?;
    let new = fat::slices(after)?;
    let architecture = |slice: &Slice<'_>| (slice.cpu_type, slice.cpu_subtype);
    let same_slices = old.iter().map(architecture).eq(new.iter().map(architecture));
    let check = |(index, slice): (usize, &Slice<'_>)| {
        let report = match same_slices {
            true => check_slice(slice, &new[index], preserved)?,
            false => SliceReport::failed("the files do not hold the same architectures"),
        };
        Ok(SliceReport { arch: slice.arch(), ..report })
    };
    Ok(Report { slices: old.iter().enumerate().map(check).collect::<Result<_>>()? })
}

/// The same check of one arm64 slice that is not yet written: `after` is a signed view of `image`,
/// and `fixups` are the image's. The original's own signature is taken to be valid.
///
/// The report holds only what is wrong or, under `strict`, assumed.
pub(crate) fn objections(
    image: &Image<'_>,
    fixups: &Fixups<'_>,
    after: &Patched<'_>,
    strict: bool,
) -> Result<SliceReport> {
    slice::check_patched(image, fixups, after, Wanted::Failures { strict })
}

/// Fails with [`ErrorKind::Verification`](crate::ErrorKind), naming the first problems, unless
/// `after` is a rightly shrunk `before`.
pub(crate) fn require_shrunk(before: &Image<'_>, after: &Image<'_>, preserved: Option<&Preserved>) -> Result<()> {
    shrunk::check(before, after, preserved, Wanted::Failures { strict: false })?.require(before, false)
}

/// Fails if the headers of a file are damaged. Once both files are admitted, an error from [`files`]
/// is about the original.
fn admit(file: &[u8]) -> Result<()> {
    fat::slices(file)?.iter().try_for_each(|slice| arm64_image(slice).map(drop))
}

fn arm64_image<'a>(slice: &Slice<'a>) -> Result<Option<Image<'a>>> {
    Ok((slice.cpu_type == CPU_TYPE_ARM64).then(|| Image::parse(slice.data)).transpose()?.filter(Image::is_arm64))
}

/// Chooses the checker for one pair of slices.
fn check_slice(old: &Slice<'_>, new: &Slice<'_>, preserved: Option<&Preserved>) -> Result<SliceReport> {
    match (arm64_image(old)?, arm64_image(new)?) {
        (Some(before), Some(after)) => check_images(&before, &after, preserved),
        _ if old.data == new.data => Ok(SliceReport::default()),
        _ => Ok(SliceReport::failed("only an arm64 slice may differ")),
    }
}

/// Padding can swallow all that shrinking deletes, so the headers alone do not always tell which check is meant.
fn check_images(before: &Image<'_>, after: &Image<'_>, preserved: Option<&Preserved>) -> Result<SliceReport> {
    let in_place = slice::check_images(before, after)?;
    if in_place.counts().wrong == 0 || !shrunk::has_layout(before, after) {
        return Ok(in_place);
    }
    let shrunk = shrunk::check(before, after, preserved, Wanted::Everything)?;
    let has_moved = before.sections[0].range() != after.sections[0].range();
    Ok(if has_moved || shrunk.counts().wrong == 0 { shrunk } else { in_place })
}
