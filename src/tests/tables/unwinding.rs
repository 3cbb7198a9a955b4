use std::ops::Range;

use fastrand::Rng;
use gimli::{UnwindContext, UnwindSection};

use super::{damaged, function_named, functions, instructions, load, random_map};
use crate::Addr;
use crate::read::Image;
use crate::read::runtime::*;
use crate::remap::{AddressMap, MapBuilder, NewFunction, Unwind};

const NEW_LSDAS: u64 = 0x0100_0000;
const NEW_EH_FRAME: u64 = 0x0123_4560;

/// What an unwinder learns about one instruction.
#[derive(Debug, PartialEq)]
struct Answer {
    frame: String,
    personality: Option<Addr>,
    /// The landing pad and the action.
    call_site: Option<(Option<Addr>, u64)>,
}

struct Tables<'a> {
    info: UnwindInfo,
    frames: EhFrame<'a>,
    /// Bytes that hold the LSDAs, and their address.
    text: (Addr, &'a [u8]),
}

impl Tables<'_> {
    fn look_up(&self, addr: Addr) -> Answer {
        let entry = self.info.entry_at(addr).unwrap();
        let mut frame = format!("{:#x}", entry.encoding & 0x0fff_ffff);
        let (mut personality, mut lsda) = (self.info.personality(entry.encoding), entry.lsda);
        if let Some(offset) = encoding::fde_offset(entry.encoding, 0) {
            let (section, bases) = self.frames.gimli();
            let fde = section.fde_from_offset(&bases, offset.into(), gimli::EhFrame::cie_from_offset).unwrap();
            assert_eq!(Addr(fde.initial_address()), entry.start);
            let mut context = UnwindContext::new();
            let row = fde.unwind_info_for_address(&section, &bases, &mut context, addr.0).ok();
            frame = match row.map(|row| (row.cfa(), row.registers().collect::<Vec<_>>())) {
                Some((gimli::CfaRule::Expression(expression), rules)) => {
                    format!("{:?} {rules:?}", &self.frames.data[expression.offset..][..expression.length])
                }
                row => format!("{row:?}"),
            };
            [personality, lsda] = [fde.personality(), fde.lsda()].map(|field| Some(Addr(field?.pointer())));
        }
        let call_site = lsda.and_then(|lsda| {
            let lsda = Lsda::from_bytes(&self.text.1[(lsda - self.text.0) as usize..], lsda).unwrap();
            let mut sites = lsda.call_sites(entry.start..self.info.end).map(Result::unwrap);
            sites.find(|site| site.range.contains(&addr)).map(|site| (site.landing_pad, site.action))
        });
        Answer { frame, personality, call_site }
    }
}

fn rigid_ranges(unwind: &Unwind<'_>) -> Vec<Range<Addr>> {
    unwind.rigid().iter().map(|rigid| rigid.function.clone()).collect()
}

/// Checks that every instruction unwinds after `map` as it did before. Gives the size of `__eh_frame`.
fn check_rewrite(image: &Image<'_>, unwind: &Unwind<'_>, map: &AddressMap, same_frames: bool) -> usize {
    let (base, text) = (image.base(), image.segment("__TEXT").unwrap().data);
    let added = NewFunction { range: map.new_text().start..map.new_text().start + 16, encoding: 0x0200_1000 };
    let (lsdas, lsdas_addr) = (unwind.exception_tables(map).unwrap(), base + NEW_LSDAS);
    let written = unwind.rewrite(map, (&lsdas, lsdas_addr), base + NEW_EH_FRAME, std::slice::from_ref(&added)).unwrap();
    let new_lsdas = lsdas.bytes_at(lsdas_addr, map).unwrap();
    let (info, frames) = (UnwindInfo::parse(image).unwrap(), EhFrame::parse(image).unwrap());
    let old = Tables { info, frames, text: (base, text) };
    let info = UnwindInfo::from_bytes(&written.unwind_info, base).unwrap();
    let frames = EhFrame::from_bytes(&written.eh_frame, base + NEW_EH_FRAME).unwrap();
    let new = Tables { info, frames, text: (lsdas_addr, &new_lsdas) };

    assert_eq!(new.info.entry_at(added.range.start).unwrap().encoding, added.encoding);
    for addr in instructions(map.old_text()).filter(|&addr| old.info.entry_at(addr).is_some()) {
        let now = map.range(addr..addr + 4);
        if now.is_empty() {
            continue;
        }
        let (before, after) = (old.look_up(addr), new.look_up(now.start));
        if map.fold_of(addr).is_some() {
            assert!(after.frame.starts_with("0x") && after.call_site.is_none(), "the thunk for {addr}: {after:?}");
            continue;
        }
        let call_site = before.call_site.map(|(pad, action)| (pad.map(|pad| map.start(pad)), action));
        let frame = if same_frames { before.frame } else { after.frame.clone() };
        let personality = before.personality.map(|slot| map.address(slot));
        assert_eq!(after, Answer { frame, personality, call_site }, "at {addr}");
    }
    written.eh_frame.len()
}

#[test]
fn every_instruction_unwinds_as_before() {
    for name in ["tables/compact", "tables/fdes", "sample/lld-nohints"] {
        let data = load(name);
        let image = Image::parse(&data).unwrap();
        let unwind = Unwind::read(&image).unwrap();
        for seed in 0..20 {
            check_rewrite(&image, &unwind, &random_map(&image, &rigid_ranges(&unwind), seed), true);
        }
    }
}

