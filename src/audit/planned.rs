//! The listing of what `optimize` would do.

use super::builder::{Builder, Item};
use super::listing::{Class, Listing, Verdict, Word};
use super::names::{Naming, Table};
use super::sequence::load_width;
use crate::error::Result;
use crate::optimize::{Analysis, Options};
use crate::plan::{self, Kind, Outcome};
use crate::read::Image;

/// Lists the candidates of an image. `names` is called in parallel with the analysis.
pub fn list<'a>(
    image: &Image<'a>,
    options: &Options,
    names: impl FnOnce() -> Result<Table<'a>> + Send,
) -> Result<Listing<'a>> {
    let (analysis, builder) = rayon::join(|| analyse(image, options), || Builder::new(image, names()?));
    let (Analysis { code, fixups, preserved, mut plan }, mut builder) = (analysis?, builder?);
    let naming = builder.listing.names.naming;
    preserved.iter().for_each(|preserved| builder.add_owners(preserved));
    plan.edits.sort_by_key(|edit| edit.candidate);
    let mut edits = &plan.edits[..];
    let constants = image.segment("__TEXT").map(|segment| segment.range()).unwrap_or_default();
    for outcome in plan.outcomes() {
        let &Outcome { addr, referent, kind, removed, .. } = outcome;
        let (verdict, reason) = match outcome.verdict {
            plan::Verdict::Proved => (Verdict::Proved, None),
            plan::Verdict::Vouched => (Verdict::Vouched, None),
            // A snapshot holds only rewrites.
            plan::Verdict::Left(_) if naming == Naming::Stable => continue,
            plan::Verdict::Left(reason) => (Verdict::Left, Some(reason)),
        };
        let class = || match reason {
            Some(reason) => Class::new(kind, verdict).because(reason, Some(reason.explanation())),
            None => Class::new(kind, verdict),
        };
        let word = code.word(code.pos_of(addr).expect("a candidate is in code"));
        let adrp = Word { addr, before: word, after: word };
        let may_be_literal = !matches!(kind, Kind::AdrpAdd | Kind::AdrpAddLdr) && constants.contains(&referent);
        let target =
            (kind != Kind::Other).then(|| (referent, may_be_literal.then(|| load_width(image, adrp)).flatten()));

        let own;
        (own, edits) = edits.split_at(edits.iter().take_while(|edit| edit.candidate <= addr).count());
        let changed = own.iter().map(|edit| Word { addr: edit.addr, before: edit.before, after: edit.after });
        let kept = own.iter().all(|edit| edit.addr != addr).then_some(adrp);
        let item = Item { addr, target, removed: removed.into(), detail: None };
        builder.add((kind, verdict, reason), class, item, kept.into_iter().chain(changed));
    }
    builder.listing.protected = plan.protected;
    Ok(builder.finish(image, &fixups))
}

/// The plan that `optimize` would apply. It runs the verifier too, since `optimize` drops any rewrite that
/// the verifier cannot prove.
fn analyse<'a>(image: &Image<'a>, options: &Options) -> Result<Analysis<'a>> {
    let mut analysis = Analysis::new(image, options)?;
    analysis.rewrite(image, true)?;
    Ok(analysis)
}
