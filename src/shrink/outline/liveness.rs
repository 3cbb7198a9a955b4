//! Which registers a function may still read, with no calling convention assumed.
//!
//! Compilers' own outlined functions and `preserve_most` break the convention, so a register is
//! dead only if this function itself overwrites it on every path.

use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Reg, RegSet};
use crate::shrink::code::{Link, Op};

/// Loops nested deeper than this are not worth following: everything counts as live.
const MAX_SWEEPS: usize = 16;

/// The live registers before each operation, and after the last. `edges` are the branches within
/// the function, as ascending (from, to).
pub fn live_before_each(ops: &[(Addr, Op)], edges: &[(usize, usize)]) -> Vec<RegSet> {
    let mut live = vec![RegSet::NONE; ops.len() + 1];
    live[ops.len()] = RegSet::ALL;
    let steps: Vec<_> = ops.iter().map(|&(_, op)| (Effects::of(op.word()), Flow::of(op.word()))).collect();
    for _ in 0..MAX_SWEEPS {
        let (mut changed, mut rest) = (false, edges);
        for (index, &(effects, flow)) in steps.iter().enumerate().rev() {
            let own = rest.split_off(rest.len() - rest.iter().rev().take_while(|edge| edge.0 == index).count()..);
            let at_targets = own.into_iter().flatten().map(|edge| live[edge.1]).reduce(RegSet::union);
            let after = match flow {
                Flow::Next => live[index + 1],
                Flow::Branch(_) => at_targets.map_or(RegSet::ALL, |targets| targets | live[index + 1]),
                Flow::Jump(_) | Flow::JumpTo(_) => at_targets.unwrap_or(RegSet::ALL),
                _ => RegSet::ALL,
            };
            let kept = if is_saved_call(ops[index].1) { RegSet::of(Reg::LR) } else { RegSet::NONE };
            let before = (after - effects.writes) | effects.reads | kept;
            changed |= before != live[index];
            live[index] = before;
        }
        if !changed || edges.iter().all(|edge| edge.0 < edge.1) {
            return live;
        }
    }
    vec![RegSet::ALL; ops.len() + 1]
}

fn is_saved_call(op: Op) -> bool {
    matches!(op, Op::Outlined { link: Link::Saved(_), .. })
}
