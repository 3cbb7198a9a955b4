//! The tables that describe the image's code: unwinding, function starts and data in code.

use super::layout::{MachOLayout, Run};
use super::unit::{Fate, Spot, Unit, is_temporary};
use crate::addr::Addr;
use crate::emit::{self, FunctionUnwind};
use crate::error::{Context, Result};
use crate::read::link_inputs::Referent;
use crate::read::runtime::encoding::FDE_OFFSET_MASK;
use crate::read::{self, DataInCode};

pub fn unwind_info(layout: &MachOLayout) -> Result<Vec<u8>> {
    let count = layout.link.units.iter().map(|unit| unit.frames.all.len()).sum();
    let (mut functions, mut end) = (Vec::with_capacity(count), layout.link.settings.base);
    let eh_frame = layout.sections.iter().find(|section| section.name == b"__eh_frame").map_or(Addr(0), |s| s.addr);
    for run in layout.code_runs() {
        unwind_entries(layout, run, eh_frame, &mut functions)?;
        end = run.range.end;
    }
    emit::unwind_info(&functions, end, layout.link.settings.base, layout.link.settings.target.arch.cpu().kind)
}

/// Adds the unwind entries of one run. An entry lasts until the next one, so code that cannot be unwound
/// needs an entry too.
fn unwind_entries(layout: &MachOLayout, run: &Run, eh_frame: Addr, entries: &mut Vec<FunctionUnwind>) -> Result<()> {
    let (unit, addrs) = (&layout.link.units[run.unit as usize], &layout.atoms[run.unit as usize]);
    let unknown = |start| FunctionUnwind { start, encoding: 0, personality: None, lsda: None };
    let atoms = unit.input_sections[run.section].atoms.clone();
    let first = unit.frames.all.partition_point(|frame| (frame.function.atom as usize) < atoms.start);
    let mut frames = unit.frames.all[first..].iter().peekable();
    for atom in atoms.filter(|&atom| unit.atoms[atom].fate == Fate::Kept) {
        let mut described = addrs[atom];
        let end = described + unit.atoms[atom].size.into();
        while let Some(frame) = frames.next_if(|frame| frame.function.atom as usize == atom) {
            let start = layout.spot(run.unit, frame.function);
            entries.extend((described < start).then(|| unknown(described)));
            let lsda = frame.lsda.map(|spot| layout.spot(run.unit, spot));
            let mut entry = FunctionUnwind { start, encoding: frame.encoding, personality: None, lsda };
            if let Some(fde) = frame.fde {
                let offset = addrs[unit.frames.fdes[fde as usize].atom as usize] - eh_frame;
                // If the FDE's offset does not fit, zero makes the unwinder search for it.
                entry.encoding |= if offset <= FDE_OFFSET_MASK.into() { offset as u32 } else { 0 };
            } else if let Some(symbol) = frame.personality {
                entry.personality =
                    Some(layout.got_slot(layout.link.referee(run.unit, Referent::Symbol(symbol), 0)?.referee));
            }
            entries.push(entry);
            described = start + frame.length.into();
        }
        // If each function is an atom, whatever follows the function in its atom is only padding.
        if described < end && (described == addrs[atom] || !unit.object.has_subsections()) {
            entries.push(unknown(described));
        }
    }
    Ok(())
}

pub fn function_starts(layout: &MachOLayout) -> Vec<u8> {
    let mut starts: Vec<_> = layout.thunks.all.iter().map(|thunk| thunk.addr).collect();
    for run in layout.code_runs() {
        let (unit, addrs) = (&layout.link.units[run.unit as usize], &layout.atoms[run.unit as usize]);
        let is_code = |&atom: &usize| unit.atoms[atom].fate == Fate::Kept && unit.atoms[atom].size > 0;
        starts.extend(unit.input_sections[run.section].atoms.clone().filter(is_code).map(|atom| addrs[atom]));
        let labels = unit
            .inner_labels
            .iter()
            .filter(|(_, spot)| usize::from(unit.atoms[spot.atom as usize].section) == run.section);
        let functions = labels.filter(|(symbol, _)| !is_temporary(unit.object.symbols.name(&unit.symbol(*symbol))));
        starts.extend(functions.filter_map(|&(_, spot)| kept_address(layout, run.unit, unit, spot)));
    }
    starts.sort_unstable();
    emit::function_starts(starts, layout.link.settings.base)
}

pub fn data_in_code(layout: &MachOLayout) -> Result<Vec<u8>> {
    let mut entries = Vec::new();
    for (index, unit) in (0..).zip(&layout.link.units) {
        for DataInCode { range, kind } in read::data_in_code(&unit.object.image).context(|| unit.origin)? {
            if let Some(start) =
                unit.spot_at(range.start, &mut 0).and_then(|spot| kept_address(layout, index, unit, spot))
            {
                entries.push(DataInCode { range: start..start.offset(range.end - range.start), kind });
            }
        }
    }
    entries.sort_unstable_by_key(|entry| entry.range.start);
    emit::data_in_code(&entries, layout.link.settings.base)
}

fn kept_address(layout: &MachOLayout, index: u32, unit: &Unit, spot: Spot) -> Option<Addr> {
    let atom = &unit.atoms[spot.atom as usize];
    (atom.fate == Fate::Kept && spot.offset < atom.size).then(|| layout.spot(index, spot))
}
