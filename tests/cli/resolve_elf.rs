//! `resolve` on 32-bit ARM ELF and on Factor code blocks. `scripts/fixtures/resolve-elf` makes the
//! fixtures, and `scripts/check-resolve-elf` runs linked programs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use goblin::elf::reloc as r;
use goblin::elf::section_header::{SHF_ALLOC, SHF_EXECINSTR, SHF_TLS};
use macho_opt::resolve::factor::{Class, CodeBlock, Cpu, Literal, Relocation, Symbols, Type};
use macho_opt::resolve::{self, Comparison, Options};
use macho_opt::{Addr, ErrorKind};

use crate::support::{Run, assert_snapshot, command, finish, run, testdata};

const FAR: &str = "--define=far_function=0x8000001";

fn fixture(name: &str) -> PathBuf {
    testdata("resolve-elf").join(name)
}

/// Runs `resolve` among the fixtures.
fn resolve_here(args: &[&str]) -> Run {
    finish(command().current_dir(fixture("")).arg("resolve").args(args))
}

fn compare(object: &str, image: &Path, map: &str) -> macho_opt::Result<Comparison> {
    resolve::compare(&[fixture(object)], image, &fixture(map))
}

fn from_hex(text: &str) -> Vec<u8> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn agrees_with_lld_on_every_kind_that_it_has() {
    let program = compare("kinds.o", &fixture("kinds"), "kinds.map").unwrap();
    let library = compare("library.o", &fixture("library.so"), "library.so.map").unwrap();
    let mut text = Vec::new();
    for comparison in [program, library] {
        assert_eq!((comparison.mismatches.len(), comparison.uncompared), (0, 0), "{comparison:#?}");
        comparison.write_text(&mut text).unwrap();
    }
    assert_snapshot("resolve-elf-against", &String::from_utf8(text).unwrap());
}

#[test]
fn agrees_with_the_assembler_on_the_kinds_that_lld_lacks() {
    let listing = resolve_here(&["assembled.o", "--define", "small=0x42", "--json"]).expect(0).json();
    let after: String =
        listing["relocations"].as_array().unwrap().iter().map(|row| row["after"].as_str().unwrap()).collect();
    assert_eq!(after, fs::read_to_string(fixture("assembled.hex")).unwrap().trim());
}

/// The file offset and address of every field that the object has in the image's code and data.
fn fields(object: &str, image: &[u8], map: &str) -> Vec<(usize, Addr)> {
    let (object, map) = (fs::read(fixture(object)).unwrap(), fs::read_to_string(fixture(map)).unwrap());
    let (object, image) = (Elf::parse(&object).unwrap(), Elf::parse(image).unwrap());
    let mut fields = Vec::new();
    for (table, records) in &object.shdr_relocs {
        let section = &object.section_headers[object.section_headers[*table].sh_info as usize];
        let name = format!(".o:({})", &object.shdr_strtab[section.sh_name]);
        let Some(row) = map.lines().find(|row| row.ends_with(&name)) else { continue };
        let start = u64::from_str_radix(row.split_whitespace().next().unwrap(), 16).unwrap();
        for record in records.iter().filter(|record| !matches!(record.r_type, r::R_ARM_NONE | r::R_ARM_V4BX)) {
            let place = start + record.r_offset;
            let output = image
                .section_headers
                .iter()
                .rfind(|output| output.vm_range().contains(&(place as usize)) && output.is_alloc())
                .unwrap();
            fields.push(((place - output.sh_addr + output.sh_offset) as usize, Addr(place)));
        }
    }
    fields
}

#[test]
fn catches_any_single_changed_field() {
    let folder = tempfile::tempdir().unwrap();
    let changed = folder.path().join("changed");
    for (object, image, map) in [("kinds.o", "kinds", "kinds.map"), ("library.o", "library.so", "library.so.map")] {
        let original = fs::read(fixture(image)).unwrap();
        let fields = fields(object, &original, map);
        assert!(fields.len() > 10);
        for ((offset, place), bit) in fields.into_iter().flat_map(|field| [1, 2, 4, 8].map(|bit| (field, bit))) {
            let mut bytes = original.clone();
            bytes[offset] ^= bit;
            fs::write(&changed, bytes).unwrap();
            let places: Vec<_> =
                compare(object, &changed, map).unwrap().mismatches.iter().map(|found| found.place).collect();
            assert_eq!(places, [place], "{image}, bit {bit}");
        }
    }
}

