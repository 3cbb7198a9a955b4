//! The tables that describe a finished link.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use foldhash::{HashMap, HashSet};

use super::layout::MapLayout;
use super::literals::{Literal, Literals};
use super::pieces::Placed;
use crate::addr::Addr;
use crate::preserve::trace::FixedSlots;
use crate::read::Image;
use crate::read::runtime::Fixups;

/// What a pointer holds once the image is loaded at its own address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pointee<'a> {
    Local(Addr),
    /// A number, which does not slide.
    Absolute(u64),
    /// A symbol of another image, and an addend.
    Import(&'a [u8], i64),
}

/// What is known of a referent's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location<'a> {
    /// The map or the image's imports give the address.
    Known(Pointee<'a>),
    /// A literal that has several copies, or that was not found where literals are expected. Only the
    /// reference itself can show which address is meant.
    Literal(Literal<'a>),
    /// One of the several places that this name may stand for.
    Namesake(&'a [u8]),
    /// The linker merged or made the referent, and the map does not say where it is.
    Unlisted,
    /// The referent is not in this link.
    Missing,
}

#[derive(Default)]
pub(super) struct Indirections<'a> {
    pub imports: HashSet<&'a [u8]>,
    pub slots: HashMap<Pointee<'a>, Vec<Addr>>,
}

/// The addresses of the map's rows and of the segments' ends, ascending, by name.
pub(super) type NameIndex<'a> = HashMap<Cow<'a, [u8]>, Vec<Addr>>;

/// Where a referent is, and the part of the addend that still has to be added.
pub(crate) struct Located<'a> {
    pub location: Location<'a>,
    pub addend: i64,
}

/// A link that has already been done, as its map, its objects and its image show it.
pub(crate) struct FinishedLink<'a> {
    pub image: &'a Image<'a>,
    /// Indexed by the map's file numbers. `None` for a file that is not an object, or is not available.
    pub objects: Vec<Option<Placed<'a>>>,
    /// Thunks and islands, ascending.
    pub synthesized: Vec<Range<Addr>>,
    pub(super) layout: &'a MapLayout<'a>,
    pub(super) is_arm64: bool,
    pub(super) globals: HashMap<&'a [u8], Pointee<'a>>,
    /// External symbols in sections that the linker merges.
    pub(super) merged_globals: HashMap<&'a [u8], Location<'a>>,
    pub(super) namesakes: OnceLock<NameIndex<'a>>,
    pub(super) fixups: &'a Fixups<'a>,
    pub(super) fixed_slots: FixedSlots,
    pub(super) indirections: Indirections<'a>,
    pub(super) literals: Literals<'a>,
}

impl<'a> FinishedLink<'a> {
    /// What the map calls one of its files.
    pub fn name(&self, file: usize) -> String {
        String::from_utf8_lossy(self.layout.map.files[file]).into_owned()
    }

    /// Each available object, with its number in the map.
    pub fn placed(&self) -> impl Iterator<Item = (usize, &Placed<'a>)> {
        self.objects.iter().enumerate().filter_map(|(file, placed)| Some((file, placed.as_ref()?)))
    }

    /// The GOT slots that point to `pointee`. Apple's current linker may make two.
    pub fn slots_for(&self, pointee: Pointee<'a>) -> &[Addr] {
        self.indirections.slots.get(&pointee).map_or(&[], Vec::as_slice)
    }
}
