//! `macho-opt shrink`. Every output here has passed the verifier; `scripts/check-shrink` runs them.

use std::fs;
use std::path::{Path, PathBuf};

use macho_opt::arm64::{Flow, NOP};
use macho_opt::preserve::Source;
use macho_opt::read::runtime::Fixups;
use macho_opt::read::{Image, Symbols, fat};
use macho_opt::shrink::{Function, HotList, Options, Reason, Shrunk, shrink};
use macho_opt::{Addr, ErrorKind};
use tempfile::TempDir;

use crate::support::{Run, assert_snapshot, run, testdata};

const PROGRAM: &str = "testdata/shrink/program";
const MAP: &str = "testdata/shrink/program.map";

fn with_map(name: &str) -> Options {
    Options { source: Some(Source::Map(testdata(&format!("{name}.map")))), ..Options::default() }
}

fn all_passes(options: Options) -> Options {
    Options { outline: true, compact_unwind: true, ..options }
}

fn read(name: &str) -> Vec<u8> {
    fs::read(testdata(name)).unwrap()
}

fn shrunk_program() -> Shrunk {
    shrink(&read("shrink/program"), &with_map("shrink/program")).unwrap()
}

fn address(image: &Image, name: &str) -> Addr {
    let symbols = Symbols::parse(image).unwrap();
    let named = symbols.iter().filter(|symbol| symbols.name(symbol) == name.as_bytes());
    named.filter_map(|symbol| symbol.addr()).next().unwrap_or_else(|| panic!("no symbol {name}"))
}

fn function<'a>(shrunk: &'a Shrunk, name: &str) -> Option<&'a Function> {
    shrunk.report.functions.iter().find(|function| function.name.as_deref() == Some(name))
}

fn uuid(path: &Path) -> [u8; 16] {
    Image::parse(&fs::read(path).unwrap()).unwrap().uuid().unwrap()
}

/// A copy of the program, with its dSYM beside it.
struct Release {
    folder: TempDir,
    image: PathBuf,
    dsym: PathBuf,
    dwarf: PathBuf,
}

impl Release {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let (image, dsym) = (folder.path().join("program"), folder.path().join("program.dSYM"));
        let dwarf = dsym.join("Contents/Resources/DWARF/program");
        fs::create_dir_all(dwarf.parent().unwrap()).unwrap();
        fs::write(dsym.join("Contents/Info.plist"), "plist").unwrap();
        fs::copy(testdata("shrink/program"), &image).unwrap();
        fs::copy(testdata("shrink/program.dwarf"), &dwarf).unwrap();
        Self { folder, image, dsym, dwarf }
    }

    fn shrink(&self, flags: &[&dyn AsRef<std::ffi::OsStr>]) -> Run {
        run(&[&[&"shrink" as &dyn AsRef<_>, &self.image, &"--map", &MAP], flags].concat())
    }

    fn is_untouched(&self) -> bool {
        fs::read(&self.image).unwrap() == read("shrink/program")
            && fs::read(&self.dwarf).unwrap() == read("shrink/program.dwarf")
    }
}

#[test]
fn the_report_gives_each_pass_and_section() {
    let report = run(&[&"shrink", &PROGRAM, &"--map", &MAP, &"--outline", &"--dry-run"]).expect(0).stdout;
    // The compressor's output may change with its version.
    let (deflated, rest): (Vec<_>, Vec<_>) = report.lines().partition(|line| line.contains("deflated"));
    assert_eq!(deflated.len(), 1);
    assert_snapshot("shrink-report", &rest.join("\n"));
}

#[test]
fn equal_functions_share_an_address_unless_it_is_taken() {
    let shrunk = shrunk_program();
    let image = Image::parse(&shrunk.bytes).unwrap();
    let at = |name| address(&image, name);
    assert_eq!([at("_called_a"), at("_called_h")], [at("_taken_a"); 2]);
    assert_eq!([at("_ping_a"), at("_pong_a")], [at("_ping_b"), at("_pong_b")]);
    assert_ne!(at("_different"), at("_taken_a"));
    assert_ne!(at("_count_first"), at("_count_second"));

    assert_eq!(Flow::of(image.word_at(at("_taken_b")).unwrap()), Flow::Jump(at("_taken_a") - at("_taken_b")));
    let fixups = Fixups::parse(&image).unwrap();
    let pointers = [0, 8].map(|offset| fixups.rebase_at(at("_mixers") + offset).unwrap().target);
    assert_eq!(pointers, [at("_taken_a"), at("_taken_b")]);
}

#[test]
fn a_relative_pointer_follows_its_function_and_assembly_keeps_its_nop() {
    let shrunk = shrunk_program();
    let image = Image::parse(&shrunk.bytes).unwrap();
    let pointer = address(&image, "_relative_pointer");
    assert_eq!(pointer.offset((image.word_at(pointer).unwrap() as i32).into()), address(&image, "_pointed_at"));
    assert_eq!(image.word_at(address(&image, "_padded") + 4), Some(NOP));
    assert_eq!(function(&shrunk, "_padded").unwrap().rigid, Some(Reason::Assembly));
}

