//! The map from an image's addresses before shrinking to those after it.
//!
//! Code is a list of runs, each of which is kept, deleted, replaced or folded. Atoms may change
//! places, so the map is monotone only inside a *part*: atoms that are still side by side. In a part,
//! tables of ranges (line rows, call sites, frame rows, scopes) stay sorted and nested just by
//! mapping their boundaries. Data is a list of blocks, each of which moves whole.
//!
//! An outlined sequence is all of its instructions deleted but for one, the anchor, which is
//! replaced. The branch that stands for the sequence then inherits the anchor's row in every table.
//!
//! One old address can mean two things. As the start of something it goes after any padding that
//! was inserted there, and as the end of something it goes before.

use std::ops::Range;

use crate::addr::Addr;
use crate::buckets::Buckets;

/// Old code, up to the next run, and what stands in its place. Offsets count from the start of `__text`.
#[derive(Clone, Copy, Debug)]
struct Run {
    old: u32,
    new: u32,
    new_size: u32,
    fate: Fate,
}

impl Run {
    fn old_offset(&self) -> Addr {
        Addr(self.old.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Kept,
    Deleted,
    Replaced,
    Folded { survivor: u32 },
}

/// What became of a function that equals another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fold {
    /// The old address of the copy that stays.
    pub survivor: Addr,
    /// Whether a branch to that copy is left in its place.
    pub thunk: bool,
}

/// Describes a compaction by walking the old `__text` from its start to its end.
#[derive(Clone, Debug)]
pub struct MapBuilder {
    old_text: Range<Addr>,
    runs: Vec<Run>,
    /// Where each part but the first starts in the old code.
    seams: Vec<Addr>,
    /// The offsets that the walk has reached in the old and in the new `__text`.
    old: u32,
    new: u32,
}

impl MapBuilder {
    /// Starts the walk at the start of `old_text`.
    ///
    /// # Panics
    /// If `__text` is 2 GiB or more, which the caller refuses first.
    pub fn new(old_text: Range<Addr>) -> Self {
        assert!((0..1 << 31).contains(&(old_text.end - old_text.start)), "__text is too large to map");
        Self { old_text, runs: Vec::new(), seams: Vec::new(), old: 0, new: 0 }
    }

    /// The first old address that has not been described yet.
    pub fn old_position(&self) -> Addr {
        self.old_text.start + self.old.into()
    }

    /// The size of the new code so far.
    #[cfg(test)]
    pub fn new_size(&self) -> u64 {
        self.new.into()
    }

    /// The next bytes stay, though their relocated fields may change.
    pub fn keep(&mut self, bytes: u64) {
        self.push(bytes, bytes, Fate::Kept);
    }

    /// The next bytes go.
    pub fn delete(&mut self, bytes: u64) {
        self.push(bytes, 0, Fate::Deleted);
    }

    /// The next instruction becomes `new_bytes` of other code.
    pub fn replace(&mut self, new_bytes: u64) {
        self.push(4, new_bytes, Fate::Replaced);
    }

    /// The next bytes are a function that equals the one at `survivor`, which is not folded itself.
    pub fn fold(&mut self, bytes: u64, survivor: Addr, thunk: bool) {
        assert!(self.old_text.contains(&survivor), "the survivor {survivor} is outside __text");
        let survivor = (survivor - self.old_text.start) as u32;
        self.push(bytes, if thunk { 4 } else { 0 }, Fate::Folded { survivor });
    }

    /// Adds padding or a new function.
    #[cfg(test)]
    pub fn insert(&mut self, bytes: u64) {
        self.place(self.new_size() + bytes);
    }

    /// The next bytes go to this offset of the new `__text`.
    pub fn place(&mut self, offset: u64) {
        if offset != u64::from(self.new) && self.old > 0 && self.seams.last() != Some(&self.old_position()) {
            self.seams.push(self.old_position());
        }
        self.new = offset as u32;
    }

    fn push(&mut self, old_size: u64, new_size: u64, fate: Fate) {
        let new_size = new_size as u32;
        let continues = |last: &Run| last.fate == fate && last.new + last.new_size == self.new;
        match self.runs.last_mut() {
            _ if old_size == 0 => {}
            Some(last) if matches!(fate, Fate::Kept | Fate::Deleted) && continues(last) => last.new_size += new_size,
            _ => self.runs.push(Run { old: self.old, new: self.new, new_size, fate }),
        }
        self.old += old_size as u32;
        self.new += new_size;
    }

