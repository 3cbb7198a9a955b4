//! Why code is held rigid.

use serde::Serialize;

/// Why an atom of code keeps its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "`explanation` says what each means")]
#[non_exhaustive]
pub enum Reason {
    Assembly,
    LinkerCode,
    DataInCode,
    SeveralEntries,
    AddressTaken,
    ComputedBranch,
    JumpTable,
    Unwind,
    Template,
    Excluded,
    BiasedAddress,
}

/// All the reasons for which one atom is rigid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reasons {
    first: Option<Reason>,
    bits: u16,
}

impl From<Reason> for Reasons {
    fn from(reason: Reason) -> Self {
        Self { first: Some(reason), bits: 1 << reason as u16 }
    }
}

impl Reasons {
    pub fn extend(&mut self, later: Self) {
        *self = Self { first: self.first.or(later.first), bits: self.bits | later.bits };
    }

    pub fn contains(self, reason: Reason) -> bool {
        self.bits & Self::from(reason).bits != 0
    }

    pub fn is_empty(self) -> bool {
        self.first.is_none()
    }

    /// The reason that was found first, which is the one that is reported.
    pub fn first(self) -> Option<Reason> {
        self.first
    }
}

impl Reason {
    /// What the reason means, in a phrase.
    pub const fn explanation(self) -> &'static str {
        match self {
            Self::Assembly => "it may be assembly: no hints, no subsections or no unwind data",
            Self::LinkerCode => "it is a linker's thunk or branch island",
            Self::DataInCode => "it holds data, or may be read as data",
            Self::SeveralEntries => "control enters or leaves it other than by a call",
            Self::AddressTaken => "an address inside it is built",
            Self::ComputedBranch => "it branches to a computed address",
            Self::JumpTable => "its jump table's extent is not known",
            Self::Unwind => "its FDE or LSDA cannot be rewritten",
            Self::Template => "it would run anywhere, and the program can make a copy executable",
            Self::BiasedAddress => "it builds an address that lies outside the object it belongs to",
            Self::Excluded => "it was excluded on request",
        }
    }
}
