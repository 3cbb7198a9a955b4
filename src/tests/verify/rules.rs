//! Each rule of `docs/soundness.md`, with a case on either side of it.

use super::listing::{Line::*, *};
use crate::Patched;
use crate::arm64::NOP;
use crate::optimize::{Options, optimize};
use crate::read::Image;
use crate::read::runtime::Fixups;
use crate::verify::{self, Cause::*, Counts};

#[derive(Debug, PartialEq)]
enum Is {
    Proved,
    Assumed(verify::Cause),
    Wrong(verify::Cause),
}

/// Checks the worst verdict on the listing that `parts` make.
#[track_caller]
fn check(parts: &[&[Line]], expected: Is) {
    let [before, after] = images(&parts.concat());
    let report = verify::files(&before, &after).unwrap();
    assert_eq!(report.slices[0].faults, []);
    let worst = match report.slices[0].regions.iter().map(|region| region.verdict()).max().expect("no change") {
        verify::Verdict::Proved => Is::Proved,
        verify::Verdict::Assumed(reason) => Is::Assumed(reason.cause),
        verify::Verdict::Wrong(reason) => Is::Wrong(reason.cause),
    };
    assert_eq!(worst, expected);

    // The optimiser's entry point takes short cuts, which none of these cases may slip through.
    let (image, mut view) = (Image::parse(&before).unwrap(), Patched::new(&before));
    view.put(0, &after);
    for strict in [false, true] {
        let required =
            verify::objections(&image, &Fixups::parse(&image).unwrap(), &view, strict).unwrap().require(&image, strict);
        assert_eq!(required.is_ok(), report.counts().passes(strict), "{required:?}");
    }
}

/// A load of `A` into `x0`, after which the page in `reg` differs.
fn consumed(reg: u8) -> [Line; 2] {
    [adrp(reg, A).removed(), ldr(0, reg, A).to(literal(0, A))]
}

/// The address of `A` in `x0`, with `between` in the middle of the pair.
fn split(reg: u8, between: &[Line]) -> Vec<Line> {
    [&[adrp(reg, A)], between, &[add(0, reg, A).to(adr(0, A))]].concat()
}

#[test]
fn an_address_may_be_built_at_either_word() {
    check(&[&[adrp(0, A).removed(), add(0, 0, A).to(adr(0, A)), RET]], Is::Proved);
    check(&[&[adrp(9, A).to(adr(0, A)), add(0, 9, A).removed(), RET]], Is::Proved);
    check(&[&[adrp(9, A).to(adr(0, A)), sum(1, 0, 0), add(0, 9, A).removed(), RET]], Is::Wrong(Read));
    check(&[&[adrp(0, A).removed(), add(0, 0, A).to(adr(0, B)), RET]], Is::Wrong(ReadByCaller));
}

#[test]
fn an_address_may_be_built_from_another() {
    let first = [adrp(0, A), add(0, 0, A)];
    let second = [adrp(1, B).removed(), add(1, 1, B).to(add(1, 0, B - A)), RET];
    check(&[&first, &second], Is::Proved);
    check(&[&first, &[clear(0)], &second], Is::Wrong(UnknownAddress));
}

#[test]
fn a_page_may_go_if_every_path_brings_it() {
    let rest = [adrp(9, B).removed(), ldr(0, 9, B), RET];
    check(&[&[adrp(9, A), b_eq(2), adrp(9, B)], &rest], Is::Proved);
    check(&[&[adrp(9, A), b_eq(2), adrp(9, FAR)], &rest], Is::Wrong(Read));
    check(&[&[adrp(9, A), adrp(9, A).removed(), ldr(0, 9, A), b_eq(-2), RET]], Is::Proved);
    check(&[&[adrp(9, A), adrp(9, A).removed(), ldr(9, 9, A), b_eq(-2), RET]], Is::Wrong(Read));
    check(&[&[adrp(18, A), adrp(18, A).removed(), ldr(0, 18, A), RET]], Is::Wrong(Read));
}

