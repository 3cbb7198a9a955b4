//! What a link command is going to do, as far as its arguments show.
//!
//! A flag for Apple's linker breaks any other link: GNU ld reads `-map` as `-m ap`. So flags are added only
//! if the command shows that it links for Apple. Otherwise it runs as given, and its output is inspected
//! afterwards.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::response;
use crate::error::Result;

/// Programs that run the command that follows them.
const LAUNCHERS: [&str; 5] = ["xcrun", "ccache", "sccache", "env", "nice"];
/// Tools that, under these bare names, build for the machine that they run on.
const HOST_TOOLS: [&str; 8] = ["cc", "c++", "clang", "clang++", "gcc", "g++", "swiftc", "ld"];
const SOURCE_EXTENSIONS: [&str; 12] = ["c", "C", "cc", "cpp", "cxx", "c++", "m", "mm", "s", "S", "swift", "f90"];

pub(super) struct LinkCommand {
    /// The file name of the linker or driver, with no version suffix.
    tool: String,
    /// The arguments that a driver does not forward to the linker, with response files expanded.
    direct: Vec<OsString>,
    /// What a driver hands to the linker, from `-Wl,` and `-Xlinker`.
    forwarded: Vec<OsString>,
}

impl LinkCommand {
    pub fn parse(program: &OsStr, arguments: &[OsString]) -> Result<Self> {
        let (mut direct, mut forwarded) = (Vec::new(), Vec::new());
        let mut words = response::expand(arguments)?.into_iter();
        while let Some(word) = words.next() {
            if let Some(list) = word.as_bytes().strip_prefix(b"-Wl,") {
                forwarded.extend(list.split(|&byte| byte == b',').map(|part| OsStr::from_bytes(part).to_owned()));
            } else if word == "-Xlinker" {
                forwarded.extend(words.next());
            } else {
                direct.push(word);
            }
        }
        let mut tool = tool_name(program);
        if LAUNCHERS.contains(&&*tool) {
            let mut names = direct.iter().map(|word| tool_name(word));
            tool = names.find(|name| HOST_TOOLS.contains(&&**name) || is_linker(name)).unwrap_or(tool);
        }
        Ok(Self { tool, direct, forwarded: response::expand(&forwarded)? })
    }

    /// Whether the command runs a linker directly, and not a compiler driver.
    pub fn is_linker(&self) -> bool {
        is_linker(&self.tool) || self.has(&["-flavor", "-platform_version", "-syslibroot"])
    }

    pub fn output(&self) -> PathBuf {
        let joined = self.direct.iter().filter_map(|word| word.as_bytes().strip_prefix(b"--output="));
        self.value_of("-o").or(joined.map(OsStr::from_bytes).next_back()).unwrap_or("a.out".as_ref()).into()
    }

    /// The last value given to `option`. A value that is forwarded to the linker takes priority.
    pub fn value_of(&self, option: &str) -> Option<&OsStr> {
        values(&self.direct, option).chain(values(&self.forwarded, option)).last()
    }

    /// The order files of the link, which the linker reads one after another.
    pub fn order_files(&self) -> impl Iterator<Item = &Path> {
        values(&self.direct, "-order_file").chain(values(&self.forwarded, "-order_file")).map(Path::new)
    }

    /// The bytes that the link asks to have free after the load commands.
    pub fn header_pad(&self) -> u64 {
        let digits = self.value_of("-headerpad").and_then(OsStr::to_str).unwrap_or_default();
        u64::from_str_radix(digits.trim_start_matches("0x"), 16).unwrap_or(0)
    }

    /// Whether the command is known to link an arm64 Mach-O image, with a linker that writes maps.
    pub fn can_be_mapped(&self) -> bool {
        let links_nothing = self.has(&["-c", "-E"]) || self.passes("-r");
        !links_nothing && self.takes_map_flag() && self.targets_apple() && self.targets_arm64()
    }

