//! Recovers the targets of a link from its map and the objects that the map names.

use std::ops::Range;
use std::path::Path;

use foldhash::HashSet;
use rayon::prelude::*;

use super::data::DataFacts;
use super::link::{
    Derived, Files, FinishedLink, MapLayout, Piece, Placed, Replayed, STALE, Treatment, Verdict, beside_map,
    is_made_by_linker,
};
use super::targets::PackedTargets;
use super::unnamed;
use super::{Atom, DataTarget, Hint, InstructionField, InstructionTarget, Owner, Preserved, Purpose, Rewrite};
use crate::addr::Addr;
use crate::arm64::NOP;
use crate::error::{Context, Result, bail, in_order};
use crate::read::input::Input;
use crate::read::link_map::LinkMap;
use crate::read::runtime::Fixups;
use crate::read::{Image, Symbols, is_rust_name};
use crate::reloc::{Origin, Via};

/// What one object contributes to a [`Preserved`].
#[derive(Default)]
struct Share {
    atoms: Vec<Atom>,
    hints: Vec<Hint>,
    data_targets: Vec<DataTarget>,
    rewrites: Vec<Rewrite>,
    unnamed_data: Vec<Range<Addr>>,
    targets: PackedTargets,
    data: DataFacts,
}

pub(super) fn load(image: &Image, fixups: &Fixups, path: &Path, purpose: Purpose) -> Result<Preserved> {
    let text = Input::open(path)?;
    let map = LinkMap::parse(&text).in_file(path)?;
    let layout = MapLayout::new(image, &map).in_file(path)?;
    let files = Files::open(&layout, |object| beside_map(path, object), true)?;
    let (mut preserved, shares) = replay(&FinishedLink::new(&layout, &files, fixups)?, path, purpose)?;
    // Unmapping the objects takes about as long as merging, so the two run in parallel.
    let merged = || {
        preserved.merge_shares(shares, purpose);
        check_coverage(image, &preserved)
    };
    rayon::join(merged, || drop(files)).0.in_file(path)?;
    Ok(preserved)
}

/// Checks every object against the image. Returns the lists that concern the whole link, and what each
/// object contributes to the other lists.
fn replay(link: &FinishedLink, map: &Path, purpose: Purpose) -> Result<(Preserved, Vec<Share>)> {
    let objects: Vec<_> = link.placed().collect();
    let share = |(owner, &(file, placed))| Share::of(link, placed, owner as u32, purpose).context(|| link.name(file));
    let shares = || in_order(objects.par_iter().with_max_len(4).enumerate().map(share));
    let owner = |&(file, placed): &(usize, &Placed)| Owner {
        name: link.name(file),
        subsections: placed.object.has_subsections(),
    };
    let (shares, (owners, folded_data)) =
        rayon::join(shares, || (objects.iter().map(owner).collect(), check_folded_data(link)));
    let shares = shares?;
    folded_data.in_file(map)?;
    let unnamed_data = unnamed::unshared(link, merge(&shares, |share| &share.unnamed_data, |range| range.start));
    Ok((Preserved { owners, synthesized: link.synthesized.clone(), unnamed_data, ..Preserved::default() }, shares))
}

impl Preserved {
    fn merge_shares(&mut self, mut shares: Vec<Share>, purpose: Purpose) {
        shares.sort_by_cached_key(|share| share.atoms.first().map(|atom| atom.addr));
        let shares = &shares[..];
        rayon::scope(|scope| {
            scope.spawn(|_| self.atoms = merge(shares, |share| &share.atoms, |atom| (atom.addr, atom.size)));
            scope.spawn(|_| self.hints = merge(shares, |share| &share.hints, |&hint| hint));
            scope.spawn(|_| self.data_targets = merge(shares, |share| &share.data_targets, |target| target.place));
            scope.spawn(|_| self.rewrites = merge(shares, |share| &share.rewrites, |rewrite| rewrite.place));
            let data = move || DataFacts::merge(shares.iter().map(|share| &share.data));
            self.data = (purpose == Purpose::Moving).then(data);
            let targets = || PackedTargets::merge(shares.iter().map(|share| &share.targets));
            self.instruction_targets = (purpose == Purpose::Moving).then(targets);
        });
    }
}

