//! Distances that assembly keeps among its unmarked data, as `.quad variable - .` and a table of cases do.
//!
//! The code adds such a distance to the data's own address. Only the objects tell which words are distances, so
//! without them everything that a word may lead to keeps its distance from the data.

use std::ops::Range;

use crate::addr::Addr;
use crate::arm64::is_table_entry;
use crate::error::{Result, bail};
use crate::read::{Image, UnmarkedData};
use crate::shrink::model::code::addresses;

/// What the scan has found in one function.
pub struct Function<'a> {
    pub range: &'a Range<Addr>,
    /// Pairs of an instruction and the address in `__text` that it builds.
    pub built: &'a [(Addr, Addr)],
    pub has_indirect_branch: bool,
    pub has_indirect_call: bool,
}

impl Function<'_> {
    /// The pairs of addresses whose distance may be stored in the data that the function refers to.
    pub fn spans(&self, image: &Image, text: &Range<Addr>, unmarked: &UnmarkedData) -> Result<Vec<Range<Addr>>> {
        let leads_to = |at: Addr, origin: Addr| {
            Some(origin.offset((image.word_at(at)? as i32).into())).filter(|target| target.0.is_multiple_of(4))
        };
        let labels = || self.built.iter().map(|&(_, label)| label);
        // Apple's compiler may put a switch's table in `__text`. Its entries count from a label in the function.
        let is_own_label = |label: Addr| self.range.start < label && label < self.range.end && !unmarked.is_data(label);
        let has_switch = self.has_indirect_branch && labels().any(is_own_label);
        let is_switch_table = |label: Addr| has_switch && image.word_at(label).is_some_and(is_table_entry);
        let mut spans = Vec::new();
        for label in labels().filter(|&label| unmarked.is_data(label) && !is_switch_table(label)) {
            let first = leads_to(label, label);
            if let Some(target) = first.filter(|&target| !text.contains(&target) && image.section_at(target).is_some())
            {
                bail!(
                    Refused(NeedsObjects),
                    "the data at {label} may hold a distance to {target}; give --map or --relocs"
                );
            }
            // The entries count either from the table, or each from its own place.
            for counts_from_label in [true, false] {
                let entries = addresses(&(label..text.end)).take_while(|&at| unmarked.is_data(at));
                let targets = entries.map_while(|at| leads_to(at, if counts_from_label { label } else { at }));
                let targets = targets.take_while(|target| text.contains(target));
                spans.push(targets.fold(label..label, |hull, target| hull.start.min(target)..hull.end.max(target)));
            }
            // A table of bytes or halfwords can be read in too many ways, so all that is near it stays as it is.
            let has_own_cases = first.is_some_and(|case| case != label && self.range.contains(&case));
            if (self.has_indirect_branch || self.has_indirect_call) && !has_own_cases {
                let near = UnmarkedData::NEAR;
                spans.push(label.offset(-near.min(label - text.start))..label.offset(near).min(text.end.offset(-4)));
            }
        }
        Ok(spans)
    }
}
