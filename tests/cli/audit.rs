//! `audit` and `diff` on the fixtures.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::release::assert_refused;
use super::size::stripped_with_dsym;
use crate::support::{
    Run, SAMPLE, SAMPLE_MAP, SHRINKABLE, SHRINKABLE_MAP, assert_snapshot, code_ranges, command, finish, run, testdata,
};

fn audit(image: impl AsRef<OsStr>, flags: &[&str]) -> Run {
    finish(command().arg("audit").arg(image).args(flags))
}

fn listing(image: impl AsRef<OsStr>, flags: &[&str]) -> Value {
    audit(image, &[flags, &["--json"]].concat()).expect(0).json()
}

fn with_snapshot(image: impl AsRef<OsStr>, snapshot: &Path, flags: &[&str]) -> Run {
    audit(image, &[flags, &["--snapshot", snapshot.to_str().unwrap()]].concat())
}

fn diff(before: impl AsRef<OsStr>, after: impl AsRef<OsStr>, status: i32) -> Value {
    run(&[&"diff", &before, &after, &"--json"]).expect(status).json()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

/// Some fields of each entry.
fn columns(listing: &Value, fields: &[&str]) -> Vec<Value> {
    items(&listing["entries"]).map(|entry| fields.iter().map(|&field| entry[field].clone()).collect()).collect()
}

/// A copy of the sample with an edit.
pub fn edited(folder: &TempDir, edit: impl FnOnce(&mut Vec<u8>)) -> PathBuf {
    let (mut data, path) = (fs::read(testdata("sample/lld-nohints")).unwrap(), folder.path().join("edited"));
    edit(&mut data);
    fs::write(&path, data).unwrap();
    path
}

pub fn rename(data: &mut [u8], old: &str, new: &str) {
    assert_eq!(old.len(), new.len());
    let places: Vec<_> = memchr::memmem::find_iter(data, old).collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| data[at..at + old.len()].copy_from_slice(new.as_bytes()));
}

#[test]
fn lists_each_candidate_as_text() {
    assert_snapshot("audit-text", &audit(SAMPLE, &[SAMPLE_MAP]).expect(0).stdout);
}

#[test]
fn a_summary_has_the_totals_without_the_listing() {
    assert_snapshot("audit-summary", &audit(SAMPLE, &["--summary"]).expect(0).stdout);
    let mut whole = listing(SAMPLE, &[]);
    whole.as_object_mut().unwrap().retain(|field, _| field != "functions" && field != "entries");
    assert_eq!(listing(SAMPLE, &["--summary"]), whole);
}

#[test]
fn a_dsym_names_the_functions_of_a_stripped_image() {
    let folder = tempdir().unwrap();
    let (image, dsym) = stripped_with_dsym(&folder);
    audit(&image, &["--symbol=called_a"]).expect(2);
    let named = listing(&image, &["--symbol=called_a", "--dsym", dsym.to_str().unwrap()]);
    assert_eq!(named["functions"][0]["names"], json!(["_called_a"]));
    assert_refused(&[&"audit", &SAMPLE, &"--dsym", &dsym], "the UUIDs differ");
}

#[test]
fn shows_exactly_what_optimize_then_does() {
    let folder = tempdir().unwrap();
    let after = folder.path().join("after");
    for name in ["lld-nohints", "ld64-nohints", "chained", "stripped", "fat", "library.dylib", "ios"] {
        let image = testdata(&format!("sample/{name}"));
        let done = run(&[&"optimize", &image, &"-o", &after, &"--json"]).expect(0).json();
        let (planned, found) = (listing(&image, &[]), diff(&image, &after, i32::from(done["removed"] != 0)));
        assert_eq!([&planned["total"]["removed"], &found["total"]["removed"]], [&done["removed"]; 2], "{name}");
        let changes = |listing: &Value| {
            let words = items(&listing["entries"]).flat_map(|entry| items(&entry["words"]));
            let mut changes: Vec<_> = words.filter(|word| !word["after"].is_null()).map(Value::to_string).collect();
            changes.sort();
            changes
        };
        assert_eq!(changes(&planned), changes(&found), "{name}");
    }
}

