//! Which pages a computed branch can carry to wherever it lands.
//!
//! In a function with a computed branch, any instruction may be entered with unknown registers. But an
//! instruction that adds a page offset only makes sense with a page in its base register. Suppose that this
//! register holds no other page at any computed branch. Then a branch that lands between the `adrp` and its
//! user must bring the same page, and the user can still be rewritten.

use std::cell::{Cell, OnceCell};
use std::ops::ControlFlow;

use super::Facts;
use super::body::Body;
use crate::addr::Addr;
use crate::arm64::{Computed, Effects, Family, Flow, Insn, Reg, RegSet};
use crate::graph::{Seen, Step};
use crate::read::Pos;

/// The budget of a search, in steps for each instruction of the function.
const EFFORT: usize = 32;

/// The pages that a register may hold.
#[derive(Clone, Copy, Default, PartialEq)]
enum Pages {
    #[default]
    None,
    Only(Addr),
    Any,
}

/// Where the results of the function's `adrp`s end up.
#[derive(Default)]
struct Reached {
    /// The pages that each register may hold at a computed branch, not counting those loaded from memory.
    pages: [Pages; 32],
    /// Whether a page goes to memory, or anywhere else that cannot be followed.
    escapes: bool,
    /// Whether each register may be loaded on the way to a computed branch, and so hold a page that escaped.
    fetched: [OnceCell<bool>; 32],
}

/// The answers for one function, worked out when first needed.
#[derive(Default)]
pub struct CarriedPages(OnceCell<Box<Reached>>);

impl CarriedPages {
    /// Drops the answers that removing an `adrp` can change.
    pub fn forget(&mut self) {
        if self.0.get().is_some_and(|carried| carried.escapes || carried.pages != [Pages::None; 32]) {
            self.0.take();
        }
    }

    /// Whether `reg` may hold a page other than `page` at a computed branch of the function.
    pub fn may_hold_other_page(&self, facts: &Facts<'_>, body: &Body<'_>, reg: Reg, page: Addr) -> bool {
        let carried = self.0.get_or_init(|| Box::new(Reached::follow(facts, body)));
        ![Pages::None, Pages::Only(page)].contains(&carried.pages[reg.index()])
            || carried.escapes && *carried.fetched[reg.index()].get_or_init(|| may_be_fetched(facts, body, reg))
    }
}

impl Reached {
    fn follow(facts: &Facts<'_>, body: &Body<'_>) -> Self {
        let mut carried = Self::default();
        let mut pending = Vec::new();
        facts.code.for_each(body.range.clone(), Family::ADR_OR_ADRP, |pos, _| {
            if let Insn::Adrp { page, .. } = body.insn(pos) {
                pending.push((pos, Pages::Only(page)));
            }
        });
        let (mut copies, mut fuel) = (Seen::default(), body.range.len() * EFFORT);
        while let Some((def, pages)) = pending.pop() {
            let Some(reg) = Effects::of(body.word(def)).writes.iter().next() else { continue };
            let walk = body.walk_forward(def, reg, &mut fuel, |pos, effects| {
                if Flow::may_jump_indirectly(body.word(pos)) && facts.computed.contains(pos) {
                    let held = &mut carried.pages[reg.index()];
                    *held = if [Pages::None, pages].contains(held) { pages } else { Pages::Any };
                } else if effects.reads.contains(reg) && is_copy(body, pos) {
                    pending.extend(copies.insert(pos as u64).then_some((pos, Pages::Any)));
                } else if effects.reads.contains(reg) && body.insn(pos).offset_from(reg).is_none() {
                    carried.escapes = true;
                }
                Step::<()>::Continue
            });
            if walk.is_err() {
                return Self { pages: [Pages::Any; 32], ..carried };
            }
        }
        carried
    }
}

fn is_copy(body: &Body<'_>, pos: Pos) -> bool {
    matches!(body.insn(pos), Insn::Move { .. }) || matches!(Computed::decode(body.word(pos)), Computed::Select { .. })
}

/// Whether `reg` may be loaded, or copied from a register that may be, before a computed branch.
fn may_be_fetched(facts: &Facts<'_>, body: &Body<'_>, reg: Reg) -> bool {
    let visit = |pos| {
        let word = body.word(pos);
        let effects = Effects::of(word);
        let fetches = Effects::memory_base(word).is_some()
            || Insn::is_literal(word)
            || Computed::decode(word) == Computed::Vector;
        match effects.clobbers & RegSet::of(reg) {
            RegSet::NONE => Step::Continue,
            _ if fetches || is_copy(body, pos) || !effects.writes.contains(reg) => Step::Stop(()),
            _ => Step::Prune,
        }
    };
    let (branches, fuel) = (facts.computed.within(body.range.clone()), Cell::new(body.range.len() * EFFORT));
    body.walk_back(reg, branches.iter().copied(), &fuel, |_| ControlFlow::Continue(()), visit) != Ok(None)
}
