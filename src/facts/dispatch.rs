//! What a `br` can do, judged by where its register comes from.
//!
//! Jump tables are read here too, but only as evidence against rewriting: each entry is taken
//! for a way in. No rewrite relies on the list being complete, so a table's length is never
//! needed, and reading past its end costs only a missed gain.

use std::cell::Cell;
use std::ops::ControlFlow;

use super::body::{Body, Step};
use crate::addr::Addr;
use crate::arm64::{Computed, Effects, Flow, Insn, MemOp, Reg, RegSet, loads_table_word};
use crate::read::{Code, Image, Pos};

/// Instructions searched for the definitions behind one branch.
const LIMIT: usize = 4096;
/// Entries read from a table that has no bounds check: as many as an enum's tag byte selects.
const UNCHECKED_ENTRIES: usize = 256;

pub enum Dispatch {
    /// To a whole address that was loaded, passed in or built: always an entry.
    Pointer,
    /// To an address plus a loaded distance, from this table if it was found.
    Table(Option<Table>),
    /// By other arithmetic, as only assembly does.
    Arithmetic,
}

pub struct Table {
    pub addr: Addr,
    anchor: Addr,
    entry: MemOp,
    shift: u32,
    signed_bits: Option<u32>,
    /// From the bounds check, if there is one.
    checked_entries: Option<usize>,
}

/// The branches of one function, ascending, that are not to a pointer.
pub fn classify_all(code: &Code<'_>, body: &Body<'_>, branches: &[Pos]) -> Vec<(Pos, Dispatch)> {
    let mut all: Vec<_> = branches.iter().map(|&branch| (branch, classify(code, body, branch))).collect();
    let is_pointer = |(_, dispatch): &(Pos, Dispatch)| matches!(dispatch, Dispatch::Pointer);
    let pointers: Vec<_> = all.extract_if(.., |entry| is_pointer(entry)).map(|(branch, _)| branch).collect();
    let Some(&first) = pointers.first() else { return all };
    let tables = self_relative_tables(code, body);
    if !tables.is_empty() {
        all.extend(pointers.into_iter().map(|branch| (branch, Dispatch::Table(None))));
        all.extend(tables.into_iter().map(|table| (first, table)));
    }
    all
}

/// The tables whose entries count from the table itself. Such a function takes no address of its
/// own, and a target that was spilled comes back to its `br` looking like any pointer.
fn self_relative_tables(code: &Code<'_>, body: &Body<'_>) -> Vec<Dispatch> {
    let search = Search { code, body, fuel: Cell::new(LIMIT) };
    let mut tables = Vec::new();
    code.for_each(body.range.clone(), loads_table_word, |load, word| {
        let operands = RegSet::of(Reg::rd(word)) | RegSet::of(Reg::rn(word));
        let adds_both = |&pos: &Pos| {
            matches!(Computed::decode(body.word(pos)), Computed::Sum { rn, rm, .. } if RegSet::of(rn) | RegSet::of(rm) == operands)
        };
        // The search ends at the next write of the entry, so all of them together are linear.
        let is_over = |&pos: &Pos| Reg::rd(word) == Reg::SP_OR_ZR || Effects::of(body.word(pos)).clobbers.contains(Reg::rd(word));
        let sum = (load + 1..body.range.end).find(|pos| adds_both(pos) || is_over(pos)).filter(adds_both);
        tables.extend(sum.map(|sum| search.table(sum).unwrap_or(Dispatch::Table(None))));
    });
    tables
}

fn classify(code: &Code<'_>, body: &Body<'_>, branch: Pos) -> Dispatch {
    let Flow::JumpTo(reg) = Flow::of(body.word(branch)) else { return Dispatch::Arithmetic };
    let search = Search { code, body, fuel: Cell::new(LIMIT) };
    match search.first_computation(reg, branch, 0) {
        None => Dispatch::Pointer,
        Some(def) => search.table(def).unwrap_or(Dispatch::Arithmetic),
    }
}

struct Search<'a> {
    code: &'a Code<'a>,
    body: &'a Body<'a>,
    fuel: Cell<usize>,
}

fn is_load(word: u32) -> bool {
    Effects::memory_base(word).is_some() || Insn::is_literal(word)
}

/// Whether `pos` calls a short run of instructions, as an outliner makes, that ends with `reg` loaded.
fn callee_loads(code: &Code<'_>, pos: Pos, reg: Reg) -> bool {
    let Flow::Call(distance) = Flow::of(code.word(pos)) else { return false };
    let Some(entry) = code.target(pos, distance) else { return false };
    let mut is_loaded = false;
    for word in (entry..code.function_around(entry).end).take(32).map(|pos| code.word(pos)) {
        match Flow::of(word) {
            Flow::Next if Effects::of(word).clobbers.contains(reg) => is_loaded = is_load(word),
            Flow::Next => {}
            flow => return flow == Flow::Return && is_loaded,
        }
    }
    false
}

