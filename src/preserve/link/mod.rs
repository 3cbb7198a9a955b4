//! Replays a finished link from its map and its objects.
//!
//! The map gives each atom's address, and the addresses of most referents follow from those. The rest are
//! the linker's choice: which copy of a string to use, which slot or thunk, and whether to relax a load. We
//! read each choice from the image and check that it reaches the right thing. Then we fill in each atom's
//! fields ourselves, and compare the atom with the image byte for byte.
//!
//! Each file uses only those before it:
//!
//! 1. [`layout`] and [`files`] read the map and open its objects.
//! 2. [`pieces`], [`rows`] and [`objects`] cut each object into pieces and give each piece its address.
//! 3. [`finished`] holds the whole link. [`literals`], [`namesakes`], [`referents`], [`delay_init`] and
//!    [`indirect`] answer where things are in it, and [`build`] puts it together.
//! 4. [`choices`] and [`fields`] work out each relocated field, and [`replay`] compares the result.

mod build;
mod choices;
mod delay_init;
mod derived;
mod fields;
mod files;
mod finished;
mod indirect;
mod layout;
mod literals;
mod locator;
mod namesakes;
mod objects;
mod pieces;
mod referents;
mod replay;
mod rows;

pub(crate) use self::derived::{Derived, Verdict};
pub(crate) use self::files::{Files, beside_map};
pub(crate) use self::finished::{FinishedLink, Located, Location, Pointee};
pub(crate) use self::layout::{MapLayout, is_made_by_linker};
pub(crate) use self::objects::STALE;
pub(crate) use self::pieces::{Piece, Placed, Treatment};
pub(crate) use self::replay::Replayed;
