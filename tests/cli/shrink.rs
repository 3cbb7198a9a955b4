//! `macho-opt shrink`: its report, and the files that it writes.

use std::fs;
use std::path::{Path, PathBuf};

use object::read::macho::Nlist;
use object::{Object, ObjectSymbol};
use tempfile::TempDir;

use crate::support::{Run, assert_snapshot, parse, read, run, testdata};

const PROGRAM: &str = "testdata/shrink/program";
const MAP: &str = "testdata/shrink/program.map";

fn uuid(path: &Path) -> [u8; 16] {
    parse(&fs::read(path).unwrap()).mach_uuid().unwrap().unwrap()
}

/// A copy of the program, with its dSYM beside it.
struct Release {
    folder: TempDir,
    image: PathBuf,
    dsym: PathBuf,
    dwarf: PathBuf,
}

impl Release {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let (image, dsym) = (folder.path().join("program"), folder.path().join("program.dSYM"));
        let dwarf = dsym.join("Contents/Resources/DWARF/program");
        fs::create_dir_all(dwarf.parent().unwrap()).unwrap();
        fs::write(dsym.join("Contents/Info.plist"), "plist").unwrap();
        fs::copy(testdata("shrink/program"), &image).unwrap();
        fs::copy(testdata("shrink/program.dwarf"), &dwarf).unwrap();
        Self { folder, image, dsym, dwarf }
    }

    fn shrink(&self, flags: &[&dyn AsRef<std::ffi::OsStr>]) -> Run {
        run(&[&[&"shrink" as &dyn AsRef<_>, &self.image, &"--map", &MAP], flags].concat())
    }

    fn is_untouched(&self) -> bool {
        fs::read(&self.image).unwrap() == read("shrink/program")
            && fs::read(&self.dwarf).unwrap() == read("shrink/program.dwarf")
    }
}

#[test]
fn the_report_gives_each_pass_and_section() {
    let report = run(&[&"shrink", &PROGRAM, &"--map", &MAP, &"--outline", &"--no-dsym", &"--dry-run"]).expect(0).stdout;
    // The compressor's output may change with its version.
    let (deflated, rest): (Vec<_>, Vec<_>) = report.lines().partition(|line| line.contains("deflated"));
    assert_eq!(deflated.len(), 1);
    assert_snapshot("shrink-report", &rest.join("\n"));
}

#[test]
fn debugging_information_is_not_stranded() {
    let release = Release::new();
    let other = testdata("tables/compact.dwarf");
    assert!(release.shrink(&[&"--dsym", &other]).expect(2).stderr.contains("UUIDs differ"));
    release.shrink(&[&"--dsym", &release.dsym, &"--dry-run"]).expect(0);
    fs::hard_link(&release.image, release.folder.path().join("other-name")).unwrap();
    assert!(release.shrink(&[]).expect(2).stderr.contains("under another name"));
    assert!(release.shrink(&[&"--dsym", &release.dsym]).expect(2).stderr.contains("under another name"));
    assert!(release.is_untouched());

    fs::remove_dir_all(&release.dsym).unwrap();
    assert!(release.shrink(&[&"--dsymutil", &"no such program"]).expect(2).stderr.contains("debug map"));
    release.shrink(&[&"--no-dsym"]).expect(0);
    let data = fs::read(&release.image).unwrap();
    assert!(!parse(&data).macho_symbol_table().iter().any(|symbol| symbol.is_stab()));
}

#[test]
fn the_dsym_is_found_and_the_debug_map_names_one_new_object() {
    let release = Release::new();
    let (link, old) = (release.folder.path().join("link"), uuid(&release.image));
    std::os::unix::fs::symlink(&release.image, &link).unwrap();
    let written = run(&[&"shrink", &link, &"--map", &MAP, &"--json"]).expect(0).json()["written"].clone();
    assert!(uuid(&release.image) == uuid(&release.dwarf) && uuid(&release.image) != old);

    let (data, object) = (fs::read(&release.image).unwrap(), fs::read(written[2].as_str().unwrap()).unwrap());
    let (map, object) = (parse(&data).object_map(), parse(&object));
    assert!(map.symbols().len() > 3);
    for function in map.symbols() {
        assert_eq!(function.object(&map).path(), written[2].as_str().unwrap().as_bytes());
        assert_eq!(object.symbol_by_name_bytes(function.name()).unwrap().address(), function.address());
    }
}

