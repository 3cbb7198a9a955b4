//! `size` on the fixtures.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::audit::{edited, items, rename};
use super::release::{assert_holds, assert_refused, put, sample, zip_of};
use crate::support::{
    Run, SAMPLE, SAMPLE_MAP, SHRINKABLE, SHRINKABLE_MAP, assert_snapshot, command, finish, read, run,
};

/// Never rebuilt, and neither is its snapshot.
const FROZEN: &str = "testdata/audit/version-1/image";

fn size(path: impl AsRef<OsStr>, flags: &[&str]) -> Run {
    finish(command().arg("size").arg(path).args(flags))
}

fn document(path: impl AsRef<OsStr>, flags: &[&str]) -> Value {
    size(path, &[flags, &["--json"]].concat()).expect(0).json()
}

fn flag(name: &str, path: &Path) -> String {
    format!("--{name}={}", path.display())
}

#[track_caller]
fn row<'a>(document: &'a Value, view: &str, name: &str) -> &'a Value {
    items(&document["rows"][view]).find(|row| row["name"] == name).unwrap_or_else(|| panic!("no {view} {name}"))
}

fn length(path: impl AsRef<Path>) -> u64 {
    path.as_ref().metadata().unwrap().len()
}

/// The shrinkable program without its local symbols, and its dSYM in another folder.
pub fn stripped_with_dsym(folder: &TempDir) -> (PathBuf, PathBuf) {
    let (image, dsym) = (folder.path().join("stripped"), folder.path().join("kept/stripped.dSYM"));
    let flags = ["--dsym=testdata/shrink/program.dwarf", "--strip", "--no-fold", SHRINKABLE_MAP];
    finish(command().args(["shrink", SHRINKABLE, "-o"]).arg(&image).args(flags)).expect(0);
    fs::create_dir(dsym.parent().unwrap()).unwrap();
    fs::rename(image.with_extension("dSYM"), &dsym).unwrap();
    (image, dsym)
}

/// The download is left out, since it depends on the version of the compressor.
#[test]
fn the_text_and_the_markdown_are_as_recorded() {
    let shown = |path, flags: &[&str]| size(path, &[flags, &["--no-download"]].concat()).stdout;
    let (compared, savings) = (["--baseline=testdata/sample/library.dylib", "--max-growth=100"], ["--savings"]);
    let reports = |format| {
        let all = [(SAMPLE, &[SAMPLE_MAP][..]), (SAMPLE, &compared), ("testdata/sample/fat", &savings)];
        all.map(|(path, flags)| shown(path, &[flags, &[format]].concat())).join("\n----\n")
    };
    assert_snapshot("size-text", &reports("--format=text"));
    assert_snapshot("size-markdown", &reports("--format=markdown"));
}

#[test]
fn a_function_pays_for_its_strings_tables_and_name() {
    let page = size(SAMPLE, &["--format=html"]).expect(0).stdout;
    let data = page.split_once("application/json\">").unwrap().1.split_once('<').unwrap().0;
    let data: Value = serde_json::from_str(data).unwrap();
    let (mut sections, mut sizes) = (items(&data["parts"]["section"]), items(&data["parts"]["installed"]));
    let mut text = String::new();
    for (name, parts) in items(&data["symbols"]["name"]).zip(items(&data["symbols"]["parts"])) {
        text += &format!("{}\n", name.as_str().unwrap());
        for (section, bytes) in sections.by_ref().zip(sizes.by_ref()).take(parts.as_u64().unwrap() as usize) {
            text += &format!("{:>8} {}\n", bytes.to_string(), data["texts"][section.as_u64().unwrap() as usize]);
        }
    }
    assert_snapshot("size-charges", &text);
}

#[test]
fn a_stripped_image_gets_its_names_from_its_dsym() {
    let folder = tempdir().unwrap();
    let (image, dsym) = stripped_with_dsym(&folder);
    let (bare, named) = (document(&image, &[]), document(&image, &[&flag("dsym", &dsym)]));
    assert!(bare["unnamed"].as_u64() > Some(20_000) && named["unnamed"].as_u64() < Some(500), "{}", named["unnamed"]);
    assert!(items(&bare["rows"]["symbol"]).any(|row| row["name"].as_str().unwrap().ends_with(", used by _main]")));
    assert!(row(&named, "symbol", "_called_a")["installed"].as_u64() > Some(2000));
    assert_refused(&[&"size", &SAMPLE, &"--dsym", &dsym], "the UUIDs differ");
    assert_refused(&[&"size", &image, &"--dsym", &SAMPLE], "is no arm64 dSYM");

    fs::rename(dsym, image.with_extension("dSYM")).unwrap();
    assert_eq!(document(&image, &[]), named);
}

