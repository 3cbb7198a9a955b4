//! Applies the objects' linker optimisation hints, through the same planner and verifier as
//! `macho-opt optimize --hints-only`.

use rayon::prelude::*;

use super::inputs::in_order;
use super::layout::Layout;
use super::reference::Reference;
use super::unit::Fate;
use crate::addr::Addr;
use crate::apply::apply;
use crate::error::{Context, Result};
use crate::optimize::{self, Scope};
use crate::plan::Edit;
use crate::preserve::{DataTarget, Preserved};
use crate::read::link_inputs::Hint;
use crate::read::runtime::Fixups;
use crate::read::{Code, fat};
use crate::verify;

/// `bytes` is the finished image, not yet signed.
pub fn apply_all(layout: &Layout, bytes: &mut [u8]) -> Result<()> {
    let units = layout.link.units.par_iter().enumerate();
    let mut hints = in_order(units.map(|(index, unit)| placed(layout, index).context(|| unit.origin)))?.concat();
    if hints.is_empty() {
        return Ok(());
    }
    // Quick, as each unit's are sorted, and units mostly lie in order.
    hints.sort_by_key(|hint| hint.places[0]);
    // The image is right as it stands, so code that cannot be analysed or verified is simply left so.
    for edit in verified_edits(bytes, &hints, &differences(layout)).unwrap_or_default() {
        bytes[layout.offset_of(edit.addr)..][..4].copy_from_slice(&edit.after.to_le_bytes());
    }
    Ok(())
}

/// A difference, such as a jump table's entry, is a way into code that the image does not show.
fn differences(layout: &Layout) -> Preserved {
    let target = |&(unit, reference): &(u32, Reference)| DataTarget {
        place: layout.spot(unit, reference.place),
        size: reference.relocation.size,
        referent: layout.address(reference.referee),
        addend: reference.addend,
        subtrahend: reference.subtrahend.map(|subtrahend| layout.address(subtrahend)),
    };
    let mut preserved = Preserved::default();
    preserved.data_targets.extend(layout.needs.differences.iter().map(target));
    preserved.data_targets.sort_unstable_by_key(|target| target.place);
    preserved
}

fn verified_edits(bytes: &[u8], hints: &[Hint], preserved: &Preserved) -> Result<Vec<Edit>> {
    let Ok(image) = optimize::open(fat::slices(bytes)?[0])? else { return Ok(Vec::new()) };
    let (code, fixups) = rayon::join(|| Code::new(&image), || Fixups::parse(&image));
    let (code, fixups) = (code?, fixups?);
    let plan = optimize::plan(
        &image,
        &code,
        &fixups,
        Scope { hints, preserved: Some(preserved), hints_only: true, ..Scope::default() },
    )?;
    verify::require(&image, &fixups, &apply(&image, &code, &plan.edits), false)?;
    Ok(plan.edits)
}

/// A unit's hints in the image's addresses, ascending. Each lies in one atom that was kept.
fn placed(layout: &Layout, index: usize) -> Result<Vec<Hint>> {
    let unit = &layout.link.units[index];
    let (mut hints, mut near) = (Vec::new(), 0);
    for hint in unit.object.hints()? {
        let hint = hint?;
        let Some(spot) = unit.spot_at(hint.places[0], &mut near) else { continue };
        let (atom, start) = (&unit.atoms[spot.atom as usize], layout.atoms[index][spot.atom as usize]);
        let places = hint.places.map(|place| start.offset(place - hint.places[0]) + spot.offset.into());
        let is_inside = |place: &Addr| (start..start + atom.size.into()).contains(place);
        if atom.fate == Fate::Kept && unit.section_of(spot.atom).is_code() && places.iter().all(is_inside) {
            hints.push(Hint { places, ..hint });
        }
    }
    hints.sort_unstable_by_key(|hint| hint.places[0]);
    Ok(hints)
}
