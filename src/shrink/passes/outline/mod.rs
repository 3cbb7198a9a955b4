//! Keeps one copy of each sequence of instructions that repeats, anywhere in the image.
//!
//! A body has no frame and makes no call but as its last act, so it is never on the stack when an
//! exception is thrown or a callee is traced. That leaves every unwind table true as it is.
//!
//! ```text
//! stp x20, x19, [sp, #-32]!        mov x16, x30        body:  stp x20, x19, [sp, #-32]!
//! stp x29, x30, [sp, #16]          bl  body                   stp x29, x16, [sp, #16]
//! add x29, sp, #16                                            add x29, sp, #16
//! mov x19, x0                                                 mov x19, x0
//! bl  _lock                                                   b   _lock
//! ```
//!
//! A sequence may hold branches that stay inside it. Compilers outline within one block, and so
//! miss their most common repeat, an inlined `if (--count == 0) free(object)`.

mod cold;
mod items;
mod repeats;
mod select;
mod token;

use rayon::prelude::*;

use self::cold::NoReturn;
use self::items::{Item, Items, Scope, Site};
use self::repeats::{Shape, search};
use self::select::{Choice, Goal, select};
use self::token::{Reach, Role};
use crate::addr::Addr;
use crate::arm64::opcode::{B, BL};
use crate::arm64::{RET, stores_link, with_stashed_link, without_link};
use crate::remap::Unwind;
use crate::shrink::model::area::{Area, Body, Step};
use crate::shrink::model::atoms::Atom;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::{Link, Op};

const MAX_ROUNDS: usize = 5;
/// Another round is tried only if the last one replaced at least one instruction in this many.
const WORTH_ANOTHER_ROUND: usize = 400;

/// Which repeated sequences are outlined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlining {
    None,
    /// Those that run only on the way to a throw, a panic or a trap, or in a landing pad.
    Cold,
    /// Those that are too long for a compressor to do as well, and that are cold or in no loop.
    Long,
    All,
}

/// Outlines from each of `atoms`, which are in their new order, that may change and is not `hot`.
pub fn outline(
    module: &mut Module,
    unwind: &Unwind,
    base: Addr,
    outlining: Outlining,
    mut atoms: Vec<usize>,
    hot: &[usize],
) {
    let text = module.code.range();
    let reach = Reach::new(base, text.end);
    let encoding_at = |item: &Item| unwind.encoding_at(text.start + item.offset.into());
    let mut is_hot = vec![false; module.atoms.len()];
    hot.iter().for_each(|&index| is_hot[index] = true);
    atoms.retain(|&index| module.atoms[index].is_editable() && !is_hot[index]);
    let no_return = (outlining != Outlining::All).then(|| NoReturn::find(module));
    let scope =
        no_return.as_ref().map(|no_return| Scope { no_return, takes_straight_code: outlining == Outlining::Long });
    let may_gain =
        |atom: &&Atom| scope.is_none_or(|scope| scope.takes_straight_code || scope.no_return.may_be_cold(module, atom));
    let atoms: Vec<_> = atoms.par_iter().map(|&index| &module.atoms[index]).filter(may_gain).collect();
    let mut items = Items::new(module, &atoms, unwind, reach, scope);
    let goal = if outlining == Outlining::Long { Goal::Deflated } else { Goal::Instructions };
    let mut bodies = Vec::new();
    for round in 1.. {
        let repeats = search(&items.all, &encoding_at);
        let choices = select(&items.all, &repeats, goal);
        let (sites, added) = rayon::join(
            || sites_of(&choices, bodies.len() as u32),
            || choices.par_iter().map(|choice| body_of(module, &items.all, choice, &bodies, reach)).collect::<Vec<_>>(),
        );
        bodies.extend(added);
        replace_sites(module, &items.all, &sites);
        let replaced: usize = sites.iter().map(|site| usize::from(site.len)).sum();
        if round == MAX_ROUNDS || replaced * WORTH_ANOTHER_ROUND <= items.all.len() {
            break;
        }
        items.contract(&sites);
    }
    (module.outlined, ()) = rayon::join(|| Area::new(&bodies), move || drop(items));
}

fn body_of(module: &Module, items: &[Item], choice: &Choice, earlier: &[Body], reach: Reach) -> Body {
    let (repeat, start) = (choice.repeat, module.code.range().start);
    let mut steps = Vec::with_capacity(repeat.cost() as usize);
    for item in &items[choice.sites[0].0 as usize..][..repeat.len.into()] {
        let op = module.code.op(start + item.offset.into());
        match (item.token.role(), op) {
            (Role::Skip(count), _) => steps.push(Step::Skip { word: op.word(), steps: count }),
            // Laying the area out turns the copy back into a branch, or lets one body fall into the other.
            (_, Op::Outlined { body, .. }) if repeat.shape != Shape::OptionalCall => {
                steps.extend(&earlier[body as usize].steps);
            }
            (_, Op::Plain(word)) if repeat.stashes_link && stores_link(word) => {
                steps.push(Step::Op(Op::Plain(with_stashed_link(word))))
            }
            _ => steps.push(Step::Op(in_body(op, reach))),
        }
    }
    if matches!(repeat.shape, Shape::Plain | Shape::OptionalCall) {
        steps.push(Step::Op(Op::Plain(RET)));
    }
    Body { steps, encoding: repeat.encoding }
}

/// A call becomes a jump, since `x30` already leads back to the site.
fn in_body(op: Op, reach: Reach) -> Op {
    match (op, op.as_adr()) {
        (_, Some((rd, target))) if !reach.covers(target) => Op::Far { rd, target },
        (Op::Relative { word: BL, target }, _) => Op::Relative { word: B, target },
        (Op::Outlined { body, .. }, _) => Op::Outlined { body, link: Link::Jump },
        (Op::Plain(word), _) => Op::Plain(without_link(word)),
        _ => op,
    }
}

/// The branch takes the place of the sequence's call if it has one, so that the return address
/// keeps its line and its call site; or else of the first instruction.
fn sites_of(choices: &[Choice], first_body: u32) -> Vec<Site> {
    let mut sites = Vec::with_capacity(choices.iter().map(|choice| choice.sites.len()).sum());
    for (body, Choice { repeat, sites: own }) in (first_body..).zip(choices) {
        let anchor = if matches!(repeat.shape, Shape::Call | Shape::OptionalCall) { repeat.len - 1 } else { 0 };
        sites.extend(own.iter().map(|&(position, link)| Site { position, len: repeat.len, anchor, body, link }));
    }
    sites.par_sort_unstable_by_key(|site| site.position);
    sites
}

fn replace_sites(module: &mut Module, items: &[Item], sites: &[Site]) {
    let Module { code, sequences, .. } = module;
    let start = code.range().start;
    let branches = sites.iter().map(|&Site { position, len, anchor, body, link }| {
        let at = |index: u8| start + items[position as usize + usize::from(index)].offset.into();
        let sequence = at(0)..at(len - 1) + 4;
        code.move_to_body(&sequence);
        sequences.push(sequence);
        (at(anchor), Op::Outlined { body, link })
    });
    let branches = branches.collect();
    code.replace(branches);
    // A sequence may hold the branch of an earlier round's, and then takes in all of that one.
    sequences.sort_by_key(|sequence| sequence.start);
    sequences.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        last.end = if overlaps { last.end.max(next.end) } else { last.end };
        overlaps
    });
}
