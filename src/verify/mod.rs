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

use crate::error::{Context, Result};
use crate::patched::Patched;
use crate::read::Image;
use crate::read::fat::{self, Slice};
use crate::read::runtime::Fixups;

/// Decides whether the Mach-O file `after` behaves as `before`. Either may be fat.
///
/// An error means that a file is damaged; all that is wrong with a change is in the report.
pub fn files(before: &[u8], after: &[u8]) -> Result<Report> {
    let old = fat::slices(before).context(|| "the original")?;
    let new = fat::slices(after).context(|| "the new file")?;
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
    Ok(SliceReport { arch: "arm64", ..slice::check_patched(image, fixups, after)? })
}

/// Chooses the checker for one pair of slices.
fn check_slice(old: &Slice<'_>, new: &Slice<'_>) -> Result<SliceReport> {
    let before = (old.cpu_type == CPU_TYPE_ARM64).then(|| Image::parse(old.data)).transpose();
    let Some(before) = before.context(|| "the original")?.filter(Image::is_arm64) else {
        let same = old.data == new.data;
        return Ok(if same { SliceReport::default() } else { SliceReport::failed("only an arm64 slice may differ") });
    };
    let after = Image::parse(new.data).context(|| "the new file")?;
    slice::check_images(&before, &after).context(|| "the original")
}
