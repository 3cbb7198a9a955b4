//! What every test needs: fixtures and snapshots.

use std::path::{Path, PathBuf};

/// The sample program in `testdata/sample`, as each kind of link leaves it.
pub const SAMPLE_LINKS: [&str; 9] =
    ["lld-nohints", "ld64-nohints", "lld", "ld64", "chained", "chained-ld64", "library.dylib", "plugin.bundle", "ios"];

pub fn testdata(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata").join(name)
}

pub fn read(name: &str) -> Vec<u8> {
    std::fs::read(testdata(name)).unwrap()
}

/// Compares `text` with `snapshots/NAME.snap`.
#[track_caller]
pub fn assert_snapshot(name: &str, text: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("snapshots");
    insta::with_settings!({ snapshot_path => folder, prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text);
    });
}
