//! Copies one input section's atoms to their places, and fills in their relocations.

use super::layout::{MachOLayout, Run};
use super::reference::{Description, Direct, Reference, Route};
use super::sections::Synthetic;
use super::thunks::{self, Callee};
use super::unit::{Fate, Role};
use crate::error::{Result, error};
use crate::reloc::{Kind, Operands, Origin, Via, macho_arm64, macho_x86_64};
use crate::resolve::Arch;

/// How a reference was resolved.
#[derive(Clone, Copy)]
pub struct Resolution {
    pub route: Route,
    /// The kind of relocation that was applied, after any relaxation.
    pub kind: &'static Kind,
    pub operands: Operands,
    pub has_thunk: bool,
}

/// A callback that is told how each relocation was resolved.
pub type Observer<'o> = &'o mut dyn FnMut(&Reference, &Resolution);

/// Writes the relocated contents of `run` into `bytes`.
pub fn write_run(layout: &MachOLayout, run: &Run, bytes: &mut [u8], mut observer: Option<Observer>) -> Result<()> {
    let link = layout.link;
    let (unit, addrs) = (&link.units[run.unit as usize], &layout.atoms[run.unit as usize]);
    let (section, input) = (&unit.object.image.sections[run.section], &unit.input_sections[run.section]);
    for atom in input.atoms.clone().filter(|&atom| unit.atoms[atom].fate == Fate::Kept) {
        let content = unit.bytes_of(&unit.atoms[atom]);
        bytes[(addrs[atom] - run.range.start) as usize..][..content.len()].copy_from_slice(content);
    }
    if input.role == Role::EhFrame {
        write_fde_pointers(layout, run, bytes)?;
    }
    let extent = |atom: u32| {
        let start = (addrs[atom as usize] - run.range.start) as usize;
        start..start + unit.atoms[atom as usize].size as usize
    };
    let is_observed = observer.is_some();
    let direct = |bytes: &mut [u8], Direct { r_type, place, referee }| {
        let operands = Operands {
            s: layout.address(referee),
            p: addrs[place.atom as usize] + place.offset.into(),
            ..Operands::default()
        };
        let instruction = bytes[extent(place.atom)][place.offset as usize..].first_chunk_mut().filter(|_| !is_observed);
        instruction.is_some_and(|instruction| macho_arm64::apply_common(r_type, instruction, &operands).is_some())
    };
    link.for_each_reference(run.unit, run.section, bytes, direct, |bytes, reference| {
        let (own, offset) = (&mut bytes[extent(reference.place.atom)], reference.place.offset as usize);
        let mut resolution = resolve(layout, run.unit, reference, link.route(section, reference));
        if resolution.kind.formula.origin == Origin::OwnPage {
            resolution.kind = link.exact_kind(&reference.relocation, &own[offset..]).unwrap_or(resolution.kind);
        }
        let mut apply = || {
            if resolution.route == Route::Relaxed {
                resolution.kind = resolution.kind.relax(own, offset)?;
            }
            resolution.kind.apply(own, offset, &resolution.operands)
        };
        if let Err(misfit) = apply() {
            let Description { place, name } = link.describe(run.unit, reference);
            return Err(resolution.kind.error(place, name, misfit));
        }
        observer.iter_mut().for_each(|observe| observe(reference, &resolution));
        Ok(())
    })
}

#[inline(always)]
fn resolve(layout: &MachOLayout, unit: u32, reference: &Reference, route: Route) -> Resolution {
    let &Reference { mut kind, referee, addend, .. } = reference;
    let (s, p) = (layout.destination(referee, route), layout.spot(unit, reference.place));
    let mut operands = Operands { s, a: addend, p, ..Operands::default() };
    let mut has_thunk = false;
    match route {
        Route::Got => operands.g = layout.got_slot(referee),
        Route::ThreadPointer => {
            operands.g =
                layout.synthetic(Synthetic::ThreadPointers) + 8 * layout.needs.thread_pointers.index_of(referee);
        }
        Route::ThreadOffset => {
            operands.origin = layout.thread_data;
            kind = match layout.link.settings.target.arch {
                Arch::Arm64 => &macho_arm64::THREAD_OFFSET,
                Arch::X86_64 => &macho_x86_64::THREAD_OFFSET,
            };
        }
        _ => {
            if let Some(subtrahend) = reference.subtrahend {
                operands.origin = layout.address(subtrahend);
            } else if kind.via == Via::Branch
                && !thunks::reaches(p, s.offset(addend))
                && let Some(thunk) = layout.thunks.find(p, Callee { referee, addend })
            {
                (operands.s, operands.a, has_thunk) = (thunk, 0, true);
            }
        }
    }
    Resolution { route, kind, operands, has_thunk }
}

fn write_fde_pointers(layout: &MachOLayout, run: &Run, bytes: &mut [u8]) -> Result<()> {
    let (unit, addrs) = (&layout.link.units[run.unit as usize], &layout.atoms[run.unit as usize]);
    let is_here = |atom: u32| unit.input_sections[run.section].atoms.contains(&(atom as usize));
    for fde in
        unit.frames.fdes.iter().filter(|fde| is_here(fde.atom) && unit.atoms[fde.atom as usize].fate == Fate::Kept)
    {
        let (start, atom) = (addrs[fde.atom as usize], &unit.atoms[fde.atom as usize]);
        let own = &mut bytes[(start - run.range.start) as usize..][..atom.size as usize];
        // An FDE's CIE pointer holds the distance from that field back to the CIE.
        let cie = (4, 4, (start + 4) - addrs[fde.cie_atom as usize]);
        let pointers = [fde.function].into_iter().chain(fde.lsda).map(|pointer| {
            (pointer.offset, pointer.size, layout.spot(run.unit, pointer.target) - (start + pointer.offset.into()))
        });
        for (offset, size, value) in pointers.chain([cie]) {
            let field = if size == 8 { &macho_arm64::SUBTRACTOR64.field } else { &macho_arm64::SUBTRACTOR32.field };
            let failure = |misfit| error!(Refused, "{}: {misfit}", unit.describe(run.section, atom.offset + offset));
            field.write(own, offset as usize, value).map_err(failure)?;
        }
    }
    Ok(())
}
