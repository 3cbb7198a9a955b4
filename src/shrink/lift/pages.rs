//! Addresses that `adrp` and a page offset build with no relocation to tell of them.
//!
//! If a page moves whole, its `adrp` can follow it, whatever uses the result. On any other page two addresses may
//! move apart, so each `adrp` has to be tied to one address, and each page offset has to be found.

use std::cell::Cell;
use std::ops::ControlFlow;

use crate::addr::Addr;
use crate::arm64::convention::CALLEE_SAVED_VARIABLES;
use crate::arm64::{Effects, Flow, Insn, Reg, page_offset_field};
use crate::error::{Result, bail};
use crate::graph::dispatch::sum_before;
use crate::graph::{Graph, Step};
use crate::read::{CallEffect, Image, Pos, Survival, may_reuse_page};
use crate::shrink::model::atoms::Atoms;
use crate::shrink::model::op::Op;

/// Compilers put a page offset close to its `adrp`. The image is refused if one search takes more steps than this.
const MAX_STEPS: usize = 1 << 18;

/// The instructions of one function that read the result of an `adrp`.
#[derive(Default)]
pub struct Users {
    /// Each `add`, load and store that adds an offset to the page, with that offset.
    pub offsets: Vec<(Addr, i64)>,
    /// Whether any other instruction may read the page.
    pub escapes: bool,
    /// Whether the page may reach the cases of a switch or a landing pad, which are not searched.
    is_partial: bool,
    /// The least offset that an outlined callee adds to the page.
    least_callee_offset: Option<i64>,
}

/// Follows the page that the `adrp` at `from` gives, until it is overwritten.
pub fn users(image: &Image, graph: &Graph, from: Addr) -> Result<Users> {
    let (mut users, page) = (Users::default(), Reg::rd(graph.word(graph.pos(from))));
    // An `adrp` into `xzr` has no users: as a base, that number is `sp`.
    if page == Reg::SP_OR_ZR {
        return Ok(users);
    }
    let walk = graph.walk_forward(graph.pos(from), page, &mut { MAX_STEPS }, |pos, effects| {
        match graph.insn(pos) {
            Insn::Add { rn, imm: offset, .. } | Insn::Access { rn, offset, .. } if rn == page => {
                users.offsets.push((graph.addr(pos), offset));
            }
            _ => users.escapes |= effects.reads.contains(page),
        }
        let mut call = || {
            let effect = CallEffect::of(image, graph.addr(pos), page);
            users.escapes |= effect.least_offset.is_some();
            users.least_callee_offset = users.least_callee_offset.into_iter().chain(effect.least_offset).min();
            effect
        };
        match Flow::of(graph.word(pos)) {
            Flow::Call(_) | Flow::CallTo(_) => {
                let after = (pos + 1..graph.range.end).map(|later| graph.word(later));
                let is_saved = CALLEE_SAVED_VARIABLES.contains(page);
                let is_lost = call().survival == Survival::Overwritten || !is_saved && !may_reuse_page(after, page);
                // A call that throws leaves a callee-saved register to a landing pad.
                users.is_partial |= is_saved;
                if is_lost {
                    return Step::<()>::Prune;
                }
            }
            flow @ Flow::Jump(_) if graph.branch_target(pos, flow).is_none() => _ = call(),
            Flow::JumpTo(_) => {
                users.is_partial = true;
                users.escapes |= sum_before(graph, pos).is_some();
            }
            _ => {}
        }
        Step::Continue
    });
    if walk.is_err() {
        bail!(Refused, "the search for the users of the adrp at {from} ran out of steps");
    }
    Ok(users)
}

/// An `add` anywhere in the function that would build the address of a function, were `page` in `reg` there.
fn possible_sum(graph: &Graph, reg: Reg, page: Addr, functions: &Atoms, known: &Users) -> Option<Addr> {
    let builds_function = |&pos: &Pos| match graph.insn(pos) {
        Insn::Add { rn, imm, .. } => rn == reg && imm % 4 == 0 && functions.is_start(page.offset(imm)),
        _ => false,
    };
    // An `add` that directly follows an `adrp` of its base, with no way in between them, has that one's page.
    let has_own_page = |pos: Pos| {
        let is_page = |before| matches!(graph.insn(before), Insn::Adrp { rd, .. } if rd == reg);
        !graph.is_join(pos) && graph.falls_from(pos).is_some_and(is_page)
    };
    let sums = graph.range.clone().filter(builds_function).filter(|&pos| !has_own_page(pos));
    sums.map(|pos| graph.addr(pos)).find(|&at| known.offsets.iter().all(|&(user, _)| user != at))
}

