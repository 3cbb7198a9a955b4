//! Adds thunks until every arm64 call reaches its target.
//!
//! A call that falls short uses a nearby thunk to the same target, or else gets a new one beside
//! its own atom. That moves other code, which may put more calls out of reach, so layout and this
//! search alternate until every call arrives. Thunks are only ever added, so the process ends.

use rayon::prelude::*;

use super::layout::{MachOLayout, Run};
use super::link::Reach;
use super::reference::{Direct, Route};
use super::thunks::{Callee, Thunk, reaches};
use crate::addr::Addr;
use crate::error::{Result, in_order};
use crate::reloc::Via;
use crate::resolve::Arch;

/// How near a thunk must be for a new call to share it. The rest of the reach is left for growth.
const SHARING_DISTANCE: u64 = 96 << 20;

/// Calls that still fall short after this many layouts are reported as out of range.
const MAX_ROUNDS: usize = 16;

struct Call {
    from: Addr,
    atom: (u32, u32),
    callee: Callee,
    route: Route,
}

/// Assigns every address, adding whatever thunks are needed.
pub fn place_with_thunks(layout: &mut MachOLayout) -> Result<()> {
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

fn calls_that_fall_short(layout: &MachOLayout, run: &Run) -> Result<Vec<Call>> {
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

/// Adds a thunk beside the atom of a call that falls short, unless one to the same callee is near enough to share.
fn serve(layout: &mut MachOLayout, Call { from, atom: (unit, atom), callee, route }: Call) {
    if layout.thunks.to(callee).any(|thunk| (thunk - from).unsigned_abs() < SHARING_DISTANCE) {
        return;
    }
    let start = layout.atoms[unit as usize][atom as usize];
    let end = start + layout.link.units[unit as usize].atoms[atom as usize].size.into();
    let follows = end - from < SHARING_DISTANCE as i64 || end - from < from - start;
    let addr = if follows { end } else { start };
    if reaches(from, addr) {
        layout.thunks.add(unit, atom, follows, Thunk { callee, route, addr });
    }
}
