//! Lists of functions in the format of a linker's order file: the order itself, and the hot functions.

use std::path::Path;

use foldhash::HashMap;

use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::preserve::Preserved;
use crate::read::input::Input;
use crate::read::{Image, Symbols, limits};
use crate::shrink::model::atoms::Atoms;
use crate::text::without_bom;

const FORMAT: &str = "a linker's order file has one `[ARCH:][OBJECT.o:]SYMBOL` on each line";

/// Names of symbols, one a line, as in a linker's order file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SymbolList {
    entries: Vec<Entry>,
    /// Whether an image may have none of the names.
    may_miss: bool,
}

/// The functions that `--outline` leaves alone.
pub type HotList = SymbolList;

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    /// The file name of the object, if the line gives one.
    object: Option<Vec<u8>>,
    symbol: Vec<u8>,
}

/// What a list names in one image.
pub(super) struct Found {
    /// The indices of the named atoms, in the order of the list. A folded function comes after its survivor.
    pub atoms: Vec<usize>,
    pub unknown_names: Vec<String>,
}

impl SymbolList {
    /// Reads a list from a file.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&Input::open(path)?).in_file(path)
    }

    /// Each line is `[ARCH:][OBJECT.o:]SYMBOL`, and `#` starts a comment.
    pub fn parse(text: &[u8]) -> Result<Self> {
        limits::TEXT.admit(text.len())?;
        if text.contains(&0) {
            bail!(Malformed, "it holds zero bytes, as UTF-16 and binary profiles do; save it as UTF-8: {FORMAT}");
        }
        let text = without_bom(text);
        if text.starts_with(b"# Path:") {
            bail!(Malformed, "it is a link map; {FORMAT}");
        }
        let lines = text.split(|byte| matches!(byte, b'\n' | b'\r'));
        let entries: Vec<_> = lines.filter_map(Entry::of_line).collect();
        if let Some((entry, format)) = entries.iter().find_map(|entry| Some((entry, other_format(&entry.symbol)?))) {
            bail!(Malformed, "`{}` looks like {format}; {FORMAT}", entry.symbol.escape_ascii());
        }
        Ok(Self { entries, may_miss: false })
    }

    /// The same list, but an image that has none of its names is no error. That suits a list which a
    /// linker has accepted.
    pub fn or_nothing(self) -> Self {
        Self { may_miss: true, ..self }
    }

    /// Whether the list is empty.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Looks the names up in `image`. A name may lack its leading underscore. Errors call the list `what`.
    pub(super) fn find(&self, what: &str, image: &Image, atoms: &Atoms, objects: Option<&Preserved>) -> Result<Found> {
        let mut addresses: HashMap<_, _> =
            self.entries.iter().map(|entry| (&entry.symbol[..], [vec![], vec![]])).collect();
        let symbols = Symbols::parse(image)?;
        for symbol in symbols.iter().filter(|_| !self.is_empty()) {
            let (Some(addr), name) = (symbol.addr(), symbols.name(&symbol)) else { continue };
            for (spelling, name) in [Some(name), name.strip_prefix(b"_")].into_iter().enumerate() {
                name.and_then(|name| addresses.get_mut(name)).into_iter().for_each(|found| found[spelling].push(addr));
            }
        }
        let mut found = Found { atoms: Vec::new(), unknown_names: Vec::new() };
        for entry in &self.entries {
            let [exact, bare] = &addresses[&entry.symbol[..]];
            let named = if exact.is_empty() { bare } else { exact };
            found.unknown_names.extend(named.is_empty().then(|| String::from_utf8_lossy(&entry.symbol).into_owned()));
            let mut own: Vec<_> = named.iter().copied().filter(|&addr| entry.may_define(addr, objects)).collect();
            own.sort_unstable();
            let indices = own.into_iter().filter_map(|addr| atoms.index_at(addr));
            found.atoms.extend(indices.flat_map(|index| atoms[index].survivor.into_iter().chain([index])));
        }
        if found.unknown_names.len() == self.entries.len() && !self.is_empty() && !self.may_miss {
            let example = self.entries[0].symbol.escape_ascii();
            bail!(Mismatch, "the image has none of the {what}, such as {example}; is it stripped? Note that {FORMAT}");
        }
        Ok(found)
    }
}

