//! Damaged files are refused with their cause. Each case is a fixture with a field or two changed.

use goblin::mach::load_command::LC_SYMTAB;

use super::support::read;
use crate::optimize::optimize;
use crate::read::{Image, Symbols};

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
