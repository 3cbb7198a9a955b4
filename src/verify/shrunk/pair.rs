//! The two images, and what is known of them before any code is compared.

use super::data::DataMap;
use super::original::OldCode;
use super::stored::{StoredAddresses, bytes_of};
use super::{Check, ensure, within};
use crate::addr::Addr;
use crate::arm64::{self, Flow};
use crate::preserve::{Atom, DataFacts, Preserved};
use crate::read::runtime::Fixups;
use crate::read::{Code, Image, Pos};

/// A chain of thunks is short. This limit only ends a chain that loops.
const MAX_JUMPS: usize = 32;

pub struct Pair<'a> {
    pub before: &'a Image<'a>,
    pub after: &'a Image<'a>,
    pub data: DataMap,
    pub preserved: Option<&'a Preserved>,
    pub fixups: &'a Fixups<'a>,
    pub old: OldCode<'a>,
    pub new: Code<'a>,
    /// The addresses that other images can get, ascending.
    pub exported: Vec<Addr>,
}

impl<'a> Pair<'a> {
    pub fn new(
        [before, after]: [&'a Image<'a>; 2],
        data: DataMap,
        preserved: Option<&'a Preserved>,
        fixups: &'a Fixups<'a>,
        stored: &StoredAddresses,
    ) -> Check<Self> {
        let fields = stored.differences.iter().map(bytes_of);
        let (old, new) = rayon::join(|| OldCode::new(before, preserved, fixups, fields), || Code::with_stubs(after));
        let mut exported: Vec<_> = stored.entries.iter().map(|entry| entry.old).collect();
        exported.sort_unstable();
        Ok(Self { before, after, data, preserved, fixups, old: old?, new: new?, exported })
    }

    pub fn data_facts(&self) -> Option<&'a DataFacts> {
        self.preserved?.data.as_ref()
    }

    /// Whether the data has moved in a way that only the objects can show to be safe, and they are not at hand.
    pub fn takes_data_on_trust(&self) -> bool {
        self.data.moves_finely && self.data_facts().is_none()
    }

    /// Checks that a symbol in use does not lie in zeros that were dropped as padding, as they may have been an empty
    /// string or a literal. An empty constant and the edge of a section have no bytes to lose.
    #[inline]
    pub fn check_is_kept(&self, anchor: Addr) -> Check {
        let has_bytes = |facts: &DataFacts| {
            !facts.bounds.contains(&anchor) && within(&facts.atoms, &(anchor..anchor + 1), |atom| atom.addr).is_empty()
        };
        let is_lost = self.data.is_dropped(anchor) && self.data_facts().is_some_and(has_bytes);
        ensure(!is_lost, anchor, "a constant that is in use is lost")
    }

    /// The index of the section that holds an old address, if that is a table which is written anew.
    pub fn rewritten_table_at(&self, old: Addr) -> Option<usize> {
        (0..self.before.sections.len())
            .find(|&index| self.data.is_rewritten(index) && self.before.sections[index].range().contains(&old))
    }

    /// Whether an atom may have been written by hand, so that any of its words may be data.
    pub fn is_assembly(&self, atom: &Atom) -> bool {
        !atom.section_is_compiled || self.preserved.is_some_and(|all| !all.owners[atom.owner as usize].subsections)
    }

    /// The target of the new instruction at `new`, if that is a `b`.
    pub fn jump_at(&self, new: Addr) -> Option<Addr> {
        match Flow::of(self.new.word(self.new.pos_of(new)?)) {
            Flow::Jump(distance) => Some(new.offset(distance)),
            _ => None,
        }
    }

    /// Whether a branch to one new address does what a branch to the other does.
    ///
    /// Equal functions of one instruction are not folded if their addresses are taken, as a thunk would save
    /// nothing. Callers that differ only in which of them they call are folded all the same.
    #[inline]
    pub fn are_equivalent_targets(&self, one: Addr, other: Addr) -> bool {
        one == other || self.outcome(one) == self.outcome(other)
    }

    /// Where a branch to `at` ends up, past each `b` and each function that is one `bl` and so never returns.
    fn outcome(&self, mut at: Addr) -> Outcome {
        let (start, mut has_called) = (at, false);
        for _ in 0..MAX_JUMPS {
            let Some(pos) = self.new.pos_of(at).filter(|_| at.0.is_multiple_of(4)) else { break };
            match Flow::of(self.new.word(pos)) {
                Flow::Jump(distance) => at = at.offset(distance),
                Flow::Call(distance) if self.is_one_word(pos) => {
                    (at, has_called) = (at.offset(distance), true);
                }
                Flow::Return if has_called => return Outcome { has_called: false, end: End::Runs(start) },
                Flow::Return | Flow::Trap | Flow::JumpTo(_) => {
                    return Outcome { has_called, end: End::Exits(self.new.word(pos)) };
                }
                _ => return Outcome { has_called, end: End::Runs(at) },
            }
        }
        Outcome { has_called, end: if self.jump_at(at) == Some(at) { End::Spins } else { End::Runs(at) } }
    }

    /// Whether the word at `pos` is the whole of a new function, apart from padding.
    fn is_one_word(&self, pos: Pos) -> bool {
        let function = self.new.function_around(pos);
        function.start == pos && is_padding(self.new.words(pos + 1..function.end))
    }
}

#[derive(PartialEq)]
struct Outcome {
    /// Whether a `bl` on the way has overwritten `x30`.
    has_called: bool,
    end: End,
}

#[derive(PartialEq)]
enum End {
    /// The code at this address runs.
    Runs(Addr),
    /// This `ret`, trap or `br` runs, and means the same at any address.
    Exits(u32),
    /// A `b` branches to itself.
    Spins,
}

pub fn is_padding(words: &[[u8; 4]]) -> bool {
    words.iter().all(|&word| arm64::is_padding(u32::from_le_bytes(word)))
}
