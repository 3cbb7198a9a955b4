//! Cuts a code section into the atoms that move apart from each other.

use std::ops::{Deref, DerefMut, Range};

use goblin::mach::constants::S_SYMBOL_STUBS;
use rayon::prelude::*;

use crate::addr::Addr;
use crate::arm64::{Flow, NOP, is_padding, is_small_negative};
use crate::error::{Result, bail};
use crate::preserve::{self, Preserved};
use crate::read::Section;
use crate::shrink::model::code::{Code, addresses, within};
use crate::shrink::model::reason::{Reason, Reasons};

/// The bytes of code in one bucket of the index that [`Atoms::index_at`] uses.
const BUCKET: u64 = 256;
/// Unless they are asked for more, compilers align functions and loops to a cache line at most.
const MAX_COMPILER_ALIGN: u64 = 64;

#[derive(Clone, Debug)]
pub struct Atom {
    pub range: Range<Addr>,
    /// The atom moves by a multiple of this many bytes.
    pub align: u64,
    /// What `align` becomes if the atom is rigid, since data inside may rely on the section's alignment.
    section_align: u64,
    /// Why no pass may change the atom's inside. This is empty unless the atom is rigid.
    pub reasons: Reasons,
    /// Whether the atom's address is taken: something other than a branch refers to its start.
    pub taken: bool,
    /// Whether the next atom has to start at the same distance as before.
    pub is_tied_to_next: bool,
    /// Whether the atom may not be folded, even if it is not rigid.
    pub pinned: bool,
    /// The index of the atom that this one was folded into.
    pub survivor: Option<usize>,
}

impl Atom {
    fn new(range: Range<Addr>, align: u64, section_align: u64) -> Self {
        let (align, section_align) = (align.max(4), section_align.max(4));
        Self {
            range,
            align,
            section_align,
            reasons: Reasons::default(),
            taken: false,
            is_tied_to_next: false,
            pinned: false,
            survivor: None,
        }
    }

    pub fn len(&self) -> u64 {
        (self.range.end - self.range.start) as u64
    }

    /// Makes the atom rigid.
    pub fn hold(&mut self, reason: Reason) {
        self.hold_for(reason.into());
    }

    /// Makes the atom rigid, unless there are no reasons.
    pub fn hold_for(&mut self, reasons: Reasons) {
        self.reasons.extend(reasons);
        if self.is_rigid() {
            self.align = self.align.max(self.section_align);
        }
    }

    pub fn is_rigid(&self) -> bool {
        !self.reasons.is_empty()
    }

    fn may_be_data(&self) -> bool {
        self.reasons.contains(Reason::Assembly) || self.reasons.contains(Reason::DataInCode)
    }

    /// Whether passes may change the atom's instructions.
    pub fn is_editable(&self) -> bool {
        !self.is_rigid() && self.survivor.is_none()
    }

    /// Extends the atom over the next one, which it overlaps or whose section of assembly it shares.
    fn absorb(&mut self, next: &Self) {
        self.range.end = self.range.end.max(next.range.end);
        self.section_align = self.section_align.max(next.section_align);
        self.hold(Reason::Assembly);
    }
}

/// The atoms of one section, ascending and disjoint.
pub struct Atoms {
    list: Vec<Atom>,
    start: Addr,
    /// For each bucket, the first atom that ends after its start.
    buckets: Vec<u32>,
    /// For each bucket, a bit for each word at which an atom starts.
    starts: Vec<u64>,
}

impl Atoms {
    /// Cuts a section at the objects' atoms, or without them at the function starts. A section that has neither,
    /// such as the stubs, is one atom.
    pub fn cut(section: &Section, code: &Code, starts: &[Addr], preserved: Option<&Preserved>) -> Result<Self> {
        let range = code.range();
        let (starts, align) = (within(starts, &range, |&start| start), 1 << section.header.align.min(31));
        let list = match preserved {
            Some(preserved) if has_objects(section) => from_objects(code, preserved, align)?,
            _ => from_starts(&range, starts, align),
        };
        let bucket_starts = (0..=(range.end - range.start) as u64 / BUCKET).map(|index| range.start + index * BUCKET);
        let first_past = bucket_starts.scan(0, |next, at| {
            *next += list[*next..].iter().take_while(|atom| atom.range.end <= at).count();
            Some(*next as u32)
        });
        let buckets: Vec<_> = first_past.collect();
        let mut atoms = Self { starts: vec![0; buckets.len()], buckets, list, start: range.start };
        for offset in atoms.list.iter().map(|atom| (atom.range.start - range.start) as u64) {
            atoms.starts[(offset / BUCKET) as usize] |= 1 << (offset % BUCKET / 4);
        }
        for &start in starts {
            atoms.enter(start);
        }
        let falling: Vec<_> = atoms.par_iter().positions(|atom| falls_out(code, &atom.range)).collect();
        falling.into_iter().for_each(|index| atoms.hold_with_next(index));
        Ok(atoms)
    }