/// A function whose `adrp`s have no relocations.
pub struct Function<'a> {
    pub image: &'a Image<'a>,
    pub graph: &'a Graph<'a>,
    /// Landing pads, ascending.
    pub pads: &'a [Addr],
    /// Whether a `br` of the function may land inside it.
    pub may_have_cases: bool,
}

impl Function<'_> {
    /// Ties the `adrp` at `at` to one address, judging by its users alone. Returns the operations for the `adrp` and
    /// its users.
    ///
    /// A linker may let one `adrp` serve several addresses. The `adrp` then keeps one of them, and each other `add`
    /// becomes an `adr`. If the end of the page moves whole, `block` holds where that part starts, and the address that
    /// stands for all of it.
    pub fn tie(&self, at: Addr, functions: &Atoms, block: Option<(Addr, Addr)>) -> Result<Vec<(Addr, Op)>> {
        let Self { image, graph, .. } = *self;
        let Op::Relative { word, target: page } = Op::decode(graph.word(graph.pos(at)), at) else {
            return Ok(Vec::new());
        };
        let (reg, users) = (Reg::rd(word), users(image, graph, at)?);
        if users.is_partial
            && let Some(sum) = possible_sum(graph, reg, page, functions, &users)
        {
            bail!(Refused, "the add at {sum} may use the page of code that the adrp at {at} gives");
        }
        let anchor = block.map(|(_, anchor)| anchor);
        let meant = |offset: i64| match block {
            Some((start, anchor)) if page.offset(offset) >= start => anchor,
            _ => page.offset(offset),
        };
        let targets = || users.offsets.iter().map(|&(user, offset)| (user, meant(offset)));
        // What cannot be rewritten is right only if it reaches into the part of the page that moves whole.
        let suits_all = |&kept: &Addr| {
            !users.escapes || Some(kept) == anchor && users.least_callee_offset.is_none_or(|least| meant(least) == kept)
        };
        let Some(kept) = targets().map(|(_, target)| target).max().filter(suits_all) else {
            bail!(Refused, "the adrp at {at} gives a page of code, and what it is used for cannot be told");
        };
        let mut ops = vec![(at, Op::Relative { word, target: kept })];
        for (user, target) in targets().filter(|&(_, target)| Some(target) != anchor) {
            if !self.always_holds(reg, page, graph.pos(user)) {
                bail!(Refused, "the instruction at {user} may or may not use the page of code that {at} gives");
            }
            let word = graph.word(graph.pos(user));
            ops.push(match Insn::decode(word, user) {
                Insn::Add { rd, .. } if rd != Reg::SP_OR_ZR && (target != kept || !is_offset(word)) => {
                    (user, Op::adr(rd, target))
                }
                _ if target == kept && is_offset(word) => (user, Op::offset(word, target)),
                _ => bail!(Refused, "the instruction at {user} uses a page of code in a way that cannot be moved"),
            });
        }
        Ok(ops)
    }

    /// Whether `reg` holds `page` on every path to `user`. One path proves nothing: a page that is no longer needed
    /// can reach an ordinary `add` past a call that never returns, or where a variable is undefined.
    ///
    /// The cases of a switch are not known here. One may start after any call, branch or other user of the page.
    fn always_holds(&self, reg: Reg, page: Addr, user: Pos) -> bool {
        let Self { image, graph, pads, may_have_cases } = *self;
        let arrive = |pos: Pos| {
            let is_entry = pos == graph.range.start
                || graph.predecessors(pos).next().is_none()
                || pads.binary_search(&graph.addr(pos)).is_ok();
            if is_entry { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let visit = |pos: Pos| {
            let word = graph.word(pos);
            let effects = Effects::of(word);
            let is_kept = match Flow::of(word) {
                _ if graph.insn(pos) == (Insn::Adrp { rd: reg, page }) => return Step::Prune,
                Flow::Call(_) | Flow::CallTo(_) => {
                    !may_have_cases
                        && CALLEE_SAVED_VARIABLES.contains(reg)
                        && CallEffect::of(image, graph.addr(pos), reg).survival == Survival::Kept
                }
                Flow::Jump(_) | Flow::Branch(_) => !may_have_cases,
                _ if effects == Effects::UNKNOWN => true,
                _ => !(effects.clobbers.contains(reg) || may_have_cases && effects.reads.contains(reg)),
            };
            if is_kept { Step::Continue } else { Step::Stop(()) }
        };
        graph.walk_back(reg, [user], &Cell::new(MAX_STEPS), arrive, visit) == Ok(None)
    }
}

fn is_offset(word: u32) -> bool {
    page_offset_field(word).is_some()
}
