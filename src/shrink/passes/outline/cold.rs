//! Which instructions run only when something has gone wrong, so that a longer way through them costs nothing.
//!
//! ```text
//!     cbz  x0, fail
//!     ret
//! fail:                        // cold: every way on ends in a call that never returns
//!     adr  x0, location
//!     bl   panic
//! pad:                         // cold: only the unwinder leads here
//!     bl   _Unwind_Resume
//! ```

use foldhash::HashSet;
use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::Flow;
use crate::arm64::opcode::BL;
use crate::shrink::model::atoms::{Atom, last_word};
use crate::shrink::model::code::Marks;
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;

/// Each sweep follows the branches that lead one step further back, and cold blocks seldom have any.
const SWEEPS: usize = 3;

/// The functions that never return. A wrong guess could only make the program a little slower.
pub struct NoReturn(HashSet<Addr>);

impl NoReturn {
    /// A compiler ends a function with a call only if the callee never returns. If the function has no other way out,
    /// it never returns either.
    pub fn find(module: &Module) -> Self {
        let code = &module.code;
        let evidence = |atom: &Atom| {
            let last = last_word(code, &atom.range).map(Flow::of);
            let Some(Flow::Call(_)) = last else { return [None; 2] };
            let callee = code.marked_ops(&atom.range, Marks::references).last().and_then(|(_, op)| called(op));
            let leaves = |(_, op): (Addr, Op)| match Flow::of(op.word()) {
                Flow::Return | Flow::JumpTo(_) => true,
                _ => op.jump_target().is_some_and(|target| !atom.range.contains(&target)),
            };
            [callee, (!code.ops(&atom.range).any(leaves)).then_some(atom.range.start)]
        };
        Self(
            module
                .atoms
                .par_iter()
                .with_min_len(256)
                .flat_map_iter(evidence)
                .flatten_iter()
                .collect::<Vec<_>>()
                .into_iter()
                .collect(),
        )
    }

    /// Whether nothing runs after an instruction.
    #[inline]
    pub fn ends(&self, op: Op) -> bool {
        called(op).map_or(Flow::of(op.word()) == Flow::Trap, |callee| self.0.contains(&callee))
    }

    /// A quick test for whether a function has cold code that is worth a look. A lone call or trap, as in the
    /// failure of a stack check, is too short to outline.
    pub fn may_be_cold(&self, module: &Module, atom: &Atom) -> bool {
        let ends_a_sequence =
            |at: Addr| at > atom.range.start && Flow::of(module.code.word(at.offset(-4))) == Flow::Next;
        let mut exits = module.code.marked_ops(&atom.range, |marks| marks.jumps | marks.oddities);
        !module.pads_in(&atom.range).is_empty() || exits.any(|(at, op)| ends_a_sequence(at) && self.ends(op))
    }
}

fn called(op: Op) -> Option<Addr> {
    if let Op::Relative { word: BL, target } = op { Some(target) } else { None }
}

/// How control leaves one instruction, branches within its function aside.
#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Next,
    /// It only branches within the function.
    Branch,
    /// It may leave the function, and go on.
    Leaves,
    Ends,
}

/// Whether each instruction of a function is cold. `edges` are its branches, as ascending (from, to).
pub fn cold_instructions(exits: &[Exit], edges: &[(usize, usize)]) -> Vec<bool> {
    let mut is_cold = vec![false; exits.len() + 1];
    for _ in 0..SWEEPS {
        let mut rest = edges;
        for (index, exit) in exits.iter().enumerate().rev() {
            let own = rest
                .split_off(rest.len() - rest.iter().rev().take_while(|edge| edge.0 == index).count()..)
                .unwrap_or_default();
            is_cold[index] = match exit {
                Exit::Ends => true,
                Exit::Leaves => false,
                _ => own.iter().all(|edge| is_cold[edge.1]) && (*exit == Exit::Branch || is_cold[index + 1]),
            };
        }
        // Another sweep helps only if a backward branch leads to a cold instruction.
        if edges.iter().all(|&(from, to)| from < to || !is_cold[to]) {
            break;
        }
    }
    let mut is_reached = vec![false; exits.len()];
    spread(&mut is_reached, vec![0], edges, |index| exits[index] == Exit::Next);
    is_cold.into_iter().zip(is_reached).map(|(is_cold, is_reached)| is_cold || !is_reached).collect()
}

/// Marks the instructions in `pending` and all that they lead to. A path ends at one that is marked already.
pub fn spread(
    marks: &mut [bool],
    mut pending: Vec<usize>,
    edges: &[(usize, usize)],
    falls_through: impl Fn(usize) -> bool,
) {
    while let Some(first) = pending.pop() {
        let mut end = first;
        while marks.get_mut(end).is_some_and(|mark| !std::mem::replace(mark, true)) {
            end += 1;
            if !falls_through(end - 1) {
                break;
            }
        }
        if end > first {
            let later = &edges[edges.partition_point(|&(from, _)| from < first)..];
            pending.extend(later.iter().take_while(|&&(from, _)| from < end).map(|&(_, to)| to));
        }
    }
}

/// Whether each of so many instructions lies between a branch back and its target.
pub fn in_loops(count: usize, edges: &[(usize, usize)]) -> Vec<bool> {
    let mut depths = vec![0_i32; count + 1];
    for &(from, to) in edges.iter().filter(|(from, to)| to <= from) {
        depths[to] += 1;
        depths[from + 1] -= 1;
    }
    let running = depths[..count].iter().scan(0, |depth, change| {
        *depth += change;
        Some(*depth > 0)
    });
    running.collect()
}

#[cfg(test)]
mod tests {
    use super::Exit::*;
    use super::*;

    #[test]
    fn a_way_to_a_panic_and_a_landing_pad_are_cold_and_a_loop_is_not() {
        // The loop of 0 and 1 leads only to the panic at 5, through 4. The return at 3 follows 2, and 6 is a pad.
        let exits = [Next, Next, Next, Leaves, Next, Ends, Next, Branch];
        let edges = [(1, 0), (2, 4), (7, 3)];
        assert_eq!(cold_instructions(&exits, &edges), [false, false, false, false, true, true, true, true]);
        assert_eq!(in_loops(4, &edges[..2]), [true, true, false, false]);
    }
}
