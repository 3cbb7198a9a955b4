//! The verifier on shrunk images: it accepts what `shrink` writes, and rejects signed mutants of that.

mod images;
mod maps;
mod mutation;
mod search;
mod seeded;

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;

use goblin::mach::load_command::{LC_DATA_IN_CODE, LC_FUNCTION_STARTS, LC_MAIN, LC_SYMTAB, SymtabCommand};

use super::symbol;
use crate::arm64::{Flow, Insn, NOP, Reg};
use crate::preserve::{DataTarget, Preserved, Source};
use crate::read::runtime::{self, EhFrame, Lsda, UnwindInfo};
use crate::read::{Image, function_starts};
use crate::shrink::{Options, shrink};
use crate::tests::support::testdata;
use crate::verify::{self, Note, SliceReport};
use crate::{Addr, Patched, sign};

const PROGRAM: &str = "shrink/program";
const IMAGES: [&str; 5] = [PROGRAM, "sample/lld-nohints", "sample/ld64", "sample/chained", "sample/library.dylib"];
const MUTANTS: usize = 60;

/// An image, and what all the passes make of it.
struct Case {
    name: &'static str,
    before: Vec<u8>,
    after: Vec<u8>,
    preserved: Preserved,
}

impl Case {
    fn new(name: &'static str) -> Self {
        let (before, source) = (fs::read(testdata(name)).unwrap(), Source::Map(testdata(&format!("{name}.map"))));
        let preserved = Preserved::load(&Image::parse(&before).unwrap(), &source).unwrap();
        let options = Options { source: Some(source), outline: true, compact_unwind: true, ..Options::default() };
        Self { name, after: shrink(&before, &options).unwrap().bytes, before, preserved }
    }

    fn image(&self) -> Image<'_> {
        Image::parse(&self.after).unwrap()
    }

    fn report(&self, before: &[u8], after: &[u8]) -> SliceReport {
        verify::files_with(before, after, verify::Evidence { preserved: Some(&self.preserved), certificate: None })
            .unwrap()
            .slices
            .remove(0)
    }

    /// The shrunk image with other bytes at an offset, signed again.
    fn mutant(&self, offset: usize, bytes: &[u8]) -> Vec<u8> {
        let mut mutant = Patched::new(&self.after);
        mutant.put(offset, bytes);
        sign::update(&self.image(), &mut mutant, false).unwrap();
        mutant.to_vec()
    }

    #[track_caller]
    fn assert_fault(&self, before: &[u8], after: &[u8], words: &str) {
        let faults = self.report(before, after).faults;
        assert!(matches!(&faults[..], [fault] if fault.message.contains(words)), "{faults:?}");
    }

    /// Flips one bit at a time among `offsets`, and counts the mutants that `matters` picks. Each must be rejected.
    fn reject_flips(&self, offsets: &[usize], matters: impl Fn(&Image<'_>) -> bool) -> usize {
        let mut random = fastrand::Rng::with_seed(6);
        let flips = std::iter::from_fn(|| Some((*random.choice(offsets)?, random.u8(..8))));
        let rejected = flips.take(MUTANTS).filter(|&(offset, bit)| {
            let mutant = self.mutant(offset, &[self.after[offset] ^ 1 << bit]);
            let counts = matters(&Image::parse(&mutant).unwrap()).then(|| self.report(&self.before, &mutant).counts());
            assert!(counts.is_none_or(|counts| counts.wrong > 0), "{}: bit {bit} at {offset:#x} passes", self.name);
            counts.is_some()
        });
        rejected.count()
    }
}

/// Mutates each image at the offsets that `area` gives, and requires that enough mutants counted.
#[track_caller]
fn reject_in<T: PartialEq>(area: impl Fn(&Image<'_>) -> Vec<usize>, meaning: impl Fn(&Image<'_>) -> T) {
    let count = |name| {
        let case = Case::new(name);
        let original = meaning(&case.image());
        case.reject_flips(&area(&case.image()), |mutant| meaning(mutant) != original)
    };
    let total: usize = IMAGES.map(count).iter().sum();
    assert!(total >= MUTANTS / 3, "only {total} mutants");
}

fn any_byte(image: &Image<'_>) -> Vec<u8> {
    image.data.to_vec()
}