#[test]
fn an_access_keeps_its_address_operation_and_register() {
    let with = |new: Line| [adrp(9, A), ldr(0, 9, A).to(new), RET];
    check(&[&with(literal(0, B))], Is::Wrong(DifferentAddress));
    check(&[&with(literal(1, A))], Is::Wrong(DifferentOperation));
    check(&[&with(store(0, 9, A))], Is::Wrong(DifferentOperation));
    check(&[&with(clear(0))], Is::Wrong(NotUnderstood));
    check(&[&[adrp(9, A), ldr(10, 9, A).removed(), RET]], Is::Wrong(DifferentOperation));
}

#[test]
fn a_folded_store_still_reads_its_data() {
    let storing = |rt| [adrp(9, A), add(8, 9, A).removed(), store(rt, 8, 0).to(store(rt, 9, A)), RET];
    check(&[&storing(0)], Is::Proved);
    check(&[&storing(8)], Is::Wrong(Read));
}

#[test]
fn a_whole_address_may_be_a_global_register_variable_after_a_return() {
    let built_in = |rd| [adrp(8, A), add(rd, 8, A).removed(), store(0, rd.into(), 0).to(store(0, 8, A)), RET];
    check(&[&built_in(16)], Is::Proved);
    check(&[&built_in(9)], Is::Assumed(ReadByCaller));
}

#[test]
fn the_stack_pointer_is_not_the_zero_register() {
    check(&[&[adrp(9, A), add(31, 9, A).to(adr(31, A)), RET]], Is::Wrong(NotUnderstood));
}

#[test]
fn only_a_constant_slot_may_be_bypassed() {
    let bypass = |slot| [adrp(0, slot).removed(), ldr(0, 0, slot).to(adr(0, A)), RET];
    check(&[&bypass(GOT)], Is::Proved);
    check(&[&bypass(GOT + 8)], Is::Wrong(DifferentOperation));
    check(&[&[adrp(0, GOT).to(adrp(0, A)), ldr(0, 0, GOT).to(add(0, 0, A)), RET]], Is::Proved);
}

#[test]
fn nothing_is_known_at_an_entry() {
    check(&[&split(9, &[Function]), &[RET]], Is::Wrong(UnknownAddress));
    check(&[&split(9, &[]), &[RET, Function, b(-2)]], Is::Wrong(UnknownAddress));
    check(&[&split(9, &[]), &[RET, bl(-2)]], Is::Wrong(UnknownAddress));
    check(&[&split(9, &[]), &[adr(1, TEXT + 4), RET]], Is::Wrong(UnknownAddress));
    check(&[&split(9, &[]), &[adrp(1, TEXT), add(1, 1, 4), RET]], Is::Wrong(UnknownAddress));
    check(&[&split(9, &[]), &[RET, b(-2)]], Is::Assumed(UnseenEntry));
}

#[test]
fn a_call_keeps_what_its_callee_never_writes() {
    let across = |reg, callee: Line| [split(reg, &[bl(3)]), vec![RET, Function, callee, RET]].concat();
    check(&[&across(9, clear(10))], Is::Proved);
    check(&[&across(9, clear(9))], Is::Wrong(UnknownAddress));
    check(&[&across(9, blr(0))], Is::Wrong(UnknownAddress));
    check(&[&across(9, store(30, 0, 0))], Is::Wrong(UnknownAddress));
    check(&[&across(9, ldr(30, 0, 0))], Is::Wrong(UnknownAddress));
    check(&[&across(16, clear(10))], Is::Wrong(UnknownAddress));
    check(&[&across(19, blr(0))], Is::Assumed(KeptByCallee));
}

#[test]
fn a_difference_is_followed_into_callees() {
    let calling = |callee: Line| [bl(3), ldr(1, 12, B), RET, Function, b(1), Function, callee, RET];
    check(&[&consumed(12), &calling(clear(12))], Is::Proved);
    check(&[&consumed(12), &calling(clear(13))], Is::Wrong(Read));
    check(&[&consumed(13), &calling(ldr(0, 13, B))], Is::Wrong(Read));
    check(&[&consumed(19), &[bl(2), BRK, Function, store(19, 31, 0), clear(19), RET]], Is::Assumed(Saved));
    check(&[&consumed(19), &[bl(3), ldr(0, 19, B), BRK, Function, store(19, 31, 0), clear(19), RET]], Is::Wrong(Read));
    check(&[&consumed(19), &[store(19, 31, 0), BRK]], Is::Wrong(Read));
}

