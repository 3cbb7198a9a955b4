//! All that is known of the whole program before any change is looked at.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use goblin::mach::constants::{S_NON_LAZY_SYMBOL_POINTERS, VM_PROT_WRITE};
use object::macho::SG_READ_ONLY;

use super::bitmap::Bitmap;
use super::code::{Code, Pos, Side};
use super::edges::{Edges, LIST};
use super::geometry::Geometry;
use super::modules::self_hashed_modules;
use super::scan::{Findings, scan};
use crate::addr::Addr;
use crate::arm64::convention::PROBE_NAME;
use crate::arm64::{Flow, Insn};
use crate::error::Result;
use crate::read::runtime::{Fixups, entry_points, for_each_bound_target, landing_pads};
use crate::read::{Image, RustFunctions, Symbols};

pub struct Program<'a> {
    pub code: &'a Code<'a>,
    pub geometry: &'a dyn Geometry,
    /// Instructions that may be reached with unknown registers.
    pub entries: Bitmap,
    /// Targets of branches within a function.
    pub labels: Bitmap,
    /// The words of the functions whose landing pads could not be found.
    pub unknown_pads: Bitmap,
    /// Words of code that the program reads as data.
    pub accessed: Bitmap,
    pub self_hashed: Vec<Range<Addr>>,
    /// The starts of functions that store an address inside themselves, or that data points into.
    pub have_stored_label: HashSet<Pos>,
    pub rust_functions: RustFunctions<'a>,
    pub imports_probe: bool,
    /// Whether a `nop` may be a DTrace probe.
    pub has_probes: bool,
    /// The landing pads, ascending.
    pub pads: Vec<Pos>,
    crossings: Edges,
    /// Each `br`, ascending.
    indirect_branches: Vec<Pos>,
    /// The target of each `br` or `blr` whose register holds a known address.
    resolved: HashMap<Pos, Pos>,
    read_only_slots: Vec<Range<Addr>>,
    fixups: &'a Fixups<'a>,
}

impl<'a> Program<'a> {
    pub fn new(
        image: &Image<'a>,
        fixups: &'a Fixups<'a>,
        code: &'a Code<'a>,
        geometry: &'a dyn Geometry,
    ) -> Result<Self> {
        let ((labels, mut findings), tables) = rayon::join(|| scan(code), || Tables::read(image, fixups, code));
        let Tables { mut entries, have_stored_label, unknown_pads, pads, self_hashed } = tables?;
        let mut crossings: Vec<_> = findings.iter_mut().map(|part| std::mem::take(&mut part.crossings)).collect();
        crossings.extend(findings.iter().flat_map(|part| part.resolved.chunks(LIST)).map(<[_]>::to_vec));
        crossings.iter().flatten().for_each(|edge| entries.set(edge.target));
        let mut program = Self {
            code,
            geometry,
            entries,
            labels,
            unknown_pads,
            accessed: Bitmap::new(code.end()),
            self_hashed,
            have_stored_label,
            rust_functions: RustFunctions::new(image)?,
            imports_probe: fixups.binds.iter().any(|bind| bind.import.name == PROBE_NAME),
            has_probes: image.has_probes(),
            pads,
            crossings: Edges::new(0..code.end(), crossings),
            indirect_branches: Vec::new(),
            resolved: HashMap::default(),
            read_only_slots: read_only_slots(image),
            fixups,
        };
        findings.into_iter().for_each(|part| program.absorb(part));
        Ok(program)
    }

    fn absorb(&mut self, found: Findings) {
        found.addresses_taken.into_iter().for_each(|target| self.entries.set(target));
        for edge in found.addresses_stored {
            let function = self.code.function(edge.site);
            if function.start < edge.target && edge.target < function.end {
                self.have_stored_label.insert(function.start);
            }
        }
        found.far_labels.into_iter().for_each(|label| self.labels.set(label));
        found.accessed.into_iter().for_each(|words| self.accessed.fill(words, true));
        self.indirect_branches.extend(found.indirect_branches);
        self.resolved.extend(found.resolved.iter().map(|edge| (edge.site, edge.target)));
    }

    /// Whether `pos` is known to be reached other than by falling through to it.
    #[inline]
    pub fn is_join(&self, pos: Pos) -> bool {
        self.labels.get(pos) || self.entries.get(pos)
    }

