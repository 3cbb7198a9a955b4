//! All that holds an address outside the instructions and the unwind tables, read from both images.

use std::ops::Range;

use goblin::mach::load_command::LC_DYLD_CHAINED_FIXUPS;

use super::correspondence::Correspondence;
use super::layout::Layout;
use super::linkedit::{SymbolPairs, compare_symbols};
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::preserve::{DataTarget, Preserved};
use crate::read::runtime::{self, Bind, EntryField, Export, ExportTarget, Fixups};
use crate::read::{Image, Section};

/// An address in `__text`, and what the new image has for it.
#[derive(Clone, Copy)]
pub struct Held {
    /// Where the original holds it, unless that is in `__LINKEDIT` or the header.
    pub place: Option<Addr>,
    pub old: Addr,
    pub new: Addr,
}

pub struct Holders {
    pub pointers: Vec<Held>,
    /// Exports, entry points and initialisers.
    pub entries: Vec<Held>,
    pub symbols: SymbolPairs,
    /// Ascending by place.
    pub differences: Vec<DataTarget>,
    /// The bytes of the original whose meaning has been compared.
    compared: Vec<Range<Addr>>,
}

impl Holders {
    /// Checks all but the addresses in `__text`, which it lists.
    pub fn read(
        before: &Image<'_>,
        after: &Image<'_>,
        layout: &Layout,
        preserved: Option<&Preserved>,
        fixups: &Fixups<'_>,
    ) -> Check<Self> {
        let (symbols, moved) = rayon::join(|| compare_symbols(before, after), || Fixups::parse(after));
        let differences = differences(before, preserved, fixups)?;
        let mut holders =
            Self { pointers: Vec::new(), entries: Vec::new(), symbols: symbols?, differences, compared: Vec::new() };
        let (moved, chained) = (moved?, before.command(LC_DYLD_CHAINED_FIXUPS).is_some());
        holders.read_fixups(layout, fixups, &moved, chained)?;
        if chained {
            check_reserved_bits(after, &moved)?;
        }
        holders.read_entry_points(before, after, layout)?;
        holders.read_exports(before, after, layout)?;
        Ok(holders)
    }

    fn read_fixups(&mut self, layout: &Layout, old: &Fixups<'_>, new: &Fixups<'_>, chained: bool) -> Check {
        let counts = |fixups: &Fixups<'_>| (fixups.rebases.len(), fixups.binds.len());
        ensure(counts(old) == counts(new), None, "the number of pointers that dyld fills in differs")?;
        for (old, new) in old.rebases.iter().zip(&new.rebases) {
            ensure((layout.forward(old.place), old.tag) == (Some(new.place), new.tag), old.place, "a rebase differs")?;
            Held { place: Some(old.place), old: old.target, new: new.target }.sort(layout, &mut self.pointers)?;
            self.explain(old.place..old.place + 8);
        }
        for (old, new) in old.binds.iter().zip(&new.binds) {
            let same = layout.forward(old.place).is_some_and(|place| Bind { place, ..*old } == *new);
            ensure(same, old.place, "a bind differs")?;
            if chained {
                self.explain(old.place..old.place + 8);
            }
        }
        Ok(())
    }

    fn explain(&mut self, bytes: Range<Addr>) {
        match self.compared.last_mut() {
            Some(last) if last.end == bytes.start => last.end = bytes.end,
            _ => self.compared.push(bytes),
        }
    }

    fn read_entry_points(&mut self, before: &Image<'_>, after: &Image<'_>, layout: &Layout) -> Check {
        for (old, new) in runtime::entry_points(before)?.iter().zip(runtime::entry_points(after)?) {
            let holds = |section: &&Section<'_>| {
                old.field == EntryField::Offset32
                    && (section.offset..section.offset + section.data.len()).contains(&old.offset)
            };
            let place = before.sections.iter().find(holds).map(|one| one.addr + (old.offset - one.offset) as u64);
            place.into_iter().for_each(|place| self.explain(place..place + 4));
            Held { place, old: old.addr, new: new.addr }.sort(layout, &mut self.entries)?;
        }
        Ok(())
    }

    fn read_exports(&mut self, before: &Image<'_>, after: &Image<'_>, layout: &Layout) -> Check {
        let (old, new) = rayon::join(|| sorted_exports(before), || sorted_exports(after));
        let (old, new) = (old?, new?);
        ensure(old.len() == new.len(), None, "the number of exports differs")?;
        for (old, new) in old.iter().zip(&new) {
            let has_address = matches!(old.target, ExportTarget::Address(_) | ExportTarget::Resolver { .. });
            let same = old.name == new.name && old.flags == new.flags && (has_address || old.target == new.target);
            ensure(same, old.addresses().next(), "an export's name or kind differs")?;
            for (old, new) in old.addresses().zip(new.addresses()) {
                Held { place: None, old, new }.sort(layout, &mut self.entries)?;
            }
        }
        Ok(())
    }

    /// Checks the addresses in `__text`, and gives the bytes of the original that may differ.
    pub fn check(&self, moves: &Correspondence<'_>) -> Check<Vec<Range<Addr>>> {
        for held in self.pointers.iter().chain(&self.entries) {
            held.require(moves.address(held.old))?;
        }
        for &(old, new) in &self.symbols.addresses {
            ensure(moves.may_name(old, new), old, "its symbol does not follow it")?;
        }
        self.differences.iter().try_for_each(|difference| check_difference(difference, moves))?;
        Ok(self.compared.iter().cloned().chain(self.differences.iter().map(bytes_of)).collect())
    }
}

