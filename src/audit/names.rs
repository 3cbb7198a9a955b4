//! Every symbol by address, aliases included, and demangled once.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::error::Result;
use crate::read::{Image, Symbols};
use crate::text::{demangle, without_numbers};

/// How much detail the name of a symbol or an address has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Naming {
    /// As much as is known.
    #[default]
    Exact,
    /// Only what survives a relink or an unrelated edit.
    Stable,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Name<'a> {
    pub addr: Addr,
    pub text: Cow<'a, str>,
    /// Still mangled. A name from a dSYM is a copy, since that file is closed again.
    pub symbol: Cow<'a, [u8]>,
}

#[derive(Default)]
pub struct Table<'a> {
    /// By address and then by name, so that link order does not decide among aliases.
    pub sorted: Vec<Name<'a>>,
    /// Whether there are local symbols. Without them, the bytes after a symbol need not be part of it.
    pub has_locals: bool,
    pub naming: Naming,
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
    pub fn new(image: &Image<'a>, dsym: Option<&Image<'_>>, naming: Naming) -> Result<Self> {
        let (own, of_dsym) = (Symbols::parse(image)?, dsym.map(Symbols::parse).transpose()?.unwrap_or_default());
        let copy = |name: Name<'_>| Name {
            addr: name.addr,
            text: name.text.into_owned().into(),
            symbol: name.symbol.into_owned().into(),
        };
        let mut sorted: Vec<_> = names_in(own, naming).chain(names_in(of_dsym, naming).map(copy)).collect();
        sorted.par_sort();
        sorted.dedup_by(|one, another| (one.addr, &one.text) == (another.addr, &another.text));
        Ok(Self { sorted, has_locals: own.has_locals() || of_dsym.has_locals(), naming })
    }

    /// The indices in `sorted` of the names at exactly this address.
    pub fn at(&self, addr: Addr) -> Range<usize> {
        self.run_from(self.sorted.partition_point(|name| name.addr < addr), addr)
    }

    /// As [`Table::at`], searching on from the index `start`. That is quicker for addresses that ascend.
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

fn names_in(symbols: Symbols<'_>, naming: Naming) -> impl ParallelIterator<Item = Name<'_>> {
    (0..symbols.entries.len()).into_par_iter().filter_map(move |index| {
        let (addr, symbol) = symbols.label(&symbols.get(index)?)?;
        Some(Name { addr, text: naming.name(symbol), symbol: symbol.into() })
    })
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
