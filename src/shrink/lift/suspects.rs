//! Finds code that lies among a compiler's functions, but may be used in other ways than by a call.
//!
//! Inline assembly and naked functions share a section, and its hints, with compiled code. What
//! tells them apart is their unwind data: there is none, or it says that no frame is ever made.
//! Swift, too, may leave it out, but its functions are known by their names.

use rayon::prelude::*;

use crate::arm64::opcode::BL;
use crate::arm64::{Flow, NOP, is_adrp};
use crate::error::Result;
use crate::facts::Imports;
use crate::preserve::Preserved;
use crate::read::{Image, swift_symbols};
use crate::remap::Unwind;
use crate::shrink::model::atoms::{Atom, input_section, last_word};
use crate::shrink::model::code::{Marks, addresses, within};
use crate::shrink::model::fields::Fields;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;
use crate::shrink::model::reason::Reason;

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

/// Makes the suspect atoms rigid. This has to run before exports and entry points are marked as taken.
pub fn hold(
    module: &mut Module,
    image: &Image,
    unwind: &Unwind,
    fields: &Fields,
    preserved: Option<&Preserved>,
) -> Result<()> {
    let swift = swift_symbols(image)?;
    let hints = preserved.map_or(&[][..], |preserved| &preserved.hints);
    let lacks_unwind_data =
        |atom: &Atom| unwind.encoding_at(atom.range.start).is_none() && swift.binary_search(&atom.range.start).is_err();
    let may_be_assembly = |atom: &Atom| {
        preserved.is_some()
            || atom.reasons.contains(Reason::ComputedBranch)
            || fields.unmarked_data.may_be_assembly(image, atom.range.clone())
    };
    let is_undescribed = |atom: &Atom| lacks_unwind_data(atom) && may_be_assembly(atom);
    let row_of = |atom: &Atom| {
        let is_slot = is_undescribed(atom) && within(hints, &atom.range, |hint| hint.first()).is_empty();
        is_slot.then(|| preserved.and_then(|preserved| input_section(preserved, atom.range.start)))
    };
    let rows: Vec<_> = module.atoms.par_iter().map(row_of).collect();

    // Adjacent atoms of assembly may be a row of slots, reached by arithmetic from one, so all keep their distances.
    let holds_data = |atom: &Atom| preserved.is_none() && atom.reasons.contains(Reason::DataInCode);
    let mut first = 0;
    for row in rows.chunk_by(PartialEq::eq) {
        if row[0].is_some() && module.atoms[first..][..row.len()].iter().any(|atom| atom.taken || holds_data(atom)) {
            module.atoms.hold_together(first, first + row.len() - 1, Reason::Assembly);
        }
        first += row.len();
    }

    let runs_copies = fields.fixups.binds.iter().any(|bind| MAKE_EXECUTABLE.contains(&bind.import.name));
    let is_frameless = |atom: &Atom| unwind.is_frameless(atom.range.clone());
    let reason = |atom: &Atom| match atom.reasons.first() {
        _ if is_undescribed(atom) => Some(Reason::Assembly),
        None if is_frameless(atom) && has_unreached_code(module, atom) => Some(Reason::SeveralEntries),
        None if runs_copies && runs_anywhere(module, atom) => Some(Reason::Template),
        _ => None,
    };
    let taken = module.atoms.par_iter().enumerate().filter(|(_, atom)| atom.taken);
    let held: Vec<_> = taken.filter_map(|(index, atom)| Some((index, reason(atom)?))).collect();
    held.into_iter().for_each(|(index, reason)| module.atoms[index].hold(reason));

    // Only a compiler is sure to end a function with a call that never returns.
    let imports = preserved.is_none().then(|| Imports::new(image, &fields.fixups));
    let may_run_on = |(atom, row): (&Atom, &Option<_>)| {
        let last = last_word(&module.code, &atom.range).map(Flow::of);
        let is_unproved = || {
            imports.as_ref().is_some_and(|imports| lacks_unwind_data(atom) && !ends_for_good(module, imports, atom, 0))
        };
        matches!(last, Some(Flow::Call(_) | Flow::CallTo(_))) && (row.is_some() || is_frameless(atom) || is_unproved())
    };
    let running_on: Vec<_> = module.atoms.par_iter().zip(&rows).positions(may_run_on).collect();
    running_on.into_iter().for_each(|index| module.atoms.hold_with_next(index));

    // A linker calls a load helper in the place of an `adrp`, where even `x16` may be live.
    if let Some(helpers) = image.section("__TEXT", "__delay_helper") {
        let is_helper = |op| matches!(op, Op::Relative { target, .. } if helpers.range().contains(&target));
        let calls_helper =
            |atom: &Atom| module.code.marked_ops(&atom.range, Marks::references).any(|(_, op)| is_helper(op));
        let callers: Vec<_> = module.atoms.par_iter().positions(calls_helper).collect();
        callers.into_iter().for_each(|index| module.atoms[index].hold(Reason::SeveralEntries));
    }
    Ok(())
}

/// Whether an atom ends in a trap, or in a call that is known never to return. `depth` counts the calls so far.
fn ends_for_good(module: &Module, imports: &Imports, atom: &Atom, depth: usize) -> bool {
    const MAX_DEPTH: usize = 4;
    const MAX_CALLEE_BYTES: u64 = 1024;
    let code = &module.code;
    let has_no_exit = |callee: &Atom| {
        code.ops(&callee.range).all(|(_, op)| {
            !matches!(Flow::of(op.word()), Flow::Return | Flow::JumpTo(_) | Flow::Unknown)
                && op.jump_target().is_none_or(|target| callee.range.contains(&target))
        })
    };
    match addresses(&atom.range).rfind(|&at| code.word(at) != NOP).map(|last| code.op(last)) {
        Some(Op::Relative { word: BL, target }) => {
            match module.atoms.starting_at(target).map(|index| &module.atoms[index]) {
                Some(callee) if depth < MAX_DEPTH && callee.len() <= MAX_CALLEE_BYTES => {
                    has_no_exit(callee) && ends_for_good(module, imports, callee, depth + 1)
                }
                _ => imports.behind(target).never_returns,
            }
        }
        last => last.is_some_and(|op| Flow::of(op.word()) == Flow::Trap),
    }
}

/// Whether an atom refers to nothing outside itself, so that a copy of it would run at any address.
fn runs_anywhere(module: &Module, atom: &Atom) -> bool {
    module.code.marked_ops(&atom.range, Marks::references).all(|(_, op)| match op {
        Op::Relative { word, target } => !is_adrp(word) && atom.range.contains(&target),
        _ => true,
    })
}

/// Whether an atom has an instruction that no branch or fall-through reaches. Compilers leave none, so such an
/// instruction is probably entered at an offset from the atom's start.
fn has_unreached_code(module: &Module, atom: &Atom) -> bool {
    let (code, range) = (&module.code, &atom.range);
    let branches = code.marked_ops(range, Marks::branches).filter_map(|(_, op)| op.jump_target());
    let cases = module.tables_in(range).iter().flat_map(|table| &table.targets);
    let mut targets: Vec<_> = branches.chain(cases.chain(module.pads_in(range)).copied()).collect();
    targets.sort_unstable();
    let mut is_reached = true;
    addresses(range).any(|at| {
        let (word, is_here) = (code.word(at), is_reached || targets.binary_search(&at).is_ok());
        is_reached = is_here && Flow::of(word).falls_through();
        !is_here && word != NOP && Flow::of(word) != Flow::Trap
    })
}
