//! `macho-opt verify`.

use std::fs;

use tempfile::TempDir;

use crate::support::{assert_snapshot, command, finish, run, testdata};

#[test]
fn accepts_both_linkers_hint_passes() {
    for linker in ["lld", "ld64"] {
        let (before, after) = (testdata(&format!("sample/{linker}-nohints")), testdata(&format!("sample/{linker}")));
        let report = run(&[&"verify", &before, &after, &"--json"]).expect(0).json();
        assert!(report["passed"] == true && report["wrong"] == 0 && report["proved"].as_u64() > Some(10), "{report}");
    }
}

#[test]
fn rejects_each_hazard_that_a_linker_breaks() {
    let names = fs::read_dir(testdata("sample/hazards")).unwrap().map(|entry| entry.unwrap().path());
    let broken: Vec<_> = names.filter_map(|path| Some(path.to_str()?.strip_suffix("-hinted")?.to_owned())).collect();
    assert!(broken.len() >= 5);
    for case in broken {
        let report = run(&[&"verify", &"--strict", &case, &format!("{case}-hinted"), &"--json"]).expect(1).json();
        assert_eq!(report["slices"][0]["faults"], serde_json::json!([]), "{case}");
    }
}

#[test]
fn lists_problems_with_symbols_and_disassembly() {
    let verify = |case: &str, flags: &[&str], status| {
        let case = format!("testdata/sample/hazards/{case}");
        let mut command = command();
        finish(command.args(["verify", &case, &format!("{case}-hinted")]).args(flags)).expect(status).stdout
    };
    let transcript = [
        verify("hint-page-reg-used-later", &[], 1),
        verify("flow-jump-table-into-pair", &[], 0),
        verify("flow-jump-table-into-pair", &["--strict"], 1),
        verify("flow-jump-table-into-pair", &["--json"], 0),
    ];
    assert_snapshot("verify", &transcript.join("\n"));
}

#[test]
fn bad_input_is_an_error_that_names_the_file() {
    let (image, text) = (testdata("sample/lld"), testdata("sample/expected-output"));
    for (before, after) in [(&image, &text), (&text, &image)] {
        let stderr = run(&[&"verify", before, after]).expect(2).stderr;
        assert!(stderr.contains("expected-output: not a Mach-O file"), "{stderr}");
    }
}

#[test]
fn accepts_shrunk_images_and_says_what_it_assumes() {
    let (folder, image) = (TempDir::new().unwrap(), "testdata/sample/lld-nohints");
    let (out, sidecar, map) = (folder.path().join("out"), folder.path().join("sidecar"), format!("{image}.map"));
    run(&[&"shrink", &image, &"--map", &map, &"--outline", &"--no-dsym", &"-o", &out]).expect(0);
    run(&[&"preserve", &image, &"--map", &map, &"-o", &sidecar]).expect(0);
    let by_map = run(&[&"verify", &image, &out, &"--map", &map, &"--json"]).expect(0).json();
    assert_eq!(by_map, run(&[&"verify", &image, &out, &"--relocs", &sidecar, &"--json"]).expect(0).json());
    assert!(by_map["proved"].as_u64() > Some(0) && by_map["slices"][0]["notes"][0] == "shrunk");

    let alone = run(&[&"verify", &image, &out, &"--json"]).expect(0).json();
    assert_eq!(alone["assumed"].as_u64(), by_map["assumed"].as_u64().map(|count| count + 1));
    assert!(run(&[&"verify", &image, &out, &"--strict"]).expect(1).stdout.contains("every pointer to code"));
    run(&[&"verify", &image, &out, &"--map", &"testdata/shrink/program.map"]).expect(2);
}

/// Without the map, the program's relative pointer cannot be followed.
#[test]
fn a_failed_search_does_not_call_the_image_wrong() {
    let (folder, image) = (TempDir::new().unwrap(), "testdata/shrink/program");
    let (out, moves, map) = (folder.path().join("out"), folder.path().join("moves"), format!("{image}.map"));
    run(&[&"shrink", &image, &"--map", &map, &"--no-dsym", &"--address-map", &moves, &"-o", &out]).expect(0);
    let stdout = run(&[&"verify", &image, &out]).expect(1).stdout;
    assert!(stdout.starts_with("unsettled: ") && stdout.contains("--address-map") && !stdout.contains("wrong"));
    run(&[&"verify", &image, &out, &"--address-map", &moves, &"--map", &map]).expect(0);
}
