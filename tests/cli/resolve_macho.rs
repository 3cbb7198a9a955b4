//! `macho-opt resolve` on Mach-O inputs. What the images hold is tested in `resolve::macho::tests`.

use std::fs;
use std::path::Path;

use crate::support::{Run, assert_snapshot, command, finish, testdata};

const PROGRAM: [&str; 4] = ["first.o", "second.o", "libmembers.a", "libSystem.tbd"];

/// Runs in the fixtures' folder, so that messages name the files briefly.
fn resolve(args: &[&str]) -> Run {
    finish(command().current_dir(testdata("resolve-macho")).arg("resolve").args(args))
}

fn link(inputs: &[&str], flags: &[&str], out: &Path) -> Run {
    resolve(&[inputs, flags, &["-o", out.to_str().unwrap()]].concat())
}

#[test]
fn lists_every_kind() {
    for arch in ["arm64", "x86_64"] {
        let listed = resolve(&[&format!("kinds-{arch}-ld64.o"), "libSystem.tbd"]).expect(0);
        assert_snapshot(&format!("resolve-macho-{arch}"), &listed.stdout);
    }
}

#[test]
fn base_and_define_set_the_operands() {
    let listed = resolve(&["far.o", "--base", "0x2000", "--define", "_abs=0x1000", "--json"]).expect(0).json();
    let call = &listed["relocations"][0];
    assert_eq!((call["place"].as_str(), call["referent"].as_str()), (Some("0x2008"), Some("_abs")));
    assert_eq!((call["before"].as_str(), call["after"].as_str()), (Some("00000094"), Some("fefbff97")));
}

#[test]
fn a_listing_shows_an_undefined_symbol_as_such() {
    assert!(resolve(&["far.o"]).expect(0).stdout.contains("_abs (undefined)"));
}

#[test]
fn calls_past_128_mib_go_through_thunks() {
    const GAP: u64 = 130 << 20;
    // Stretches `__gap` over a hole at the end of the file.
    let mut bytes = fs::read(testdata("resolve-macho/far.o")).unwrap();
    let (header, end) = (memchr::memmem::find(&bytes, b"__gap\0").unwrap(), bytes.len() as u64);
    bytes[header + 40..][..8].copy_from_slice(&GAP.to_le_bytes());
    bytes[header + 48..][..4].copy_from_slice(&(end as u32).to_le_bytes());
    let object = tempfile::NamedTempFile::new().unwrap();
    fs::write(&object, bytes).unwrap();
    object.as_file().set_len(end + GAP).unwrap();
    let listed = resolve(&[object.path().to_str().unwrap(), "--json"]).expect(0).json();
    let through: Vec<_> = listed["relocations"].as_array().unwrap().iter().map(|entry| &entry["through"]).collect();
    assert_eq!(through, ["thunk"; 4]);
}

#[test]
fn each_refusal_names_its_cause_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let links: [&[&str]; _] = [
        &["first.o", "second.o", "libSystem.tbd"],
        &["first.o", "far.o"],
        &["first.o", "second.o", "second.o", "libmembers.a", "libSystem.tbd"],
        &["second.o"],
        &["second.o", "--entry", "_weak_twice"],
        &["first.o", "bitcode.o"],
        &["first.o", "frames-x86_64.o"],
        &["first.o", "../sample/obj/ios/words.o"],
        &["first.o", "kinds-arm64-lld"],
        &["first.o", "src/first.c"],
        &["far.o", "--define", "_abs=0x1000"],
        &["far.o", "--base", "0x4000"],
        &["second.o", "libSystem.tbd", "--dylib", "--install-name", "/usr/lib/libSystem.B.dylib"],
        &["kinds-arm64-lld.o", "libSystem.tbd", "--allow-undefined", "_absolute"],
    ];
    let listings: [&[&str]; _] =
        [&["far.o", "--define", "_abs=0x1000"], &["far.o", "--base", "0", "--define", "_abs=0x1002"]];
    let mut transcript = String::new();
    for args in links {
        transcript += &format!("$ resolve {} -o out\n{}", args.join(" "), link(args, &[], &out).expect(2).stderr);
    }
    for args in listings {
        transcript += &format!("$ resolve {}\n{}", args.join(" "), resolve(args).expect(2).stderr);
    }
    assert_snapshot("resolve-macho-refusals", &transcript);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_program_links_against_a_dylib_made_from_an_archive() {
    let folder = tempfile::tempdir().unwrap();
    let (library, program) = (folder.path().join("lib.dylib"), folder.path().join("program"));
    let flags = ["--dylib", "--install-name", "@rpath/members.dylib", "--allow-undefined", "_missing"];
    link(&["libmembers.a"], &flags, &library).expect(0);
    let inputs = ["first.o", "second.o", library.to_str().unwrap(), "libSystem.tbd", "libSystem.tbd"];
    link(&inputs, &["--rpath", "@loader_path", "--rpath", "@loader_path"], &program).expect(0);
    let bytes = fs::read(program).unwrap();
    let image = goblin::mach::MachO::parse(&bytes, 0).unwrap();
    assert_eq!(image.libs, ["self", "@rpath/members.dylib", "/usr/lib/libSystem.B.dylib"]);
    assert_eq!(image.rpaths, ["@loader_path"]);
    let (_, import) = image.symbols().flatten().find(|(name, _)| *name == "_from_member").unwrap();
    assert_eq!((import.is_undefined(), import.n_desc >> 8), (true, 1));
}

#[test]
fn the_image_is_the_same_at_any_thread_count() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let images = ["1", "4"].map(|threads| {
        let mut command = command();
        command.current_dir(testdata("resolve-macho")).env("RAYON_NUM_THREADS", threads);
        finish(command.arg("resolve").args(PROGRAM).arg("-o").arg(&out)).expect(0);
        fs::read(&out).unwrap()
    });
    assert!(images[0] == images[1]);
}
