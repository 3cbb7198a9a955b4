//! What a link throws away, recovered: atoms, relocation targets and hints, in image addresses.

mod targets;

use std::path::PathBuf;

pub use targets::{DataTarget, InstructionField, InstructionTarget};

use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::read::Image;
pub use crate::read::link_inputs::{Hint, HintKind};

/// Where the preserved targets come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// A link map, with the objects and archives that it names.
    Map(PathBuf),
    /// A file that `macho-opt preserve` wrote.
    Sidecar(PathBuf),
}

/// An input of the link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    /// As the map gives it: `dir/x.o` or `dir/lib.a(x.o)`.
    pub name: String,
    /// Whether the object has `MH_SUBSECTIONS_VIA_SYMBOLS`.
    pub subsections: bool,
}

/// A piece of an object's code that the linker placed whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atom {
    pub addr: Addr,
    pub size: u32,
    /// An index into [`Preserved::owners`].
    pub owner: u32,
    /// Which of the owner's sections it was cut from.
    pub section: u8,
    /// The power of two that its address must be a multiple of.
    pub align: u8,
    /// Whether any hint lies in that input section, in this atom or another.
    pub section_has_hints: bool,
}

impl Atom {
    pub fn range(&self) -> std::ops::Range<Addr> {
        self.addr..self.addr + self.size.into()
    }
}

/// An instruction that a linker's hint pass or `optimize` has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rewrite {
    pub place: Addr,
    /// What a link that applied no hints has there.
    pub original: u32,
}

/// The preserved targets of one arm64 image, checked against its bytes. Every list is sorted by
/// address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preserved {
    pub owners: Vec<Owner>,
    /// The atoms of the code sections: disjoint and not empty. Code outside them is padding, or
    /// is in [`Preserved::synthesized`], or has no object.
    pub atoms: Vec<Atom>,
    /// Code that the linker wrote among the atoms: thunks and branch islands.
    pub synthesized: Vec<std::ops::Range<Addr>>,
    /// Each lies wholly inside one atom.
    pub hints: Vec<Hint>,
    /// Every difference, and every pointer to code or to the header. Unwind tables describe
    /// themselves and are left out.
    pub data_targets: Vec<DataTarget>,
    /// Every word of an atom that is not as first linked. So a `nop` not listed here was in the object.
    pub rewrites: Vec<Rewrite>,
}

impl Preserved {
    /// Loads the targets of `image`, a thin file or the arm64 slice of a fat one.
    pub fn load(_image: &Image<'_>, _source: &Source) -> Result<Self> {
        bail!(Refused, "preserved targets are not built yet")
    }

    /// Every relocated instruction. There are millions in a large image, so each call decodes them.
    pub fn instruction_targets(&self) -> Result<Vec<InstructionTarget>> {
        Ok(Vec::new())
    }

    pub fn atom_at(&self, addr: Addr) -> Option<&Atom> {
        self.atoms[..self.atoms.partition_point(|atom| atom.addr <= addr)].last().filter(|atom| addr < atom.range().end)
    }

    /// What the instruction at `place` was, if it has been rewritten.
    pub fn original(&self, place: Addr) -> Option<u32> {
        let index = self.rewrites.binary_search_by_key(&place, |rewrite| rewrite.place).ok()?;
        Some(self.rewrites[index].original)
    }
}
