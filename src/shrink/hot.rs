//! The list of functions that `--outline` leaves alone.

use std::path::Path;

use foldhash::{HashMap, HashMapExt};

use super::pieces::Pieces;
use crate::error::{Context, Result, bail};
use crate::read::input::Input;
use crate::read::{Image, Symbols, limits};
use crate::text::without_bom;

/// Names of functions, one a line, as in a linker's order file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HotList(Vec<Vec<u8>>);

impl HotList {
    /// Reads a list from a file.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&Input::open(path)?).in_file(path)
    }

    /// Each line is `[ARCH:][OBJECT.o:]SYMBOL`, and `#` starts a comment.
    pub fn parse(text: &[u8]) -> Result<Self> {
        limits::TEXT.admit(text.len())?;
        if text.contains(&0) {
            bail!(Malformed, "it holds zero bytes, as UTF-16 does; save it as UTF-8");
        }
        let lines = without_bom(text).split(|byte| matches!(byte, b'\n' | b'\r'));
        Ok(Self(lines.filter_map(symbol_of).map(<[u8]>::to_vec).collect()))
    }

    /// Which pieces the list names, and the names that the image lacks. A folded function makes its
    /// survivor hot. The leading underscore of a name may be left out.
    pub(super) fn find(&self, image: &Image<'_>, pieces: &Pieces) -> Result<(Vec<bool>, Vec<String>)> {
        let (symbols, mut hot) = (Symbols::parse(image)?, vec![false; pieces.len()]);
        let mut found = HashMap::with_capacity(self.0.len());
        found.extend(self.0.iter().map(|name| (&name[..], false)));
        for symbol in symbols.iter().filter(|_| !self.0.is_empty()) {
            let (Some(addr), name) = (symbol.addr(), symbols.name(&symbol)) else { continue };
            for spelling in [Some(name), name.strip_prefix(b"_")].into_iter().flatten() {
                if let (Some(seen), Some(index)) = (found.get_mut(spelling), pieces.index_at(addr)) {
                    (*seen, hot[pieces[index].survivor.unwrap_or(index)]) = (true, true);
                }
            }
        }
        let missing: Vec<_> = self.0.iter().filter(|name| !found[&name[..]]).collect();
        if !missing.is_empty() && missing.len() == self.0.len() {
            bail!(
                Mismatch,
                "the image has none of the hot functions, such as {}; is it stripped?",
                missing[0].escape_ascii()
            );
        }
        Ok((hot, missing.into_iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect()))
    }
}

fn symbol_of(line: &[u8]) -> Option<&[u8]> {
    let mut line = line[..memchr::memchr(b'#', line).unwrap_or(line.len())].trim_ascii();
    if ["x86_64:", "i386:", "arm:", "arm64e:", "arm64_32:"].iter().any(|arch| line.starts_with(arch.as_bytes())) {
        return None;
    }
    line = line.strip_prefix(b"arm64:").unwrap_or(line);
    for object in [&b".o:"[..], b".o):"] {
        line = memchr::memmem::find(line, object).map_or(line, |at| &line[at + object.len()..]);
    }
    Some(line.trim_ascii()).filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_an_order_file_as_an_editor_saves_it() {
        let text = "\u{feff}_a\r\n\r\n# start-up\r\narm64:main.o:_b # why\nx86_64:_c\n lib.a(x.o):-[A b:c:] \n";
        let names = ["_a", "_b", "-[A b:c:]"].map(|name| name.as_bytes().to_vec());
        assert_eq!(HotList::parse(text.as_bytes()).unwrap(), HotList(names.to_vec()));
        assert!(HotList::parse(b"\xff\xfe_\0a\0").unwrap_err().to_string().contains("UTF-16"));
    }
}
