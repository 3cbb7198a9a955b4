//! Damaged files are refused with their cause. Each case is a fixture with a field or two changed.
//! Seeded damage to the files that accompany an image must give a result or an error, and never a panic.

use std::fs;

use fastrand::Rng;
use goblin::mach::load_command::LC_SYMTAB;
use tempfile::NamedTempFile;
use twox_hash::XxHash3_128;

use super::support::{read, testdata};
use crate::certificate::Certificate;
use crate::optimize::optimize;
use crate::preserve::{Preserved, Source};
use crate::read::{Image, Symbols};
use crate::release::StandIn;
use crate::shrink::{Options, SymbolList, shrink};
use crate::verify::{Evidence, files_with};

const PROGRAM: &str = "shrink/program";

// Where fields lie in a segment's command, and in a section's header.
const VM_ADDR: usize = 24;
const VM_SIZE: usize = 32;
const FILE_OFFSET: usize = 40;
const ADDR: usize = 32;
const SIZE: usize = 40;
const OFFSET: usize = 48;

/// A fixture with the bytes that `change` gives at the offset that it gives.
fn changed<const N: usize>(fixture: &str, change: impl FnOnce(&Image) -> (usize, [u8; N])) -> Vec<u8> {
    let mut file = read(fixture);
    let (offset, bytes) = change(&Image::parse(&file).unwrap());
    file[offset..][..N].copy_from_slice(&bytes);
    file
}