fn sections(image: &Image<'_>, wanted: impl Fn(&crate::read::Section<'_>) -> bool) -> Vec<usize> {
    let chosen = image.sections.iter().filter(|section| wanted(section));
    chosen.flat_map(|section| section.offset..section.offset + section.data.len()).collect()
}

fn offsets(image: &Image<'_>, table: &[u8]) -> Range<usize> {
    let start = table.first().map_or(0, |first| std::ptr::from_ref(first).addr() - image.data.as_ptr().addr());
    start..start + table.len()
}

fn words(image: &Image<'_>) -> Vec<(Addr, u32)> {
    let text = image.sections[0].range();
    (text.start.0..text.end.0).step_by(4).map(|at| (Addr(at), image.word_at(Addr(at)).unwrap())).collect()
}

fn calls(image: &Image<'_>) -> impl Iterator<Item = Addr> {
    let is_call = |word| matches!(Flow::of(word), Flow::Call(_) | Flow::CallTo(_));
    words(image).into_iter().filter(move |&(_, word)| is_call(word)).map(|(at, _)| at)
}

#[test]
fn pairs_functions_without_symbols() {
    let before = fs::read(testdata("sample/stripped")).unwrap();
    let after = shrink(&before, &Options { outline: true, ..Options::default() }).unwrap().bytes;
    let report = verify::files(&before, &after).unwrap().slices.remove(0);
    assert!(report.counts().passes(false) && report.notes.contains(&Note::PointersAssumed));
    assert_eq!(report.functions.len(), function_starts(&Image::parse(&before).unwrap()).unwrap().len());
}

/// Only one word is left of the second address, and it is the same as a word that was deleted.
#[test]
fn accepts_a_restated_word_that_equals_a_deleted_one() {
    const EOR_X0_X8: u32 = 0xca08_0000;
    let mut case = Case::new(PROGRAM);
    let image = Image::parse(&case.before).unwrap();
    let (start, page) = (symbol(&image, "_different"), symbol(&image, "_mixers").page());
    let add = |imm| Insn::Add { rd: Reg(8), rn: Reg(8), imm }.encode(start).unwrap();
    let sequence =
        |at, offset| [Insn::Adrp { rd: Reg(8), page }.encode(at).unwrap(), add(offset), add(0x10), EOR_X0_X8];
    let words = [sequence(start, 0), sequence(start + 16, 0x40)].concat();
    let mut before = Patched::new(&case.before);
    before.put(image.offset_of(start).unwrap(), &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    sign::update(&image, &mut before, false).unwrap();
    case.before = before.to_vec();
    case.after = shrink(&case.before, &Options::default()).unwrap().bytes;

    let (image, second) = (case.image(), symbol(&case.image(), "_different") + 8);
    assert_eq!(image.word_at(second + 4), Some(EOR_X0_X8));
    let wrong = |imm| {
        let mutant = case.mutant(image.offset_of(second).unwrap(), &add(imm).to_le_bytes());
        verify::files(&case.before, &mutant).unwrap().counts().wrong
    };
    assert_eq!((wrong(0x40), wrong(0x48)), (0, 1));
}

#[test]
fn tells_what_became_of_each_function() {
    let case = Case::new(PROGRAM);
    let (image, report) = (Image::parse(&case.before).unwrap(), case.report(&case.before, &case.after));
    let fate = |name| report.functions.iter().find(|moved| moved.before.start == symbol(&image, name)).unwrap();
    let (survivor, thunk) = (Some(symbol(&image, "_taken_a")), symbol(&case.image(), "_taken_b"));
    assert_eq!((fate("_taken_b").folded_into, &fate("_taken_b").after), (survivor, &Some(thunk..thunk + 4)));
    assert_eq!((fate("_called_c").folded_into, &fate("_called_c").after), (survivor, &None));
    assert!(fate("_different").folded_into.is_none() && !fate("_release_cold").outlined.is_empty());
    assert!(report.functions.iter().any(|moved| moved.deleted > 0));
}

#[test]
fn rejects_changed_instructions() {
    let instructions = |image: &Image<'_>| {
        let is_padding = |offset: usize| matches!(image.word_at(image.base() + (offset & !3) as u64), Some(0 | NOP));
        sections(image, |section| section.is_code()).into_iter().filter(|&offset| !is_padding(offset)).collect()
    };
    // An `ldr` with no offset is one bit from an `ldur`, which does the same.
    let meaning = |image: &Image<'_>| {
        let decode = |(at, word)| Some(Insn::decode(word, at)).filter(|insn| *insn != Insn::Other).ok_or(word);
        let rest = image.sections[1..].iter().flat_map(|section| section.data).copied();
        (words(image).into_iter().map(decode).collect::<Vec<_>>(), rest.collect::<Vec<_>>())
    };
    reject_in(instructions, meaning);
}