#[test]
fn a_map_or_a_sidecar_gives_the_libraries() {
    let folder = tempdir().unwrap();
    let sidecar = folder.path().join("relocs");
    run(&[&"preserve", &SAMPLE, &SAMPLE_MAP, &"-o", &sidecar]).expect(0);
    for source in [SAMPLE_MAP, &flag("relocs", &sidecar)] {
        let found = document("testdata/sample/stripped", &[source]);
        assert!(row(&found, "library", "libchecksum.a")["installed"].as_u64() > Some(100), "{source}");
    }
    assert_refused(&[&"size", &SAMPLE, &SHRINKABLE_MAP], "the map is of another link");
    assert_refused(&[&"size", &"testdata/sample", &SAMPLE_MAP], "describes one image");
}

#[test]
fn an_archive_adds_up_to_its_members_and_downloads_as_its_own_size() {
    let (folder, image) = (tempdir().unwrap(), sample("fat"));
    let members: [(&str, &[u8]); 4] =
        [("p/a.so", &image), ("p/cut.so", &sample("lld")[..999]), ("p/z.py", b"pass\n"), ("p-1.dist-info/RECORD", b"")];
    let wheel = put(&folder, "p-1.whl", &zip_of(&members));
    members.iter().for_each(|(name, contents)| drop(put(&folder, &format!("unpacked/{name}"), contents)));
    let (packed, unpacked) = (document(&wheel, &[]), document(folder.path().join("unpacked"), &[]));
    assert_eq!(packed["total"], json!({ "installed": image.len() + 999 + 5, "download": length(&wheel) }));
    for found in [&packed, &unpacked] {
        assert_eq!(row(found, "file", "p/a.so")["installed"], image.len());
        assert_eq!(row(found, "group", "[x86_64 slice]")["installed"], sample("x86_64").len());
        assert_eq!(row(found, "group", "[.py files]")["installed"], 5);
        assert_eq!(row(found, "section", "[unexplained]")["installed"], 999);
        assert!(found["notes"][0].as_str().unwrap().starts_with("p/cut.so is not"));
    }
}

#[test]
fn savings_are_the_sizes_that_their_commands_give() {
    let folder = tempdir().unwrap();
    let found = document(SHRINKABLE, &[SHRINKABLE_MAP, "--savings", "--no-download"]);
    let commands = items(&found["savings"]["trials"]).filter_map(|trial| {
        let command = trial["command"].as_str()?.strip_prefix("macho-opt ")?;
        Some((command.split(" && ").next()?, &trial["installed"]))
    });
    let mut tried = 0;
    for (words, promised) in commands {
        let output = folder.path().join("shrunk");
        finish(command().args(words.split(' ')).args(["--no-dsym", "-o"]).arg(&output)).expect(0);
        assert!(*promised == length(&output) && length(&output) < length(SHRINKABLE), "{words}: {promised}");
        tried += 1;
    }
    assert_eq!(tried, 5);
}

#[test]
fn savings_name_what_only_the_build_can_fix() {
    let folder = tempdir().unwrap();
    for (name, image) in
        [("A.app/A", "fat"), ("A.app/one.dylib", "library.dylib"), ("A.app/two.dylib", "library.dylib")]
    {
        put(&folder, name, &sample(image));
    }
    let found = document(folder.path().join("A.app"), &["--savings", "--no-download"]);
    let advice: Vec<_> = items(&found["savings"]["advice"]).map(|one| json!([one["kind"], one["bytes"]])).collect();
    let [copy, slice] = ["library.dylib", "x86_64"].map(|name| sample(name).len());
    assert_eq!(advice, [json!(["duplicated-library", copy]), json!(["unused-architecture", slice])]);
}

#[test]
fn a_serial_number_is_no_change_and_a_new_name_is_one() {
    let renamed = |name: &str| {
        let folder = tempdir().unwrap();
        (edited(&folder, |data| rename(data, "_commonest_first", name)), folder)
    };
    let [one, renumbered, other] = ["_order.llvm.1234", "_order.llvm.9876", "_other.llvm.1234"].map(renamed);
    let changes = |new: &Path| document(new, &[&flag("baseline", &one.0)])["comparison"]["changes"]["symbol"].clone();
    assert_eq!(changes(&renumbered.0), json!([]));
    let changes: Vec<_> = items(&changes(&other.0)).map(|row| json!([row["name"], row["before"] == 0])).collect();
    assert_eq!(changes, [json!(["_other", true]), json!(["_order", false])]);
}

