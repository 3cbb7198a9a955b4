//! Turns each relocation into an [`Entry`] of the listing that `resolve` prints when it writes no image.

use super::layout::MachOLayout;
use super::link::Reach;
use super::reference::Route;
use super::relocate;
use crate::error::Result;
use crate::read::link_inputs::Referent;
use crate::resolve::Entry;

/// Passes the relocations of one run to `visit`, ascending by place.
pub fn entries(layout: &MachOLayout, index: usize, visit: &mut dyn FnMut(&Entry)) -> Result<()> {
    let run = &layout.runs[index];
    let unit = &layout.link.units[run.unit as usize];
    let section = &unit.object.image.sections[run.section];
    if section.header.nreloc == 0 {
        return Ok(());
    }
    let mut bytes = vec![0; (run.range.end - run.range.start) as usize];
    let mut resolved = Vec::new();
    relocate::write_run(
        layout,
        run,
        &mut bytes,
        Some(&mut |reference, resolution| resolved.push((*reference, *resolution))),
    )?;
    resolved.sort_by_key(|(reference, _)| reference.relocation.offset);
    let (file, section_name) = (unit.origin.to_string(), section.full_name());
    let section_names: Vec<_> = unit.object.image.sections.iter().map(|section| section.full_name()).collect();
    let name = |referent| match referent {
        Referent::Symbol(index) => unit.object.symbols.name(&unit.symbol(index)),
        Referent::Section(index) => section_names[index as usize].as_bytes(),
    };
    for (reference, resolution) in resolved {
        let (relocation, mut operands) = (reference.relocation, resolution.operands);
        if !resolution.has_thunk {
            // Show a section-relative target from the start of its section, not of its atom.
            operands.s = operands.s.offset(operands.a.wrapping_sub(relocation.addend));
            operands.a = relocation.addend;
        }
        let through = match resolution.route {
            _ if resolution.has_thunk => Some("thunk"),
            _ if layout.link.reach(reference.referee) == Reach::Undefined => Some("undefined"),
            Route::Stub => Some("stub"),
            Route::Relaxed => Some("relaxed load"),
            Route::Pointer if layout.link.reach(reference.referee) == Reach::Import => Some("binding"),
            _ => None,
        };
        let size = resolution.kind.field.size;
        visit(&Entry {
            file: &file,
            section: section_name.as_bytes(),
            offset: relocation.offset.into(),
            kind: resolution.kind,
            referent: name(relocation.referent),
            minus: relocation.subtrahend.map(name),
            through,
            operands,
            before: &section.data[relocation.offset as usize..][..size],
            after: &bytes[(operands.p - run.range.start) as usize..][..size],
        });
    }
    Ok(())
}
