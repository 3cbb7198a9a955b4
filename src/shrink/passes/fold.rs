//! Keeps one of each set of equal functions.
//!
//! ```text
//! _f:  add w0, w0, #1        _f:  add w0, w0, #1
//!      b   _log                   b   _log
//! _g:  add w0, w0, #1        _g:  b   _f        ; a thunk, only if the address of _g is taken
//!      b   _log
//!      ...
//!      bl  _g                     bl  _f
//! ```
//!
//! Functions start out in one class if they are equal in all but whom they call. A class splits
//! when its members call into different classes, until none does. Starting from "equal" is what
//! lets recursive groups fold: nothing ever tells them apart.

use foldhash::{HashMap, HashMapExt};
use memchr::memmem::Finder;
use rayon::prelude::*;

use crate::arm64::opcode::{B, BL};
use crate::arm64::{Flow, Insn, NOP};
use crate::read::Symbols;
use crate::remap::Unwind;
use crate::shrink::model::atoms::Atom;
use crate::shrink::model::code::{Code, Marks};
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;

/// A [`sketch`] covers at most this many bytes of a function.
const SKETCHED: u64 = 1024;

/// All that decides whether two functions are equal, wherever they lie.
#[derive(Default)]
struct Key {
    /// The function's words with their references blanked, then the targets of those, then its unwind data.
    content: Vec<u8>,
    /// The atoms whose starts the function calls or jumps to. `content` leaves out which atoms they are.
    callees: Vec<usize>,
}

impl Key {
    /// Makes this the key of `atom`. Returns false if the function cannot be compared.
    fn fill(&mut self, module: &Module, unwind: &Unwind, atom: &Atom) -> bool {
        let Self { content, callees } = self;
        callees.clear();
        content.clear();
        content.extend(atom.len().to_le_bytes());
        content.extend_from_slice(module.code.words(&atom.range).as_flattened());
        for (at, op) in module.code.marked_ops(&atom.range, Marks::references) {
            let (Op::Relative { word, target } | Op::Offset { word, target }) = op else { continue };
            let offset = (at - atom.range.start) as usize;
            let is_jump = matches!(word, B | BL);
            let callee = (is_jump && module.atoms.is_start(target)).then(|| module.atoms.starting_at(target));
            let referent = match callee.flatten() {
                Some(callee) => {
                    callees.push(callee);
                    u64::MAX
                }
                None if word == B && atom.range.contains(&target) => continue,
                None => target.0,
            };
            content[8 + offset..][..4].copy_from_slice(&word.to_le_bytes());
            content.extend((offset as u32).to_le_bytes());
            content.extend(referent.to_le_bytes());
        }
        content.extend(u32::MAX.to_le_bytes());
        unwind.describe(atom.range.clone(), content)
    }
}

/// Rust cuts a backtrace at the functions that have this in their names, so no other function may share their code.
const BACKTRACE_MARKERS: [&[u8]; 2] = [b"__rust_begin_short_backtrace", b"__rust_end_short_backtrace"];

fn pin_backtrace_markers(module: &mut Module, symbols: &Symbols) {
    let finders = BACKTRACE_MARKERS.map(Finder::new);
    let has_marker = |text| finders.iter().any(|finder| finder.find(text).is_some());
    if has_marker(symbols.strings) {
        for (addr, _) in symbols.iter().filter_map(|symbol| symbols.label(&symbol)).filter(|label| has_marker(label.1))
        {
            module.atoms.overlapping(&(addr..addr + 1)).for_each(|atom| atom.pinned = true);
        }
    }
}

/// Marks the atoms that are folded.
pub fn fold(module: &mut Module, unwind: &Unwind, symbols: &Symbols) {
    pin_backtrace_markers(module, symbols);
    let (mut classes, callees) = first_classes(module, unwind);
    classes.refine(&callees);

    // A member whose address is taken survives if there is one, which saves its thunk.
    let mut survivors = vec![None; classes.sizes.len()];
    for taken in [true, false] {
        for (index, _) in module.atoms.iter().enumerate().filter(|(_, atom)| atom.taken == taken) {
            survivors[classes.of[index]].get_or_insert(index);
        }
    }
    for (index, atom) in module.atoms.iter_mut().enumerate() {
        let gains = atom.len() > 4 || !atom.taken;
        atom.survivor = survivors[classes.of[index]].filter(|&survivor| survivor != index && gains);
    }
}