#[test]
fn diff_uses_the_terms_of_audit() {
    let folder = tempdir().unwrap();
    let after = folder.path().join("after");
    run(&[&"optimize", &SAMPLE, &"-o", &after]).expect(0);
    let fields = ["address", "function", "kind", "verdict", "referent", "removed"];
    assert_eq!(columns(&diff(SAMPLE, &after, 1), &fields), columns(&listing(SAMPLE, &["--verdict=proved"]), &fields));
}

#[test]
fn a_slice_that_is_passed_through_gets_a_note() {
    let other = listing("testdata/sample/x86_64", &[]);
    assert_eq!(
        (&other["entries"], &other["notes"]),
        (&json!([]), &json!(["x86_64 is passed through: it is not arm64"]))
    );
}

#[test]
fn filters_narrow_the_listing() {
    let all = listing(SAMPLE, &[]);
    let check = |flags: &[&str], wanted: &dyn Fn(&Value) -> bool| {
        let expected: Vec<_> = items(&all["entries"]).filter(|entry| wanted(entry)).collect();
        assert!(!expected.is_empty(), "{flags:?}");
        assert_eq!(items(&listing(SAMPLE, flags)["entries"]).collect::<Vec<_>>(), expected, "{flags:?}");
    };
    let in_print_row = |entry: &Value| entry["function"] == "(anonymous namespace)::print_row(int)";
    check(&["--symbol", "::print_row"], &in_print_row);
    check(&["--symbol", "9print_rowEi"], &in_print_row);
    check(&["--kind", "adrpldr,AdrpAddStr"], &|entry| entry["kind"] == "AdrpLdr" || entry["kind"] == "AdrpAddStr");
    check(&["--reason", "no-shorter-form"], &|entry| entry["reason"] == "no-shorter-form");
    check(&["--referent", "aeiouy"], &|entry| entry["referent"] == "\"aeiouy\"");
    check(&["--symbol", "finish_word", "--verdict", "left"], &|entry| {
        entry["function"] == "_finish_word" && entry["verdict"] == "left"
    });
    let first = &all["entries"][0];
    check(&["--address", first["words"][1]["address"].as_str().unwrap()], &|entry| entry == first);
    check(&["--address", "0-ffffffffff"], &|_| true);
}

#[test]
fn a_mistyped_filter_is_an_error() {
    for (flag, message) in [
        ("--symbol=nowhere", "no function's name contains nowhere"),
        ("--address=10", "no code lies at 0x10"),
        ("--address=9-2", "END after START"),
        ("--kind=Adr", "there is no kind Adr"),
        ("--reason=far", "out-of-reach"),
        ("--outline", "--shrink"),
    ] {
        let stderr = audit(SAMPLE, &[flag]).expect(2).stderr;
        assert!(stderr.contains(message), "{stderr}");
    }
}

#[test]
fn a_name_stays_text() {
    let folder = tempdir().unwrap();
    let image = edited(&folder, |data| rename(data, "_reading_ease", "</script>\x1b\n\"x"));
    assert!(audit(&image, &[]).expect(0).stdout.contains("\n</script>\\u{1b}\\n\"x\n"));
    assert!(columns(&listing(&image, &[]), &["function"]).contains(&json!(["</script>\x1b\n\"x"])));
    let page = audit(&image, &["--format=html"]).expect(0).stdout;
    let data = page.split_once("application/json\">").unwrap().1.split_once('<').unwrap().0;
    let data: Value = serde_json::from_str(data).unwrap();
    assert!(items(&data["rewrites"]["texts"]).any(|text| text == "</script>\\u{1b}\\n\"x"));
    let snapshot = folder.path().join("snapshot");
    with_snapshot(&image, &snapshot, &["--update"]).expect(0);
    with_snapshot(&image, &snapshot, &[]).expect(0);
}

