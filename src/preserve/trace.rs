//! Which address each instruction of an atom builds or uses.
//!
//! A rewrite needs a register to hold the same address on every path to an instruction. If it does, any one
//! path shows which address that is. So this walk visits each instruction once, by the first path that it
//! finds, and lets registers survive calls. Wherever the optimiser knows an address, the walk finds the
//! same one. Elsewhere it may find an address that means nothing.

use foldhash::HashMap;
use goblin::mach::constants::S_NON_LAZY_SYMBOL_POINTERS;

use crate::addr::Addr;
use crate::arm64::{Effects, Flow, Insn, MemOp, Reg, RegSet, is_plain_sum, is_udf, may_concern_addresses};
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

    #[inline]
    pub fn word(&self, index: usize) -> u32 {
        u32::from_le_bytes(self.words[index])
    }

    pub fn insn(&self, index: usize) -> Insn {
        Insn::decode(self.word(index), self.place(index))
    }

    #[inline]
    pub fn place(&self, index: usize) -> Addr {
        self.start + index as u64 * 4
    }

    #[inline]
    pub fn index(&self, place: Addr) -> Option<usize> {
        Some((place - self.start) as usize / 4).filter(|&index| index < self.len())
    }

    /// Whether any instruction is pc-relative. If none is, no register ever holds a known address.
    pub fn has_addresses(&self) -> bool {
        self.words.iter().fold(false, |any, &word| any | Insn::refers_by_pc(u32::from_le_bytes(word)))
    }

    #[inline]
    fn branch_target(&self, index: usize) -> Option<usize> {
        let word = Some(self.word(index)).filter(|&word| Flow::is_direct_branch(word))?;
        Some(index.wrapping_add_signed(Flow::distance(word) as isize / 4)).filter(|&target| target < self.len())
    }

    /// Whether the `br` at `index` dispatches through a jump table: an `add` just before it computes `target`.
    fn dispatches(&self, index: usize, target: Reg) -> bool {
        let adds = |word: u32| is_plain_sum(word) && Reg::rd(word) == target;
        (index.saturating_sub(8)..index).any(|before| adds(self.word(before)))
    }
}

/// What one instruction does with a known address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Step {
    /// The address that the instruction loads from or stores to.
    pub accessed: Option<Addr>,
    /// The address that the instruction leaves in a register.
    pub result: Option<Addr>,
}

#[derive(Clone, Default)]
struct Registers {
    known: RegSet,
    values: [Addr; 32],
    /// The old value from each change to `values`. Undoing changes costs less than copying at every branch.
    replaced: Vec<(Reg, Addr)>,
}

/// A state that [`Registers`] can be rewound to: what was known, and how many values had been replaced.
type Mark = (RegSet, usize);

impl Registers {
    #[inline]
    fn get(&self, reg: Reg) -> Option<Addr> {
        self.known.contains(reg).then_some(self.values[reg.index()])
    }

    #[inline]
    fn set(&mut self, reg: Reg, value: Addr) {
        self.known |= RegSet::of(reg);
        self.replaced.push((reg, std::mem::replace(&mut self.values[reg.index()], value)));
    }

    #[inline]
    fn mark(&self) -> Mark {
        (self.known, self.replaced.len())
    }

    #[inline]
    fn rewind(&mut self, (known, changes): Mark) {
        self.known = known;
        while self.replaced.len() > changes
            && let Some((reg, value)) = self.replaced.pop()
        {
            self.values[reg.index()] = value;
        }
    }