#[test]
fn rejects_changed_bodies() {
    let case = Case::new(PROGRAM);
    let (image, report) = (case.image(), case.report(&case.before, &case.after));
    let end = report.functions.iter().find_map(|moved| moved.after.clone()).unwrap().start;
    let bodies = words(&image).into_iter().filter(|&(at, word)| at < end && word != 0);
    let offsets: Vec<_> = bodies.flat_map(|(at, _)| (0..4).map(move |byte| at + byte)).collect();
    let offsets: Vec<_> = offsets.into_iter().filter_map(|at| image.offset_of(at)).collect();
    assert_eq!(case.reject_flips(&offsets, |_| true), MUTANTS);
}

#[test]
fn rejects_changed_data() {
    let is_data = |name: &[u8]| !matches!(name, b"__unwind_info" | b"__eh_frame" | b"__gcc_except_tab");
    reject_in(|image| sections(image, |section| !section.is_code() && is_data(section.name)), any_byte);
}

#[test]
fn rejects_changed_frames() {
    let frames = |image: &Image<'_>| {
        let info = UnwindInfo::parse(image).ok()?;
        // The other bits are unused, or a hint of where an FDE is.
        let frame = |at| info.entry_at(at).map(|entry| (entry.encoding & 0x4f00_0f1f, entry.lsda));
        Some(calls(image).map(frame).collect::<Vec<_>>())
    };
    reject_in(|image| sections(image, |section| section.name == b"__unwind_info"), frames);
}

#[test]
fn rejects_changed_handlers() {
    let handlers = |image: &Image<'_>| {
        let uses = runtime::lsda_uses(&UnwindInfo::parse(image).ok()?, &EhFrame::parse(image).ok()?);
        let read =
            |used: &runtime::LsdaUse| Some(Lsda::parse(image, used.lsda).ok()?.call_sites(used.function.clone()));
        let sites: Vec<_> = uses.iter().filter_map(read).flatten().flatten().collect();
        let handler =
            |at| sites.iter().find(|site| site.range.contains(&(at + 3))).map(|site| (site.landing_pad, site.action));
        Some(calls(image).map(handler).collect::<Vec<_>>())
    };
    reject_in(|image| sections(image, |section| section.name == b"__gcc_except_tab"), handlers);
}

#[test]
fn rejects_changed_lists() {
    let starts = |image: &Image<'_>| {
        [LC_FUNCTION_STARTS, LC_DATA_IN_CODE]
            .into_iter()
            .flat_map(|kind| offsets(image, image.linkedit_data(kind).unwrap()))
            .collect()
    };
    reject_in(starts, |image| function_starts(image).ok().and_then(|starts| starts.last().copied()));
    let symbols = |image: &Image<'_>| {
        let table: SymtabCommand = image.command(LC_SYMTAB).unwrap().parse().unwrap();
        (1..table.nsyms as usize)
            .flat_map(|index| [4, 8, 9, 10].map(|at| table.symoff as usize + 16 * index + at))
            .collect()
    };
    reject_in(symbols, any_byte);
    let entry =
        |image: &Image<'_>| image.command(LC_MAIN).map_or(vec![], |main| (main.offset + 8..main.offset + 24).collect());
    reject_in(entry, any_byte);
    let linkedit = |image: &Image<'_>| {
        (image.segment("__LINKEDIT").unwrap().offset
            ..offsets(image, image.linkedit_data(LC_FUNCTION_STARTS).unwrap()).start)
            .collect()
    };
    reject_in(linkedit, |image| format!("{:?}", (runtime::exports(image).ok(), runtime::Fixups::parse(image).ok())));
}

#[test]
fn rejects_functions_that_lose_their_own_address() {
    let case = Case::new(PROGRAM);
    let image = case.image();
    let second = image.offset_of(symbol(&image, "_mixers") + 8).unwrap();
    let mutant = case.mutant(second, &symbol(&image, "_taken_a").0.to_le_bytes());
    case.assert_fault(&case.before, &mutant, "the pointer does not follow its target");
}

