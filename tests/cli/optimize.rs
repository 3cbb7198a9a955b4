//! `macho-opt optimize` on one image.

use std::fs;
use std::path::Path;

use crate::support::{code_ranges, read, run};

#[test]
fn damage_to_a_signed_image_is_never_signed_over() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("damaged");
    let mut data = read("sample/lld-nohints");
    let text = code_ranges(&data)[0].start;
    data[text] ^= 1;
    fs::write(&path, &data).unwrap();
    let message = run(&[&"optimize", &path]).expect(2).stderr;
    assert!(message.contains("damaged"), "{message}");
    assert!(fs::read(&path).unwrap() == data);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn an_object_is_refused() {
    let message = run(&[&"optimize", &Path::new("testdata/rewrites/rewrites.o"), &"--dry-run"]).expect(2).stderr;
    assert!(message.contains("rewrites.o") && message.contains("not a linked executable"), "{message}");
}
