//! The sections, cut wherever something starts.
//!
//! A symbol table gives no sizes, and linkers drop the labels of private constants. So the bytes after a
//! named constant may be its own, or a string or a jump table of some function. References tell
//! the two apart: what code or a pointer addresses is taken to be a thing of its own.

use rayon::prelude::*;

use super::labels::Labels;
use super::references::{Kind, Reference};
use super::sections::{Content, Offset, Part, Sections};

/// [`Pieces::index`] has one entry for each block of this many bytes.
const BLOCK_SIZE: Offset = 256;

/// Why a piece starts. Of several reasons at one place, the first in this list wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Start {
    Named,
    UnnamedFunction,
    /// A string, a slot, a constant or a table that belongs to whoever refers to it.
    Anonymous,
    /// A few bytes that code loads. They may be a literal, or a field of the piece before them.
    Accessed,
    /// The rest of a piece that an `Accessed` piece interrupted.
    Resumed,
}

/// Each piece runs to the next, or to the end of its section.
pub struct Pieces {
    /// Ascending.
    pub starts: Vec<(Offset, Start)>,
    /// For each piece, the index of the piece that it resumes, or else its own index.
    pub heads: Vec<u32>,
    /// For each block, how many pieces start before it.
    index: Vec<u32>,
}

impl Pieces {
    pub fn cut(sections: &Sections, labels: &Labels, references: &[Reference]) -> Self {
        let mut starts: Vec<_> = labels.named.iter().map(|(offset, _)| (*offset, Start::Named)).collect();
        starts.extend(labels.unnamed_functions.iter().map(|&offset| (offset, Start::UnnamedFunction)));
        starts.extend(labels.anonymous.iter().map(|&offset| (offset, Start::Anonymous)));
        for part in &sections.parts {
            starts.extend(evident_starts(part).into_iter().map(|offset| (offset, Start::Anonymous)));
        }
        add_referenced(&mut starts, sections, labels, references);
        starts.par_sort_unstable_by_key(|&(offset, start)| u64::from(offset) << 8 | start as u64);
        starts.dedup_by_key(|(offset, _)| *offset);

        let mut interrupted = 0;
        let head = |(piece, &(_, start)): (u32, &(Offset, Start))| match start {
            Start::Resumed => interrupted,
            Start::Accessed => piece,
            _ => {
                interrupted = piece;
                piece
            }
        };
        let heads = (0..).zip(&starts).map(head).collect();
        let mut index = Vec::new();
        for (piece, (offset, _)) in (0..).zip(&starts) {
            index.resize(index.len().max((offset / BLOCK_SIZE) as usize + 1), piece);
        }
        Self { starts, heads, index }
    }

    /// The piece that holds an offset in a section.
    #[inline]
    pub fn at(&self, offset: Offset) -> usize {
        let first = self.index.get((offset / BLOCK_SIZE) as usize).map_or(self.starts.len(), |&first| first as usize);
        first + self.starts[first..].iter().take_while(|(start, _)| *start <= offset).count() - 1
    }
}

/// The starts that follow from a section's format, such as that of each slot or string.
fn evident_starts(part: &Part) -> Vec<Offset> {
    let every = |size: u32| part.range.clone().step_by(size as usize).collect();
    match part.content {
        Content::Slots(size) => every(size),
        Content::PointerList => every(8),
        Content::RelativeList => every(4),
        Content::Data if part.section.name.starts_with(b"__objc_") && part.section.name.ends_with(b"refs") => every(8),
        Content::Strings => {
            // The zeros that align a string stay with the one before it.
            let data = part.section.data;
            let ends = memchr::memchr_iter(0, data).filter(|&zero| data.get(zero + 1).is_some_and(|&next| next != 0));
            [0].into_iter().chain(ends.map(|zero| zero + 1)).map(|at| part.range.start + at as Offset).collect()
        }
        _ => vec![part.range.start],
    }
}

fn add_referenced(starts: &mut Vec<(Offset, Start)>, sections: &Sections, labels: &Labels, references: &[Reference]) {
    let may_hold_anonymous = |part: &Part| match part.content {
        Content::Unwinding => true,
        // Every variable that can be written has a name, unless that was stripped.
        Content::Data if labels.has_locals && part.section.name == b"__data" => false,
        Content::Data => !labels.is_complete,
        _ => false,
    };
    let target = |reference: &Reference| match reference.kind {
        _ if !may_hold_anonymous(sections.at(reference.to)) => None,
        Kind::Address => Some((reference.to, None)),
        Kind::Access(width) => Some((reference.to, Some(width))),
        Kind::Guess => None,
    };
    let mut targets: Vec<_> = references.par_iter().filter_map(target).collect();
    targets.par_sort_unstable();
    targets.dedup();
    let mut named = labels.named.iter().map(|(offset, _)| *offset).peekable();
    for (offset, width) in targets {
        let part = sections.at(offset);
        let symbol = std::iter::from_fn(|| named.next_if(|&start| start <= offset)).last();
        // The linker kept the symbol, so something uses it. If not by its start, then by the first
        // address after that, as a vtable is used by its third slot.
        if symbol.is_some_and(|start| start >= part.range.start) {
            continue;
        }
        match width {
            None => starts.push((offset, Start::Anonymous)),
            Some(width) => {
                let end = offset.checked_add(width.into()).filter(|end| part.range.contains(end));
                starts.push((offset, Start::Accessed));
                starts.extend(end.map(|end| (end, Start::Resumed)));
            }
        }
    }
}