    /// Whether the linker accepts `-map`. Zig's linker does not.
    pub fn takes_map_flag(&self) -> bool {
        self.tool != "zig"
    }

    pub fn links_arm64_last(&self) -> bool {
        values(&self.direct, "-arch").last().is_none_or(|arch| arch == "arm64")
    }

    /// Whether the driver runs the linker once for each of several architectures.
    pub fn is_universal(&self) -> bool {
        values(&self.direct, "-arch").any(|arch| arch != "arm64")
    }

    /// Whether the linker applies hints without checking them, as lld and the classic ld64 do.
    pub fn applies_hints(&self) -> bool {
        self.linker().ends_with("lld") || self.uses_classic_linker()
    }

    /// Whether `-object_path_lto` leaves the program as it would have been.
    ///
    /// Under ThinLTO that flag makes lld 22 link one extra, empty object. Unless the object is
    /// dead-stripped, its label takes over the unwind entry of the next function, and an exception through
    /// that function aborts.
    pub fn can_keep_lto_objects(&self) -> bool {
        let is_xcodes = self.is_macos_tool() && ["", "ld"].contains(&&*self.linker());
        self.passes("-dead_strip") || self.uses_classic_linker() || is_xcodes
    }

    fn uses_classic_linker(&self) -> bool {
        let linker = self.linker();
        let named = ["ld64", "ld-classic"].contains(&&*linker) || linker.contains("-apple-") && linker.ends_with("-ld");
        named || self.passes("-ld_classic") || self.passes("-ld64")
    }

    /// The linker's name. It is empty if the driver is left to choose.
    fn linker(&self) -> String {
        let chosen = self.joined_value("--ld-path=").or(self.joined_value("-fuse-ld="));
        let chosen = chosen.or(self.joined_value("-ld-path=")).or(self.joined_value("-use-ld="));
        if self.is_linker() { self.tool.clone() } else { chosen.map(tool_name).unwrap_or_default() }
    }

    fn passes(&self, option: &str) -> bool {
        self.direct.iter().chain(&self.forwarded).any(|word| word == option)
    }

    /// Whether the command is a driver that also compiles, and so deletes some objects as it exits.
    pub fn compiles(&self) -> bool {
        let is_source = |word: &OsString| {
            let extension = Path::new(word).extension().and_then(OsStr::to_str);
            extension.is_some_and(|extension| SOURCE_EXTENSIONS.contains(&extension)) && Path::new(word).is_file()
        };
        !self.is_linker() && (self.has(&["-x"]) || self.direct.iter().any(is_source))
    }

    fn is_macos_tool(&self) -> bool {
        cfg!(target_os = "macos") && HOST_TOOLS.contains(&&*self.tool)
    }

    fn targets_apple(&self) -> bool {
        // A driver's other flags are no evidence, because Zig accepts them too and a script may hide that
        // it runs Zig.
        match self.triple() {
            Some(triple) => triple.contains("-apple-"),
            None => self.is_macos_tool() || self.has(&["-platform_version"]) || self.tool.starts_with("ld64"),
        }
    }

    fn targets_arm64(&self) -> bool {
        let arches: Vec<_> = values(&self.direct, "-arch").collect();
        match self.triple() {
            _ if !arches.is_empty() => arches.contains(&"arm64".as_ref()),
            Some(triple) => triple.starts_with("arm64-") || triple.starts_with("aarch64-"),
            None => cfg!(target_arch = "aarch64"),
        }
    }

    /// The target given as an option, or else as the prefix of a cross tool's name.
    fn triple(&self) -> Option<&str> {
        let option = values(&self.direct, "-target").last().or(self.joined_value("--target="));
        option.and_then(OsStr::to_str).or(self.tool.contains("-apple-").then_some(&self.tool))
    }

    fn has(&self, options: &[&str]) -> bool {
        self.direct.iter().any(|word| options.iter().any(|option| word == option))
    }

