//! `shrink`, `verify`, `diff` and `audit` on folders, bundles and archives.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use object::Object;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use super::release::{assert_holds, assert_refused, image_and_result, put, sample, unpacked, wheel, zip_of};
use crate::support::{Run, parse, read, run, testdata};

const DWARF: &str = "Contents/Resources/DWARF/program";

/// The sidecar of a program that has a page to gain, under a name that tells nothing.
struct Sidecars(TempDir);

impl Sidecars {
    fn new() -> Self {
        let folder = tempdir().unwrap();
        put(&folder, "notes.txt", b"no sidecar");
        let (program, sidecar) = ("testdata/shrink/program", put(&folder, "deep/one", b""));
        run(&[&"preserve", &program, &"--map", &"testdata/shrink/program.map", &"-o", &sidecar]).expect(0);
        Self(folder)
    }

    fn run(&self, words: &[&dyn AsRef<OsStr>]) -> Run {
        run(&[words, &[&"--relocs", &self.0.path()]].concat())
    }

    /// What `shrink` makes of the program alone.
    fn shrunk(&self) -> Vec<u8> {
        let (folder, program) = (tempdir().unwrap(), testdata("shrink/program"));
        self.run(&[&"shrink", &program, &"--no-dsym", &"-o", &folder.path().join("out")]).expect(0);
        fs::read(folder.path().join("out")).unwrap()
    }
}

fn uuid(file: &[u8]) -> [u8; 16] {
    parse(file).mach_uuid().unwrap().unwrap()
}

fn uuid_at(path: &Path) -> [u8; 16] {
    uuid(&fs::read(path).unwrap())
}

