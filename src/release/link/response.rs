//! Response files: an argument `@FILE` stands for the words in FILE.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use crate::error::{Context, Result, bail};
use crate::read::input::Input;
use crate::read::limits;
use crate::text::without_bom;

/// The most response files that one command may read. This also stops a file that names itself.
const MAX_FILES: usize = 1000;

/// Replaces each `@FILE` by the words in that file. As in linkers, an argument that names no file, such as
/// `@rpath/libz.dylib`, stays as it is.
pub(super) fn expand(arguments: &[OsString]) -> Result<Vec<OsString>> {
    let mut pending: Vec<OsString> = arguments.iter().rev().cloned().collect();
    let (mut expanded, mut files, mut bytes) = (Vec::new(), 0, 0);
    while let Some(argument) = pending.pop() {
        let path = argument.as_bytes().strip_prefix(b"@").map(|name| Path::new(OsStr::from_bytes(name)));
        let Some(path) = path.filter(|path| path.is_file()) else {
            expanded.push(argument);
            continue;
        };
        files += 1;
        if files > MAX_FILES {
            bail!(Refused, "{}: the command reads more than {MAX_FILES} response files", path.display());
        }
        let text = Input::open(path)?;
        bytes += text.len();
        limits::TEXT.admit(bytes).context(|| "with the command's other response files").in_file(path)?;
        pending.extend(words(&text).into_iter().rev());
    }
    Ok(expanded)
}

/// Splits text into words as clang and lld do. Unlike in a shell, a backslash also escapes inside single
/// quotes, `#` starts no comment, and a carriage return is white space.
pub(super) fn words(text: &[u8]) -> Vec<OsString> {
    let mut bytes = without_bom(text).iter().copied();
    let (mut words, mut word, mut quote) = (Vec::new(), Vec::new(), None);
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => word.extend(bytes.next()),
            (b'"' | b'\'', None) => quote = Some(byte),
            (_, Some(open)) if byte == open => quote = None,
            (_, None) if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).map(OsString::from_vec).collect()
}

/// The text of a response file that holds `words`.
pub(super) fn text(words: &[OsString]) -> Vec<u8> {
    let mut text = Vec::new();
    for word in words {
        for &byte in word.as_bytes() {
            text.extend((byte.is_ascii_whitespace() || b"\\\"'".contains(&byte)).then_some(b'\\'));
            text.push(byte);
        }
        text.push(b'\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_as_clang_does() {
        let text = b"\xef\xbb\xbf-o \"a b\"\r\n\r\nc\\ d 'e\"\\'f' #g\th\"i j\"k";
        assert_eq!(words(text), ["-o", "a b", "c d", "e\"'f", "#g", "hi jk"]);
    }

    #[test]
    fn a_file_that_names_itself_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let argument = format!("@{}", file.path().display());
        std::fs::write(&file, format!("{argument} {argument}")).unwrap();
        assert!(expand(&[argument.into()]).unwrap_err().to_string().contains("response files"));
    }
}
