//! Decides which atoms the image keeps.
//!
//! With `--dead-strip`, the image keeps what the entry point, the exports and the initialisers reach.
//! Without it, the image keeps everything except the weak definitions that lost to another. Even one of
//! those stays if its own object refers to it by a local name. Equal literals are merged either way.

use foldhash::HashMap;
use goblin::mach::constants::{
    S_ATTR_LIVE_SUPPORT, S_ATTR_NO_DEAD_STRIP, S_INTERPOSING, S_MOD_INIT_FUNC_POINTERS, S_MOD_TERM_FUNC_POINTERS,
};
use object::macho::{N_NO_DEAD_STRIP, REFERENCED_DYNAMICALLY};
use rayon::prelude::*;

use super::globals::Definition;
use super::link::{MachOLink, Referee};
use super::reference::Direct;
use super::settings::Product;
use super::unit::{Fate, Role, Spot, Unit};
use crate::error::{Result, in_order};
use crate::read::link_inputs::Referent;

/// A unit's index and one of its atoms.
pub type AtomId = (u32, u32);

/// What a unit's atoms refer to, ascending by atom.
type Edges = Vec<(u32, Referee)>;

pub fn drop_unneeded(link: &mut MachOLink) -> Result<()> {
    let strips = link.settings.dead_strip;
    if strips || !link.globals.losers.is_empty() {
        let mut marks = Marks::new(link)?;
        if strips {
            marks.mark_roots()
        } else {
            marks.mark_all_but_losers()
        }
        let Marks { atoms, globals, .. } = marks;
        for (unit, marks) in link.units.iter_mut().zip(atoms) {
            unit.atoms.iter_mut().zip(marks).filter(|(_, kept)| !kept).for_each(|(atom, _)| atom.fate = Fate::Dropped);
        }
        link.globals.all.iter_mut().zip(globals).for_each(|(global, used)| global.is_used = used || !strips);
    }
    link.units.par_iter_mut().for_each(keep_frames_of_kept_functions);
    Ok(())
}

struct Marks<'l, 'a> {
    link: &'l MachOLink<'a>,
    edges: Vec<Edges>,
    atoms: Vec<Vec<bool>>,
    globals: Vec<bool>,
    pending: Vec<AtomId>,
}

impl<'l, 'a> Marks<'l, 'a> {
    fn new(link: &'l MachOLink<'a>) -> Result<Self> {
        let mut matters = vec![link.settings.dead_strip; link.units.len()];
        link.globals.losers.iter().for_each(|&(unit, _)| matters[unit as usize] = true);
        let edges =
            matters.par_iter().enumerate().map(|(unit, &m)| if m { edges(link, unit as u32) } else { Ok(Vec::new()) });
        Ok(Self {
            link,
            edges: in_order(edges)?,
            atoms: link.units.iter().map(|unit| vec![false; unit.atoms.len()]).collect(),
            globals: vec![false; link.globals.all.len()],
            pending: Vec::new(),
        })
    }

    fn mark(&mut self, referee: Referee) {
        if let Referee::Global(id) = referee {
            self.globals[id as usize] = true;
        }
        if let Some((unit, Spot { atom, .. })) = self.link.home(referee) {
            self.mark_atom((unit, atom));
        }
    }

    fn mark_atom(&mut self, (unit, atom): AtomId) {
        if !std::mem::replace(&mut self.atoms[unit as usize][atom as usize], true) {
            self.pending.push((unit, atom));
        }
    }

    fn is_marked(&self, referee: Referee) -> bool {
        self.link.home(referee).is_some_and(|(unit, spot)| self.atoms[unit as usize][spot.atom as usize])
    }

    fn follow_edges(&mut self) {
        while let Some((unit, atom)) = self.pending.pop() {
            let mut next = self.edges[unit as usize].partition_point(|edge| edge.0 < atom);
            while let Some(&(_, referee)) = self.edges[unit as usize].get(next).filter(|edge| edge.0 == atom) {
                self.mark(referee);
                next += 1;
            }
        }
    }

    fn mark_all_but_losers(&mut self) {
        let link = self.link;
        self.atoms.iter_mut().for_each(|marks| marks.fill(true));
        for &(unit, atom) in &link.globals.losers {
            self.atoms[unit as usize][atom as usize] = !link.units[unit as usize].object.has_subsections();
        }
        for (unit, marks) in (0..).zip(&self.atoms).filter(|&(unit, _)| !self.edges[unit as usize].is_empty()) {
            self.pending.extend((0..).zip(marks).filter(|(_, kept)| **kept).map(|(atom, _)| (unit, atom)));
        }
        // The atom of a definition that lost may also hold a definition that won.
        (0..link.globals.all.len() as u32).for_each(|id| self.mark(Referee::Global(id)));
        self.follow_edges();
    }

