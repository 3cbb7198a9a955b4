//! Which registers a function may still read, with no calling convention assumed.
//!
//! Compilers' own outlined functions and `preserve_most` break the convention, so a register is
//! dead only if this function itself overwrites it on every path.

use crate::arm64::{Effects, Flow, RegSet};

/// The most backward sweeps over a function. If its loops are nested so deeply that they need more, every
/// register counts as live.
const MAX_SWEEPS: usize = 16;

/// How one instruction turns its live-out registers into its live-in registers.
#[derive(Clone, Copy)]
pub struct Transfer {
    reads: RegSet,
    writes: RegSet,
    falls_through: bool,
}

impl Transfer {
    /// Stands for an instruction that was not looked at.
    pub const READS_ALL: Self = Self { reads: RegSet::ALL, writes: RegSet::NONE, falls_through: true };

    /// `stays` says that the instruction is a branch whose targets are all in the function. Any other
    /// transfer of control counts as reading every register.
    #[inline]
    pub fn new(effects: Effects, flow: Flow, stays: bool) -> Self {
        let elsewhere = if flow == Flow::Next || stays { RegSet::NONE } else { RegSet::ALL };
        let reads = effects.reads | (elsewhere - effects.writes);
        Self { reads, writes: effects.writes, falls_through: flow.falls_through() }
    }

    #[inline]
    fn before(self, after: RegSet) -> RegSet {
        (after - self.writes) | self.reads
    }
}

/// Fills `live` with the live-in registers of each instruction, and then the live-out registers of the
/// last. `edges` are the branches within the function, as ascending `(from, to)` pairs.
pub fn live_before_each(steps: &[Transfer], edges: &[(usize, usize)], live: &mut Vec<RegSet>) {
    live.clear();
    live.resize(steps.len(), RegSet::NONE);
    live.push(RegSet::ALL);
    for _ in 0..MAX_SWEEPS {
        let mut end = steps.len();
        for own in edges.chunk_by(|one, other| one.0 == other.0).rev() {
            let from = own[0].0;
            sweep(&steps[from + 1..end], &mut live[from + 1..=end]);
            let next = if steps[from].falls_through { live[from + 1] } else { RegSet::NONE };
            live[from] = steps[from].before(own.iter().fold(next, |all, edge| all | live[edge.1]));
            end = from;
        }
        sweep(&steps[..end], &mut live[..=end]);
        // Only a backward branch can have used a set that was not yet final.
        if edges.iter().all(|&(from, to)| from < to || (steps[from].before(live[to]) - live[from]).is_empty()) {
            return;
        }
    }
    live.fill(RegSet::ALL);
}

/// Propagates liveness backwards through instructions that have no branch within the function.
fn sweep(steps: &[Transfer], live: &mut [RegSet]) {
    let mut after = live[steps.len()];
    for (step, live) in steps.iter().zip(live).rev() {
        after = step.before(after);
        *live = after;
    }
}