#[test]
fn rejects_folding_functions_that_differ() {
    let case = Case::new(PROGRAM);
    let (image, mut before) = (Image::parse(&case.before).unwrap(), case.before.clone());
    before[image.offset_of(symbol(&image, "_called_c") + 8).unwrap()] ^= 1;
    case.assert_fault(&before, &case.after, "_called_c");
}

#[test]
fn rejects_fields_that_were_left_as_they_were() {
    let mut causes = BTreeSet::new();
    for case in [PROGRAM, "sample/hazards/shrink-jump-table-byte"].map(Case::new) {
        let (old, new) = (Image::parse(&case.before).unwrap(), case.image());
        let constants = old.section("__TEXT", "__const").zip(new.section("__TEXT", "__const"));
        let Some((old, new)) = constants else { continue };
        for at in (0..old.data.len()).filter(|&at| old.data[at] != new.data[at]) {
            let report = case.report(&case.before, &case.mutant(new.offset + at, &old.data[at..=at]));
            causes.insert(report.faults[0].message.rsplit(": ").next().unwrap().to_owned());
        }
    }
    let expected = ["the difference does not follow its ends", "the jump table does not follow its targets"];
    assert_eq!(Vec::from_iter(causes), expected);
}

/// The word after each sequence in turn becomes one that reads `x30`, in both images alike.
#[test]
fn rejects_outlining_where_the_link_register_is_live() {
    let case = Case::new(PROGRAM);
    let (old, new, report) =
        (Image::parse(&case.before).unwrap(), case.image(), case.report(&case.before, &case.after));
    let reader = Insn::Move { rd: Reg(9), rm: Reg::LR }.encode(Addr(0)).unwrap().to_le_bytes();
    let mut faults = Vec::new();
    for moved in report.functions.iter().filter(|moved| moved.folded_into.is_none()) {
        let inside = moved.after.clone().unwrap_or_default();
        let sites = calls(&new).filter(|site| inside.contains(&(*site + 4)));
        for (site, sequence) in sites.flat_map(|site| moved.outlined.iter().map(move |sequence| (site, sequence))) {
            if new.word_at(site + 4) == old.word_at(sequence.end) && faults.len() < MUTANTS {
                let mut before = case.before.clone();
                before[old.offset_of(sequence.end).unwrap()..][..4].copy_from_slice(&reader);
                faults.extend(case.report(&before, &case.mutant(new.offset_of(site + 4).unwrap(), &reader)).faults);
            }
        }
    }
    assert!(faults.iter().any(|fault| fault.message.contains("destroys a live register")), "{faults:?}");
}

#[test]
fn rejects_changes_to_what_the_objects_show_to_be_rigid() {
    let edited = |edit: &dyn Fn(&mut Preserved, Addr)| {
        let mut case = Case::new(PROGRAM);
        let changed = symbol(&Image::parse(&case.before).unwrap(), "_choose");
        edit(&mut case.preserved, changed);
        case.report(&case.before, &case.after).faults.remove(0).message
    };
    let atom = |all: &Preserved, at| all.atoms.iter().position(|atom| atom.addr == at).unwrap();
    let by_hand = edited(&|all, at| {
        let index = atom(all, at);
        all.atoms[index].section_is_compiled = false;
    });
    assert_eq!(by_hand, "_choose: code that may hold data has changed inside");
    let aligned = edited(&|all, at| {
        let index = atom(all, at);
        all.atoms[index].align = 20;
    });
    assert_eq!(aligned, "_choose: it has lost its alignment");
    let offset = edited(&|all, referent| {
        all.data_targets.push(DataTarget { place: Addr(0), size: 8, referent, addend: 8, subtrahend: None });
    });
    assert_eq!(offset, "_choose: a pointer counts an offset from here, and that distance has changed");
}

#[test]
fn rejects_a_stale_signature() {
    let case = Case::new(PROGRAM);
    let mut after = case.after.clone();
    after[case.image().command(goblin::mach::load_command::LC_UUID).unwrap().offset + 8] ^= 1;
    case.assert_fault(&case.before, &after, "does not match the code signature");
}
