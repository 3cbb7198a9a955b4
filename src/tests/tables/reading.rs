use std::collections::BTreeSet;

use fastrand::Rng;

use super::{damaged, function_named, load};
use crate::read::runtime::*;
use crate::read::{Image, function_starts};
use crate::{Addr, ErrorKind};

/// The rows of one of the tables that `llvm-objdump` printed for `compact`, split into words.
fn objdump_rows(title: &str) -> Vec<Vec<String>> {
    let dump = String::from_utf8(load("tables/compact.objdump")).unwrap();
    let table = dump.split("\n\n").find_map(|part| part.strip_prefix(title)).unwrap();
    let rows = table.lines().filter(|line| line.contains("0x"));
    rows.map(|line| line.split_whitespace().map(str::to_owned).collect()).collect()
}

fn address(word: &str) -> Addr {
    Addr(u64::from_str_radix(&word[2..], 16).unwrap())
}

fn text(name: &[u8]) -> String {
    name.escape_ascii().to_string()
}

#[test]
fn fixups_and_exports_are_those_that_llvm_objdump_lists() {
    let data = load("tables/compact");
    let image = Image::parse(&data).unwrap();
    let fixups = Fixups::parse(&image).unwrap();
    let places: Vec<_> = objdump_rows("Rebase table").iter().map(|row| address(&row[2])).collect();
    assert_eq!(fixups.rebases.iter().map(|rebase| rebase.place).collect::<Vec<_>>(), places);

    let mut expected = BTreeSet::new();
    for (title, kind) in [("Bind", BindKind::Eager), ("Lazy bind", BindKind::Lazy), ("Weak bind", BindKind::Weak)] {
        for row in objdump_rows(title) {
            let addend = if kind == BindKind::Lazy { 0 } else { row[4].parse().unwrap() };
            expected.insert((address(&row[2]), kind, addend, row[row.len() - 1].clone()));
        }
    }
    let binds = fixups.binds.iter().map(|bind| (bind.place, bind.kind, bind.addend, text(bind.import.name)));
    assert_eq!(binds.collect::<BTreeSet<_>>(), expected);

    let listed = objdump_rows("Exports trie").into_iter().map(|row| (row[1].clone(), address(&row[0]), row.len() == 3));
    let found = exports(&image).unwrap().into_iter().map(|export| {
        (text(&export.name), export.addresses().next().unwrap(), export.flags == Export::WEAK_DEFINITION)
    });
    assert_eq!(found.collect::<BTreeSet<_>>(), listed.collect());
}

#[test]
fn a_slot_that_another_image_may_take_over_is_not_fixed() {
    let data = load("tables/compact");
    let image = Image::parse(&data).unwrap();
    let fixups = Fixups::parse(&image).unwrap();
    let weak = fixups.binds.iter().find(|bind| bind.kind == BindKind::Weak).unwrap();
    assert_eq!(fixups.rebase_at(weak.place).unwrap().target, function_named(&image, "__Z5riskyi").start);
    assert_eq!(fixups.fixed_rebase_at(weak.place), None);
    assert!(fixups.fixed_rebase_at(fixups.rebases[0].place).is_some());
}

#[test]
fn chains_and_opcodes_name_the_same_imports_and_constants() {
    let read = |name| {
        let data = load(name);
        let image = Image::parse(&data).unwrap();
        let fixups = Fixups::parse(&image).unwrap();
        let imports = fixups.binds.iter().map(|bind| (text(bind.import.name), bind.addend));
        let constants = image.section("__TEXT", "__const").unwrap().range();
        let to_constants = fixups.rebases.iter().filter(|rebase| constants.contains(&rebase.target));
        let offsets: Vec<_> = to_constants.map(|rebase| (rebase.target - constants.start, rebase.tag)).collect();
        assert!(!offsets.is_empty());
        (imports.filter(|(name, _)| name != "dyld_stub_binder").collect::<BTreeSet<_>>(), offsets)
    };
    assert_eq!(read("sample/chained"), read("sample/lld-nohints"));
    assert_eq!(read("sample/chained-ld64"), read("sample/ld64-nohints"));
}

