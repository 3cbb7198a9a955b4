//! The addresses that an image stores outside its instructions and unwind tables: pointers, differences,
//! exports, entry points and symbols. Each is read from both images, and has to follow its target.

use std::ops::Range;

use goblin::mach::load_command::LC_DYLD_CHAINED_FIXUPS;

use super::correspondence::Correspondence;
use super::data::DataMap;
use super::linkedit::{SymbolPairs, compare_symbols};
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::preserve::{DataTarget, Preserved};
use crate::read::runtime::{self, Bind, EntryField, Export, ExportTarget, Fixups};
use crate::read::{Image, Section};

/// An address that the original stores, and what the new image has for it.
#[derive(Clone, Copy)]
pub struct StoredAddress {
    /// Where the original stores the address, unless that is in `__LINKEDIT` or the header.
    pub place: Option<Addr>,
    pub old: Addr,
    pub new: Addr,
}

pub struct StoredAddresses {
    pub pointers: Vec<StoredAddress>,
    /// Exports, entry points and initialisers.
    pub entries: Vec<StoredAddress>,
    pub symbols: SymbolPairs,
    /// Ascending by place.
    pub differences: Vec<DataTarget>,
    /// The bytes of the original whose meaning has been compared.
    compared: Vec<Range<Addr>>,
}

