//! The tests that put the mutants to the checker: in this process, and through the command.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use super::mutation::{KINDS, Kind, Subject};
use crate::certificate::Certificate;
use crate::preserve::{Preserved, Source};
use crate::read::{Image, Symbols};
use crate::shrink::{Options, SymbolList, shrink};
use crate::tests::support::{read, testdata};
use crate::tests::verify::mutation::hash;
use crate::verify::{self, Evidence};

/// `sample/lld` has its hints applied, so its map has restored instructions.
const IMAGES: [&str; 4] = ["shrink/program", "sample/lld", "sample/ld64-nohints", "sample/chained"];
const MUTANTS: usize = 100;

pub fn shuffled(image: &Image<'_>) -> SymbolList {
    let symbols = Symbols::parse(image).unwrap();
    let labels = symbols.iter().filter_map(|symbol| symbols.label(&symbol));
    let mut names: Vec<_> = labels.filter(|(at, _)| image.sections[0].range().contains(at)).map(|one| one.1).collect();
    fastrand::Rng::with_seed(13).shuffle(&mut names);
    SymbolList::parse(&names.join(&b'\n')).unwrap()
}

#[test]
fn rejects_changes_to_images_and_their_maps() {
    let mut tally = BTreeMap::new();
    for (name, shuffles) in IMAGES.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let (before, source) = (read(name), Source::Map(testdata(&format!("{name}.map"))));
        let image = Image::parse(&before).unwrap();
        let preserved = Preserved::load(&image, &source).unwrap();
        let order = if shuffles { shuffled(&image) } else { SymbolList::default() };
        let options = Options { source: Some(source), order, outline: true, ..Options::default() };
        let shrunk = shrink(&before, &options).unwrap();
        let accepts = |Subject { before, after, certificate }: &Subject| {
            let evidence = Evidence { preserved: Some(&preserved), certificate: Some(certificate) };
            verify::files_with(before, after, evidence).is_ok_and(|report| report.counts().passes(false))
        };
        let subject = Subject { before: before.clone(), after: shrunk.bytes, certificate: shrunk.certificate };
        tally.extend(subject.reject_mutants(&KINDS, MUTANTS, hash((name, shuffles)), accepts));
    }
    // No fixture has equal constants. The real programs of `scripts/check-verify` do.
    let untried: Vec<_> = KINDS.into_iter().filter(|kind| !tally.contains_key(kind)).collect();
    assert_eq!(untried, [Kind::FoldedConstant]);
}

/// `scripts/check-verify` runs this on real programs. A sidecar in RELOCS is passed on, if there is one.
#[test]
#[ignore = "needs the files that MACHO_OPT, BEFORE, AFTER and ADDRESS_MAP name, a number of MUTANTS and a SEED"]
fn the_command_rejects_changes_to_any_shrunk_image() {
    let [command, before, after, map, count, seed] =
        ["MACHO_OPT", "BEFORE", "AFTER", "ADDRESS_MAP", "MUTANTS", "SEED"].map(|name| std::env::var(name).expect(name));
    let [before, after] = [before, after].map(|path| fs::read(path).unwrap());
    let subject = Subject { before, after, certificate: Certificate::read(Path::new(&map)).unwrap() };
    let (true_map, sidecar) = (subject.certificate.to_string(), std::env::var("RELOCS").ok());
    let accepts = |mutant: &Subject| {
        let folder = tempfile::tempdir().unwrap();
        let map = if mutant.certificate == subject.certificate { &true_map } else { &mutant.certificate.to_string() };
        for (name, bytes) in [("before", &mutant.before[..]), ("after", &mutant.after), ("map", map.as_bytes())] {
            fs::write(folder.path().join(name), bytes).unwrap();
        }
        let relocs = sidecar.iter().flat_map(|sidecar| ["--relocs", sidecar]);
        let mut verify = Command::new(&command);
        verify.current_dir(&folder).args(["verify", "before", "after", "--address-map", "map"]).args(relocs);
        let output = verify.output().unwrap();
        assert!(matches!(output.status.code(), Some(0..=2)), "{}", String::from_utf8_lossy(&output.stderr));
        output.status.success()
    };
    // A sidecar would give a changed original away before the checker saw it.
    let kinds: Vec<_> = KINDS.into_iter().filter(|&kind| kind != Kind::FalseFold || sidecar.is_none()).collect();
    let tally = subject.reject_mutants(&kinds, count.parse().unwrap(), hash(seed), accepts);
    tally.iter().for_each(|(kind, count)| println!("rejected {count} {kind:?}"));
}
