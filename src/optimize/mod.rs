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
    let mut optimized = Optimized { result: Patched::new(data), report: Report::default() };
    for slice in fat::slices(data)? {
        let outcome = optimize_slice(slice, options);
        let (result, report) = if fat::is_fat(data) { outcome.context(|| slice.arch())? } else { outcome? };
        optimized.result.include(slice.offset, &result);
        optimized.report.add(report);
    }
    Ok(optimized)
}

fn optimize_slice<'a>(slice: Slice<'a>, options: &Options) -> Result<(Patched<'a>, SliceReport)> {
    let image = match open(slice)? {
        Ok(image) => image,
        Err(skip) => return Ok((Patched::new(slice.data), SliceReport::skipped(slice.arch(), skip))),
    };
    let signature = Signature::read(&image)?;
    signature.iter().try_for_each(|signature| sign::admit(signature, options.resign))?;
    let check_input = || signature.iter().try_for_each(|signature| sign::check(image.data, signature));
    let rewrite = || -> Result<_> {
        let mut analysis = Analysis::new(&image, options)?;
        let result = analysis.rewrite(&image, options.resign)?;
        Ok((result, SliceReport::new(slice.arch(), &analysis.plan, signature.as_ref().map(Signature::signer))))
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
            options.source.as_ref().map(|source| Preserved::load_for_rewriting(image, fixups, source)).transpose()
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
    /// Without hints every change must be proved, and twice: the two analyses have different
    /// limits, so a function in which the verifier can only assume a change is withdrawn from the
    /// plan. So is one in which it contradicts a hint. Any other change that it finds wrong is an error.
    pub fn rewrite(&mut self, image: &Image<'a>, resign: bool) -> Result<Patched<'a>> {
        const WITHDRAWALS: usize = 4;
        let (strict, mut attempt) = (self.preserved.is_none(), 0);
        loop {
            let mut result = apply(image, &self.code, &self.plan.edits);
            sign::update(image, &mut result, resign)?;
            let Err(failure) = verify::require(image, &self.fixups, &result, strict) else {
                return Ok(result);
            };
            let report = verify::patched(image, &self.fixups, &result)?;
            attempt += 1;
            let vouched = self.plan.outcomes().filter(|outcome| outcome.verdict == Verdict::Vouched);
            let vouched: HashSet<_> = vouched.map(|outcome| self.code.function_at(outcome.addr)).collect();
            let failed = || report.regions.iter().filter(|region| !region.verdict().passes(strict));
            let is_excusable = |region: &Region| {
                region.verdict().passes(false) || vouched.contains(&self.code.function_at(region.addr()))
            };
            if attempt > WITHDRAWALS || failed().next().is_none() || !failed().all(is_excusable) {
                return Err(failure);
            }
            self.plan.withdraw(&self.code, failed().map(Region::addr));
        }
    }
}

/// What a plan may use and must avoid.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope<'a> {
    /// Sorted by first place.
    pub hints: &'a [Hint],
    pub preserved: Option<&'a Preserved>,
    /// Code that is analysed as usual, but never changed.
    pub excluded: &'a [Range<Addr>],
    pub hints_only: bool,
}

/// Decides the edits to an image, without making or verifying them.
pub(crate) fn plan(image: &Image<'_>, code: &Code<'_>, fixups: &Fixups<'_>, scope: Scope<'_>) -> Result<Plan> {
    let candidates = candidates::find(code);
    let sources = Sources { image, code, fixups, preserved: scope.preserved, excluded: scope.excluded };
    let facts = Facts::gather(sources, &candidates)?;
    Ok(Plan::new(&facts, &candidates, &Claims::new(scope.hints), scope.hints_only))
}

/// The ranges of code that no plan for this image would touch.
pub(crate) fn protected(
    image: &Image<'_>,
    fixups: &Fixups<'_>,
    preserved: Option<&Preserved>,
) -> Result<Vec<Protected>> {
    let code = &Code::new(image)?;
    Ok(Facts::gather(Sources { image, code, fixups, preserved, excluded: &[] }, &candidates::find(code))?.protected)
}