#[test]
fn an_unknown_pointer_format_is_refused() {
    let mut data = load("sample/chained");
    let table = Image::parse(&data).unwrap().linkedit_data(goblin::mach::load_command::LC_DYLD_CHAINED_FIXUPS).unwrap();
    let page_size_and_format = table.windows(4).position(|bytes| bytes == [0, 0x40, 2, 0]).unwrap();
    let format = table.as_ptr().addr() - data.as_ptr().addr() + page_size_and_format + 2;
    data[format] = 1; // arm64e
    let error = Fixups::parse(&Image::parse(&data).unwrap()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert_eq!(error.to_string(), "chained fixups: pointer format 1 is not supported");
}

#[test]
fn main_is_the_entry_point() {
    let data = load("tables/compact");
    let image = Image::parse(&data).unwrap();
    let [entry] = entry_points(&image).unwrap()[..] else { panic!("not one entry point") };
    assert_eq!((entry.addr, entry.field), (function_named(&image, "_main").start, EntryField::Offset64));
    assert_eq!(data[entry.offset..][..8], (entry.addr - image.base()).to_le_bytes());
}

#[test]
fn landing_pads_are_the_same_from_entries_and_from_fdes() {
    let offsets_in_first = |name| {
        let data = load(name);
        let image = Image::parse(&data).unwrap();
        let (first, found) = (function_named(&image, "_first"), landing_pads(&image).unwrap());
        assert_eq!(found.unknown, []);
        found.pads.iter().filter(|pad| first.contains(pad)).map(|&pad| pad - first.start).collect::<Vec<_>>()
    };
    assert_eq!(offsets_in_first("tables/compact"), [20]);
    assert_eq!(offsets_in_first("tables/fdes"), [20]);
}

#[test]
fn a_function_whose_lsda_is_not_understood_is_named() {
    let mut data = load("tables/compact");
    let image = Image::parse(&data).unwrap();
    let first = function_named(&image, "_first");
    let lsda = UnwindInfo::parse(&image).unwrap().entry_at(first.start).unwrap().lsda.unwrap();
    let offset = image.offset_of(lsda).unwrap();
    data[offset] = 0; // landing pads count from an address of their own
    assert_eq!(landing_pads(&Image::parse(&data).unwrap()).unwrap().unknown, [first]);
}

#[test]
fn relative_method_lists_lead_to_the_methods() {
    let data = load("tables/methods");
    let image = Image::parse(&data).unwrap();
    let places = relative_methods(&image, &Fixups::parse(&image).unwrap()).unwrap();
    let target = |&place: &Addr| place.offset((image.word_at(place).unwrap() as i32).into());
    let methods = function_starts(&image).unwrap();
    assert_eq!(methods.len(), 4);
    let fields = |kind: usize| places.iter().skip(kind).step_by(3).map(target).collect::<BTreeSet<_>>();
    assert_eq!(fields(2), methods.into_iter().collect());
    assert!(fields(0).iter().all(|&name| image.section_at(name).unwrap().name == b"__objc_selrefs"));
    assert!(fields(1).iter().all(|&types| image.bytes_from(types).unwrap().contains(&b':')));
}

#[test]
fn damaged_fixups_and_exports_give_errors() {
    let (mut random, mut errors) = (Rng::with_seed(1), 0);
    for name in ["tables/compact", "sample/chained", "tables/methods"] {
        let data = load(name);
        let linkedit = Image::parse(&data).unwrap().segment("__LINKEDIT").unwrap().offset;
        for round in 0..1000 {
            let copy = damaged(&data, if round % 4 == 0 { 0..2048 } else { linkedit..linkedit + 512 }, &mut random);
            let Ok(image) = Image::parse(&copy) else { continue };
            let methods = Fixups::parse(&image).and_then(|fixups| relative_methods(&image, &fixups));
            errors += usize::from(methods.is_err() | exports(&image).is_err() | entry_points(&image).is_err());
        }
    }
    assert!(errors > 500, "only {errors} were noticed");
}
