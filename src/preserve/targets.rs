//! What each relocation referred to, in image addresses.

use std::ops::Range;

use super::Preserved;
use super::codec::{Reader, Writer};
use crate::addr::Addr;

/// How an instruction's field refers to its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionField {
    /// `b` or `bl`.
    Branch26,
    /// `adrp`.
    Page21,
    /// The low 12 bits, in an `add`, load or store.
    PageOff12,
}

/// A relocated instruction, as a link that applied no hints would leave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionTarget {
    pub place: Addr,
    /// The address that the field encodes, including the addend. If the linker went through a stub, a thunk or a GOT
    /// slot, this is the address of the stub, thunk or slot. If it relaxed a GOT load, this is the symbol's address.
    pub target: Addr,
    pub field: InstructionField,
}

/// A relocated field that is not in an instruction. It holds `referent + addend - subtrahend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataTarget {
    pub place: Addr,
    /// In bytes: 4 or 8.
    pub size: u8,
    /// The symbol's address, or its slot's for a pointer to the GOT.
    pub referent: Addr,
    pub addend: i64,
    /// `None` for a pointer, which the image also lists as a rebase or a binding. For a self-relative
    /// field, this is either `place`, or an earlier symbol whose distance from `place` is included in
    /// `addend`.
    pub subtrahend: Option<Addr>,
}

/// The most targets in a block. This bounds the needless decoding in a look-up.
const BLOCK_LEN: usize = 64;
const FIELDS: [InstructionField; 3] =
    [InstructionField::Branch26, InstructionField::Page21, InstructionField::PageOff12];

/// Instruction targets at about four bytes each, in short blocks that decode on their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct PackedTargets {
    /// Each block's first place, and where it ends in `bytes`. Both ascend.
    pub blocks: Vec<(Addr, usize)>,
    pub bytes: Vec<u8>,
}

/// The previous place and targets in a block. The next place and target are stored as distances from these.
struct Last {
    place: Addr,
    /// The last target of a branch, and the last target of a page or page offset.
    targets: [Addr; 2],
}

impl Last {
    fn new(first: Addr) -> Self {
        Self { place: first, targets: [first; 2] }
    }

    fn target(&mut self, field: InstructionField) -> &mut Addr {
        &mut self.targets[usize::from(field != InstructionField::Branch26)]
    }
}

impl PackedTargets {
    /// Adds one atom's targets, whose places must be ascending and aligned.
    pub fn extend(&mut self, targets: &[InstructionTarget]) {
        let mut out = Writer(std::mem::take(&mut self.bytes));
        for block in targets.chunks(BLOCK_LEN) {
            let mut last = Last::new(block[0].place);
            for &InstructionTarget { place, target, field } in block {
                out.number((place - std::mem::replace(&mut last.place, place)) as u64 | field as u64);
                out.addr(last.target(field), target);
            }
            self.blocks.push((block[0].place, out.0.len()));
        }
        self.bytes = out.0;
    }

    pub fn count(&self) -> usize {
        // Each target is two LEB128 numbers, and only the last byte of a number is below 0x80.
        self.bytes.iter().filter(|&&byte| byte < 0x80).count() / 2
    }

    /// Joins parts whose blocks are in any order.
    pub fn merge<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let mut blocks: Vec<_> = parts.flat_map(|part| part.blocks_from(0)).collect();
        blocks.sort_by_key(|block| block.0);
        blocks.dedup_by_key(|block| block.0);
        let bytes = Vec::with_capacity(blocks.iter().map(|block| block.1.len()).sum());
        let mut merged = Self { blocks: Vec::with_capacity(blocks.len()), bytes };
        for (first, bytes) in blocks {
            merged.bytes.extend_from_slice(bytes);
            merged.blocks.push((first, merged.bytes.len()));
        }
        merged
    }

    /// The index of the first block that may hold `place` or any later place.
    fn block_near(&self, place: Addr) -> usize {
        self.blocks.partition_point(|block| block.0 <= place).saturating_sub(1)
    }

    fn blocks_from(&self, index: usize) -> impl Iterator<Item = (Addr, &[u8])> {
        let mut start = index.checked_sub(1).map_or(0, |before| self.blocks[before].1);
        self.blocks[index..]
            .iter()
            .map(move |&(first, end)| (first, &self.bytes[std::mem::replace(&mut start, end)..end]))
    }
}

/// Gives the instruction targets of one range after another. If the ranges ascend, it decodes each block once.
pub(crate) struct TargetReader<'a> {
    packed: Option<&'a PackedTargets>,
    next_block: usize,
    /// The decoded targets from `start` up to `next_block`.
    decoded: Vec<InstructionTarget>,
    start: Addr,
}

impl<'a> TargetReader<'a> {
    pub fn new(preserved: Option<&'a Preserved>) -> Self {
        Self { packed: preserved.map(Preserved::packed_targets), next_block: 0, decoded: Vec::new(), start: Addr(0) }
    }

    pub fn within(&mut self, range: &Range<Addr>) -> &[InstructionTarget] {
        let Some(packed) = self.packed else { return &[] };
        if range.start < self.start || packed.blocks.get(self.next_block).is_some_and(|next| next.0 < range.start) {
            self.next_block = packed.block_near(range.start);
            self.decoded.clear();
        }
        for (first, bytes) in packed.blocks_from(self.next_block).take_while(|block| block.0 < range.end) {
            for target in unpack(first, bytes) {
                // Places go backwards only in a damaged sidecar. Drop those, since callers index code by place.
                if self.decoded.last().is_none_or(|last| last.place <= target.place) {
                    self.decoded.push(target);
                }
            }
            self.next_block += 1;
        }
        self.start = range.start;
        self.decoded.drain(..self.decoded.iter().take_while(|target| target.place < range.start).count());
        &self.decoded[..self.decoded.partition_point(|target| target.place < range.end)]
    }
}

#[inline]
fn unpack(first: Addr, bytes: &[u8]) -> impl Iterator<Item = InstructionTarget> {
    let (mut reader, mut last) = (Reader(bytes), Last::new(first));
    std::iter::from_fn(move || {
        let head = (!reader.0.is_empty()).then(|| reader.number())?.ok()?;
        let field = *FIELDS.get(head as usize & 3)?;
        last.place = last.place + (head & !3);
        Some(InstructionTarget { place: last.place, target: reader.addr(last.target(field)).ok()?, field })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_run_into_each_other_give_no_place_outside_the_range() {
        let mut packed = PackedTargets::default();
        for places in [&[0x100, 0x9000][..], &[0x104, 0x108, 0x10c]] {
            let branch = |&place| InstructionTarget { place: Addr(place), target: Addr(0), field: FIELDS[0] };
            packed.extend(&places.iter().map(branch).collect::<Vec<_>>());
        }
        let mut reader = TargetReader { packed: Some(&packed), ..TargetReader::new(None) };
        let places: Vec<_> = reader.within(&(Addr(0x100)..Addr(0x200))).iter().map(|one| one.place).collect();
        assert_eq!(places, [Addr(0x100)]);
    }
}
