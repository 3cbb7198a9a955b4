//! Gives everything its new address, and then chooses the shortest form that reaches for each reference.
//!
//! ```text
//! adrp x0, s@PAGE                  adrp x0, s@PAGE
//! add  x0, x0, s@PAGEOFF           ldr  x0, [x0, s@PAGEOFF]
//!   <->  adr x0, s                   <->  ldr x0, s
//! ```

use std::ops::Range;

use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::{Insn, Reg, is_adrp};
use crate::error::Result;
use crate::read::Image;
use crate::reloc::arm64::ADR21;
use crate::remap::{AddressMap, ExceptionTables, MapBuilder, NewFunction, Unwind};
use crate::shrink::model::REACH_MARGIN;
use crate::shrink::model::atoms::Atom;
use crate::shrink::model::code::Marks;
use crate::shrink::model::data::{Mobility, Role};
use crate::shrink::model::module::Module;
use crate::shrink::model::op::Op;
use crate::shrink::model::order::Order;
use crate::shrink::place::sections::{Rules, Sections, congruent};

/// Each round of joining brings fewer new pairs into reach.
const JOIN_ROUNDS: usize = 2;

/// The new address of everything, and the unwind tables for those addresses.
pub struct Placement {
    pub map: AddressMap,
    pub sections: Sections,
    /// Where the outlined bodies start.
    pub bodies: Addr,
    /// The unwind tables that are written anew, each with its index among the sections.
    pub tables: Vec<(usize, Vec<u8>)>,
}

/// The layout of `__text` alone. Offsets count from its start, which is not known yet.
struct Text {
    map: AddressMap,
    size: u64,
    bodies: u64,
}

/// What a layout is made from.
pub struct Placer<'a> {
    pub image: &'a Image<'a>,
    pub unwind: &'a Unwind<'a>,
    pub order: &'a Order,
    pub header_pad: u64,
    /// Whether no distance from code to data may grow.
    pub close_to_data: bool,
    /// Whether an `adrp` pair may be joined into one instruction.
    pub may_join: bool,
}

