//! `optimize` on the fixtures: each rewrite, each hazard, each kind of file.

use std::fmt::Write;
use std::fs;

use crate::arm64::{NOP, disassemble};
use crate::optimize::{Analysis, Options, Skip, optimize};
use crate::plan::Verdict;
use crate::preserve::Source;
use crate::read::{Code, Image, Names, fat};
use crate::tests::support::{assert_snapshot, read, testdata};
use crate::{Addr, ErrorKind};

fn with_map(name: &str) -> Options {
    Options { source: Some(Source::Map(testdata(&format!("{name}.map")))), ..Options::default() }
}

fn removed(data: &[u8], options: &Options) -> usize {
    optimize(data, options).unwrap().report.removed
}

fn nops(data: &[u8]) -> usize {
    let code = Code::new(&Image::parse(data).unwrap()).unwrap();
    code.sections().flatten().filter(|&pos| code.word(pos) == NOP).count()
}

/// Each function that has a candidate: its name, and its code before and after with each verdict.
fn listings(data: &[u8], options: &Options) -> Vec<(String, String)> {
    let image = Image::parse(data).unwrap();
    let Analysis { code, plan, .. } = Analysis::new(&image, options).unwrap();
    let after = optimize(data, options).unwrap().result.to_vec();
    let (after, names) = (Image::parse(&after).unwrap(), Names::new(&image).unwrap());
    let mut functions: Vec<_> = plan.outcomes().map(|it| code.function_around(code.pos_of(it.addr).unwrap())).collect();
    functions.dedup();
    let list = |function: std::ops::Range<usize>| {
        let mut text = String::new();
        for addr in function.clone().take(40).map(|pos| code.addr_of(pos)) {
            let [old, new] = [&image, &after].map(|image| disassemble(image.word_at(addr).unwrap(), addr));
            let verdict = plan.outcomes().find(|it| it.addr == addr).map(|it| match it.verdict {
                Verdict::Left(reason) => format!("; {} left: {reason}", it.kind),
                verdict => format!("; {} {verdict:?}", it.kind),
            });
            let new = if new == old { String::new() } else { format!("=> {new}") };
            writeln!(text, "{}", format!("{old:32}{new:34}{}", verdict.unwrap_or_default()).trim_end()).unwrap();
        }
        (names.describe(code.addr_of(function.start)), text)
    };
    functions.into_iter().map(list).collect()
}

#[test]
fn each_rewrite_is_as_recorded() {
    let functions = listings(&read("rewrites/rewrites"), &with_map("rewrites/rewrites"));
    assert_eq!(functions.len(), 19);
    for (name, listing) in functions {
        assert_snapshot(&format!("rewrite{name}"), &listing);
    }
}

#[test]
fn each_hazard_is_treated_as_recorded() {
    let mut maps: Vec<_> = fs::read_dir(testdata("sample/hazards")).unwrap().map(|it| it.unwrap().path()).collect();
    maps.retain(|path| path.extension().is_some_and(|it| it == "map") && !path.to_str().unwrap().contains("-hinted"));
    assert!(maps.len() > 20);
    for map in maps {
        let case = map.file_stem().unwrap().to_str().unwrap();
        let name = format!("sample/hazards/{case}");
        let (data, options) = (read(&name), with_map(&name));
        let source = fs::read_to_string(testdata(&format!("hazards/{case}.s"))).unwrap();
        let expected = source.lines().find_map(|line| line.strip_prefix("// expect-removed: ")).unwrap();
        assert!(removed(&data, &options) >= expected.parse().unwrap(), "{case}");
        let listings = listings(&data, &options).into_iter().map(|(name, listing)| format!("{name}:\n{listing}"));
        assert_snapshot(&format!("hazard_{case}"), &listings.collect::<Vec<_>>().join("\n"));
    }
}

#[test]
fn a_change_that_the_verifier_can_only_assume_is_withdrawn() {
    let data = read("rewrites/rewrites");
    let image = Image::parse(&data).unwrap();
    let mut analysis = Analysis::new(&image, &with_map("rewrites/rewrites")).unwrap();
    analysis.preserved = None;
    let result = analysis.rewrite(&image, false).unwrap().to_vec();
    assert!(result == optimize(&data, &Options::default()).unwrap().result.to_vec());
    let is_withdrawn = |verdict| matches!(verdict, Verdict::Left(reason) if reason.name() == "unconfirmed");
    assert_eq!(analysis.plan.outcomes().filter(|it| is_withdrawn(it.verdict)).count(), 1);
}

#[test]
fn a_wrong_plan_is_never_returned() {
    let data = read("rewrites/rewrites");
    let image = Image::parse(&data).unwrap();
    let mut analysis = Analysis::new(&image, &Options::default()).unwrap();
    analysis.plan.edits[1].after ^= 1 << 5;
    assert_eq!(analysis.rewrite(&image, false).err().unwrap().kind(), ErrorKind::Verification);
}

#[test]
fn hints_only_leaves_unhinted_sequences() {
    let options = Options { hints_only: true, ..with_map("rewrites/rewrites") };
    let names: Vec<_> = listings(&read("rewrites/rewrites"), &options).into_iter().map(|it| it.0).collect();
    assert!(names.contains(&"_adrp_adrp".into()) && !names.contains(&"_near_base".into()), "{names:?}");
}

#[test]
fn removes_at_least_what_each_linker_does() {
    for linker in ["sample/lld", "sample/ld64"] {
        let name = format!("{linker}-nohints");
        let data = read(&name);
        let theirs = nops(&read(linker)) - nops(&data);
        assert!(theirs > 0);
        for options in [Options { hints_only: true, ..with_map(&name) }, with_map(&name)] {
            let optimized = optimize(&data, &options).unwrap();
            assert_eq!(optimized.report.removed, nops(&optimized.result.to_vec()) - nops(&data));
            assert!(optimized.report.removed >= theirs, "{linker}: {} < {theirs}", optimized.report.removed);
        }
    }
}

