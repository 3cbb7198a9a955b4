//! `shrink` through the library.

use macho_opt::ErrorKind;
use macho_opt::preserve::Source;
use macho_opt::shrink::{HotList, Options, Reason, shrink};

use super::map_of;
use crate::support::{read, testdata};

fn with_map(name: &str) -> Options {
    Options { source: Some(map_of(name)), ..Options::default() }
}

#[test]
fn a_sidecar_of_version_1_still_gives_all_but_the_savings_in_data() {
    let (sidecar, image) = ("shrink/program.v1.relocs", read("shrink/program"));
    assert_eq!(read(sidecar)[12..16], 1_u32.to_le_bytes());
    let options = Options { source: Some(Source::Sidecar(testdata(sidecar))), ..Options::default() };
    let (old, new) = (shrink(&image, &options).unwrap(), shrink(&image, &with_map("shrink/program")).unwrap());
    assert!(old.bytes.len() < image.len() && old.report.folded > 0);
    assert_eq!((old.report.folded, old.report.jump_tables), (new.report.folded, new.report.jump_tables));
    assert_eq!(old.report.folded_constants, 0);
}

#[test]
fn hot_functions_are_not_outlined() {
    let outlined = |hot: &[u8]| -> macho_opt::Result<_> {
        let hot = HotList::parse(hot).unwrap();
        let options = Options { hot, outline: true, compact_unwind: true, ..with_map("shrink/program") };
        let shrunk = shrink(&read("shrink/program"), &options)?;
        let function = |name| shrunk.report.functions.iter().find(|function| function.name.as_deref() == Some(name));
        let changed = |name| function(name).is_some_and(|function| function.saved.outline > 0);
        Ok(["_release_hot", "_release_cold", "_taken_a"].map(changed))
    };
    assert!(matches!(outlined(b"").unwrap(), [_, true, true]));
    assert_eq!(outlined(b"_release_hot\r\nrelease_cold\r\n_missing").unwrap(), [false, false, true]);
    assert!(matches!(outlined(b"_called_c").unwrap(), [_, true, false]), "a folded name stands for its survivor");
    assert_eq!(outlined(b"_missing").unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn without_the_objects_data_in_code_is_held_and_an_unknown_table_is_refused() {
    let shrunk = shrink(&read("sample/hazards/text-data-marked"), &Options::default()).unwrap();
    assert!(shrunk.report.rigid.contains_key(&Reason::DataInCode));
    let error = shrink(&read("sample/hazards/shrink-jump-table-word"), &Options::default()).err().unwrap();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("goes to a sum"), "{error}");
}

#[test]
fn code_that_hashes_itself_is_refused_even_if_it_is_rigid() {
    let name = "sample/hazards/text-self-checksum";
    assert!(shrink(&read(name), &with_map(name)).err().unwrap().to_string().contains("may hash its own code"));
}
