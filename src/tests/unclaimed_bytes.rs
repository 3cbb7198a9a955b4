//! `shrink` refuses a payload wherever a packer can put one, and accepts what Apple's tools leave behind.

use goblin::mach::load_command::*;
use scroll::{LE, Pread, Pwrite};

use super::support::read;
use crate::read::signature::{HashKind, Signature};
use crate::read::{Image, Symbols, fat};
use crate::shrink::{Options, shrink};
use crate::sign::Fresh;

const PAYLOAD: &[u8] = b"echo payload\0\0\0\0";

fn grow(data: &mut [u8], at: usize, by: usize) {
    data.pwrite_with(data.pread_with::<u32>(at, LE).unwrap() + by as u32, at, LE).unwrap();
}

/// Adds `bytes` to the end of the file and of `__LINKEDIT`.
fn append(data: &mut Vec<u8>, bytes: &[u8]) {
    let segment = Image::parse(data).unwrap().segments.last().unwrap().header_offset;
    [32, 48].into_iter().for_each(|field| grow(data, segment + field, bytes.len()));
    data.extend_from_slice(bytes);
}

/// A fixture with its signature and that command zeroed, so that it can be edited.
fn unsigned(name: &str) -> Vec<u8> {
    let mut data = read(name);
    let image = Image::parse(&data).unwrap();
    if let Some(signature) = Signature::read(&image).unwrap() {
        let (space, command) = (signature.space, image.command(LC_CODE_SIGNATURE).unwrap().offset);
        let (count, size) = (image.header.ncmds, image.header.sizeofcmds);
        data[space].fill(0);
        data[command..][..16].fill(0);
        data.pwrite_with(count - 1, 16, LE).unwrap();
        data.pwrite_with(size - 16, 20, LE).unwrap();
    }
    data
}

/// Moves a table to the end of the file, where `tail` follows it within its size.
fn with_tail(name: &str, kind: u32, field: usize, tail: &[u8]) -> Vec<u8> {
    let mut data = unsigned(name);
    let at = Image::parse(&data).unwrap().command(kind).unwrap().offset + field;
    let [offset, size] = [at, at + 4].map(|at| data.pread_with::<u32>(at, LE).unwrap() as usize);
    let table = [&data[offset..][..size], tail].concat();
    data[offset..][..size].fill(0);
    let end = data.len() as u32;
    data.pwrite_with(end, at, LE).unwrap();
    grow(&mut data, at + 4, tail.len());
    append(&mut data, &table);
    data
}

fn is_refused(data: &[u8]) -> bool {
    shrink(data, &Options::default())
        .inspect_err(|error| assert!(error.to_string().contains("payload"), "{error}"))
        .is_err()
}

#[test]
fn a_table_may_end_in_zeros_and_in_nothing_else() {
    let opcodes = [8, 16, 32, 40].map(|field| ("sample/lld-nohints", LC_DYLD_INFO_ONLY, field));
    let others = [(LC_DYLD_CHAINED_FIXUPS, 8), (LC_DYLD_EXPORTS_TRIE, 8), (LC_FUNCTION_STARTS, 8), (LC_SYMTAB, 16)];
    for (name, kind, field) in opcodes.into_iter().chain(others.map(|(kind, field)| ("sample/ios", kind, field))) {
        assert!(!is_refused(&with_tail(name, kind, field, &[0; 16])), "{kind:#x} {field}");
        assert!(is_refused(&with_tail(name, kind, field, PAYLOAD)), "{kind:#x} {field}");
    }
}

#[test]
fn the_end_of_an_earlier_export_trie_is_no_payload() {
    // The rest of an edge, a node with two edges, and an export.
    let litter = b"ount\0\x21\0\x02_open\0\x25_close\0\x29\x03\0\x80\x01\0\0\0\0\0\0";
    assert!(!is_refused(&with_tail("sample/ios", LC_DYLD_EXPORTS_TRIE, 8, litter)));
    assert!(is_refused(&with_tail("sample/ios", LC_DYLD_EXPORTS_TRIE, 8, &[&litter[..], PAYLOAD].concat())));
}

