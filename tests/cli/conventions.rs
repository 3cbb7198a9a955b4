//! What all commands have in common.

use std::io;

use crate::support::{assert_snapshot, command, finish};

const IMAGE: &str = "testdata/sample/lld-nohints";

/// Each command that prints a report, on these files.
fn reporting(input: &str, object: &str, output: &str) -> Vec<Vec<String>> {
    let map = format!("--map={IMAGE}.map");
    let commands: [&[&str]; 9] = [
        &["optimize", input, "--dry-run"],
        &["shrink", input, &map, "--dry-run"],
        &["preserve", input, &map, "-o", output],
        &["verify", input, IMAGE],
        &["audit", input],
        &["size", input],
        &["diff", input, IMAGE],
        &["resolve", object],
        &["resolve", object, "--against", IMAGE, &map],
    ];
    commands.iter().map(|words| words.iter().map(|&word| word.into()).collect()).collect()
}

#[test]
fn help_is_as_recorded() {
    let names = ["", "optimize", "shrink", "size", "preserve", "verify", "audit", "diff", "link", "resolve"];
    let help = |name: &str| finish(command().env("COLUMNS", "100").args(name.split_whitespace()).arg("-h")).expect(0);
    assert_snapshot("help", &names.map(|name| help(name).stdout).join("\n"));
}

#[test]
fn json_is_one_versioned_document_and_a_closed_pipe_is_no_error() {
    let folder = tempfile::tempdir().unwrap();
    for words in reporting(IMAGE, "testdata/sample/obj/main.o", folder.path().join("out").to_str().unwrap()) {
        assert_eq!(finish(command().args(&words).arg("--json")).expect(0).json()["version"], 1, "{words:?}");
        let (_, closed) = io::pipe().unwrap();
        assert_eq!(finish(command().args(&words).stdout(closed)).expect(0).stderr, "", "{words:?}");
    }
}

#[test]
fn json_tells_of_a_failure_too() {
    for words in reporting("missing", "missing", "unwritten") {
        let run = finish(command().args(&words).arg("--json")).expect(2);
        let document = run.json();
        let error = document.get("error").unwrap_or_else(|| &document["files"][0]["error"]).as_str().unwrap();
        assert!(error.starts_with("missing: ") && run.stderr.contains(error), "{words:?}: {document}");
    }
}
