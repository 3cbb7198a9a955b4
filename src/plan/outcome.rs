//! What the plan says about each candidate.

use serde::Serialize;

use crate::addr::Addr;
use crate::arm64::Insn;
use crate::facts::{Protected, Reason};

/// Every decision about one image.
#[derive(Default)]
pub struct Plan {
    /// One list for each piece of the code. Joining half a million outcomes into one list would cost a
    /// tenth of the run.
    pub(super) outcomes: Vec<Vec<Outcome>>,
    /// The words to change, by address.
    pub edits: Vec<Edit>,
    /// The code that may not change whatever it holds, by address.
    pub protected: Vec<Protected>,
}

impl Plan {
    /// The outcome of each candidate, by address.
    pub fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        self.outcomes.iter().flatten()
    }
}

/// The fate of one `adrp` and the instructions that use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The address of the `adrp`.
    pub addr: Addr,
    /// The address that its first user builds or accesses: for a GOT load, the slot.
    pub referent: Addr,
    pub kind: Kind,
    /// Whether a linker optimisation hint names it.
    pub hinted: bool,
    /// How many instructions it turns into `nop`s.
    pub removed: u16,
    pub verdict: Verdict,
}

/// Whether a candidate was rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Rewritten, on the analysis alone.
    Proved,
    /// Rewritten, relying on a hint that a register is dead.
    Vouched,
    /// Left as it was.
    Left(Reason),
}

/// One changed instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edit {
    pub addr: Addr,
    pub before: u32,
    pub after: u32,
    /// The [`Outcome::addr`] of the candidate that it belongs to.
    pub candidate: Addr,
}

/// The shape of a candidate. The first eight are those that hints can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[non_exhaustive]
pub enum Kind {
    /// An `adrp` of a page that a register already holds.
    AdrpAdrp,
    /// A load from a page.
    AdrpLdr,
    /// An address built in full, then loaded from.
    AdrpAddLdr,
    /// An address taken from the GOT, then loaded from.
    AdrpLdrGotLdr,
    /// An address built in full, then stored to.
    AdrpAddStr,
    /// An address taken from the GOT, then stored to.
    AdrpLdrGotStr,
    /// An address built in full.
    AdrpAdd,
    /// An address taken from the GOT.
    AdrpLdrGot,
    /// A store to a page.
    AdrpStr,
    /// Any shape, rewritten to count from a nearby address that a register already holds.
    NearBase,
    /// An `adrp` with no user of a known form.
    Other,
}

impl Kind {
    /// Every kind, in the order that reports list them.
    pub const ALL: [Self; 11] = [
        Self::AdrpAdrp,
        Self::AdrpLdr,
        Self::AdrpAddLdr,
        Self::AdrpLdrGotLdr,
        Self::AdrpAddStr,
        Self::AdrpLdrGotStr,
        Self::AdrpAdd,
        Self::AdrpLdrGot,
        Self::AdrpStr,
        Self::NearBase,
        Self::Other,
    ];

    /// The kind of a sequence that makes a whole address, by `add` or else `from_slot` in the GOT.
    /// `follower` is the next instruction to use that address.
    pub(crate) fn of_address(from_slot: bool, follower: Option<Insn>) -> Self {
        let [alone, load, store] = match from_slot {
            true => [Self::AdrpLdrGot, Self::AdrpLdrGotLdr, Self::AdrpLdrGotStr],
            false => [Self::AdrpAdd, Self::AdrpAddLdr, Self::AdrpAddStr],
        };
        match follower {
            Some(Insn::Access { op, .. }) if op.is_load() => load,
            Some(Insn::Access { .. }) => store,
            _ => alone,
        }
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
