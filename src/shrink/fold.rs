//! Keeps one of each set of equal functions.
//!
//! Functions start out in one class if they are equal in all but whom they call. A class splits
//! when its members call into different classes, until none does. Starting from "equal" is what
//! lets recursive groups fold: nothing ever tells them apart.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use rayon::prelude::*;

use super::code::{B, BL, Op};
use super::pieces::Piece;
use super::program::Program;
use crate::arm64::NOP;
use crate::remap::Unwind;

/// All that a function is, apart from its place.
#[derive(Default)]
struct Key {
    /// Its words without the fields that refer out of it, then what those refer to, then its unwind data.
    content: Vec<u8>,
    /// The pieces that it calls or jumps to the start of. `content` leaves out which they are.
    callees: Vec<usize>,
}

impl Key {
    /// False if the function cannot be compared.
    fn fill(&mut self, program: &Program, unwind: &Unwind, piece: &Piece) -> bool {
        let Self { content, callees } = self;
        callees.clear();
        content.clear();
        content.extend(piece.len().to_le_bytes());
        content.extend_from_slice(program.code.bytes(&piece.range));
        for (at, op) in program.code.references(&piece.range) {
            let (Op::Relative { word, target } | Op::Offset { word, target }) = op else { continue };
            let offset = (at - piece.range.start) as usize;
            let referent = match program.pieces.starting_at(target).filter(|_| matches!(word, B | BL)) {
                Some(callee) => {
                    callees.push(callee);
                    u64::MAX
                }
                None if word == B && piece.range.contains(&target) => continue,
                None => target.0,
            };
            content[8 + offset..][..4].copy_from_slice(&word.to_le_bytes());
            content.extend((offset as u32).to_le_bytes());
            content.extend(referent.to_le_bytes());
        }
        content.extend(u32::MAX.to_le_bytes());
        unwind.describe(piece.range.clone(), content)
    }
}

/// Marks the pieces that are folded.
pub fn fold(program: &mut Program, unwind: &Unwind) {
    let (mut classes, callees) = first_classes(program, unwind);
    classes.refine(&callees);

    // A member whose address is taken survives if there is one, which saves its thunk.
    let mut survivors = vec![None; classes.sizes.len()];
    for taken in [true, false] {
        for (index, _) in program.pieces.iter().enumerate().filter(|(_, piece)| piece.taken == taken) {
            survivors[classes.of[index]].get_or_insert(index);
        }
    }
    for (index, piece) in program.pieces.iter_mut().enumerate() {
        let gains = piece.len() > 4 || !piece.taken;
        piece.survivor = survivors[classes.of[index]].filter(|&survivor| survivor != index && gains);
    }
}

/// The classes by content, and the callees of each piece that is not alone in its class.
fn first_classes(program: &Program, unwind: &Unwind) -> (Classes, Vec<Vec<usize>>) {
    let pieces = &program.pieces;
    let hash = |key: &mut Key, (index, piece)| {
        key.fill(program, unwind, piece).then(|| (FixedState::default().hash_one(&key.content), index))
    };
    // A function that opens with `nop`s may be patched there, and a thunk has no room for that.
    let is_patchable = |piece: &Piece| piece.taken && program.code.word(piece.range.start) == NOP;
    let may_fold = |piece: &Piece| piece.rigid.is_none() && !piece.pinned && !is_patchable(piece);
    let candidates = pieces.par_iter().enumerate().filter(|(_, piece)| may_fold(piece));
    let mut hashed: Vec<_> = candidates.map_init(Key::default, hash).flatten_iter().collect();
    hashed.par_sort_unstable();

    let confirm = |group: &[(u64, usize)]| {
        let (first, mut model, mut key) = (group[0].1, Key::default(), Key::default());
        model.fill(program, unwind, &pieces[first]);
        let equal = group.iter().filter_map(|&(_, member)| {
            key.fill(program, unwind, &pieces[member]);
            (key.content == model.content).then(|| (member, first, key.callees.clone()))
        });
        equal.collect::<Vec<_>>()
    };
    let groups = hashed.par_chunk_by(|one, other| one.0 == other.0).filter(|group| group.len() > 1);
    let mut classes = Classes { of: (0..pieces.len()).collect(), sizes: vec![1; pieces.len()] };
    let mut callees = vec![Vec::new(); pieces.len()];
    for (member, first, own) in groups.flat_map_iter(confirm).collect::<Vec<_>>() {
        classes.assign(member, first);
        callees[member] = own;
    }
    (classes, callees)
}

/// A partition of the pieces.
struct Classes {
    of: Vec<usize>,
    sizes: Vec<usize>,
}

impl Classes {
    fn is_alone(&self, member: usize) -> bool {
        self.sizes[self.of[member]] == 1
    }

    fn assign(&mut self, member: usize, class: usize) {
        self.sizes[self.of[member]] -= 1;
        self.sizes[class] += 1;
        self.of[member] = class;
    }

    /// Splits classes until the members of each call the same classes. Each round looks only at
    /// the callers of what moved in the last, so a long chain of calls stays linear.
    fn refine(&mut self, callees: &[Vec<usize>]) {
        let mut callers = vec![Vec::new(); callees.len()];
        for (caller, list) in callees.iter().enumerate() {
            list.iter().for_each(|&callee| callers[callee].push(caller));
        }
        let mut doubtful: Vec<_> = (0..callees.len()).collect();
        while !doubtful.is_empty() {
            let signature = |member: usize| callees[member].iter().map(|&callee| self.of[callee]).collect::<Vec<_>>();
            let shared = doubtful.iter().filter(|&&member| !self.is_alone(member));
            let mut signed: Vec<_> = shared.map(|&member| (self.of[member], signature(member), member)).collect();
            signed.sort_unstable();
            doubtful.clear();
            for class in signed.chunk_by(|one, other| one.0 == other.0) {
                let mut groups: Vec<_> = class.chunk_by(|one, other| one.1 == other.1).collect();
                // The members that were not in doubt keep the class; if there are none, the largest group does.
                if class.len() == self.sizes[class[0].0] {
                    groups.sort_by_key(|group| group.len());
                    groups.pop();
                }
                for group in groups {
                    self.sizes.push(0);
                    for &(_, _, member) in group {
                        self.assign(member, self.sizes.len() - 1);
                        doubtful.extend(&callers[member]);
                    }
                }
            }
            doubtful.sort_unstable();
            doubtful.dedup();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The partition that splitting every class in every round arrives at.
    fn slowly(mut of: Vec<usize>, callees: &[Vec<usize>]) -> Vec<usize> {
        for _ in 0..of.len() {
            let key =
                |member: usize| (of[member], callees[member].iter().map(|&callee| of[callee]).collect::<Vec<_>>());
            of = (0..of.len()).map(|member| (0..of.len()).find(|&other| key(other) == key(member)).unwrap()).collect();
        }
        of
    }

    #[test]
    fn refining_by_callers_agrees_with_refining_everything() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let count = random.usize(1..24);
            let of: Vec<_> = (0..count).map(|_| random.usize(..3)).collect();
            let callees: Vec<Vec<_>> =
                of.iter().map(|&class| (0..class).map(|_| random.usize(..count)).collect()).collect();
            let sizes = (0..3).map(|class| of.iter().filter(|&&one| one == class).count()).collect();
            let mut classes = Classes { of: of.clone(), sizes };
            classes.refine(&callees);
            let expected = slowly(of, &callees);
            for (one, other) in (0..count).flat_map(|one| (0..count).map(move |other| (one, other))) {
                assert_eq!(classes.of[one] == classes.of[other], expected[one] == expected[other]);
            }
        }
    }
}
