//! The patterns of `--skip`.

use std::path::Path;
use std::str::FromStr;

use glob::{MatchOptions, Pattern};

use crate::error::{Error, Result, error};

/// A shell's pattern for the end of a path, such as `*-simulator` or `Frameworks/Vendor*.framework`.
///
/// An archive counts as a folder. `*` stops at a slash, and `**` does not.
#[derive(Clone, Debug)]
pub struct Glob(Pattern);

impl FromStr for Glob {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (start, end) = (if text.starts_with('/') { "" } else { "**/" }, text.trim_start_matches("./"));
        let pattern = Pattern::new(&format!("{start}{}", end.trim_end_matches('/')));
        pattern.map(Self).map_err(|cause| error!(Malformed, "{text} is no pattern: {}", cause.msg))
    }
}

/// Whether any of `globs` matches `path` itself, and not just a folder that it is in.
pub(super) fn matches(globs: &[Glob], path: &Path) -> bool {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    globs.iter().any(|glob| glob.0.matches_with(&path.to_string_lossy(), options))
}

/// The outermost path that `globs` match, among an archive's `member` and the folders that contain it.
pub(super) fn matched_in<'a>(globs: &[Glob], archive: &Path, member: &'a Path) -> Option<&'a Path> {
    let parts = member.ancestors().filter(|part| !globs.is_empty() && !part.as_os_str().is_empty());
    parts.filter(|part| matches(globs, &archive.join(part))).last()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_whole_names_at_the_end_of_a_path() {
        let skips = |glob: &str, path: &str| matches(&[glob.parse().unwrap()], path.as_ref());
        for glob in ["*-simulator", "*-simulator/", "K.xcframework/ios-*", "./dist/**/ios-*"] {
            assert!(skips(glob, "dist/K.xcframework/ios-simulator"), "{glob}");
        }
        assert!(skips("tool", "tool") && skips("tool", "/a/tool") && skips("/a/*", "/a/tool"));
        assert!(!skips("simulator", "ios-simulator") && !skips("a*c", "a/c") && !skips("a", "a/c"));
        assert!("a[".parse::<Glob>().is_err());
    }
}
