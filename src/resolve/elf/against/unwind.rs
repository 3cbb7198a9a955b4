//! Where the linker put each object's unwind entries.
//!
//! The linker sorts all entries into one table, and drops a section's entries if they only repeat the one
//! before them. The map shows none of that, so we look up a section's first function in the table.

use super::Linked;
use super::check::Verdict;
use super::image::{Image, start};
use crate::addr::Addr;
use crate::reloc::elf_arm::PREL31;
use crate::resolve::elf::file::{SHT_ARM_EXIDX, word_at};
use crate::resolve::elf::program::{Definition, SectionId};

const ENTRY_SIZE: usize = 8;

/// The image's table.
#[derive(Default)]
pub(super) struct Unwind {
    /// An index among the map's outputs.
    pub output: usize,
    /// Each entry's function, address and second word, sorted.
    entries: Vec<(Addr, Addr, u32)>,
}

impl Unwind {
    pub fn new(image: &Image) -> Self {
        let Some(output) = image.outputs.iter().position(|output| output.header.sh_type == SHT_ARM_EXIDX) else {
            return Self::default();
        };
        let table = &image.outputs[output];
        let entry = |offset: usize| {
            let place = start(table) + offset as u64;
            (
                place.offset(PREL31.field.decode(word_at(table.data, offset).into())),
                place,
                word_at(table.data, offset + 4),
            )
        };
        let mut entries: Vec<_> = (0..table.data.len()).step_by(ENTRY_SIZE).map(entry).collect();
        entries.sort_unstable();
        Self { output, entries }
    }
}

impl Linked<'_> {
    /// The address of an input section's entries.
    pub(super) fn place_unwind_entries(&self, section: SectionId) -> Result<Addr, Verdict> {
        let first = self.program.sites(section).flatten().find(|site| site.offset == 0 && site.is(&PREL31));
        let first = first.ok_or(Verdict::Dead)?;
        let Definition::InSection(code, offset) = self.program.symbols[first.symbol].definition else {
            return Err(Verdict::Dead);
        };
        let code = self.rows[code].ok_or(Verdict::Dead)?.section;
        let function = (code.addr + offset.into()).offset(first.addend);
        let data = self.program.sections[section].data;

        let (before, rest) =
            self.unwind.entries.split_at(self.unwind.entries.partition_point(|entry| entry.0 < function));
        let own = rest.iter().take_while(|entry| entry.0 == function).last();
        // An entry that points into `.ARM.extab` has bit 31 clear, is not 1, and is never dropped.
        let repeats = |word: u32| {
            (word >> 31 == 1 || word == 1) && data.chunks(ENTRY_SIZE).all(|entry| word_at(entry, 4) == word)
        };
        match (own, before.last()) {
            _ if code.size == 0 => Err(Verdict::Dead),
            (Some(&(_, place, _)), _) => Ok(place),
            (None, Some(&(earlier, _, word))) if repeats(word) && self.image.starts.contains(&Addr(earlier.0 & !1)) => {
                Err(Verdict::Dead)
            }
            (None, _) => Err(self.differs(&first, function, "the unwind table has no entry for this function")),
        }
    }
}
