//! Registers that a landing pad may read, beyond those that any unknown callee may. There are two cases: a
//! value in a scratch register, and an exception thrown by an instruction that is not a call.
//!
//! A `preserve_most` callee also saves `x9` to `x15`, and the unwinder restores whatever was saved. So
//! clang may leave a page in one of those registers that only the pad reads. We cannot see which callees
//! are of that kind, but we can see a pad that reads such a register before writing it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use foldhash::HashMap;

use super::{Body, Facts};
use crate::arm64::convention::{CALLEE_SAVED_VARIABLES, SOMETIMES_SAVED};
use crate::arm64::{Effects, Flow, Reg, RegSet};
use crate::graph::Sites;
use crate::read::{Code, Pos};

/// Marks a function in [`Pads::reads`] whose pads have not been searched yet.
const UNSEARCHED: u32 = u32::MAX;

pub struct Pads {
    places: Sites,
    /// For each function, the scratch registers that its pads read, as the bits of a [`RegSet`].
    reads: Vec<AtomicU32>,
}

impl Pads {
    pub fn new(code: &Code<'_>, places: Vec<Pos>) -> Self {
        let mut reads: Vec<_> = (0..code.function_count()).map(|_| AtomicU32::new(0)).collect();
        places.iter().for_each(|&pad| *reads[code.function_of(pad)].get_mut() = UNSEARCHED);
        Self { places: Sites::new(places), reads }
    }
}

impl Facts<'_> {
    /// Whether a landing pad may read the scratch register `reg`, if the call at `call` throws.
    #[inline]
    pub(super) fn pad_may_read(&self, call: Pos, reg: Reg) -> bool {
        SOMETIMES_SAVED.contains(reg) && {
            let function = self.code.function_of(call);
            let reads = &self.pads.reads[function];
            if reads.load(Relaxed) == UNSEARCHED {
                reads.store(self.read_by_pads(function).bits(), Relaxed);
            }
            RegSet::from_bits(reads.load(Relaxed)).contains(reg)
        }
    }

    /// Whether a faulting memory access may carry the value that `def` puts in `reg` to a landing pad.
    /// Under `-fnon-call-exceptions`, as in Ada, a fault throws, and the pad receives the callee-saved
    /// registers.
    #[inline]
    pub(super) fn may_fault_into_pad(&self, body: &Body<'_>, def: Pos, reg: Reg) -> bool {
        const NEARBY: usize = 16;
        if !CALLEE_SAVED_VARIABLES.contains(reg) || self.pads.places.within(body.range.clone()).is_empty() {
            return false;
        }
        for word in (def + 1..body.range.end).take(NEARBY).map(|pos| body.word(pos)) {
            if Flow::of(word) != Flow::Next || Effects::memory_base(word).is_some_and(|base| base != reg) {
                break;
            } else if Effects::of(word).writes.contains(reg) {
                return false;
            }
        }
        true
    }

    /// The scratch registers that the pads of `function` read before writing them. The search goes on past
    /// calls, since any callee may be one that preserves those registers.
    fn read_by_pads(&self, function: usize) -> RegSet {
        let (code, range) = (self.code, self.code.function(function));
        let mut pending: Vec<_> =
            self.pads.places.within(range.clone()).iter().map(|&pad| (pad, SOMETIMES_SAVED)).collect();
        let (mut read, mut followed) = (RegSet::NONE, HashMap::<Pos, RegSet>::default());
        while let Some((start, mut intact)) = pending.pop() {
            for pos in start..range.end {
                if self.joins.get(pos) || self.entries.get(pos) {
                    let earlier = followed.entry(pos).or_default();
                    (intact, *earlier) = (intact - *earlier, intact | *earlier);
                }
                if intact.is_empty() {
                    break;
                }
                let (effects, flow) = (Effects::of(code.word(pos)), Flow::of(code.word(pos)));
                if flow == Flow::Trap {
                    break;
                }
                read |= effects.reads & intact;
                intact = intact - effects.writes;
                match flow {
                    Flow::Jump(distance) | Flow::Branch(distance) => {
                        let target = code.target(pos, distance).filter(|target| range.contains(target));
                        pending.extend(target.map(|target| (target, intact)));
                    }
                    Flow::Call(distance) if self.import_at(pos, distance).never_returns => break,
                    _ => {}
                }
                if !flow.falls_through() {
                    break;
                }
            }
        }
        read
    }
}
