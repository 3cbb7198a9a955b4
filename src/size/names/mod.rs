//! What a symbol's name tells about where it belongs. Names survive link-time optimisation, which
//! leaves the link map with a single object.

mod cpp;
mod objc;
mod rust;
mod swift;

use std::borrow::Cow;

pub use self::swift::swift_type;

/// The starts of the names that compilers and linkers make up, without any leading underscores.
const MADE_UP: [&str; 23] = [
    "GCC_except_table",
    "MergedGlobals",
    "OUTLINED_FUNCTION_",
    "anon.",
    "associated conformance ",
    "block_copy_helper",
    "block_descriptor",
    "block_destroy_helper",
    "block_literal_global",
    "cxx_global_array_dtor",
    "cxx_global_var_init",
    "default associated type",
    "get_type_metadata ",
    "get_witness_table ",
    "keypath_get",
    "keypath_set",
    "objectdestroy",
    "ref.tmp",
    "str.",
    "switch.table.",
    "symbolic ",
    "unnamed_",
    "vtable.",
];

/// Where a symbol belongs. A C name tells none of this.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Lineage {
    /// The Rust crate, Swift module, outermost C++ namespace or Objective-C class.
    pub group: Option<String>,
    /// The module or type inside the group.
    pub scope: Option<String>,
    /// The name without its type arguments and parameters, which the instances of one generic share.
    pub generic: Option<String>,
}

impl Lineage {
    pub fn of(symbol: &[u8]) -> Self {
        let read = |name| {
            rust::lineage(name)
                .or_else(|| cpp::lineage(name))
                .or_else(|| swift::lineage(name))
                .or_else(|| objc::lineage(name))
        };
        str::from_utf8(symbol).ok().and_then(read).unwrap_or_default()
    }

    /// `enclosing` has the names that enclose a symbol, outermost first.
    fn inside(enclosing: &[impl AsRef<str>], generic: Option<String>) -> Self {
        let name = |index: usize| enclosing.get(index).map(|name| name.as_ref().to_owned());
        Self { group: name(0), scope: name(1), generic }
    }
}

/// Whether a tool made up the name. Such a symbol is better described by the code that uses it.
pub fn is_made_up(symbol: &[u8]) -> bool {
    let name = &symbol[symbol.iter().take_while(|&&byte| byte == b'_').count()..];
    // Every name from C, C++, Rust and Swift starts with an underscore, so `l` or `L` starts a private label.
    matches!(symbol.first(), Some(b'l' | b'L')) || MADE_UP.iter().any(|start| name.starts_with(start.as_bytes()))
}

/// Cuts out the middle of a long name, since both ends tell something: the namespace, and the function or the file.
pub fn shorten(name: &str, width: usize) -> Cow<'_, str> {
    let (length, end) = (name.chars().count(), width / 3);
    if length <= width {
        return name.into();
    }
    name.chars().take(width - end - 1).chain(['…']).chain(name.chars().skip(length - end)).collect()
}

/// Takes a decimal length from the start of `text`, and then that many bytes.
fn take_counted<'a>(text: &mut &'a str) -> Option<&'a str> {
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let name;
    (name, *text) = rest.split_at_checked(digits.parse().ok()?)?;
    Some(name)
}

/// Takes `prefix` from the start of `text`, and tells whether it was there.
fn take(text: &mut &str, prefix: &str) -> bool {
    text.strip_prefix(prefix).map(|rest| *text = rest).is_some()
}

#[cfg(test)]
mod tests;