#[test]
fn other_slices_pass_through() {
    let data = read("sample/fat");
    let optimized = optimize(&data, &Options::default()).unwrap();
    let skipped: Vec<_> = optimized.report.slices.iter().map(|slice| (slice.arch, slice.skipped)).collect();
    assert_eq!(skipped, [("x86_64", Some(Skip::OtherArchitecture)), ("arm64", None)]);
    let result = optimized.result.to_vec();
    let after = fat::slices(&result).unwrap();
    assert!(after[0].data == read("sample/x86_64"));
    assert!(after[1].data == optimize(&read("sample/lld-nohints"), &Options::default()).unwrap().result.to_vec());
}

#[test]
fn code_in_a_writable_segment_is_left_alone() {
    let mut data = read("sample/ios");
    assert!(removed(&data, &Options::default()) > 0);
    let initial_protection = Image::parse(&data).unwrap().segment("__TEXT").unwrap().header_offset + 60;
    data[initial_protection] = 0b111;
    let optimized = optimize(&data, &Options::default()).unwrap();
    assert!(optimized.result.is_unchanged());
    let reasons: Vec<_> = optimized.report.slices[0].reasons.iter().map(|row| row.reason.name()).collect();
    assert_eq!(reasons, ["writable"]);
}

#[test]
fn slices_that_cannot_be_judged_are_left_and_named() {
    let original = read("sample/ios");
    let image = Image::parse(&original).unwrap();
    let skip_after = |offset: usize, bytes: &[u8]| {
        let mut data = original.clone();
        data[offset..][..bytes.len()].copy_from_slice(bytes);
        let optimized = optimize(&data, &Options::default()).unwrap();
        assert!(optimized.result.is_unchanged());
        optimized.report.slices[0].skipped
    };
    let (encryption, data_in_code) = (image.command(0x2c).unwrap(), image.command(0x29).unwrap());
    assert_eq!(skip_after(8, &[2]), Some(Skip::Arm64e));
    assert_eq!(skip_after(encryption.offset + 16, &[1]), Some(Skip::Encrypted));
    assert_eq!(skip_after(image.command(0x26).unwrap().offset, &[0x1e]), Some(Skip::SplitSegments));
    assert_eq!(skip_after(image.section("__TEXT", "__cstring").unwrap().header_offset, b"__gopclntab"), Some(Skip::Go));
    assert_eq!(skip_after(data_in_code.offset, &[0x36]), Some(Skip::Mergeable));
    assert_eq!(skip_after(data_in_code.offset, &[0x38]), Some(Skip::UnknownCommand));
    let strings = image.section("__TEXT", "__cstring").unwrap().header_offset;
    assert_eq!(skip_after(strings, b"__llvm_stackmaps"), Some(Skip::StackMaps));
}

#[test]
fn the_strings_of_a_fips_module_protect_a_stripped_image() {
    let mut data = read("sample/ios");
    assert!(removed(&data, &Options::default()) > 0);
    let strings = Image::parse(&data).unwrap().section("__TEXT", "__cstring").unwrap().offset;
    data[strings..][..19].copy_from_slice(b"FIPS integrity test");
    let report = optimize(&data, &Options::default()).unwrap().report;
    assert_eq!((report.removed, report.slices[0].protected[0].reason.name()), (0, "self-hashing"));
}

#[test]
fn exclusions_protect_what_they_name() {
    let data = read("rewrites/rewrites");
    let excluding = |what: &str| {
        let options = Options { exclude: vec![what.parse()?], ..Options::default() };
        optimize(&data, &options).map(|optimized| optimized.report.removed)
    };
    let all = removed(&data, &Options::default());
    let text = Image::parse(&data).unwrap().section("__TEXT", "__text").unwrap().addr;
    assert_eq!(excluding("_adrp_add_ldr").unwrap(), all - 2);
    assert_eq!(excluding("adrp_add_ldr").unwrap(), all - 2);
    // Only the `add` is named, and its `adrp` must stay with it.
    assert_eq!(excluding(&format!("{}-{}", text + 4, text + 5)).unwrap(), all - 1);
    assert_eq!(excluding(&format!("0-{}", Addr(u64::MAX))).unwrap(), 0);
    assert_eq!(excluding("_misspelt").unwrap_err().kind(), ErrorKind::Mismatch);
    assert_eq!(excluding("0x10-0x20").unwrap_err().kind(), ErrorKind::Mismatch);
    assert_eq!(excluding("0x20-0x10").unwrap_err().kind(), ErrorKind::Malformed);
}

#[test]
fn damage_to_an_unsigned_image_never_panics() {
    let original = read("sample/ios");
    let image = Image::parse(&original).unwrap();
    let text = image.section("__TEXT", "__text").unwrap();
    let areas = [
        0..image.header.sizeofcmds as usize,
        text.offset..text.offset + text.data.len(),
        image.segment("__LINKEDIT").unwrap().offset..original.len(),
    ];
    let mut random = fastrand::Rng::with_seed(3);
    let mut refused = 0;
    for area in areas.iter().cycle().take(3000) {
        let mut data = original.clone();
        for _ in 0..random.usize(1..4) {
            data[random.usize(area.clone())] = random.u8(..);
        }
        refused += usize::from(optimize(&data, &Options::default()).is_err());
    }
    assert!((100..2900).contains(&refused), "{refused}");
}
