//! Thunks, for arm64 calls that `bl` cannot make: it reaches 128 MiB, and a thunk 4 GiB.
//!
//! A call that falls short uses a nearby thunk to the same target, or else gets a new one beside
//! its own atom. That moves other code, which may put more calls out of reach, so layout and this
//! search alternate until every call arrives. Thunks are only ever added, so the process ends.

use foldhash::HashMap;
use rayon::prelude::*;

use super::inputs::in_order;
use super::layout::{Layout, Run};
use super::reference::{Direct, Reach, Referee, Route};
use super::stubs::THUNK_SIZE;
use crate::addr::Addr;
use crate::error::Result;
use crate::reloc::Via;
use crate::reloc::arm64::BRANCH26;
use crate::resolve::Arch;

/// How near a thunk must be for a new call to share it. The rest of the reach is left for growth.
const SHARING_DISTANCE: u64 = 96 << 20;
/// Calls that still fall short after this many layouts are reported as out of range.
const MAX_ROUNDS: usize = 16;

/// What a call is to.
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
    /// By unit, atom, and whether they follow it.
    by_position: HashMap<(u32, u32, bool), Vec<usize>>,
}

struct Call {
    from: Addr,
    atom: (u32, u32),
    callee: Callee,
    route: Route,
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

    fn to(&self, callee: Callee) -> impl Iterator<Item = Addr> {
        self.by_callee.get(&callee).into_iter().flatten().map(|&index| self.all[index].addr)
    }

    /// A thunk that a call at `from` can use.
    pub fn find(&self, from: Addr, callee: Callee) -> Option<Addr> {
        self.to(callee).find(|&thunk| reaches(from, thunk))
    }
}

/// Places the layout, with whatever thunks it needs.
pub fn place_with_thunks(layout: &mut Layout) -> Result<()> {
    layout.place()?;
    let code = || layout.sections.iter().filter(|section| section.is_code());
    let span = code().next().zip(code().next_back()).map(|(first, last)| (first.addr, last.addr + last.size));
    if layout.link.settings.target.arch != Arch::Arm64 || span.is_none_or(|(start, end)| reaches(start, end)) {
        return Ok(());
    }
    for _ in 0..MAX_ROUNDS {
        let runs: Vec<_> = layout.code_runs().collect();
        let calls = in_order(runs.par_iter().map(|run| calls_that_fall_short(layout, run)))?;
        let count = layout.thunks.all.len();
        calls.into_iter().flatten().for_each(|call| serve(layout, call));
        if layout.thunks.all.len() == count {
            break;
        }
        layout.place()?;
    }
    Ok(())
}

fn calls_that_fall_short(layout: &Layout, run: &Run) -> Result<Vec<Call>> {
    let link = layout.link;
    let section = &link.units[run.unit as usize].object.image.sections[run.section];
    let mut calls = Vec::new();
    let arrives =
        |_: &mut _, Direct { place, referee, .. }| reaches(layout.spot(run.unit, place), layout.address(referee));
    link.for_each_reference(run.unit, run.section, &mut calls, arrives, |calls, reference| {
        if reference.kind.via == Via::Branch && link.reach(reference.referee) != Reach::Absolute {
            let (from, route) = (layout.spot(run.unit, reference.place), link.route(section, reference));
            let callee = Callee { referee: reference.referee, addend: reference.addend };
            let to = layout.destination(callee.referee, route).offset(callee.addend);
            if !reaches(from, to) && layout.thunks.find(from, callee).is_none() {
                calls.push(Call { from, atom: (run.unit, reference.place.atom), callee, route });
            }
        }
        Ok(())
    })?;
    Ok(calls)
}

fn serve(layout: &mut Layout, Call { from, atom: (unit, atom), callee, route }: Call) {
    if layout.thunks.to(callee).any(|thunk| (thunk - from).unsigned_abs() < SHARING_DISTANCE) {
        return;
    }
    let start = layout.atoms[unit as usize][atom as usize];
    let end = start + layout.link.units[unit as usize].atoms[atom as usize].size.into();
    let follows = end - from < SHARING_DISTANCE as i64 || end - from < from - start;
    let addr = if follows { end } else { start };
    if reaches(from, addr) {
        let thunks = &mut layout.thunks;
        thunks.by_callee.entry(callee).or_default().push(thunks.all.len());
        thunks.by_position.entry((unit, atom, follows)).or_default().push(thunks.all.len());
        thunks.all.push(Thunk { callee, route, addr });
    }
}