#[test]
fn a_jump_table_is_rewritten_only_with_the_objects() {
    let name = "sample/hazards/shrink-jump-table-byte";
    let known = shrink(&read(name), &with_map(name)).unwrap();
    assert_eq!((known.report.jump_tables, function(&known, "_switch").unwrap().size.saved()), (1, 20));
    let image = Image::parse(&known.bytes).unwrap();
    let table = image.bytes_from(address(&image, "_neighbour").offset(-4)).unwrap();
    assert_eq!(table[..8], [4, 0, 6, 2, 3, 6, 9, 3], "each case is now two instructions, and the neighbour is intact");

    let alone = shrink(&read(name), &Options::default()).unwrap();
    assert_eq!(function(&alone, "_switch").unwrap().rigid, Some(Reason::JumpTable));
}

#[test]
fn hot_functions_are_not_outlined() {
    let outlined = |hot: &[u8]| -> macho_opt::Result<_> {
        let options = Options { hot: HotList::parse(hot).unwrap(), ..all_passes(with_map("shrink/program")) };
        let shrunk = shrink(&read("shrink/program"), &options)?;
        let changed = |name| function(&shrunk, name).is_some_and(|function| function.saved.outline > 0);
        Ok(["_release_hot", "_release_cold", "_taken_a"].map(changed))
    };
    assert!(matches!(outlined(b"").unwrap(), [_, true, true]));
    assert_eq!(outlined(b"_release_hot\r\nrelease_cold\r\n_missing").unwrap(), [false, false, true]);
    assert!(matches!(outlined(b"_called_c").unwrap(), [_, true, false]), "a folded name stands for its survivor");
    assert_eq!(outlined(b"_missing").unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn every_kind_of_image_shrinks_with_every_pass() {
    let names = [
        "lld-nohints",
        "ld64-nohints",
        "lld",
        "ld64",
        "chained",
        "chained-ld64",
        "library.dylib",
        "plugin.bundle",
        "ios",
    ];
    for name in names.map(|name| format!("sample/{name}")) {
        let data = read(&name);
        for options in [with_map(&name), all_passes(with_map(&name))] {
            let shrunk = shrink(&data, &options).unwrap_or_else(|error| panic!("{name}: {error}"));
            assert!(shrunk.report.code.saved() > 0, "{name}");
            assert_ne!(Image::parse(&shrunk.bytes).unwrap().uuid(), Image::parse(&data).unwrap().uuid());
        }
    }
}

#[test]
fn a_fat_file_keeps_its_other_slice() {
    let options = with_map("sample/lld-nohints");
    let [thin, fat] = ["sample/lld-nohints", "sample/fat"].map(|name| shrink(&read(name), &options).unwrap().bytes);
    let slices: Vec<_> = fat::slices(&fat).unwrap().iter().map(|slice| slice.data.to_vec()).collect();
    assert!(slices == [read("sample/x86_64"), thin]);
}

#[test]
fn without_the_objects_the_linkers_nops_stay() {
    let nops = |data: &[u8]| {
        let image = Image::parse(data).unwrap();
        image.sections[0].data.as_chunks().0.iter().filter(|word| u32::from_le_bytes(**word) == NOP).count()
    };
    let data = read("sample/lld");
    assert_eq!(nops(&shrink(&data, &Options { no_fold: true, ..Options::default() }).unwrap().bytes), nops(&data));
    assert!(nops(&shrink(&data, &with_map("sample/lld")).unwrap().bytes) < nops(&data));
}

#[test]
fn signs_of_assembly_are_refused_without_the_objects() {
    for (name, cause) in [("shrink-jump-table-word", "goes to a sum"), ("text-data-marked", "holds data")] {
        let error = shrink(&read(&format!("sample/hazards/{name}")), &Options::default()).err().unwrap();
        assert!(error.kind() == ErrorKind::Refused && error.to_string().contains(cause), "{name}: {error}");
    }
}

#[test]
fn code_that_hashes_itself_is_refused_even_if_it_is_rigid() {
    let name = "sample/hazards/text-self-checksum";
    assert!(shrink(&read(name), &with_map(name)).err().unwrap().to_string().contains("may hash its own code"));
}

#[test]
fn what_would_be_lost_or_left_stale_is_refused() {
    let refusal = |data: &[u8]| shrink(data, &Options::default()).err().unwrap().to_string();
    let mut data = read("sample/ios");
    assert!(refusal(&[&data[..], b"payload"].concat()).contains("7 bytes follow __LINKEDIT"));
    let command = Image::parse(&data).unwrap().command(goblin::mach::load_command::LC_UUID).unwrap().offset;
    let mut mapped_zero = data.clone();
    mapped_zero[Image::parse(&data).unwrap().segments[0].header_offset + 48] = 1;
    assert!(refusal(&mapped_zero).contains("__PAGEZERO"));
    data[command] = 0x7e;
    assert!(refusal(&data).contains("load command 0x7e"));
    assert!(refusal(&read("sample/x86_64")).contains("not arm64"));
}

#[test]
fn damaged_images_give_errors_and_no_panic() {
    let (original, mut random) = (read("sample/ios"), fastrand::Rng::with_seed(6));
    let image = Image::parse(&original).unwrap();
    let mut parts: Vec<_> = image.sections.iter().map(|one| one.offset..one.offset + one.data.len()).collect();
    parts.retain(|part| !part.is_empty());
    parts.extend(std::iter::repeat_n(0..32 + image.header.sizeofcmds as usize, 6));
    parts.extend(std::iter::repeat_n(image.segments.last().unwrap().offset..original.len(), 3));
    let rounds = std::env::var("SHRINK_DAMAGE_ROUNDS").map_or(600, |rounds| rounds.parse().unwrap());
    let refused = (0..rounds).filter(|_| {
        let (mut data, part) = (original.clone(), parts[random.usize(..parts.len())].clone());
        for _ in 0..random.usize(1..4) {
            data[random.usize(part.clone())] ^= 1 << random.u8(..8);
        }
        shrink(&data, &all_passes(Options::default())).is_err()
    });
    assert!((1..rounds).contains(&refused.count()));
}

#[test]
fn debugging_information_is_not_stranded() {
    let release = Release::new();
    assert!(release.shrink(&[]).expect(2).stderr.contains("program.dSYM would no longer match"));
    let other = testdata("tables/compact.dwarf");
    assert!(release.shrink(&[&"--dsym", &other]).expect(2).stderr.contains("UUIDs differ"));
    release.shrink(&[&"--dsym", &release.dsym, &"--dry-run"]).expect(0);
    let (link, other_name) = (release.folder.path().join("link"), release.folder.path().join("other-name"));
    std::os::unix::fs::symlink(&release.image, &link).unwrap();
    assert!(run(&[&"shrink", &link, &"--map", &MAP]).expect(2).stderr.contains("program.dSYM would no longer match"));
    fs::hard_link(&release.image, other_name).unwrap();
    assert!(release.shrink(&[&"--dsym", &release.dsym]).expect(2).stderr.contains("under another name"));
    assert!(release.is_untouched());

    fs::remove_dir_all(&release.dsym).unwrap();
    assert!(release.shrink(&[]).expect(2).stderr.contains("debug map"));
    release.shrink(&[&"--no-dsym"]).expect(0);
    let data = fs::read(&release.image).unwrap();
    assert!(!Symbols::parse(&Image::parse(&data).unwrap()).unwrap().iter().any(|symbol| symbol.is_stab()));
}

#[test]
fn the_image_and_its_dsym_are_replaced_together() {
    let release = Release::new();
    let (old, output) = (uuid(&release.image), release.folder.path().join("small"));
    release.shrink(&[&"--dsym", &release.dsym, &"-o", &output]).expect(0);
    assert!(release.is_untouched());
    assert_eq!(uuid(&output), uuid(&output.with_extension("dSYM").join("Contents/Resources/DWARF/small")));
    assert_eq!(fs::read(output.with_extension("dSYM").join("Contents/Info.plist")).unwrap(), b"plist");

    let blocked = release.folder.path().join("blocked");
    fs::write(blocked.with_extension("dSYM"), "a file, where a folder has to go").unwrap();
    release.shrink(&[&"--dsym", &release.dsym, &"-o", &blocked]).expect(2);
    assert!(!blocked.exists());

    release.shrink(&[&"--dsym", &release.dsym]).expect(0);
    assert!(uuid(&release.image) == uuid(&release.dwarf) && uuid(&release.image) != old);
}

#[test]
fn if_no_page_is_saved_the_input_stays_but_an_output_is_written() {
    let release = Release::new();
    let kept = release.shrink(&[&"--no-fold", &"--dsym", &release.dsym]).expect(0).stdout;
    assert!(kept.contains("No page of 16 KiB is saved.") && release.is_untouched());
    let output = release.folder.path().join("small");
    let report = release.shrink(&[&"--no-fold", &"--no-dsym", &"-o", &output, &"--json"]).expect(0).json();
    assert_eq!(report["pages_saved"], 0);
    assert_eq!(report["file"]["after"], fs::metadata(output).unwrap().len());
}

#[test]
fn the_passes_of_link_need_shrink() {
    assert!(run(&[&"link", &"--outline", &"--", &"true"]).expect(2).stderr.contains("--shrink"));
    run(&[&"link", &"--shrink", &"--outline", &"--", &"true"]).expect(0);
}