#[test]
fn a_snapshot_of_version_1_still_matches() {
    let result = with_snapshot(testdata("audit/version-1/image"), &testdata("audit/version-1/snapshot"), &["--json"]);
    // A later release may find more to rewrite.
    assert!(items(&result.json()["changes"]).all(|change| change["removed"].is_null()), "{result:?}");
}

#[test]
fn a_snapshot_holds_across_layouts() {
    let folder = tempdir().unwrap();
    let snapshot = folder.path().join("snapshot");
    with_snapshot(SAMPLE, &snapshot, &["--update"]).expect(0);
    for name in ["ld64-nohints", "fat"] {
        with_snapshot(testdata(&format!("sample/{name}")), &snapshot, &[]).expect(0);
    }
}

#[test]
fn a_snapshot_matches_however_it_was_saved() {
    let folder = tempdir().unwrap();
    let snapshot = folder.path().join("snapshot");
    with_snapshot(SAMPLE, &snapshot, &["--update"]).expect(0);
    let saved = format!("\u{feff}\r\n{}", fs::read_to_string(&snapshot).unwrap().replace('\n', " \r\n\r\n"));
    fs::write(&snapshot, &saved).unwrap();
    with_snapshot(SAMPLE, &snapshot, &[]).expect(0);
    with_snapshot(SAMPLE, &snapshot, &["--update"]).expect(0);
    assert_eq!(fs::read_to_string(&snapshot).unwrap(), saved);
}

#[test]
fn a_snapshot_shows_only_the_lines_that_changed() {
    let folder = tempdir().unwrap();
    let (snapshot, narrower) = (folder.path().join("snapshot"), "--exclude=report");
    with_snapshot(SAMPLE, &snapshot, &["--update"]).expect(0);
    let lines = [
        "_report: AdrpAdd \"%d rarer words are left out\\n\" -> nop adr: 1 proved, 1 removed",
        "_report: AdrpAddLdr _word_count -> nop nop literal: 1 proved, 2 removed",
    ];
    let shown = with_snapshot(SAMPLE, &snapshot, &[narrower]).expect(1).stdout;
    assert!(shown.starts_with(&format!("-{}\n-{}\nLines that differ", lines[0], lines[1])), "{shown}");
    with_snapshot(SAMPLE, &snapshot, &[narrower, "--update"]).expect(0);
    let changes = &with_snapshot(SAMPLE, &snapshot, &["--json"]).expect(1).json()["changes"];
    assert_eq!(changes, &json!([{ "added": lines[0] }, { "added": lines[1] }]));
}

#[test]
fn what_is_not_a_snapshot_is_refused_and_kept() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("snapshot");
    assert!(with_snapshot(SAMPLE, &path, &[]).expect(2).stderr.contains("--update"));
    let cases =
        [(&b"macho-opt snapshot 2\n"[..], "version 2"), (b"notes\n", "not a snapshot"), (b"\xff\xfem\0", "UTF-8")];
    for (content, message) in cases {
        fs::write(&path, content).unwrap();
        assert!(with_snapshot(SAMPLE, &path, &["--update"]).expect(2).stderr.contains(message));
        assert_eq!(fs::read(&path).unwrap(), content);
    }
}

#[test]
fn diff_lists_every_changed_word_of_a_linker() {
    for linker in ["lld", "ld64"] {
        let paths = [format!("sample/{linker}-nohints"), format!("sample/{linker}")].map(|name| testdata(&name));
        let [old, new] = paths.each_ref().map(|path| {
            let data = fs::read(path).unwrap();
            code_ranges(&data).into_iter().flat_map(|range| data[range].to_vec()).collect::<Vec<_>>()
        });
        let found = diff(&paths[0], &paths[1], 1);
        assert_eq!(found["total"]["changed_words"], old.chunks(4).zip(new.chunks(4)).filter(|(a, b)| a != b).count());
        assert_eq!(found["total"]["rewritten"], found["total"]["entries"]);
    }
}

