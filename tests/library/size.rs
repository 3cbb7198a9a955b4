//! `size` through the library: whatever the input, every view adds up to the file.

use std::fs;

use macho_opt::size::{Comparison, Gate, Options, Report, Size, Sizes, Snapshot, View, measure};

use super::map_of;
use crate::support::{read, testdata};

const IMAGES: [&str; 11] = [
    "sample/lld-nohints",
    "sample/chained-ld64",
    "sample/fat",
    "sample/ios",
    "sample/library.dylib",
    "sample/stripped",
    "sample/x86_64",
    "shrink/program",
    "tables/compact",
    "tables/fdes",
    "tables/methods",
];

#[track_caller]
fn assert_adds_up(sizes: &Sizes, length: usize, context: &str) {
    assert_eq!(sizes.total().installed, length as u64, "{context}");
    for view in View::ALL {
        let all = sizes.table(view, usize::MAX);
        assert_eq!(all.rows.iter().map(|row| row.size).sum::<Size>(), sizes.total(), "{view:?} of {context}");
        assert!(all.rows.is_sorted_by(|one, next| one.size.installed >= next.size.installed), "{view:?} of {context}");
        let first = sizes.table(view, 3);
        assert_eq!(first.rows, all.rows[..all.rows.len() - first.folded], "{view:?} of {context}");
    }
}

#[test]
fn rows_add_up_however_an_image_is_damaged() {
    let (mut random, folder) = (fastrand::Rng::with_seed(16), tempfile::tempdir().unwrap());
    let (path, mut measured) = (folder.path().join("damaged"), 0);
    for round in 0..330 {
        let name = IMAGES[round % IMAGES.len()];
        let mut image = read(name);
        // Most of a small image is padding, so the damage goes near bytes that are not zero.
        let used: Vec<_> = (0..image.len()).filter(|&at| image[at] != 0).collect();
        for _ in 0..round / IMAGES.len() {
            let at = (used[random.usize(..used.len())] + random.usize(..3)).min(image.len() - 1);
            image[at] = random.choice([0, 0xff, image[at] ^ 4, image[at] ^ 0x10]).unwrap();
        }
        fs::write(&path, &image).unwrap();
        let sizes = measure(&path, &Options { no_download: round % 4 != 0, ..Options::default() });
        let Ok(sizes) = sizes.inspect_err(|error| assert!(round >= IMAGES.len(), "{name}: {error}")) else { continue };
        assert_adds_up(&sizes, image.len(), &format!("{name} in round {round}"));
        let snapshot = Snapshot::of(&sizes);
        assert_eq!(Snapshot::parse(snapshot.to_text().as_bytes()).unwrap(), snapshot, "{name} in round {round}");
        measured += 1;
    }
    assert!(measured > 50, "only {measured} images could be read");
}

#[test]
fn the_changes_of_each_view_add_up_to_the_growth() {
    let all = IMAGES.map(|name| measure(&testdata(name), &Options::default()).unwrap());
    for [old, new] in all.array_windows() {
        for before in [Snapshot::of(old), Snapshot::complete(old)] {
            let comparison = Comparison::new(new, &before, "old");
            assert_eq!(comparison.growth(), new.total().installed as i64 - old.total().installed as i64);
            assert!(comparison.changes.len() >= 3);
            for rows in comparison.changes.values() {
                assert_eq!(rows.iter().map(|row| row.growth()).sum::<i64>(), comparison.growth());
            }
            Report::new(new.clone(), Some(comparison), &Gate::default()).write_html(&mut std::io::sink()).unwrap();
        }
    }
}

#[test]
fn references_alone_charge_the_sections_as_a_map_does() {
    let symbols = |source| {
        let sizes = measure(&testdata("sample/ld64-nohints"), &Options { source, ..Options::default() }).unwrap();
        // The compiler turned the comparisons with "a", "an", "in", "is", "of" and "to" into instructions.
        assert_eq!(sizes.unexplained(), 17);
        sizes.table(View::Symbol, usize::MAX).rows
    };
    assert_eq!(symbols(None), symbols(Some(map_of("sample/ld64-nohints"))));
}
