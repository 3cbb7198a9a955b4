//! The qualified name at the start of a C++ symbol, in the Itanium mangling.
//!
//! Demangling every symbol would take longer than all the rest of `size`. This reads only the
//! names, and skips template arguments: `_ZNSt3__16vectorIiE9push_backERKi` gives `std`, `vector`
//! and `push_back`. Where the arguments hold an expression it gives up, and keeps the names so far.

use super::{Lineage, take, take_counted};

/// Types nest no deeper in real programs, and the stack must hold for any input.
const MAX_DEPTH: usize = 64;

/// The tables that a class has, which are named after it.
const TABLES: [(&str, &str); 5] =
    [("TV", "vtable"), ("TT", "VTT"), ("TI", "typeinfo"), ("TS", "typeinfo name"), ("TC", "construction vtable")];

#[derive(Default)]
struct Reader<'a> {
    rest: &'a str,
    names: Vec<&'a str>,
    has_arguments: bool,
}

pub fn lineage(symbol: &str) -> Option<Lineage> {
    let mut reader = Reader { rest: symbol.strip_prefix("__Z")?, ..Reader::default() };
    let table = TABLES.iter().find(|(code, _)| take(&mut reader.rest, code));
    let is_whole = reader.skip_prefixes().and_then(|()| reader.name()).is_some();
    let Reader { mut names, has_arguments, .. } = reader;
    names.extend(table.filter(|_| is_whole).map(|(_, name)| name));
    let generic = (is_whole && has_arguments).then(|| names.join("::"));
    Some(Lineage::inside(&names[..names.len().saturating_sub(is_whole.into())], generic))
}

impl Reader<'_> {
    fn peek(&self) -> Option<u8> {
        self.rest.bytes().next()
    }

    fn skip(&mut self, count: usize) -> Option<()> {
        self.rest.get(count..).map(|rest| self.rest = rest)
    }

    fn skip_past(&mut self, end: char) -> Option<()> {
        self.rest.split_once(end).map(|(_, rest)| self.rest = rest)
    }

    /// Skips the prefix of a thunk, a guard variable or a function's local entity. Such a symbol is grouped
    /// by the name that follows the prefix.
    fn skip_prefixes(&mut self) -> Option<()> {
        if take(&mut self.rest, "Th") {
            self.skip_past('_')?;
        } else if take(&mut self.rest, "Tv") {
            self.skip_past('_').and_then(|()| self.skip_past('_'))?;
        } else if ["GV", "GR", "TH", "TW"].iter().any(|code| self.rest.starts_with(code)) {
            self.skip(2)?;
        }
        self.rest = self.rest.trim_start_matches('Z');
        Some(())
    }

    fn name(&mut self) -> Option<()> {
        if take(&mut self.rest, "N") {
            self.rest = self.rest.trim_start_matches(['r', 'V', 'K', 'R', 'O']);
            while !take(&mut self.rest, "E") {
                self.component()?;
            }
            return Some(());
        }
        if self.rest.starts_with("St") {
            self.component()?;
        }
        self.component()?;
        while matches!(self.peek(), Some(b'B' | b'I')) {
            self.component()?;
        }
        Some(())
    }

    fn component(&mut self) -> Option<()> {
        take(&mut self.rest, "L"); // Internal linkage.
        let name = match self.rest.as_bytes() {
            [b'0'..=b'9', ..] => {
                let name = take_counted(&mut self.rest)?;
                // Neither libc++'s inline namespace nor an anonymous one groups anything.
                self.names.extend((name != "__1" && !name.starts_with("_GLOBAL__N")).then_some(name));
                return Some(());
            }
            [b'B', ..] => return self.skip(1).and_then(|()| take_counted(&mut self.rest)).map(drop), // An ABI tag.
            [b'I', ..] => {
                self.has_arguments = true;
                return self.skip_type(0);
            }
            [b'S', b'a'..=b'z', ..] => "std",
            [b'C', b'1'..=b'5', ..] => "(constructor)",
            [b'D', b'0'..=b'5', ..] => "(destructor)",
            [b'c', b'l', ..] => "operator()",
            [b'a', b'S', ..] => "operator=",
            [b'i', b'x', ..] => "operator[]",
            [b'e', b'q', ..] => "operator==",
            [b'l', b's', ..] => "operator<<",
            [b'a'..=b'z', b'a'..=b'z' | b'A'..=b'Z', ..] if !self.rest.starts_with("cv") => "(operator)",
            _ => return None,
        };
        self.names.push(name);
        self.skip(2)
    }

    /// Skips a type, a template argument, a list of those, or one part of a nested name.
    fn skip_type(&mut self, depth: usize) -> Option<()> {
        if depth > MAX_DEPTH {
            return None;
        }
        match self.rest.as_bytes() {
            [b'0'..=b'9', ..] => take_counted(&mut self.rest).map(drop),
            [b'L', b'_', b'Z', ..] => self.skip(3).and_then(|()| self.skip_list(depth, false)),
            // A literal is its type and then its value, whose digits must not be read as a length.
            [b'L', ..] => self.skip(1).and_then(|()| self.skip_type(depth + 1)).and_then(|()| self.skip_past('E')),
            [b'N', ..] => self.skip(1).and_then(|()| self.skip_list(depth, true)),
            [b'I' | b'J' | b'F' | b'Z', ..] => self.skip(1).and_then(|()| self.skip_list(depth, false)),
            // A lambda has its parameters, and then its number.
            [b'U', b'l', ..] => {
                self.skip(2).and_then(|()| self.skip_list(depth, false)).and_then(|()| self.skip_past('_'))
            }
            [b'X', ..] | [b'D', b't' | b'T', ..] => None,
            [b'S', b'a'..=b'z', ..] | [b'T', b'n' | b'y' | b'p', ..] => self.skip(2),
            [b'S' | b'T' | b'A', ..] | [b'U', b't', ..] | [b'D', b'v', ..] => self.skip_past('_'),
            [b'D', ..] | [b'C', b'1'..=b'5', ..] | [b'_', b'0'..=b'9', ..] => self.skip(2),
            // Qualifiers and built-in types take one letter.
            _ => self.skip(1),
        }
    }

    fn skip_list(&mut self, depth: usize, is_nested_name: bool) -> Option<()> {
        while !take(&mut self.rest, "E") {
            if is_nested_name {
                take(&mut self.rest, "L");
            }
            self.skip_type(depth + 1)?;
        }
        Some(())
    }
}