impl Held {
    /// Checks it now if it is outside `__text`, and otherwise lists it.
    fn sort(self, layout: &Layout, list: &mut Vec<Self>) -> Check {
        match layout.forward(self.old) {
            None => list.push(self),
            expected => self.require(expected)?,
        }
        Ok(())
    }

    fn require(&self, expected: Option<Addr>) -> Check {
        match self.place {
            _ if expected == Some(self.new) => Ok(()),
            Some(place) => Err(wrong(place, "the pointer does not follow its target")),
            None => Err(wrong(self.old, "its export or entry point does not follow it")),
        }
    }
}

/// The readers skip the bits of a chain's links that have no meaning yet.
fn check_reserved_bits(image: &Image<'_>, fixups: &Fixups<'_>) -> Check {
    const IN_REBASE: u32 = 0x0007_f000;
    const IN_BIND: u32 = 0x0007_ffff;
    let rebases = fixups.rebases.iter().map(|rebase| (rebase.place, IN_REBASE));
    let mut links = rebases.chain(fixups.binds.iter().map(|bind| (bind.place, IN_BIND)));
    let are_clear = links.all(|(place, reserved)| image.word_at(place + 4).is_some_and(|high| high & reserved == 0));
    ensure(are_clear, None, "a chained fixup has a reserved bit set")
}

fn sorted_exports<'a>(image: &Image<'a>) -> Check<Vec<Export<'a>>> {
    let mut exports = runtime::exports(image)?;
    exports.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(exports)
}

fn differences(image: &Image<'_>, preserved: Option<&Preserved>, fixups: &Fixups<'_>) -> Check<Vec<DataTarget>> {
    let method = |place: Addr| {
        let referent = place.offset(field_at(image, place, 4)?);
        Some(DataTarget { place, size: 4, referent, addend: 0, subtrahend: Some(place) })
    };
    let relocated = preserved.iter().flat_map(|all| &all.data_targets).filter(|one| one.subtrahend.is_some());
    let methods = runtime::relative_methods(image, fixups)?.into_iter().filter_map(method);
    let mut all: Vec<_> = relocated.copied().chain(methods).collect();
    all.sort_by_key(|difference| difference.place);
    Ok(all)
}

pub fn bytes_of(difference: &DataTarget) -> Range<Addr> {
    difference.place..difference.place + difference.size.into()
}

fn field_at(image: &Image<'_>, place: Addr, size: u8) -> Option<i64> {
    match size {
        4 => image.word_at(place).map(|word| (word as i32).into()),
        _ => image.bytes_from(place)?.first_chunk().copied().map(i64::from_le_bytes),
    }
}

/// Where the new image says that a difference's referent is, given the new addresses of all else.
pub fn new_referent(
    difference: &DataTarget,
    [before, after]: [&Image<'_>; 2],
    moved: impl Fn(Addr) -> Option<Addr>,
) -> Option<Addr> {
    let &DataTarget { place, size, referent, subtrahend, .. } = difference;
    let change = field_at(after, moved(place)?, size)?.wrapping_sub(field_at(before, place, size)?);
    Some(referent.offset(change).offset(moved(subtrahend?)? - subtrahend?))
}

fn check_difference(difference: &DataTarget, moves: &Correspondence<'_>) -> Check {
    let &DataTarget { place, referent, addend, subtrahend, .. } = difference;
    let found = new_referent(difference, [moves.pair.before, moves.pair.after], |old| moves.address(old));
    ensure(found.is_some() && found == moves.address(referent), place, "the difference does not follow its ends")?;
    // An addend may count from either end, unless it only makes the field self-relative.
    let counts_in_code = addend != 0 && subtrahend != Some(place.offset(addend));
    let kept = !counts_in_code || subtrahend.into_iter().chain([referent]).all(|end| moves.is_whole_at(end));
    ensure(kept, place, "the difference has an offset into a function that changed inside")
}
