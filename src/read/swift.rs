//! Which functions Swift's compiler wrote, as their names tell.

use super::{Image, Symbols};
use crate::addr::Addr;
use crate::error::Result;

/// The prefixes of Swift's mangled names, and of the names of the helpers that its compiler adds.
const PREFIXES: [&[u8]; 3] = [b"_$s", b"_$S", b"___swift_"];

/// Whether an image holds any of Swift's metadata.
pub fn has_swift(image: &Image<'_>) -> bool {
    image.sections.iter().any(|section| section.name.starts_with(b"__swift5_"))
}

/// The addresses of the symbols that Swift's compiler named, ascending. An image without Swift's metadata has none.
///
/// Swift has no assembly and no naked functions, so each of these is an ordinary function even if it has no
/// unwind data. That case is common: without `-g`, Swift omits unwind data if a function cannot throw a C++
/// exception.
pub fn swift_symbols(image: &Image<'_>) -> Result<Vec<Addr>> {
    if !has_swift(image) {
        return Ok(Vec::new());
    }
    let symbols = Symbols::parse(image)?;
    let is_swifts = |(_, name): &(Addr, &[u8])| PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    let labels = symbols.iter().filter_map(|symbol| symbols.label(&symbol)).filter(is_swifts);
    let mut addresses: Vec<_> = labels.map(|(addr, _)| addr).collect();
    addresses.sort_unstable();
    Ok(addresses)
}
