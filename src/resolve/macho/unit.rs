//! An object that takes part in the link, cut into atoms.
//!
//! An atom is the smallest piece that can be moved or dropped: a function or variable in an object
//! that allows it (`.subsections_via_symbols`), one literal, one `__eh_frame` record, or else a
//! whole section. Every address in an object becomes an atom and an offset into it.

use std::ops::Range;

use goblin::mach::constants::*;
use goblin::mach::symbols::{N_ABS, N_TYPE};
use object::macho::N_ALT_ENTRY;

use super::inputs::Origin;
use super::settings::Settings;
use crate::addr::Addr;
use crate::error::{Context, Result, bail, error};
use crate::read::link_inputs::{Object, Referent};
use crate::read::{Section, Symbol};
use crate::resolve::Arch;

pub const IMAGE_INFO: &[u8] = b"__objc_imageinfo";
/// A symbol's section number, `n_sect`, is one byte.
pub const MAX_SECTIONS: usize = 255;
/// The greatest alignment that ld64 allows, as a power of two.
const MAX_ALIGN: u32 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Kept,
    Dropped,
    /// A literal that an equal one stands for.
    Merged,
}

#[derive(Clone, Copy, Debug)]
pub struct Atom {
    /// The atom's offset from the start of its section.
    pub offset: u32,
    pub size: u32,
    pub section: u8,
    pub fate: Fate,
}

impl Atom {
    /// A literal's alignment, as a power of two: its alignment in the object, or its fixed size if that is
    /// greater.
    pub fn natural_align(&self, section: &Section) -> u32 {
        self.offset.trailing_zeros().min(section.header.align).max(fixed_literal_align(section))
    }
}

/// A place in a unit: an atom, and an offset into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Spot {
    pub atom: u32,
    pub offset: u32,
}

/// A place in an object, before it is cut into atoms.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct SectionOffset {
    pub section: usize,
    pub offset: i64,
}

/// How the link treats an input section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Copied and relocated.
    Plain,
    /// Constants whose addresses mean nothing, so equal ones are merged.
    Literals,
    EhFrame,
    /// Pointers to initialisers, which become `__init_offsets`.
    Initializers,
    /// Not copied: debug information, compact unwind records, embedded bitcode, an input's image info.
    Omitted,
}

/// What one of the object's symbols stands for.
#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    Local(Spot),
    /// An index into the link's globals.
    Global(u32),
    Absolute,
    /// Nothing that a relocation can use, such as a label in debug information.
    Nothing,
}

/// One section of a unit.
pub struct InputSection {
    pub role: Role,
    /// The alignment, as a power of two.
    pub align: u32,
    /// The section's atoms, as indices into [`Unit::atoms`]. There is at least one, unless the section is omitted.
    pub atoms: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Frame {
    pub function: Spot,
    pub length: u32,
    pub encoding: u32,
    /// The index of the personality routine among the object's symbols.
    pub personality: Option<u32>,
    pub lsda: Option<Spot>,
    /// An index into [`Frames::fdes`].
    pub fde: Option<u32>,
}

/// A pointer in an FDE, stored as a distance from its own place.
#[derive(Clone, Copy)]
pub struct FdePointer {
    pub offset: u32,
    pub size: u32,
    pub target: Spot,
}

#[derive(Clone, Copy)]
pub struct Fde {
    pub atom: u32,
    pub cie_atom: u32,
    pub function: FdePointer,
    pub lsda: Option<FdePointer>,
}

#[derive(Default)]
pub struct Frames {
    /// One frame for each function, ascending.
    pub all: Vec<Frame>,
    pub fdes: Vec<Fde>,
}

pub struct Unit<'a> {
    pub origin: Origin<'a>,
    pub object: Object<'a>,
    /// One for each section.
    pub input_sections: Vec<InputSection>,
    /// Sorted by section, and then by offset.
    pub atoms: Vec<Atom>,
    /// One for each symbol.
    pub meanings: Vec<Meaning>,
    /// The external symbols, with their names, until they are resolved.
    pub externals: Vec<(u32, &'a [u8])>,
    /// The symbols that do not start an atom, and where they are.
    pub inner_labels: Vec<(u32, Spot)>,
    /// Empty until [`frames::read`](super::frames::read) has filled it in.
    pub frames: Frames,
}

impl<'a> Unit<'a> {
    pub fn new(origin: Origin<'a>, object: Object<'a>, settings: &Settings) -> Result<Self> {
        let (input_sections, atoms, meanings, externals, inner_labels, frames) = Default::default();
        let mut unit = Self { origin, object, input_sections, atoms, meanings, externals, inner_labels, frames };
        unit.read(settings).context(|| origin)?;
        Ok(unit)
    }

