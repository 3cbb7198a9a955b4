//! Rust's names, read from their demangled form.

use super::Lineage;
use crate::text::demangle;

/// The crates that every program has. Their generics are charged to the crate that instantiates them.
const STANDARD: [&str; 5] = ["core", "alloc", "std", "hashbrown", "compiler_builtins"];
/// What ends a name in the legacy mangling, which otherwise is that of C++: `17h`, 16 digits and `E`.
const LEGACY_HASH_LEN: usize = 20;

pub fn lineage(symbol: &str) -> Option<Lineage> {
    let is_legacy = || {
        let stem = symbol.as_bytes();
        let ends_with_hash = |at| stem.get(at + LEGACY_HASH_LEN - 1) == Some(&b'E');
        symbol.starts_with("__ZN") && memchr::memmem::find_iter(stem, b"17h").any(ends_with_hash)
    };
    if !symbol.starts_with("__R") && !is_legacy() {
        return None;
    }
    let name = demangle(symbol.as_bytes());
    let (krate, inside) = paths(&name).find(|(krate, _)| !STANDARD.contains(krate)).or_else(|| paths(&name).next())?;
    let mut lineage = Lineage::inside(&[krate], Some(without_arguments(&name)));
    lineage.scope = inside.split_once("::").map(|(module, _)| module.into());
    Some(lineage)
}

/// Each path in a name such as `<a::B as c::D>::e`, as its crate and the rest.
fn paths(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let words = name.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
    // A word that starts with `::` carries on from a bracket, and one in capitals is a type parameter.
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