/// A hash that is the same for equal functions, and costs far less than their keys.
fn sketch(code: &Code, atom: &Atom) -> u64 {
    let opening = atom.range.start..atom.range.end.min(atom.range.start + SKETCHED);
    let is_relative = |word: u32| Flow::is_jump_or_call(word) | Insn::refers_by_pc(word);
    let words = code.words(&opening).iter().map(|&word| u32::from_le_bytes(word));
    let plain = words.fold(0u32, |sum, word| sum.wrapping_add(if is_relative(word) { 0 } else { word }));
    code.marked_ops(&opening, |marks| marks.addresses).fold(
        atom.len() << 32 | u64::from(plain),
        |sum, (_, op)| match op {
            Op::Relative { target, .. } => sum.rotate_left(7) ^ target.0,
            _ => sum,
        },
    )
}

/// The classes by content, and the callees of each atom that may not be alone in its class.
fn first_classes(module: &Module, unwind: &Unwind) -> (Classes, Vec<Vec<usize>>) {
    let atoms = &module.atoms;
    // A function that opens with `nop`s may be patched there, and a thunk has no room for that.
    let is_patchable = |atom: &Atom| atom.taken && module.code.word(atom.range.start) == NOP;
    let may_fold = |atom: &Atom| !atom.is_rigid() && !atom.pinned && !is_patchable(atom);
    let candidates = atoms.par_iter().enumerate().filter(|(_, atom)| may_fold(atom));
    let mut sketched: Vec<_> = candidates.map(|(index, atom)| (sketch(&module.code, atom), index)).collect();
    sketched.par_sort_unstable();

    let compare = |key: &mut Key, group: &[(u64, usize)]| {
        let mut firsts = HashMap::<Vec<u8>, usize>::new();
        let members = group.iter().filter_map(|&(_, member)| {
            key.fill(module, unwind, &atoms[member]).then_some(())?;
            let first = firsts.get(&key.content).copied().unwrap_or(member);
            if first == member {
                firsts.insert(key.content.clone(), member);
            }
            Some((member, first, key.callees.clone()))
        });
        members.collect::<Vec<_>>()
    };
    let groups = sketched.par_chunk_by(|one, other| one.0 == other.0).filter(|group| group.len() > 1);
    let mut classes = Classes { of: (0..atoms.len()).collect(), sizes: vec![1; atoms.len()] };
    let mut callees = vec![Vec::new(); atoms.len()];
    for (member, first, own) in groups.map_init(Key::default, compare).flatten_iter().collect::<Vec<_>>() {
        classes.assign(member, first);
        callees[member] = own;
    }
    (classes, callees)
}

/// A partition of the atoms.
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

    /// Splits classes until the members of each call the same classes. Each round looks only at the callers of the
    /// atoms that changed class in the round before, so a long chain of calls takes linear time.
    fn refine(&mut self, callees: &[Vec<usize>]) {
        let mut doubtful: Vec<_> = (0..callees.len()).filter(|&member| !self.is_alone(member)).collect();
        let mut callers = vec![Vec::new(); callees.len()];
        for &caller in &doubtful {
            // An atom that is alone in its class never changes class.
            let shared = callees[caller].iter().filter(|&&callee| !self.is_alone(callee));
            shared.for_each(|&callee| callers[callee].push(caller));
        }
        while !doubtful.is_empty() {
            let signature = |member: usize| callees[member].iter().map(|&callee| self.of[callee]).collect::<Vec<_>>();
            let shared = doubtful.par_iter().with_min_len(1 << 10).filter(|&&member| !self.is_alone(member));
            let mut signed: Vec<_> = shared.map(|&member| (self.of[member], signature(member), member)).collect();
            signed.par_sort_unstable();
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
