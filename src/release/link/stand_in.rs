//! Lets this program stand in for a linker, for build tools that accept a program's name but no arguments.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tempfile::NamedTempFile;

use super::command::LinkCommand;
use super::response;
use crate::error::{Context, Result};

/// `--macho-opt-outline` among a linker's arguments stands for `--outline`.
const PREFIX: &[u8] = b"--macho-opt-";
/// The flag that names the real linker. Among a linker's arguments it is `--macho-opt-linker=`.
const LINKER: &[u8] = b"--linker=";

/// A link that a build tool asked this program to do.
pub struct StandIn {
    /// The real linker, with the arguments that are meant for it.
    pub command: Vec<OsString>,
    /// The flags that are meant for `macho-opt link`.
    pub flags: Vec<OsString>,
    /// Copies of the response files that held some of those flags, with the flags removed.
    response_files: Vec<NamedTempFile>,
}

impl StandIn {
    /// Separates this program's flags from the linker's arguments. `None` if `arguments` are not for a linker.
    ///
    /// The words of `flags` come before the flags found among the arguments. `linker` is as for
    /// [`implied_link_command`], and `--macho-opt-linker=` overrides it.
    pub fn parse(arguments: &[OsString], linker: Option<&OsStr>, flags: Option<&OsStr>) -> Result<Option<Self>> {
        if !are_for_a_linker(arguments) {
            return Ok(None);
        }
        let flags = response::words(flags.unwrap_or_default().as_bytes());
        let mut link = Self { command: Vec::new(), flags, response_files: Vec::new() };
        let arguments = take_flags(arguments, &mut link.flags);
        let arguments: Vec<_> = arguments.into_iter().map(|word| link.without_flags(word)).collect::<Result<_>>()?;
        let named = link.flags.extract_if(.., |flag| flag.as_bytes().starts_with(LINKER)).last();
        let named = named.as_ref().map(|flag| OsStr::from_bytes(&flag.as_bytes()[LINKER.len()..]));
        link.command = with_linker(&arguments, named.or(linker));
        Ok(Some(link))
    }

    /// Returns `argument`, unless it is a response file that holds this program's flags. Then it takes
    /// those flags, and returns a copy of the file without them.
    fn without_flags(&mut self, argument: OsString) -> Result<OsString> {
        let count = self.flags.len();
        let words = take_flags(&response::expand(std::slice::from_ref(&argument))?, &mut self.flags);
        if self.flags.len() == count {
            return Ok(argument);
        }
        let copy = NamedTempFile::with_prefix("macho-opt-")
            .and_then(|mut copy| copy.write_all(&response::text(&words)).map(|()| copy))
            .context(|| "cannot copy a response file")?;
        let argument = ["@".as_ref(), copy.path().as_os_str()].join(OsStr::new(""));
        self.response_files.push(copy);
        Ok(argument)
    }
}

/// Moves this program's flags to `flags`, whether they are bare or follow `-Xlinker` or `-Wl,`.
fn take_flags(arguments: &[OsString], flags: &mut Vec<OsString>) -> Vec<OsString> {
    let mut take = |word: &[u8]| {
        let name = word.strip_prefix(PREFIX);
        flags.extend(name.map(|name| OsStr::from_bytes(&[b"--", name].concat()).to_owned()));
        name.is_some()
    };
    let mut rest = Vec::<OsString>::new();
    for word in arguments {
        if let Some(list) = word.as_bytes().strip_prefix(b"-Wl,") {
            let others: Vec<_> = list.split(|&byte| byte == b',').filter(|part| !take(part)).collect();
            if !others.is_empty() {
                rest.push(OsStr::from_bytes(&[b"-Wl,", &others.join(&b',')[..]].concat()).to_owned());
            }
        } else if take(word.as_bytes()) {
            rest.pop_if(|before| before == "-Xlinker");
        } else {
            rest.push(word.clone());
        }
    }
    rest
}

/// The link command that `arguments` belong to, if a build tool ran this program as its linker.
///
/// Cargo's `linker` setting names one executable and no arguments. The real linker is then `linker`, which
/// may be a path or several words. Without that, it is guessed from the form of the arguments.
pub fn implied_link_command(arguments: &[OsString], linker: Option<&OsStr>) -> Option<Vec<OsString>> {
    are_for_a_linker(arguments).then(|| with_linker(arguments, linker))
}

fn are_for_a_linker(arguments: &[OsString]) -> bool {
    let is_input = |word: &OsString| {
        let extension = Path::new(word).extension();
        word.as_bytes().starts_with(b"@") || extension.is_some_and(|found| found == "o" || found == "rlib")
    };
    // Some links name no object: Xcode lists its objects in a file, and a link may take only archives.
    let is_telling = |word: &OsString| is_input(word) || word == "-filelist" || word == "-arch";
    arguments.first().is_some_and(|first| first.as_bytes().starts_with(b"-") || is_input(first))
        && arguments.iter().any(is_telling)
}

fn with_linker(arguments: &[OsString], linker: Option<&OsStr>) -> Vec<OsString> {
    let default = if arguments.first().is_some_and(|first| first == "-flavor") {
        "rust-lld"
    } else if LinkCommand::parse("cc".as_ref(), arguments).is_ok_and(|parsed| parsed.is_linker()) {
        "ld"
    } else {
        "cc"
    };
    let linker = linker.filter(|linker| !linker.is_empty()).unwrap_or(default.as_ref());
    let words = if Path::new(linker).is_file() { vec![linker.into()] } else { response::words(linker.as_bytes()) };
    [&words, arguments].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, flags: &str) -> StandIn {
        let words: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        StandIn::parse(&words, Some("unused".as_ref()), Some(flags.as_ref())).unwrap().unwrap()
    }

    #[test]
    fn takes_its_flags_however_they_are_wrapped() {
        let line = "-Xlinker --macho-opt-shrink -Wl,-x,--macho-opt-hot=h,-S -Wl,--macho-opt-outline -filelist f \
                    --macho-opt-linker=c++";
        let link = parse(line, "--exclude 'a b'");
        assert_eq!(link.command, ["c++", "-Wl,-x,-S", "-filelist", "f"]);
        assert_eq!(link.flags, ["--exclude", "a b", "--shrink", "--hot=h", "--outline"]);
    }

    #[test]
    fn takes_its_flags_out_of_a_response_file() {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, "'a \"b.o'\r\n--macho-opt-shrink\r\n-o c\\\\d\r\n").unwrap();
        let link = parse(&format!("@{}", file.path().display()), "");
        assert_eq!(link.flags, ["--shrink"]);
        assert_eq!(response::expand(&link.command[1..]).unwrap(), ["a \"b.o", "-o", "c\\d"]);
    }
}
