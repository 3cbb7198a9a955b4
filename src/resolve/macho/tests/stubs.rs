//! Text stubs of each version, and libraries that re-export others.

use super::super::dylib::{Dylib, Export};
use super::super::libraries;
use super::super::target::{Deployment, Target, Version};
use super::*;
use crate::error::Result;
use crate::resolve::Arch;

const TARGET: Target = Target { arch: Arch::Arm64, deployment: Deployment::DEFAULT };

fn load(text: &str) -> Result<Vec<Dylib>> {
    libraries::load(Path::new("/nowhere/lib.tbd"), text.as_bytes(), &TARGET)
}

/// Weak names end in `?`, and thread-local ones in `@`.
fn names(library: &Dylib) -> String {
    let mark = |export: &Export| {
        if export.is_weak {
            "?"
        } else if export.is_thread_local {
            "@"
        } else {
            ""
        }
    };
    let mut names: Vec<_> =
        library.exports.iter().map(|(name, e)| format!("{}{}", name.escape_ascii(), mark(e))).collect();
    names.sort();
    names.join(" ")
}

fn version_4(name: &str, symbols: &str, reexports: &str) -> String {
    format!(
        "--- !tapi-tbd\ntbd-version: 4\ntargets: [ arm64-macos ]\ninstall-name: {name}\n\
         reexported-libraries:\n  - targets: [ arm64-macos ]\n    libraries: [ {reexports} ]\n\
         exports:\n  - targets: [ arm64-macos ]\n    symbols: [ {symbols} ]\n...\n"
    )
}

#[test]
fn version_4_is_read_however_it_was_saved() {
    let text = fs::read_to_string(fixture("libSystem.tbd")).unwrap();
    for variant in
        [text.clone(), text.replace('\n', "\r\n"), format!("\u{feff}{text}"), format!("\n# A note.\n\n{text}")]
    {
        let library = load(&variant).unwrap().remove(0);
        let expected = "__tlv_bootstrap _imported_data _imported_function _imported_thread_local@ _optional \
                        _replaceable? dyld_stub_binder";
        assert_eq!((names(&library).as_str(), library.current_version), (expected, Version(0x1_0a00)));
    }
}

#[test]
fn versions_3_and_5_give_only_the_targets_symbols() {
    let three = "--- !tapi-tbd-v3\narchs: [ x86_64, arm64e ]\nplatform: macosx\ninstall-name: /a\nexports:\n\
                 - archs: [ x86_64 ]\n  symbols: [ _intel ]\n\
                 - archs: [ x86_64, arm64e ]\n  weak-def-symbols: [ _w ]\n  objc-classes: [ C ]\n...\n";
    let five = r#"{"tapi_tbd_version": 5, "main_library": {
        "target_info": [{"target": "x86_64-macos"}, {"target": "arm64-macos"}], "install_names": [{"name": "/a"}],
        "exported_symbols": [{"targets": ["x86_64-macos"], "text": {"global": ["_intel"]}},
                             {"text": {"weak": ["_w"]}, "data": {"objc_class": ["C"]}}]}}"#;
    for text in [three, five] {
        assert_eq!(names(&load(text).unwrap()[0]), "_OBJC_CLASS_$_C _OBJC_METACLASS_$_C _w?");
    }
}

#[test]
fn a_stub_for_another_target_or_with_aliases_is_refused() {
    let error = |text: &str| load(text).unwrap_err().to_string();
    assert_eq!(error(&version_4("/a", "_f", "").replace("macos", "ios")), "the stub does not cover arm64-macos");
    assert!(error("--- !tapi-tbd\na: &x [ 1 ]\nb: *x\n").contains("an alias"));
    assert!(error(&format!("--- !tapi-tbd\na: {}", "[".repeat(100))).contains("too deep"));
}

#[test]
fn directives_describe_the_oldest_system() {
    let symbols = "_kept, _new, _moved, $ld$hide$os11.0$_new, $ld$hide$os10.4$_kept, $ld$add$os11.0$_old, \
                   $ld$previous$/former$$1$10.0$12.0$_moved$, $ld$previous$/never$$1$12.0$13.0$$";
    let libraries = load(&version_4("/a", symbols, "")).unwrap();
    let found: Vec<_> = libraries.iter().map(|library| (&*library.install_name, names(library))).collect();
    assert_eq!(found, [(&b"/a"[..], "_kept _old".into()), (b"/former", "_moved".into())]);
}

#[test]
fn reexports_are_found_in_the_sdk_and_may_form_a_cycle() {
    let sdk = tempfile::tempdir().unwrap();
    fs::create_dir_all(sdk.path().join("usr/lib/inner")).unwrap();
    let inner = version_4("/usr/lib/inner/b.dylib", "_inner", "/usr/lib/a.dylib, /usr/lib/gone.dylib");
    fs::write(sdk.path().join("usr/lib/inner/b.tbd"), inner).unwrap();
    let outer = version_4("/usr/lib/a.dylib", "_outer", "/usr/lib/inner/b.dylib");
    let library = libraries::load(&sdk.path().join("usr/lib/a.tbd"), outer.as_bytes(), &TARGET).unwrap().remove(0);
    assert_eq!(names(&library), "_inner _outer");
    assert_eq!(library.reexports, [Box::from(*b"/usr/lib/gone.dylib")]);
}
