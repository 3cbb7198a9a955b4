//! Gives each byte of a Mach-O file to an owner.
//!
//! The phases are `labels`, `references`, `pieces`, `owners` and `ledger`, in that order.
//!
//! The sections are cut into pieces at each symbol, function start and referenced address. A piece
//! with a name owns itself. One without, such as a string, an exception table or an FDE, goes to an
//! owner that refers to it. Last, the tables of `__LINKEDIT` are shared among the owners that they
//! describe. Places are offsets in the slice, so that the work is bounded by the file's size.

mod labels;
mod ledger;
mod owners;
mod pieces;
mod references;
mod sections;
mod tables;

use goblin::mach::constants::cputype::CPU_TYPE_ARM64;

pub use self::labels::Evidence;
use self::labels::Labels;
use self::ledger::Ledger;
use self::owners::Owners;
use self::pieces::Pieces;
use self::sections::Sections;
use self::tables::Tables;
use super::download::Curve;
use super::model::File;
use crate::error::Result;
use crate::read::{Image, fat};

/// The slice that is looked into: plain arm64 if there is one, or else arm64e, or else the first.
pub fn main_slice(data: &[u8]) -> Result<(fat::Slice<'_>, Image<'_>)> {
    let rank = |slice: &fat::Slice| (slice.arch() != "arm64", slice.cpu_type != CPU_TYPE_ARM64);
    let slice = fat::slices(data)?.into_iter().min_by_key(rank).expect("a file has a slice");
    Ok((slice, Image::parse(slice.data)?))
}

/// Charges every byte of `data` to an owner. `curve` is called in parallel with the search for owners.
pub fn measure(name: &str, data: &[u8], evidence: &Evidence<'_>, curve: impl FnOnce() -> Curve + Send) -> Result<File> {
    let (slice, image) = main_slice(data)?;
    let sections = Sections::new(&image);
    let find_owners = || -> Result<_> {
        let (labels, tables) = rayon::join(|| Labels::read(&sections, evidence), || Tables::read(&image));
        let (labels, tables) = (labels?, tables?);
        let references = references::find(&sections, &labels, &tables, evidence);
        let pieces = Pieces::cut(&sections, &labels, &references);
        Ok((Owners::find(&sections, &labels, &tables, pieces, &references), tables))
    };
    let (found, curve) = rayon::join(find_owners, curve);
    let (owners, tables) = found?;
    let file = Ledger::new(data, owners, &curve).fill(slice, &sections, &tables)?;
    Ok(File { name: name.into(), ..file })
}
