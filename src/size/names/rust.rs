//! Rust's names, read from their demangled form.

use super::Lineage;
use crate::text::demangle;

/// The crates that every program has. An instance of their generics goes to the first other crate in its name.
const STANDARD: [&str; 5] = ["core", "alloc", "std", "hashbrown", "compiler_builtins"];
/// The hexadecimal digits of the hash that ends a name in the legacy mangling.
const HASH_DIGITS: usize = 16;

pub fn lineage(symbol: &str) -> Option<Lineage> {
    if !symbol.starts_with("__R") && !is_legacy(symbol) {
        return None;
    }
    let name = demangle(symbol.as_bytes());
    let (krate, inside) = paths(&name).find(|(krate, _)| !STANDARD.contains(krate)).or_else(|| paths(&name).next())?;
    let mut lineage = Lineage::inside(&[krate], Some(without_arguments(&name)));
    lineage.scope = inside.split_once("::").map(|(module, _)| module.into());
    Some(lineage)
}

/// The legacy mangling is that of C++, but for its last part: `17h`, the hash and `E`.
fn is_legacy(symbol: &str) -> bool {
    let is_hash = |rest: &str| match rest.as_bytes().split_at_checked(HASH_DIGITS) {
        Some((digits, [b'E', ..])) => digits.iter().all(u8::is_ascii_hexdigit),
        _ => false,
    };
    symbol.starts_with("__ZN")
        && symbol.match_indices('h').any(|(at, _)| symbol[..at].ends_with("17") && is_hash(&symbol[at + 1..]))
}

/// Each path in a name such as `<a::B as c::D>::e`, as its crate and the rest.
fn paths(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let words = name.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
    // A word that starts with `::` carries on from a bracket, and one that starts with a capital is a type parameter.
    words.filter_map(|word| word.split_once("::")).filter(|(krate, _)| krate.starts_with(|c: char| !c.is_uppercase()))
}

/// `<Vec<u8> as Drop>::drop::<A>` becomes `<Vec as Drop>::drop`.
fn without_arguments(name: &str) -> String {
    let (mut stem, mut depth, mut previous) = (String::with_capacity(name.len()), 0, ' ');
    for (at, c) in name.char_indices() {
        let opens_arguments = || (previous.is_alphanumeric() || previous == ':') && !name[at..].starts_with("<impl ");
        match c {
            '<' if depth > 0 || opens_arguments() => {
                stem.truncate(stem.trim_end_matches(':').len());
                depth += 1;
            }
            '>' if depth > 0 && previous != '-' => depth -= 1,
            _ if depth == 0 => stem.push(c),
            _ => {}
        }
        previous = c;
    }
    stem
}