    fn mark_roots(&mut self) {
        let link = self.link;
        let is_dylib = matches!(link.settings.product, Product::Dylib { .. });
        for (id, global) in (0..).zip(&link.globals.all) {
            let is_boundary = matches!(global.definition, Definition::Boundary(_));
            let is_wanted = global.overrides || global.is_exported() && (is_dylib || is_boundary);
            if is_wanted || [link.entry, link.stub_binder].contains(&Some(id)) {
                self.mark(Referee::Global(id));
            }
        }
        for (index, unit) in (0..).zip(&link.units) {
            for (section, input) in unit.object.image.sections.iter().zip(&unit.input_sections) {
                let runs_itself =
                    matches!(section.kind(), S_MOD_INIT_FUNC_POINTERS | S_MOD_TERM_FUNC_POINTERS | S_INTERPOSING);
                if input.role != Role::EhFrame && (runs_itself || section.header.flags & S_ATTR_NO_DEAD_STRIP != 0) {
                    input.atoms.clone().for_each(|atom| self.mark_atom((index, atom as u32)));
                }
            }
            let pins = N_NO_DEAD_STRIP.0 | REFERENCED_DYNAMICALLY.0;
            let pinned =
                (0..).zip(unit.object.symbols.iter()).filter(|(_, s)| s.addr().is_some() && s.desc & pins != 0);
            for resolved in pinned.filter_map(|(symbol, _)| link.referee(index, Referent::Symbol(symbol), 0).ok()) {
                self.mark(resolved.referee);
            }
        }
        self.mark_supporters();
    }

    /// Marks each atom in a `live_support` section that refers to a marked atom, and all that it reaches.
    fn mark_supporters(&mut self) {
        let mut support = Vec::new();
        for (index, (unit, edges)) in (0..).zip(self.link.units.iter().zip(&self.edges)) {
            let supports = |atom| unit.section_of(atom).header.flags & S_ATTR_LIVE_SUPPORT != 0;
            support
                .extend(edges.iter().filter(|edge| supports(edge.0)).map(|&(atom, referee)| ((index, atom), referee)));
        }
        loop {
            self.follow_edges();
            let woken: Vec<_> = support.extract_if(.., |&mut (_, referee)| self.is_marked(referee)).collect();
            if woken.is_empty() {
                return;
            }
            woken.into_iter().for_each(|(atom, _)| self.mark_atom(atom));
        }
    }
}

fn edges(link: &MachOLink, index: u32) -> Result<Edges> {
    let unit = &link.units[index as usize];
    let mut edges = Vec::new();
    for section in (0..unit.input_sections.len()).filter(|&section| unit.input_sections[section].role != Role::EhFrame)
    {
        let first = edges.len();
        let direct = |edges: &mut Edges, Direct { place, referee, .. }| {
            edges.push((place.atom, referee));
            true
        };
        link.for_each_reference(index, section, &mut edges, direct, |edges, reference| {
            edges.push((reference.place.atom, reference.referee));
            edges.extend(reference.subtrahend.map(|subtrahend| (reference.place.atom, subtrahend)));
            Ok(())
        })?;
        edges[first..].reverse();
    }
    for frame in &unit.frames.all {
        let personality =
            frame.personality.map(|symbol| link.referee(index, Referent::Symbol(symbol), 0)).transpose()?;
        let lsda = frame.lsda.map(|spot| Referee::Local { unit: index, spot });
        edges
            .extend(personality.map(|found| found.referee).into_iter().chain(lsda).map(|to| (frame.function.atom, to)));
    }
    edges.sort_by_key(|edge| edge.0);
    Ok(edges)
}

fn keep_frames_of_kept_functions(unit: &mut Unit) {
    let Unit { input_sections, atoms, frames, .. } = unit;
    frames.all.retain(|frame| atoms[frame.function.atom as usize].fate == Fate::Kept);
    for input in input_sections.iter().filter(|input| input.role == Role::EhFrame) {
        atoms[input.atoms.clone()].iter_mut().for_each(|atom| atom.fate = Fate::Dropped);
    }
    for fde in frames.all.iter().filter_map(|frame| Some(&frames.fdes[frame.fde? as usize])) {
        atoms[fde.atom as usize].fate = Fate::Kept;
        atoms[fde.cie_atom as usize].fate = Fate::Kept;
    }
}

/// Pairs each repeated literal with the first literal that equals it.
pub fn equal_literals(units: &[Unit]) -> Vec<(AtomId, AtomId)> {
    let mut by_section = HashMap::<_, HashMap<_, AtomId>>::default();
    let mut equal = Vec::new();
    for (index, unit) in (0..).zip(units) {
        for (section, input) in unit.object.image.sections.iter().zip(&unit.input_sections) {
            if input.role != Role::Literals {
                continue;
            }
            let seen = by_section.entry((section.segment_name, section.name)).or_default();
            for atom in input.atoms.clone().filter(|&atom| unit.atoms[atom].fate == Fate::Kept) {
                let (id, literal) = ((index, atom as u32), &unit.atoms[atom]);
                let first = *seen.entry((unit.bytes_of(literal), literal.natural_align(section))).or_insert(id);
                equal.extend((first != id).then_some((id, first)));
            }
        }
    }
    equal
}

pub fn mark_merged(units: &mut [Unit], equal: &[(AtomId, AtomId)]) {
    equal.iter().for_each(|&((unit, atom), _)| units[unit as usize].atoms[atom as usize].fate = Fate::Merged);
}
