//! Every place where the unwinder can resume a function.

use std::ops::Range;

use rayon::prelude::*;

use super::{EhFrame, Lsda, UnwindInfo, encoding};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::Image;

/// A function and its LSDA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LsdaUse {
    /// The function's extent. It is exact if an FDE gives it, and otherwise runs to the next unwind entry.
    pub function: Range<Addr>,
    pub lsda: Addr,
}

/// Every function that `__unwind_info` or `__eh_frame` gives an LSDA, ascending and without repeats.
pub fn lsda_uses(info: &UnwindInfo, frames: &EhFrame<'_>) -> Vec<LsdaUse> {
    let from_fdes =
        frames.fdes.iter().filter_map(|fde| Some(LsdaUse { function: fde.function.clone(), lsda: fde.lsda? }));
    let from_entries = info.entries.iter().enumerate().filter_map(|(index, entry)| {
        let function = entry.start..info.end_of(index);
        entry.lsda.filter(|_| !function.is_empty()).map(|lsda| LsdaUse { function, lsda })
    });
    let mut uses: Vec<_> = from_fdes.chain(from_entries).collect();
    uses.sort_by_key(|used| (used.function.start, used.lsda));
    uses.dedup_by_key(|used| (used.function.start, used.lsda));
    uses
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LandingPads {
    /// The addresses of the pads, ascending and without repeats.
    pub pads: Vec<Addr>,
    /// Functions whose LSDA could not be understood, ascending: a pad may be anywhere in them.
    pub unknown: Vec<Range<Addr>>,
}

/// The landing pads of an image, from compact unwind entries and FDEs alike.
pub fn landing_pads(image: &Image<'_>) -> Result<LandingPads> {
    let (info, frames) = rayon::join(|| UnwindInfo::parse(image), || EhFrame::parse(image));
    LandingPads::from_tables(image, &info?, &frames?)
}

impl LandingPads {
    /// As [`landing_pads`], for a caller that has read the two tables already.
    pub fn from_tables(image: &Image<'_>, info: &UnwindInfo, frames: &EhFrame<'_>) -> Result<Self> {
        let uses = lsda_uses(info, frames);
        // In a damaged file, many functions can name one long table. Reading it for each would take
        // quadratic time.
        let size = |used: &LsdaUse| Lsda::parse(image, used.lsda).map_or(0, |lsda| lsda.table.len());
        if uses.par_iter().with_min_len(1024).map(size).sum::<usize>() / 4 > image.data.len() {
            bail!(Malformed, "the LSDAs' call-site tables add up to far more than the file");
        }
        let parts: Vec<Self> = uses.par_chunks(1024).map(|uses| Self::of(image, uses)).collect();
        let mut merged = Self {
            pads: parts.iter().map(|part| &part.pads[..]).collect::<Vec<_>>().concat(),
            unknown: parts.into_iter().flat_map(|part| part.unknown).collect(),
        };
        merged.pads.sort();
        merged.pads.dedup();
        for (index, entry) in info.entries.iter().enumerate() {
            let lacks_lsda = entry.encoding & encoding::HAS_LSDA != 0 && entry.lsda.is_none();
            let fde_offset = encoding::fde_offset(entry.encoding, image.header.cputype);
            if lacks_lsda || fde_offset.is_some_and(|offset| !frames.has_entry_at(offset)) {
                merged.unknown.push(entry.start..info.end_of(index));
            }
        }
        merged.unknown.sort_by_key(|function| function.start);
        Ok(merged)
    }

    fn of(image: &Image<'_>, uses: &[LsdaUse]) -> Self {
        let mut found = Self::default();
        let mut pads = Vec::new();
        for used in uses {
            pads.clear();
            let read = Lsda::parse(image, used.lsda).and_then(|lsda| {
                lsda.call_sites(used.function.clone())
                    .try_for_each(|site| site.map(|site| pads.extend(site.landing_pad)))
            });
            if read.is_err() {
                found.unknown.push(used.function.clone());
            }
            pads.sort_unstable();
            pads.dedup();
            found.pads.extend_from_slice(&pads);
        }
        found
    }
}
