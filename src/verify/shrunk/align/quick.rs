//! Most words are unchanged or follow their targets plainly. This passes them many at a time.

use std::ops::Range;

use super::{Aligner, is_notable};
use crate::arm64::{Flow, Insn, RET, Reg};
use crate::read::test_block;
use crate::reloc::arm64::PAGE21;
use crate::verify::shrunk::function::{Call, Fate};
use crate::verify::shrunk::stream::{Jump, Stream};

/// The words that are compared at once.
const BLOCK: usize = 32;

impl Aligner<'_> {
    /// The quick way through words that mean the same as before, in a function that no conditional branch leaves.
    /// It stops at the first that needs [`Self::step`].
    pub(super) fn skip_same(&mut self) {
        let (old, new) = (&self.original.words[self.index..], self.stream.rest());
        let (mut count, len) = (0, old.len().min(new.len()));
        'blocks: while count < len {
            let (first, end) = (count, len.min(count + BLOCK));
            let mut changes = [[0; 4]; BLOCK];
            for ((change, old), new) in changes.iter_mut().zip(&old[first..end]).zip(&new[first..end]) {
                let (old, new) = (u32::from_le_bytes(*old), u32::from_le_bytes(*new));
                *change =
                    (old ^ new | u32::from(is_notable(old) & (old != RET) & !Flow::is_conditional(old))).to_le_bytes();
            }
            let mut doubts = test_block(&changes, |change| change != 0);
            while doubts != 0 {
                count = first + doubts.trailing_zeros() as usize;
                if self.follows(count, u32::from_le_bytes(old[count]), u32::from_le_bytes(new[count])).is_none() {
                    break 'blocks;
                }
                doubts &= doubts - 1;
            }
            count = end;
        }
        if count > 0 {
            self.note_conditionals(self.index..self.index + count);
            self.mark(Fate::Kept);
            self.stream.skip(count);
            self.index += count;
        }
    }

    /// Among words that have moved together, only a branch to a word outside them can be wrong.
    fn note_conditionals(&mut self, words: Range<usize>) {
        if words.len() == self.original.words.len() {
            return;
        }
        let Stream { jumps, outer, .. } = &mut self.stream;
        self.original.for_each_branch(self.pair, words.clone(), Flow::is_conditional, |from, to| {
            let new = |to: usize| outer.offset(4 * (to as i64 - words.start as i64));
            jumps.extend(to.filter(|to| !words.contains(to)).map(|to| Jump { from, to, new: new(to) }));
        });
    }

    /// Accepts the commonest references, so many words ahead: a branch within the function, a call
    /// of another, and a page that has moved with the block.
    #[inline]
    fn follows(&mut self, ahead: usize, old: u32, new: u32) -> Option<()> {
        let (index, layout) = (self.index + ahead, &self.pair.layout);
        let (at, pc) = (self.original.addr(index), self.stream.outer + 4 * ahead as u64);
        if Flow::is_direct_branch(old) {
            let to = index.wrapping_add((Flow::distance(old) >> 2) as usize);
            let stays = old == new && (1..self.original.words.len()).contains(&to);
            return stays
                .then(|| self.stream.jumps.push(Jump { from: index, to, new: pc.offset(Flow::distance(new)) }));
        }
        let is_instruction = self.pair.preserved.is_none() || self.is_relocated(at);
        if Flow::is_call(old) && Flow::is_call(new) {
            let (target, new_target) = (at.offset(Flow::distance(old)), pc.offset(Flow::distance(new)));
            (is_instruction && !self.stream.is_body(new_target)).then_some(())?;
            if let Some(moved) = layout.forward(target) {
                return (moved == new_target).then_some(());
            }
            let (callee, offset) = self.pair.function_at(target)?;
            let call =
                Call { index: index as u32, callee: callee as u32, new: (new_target - layout.new_text.start) as u32 };
            return (offset == 0 && layout.new_text.contains(&new_target)).then(|| self.found.calls.push(call));
        }
        let is_adrp = |word: u32| Insn::is_adr_or_adrp(word) && word >> 31 == 1;
        (is_instruction && is_adrp(old) && is_adrp(new) && Reg::at(old, 0) == Reg::at(new, 0)).then_some(())?;
        let [old, new] = [(old, at), (new, pc)].map(|(word, pc)| pc.page().offset(PAGE21.decode(word.into())));
        (old >= layout.old_text.end && new + layout.shift == old).then_some(())
    }
}
