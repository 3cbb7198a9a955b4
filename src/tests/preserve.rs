//! Link maps, objects and sidecars, and `resolve --against` for Mach-O, which shares their code.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::arm64::NOP;
use crate::optimize::optimize;
use crate::preserve::{DataTarget, InstructionField, Preserved, Source, preserve};
use crate::read::Image;
use crate::tests::support::{read, testdata};
use crate::{Addr, ErrorKind, Result};

const EVERYWHERE: std::ops::Range<Addr> = Addr(0)..Addr(u64::MAX);

fn load(image: &[u8], source: Source) -> Result<Preserved> {
    Preserved::load(&Image::parse(image)?, &source)
}

/// The sample's maps name objects from the project's root, which is where tests run.
fn from_map(name: &str) -> Preserved {
    load(&read(name), Source::Map(testdata(&format!("{name}.map")))).unwrap()
}

fn address(image: &[u8], name: &str) -> Addr {
    super::symbol(&Image::parse(image).unwrap(), name)
}

fn offset(image: &[u8], addr: Addr) -> usize {
    Image::parse(image).unwrap().offset_of(addr).unwrap()
}

fn replaced(text: &[u8], from: &str, to: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = str::from_utf8(text).unwrap().split(from).map(str::as_bytes).collect();
    assert!(parts.len() > 1, "no {from}");
    parts.join(to)
}

/// A copy of one link of `testdata/preserve`, to be damaged.
struct Copy {
    folder: TempDir,
    image: Vec<u8>,
    map: Vec<u8>,
}

