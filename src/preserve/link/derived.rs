//! A relocation together with its operands and its verdict.

use super::finished::FinishedLink;
use crate::addr::Addr;
use crate::error::{Result, error};
use crate::read::Section;
use crate::read::link_inputs::Relocation;
use crate::reloc::{Kind, Origin, macho_arm64, macho_x86_64};

/// How a field of the image compares with what its relocation asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The field agrees, perhaps by way of a stub or thunk, or with a GOT slot bypassed.
    Agrees,
    /// The image's value was taken on trust, for this reason.
    Assumed(&'static str),
    Differs,
}

/// A relocation with its operands.
#[derive(Clone, Copy)]
pub(crate) struct Derived {
    pub relocation: Relocation,
    /// The kind of relocation that the linker applied, after any relaxation.
    pub kind: &'static Kind,
    pub place: Addr,
    /// The address used: the referent's, or its stub's, thunk's or slot's. `None` for an import.
    pub referent: Option<Addr>,
    pub addend: i64,
    /// The address that a difference or a distance is measured from.
    pub origin: Option<Addr>,
    pub verdict: Verdict,
}

impl Derived {
    #[inline(always)]
    pub(super) fn new(relocation: Relocation, kind: &'static Kind, place: Addr, referent: Option<Addr>) -> Self {
        Self { relocation, kind, place, referent, addend: 0, origin: None, verdict: Verdict::Agrees }
    }
}

impl FinishedLink<'_> {
    /// Looks a relocation up in the table of kinds.
    #[inline(always)]
    pub fn relocation_kind(&self, section: &Section, relocation: &Relocation) -> Result<&'static Kind> {
        let &Relocation { offset, r_type, size, pcrel, .. } = relocation;
        let length = size.trailing_zeros() as u8;
        let kind = match self.is_arm64 {
            true => macho_arm64::lookup(r_type, length, pcrel, &section.data[offset as usize..]),
            false => macho_x86_64::lookup(r_type, length, pcrel),
        };
        kind.ok_or_else(|| {
            error!(Malformed, "the relocation at {}+{offset:#x} is of no known kind", section.full_name())
        })
    }
}

/// Whether the field holds only a page, or only an offset in one.
#[inline]
pub(super) fn is_half_of_pair(kind: &Kind) -> bool {
    matches!(kind.formula.origin, Origin::Page | Origin::OwnPage)
}
