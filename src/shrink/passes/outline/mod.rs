//! Keeps one copy of each sequence of instructions that repeats, anywhere in the image.
//!
//! A body has no frame of its own, and can make a call only as a final jump. So it is never on the stack when an
//! exception is thrown or a callee is traced, and every unwind table stays true as it is.
//!
//! ```text
//! stp x20, x19, [sp, #-32]!        mov x16, x30        body:  stp x20, x19, [sp, #-32]!
//! stp x29, x30, [sp, #16]          bl  body                   stp x29, x16, [sp, #16]
//! add x29, sp, #16                                            add x29, sp, #16
//! mov x19, x0                                                 mov x19, x0
//! bl  _lock                                                   b   _lock
//! ```
//!
//! A sequence may hold branches that stay inside it. Compilers outline within one basic block, and so miss their most
//! common repeat, an inlined `if (--count == 0) free(object)`.

mod cold;
mod items;
mod select;
mod sequence;
mod token;
mod trie;

use rayon::prelude::*;

use self::cold::NoReturn;
use self::items::{Item, Items, Scope};
use self::select::{Costs, Site, select};
use self::sequence::Sequence;
use self::token::{Reach, Role};
use self::trie::Trie;
use crate::addr::Addr;
use crate::arm64::opcode::{B, BL};
use crate::arm64::{RET, stores_link, with_stashed_link, without_link};
use crate::read::runtime::encoding::ARM64_FRAMELESS;
use crate::remap::Unwind;
use crate::shrink::model::area::{Area, Body, Step};
use crate::shrink::model::atoms::Atom;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::{BodyLink, Op};

/// Which repeated sequences are outlined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlining {
    None,
    /// Sequences that run only on the way to a throw, a panic or a trap, or in a landing pad.
    Cold,
    /// Sequences that are so long that outlining saves more than compression, and that are cold or in no loop.
    Long,
    All,
}

/// Outlines from those of `atoms` that are editable and not `hot`. `atoms` must be in their new order.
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
    let items = Items::new(module, &atoms, unwind, reach, scope);
    let costs = if outlining == Outlining::Long { Costs::DEFLATED } else { Costs::INSTRUCTIONS };
    let sites = select(&items, &Trie::new(&items.all, &encoding_at), costs);

    // A node comes before its children in the trie, and their bodies have to be laid out before its own.
    let key = |site: &Site| std::cmp::Reverse((site.node, site.len));
    let mut models = sites.clone();
    models.par_sort_unstable_by_key(|site| (key(site), site.start));
    models.dedup_by_key(|site| key(site));
    let body = |site: &Site| {
        let own = &items.all[site.items()];
        let encoding = encoding_at(&own[own.len() - 1]).filter(|_| site.link == BodyLink::Jump);
        Body { steps: steps_of(module, own, site.link, reach), encoding: encoding.unwrap_or(ARM64_FRAMELESS) }
    };
    let bodies: Vec<_> = models.par_iter().map(body).collect();
    let body_of = |site: &Site| models.partition_point(|model| key(model) < key(site)) as u32;
    (module.outlined, ()) = rayon::join(|| Area::new(&bodies), || replace_sites(module, &items.all, &sites, body_of));
}

/// The body for the sequence `items`.
fn steps_of(module: &Module, items: &[Item], link: BodyLink, reach: Reach) -> Vec<Step> {
    let start = module.code.range().start;
    let step = |item: &Item| match (item.token.skipped(), module.code.op(start + item.offset.into())) {
        (Some(steps), op) => Step::Skip { word: op.word(), steps },
        (_, Op::Plain(word)) if link == BodyLink::Stashed && stores_link(word) => {
            Step::Op(Op::Plain(with_stashed_link(word)))
        }
        (_, op) => Step::Op(in_body(op, reach)),
    };
    items.iter().map(step).chain(Sequence::of(items).returns().then_some(Step::Op(Op::Plain(RET)))).collect()
}

/// The form that an operation takes in a body. A call becomes a jump, since `x30` already leads back to the site.
fn in_body(op: Op, reach: Reach) -> Op {
    match (op, op.as_adr()) {
        (_, Some((rd, target))) if !reach.covers(target) => Op::Far { rd, target },
        (Op::Relative { word: BL, target }, _) => Op::Relative { word: B, target },
        (Op::Plain(word), _) => Op::Plain(without_link(word)),
        _ => op,
    }
}

/// Replaces each site by a branch to its body. The branch takes the place of the sequence's call, so that the return
/// address keeps its line and its LSDA call site. With no call, it takes the first instruction's place.
fn replace_sites(module: &mut Module, items: &[Item], sites: &[Site], body_of: impl Fn(&Site) -> u32 + Sync) {
    let start = module.code.range().start;
    let replacement = |site: &Site| {
        let (own, at) = (&items[site.items()], |item: &Item| start + item.offset.into());
        let (first, last) = (&own[0], &own[own.len() - 1]);
        let anchor = if last.token.role() == Role::Call { last } else { first };
        (at(first)..at(last) + 4, (at(anchor), Op::Outlined { body: body_of(site), link: site.link }))
    };
    let branches;
    (module.sequences, branches) = sites.par_iter().map(replacement).unzip();
    module.sequences.sort_by_key(|sequence| sequence.start);
    module.sequences.iter().for_each(|sequence| module.code.move_to_body(sequence));
    module.code.replace(branches);
}