impl Copy {
    fn of(linker: &str) -> Self {
        let (image, map) = (read(&format!("preserve/{linker}")), read(&format!("preserve/{linker}.map")));
        let copy = Self { folder: TempDir::new().unwrap(), image, map };
        fs::create_dir(copy.path("obj")).unwrap();
        for name in ["obj/main.o", "obj/relative.o", "obj/libparts.a"] {
            copy.write(name, &read(&format!("preserve/{name}")));
        }
        copy
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    fn with_map(&self, map: &[u8]) -> Result<Preserved> {
        load(&self.image, Source::Map(self.write("map", map)))
    }

    fn load(&self) -> Result<Preserved> {
        self.with_map(&self.map)
    }

    fn sidecar(&self) -> Vec<u8> {
        self.load().unwrap().to_sidecar(&Image::parse(&self.image).unwrap()).unwrap()
    }
}

#[track_caller]
fn assert_fails(result: Result<Preserved>, words: &str) {
    let message = result.map(|_| ()).expect_err(words).to_string();
    assert!(message.contains(words), "{message}");
}

impl Preserved {
    fn instruction_targets_in(
        &self,
        range: std::ops::Range<Addr>,
    ) -> impl Iterator<Item = crate::preserve::InstructionTarget> {
        crate::preserve::TargetReader::new(Some(self)).within(&range).to_vec().into_iter()
    }
}

#[test]
fn atoms_keep_their_owners_and_flags() {
    for linker in ["lld", "ld64"] {
        let copy = Copy::of(linker);
        let preserved = copy.load().unwrap();
        let atom = |name| *preserved.atom_at(address(&copy.image, name)).unwrap();
        let (first, second, assembly) = (atom("_first"), atom("_second"), atom("_table_call"));
        assert_ne!(first.owner, second.owner);
        for member in [first, second] {
            assert_eq!(preserved.owners[member.owner as usize].name, "obj/libparts.a(part.o)");
            assert!(member.section_is_compiled && preserved.owners[member.owner as usize].subsections);
        }
        assert_eq!((assembly.size, assembly.align, assembly.section_is_compiled), (28, 4, false));
        assert!(!preserved.owners[assembly.owner as usize].subsections);
        assert_eq!(preserved.owners[atom("_shared").owner as usize].name, "obj/main.o");
    }
}

#[test]
fn self_relative_fields_and_jump_tables_are_kept() {
    let copy = Copy::of("ld64");
    let (preserved, at) = (copy.load().unwrap(), |name| address(&copy.image, name));
    let table = at("_table");
    let fields = preserved.data_targets.iter().filter(|field| (table..table + 8).contains(&field.place));
    let fields: Vec<_> = fields.map(|field| (field.size, field.referent, field.addend, field.subtrahend)).collect();
    assert_eq!(fields, [(4, at("_twin_a"), 0, Some(table)), (4, at("_second"), -4, Some(table))]);
    assert!(preserved.data_targets.iter().any(|field| (field.referent, field.subtrahend) == (at("_prepare"), None)));
    let pair: Vec<_> = preserved.instruction_targets_in(at("_table_call")..at("_table_call") + 28).collect();
    let pair: Vec<_> = pair.iter().map(|one| (one.field, one.target)).collect();
    assert_eq!(pair, [(InstructionField::Page21, table), (InstructionField::PageOff12, table)]);
    assert!(!preserved.unnamed_data.iter().any(|range| range.contains(&table)));
    assert!(!from_map("sample/lld-nohints").unnamed_data.is_empty());
}

#[test]
fn undoing_a_linkers_rewrites_gives_its_link_without_hints() {
    for linker in ["sample/lld", "sample/ld64"] {
        let plain_name = format!("{linker}-nohints");
        let (hinted, plain, preserved) = (read(linker), read(&plain_name), from_map(linker));
        let (hinted, plain) = (Image::parse(&hinted).unwrap(), Image::parse(&plain).unwrap());
        assert!(!preserved.rewrites.is_empty() && from_map(&plain_name).rewrites.is_empty());
        let restored = crate::preserve::restore(&hinted, &preserved.rewrites);
        let restored = Image::parse(&restored).unwrap();
        for place in
            preserved.atoms.iter().flat_map(|atom| (0..atom.size / 4).map(|index| atom.addr + u64::from(index * 4)))
        {
            assert_eq!(restored.word_at(place), plain.word_at(place), "{place}");
        }
        assert_eq!(preserved.hints, from_map(&plain_name).hints);
    }
}

#[test]
fn a_map_may_be_saved_in_other_ways() {
    let copy = Copy::of("ld64");
    let expected = copy.load().unwrap();
    for map in [
        replaced(&copy.map, "\n", b"\r\n"),
        replaced(&copy.map, "\n", b" \n\n"),
        replaced(&copy.map, "\t", b"    "),
        [b"\xef\xbb\xbf", &copy.map[..]].concat(),
        replaced(&copy.map, "literal string: hello", b"literal string: \xff\xfe\nmore"),
    ] {
        assert_eq!(copy.with_map(&map).unwrap(), expected);
    }
    let refusal = copy.with_map(&replaced(&copy.map, "\n", b"\r")).unwrap_err();
    assert!(refusal.to_string().contains("carriage returns"), "{refusal}");
}

#[test]
fn archives_may_be_fat_oddly_named_or_named_as_the_current_linker_does() {
    let copy = Copy::of("ld64");
    let (expected, archive) = (copy.load().unwrap(), read("preserve/obj/libparts.a"));
    let header = [0xcafe_babe, 1, 0x0100_000c, 0, 32, archive.len() as u32, 3, 0].map(u32::to_be_bytes);
    copy.write("obj/my (fat) [lib].a", &[header.as_flattened(), &archive].concat());
    for name in ["libparts.a[2](", "my (fat) [lib].a(", "my (fat) [lib].a[arm64][2]("] {
        let found = copy.with_map(&replaced(&copy.map, "libparts.a(", name.as_bytes())).unwrap();
        assert_eq!((&found.atoms, &found.hints), (&expected.atoms, &expected.hints));
    }
}

/// macOS does not allow such a file name.
#[cfg(target_os = "linux")]
#[test]
fn a_path_need_not_be_utf8() {
    use std::os::unix::ffi::OsStrExt;
    let copy = Copy::of("lld");
    let expected = copy.load().unwrap();
    fs::rename(copy.path("obj/main.o"), copy.path("obj").join(std::ffi::OsStr::from_bytes(b"m\xe4in.o"))).unwrap();
    assert_eq!(copy.with_map(&replaced(&copy.map, "main.o", b"m\xe4in.o")).unwrap().atoms, expected.atoms);
}

#[test]
fn ld64_may_credit_functions_to_the_bitcode_that_they_came_from() {
    let copy = Copy::of("ld64");
    let expected = copy.load().unwrap();
    copy.write("obj/source.o", b"BC\xc0\xde");
    let map = replaced(&copy.map, "# Sections:", b"[  6] obj/source.o\n# Sections:");
    assert_eq!(copy.with_map(&replaced(&map, "[  2] _main", b"[  6] _main")).unwrap(), expected);
}

#[test]
fn a_load_that_took_over_from_a_pair_shows_which_copy_of_a_literal_it_meant() {
    let targets = |preserved: Preserved| preserved.instruction_targets_in(EVERYWHERE).collect::<Vec<_>>();
    let (plain, map) = (read("preserve/twice-nohints"), Source::Map(testdata("preserve/twice-nohints.map")));
    let expected = targets(from_map("preserve/twice-nohints"));
    assert_eq!(from_map("preserve/twice").rewrites.len(), 6);
    assert_eq!(targets(from_map("preserve/twice")), expected);
    let optimized = optimize(&plain, &Default::default()).unwrap().result.to_vec();
    assert_eq!(targets(load(&optimized, map).unwrap()), expected);
    assert!(
        against(&files_in("preserve/obj/twice"), &testdata("preserve/twice"), "preserve/twice").mismatches.is_empty()
    );
}

/// `twice-nohints`, with each row of its map passed through `edit`.
fn twice_with_rows(image: &[u8], edit: impl Fn(&str) -> String) -> Result<Preserved> {
    let (folder, text) = (TempDir::new().unwrap(), String::from_utf8(read("preserve/twice-nohints.map")).unwrap());
    let text = text.replace("obj/", &format!("{}/", testdata("preserve/obj").display()));
    fs::write(folder.path().join("map"), text.split_inclusive('\n').map(edit).collect::<String>()).unwrap();
    load(image, Source::Map(folder.path().join("map")))
}

#[test]
fn the_current_linker_may_list_an_atom_as_its_own_or_not_at_all() {
    let (image, expected) = (read("preserve/twice-nohints"), from_map("preserve/twice-nohints"));
    let as_linkers = |row: &str| row.replace("[  2]", "[  0]").replace("[  3]", "[  0]");
    for folded_row_stays in [true, false] {
        let edit = |row: &str| match row {
            _ if row.ends_with("] ltmp5\n") => as_linkers(row).replace("ltmp5", "_count"),
            _ if row.ends_with("[  3] _helper\n") && folded_row_stays => as_linkers(row),
            _ if row.ends_with("[  3] _helper\n") || row.ends_with("] _count\n") => String::new(),
            _ => row.into(),
        };
        let found = twice_with_rows(&image, edit).unwrap();
        assert_eq!(found.atoms, expected.atoms);
        assert!(found.instruction_targets_in(EVERYWHERE).eq(expected.instruction_targets_in(EVERYWHERE)));

        let mut calls =
            expected.instruction_targets_in(EVERYWHERE).filter(|one| one.field == InstructionField::Branch26);
        let mut changed = image.clone();
        changed[offset(&image, calls.nth(1).unwrap().place)] ^= 1;
        assert_fails(twice_with_rows(&changed, edit), "refers to _helper");
    }
}

#[test]
fn the_current_linker_may_build_a_class_address_instead_of_loading_it() {
    let mut image = read("preserve/twice-nohints");
    let (class, place) = (address(&image, "_class"), address(&image, "_main") + 32);
    let add = 0x9100_0042 | ((class - class.page()) as u32) << 10; // add x2, x2, _class@PAGEOFF
    let at = offset(&image, place);
    image[at..][..4].copy_from_slice(&add.to_le_bytes());
    let found = twice_with_rows(&image, str::to_owned).unwrap();
    assert_eq!(found.instruction_targets_in(place..place + 4).next().unwrap().target, class);
}

#[test]
fn one_object_may_have_two_variables_of_one_name_and_size() {
    for (name, offset) in [("preserve/namesakes-whole", 32), ("preserve/namesakes-split", 0)] {
        let image = read(name);
        let (main, bss) =
            (address(&image, "_main"), Image::parse(&image).unwrap().section("__DATA", "__bss").unwrap().addr);
        assert_eq!(from_map(name).instruction_targets_in(main..main + 8).next().unwrap().target, bss + offset);
    }
}

#[test]
fn a_map_of_another_link_is_refused() {
    let copy = Copy::of("lld");
    assert_fails(copy.with_map(&read("preserve/ld64.map")), "the map is of another link");
    assert_fails(copy.with_map(&read("preserve/x86_64.map")), "it is for x86_64");
    assert_fails(copy.with_map(&copy.image), "not a link map");
    assert_fails(copy.with_map(&replaced(&copy.map, "[  3] ltmp1", b"[  3] other")), "gives _table no size");
}

/// The data targets that only the objects show: the image itself lists its pointers.
fn differences(preserved: &Preserved) -> Vec<&DataTarget> {
    preserved.data_targets.iter().filter(|target| target.subtrahend.is_some()).collect()
}

#[test]
fn a_truncated_or_damaged_map_never_gives_other_targets() {
    for linker in ["lld", "ld64"] {
        let copy = Copy::of(linker);
        let (expected, mut random) = (copy.load().unwrap(), fastrand::Rng::with_seed(1));
        let code_rows_end = copy.map.windows(8).rposition(|text| text == b"_second\n").unwrap();
        for len in (0..copy.map.len()).filter(|&len| len % 50 == 0 || copy.map[len - 1] == b'\n') {
            let result = copy.with_map(&copy.map[..len]);
            assert!(result.is_err() || len > code_rows_end && result.unwrap() == expected, "{linker}: {len}");
        }
        for _ in 0..300 {
            let (mut map, at) = (copy.map.clone(), random.usize(..copy.map.len()));
            map[at] = random.choice(*b"0123456789ABCDEF \n_\xff").unwrap();
            if let Ok(found) = copy.with_map(&map) {
                assert!(
                    found.atoms == expected.atoms && differences(&found) == differences(&expected),
                    "{linker}: {at}"
                );
            }
        }
    }
}

#[test]
fn a_missing_or_stale_object_is_named() {
    let copy = Copy::of("ld64");
    let object = read("preserve/obj/main.o");
    let parsed = Image::parse(&object).unwrap();
    let start = |segment, name| parsed.section(segment, name).unwrap().offset;
    // A register in each instruction, a number and a string.
    let code = (0..parsed.sections[0].data.len()).step_by(4).map(|at| start("__TEXT", "__text") + at);
    for at in code.chain([start("__DATA", "__data"), start("__TEXT", "__cstring")]) {
        let mut changed = object.clone();
        changed[at] ^= 1;
        copy.write("obj/main.o", &changed);
        // A linker ignores what an object holds in a relocated branch's field.
        if object[at + 3] & 0x7f != 0x14 || !object[at..].starts_with(&[0, 0, 0]) {
            assert_fails(copy.load(), "obj/main.o: the object does not match the image");
        }
    }
    fs::remove_file(copy.path("obj/main.o")).unwrap();
    assert_fails(copy.load(), "obj/main.o: the map names this object, but it is missing");
}

#[test]
fn a_truncated_or_damaged_object_never_panics() {
    let (copy, mut random) = (Copy::of("lld"), fastrand::Rng::with_seed(2));
    for name in ["obj/main.o", "obj/libparts.a"] {
        let whole = read(&format!("preserve/{name}"));
        for len in (0..whole.len() - 16).step_by(61) {
            copy.write(name, &whole[..len]);
            assert_fails(copy.load(), name);
        }
        for _ in 0..400 {
            let mut damaged = whole.clone();
            damaged[random.usize(..whole.len())] = random.choice([0, 1, 0x7f, 0x80, 0xff]).unwrap();
            copy.write(name, &damaged);
            assert!(copy.load().err().is_none_or(|error| error.kind() != ErrorKind::Verification));
        }
        copy.write(name, &whole);
    }
}

#[test]
fn a_sidecar_gives_what_its_map_gives() {
    let folder = TempDir::new().unwrap();
    let sidecar = folder.path().join("sidecar");
    for name in ["lld", "ld64", "lld-nohints", "chained", "chained-ld64", "library.dylib", "plugin.bundle", "ios"] {
        let name = format!("sample/{name}");
        preserve(&testdata(&name), &testdata(&format!("{name}.map")), &sidecar).unwrap();
        assert_eq!(load(&read(&name), Source::Sidecar(sidecar.clone())).unwrap(), from_map(&name), "{name}");
    }
}

#[test]
fn a_sidecar_matches_after_strip_and_optimize_and_nothing_else() {
    let folder = TempDir::new().unwrap();
    let sidecar = folder.path().join("sidecar");
    let map = testdata("sample/lld-nohints.map");
    preserve(&testdata("sample/fat"), &map, &sidecar).unwrap();
    let open = |image: &[u8]| load(image, Source::Sidecar(sidecar.clone()));
    assert_eq!(open(&read("sample/stripped")).unwrap(), from_map("sample/lld-nohints"));
    assert_fails(open(&read("sample/lld")), "made for another image");

    let optimized = optimize(&read("sample/stripped"), &Default::default()).unwrap().result.to_vec();
    let preserved = open(&optimized).unwrap();
    assert!(!preserved.rewrites.is_empty());
    assert_eq!(preserved, load(&optimized, Source::Map(map)).unwrap());
    let image = Image::parse(&optimized).unwrap();
    for at in image.sections.iter().flat_map(|section| (section.offset..).take(section.data.len().min(3000)).step_by(4))
    {
        for bit in [0, 11] {
            let mut changed = optimized.clone();
            changed[at + bit / 8] ^= 1 << (bit % 8);
            assert_fails(open(&changed), "made for another image");
        }
    }
    let (mut changed, call) = (
        optimized.clone(),
        preserved.instruction_targets_in(EVERYWHERE).find(|one| one.field == InstructionField::Branch26),
    );
    changed[offset(&optimized, call.unwrap().place)..][..4].copy_from_slice(&NOP.to_le_bytes());
    assert_fails(open(&changed), "made for another image");
}

#[test]
fn a_truncated_or_damaged_sidecar_is_refused() {
    let copy = Copy::of("lld");
    let whole = copy.sidecar();
    let open = |bytes: &[u8]| load(&copy.image, Source::Sidecar(copy.write("sidecar", bytes)));
    for at in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x10;
        assert_fails(open(&whole[..at]), "sidecar");
        assert_fails(open(&damaged), if (12..16).contains(&at) { "has version" } else { "sidecar" });
    }
}

