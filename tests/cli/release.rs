//! `optimize` on files, folders, bundles and archives; `link`; completions and the manual.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{Cursor, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use base64::Engine;
use sha2::Digest;
use tempfile::{TempDir, tempdir};
use zip::write::SimpleFileOptions;
use zip::{DateTime, ZipArchive, ZipWriter};

use crate::support::{command, finish, run, testdata};

pub fn sample(name: &str) -> Vec<u8> {
    fs::read(testdata("sample").join(name)).unwrap()
}

/// An image, and what `optimize` makes of it alone.
pub fn image_and_result() -> (Vec<u8>, Vec<u8>) {
    let image = sample("lld-nohints");
    let result = macho_opt::optimize::optimize(&image, &Default::default()).unwrap().result.to_vec();
    assert!(result != image);
    (image, result)
}

pub fn put(folder: &TempDir, name: &str, contents: &[u8]) -> PathBuf {
    let path = folder.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

#[track_caller]
pub fn assert_holds(path: &Path, contents: &[u8]) {
    assert!(fs::read(path).unwrap() == contents, "{} holds other bytes", path.display());
}

#[track_caller]
pub fn assert_refused(args: &[&dyn AsRef<OsStr>], cause: &str) {
    let stderr = run(args).expect(2).stderr;
    assert!(stderr.contains(cause), "{stderr}");
}

#[test]
fn replacing_follows_a_symlink_and_keeps_mode_and_attributes() {
    let (folder, (image, result)) = (tempdir().unwrap(), image_and_result());
    let (path, link) = (put(&folder, "tool", &image), folder.path().join("link"));
    let has_attribute = xattr::set(&path, "user.note", b"kept").is_ok();
    fs::set_permissions(&path, Permissions::from_mode(0o551)).unwrap();
    symlink("tool", &link).unwrap();
    let old_inode = path.metadata().unwrap().ino();

    run(&[&"optimize", &link, &"--dry-run"]).expect(0);
    assert_holds(&path, &image);
    run(&[&"optimize", &link]).expect(0);
    assert_holds(&path, &result);
    let new = path.metadata().unwrap();
    assert!(link.is_symlink() && new.ino() != old_inode && new.mode() & 0o7777 == 0o551);
    assert_eq!(xattr::get(&path, "user.note").ok().flatten(), has_attribute.then(|| b"kept".to_vec()));

    assert!(run(&[&"optimize", &link]).expect(0).stdout.ends_with("nothing to gain\n"));
    assert_eq!(path.metadata().unwrap().ino(), new.ino());
    run(&[&"optimize", &path, &"-o", &folder.path().join("copy")]).expect(0);
    assert_holds(&folder.path().join("copy"), &result);
}

#[test]
fn what_is_no_regular_file_or_is_too_large_is_refused() {
    let folder = tempdir().unwrap();
    let (huge, pipe) = (folder.path().join("huge"), folder.path().join("pipe"));
    fs::File::create(&huge).unwrap().set_len((8 << 30) + 1).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    assert_refused(&[&"optimize", &huge], "over the limit of 8 GiB");
    assert_refused(&[&"optimize", &pipe], "not a regular file");
    assert_refused(&[&"optimize", &testdata("sample/lld-nohints"), &"-o", &pipe], "not a regular file");
    assert_refused(&[&"optimize", &folder.path(), &"-o", &huge], "exactly one input");
}

#[test]
fn one_bad_file_in_a_folder_does_not_stop_the_rest() {
    let (folder, (image, result)) = (tempdir().unwrap(), image_and_result());
    let mut damaged = image.clone();
    damaged[5000] ^= 1;
    let good = put(&folder, "dist/Open.app/Contents/MacOS/Open", &image);
    let (bad, outside) = (put(&folder, "dist/damaged", &damaged), put(&folder, "outside", &image));
    for name in ["obj/main.o", "obj/libchecksum.a", "x86_64", "expected-output"] {
        put(&folder, &format!("dist/{name}"), &sample(name));
    }
    symlink(&outside, folder.path().join("dist/link")).unwrap();

    let report = run(&[&"optimize", &folder.path().join("dist"), &good, &"--json"]).expect(2).json();
    assert_eq!((&report["changed"], &report["failed"]), (&1.into(), &1.into()));
    assert_eq!(report["files"].as_array().unwrap().len(), 2);
    assert!(report["files"][1]["error"].as_str().unwrap().contains("does not match the code signature"));
    assert_holds(&good, &result);
    assert_holds(&bad, &damaged);
    assert_holds(&outside, &image);
}

#[test]
fn a_seal_is_never_broken() {
    let image = sample("lld-nohints");
    for (bundle, sealed, binary) in [
        ("Mac.app", "Mac.app/Contents", "Mac.app/Contents/Frameworks/libx.dylib"),
        ("Phone.app", "Phone.app", "Phone.app/Phone"),
        ("Kit.framework", "Kit.framework/Versions/A", "Kit.framework/Versions/A/Kit"),
    ] {
        let folder = tempdir().unwrap();
        put(&folder, &format!("{sealed}/_CodeSignature/CodeResources"), b"");
        let (binary, link) = (put(&folder, binary, &image), folder.path().join("link"));
        symlink(&binary, &link).unwrap();
        for path in [folder.path(), &folder.path().join(bundle), binary.parent().unwrap(), &binary, &link] {
            assert_refused(&[&"optimize", &path, &"--resign"], "run this step before signing");
        }
        assert_refused(&[&"optimize", &testdata("sample/lld-nohints"), &"-o", &binary.with_extension("new")], bundle);
        assert_holds(&binary, &image);
    }
}

pub fn zip_of(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (index, (name, contents)) in members.iter().enumerate() {
        let time = DateTime::from_date_and_time(2020, 1, 1 + index as u8, 3, 4, 6).unwrap();
        let options = SimpleFileOptions::default().unix_permissions(0o750 + index as u32).last_modified_time(time);
        writer.start_file(name, options.with_extended_timestamp(Some(1_577_847_847), None, None).unwrap()).unwrap();
        writer.write_all(contents).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

/// Each member's name, mode, times and contents, in order.
pub fn unpacked(archive: &[u8]) -> Vec<(String, Vec<u8>)> {
    let mut archive = ZipArchive::new(Cursor::new(archive)).unwrap();
    let unpack = |index| {
        let (mut member, mut contents) = (archive.by_index(index).unwrap(), Vec::new());
        member.read_to_end(&mut contents).unwrap();
        (format!("{:?}", (member.name(), member.unix_mode(), member.last_modified(), member.extra_data())), contents)
    };
    (0..3).map(unpack).collect()
}

/// A wheel whose RECORD lists `listed`, under a name that needs quoting, with CRLF line ends.
pub fn wheel(image: &[u8], listed: &[u8]) -> Vec<u8> {
    let hash = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(sha2::Sha256::digest(listed));
    let record = format!("\"p/a,b.so\",sha256={hash},{}\r\n\r\np-1.dist-info/RECORD,,\r\n", listed.len());
    zip_of(&[("p/z.py", b"pass\n"), ("p-1.dist-info/RECORD", record.as_bytes()), ("p/a,b.so", image)])
}

#[test]
fn a_wheel_changes_only_in_its_images_and_their_hashes() {
    let (folder, (image, result)) = (tempdir().unwrap(), image_and_result());
    let path = put(&folder, "p.whl", &wheel(&image, &image));
    assert_eq!(run(&[&"optimize", &path, &"--json"]).expect(0).json()["files"][0]["member"], "p/a,b.so");
    assert!(unpacked(&fs::read(&path).unwrap()) == unpacked(&wheel(&result, &result)));
}

#[test]
fn an_ipa_is_optimised_around_a_sealed_framework() {
    let (folder, (image, result)) = (tempdir().unwrap(), image_and_result());
    let ipa = |main: &[u8]| {
        let seal = "Payload/A.app/K.framework/_CodeSignature/CodeResources";
        zip_of(&[("Payload/A.app/A", main), ("Payload/A.app/K.framework/K", &image), (seal, b"")])
    };
    let path = put(&folder, "a.ipa", &ipa(&image));
    assert_refused(&[&"optimize", &path], "K.framework: is a sealed bundle");
    assert!(unpacked(&fs::read(&path).unwrap()) == unpacked(&ipa(&result)));
}

#[test]
fn a_faulty_or_signed_archive_is_left_as_it_is() {
    let (folder, image) = (tempdir().unwrap(), sample("lld-nohints"));
    let mut oversized = wheel(&image, &image);
    let last_entry = memchr::memmem::rfind(&oversized, b"PK\x01\x02").unwrap();
    oversized[last_entry + 24..][..4].copy_from_slice(&(3_u32 << 30).to_le_bytes());
    let sealed = [("Payload/A.app/_CodeSignature/CodeResources", &b""[..]), ("SwiftSupport/x.dylib", &image)];
    for (name, archive, cause) in [
        ("stale.whl", wheel(&image, b"other"), "does not match its hash in RECORD"),
        ("cut.whl", wheel(&image, &image)[..1000].to_vec(), "cut.whl"),
        ("oversized.whl", oversized, "over the limit of 2 GiB"),
        ("bare.whl", zip_of(&[("x.so", &image)]), "exactly one NAME.dist-info/RECORD"),
        ("signed.whl", zip_of(&[("p-1.dist-info/RECORD.jws", b"")]), "signs the wheel"),
        ("outside.ipa", zip_of(&[("Payload/../../x", &image)]), "points outside"),
        ("sealed.ipa", zip_of(&sealed), "Payload/A.app: is a sealed bundle"),
    ] {
        let path = put(&folder, name, &archive);
        assert_refused(&[&"optimize", &path], cause);
        assert_holds(&path, &archive);
    }
}

/// Stands in for a linker: copies the sample to `-o`, and `map` to `-map`.
fn fake_linker(folder: &TempDir, map: &str) -> String {
    let script = format!(
        "while [ $# != 0 ]; do case $1 in\n\
         -o) cp testdata/sample/lld-nohints \"$2\";; -map) cp testdata/sample/{map} \"$2\";;\n\
         esac; shift; done; echo said"
    );
    format!("sh {}", put(folder, "linker", script.as_bytes()).display())
}

#[test]
fn link_optimises_from_a_map_that_it_asks_for_or_else_without() {
    for (map, warns) in [("lld-nohints.map", false), ("expected-output", true)] {
        let folder = tempdir().unwrap();
        let (linker, output) = (fake_linker(&folder, map), folder.path().join("out"));
        let mut link = command();
        link.args(["link", "--json", "--"]).args(linker.split(' '));
        let outcome = finish(link.args(["-arch", "arm64", "-platform_version", "-o"]).arg(&output)).expect(0);
        assert!(outcome.json()["removed"].as_u64().unwrap() > 0);
        assert_eq!(outcome.stderr.contains("could not use the link map"), warns, "{}", outcome.stderr);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }
}

#[test]
fn a_linkers_arguments_alone_mean_link() {
    let folder = tempdir().unwrap();
    let output = folder.path().join("out");
    let mut link = command();
    link.env("MACHO_OPT_LINKER", fake_linker(&folder, "")).args(["main.o", "-o"]).arg(&output);
    assert_eq!(finish(&mut link).expect(0).stdout, "said\n");
    assert_holds(&output, &image_and_result().1);
    assert_refused(&[&"optimise", &"main.o", &"-o", &output], "unrecognized subcommand");
}

#[test]
fn link_passes_on_the_status_and_leaves_an_old_output_alone() {
    let (folder, image) = (tempdir().unwrap(), sample("lld-nohints"));
    let old = put(&folder, "out", &image);
    for (script, status) in [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", 137)] {
        let script = format!("echo why >&2; {script}");
        assert_eq!(run(&[&"link", &"--", &"sh", &"-c", &script, &"-o", &old]).expect(status).stderr, "why\n");
        assert_holds(&old, &image);
    }
    assert_refused(&[&"link", &"--", &folder.path().join("missing")], "cannot run");
}

#[test]
fn completions_and_the_manual_know_the_options() {
    assert!(run(&[&"completions", &"zsh"]).expect(0).stdout.contains("--hints-only"));
    assert!(run(&[&"manual"]).expect(0).stdout.contains(r"\-\-hints\-only"));
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    for args in [&["manual"][..], &["completions", "bash"], &["optimize", "--dry-run", "testdata/sample/lld-nohints"]] {
        let (_, writer) = std::io::pipe().unwrap();
        assert_eq!(finish(command().args(args).stdout(writer)).expect(0).stderr, "");
    }
}

#[test]
fn colour_follows_the_environment() {
    let has_colour = |variables: &[&str]| {
        let mut optimize = command();
        optimize.args(["optimize", "--dry-run", "testdata/sample/lld-nohints"]).env_clear();
        finish(optimize.envs(variables.iter().map(|name| (name, "1")))).expect(0).stdout.contains('\x1b')
    };
    assert!(!has_colour(&[]) && has_colour(&["CLICOLOR_FORCE"]) && !has_colour(&["CLICOLOR_FORCE", "NO_COLOR"]));
}

#[test]
fn link_says_why_it_did_not_shrink() {
    let folder = tempdir().unwrap();
    let link = |linker: &str| {
        let mut link = command();
        link.env("MACHO_OPT_LINKER", linker).env("MACHO_OPT_FLAGS", "--json --no-dsym");
        let words = ["-Wl,--macho-opt-shrink", "-platform_version", "main.o", "-o"];
        finish(link.args(words).arg(folder.path().join("out")))
    };
    let kept = link(&fake_linker(&folder, "lld-nohints.map")).expect(0);
    assert!(kept.json()["dropped"][0]["pass"] == "shrink" && kept.json()["removed"].as_u64() > Some(0));
    assert!(kept.stderr.contains("did not apply --shrink: no page"), "{}", kept.stderr);

    for (on_map, cause) in [("true", "the linker wrote none"), ("exit 1", "fails when it is asked")] {
        let script = format!("cp testdata/sample/lld-nohints \"$4\"; [ $# = 4 ] || {on_map}");
        let stderr = link(&format!("sh {}", put(&folder, "mapless", script.as_bytes()).display())).expect(2).stderr;
        assert!(stderr.contains(cause) && stderr.contains("--image-only"), "{stderr}");
    }
}
