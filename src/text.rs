//! Text in and out: files as editors save them, and names and numbers as reports show them.

use std::borrow::Cow;
use std::fmt::{self, Write};

/// The longest demangled name. A mangled name can refer back to its own parts, and so double its length
/// with every few bytes.
const MAX_DEMANGLED_LEN: usize = 64 << 10;

/// What a compiler puts before a serial number, which any edit to the same file may change.
const BEFORE_SERIAL: [&str; 5] = [".", "$_", "OUTLINED_FUNCTION_", "GCC_except_table", "__unnamed_"];
/// So many hexadecimal digits in a row are a hash.
const HASH_DIGITS: usize = 16;

/// The `version` of every JSON document. It rises only if a field changes its meaning or is removed.
pub const JSON_VERSION: u32 = 1;
pub(crate) const HEX_DIGITS: &[u8; 16] = b"0123456789abcdef";

/// Escapes whatever a terminal would act on or reorder, so that untrusted text stays text.
pub fn printable(text: &str) -> Cow<'_, str> {
    let acts = |c: char| {
        c.is_control() || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(acts) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if acts(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped.into()
}

/// A text file without the byte-order mark that some editors put first.
pub(crate) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// The lines that are not blank, trimmed and with their numbers, whatever ends them. `None` unless it is UTF-8 text.
pub(crate) fn trimmed_lines(file: &[u8]) -> Option<impl Iterator<Item = (usize, &str)>> {
    let text = str::from_utf8(without_bom(file)).ok().filter(|text| !text.contains('\0'))?;
    let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim);
    Some((1..).zip(lines).filter(|(_, line)| !line.is_empty()))
}

/// Appends what `{:#x}` gives, far faster.
#[inline]
pub(crate) fn push_hex(out: &mut Vec<u8>, number: u64) {
    out.extend_from_slice(b"0x");
    out.extend((0..=(number | 1).ilog2() / 4).rev().map(|digit| HEX_DIGITS[(number >> (4 * digit) & 15) as usize]));
}

/// The source-level form of a Rust or C++ symbol. Any other name, or one that would be too long, is
/// returned as it is.
pub(crate) fn demangle(symbol: &[u8]) -> Cow<'_, str> {
    let name = String::from_utf8_lossy(symbol);
    let mut demangled = Bounded(String::new());
    let outcome = if let Ok(rust) = rustc_demangle::try_demangle(&name) {
        write!(demangled, "{rust:#}")
    } else if name.starts_with("__Z")
        && let Ok(cpp) = cpp_demangle::Symbol::new(symbol)
    {
        cpp.structured_demangle(&mut demangled, &Default::default())
    } else {
        return name;
    };
    outcome.map_or(name, |()| demangled.0.into())
}

/// Puts `N` for each serial number and hash, and drops what link-time optimisation appends.
pub(crate) fn without_numbers(name: &str) -> String {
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

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_DEMANGLED_LEN { Err(fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_would_act_on() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn demangles_rust_and_cpp_only() {
        assert_eq!(demangle(b"__ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle(b"__Z3addii"), "add(int, int)");
        assert_eq!(demangle(b"_i"), "_i");
    }

    #[test]
    fn leaves_a_name_that_doubles_itself_mangled() {
        // Each argument is `A<T, T>`, where T is the argument before it.
        let name = |count| {
            (0..count).fold("__Z1f1AIiiE".to_owned(), |name, n: u32| {
                let last = char::from_digit(n, 36).unwrap().to_ascii_uppercase();
                format!("{name}S_IS{last}_S{last}_E")
            })
        };
        assert_eq!(demangle(name(1).as_bytes()), "f(A<int, int>, A<A<int, int>, A<int, int> >)");
        assert_eq!(demangle(name(36).as_bytes()), name(36));
    }
}
