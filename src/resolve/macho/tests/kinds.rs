//! Every row of the table against the bytes of lld and ld64, and then against our own images.
//!
//! The listing says which row and addend each relocation has. All addresses come from the image
//! under test, by name, so the three linkers need not agree on a layout.

use goblin::mach::constants::{S_NON_LAZY_SYMBOL_POINTERS, S_SYMBOL_STUBS, S_THREAD_LOCAL_VARIABLE_POINTERS};

use super::*;
use crate::read::indirect_symbols;
use crate::read::link_inputs::Object;
use crate::reloc::{Kind, Operands, Origin, Via, macho_arm64, macho_x86_64};
use crate::resolve::{Entry, Fixups};

/// The stub or slot for a name, from the indirect symbol table.
fn indirect(image: &Image, kinds: &[u32], name: &[u8]) -> Addr {
    let (symbols, table) = (Symbols::parse(image).unwrap(), indirect_symbols(image).unwrap());
    for section in image.sections.iter().filter(|section| kinds.contains(&section.kind())) {
        let stride = if section.kind() == S_SYMBOL_STUBS { section.header.reserved2.into() } else { 8 };
        for index in 0..section.size / stride {
            let entry = u32::from_le_bytes(table[section.header.reserved1 as usize + index as usize]);
            if symbols.get(entry as usize).is_some_and(|symbol| symbols.name(&symbol) == name) {
                return section.addr + index * stride;
            }
        }
    }
    panic!("nothing stands for {}", name.escape_ascii())
}

/// The address of a symbol, or of the fixture's part of a section.
fn locate(image: &Image, name: &[u8]) -> Addr {
    match str::from_utf8(name).unwrap().split_once(',') {
        Some((segment, "__anonymous")) => image.section(segment, "__anonymous").unwrap().addr,
        Some((_, section)) => address(image, format!("_at{section}")),
        None => address(image, name),
    }
}

fn operands_in(image: &Image, entry: &Entry, linker: &str) -> Operands {
    let mut operands = Operands { p: locate(image, entry.section) + entry.offset, ..entry.operands };
    operands.s = match entry.through {
        Some("stub") => indirect(image, &[S_SYMBOL_STUBS], entry.referent),
        _ => locate(image, entry.referent),
    };
    if *entry.kind == macho_arm64::POINTER_TO_GOT64 {
        // lld refuses this kind. ld64 writes the referent where <mach-o/arm64/reloc.h> asks for its slot.
        let got = image.section("__DATA_CONST", "__got").unwrap();
        let slot = got.data.chunks(8).position(|slot| slot == operands.s.0.to_le_bytes());
        operands.g = if linker == "ld64" { operands.s } else { got.addr + 8 * slot.unwrap() as u64 };
    } else if matches!(entry.kind.via, Via::Got | Via::ThreadLocal) {
        operands.g = indirect(image, &[S_NON_LAZY_SYMBOL_POINTERS, S_THREAD_LOCAL_VARIABLE_POINTERS], entry.referent);
    }
    if entry.kind.formula.origin == Origin::Named("TLS") {
        operands.origin = address(image, "_at__thread_data");
    } else if let Some(minus) = entry.minus {
        operands.origin = locate(image, minus);
    }
    operands
}

/// Returns the rows that it checked.
fn check(arch: &str, linker: &str) -> Vec<&'static Kind> {
    let name = format!("kinds-{arch}-{linker}");
    let inputs = [format!("{name}.o"), format!("absolute-{arch}.o"), "libSystem.tbd".into()].map(|name| fixture(&name));
    let theirs = fs::read(fixture(&name)).unwrap();
    let ours = link(&inputs, &Options { fixups: Some(Fixups::Opcodes), ..Options::default() });
    let images = [Image::parse(&theirs).unwrap(), Image::parse(&ours).unwrap()];
    let object = fs::read(&inputs[0]).unwrap();
    let text_size = Object::parse(&object).unwrap().image.section("__TEXT", "__text").unwrap().size as usize;
    let mut texts =
        images.each_ref().map(|image| image.bytes_from(address(image, "_main")).unwrap()[..text_size].to_vec());
    let mut rows = Vec::new();
    let check_entry = |entry: &Entry| {
        for ((image, text), who) in images.iter().zip(&mut texts).zip([linker, "macho-opt"]) {
            let operands = operands_in(image, entry, who);
            let mut expected = entry.after.to_vec();
            entry.kind.apply(&mut expected, 0, &operands).unwrap();
            assert_eq!(image.bytes_from(operands.p).unwrap()[..expected.len()], expected, "{who}: {entry:?}");
            if entry.section == b"__TEXT,__text" {
                entry.kind.field.write(text, entry.offset as usize, 0).unwrap();
            }
        }
        rows.push(entry.kind);
    };
    resolve::list(&inputs, &Options::default(), |listing| listing.for_each(check_entry)).unwrap();
    assert_eq!(texts[0], texts[1], "{name}: outside the fields, the opcodes differ");
    rows
}

#[track_caller]
fn check_rows(arch: &str, wanted: impl Iterator<Item = &'static Kind>) {
    let checked = [check(arch, "lld"), check(arch, "ld64")].concat();
    let missed: Vec<_> = wanted.filter(|row| !checked.contains(row)).collect();
    assert!(missed.is_empty(), "no fixture has {missed:#?}");
}

#[test]
fn every_arm64_row_gives_a_real_linkers_bytes() {
    // A slot is a pointer, so a load from one has that scale.
    let loads = [&macho_arm64::GOT_LOAD_PAGEOFF12[3], &macho_arm64::TLVP_LOAD_PAGEOFF12[3]];
    check_rows("arm64", macho_arm64::ROWS.iter().copied().chain(&macho_arm64::PAGEOFF12).chain(loads));
}

#[test]
fn every_x86_64_row_gives_a_real_linkers_bytes() {
    check_rows("x86_64", macho_x86_64::ROWS.iter().copied());
}
