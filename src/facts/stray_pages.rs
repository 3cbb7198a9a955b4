//! Which pages a computed branch can carry to wherever it lands.
//!
//! An instruction that takes a page offset only makes sense with a page in its base register. So
//! a computed branch at which that register holds no other page either never lands between the
//! `adrp` and that instruction, or brings the same value.

use std::cell::OnceCell;
use std::ops::ControlFlow;

use super::Facts;
use super::body::{Body, Seen, Step};
use crate::addr::Addr;
use crate::arm64::{Computed, Effects, Insn, Reg, RegSet};
use crate::read::Pos;

/// Instructions searched for a use that copies a page out of sight.
const LIMIT: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Pages {
    None,
    Only(Addr),
    Any,
}

/// The answers for one function, worked out as they are needed.
#[derive(Default)]
pub struct StrayPages {
    by_register: [OnceCell<Pages>; 32],
    page_escapes: OnceCell<bool>,
}

impl StrayPages {
    /// Whether `reg` may hold another page than `page` at a computed branch of the function.
    pub fn threaten(&self, facts: &Facts<'_>, body: &Body<'_>, reg: Reg, page: Addr) -> bool {
        let pages = *self.by_register[reg.index()].get_or_init(|| self.search(facts, body, reg));
        pages != Pages::None && pages != Pages::Only(page)
    }

    fn search(&self, facts: &Facts<'_>, body: &Body<'_>, reg: Reg) -> Pages {
        let branches: Vec<Pos> = facts.computed.within(body.range.clone()).collect();
        let mut pages = Pages::None;
        // For each register, the places before which its value matters.
        let mut wanted: [Vec<Pos>; 32] = Default::default();
        let (mut started, mut copies) = (RegSet::of(reg), Seen::default());
        wanted[reg.index()].clone_from(&branches);
        // Each round follows copies one step further; compilers chain few.
        for _ in 0..64 {
            let Some(reg) = RegSet::ALL.iter().find(|reg| !wanted[reg.index()].is_empty()) else { return pages };
            let ends = std::mem::take(&mut wanted[reg.index()]);
            let visit = |pos| {
                let word = body.word(pos);
                let effects = Effects::of(word);
                if !effects.clobbers.contains(reg) {
                    return Step::Continue;
                }
                match body.insn(pos) {
                    Insn::Adrp { page, .. } if pages == Pages::None || pages == Pages::Only(page) => {
                        pages = Pages::Only(page)
                    }
                    Insn::Adrp { .. } => return Step::Stop(()),
                    _ if is_copy(body, pos) => {
                        let sources = if copies.insert(pos as u64) { effects.reads } else { RegSet::NONE };
                        for source in sources.iter() {
                            wanted[source.index()].push(pos);
                        }
                        // The copy may itself be reached from a computed branch.
                        for source in (sources - started).iter() {
                            wanted[source.index()].extend(&branches);
                        }
                        started |= sources;
                    }
                    _ if self.may_recover_page(body, pos) => return Step::Stop(()),
                    _ => {}
                }
                if effects.writes.contains(reg) { Step::Prune } else { Step::Continue }
            };
            if body.walk_back(ends, |_| ControlFlow::Continue(()), visit).is_some() {
                break;
            }
        }
        Pages::Any
    }

    /// Whether the instruction at `pos` may fetch a page from memory or a vector register.
    fn may_recover_page(&self, body: &Body<'_>, pos: Pos) -> bool {
        let word = body.word(pos);
        let fetches = Effects::memory_base(word).is_some() || Computed::decode(word) == Computed::Vector;
        fetches && *self.page_escapes.get_or_init(|| page_escapes(body))
    }
}

fn is_copy(body: &Body<'_>, pos: Pos) -> bool {
    matches!(body.insn(pos), Insn::Move { .. }) || matches!(Computed::decode(body.word(pos)), Computed::Select { .. })
}

/// Whether any page of the function is used other than by adding an offset to it.
fn page_escapes(body: &Body<'_>) -> bool {
    body.range.clone().any(|pos| {
        let Insn::Adrp { rd, .. } = body.insn(pos) else { return false };
        body.find_reader(pos, rd, LIMIT, |reader| body.insn(reader).offset_from(rd).is_none()) != Ok(None)
    })
}
