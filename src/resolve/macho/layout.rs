//! Gives everything an address.

use std::ops::Range;

use super::globals::{Boundary, Definition};
use super::link::{MachOLink, Referee};
use super::live::AtomId;
use super::needs::Needs;
use super::reference::Route;
use super::sections::{self, OutputSection, Part, Synthetic};
use super::segments::{self, TEXT};
use super::templates::Sizes;
use super::thunks::Thunks;
use super::unit::{Fate, Role, Spot};
use crate::addr::Addr;
use crate::error::{Result, bail};

pub struct Segment<'a> {
    pub name: &'a [u8],
    pub range: Range<Addr>,
    pub file: Range<u64>,
    /// Indices into [`MachOLayout::sections`].
    pub sections: Range<usize>,
}

/// Where the last segment ends, in memory and in the file.
#[derive(Default)]
pub struct End {
    pub addr: Addr,
    pub file_offset: u64,
}

/// The kept atoms of one input section, which lie together.
#[derive(Clone)]
pub struct Run {
    pub unit: u32,
    pub section: usize,
    /// An index into [`MachOLayout::sections`].
    pub output: usize,
    pub range: Range<Addr>,
}

pub struct MachOLayout<'l, 'a> {
    pub link: &'l MachOLink<'a>,
    pub needs: &'l Needs,
    pub sections: Vec<OutputSection<'a>>,
    /// The segments, except `__PAGEZERO` and `__LINKEDIT`.
    pub segments: Vec<Segment<'a>>,
    /// The runs of all sections, by address.
    pub runs: Vec<Run>,
    pub thunks: Thunks,
    /// The room for the header and load commands.
    pub header_size: u64,
    /// The start of the thread-local template.
    pub thread_data: Addr,
    /// For each unit, the address of each atom.
    pub atoms: Vec<Vec<Addr>>,
    globals: Vec<Addr>,
    synthetic: [Addr; Synthetic::COUNT],
    merged: &'l [(AtomId, AtomId)],
}

impl<'l, 'a> MachOLayout<'l, 'a> {
    /// Groups the sections into segments. Nothing has an address until [`place`](Self::place).
    pub fn new(link: &'l MachOLink<'a>, needs: &'l Needs, merged: &'l [(AtomId, AtomId)]) -> Result<Self> {
        let sections = sections::plan(link, needs)?;
        let empty = |name, at| Segment { name, range: Addr(0)..Addr(0), file: 0..0, sections: at..at };
        let mut segments = vec![empty(TEXT, 0)];
        for (index, section) in sections.iter().enumerate() {
            match segments.last_mut() {
                Some(last) if last.name == section.segment => last.sections.end += 1,
                _ => segments.push(Segment { sections: index..index + 1, ..empty(section.segment, index) }),
            }
        }
        let (runs, thunks, header_size, thread_data, synthetic) = Default::default();
        let atoms = link.units.iter().map(|unit| vec![Addr(0); unit.atoms.len()]).collect();
        let globals = vec![Addr(0); link.globals.all.len()];
        Ok(Self {
            link,
            needs,
            sections,
            segments,
            runs,
            thunks,
            header_size,
            thread_data,
            atoms,
            globals,
            synthetic,
            merged,
        })
    }

    /// Assigns every address. This is called again whenever something has grown.
    pub fn place(&mut self) -> Result<()> {
        let page = self.link.settings.target.arch.page_size();
        let (mut start, mut file_start) = (self.link.settings.base.0, 0);
        self.runs.clear();
        for index in 0..self.segments.len() {
            let mut end = start + if index == 0 { self.header_size } else { 0 };
            let mut stored_end = end;
            for section in self.segments[index].sections.clone() {
                end = self.place_section(section, end);
                let section = &mut self.sections[section];
                if !section.is_zerofill() {
                    (section.file_offset, stored_end) = (file_start + (section.addr.0 - start), end);
                }
                if end > 1 << 63 {
                    bail!(Refused, "the layout passes the end of the address space");
                }
            }
            // dyld maps no segment that is empty, so a segment whose sections are all empty still gets a page.
            end = end.max(start + 1).next_multiple_of(page);
            let file_end = file_start + (stored_end - start).next_multiple_of(page);
            (self.segments[index].range, self.segments[index].file) = (Addr(start)..Addr(end), file_start..file_end);
            (start, file_start) = (end, file_end);
        }
        for &((unit, atom), (kept_unit, kept)) in self.merged {
            self.atoms[unit as usize][atom as usize] = self.atoms[kept_unit as usize][kept as usize];
        }
        self.thread_data = self.sections.iter().find(|section| section.is_thread_data()).map_or(Addr(0), |s| s.addr);
        self.place_globals()
    }

    fn place_section(&mut self, index: usize, after: u64) -> u64 {
        let start = after.next_multiple_of(1 << self.sections[index].align);
        let mut end = start;
        for part in 0..self.sections[index].parts.len() {
            end = match self.sections[index].parts[part] {
                Part::Input { unit, section } => self.place_run(index, unit, section.into(), end),
                Part::Synthetic { what, size, align } => {
                    self.synthetic[what as usize] = Addr(end.next_multiple_of(1 << align));
                    self.synthetic(what).0 + size
                }
            };
        }
        (self.sections[index].addr, self.sections[index].size) = (Addr(start), end - start);
        end
    }

