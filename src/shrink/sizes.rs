//! The sizes of whole files, as their user will ship them, and the passes that came to nothing.
//!
//! A debug map is in the file only until `strip` runs, so whatever becomes of it is no saving.

use std::borrow::Cow;
use std::io::Write;

use flate2::Compression;
use flate2::write::DeflateEncoder;
use foldhash::HashSet;
use goblin::mach::load_command::LC_CODE_SIGNATURE;
use rayon::prelude::*;
use serde::Serialize;

use super::report::Report;
use super::slices::arm64_slice;
use crate::emit::{EncodedSymbols, share_names};
use crate::error::Result;
use crate::read::{Image, Symbol, Symbols};

/// The largest file whose compressed size is measured by default. Compressing takes several times as long as
/// shrinking.
const MAX_COMPRESSED_BY_DEFAULT: usize = 1 << 20;

/// Blocks of this size are deflated apart, so that threads can share the work.
pub(crate) const DEFLATE_BLOCK: usize = 256 << 10;

/// A size in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Change {
    /// In the input.
    pub before: u64,
    /// In the output.
    pub after: u64,
}

impl Change {
    /// The bytes saved, which are negative if the size grew.
    pub fn saved(self) -> i64 {
        self.before as i64 - self.after as i64
    }

    /// A size that stays as it is.
    pub(crate) fn none(size: u64) -> Self {
        Self { before: size, after: size }
    }
}

impl std::iter::Sum for Change {
    fn sum<I: Iterator<Item = Self>>(changes: I) -> Self {
        changes.fold(Self::default(), |sum, change| Self {
            before: sum.before + change.before,
            after: sum.after + change.after,
        })
    }
}

/// A pass that was asked for, and that the result does not have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Dropped {
    /// The name of its flag without the dashes, such as `outline`; `shrink` if the input was kept.
    pub pass: &'static str,
    /// Why, in a phrase.
    pub cause: String,
    /// Whether the result is smaller without the pass, so that no warning is due.
    #[serde(skip)]
    pub was_needless: bool,
}

impl Dropped {
    /// Notes that `pass` was dropped.
    pub fn new(pass: &'static str, cause: impl Into<String>) -> Self {
        Self { pass, cause: cause.into(), was_needless: false }
    }
}

/// What can be measured of two files without knowing how one became the other.
pub(super) struct Sizes {
    file: Change,
    shipped: Change,
    compressed: Option<Change>,
    slack: Change,
    local_symbols: u64,
}

impl Sizes {
    /// Measures both files. A large file is compressed only if `wanted` is set.
    pub fn measure(old: &[u8], new: &[u8], wanted: bool) -> Result<Self> {
        let (before, after) = (arm64_slice(old)?.1, arm64_slice(new)?.1);
        let has_debug_map = Symbols::parse(&before)?.iter().any(|symbol| symbol.is_stab());
        let shipped = |file, image| if has_debug_map { less_debug_map(file, image) } else { Ok(vec![file.into()]) };
        let (old_parts, new_parts) = rayon::join(|| shipped(old, &before), || shipped(new, &after));
        let (old_parts, new_parts) = (old_parts?, new_parts?);
        let total = |parts: &[Cow<[u8]>]| parts.iter().map(|part| part.len() as u64).sum();
        let deflated = |parts: &[Cow<[u8]>]| parts.iter().map(|part| deflated_size(part)).sum();
        let compressed = (wanted || old.len() <= MAX_COMPRESSED_BY_DEFAULT).then(|| {
            let (before, after) = rayon::join(|| deflated(&old_parts), || deflated(&new_parts));
            Change { before, after }
        });
        Ok(Self {
            file: Change { before: old.len() as u64, after: new.len() as u64 },
            shipped: Change { before: total(&old_parts), after: total(&new_parts) },
            compressed,
            slack: Change { before: slack(&before), after: slack(&after) },
            local_symbols: local_symbol_bytes(&after)?,
        })
    }
}

impl Report {
    pub(super) fn add_sizes(&mut self, Sizes { file, shipped, compressed, slack, local_symbols }: Sizes) {
        self.local_symbols = local_symbols;
        (self.file, self.shipped, self.compressed, self.slack) = (file, shipped, compressed, slack);
        if let Some(linkedit) = self.sections.get_mut("__LINKEDIT") {
            linkedit.before = (linkedit.before + shipped.before).saturating_sub(file.before);
            linkedit.after = (linkedit.after + shipped.after).saturating_sub(file.after);
        }
    }

