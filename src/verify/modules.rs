//! Modules that hash their own code at start-up, found by their marker symbols.

use std::ops::Range;

use memchr::memmem;

use crate::addr::Addr;
use crate::read::Symbols;

/// The marker symbols' names end with one of these, followed by `start` or `end`. The first is that of
/// BoringSSL and AWS-LC, whose builds may add a prefix, and the second is Go's.
const MARKERS: [&[u8]; 2] = [b"BORINGSSL_bcm_text_", b"go:textfips"];

pub fn self_hashed_modules(symbols: &Symbols<'_>) -> Vec<Range<Addr>> {
    // Searching the strings is far quicker than looking up every symbol's name.
    let present = MARKERS.into_iter().filter(|marker| memmem::find(symbols.strings, marker).is_some());
    let mut modules = Vec::new();
    for marker in present {
        let bounds = |suffix: &[u8]| {
            let is_bound = |name: &[u8]| name.strip_suffix(suffix).is_some_and(|name| name.ends_with(marker));
            let named = symbols.iter().filter_map(|symbol| symbol.addr().filter(|_| is_bound(symbols.name(&symbol))));
            let mut bounds: Vec<Addr> = named.collect();
            bounds.sort_unstable();
            bounds
        };
        modules.extend(bounds(b"start").into_iter().zip(bounds(b"end")).map(|(start, end)| start..end));
    }
    modules
}
