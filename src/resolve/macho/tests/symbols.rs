//! Which definition wins, and what the image's tables then say.

use goblin::mach::header::{MH_BINDS_TO_WEAK, MH_WEAK_DEFINES};
use goblin::mach::symbols::{N_FUN, N_OSO, N_SO};

use super::*;
use crate::arm64::{Flow, Insn, NOP};
use crate::read::runtime::{self, BindKind, Export, UnwindInfo, entry_points, exports};
use crate::read::signature::Signature;
use crate::resolve::Fixups;

fn program(options: Options) -> Vec<u8> {
    // The archive comes before the object that needs it.
    link(&["libmembers.a", "first.o", "second.o", "libSystem.tbd"].map(fixture), &options)
}

fn with_opcodes() -> Vec<u8> {
    program(Options { fixups: Some(Fixups::Opcodes), ..Options::default() })
}

fn binds(image: &Image) -> Vec<String> {
    let binds = runtime::Fixups::parse(image).unwrap().binds.into_iter().map(|bind| {
        let optional = if bind.import.weak_import { " optional" } else { "" };
        format!("{} {:?}{optional}", bind.import.name.escape_ascii(), bind.kind)
    });
    let mut binds: Vec<_> = binds.collect();
    binds.sort();
    binds
}

#[test]
fn the_right_definition_wins() {
    let bytes = program(Options::default());
    let image = Image::parse(&bytes).unwrap();
    let value = |name| image.word_at(address(&image, name)).unwrap();
    assert_eq!(["_weak_then_strong", "_weak_twice", "_tentative_then_real"].map(value), [2, 1, 2]);
    let common = image.section("__DATA", "__common").unwrap();
    assert_eq!((common.addr, common.size, common.header.align), (address(&image, "_tentative_twice"), 4096, 6));
    assert!(symbol(&image, "_from_member").is_some() && symbol(&image, "_spare").is_none());
}

#[test]
fn exports_leave_out_what_every_definition_hides() {
    let bytes = program(Options::default());
    let image = Image::parse(&bytes).unwrap();
    let exports = exports(&image).unwrap();
    let flags = |name: &str| exports.iter().find(|export| *export.name == *name.as_bytes()).map(|export| export.flags);
    let weak = Some(Export::WEAK_DEFINITION);
    assert_eq!(["_hidden", "_hidden_then_visible", "_weak_twice"].map(flags), [None, weak, weak]);
    assert_eq!(["_weak_then_strong", "__mh_execute_header"].map(flags), [Some(0), Some(0)]);
    assert!(!symbol(&image, "_hidden").unwrap().is_external());
    assert_eq!(image.header.flags & (MH_WEAK_DEFINES | MH_BINDS_TO_WEAK), MH_WEAK_DEFINES | MH_BINDS_TO_WEAK);
}

#[test]
fn opcodes_bind_calls_lazily_through_the_stub_helper() {
    let bytes = with_opcodes();
    let image = Image::parse(&bytes).unwrap();
    let expected = [
        "_imported_function Lazy",
        "_optional Eager optional",
        "_weak_function Weak",
        "_weak_twice Weak",
        "dyld_stub_binder Eager",
    ];
    assert_eq!(binds(&image), expected);
    let fixups = runtime::Fixups::parse(&image).unwrap();
    let lazy = fixups.binds.iter().find(|bind| bind.kind == BindKind::Lazy).unwrap();
    let branch = fixups.rebase_at(lazy.place).unwrap().target + 4;
    let helper = image.section("__TEXT", "__stub_helper").unwrap().addr;
    assert_eq!(Flow::of(image.word_at(branch).unwrap()), Flow::Jump(helper - branch));
}

#[test]
fn chains_need_no_helper_and_list_initializers_as_offsets() {
    let bytes = program(Options::default());
    let image = Image::parse(&bytes).unwrap();
    assert_eq!(
        binds(&image),
        ["_imported_function Eager", "_optional Eager optional", "_weak_function Weak", "_weak_twice Weak"]
    );
    assert!(image.section("__TEXT", "__stub_helper").is_none());
    let mut starts: Vec<_> = entry_points(&image).unwrap().iter().map(|entry| entry.addr).collect();
    starts.sort();
    assert_eq!(starts, [address(&image, "_initialize"), address(&image, "_main")]);
}

#[test]
fn dead_strip_keeps_only_what_is_reached_or_overrides_a_dylib() {
    let bytes = program(Options { dead_strip: true, ..Options::default() });
    let image = Image::parse(&bytes).unwrap();
    let has = |name| symbol(&image, name).is_some();
    assert_eq!(["_unused", "_imported_function", "_second_text"].map(has), [false; 3]);
    assert_eq!(["_initialize", "_hidden", "_from_member", "_replaceable"].map(has), [true; 4]);
}

#[test]
fn equal_strings_are_merged_and_a_losing_function_is_dropped() {
    let bytes = program(Options::default());
    let image = Image::parse(&bytes).unwrap();
    assert_eq!(image.section("__TEXT", "__cstring").unwrap().data, b"the same text\0");
    let returns_two = [0x5280_0040u32, 0xd65f_03c0].map(u32::to_le_bytes); // mov w0, #2; ret
    let contains = |code: &[u8]| memchr::memmem::find(code, returns_two.as_flattened()).is_some();
    assert!(contains(&fs::read(fixture("second.o")).unwrap()) && !contains(&bytes));
}

