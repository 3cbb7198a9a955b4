//! Walking backwards from an instruction to whatever last set a register.

use std::ops::Range;

use foldhash::HashMap;

use super::code::{Code, Pos, Side};
use super::edges::{Edge, Edges, LIST};
use super::program::Program;
use crate::arm64::{Effects, Family, Flow, Reg, ignores_register};

/// A register of one version, just before an instruction runs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Spot {
    pub side: Side,
    pub reg: Reg,
    pub pos: Pos,
    /// Whether only the fall-through from the preceding word counts, and not the branches to this one.
    falling: bool,
}

impl Spot {
    pub fn before(side: Side, pos: Pos, reg: Reg) -> Self {
        Self { side, reg, pos, falling: false }
    }

    /// The spot just after the instruction at `pos`, ignoring any other way to the next instruction.
    pub fn after(side: Side, pos: Pos, reg: Reg) -> Self {
        Self { side, reg, pos: pos + 1, falling: true }
    }
}

/// Where a walk stops.
pub enum Stop {
    /// At an instruction that may write the register.
    Write(Pos),
    Call(Pos),
    /// At the starting point itself, because several paths meet there: see [`Tracer::ways_in`].
    Join,
    /// At a spot that other walks may pass too, so that they can share the answer from there on.
    Shared(Spot),
    /// At an instruction that nothing is seen to reach.
    DeadEnd(Pos),
}

impl Stop {
    /// The earliest instruction that the walk passed or met, unless it stopped at once.
    pub fn pos(&self) -> Option<Pos> {
        match *self {
            Self::Write(pos) | Self::Call(pos) | Self::DeadEnd(pos) | Self::Shared(Spot { pos, .. }) => Some(pos),
            Self::Join => None,
        }
    }
}

pub struct Tracer<'a> {
    program: &'a Program<'a>,
    /// The branches within each function that was asked about, by its start.
    branches: HashMap<Pos, Edges>,
}

impl<'a> Tracer<'a> {
    pub fn new(program: &'a Program<'a>) -> Self {
        Self { program, branches: HashMap::default() }
    }

    #[inline]
    pub fn walk(&self, Spot { side, reg, mut pos, falling }: Spot) -> Stop {
        let code = self.program.code;
        if !falling && self.program.is_join(pos) {
            return Stop::Join;
        }
        while code.falls_into(pos) {
            pos -= 1;
            let word = code.word(side, pos);
            if !ignores_register(word, reg) {
                if matches!(code.flow(pos), Flow::Call(_) | Flow::CallTo(_)) {
                    return Stop::Call(pos);
                } else if Effects::of(word).clobbers.contains(reg) {
                    return Stop::Write(pos);
                }
            }
            if self.program.is_join(pos) || pos.is_multiple_of(64) {
                return Stop::Shared(Spot::before(side, pos, reg));
            }
        }
        Stop::DeadEnd(pos)
    }

    /// The spots from which a branch in the same function, or a fall-through, reaches a join.
    pub fn ways_in(&mut self, Spot { side, reg, pos, .. }: Spot) -> impl Iterator<Item = Spot> {
        let (program, function) = (self.program, self.program.code.function(pos));
        let falling = (pos > function.start && program.code.falls_into(pos)).then(|| Spot::after(side, pos - 1, reg));
        let index = || branches_within(program.code, function.clone());
        let edges = program.labels.get(pos).then(|| &*self.branches.entry(function.start).or_insert_with(index));
        let sites = edges.into_iter().flat_map(move |edges| edges.near(pos..pos + 1));
        let branches = sites.filter(move |&site| program.target(site) == Some(pos));
        branches.map(move |site| Spot::before(side, site, reg)).chain(falling)
    }
}

fn branches_within(code: &Code<'_>, function: Range<Pos>) -> Edges {
    let list = |start: Pos| {
        let mut list = Vec::new();
        code.for_each(start..function.end.min(start + LIST as Pos), Family::DIRECT_BRANCH, |site, word| {
            let target = code.reach(site, Flow::distance(word)).filter(|target| function.contains(target));
            list.extend(target.map(|target| Edge { site, target }));
        });
        list
    };
    Edges::new(function.clone(), function.clone().step_by(LIST).map(list).collect())
}
