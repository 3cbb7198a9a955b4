//! The listing of what `shrink` would do, function by function.

use foldhash::HashMap;

use super::builder::{Builder, Item};
use super::listing::{Class, Listing, Verdict};
use super::names::{Naming, Table};
use crate::error::Result;
use crate::preserve::Preserved;
use crate::read::Image;
use crate::read::runtime::Fixups;
use crate::shrink::{self, Function, Options, Reason, Report};

pub const DELETE: &str = "Delete";
pub const FOLD: &str = "Fold";
pub const OUTLINE: &str = "Outline";
pub const RIGID: &str = "Rigid";

pub const REASONS: [Reason; 11] = [
    Reason::Assembly,
    Reason::LinkerCode,
    Reason::DataInCode,
    Reason::SeveralEntries,
    Reason::AddressTaken,
    Reason::ComputedBranch,
    Reason::JumpTable,
    Reason::Unwind,
    Reason::Template,
    Reason::Excluded,
    Reason::BiasedAddress,
];

pub fn list<'a>(image: &Image<'a>, options: &Options, names: Table<'a>) -> Result<Listing<'a>> {
    // The result is thrown away, so an image that is signed with an identity need not be refused.
    let report = shrink::shrink(image.data, &Options { resign: true, ..options.clone() })?.report;
    let naming = names.naming;
    let mut builder = Builder::new(image, names)?;
    if let Some(source) = &options.source {
        builder.add_owners(&Preserved::load(image, source)?);
    }
    if naming == Naming::Stable {
        let_least_name_survive(&mut builder.listing.names, &report.functions);
    }
    for &Function { address: addr, saved, rigid, folded_into, .. } in &report.functions {
        let item = |target, bytes: i64| Item { addr, target, removed: (bytes / 4) as i32, detail: None };
        // What a fold saves depends on which function survives, and so on link order. A snapshot leaves it out.
        let folded =
            folded_into.map(|to| (FOLD, item(Some((to, None)), if naming == Naming::Stable { 0 } else { saved.fold })));
        let edited = [(DELETE, saved.delete), (OUTLINE, saved.outline)].into_iter().filter(|pass| pass.1 != 0);
        for (kind, item) in folded.into_iter().chain(edited.map(|(kind, bytes)| (kind, item(None, bytes)))) {
            builder.add((kind, None), || Class::new(kind, Verdict::Planned), item, []);
        }
        if let Some(reason) = rigid {
            let class = || Class::new(RIGID, Verdict::Left).because(reason, Some(reason.explanation()));
            builder.add((RIGID, Some(reason as u8)), class, item(None, 0), []);
        }
    }
    builder.listing.code = report.code;
    builder.listing.notes = notes(&report);
    Ok(builder.finish(image, &Fixups::default()))
}

/// The parts of the change in size that belong to no function, and so to no entry.
fn notes(report: &Report) -> Vec<String> {
    let bodies = report.functions.iter().map(|function| function.saved.outline).sum::<i64>() - report.saved.outline;
    let bodies = (bodies != 0).then(|| format!("{} outlined bodies add {bodies} bytes", report.bodies));
    let padding = (report.padding_saved != 0).then(|| format!("padding changes by {:+} bytes", -report.padding_saved));
    let pages = format!("pages of 16 KiB saved: {}", report.pages_saved);
    let constants = (report.folded_constants > 0)
        .then(|| format!("{} folded constants save {} bytes", report.folded_constants, report.constants_saved));
    let order = report.reordered.then(|| "functions are reordered".into());
    bodies.into_iter().chain(padding).chain(constants).chain(order).chain([pages]).collect()
}

/// Link order decides which of several equal functions survives a fold. So that a snapshot does not depend on
/// that, the survivor swaps names with the function whose name sorts first.
fn let_least_name_survive(names: &mut Table<'_>, functions: &[Function]) {
    let mut least = HashMap::default();
    for function in functions {
        let Some(survivor) = function.folded_into else { continue };
        let (Some(own), Some(survivor)) = (names.at(function.address).next(), names.at(survivor).next()) else {
            continue;
        };
        let best = least.entry(survivor).or_insert(survivor);
        if names.sorted[own].text < names.sorted[*best].text {
            *best = own;
        }
    }
    for (survivor, best) in least {
        if let Ok([survivor, best]) = names.sorted.get_disjoint_mut([survivor, best]) {
            std::mem::swap(&mut survivor.text, &mut best.text);
        }
    }
}
