//! The paths by which addresses are followed, kept so that one of them can be run again.

use crate::read::Pos;

/// The last step of a path, as an index into [`Trails`].
#[derive(Clone, Copy, Default)]
pub struct Trail(u32);

/// A place where a path does more than go on to the next instruction.
#[derive(Clone, Copy)]
pub struct Hop {
    pub from: Pos,
    pub to: Pos,
    /// The call that the path is in from there on, or 0.
    pub call: Pos,
    /// At a `csel` that passes the address on, whether its condition holds.
    pub condition: Option<bool>,
}

impl Hop {
    pub fn branch(from: Pos, to: Pos, call: Pos) -> Self {
        Self { from, to, call, condition: None }
    }
}

/// A tree of paths that set out from one instruction.
#[derive(Default)]
pub struct Trails {
    pub origin: Pos,
    hops: Vec<(Hop, Trail)>,
}

impl Trails {
    /// Forgets every path, and gives the empty one.
    pub fn set_out(&mut self, origin: Pos) -> Trail {
        self.origin = origin;
        self.hops.clear();
        Trail::default()
    }

    pub fn extend(&mut self, trail: Trail, hop: Hop) -> Trail {
        self.hops.push((hop, trail));
        Trail(self.hops.len() as u32)
    }

    /// The hops of a path, in order.
    pub fn hops(&self, trail: Trail) -> Vec<Hop> {
        let last = |trail: Trail| self.hops.get((trail.0 as usize).checked_sub(1)?);
        let mut hops: Vec<_> = std::iter::successors(last(trail), |hop| last(hop.1)).map(|hop| hop.0).collect();
        hops.reverse();
        hops
    }
}