impl Entry {
    fn of_line(line: &[u8]) -> Option<Self> {
        let mut line = line[..memchr::memchr(b'#', line).unwrap_or(line.len())].trim_ascii();
        let others = ["x86_64", "x86_64h", "i386", "arm", "armv7", "arm64e", "arm64_32", "ppc", "ppc64"];
        if others.iter().any(|arch| line.strip_prefix(arch.as_bytes()).is_some_and(|rest| rest.starts_with(b":"))) {
            return None;
        }
        line = line.strip_prefix(b"arm64:").unwrap_or(line).trim_ascii();
        let mut object = None;
        for mark in [&b".o:"[..], b".o):"] {
            if let Some(at) = memchr::memmem::find(line, mark) {
                (object, line) = (Some(file_name(&line[..at + mark.len() - 1]).to_vec()), &line[at + mark.len()..]);
            }
        }
        Some(Self { object, symbol: line.trim_ascii().to_vec() }).filter(|entry| !entry.symbol.is_empty())
    }

    /// Whether the entry's object may be the one that defines `addr`. Without the objects, any definition matches.
    fn may_define(&self, addr: Addr, objects: Option<&Preserved>) -> bool {
        let owner = objects.and_then(|preserved| Some(&preserved.owners[preserved.atom_at(addr)?.owner as usize].name));
        self.object.as_deref().zip(owner).is_none_or(|(wanted, owner)| wanted == file_name(owner.as_bytes()))
    }
}

/// `x.o`, from `dir/x.o` or `dir/lib.a(x.o)`.
fn file_name(object: &[u8]) -> &[u8] {
    let object = object.strip_suffix(b")").unwrap_or(object);
    object.rsplit(|byte| matches!(byte, b'/' | b'(')).next().unwrap_or(object)
}

/// The format that a line seems to be in, if it is clearly no symbol. A space is no sign of another format, as
/// Objective-C's and Swift's names have spaces.
fn other_format(line: &[u8]) -> Option<&'static str> {
    let first_word = line.split(u8::is_ascii_whitespace).next().unwrap_or(line);
    let is_number = |word: &[u8]| word.strip_prefix(b"0x").unwrap_or(word).iter().all(u8::is_ascii_hexdigit);
    match line {
        [b'{' | b'"', ..] | [b'['] | [b'[', b'"' | b'{', ..] => Some("JSON"),
        [b'<', b'?' | b'!', ..] => Some("XML"),
        _ if line.starts_with(b".text.") || line.starts_with(b"*(") => Some("an ELF section ordering"),
        [b'0'..=b'9', ..] if is_number(first_word) => Some("the output of nm, or a profile with addresses"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_an_order_file_as_an_editor_saves_it() {
        let text = "\u{feff}_a\r\n\r\n# start-up\r\narm64:dir/main.o:_b # why\nx86_64:_c\n lib.a(x.o):-[A b:c:] \n";
        let entry =
            |(object, symbol): (Option<&str>, &str)| Entry { object: object.map(Into::into), symbol: symbol.into() };
        let expected = [(None, "_a"), (Some("main.o"), "_b"), (Some("x.o"), "-[A b:c:]")].map(entry);
        assert_eq!(SymbolList::parse(text.as_bytes()).unwrap().entries, expected);
    }

    #[test]
    fn names_any_other_format() {
        let cases: [(&[u8], _); 5] = [
            (b"\xff\xfe_\0a\0", "UTF-16"),
            (b"# Path: a.out\n# Arch: arm64\n", "link map"),
            (b"0000000100003f80 T _main\n", "nm"),
            (b"[\n \"_main\"\n]", "JSON"),
            (b".text.main\n", "ELF"),
        ];
        for (text, format) in cases {
            let error = SymbolList::parse(text).unwrap_err().to_string();
            assert!(error.contains(format) && error.contains(FORMAT), "{error}");
        }
    }
}
