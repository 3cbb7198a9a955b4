//! Folding of constants, on `testdata/shrink/constants.c`.

use super::symbol;
use crate::Addr;
use crate::preserve::{Source, preserve};
use crate::read::Image;
use crate::read::runtime::Fixups;
use crate::shrink::{Options, Shrunk, shrink};
use crate::tests::support::{read, testdata};

fn with_map() -> Options {
    Options { source: Some(Source::Map(testdata("shrink/constants.map"))), ..Options::default() }
}

fn shrunk(options: &Options) -> Shrunk {
    shrink(&read("shrink/constants"), options).unwrap()
}

/// What an array of pointers holds.
fn pointers<const N: usize>(shrunk: &Shrunk, name: &str) -> [Addr; N] {
    let image = Image::parse(&shrunk.bytes).unwrap();
    let (fixups, start) = (Fixups::parse(&image).unwrap(), symbol(&image, name));
    std::array::from_fn(|index| fixups.rebase_at(start + 8 * index as u64).unwrap().target)
}

#[test]
fn a_string_becomes_the_tail_of_another() {
    let shrunk = shrunk(&with_map());
    let [whole, tail, message, message_tail] = pointers(&shrunk, "_strings");
    assert_eq!([tail - whole, message_tail - message], [7, 4]);
    let image = Image::parse(&shrunk.bytes).unwrap();
    assert_eq!(image.section("__TEXT", "__cstring").unwrap().data, b"first\0cannot open\0");
    assert!(image.bytes_from(message).unwrap().starts_with(b"four, three, two, one, none\0"));
    assert_eq!(shrunk.report.folded_constants, 2);
}

#[test]
fn named_constants_keep_their_own_addresses() {
    let [first, second] = pointers(&shrunk(&with_map()), "_named");
    assert_eq!(second - first, 16);
}

#[test]
fn a_biased_pointer_follows_its_folded_string() {
    let shrunk = shrunk(&with_map());
    let ([_, string], [end, before]) = (pointers(&shrunk, "_strings"), pointers(&shrunk, "_biased"));
    assert_eq!([end - string, before - string], [5, -300]);
}

#[test]
fn either_option_keeps_constants_apart() {
    for options in [Options { no_fold: true, ..with_map() }, Options { no_fold_constants: true, ..with_map() }] {
        let shrunk = shrunk(&options);
        let [whole, tail] = pointers(&shrunk, "_strings");
        assert_eq!((tail - whole, shrunk.report.folded_constants), (12, 0));
    }
}

#[test]
fn a_sidecar_folds_what_the_map_does() {
    let folder = tempfile::tempdir().unwrap();
    let sidecar = folder.path().join("constants.relocs");
    preserve(&testdata("shrink/constants"), &testdata("shrink/constants.map"), &sidecar).unwrap();
    let from_sidecar = shrunk(&Options { source: Some(Source::Sidecar(sidecar)), ..Options::default() });
    assert!(from_sidecar.bytes == shrunk(&with_map()).bytes);
}
