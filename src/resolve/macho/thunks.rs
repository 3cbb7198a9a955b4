//! Thunks, for arm64 calls that `bl` cannot make: `bl` reaches 128 MiB, and a thunk 4 GiB.
//!
//! ```text
//! In the object        In the image
//! bl _far              bl _far.thunk.0      _far.thunk.0:  adrp x16, _far@PAGE
//!                                                          add  x16, x16, _far@PAGEOFF
//!                                                          br   x16
//! ```

use foldhash::HashMap;

use super::link::Referee;
use super::reference::Route;
use super::templates::THUNK_SIZE;
use crate::addr::Addr;
use crate::reloc::arm64::BRANCH26;

/// The target of a call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Callee {
    pub referee: Referee,
    pub addend: i64,
}

pub struct Thunk {
    pub callee: Callee,
    pub route: Route,
    pub addr: Addr,
}

#[derive(Default)]
pub struct Thunks {
    pub all: Vec<Thunk>,
    by_callee: HashMap<Callee, Vec<usize>>,
    /// The thunks beside each atom, by unit, atom, and whether they follow the atom or precede it.
    by_position: HashMap<(u32, u32, bool), Vec<usize>>,
}

#[inline]
pub fn reaches(from: Addr, to: Addr) -> bool {
    BRANCH26.range().contains(&(to - from))
}

impl Thunks {
    /// Places the thunks on one side of an atom from `start` on, and returns their end.
    #[inline]
    pub fn place(&mut self, unit: u32, atom: u32, follows: bool, start: u64) -> u64 {
        let Some(indices) = self.by_position.get(&(unit, atom, follows)) else { return start };
        indices.iter().fold(start.next_multiple_of(4), |addr, &index| {
            self.all[index].addr = Addr(addr);
            addr + THUNK_SIZE
        })
    }

    /// Adds a thunk that follows an atom or precedes it.
    pub fn add(&mut self, unit: u32, atom: u32, follows: bool, thunk: Thunk) {
        self.by_callee.entry(thunk.callee).or_default().push(self.all.len());
        self.by_position.entry((unit, atom, follows)).or_default().push(self.all.len());
        self.all.push(thunk);
    }

    /// The addresses of the thunks that go to `callee`.
    pub fn to(&self, callee: Callee) -> impl Iterator<Item = Addr> {
        self.by_callee.get(&callee).into_iter().flatten().map(|&index| self.all[index].addr)
    }

    /// A thunk that a call at `from` can use.
    pub fn find(&self, from: Addr, callee: Callee) -> Option<Addr> {
        self.to(callee).find(|&thunk| reaches(from, thunk))
    }
}