#[test]
fn a_name_that_no_symbol_uses_is_no_payload() {
    assert!(!is_refused(&with_tail("sample/ios", LC_SYMTAB, 16, b"_gone\0-[Gone too:]\0")));
    assert!(is_refused(&with_tail("sample/ios", LC_SYMTAB, 16, b"_has_no_end")));

    let mut data = unsigned("sample/ios");
    let symbols = Symbols::parse(&Image::parse(&data).unwrap()).unwrap();
    let index = symbols.iter().position(|symbol| symbols.name(&symbol).len() > 4).unwrap();
    let entry = data.element_offset(&symbols.entries[index][0]).unwrap();
    let name = data.element_offset(&symbols.name(&symbols.get(index).unwrap())[0]).unwrap();
    data.pwrite_with(1u32, entry, LE).unwrap();
    assert!(!is_refused(&data));
    data[name..][..4].copy_from_slice(b"ls /");
    assert!(is_refused(&data));
}

#[test]
fn one_byte_outside_every_section_is_refused() {
    let mut data = unsigned("sample/ios");
    append(&mut data, &[0; 8]);
    assert!(!is_refused(&data));
    let image = Image::parse(&data).unwrap();
    let filled: Vec<_> = image.sections.iter().filter(|section| !section.data.is_empty()).collect();
    let ends = filled.iter().map(|section| section.offset + section.data.len());
    let gaps: Vec<_> = ends.filter(|&end| filled.iter().all(|section| section.offset != end)).collect();
    assert!(gaps.len() > 3, "three segments have slack, and some section has padding after it");
    for offset in gaps.into_iter().chain([filled[0].offset - 1, data.len() - 1]) {
        let mut data = data.clone();
        data[offset] = 1;
        assert!(is_refused(&data), "{offset:#x}");
    }
}

#[test]
fn the_slack_of_the_unwind_table_is_no_place_for_a_payload() {
    let mut data = unsigned("sample/ios");
    let image = Image::parse(&data).unwrap();
    let table = image.section("__TEXT", "__unwind_info").unwrap();
    let (size_field, end) = (table.header_offset + 40, table.offset + table.data.len());
    grow(&mut data, size_field, PAYLOAD.len());
    assert!(!is_refused(&data));
    data[end..][..PAYLOAD.len()].copy_from_slice(PAYLOAD);
    assert!(is_refused(&data));
}

#[test]
fn a_signature_may_be_followed_by_the_hashes_of_an_earlier_one() {
    const ROOM: usize = 64;
    let mut data = read("sample/lld-nohints");
    let image = Image::parse(&data).unwrap();
    let (command, start) =
        (image.command(LC_CODE_SIGNATURE).unwrap().offset, Signature::read(&image).unwrap().unwrap().space.start);
    let (fresh, old_size) = (Fresh::linker(b"a"), data.len() - start);
    let growth = fresh.size(start) + ROOM - old_size;
    grow(&mut data, command + 12, growth);
    append(&mut data, &vec![0; growth]);
    data[start..].fill(0);
    fresh.sign(&mut data).unwrap();
    assert!(!is_refused(&data));

    let signature = Signature::read(&Image::parse(&data).unwrap()).unwrap().unwrap();
    let end = signature.blobs.last().map(|blob| blob.offset + blob.bytes.len()).unwrap();
    let hash = HashKind::Sha256.of(&data[4096..8192]);
    data[end..][..32].copy_from_slice(&hash);
    assert!(!is_refused(&data));
    data[end..][..PAYLOAD.len()].copy_from_slice(PAYLOAD);
    assert!(is_refused(&data));
}

#[test]
fn bytes_between_slices_are_refused() {
    let mut data = read("sample/fat");
    let last = fat::slices(&data).unwrap().iter().map(|slice| slice.offset).max().unwrap();
    assert!(!is_refused(&data));
    data[last - 1] = 1;
    assert!(is_refused(&data));
}

#[test]
fn an_empty_split_seg_table_is_no_obstacle() {
    let mut data = unsigned("sample/ios");
    let image = Image::parse(&data).unwrap();
    let [empty, filled] = [LC_DATA_IN_CODE, LC_FUNCTION_STARTS].map(|kind| image.command(kind).unwrap().offset);
    data.pwrite_with(LC_SEGMENT_SPLIT_INFO, empty, LE).unwrap();
    assert!(!is_refused(&data));
    data.pwrite_with(LC_DATA_IN_CODE, empty, LE).unwrap();
    data.pwrite_with(LC_SEGMENT_SPLIT_INFO, filled, LE).unwrap();
    assert!(shrink(&data, &Options::default()).err().unwrap().to_string().contains("split-seg"));
}