    fn place_run(&mut self, output: usize, index: u32, section_index: usize, after: u64) -> u64 {
        let unit = &self.link.units[index as usize];
        let (section, input) = (&unit.object.image.sections[section_index], &unit.input_sections[section_index]);
        let mut end = after;
        for number in input.atoms.clone().filter(|&atom| unit.atoms[atom].fate == Fate::Kept) {
            let atom = &unit.atoms[number];
            end = self.thunks.place(index, number as u32, false, end);
            let start = match input.role {
                // A gap between records would read as the end of the section.
                Role::EhFrame => end,
                Role::Literals => end.next_multiple_of(1 << atom.natural_align(section)),
                // Keeping the atom's offset modulo the section's alignment keeps everything inside it aligned.
                _ => end + (u64::from(atom.offset).wrapping_sub(end) & ((1 << input.align) - 1)),
            };
            self.atoms[index as usize][number] = Addr(start);
            end = self.thunks.place(index, number as u32, true, start + u64::from(atom.size));
        }
        self.runs.push(Run { unit: index, section: section_index, output, range: Addr(after)..Addr(end) });
        end
    }

    fn place_globals(&mut self) -> Result<()> {
        for (id, global) in self.link.globals.all.iter().enumerate() {
            self.globals[id] = match global.definition {
                Definition::Atom { unit, spot, .. } => self.spot(unit, spot),
                Definition::Absolute(value) => Addr(value),
                Definition::Boundary(boundary) if global.is_used => self.boundary(boundary)?,
                // Only a listing can still have undefined symbols. The first free page is in reach, and
                // aligned for any use.
                Definition::Undefined => self.end().addr,
                _ => Addr(0),
            };
        }
        let start = self.synthetic(Synthetic::Tentatives);
        sections::place_tentatives(self.link, |id, offset| self.globals[id] = start + offset).map(drop)
    }

    fn boundary(&self, boundary: Boundary) -> Result<Addr> {
        let (range, is_end) = match boundary {
            Boundary::Header => return Ok(self.link.settings.base),
            Boundary::Segment { name, is_end } => match self.segments.iter().find(|segment| segment.name == name) {
                Some(segment) => (segment.range.clone(), is_end),
                None => bail!(
                    Refused,
                    "a symbol asks for the bounds of segment {}, which the image lacks",
                    name.escape_ascii()
                ),
            },
            Boundary::Section { segment, name, is_end } => {
                let wanted = (segments::output_segment(segment, name), name);
                let section = self.sections.iter().find(|section| (section.segment, section.name) == wanted);
                (section.map(|section| section.addr..section.addr + section.size).unwrap_or_default(), is_end)
            }
        };
        Ok(if is_end { range.end } else { range.start })
    }

    /// The size reserved for something that the linker makes, if the image has it.
    pub fn synthetic_size(&mut self, wanted: Synthetic) -> Option<&mut u64> {
        self.sections.iter_mut().flat_map(|section| section.parts.last_mut()).find_map(|part| match part {
            Part::Synthetic { what, size, .. } if *what == wanted => Some(size),
            _ => None,
        })
    }

    #[inline]
    pub fn synthetic(&self, what: Synthetic) -> Addr {
        self.synthetic[what as usize]
    }

    #[inline]
    pub fn spot(&self, unit: u32, spot: Spot) -> Addr {
        self.atoms[unit as usize][spot.atom as usize] + spot.offset.into()
    }

    /// The address of a referee, which is zero for an import.
    #[inline]
    pub fn address(&self, referee: Referee) -> Addr {
        match referee {
            Referee::Local { unit, spot } => self.spot(unit, spot),
            Referee::Global(id) => self.globals[id as usize],
            Referee::Absolute(value) => Addr(value),
        }
    }

    /// Where a branch to `referee` goes, ignoring thunks.
    #[inline]
    pub fn destination(&self, referee: Referee, route: Route) -> Addr {
        if route != Route::Stub {
            return self.address(referee);
        }
        self.synthetic(Synthetic::Stubs)
            + self.needs.stubs.index_of(referee) * Sizes::of(self.link.settings.target.arch).stub
    }

    #[inline]
    pub fn got_slot(&self, referee: Referee) -> Addr {
        self.synthetic(Synthetic::Got) + 8 * self.needs.got.index_of(referee)
    }

    /// The end of the last segment, where `__LINKEDIT` goes.
    pub fn end(&self) -> End {
        self.segments
            .last()
            .map_or_else(Default::default, |last| End { addr: last.range.end, file_offset: last.file.end })
    }

    /// The file offset of an address that the file holds.
    #[inline]
    pub fn offset_of(&self, addr: Addr) -> usize {
        let segment = self.segments.iter().rfind(|segment| segment.range.start <= addr).unwrap_or(&self.segments[0]);
        segment.file.start as usize + (addr - segment.range.start) as usize
    }

    /// The `n_sect` of the section that holds an address, or the nearest.
    pub fn section_number(&self, addr: Addr) -> u8 {
        self.sections.partition_point(|section| section.addr <= addr).max(1) as u8
    }

    pub fn is_writable(&self, segment: &Segment) -> bool {
        segments::is_writable(segment.name, self.sections[segment.sections.clone()].iter().any(OutputSection::is_code))
    }

    pub fn code_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| self.sections[run.output].is_code())
    }

    /// The name of a thunk, in lld's form: `NAME.thunk.N`.
    pub fn thunk_name(&self, index: usize) -> Vec<u8> {
        [self.link.global_name(self.thunks.all[index].callee.referee), format!(".thunk.{index}").as_bytes()].concat()
    }
}