/// Merges one list from every object's share, sorted and without repeats.
fn merge<T: Clone + Send, K: Ord>(
    shares: &[Share],
    list: impl Fn(&Share) -> &Vec<T>,
    key: impl Fn(&T) -> K + Sync,
) -> Vec<T> {
    let mut merged = shares.iter().map(|share| &list(share)[..]).collect::<Vec<_>>().concat();
    if !merged.is_sorted_by(|a, b| key(a) < key(b)) {
        merged.par_sort_by_key(&key);
        merged.dedup_by_key(|item| key(item));
    }
    merged
}

/// Whether rustc named every function of an object's section. Hints alone cannot show that such a section was compiled,
/// since a Rust codegen unit is often so small that it builds no address and so has no hint.
fn holds_only_rust(symbols: &Symbols<'_>, section: usize) -> bool {
    let own = symbols.iter().filter(|symbol| usize::from(symbol.section) == section + 1);
    let mut names = own.filter_map(|symbol| symbols.label(&symbol)).map(|(_, name)| name).peekable();
    names.peek().is_some() && names.all(is_rust_name)
}

impl Share {
    fn of<'a>(link: &FinishedLink<'a>, placed: &Placed<'a>, owner: u32, purpose: Purpose) -> Result<Self> {
        let mut share = Self::default();
        let (mut targets, mut constants) = (Vec::new(), unnamed::Constants::new(placed));
        let mut compiled_sections = share.take_hints(placed)?;
        for (index, section) in placed.object.image.sections.iter().enumerate() {
            compiled_sections[index] =
                compiled_sections[index] || section.is_code() && holds_only_rust(&placed.object.symbols, index);
        }
        if purpose == Purpose::Moving {
            share.data = DataFacts::of_object(link.image, placed, link.bounds_named_by(placed));
        }
        link.replay(placed, |replayed| {
            check_match(placed, replayed, &share.hints)?;
            if replayed.is_code {
                let section = replayed.piece.section;
                let section_align = placed.object.image.sections[section].header.align;
                let align = section_align
                    .min(replayed.piece.range.start.trailing_zeros())
                    .min(replayed.addr.0.trailing_zeros());
                share.atoms.push(Atom {
                    addr: replayed.addr,
                    size: replayed.ours.len() as u32,
                    owner,
                    section: section as u8,
                    align: align as u8,
                    section_align: section_align.min(31) as u8,
                    section_is_compiled: compiled_sections[section],
                });
                share.rewrites.extend_from_slice(replayed.rewrites);
            }
            targets.clear();
            for field in replayed.fields {
                let target = share.take_target(link.image, field)?;
                if purpose == Purpose::Moving {
                    targets.extend(target);
                    share.data.note(field);
                    constants.note(&field.relocation, replayed.is_code);
                }
            }
            share.targets.extend(&targets);
            Ok(())
        })?;
        if purpose == Purpose::Moving {
            share.unnamed_data = constants.unnamed()?;
        }
        Ok(share)
    }

    /// Keeps the hints that lie within one live atom. Returns, for each section, whether it has any hint.
    fn take_hints(&mut self, placed: &Placed) -> Result<Vec<bool>> {
        let sections = &placed.object.image.sections;
        let mut hinted_sections = vec![false; sections.len()];
        // Hints come function by function, so each is usually in the same piece as the one before.
        let (mut bounds, mut slide, mut near, mut sorted) = (Addr(0)..Addr(0), None, 0, 0);
        for hint in placed.object.hints()? {
            let hint = hint?;
            if !bounds.contains(&hint.first()) {
                let piece = placed.piece_near(hint.first(), &mut near);
                let Some(piece) = piece.filter(|piece| sections[piece.section].is_code()) else { continue };
                hinted_sections[piece.section] = true;
                bounds = placed.own_addresses(piece);
                slide = piece.live_addr().map(|addr| addr - bounds.start);
                // Sorting each piece's hints is quicker than one large sort, and usually leaves the final
                // sort nothing to do.
                self.hints[sorted..].sort_unstable();
                sorted = self.hints.len();
            }
            let moved = slide.filter(|_| hint.is_inside(&bounds)).map(|slide| hint.moved(slide));
            self.hints.extend(moved.filter(|hint| hint.first().0.is_multiple_of(4)));
        }
        self.hints[sorted..].sort_unstable();
        self.hints.sort_unstable();
        Ok(hinted_sections)
    }

    /// Stores the target of a data field in `self`, or returns the target of an instruction.
    #[inline]
    fn take_target(&mut self, image: &Image, derived: &Derived) -> Result<Option<InstructionTarget>> {
        let &Derived { place, kind, addend, origin, relocation, .. } = derived;
        let Some(referent) = derived.referent else { return Ok(None) };
        let field = match kind.formula.origin {
            _ if kind.via == Via::Branch => InstructionField::Branch26,
            Origin::Page => InstructionField::Page21,
            Origin::OwnPage => InstructionField::PageOff12,
            _ => {
                let subtrahend = if relocation.pcrel { Some(place) } else { origin };
                let near_code = |addr| image.section_at(addr).is_none_or(|section| section.is_code());
                let is_kept = match subtrahend {
                    Some(_) => relocation.pcrel || relocation.subtrahend.is_some(),
                    None => {
                        relocation.subtrahend.is_none() && (near_code(referent) || near_code(referent.offset(addend)))
                    }
                };
                self.data_targets.extend(is_kept.then_some(DataTarget {
                    place,
                    size: relocation.size,
                    referent,
                    addend,
                    subtrahend,
                }));
                return Ok(None);
            }
        };
        if !place.0.is_multiple_of(4) {
            bail!(Malformed, "the relocated instruction at {place} is misaligned");
        }
        Ok(Some(InstructionTarget { place, target: referent.offset(addend), field }))
    }
}

