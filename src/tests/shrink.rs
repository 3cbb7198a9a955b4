//! `shrink` on the fixtures. Every output here has passed the verifier; `scripts/check-shrink` runs them.

use goblin::mach::load_command::{LC_ROUTINES_64, LC_UNIXTHREAD};
use scroll::{LE, Pread, Pwrite};

use super::symbol;
use crate::Addr;
use crate::arm64::{Flow, NOP};
use crate::preserve::Source;
use crate::read::runtime::Fixups;
use crate::read::{Image, fat};
use crate::shrink::{Function, Options, Reason, Shrunk, shrink};
use crate::tests::support::{SAMPLE_LINKS, read, testdata};

fn with_map(name: &str) -> Options {
    Options { source: Some(Source::Map(testdata(&format!("{name}.map")))), ..Options::default() }
}

fn all_passes(options: Options) -> Options {
    Options { outline: true, compact_unwind: true, ..options }
}

fn shrunk_program() -> Shrunk {
    shrink(&read("shrink/program"), &with_map("shrink/program")).unwrap()
}

fn function<'a>(shrunk: &'a Shrunk, name: &str) -> Option<&'a Function> {
    shrunk.report.functions.iter().find(|function| function.name.as_deref() == Some(name))
}

#[test]
fn equal_functions_share_an_address_unless_it_is_taken() {
    let shrunk = shrunk_program();
    let image = Image::parse(&shrunk.bytes).unwrap();
    let at = |name| symbol(&image, name);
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
    let pointer = symbol(&image, "_relative_pointer");
    assert_eq!(pointer.offset((image.word_at(pointer).unwrap() as i32).into()), symbol(&image, "_pointed_at"));
    assert_eq!(image.word_at(symbol(&image, "_padded") + 4), Some(NOP));
    assert_eq!(function(&shrunk, "_padded").unwrap().rigid, Some(Reason::Assembly));
}

#[test]
fn what_dyld_and_the_kernel_start_follows_its_function() {
    const PC: usize = 16 + 32 * 8;
    let mut data = read("shrink/entries");
    let image = Image::parse(&data).unwrap();
    let (header, [by_routines, by_thread]) =
        (image.header, ["_by_routines", "_by_thread"].map(|name| symbol(&image, name)));
    // No linker writes these two commands beside __init_offsets.
    let (routines, thread) = (32 + header.sizeofcmds as usize, 32 + header.sizeofcmds as usize + 72);
    let counts = [header.ncmds + 2, header.sizeofcmds + 72 + 288];
    for (start, fields) in
        [(16, &counts[..]), (routines, &[LC_ROUTINES_64, 72]), (thread, &[LC_UNIXTHREAD, 288, 6, 68])]
    {
        (start..).step_by(4).zip(fields).for_each(|(at, &field)| _ = data.pwrite_with(field, at, LE).unwrap());
    }
    data.pwrite_with(by_routines.0, routines + 8, LE).unwrap();
    data.pwrite_with(by_thread.0, thread + PC, LE).unwrap();

    let shrunk = shrink(&data, &Options::default()).unwrap();
    let [old, new] = [&data, &shrunk.bytes].map(|data| {
        let image = Image::parse(data).unwrap();
        let field = |kind, at| Addr(image.command(kind).unwrap().bytes.pread_with(at, LE).unwrap());
        let offset = image.word_at(image.section("__TEXT", "__init_offsets").unwrap().addr).unwrap();
        let stored = [image.base() + offset.into(), field(LC_ROUTINES_64, 8), field(LC_UNIXTHREAD, PC)];
        assert_eq!(stored, ["_by_offset", "_by_routines", "_by_thread"].map(|name| symbol(&image, name)));
        stored
    });
    assert!(old.iter().zip(&new).all(|(old, new)| old != new), "each has moved");
}

#[test]
fn a_jump_table_is_rewritten_only_with_the_objects() {
    let name = "sample/hazards/shrink-jump-table-byte";
    let known = shrink(&read(name), &with_map(name)).unwrap();
    assert_eq!((known.report.jump_tables, function(&known, "_switch").unwrap().size.saved()), (1, 20));
    let image = Image::parse(&known.bytes).unwrap();
    let table = image.bytes_from(symbol(&image, "_neighbour").offset(-4)).unwrap();
    assert_eq!(table[..8], [4, 0, 6, 2, 3, 6, 9, 3], "each case is now two instructions, and the neighbour is intact");

    let alone = shrink(&read(name), &Options::default()).unwrap();
    assert_eq!(function(&alone, "_switch").unwrap().rigid, Some(Reason::JumpTable));
}

#[test]
fn every_kind_of_image_shrinks_with_every_pass() {
    for name in SAMPLE_LINKS.map(|name| format!("sample/{name}")) {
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
fn what_would_be_lost_or_left_stale_is_refused() {
    let refusal = |data: &[u8]| shrink(data, &Options::default()).err().unwrap().to_string();
    let mut data = read("sample/ios");
    assert!(refusal(&[&data[..], b"payload"].concat()).contains("7 bytes follow __LINKEDIT"));
    let command = Image::parse(&data).unwrap().command(goblin::mach::load_command::LC_UUID).unwrap().offset;
    let mut mapped_zero = data.clone();
    mapped_zero[Image::parse(&data).unwrap().segments[0].header_offset + 48] = 1;
    assert!(refusal(&mapped_zero).contains("__PAGEZERO"));
    let mut fixed = data.clone();
    fixed[26] &= !0x20; // MH_PIE
    assert!(refusal(&fixed).contains("fixed address"));
    data[command] = 0x3a;
    assert!(refusal(&data).contains("load command 0x3a"));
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