#[test]
fn a_version_1_sidecar_always_opens() {
    let image = read("preserve/version-1/image");
    let preserved = load(&image, Source::Sidecar(testdata("preserve/version-1/sidecar"))).unwrap();
    assert_eq!(preserved.owners[0].name, "obj/main.o");
    assert_eq!(preserved.atom_at(address(&image, "_table_call")).unwrap().size, 28);
    let main = preserved.atom_at(address(&image, "_main")).unwrap().range();
    assert!(preserved.instruction_targets_in(main).any(|call| call.target == address(&image, "_first")));
    assert!(!preserved.hints.is_empty() && !preserved.rewrites.is_empty());
}

fn against(inputs: &[PathBuf], image: &Path, map: &str) -> crate::resolve::Comparison {
    crate::resolve::compare(inputs, image, &testdata(&format!("{map}.map"))).unwrap()
}

fn files_in(folder: &str) -> Vec<PathBuf> {
    fs::read_dir(testdata(folder)).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect()
}

#[test]
fn against_agrees_with_both_linkers() {
    for (objects, images) in [
        ("preserve/obj", &["preserve/lld", "preserve/ld64"][..]),
        ("preserve/obj/x86_64", &["preserve/x86_64"]),
        ("sample/obj", &["sample/lld", "sample/ld64", "sample/chained", "sample/chained-ld64", "sample/library.dylib"]),
    ] {
        for name in images {
            let found = against(&files_in(objects), &testdata(name), name);
            assert!(found.mismatches.is_empty() && found.compared > 50 && found.uncompared <= 1, "{name}: {found:?}");
        }
    }
}

#[test]
fn a_flat_dylib_may_bind_its_own_literals() {
    for name in ["preserve/flat-lld", "preserve/flat-ld64"] {
        let found = against(&files_in("preserve/obj/flat"), &testdata(name), name);
        assert_eq!((found.compared, found.mismatches.len(), from_map(name).atoms.len()), (7, 0, 1), "{name}");
    }
}

#[test]
fn against_catches_each_changed_field() {
    let copy = Copy::of("ld64");
    let preserved = copy.load().unwrap();
    let in_code = preserved.instruction_targets_in(EVERYWHERE).map(|one| one.place);
    for place in in_code.chain(preserved.data_targets.iter().map(|field| field.place)) {
        let mut changed = copy.image.clone();
        changed[offset(&copy.image, place) + 1] ^= 8;
        // These inputs are copies, so they stand for the map's files of the same names.
        let inputs = ["obj/main.o", "obj/relative.o", "obj/libparts.a"].map(|name| copy.path(name));
        let found = against(&inputs, &copy.write("changed", &changed), "preserve/ld64");
        assert!(found.mismatches.iter().any(|mismatch| mismatch.place == place), "{place}: {found:?}");
    }
}
