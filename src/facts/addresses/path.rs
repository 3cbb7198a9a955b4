//! The paths along which addresses are followed. They are recorded so that one of them can be replayed.

use crate::read::Pos;

/// A path, named by the index of its last hop in [`Paths`].
#[derive(Clone, Copy, Default)]
pub struct PathId(u32);

/// A place where a path does more than go on to the next instruction.
#[derive(Clone, Copy)]
pub struct Hop {
    pub from: Pos,
    pub to: Pos,
    /// The call that the path is inside after this hop, or 0 if there is none.
    pub call: Pos,
    /// At a `csel` that passes the address on, whether its condition holds.
    pub condition: Option<bool>,
}

impl Hop {
    pub fn branch(from: Pos, to: Pos, call: Pos) -> Self {
        Self { from, to, call, condition: None }
    }
}

/// A tree of paths that all start at one instruction.
#[derive(Default)]
pub struct Paths {
    pub origin: Pos,
    hops: Vec<(Hop, PathId)>,
}

impl Paths {
    /// Forgets every path, and returns the empty path at `origin`.
    pub fn start_path(&mut self, origin: Pos) -> PathId {
        self.origin = origin;
        self.hops.clear();
        PathId::default()
    }

    pub fn extend(&mut self, path: PathId, hop: Hop) -> PathId {
        self.hops.push((hop, path));
        PathId(self.hops.len() as u32)
    }

    /// The hops of a path, in order.
    pub fn hops(&self, path: PathId) -> Vec<Hop> {
        let last = |path: PathId| self.hops.get((path.0 as usize).checked_sub(1)?);
        let mut hops: Vec<_> = std::iter::successors(last(path), |hop| last(hop.1)).map(|hop| hop.0).collect();
        hops.reverse();
        hops
    }
}