impl Search<'_> {
    /// The instructions that may give `reg` its value at `pos`, and whether those are all.
    fn definitions(&self, reg: Reg, pos: Pos, most: usize) -> (Vec<Pos>, bool) {
        let mut found = Vec::new();
        let visit = |before| {
            let word = self.body.word(before);
            let is_result = reg == Reg(0) && matches!(Flow::of(word), Flow::Call(_) | Flow::CallTo(_));
            if is_result || callee_loads(self.code, before, reg) {
                Step::Prune
            } else if Effects::of(word).clobbers.contains(reg) {
                found.push(before);
                if found.len() == most { Step::Stop(()) } else { Step::Prune }
            } else {
                Step::Continue
            }
        };
        let walk = self.body.walk_back(reg, [pos], &self.fuel, |_| ControlFlow::Continue(()), visit);
        (found, walk == Ok(None))
    }

    fn nearest_definition(&self, reg: Reg, pos: Pos) -> Option<Pos> {
        self.definitions(reg, pos, 1).0.pop()
    }

    /// An instruction that makes `reg` anything but a whole address. At a limit, `pos` itself.
    fn first_computation(&self, reg: Reg, pos: Pos, depth: usize) -> Option<Pos> {
        let (definitions, complete) = self.definitions(reg, pos, usize::MAX);
        if depth > 8 {
            return Some(pos);
        }
        let computation = definitions.into_iter().find_map(|def| {
            let word = self.body.word(def);
            match (self.body.insn(def), Computed::decode(word)) {
                (Insn::Adr { .. } | Insn::Adrp { .. }, _) => None,
                (Insn::Add { rn, .. }, _) => {
                    let (sources, complete) = self.definitions(rn, def, usize::MAX);
                    let is_page = |&source: &Pos| matches!(self.body.insn(source), Insn::Adrp { .. });
                    (!complete || sources.is_empty() || !sources.iter().all(is_page)).then_some(def)
                }
                (Insn::Move { rm, .. }, _) => self.first_computation(rm, def, depth + 1),
                (_, Computed::Select { rn, rm }) => {
                    [rn, rm].into_iter().find_map(|source| self.first_computation(source, def, depth + 1))
                }
                _ => (!is_load(word)).then_some(def),
            }
        });
        computation.or((!complete).then_some(pos))
    }

    /// `None` unless `def` adds a loaded distance to something.
    fn table(&self, def: Pos) -> Option<Dispatch> {
        self.fuel.set(LIMIT);
        let Computed::Sum { rn, rm, shift, signed_bits } = Computed::decode(self.body.word(def)) else { return None };
        let (load, anchor) = [(rm, rn), (rn, rm)].into_iter().find_map(|(distance, anchor)| {
            Some((self.nearest_definition(distance, def).filter(|&load| is_load(self.body.word(load)))?, anchor))
        })?;
        let read = || {
            let Computed::IndexedLoad { op, rn, rm } = Computed::decode(self.body.word(load)) else { return None };
            let (anchor, addr) = (self.likely_address(anchor, def, 0)?, self.likely_address(rn, load, 0)?);
            Some(Table { addr, anchor, entry: op, shift, signed_bits, checked_entries: self.bound(rm, load) })
        };
        Some(Dispatch::Table(read()))
    }

    /// The address in `reg` on some path.
    fn likely_address(&self, reg: Reg, pos: Pos, depth: usize) -> Option<Addr> {
        let def = self.nearest_definition(reg, pos).filter(|_| depth < 4)?;
        match self.body.insn(def) {
            Insn::Adr { target, .. } | Insn::Adrp { page: target, .. } => Some(target),
            Insn::Add { rn, imm, .. } => Some(self.likely_address(rn, def, depth + 1)?.offset(imm)),
            Insn::Move { rm, .. } => self.likely_address(rm, def, depth + 1),
            _ => None,
        }
    }

    /// One more than the constant that the index was just compared with.
    fn bound(&self, mut index: Reg, load: Pos) -> Option<usize> {
        for pos in std::iter::successors(self.body.falls_from(load), |&pos| self.body.falls_from(pos)).take(24) {
            let word = self.body.word(pos);
            match Computed::decode(word) {
                Computed::Compare { rn, imm } if rn == index => return Some(imm as usize + 1),
                Computed::NarrowMove { rd, rm } if rd == index => index = rm,
                _ if Effects::of(word).clobbers.contains(index) => break,
                _ => {}
            }
        }
        None
    }
}

impl Table {
    /// Where the entries before `end` lead. An unchecked table ends at the first entry that
    /// leaves `function`.
    pub fn targets(&self, image: &Image<'_>, code: &Code<'_>, function: usize, end: Option<Addr>) -> Vec<Pos> {
        let size = 1 << self.entry.scale();
        let room =
            end.filter(|_| self.checked_entries.is_none()).map_or(usize::MAX, |end| (end - self.addr) as usize / size);
        let signed_bits = self.signed_bits.or(self.entry.is_signed().then_some(size as u32 * 8));
        let spare = 64 - signed_bits.unwrap_or(64);
        let entries = image.bytes_from(self.addr).unwrap_or_default().chunks_exact(size);
        let targets = entries.take(self.checked_entries.unwrap_or(UNCHECKED_ENTRIES).min(room)).map(|bytes| {
            let entry = bytes.iter().rfold(0, |entry, &byte| entry << 8 | i64::from(byte));
            code.pos_of(self.anchor.offset(entry << spare >> spare << self.shift))
        });
        match self.checked_entries {
            Some(_) => targets.flatten().collect(),
            None => targets.map_while(|pos| pos.filter(|&pos| code.function_of(pos) == function)).collect(),
        }
    }
}
