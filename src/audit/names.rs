//! Every symbol by address, aliases included, and demangled once.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::error::Result;
use crate::read::{Image, Symbols};
use crate::text::demangle;

/// What a compiler puts before a serial number, which any edit to the same file may change.
const BEFORE_SERIAL: [&str; 5] = [".", "$_", "OUTLINED_FUNCTION_", "GCC_except_table", "__unnamed_"];
/// So many hexadecimal digits in a row are a hash.
const HASH_DIGITS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    /// As much as is known.
    Exact,
    /// Only what survives a relink or an unrelated edit.
    Stable,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Name<'a> {
    pub addr: Addr,
    pub text: Cow<'a, str>,
    pub symbol: &'a [u8],
}

#[derive(Default)]
pub struct Table<'a> {
    /// By address and then by name, so that link order does not decide among aliases.
    pub sorted: Vec<Name<'a>>,
    /// Without local symbols, what follows a symbol need not be part of it.
    pub has_locals: bool,
}

impl Naming {
    pub fn name(self, symbol: &[u8]) -> Cow<'_, str> {
        match self {
            Self::Exact => demangle(symbol),
            Self::Stable => without_numbers(&demangle(symbol)).into(),
        }
    }
}

impl<'a> Table<'a> {
    pub fn new(image: &Image<'a>, naming: Naming) -> Result<Self> {
        let symbols = Symbols::parse(image)?;
        let name = |index| {
            let (addr, symbol) = symbols.label(&symbols.get(index)?)?;
            Some(Name { addr, text: naming.name(symbol), symbol })
        };
        let mut sorted: Vec<_> = (0..symbols.entries.len()).into_par_iter().filter_map(name).collect();
        sorted.par_sort();
        sorted.dedup_by(|one, another| (one.addr, &one.text) == (another.addr, &another.text));
        let has_locals = symbols.iter().any(|symbol| symbol.addr().is_some() && !symbol.is_external());
        Ok(Self { sorted, has_locals })
    }

    /// The names of exactly this address.
    pub fn at(&self, addr: Addr) -> Range<usize> {
        self.run_from(self.sorted.partition_point(|name| name.addr < addr), addr)
    }

    /// The same, if no name before `start` is that high.
    pub fn run_from(&self, start: usize, addr: Addr) -> Range<usize> {
        let start = start + self.sorted[start..].iter().take_while(|name| name.addr < addr).count();
        start..start + self.sorted[start..].iter().take_while(|name| name.addr == addr).count()
    }

    /// The first name of the nearest address at or before `addr`.
    pub fn covering(&self, addr: Addr) -> Option<&Name<'a>> {
        match &self.sorted[..self.sorted.partition_point(|name| name.addr <= addr)] {
            [.., before, last] if before.addr == last.addr => Some(&self.sorted[self.at(last.addr).start]),
            names => names.last(),
        }
    }
}

/// Puts `N` for each serial number and hash, and drops what link-time optimisation appends.
fn without_numbers(name: &str) -> String {
    let mut rest =
        [" [clone .llvm.", ".llvm."].iter().find_map(|suffix| name.split_once(suffix)).map_or(name, |(stem, _)| stem);
    let mut stable = String::with_capacity(rest.len());
    while let Some(first) = rest.chars().next() {
        let run = rest.bytes().take_while(u8::is_ascii_hexdigit).count();
        let is_serial = || {
            rest.as_bytes()[..run].iter().all(u8::is_ascii_digit)
                && BEFORE_SERIAL.iter().any(|stem| stable.ends_with(stem))
        };
        let is_number = run >= HASH_DIGITS || run > 0 && is_serial();
        let taken;
        (taken, rest) = rest.split_at(run.max(first.len_utf8()));
        stable.push_str(if is_number { "N" } else { taken });
    }
    stable
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stable_name_has_no_serial_number_or_hash() {
        for (symbol, stable) in [
            ("_table.12", "_table.N"),
            ("_parse.cold.1", "_parse.cold.N"),
            ("_helper.llvm.8812345", "_helper"),
            ("__Z3addii.llvm.8812345", "add(int, int)"),
            ("_OUTLINED_FUNCTION_31", "_OUTLINED_FUNCTION_N"),
            ("_anon.0123456789abcdef0123456789abcdef.7", "_anon.N.N"),
            ("__ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("__ZN4$_12clEv", "$_N::operator()()"),
            ("_sha256_é2.dec32table", "_sha256_é2.dec32table"),
        ] {
            assert_eq!(Naming::Stable.name(symbol.as_bytes()), stable);
        }
    }
}