#[test]
fn a_difference_is_followed_back_to_callers() {
    let caller = |then: Line| [bl(3), then, RET, Function, b(1), Function];
    check(&[&caller(ldr(0, 2, B)), &consumed(2), &[RET]], Is::Wrong(Read));
    check(&[&caller(clear(9)), &consumed(9), &[RET]], Is::Proved);
    check(&[&caller(ldr(0, 9, B)), &consumed(9), &[RET]], Is::Wrong(Read));
    check(&[&[bl(3), ldr(0, 9, B), RET, Function, clear(0), Function], &consumed(9), &[RET]], Is::Wrong(Read));
}

#[test]
fn unknown_code_reads_by_convention() {
    check(&[&consumed(9), &[blr(2), RET]], Is::Proved);
    check(&[&consumed(8), &[blr(2), RET]], Is::Proved);
    check(&[&consumed(1), &[blr(2), BRK]], Is::Assumed(ReadByUnknownCode));
    check(&[&consumed(1), &[RET]], Is::Assumed(ReadByCaller));
    check(&[&consumed(9), &[word(0xd400_1001), BRK]], Is::Assumed(ReadByUnknownCode)); // svc
    let full = |reg| [adrp(reg, A).removed(), add(reg, reg, A).removed(), ldr(0, reg, 0).to(literal(0, A))];
    check(&[&full(8), &[blr(2), BRK]], Is::Assumed(ReadByUnknownCode));
    check(&[&full(15), &[blr(2), BRK]], Is::Assumed(ReadByUnknownCode));
    check(&[&full(17), &[blr(2), BRK]], Is::Proved);
}

#[test]
fn some_imports_read_another_register() {
    let stub = |slot| [bl(2), BRK, Function, adrp(16, slot), ldr(16, 16, slot), br(16)];
    check(&[&consumed(9), &[blr(16), BRK]], Is::Assumed(ReadByUnknownCode));
    check(&[&consumed(9), &stub(GOT + 16)], Is::Assumed(ReadByUnknownCode));
    check(&[&consumed(9), &stub(GOT + 24)], Is::Proved);
    check(&[&consumed(10), &stub(GOT + 24)], Is::Assumed(ReadByUnknownCode));
}

#[test]
fn a_dtrace_probe_reads_its_arguments() {
    let load = [adrp(0, A).removed(), add(0, 0, A).removed(), ldr(1, 0, 0).to(literal(1, A))];
    let mut pair = images(&[&load[..], &[word(NOP), clear(0), RET]].concat());
    let outcome = |[before, after]: &[Vec<u8>; 2]| {
        let removed = optimize(before, &Options::default()).unwrap().report.removed;
        (removed, verify::files(before, after).unwrap().counts().passes(true))
    };
    assert_eq!(outcome(&pair), (2, true));
    let section_type = Image::parse(&pair[0]).unwrap().sections[0].header_offset + 64;
    pair.iter_mut().for_each(|image| image[section_type] = 0xf); // S_DTRACE_DOF
    assert_eq!(outcome(&pair), (1, false));
}

#[test]
fn only_a_consumed_intermediate_is_assumed_dead() {
    check(&[&[adrp(1, A).removed(), add(1, 1, A).removed(), blr(2), BRK]], Is::Wrong(ReadByUnknownCode));
    check(&[&[adrp(0, A).removed(), add(0, 0, A).removed(), RET]], Is::Wrong(ReadByCaller));
    check(&[&[adrp(1, A).to(adrp(1, FAR)), ldr(0, 1, A).to(literal(0, A)), RET]], Is::Wrong(ReadByCaller));
}

#[test]
fn a_read_that_may_never_happen_is_a_doubt() {
    check(&[&[b_eq(4)], &consumed(9), &[blr(2), ldr(0, 9, B), RET]], Is::Assumed(ReadAfterCall));
    check(&[&[b_eq(3)], &consumed(9), &[sum(1, 9, 9), RET]], Is::Assumed(ReadAsFiller));
    check(&[&[b_eq(3)], &consumed(9), &[ldr(1, 9, B), RET]], Is::Wrong(Read));
    check(&[&consumed(9), &[sum(1, 9, 9), RET]], Is::Wrong(Read));
}