    /// Builds the map. All that follows `__text` moves by `shift`, until [`AddressMap::settle`] says otherwise.
    ///
    /// # Panics
    /// Unless exactly the whole of `__text` has been described.
    pub fn finish(self, new_text_start: Addr, shift: i64) -> AddressMap {
        assert_eq!(self.old_position(), self.old_text.end, "the map does not cover __text");
        AddressMap {
            run_starts: Buckets::new(&self.runs, Run::old_offset),
            block_starts: Buckets::default(),
            runs: self.runs,
            seams: self.seams,
            old_lsda_section: Range::default(),
            moved_lsdas: Vec::new(),
            blocks: vec![(self.old_text.end, self.old_text.end.offset(shift))],
            old_text: self.old_text,
            new_text: new_text_start..new_text_start + self.new.into(),
        }
    }
}

/// Old addresses to new ones, in constant time.
#[derive(Clone, Debug)]
pub struct AddressMap {
    old_text: Range<Addr>,
    new_text: Range<Addr>,
    runs: Vec<Run>,
    run_starts: Buckets,
    seams: Vec<Addr>,
    /// The old and new start of each block after `__text`, ascending. A block runs up to the next.
    blocks: Vec<(Addr, Addr)>,
    block_starts: Buckets,
    /// The old `__gcc_except_tab` if it is written anew, and otherwise empty.
    old_lsda_section: Range<Addr>,
    /// The old and new address of each LSDA that is still in use, ascending.
    moved_lsdas: Vec<(Addr, Addr)>,
}

impl AddressMap {
    /// Gives `__text` and the blocks of data their places. The first block starts at the old end of `__text`.
    pub fn settle(&mut self, new_text: Range<Addr>, blocks: Vec<(Addr, Addr)>) {
        self.block_starts = Buckets::new(&blocks, |block| block.0);
        (self.new_text, self.blocks) = (new_text, blocks);
    }

    /// Lets the symbols of exception tables follow them. Any other address in `section` goes to its start.
    pub fn settle_lsdas(&mut self, section: Range<Addr>, lsdas: Vec<(Addr, Addr)>) {
        (self.old_lsda_section, self.moved_lsdas) = (section, lsdas);
    }

    /// The range of the old `__text`.
    pub fn old_text(&self) -> Range<Addr> {
        self.old_text.clone()
    }

    /// The range of the new `__text`, outlined bodies included.
    pub fn new_text(&self) -> Range<Addr> {
        self.new_text.clone()
    }

    /// What a pointer, symbol or export becomes. A deleted instruction gives way to the next, and
    /// a folded function to its thunk, or else to the copy that stays.
    #[inline]
    pub fn address(&self, old: Addr) -> Addr {
        match self.run_at(old) {
            None => self.shifted(old),
            Some((run, 0)) if run.new_size != 0 => self.new_address(run.new),
            _ => self.callee(old),
        }
    }

    /// What a branch's target becomes: as [`address`](Self::address), but past any thunk.
    #[inline]
    pub fn callee(&self, old: Addr) -> Addr {
        match self.run_at(old) {
            Some((Run { fate: Fate::Folded { survivor }, .. }, within)) => {
                self.start(self.old_text.start + (survivor + within).into())
            }
            found => self.start_in(found, old),
        }
    }

    /// The new address of a byte that survives as it was.
    #[inline]
    pub fn kept(&self, old: Addr) -> Option<Addr> {
        match self.run_at(old) {
            Some((run, within)) => (run.fate == Fate::Kept).then(|| self.new_address(run.new + within)),
            None => Some(self.shifted(old)),
        }
    }

    /// Where whatever started at `old` starts now.
    #[inline]
    pub fn start(&self, old: Addr) -> Addr {
        self.start_in(self.run_at(old), old)
    }

    #[inline]
    fn start_in(&self, found: Option<(Run, u32)>, old: Addr) -> Addr {
        match found {
            Some((run, within)) if run.fate == Fate::Kept || within == 0 => self.new_address(run.new + within),
            Some((run, _)) => self.new_address(run.new + run.new_size),
            None => self.shifted(old),
        }
    }

    /// Where whatever ended at `old` ends now; also what a return address becomes.
    #[inline]
    pub fn end(&self, old: Addr) -> Addr {
        let last = old.offset(-1);
        match self.run_at(last) {
            Some((run, within)) if run.fate == Fate::Kept => self.new_address(run.new + within + 1),
            Some((run, _)) => self.new_address(run.new + run.new_size),
            None if old == self.old_text.start => self.new_text.start,
            None => self.shifted(last) + 1,
        }
    }

    /// What is left of a range, which may be nothing.
    #[inline]
    pub fn range(&self, old: Range<Addr>) -> Range<Addr> {
        let start = self.start(old.start);
        start..if old.is_empty() { start } else { self.end(old.end).max(start) }
    }