impl Placer<'_> {
    pub fn lay_out(&self, module: &mut Module) -> Result<Placement> {
        let mut sizes: Vec<_> = (self.image.sections.iter().zip(&module.data.roles))
            .map(|(section, role)| if let Role::Constants(constants) = role { constants.size } else { section.size })
            .collect();
        // Writing the tables is slow, so their old sizes stand in until joining is done.
        let mut layout = self.place(module, self.text(module), &mut sizes)?;
        let editable = module.atoms.par_iter().filter(|atom| atom.is_editable());
        let mut sites: Vec<_> = editable.flat_map_iter(|atom| sites_of(module, atom, &layout.map)).collect();
        for _ in 0..JOIN_ROUNDS {
            if reform(module, &mut sites, &layout.map, self.may_join) {
                layout = self.place(module, self.text(module), &mut sizes)?;
            }
        }
        // From here on sites are only split, and each at most once, so the loop ends.
        loop {
            layout = self.add_tables(module, layout, &mut sizes)?;
            if !reform(module, &mut sites, &layout.map, false) {
                return Ok(layout);
            }
            layout = self.place(module, self.text(module), &mut sizes)?;
        }
    }

    fn text(&self, module: &Module) -> Text {
        let (old, atoms, sizes) = (module.code.range(), &module.atoms, module.sizes());
        let (mut offsets, mut size, mut bodies) = (vec![0; atoms.len()], 0, None);
        let gap_after = |index: usize| {
            (atoms.get(index + 1).map_or(old.end, |next| next.range.start) - atoms[index].range.end) as u64
        };
        for (rank, chain) in self.order.chains.iter().enumerate() {
            if rank == self.order.named {
                (bodies, size) = (Some(size), size + module.outlined.size());
            }
            let ends_text = atoms[chain.end - 1].is_tied_to_next;
            let least_align = if ends_text { 1 << self.image.sections[0].header.align } else { 4 };
            let align = atoms[chain.clone()].iter().map(|atom| atom.align).fold(least_align, u64::max);
            if atoms[chain.start].survivor.is_none() || sizes[chain.start] > 0 {
                size = congruent(Addr(size), atoms[chain.start].range.start, align).0;
            }
            for index in chain.clone() {
                offsets[index] = size;
                size += sizes[index] + if atoms[index].is_tied_to_next { gap_after(index) } else { 0 };
            }
        }
        let (bodies, size) = bodies.map_or((size, size + module.outlined.size()), |bodies| (bodies, size));

        let mut builder = MapBuilder::new(old.clone());
        builder.place(offsets[0]);
        builder.delete((atoms[0].range.start - old.start) as u64);
        for (index, atom) in atoms.iter().enumerate() {
            builder.place(offsets[index]);
            match atom.survivor {
                Some(survivor) => builder.fold(atom.len(), atoms[survivor].range.start, atom.taken),
                None => describe(module, atom, &mut builder),
            }
            if atom.is_tied_to_next { builder.keep(gap_after(index)) } else { builder.delete(gap_after(index)) }
        }
        Text { map: builder.finish(old.start, 0), size, bodies }
    }

    fn place(&self, module: &Module, text: Text, sizes: &mut [u64]) -> Result<Placement> {
        let Text { mut map, size, bodies } = text;
        sizes[0] = size;
        let sections = Rules::new(self.image, &module.data, self.header_pad, self.close_to_data)?.place(sizes)?;
        let start = sections.ranges[0].start;
        map.settle(start..start + size, sections.blocks(self.image, &module.data));
        Ok(Placement { map, sections, bodies: start + bodies, tables: Vec::new() })
    }

    /// Writes the tables once to learn their sizes, places everything again, and writes them for those places.
    fn add_tables(&self, module: &Module, layout: Placement, sizes: &mut [u64]) -> Result<Placement> {
        let lsdas = self.unwind.exception_tables(&layout.map)?;
        for (index, bytes) in self.tables(module, &layout, &lsdas)? {
            sizes[index] = bytes.len() as u64;
        }
        let new = layout.map.new_text();
        let text =
            Text { map: layout.map, size: (new.end - new.start) as u64, bodies: (layout.bodies - new.start) as u64 };
        let mut layout = self.place(module, text, sizes)?;
        if let Some(section) = self.image.section("__TEXT", "__gcc_except_tab").filter(|_| self.unwind.rewrites_lsdas())
        {
            let moved = self.unwind.moved_lsdas(&lsdas, layout.map.start(section.addr));
            layout.map.settle_lsdas(section.range(), moved);
        }
        Ok(Placement { tables: self.tables(module, &layout, &lsdas)?, ..layout })
    }

    fn tables(&self, module: &Module, layout: &Placement, lsdas: &ExceptionTables) -> Result<Vec<(usize, Vec<u8>)>> {
        let is_table = |index: &usize| matches!(module.data.roles[*index], Role::Table);
        let find = |name: &[u8]| {
            (0..self.image.sections.len()).filter(is_table).find(|&at| self.image.sections[at].name == name)
        };
        let [lsda_index, frames_index, info_index] =
            [&b"__gcc_except_tab"[..], b"__eh_frame", b"__unwind_info"].map(find);
        let addr = |index: Option<usize>| layout.sections.ranges[index.unwrap_or(0)].start;
        let body = |(range, encoding): &(Range<u64>, u32)| NewFunction {
            range: layout.bodies + range.start..layout.bodies + range.end,
            encoding: *encoding,
        };
        let bodies: Vec<_> = module.outlined.frames.iter().map(body).collect();
        let new = self.unwind.rewrite(&layout.map, (lsdas, addr(lsda_index)), addr(frames_index), &bodies)?;
        let lsda_bytes = lsdas.bytes_at(addr(lsda_index), &layout.map)?;
        let tables = [(lsda_index, lsda_bytes), (frames_index, new.eh_frame), (info_index, new.unwind_info)];
        Ok(tables.into_iter().filter_map(|(index, bytes)| Some((index?, bytes))).collect())
    }
}

impl Placement {
    /// Where the byte at an old address is in the new file.
    #[inline]
    pub fn offset_of(&self, old: Addr) -> usize {
        self.sections.offset_of(self.map.start(old))
    }
}

/// Tells the map which of an atom's instructions are gone or have grown.
fn describe(module: &Module, atom: &Atom, builder: &mut MapBuilder) {
    for (old, size) in module.code.resized(&atom.range) {
        builder.keep((old.start - builder.old_position()) as u64);
        if size == 0 { builder.delete((old.end - old.start) as u64) } else { builder.replace(size) }
    }
    builder.keep((atom.range.end - builder.old_position()) as u64);
}