#[test]
fn catches_a_changed_unwind_entry_and_exits_with_1() {
    let folder = tempfile::tempdir().unwrap();
    let (changed, mut bytes) = (folder.path().join("changed"), fs::read(fixture("kinds")).unwrap());
    let table = Elf::parse(&bytes)
        .unwrap()
        .program_headers
        .iter()
        .find(|segment| segment.p_type == 0x7000_0001)
        .unwrap()
        .p_offset;
    bytes[table as usize] ^= 4;
    fs::write(&changed, bytes).unwrap();
    let report = resolve_here(&["kinds.o", "--against", changed.to_str().unwrap(), "--map", "kinds.map"]).expect(1);
    assert!(report.stdout.contains("R_ARM_PREL31 to .text.arm: the unwind table has no entry"), "{}", report.stdout);
}

#[test]
fn refuses_a_map_or_an_object_of_another_link() {
    let other_map = compare("kinds.o", &fixture("kinds"), "library.so.map").unwrap_err();
    let other_object = compare("library.o", &fixture("kinds"), "kinds.map").unwrap_err();
    assert_eq!((other_map.kind(), other_object.kind()), (ErrorKind::Mismatch, ErrorKind::Mismatch));
}

#[test]
fn reads_a_map_saved_with_crlf_and_a_byte_order_mark() {
    let folder = tempfile::tempdir().unwrap();
    let (saved, text) = (folder.path().join("map"), fs::read_to_string(fixture("kinds.map")).unwrap());
    fs::write(&saved, format!("\u{feff}{}", text.replace('\n', "\r\n\r\n"))).unwrap();
    let report = |map: &str| resolve_here(&["kinds.o", "--against", "kinds", "--map", map]).expect(0).stdout;
    assert_eq!(report(saved.to_str().unwrap()), report("kinds.map"));
}

#[test]
fn lists_each_relocation() {
    assert_snapshot("resolve-elf-listing", &resolve_here(&["kinds.o", "library.so", FAR]).expect(0).stdout);
    let moved = resolve_here(&["library.o", "--dylib", "--base", "0x500000", "--json"]).expect(0).json();
    assert_eq!(moved["count"], moved["relocations"].as_array().unwrap().len());
    assert_snapshot("resolve-elf-row", &format!("{:#}", moved["relocations"][0]));
}

#[test]
fn a_library_gets_the_dynamic_relocations_that_lld_gives_it() {
    let dynamic_relocations = |path: &Path| {
        let bytes = fs::read(path).unwrap();
        let elf = Elf::parse(&bytes).unwrap();
        let name = |symbol| elf.dynstrtab[elf.dynsyms.get(symbol).unwrap().st_name].to_owned();
        elf.dynrels
            .iter()
            .chain(elf.pltrelocs.iter())
            .map(|record| (record.r_type, name(record.r_sym)))
            .collect::<BTreeSet<_>>()
    };
    let folder = tempfile::tempdir().unwrap();
    let ours = folder.path().join("library.so");
    run(&[&"resolve", &fixture("library.o"), &"--dylib", &"-o", &ours]).expect(0);
    assert_eq!(dynamic_relocations(&ours), dynamic_relocations(&fixture("library.so")));
    assert_eq!(dynamic_relocations(&ours).len(), 8);
}

