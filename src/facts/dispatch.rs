//! What a `br` can do, judged by where its register comes from.
//!
//! Jump tables are read here too, but only as evidence against rewriting: each entry is taken
//! for a way in. No rewrite relies on the list being complete, so a table's length is never
//! needed, and reading past its end costs only a missed gain.

use super::body::Body;
use crate::addr::Addr;
use crate::arm64::{Computed, Effects, Flow, MemOp, Reg, RegSet, loads_table_word};
use crate::graph::dispatch::{Recogniser, TableRead};
use crate::read::{Code, Image, Pos};

/// Entries read from a table that has no bounds check: as many as an enum's tag byte selects.
const UNCHECKED_ENTRIES: usize = 256;

pub enum Destination {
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
pub fn classify_all(code: &Code<'_>, body: &Body<'_>, branches: &[Pos]) -> Vec<(Pos, Destination)> {
    let mut all: Vec<_> = branches.iter().map(|&branch| (branch, classify(code, body, branch))).collect();
    let is_pointer = |(_, dispatch): &(Pos, Destination)| matches!(dispatch, Destination::Pointer);
    let pointers: Vec<_> = all.extract_if(.., |entry| is_pointer(entry)).map(|(branch, _)| branch).collect();
    let Some(&first) = pointers.first() else { return all };
    let tables = self_relative_tables(code, body);
    if !tables.is_empty() {
        all.extend(pointers.into_iter().map(|branch| (branch, Destination::Table(None))));
        all.extend(tables.into_iter().map(|table| (first, table)));
    }
    all
}

/// The tables whose entries count from the table itself. Such a function takes no address of its
/// own, and a target that was spilled comes back to its `br` looking like any pointer.
fn self_relative_tables(code: &Code<'_>, body: &Body<'_>) -> Vec<Destination> {
    let recogniser = Recogniser::new(body, Some(code));
    let mut tables = Vec::new();
    code.for_each(body.range.clone(), loads_table_word, |load, word| {
        let operands = RegSet::of(Reg::rd(word)) | RegSet::of(Reg::rn(word));
        let adds_both = |&pos: &Pos| {
            matches!(Computed::decode(body.word(pos)), Computed::Sum { rn, rm, .. } if RegSet::of(rn) | RegSet::of(rm) == operands)
        };
        // The search ends at the next write of the entry, so all of them together are linear.
        let is_over = |&pos: &Pos| Reg::rd(word) == Reg::SP_OR_ZR || Effects::of(body.word(pos)).clobbers.contains(Reg::rd(word));
        let sum = (load + 1..body.range.end).find(|pos| adds_both(pos) || is_over(pos)).filter(adds_both);
        tables.extend(sum.map(|sum| table_behind(&recogniser, sum).unwrap_or(Destination::Table(None))));
    });
    tables
}

fn classify(code: &Code<'_>, body: &Body<'_>, branch: Pos) -> Destination {
    let Flow::JumpTo(reg) = Flow::of(body.word(branch)) else { return Destination::Arithmetic };
    let recogniser = Recogniser::new(body, Some(code));
    match recogniser.computation(reg, branch) {
        None => Destination::Pointer,
        Some(def) => table_behind(&recogniser, def).unwrap_or(Destination::Arithmetic),
    }
}

/// The table whose entry the instruction at `sum` adds to something. `None` if it does anything else.
fn table_behind(recogniser: &Recogniser<'_>, sum: Pos) -> Option<Destination> {
    let read = recogniser.table_read(sum)?;
    let table = || {
        let Computed::IndexedLoad { op, rn, rm } = Computed::decode(recogniser.graph.word(read.load)) else {
            return None;
        };
        let (anchor, addr) = (recogniser.likely_address(read.anchor, sum)?, recogniser.likely_address(rn, read.load)?);
        let (TableRead { shift, signed_bits, .. }, checked_entries) = (read, recogniser.bound(rm, read.load));
        Some(Table { addr, anchor, entry: op, shift, signed_bits, checked_entries })
    };
    Some(Destination::Table(table()))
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
