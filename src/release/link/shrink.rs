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
    /// Shrinks the output in place, if there is one. The link's own map replaces `options.source`.
    ///
    /// If the image has a debug map, `dsymutil` first makes its dSYM. Both are then rewritten.
    /// With no `dsymutil`, the debugging information is dropped.
    pub fn shrink(&self, options: &Options, dsymutil: Option<&Path>) -> Result<Option<Outcome>> {
        let Some(image) = &self.image else { return Ok(None) };
        // Shrinking without the objects rests on a promise that only the user can make, so a map is required.
        let map = self.require_map().map(Path::to_owned);
        let mut options = Options { source: Some(Source::Map(map.in_file(image)?)), ..options.clone() };
        options.header_pad = options.header_pad.max(self.parsed.header_pad());
        if options.order.is_empty() {
            options.order = self.own_order()?;
        }
        let input = Input::open(image)?;
        remove_debug_object(image)?;
        // An ordinary link that keeps no LTO object leaves a debug map whose objects are gone, so that is
        // no error.
        let dsymutil = if has_only_a_dead_debug_map(&input).in_file(image)? { None } else { dsymutil };
        dsymutil.iter().try_for_each(|dsymutil| make_dsym(dsymutil, &input))?;
        let dsym = dsymutil.map_or(Dsym::Discard, |dsymutil| Dsym::Find { dsymutil: dsymutil.into() });
        shrink_file(&input, &Job { options, dsym, ..Job::default() }).map(Some)
    }

    /// The functions that the link itself put first. They stay there whatever else is reordered.
    fn own_order(&self) -> Result<SymbolList> {
        let mut text = Vec::new();
        // A linker only warns about a missing order file, so it is no error here either.
        for path in self.parsed.order_files().filter(|path| path.is_file()) {
            text.extend([without_bom(&Input::open(path)?), b"\n"].concat());
        }
        Ok(SymbolList::parse(&text).context(|| "the link's -order_file")?.or_nothing())
    }
}
