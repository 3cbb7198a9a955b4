//! The search for a certificate, when `verify` is given no address map.

use super::seeded::shuffled;
use super::{Case, PROGRAM};
use crate::preserve::{Preserved, Source};
use crate::read::Image;
use crate::shrink::{Options, Preset, SymbolList, shrink};
use crate::tests::support::{read, testdata};
use crate::tests::symbol;
use crate::verify::{self, Evidence, Note};

/// `preserve/lld` has functions that nothing refers to, and `sample/lld` has its hints applied.
#[test]
fn finds_code_that_is_reordered_and_nameless() {
    let inputs = [("preserve/lld", true), (PROGRAM, true), (PROGRAM, false), ("sample/lld", false)];
    for (name, has_map) in inputs {
        let (before, source) = (read(name), has_map.then(|| Source::Map(testdata(&format!("{name}.map")))));
        let image = Image::parse(&before).unwrap();
        let preserved = source.as_ref().map(|source| Preserved::load(&image, source).unwrap());
        for (preset, is_shuffled) in [(Preset::Download, false), (Preset::Disk, false), (Preset::Disk, true)] {
            let order = if is_shuffled { shuffled(&image) } else { SymbolList::default() };
            let options = Options { source: source.clone(), preset, order, strip: true, ..Options::default() };
            let after = shrink(&before, &options).unwrap().bytes;
            let evidence = Evidence { preserved: preserved.as_ref(), certificate: None };
            let report = verify::files_with(&before, &after, evidence).unwrap();
            assert!(report.counts().passes(false), "{name}, {preset:?}, {is_shuffled}: {:?}", report.slices[0].faults);
        }
    }
}

#[test]
fn a_failure_is_unsettled_unless_no_certificate_could_avoid_it() {
    let case = Case::new(PROGRAM);
    let offset = case.image().offset_of(symbol(&case.image(), "_different")).unwrap();
    let is_unsettled = |after: &[u8]| {
        let report = case.report(&case.before, after);
        assert!(report.counts().wrong > 0);
        report.notes.contains(&Note::CodeNotFound)
    };
    assert!(is_unsettled(&case.mutant(offset, &[0xff; 4])));
    let mut badly_signed = case.after.clone();
    badly_signed[offset..][..4].fill(0xff);
    assert!(!is_unsettled(&badly_signed));
}
