//! An image's code in the form that the passes edit, with all that limits them.

use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::shrink::model::area::Area;
use crate::shrink::model::atoms::{Atom, Atoms};
use crate::shrink::model::code::{Code, within};
use crate::shrink::model::data::Data;
use crate::shrink::model::jump_table::JumpTable;
use crate::shrink::model::op::Op;
use crate::shrink::model::reason::Reason;

pub struct Module<'a> {
    /// `__text`.
    pub code: Code<'a>,
    pub atoms: Atoms,
    /// The other code sections, such as the stubs. They move as data does.
    pub others: Vec<Code<'a>>,
    /// The landing pads, ascending.
    pub pads: Vec<Addr>,
    /// The jump tables that are rewritten, ascending by dispatch.
    pub tables: Vec<JumpTable>,
    pub outlined: Area,
    /// The old ranges that a branch to an outlined body stands for, ascending.
    pub sequences: Vec<Range<Addr>>,
    pub data: Data<'a>,
    /// Whether the program takes the first atom's address for the start of `__text`, so that it has to stay first.
    pub start_is_bound: bool,
    /// Whether the program checks the word before each function that it calls through a pointer.
    pub has_prefixes: bool,
}

impl Module<'_> {
    pub fn tables_in(&self, function: &Range<Addr>) -> &[JumpTable] {
        within(&self.tables, function, |table| table.dispatch.start)
    }

    pub fn pads_in(&self, range: &Range<Addr>) -> &[Addr] {
        within(&self.pads, range, |&pad| pad)
    }

    /// Keeps a short range of `__text` byte for byte as it is. Returns false if the range is too long, or refers to
    /// anything outside itself.
    pub fn hold_unchanged(&mut self, range: &Range<Addr>) -> bool {
        const MAX_BYTES: i64 = 256;
        let atoms = self.atoms.index_at(range.start).zip(self.atoms.index_at(range.end));
        let Some((first, last)) = atoms.filter(|_| range.end - range.start <= MAX_BYTES) else { return false };
        let is_fixed = self.code.ops(range).all(|(_, op)| {
            matches!(op, Op::Plain(_)) || op.jump_target().is_some_and(|target| range.contains(&target))
        });
        if is_fixed {
            self.atoms.hold_together(first, last, Reason::DataInCode);
        }
        is_fixed
    }

    /// The bytes that an atom takes now.
    pub fn size_of(&self, atom: &Atom) -> u64 {
        match atom.survivor {
            Some(_) => 4 * u64::from(atom.taken),
            None => self.code.size(&atom.range),
        }
    }

    pub fn sizes(&self) -> Vec<u64> {
        self.atoms.par_iter().map(|atom| self.size_of(atom)).collect()
    }
}