#[test]
fn verify_checks_the_debug_map_and_what_was_stripped() {
    let release = Release::new();
    let output = release.folder.path().join("small");
    // The status of `verify`, once `edit` has changed the first symbol of the kind `n_type`.
    let verify_with = |n_type: u8, edit: fn(&mut [u8])| {
        let mut data = fs::read(&output).unwrap();
        let file = parse(&data);
        let symbol = file.macho_symbol_table().iter().find(|symbol| object::bytes_of(*symbol)[4] == n_type).unwrap();
        let at = data.element_offset(&object::bytes_of(symbol)[0]).unwrap();
        edit(&mut data[at..][..16]);
        let changed = release.folder.path().join("changed");
        fs::write(&changed, data).unwrap();
        run(&[&"verify", &release.image, &changed, &"--map", &MAP])
    };
    const FUNCTION_STAB: u8 = 0x24;
    const EXTERNAL: u8 = 0x0f;
    release.shrink(&[&"--outline", &"-o", &output]).expect(0);
    verify_with(FUNCTION_STAB, |_| ()).expect(0);
    assert!(verify_with(FUNCTION_STAB, |entry| entry[8] ^= 4).expect(1).stdout.contains("symbol"));

    release.shrink(&[&"--outline", &"--strip", &"-o", &output]).expect(0);
    assert!(!output.with_extension("macho-opt-debug").exists(), "nothing names the earlier debug object now");
    assert!(parse(&fs::read(&output).unwrap()).symbols().all(|symbol| symbol.is_global() || symbol.is_undefined()));
    verify_with(EXTERNAL, |_| ()).expect(0);
    assert!(verify_with(EXTERNAL, |entry| entry[0] ^= 1).expect(1).stdout.contains("symbol"));
}

#[test]
fn the_image_and_its_dsym_are_replaced_together() {
    let release = Release::new();
    let (old, output) = (uuid(&release.image), release.folder.path().join("small"));
    release.shrink(&[&"--dsym", &release.dsym, &"-o", &output]).expect(0);
    assert!(release.is_untouched());
    assert_eq!(uuid(&output), uuid(&output.with_extension("dSYM").join("Contents/Resources/DWARF/small")));
    assert_eq!(fs::read(output.with_extension("dSYM").join("Contents/Info.plist")).unwrap(), b"plist");

    let blocked = release.folder.path().join("blocked");
    fs::write(blocked.with_extension("dSYM"), "a file, where a folder has to go").unwrap();
    release.shrink(&[&"--dsym", &release.dsym, &"-o", &blocked]).expect(2);
    assert!(!blocked.exists());

    release.shrink(&[&"--dsym", &release.dsym]).expect(0);
    assert!(uuid(&release.image) == uuid(&release.dwarf) && uuid(&release.image) != old);
}

#[test]
fn if_no_page_is_saved_the_input_stays_but_an_output_is_written() {
    let release = Release::new();
    let kept = release.shrink(&[&"--no-fold", &"--dsym", &release.dsym]).expect(0).stdout;
    assert!(kept.contains("No page of 16 KiB is saved.") && release.is_untouched());
    let output = release.folder.path().join("small");
    let report = release.shrink(&[&"--no-fold", &"--no-dsym", &"-o", &output, &"--json"]).expect(0).json();
    assert_eq!(report["pages_saved"], 0);
    assert_eq!(report["file"]["after"], fs::metadata(output).unwrap().len());
}

#[test]
fn the_passes_of_link_need_shrink() {
    assert!(run(&[&"link", &"--outline", &"--", &"true"]).expect(2).stderr.contains("--shrink"));
    run(&[&"link", &"--shrink", &"--outline", &"--", &"true"]).expect(0);
}

#[test]
fn the_debug_map_is_no_saving_and_nothing_is_saved_in_an_input_that_is_kept() {
    let release = Release::new();
    let report = release.shrink(&[&"--no-dsym", &"--dry-run", &"--json"]).expect(0).json();
    let saved = |size: &str| report[size]["before"].as_i64().unwrap() - report[size]["after"].as_i64().unwrap();
    let stabs = parse(&read("shrink/program")).macho_symbol_table().iter().filter(|symbol| symbol.is_stab()).count();
    assert!(stabs > 0 && saved("file") - saved("shipped") >= 16 * stabs as i64);

    let kept = release.shrink(&[&"--exclude", &"100000000-200000000", &"--no-dsym", &"--json"]).expect(0).json();
    assert!(release.is_untouched() && kept["dropped"][0]["pass"] == "shrink");
    assert!(["file", "shipped", "code"].iter().all(|&size| kept[size]["before"] == kept[size]["after"]));
    assert_eq!(kept["saved"], serde_json::json!({ "fold": 0, "delete": 0, "outline": 0 }));
}

#[test]
fn an_excluded_function_is_neither_folded_nor_edited() {
    let release = Release::new();
    let functions = |flags: &[&dyn AsRef<std::ffi::OsStr>]| {
        let report = release.shrink(&[&[&"--dry-run" as &dyn AsRef<_>, &"--json"], flags].concat()).expect(0).json();
        report["functions"].as_array().unwrap().clone()
    };
    let folded = functions(&[]).into_iter().find(|function| !function["folded_into"].is_null()).unwrap();
    let held = functions(&[&"--exclude", &folded["name"].as_str().unwrap()]);
    let held = held.iter().find(|function| function["address"] == folded["address"]).unwrap();
    assert!(held["rigid"] == "excluded" && held["size"]["before"] == held["size"]["after"]);
    assert!(release.shrink(&[&"--exclude", &"absent"]).expect(2).stderr.contains("no function is named absent"));
}