    fn read(&mut self, settings: &Settings) -> Result<()> {
        settings.target.admit(&self.object.image)?;
        if self.object.image.sections.len() > MAX_SECTIONS {
            bail!(Malformed, "it has more than {MAX_SECTIONS} sections");
        }
        let labels = self.labels()?;
        for (index, section) in self.object.image.sections.iter().enumerate() {
            let place = || format!("section {}", section.full_name());
            let role = role(section, settings, self.origin).context(place)?;
            let own = &labels[labels.partition_point(|label| label.section < index)..];
            let own = own.iter().take_while(|label| label.section == index).map(|label| label.offset as u32);
            let first = self.atoms.len();
            cut(section, index as u8, role, own, &mut self.atoms).context(place)?;
            self.input_sections.push(InputSection {
                role,
                align: alignment(section, settings),
                atoms: first..self.atoms.len(),
            });
        }
        let mut near = 0;
        self.meanings = self.object.symbols.iter().map(|symbol| self.meaning(&symbol, &mut near)).collect();
        let inner = (0..).zip(&self.meanings).filter_map(|(index, meaning)| match *meaning {
            Meaning::Local(spot) if spot.offset > 0 => Some((index, spot)),
            _ => None,
        });
        self.inner_labels = inner.collect();
        let externals = (0..).zip(self.object.symbols.iter()).filter(|(_, symbol)| symbol.is_external());
        self.externals = externals.map(|(index, symbol)| (index, self.object.symbols.name(&symbol))).collect();

        Ok(())
    }

    /// The place of each symbol that may start an atom, ascending.
    fn labels(&self) -> Result<Vec<SectionOffset>> {
        let mut labels = Vec::with_capacity(self.object.symbols.entries.len());
        for symbol in self.object.symbols.iter().filter(|symbol| symbol.addr().is_some()) {
            let index = symbol.section.wrapping_sub(1);
            let section = self.object.image.sections.get(usize::from(index));
            let offset = section.and_then(|s| symbol.value.checked_sub(s.addr.0).filter(|&offset| offset <= s.size));
            let Some(offset) = offset else {
                bail!(Malformed, "{} lies outside its section", self.object.symbols.name(&symbol).escape_ascii());
            };
            if self.object.has_subsections() && symbol.desc & N_ALT_ENTRY.0 == 0 {
                labels.push(SectionOffset { section: index.into(), offset: offset as i64 });
            }
        }
        labels.sort_unstable();
        Ok(labels)
    }

    fn meaning(&self, symbol: &Symbol, near: &mut u32) -> Meaning {
        match self.definition(symbol, near) {
            Some(spot) => Meaning::Local(spot),
            None if !symbol.is_stab() && symbol.kind & N_TYPE == N_ABS => Meaning::Absolute,
            None => Meaning::Nothing,
        }
    }

    /// Where this object defines a symbol, whether or not the link prefers another definition.
    pub fn definition(&self, symbol: &Symbol, near: &mut u32) -> Option<Spot> {
        let section = usize::from(symbol.section.wrapping_sub(1));
        self.spot_near(section, symbol.addr()? - self.object.image.sections.get(section)?.addr, near)
    }

    /// The atom that holds an offset into a section; the nearest, if the offset is outside.
    #[inline]
    pub fn atom_at(&self, section: usize, offset: i64) -> Option<u32> {
        let range = self.input_sections[section].atoms.clone();
        let later = self.atoms[range.clone()].get(1..)?.partition_point(|atom| i64::from(atom.offset) <= offset);
        Some((range.start + later) as u32)
    }

    /// The spot at `offset` in `section`. `None` if the offset is outside the section, or the section is omitted.
    #[inline]
    fn spot(&self, section: usize, offset: i64) -> Option<Spot> {
        let atom = self.atom_at(section, offset)?;
        let Atom { offset: start, size, .. } = self.atoms[atom as usize];
        let offset = u32::try_from(offset).ok()?.checked_sub(start).filter(|&offset| offset <= size)?;
        Some(Spot { atom, offset })
    }