    /// The first atom that ends after an address.
    #[inline]
    fn first_past(&self, at: Addr) -> usize {
        let Some(&first) = self.buckets.get(((at - self.start) as u64 / BUCKET) as usize) else {
            return if at < self.start { 0 } else { self.len() };
        };
        first as usize + self.list[first as usize..].iter().take_while(|atom| atom.range.end <= at).count()
    }

    #[inline]
    pub fn index_at(&self, at: Addr) -> Option<usize> {
        Some(self.first_past(at)).filter(|&index| self.get(index).is_some_and(|atom| atom.range.start <= at))
    }

    /// Whether an atom starts at the address of a word.
    #[inline]
    pub fn is_start(&self, at: Addr) -> bool {
        let offset = (at - self.start) as u64;
        self.starts.get((offset / BUCKET) as usize).is_some_and(|bits| bits >> (offset % BUCKET / 4) & 1 == 1)
    }

    #[inline]
    pub fn starting_at(&self, at: Addr) -> Option<usize> {
        self.index_at(at).filter(|&index| self[index].range.start == at)
    }

    /// The last atom that starts before an address.
    fn before(&self, at: Addr) -> Option<usize> {
        self.index_at(at.offset(-1)).or_else(|| self.first_past(at).checked_sub(1))
    }

    /// The atom that holds an address, or else the nearest before it.
    pub fn index_near(&self, at: Addr) -> usize {
        self.index_at(at).or_else(|| self.before(at)).unwrap_or(0)
    }

    /// The atoms that overlap a range.
    pub fn overlapping(&mut self, range: &Range<Addr>) -> impl Iterator<Item = &mut Atom> {
        let (first, end) = (self.first_past(range.start), range.end);
        self.list[first..].iter_mut().take_while(move |atom| atom.range.start < end)
    }

    /// Notes that control arrives at an address from outside its atom.
    pub fn enter(&mut self, at: Addr) {
        if let Some(index) = self.index_at(at).filter(|&index| self[index].range.start != at) {
            self[index].hold(Reason::SeveralEntries);
        }
    }

    /// Notes that an address in the section, or its end, is built or stored.
    pub fn take(&mut self, at: Addr) {
        match (self.index_at(at), self.before(at)) {
            (Some(index), _) if self[index].range.start == at => self[index].taken = true,
            (Some(index), _) => self[index].hold(Reason::AddressTaken),
            (None, Some(before)) => {
                self[before].hold(Reason::AddressTaken);
                self[before].is_tied_to_next = true;
            }
            (None, None) => {}
        }
    }

    /// Without the objects, assembly may rely on the alignment of any address inside it. So each of `functions` keeps
    /// that of its most aligned address, up to the section's alignment.
    pub fn align_assembly(&mut self, functions: &[Range<Addr>], section_align: u64) {
        for function in functions {
            let best = 1 << ((function.start.0 - 1) ^ (function.end.0 - 1)).ilog2();
            for atom in self.overlapping(function) {
                atom.section_align = atom.section_align.max(section_align.min(best));
                atom.hold_for(atom.reasons);
            }
        }
    }

    /// Without the objects, an atom keeps the alignment of its address, though that is mostly chance. A function that
    /// is only called cannot observe its address, so this lowers its alignment to what nine functions in ten have.
    pub fn forget_chance_alignment(&mut self) {
        let mut aligns: Vec<_> = self.iter().map(|atom| atom.align).collect();
        let usual = *aligns.select_nth_unstable(self.len() / 10).1;
        let only_called = self.iter_mut().filter(|atom| !atom.is_rigid() && !atom.taken && !atom.pinned);
        only_called.for_each(|atom| atom.align = atom.align.min(usual));
    }

    /// Decides which neighbours keep their distance. Call it once every atom is known to be rigid or not.
    pub fn settle(&mut self) {
        for index in 1..self.len() {
            let [atom, next] = &mut self.list[index - 1..=index] else { continue };
            // The address of the next atom may be meant as the end of this one, or be read backwards for a prefix.
            atom.is_tied_to_next |= atom.may_be_data() && next.taken && atom.range.end == next.range.start;
            if atom.is_tied_to_next {
                next.pinned = true;
                next.align = next.align.max(atom.align);
            }
        }
    }

    /// Notes that each function whose address is taken has data before it, at the end of the previous atom.
    pub fn hold_prefixes(&mut self) {
        for index in 1..self.len() {
            if self[index].taken {
                self[index - 1].hold(Reason::DataInCode);
            }
        }
    }

