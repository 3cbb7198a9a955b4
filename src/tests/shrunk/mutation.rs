//! Seeded changes of meaning to a shrunk image and to its address map, all of which the checker must reject.
//!
//! A change counts only with a witness that owes nothing to the checker. The shrunk image is taken to be
//! right, and the witness shows that the mutant does something else, or that its map says what the
//! bytes contradict. `images` and `maps` say how, for each kind.

use std::collections::BTreeMap;

use fastrand::Rng;
use rayon::prelude::*;

use super::images::Changer;
use super::maps;
use crate::certificate::Certificate;
use crate::read::Image;
use crate::{Patched, sign};

/// A kind that gives nothing new so many times in a row is used up.
const PATIENCE: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Instruction,
    Branch,
    Page,
    PageOffset,
    Body,
    Constant,
    FoldedConstant,
    /// The original changes, so that the constants or functions that share a place are not equal.
    FalseFold,
    Pointer,
    Lsda,
    Unwind,
    Header,
    Linkedit,
    RowChanged,
    RowDropped,
    RowsSwapped,
    RowsShifted,
    /// The UUIDs, the place of the bodies or a restored instruction.
    MapLine,
}

pub const KINDS: [Kind; 18] = {
    use Kind::*;
    [
        Instruction,
        Branch,
        Page,
        PageOffset,
        Body,
        Constant,
        FoldedConstant,
        FalseFold,
        Pointer,
        Lsda,
        Unwind,
        Header,
        Linkedit,
        RowChanged,
        RowDropped,
        RowsSwapped,
        RowsShifted,
        MapLine,
    ]
};

/// All that the checker is given.
#[derive(Clone)]
pub struct Subject {
    pub before: Vec<u8>,
    pub after: Vec<u8>,
    pub certificate: Certificate,
}

/// The bits of one word of a file that are flipped.
#[derive(Clone, Copy)]
pub struct Flip {
    pub offset: usize,
    pub bits: u32,
}

pub enum Change {
    Before(Flip),
    After(Flip),
    Map(Certificate),
}

pub struct Mutant {
    pub change: Change,
    /// It tells any two mutants apart.
    pub description: String,
}

impl Flip {
    /// The file, signed again so that only its meaning can give it away.
    pub fn applied_to(self, file: &[u8]) -> Vec<u8> {
        let mut patched = Patched::new(file);
        patched.put(self.offset, &self.word_in(file));
        sign::update(&Image::parse(file).unwrap(), &mut patched, false).unwrap();
        patched.to_vec()
    }

    pub fn word_in(self, file: &[u8]) -> [u8; 4] {
        (u32::from_le_bytes(*file[self.offset..].first_chunk().unwrap()) ^ self.bits).to_le_bytes()
    }
}

impl Subject {
    fn with(&self, change: &Change) -> Self {
        match change {
            Change::Before(flip) => Self { before: flip.applied_to(&self.before), ..self.clone() },
            Change::After(flip) => Self { after: flip.applied_to(&self.after), ..self.clone() },
            Change::Map(certificate) => Self { certificate: certificate.clone(), ..self.clone() },
        }
    }

    /// Requires that `accepts` holds for the subject and for none of `count` distinct mutants, and says what they were.
    pub fn reject_mutants(
        &self,
        kinds: &[Kind],
        count: usize,
        seed: u64,
        accepts: impl Fn(&Self) -> bool + Sync,
    ) -> BTreeMap<Kind, usize> {
        let nothing = Flip { offset: 0, bits: 0 };
        let is_accepted = [Change::Before(nothing), Change::After(nothing)].iter().all(|one| accepts(&self.with(one)));
        assert!(is_accepted, "the correct output is rejected");

        let mutants = self.mutants(kinds, count, &mut Rng::with_seed(seed));
        let missed = mutants.par_iter().filter(|(_, (_, change))| accepts(&self.with(change)));
        let missed: Vec<_> = missed.map(|(description, (kind, _))| format!("{kind:?}: {description}")).collect();
        assert!(missed.is_empty(), "{} of {count} mutants were accepted:\n{}", missed.len(), missed.join("\n"));
        let mut tally = BTreeMap::new();
        mutants.values().for_each(|(kind, _)| *tally.entry(*kind).or_default() += 1);
        tally
    }

    /// The kinds take turns.
    fn mutants(&self, kinds: &[Kind], count: usize, random: &mut Rng) -> BTreeMap<String, (Kind, Change)> {
        let (changer, mut kinds, mut mutants) = (Changer::new(self), kinds.to_vec(), BTreeMap::new());
        while mutants.len() < count {
            assert!(!kinds.is_empty(), "only {} mutants have a witness", mutants.len());
            let kind = kinds.remove(0);
            let attempts = (0..PATIENCE).filter_map(|_| match kind >= Kind::RowChanged {
                true => maps::mutant(&changer.after, &self.certificate, kind, random),
                false => changer.mutant(kind, random),
            });
            if let Some(mutant) = { attempts }.find(|mutant| !mutants.contains_key(&mutant.description)) {
                mutants.insert(mutant.description, (kind, mutant.change));
                kinds.push(kind);
            }
        }
        mutants
    }
}