impl StoredAddresses {
    /// Pairs the entries of the two images, and checks that they differ in nothing but their addresses.
    pub fn read(
        [before, after]: [&Image<'_>; 2],
        data: &DataMap,
        preserved: Option<&Preserved>,
        [fixups, moved]: [&Fixups<'_>; 2],
    ) -> Check<Self> {
        let is_written_anew = |place: Addr| {
            before
                .sections
                .iter()
                .position(|one| one.range().contains(&place))
                .is_some_and(|index| data.is_rewritten(index))
        };
        let (symbols, mut differences) = (compare_symbols(before, after)?, differences(before, preserved, fixups)?);
        differences.retain(|difference| !is_written_anew(difference.place));
        let mut stored = Self { pointers: Vec::new(), entries: Vec::new(), symbols, differences, compared: Vec::new() };
        let chained = before.command(LC_DYLD_CHAINED_FIXUPS).is_some();
        stored.read_fixups(data, preserved, [fixups, moved], chained)?;
        if chained {
            check_reserved_bits(after, moved)?;
        }
        stored.read_entry_points(before, after)?;
        stored.read_exports(before, after)?;
        Ok(stored)
    }

    fn read_fixups(
        &mut self,
        data: &DataMap,
        preserved: Option<&Preserved>,
        [old, new]: [&Fixups<'_>; 2],
        chained: bool,
    ) -> Check {
        const COUNT_DIFFERS: &str = "the number of pointers that dyld fills in differs";
        // Folded constants share their pointers, so several old rebases may explain one new rebase.
        let (mut is_explained, mut next) = (vec![false; new.rebases.len()], 0);
        for old in &old.rebases {
            let place = data.field(old.place..old.place + 8).unwrap_or_default();
            if new.rebases.get(next).is_none_or(|new| new.place != place) {
                next = new.rebases.partition_point(|new| new.place < place);
            }
            let found = new.rebases.get(next).filter(|new| new.place == place);
            let new = found.ok_or_else(|| wrong(old.place, "a rebase differs"))?;
            // A pointer belongs to its symbol, wherever the addend carries it.
            let anchor = old.anchor(preserved.map_or(0, |preserved| preserved.addend_at(old.place)));
            self.pointers.push(StoredAddress {
                place: Some(old.place),
                old: anchor,
                new: old.anchor_of_moved(anchor, new),
            });
            self.explain(old.place..old.place + 8);
            (is_explained[next], next) = (true, next + 1);
        }
        ensure(!is_explained.contains(&false) && old.binds.len() == new.binds.len(), None, COUNT_DIFFERS)?;
        for (old, new) in old.binds.iter().zip(&new.binds) {
            let same = data.field(old.place..old.place + 8).is_some_and(|place| Bind { place, ..*old } == *new);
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

    fn read_entry_points(&mut self, before: &Image<'_>, after: &Image<'_>) -> Check {
        for (old, new) in runtime::entry_points(before)?.iter().zip(runtime::entry_points(after)?) {
            let holds = |section: &&Section<'_>| {
                old.field == EntryField::Offset32
                    && (section.offset..section.offset + section.data.len()).contains(&old.offset)
            };
            let place = before.sections.iter().find(holds).map(|one| one.addr + (old.offset - one.offset) as u64);
            place.into_iter().for_each(|place| self.explain(place..place + 4));
            self.entries.push(StoredAddress { place, old: old.addr, new: new.addr });
        }
        Ok(())
    }

    fn read_exports(&mut self, before: &Image<'_>, after: &Image<'_>) -> Check {
        let (old, new) = rayon::join(|| sorted_exports(before), || sorted_exports(after));
        let (old, new) = (old?, new?);
        ensure(old.len() == new.len(), None, "the number of exports differs")?;
        for (old, new) in old.iter().zip(&new) {
            let has_address = matches!(old.target, ExportTarget::Address(_) | ExportTarget::Resolver { .. });
            let same = old.name == new.name && old.flags == new.flags && (has_address || old.target == new.target);
            ensure(same, old.addresses().next(), "an export's name or kind differs")?;
            self.entries.extend(old.addresses().zip(new.addresses()).map(|(old, new)| StoredAddress {
                place: None,
                old,
                new,
            }));
        }
        Ok(())
    }

    /// Checks that each address follows its target, and returns the ranges of the original whose bytes may differ.
    pub fn check(&self, moves: &Correspondence<'_>) -> Check<Vec<Range<Addr>>> {
        for stored in self.pointers.iter().chain(&self.entries) {
            match stored.place {
                _ if moves.follows(stored.old, stored.new) => {}
                Some(place) => return Err(wrong(place, "the pointer does not follow its target")),
                None => return Err(wrong(stored.old, "its export or entry point does not follow it")),
            }
        }
        for &(old, new) in &self.symbols.addresses {
            ensure(moves.may_name(old, new), old, "its symbol does not follow it")?;
        }
        self.differences.iter().try_for_each(|difference| check_difference(difference, moves))?;
        Ok(self.compared.iter().cloned().chain(self.differences.iter().map(bytes_of)).collect())
    }
}

/// Checks the reserved bits of each chained fixup, since the readers ignore them.
fn check_reserved_bits(image: &Image<'_>, fixups: &Fixups<'_>) -> Check {
    const IN_REBASE: u32 = 0x0007_f000;
    const IN_BIND: u32 = 0x0007_ffff;
    let rebases = fixups.rebases.iter().map(|rebase| (rebase.place, IN_REBASE));
    let mut links = rebases.chain(fixups.binds.iter().map(|bind| (bind.place, IN_BIND)));
    let are_clear = links.all(|(place, reserved)| image.word_at(place + 4).is_some_and(|high| high & reserved == 0));
    ensure(are_clear, None, "a chained fixup has a reserved bit set")
}

pub fn sorted_exports<'a>(image: &Image<'a>) -> Check<Vec<Export<'a>>> {
    let mut exports = runtime::exports(image)?;
    exports.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(exports)
}

/// The fields that hold the distance between two addresses, ascending by place.
pub fn differences(image: &Image<'_>, preserved: Option<&Preserved>, fixups: &Fixups<'_>) -> Check<Vec<DataTarget>> {
    let method = |place: Addr| {
        let referent = place.offset(field_at(image, place, 4)?);
        Some(DataTarget { place, size: 4, referent, addend: 0, subtrahend: Some(place) })
    };
    let relocated =
        preserved.iter().flat_map(|preserved| &preserved.data_targets).filter(|target| target.subtrahend.is_some());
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
