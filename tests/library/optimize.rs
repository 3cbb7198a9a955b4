//! `optimize` through the library.

use macho_opt::ErrorKind;
use macho_opt::optimize::{Options, optimize};

use super::map_of;
use crate::support::{SAMPLE_LINKS, read};

fn with_map(name: &str) -> Options {
    Options { source: Some(map_of(name)), ..Options::default() }
}

#[test]
fn only_a_hint_can_vouch() {
    let data = read("rewrites/rewrites");
    let report = |options: &Options| optimize(&data, options).unwrap().report.slices.remove(0);
    let (alone, hinted) = (report(&Options::default()), report(&with_map("rewrites/rewrites")));
    assert_eq!((alone.vouched, hinted.vouched), (0, 1));
    assert_eq!(hinted.removed, alone.removed + 1);
}

#[test]
fn a_second_run_changes_nothing() {
    for name in SAMPLE_LINKS {
        let name = format!("sample/{name}");
        for options in [Options::default(), with_map(&name)] {
            let first = optimize(&read(&name), &options).unwrap().result.to_vec();
            assert!(optimize(&first, &options).unwrap().result.is_unchanged(), "{name}");
        }
    }
}

#[test]
fn stripping_loses_nothing() {
    let removed = |name| optimize(&read(name), &Options::default()).unwrap().report.removed;
    assert_eq!(removed("sample/stripped"), removed("sample/lld-nohints"));
}

#[test]
fn the_result_is_the_same_at_any_thread_count() {
    let data = read("sample/lld-nohints");
    let [one, many] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| optimize(&data, &Options::default()).unwrap().result.to_vec())
    });
    assert!(one == many && one != data);
}

#[test]
fn every_truncation_is_an_error() {
    for name in ["sample/lld-nohints", "sample/fat", "sample/ios"] {
        let data = read(name);
        for len in (0..2048).chain((2048..data.len()).step_by(509)).chain([data.len() - 1]) {
            let error = optimize(&data[..len], &Options::default()).err().unwrap_or_else(|| panic!("{name} at {len}"));
            assert_eq!(error.kind(), ErrorKind::Malformed, "{name} at {len}: {error}");
        }
    }
}
