//! Finds the functions that no symbol and no known reference leads to.
//!
//! Each such function is tried at the unclaimed function starts whose code has the same *shape*: the same instructions,
//! except those that `shrink` may change. A guess is adopted only if all that it refers to fits as well.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hasher};

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};

use super::constants::addresses_built;
use super::new_code::Cursor;
use super::words::{Reference, Use};
use super::{CertificateSearch, Function};
use crate::addr::Addr;
use crate::arm64::convention::FRAME_POINTER;
use crate::arm64::{Flow, Insn, Reg, is_padding, pc_relative};
use crate::preserve::TargetReader;
use crate::read::runtime::Fixups;
use crate::verify::shrunk::frames::{Frame, Tables};

/// How many words one pass may align for each word of the original. This keeps the time linear.
const BUDGET_PER_WORD: usize = 64;
/// What an attempt costs beyond the words that it aligns.
const COST_OF_ATTEMPT: usize = 4;
/// A shape covers no more instructions than this.
const MAX_SHAPE: usize = 1 << 12;

/// One pass over the functions that are still to be placed.
#[derive(Clone, Copy)]
struct Pass {
    /// Whether to leave out the functions that something refers to. Only a reference tells equal functions apart.
    roots_only: bool,
    /// Whether to try only the starts of the same shape. A shape is wrong if a body was taken for a function.
    by_shape: bool,
    /// Whether addresses and unwind data, which the search may misread, have to fit as well as branches.
    is_strict: bool,
}

const PASSES: [Pass; 4] = [
    Pass { roots_only: true, by_shape: true, is_strict: true },
    Pass { roots_only: false, by_shape: true, is_strict: true },
    Pass { roots_only: false, by_shape: false, is_strict: true },
    Pass { roots_only: false, by_shape: true, is_strict: false },
];

