//! Applies the objects' linker optimisation hints, through the same planner and verifier as
//! `macho-opt optimize --hints-only`.

use rayon::prelude::*;

use super::layout::MachOLayout;
use super::reference::Reference;
use super::unit::{Fate, Spot};
use crate::addr::Addr;
use crate::error::{Context, ErrorKind, Result, error, in_order};
use crate::optimize::{self, Analysis, Options, Reason};
use crate::plan::{Plan, Verdict};
use crate::preserve::{DataTarget, Preserved};
use crate::read::fat;
use crate::read::link_inputs::Hint;

/// The reasons that get a note, because they leave whole functions or all the code unchanged.
const NOTED: [(Reason, &str); 6] = [
    (Reason::Unconfirmed, "the verifier doubts their functions"),
    (Reason::SelfHashing, "the program may check a hash of their code"),
    (Reason::Writable, "their code is in a writable segment"),
    (Reason::Data, "their code is marked or read as data"),
    (Reason::MayBeData, "their functions may be data"),
    (Reason::UnknownHandlers, "their functions' exception tables are not understood"),
];

/// What became of the hints.
#[derive(Default)]
pub struct Applied {
    /// Instructions that are now `nop`.
    pub removed: usize,
    /// Why whole functions, or all the code, were left unchanged.
    pub notes: Vec<String>,
}

/// Applies the hints to `bytes`, which is the finished image before it is signed.
pub fn apply_all(preserved: Preserved, bytes: &mut [u8]) -> Result<Applied> {
    if preserved.hints.is_empty() {
        return Ok(Applied::default());
    }
    // The image is right as it stands, so code that cannot be analysed is no reason to fail the link.
    let (plan, patches) = match verified_plan(bytes, preserved) {
        Err(error) if error.kind() != ErrorKind::Verification => {
            return Ok(Applied { removed: 0, notes: vec![format!("no hint was applied: {error}")] });
        }
        verified => verified?,
    };
    for (offset, word) in patches {
        bytes[offset..][..4].copy_from_slice(&word.to_le_bytes());
    }
    let note = |(reason, cause): (Reason, &str)| {
        let count = plan.outcomes().filter(|outcome| outcome.verdict == Verdict::Left(reason)).count();
        (count > 0).then(|| format!("hinted sequences left because {cause}: {count}"))
    };
    Ok(Applied {
        removed: plan.outcomes().map(|outcome| usize::from(outcome.removed)).sum(),
        notes: NOTED.into_iter().filter_map(note).collect(),
    })
}

/// The plan, and the file offset and new word of each of its edits.
fn verified_plan(bytes: &[u8], preserved: Preserved) -> Result<(Plan, Vec<(usize, u32)>)> {
    let image = optimize::open(fat::slices(bytes)?[0])?.map_err(|skip| error!(Refused, "{skip}"))?;
    let options = Options { hints_only: true, ..Options::default() };
    let mut analysis = Analysis::with(&image, &options, |_| Ok(Some(preserved)))?;
    analysis.rewrite(&image, false)?;
    let patches =
        analysis.plan.edits.iter().filter_map(|edit| Some((image.offset_of(edit.addr)?, edit.after))).collect();
    Ok((analysis.plan, patches))
}

/// Collects what the optimiser needs from the link: the hints, and the differences of addresses. A
/// difference, such as a jump table's entry, is a way into code that the image alone does not show.
pub fn preserved(layout: &MachOLayout) -> Result<Preserved> {
    let target = |&(unit, reference): &(u32, Reference)| DataTarget {
        place: layout.spot(unit, reference.place),
        size: reference.relocation.size,
        referent: layout.address(reference.referee),
        addend: reference.addend,
        subtrahend: reference.subtrahend.map(|subtrahend| layout.address(subtrahend)),
    };
    let mut preserved = Preserved::default();
    let units = layout.link.units.par_iter().enumerate();
    preserved.hints = in_order(units.map(|(index, unit)| placed(layout, index).context(|| unit.origin)))?.concat();
    // This sort is quick, because each unit's hints are sorted and units mostly lie in order.
    preserved.hints.sort_by_key(Hint::first);
    preserved.data_targets.extend(layout.needs.differences.iter().map(target));
    preserved.data_targets.sort_unstable_by_key(|target| target.place);
    Ok(preserved)
}

/// A unit's hints in the image's addresses, ascending. Each lies in one atom that was kept.
fn placed(layout: &MachOLayout, index: usize) -> Result<Vec<Hint>> {
    let unit = &layout.link.units[index];
    // Hints come function by function, so each is usually in the same atom as the one before.
    let (mut hints, mut near, mut bounds, mut slide) = (Vec::new(), 0, Addr(0)..Addr(0), None);
    for hint in unit.object.hints()? {
        let hint = hint?;
        if !bounds.contains(&hint.first()) {
            let Some(Spot { atom: number, .. }) = unit.spot_at(hint.first(), &mut near) else { continue };
            let (atom, section) = (&unit.atoms[number as usize], unit.section_of(number));
            let start = section.addr + atom.offset.into();
            bounds = start..start + atom.size.into();
            slide =
                (atom.fate == Fate::Kept && section.is_code()).then(|| layout.atoms[index][number as usize] - start);
        }
        hints.extend(slide.filter(|_| hint.is_inside(&bounds)).map(|slide| hint.moved(slide)));
    }
    hints.sort_by_key(Hint::first);
    Ok(hints)
}
