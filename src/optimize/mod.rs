//! The `optimize` pipeline, from a file's bytes to the verified and signed result.
//!
//! ```
//! use macho_opt::optimize::{Options, optimize};
//!
//! let image = std::fs::read("testdata/sample/lld-nohints")?;
//! let options = Options { exclude: vec!["_main".parse()?], ..Options::default() };
//! let optimized = optimize(&image, &options)?;
//! assert!(optimized.report.removed > 0);
//! assert_eq!(optimized.result.to_vec().len(), image.len());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod exclusion;
mod report;
mod skip;

use std::ops::Range;

use foldhash::HashSet;

pub use self::exclusion::Exclusion;
pub(crate) use self::exclusion::resolve as resolve_exclusions;
pub use self::report::{KindCount, ReasonCount, Report, SliceReport};
pub use self::skip::Skip;
pub(crate) use self::skip::open;
use crate::addr::Addr;
use crate::apply::apply;
use crate::candidates::{self, Claims};
use crate::error::{Context, Result};
use crate::facts::{Facts, Sources};
pub use crate::facts::{Protected, Reason};
use crate::patched::Patched;
pub use crate::plan::Kind;
use crate::plan::{Plan, Verdict};
use crate::preserve::{Hint, Preserved, Source};
use crate::read::fat::{self, Slice};
use crate::read::runtime::Fixups;
use crate::read::signature::Signature;
pub use crate::read::signature::Signer;
use crate::read::{Code, Image};
use crate::sign;
use crate::timing::timed;
use crate::verify::{self, Region};

/// How to optimise. The default needs only the image, and applies only what is proved.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where to find the link's hints and relocation targets.
    pub source: Option<Source>,
    /// Consider only the sequences that a hint names.
    pub hints_only: bool,
    /// Replace a signature made with an identity by an ad-hoc one, instead of refusing the image.
    pub resign: bool,
    /// Code to leave alone.
    pub exclude: Vec<Exclusion>,
}

/// An optimised file that has not been written anywhere yet.
#[non_exhaustive]
pub struct Optimized<'a> {
    /// The new bytes, verified and signed.
    pub result: Patched<'a>,
    /// What was done.
    pub report: Report,
}

/// Optimises each arm64 slice of a Mach-O file, thin or fat.
pub fn optimize<'a>(data: &'a [u8], options: &Options) -> Result<Optimized<'a>> {
    Ok(optimize_and_stage(data, options, |_| ())?.0)
}

/// As [`optimize`], but also runs `stage` on the result during verification, and returns the stage's
/// value. This lets a caller prepare the output file in parallel.
///
/// `stage` may see results that are later rejected, so it must commit nothing.
pub(crate) fn optimize_and_stage<'a, T: Send>(
    data: &'a [u8],
    options: &Options,
    stage: impl Fn(&Patched<'a>) -> T + Sync,
) -> Result<(Optimized<'a>, T)> {
    let (mut whole, mut report, mut staged) = (Patched::new(data), Report::default(), None);
    for slice in fat::slices(data)? {
        let stage_whole = |part: &Patched<'_>| {
            let mut whole = whole.clone();
            whole.include(slice.offset, part);
            let staged = stage(&whole);
            (whole, staged)
        };
        let outcome = optimize_slice(slice, options, stage_whole);
        let (rewritten, slice_report) = if fat::is_fat(data) { outcome.context(|| slice.arch())? } else { outcome? };
        if let Some((result, result_staged)) = rewritten {
            (whole, staged) = (result, Some(result_staged));
        }
        report.add(slice_report);
    }
    let staged = staged.unwrap_or_else(|| stage(&whole));
    Ok((Optimized { result: whole, report }, staged))
}

/// Optimises one slice. The value of `stage` is `None` if the slice is passed through unchanged.
fn optimize_slice<T: Send>(
    slice: Slice<'_>,
    options: &Options,
    stage: impl Fn(&Patched<'_>) -> T + Sync,
) -> Result<(Option<T>, SliceReport)> {
    let image = match open(slice)? {
        Ok(image) => image,
        Err(skip) => return Ok((None, SliceReport::skipped(slice.arch(), skip))),
    };
    let signature = Signature::read(&image)?;
    signature.iter().try_for_each(|signature| sign::admit(signature, options.resign))?;
    let check_input =
        || signature.iter().try_for_each(|signature| timed("check signature", || sign::check(image.data, signature)));
    let rewrite = || -> Result<_> {
        let mut analysis = Analysis::new(&image, options)?;
        let (_, staged) = analysis.rewrite_and_stage(&image, options.resign, &stage)?;
        Ok((Some(staged), SliceReport::new(slice.arch(), &analysis.plan, signature.as_ref().map(Signature::signer))))
    };
    // Damage explains any other failure, so it is reported first.
    let (rewritten, intact) = rayon::join(rewrite, check_input);
    intact.and(rewritten)
}

/// What `optimize` would do to one image, and what it read to decide.
pub(crate) struct Analysis<'a> {
    pub code: Code<'a>,
    pub fixups: Fixups<'a>,
    pub preserved: Option<Preserved>,
    pub plan: Plan,
}