    /// Splits a range into the parts that each stay together, and in order.
    pub fn parts(&self, old: Range<Addr>) -> impl Iterator<Item = Range<Addr>> {
        let seams = self.seams[self.seams.partition_point(|&seam| seam <= old.start)..].iter().copied();
        let blocks = self.blocks[self.blocks.partition_point(|block| block.0 <= old.start)..].iter();
        let cuts = seams.chain(blocks.map(|block| block.0)).take_while(move |&cut| cut < old.end);
        cuts.chain([old.end]).scan(old.start, |start, end| Some(std::mem::replace(start, end)..end))
    }

    /// What became of the function that holds `old`, if it was folded.
    #[inline]
    pub fn fold_of(&self, old: Addr) -> Option<Fold> {
        let (run, _) = self.run_at(old)?;
        let Fate::Folded { survivor } = run.fate else { return None };
        Some(Fold { survivor: self.old_text.start + survivor.into(), thunk: run.new_size != 0 })
    }

    /// Whether every distance within a range stays as it was.
    pub fn moves_whole(&self, old: Range<Addr>) -> bool {
        match self.run_at(old.start) {
            Some((run, within)) => run.fate == Fate::Kept && old.end - old.start <= (run.new_size - within).into(),
            None => self.end(old.end) - self.start(old.start) == old.end - old.start,
        }
    }

    /// The run that holds an address in `__text`, and the offset within it.
    #[inline]
    fn run_at(&self, old: Addr) -> Option<(Run, u32)> {
        let offset = self.old_text.contains(&old).then(|| (old - self.old_text.start) as u32)?;
        let run = *self.run_starts.last_up_to(&self.runs, Addr(offset.into()), Run::old_offset)?;
        Some((run, offset - run.old))
    }

    fn new_address(&self, offset: u32) -> Addr {
        self.new_text.start + offset.into()
    }

    /// The new address of anything outside `__text`.
    fn shifted(&self, mut old: Addr) -> Addr {
        let (section, lsdas) = (&self.old_lsda_section, &self.moved_lsdas);
        // The start of the section stays its start, since it may also be the end of the data before it.
        if section.start < old && old < section.end {
            match lsdas.binary_search_by_key(&old, |lsda| lsda.0) {
                Ok(index) => return lsdas[index].1,
                Err(_) => old = section.start,
            }
        }
        let block = self.block_starts.last_up_to(&self.blocks, old, |block| block.0);
        block.map_or(old, |&(start, new)| new.offset(old - start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: Addr = Addr(0x1000);
    const NEW: Addr = Addr(0x2000);

    #[test]
    fn folded_functions_keep_an_address_only_with_a_thunk() {
        let mut builder = MapBuilder::new(OLD..OLD + 48);
        builder.delete(4);
        builder.keep(12);
        builder.fold(16, OLD, true);
        builder.fold(16, OLD, false);
        builder.insert(8);
        let map = builder.finish(NEW, -16);
        assert_eq!([OLD, OLD + 16, OLD + 32].map(|old| map.address(old)), [NEW, NEW + 12, NEW]);
        assert_eq!([OLD, OLD + 16, OLD + 32].map(|old| map.callee(old)), [NEW; 3]);
        assert_eq!(map.range(OLD + 16..OLD + 32), NEW + 12..NEW + 16);
        assert_eq!(map.range(OLD + 32..OLD + 48), NEW + 16..NEW + 16);
        assert_eq!(map.new_text(), NEW..NEW + 24);
        assert_eq!([Addr(8), OLD + 48, OLD + 64].map(|old| map.address(old)), [Addr(8), OLD + 32, OLD + 48]);
        assert_eq!(map.end(OLD + 48), NEW + 16);
    }

    #[test]
    fn lookups_agree_with_a_table_of_every_instruction() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut builder = MapBuilder::new(OLD..OLD + 40_000);
        let mut expected = Vec::new();
        for _ in 0..10_000 {
            builder.insert(if random.u8(..20) == 0 { 8 } else { 0 });
            let (old, start, choice) = (builder.old_position(), NEW + builder.new_size(), random.u8(..10));
            match choice {
                0 | 1 => builder.delete(4),
                2 => builder.replace(12),
                _ => builder.keep(4),
            }
            expected.push((old, start..NEW + builder.new_size(), choice > 2));
        }
        let map = builder.finish(NEW, 0);
        for (old, new, kept) in expected {
            assert_eq!(map.address(old), new.start);
            assert_eq!(map.kept(old), kept.then_some(new.start));
            assert_eq!(map.moves_whole(old..old + 4), kept);
            assert_eq!(map.range(old..old + 4), new);
        }
    }
}
