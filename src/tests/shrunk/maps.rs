//! Address maps that are well formed and false.
//!
//! The witness is an old address of which the mutant says something else than the true map, where the
//! new image shows that both cannot hold: the two lead to different bytes, or give it different fates.

use std::mem::{Discriminant, discriminant};
use std::ops::Range;

use fastrand::Rng;

use super::mutation::{Change, Kind, Mutant};
use crate::Addr;
use crate::arm64::NOP;
use crate::certificate::{Certificate, Fate, Row};
use crate::read::Image;

/// How many words at the start of a row are searched for a witness.
const SEARCHED_WORDS: usize = 16;

pub fn mutant(after: &Image<'_>, truth: &Certificate, kind: Kind, random: &mut Rng) -> Option<Mutant> {
    let mut lie = truth.clone();
    if kind == Kind::MapLine {
        let description = change_line(after, &mut lie, random)?;
        return Some(Mutant { change: Change::Map(lie), description });
    }
    // A row is chosen by its fate first, as most of them are `kept`.
    let fate = random.choice([Fate::Kept, Fate::Kept, Fate::Deleted, Fate::Outlined, FOLDED])?;
    let start = random.usize(..truth.rows.len());
    let index = (start..truth.rows.len()).find(|&at| discriminant(&truth.rows[at].fate) == discriminant(&fate))?;
    let how = change_rows(&mut lie.rows, index, kind, random)?;
    let near = index.saturating_sub(1)..(index + 2).min(lie.rows.len());
    let is_well_formed = lie.rows[near].is_sorted_by(|one, next| one.range().end <= next.old);
    let rows = [truth.rows.get(index), lie.rows.get(index)].into_iter().flatten();
    let places = rows.flat_map(|row| words(row.range()).take(SEARCHED_WORDS).chain([row.range().end.offset(-1)]));
    let witness = { places }.find(|&old| {
        let true_claim = Claim::of(after, truth, old);
        true_claim.is_some_and(Claim::has_content) && true_claim != Claim::of(after, &lie, old)
    });
    let description = format!("{:x?}: {how}, which is false of {}", truth.rows[index], witness?);
    is_well_formed.then_some(Mutant { change: Change::Map(lie), description })
}

const FOLDED: Fate = Fate::Folded { survivor: Addr(0) };

fn words(range: Range<Addr>) -> impl Iterator<Item = Addr> {
    (range.start.0..range.end.0).step_by(4).map(Addr)
}

fn step(random: &mut Rng) -> Option<i64> {
    Some(random.choice([1, 4, 4, 4, 8, 16, 4096])? * random.choice([-1, 1])?)
}

/// Says what it did.
fn change_rows(rows: &mut Vec<Row>, index: usize, kind: Kind, random: &mut Rng) -> Option<String> {
    let (step, other) = (step(random)?, *random.choice(rows.iter())?);
    match kind {
        Kind::RowDropped => drop(rows.remove(index)),
        Kind::RowsSwapped => {
            let partner = if random.bool() { index + 1 } else { random.usize(..rows.len()) };
            let new = rows[index].new;
            rows[index].new = std::mem::replace(&mut rows.get_mut(partner)?.new, new);
            return Some(format!("swapped with {}", rows[partner].old));
        }
        Kind::RowsShifted if random.bool() => {
            let count = random.usize(2..50);
            rows[index..].iter_mut().take(count).for_each(|row| row.new = row.new.offset(step));
            return Some(format!("{count} rows shifted by {step}"));
        }
        Kind::RowsShifted => {
            let [row, next] = rows[index..].first_chunk_mut()?;
            let (grown, shrunk) = (row.size.checked_add_signed(step)?, next.size.checked_add_signed(-step)?);
            (row.size, next.size, next.old) = (grown, shrunk, next.old.offset(step));
            next.new = next.new.offset(if next.fate == Fate::Kept { step } else { 0 });
            return (grown > 0 && shrunk > 0).then(|| format!("its end shifted by {step}"));
        }
        _ => {
            let row = &mut rows[index];
            match random.u8(..6) {
                0 => row.new = row.new.offset(step),
                1 => row.new = other.new,
                2 => row.old = row.old.offset(step),
                3 => row.size = row.size.checked_add_signed(step).filter(|&size| size > 0)?,
                4 => row.fate = Fate::Folded { survivor: other.old },
                _ => row.fate = random.choice([Fate::Kept, Fate::Deleted, Fate::Outlined])?,
            }
            return Some(format!("now {row:x?}"));
        }
    }
    Some("dropped".into())
}

/// Each of these lines has one true value.
fn change_line(after: &Image<'_>, lie: &mut Certificate, random: &mut Rng) -> Option<String> {
    match random.u8(..3) {
        0 => {
            lie.uuids.as_mut()?[random.usize(..2)] ^= 1 << random.u8(..128);
            Some(format!("uuids {:x?}", lie.uuids))
        }
        1 => {
            let edge = if random.bool() { &mut lie.bodies.start } else { &mut lie.bodies.end };
            let (old, step) = (*edge, 4 * random.i64(-16..16));
            *edge = old.offset(step);
            let mut passed = words(old.min(*edge)..old.max(*edge)).filter_map(|at| after.word_at(at));
            let is_false = passed.any(|word| !matches!(word, 0 | NOP)) && lie.bodies.start < lie.bodies.end;
            is_false.then(|| format!("bodies {:x?}", lie.bodies))
        }
        _ => {
            let rewrite = random.choice(lie.restored.iter_mut())?;
            // Another register is written.
            rewrite.original ^= random.u32(1..32);
            Some(format!("restored {} {:#x}", rewrite.place, rewrite.original))
        }
    }
}

/// What a map says of one old address, as far as the new image can tell two maps apart.
#[derive(Clone, Copy, PartialEq)]
struct Claim {
    fate: Discriminant<Fate>,
    /// What lies at its new address: a word of code, or a byte of data.
    content: Option<u32>,
    /// The word that the address of a folded function now leads to.
    entry: Option<u32>,
}

impl Claim {
    fn of(after: &Image<'_>, certificate: &Certificate, old: Addr) -> Option<Self> {
        let read = |at: Addr| match after.section_at(at)?.is_code() {
            true => after.word_at(Addr(at.0 & !3)),
            false => after.bytes_from(at)?.first().copied().map(u32::from),
        };
        let row = certificate.row_at(old)?;
        let entry = matches!(row.fate, Fate::Folded { .. }).then(|| read(row.new)).flatten();
        Some(Self { fate: discriminant(&row.fate), content: certificate.translate(old).and_then(read), entry })
    }

    /// A map need not account for padding.
    fn has_content(self) -> bool {
        !matches!(self.content, None | Some(0 | NOP))
    }
}
