//! What a `br` can do, judged by where its register comes from.
//!
//! Jump tables are read here too, but only as evidence against rewriting: the target of each table entry
//! counts as an entry to the function. No rewrite relies on that list being complete. So a table's length
//! is never needed, and reading past its end costs only a missed gain.

use super::body::Body;
use crate::addr::Addr;
use crate::arm64::{Computed, Effects, Flow, MemOp, Reg, RegSet, loads_table_word, stores_link};
use crate::graph::dispatch::{Recogniser, TableRead};
use crate::read::{Code, Image, Pos};

/// How many entries are read from a table that has no bounds check: as many as an enum's tag byte can select.
const UNCHECKED_ENTRIES: usize = 256;

/// Where a `br` goes.
pub enum Destination {
    /// To a whole address that was loaded, passed in or built. Such an address is always an entry.
    Pointer,
    /// To an address plus a loaded distance. The table of distances is given if it was found.
    Table(Option<Table>),
    /// To the result of other arithmetic, which only hand-written assembly does.
    Arithmetic,
    /// To a pointer that other code may have made by adding a distance to the function's start.
    PastStart,
}

/// A jump table. Each entry, extended and shifted, is a distance from `anchor`.
pub struct Table {
    pub addr: Addr,
    anchor: Addr,
    entry: MemOp,
    shift: u32,
    signed_bits: Option<u32>,
    /// The number of entries that the bounds check allows, if there is a check.
    checked_entries: Option<usize>,
}

/// Classifies `branches`, the ascending `br`s of one function, and returns those that do not go to a pointer.
/// `is_pointed_at` says that the function's address is taken.
pub fn classify_all(
    code: &Code<'_>,
    body: &Body<'_>,
    branches: &[Pos],
    is_pointed_at: bool,
) -> Vec<(Pos, Destination)> {
    let mut all: Vec<_> = branches.iter().map(|&branch| (branch, classify(code, body, branch))).collect();
    let is_pointer = |(_, dispatch): &(Pos, Destination)| matches!(dispatch, Destination::Pointer);
    let pointers: Vec<_> = all.extract_if(.., |entry| is_pointer(entry)).map(|(branch, _)| branch).collect();
    let Some(&first) = pointers.first() else { return all };
    if is_pointed_at && may_start_with_label(body) {
        all.extend(pointers.iter().map(|&branch| (branch, Destination::PastStart)));
    }
    let tables = self_relative_tables(code, body);
    if !tables.is_empty() {
        all.extend(pointers.into_iter().map(|branch| (branch, Destination::Table(None))));
        all.extend(tables.into_iter().map(|table| (first, table)));
    }
    all
}

/// Whether the function's start may also be the label of a computed goto, to which other code adds distances. No
/// prologue can come before that label, and a straight line has no other label to go to.
fn may_start_with_label(body: &Body<'_>) -> bool {
    let words = || body.range.clone().map(|pos| body.word(pos));
    let opens_with_prologue = words().take_while(|&word| Flow::of(word) == Flow::Next).any(stores_link);
    !opens_with_prologue && words().filter(|&word| !Flow::of(word).falls_through() && word != 0).count() > 1
}

/// Finds the tables whose entries are distances from the table itself. A function with such a table builds
/// no address of its own code. If it spills the computed target and reloads it, the `br` looks as if it
/// goes to an ordinary pointer.
fn self_relative_tables(code: &Code<'_>, body: &Body<'_>) -> Vec<Destination> {
    let recogniser = Recogniser::new(body, Some(code));
    let mut tables = Vec::new();
    code.for_each(body.range.clone(), loads_table_word, |load, word| {
        let operands = RegSet::of(Reg::rd(word)) | RegSet::of(Reg::rn(word));
        let adds_both = |&pos: &Pos| match Computed::decode(body.word(pos)) {
            Computed::Sum { rn, rm, .. } => RegSet::of(rn) | RegSet::of(rm) == operands,
            _ => false,
        };
        // Each search ends at the next write of the loaded register, so together they take linear time.
        let loaded = Reg::rd(word);
        let is_over = |&pos: &Pos| loaded == Reg::SP_OR_ZR || Effects::of(body.word(pos)).clobbers.contains(loaded);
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

/// The jump table whose entry the instruction at `sum` adds to an anchor. `None` if it is no such addition.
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
    /// The targets of the table's entries. A table with no bounds check ends at `end`, where the next table
    /// starts, or at the first entry whose target is outside `function`.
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
