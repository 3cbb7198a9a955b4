//! The verifier, on the sample, on small listings and on mutants.

mod listing;
pub(super) mod mutation;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use goblin::mach::load_command::{LC_CODE_SIGNATURE, LC_UUID};
use goblin::mach::symbols::N_OSO;

use super::symbol;
use crate::arm64::{Insn, NOP};
use crate::read::runtime::Fixups;
use crate::read::signature::Signature;
use crate::read::{Image, Symbols, fat};
use crate::tests::support::testdata;
use crate::verify::{self, Cause, Note, SliceReport};
use crate::{ErrorKind, Patched, optimize, sign};

fn sample(name: &str) -> Vec<u8> {
    fs::read(testdata("sample").join(name)).unwrap()
}

fn optimized(data: &[u8]) -> Vec<u8> {
    optimize::optimize(data, &Default::default()).unwrap().result.to_vec()
}

/// The report on `image` with `bytes` put at `offset`. Both entry points must agree.
fn edited(image: &Image<'_>, offset: usize, bytes: &[u8], signed: bool) -> SliceReport {
    let mut after = Patched::new(image.data);
    after.put(offset, bytes);
    if signed {
        sign::update(image, &mut after, false).unwrap();
    }
    let whole = verify::files(image.data, &after.to_vec()).unwrap().slices.remove(0);
    let refusal =
        verify::objections(image, &Fixups::parse(image).unwrap(), &after, false).unwrap().require(image, false).err();
    assert_eq!(
        refusal.as_ref().map(|error| error.kind()),
        (whole.counts().wrong > 0).then_some(ErrorKind::Verification)
    );
    assert!(whole.faults.iter().all(|fault| refusal.as_ref().unwrap().to_string().contains(&fault.message)));
    whole
}

#[track_caller]
fn assert_fault(report: &SliceReport, words: &str) {
    assert!(matches!(&report.faults[..], [fault] if fault.message.contains(words)), "{:?}", report.faults);
}

#[test]
fn proves_our_own_output() {
    for name in ["lld-nohints", "ld64-nohints", "chained", "stripped", "library.dylib", "ios", "fat"] {
        let before = sample(name);
        let counts = verify::files(&before, &optimized(&before)).unwrap().counts();
        assert!(counts.passes(true) && counts.proved > 0, "{name}: {counts:?}");
    }
}

#[test]
fn a_new_uuid_or_debug_map_time_is_only_noted() {
    let data = sample("lld-nohints");
    let image = Image::parse(&data).unwrap();
    let report = edited(&image, image.command(LC_UUID).unwrap().offset + 9, b"new", true);
    assert_eq!((report.faults, report.notes), (vec![], vec![Note::NewUuid, Note::NewSignature]));

    // The sample has no debug map, so its first symbol is made an entry of one.
    let first = Symbols::parse(&image).unwrap().entries.as_ptr() as usize - data.as_ptr() as usize;
    assert_fault(&edited(&image, first + 8, b"new", true), "__LINKEDIT");
    let mut with_map = Patched::new(&data);
    with_map.put(first + 4, &[N_OSO]);
    sign::update(&image, &mut with_map, false).unwrap();
    let with_map = with_map.to_vec();
    let report = edited(&Image::parse(&with_map).unwrap(), first + 8, b"new", true);
    assert_eq!((report.faults, report.notes), (vec![], vec![Note::NewDebugMapTime, Note::NewSignature]));
}

#[test]
fn any_other_byte_is_a_fault() {
    let data = sample("lld-nohints");
    let image = Image::parse(&data).unwrap();
    let strings = image.section("__TEXT", "__cstring").unwrap();
    assert_fault(&edited(&image, strings.offset + 1, b"\xff", true), "1 word differs in __TEXT,__cstring");
    let end = Signature::read(&image).unwrap().unwrap().space.start;
    let outside_code = |&offset: &usize| {
        !image.sections.iter().any(|s| s.is_code() && (s.offset..s.offset + s.data.len()).contains(&offset))
    };
    let uuid = image.command(LC_UUID).unwrap().offset;
    for offset in (0..2048).chain((2048..end).step_by(61)).filter(outside_code) {
        let mut after = Patched::new(&data);
        after.put(offset, &[!data[offset]]);
        sign::update(&image, &mut after, false).unwrap();
        let passes = verify::files(&data, &after.to_vec()).is_ok_and(|report| report.counts().passes(false));
        assert_eq!(passes, (uuid + 8..uuid + 24).contains(&offset), "offset {offset}");
    }
}

#[test]
fn the_signature_must_hold() {
    let data = sample("lld-nohints");
    let image = Image::parse(&data).unwrap();
    let stale = edited(&image, image.command(LC_UUID).unwrap().offset + 8, b"new", false);
    assert_fault(&stale, "the page at offset 0x0 does not match");
    let hashes = Signature::read(&image).unwrap().unwrap().directories[0].page_hashes_offset;
    assert_fault(&edited(&image, hashes + 32, b"new", false), "the page at offset 0x1000 does not match");
}

