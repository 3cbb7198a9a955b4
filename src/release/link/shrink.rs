//! Shrinks a link's output, after `dsymutil` has read its debug map.

use std::path::Path;

use super::Link;
use crate::error::{Context, Result};
use crate::preserve::Source;
use crate::read::input::Input;
use crate::release::shrink::has_only_a_dead_debug_map;
use crate::shrink::{Dsym, Job, Options, Outcome, SymbolList, make_dsym, remove_debug_object, shrink_file};
use crate::text::without_bom;

impl Link {
    /// Shrinks the output in place, if there is one; `options.source` is the link's own map.
    ///
    /// If the image has a debug map, `dsymutil` first makes its dSYM. Both are then rewritten.
    /// With no `dsymutil`, the debugging information is dropped.
    pub fn shrink(&self, options: &Options, dsymutil: Option<&Path>) -> Result<Option<Outcome>> {
        let Some(image) = &self.image else { return Ok(None) };
        // Doing without the objects takes a promise that only the user can give.
        let map = self.require_map().map(Path::to_owned);
        let mut options = Options { source: Some(Source::Map(map.in_file(image)?)), ..options.clone() };
        options.header_pad = options.header_pad.max(self.parsed.header_pad());
        if options.order.is_empty() {
            options.order = self.own_order()?;
        }
        let input = Input::open(image)?;
        remove_debug_object(image)?;
        // A link that keeps no LTO object leaves such a map, and is no less ordinary for that.
        let dsymutil = if has_only_a_dead_debug_map(&input).in_file(image)? { None } else { dsymutil };
        dsymutil.iter().try_for_each(|dsymutil| make_dsym(dsymutil, &input))?;
        let dsym = dsymutil.map_or(Dsym::Discard, |dsymutil| Dsym::Find { dsymutil: dsymutil.into() });
        shrink_file(&input, &Job { options, dsym, ..Job::default() }).map(Some)
    }

    /// The functions that the link itself put first. They stay there whatever else is reordered.
    fn own_order(&self) -> Result<SymbolList> {
        let mut text = Vec::new();
        // A linker only warns of an order file that is missing.
        for path in self.parsed.order_files().filter(|path| path.is_file()) {
            text.extend([without_bom(&Input::open(path)?), b"\n"].concat());
        }
        Ok(SymbolList::parse(&text).context(|| "the link's -order_file")?.or_nothing())
    }
}
