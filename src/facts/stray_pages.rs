//! Which pages a computed branch can carry to wherever it lands.
//!
//! An instruction that takes a page offset only makes sense with a page in its base register. So
//! a computed branch at which that register holds no other page either never lands between the
//! `adrp` and that instruction, or brings the same value.

use std::cell::{Cell, OnceCell};
use std::ops::ControlFlow;

use super::Facts;
use super::body::Body;
use crate::addr::Addr;
use crate::arm64::{Computed, Effects, Flow, Insn, Reg, RegSet};
use crate::graph::{Seen, Step};
use crate::read::Pos;

/// Instructions searched, for each one in the function.
const EFFORT: usize = 32;

#[derive(Clone, Copy, Default, PartialEq)]
enum Pages {
    #[default]
    None,
    Only(Addr),
    Any,
}

/// Where the function's pages get to.
#[derive(Default)]
struct Carried {
    /// What each register may hold at a computed branch, memory aside.
    pages: [Pages; 32],
    /// Whether a page goes to memory, or anywhere else that cannot be followed.
    escapes: bool,
    /// Whether each register may have been fetched from there on the way to a computed branch.
    fetched: [OnceCell<bool>; 32],
}

/// The answers for one function, worked out when first needed.
#[derive(Default)]
pub struct StrayPages(OnceCell<Box<Carried>>);

impl StrayPages {
    /// Drops the answers that removing an `adrp` can change.
    pub fn forget(&mut self) {
        if self.0.get().is_some_and(|carried| carried.escapes || carried.pages != [Pages::None; 32]) {
            self.0.take();
        }
    }

    /// Whether `reg` may hold another page than `page` at a computed branch of the function.
    pub fn threaten(&self, facts: &Facts<'_>, body: &Body<'_>, reg: Reg, page: Addr) -> bool {
        let carried = self.0.get_or_init(|| Box::new(Carried::follow(facts, body)));
        ![Pages::None, Pages::Only(page)].contains(&carried.pages[reg.index()])
            || carried.escapes && *carried.fetched[reg.index()].get_or_init(|| may_be_fetched(facts, body, reg))
    }
}

impl Carried {
    fn follow(facts: &Facts<'_>, body: &Body<'_>) -> Self {
        let mut carried = Self::default();
        let mut pending = Vec::new();
        facts.code.for_each(body.range.clone(), Insn::is_adr_or_adrp, |pos, _| {
            if let Insn::Adrp { page, .. } = body.insn(pos) {
                pending.push((pos, Pages::Only(page)));
            }
        });
        let (mut copies, mut fuel) = (Seen::default(), body.range.len() * EFFORT);
        while let Some((def, pages)) = pending.pop() {
            let Some(reg) = Effects::of(body.word(def)).writes.iter().next() else { continue };
            let walk = body.walk_on(def, reg, &mut fuel, |pos, effects| {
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