/// A place that builds or loads from an address, in one instruction or in two.
struct Site {
    /// The old address of the short form, which is that of a pair's second instruction.
    at: Addr,
    target: Addr,
    short: Op,
    /// The `adrp` in the word before `at`, if the site began as a pair.
    page: Option<Op>,
    /// What stands at `at` in the long form.
    long: Op,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Long,
    Short,
    /// The target has been out of reach once, so the site stays long.
    Split,
}

/// Splits each short form whose target is out of reach and, if `join`, joins each pair whose target is in reach.
/// Returns whether anything changed.
fn reform(module: &mut Module, sites: &mut [Site], map: &AddressMap, join: bool) -> bool {
    let changes = sites.par_iter_mut().with_min_len(1 << 10).flat_map_iter(|site| {
        let Site { at, short, page, long, .. } = *site;
        let in_reach = ADR21.range().contains(&(map.address(site.target) - map.start(at)));
        let (state, page, op) = match site.state {
            State::Long if in_reach && join => (State::Short, page.map(|_| Op::Gone), short),
            State::Short if !in_reach => (State::Split, page, long),
            _ => return [None; 2].into_iter().flatten(),
        };
        site.state = state;
        [page.map(|page| (at.offset(-4), page)), Some((at, op))].into_iter().flatten()
    });
    let changes: Vec<_> = changes.collect();
    let changed = !changes.is_empty();
    module.code.replace(changes);
    changed
}

/// The sites of an atom: each `adr`, and each `adrp` pair whose target is in reach or nearly so.
fn sites_of(module: &Module, atom: &Atom, map: &AddressMap) -> Vec<Site> {
    let (mut sites, mut graph) = (Vec::new(), None);
    for (at, op) in module.code.marked_ops(&atom.range, Marks::builders) {
        if let Some((rd, target)) = op.as_adr() {
            sites.push(Site { at, target, short: op, page: None, long: Op::Far { rd, target }, state: State::Short });
        } else if let Op::Relative { word, target } = op
            && is_adrp(word)
            && (map.address(target) - map.start(at)).abs() <= ADR21.range().end() + 2 * REACH_MARGIN
            && let Some(site) = pair_at(module, atom, at)
        {
            let graph = graph.get_or_insert_with(|| module.code.graph(&atom.range, module.tables_in(&atom.range)));
            let second = at + 4..at + 8;
            if module.pads_in(&second).is_empty() && !graph.is_join(graph.pos(second.start)) {
                sites.push(site);
            }
        }
    }
    sites
}

/// The site of the `adrp xd` at `at`, if the next instruction adds an offset to `xd` and overwrites it.
fn pair_at(module: &Module, atom: &Atom, at: Addr) -> Option<Site> {
    let (first, data, text_end) = (module.code.op(at), &module.data, module.code.range().end);
    let Op::Relative { word, target: anchor } = first else { return None };
    let (page, second) = (Reg::rd(word), (at + 4 < atom.range.end).then(|| module.code.op(at + 4))?);
    let user = Insn::decode(second.word(), at);
    let target = match (second, user.offset_from(page).filter(|_| page != Reg::SP_OR_ZR)?) {
        (Op::Offset { target, .. }, _) if target == anchor => target,
        (Op::Plain(_), offset) if anchor >= text_end => anchor.page().offset(offset),
        _ => return None,
    };
    let moves_with_page = data.mobility == Mobility::Block || data.keeps_distance(anchor, target);
    let short = match user {
        _ if target != anchor && (target < text_end || !moves_with_page) => None,
        Insn::Add { rd, .. } if rd == page => Some(Op::adr(rd, target)),
        Insn::Access { op, rt, .. } if rt == page && !op.is_vector() && target >= text_end => {
            let word = Insn::Literal { op, rt, target: at }.encode(at);
            let is_aligned = target.0.is_multiple_of(4) && data.keeps_word_aligned(target);
            word.filter(|_| is_aligned).map(|word| Op::Relative { word, target })
        }
        _ => None,
    };
    Some(Site { at: at + 4, target, short: short?, page: Some(first), long: second, state: State::Long })
}