#[test]
fn errors_say_what_and_where_and_write_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let cases: [&[&str]; 10] = [
        &["kinds.o"],
        &["library.o", "library.o"],
        &["library.o"],
        &["assembled.o", "--define", "small=0x200", "--define", "_start=0"],
        &["kinds.o", "library.so", FAR, "--dylib"],
        &["old.o", "--define", "target=0x20000"],
        &["old.o", "--define", "target=0x800001"],
        &["library.o", "--fixups", "chained"],
        &["library.o", "call.block"],
        &["library.o", "--base", "0x1001"],
    ];
    let fail = |args: &[&str]| {
        format!(
            "{}\n{}",
            args.join(" "),
            resolve_here(&[args, &["-o", out.to_str().unwrap()]].concat()).expect(2).stderr
        )
    };
    assert_snapshot("resolve-elf-errors", &cases.map(fail).join("\n"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn never_writes_over_an_input() {
    let folder = tempfile::tempdir().unwrap();
    let object = folder.path().join("library.o");
    fs::copy(fixture("library.o"), &object).unwrap();
    run(&[&"resolve", &object, &"--dylib", &"-o", &folder.path().join("./library.o")]).expect(2);
    assert_eq!(fs::read(object).unwrap(), fs::read(fixture("library.o")).unwrap());
}

#[test]
fn thread_local_code_is_refused() {
    const FLAGS_FIELD: usize = 8;
    let (folder, original) = (tempfile::tempdir().unwrap(), fs::read(fixture("library.o")).unwrap());
    let (object, elf) = (folder.path().join("library.o"), Elf::parse(&original).unwrap());
    let code = elf.section_headers.iter().position(|header| header.is_executable()).unwrap();
    let place = elf.header.e_shoff as usize + code * usize::from(elf.header.e_shentsize) + FLAGS_FIELD;
    let mut damaged = original.clone();
    damaged[place..][..4].copy_from_slice(&(SHF_TLS | SHF_ALLOC | SHF_EXECINSTR).to_le_bytes());
    fs::write(&object, damaged).unwrap();
    let refusal = run(&[&"resolve", &object, &"--dylib", &"-o", &folder.path().join("out")]).expect(2);
    assert!(refusal.stderr.contains("thread-local section must be loaded, and hold no code"), "{}", refusal.stderr);
}

#[test]
fn damaged_inputs_never_panic() {
    let folder = tempfile::tempdir().unwrap();
    let names = ["kinds.o", "library.so", "kinds", "kinds.map", "call.block"];
    let paths = names.map(|name| folder.path().join(name));
    let originals = names.map(|name| fs::read(fixture(name)).unwrap());
    paths.iter().zip(&originals).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    let options = Options { defines: vec![("far_function".into(), Addr(0x800_0001))], ..Options::default() };
    let (mut random, mut refused) = (fastrand::Rng::with_seed(5), 0);
    for round in 0..250 {
        let (victim, mut bytes) = (round % names.len(), originals[round % names.len()].clone());
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = [0, 0xff, bytes[at] ^ 1 << random.u32(..8), random.u8(..)][random.usize(..4)];
        }
        fs::write(&paths[victim], bytes).unwrap();
        let list =
            |inputs| resolve::list(inputs, &options, |listing| Ok(listing.write_json(&mut std::io::sink())?)).is_err();
        let link = || resolve::link(&paths[..2], &folder.path().join("out"), &options).is_err();
        let compare = || resolve::compare(&paths[..1], &paths[2], &paths[3]).is_err();
        refused += usize::from(match victim {
            0 => list(&paths[..2]) | link() | compare(),
            1 => link(),
            2 | 3 => compare(),
            _ => list(&paths[4..]),
        });
        fs::write(&paths[victim], &originals[victim]).unwrap();
    }
    assert!(refused > 25, "{refused}");
}

/// A block whose one entry reaches `start + distance`, if an entry of this type can.
fn block_reaching(
    cpu: Cpu,
    entry: Relocation,
    start: Addr,
    distance: i64,
    code: &[u8],
) -> Option<(CodeBlock, Symbols)> {
    let target = start.offset(distance);
    let (argument, name) = match entry.target {
        Type::Primitive => (7, "primitive:7"),
        Type::Dlsym => (1, "dlsym:libm:sin"),
        Type::Dispatch => (1, "dispatch:sin"),
        Type::Xt => (1, "xt:sin"),
        Type::Here => (i16::try_from(distance - i64::from(entry.offset)).ok()?.cast_unsigned(), ""),
        Type::Label => (distance.try_into().ok()?, ""),
        Type::Immediate => (0, ""),
        Type::StackChain => (0, "stack_chain"),
    };
    let literals = vec![Literal::Cell(target.0), Literal::Name("sin".into()), Literal::Name("libm".into())];
    let block =
        CodeBlock { cpu, code: code.into(), relocation: Relocation { argument, ..entry }.pack(cpu).into(), literals };
    Some((block, Symbols::from([(name.into(), target)])))
}

#[test]
fn every_factor_type_and_class_gives_the_assemblers_bytes() {
    let (table, mut covered) = (fs::read_to_string(fixture("factor.txt")).unwrap(), BTreeSet::new());
    for line in table.lines().skip(1) {
        let [cpu, class, start, offset, distance, code] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let cpu = *Cpu::ALL.iter().find(|known| known.name() == cpu).unwrap();
        let class = *Class::ALL.iter().find(|known| known.name() == class).unwrap();
        let (start, distance, assembled) = (Addr(start.parse().unwrap()), distance.parse().unwrap(), from_hex(code));
        for &target in Type::ALL {
            let entry = Relocation { target, class, argument: 0, offset: offset.parse().unwrap() };
            // Aim the field elsewhere first, so that the right bytes have to be written over wrong ones.
            let (mut elsewhere, symbols) = block_reaching(cpu, entry, start + 0x1_0000, 0x100, &assembled).unwrap();
            elsewhere.relocate(start + 0x1_0000, &symbols).unwrap();
            assert_ne!(elsewhere.code, assembled, "{line}");
            let Some((mut block, symbols)) = block_reaching(cpu, entry, start, distance, &elsewhere.code) else {
                continue;
            };
            block.relocate(start, &symbols).unwrap();
            assert_eq!(block.code, assembled, "{target:?}: {line}");
            covered.insert((target.name(), class.name()));
        }
    }
    assert_eq!(covered.len(), 8 * 9);
}

#[test]
fn a_factor_block_that_cannot_reach_is_left_as_it_was() {
    let entry = Relocation { target: Type::Xt, class: Class::RelativePpc2, argument: 0, offset: 0 };
    let (mut block, symbols) =
        block_reaching(Cpu::PowerPc, entry, Addr(0x1_0000), 0x7ffc, &[0x41, 0x82, 0, 0]).unwrap();
    block.relocate(Addr(0x1_0000), &symbols).unwrap();
    let error = block.relocate(Addr(0xfffc), &symbols).unwrap_err().to_string();
    assert_eq!(error, "code+0x0: RC_RELATIVE_PPC_2 to xt:sin: value 32768 is out of range [-32768, 32767]");
    assert_eq!(block.code, [0x41, 0x82, 0x7f, 0xfc]);
}

#[test]
fn factor_entries_are_packed_in_the_processors_byte_order() {
    let entry = Relocation { target: Type::Label, class: Class::RelativeArm3, argument: 0x1234, offset: 0x0a0b_0c0d };
    for (cpu, packed) in
        [(Cpu::Arm, [5, 6, 0x34, 0x12, 0xd, 0xc, 0xb, 0xa]), (Cpu::PowerPc, [0x12, 0x34, 6, 5, 0xa, 0xb, 0xc, 0xd])]
    {
        assert_eq!((entry.pack(cpu), Relocation::unpack(packed, cpu).unwrap()), (packed, entry));
    }
    assert!(Relocation::unpack([8, 0, 0, 0, 0, 0, 0, 0], Cpu::Arm).is_err());
    assert!(Relocation::unpack([0, 9, 0, 0, 0, 0, 0, 0], Cpu::Arm).is_err());
}

#[test]
fn a_factor_block_file_is_listed_and_moved() {
    assert_snapshot("resolve-factor-listing", &resolve_here(&["call.block"]).expect(0).stdout);
    let folder = tempfile::tempdir().unwrap();
    let (saved, out) = (folder.path().join("saved"), folder.path().join("out"));
    let text = fs::read_to_string(fixture("call.block"))
        .unwrap()
        .replace("entry 16 RT_LABEL     RC_RELATIVE      0", "packed 05020000 10000000");
    for end in ["\r\n", "\r"] {
        fs::write(&saved, format!("\u{feff}# saved elsewhere\n{text}").replace('\n', end)).unwrap();
        run(&[&"resolve", &saved, &"--base", &"0x11000", &"-o", &out]).expect(0);
        assert_eq!(fs::read(&out).unwrap(), from_hex("48b82800000000000000e8f10f0000e9ecffffff"));
    }
}