    /// Notes that control may run off the end of an atom.
    pub fn hold_with_next(&mut self, index: usize) {
        self.hold_together(index, (index + 1).min(self.len() - 1), Reason::SeveralEntries);
    }

    /// Keeps every distance from the start of one atom to the end of a later one.
    pub fn hold_together(&mut self, first: usize, last: usize, reason: Reason) {
        for index in first..=last {
            self[index].hold(reason);
            self[index].is_tied_to_next |= index < last;
        }
    }
}

impl Deref for Atoms {
    type Target = [Atom];

    fn deref(&self) -> &[Atom] {
        &self.list
    }
}

impl DerefMut for Atoms {
    fn deref_mut(&mut self) -> &mut [Atom] {
        &mut self.list
    }
}

/// Whether objects supply a code section, and not the linker.
pub fn has_objects(section: &Section) -> bool {
    section.kind() != S_SYMBOL_STUBS && !matches!(section.name, b"__stub_helper" | b"__objc_stubs")
}

/// The object and the section in it that an address comes from.
pub fn input_section(preserved: &Preserved, at: Addr) -> Option<(u32, u8)> {
    preserved.atom_at(at).map(|atom| (atom.owner, atom.section))
}

fn from_starts(range: &Range<Addr>, starts: &[Addr], section_align: u64) -> Vec<Atom> {
    let mut bounds = vec![range.start];
    bounds.extend(starts.iter().filter(|start| start.0 % 4 == 0));
    bounds.push(range.end);
    bounds.dedup();
    let atom = |pair: &[Addr]| {
        let align = section_align.min(1 << pair[0].0.trailing_zeros().min(31));
        Atom::new(pair[0]..pair[1], align, section_align.min(MAX_COMPILER_ALIGN))
    };
    bounds.windows(2).map(atom).collect()
}

fn from_objects(code: &Code, preserved: &Preserved, section_align: u64) -> Result<Vec<Atom>> {
    let range = code.range();
    let is_assembly =
        |input: &preserve::Atom| !input.section_is_compiled || !preserved.owners[input.owner as usize].subsections;
    let inputs = within(&preserved.atoms, &range, |input| input.addr).iter().map(|input| {
        let (start, end) = (input.addr.0 & !3, input.range().end.0.next_multiple_of(4));
        let mut atom = Atom::new(Addr(start)..Addr(end).min(range.end), 1 << input.align, 1 << input.section_align);
        if is_assembly(input) || atom.range != input.range() {
            atom.hold(Reason::Assembly);
        }
        (atom, is_assembly(input).then_some((input.owner, input.section)))
    });
    let islands = within(&preserved.synthesized, &range, |island| island.start).iter().map(|island| {
        let mut atom = Atom::new(island.clone(), 4, 4);
        atom.hold(Reason::LinkerCode);
        (atom, None)
    });
    let mut parts: Vec<_> = inputs.chain(islands).collect();
    parts.sort_by_key(|(atom, _)| atom.range.start);

    let (mut atoms, mut last_origin) = (Vec::<Atom>::with_capacity(parts.len()), None);
    for (atom, origin) in parts {
        let end = atoms.last().map_or(range.start, |last| last.range.end);
        require_padding(code, end..atom.range.start.max(end))?;
        if atom.align > section_align.max(4) {
            bail!(Refused, "the code at {} is aligned more than its section", atom.range.start);
        }
        match atoms.last_mut() {
            Some(last) if atom.range.start < end || origin.is_some() && origin == last_origin => last.absorb(&atom),
            _ => atoms.push(atom),
        }
        last_origin = origin;
    }
    require_padding(code, atoms.last().map_or(range.start, |last| last.range.end)..range.end)?;
    Ok(atoms)
}

fn require_padding(code: &Code, gap: Range<Addr>) -> Result<()> {
    match addresses(&gap).find(|&at| !is_padding(code.word(at))) {
        Some(at) => bail!(Refused, "the code at {at} comes from no object in the map"),
        None => Ok(()),
    }
}

pub fn last_word(code: &Code, range: &Range<Addr>) -> Option<u32> {
    addresses(range).rev().map(|at| code.word(at)).find(|&word| word != NOP)
}

/// Whether control runs off the end of a range. A last call does not count: compilers end a function with a
/// call only if the callee never returns. Nor does a small negative number, which is an entry of an unmarked table.
pub fn falls_out(code: &Code, range: &Range<Addr>) -> bool {
    last_word(code, range)
        .is_none_or(|word| !is_small_negative(word) && matches!(Flow::of(word), Flow::Next | Flow::Branch(_)))
}
