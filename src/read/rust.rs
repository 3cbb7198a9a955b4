//! Tells which functions rustc compiled, by their symbols.

use std::sync::OnceLock;

use super::{Image, Symbol, Symbols};
use crate::addr::Addr;
use crate::error::Result;

/// Whether rustc mangled a name. A C++ name may demangle as Rust too, but only a Rust name has a hash, which the
/// `{:#}` form leaves out.
pub fn is_rust_name(name: &[u8]) -> bool {
    let demangled = str::from_utf8(name).ok().and_then(|name| rustc_demangle::try_demangle(name).ok());
    demangled.is_some_and(|demangled| format!("{demangled:#}") != demangled.to_string())
}

/// The functions that have Rust names. Most runs never ask for one, so the symbols are read only at the first question.
pub struct RustFunctions<'a> {
    symbols: Symbols<'a>,
    /// The labels whose names begin as Rust's do, ascending.
    mangled: OnceLock<Vec<Symbol>>,
}

impl<'a> RustFunctions<'a> {
    pub fn new(image: &Image<'a>) -> Result<Self> {
        Ok(Self { symbols: Symbols::parse(image)?, mangled: OnceLock::new() })
    }

    pub fn contains(&self, start: Addr) -> bool {
        let symbols = &self.symbols;
        let mangled = self.mangled.get_or_init(|| {
            let is_mangled = |(_, name): (Addr, &[u8])| name.starts_with(b"__ZN") || name.starts_with(b"__R");
            let mut mangled: Vec<_> =
                symbols.iter().filter(|symbol| symbols.label(symbol).is_some_and(is_mangled)).collect();
            mangled.sort_by_key(|symbol| symbol.value);
            mangled
        });
        let found = mangled.binary_search_by_key(&start.0, |symbol| symbol.value);
        found.is_ok_and(|index| is_rust_name(symbols.name(&mangled[index])))
    }
}