#[test]
fn the_gate_fails_one_byte_past_each_limit_and_says_what_is_to_blame() {
    let folder = tempdir().unwrap();
    let (app, snapshot) = (folder.path().join("app"), flag("snapshot", &folder.path().join("sizes")));
    put(&folder, "app/tool", &sample("lld"));
    put(&folder, "app/filler", &vec![0; 100_000 - sample("lld").len()]);
    size(&app, &[&snapshot, "--update"]).expect(0);
    size(&app, &[&snapshot]).expect(0);
    put(&folder, "app/splash.png", &[1; 5000]);
    for (limit, status) in [
        ("--max-growth=5%", 0),
        ("--max-growth=4.999%", 1),
        ("--max-growth=5 KB", 0),
        ("--max-growth=4,999", 1),
        ("--budget=0.105MB", 0),
        ("--budget=104999", 1),
        ("--no-download", 1),
    ] {
        let text = size(&app, &[&snapshot, limit]).expect(status).stdout;
        assert_eq!(text.contains("Most to blame: splash.png (+5.00 KB).\n"), status == 1, "{limit}: {text}");
    }
    assert!(size(&app, &["--budget=1KiB"]).expect(1).stdout.contains("Largest: filler (48.1 KB)"));
    assert_refused(&[&"size", &app, &"--budget=1,5MB"], "write one as 4096, 100KB or 1.5 MiB");
    assert_refused(&[&"size", &app, &"--max-growth=5%"], "--baseline");
}

#[test]
fn a_snapshot_of_version_1_reads_the_same_however_it_was_saved() {
    let (folder, stored) = (tempdir().unwrap(), String::from_utf8(read("audit/version-1/sizes")).unwrap());
    let compared = |text: &str| {
        let path = put(&folder, "sizes", text.as_bytes());
        size(SHRINKABLE, &[&flag("snapshot", &path)]).expect(0).stdout
    };
    let expected = compared(&stored);
    assert!(expected.contains("-176 B"), "{expected}");
    let reversed = stored.lines().rev().collect::<Vec<_>>().join("\n");
    for text in [stored.replace('\n', "\r\n"), format!("\u{feff}{stored}"), stored.replace('\n', " \n\n\t"), reversed] {
        assert_eq!(compared(&text), expected);
    }

    let path = folder.path().join("sizes");
    let update = || size(FROZEN, &[&flag("snapshot", &path), "--update", "--no-download"]).expect(0).stdout;
    fs::remove_file(&path).unwrap();
    assert!(update().contains("\nWrote ") && update().ends_with(" is up to date.\n"));
    assert_snapshot("size-snapshot", &fs::read_to_string(path).unwrap());
}

#[test]
fn a_damaged_snapshot_gets_a_clear_error_and_only_a_snapshot_is_replaced() {
    let (folder, stored) = (tempdir().unwrap(), String::from_utf8(read("audit/version-1/sizes")).unwrap());
    let without = |start: &str| stored.lines().filter(|line| !line.starts_with(start)).collect::<Vec<_>>().join("\n");
    for (text, cause, is_replaced) in [
        (stored[..stored.len() / 2].rsplit_once('\n').unwrap().0.to_owned(), "it has no `total` line", true),
        (without("symbol _main"), "its `symbol` lines add up to", true),
        (without("group"), "its `group` lines add up to 0", true),
        (stored.replacen("\nfloor", "\n<<<<<<< HEAD\nfloor", 1), "line 2 is not `KIND NAME: BYTES`", true),
        (stored.replace("total: ", "total: -"), "is not `KIND NAME: BYTES`", true),
        (format!("{stored}total: 1\n"), "repeats a name", true),
        (stored.replace("snapshot 1", "snapshot 2"), "of version 2, and this program reads 1", false),
        (String::from_utf8(read("audit/version-1/snapshot")).unwrap(), "it is not a size snapshot", false),
    ] {
        let path = put(&folder, "sizes", text.as_bytes());
        assert_refused(&[&"size", &FROZEN, &"--snapshot", &path], cause);
        size(FROZEN, &[&flag("snapshot", &path), "--update"]).expect(if is_replaced { 0 } else { 2 });
        if is_replaced {
            size(FROZEN, &[&flag("snapshot", &path)]).expect(0);
        } else {
            assert_holds(&path, text.as_bytes());
        }
    }
}

#[test]
fn a_name_stays_text_in_every_format() {
    const NAME: &str = "_</script>`|\x1b\n@x";
    let folder = tempdir().unwrap();
    let image = edited(&folder, |data| rename(data, "_commonest_first", NAME));
    let shown = |format| size(&image, &["--baseline", SAMPLE, format]).expect(0).stdout;
    assert!(shown("--format=text").contains("  _</script>`|\\u{1b}\\n@x\n"));
    assert!(shown("--format=markdown").contains("| `` _</script>`\\|\\u{1b}\\n@x `` |\n"));
    assert_eq!(shown("--format=html").matches("</script>").count(), 2);
    row(&document(&image, &[]), "symbol", NAME);
}
