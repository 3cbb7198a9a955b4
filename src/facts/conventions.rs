//! Finds code that does not follow the usual calling convention.

use goblin::mach::constants::VM_PROT_EXECUTE;
use rayon::prelude::*;

use super::addresses::Tracer;
use super::{Facts, Reason, Sources};
use crate::arm64::{Family, Flow, Reg, uses_as_address};
use crate::read::input::warm;
use crate::read::{Code, Image, Pos, Section};

/// The prefixes of the names that compilers and linkers give to data sections in `__TEXT`.
const DATA_NAMES: [&[u8]; 9] = [
    b"__const",
    b"__cstring",
    b"__eh_frame",
    b"__gcc_except_tab",
    b"__literal",
    b"__objc_",
    b"__swift",
    b"__unwind_info",
    b"__ustring",
];

/// Whether `section` may hold code although it is not marked as code. ld64 marks a section as data unless
/// the assembly declared it to hold nothing but instructions.
pub fn may_hide_code(image: &Image<'_>, section: &Section<'_>) -> bool {
    image.segments[section.segment].initial_protection & VM_PROT_EXECUTE != 0
        && !section.is_code()
        && !DATA_NAMES.iter().any(|name| section.name.starts_with(name))
}

impl Facts<'_> {
    /// The instructions whose functions must be left alone, each with the reason.
    ///
    /// Call this before the cases of jump tables are added to the entries. It takes `x30` for the return
    /// address at every entry, which is not true at a case.
    pub(super) fn unconventional_code(&self, sources: Sources<'_>) -> Vec<(Pos, Reason)> {
        let Sources { image, code, .. } = sources;
        let has_hidden_code = image.sections.iter().any(|section| may_hide_code(image, section));
        let of_piece = |piece: std::ops::Range<Pos>| {
            let mut tracer = Tracer::new(sources, &self.joins, &self.imports);
            let (mut found, mut done) = (Vec::new(), None);
            warm(code.words(piece.clone()));
            for entry in self.entries.within(piece.clone()).filter(|&entry| may_use_return_address(code, entry)) {
                let function = code.function_of(entry);
                if done != Some(function) && self.callers.of(function).len() > 0 && tracer.uses_return_address(entry) {
                    found.extend(self.callers.of(function).chain([entry]).map(|pos| (pos, Reason::MayBeData)));
                    done = Some(function);
                }
            }
            // Code in an unmarked section is not analysed, so it may branch back to any instruction of a
            // function that branches to it.
            if has_hidden_code {
                code.for_each(piece, Family::DIRECT_BRANCH, |pos, word| {
                    let section = image.section_at(code.addr_of(pos).offset(Flow::distance(word)));
                    found.extend(section.filter(|section| !section.is_code()).map(|_| (pos, Reason::Entered)));
                });
            }
            found
        };
        code.pieces().into_par_iter().flat_map_iter(of_piece).collect()
    }
}

/// A quick filter: whether one of the first instructions at `entry` loads through `x30`, copies it or adds to it.
fn may_use_return_address(code: &Code<'_>, entry: Pos) -> bool {
    const OPENING: usize = 16;
    let words = code.words(entry..code.end().min(entry + OPENING));
    words.iter().fold(false, |any, word| any | uses_as_address(u32::from_le_bytes(*word), Reg::LR))
}
