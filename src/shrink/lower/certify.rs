//! Writes down what became of each byte, for the checker and for `--address-map`.

use rayon::prelude::*;

use crate::addr::Addr;
use crate::certificate::{Certificate, Fate, Row};
use crate::read::Image;
use crate::remap::AddressMap;
use crate::shrink::model::atoms::Atom;
use crate::shrink::model::code::{Marks, within};
use crate::shrink::model::data::Role;
use crate::shrink::model::module::Module;
use crate::shrink::place::layout::Placement;

/// The certificate of a layout. The caller adds the UUIDs and the restored instructions.
pub fn certify(image: &Image, module: &Module, layout: &Placement) -> Certificate {
    let (map, atoms) = (&layout.map, &module.atoms);
    let of_atoms = |(number, chunk): (usize, &[Atom])| {
        let mut rows = Vec::new();
        for (atom, index) in chunk.iter().zip(number * 256..) {
            add_atom(module, atom, map, &mut rows);
            let gap = atom.range.end..atoms.get(index + 1).map_or(map.old_text().end, |next| next.range.start);
            let size = if atom.is_tied_to_next { (gap.end - gap.start) as u64 } else { 0 };
            Row { old: gap.start, size, new: map.start(gap.start), fate: Fate::Kept }.push_to(&mut rows);
        }
        rows
    };
    let mut rows: Vec<_> = atoms.par_chunks(256).enumerate().flat_map_iter(of_atoms).collect();
    for (section, role) in image.sections.iter().zip(&module.data.roles) {
        let mut add =
            |old: Addr, size| rows.extend((size > 0).then(|| Row { old, size, new: map.start(old), fate: Fate::Kept }));
        match role {
            Role::Copied => add(section.addr, section.size),
            Role::Constants(constants) => {
                constants.blocks().for_each(|block| add(block.start, (block.end - block.start) as u64))
            }
            Role::Text | Role::Table => {}
        }
    }
    Certificate { rows, bodies: layout.bodies..layout.bodies + module.outlined.size(), ..Certificate::default() }
}

fn add_atom(module: &Module, atom: &Atom, map: &AddressMap, rows: &mut Vec<Row>) {
    let Atom { range, survivor, .. } = atom;
    if let Some(survivor) = survivor.map(|index| module.atoms[index].range.start) {
        return rows.push(Row {
            old: range.start,
            size: atom.len(),
            new: map.address(range.start),
            fate: Fate::Folded { survivor },
        });
    }
    let (mut done, mut sequences) = (range.start, within(&module.sequences, range, |sequence| sequence.start));
    let mut add = |old: Addr, end: Addr, place: Addr, fate| {
        Row { old, size: (end - old) as u64, new: map.start(place), fate }.push_to(rows);
    };
    for at in module.code.marked(range, Marks::resized) {
        sequences = &sequences[sequences.iter().take_while(|sequence| sequence.end <= at).count()..];
        let site = sequences.first().filter(|sequence| sequence.start <= at).map(|sequence| sequence.start);
        let fate = match module.code.op(at).size() {
            _ if module.code.is_outlined(at) => Fate::Outlined,
            0 => Fate::Deleted,
            _ => Fate::Kept,
        };
        if done < at {
            add(done, at, done, Fate::Kept);
        }
        add(at, at + 4, site.unwrap_or(at), fate);
        done = at + 4;
    }
    if done < range.end {
        add(done, range.end, done, Fate::Kept);
    }
}
