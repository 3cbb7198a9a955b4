//! Checks what an outlined body holds, and that the registers which its call clobbers are dead.

use super::function::Match;
use super::original::Original;
use super::stream::Linkage;
use super::{Check, ensure};
use crate::arm64::opcode::AUTORELEASE_MARKER;
use crate::arm64::{Effects, Flow, LINK_STASH, Reg, RegSet, is_exclusive, stores_link};

/// The registers that a word names, if a body may hold it.
#[inline]
pub fn may_outline(word: u32, in_tail: bool) -> Option<RegSet> {
    let (effects, flow) = (Effects::of(word), Flow::of(word));
    let is_system = flow == Flow::Next && Flow::in_branch_group(word);
    let is_plain = effects != Effects::UNKNOWN && !is_system && flow != Flow::Trap && word != AUTORELEASE_MARKER;
    let named = effects.reads | effects.clobbers;
    (is_plain && (in_tail || !named.contains(Reg::LR))).then_some(named)
}

/// Checks that entering the function's outlined bodies overwrites no live register.
///
/// `edges` are the branches inside the function, ascending, as (from, to).
pub fn check_links(original: &Original<'_>, found: &Match, edges: &[(usize, usize)]) -> Check {
    let has_exclusive = original.words.iter().fold(false, |any, &word| any | is_exclusive(u32::from_le_bytes(word)));
    ensure(!has_exclusive, original.start, "a function with an exclusive load or store is outlined from")?;
    let names_stash = |index| {
        let effects = Effects::of(original.word(index));
        (effects.reads | effects.clobbers).contains(LINK_STASH)
    };
    let has_frame = || (0..found.len()).any(|index| stores_link(original.word(index)));
    let may_stash = || has_frame() && !(0..found.len()).any(names_stash);
    let stashes = found.sequences.iter().any(|sequence| sequence.link == Linkage::Stashed);
    ensure(!stashes || may_stash(), original.start, "a shared prologue destroys a register that the function uses")?;
    let mut search =
        DeadRegisterSearch { original, found, edges, dead: vec![RegSet::NONE; found.len()], pending: Vec::new() };
    found.sequences.iter().filter(|sequence| sequence.returns).try_for_each(|sequence| {
        let used_up = if let Linkage::Saved(spare) = sequence.link { spare } else { Reg::LR };
        let at = original.addr(sequence.words.start);
        ensure(search.is_dead(sequence.words.end, used_up), at, "the call of an outlined body destroys a live register")
    })
}

/// Searches forwards for a read of a register, within one function.
struct DeadRegisterSearch<'a> {
    original: &'a Original<'a>,
    found: &'a Match,
    edges: &'a [(usize, usize)],
    /// For each word, the registers that a search has followed through it. A search that finds a read ends the
    /// whole check, so every register that an earlier search left here is dead at that word.
    dead: Vec<RegSet>,
    pending: Vec<usize>,
}

impl DeadRegisterSearch<'_> {
    /// Whether every path from a word overwrites `reg` before it is read, with no calling convention assumed.
    fn is_dead(&mut self, start: usize, reg: Reg) -> bool {
        self.pending.push(start);
        while let Some(index) = self.pending.pop() {
            match self.dead.get_mut(index) {
                None => return false,
                Some(dead) if dead.contains(reg) => continue,
                Some(dead) => *dead |= RegSet::of(reg),
            }
            let (effects, flow) = (self.effects(index), Flow::of(self.original.word(index)));
            if effects.reads.contains(reg) || !effects.writes.contains(reg) && !self.push_successors(index, flow) {
                return false;
            }
        }
        true
    }

    fn effects(&self, index: usize) -> Effects {
        let Some(edit) = self.found.edit_at(index) else { return Effects::of(self.original.word(index)) };
        self.found.edits[edit].encode(self.original.addr(index)).map_or(Effects::UNKNOWN, |new| Effects::of(new.word))
    }

    /// Queues the successors of a word. Returns false if control may leave the function there.
    fn push_successors(&mut self, index: usize, flow: Flow) -> bool {
        self.pending.extend(flow.falls_through().then_some(index + 1));
        if !matches!(flow, Flow::Branch(_) | Flow::Jump(_) | Flow::JumpTo(_)) {
            return flow == Flow::Next;
        }
        let (rest, known) = (&self.edges[self.edges.partition_point(|edge| edge.0 < index)..], self.pending.len());
        self.pending.extend(rest.iter().take_while(|edge| edge.0 == index).map(|edge| edge.1));
        self.pending.len() > known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tail_may_touch_the_return_address() {
        let link = [0xaa1e_03e0, 0xa9bf_7bfd, 0xa8c1_7bfd]; // mov x0, x30; stp x29, x30; ldp x29, x30
        let plain = [0xd100_83ff, 0x9100_03fd, 0xa940_07e0, 0xa9bf_43fd]; // sub sp; mov x29, sp; ldp [sp]; stp x29, x16
        let never = [AUTORELEASE_MARKER, 0xd400_1001, 0xd503_3bbf, 0xd420_0020]; // svc; dmb; brk
        let may_outline = |word, in_tail| may_outline(word, in_tail).is_some();
        assert!(link.iter().all(|&word| may_outline(word, true) && !may_outline(word, false)));
        assert!(plain.iter().all(|&word| may_outline(word, false)));
        assert!(!never.iter().any(|&word| may_outline(word, true)));
    }
}
