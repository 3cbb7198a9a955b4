//! Files are replaced whole, together, or not at all.

use std::fs;

use tempfile::tempdir;

use crate::read::input::Input;
use crate::write::{Like, Staged, commit_all};

#[test]
fn an_input_that_changed_is_not_overwritten() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("file");
    fs::write(&path, b"old").unwrap();
    let input = Input::open(&path).unwrap();
    let staged = Staged::bytes(&path, Like::Input(&input), b"ours").unwrap();
    fs::write(&path, b"theirs").unwrap();
    assert!(staged.commit().unwrap_err().to_string().contains("changed while"));
    assert_eq!(fs::read(&path).unwrap(), b"theirs");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_failed_commit_takes_back_the_outputs_before_it() {
    let folder = tempdir().unwrap();
    let paths = ["old", "new", "blocked"].map(|name| folder.path().join(name));
    fs::write(&paths[0], b"old").unwrap();
    let outputs = paths.iter().map(|path| Staged::bytes(path, Like::Data, b"new").unwrap()).collect();
    fs::create_dir(&paths[2]).unwrap();
    commit_all(outputs).unwrap_err();
    assert_eq!(fs::read(&paths[0]).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}