    /// Takes from `other` the registers that are unknown here.
    fn fill(&mut self, other: &Self) {
        (other.known - self.known).iter().for_each(|reg| self.values[reg.index()] = other.values[reg.index()]);
        self.known |= other.known;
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

/// Whether control may do anything but go on to the next word, perhaps after a call.
#[inline]
fn may_branch(word: u32) -> bool {
    Flow::in_branch_group(word) & !Flow::is_call(word) | is_udf(word)
}

/// Walks `N` versions of one atom in step, following the branches of the first. `visit` is called once for
/// each index at which the versions differ or any of them uses a known address, and perhaps for other
/// indices.
pub(super) fn trace<const N: usize>(versions: [Words; N], slots: &FixedSlots, visit: impl FnMut(usize, [Step; N])) {
    let code = versions[0];
    let registers = || std::array::from_fn(|_| Registers::default());
    let (seen, pending) = (vec![false; code.len()], Vec::new());
    let mut walk = Walk {
        versions,
        slots,
        visit,
        seen,
        pending,
        states: registers(),
        at_indirect: registers(),
        dispatch_seen: false,
    };
    walk.start_at(0);
    if walk.seen.iter().fold(false, |any, &seen| any | !seen) {
        roots(code, &walk.seen).into_iter().for_each(|root| walk.start_at(root));
    }
}

struct Walk<'w, V, const N: usize> {
    versions: [Words<'w>; N],
    slots: &'w FixedSlots,
    visit: V,
    seen: Vec<bool>,
    /// The targets of branches, each with the state at its branch.
    pending: Vec<(usize, [Mark; N])>,
    states: [Registers; N],
    /// The registers at indirect branches. Code that no direct branch reaches may be a case of a jump
    /// table, so it starts with these.
    at_indirect: [Registers; N],
    dispatch_seen: bool,
}

impl<V: FnMut(usize, [Step; N]), const N: usize> Walk<'_, V, N> {
    fn start_at(&mut self, root: usize) {
        if self.seen.get(root) != Some(&false) {
            return;
        }
        for (state, at_indirect) in self.states.iter_mut().zip(&self.at_indirect) {
            (state.known, state.values) = (at_indirect.known, at_indirect.values);
            state.replaced.clear();
        }
        self.follow(root);
        while let Some((index, marks)) = self.pending.pop() {
            if !self.seen[index] {
                self.states.iter_mut().zip(marks).for_each(|(state, mark)| state.rewind(mark));
                self.follow(index);
            }
        }
    }

    /// Follows the straight line from `start`, until it ends or reaches a word that has been visited.
    #[inline]
    fn follow(&mut self, start: usize) {
        let (versions, mut known) = (self.versions, self.known());
        for index in start..versions[0].len() {
            if std::mem::replace(&mut self.seen[index], true) {
                return;
            }
            let word = versions[0].word(index);
            if versions[1..]
                .iter()
                .fold(may_concern_addresses(word, known), |any, other| any | (other.word(index) != word))
            {
                (self.visit)(index, step_all(&versions, &mut self.states, index, self.slots));
                known = self.known();
            }
            if may_branch(word) && !self.branch(index, word) {
                return;
            }
        }
    }

    #[inline]
    fn known(&self) -> RegSet {
        self.states.iter().fold(RegSet::NONE, |known, state| known | state.known)
    }

    /// Queues the other places where control may go, and returns whether it may also fall through.
    #[inline]
    fn branch(&mut self, index: usize, word: u32) -> bool {
        let code = self.versions[0];
        if Flow::is_direct_branch(word) {
            if let Some(target) = code.branch_target(index) {
                self.pending.push((target, self.states.each_ref().map(Registers::mark)));
            }
            return Flow::is_conditional(word);
        }
        let flow = Flow::of(word);
        if let Flow::JumpTo(target) = flow {
            if !self.dispatch_seen && code.dispatches(index, target) {
                self.dispatch_seen = true;
                self.at_indirect.iter_mut().for_each(|merged| merged.known = RegSet::NONE);
            }
            self.at_indirect.iter_mut().zip(&self.states).for_each(|(merged, state)| merged.fill(state));
        }
        flow.falls_through()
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

/// The starts of the basic blocks not yet visited. Those that a branch targets come last, so that the walk
/// can reach them from that branch instead.
fn roots(code: Words, seen: &[bool]) -> Vec<usize> {
    let mut roots: Vec<_> = (1..code.len()).filter(|&index| !seen[index]).collect();
    let mut is_target = vec![false; code.len()];
    roots.retain(|&index| {
        let before = code.word(index - 1);
        code.branch_target(index).into_iter().for_each(|target| is_target[target] = true);
        may_branch(before) && !Flow::of(before).falls_through()
    });
    roots.sort_by_key(|&root| is_target[root]);
    roots
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_that_is_passed_over_would_have_changed_nothing() {
        let (mut random, slots, mut passed) = (fastrand::Rng::with_seed(1), FixedSlots::default(), 0);
        for _ in 0..300_000 {
            let blr = 0xd63f_0000 | random.u32(..32) << 5;
            let mov = 0xaa00_03e0 | random.u32(..) & 0x001f_001f;
            let any = random.u32(..);
            let word = random.choice([any, any, any, blr, mov]).unwrap();
            let known = RegSet::of(Reg(random.u8(..31)));
            if !may_concern_addresses(word, known) {
                let mut registers = Registers { known, ..Registers::default() };
                assert_eq!(
                    (registers.run(word, Addr(0), &slots), registers.known),
                    (Step::default(), known),
                    "{word:#x}"
                );
                passed += 1;
            }
            assert!(may_branch(word) || matches!(Flow::of(word), Flow::Next | Flow::Call(_)), "{word:#x}");
        }
        assert!(passed > 200_000);
    }
}