    /// The instruction that a branch or call is seen to go to.
    pub fn target(&self, site: Pos) -> Option<Pos> {
        match self.code.flow(site) {
            Flow::Jump(distance) | Flow::Branch(distance) | Flow::Call(distance) => self.code.reach(site, distance),
            _ => self.resolved.get(&site).copied(),
        }
    }

    /// The calls into a function, and the branches from other functions.
    pub fn crossings_into(&self, function: Range<Pos>) -> impl Iterator<Item = Pos> {
        let near = self.crossings.near(function.clone());
        near.filter(move |&site| self.target(site).is_some_and(|target| function.contains(&target)))
    }

    pub fn indirect_branches_in(&self, function: &Range<Pos>) -> &[Pos] {
        let before = |pos| self.indirect_branches.partition_point(|&site| site < pos);
        &self.indirect_branches[before(function.start)..before(function.end)]
    }

    /// The address in a constant GOT slot.
    pub fn constant_at(&self, slot: Addr) -> Option<Addr> {
        self.read_only_slots.iter().find(|slots| slots.contains(&slot))?;
        self.fixups.fixed_rebase_at(slot).map(|rebase| Addr(rebase.pointer()))
    }

    /// The name of the import, if `site` is the `br` of a stub.
    pub fn import_at(&self, site: Pos) -> Option<&[u8]> {
        let back = |count| self.code.insn(Side::Before, site.saturating_sub(count));
        let slot = match (back(2), back(1)) {
            (Insn::Adrp { page, .. }, Insn::Access { offset, .. }) => page.offset(offset),
            (_, Insn::Literal { target, .. }) => target,
            _ => return None,
        };
        self.fixups.binds_at(slot).first().map(|bind| bind.import.name)
    }
}

/// What the image's tables say of its code.
struct Tables {
    entries: Bitmap,
    have_stored_label: HashSet<Pos>,
    unknown_pads: Bitmap,
    pads: Vec<Pos>,
    self_hashed: Vec<Range<Addr>>,
}

impl Tables {
    fn read(image: &Image<'_>, fixups: &Fixups<'_>, code: &Code<'_>) -> Result<Self> {
        let mut entries = code.function_starts();
        let mut enter = |addr: Addr| code.pos(addr).into_iter().for_each(|pos| entries.set(pos));
        let symbols = Symbols::parse(image)?;
        symbols.iter().filter_map(|symbol| symbol.addr()).for_each(&mut enter);
        entry_points(image)?.iter().for_each(|entry| enter(entry.addr));
        let mut have_stored_label = HashSet::default();
        let mut point_to = |addr: Addr, may_be_label: bool| {
            enter(addr);
            let label = code.pos(addr).filter(|&pos| may_be_label && code.is_instruction(pos));
            have_stored_label
                .extend(label.and_then(|pos| Some(code.function(pos).start).filter(|&start| start != pos)));
        };
        for_each_bound_target(image, fixups, |addr, addend| point_to(addr.offset(addend), addend != 0))?;
        fixups.rebases.iter().for_each(|rebase| point_to(rebase.target, true));
        let pads = landing_pads(image)?;
        let mut places: Vec<_> = pads.pads.iter().filter_map(|&pad| code.pos(pad)).collect();
        places.sort_unstable();
        places.iter().for_each(|&pad| entries.set(pad));
        let mut unknown_pads = Bitmap::new(code.end());
        pads.unknown.into_iter().for_each(|function| unknown_pads.fill(code.positions(function), true));
        Ok(Self { entries, have_stored_label, unknown_pads, pads: places, self_hashed: self_hashed_modules(&symbols) })
    }
}

/// The sections of non-lazy pointers that are read-only once dyld has finished.
fn read_only_slots(image: &Image<'_>) -> Vec<Range<Addr>> {
    let read_only = |segment: usize| {
        let segment = &image.segments[segment];
        segment.flags & SG_READ_ONLY.0 != 0 || segment.initial_protection & VM_PROT_WRITE == 0
    };
    let slots = image.sections.iter().filter(|s| s.kind() == S_NON_LAZY_SYMBOL_POINTERS && read_only(s.segment));
    slots.map(|section| section.range()).collect()
}