    /// As [`spot`](Self::spot), but quick if the answer is in or beside the atom `near`, which it updates.
    #[inline]
    pub fn spot_near(&self, section: usize, offset: i64, near: &mut u32) -> Option<Spot> {
        let inside = |atom: u32| {
            let candidate = self.atoms.get(atom as usize).filter(|atom| usize::from(atom.section) == section)?;
            let offset = u32::try_from(offset.wrapping_sub(candidate.offset.into())).ok()?;
            (offset < candidate.size).then_some(Spot { atom, offset })
        };
        let beside = || inside(near.wrapping_add(1)).or_else(|| inside(near.wrapping_sub(1)));
        inside(*near).or_else(beside).or_else(|| self.spot(section, offset)).inspect(|spot| *near = spot.atom)
    }

    /// The spot at one of the object's own addresses.
    #[inline]
    pub fn spot_at(&self, addr: Addr, near: &mut u32) -> Option<Spot> {
        let sections = &self.object.image.sections;
        let inside = sections.iter().position(|section| section.range().contains(&addr));
        // A function with no instructions may lie at the very end of its section.
        let index = inside.or_else(|| sections.iter().position(|section| section.range().end == addr))?;
        self.spot_near(index, addr - sections[index].addr, near)
    }

    /// The place at which this object itself defines a referent.
    pub fn own_place(&self, referent: Referent) -> Option<SectionOffset> {
        match referent {
            Referent::Section(index) => Some(SectionOffset { section: index as usize, offset: 0 }),
            Referent::Symbol(index) => {
                let symbol = self.symbol(index);
                let section = usize::from(symbol.section.wrapping_sub(1));
                Some(SectionOffset { section, offset: symbol.addr()? - self.object.image.sections[section].addr })
            }
        }
    }

    /// The symbol at `index`.
    ///
    /// # Panics
    /// If there is no such symbol. The reader has checked the indices in relocations.
    #[inline]
    pub fn symbol(&self, index: u32) -> Symbol {
        self.object.symbols.get(index as usize).expect("a symbol index is in range")
    }

    #[inline]
    pub fn section_of(&self, atom: u32) -> &Section<'a> {
        &self.object.image.sections[usize::from(self.atoms[atom as usize].section)]
    }

    /// Whether an atom has an address in the image.
    #[inline]
    pub fn is_placed(&self, atom: u32) -> bool {
        let atom = &self.atoms[atom as usize];
        atom.fate != Fate::Dropped && self.input_sections[usize::from(atom.section)].role != Role::Initializers
    }

    /// The atom's bytes in the object. They are empty if the atom is zero-filled.
    #[inline]
    pub fn bytes_of(&self, atom: &Atom) -> &'a [u8] {
        let data = self.object.image.sections[usize::from(atom.section)].data;
        data.get(atom.offset as usize..atom.offset as usize + atom.size as usize).unwrap_or_default()
    }

    pub fn name_of(&self, referent: Referent) -> String {
        match referent {
            Referent::Symbol(index) => String::from_utf8_lossy(self.object.symbols.name(&self.symbol(index))).into(),
            Referent::Section(index) => self.object.image.sections[index as usize].full_name(),
        }
    }

    /// Names a place for a message, by a slow search.
    #[cold]
    pub fn describe(&self, section: usize, offset: u32) -> String {
        let (symbols, header) = (&self.object.symbols, &self.object.image.sections[section]);
        let addr = header.addr + offset.into();
        let before =
            symbols.iter().filter(|s| usize::from(s.section) == section + 1 && s.addr().is_some_and(|a| a <= addr));
        let nearest = before.max_by_key(|symbol| (symbol.value, !is_temporary(symbols.name(symbol))));
        let owner = nearest.map(|symbol| format!(" (in {})", String::from_utf8_lossy(symbols.name(&symbol))));
        format!("{}: {}+{offset:#x}{}", self.origin, header.full_name(), owner.unwrap_or_default())
    }
}

/// Whether a local symbol is a label that the assembler kept only for the linker's sake.
pub fn is_temporary(name: &[u8]) -> bool {
    matches!(name, [] | [0 | b'l' | b'L', ..])
}

fn fixed_literal_align(section: &Section) -> u32 {
    match section.kind() {
        S_4BYTE_LITERALS => 2,
        S_8BYTE_LITERALS => 3,
        S_16BYTE_LITERALS => 4,
        _ => 0,
    }
}

