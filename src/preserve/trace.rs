//! Which address each instruction of an atom builds or uses.
//!
//! A rewrite needs a register to hold the same address on every path to an instruction. If it
//! does, any one path shows which address that is. So this walk visits each instruction once, by
//! the first path that it finds, and lets registers survive calls. Where the optimiser knows an
//! address, the walk finds the same one; elsewhere it may find one that means nothing.

use foldhash::HashMap;
use goblin::mach::constants::S_NON_LAZY_SYMBOL_POINTERS;

use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, MemOp, Reg, RegSet};
use crate::read::Image;
use crate::read::runtime::Fixups;

/// The GOT slots that are rebased and never bound, each with what it points to.
pub(super) type FixedSlots = HashMap<Addr, Addr>;

pub(super) fn fixed_slots(image: &Image, fixups: &Fixups) -> FixedSlots {
    let sections = image.sections.iter().filter(|section| section.kind() == S_NON_LAZY_SYMBOL_POINTERS);
    let slots = sections.flat_map(|section| (0..section.data.len() as u64 / 8).map(|index| section.addr + index * 8));
    slots.filter_map(|slot| Some((slot, fixups.fixed_rebase_at(slot)?.target))).collect()
}

/// The aligned words of a run of code.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    start: Addr,
    words: &'a [[u8; 4]],
}

impl<'a> Words<'a> {
    pub fn new(addr: Addr, bytes: &'a [u8]) -> Self {
        let skipped = addr.0.wrapping_neg() % 4;
        Self { start: addr + skipped, words: bytes.get(skipped as usize..).unwrap_or_default().as_chunks().0 }
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    pub fn word(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.words[index])
    }

    pub fn insn(&self, index: usize) -> Insn {
        Insn::decode(self.word(index), self.place(index))
    }

    pub fn place(&self, index: usize) -> Addr {
        self.start + index as u64 * 4
    }

    pub fn index(&self, place: Addr) -> Option<usize> {
        Some((place - self.start) as usize / 4).filter(|&index| index < self.len())
    }

    fn branch_target(&self, index: usize) -> Option<usize> {
        match Flow::of(self.word(index)) {
            Flow::Jump(distance) | Flow::Branch(distance) => self.index(self.place(index).offset(distance)),
            _ => None,
        }
    }

    /// Whether the branch at `index` is a jump table's: just before it, an `add` makes its target.
    fn dispatches(&self, index: usize, target: Reg) -> bool {
        let adds = |word: u32| word >> 24 == 0x8b && Reg::at(word, 0) == target; // add xd, xn, xm
        (index.saturating_sub(8)..index).any(|before| adds(self.word(before)))
    }
}

/// What one instruction does with a known address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Step {
    /// The address that it loads from or stores to.
    pub accessed: Option<Addr>,
    /// The address that it leaves in a register.
    pub result: Option<Addr>,
}

#[derive(Clone, Copy, Default)]
struct Registers {
    known: RegSet,
    values: [Addr; 32],
}

impl Registers {
    fn get(&self, reg: Reg) -> Option<Addr> {
        self.known.contains(reg).then_some(self.values[reg.index()])
    }

    fn set(&mut self, reg: Reg, value: Addr) {
        self.known |= RegSet::of(reg);
        self.values[reg.index()] = value;
    }

    /// Takes from `other` the registers that are unknown here.
    fn fill(&mut self, other: &Self) {
        (other.known - self.known).iter().for_each(|reg| self.set(reg, other.values[reg.index()]));
    }

    #[inline]
    fn run(&mut self, word: u32, place: Addr, slots: &FixedSlots) -> Step {
        let builds = |rd, result| (rd, Step { accessed: None, result });
        let accesses = |op, rt, accessed: Option<Addr>| {
            let result = accessed.filter(|_| op == MemOp::LOAD_X).and_then(|slot| slots.get(&slot).copied());
            (rt, Step { accessed, result })
        };
        let (rd, step) = match Insn::decode(word, place) {
            Insn::Adrp { rd, page: target } | Insn::Adr { rd, target } => builds(rd, Some(target)),
            Insn::Add { rd, rn, imm } => builds(rd, self.get(rn).map(|base| base.offset(imm))),
            Insn::Move { rd, rm } => builds(rd, self.get(rm)),
            Insn::Access { op, rt, rn, offset } => accesses(op, rt, self.get(rn).map(|base| base.offset(offset))),
            Insn::Literal { op, rt, target } => accesses(op, rt, Some(target)),
            Insn::Nop | Insn::Other => builds(Reg::SP_OR_ZR, None),
        };
        match step.result {
            Some(result) => self.set(rd, result),
            None if self.known.is_empty() => {}
            None => self.known = self.known - Effects::of(word).writes,
        }
        step
    }
}

/// Walks `N` versions of one atom in step, following the first one's branches. `visit` gets each
/// index once.
pub(super) fn trace<const N: usize>(versions: [Words; N], slots: &FixedSlots, mut visit: impl FnMut(usize, [Step; N])) {
    let code = versions[0];
    let mut seen = vec![false; code.len()];
    let mut at_indirect = [Registers::default(); N];
    let mut dispatch_seen = false;
    let mut pending = Vec::new();
    let mut walk_from = |root: usize, seen: &mut [bool]| {
        // What no direct branch reaches may be a case of a jump table.
        pending.push((root, at_indirect));
        while let Some((mut index, mut states)) = pending.pop() {
            while seen.get(index) == Some(&false) {
                seen[index] = true;
                visit(index, step_all(&versions, &mut states, index, slots));
                let flow = Flow::of(code.word(index));
                if let Flow::JumpTo(target) = flow {
                    if !dispatch_seen && code.dispatches(index, target) {
                        (at_indirect, dispatch_seen) = (states, true);
                    }
                    at_indirect.iter_mut().zip(&states).for_each(|(merged, state)| merged.fill(state));
                } else if flow != Flow::Next
                    && let Some(target) = code.branch_target(index).filter(|&target| !seen[target])
                {
                    pending.push((target, states));
                }
                index = if flow.falls_through() { index + 1 } else { usize::MAX };
            }
        }
    };
    walk_from(0, &mut seen);
    if seen.contains(&false) {
        for root in roots(code, &seen) {
            if !seen[root] {
                walk_from(root, &mut seen);
            }
        }
    }
}

#[inline]
fn step_all<const N: usize>(
    versions: &[Words; N],
    states: &mut [Registers; N],
    index: usize,
    slots: &FixedSlots,
) -> [Step; N] {
    let (first, place) = (versions[0].word(index), versions[0].place(index));
    std::array::from_fn(|version| {
        let (word, state) = (versions[version].word(index), &mut states[version]);
        // A linker may drop an `adrp` because another function has left the page in its register.
        if word != first
            && let (Insn::Nop, Insn::Adrp { rd, page }) = (Insn::decode(word, place), Insn::decode(first, place))
            && state.get(rd).is_none()
        {
            state.set(rd, page);
        }
        state.run(word, place, slots)
    })
}

/// The unseen starts of blocks. Those that a branch reaches come last, to be walked from there.
fn roots(code: Words, seen: &[bool]) -> Vec<usize> {
    let unseen = || (1..code.len()).filter(|&index| !seen[index]);
    let mut is_target = vec![false; code.len()];
    unseen().filter_map(|index| code.branch_target(index)).for_each(|target| is_target[target] = true);
    let mut roots: Vec<_> = unseen().filter(|&index| !Flow::of(code.word(index - 1)).falls_through()).collect();
    roots.sort_by_key(|&root| is_target[root]);
    roots
}