    /// Whether the result is worth a new UUID, and so replaces its input.
    pub fn is_gain(&self) -> bool {
        self.pages_saved > 0 || self.stripped > 0 || self.reordered
    }

    /// The report for an input that is kept, because this result is no gain.
    pub(crate) fn of_kept_input(self) -> Self {
        let cause = format!("no page of 16 KiB would be saved, as the code would lose {} bytes", self.code.saved());
        let mut kept = Self::default();
        [kept.file, kept.shipped, kept.slack, kept.code] =
            [self.file, self.shipped, self.slack, self.code].map(|size| Change::none(size.before));
        kept.compressed = self.compressed.map(|size| Change::none(size.before));
        kept.dropped = [self.dropped, vec![Dropped::new("shrink", cause)]].concat();
        (kept.preset, kept.local_symbols) = (self.preset, self.local_symbols);
        kept.unknown_ordered_names = self.unknown_ordered_names;
        (kept.rigid, kept.unknown_hot_names) = (self.rigid, self.unknown_hot_names);
        kept.functions = self.functions.into_iter().filter(|function| function.rigid.is_some()).collect();
        for function in &mut kept.functions {
            (function.new_address, function.size.after) = (function.address, function.size.before);
        }
        kept
    }
}

/// The bytes of the segments before `__LINKEDIT` that are in the file, and in no section or load command.
fn slack(image: &Image<'_>) -> u64 {
    let mapped =
        image.segments.iter().filter(|segment| segment.name != b"__LINKEDIT").map(|segment| segment.data.len());
    let sections = image.sections.iter().map(|section| section.data.len());
    mapped.sum::<usize>().saturating_sub(sections.sum::<usize>() + image.header.sizeofcmds as usize) as u64
}

fn local_symbol_bytes(image: &Image<'_>) -> Result<u64> {
    let symbols = Symbols::parse(image)?;
    let locals = symbols.iter().filter(|symbol| !symbol.is_stab() && !symbol.is_external());
    let mut counted = HashSet::default();
    let size = |symbol: Symbol| {
        size_of_val(&symbols.entries[0])
            + if counted.insert(symbol.name_offset) { symbols.name(&symbol).len() + 1 } else { 0 }
    };
    Ok(locals.map(size).sum::<usize>() as u64)
}

/// What would be left of `file` after `strip -S` on its slice `image`, as parts in no particular order.
fn less_debug_map<'a>(file: &'a [u8], image: &Image<'a>) -> Result<Vec<Cow<'a, [u8]>>> {
    let symbols = Symbols::parse(image)?;
    let kept: Vec<_> =
        symbols.iter().filter(|symbol| !symbol.is_stab()).map(|symbol| (symbols.name(&symbol), symbol)).collect();
    if kept.len() == symbols.entries.len() {
        return Ok(vec![file.into()]);
    }
    let EncodedSymbols { entries, strings } = share_names(&kept, symbols.strings.len());
    let (old_entries, signature) = (symbols.entries.as_flattened(), image.linkedit_data(LC_CODE_SIGNATURE)?);
    let removed = (old_entries.len() + symbols.strings.len()).saturating_sub(entries.len() + strings.len());
    // A signature is mostly a hash for each page, so it shrinks in proportion to the slice.
    let hashes = (signature.len() as u128 * removed as u128 / image.data.len() as u128) as usize;
    let hashes = &signature[signature.len().saturating_sub(hashes)..];

    let mut gone = [old_entries, symbols.strings, hashes].map(|part| {
        part.first().and_then(|first| file.element_offset(first)).map_or(0..0, |start| start..start + part.len())
    });
    gone.sort_by_key(|range| range.start);
    let (mut parts, mut from) = (vec![entries.into(), strings.into()], 0);
    for range in gone {
        parts.push(file[from..range.start.max(from)].into());
        from = from.max(range.end);
    }
    parts.push(file[from..].into());
    Ok(parts)
}

/// The size under deflate, in blocks of 256 KiB.
pub(crate) fn deflated_size(data: &[u8]) -> u64 {
    let size = |block: &[u8]| {
        let mut encoder = DeflateEncoder::new(std::io::sink(), Compression::default());
        encoder.write_all(block).and_then(|()| encoder.try_finish()).expect("a sink takes anything");
        encoder.total_out()
    };
    data.par_chunks(DEFLATE_BLOCK).map(size).sum()
}
