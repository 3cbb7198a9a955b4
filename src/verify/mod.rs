//! Phase 6: an independent check that a rewritten image behaves as the original.
//!
//! It sees only bytes, and shares only the readers and the instruction model with the optimiser.
//! It errs towards alarm: a change that it does not understand is wrong. `docs/soundness.md` says
//! what counts as a proof, and `docs/verify.md` what is reported.
//!
//! `slice` finds the words that differ, and `program` scans the original once. Then `judge` takes
//! each changed word, and asks `values` what registers hold before it and `reads` what becomes of
//! them after it. Those two look only as far from a change as they must.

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
mod program;
mod reads;
mod report;
mod scan;
mod show;
mod slice;
mod solver;
mod trace;
mod values;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;

pub use report::{Cause, Counts, Fault, Note, Reason, Region, Report, SliceReport, Verdict, Word};
pub use show::{Line, Problem};

use self::judge::Wanted;
use crate::error::Result;
use crate::patched::Patched;
use crate::read::Image;
use crate::read::fat::{self, Slice};
use crate::read::runtime::Fixups;

/// Decides whether the Mach-O file `after` behaves as `before`. Either may be fat.
///
/// An error means that a file is damaged; all that is wrong with a change is in the report.
pub fn files(before: &[u8], after: &[u8]) -> Result<Report> {
    let old = fat::slices(before)?;
    let new = fat::slices(after)?;
    let architecture = |slice: &Slice<'_>| (slice.cpu_type, slice.cpu_subtype);
    let same_slices = old.iter().map(architecture).eq(new.iter().map(architecture));
    let check = |(index, slice): (usize, &Slice<'_>)| {
        let report = match same_slices {
            true => check_slice(slice, &new[index])?,
            false => SliceReport::failed("the files do not hold the same architectures"),
        };
        Ok(SliceReport { arch: slice.arch(), ..report })
    };
    Ok(Report { slices: old.iter().enumerate().map(check).collect::<Result<_>>()? })
}

/// The same check of one arm64 slice that is not yet written: `after` is a signed view of `image`,
/// and `fixups` are the image's. The original's own signature is taken to be valid.
pub fn patched(image: &Image<'_>, fixups: &Fixups<'_>, after: &Patched<'_>) -> Result<SliceReport> {
    Ok(SliceReport { arch: "arm64", ..slice::check_patched(image, fixups, after, Wanted::Everything)? })
}

/// The same as [`patched`], but quicker, for a caller that needs no report.
///
/// Fails with [`ErrorKind::Verification`](crate::ErrorKind), naming the first problems, if anything
/// is wrong or, under `strict`, assumed.
pub fn require(image: &Image<'_>, fixups: &Fixups<'_>, after: &Patched<'_>, strict: bool) -> Result<()> {
    slice::check_patched(image, fixups, after, Wanted::Failures { strict })?.require(image, strict)
}

/// Fails if the headers of a file are damaged. Once both files are admitted, an error from [`files`]
/// is about the original.
pub fn admit(file: &[u8]) -> Result<()> {
    fat::slices(file)?.iter().try_for_each(|slice| arm64_image(slice).map(drop))
}

fn arm64_image<'a>(slice: &Slice<'a>) -> Result<Option<Image<'a>>> {
    Ok((slice.cpu_type == CPU_TYPE_ARM64).then(|| Image::parse(slice.data)).transpose()?.filter(Image::is_arm64))
}

/// Chooses the checker for one pair of slices.
fn check_slice(old: &Slice<'_>, new: &Slice<'_>) -> Result<SliceReport> {
    match (arm64_image(old)?, arm64_image(new)?) {
        (Some(before), Some(after)) => slice::check_images(&before, &after),
        _ if old.data == new.data => Ok(SliceReport::default()),
        _ => Ok(SliceReport::failed("only an arm64 slice may differ")),
    }
}