#[track_caller]
fn assert_refused<const N: usize>(cause: &str, change: impl FnOnce(&Image) -> (usize, [u8; N])) {
    let error = optimize(&changed("sample/lld", change), &Default::default()).err().expect("it was accepted");
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn sections_must_lie_apart() {
    assert_refused("section __TEXT,__text overlaps section __TEXT,__stubs in the file", |image| {
        let text = &image.sections[0];
        (text.header_offset + SIZE, (text.size + 4).to_le_bytes())
    });
    assert_refused("__text overlaps the load commands", |image| (image.sections[0].header_offset + OFFSET, [32, 0]));
    assert_refused("in memory", |image| {
        let (zeros, data) = (image.sections.last().unwrap(), image.section("__DATA", "__data").unwrap());
        assert!(zeros.is_zerofill());
        (zeros.header_offset + ADDR, data.addr.0.to_le_bytes())
    });
}

#[test]
fn segments_must_lie_apart() {
    let data = |image: &Image| image.segment("__DATA").unwrap().header_offset;
    assert_refused("segment __TEXT overlaps segment __DATA in the file", |image| (data(image) + FILE_OFFSET, [0; 8]));
    assert_refused("segment __TEXT overlaps segment __DATA in memory", |image| {
        (data(image) + VM_ADDR, image.base().0.to_le_bytes())
    });
    assert_refused("__DATA is larger in the file than in memory", |image| (data(image) + VM_SIZE, 8u64.to_le_bytes()));
}

#[test]
fn a_section_must_be_where_its_segment_maps_it() {
    for distance in [8, -0x4000, 0x4000] {
        assert_refused("__DATA,__data is not where its segment maps it", |image| {
            let data = image.section("__DATA", "__data").unwrap();
            (data.header_offset + ADDR, data.addr.offset(distance).0.to_le_bytes())
        });
    }
}

#[test]
fn one_long_name_is_read_but_not_thousands_of_times() {
    let parse = |count: u32| {
        const LEN: u32 = 1 << 20;
        let mut file = changed("sample/lld", |image| {
            let (command, end) = (image.command(LC_SYMTAB).unwrap(), image.data.len() as u32);
            // The symbols' offset and count, then the strings' offset and size.
            let fields = [end + LEN, count, end, LEN].map(u32::to_le_bytes);
            (command.offset + 8, <[u8; 16]>::try_from(fields.as_flattened()).unwrap())
        });
        file.extend(vec![b'a'; LEN as usize]);
        file.extend(vec![0; count as usize * 16]);
        Symbols::parse(&Image::parse(&file).unwrap()).map(drop)
    };
    parse(2).unwrap();
    assert!(parse(1000).unwrap_err().to_string().contains("the names add up"));
}

/// Runs `accepts` on damaged copies of a file, and requires that it both accepts and refuses some.
/// `DAMAGE_FACTOR` in the environment multiplies the number of copies.
#[track_caller]
fn run_on_damaged(whole: &[u8], copies: usize, damage: fn(&mut Vec<u8>, &mut Rng), accepts: impl Fn(&[u8]) -> bool) {
    assert!(accepts(whole));
    let copies = copies * std::env::var("DAMAGE_FACTOR").map_or(1, |factor| factor.parse().unwrap());
    let mut random = Rng::with_seed(17);
    let accepted = (0..copies).filter(|_| {
        let mut copy = whole.to_vec();
        damage(&mut copy, &mut random);
        accepts(&copy)
    });
    let accepted = accepted.count();
    assert!(0 < accepted && accepted < copies, "{accepted} of {copies} were accepted");
}

/// Replaces a few bytes by others that mean something in one of the text formats.
fn damage_text(text: &mut Vec<u8>, random: &mut Rng) {
    let marks: [&[u8]; 14] =
        [b"", b"\0", b"\r", b"\n", b" ", b"#", b":", b".o:", b"(", b"\"", b"'", b"\\", b"@", b"\xef\xbb"];
    let start = random.usize(..text.len());
    let end = text.len().min(start + random.usize(..4));
    text.splice(start..end, random.choice(marks).unwrap().iter().copied());
}

/// Moves one hexadecimal number a little or a lot. Random text would seldom get past the parser.
fn damage_number(text: &mut Vec<u8>, random: &mut Rng) {
    let starts: Vec<_> = memchr::memmem::find_iter(text, b"0x").map(|at| at + 2).collect();
    let start = random.choice(starts).unwrap();
    let digits = start..start + text[start..].iter().take_while(|byte| byte.is_ascii_hexdigit()).count();
    let old = u64::from_str_radix(str::from_utf8(&text[digits.clone()]).unwrap(), 16).unwrap();
    let new = [0, old ^ 1, old + 4, old.wrapping_sub(4), old ^ 1 << random.u32(..34), (1 << 62) - 4, u64::MAX];
    text.splice(digits, format!("{:x}", random.choice(new).unwrap()).into_bytes());
}

/// Changes one number after a sidecar's header, and mends the checksum so that the parser sees the change.
fn damage_sidecar(file: &mut Vec<u8>, random: &mut Rng) {
    const HEADER: usize = 16;
    file.truncate(file.len() - size_of::<u128>());
    let at = random.usize(HEADER..file.len());
    // The numbers are in LEB128, so a run of bytes with the top bit set makes a large one.
    let large = [vec![0xff; random.usize(1..10)], vec![1]].concat();
    let new = [vec![0], vec![file[at] ^ 1 << random.u8(..8)], large];
    file.splice(at..=at, random.choice(new).unwrap());
    file.extend(XxHash3_128::oneshot(file).to_le_bytes());
}

fn map_of_program() -> Source {
    Source::Map(testdata(&format!("{PROGRAM}.map")))
}

#[test]
fn a_damaged_address_map_never_panics() {
    let before = read(PROGRAM);
    let preserved = Preserved::load(&Image::parse(&before).unwrap(), &map_of_program()).unwrap();
    let shrunk = shrink(&before, &Options { source: Some(map_of_program()), outline: true, ..Options::default() });
    let (after, text) = shrunk.map(|shrunk| (shrunk.bytes, shrunk.certificate.to_string())).unwrap();
    run_on_damaged(text.as_bytes(), 200, damage_text, |text| Certificate::parse(text).is_ok());
    run_on_damaged(text.as_bytes(), 100, damage_number, |text| {
        Certificate::parse(text).is_ok_and(|certificate| {
            let evidence = Evidence { preserved: Some(&preserved), certificate: Some(&certificate) };
            files_with(&before, &after, evidence).is_ok()
        })
    });
}

#[test]
fn a_damaged_order_file_or_hot_list_never_panics() {
    let (image, text) = (read(PROGRAM), b"# At launch\r\narm64:_main\nx86_64:_different\nlib.a(b.o):taken_b\n");
    run_on_damaged(text, 2000, damage_text, |text| SymbolList::parse(text).is_ok());
    run_on_damaged(text, 20, damage_text, |text| {
        let options =
            |list: SymbolList| Options { order: list.clone(), hot: list, outline: true, ..Options::default() };
        SymbolList::parse(text).and_then(|list| shrink(&image, &options(list))).is_ok()
    });
}

#[test]
fn a_damaged_sidecar_with_a_true_checksum_never_panics() {
    let (before, file) = (read(PROGRAM), NamedTempFile::new().unwrap());
    let image = Image::parse(&before).unwrap();
    let sidecar = Preserved::load(&image, &map_of_program()).unwrap().to_sidecar(&image).unwrap();
    let options = Options { source: Some(Source::Sidecar(file.path().into())), ..Options::default() };
    run_on_damaged(&sidecar, 100, damage_sidecar, |sidecar| {
        fs::write(&file, sidecar).unwrap();
        shrink(&before, &options).is_ok()
    });
}

#[test]
fn a_damaged_response_file_never_panics() {
    let file = NamedTempFile::new().unwrap();
    let text = b"-o \"a b\" c\\ d.o 'e.o'\r\n-Wl,--macho-opt-shrink,-x -Xlinker --macho-opt-linker=ld\n";
    // Any text is a list of words, so a copy counts as accepted only if the flag is still found in it.
    run_on_damaged(text, 300, damage_text, |text| {
        fs::write(&file, text).unwrap();
        let link = StandIn::parse(&[format!("@{}", file.path().display()).into()], None, None);
        link.unwrap().unwrap().flags == ["--shrink"]
    });
}