impl<'a> Analysis<'a> {
    pub fn new(image: &Image<'a>, options: &Options) -> Result<Self> {
        Self::with(image, options, |fixups| {
            options
                .source
                .as_ref()
                .map(|source| timed("read objects", || Preserved::load_for_rewriting(image, fixups, source)))
                .transpose()
        })
    }

    /// As [`Analysis::new`], with the hints and targets that `load` gives in place of those of `options.source`.
    pub(crate) fn with(
        image: &Image<'a>,
        options: &Options,
        load: impl FnOnce(&Fixups<'a>) -> Result<Option<Preserved>> + Send,
    ) -> Result<Self> {
        let tables = || Fixups::parse(image).and_then(|fixups| Ok((load(&fixups)?, fixups)));
        let (tables, code) = rayon::join(tables, || Code::new(image));
        let (code, (preserved, fixups)) = (code?, tables?);
        let excluded = exclusion::resolve(&options.exclude, image, &code)?;
        let scope = Scope {
            hints: preserved.as_ref().map_or(&[], |preserved| &preserved.hints),
            preserved: preserved.as_ref(),
            excluded: &excluded,
            hints_only: options.hints_only,
        };
        let plan = plan(image, &code, &fixups, scope)?;
        Ok(Self { code, fixups, preserved, plan })
    }

    /// Applies the plan, signs the result and verifies it.
    ///
    /// Without hints, both the optimiser and the verifier must prove every change. Their searches have
    /// different limits, so a function in which the verifier can only assume a change is withdrawn from the
    /// plan. So is a function in which the verifier contradicts a hint. Any other change that it finds
    /// wrong is an error.
    pub fn rewrite(&mut self, image: &Image<'a>, resign: bool) -> Result<Patched<'a>> {
        Ok(self.rewrite_and_stage(image, resign, |_| ())?.0)
    }

    /// As [`Analysis::rewrite`], calling `stage` with each attempt while it is verified.
    fn rewrite_and_stage<T: Send>(
        &mut self,
        image: &Image<'a>,
        resign: bool,
        stage: impl Fn(&Patched<'_>) -> T + Sync,
    ) -> Result<(Patched<'a>, T)> {
        const MAX_WITHDRAWALS: usize = 4;
        let (strict, mut withdrawals) = (self.preserved.is_none(), 0);
        loop {
            let mut result = timed("apply", || apply(image, &self.code, &self.plan.edits));
            timed("sign", || sign::update(image, &mut result, resign))?;
            let (objections, staged) = rayon::join(
                || timed("verify", || verify::objections(image, &self.fixups, &result, strict)),
                || timed("write", || stage(&result)),
            );
            let objections = objections?;
            if withdrawals == MAX_WITHDRAWALS || !self.can_withdraw(&objections) {
                return objections.require(image, strict).map(|()| (result, staged));
            }
            self.plan.withdraw(&self.code, objections.regions.iter().map(Region::addr));
            withdrawals += 1;
        }
    }

    /// Whether withdrawing functions would answer the objections: there are some, and each either is only
    /// an assumption or concerns a function that relies on a hint.
    fn can_withdraw(&self, objections: &verify::SliceReport) -> bool {
        if objections.regions.is_empty() || !objections.faults.is_empty() {
            return false;
        }
        let vouched = self.plan.outcomes().filter(|outcome| outcome.verdict == Verdict::Vouched);
        let vouched: HashSet<_> = vouched.map(|outcome| self.code.function_at(outcome.addr)).collect();
        let is_vouched = |region: &Region| vouched.contains(&self.code.function_at(region.addr()));
        objections.regions.iter().all(|region| region.verdict().passes(false) || is_vouched(region))
    }
}

/// What a plan may use and must avoid.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope<'a> {
    /// Sorted by the address of their first instruction.
    pub hints: &'a [Hint],
    pub preserved: Option<&'a Preserved>,
    /// Code that is analysed as usual, but never changed.
    pub excluded: &'a [Range<Addr>],
    pub hints_only: bool,
}

/// Decides the edits to an image, without making or verifying them.
pub(crate) fn plan(image: &Image<'_>, code: &Code<'_>, fixups: &Fixups<'_>, scope: Scope<'_>) -> Result<Plan> {
    let candidates = timed("candidates", || candidates::find(code));
    let sources = Sources { image, code, fixups, preserved: scope.preserved, excluded: scope.excluded };
    let facts = timed("facts", || Facts::gather(sources, &candidates))?;
    Ok(timed("plan", || Plan::new(&facts, &candidates, &Claims::new(scope.hints), scope.hints_only)))
}