/// The `refusal` of each entry, by the file's name.
fn refusals(report: &Value) -> Vec<String> {
    let line = |file: &Value| {
        let path = PathBuf::from(file["path"].as_str().unwrap());
        format!("{} {}", path.file_name().unwrap().display(), file["refusal"].as_str().unwrap_or("-"))
    };
    report["files"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn an_xcode_archive_is_shrunk_around_what_is_declined() {
    let (folder, sidecars, program) = (tempdir().unwrap(), Sidecars::new(), read("shrink/program"));
    let app = |name: &str, contents: &[u8]| put(&folder, &format!("A.xcarchive/Products/A.app/{name}"), contents);
    let (extension, other) = (app("PlugIns/E.appex/E", &program), app("A", &sample("lld-nohints")));
    app("Frameworks/Sealed.framework/_CodeSignature/CodeResources", b"");
    app("Frameworks/Static.framework/Static", &sample("obj/libchecksum.a"));
    app("Frameworks/Vendor.framework/_CodeSignature/CodeResources", b"");
    let dwarf = put(&folder, &format!("A.xcarchive/dSYMs/renamed.dSYM/{DWARF}"), &read("shrink/program.dwarf"));
    let archive = folder.path().join("A.xcarchive");

    let text = sidecars.run(&[&"shrink", &archive, &"--dry-run"]).expect(0).stdout;
    assert!(text.contains("1 shrunk, 0 with nothing to gain, 4 declined, 0 failed."), "{text}");
    assert_holds(&extension, &program);

    let report = sidecars.run(&[&"shrink", &archive, &"--skip", &"Vendor.*", &"--json"]).expect(0).json();
    assert_eq!(refusals(&report), ["A no-sidecar", "Sealed.framework sealed", "Static static-library", "E -"]);
    assert!(report["skipped"][0].as_str().unwrap().ends_with("Vendor.framework"));
    for total in ["installed", "download"] {
        assert!(report[total]["after"].as_u64() < report[total]["before"].as_u64(), "{total}");
    }
    assert!(uuid_at(&extension) == uuid_at(&dwarf) && uuid_at(&dwarf) != uuid(&program));
    assert_holds(&other, &sample("lld-nohints"));
    // A refusal is an error if the user named the file.
    sidecars.run(&[&"shrink", &other, &archive, &"--skip", &"PlugIns"]).expect(2);
}

#[test]
fn a_dsym_that_a_copy_needs_is_kept() {
    let (folder, sidecars, program) = (tempdir().unwrap(), Sidecars::new(), read("shrink/program"));
    let open = put(&folder, "open/tool", &program);
    put(&folder, "skipped/tool", &program);
    let dwarf = put(&folder, &format!("tool.dSYM/{DWARF}"), &read("shrink/program.dwarf"));
    let report = sidecars.run(&[&"shrink", &folder.path(), &"--skip", &"skipped", &"--json"]).expect(0).json();
    assert_eq!(refusals(&report), ["tool debug-info"]);
    assert_holds(&open, &program);
    assert_holds(&dwarf, &read("shrink/program.dwarf"));
}

#[test]
fn a_wheel_gets_new_hashes_and_sizes_and_is_verified_as_a_whole() {
    let (folder, sidecars, program) = (tempdir().unwrap(), Sidecars::new(), read("shrink/program"));
    let (old, new) = (put(&folder, "old.whl", &wheel(&program, &program)), folder.path().join("new.whl"));
    let shrink =
        |flag: &str| sidecars.run(&[&"shrink", &old, &"--no-dsym", &"-o", &new, &"--json", &flag]).expect(0).json();
    let foreseen = shrink("--dry-run");
    assert!(!new.exists());
    let (report, shrunk, written) = (shrink("--resign"), sidecars.shrunk(), fs::read(&new).unwrap());
    assert!(unpacked(&written) == unpacked(&wheel(&shrunk, &shrunk)));
    assert!(report["download"]["after"] == written.len() && report["download"] == foreseen["download"]);

    let verdict = sidecars.run(&[&"verify", &old, &new, &"--json"]).expect(0).json();
    assert_eq!((&verdict["files"][0]["name"], &verdict["passed"]), (&"p/a,b.so".into(), &true.into()));
    assert!(sidecars.run(&[&"diff", &old, &new]).expect(1).stdout.contains("Fold"));
    run(&[&"diff", &old, &old]).expect(0);
    let listing = sidecars.run(&[&"audit", &old, &"--shrink", &"--json"]).expect(0).json();
    assert!(!listing["files"][0]["report"]["entries"].as_array().unwrap().is_empty());
}

#[test]
fn the_dsym_of_a_member_is_rewritten_inside_the_archive_or_beside_it() {
    let (sidecars, program, dwarf) = (Sidecars::new(), read("shrink/program"), read("shrink/program.dwarf"));
    let folder = tempdir().unwrap();
    let ipa = |name: &str| zip_of(&[("Payload/A.app/A", &program), (name, &dwarf), ("Payload/A.app/Info.plist", b"")]);
    let inside = put(&folder, "inside.ipa", &ipa(&format!("A.dSYM/{DWARF}")));
    sidecars.run(&[&"shrink", &inside]).expect(0);
    let members = unpacked(&fs::read(&inside).unwrap());
    assert!(uuid(&members[0].1) == uuid(&members[1].1) && uuid(&members[0].1) != uuid(&program));

    let (beside, file) =
        (put(&folder, "beside.ipa", &ipa("other")), put(&folder, &format!("all/A.dSYM/{DWARF}"), &dwarf));
    sidecars.run(&[&"shrink", &beside, &"--dsym", &folder.path().join("all")]).expect(0);
    assert_eq!(uuid_at(&file), uuid(&members[0].1));
    assert_eq!(uuid_at(&file), uuid(&unpacked(&fs::read(&beside).unwrap())[0].1));
}

#[test]
fn verifying_folders_fails_on_a_wrong_or_missing_image() {
    let (folder, (image, result)) = (tempdir().unwrap(), image_and_result());
    let (old, new) = (folder.path().join("old"), folder.path().join("new"));
    put(&folder, "old/p.whl", &wheel(&image, &image));
    put(&folder, "new/p.whl", &wheel(&result, &result));
    assert!(run(&[&"verify", &old, &new]).expect(0).stdout.contains("p.whl/p/a,b.so"));
    let lone_wheel = put(&folder, "new/q.whl", &wheel(&result, &result));
    assert!(run(&[&"verify", &old, &new]).expect(1).stderr.contains("has no image q.whl/p/a,b.so"));
    fs::remove_file(lone_wheel).unwrap();
    put(&folder, "old/tool", &sample("hazards/hint-page-reg-used-later"));
    assert!(run(&[&"verify", &old, &new]).expect(1).stderr.contains("has no image tool"));
    put(&folder, "new/tool", &sample("hazards/hint-page-reg-used-later-hinted"));
    run(&[&"verify", &old, &new]).expect(1);
    run(&[&"verify", &old, &new, &"--skip", &"tool"]).expect(0);
    assert_refused(&[&"verify", &old, &new, &"--skip", &"*"], "holds no arm64 image");
}

#[test]
fn optimize_skips_a_sealed_framework_on_request_and_reports_the_archives_size() {
    let (folder, image) = (tempdir().unwrap(), sample("lld-nohints"));
    let seal = "Payload/A.app/K.framework/_CodeSignature/CodeResources";
    let archive = zip_of(&[("Payload/A.app/A", &image), ("Payload/A.app/K.framework/K", &image), (seal, b"")]);
    let path = put(&folder, "a.ipa", &archive);
    let report = run(&[&"optimize", &path, &"--skip", &"K.framework", &"--json"]).expect(0).json();
    let size = fs::metadata(&path).unwrap().len() as usize;
    assert!(report["archives"][0]["before"] == archive.len() && report["archives"][0]["after"] == size);
    assert!(report["changed"] == 1 && size < archive.len());
}

#[test]
fn an_unsupported_file_is_named_for_what_it_is() {
    let (folder, library) = (tempdir().unwrap(), testdata("sample/obj/libchecksum.a"));
    assert_eq!(run(&[&"shrink", &library, &"--image-only", &"--json"]).expect(2).json()["refusal"], "static-library");
    for (path, what) in [
        (library, "is a static library"),
        (testdata("shrink/program.dwarf"), "is a dSYM"),
        (put(&folder, "a.zip", &zip_of(&[("x", b"")])), "unpack it"),
        (put(&folder, "linux", b"\x7fELF"), "an ELF file"),
    ] {
        assert_refused(&[&"optimize", &path], what);
        assert_refused(&[&"audit", &path], what);
    }
}
