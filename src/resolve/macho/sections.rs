//! The image's sections: which input sections and linker-made tables go in each, and their order.

use foldhash::HashMap;
use goblin::mach::constants::*;

use super::globals::{Boundary, Definition};
use super::link::MachOLink;
use super::needs::Needs;
use super::segments::{DATA, DATA_CONST, TEXT, output_segment};
use super::templates::Sizes;
use super::unit::{Fate, MAX_SECTIONS, Role};
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::{S_INIT_FUNC_OFFSETS, Section};

const CODE: u32 = S_ATTR_PURE_INSTRUCTIONS | S_ATTR_SOME_INSTRUCTIONS;

/// Content that the linker synthesises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Synthetic {
    Stubs,
    StubHelper,
    InitOffsets,
    UnwindInfo,
    Got,
    LazyPointers,
    ThreadPointers,
    /// `__dyld_private`: a word in which the lazy binder remembers the image.
    BinderCache,
    Tentatives,
}

impl Synthetic {
    pub const COUNT: usize = Self::Tentatives as usize + 1;
}

#[derive(Clone, Copy, Debug)]
pub enum Part {
    Input { unit: u32, section: u8 },
    Synthetic { what: Synthetic, size: u64, align: u32 },
}

pub struct OutputSection<'a> {
    pub segment: &'a [u8],
    pub name: &'a [u8],
    pub flags: u32,
    /// The alignment, as a power of two.
    pub align: u32,
    pub parts: Vec<Part>,
    pub addr: Addr,
    pub size: u64,
    pub file_offset: u64,
}

impl OutputSection<'_> {
    pub fn kind(&self) -> u32 {
        self.flags & SECTION_TYPE
    }

    pub fn is_code(&self) -> bool {
        self.flags & CODE != 0
    }

    pub fn is_zerofill(&self) -> bool {
        is_zerofill(self.flags)
    }

    /// Whether the section is part of the thread-local template that each thread copies.
    pub fn is_thread_data(&self) -> bool {
        matches!(self.kind(), S_THREAD_LOCAL_REGULAR | S_THREAD_LOCAL_ZEROFILL)
    }

    /// The section's order within its segment. dyld takes the thread-local template to be one range, and zero-filled
    /// sections must come last to be left out of the file. So the template lies just where the zero-filled sections
    /// begin.
    fn rank(&self) -> u8 {
        match (self.name, self.kind()) {
            (_, S_THREAD_LOCAL_REGULAR) => 7,
            (_, S_THREAD_LOCAL_ZEROFILL) => 8,
            _ if self.is_zerofill() => 9,
            (b"__text" | b"__got" | b"__la_symbol_ptr", _) => 0,
            (b"__stubs" | b"__stub_helper", _) => 2,
            _ if self.is_code() => 1,
            (b"__unwind_info", _) => 4,
            (b"__eh_frame", _) => 5,
            (_, S_THREAD_LOCAL_VARIABLES | S_THREAD_LOCAL_VARIABLE_POINTERS) => 6,
            _ => 3,
        }
    }
}

fn is_zerofill(flags: u32) -> bool {
    matches!(flags & SECTION_TYPE, S_ZEROFILL | S_GB_ZEROFILL | S_THREAD_LOCAL_ZEROFILL)
}

#[derive(Default)]
struct Sections<'a> {
    all: Vec<OutputSection<'a>>,
    by_name: HashMap<(&'a [u8], &'a [u8]), usize>,
}

