//! Finds the words that differ between two versions of a slice, and knows which fields are allowed to differ.

use std::ops::Range;

use goblin::mach::load_command::{LC_CODE_SIGNATURE, LC_SYMTAB, LC_UUID, SymtabCommand};
use goblin::mach::symbols::{N_OSO, SIZEOF_NLIST_64};
use rayon::prelude::*;

use super::report::{Fault, Note};
use crate::error::Result;
use crate::patched::Patched;
use crate::read::{Image, Symbols};

const BLOCK: usize = 256;
const BLOCKS_PER_TASK: usize = 4096;

/// An aligned word of the new version that differs from the original.
#[derive(Clone, Copy)]
pub struct Difference {
    pub offset: usize,
    pub word: u32,
}

/// The differences between two files, as far as the shorter one goes, ascending.
pub fn compare(before: &[u8], after: &[u8]) -> Vec<Difference> {
    let blocks = before.par_chunks(BLOCK).zip(after.par_chunks(BLOCK)).enumerate().with_min_len(BLOCKS_PER_TASK);
    let unequal = blocks.filter(|(_, (old, new))| old != new);
    unequal.flat_map_iter(|(index, (old, new))| differences(index * BLOCK, old, new)).collect()
}

/// The differences of a patched view before `end`, ascending.
pub fn compare_patched(after: &Patched<'_>, end: usize) -> Vec<Difference> {
    let (mut found, mut buffer, mut done) = (Vec::new(), Vec::new(), 0);
    for (offset, bytes) in after.patches_in(0..end) {
        let words = (offset / 4 * 4).max(done)..(offset + bytes.len()).next_multiple_of(4).min(end);
        let new = if words == (offset..offset + bytes.len()) { bytes } else { after.read(words.clone(), &mut buffer) };
        found.extend(differences(words.start, &after.base()[words.clone()], new));
        done = words.end;
    }
    found
}

fn differences<'a>(start: usize, old: &'a [u8], new: &'a [u8]) -> impl Iterator<Item = Difference> + 'a {
    let value = |bytes: &[u8]| match bytes.first_chunk() {
        Some(&word) => u32::from_le_bytes(word),
        None => bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)),
    };
    let words = old.chunks(4).zip(new.chunks(4)).map(move |(old, new)| (value(old), value(new))).enumerate();
    let unequal = words.filter(|(_, (old, new))| old != new);
    unequal.map(move |(index, (_, word))| Difference { offset: start + index * 4, word })
}

/// The fields outside the code that may differ.
pub struct Allowance<'a> {
    fields: Vec<(Range<usize>, Note)>,
    symbols: Symbols<'a>,
    symbols_offset: usize,
}

impl<'a> Allowance<'a> {
    /// Allows the UUID and the modification times in the debug map to differ.
    pub fn new(image: &Image<'a>) -> Result<Self> {
        let uuid = image.command(LC_UUID).map(|command| (command.offset + 8..command.offset + 24, Note::NewUuid));
        let table = image.command(LC_SYMTAB).map(|command| command.parse::<SymtabCommand>()).transpose()?;
        let symbols_offset = table.map_or(0, |table| table.symoff as usize);
        Ok(Self { fields: uuid.into_iter().collect(), symbols: Symbols::parse(image)?, symbols_offset })
    }

    /// Also allows the fields that change when a signature is added or changes size.
    pub fn allow_resizing(&mut self, before: &Image<'_>, after: &Image<'_>) {
        let (Some(command), Some(segment)) = (after.command(LC_CODE_SIGNATURE), after.segment("__LINKEDIT")) else {
            return;
        };
        let mut allow = |offset: usize, len: usize| self.fields.push((offset..offset + len, Note::NewSignature));
        allow(command.offset + 12, 4); // datasize
        if segment.offset + segment.data.len() == after.data.len() && segment.size >= segment.data.len() as u64 {
            allow(segment.header_offset + 32, 8); // vmsize
            allow(segment.header_offset + 48, 8); // filesize
        }
        let appended = before.command(LC_CODE_SIGNATURE).is_none()
            && after.commands.len() == before.commands.len() + 1
            && after.commands.last().is_some_and(|last| last.offset == command.offset && last.bytes.len() == 16);
        if appended {
            allow(16, 8); // ncmds, sizeofcmds
            allow(command.offset, 16);
        }
    }

    /// What a difference at `offset` means, if it is allowed.
    pub fn note_for(&self, offset: usize) -> Option<Note> {
        let field = self.fields.iter().find(|(field, _)| field.contains(&offset)).map(|&(_, note)| note);
        field.or_else(|| {
            let within = offset.checked_sub(self.symbols_offset)?;
            let is_time = self.symbols.get(within / SIZEOF_NLIST_64)?.kind == N_OSO && within % SIZEOF_NLIST_64 >= 8;
            is_time.then_some(Note::NewDebugMapTime)
        })
    }
}

/// Groups the ascending `offsets` by the part of the file that they lie in, and gives one fault for each part.
pub fn faults(image: &Image<'_>, offsets: &[usize]) -> Vec<Fault> {
    let (mut faults, mut rest) = (Vec::new(), offsets);
    while let Some(&offset) = rest.first() {
        let Part { name, end } = part_at(image, offset);
        let count = rest.partition_point(|&offset| offset < end).max(1);
        let words = if count == 1 { "1 word differs".into() } else { format!("{count} words differ") };
        faults.push(Fault { offset: Some(offset), message: format!("{words} in {name}, from offset {offset:#x}") });
        rest = &rest[count..];
    }
    faults
}

/// Where the header and the load commands end.
pub fn commands_end(image: &Image<'_>) -> usize {
    size_of_val(&image.header) + image.header.sizeofcmds as usize
}

/// A section or other part of the file, and the offset at which it ends.
struct Part {
    name: String,
    end: usize,
}

/// The part of the file that holds `offset`.
fn part_at(image: &Image<'_>, offset: usize) -> Part {
    if offset < commands_end(image) {
        return Part { name: "the header and load commands".into(), end: commands_end(image) };
    }
    if let Some(section) = image.sections.iter().find(|s| (s.offset..s.offset + s.data.len()).contains(&offset)) {
        return Part { name: section.full_name(), end: section.offset + section.data.len() };
    }
    let next_section = image.sections.iter().map(|section| section.offset).filter(|&start| start > offset).min();
    let next_section = next_section.unwrap_or(usize::MAX);
    match image.segments.iter().find(|s| (s.offset..s.offset + s.data.len()).contains(&offset)) {
        Some(segment) => Part {
            name: segment.name.escape_ascii().to_string(),
            end: next_section.min(segment.offset + segment.data.len()),
        },
        None => Part { name: "no segment".into(), end: next_section },
    }
}