    fn joined_value(&self, prefix: &str) -> Option<&OsStr> {
        self.direct.iter().rev().find_map(|word| word.as_bytes().strip_prefix(prefix.as_bytes())).map(OsStr::from_bytes)
    }
}

fn values<'a>(words: &'a [OsString], option: &str) -> impl Iterator<Item = &'a OsStr> {
    words.windows(2).filter(move |pair| pair[0] == option).map(|pair| &*pair[1])
}

/// The name of a tool without its folder or version, such as `clang++` for `/usr/bin/clang++-22`.
fn tool_name(program: &OsStr) -> String {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    match name.rsplit_once('-') {
        Some((tool, version)) if version.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') => tool.into(),
        _ => name.into(),
    }
}

fn is_linker(tool: &str) -> bool {
    ["ld", "lld", "rust-lld", "ld-classic"].contains(&tool)
        || tool.starts_with("ld64")
        || tool.starts_with("ld.")
        || tool.ends_with("-ld")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> LinkCommand {
        let words: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        LinkCommand::parse(&words[0], &words[1..]).unwrap()
    }

    #[test]
    fn asks_for_a_map_only_from_an_arm64_apple_link() {
        for line in [
            "ld64.lld-22 -arch arm64 a.o",
            "rust-lld -flavor darwin -arch arm64 -platform_version macos 11 11 a.o",
            "/x/arm64-apple-darwin20.0.0-ld a.o",
            "clang++ --target=arm64-apple-ios15 a.o",
            "ccache clang -target x86_64-apple-macos11 -arch x86_64 -arch arm64 a.o",
        ] {
            assert!(parse(line).can_be_mapped(), "{line}");
        }
        for line in [
            "ld64.lld -arch x86_64 a.o",
            "ld64.lld -arch arm64 -r a.o",
            "ld.lld a.o",
            "aarch64-linux-gnu-gcc a.o",
            "clang --target=aarch64-linux-android21 a.o",
            "clang -target arm64e-apple-ios15 a.o",
            "zig cc -target aarch64-apple-macos a.o",
        ] {
            assert!(!parse(line).can_be_mapped(), "{line}");
        }
    }

    #[test]
    fn finds_an_option_however_it_reaches_the_linker() {
        for line in ["ld -map m", "cc -Wl,-dead_strip,-map,m", "cc -Wl,-map -Wl,m", "cc -Xlinker -map -Xlinker m"] {
            assert_eq!(parse(line).value_of("-map").unwrap(), "m", "{line}");
        }
        assert_eq!(parse("cc -Wl,-o,late -o early").output(), Path::new("late"));
        assert_eq!(parse("cc a.o").output(), Path::new("a.out"));
    }

    #[test]
    fn keeps_lto_objects_only_where_lld_cannot_be_misled() {
        assert!(!parse("clang -fuse-ld=lld").can_keep_lto_objects() && !parse("wrapper").can_keep_lto_objects());
        assert!(parse("clang -fuse-ld=lld -Wl,-dead_strip").can_keep_lto_objects());
        assert!(parse("arm64-apple-darwin20.0.0-ld").can_keep_lto_objects());
    }

    #[test]
    fn reads_the_order_files_and_the_header_pad() {
        let link = parse("cc -Wl,-order_file,a,-headerpad,100 -Xlinker -order_file -Xlinker b");
        assert!(link.order_files().eq(["a", "b"].map(Path::new)));
        assert_eq!((link.header_pad(), parse("cc a.o").header_pad()), (0x100, 0));
    }

    #[test]
    fn tells_a_linker_from_a_driver() {
        assert!(parse("xcrun --sdk macosx ld a.o").is_linker());
        assert!(!parse("xcrun clang -Xlinker -platform_version a.o").is_linker());
        assert!(parse("clang -fuse-ld=lld").applies_hints() && !parse("clang").applies_hints());
    }
}