#[test]
fn a_first_signature_is_noted_and_a_lost_one_is_a_fault() {
    let signed = sample("lld-nohints");
    let image = Image::parse(&signed).unwrap();
    let (command, linkedit) = (image.command(LC_CODE_SIGNATURE).unwrap(), image.segment("__LINKEDIT").unwrap());
    let mut unsigned = signed[..Signature::read(&image).unwrap().unwrap().space.start].to_vec();
    let fields = [
        (16, image.header.ncmds - 1),
        (20, image.header.sizeofcmds - 16),
        (linkedit.header_offset + 48, (unsigned.len() - linkedit.offset) as u32),
    ];
    fields.iter().for_each(|&(offset, value)| unsigned[offset..][..4].copy_from_slice(&value.to_le_bytes()));
    unsigned[command.offset..][..16].fill(0);
    let report = verify::files(&unsigned, &signed).unwrap().slices.remove(0);
    assert_eq!((report.faults, report.notes), (vec![], vec![Note::NewSignature]));
    assert_fault(&verify::files(&signed, &unsigned).unwrap().slices[0], "signature is gone");
}

#[test]
fn other_slices_and_other_links_must_not_differ() {
    let before = sample("fat");
    let (index, other) =
        fat::slices(&before).unwrap().into_iter().enumerate().find(|(_, s)| s.arch() == "x86_64").unwrap();
    let mut after = before.clone();
    after[other.offset + other.data.len() / 2] ^= 1;
    assert_fault(&verify::files(&before, &after).unwrap().slices[index], "only an arm64 slice may differ");
    assert_fault(&verify::files(&sample("lld"), &before).unwrap().slices[0], "same architectures");
    assert_fault(&verify::files(&sample("lld"), &sample("ld64")).unwrap().slices[0], "not two versions of one link");
}

#[test]
fn a_self_hashed_module_may_not_change() {
    let data = sample("hazards/text-self-checksum");
    let image = Image::parse(&data).unwrap();
    let add = symbol(&image, "_module_function") + 4;
    let Insn::Add { rd, imm, .. } = Insn::decode(image.word_at(add).unwrap(), add) else { panic!("not an add") };
    let adr = Insn::Adr { rd, target: add.page().offset(imm) }.encode(add).unwrap();
    let report =
        edited(&image, image.offset_of(add).unwrap() - 4, [NOP, adr].map(u32::to_le_bytes).as_flattened(), true);
    let causes: Vec<_> = report.regions[0].words.iter().map(|word| word.verdict.reason().unwrap().cause).collect();
    assert_eq!(causes, [Cause::SelfHashed; 2]);
}

#[test]
fn damage_to_both_files_never_panics() {
    let mut random = fastrand::Rng::with_seed(3);
    for name in ["lld", "ld64"] {
        let pair = [sample(&format!("{name}-nohints")), sample(name)];
        let image = Image::parse(&pair[0]).unwrap();
        let (text, linkedit) = (image.section("__TEXT", "__text").unwrap(), image.segment("__LINKEDIT").unwrap());
        let parts = [
            0..image.header.sizeofcmds as usize,
            text.offset..text.offset + text.data.len(),
            linkedit.offset..pair[1].len(),
        ];
        let mut reports = 0;
        for part in parts.iter().cycle().take(1500) {
            let mut damaged = pair.clone();
            for _ in 0..3 {
                let (offset, byte) = (random.usize(part.clone()), random.u8(..));
                damaged.iter_mut().for_each(|file| file[offset] = byte);
            }
            reports += usize::from(verify::files(&damaged[0], &damaged[1]).is_ok());
        }
        assert!(reports > 500, "most damage should reach the analysis");
    }
}

#[test]
fn rejects_seeded_changes_of_meaning() {
    let mut tally = BTreeMap::new();
    for linker in ["lld", "ld64"] {
        let before = sample(&format!("{linker}-nohints"));
        tally.extend(mutation::reject_mutants(&before, &sample(linker), 200, linker));
        tally.extend(mutation::reject_mutants(&before, &optimized(&before), 200, linker));
    }
    assert_eq!(tally.keys().map(|key| key.0).collect::<BTreeSet<_>>(), mutation::KINDS.into());
}

/// `scripts/check-verify` runs this on real programs.
#[test]
#[ignore = "needs the images that BEFORE and AFTER name, a number of MUTANTS and a SEED"]
fn rejects_seeded_changes_of_meaning_to_any_image() {
    let [before, after, count, seed] =
        ["BEFORE", "AFTER", "MUTANTS", "SEED"].map(|name| std::env::var(name).expect(name));
    let tally =
        mutation::reject_mutants(&fs::read(before).unwrap(), &fs::read(after).unwrap(), count.parse().unwrap(), &seed);
    tally.iter().for_each(|((kind, witness), count)| println!("rejected {count} {kind:?} {witness:?}"));
}
