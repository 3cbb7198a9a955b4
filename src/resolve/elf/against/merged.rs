//! Strings and constants that the linker merged. The map does not say where each went, so we find
//! it by its content.

use foldhash::HashMap;
use goblin::elf32::section_header::{SHF_ALLOC, SHF_EXECINSTR, SHF_MERGE, SHF_STRINGS, SHF_WRITE, SHT_PROGBITS};

use super::image::{Image, start};
use super::map::Map;
use crate::addr::Addr;
use crate::resolve::elf::file::Section;
use crate::resolve::elf::program::Program;

/// What input sections must share for their pieces to be merged.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class<'a> {
    /// The name, if the section is not loaded. The linker renames loaded sections, so their names cannot be
    /// compared.
    unloaded: Option<&'a [u8]>,
    strings: bool,
    unit: usize,
    align: usize,
}

#[derive(Default)]
struct Pool<'a> {
    ranges: Vec<(Addr, &'a [u8])>,
    pieces: HashMap<&'a [u8], Vec<Addr>>,
}

pub(super) struct Merged<'a> {
    pools: HashMap<Class<'a>, Pool<'a>>,
}

pub(super) fn is_mergeable(section: &Section) -> bool {
    section.has(SHF_MERGE) && section.header.sh_entsize != 0 && !section.data.is_empty()
}

impl<'a> Class<'a> {
    fn of(section: &Section<'a>) -> Self {
        Self {
            unloaded: (!section.has(SHF_ALLOC)).then_some(section.name),
            strings: section.has(SHF_STRINGS),
            unit: section.header.sh_entsize as usize,
            align: section.align() as usize,
        }
    }

    /// The piece that `data` starts with.
    fn first_piece<'d>(&self, data: &'d [u8]) -> Option<&'d [u8]> {
        let units = match (self.strings, self.unit) {
            (false, _) => 0,
            (true, 1) => memchr::memchr(0, data)?,
            (true, unit) => data.chunks_exact(unit).position(is_zero)?,
        };
        data.get(..(units + 1) * self.unit)
    }

    /// The piece that holds `offset`, and the offset within that piece.
    fn piece_at<'d>(&self, data: &'d [u8], offset: usize) -> Option<(&'d [u8], u64)> {
        let before = data.get(..offset - offset % self.unit)?;
        let earlier =
            if self.strings { before.rchunks(self.unit).take_while(|unit| !is_zero(unit)).count() } else { 0 };
        let start = before.len() - earlier * self.unit;
        Some((self.first_piece(&data[start..])?, (offset - start) as u64))
    }
}

fn is_zero(unit: &[u8]) -> bool {
    unit.iter().all(|&byte| byte == 0)
}

impl<'a> Merged<'a> {
    pub fn new(program: &Program<'a>, map: &Map, image: &Image<'a>) -> Self {
        let mut pools = HashMap::default();
        for section in program.sections.iter().filter(|section| is_mergeable(section)) {
            pools.entry(Class::of(section)).or_insert_with_key(|class| Pool::new(class, map, image));
        }
        Self { pools }
    }

    /// Where the byte at `offset` may be. There is more than one answer only if equal pieces were
    /// merged into different sections.
    pub fn find(&self, section: &Section<'a>, offset: usize) -> impl Iterator<Item = Addr> {
        let class = Class::of(section);
        let found = class
            .piece_at(section.data, offset)
            .and_then(|(piece, into)| Some((self.pools[&class].pieces.get(piece)?, into)));
        found.into_iter().flat_map(|(starts, into)| starts.iter().map(move |&start| start + into))
    }

    /// Whether the byte at `offset` could be at `addr`, as when a string became the tail of another.
    pub fn is_at(&self, section: &Section<'a>, offset: usize, addr: Addr) -> bool {
        let class = Class::of(section);
        let Some((piece, into)) = class.piece_at(section.data, offset) else { return false };
        let holds = |&(start, data): &(Addr, &[u8])| {
            data.get((addr - (start + into)) as usize..).is_some_and(|rest| rest.starts_with(piece))
        };
        self.pools[&class].ranges.iter().any(holds)
    }
}

impl<'a> Pool<'a> {
    fn new(class: &Class, map: &Map, image: &Image<'a>) -> Self {
        let mut pool = Self::default();
        for row in map.inputs.iter().filter(|row| row.file.is_none()) {
            let (output, row) = (&image.outputs[row.output], row.section);
            let is_data = output.header.sh_type == SHT_PROGBITS && !output.has(SHF_WRITE | SHF_EXECINSTR);
            let aligned = if class.strings { row.align == class.align as u64 } else { row.align >= class.align as u64 };
            let data =
                output.data.get((row.addr - start(output)) as usize..).and_then(|rest| rest.get(..row.size as usize));
            let Some(data) = data.filter(|_| is_data && aligned && Class::of(output).unloaded == class.unloaded) else {
                continue;
            };
            pool.ranges.push((row.addr, data));
            let mut offset = 0;
            while let Some(piece) = data.get(offset..).and_then(|rest| class.first_piece(rest)) {
                pool.pieces.entry(piece).or_default().push(row.addr + offset as u64);
                offset = (offset + piece.len()).next_multiple_of(row.align as usize);
            }
        }
        pool
    }
}
