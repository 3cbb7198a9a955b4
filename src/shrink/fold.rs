//! Keeps one of each set of equal functions.
//!
//! Functions start out in one class if they are equal in all but whom they call. A class splits
//! when its members call into different classes, until none does. Starting from "equal" is what
//! lets recursive groups fold: nothing ever tells them apart.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;
use rayon::prelude::*;

use super::code::{B, BL, Op, addresses};
use super::pieces::Piece;
use super::program::Program;
use crate::addr::Addr;
use crate::remap::Unwind;

/// An operation with its own position and its callee taken out.
#[derive(PartialEq, Eq, Hash)]
enum Part {
    Exact(Op),
    /// A branch within the function, by this distance.
    Local(u32, i64),
    /// A `b` or `bl` to the start of some piece.
    Edge(u32),
}

/// Marks the pieces that are folded.
pub fn fold(program: &mut Program, unwind: &Unwind) {
    let mut classes = first_classes(program, unwind);
    let callees: Vec<_> = (0..classes.of.len())
        .into_par_iter()
        .map(|index| if classes.is_alone(index) { Vec::new() } else { callees_of(program, &program.pieces[index]) })
        .collect();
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

/// The piece that an operation calls or jumps to the start of.
#[inline]
fn callee(program: &Program, op: Op) -> Option<usize> {
    match op {
        Op::Relative { word: B | BL, target } => program.pieces.starting_at(target),
        _ => None,
    }
}

fn callees_of(program: &Program, piece: &Piece) -> Vec<usize> {
    program.code.ops(&piece.range).filter_map(|(_, op)| callee(program, op)).collect()
}

#[inline]
fn part(program: &Program, piece: &Piece, at: Addr) -> Part {
    let op = program.code.op(at);
    match op.jump_target() {
        _ if callee(program, op).is_some() => Part::Edge(op.word()),
        Some(target) if piece.range.contains(&target) => Part::Local(op.word(), target - at),
        _ => Part::Exact(op),
    }
}

fn first_classes(program: &Program, unwind: &Unwind) -> Classes {
    let (code, pieces) = (&program.code, &program.pieces);
    let frame_of = |piece: &Piece| {
        let mut frame = Vec::new();
        unwind.describe(piece.range.clone(), &mut frame).then_some(frame)
    };
    let summarise = |(index, piece): (usize, &Piece)| {
        let mut hasher = FixedState::default().build_hasher();
        frame_of(piece)?.hash(&mut hasher);
        for at in addresses(&piece.range) {
            match code.op(at) {
                Op::Plain(word) => hasher.write_u32(word),
                _ => part(program, piece, at).hash(&mut hasher),
            }
        }
        Some((hasher.finish(), index))
    };
    let candidates = pieces.par_iter().enumerate().filter(|(_, piece)| piece.rigid.is_none() && !piece.pinned);
    let mut hashed: Vec<_> = candidates.filter_map(summarise).collect();
    hashed.par_sort_unstable();

    let equal = |one: &Piece, other: &Piece| {
        let mut pairs = addresses(&one.range).zip(addresses(&other.range));
        one.len() == other.len()
            && pairs.all(|(a, b)| part(program, one, a) == part(program, other, b))
            && frame_of(one) == frame_of(other)
    };
    let groups = hashed.par_chunk_by(|one, other| one.0 == other.0).flat_map(|group| {
        let first = group[0].1;
        group[1..].par_iter().filter(move |one| equal(&pieces[first], &pieces[one.1])).map(move |one| (one.1, first))
    });
    let mut classes = Classes { of: (0..pieces.len()).collect(), sizes: vec![1; pieces.len()] };
    for (member, first) in groups.collect::<Vec<_>>() {
        classes.assign(member, first);
    }
    classes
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