#[test]
fn hints_are_applied_before_signing() {
    let bytes = program(Options::default());
    let image = Image::parse(&bytes).unwrap();
    let (start, text) = (address(&image, "_first_text"), image.section("__TEXT", "__cstring").unwrap().addr);
    let words = [start, start + 4].map(|pc| (image.word_at(pc).unwrap(), pc));
    assert!(words.iter().any(|&(word, _)| word == NOP));
    assert!(
        words.iter().any(|&(word, pc)| matches!(Insn::decode(word, pc), Insn::Adr { target, .. } if target == text))
    );
    crate::sign::check(&bytes, &Signature::read(&image).unwrap().unwrap()).unwrap();
}

/// How many instructions the hints of `doubted.s` remove, and the link's one note.
fn hinted(object: &str) -> (usize, String) {
    let (folder, options) =
        (tempfile::tempdir().unwrap(), Options { allow_undefined: vec!["_abort".into()], ..Options::default() });
    let mut linked = resolve::link(&[fixture(object)], &folder.path().join("out"), &options).unwrap();
    let bytes = fs::read(folder.path().join("out")).unwrap();
    let code = Image::parse(&bytes).unwrap().section("__TEXT", "__text").unwrap().data;
    assert_eq!(code.chunks(4).filter(|&word| word == NOP.to_le_bytes()).count(), linked.removed);
    (linked.removed, linked.notes.remove(0))
}

#[test]
fn a_function_that_the_verifier_doubts_costs_no_other_its_hints() {
    assert_eq!(hinted("doubted.o"), (1, "hinted sequences left because the verifier doubts their functions: 1".into()));
}

#[test]
fn an_image_that_cannot_be_optimised_is_linked_with_a_note() {
    let (removed, note) = hinted("go.o");
    assert!(removed == 0 && note.starts_with("no hint was applied: Go code"), "{note}");
}

#[test]
fn the_debug_map_names_the_source_the_object_and_each_function() {
    let bytes = program(Options::default());
    let image = Image::parse(&bytes).unwrap();
    let symbols = Symbols::parse(&image).unwrap();
    let of_kind = |kind| symbols.iter().filter(move |symbol| symbol.kind == kind);
    let names = |kind| of_kind(kind).map(|symbol| symbols.name(&symbol).escape_ascii().to_string()).collect::<Vec<_>>();
    assert_eq!(names(N_SO), ["/project/src/", "first.c", ""]);
    assert_eq!(names(N_OSO), [fixture("first.o").to_str().unwrap()]);
    let function: Vec<_> = of_kind(N_FUN).take(2).map(|symbol| symbol.value).collect();
    assert_eq!(function, [address(&image, "_weak_function").0, 8]);
}

#[test]
fn unwind_info_agrees_with_llds_for_each_function() {
    let sample = |name: &str| fixture("../sample").join(name);
    let inputs =
        ["obj/main.o", "obj/words.o", "obj/report.o", "obj/libchecksum.a", "sdk/libSystem.tbd", "sdk/libc++.tbd"];
    let (ours, theirs) = (link(&inputs.map(sample), &Options::default()), fs::read(sample("lld")).unwrap());
    let describe = |bytes: &[u8]| {
        let image = Image::parse(bytes).unwrap();
        let (info, symbols) = (UnwindInfo::parse(&image).unwrap(), Symbols::parse(&image).unwrap());
        let text = image.section("__TEXT", "__text").unwrap().range();
        let functions = symbols.iter().filter(|symbol| symbol.addr().is_some_and(|addr| text.contains(&addr)));
        let entries = functions.map(|symbol| {
            let entry = info.entry_at(Addr(symbol.value)).unwrap();
            (symbols.name(&symbol).to_vec(), (entry.encoding, entry.lsda.and_then(|lsda| image.word_at(lsda))))
        });
        entries.collect::<std::collections::BTreeMap<_, _>>()
    };
    assert!(describe(&ours).values().any(|(_, lsda)| lsda.is_some()));
    assert_eq!(describe(&ours), describe(&theirs));
}

#[test]
fn a_pointer_in_a_packed_structure_makes_opcodes_the_default() {
    let bytes = link(&[fixture("packed.o")], &Options { dylib: true, ..Options::default() });
    let image = Image::parse(&bytes).unwrap();
    let (start, rebases) = (address(&image, "_packed"), runtime::Fixups::parse(&image).unwrap().rebases);
    assert_eq!(rebases, [0, 9].map(|offset| runtime::Rebase::new(start + offset, start.0)));
}

#[test]
fn the_uuid_follows_the_content() {
    let uuid = |bytes: Vec<u8>| Image::parse(&bytes).unwrap().uuid().unwrap();
    assert_eq!(uuid(with_opcodes()), uuid(with_opcodes()));
    assert_ne!(uuid(with_opcodes()), uuid(program(Options::default())));
}
