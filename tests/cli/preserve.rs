//! `macho-opt preserve`.

use std::fs;

use crate::support::{read, run};

#[test]
fn nothing_is_written_on_failure() {
    let folder = tempfile::tempdir().unwrap();
    let [image, map, sidecar] = ["lld", "lld.map", "sidecar"].map(|name| folder.path().join(name));
    fs::create_dir(folder.path().join("obj")).unwrap();
    for name in ["lld", "lld.map", "obj/main.o", "obj/relative.o", "obj/libparts.a"] {
        fs::write(folder.path().join(name), read(&format!("preserve/{name}"))).unwrap();
    }
    run(&[&"preserve", &image, &"--map", &map, &"-o", &image]).expect(2);
    assert_eq!(fs::read(&image).unwrap(), read("preserve/lld"));
    fs::remove_file(folder.path().join("obj/libparts.a")).unwrap();
    let failed = run(&[&"preserve", &image, &"--map", &map, &"-o", &sidecar]).expect(2);
    assert!(failed.stderr.contains("libparts.a(part.o)") && !sidecar.exists(), "{}", failed.stderr);
}