#[test]
fn diff_lists_an_unknown_change_as_unexplained() {
    let folder = tempdir().unwrap();
    let after = edited(&folder, |data| {
        let start = code_ranges(data)[0].start;
        data[start..start + 4].copy_from_slice(&0xd420_0000u32.to_le_bytes()); // brk #0
    });
    let found = diff(SAMPLE, &after, 1);
    assert_eq!(
        columns(&found, &["function", "verdict", "reason"]),
        [json!(["_main", "unexplained", "not-understood"])]
    );
}

#[test]
fn diff_judges_the_code_of_a_stripped_copy() {
    assert_eq!(diff(SAMPLE, SAMPLE, 0)["unexplained"], json!([]));
    assert_ne!(diff(SAMPLE, "testdata/sample/stripped", 0)["unexplained"], json!([]));
    let folder = tempdir().unwrap();
    let after = folder.path().join("after");
    let done = run(&[&"optimize", &"testdata/sample/stripped", &"-o", &after, &"--json"]).expect(0).json();
    assert_eq!(diff(SAMPLE, &after, 1)["total"]["removed"], done["removed"]);
}

#[test]
fn diff_of_different_links_says_so() {
    assert_ne!(diff(SAMPLE, SHRINKABLE, 1)["unexplained"], json!([]));
    assert!(run(&[&"diff", &SAMPLE, &"Cargo.toml"]).expect(2).stderr.contains("Cargo.toml"));
}

#[test]
fn shows_what_shrink_would_do() {
    assert_snapshot("audit-shrink", &audit(SHRINKABLE, &[SHRINKABLE_MAP, "--shrink", "--outline"]).expect(0).stdout);
}

#[test]
fn a_snapshot_names_equal_functions_after_the_least() {
    let folder = tempdir().unwrap();
    let snapshot = folder.path().join("snapshot");
    with_snapshot(SHRINKABLE, &snapshot, &[SHRINKABLE_MAP, "--shrink", "--update"]).expect(0);
    let text = fs::read_to_string(snapshot).unwrap();
    assert!(text.contains("\n_taken_a: Fold _called_a: 1 planned\n") && !text.contains("_called_a: Fold"), "{text}");
}

#[test]
fn a_shrunk_image_keeps_its_folded_names() {
    let folder = tempdir().unwrap();
    let after = folder.path().join("after");
    run(&[&"shrink", &SHRINKABLE, &SHRINKABLE_MAP, &"--no-dsym", &"-o", &after]).expect(0);
    let text = audit(&after, &[]).expect(0).stdout;
    assert!(
        text.contains("  also named _called_h\n") && text.contains("_taken_b\n  only branches to _called_a\n"),
        "{text}"
    );
}

#[test]
fn diff_explains_a_shrunk_image_as_audit_planned_it() {
    let folder = tempdir().unwrap();
    let after = folder.path().join("after");
    run(&[&"shrink", &SHRINKABLE, &SHRINKABLE_MAP, &"--outline", &"--no-dsym", &"-o", &after]).expect(0);
    let planned = listing(SHRINKABLE, &[SHRINKABLE_MAP, "--shrink", "--outline"]);
    let found = run(&[&"diff", &SHRINKABLE, &after, &SHRINKABLE_MAP, &"--json"]).expect(1).json();
    // The program has a relative pointer, which only its objects tell of.
    assert_ne!(diff(SHRINKABLE, &after, 1)["unexplained"], json!([]));
    assert_eq!((&found["unexplained"], &found["code"]), (&json!([]), &planned["code"]));
    assert_eq!(found["total"]["removed"], planned["total"]["removed"]);
    let [planned, found] = [planned, found].map(|listing| {
        let mut rows = columns(&listing, &["kind", "function", "referent"]);
        rows.retain(|row| row[0] == "Fold" || row[0] == "Outline");
        rows
    });
    assert_eq!(found, planned);
}