impl<'a> Sections<'a> {
    fn get(&mut self, segment: &'a [u8], name: &'a [u8], flags: u32) -> &mut OutputSection<'a> {
        let segment = output_segment(segment, name);
        let index = *self.by_name.entry((segment, name)).or_insert(self.all.len());
        if index == self.all.len() {
            let (align, parts, addr, size, file_offset) = Default::default();
            self.all.push(OutputSection { segment, name, flags, align, parts, addr, size, file_offset });
        }
        &mut self.all[index]
    }

    fn add(&mut self, segment: &'a [u8], name: &'a [u8], flags: u32, align: u32, part: Part) -> Result<()> {
        let output = self.get(segment, name, flags);
        let (old, new) = (output.kind(), flags & SECTION_TYPE);
        let is_plain = |kind| {
            matches!(
                kind,
                S_REGULAR
                    | S_ZEROFILL
                    | S_COALESCED
                    | S_CSTRING_LITERALS
                    | S_LITERAL_POINTERS
                    | S_4BYTE_LITERALS
                    | S_8BYTE_LITERALS
                    | S_16BYTE_LITERALS
            )
        };
        if old != new && !(is_plain(old) && is_plain(new)) {
            bail!(
                Refused,
                "section {},{} has type {old:#x} in one place and {new:#x} in another",
                segment.escape_ascii(),
                name.escape_ascii()
            );
        }
        output.flags = (output.flags | flags) & !SECTION_TYPE | if old == new { old } else { S_REGULAR };
        output.align = output.align.max(align);
        output.parts.push(part);
        Ok(())
    }

    fn add_synthetic(&mut self, link: &MachOLink, needs: &Needs) -> Result<()> {
        let sizes = Sizes::of(link.settings.target.arch);
        let (stubs, lazy) = (needs.stubs.count(), needs.lazy.count());
        let has_frames = link.units.iter().any(|unit| !unit.frames.all.is_empty());
        let lazy_pointers = if link.settings.is_chained { 0 } else { stubs };
        let helper = lazy.min(1) * sizes.helper_header + lazy * sizes.helper_entry;
        let Space { size: tentative_size, align: tentative_align } = place_tentatives(link, |_, _| {})?;
        let tables: [(_, _, &[u8], _, _, _); _] = [
            (Synthetic::Stubs, TEXT, b"__stubs", S_SYMBOL_STUBS | CODE, 2, stubs * sizes.stub),
            (Synthetic::StubHelper, TEXT, b"__stub_helper", CODE, 2, helper),
            (
                Synthetic::InitOffsets,
                TEXT,
                b"__init_offsets",
                S_INIT_FUNC_OFFSETS,
                2,
                4 * needs.initializers.len() as u64,
            ),
            // The real size of this table is known only once the functions have addresses.
            (Synthetic::UnwindInfo, TEXT, b"__unwind_info", S_REGULAR, 2, 4 * u64::from(has_frames)),
            (Synthetic::Got, DATA, b"__got", S_NON_LAZY_SYMBOL_POINTERS, 3, 8 * needs.got.count()),
            (Synthetic::LazyPointers, DATA, b"__la_symbol_ptr", S_LAZY_SYMBOL_POINTERS, 3, 8 * lazy_pointers),
            (
                Synthetic::ThreadPointers,
                DATA,
                b"__thread_ptrs",
                S_THREAD_LOCAL_VARIABLE_POINTERS,
                3,
                8 * needs.thread_pointers.count(),
            ),
            (Synthetic::BinderCache, DATA, b"__data", S_REGULAR, 3, 8 * lazy.min(1)),
            (Synthetic::Tentatives, DATA, b"__common", S_ZEROFILL, tentative_align, tentative_size),
        ];
        for (what, segment, name, flags, align, size) in tables.into_iter().filter(|table| table.5 > 0) {
            self.add(segment, name, flags, align, Part::Synthetic { what, size, align })?;
        }
        Ok(())
    }
}

pub struct Space {
    size: u64,
    /// The alignment, as a power of two.
    align: u32,
}

/// Gives each tentative definition its offset, and returns the space that they need together.
pub fn place_tentatives(link: &MachOLink, mut place: impl FnMut(usize, u64)) -> Result<Space> {
    let (mut end, mut most) = (0u64, 0);
    for (id, global) in link.globals.all.iter().enumerate().filter(|(_, global)| global.is_used) {
        if let Definition::Tentative { size, align } = global.definition {
            let offset = end.next_multiple_of(1 << align);
            (end, most) = (offset.saturating_add(size), most.max(align.into()));
            if end > 1 << 40 {
                bail!(Refused, "the tentative definitions up to {} need more than 1 TiB", global.name.escape_ascii());
            }
            place(id, offset);
        }
    }
    Ok(Space { size: end, align: most })
}

/// The flags that an input section gives its output section. The rest only instruct the linker.
fn lasting_flags(section: &Section) -> u32 {
    let kind = if section.kind() == S_COALESCED { S_REGULAR } else { section.kind() };
    kind | section.header.flags & CODE
}

/// The output sections in address order, not yet placed.
pub fn plan<'a>(link: &MachOLink<'a>, needs: &Needs) -> Result<Vec<OutputSection<'a>>> {
    let mut sections = Sections::default();
    for (index, unit) in (0..).zip(&link.units) {
        for ((section, input), number) in unit.object.image.sections.iter().zip(&unit.input_sections).zip(0..=u8::MAX) {
            if input.role != Role::Initializers
                && unit.atoms[input.atoms.clone()].iter().any(|atom| atom.fate != Fate::Dropped)
            {
                let (flags, part) = (lasting_flags(section), Part::Input { unit: index, section: number });
                sections.add(section.segment_name, section.name, flags, input.align, part).context(|| unit.origin)?;
            }
        }
    }
    sections.add_synthetic(link, needs)?;
    for global in link.globals.all.iter().filter(|global| global.is_used) {
        if let Definition::Boundary(Boundary::Section { segment, name, .. }) = global.definition {
            sections.get(segment, name, S_REGULAR);
        }
    }
    let mut outputs = sections.all;
    if outputs.len() > MAX_SECTIONS {
        bail!(Refused, "the inputs make {} sections, and Mach-O allows {MAX_SECTIONS}", outputs.len());
    }
    // Each thread's copy is aligned for the whole template, so offsets within the template must be too.
    let thread_align = outputs.iter().filter(|section| section.is_thread_data()).map(|section| section.align).max();
    for section in outputs.iter_mut().filter(|section| section.is_thread_data()) {
        (section.segment, section.align) = (DATA, thread_align.unwrap_or(0));
    }
    let segments: Vec<_> =
        [TEXT, DATA_CONST, DATA].into_iter().chain(outputs.iter().map(|section| section.segment)).collect();
    outputs.sort_by_key(|section| (segments.iter().position(|&name| name == section.segment), section.rank()));
    Ok(outputs)
}
