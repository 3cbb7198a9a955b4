//! Tells a rewritten instruction from one that is simply different.
//!
//! A linker's hint pass and `optimize` change only instructions that build or use a known address. Each
//! such instruction either gets the same address in another way or, if it only built an address, becomes a
//! `nop`. Whether a removed instruction was needed is left to the verifier.

use super::Rewrite;
use super::trace::{FixedSlots, Step, Words, trace};
use crate::addr::Addr;
use crate::arm64::{Insn, Reg};

/// How many instructions after an `adrp` are searched for its hinted partners.
const HINT_SPAN: usize = 1 << 14;

/// Compares an atom as first linked with the same atom in the image. Adds its rewrites to
/// `rewrites`, and returns the places of all other differences, ascending.
pub(super) fn explain(
    addr: Addr,
    original: &[u8],
    linked: &[u8],
    slots: &FixedSlots,
    rewrites: &mut Vec<Rewrite>,
) -> Vec<Addr> {
    let (old, new) = (Words::new(addr, original), Words::new(addr, linked));
    let (first_rewrite, mut others) = (rewrites.len(), Vec::new());
    let (mut moved_pages, mut loaded_pages) = (Vec::new(), Vec::new());
    trace([old, new], slots, |index, [before, after]| {
        if old.word(index) == new.word(index) {
            return;
        }
        loaded_pages.extend(before.accessed.and(before.result).map(Addr::page));
        let place = old.place(index);
        let allowed = match (old.insn(index), new.insn(index)) {
            (Insn::Adrp { rd, .. }, Insn::Adrp { rd: new_rd, page }) => {
                moved_pages.push((place, page));
                rd == new_rd
            }
            (Insn::Adrp { rd, page }, Insn::Adr { rd: new_rd, target }) => {
                builds_early(old, new, index, (rd, page), (new_rd, target))
            }
            (old, new) => is_restated(old, new, before, after),
        };
        if allowed { rewrites.push(Rewrite { place, original: old.word(index) }) } else { others.push(place) }
    });
    // An `adrp` may change its page only for a GOT load that became an `add`.
    loaded_pages.sort_unstable();
    others
        .extend(moved_pages.iter().filter(|moved| loaded_pages.binary_search(&moved.1).is_err()).map(|moved| moved.0));
    let ragged = (0..original.len().min(3)).chain(original.len().saturating_sub(3)..original.len());
    let ragged = ragged.filter(|&at| original[at] != linked[at]).map(|at| addr + at as u64);
    others.extend(ragged.filter(|&place| old.index(place).is_none()));
    rewrites[first_rewrite..].sort_unstable_by_key(|rewrite| rewrite.place);
    others.sort_unstable();
    others.dedup();
    others
}

/// Adds the instructions of an atom that may be rewritten to `found`, ascending.
pub(super) fn rewritable(addr: Addr, original: &[u8], slots: &FixedSlots, found: &mut Vec<Rewrite>) {
    let (code, first) = (Words::new(addr, original), found.len());
    if code.has_addresses() {
        trace([code], slots, |index, [step]| {
            if step != Step::default() {
                found.push(Rewrite { place: code.place(index), original: code.word(index) });
            }
        });
        found[first..].sort_unstable_by_key(|rewrite| rewrite.place);
    }
}

fn is_restated(old: Insn, new: Insn, before: Step, after: Step) -> bool {
    match (old, new) {
        (Insn::Move { .. }, _) => false,
        (_, Insn::Nop) => before.result.is_some(),
        (
            Insn::Access { op, rt, .. },
            Insn::Access { op: new_op, rt: new_rt, .. } | Insn::Literal { op: new_op, rt: new_rt, .. },
        ) => (op, rt) == (new_op, new_rt) && before.accessed.is_some() && before.accessed == after.accessed,
        (
            Insn::Add { rd, .. } | Insn::Access { rt: rd, .. } | Insn::Literal { rt: rd, .. },
            Insn::Adr { rd: new_rd, .. } | Insn::Add { rd: new_rd, .. },
        ) => rd == new_rd && before.result.is_some() && before.result == after.result,
        _ => false,
    }
}

/// Whether the `adr` that replaced the `adrp` at `index` is a linker's rewrite. The linker builds the
/// result of the `add` there, and removes the `add`. ld64 may also fold in the offset of a load or store
/// that follows. `page` and `built` are the register and address of the old and the new instruction.
fn builds_early(old: Words, new: Words, index: usize, page: (Reg, Addr), built: (Reg, Addr)) -> bool {
    let changed_after = |index: usize| {
        (index + 1..old.len().min(index + HINT_SPAN)).filter(move |&later| old.word(later) != new.word(later))
    };
    let folds =
        |later, rest| matches!(old.insn(later), Insn::Access { rn, offset, .. } if (rn, offset) == (built.0, rest));
    changed_after(index).any(|partner| match (old.insn(partner), new.insn(partner)) {
        (Insn::Add { rd, rn, imm }, Insn::Nop) if (rn, rd) == (page.0, built.0) => {
            let rest = built.1 - page.1.offset(imm);
            rest == 0 || changed_after(partner).take(8).any(|later| folds(later, rest))
        }
        _ => false,
    })
}