#[test]
fn only_standard_frames_become_compact_and_as_the_compiler_would_have_them() {
    let (data, compact) = (load("tables/fdes"), load("tables/compact"));
    let (image, compact) = (Image::parse(&data).unwrap(), Image::parse(&compact).unwrap());
    let mut unwind = Unwind::read(&image).unwrap();
    let map = random_map(&image, &rigid_ranges(&unwind), 0);
    let size = check_rewrite(&image, &unwind, &map, true);
    assert_eq!(unwind.compact_fdes(), 9);
    assert!(check_rewrite(&image, &unwind, &map, false) < size / 2);

    let encoding_of = |name| {
        let function = function_named(&image, name);
        unwind.encoding_at(function.start).filter(|_| unwind.frame_changes(function).count() == 0)
    };
    let by_compiler = UnwindInfo::parse(&compact).unwrap();
    for name in ["__Z5riskyi", "_first", "_second", "_third", "_weigh", "_main", "__ZTW5depth"] {
        let expected = by_compiler.entry_at(function_named(&compact, name).start).unwrap().encoding & 0x0fff_ffff;
        assert_eq!(encoding_of(name), Some(expected), "{name}");
    }
    assert_eq!(["_standard_frame", "_standard_leaf"].map(encoding_of), [Some(0x0400_0001), Some(0x0200_3000)]);
    for name in ["_odd_saves_late", "_odd_swapped_pair", "_odd_half_pair", "_odd_no_frame_pointer", "_odd_expression"] {
        assert_eq!(encoding_of(name), None, "{name}");
    }
}

#[test]
fn functions_are_described_alike_only_if_they_catch_alike() {
    for name in ["tables/compact", "tables/fdes"] {
        let data = load(name);
        let image = Image::parse(&data).unwrap();
        let unwind = Unwind::read(&image).unwrap();
        let key = |name| {
            let mut key = Vec::new();
            unwind.describe(function_named(&image, name), &mut key).then_some(key)
        };
        assert_eq!(key("_first").unwrap(), key("_second").unwrap());
        assert_ne!(key("_first").unwrap(), key("_third").unwrap());
        assert_ne!(key("_odd_swapped_pair").unwrap(), key("_odd_half_pair").unwrap());
        assert_eq!(key("_odd_expression"), None);
    }
}

#[test]
fn a_shared_lsda_holds_no_function_and_an_expression_does() {
    let mut data = load("tables/compact");
    let image = Image::parse(&data).unwrap();
    let held = ["_first", "_second", "_odd_expression"].map(|name| function_named(&image, name));
    let info = UnwindInfo::parse(&image).unwrap();
    let field =
        |index: usize| ((info.entry_at(held[index].start).unwrap().lsda.unwrap() - image.base()) as u32).to_le_bytes();
    let section = image.section("__TEXT", "__unwind_info").unwrap();
    let second = section.offset + section.data.windows(4).position(|bytes| bytes == field(1)).unwrap();
    let first = field(0);
    data[second..][..4].copy_from_slice(&first);

    let image = Image::parse(&data).unwrap();
    let unwind = Unwind::read(&image).unwrap();
    assert_eq!(rigid_ranges(&unwind), held[2..]);
    (0..20).for_each(|seed| _ = check_rewrite(&image, &unwind, &random_map(&image, &held[2..], seed), true));
    let text = image.section("__TEXT", "__text").unwrap().range();
    let mut builder = MapBuilder::new(text.clone());
    builder.keep((held[2].start - text.start) as u64 + 4);
    builder.delete(4);
    builder.keep((text.end - builder.old_position()) as u64);
    let error = unwind.exception_tables(&builder.finish(text.start, 0)).err().unwrap();
    assert_eq!(
        error.to_string(),
        format!("the function at {} cannot change, as its FDE is not understood", held[2].start)
    );
}

#[test]
fn damaged_unwind_tables_give_errors() {
    let (mut random, mut errors) = (Rng::with_seed(1), 0);
    for name in ["tables/compact", "tables/fdes"] {
        let data = load(name);
        let image = Image::parse(&data).unwrap();
        let map = random_map(&image, &rigid_ranges(&Unwind::read(&image).unwrap()), 0);
        for section in ["__gcc_except_tab", "__unwind_info", "__eh_frame"] {
            let section = image.section("__TEXT", section).unwrap();
            for _ in 0..500 {
                let copy = damaged(&data, section.offset..section.offset + section.data.len().min(800), &mut random);
                let copy = Image::parse(&copy).unwrap();
                let result = Unwind::read(&copy).and_then(|mut unwind| {
                    functions(&image).into_iter().for_each(|function| _ = unwind.describe(function, &mut Vec::new()));
                    let lsdas = unwind.exception_tables(&map)?;
                    unwind.rewrite(&map, (&lsdas, image.base()), image.base(), &[])?;
                    unwind.compact_fdes();
                    unwind.rewrite(&map, (&lsdas, image.base()), image.base(), &[])
                });
                errors += usize::from(result.is_err());
            }
        }
    }
    assert!(errors > 500, "only {errors} were noticed");
}