impl CertificateSearch<'_> {
    /// Pairs the old functions that have no place with the new function starts that have no function.
    pub(super) fn place_unreferenced(&mut self, mut starts: Vec<Addr>, fixups: &Fixups<'_>, frames: &[Tables<'_>; 2]) {
        // A function may equal an outlined body, so the starts that may be those of bodies are tried last.
        starts.sort_by_key(|start| self.new.room_for_bodies.contains(start));
        for pass in PASSES {
            starts.retain(|&start| self.is_free(start));
            if starts.is_empty() {
                return;
            }
            let mut numbers: Vec<_> = self.in_text().filter(|&number| self.functions[number].is_unplaced()).collect();
            if pass.roots_only {
                let mut referenced = self.targets_of(&numbers);
                referenced.extend(fixups.rebases.iter().map(|rebase| rebase.target));
                numbers.retain(|&number| !referenced.contains(&self.old.function(number).start));
            }
            self.run_pass(pass, &numbers, &starts, frames);
            self.place_unreferenced_constants();
        }
    }

    /// Places each constant that has kept its distance from the one before it, and follows its pointers.
    fn place_unreferenced_constants(&mut self) {
        let (mut budget, mut targets) = (BUDGET_PER_WORD * self.old.code.end(), TargetReader::new(self.preserved));
        for index in 0..self.constants.part_count() {
            let Some(guesses) = self.constants.guess_from_neighbour(index) else { continue };
            if self.fits(&guesses, true, &mut targets, &mut budget) {
                self.suggest(guesses[0]);
                self.follow_references();
            }
        }
    }

    fn is_free(&self, start: Addr) -> bool {
        !self.claimed.contains(&start) && !self.bodies.contains(&start)
    }

    /// The addresses that the given old functions branch to, fall through to or build, other than their own.
    fn targets_of(&self, numbers: &[usize]) -> HashSet<Addr> {
        let (mut addresses, mut targets) = (HashSet::default(), TargetReader::new(self.preserved));
        for &number in numbers {
            let Some(original) = self.original(&mut targets, number) else { continue };
            let is_branch = |word| Flow::is_call(word) || Flow::is_direct_branch(word);
            let branches = (0..original.words.len()).filter(|&index| is_branch(original.word(index)));
            let callees = branches.map(|index| original.addr(index).offset(Flow::distance(original.word(index))));
            addresses.extend(callees.chain(addresses_built(&original)).filter(|at| !original.range().contains(at)));
            addresses.extend(original.falls_out.then_some(original.range().end));
        }
        addresses
    }

    fn run_pass(&mut self, pass: Pass, numbers: &[usize], starts: &[Addr], frames: &[Tables<'_>; 2]) {
        let mut by_shape = HashMap::<_, VecDeque<_>>::default();
        for &start in starts {
            // A thunk stands for a function with the shape of its target.
            let places = [Some(start), self.new.thunk_target(start).filter(|_| pass.by_shape)];
            for place in places.into_iter().flatten() {
                by_shape.entry(pass.by_shape.then(|| self.new_shape(place))).or_default().push_back(start);
            }
        }
        let (mut budget, mut targets) = (BUDGET_PER_WORD * self.old.code.end(), TargetReader::new(self.preserved));
        for &number in numbers {
            if !self.functions[number].is_unplaced() {
                continue;
            }
            let shape = pass.by_shape.then(|| self.old_shape(&mut targets, number));
            let Some(candidates) = by_shape.get_mut(&shape) else { continue };
            let (old, mut misfits) = (self.old.function(number).start, Vec::new());
            while let Some(new) = candidates.pop_front_if(|_| budget > 0) {
                if !self.is_free(new) {
                    continue;
                }
                let guess = Reference { old, new, usage: Use::Name };
                let code = self.new.thunk_target(new).unwrap_or(new);
                let may_fit = !pass.is_strict || [new, code].into_iter().any(|new| unwinds_alike(frames, old, new));
                budget = budget.saturating_sub(1);
                if may_fit && self.fits(&[guess], pass.is_strict, &mut targets, &mut budget) {
                    self.suggest(guess);
                    self.follow_references();
                    break;
                }
                misfits.push(new);
            }
            // Where functions keep their order, the first candidate is the right one, so the order is kept.
            misfits.into_iter().rev().for_each(|start| candidates.push_front(start));
        }
    }

    /// Whether some guesses, and all that follow from them, agree with what is known. Nothing is changed.
    fn fits(&self, guesses: &[Reference], is_strict: bool, targets: &mut TargetReader, budget: &mut usize) -> bool {
        let (mut guessed, mut pending) = (HashMap::default(), VecDeque::from(guesses.to_vec()));
        while let Some(Reference { old, new, usage }) = pending.pop_front() {
            if usage == Use::Address && !is_strict {
                continue;
            }
            let Some((number, offset)) = self.function_at(old) else {
                if !self.constants.may_have_moved(old, new) {
                    return false;
                }
                continue;
            };
            let (Function { entry, address, .. }, start) = (&self.functions[number], new.offset(-(offset as i64)));
            if let Some(&known) = entry.as_ref().or(guessed.get(&number)) {
                let has_other_address = usage == Use::Address && address.is_some_and(|address| address != start);
                if has_other_address || !self.new.are_interchangeable(known, start) {
                    return false;
                }
                continue;
            }
            let size = self.old.code.function(number).len();
            *budget = budget.saturating_sub(COST_OF_ATTEMPT + size);
            match self.align(targets, number, start).filter(|aligned| aligned.is_exact || !is_strict) {
                Some(aligned) if *budget > 0 => pending.extend(aligned.references),
                _ => return false,
            }
            guessed.insert(number, start);
        }
        true
    }

    fn old_shape(&self, targets: &mut TargetReader, number: usize) -> u64 {
        let words = self.original(targets, number).map_or(&[][..], |original| original.words);
        shape(words.iter().map(|&word| u32::from_le_bytes(word)))
    }

    fn new_shape(&self, start: Addr) -> u64 {
        let function = self.new.function_around(start).unwrap_or_default();
        let is_body =
            |target| self.bodies.contains(&target) || !self.new.is_start(target) && !function.contains(&target);
        let mut cursor = Cursor::at(start);
        shape(std::iter::from_fn(|| {
            let (new, next) = self.new.read(cursor, is_body).filter(|_| cursor.place < function.end)?;
            cursor = next;
            Some(new.word)
        }))
    }
}

/// Whether two functions may have the same unwind data. That data alone tells some equal functions apart.
fn unwinds_alike([old_tables, new_tables]: &[Tables<'_>; 2], old: Addr, new: Addr) -> bool {
    let (old, new) = (old_tables.describe(old), new_tables.describe(new));
    // An FDE may have become a compact encoding.
    let is_same_frame = matches!(old.frame, Frame::Dwarf(_)) && new.frame != Frame::Missing || old.frame == new.frame;
    is_same_frame && old.lsda.is_some() == new.lsda.is_some()
}

/// A hash of those parts of a function's words that `shrink` cannot change.
fn shape(words: impl Iterator<Item = u32>) -> u64 {
    let (mut every_word, mut fixed_words) =
        (FixedState::default().build_hasher(), FixedState::default().build_hasher());
    let (mut builds_addresses, mut count) = (false, 0);
    for word in words.filter(|&word| !is_padding(word)) {
        let distance = pc_relative(word).map_or(0, |field| field.mask() as u32);
        every_word.write_u32(word & !distance);
        match Insn::decode(word, Addr(0)) {
            Insn::Adrp { .. } | Insn::Adr { .. } | Insn::Literal { .. } => builds_addresses = true,
            Insn::Add { rn, .. } | Insn::Access { rn, .. } if rn != Reg::SP_OR_ZR && rn != FRAME_POINTER => {}
            _ if count == MAX_SHAPE => break,
            _ => {
                fixed_words.write_u32(word & !distance);
                count += 1;
            }
        }
    }
    if builds_addresses { fixed_words.finish() } else { every_word.finish() }
}
