//! The module, types and member at the start of a Swift symbol.
//!
//! Swift's mangling is postfix, so a name opens with its context, outermost first. In
//! `$s4Shop4CartV5totalSivg`, `4Shop` is the module, `4CartV` a struct and `5total` its member.
//! The rest is not read, and reports show the symbol mangled.

use super::{Lineage, take, take_counted};

/// The letters after an identifier that make it a class, a struct, an enum, a protocol or an alias.
const TYPE_KINDS: [char; 5] = ['C', 'V', 'O', 'P', 'a'];
/// The mangling repeats an earlier word by one letter, so it can remember only this many.
const MAX_WORDS: usize = 26;
/// Each letter can repeat a long word, so a crafted name could grow without bound.
const MAX_IDENTIFIER_LEN: usize = 1024;
/// The types of the standard library that `S` and one letter stand for, each after its letter.
const STANDARD_TYPES: &str = "aArray bBool BBinaryFloatingPoint dDouble DDictionary eDecodable EEncodable fFloat \
    FFloatingPoint GRandomNumberGenerator hSet HHashable iInt IDefaultIndices jNumeric JCharacter \
    kRandomAccessCollection KBidirectionalCollection lCollection LComparable mRangeReplaceableCollection \
    MMutableCollection nRange NClosedRange OObjectIdentifier pUnsafeMutablePointer PUnsafePointer qOptional \
    QEquatable rUnsafeMutableBufferPointer RUnsafeBufferPointer sSubstring SString tIteratorProtocol TSequence uUInt \
    UUnsignedInteger vUnsafeMutableRawPointer VUnsafeRawPointer wUnsafeMutableRawBufferPointer \
    WUnsafeRawBufferPointer xStrideable XRangeExpression yStringProtocol YRawRepresentable zBinaryInteger \
    ZSignedInteger";

struct Reader<'a> {
    rest: &'a str,
    /// The words of the identifiers so far, which later ones may repeat by a letter.
    words: Vec<&'a str>,
}

pub fn lineage(symbol: &str) -> Option<Lineage> {
    let (names, member) = context_and_member(symbol)?;
    let generic = member.filter(|_| is_specialised(symbol)).map(|member| format!("{}.{member}", names.join(".")));
    Some(Lineage::inside(&names, generic))
}

/// `Module.Type`, if the symbol belongs to a type. The mangled symbol often abbreviates this name beyond recognition.
pub fn swift_type(symbol: &[u8]) -> Option<String> {
    let (names, _) = context_and_member(str::from_utf8(symbol).ok()?)?;
    (names.len() > 1).then(|| names.join("."))
}

fn context_and_member(symbol: &str) -> Option<(Vec<String>, Option<String>)> {
    let rest = ["_$s", "_$S"].iter().find_map(|prefix| symbol.strip_prefix(prefix))?;
    let mut reader = Reader { rest, words: Vec::new() };
    let mut names = reader.outermost().unwrap_or_else(|| vec!["Swift".into()]);
    let member = loop {
        // An extension that the standard library makes.
        take(&mut reader.rest, "sE");
        let Some(name) = reader.identifier() else { break None };
        reader.skip_private_discriminator();
        if let Some(rest) = reader.rest.strip_prefix(TYPE_KINDS) {
            reader.rest = rest;
            names.push(name);
        } else if take(&mut reader.rest, "E") {
            // What an extension adds belongs to the module that holds the extension.
            names[0] = name;
        } else {
            break Some(name);
        }
    };
    Some((names, member))
}

/// The module and the type in the name that Objective-C knows a Swift class by, such as `_TtC4Shop4Cart`.
pub fn of_class(name: &str) -> Option<Lineage> {
    let mut rest = name.strip_prefix("_Tt")?.trim_start_matches(TYPE_KINDS);
    let module = if take(&mut rest, "s") { "Swift" } else { take_counted(&mut rest)? };
    if take(&mut rest, "P") {
        take_counted(&mut rest)?; // The discriminator of a private type.
    }
    Some(Lineage::inside(&[module, take_counted(&mut rest)?], None))
}

/// Whether the symbol has the mark of a specialised generic: `Tg` or `TG`, any flags, and the number of the
/// pass that specialised it.
fn is_specialised(symbol: &str) -> bool {
    let mut suffixes = symbol.split('T').skip(1).filter_map(|rest| rest.strip_prefix(['g', 'G']));
    suffixes.any(|rest| rest.trim_start_matches(['q', 'm', 'a']).starts_with(|c: char| c.is_ascii_digit()))
}

impl<'a> Reader<'a> {
    /// The module, and with it the type if the two have an abbreviation.
    fn outermost(&mut self) -> Option<Vec<String>> {
        if take(&mut self.rest, "s") {
            Some(vec!["Swift".into()])
        } else if take(&mut self.rest, "So") || take(&mut self.rest, "SC") {
            Some(vec!["__C".into()])
        } else if let Some(code) = self.rest.strip_prefix('S') {
            let (letter, rest) = code.split_at_checked(1)?;
            let name = STANDARD_TYPES.split(' ').find_map(|known| known.strip_prefix(letter))?;
            self.rest = rest;
            Some(vec!["Swift".into(), name.into()])
        } else {
            Some(vec![self.identifier()?])
        }
    }

    /// Plain text is a length and the letters. After a `0`, text alternates with letters that repeat
    /// earlier words, and the last of those is a capital.
    fn identifier(&mut self) -> Option<String> {
        if self.rest.starts_with("00") {
            return None; // Punycode.
        }
        if !take(&mut self.rest, "0") {
            return self.text().map(String::from);
        }
        let mut name = String::new();
        while name.len() < MAX_IDENTIFIER_LEN {
            let next = self.rest.bytes().next()?;
            if !next.is_ascii_alphabetic() {
                name += self.text()?;
                continue;
            }
            name += self.words.get(usize::from(next.to_ascii_lowercase() - b'a'))?;
            self.rest = &self.rest[1..];
            if next.is_ascii_uppercase() {
                return Some(if take(&mut self.rest, "0") { name } else { name + self.text()? });
            }
        }
        None
    }

    /// Takes counted text, and remembers its words. A word ends at an underscore, or where a capital
    /// follows anything else.
    fn text(&mut self) -> Option<&'a str> {
        let text = take_counted(&mut self.rest).filter(|text| text.is_ascii())?;
        let (bytes, mut start) = (text.as_bytes(), None);
        for (at, &byte) in bytes.iter().chain(b"_").enumerate() {
            let ends_word = || byte == b'_' || byte.is_ascii_uppercase() && !bytes[at - 1].is_ascii_uppercase();
            if let Some(start) = start.take_if(|_| ends_word())
                && at - start >= 2
                && self.words.len() < MAX_WORDS
            {
                self.words.push(&text[start..at]);
            }
            if start.is_none() && byte != b'_' && !byte.is_ascii_digit() {
                start = Some(at);
            }
        }
        Some(text)
    }

    /// A private name is followed by a hash of its file's name, and `LL`.
    fn skip_private_discriminator(&mut self) {
        let mut ahead = self.rest;
        if take_counted(&mut ahead).is_some() && ahead.starts_with("LL") {
            self.text();
            take(&mut self.rest, "LL");
        }
    }
}
