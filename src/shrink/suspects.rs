//! Code that may do more than be called, though it lies among a compiler's.
//!
//! Inline assembly and naked functions share a section, and its hints, with compiled code. What
//! tells them apart is their unwind data: there is none, or it says that no frame is ever made.

use rayon::prelude::*;

use super::code::{Marks, addresses, within};
use super::op::{Op, is_adrp};
use super::pieces::{Piece, input_section, last_word};
use super::program::Program;
use super::report::Reason;
use crate::arm64::{Flow, NOP};
use crate::preserve::Preserved;
use crate::read::runtime::Fixups;
use crate::remap::Unwind;

/// A program needs one of these to run code that it has copied.
const MAKE_EXECUTABLE: [&[u8]; 9] = [
    b"_mprotect",
    b"_vm_protect",
    b"_mach_vm_protect",
    b"_vm_remap",
    b"_mach_vm_remap",
    b"_pthread_jit_write_protect_np",
    b"_pthread_jit_write_with_callback_np",
    b"_sys_icache_invalidate",
    b"___clear_cache",
];

/// Makes such code rigid. Exports and entry points do not count as taken yet.
pub fn hold(program: &mut Program, unwind: &Unwind, fixups: &Fixups, preserved: Option<&Preserved>) {
    let hints = preserved.map_or(&[][..], |preserved| &preserved.hints);
    let is_undescribed = |piece: &Piece| unwind.encoding_at(piece.range.start).is_none();
    let row_of = |piece: &Piece| {
        let is_slot = is_undescribed(piece) && within(hints, &piece.range, |hint| hint.first()).is_empty();
        is_slot.then(|| preserved.and_then(|all| input_section(all, piece.range.start)))
    };
    let rows: Vec<_> = program.pieces.par_iter().map(row_of).collect();

    // A row of slots is reached by arithmetic from one of them, so all keep their distances.
    let mut first = 0;
    for row in rows.chunk_by(PartialEq::eq) {
        if row[0].is_some() && program.pieces[first..][..row.len()].iter().any(|piece| piece.taken) {
            program.pieces.hold_together(first, first + row.len() - 1, Reason::Assembly);
        }
        first += row.len();
    }

    let runs_copies = fixups.binds.iter().any(|bind| MAKE_EXECUTABLE.contains(&bind.import.name));
    let is_frameless = |piece: &Piece| unwind.is_frameless(piece.range.clone());
    let reason = |piece: &Piece| match piece.rigid {
        _ if is_undescribed(piece) => Some(Reason::Assembly),
        None if is_frameless(piece) && has_unreached_code(program, piece) => Some(Reason::SeveralEntries),
        None if runs_copies && runs_anywhere(program, piece) => Some(Reason::Template),
        _ => None,
    };
    let taken = program.pieces.par_iter().enumerate().filter(|(_, piece)| piece.taken);
    let held: Vec<_> = taken.filter_map(|(index, piece)| Some((index, reason(piece)?))).collect();
    held.into_iter().for_each(|(index, reason)| program.pieces[index].hold(reason));

    // Only a compiler is sure to end a function with a call that never returns.
    let may_run_on = |(piece, row): (&Piece, &Option<_>)| {
        let last = last_word(&program.code, &piece.range).map(Flow::of);
        matches!(last, Some(Flow::Call(_) | Flow::CallTo(_))) && (row.is_some() || is_frameless(piece))
    };
    let running_on: Vec<_> = program.pieces.par_iter().zip(&rows).positions(may_run_on).collect();
    running_on.into_iter().for_each(|index| program.pieces.hold_with_next(index));
}

/// Whether it refers to nothing outside itself, so that a copy would work.
fn runs_anywhere(program: &Program, piece: &Piece) -> bool {
    program.code.marked_ops(&piece.range, Marks::references).all(|(_, op)| match op {
        Op::Relative { word, target } => !is_adrp(word) && piece.range.contains(&target),
        _ => true,
    })
}

/// Compilers leave no instruction that nothing leads to. So one is reached by an offset from the start.
fn has_unreached_code(program: &Program, piece: &Piece) -> bool {
    let (code, range) = (&program.code, &piece.range);
    let branches = code.marked_ops(range, Marks::branches).filter_map(|(_, op)| op.jump_target());
    let cases = program.tables_in(range).iter().flat_map(|table| &table.targets);
    let mut targets: Vec<_> = branches.chain(cases.chain(program.pads_in(range)).copied()).collect();
    targets.sort_unstable();
    let mut is_reached = true;
    addresses(range).any(|at| {
        let (word, is_here) = (code.word(at), is_reached || targets.binary_search(&at).is_ok());
        is_reached = is_here && Flow::of(word).falls_through();
        !is_here && word != NOP && Flow::of(word) != Flow::Trap
    })
}
