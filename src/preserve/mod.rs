//! Recovers what a link throws away: atoms, relocation targets and hints, all in the image's addresses.
//!
//! ```
//! use macho_opt::optimize::{Options, optimize};
//! use macho_opt::preserve::{Source, preserve};
//!
//! # let folder = tempfile::tempdir()?;
//! let sidecar = folder.path().join("program.relocs");
//! preserve("testdata/sample/lld-nohints".as_ref(), "testdata/sample/lld-nohints.map".as_ref(), &sidecar)?;
//!
//! // Later, once the image is stripped and the objects are gone:
//! let options = Options { source: Some(Source::Sidecar(sidecar)), hints_only: true, ..Options::default() };
//! assert!(optimize(&std::fs::read("testdata/sample/stripped")?, &options)?.report.removed > 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod codec;
mod command;
mod data;
mod from_map;
pub(crate) mod link;
mod rewrites;
mod sidecar;
mod targets;
mod trace;
mod unnamed;

use std::borrow::Cow;
use std::ops::Range;
use std::path::PathBuf;

pub use command::{Summary, preserve};
pub(crate) use data::{DataAtom, DataFacts};
pub(crate) use sidecar::SidecarKey;
pub(crate) use targets::{DataTarget, InstructionField, InstructionTarget};

use self::targets::PackedTargets;
pub(crate) use self::targets::TargetReader;
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::Image;
use crate::read::input::Input;
pub(crate) use crate::read::link_inputs::{Hint, HintKind};
use crate::read::runtime::Fixups;

/// Where the preserved targets come from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A link map, with the objects and archives that it names.
    Map(PathBuf),
    /// A file that `macho-opt preserve` wrote.
    Sidecar(PathBuf),
}

/// An input of the link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    /// The name as the map gives it: `dir/x.o` or `dir/lib.a(x.o)`.
    pub name: String,
    /// Whether the object has `MH_SUBSECTIONS_VIA_SYMBOLS`.
    pub subsections: bool,
}

/// A piece of an object's code that the linker placed whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Atom {
    pub addr: Addr,
    pub size: u32,
    /// An index into [`Preserved::owners`].
    pub owner: u32,
    /// Which of the owner's sections the atom was cut from.
    pub section: u8,
    /// The atom's alignment, as a power of two.
    pub align: u8,
    /// The alignment of the input section, as a power of two. Data inside the atom may rely on it.
    pub section_align: u8,
    /// Whether a compiler made that input section: a hint lies somewhere in it, or rustc named all its functions.
    pub section_is_compiled: bool,
}

impl Atom {
    pub fn range(&self) -> Range<Addr> {
        self.addr..self.addr + self.size.into()
    }
}

/// An instruction that a linker's hint pass or `optimize` has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rewrite {
    pub place: Addr,
    /// The instruction that a link without hints would have put there.
    pub original: u32,
}

/// The preserved targets of one arm64 image, checked against its bytes. Every list is sorted by
/// address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Preserved {
    pub owners: Vec<Owner>,
    /// The atoms of the code sections, which are disjoint and never empty. Code outside them is padding, is
    /// in [`Preserved::synthesized`], or came from no object.
    pub atoms: Vec<Atom>,
    /// Code that the linker wrote among the atoms: thunks and branch islands.
    pub synthesized: Vec<Range<Addr>>,
    /// The linker optimisation hints. Each lies wholly inside one atom.
    pub hints: Vec<Hint>,
    /// Every difference of two addresses, and every pointer to code or to the header. Those in unwind
    /// tables are left out, because the tables' own formats describe them.
    pub data_targets: Vec<DataTarget>,
    /// The constants in `__TEXT,__const` that code refers to and that have no name, such as LLVM's jump
    /// tables. Each extends to the next thing in its object that is named or referred to.
    pub unnamed_data: Vec<Range<Addr>>,
    /// Every word of an atom that differs from how it was first linked. A `nop` not listed here was in the object.
    pub rewrites: Vec<Rewrite>,
    /// `None` from a sidecar of version 1, or unless loaded for [`Purpose::Moving`].
    pub data: Option<DataFacts>,
    /// `None` unless loaded for [`Purpose::Moving`].
    instruction_targets: Option<PackedTargets>,
}

/// What the targets are wanted for. The purpose decides which lists are kept, but every check is always made.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// Changing instructions in place, which needs no instruction targets, unnamed data or [`DataFacts`].
    Rewriting,
    Moving,
}

impl Preserved {
    /// Loads the targets of `image`, a thin file or the arm64 slice of a fat one.
    pub fn load(image: &Image<'_>, source: &Source) -> Result<Self> {
        Self::load_for(Purpose::Moving, image, None, source)
    }

    /// As [`Preserved::load`], with the same checks, but without the lists that only moving code needs.
    pub(crate) fn load_for_rewriting(image: &Image<'_>, fixups: &Fixups<'_>, source: &Source) -> Result<Self> {
        Self::load_for(Purpose::Rewriting, image, Some(fixups), source)
    }

    fn load_for(purpose: Purpose, image: &Image<'_>, fixups: Option<&Fixups<'_>>, source: &Source) -> Result<Self> {
        if !image.is_arm64() {
            bail!(Refused, "targets are preserved only for arm64 images");
        }
        match (source, fixups) {
            (Source::Map(path), Some(fixups)) => from_map::load(image, fixups, path, purpose),
            (Source::Map(path), None) => {
                from_map::load(image, &Fixups::parse(image).context(|| "the image")?, path, purpose)
            }
            (Source::Sidecar(path), _) => sidecar::read(image, &Input::open(path)?, purpose).in_file(path),
        }
    }

    /// The contents of a sidecar, bound to the image that these targets were loaded for.
    pub fn to_sidecar(&self, image: &Image<'_>) -> Result<Vec<u8>> {
        sidecar::write(image, self)
    }

    fn packed_targets(&self) -> &PackedTargets {
        self.instruction_targets.as_ref().expect("instruction targets are loaded by whatever moves code")
    }

    /// The addend of the instruction or pointer at `place`. A sidecar of version 1 has only the addends of
    /// pointers to code.
    #[inline]
    pub fn addend_at(&self, place: Addr) -> i64 {
        match &self.data {
            Some(data) => data.addend_at(place),
            None => self.data_targets.binary_search_by_key(&place, |target| target.place).map_or(0, |at| {
                let target = &self.data_targets[at];
                if target.subtrahend.is_none() { data::untagged(target.addend) } else { 0 }
            }),
        }
    }

    /// The atom that holds an address.
    pub fn atom_at(&self, addr: Addr) -> Option<&Atom> {
        self.atoms[..self.atoms.partition_point(|atom| atom.addr <= addr)].last().filter(|atom| addr < atom.range().end)
    }
}

/// The bytes of `image` with each rewritten instruction as it was first linked.
pub(crate) fn restore<'a>(image: &Image<'a>, rewrites: &[Rewrite]) -> Cow<'a, [u8]> {
    let mut data = Cow::from(image.data);
    for rewrite in rewrites {
        let word = image.offset_of(rewrite.place).and_then(|offset| data.to_mut()[offset..].first_chunk_mut());
        word.into_iter().for_each(|word| *word = rewrite.original.to_le_bytes());
    }
    data
}
