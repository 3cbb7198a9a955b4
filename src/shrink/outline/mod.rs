//! Keeps one copy of each sequence of instructions that repeats, anywhere in the image.
//!
//! A body has no frame and makes no call but as its last act, so it is never on the stack when an
//! exception is thrown or a callee is traced. That leaves every unwind table true as it is.
//!
//! A sequence may hold branches that stay inside it. Compilers outline within one block, and so
//! miss their most common repeat, an inlined `if (--count == 0) free(object)`.

mod area;
mod items;
mod liveness;
mod repeats;
mod select;

use rayon::prelude::*;

pub use self::area::Area;
use self::area::{Body, Step};
use self::items::{Item, Reach, Role, items_of};
use self::repeats::{Search, Shape};
use self::select::{Choice, select};
use super::code::{B, BL, Link, Op, RET};
use super::program::Program;
use crate::addr::Addr;
use crate::arm64::Flow;
use crate::remap::Unwind;

const MAX_ROUNDS: usize = 5;
/// Another round is tried only if the last one replaced at least one instruction in this many.
const WORTH_ANOTHER_ROUND: usize = 400;
/// The bit that makes a `br` a `blr`.
const LINKS: u32 = 1 << 21;

/// Outlines from every piece that may change and is not `hot`.
pub fn outline(program: &mut Program, unwind: &Unwind, base: Addr, hot: &[bool]) {
    let text = program.code.range();
    let reach = Reach::new(base, text.end);
    let encoding_at = |item: &Item| unwind.encoding_at(text.start + item.offset.into());
    let mut bodies = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let cold = program.pieces.par_iter().zip(hot).filter(|(piece, hot)| piece.is_editable() && !**hot);
        let items: Vec<_> = cold.flat_map_iter(|(piece, _)| items_of(program, piece, unwind, reach)).collect();
        let repeats = Search { items: &items, encoding_at: &encoding_at }.run();
        let mut replaced = 0;
        for choice in select(&items, &repeats) {
            let body = body_of(program, &items, &choice, &bodies, reach);
            replace_sites(program, &items, &choice, bodies.len() as u32);
            bodies.push(body);
            replaced += choice.sites.len() * usize::from(choice.repeat.len);
        }
        if replaced * WORTH_ANOTHER_ROUND <= items.len() {
            break;
        }
    }
    program.outlined = Area::new(&bodies);
}

fn body_of(program: &Program, items: &[Item], choice: &Choice, earlier: &[Body], reach: Reach) -> Body {
    let (repeat, start) = (choice.repeat, program.code.range().start);
    let mut steps = Vec::with_capacity(repeat.cost() as usize);
    for item in &items[choice.sites[0].0 as usize..][..repeat.len.into()] {
        let op = program.code.op(start + item.offset.into());
        match (item.token.role(), op) {
            (Role::Skip(count), _) => steps.push(Step::Skip { word: op.word(), steps: count }),
            // Laying the area out turns the copy back into a branch, or lets one body fall into the other.
            (_, Op::Outlined { body, .. }) if repeat.shape != Shape::OptionalCall => {
                steps.extend(&earlier[body as usize].steps);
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
        (Op::Plain(word), _) if matches!(Flow::of(word), Flow::CallTo(_)) => Op::Plain(word & !LINKS),
        _ => op,
    }
}

/// The branch takes the place of the sequence's call if it has one, so that the return address
/// keeps its line and its call site; or else of the first instruction.
fn replace_sites(program: &mut Program, items: &[Item], choice: &Choice, body: u32) {
    let (start, len) = (program.code.range().start, usize::from(choice.repeat.len));
    let anchor = if matches!(choice.repeat.shape, Shape::Call | Shape::OptionalCall) { len - 1 } else { 0 };
    for &(position, link) in &choice.sites {
        for (index, item) in items[position as usize..][..len].iter().enumerate() {
            let op = if index == anchor { Op::Outlined { body, link } } else { Op::Gone };
            program.code.set(start + item.offset.into(), op);
        }
    }
}
