//! The distances between functions that the program may rely on, though no relocation records them.

use super::correspondence::Correspondence;
use super::frames::{Frame, Tables};
use super::function::Match;
use super::stored::StoredAddresses;
use super::{Check, ensure, within};
use crate::addr::Addr;
use crate::preserve::{Atom, Preserved};
use crate::read::runtime::for_each_bound_target;
use crate::read::swift_symbols;

const CHANGED: &str = "a distance that the assembler may have used has changed";

pub fn check(
    moves: &Correspondence<'_>,
    matches: &[Option<Match>],
    stored: &StoredAddresses,
    frames: &Tables<'_>,
) -> Check {
    check_offsets(moves)?;
    check_atoms(moves)?;
    check_start(moves)?;
    for span in &moves.pair.old.unmarked.spans {
        let moved = moved_by(moves, span.start);
        ensure(moved.is_some() && moved == moved_by(moves, span.end), span.start, CHANGED)?;
    }
    let swift = swift_symbols(moves.pair.before)?;
    let undescribed = |at: Addr| frames.describe(at).frame == Frame::Missing && swift.binary_search(&at).is_err();
    let mut taken = taken_functions(moves, matches, stored);
    let old = &moves.pair.old;
    let may_be_assembly = |start: Addr| {
        let function = old.function_at(start).map_or(start..start, |(number, _)| old.function(number));
        moves.pair.preserved.is_some() || old.unmarked.may_be_assembly(moves.pair.before, function)
    };
    taken.retain(|&start| undescribed(start) && may_be_assembly(start));
    // Compilers other than Swift's usually emit unwind data. So a function that has none, and whose address is taken,
    // may be data.
    for &start in &taken {
        ensure(moves.address(start + 1).is_some(), start, "code that may hold data has changed inside")?;
    }
    moves.pair.preserved.map_or(Ok(()), |preserved| check_rows(moves, preserved, &taken, undescribed))
}

fn moved_by(moves: &Correspondence<'_>, old: Addr) -> Option<i64> {
    moves.address(old).map(|new| new - old)
}

/// The object and the section in it that an atom comes from.
fn origin(atom: &Atom) -> (u32, u8) {
    (atom.owner, atom.section)
}

/// `section$start$__TEXT$__text` has the address of the first function, and has to stay the start of all code.
fn check_start(moves: &Correspondence<'_>) -> Check {
    let (old, new) = (moves.pair.data.old_text.start, moves.pair.data.new_text.start);
    let is_bound = moves.pair.data_facts().is_some_and(|facts| facts.bounds.contains(&old));
    ensure(!is_bound || moves.address(old) == Some(new), old, "the program takes this for the start of __text")
}

/// A pointer that is a function plus an offset relies on all the code that the offset spans.
fn check_offsets(moves: &Correspondence<'_>) -> Check {
    let pair = moves.pair;
    let pointers = pair
        .preserved
        .iter()
        .flat_map(|preserved| &preserved.data_targets)
        .filter(|target| target.subtrahend.is_none());
    let mut sums: Vec<_> =
        pointers.filter(|target| target.addend != 0).map(|target| (target.referent, target.addend)).collect();
    if pair.fixups.binds.iter().any(|bind| bind.addend != 0) {
        for_each_bound_target(pair.before, pair.fixups, |export, addend| sums.push((export, addend)))?;
    }
    let text = &pair.data.old_text;
    sums.into_iter().filter(|&(symbol, addend)| addend != 0 && text.contains(&symbol)).try_for_each(
        |(symbol, addend)| {
            let (moved, sum) = (moved_by(moves, symbol), symbol.offset(addend));
            let together =
                moved.is_some() && moves.is_whole_at(symbol) && (!text.contains(&sum) || moved == moved_by(moves, sum));
            ensure(together, symbol, "a pointer counts an offset from here, and that distance has changed")
        },
    )
}

/// Checks that atoms keep their alignment, and that the atoms of one section of assembly keep their distances.
fn check_atoms(moves: &Correspondence<'_>) -> Check {
    let (pair, mut last) = (moves.pair, None);
    for atom in pair.old.atoms_in(&pair.data.old_text) {
        let is_assembly = pair.is_assembly(atom);
        let Some(moved) = moved_by(moves, atom.addr) else {
            ensure(!is_assembly, atom.addr, "code that may hold data is gone")?;
            last = None;
            continue;
        };
        let align = if is_assembly { atom.align.max(atom.section_align) } else { atom.align };
        ensure(moved.trailing_zeros() >= align.into(), atom.addr, "it has lost its alignment")?;
        let follows = !is_assembly || last.is_none_or(|(other, distance)| other != origin(atom) || distance == moved);
        let (function, last_byte) =
            (|at| pair.old.function_at(at).map(|(number, _)| number), atom.range().end.offset(-1));
        let holds_together = function(atom.addr) == function(last_byte) || moved_by(moves, last_byte) == Some(moved);
        ensure(follows && holds_together, atom.addr, CHANGED)?;
        last = Some((origin(atom), moved));
    }
    Ok(())
}

/// The starts of the functions in `__text` whose addresses the image builds or holds, ascending.
fn taken_functions(moves: &Correspondence<'_>, matches: &[Option<Match>], stored: &StoredAddresses) -> Vec<Addr> {
    let built = matches.iter().flatten().flat_map(|found| &found.taken).copied();
    let held = stored.pointers.iter().map(|pointer| pointer.old);
    let all = built.chain(held).chain(stored.differences.iter().map(|difference| difference.referent));
    let starts_function = |at: &Addr| {
        moves.pair.data.old_text.contains(at) && moves.pair.old.function_at(*at).is_some_and(|(_, offset)| offset == 0)
    };
    let mut starts: Vec<_> = all.filter(starts_function).collect();
    starts.sort_unstable();
    starts.dedup();
    starts
}

/// Neighbouring atoms with neither hints nor unwind data may be a table of slots, which the program reaches by
/// arithmetic from the address of one. Checks that such atoms keep their distances.
fn check_rows(
    moves: &Correspondence<'_>,
    preserved: &Preserved,
    taken: &[Addr],
    undescribed: impl Fn(Addr) -> bool,
) -> Check {
    let is_slot = |atom: &Atom| {
        !moves.pair.is_assembly(atom)
            && undescribed(atom.addr)
            && within(&preserved.hints, &atom.range(), |hint| hint.first()).is_empty()
    };
    let atoms = if taken.is_empty() { &[] } else { moves.pair.old.atoms_in(&moves.pair.data.old_text) };
    let rows = atoms.chunk_by(|one, next| origin(one) == origin(next) && is_slot(one) && is_slot(next));
    for row in rows.filter(|row| row.len() > 1 && row.iter().any(|atom| taken.binary_search(&atom.addr).is_ok())) {
        let moved = moved_by(moves, row[0].addr);
        row.iter().try_for_each(|atom| ensure(moved_by(moves, atom.addr + 1) == moved, atom.addr, CHANGED))?;
    }
    Ok(())
}