#[test]
fn a_computed_branch_may_land_anywhere() {
    let table = [ldr(11, 0, 0), sum(10, 1, 11), br(10)];
    check(&[&table, &split(9, &[]), &[RET]], Is::Proved);
    check(&[&[adrp(9, A)], &table, &split(9, &[]), &[RET]], Is::Proved);
    check(&[&[adrp(9, FAR)], &table, &split(9, &[]), &[RET]], Is::Assumed(ComputedBranch));
    let spilled = [adrp(12, FAR), store(12, 31, 0), ldr(9, 31, 0)];
    check(&[&spilled, &table, &split(9, &[]), &[RET]], Is::Assumed(ComputedBranch));
    check(&[&spilled[2..], &table, &split(9, &[]), &spilled[..2], &[RET]], Is::Proved);
    check(&[&spilled[2..], &table, &split(9, &[]), &spilled[..2], &[b(-8)]], Is::Assumed(ComputedBranch));
    check(&[&[sum(10, 1, 0), br(10)], &split(9, &[]), &[RET]], Is::Assumed(ComputedBranch));
    check(&[&table, &[adrp(9, A), add(9, 9, A), ldr(0, 9, 0).to(literal(0, A)), RET]], Is::Assumed(ComputedBranch));
    check(&[&table, &split(9, &[ldr(1, 9, A)]), &[RET]], Is::Assumed(ComputedBranch));
    check(&[&consumed(9), &table], Is::Assumed(ReadAfterBranch));
}

#[test]
fn a_pointer_branch_lands_on_entries() {
    let jump = [ldr(10, 0, 0), br(10), ldr(0, 9, B), RET];
    check(&[&consumed(9), &jump], Is::Proved);
    check(&[&consumed(9), &jump, &[Function, adr(0, TEXT + 16), RET]], Is::Assumed(ReadAfterBranch));
}

#[test]
fn an_island_is_followed() {
    let island = [bl(2), BRK, Function, adrp(16, TEXT), add(16, 16, 28), br(16), Function];
    check(&[&consumed(9), &island, &[ldr(0, 9, B), RET]], Is::Wrong(Read));
    check(&[&consumed(9), &island, &[ldr(0, 10, B), RET]], Is::Proved);
}

#[test]
fn data_in_code_may_not_change() {
    check(&[&[Marked], &consumed(9), &[RET]], Is::Wrong(Data));
    for reader in [[clear(1), literal(0, TEXT)], [adrp(1, TEXT), ldr(0, 1, 0)], [adr(1, TEXT), ldr(0, 1, 0)]] {
        check(&[&consumed(9), &reader, &[RET]], Is::Wrong(Data));
    }
}

/// With quadratic work these would take minutes, and with recursion they would overflow the stack.
#[test]
fn large_shapes_take_linear_work() {
    const COUNT: usize = 100_000;
    let redundant = [adrp(9, A), adrp(9, A).removed(), ldr(0, 9, A)];
    let dead = [adrp(10, A).removed()];
    let repeat = |line: &dyn Fn(i32) -> Vec<Line>| (0..COUNT as i32).rev().flat_map(line).collect::<Vec<_>>();
    let shapes = [
        // One function whose cases all lead to one long tail.
        [repeat(&|left| vec![b_eq(3), dead[0], b(3 * left + 1)]), vec![clear(0); COUNT], vec![RET]].concat(),
        // One function in which every page is known from its very start.
        [vec![adrp(9, A)], repeat(&|_| vec![b_eq(2), clear(0), redundant[1], redundant[2]]), vec![RET]].concat(),
        // A chain of calls, down which a difference is followed, and one up which it is.
        [dead.to_vec(), repeat(&|_| vec![Function, bl(2), RET]), vec![RET]].concat(),
        [repeat(&|_| vec![Function, bl(2), RET]), vec![Function], dead.to_vec(), vec![RET]].concat(),
        repeat(&|_| [&[Function], &redundant[..], &[RET]].concat()),
    ];
    for (shape, proved) in shapes.iter().zip([COUNT, COUNT, 1, 1, COUNT]) {
        let [before, after] = images(shape);
        assert_eq!(verify::files(&before, &after).unwrap().counts(), Counts { proved, assumed: 0, wrong: 0 });
    }
}