/// Fails if a replayed piece differs from the image, and says where.
fn check_match(placed: &Placed, replayed: &Replayed, hints: &[Hint]) -> Result<()> {
    let describe =
        |place: Addr| placed.describe(replayed.piece, replayed.piece.range.start + (place - replayed.addr) as u64);
    if let Some(&place) = replayed.other_differences.first() {
        let is_hinted = hints.iter().any(|hint| hint.places().any(|own| own == place));
        let advice = if is_hinted { "; if the object is unchanged, the linker applied a false hint there" } else { "" };
        bail!(Mismatch, "{STALE}: {} differs, at {place}{advice}", describe(place));
    }
    if let Some(field) = replayed.fields.iter().find(|field| field.verdict == Verdict::Differs) {
        let (place, referent) = (field.place, placed.referent_name(field.relocation.referent).escape_ascii());
        bail!(Mismatch, "{STALE}: {} refers to {referent}, but the image at {place} does not", describe(place));
    }
    Ok(())
}

/// Checks that no atoms overlap, and that all code outside them is padding or was written by the linker.
fn check_coverage(image: &Image, preserved: &Preserved) -> Result<()> {
    let mut ranges: Vec<_> =
        preserved.atoms.iter().map(Atom::range).chain(preserved.synthesized.iter().cloned()).collect();
    ranges.sort_by_key(|range| range.start);
    for section in image.sections.iter().filter(|section| section.is_code() && !is_made_by_linker(section)) {
        let (mut covered, end) = (section.addr, section.addr + section.data.len() as u64);
        let inside = ranges.iter().filter(|range| section.range().contains(&range.start));
        for next in inside.cloned().chain([end..end]) {
            let Some(gap) = section.data.get((covered - section.addr) as usize..(next.start - section.addr) as usize)
            else {
                bail!(Mismatch, "atoms overlap at {}: the map is damaged, or an object has changed", next.start);
            };
            if !gap.rchunks(4).all(|word| word == NOP.to_le_bytes() || word.iter().all(|&byte| byte == 0)) {
                bail!(Mismatch, "the map gives no object for the code at {covered}: it is truncated or damaged");
            }
            covered = next.end;
        }
    }
    Ok(())
}

/// Checks that each piece of data whose rows have no size was folded into a live copy. Without this check,
/// a damaged row would hide that data's references to code.
fn check_folded_data(link: &FinishedLink) -> Result<()> {
    let mut live: Option<HashSet<Addr>> = None;
    let all_live = || link.placed().flat_map(|(_, placed)| &placed.pieces).filter_map(Piece::live_addr).collect();
    for (_, placed) in link.placed() {
        for piece in placed.pieces.iter().filter(|piece| !piece.is_live && !piece.is_weak && piece.size() > 0) {
            let section = &placed.object.image.sections[piece.section];
            let may_refer = !section.is_code() && section.header.nreloc > 0;
            let Some(addr) = piece.addr.filter(|_| may_refer && placed.treatments[piece.section] == Treatment::Copied)
            else {
                continue;
            };
            if !live.get_or_insert_with(all_live).contains(&addr) {
                bail!(Mismatch, "the map gives {} no size: it is damaged", placed.describe(piece, piece.range.start));
            }
        }
    }
    Ok(())
}