/// A section's alignment, raised where necessary. Assembly source often states none for instructions or pointers.
fn alignment(section: &Section, settings: &Settings) -> u32 {
    section.header.align.max(match section.kind() {
        S_THREAD_LOCAL_VARIABLES | S_MOD_INIT_FUNC_POINTERS | S_MOD_TERM_FUNC_POINTERS => 3,
        S_4BYTE_LITERALS | S_8BYTE_LITERALS | S_16BYTE_LITERALS => fixed_literal_align(section),
        _ if section.is_code() && settings.target.arch == Arch::Arm64 => 2,
        // Only these sections get a larger alignment. Any other may form one array across objects, which padding would
        // break.
        _ if section.header.nreloc > 0
            && matches!((section.segment_name, section.name), (b"__DATA", b"__data" | b"__const")) =>
        {
            3
        }
        _ => 0,
    })
}

fn role(section: &Section, settings: &Settings, origin: Origin) -> Result<Role> {
    if section.size > u32::MAX.into() || section.header.align > MAX_ALIGN {
        bail!(Refused, "a section may hold 4 GiB, aligned to at most 2^{MAX_ALIGN} bytes");
    }
    if !settings.is_image() {
        return Ok(Role::Plain);
    }
    Ok(match (section.segment_name, section.name, section.kind()) {
        _ if section.header.flags & S_ATTR_DEBUG != 0 => Role::Omitted,
        (b"__LLVM" | b"__DWARF" | b"__LD", ..) | (_, b"__llvm_addrsig", _) => Role::Omitted,
        (_, IMAGE_INFO, _) if !origin.is_linker() => Role::Omitted,
        (b"__PAGEZERO" | b"__LINKEDIT", ..) | (b"__TEXT", b"__unwind_info", _) => {
            bail!(Refused, "only the linker may fill it")
        }
        (
            ..,
            S_SYMBOL_STUBS | S_LAZY_SYMBOL_POINTERS | S_NON_LAZY_SYMBOL_POINTERS | S_THREAD_LOCAL_VARIABLE_POINTERS,
        ) => {
            bail!(Refused, "an object's own stubs and symbol pointers are out of scope")
        }
        (b"__TEXT", b"__eh_frame", _) => Role::EhFrame,
        (.., S_MOD_INIT_FUNC_POINTERS) if settings.is_chained => Role::Initializers,
        (.., S_CSTRING_LITERALS | S_4BYTE_LITERALS | S_8BYTE_LITERALS | S_16BYTE_LITERALS)
            if section.header.nreloc == 0 =>
        {
            Role::Literals
        }
        _ => Role::Plain,
    })
}

/// Appends a section's atoms, which cover it without gaps.
fn cut(
    section: &Section,
    index: u8,
    role: Role,
    labels: impl Iterator<Item = u32>,
    atoms: &mut Vec<Atom>,
) -> Result<()> {
    let (size, mut start) = (section.size as u32, 0);
    let mut end_at = |end: u32| {
        atoms.push(Atom { offset: start, size: end - start, section: index, fate: Fate::Kept });
        start = end;
    };
    let mut last = 0;
    let mut cut_at = |offset: u32| {
        if last < offset && offset < size {
            end_at(offset);
            last = offset;
        }
    };
    match (role, section.kind()) {
        (Role::Omitted, _) => return Ok(()),
        (Role::Plain, _) => labels.for_each(cut_at),
        (Role::Initializers, _) => {}
        (Role::Literals, S_CSTRING_LITERALS) => {
            memchr::memchr_iter(0, section.data).for_each(|end| cut_at(end as u32 + 1))
        }
        (Role::Literals, S_4BYTE_LITERALS) => (0..size).step_by(4).for_each(cut_at),
        (Role::Literals, S_8BYTE_LITERALS) => (0..size).step_by(8).for_each(cut_at),
        (Role::Literals, _) => (0..size).step_by(16).for_each(cut_at),
        (Role::EhFrame, _) => {
            let mut rest = section.data;
            while let Some((length, after)) = rest.split_first_chunk() {
                let past_end = || error!(Malformed, "a record passes the end of the section");
                rest = after.get(u32::from_le_bytes(*length) as usize..).ok_or_else(past_end)?;
                cut_at(size - rest.len() as u32);
            }
        }
    }
    end_at(size);
    Ok(())
}
