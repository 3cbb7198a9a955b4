//! Code that the user asks to have left alone.

use std::ops::Range;
use std::str::FromStr;

use crate::addr::Addr;
use crate::error::{Error, Result, bail};
use crate::read::{Code, Image, Symbols};
use crate::text::demangle;

/// Some code to leave alone. It parses from `SYMBOL` or `START-END`, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exclusion {
    /// Every function of this name: as the symbol table has it, without its underscore, or demangled.
    Symbol(String),
    /// From the first address up to, and not including, the second.
    Range(Range<Addr>),
}

impl FromStr for Exclusion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('-').and_then(|(start, end)| Some(Addr::from_hex(start)?..Addr::from_hex(end)?)) {
            Some(range) if range.is_empty() => bail!(Malformed, "the range {text} does not end after it starts"),
            Some(range) => Ok(Self::Range(range)),
            None => Ok(Self::Symbol(text.to_owned())),
        }
    }
}

/// The address ranges that `exclusions` name. An exclusion that matches no code is an error, since a mistyped
/// exclusion would protect nothing.
pub fn resolve(exclusions: &[Exclusion], image: &Image<'_>, code: &Code<'_>) -> Result<Vec<Range<Addr>>> {
    let symbols = Symbols::parse(image)?;
    let mut ranges = Vec::new();
    for exclusion in exclusions {
        match exclusion {
            Exclusion::Range(range) => {
                if !code
                    .sections()
                    .map(|section| code.addresses(section))
                    .any(|s| s.start < range.end && range.start < s.end)
                {
                    bail!(Mismatch, "no code lies in the excluded range {}-{}", range.start, range.end);
                }
                ranges.push(range.clone());
            }
            Exclusion::Symbol(wanted) => {
                let is_wanted = |name: &[u8]| {
                    name == wanted.as_bytes()
                        || name.strip_prefix(b"_") == Some(wanted.as_bytes())
                        || demangle(name) == *wanted
                };
                let in_code = symbols.iter().filter_map(|symbol| Some((code.pos_of(symbol.addr()?)?, symbol)));
                let named = in_code.filter(|(_, symbol)| is_wanted(symbols.name(symbol)));
                let count = ranges.len();
                ranges.extend(named.map(|(pos, _)| code.addresses(code.function_around(pos))));
                if ranges.len() == count {
                    bail!(Mismatch, "no function is named {wanted}; in a stripped image, exclude it as START-END");
                }
            }
        }
    }
    Ok(ranges)
}
