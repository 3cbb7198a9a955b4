//! Why code is left alone.

use std::fmt;

macro_rules! reasons {
    ($($variant:ident $name:literal $explanation:literal,)*) => {
        /// Why a candidate, or a range of code, was left alone.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = $explanation] $variant,)*
        }

        impl Reason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The stable name that reports, filters and snapshots use.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// What the reason means, in a phrase.
            pub const fn explanation(self) -> &'static str {
                match self { $(Self::$variant => $explanation,)* }
            }
        }
    };
}

reasons! {
    OutOfReach "out-of-reach" "the target is over 1 MiB away, and no register holds an address near it",
    NoShorterForm "no-shorter-form" "the access has no pc-relative form, or the target is not aligned for it",
    NoUser "no-user" "no instruction nearby adds an offset to the page",
    ReadLater "read-later" "the register is also read by an instruction that cannot do without it",
    MayBeReadByCallee "may-be-read-by-callee" "the register reaches a call that may read it",
    MayBeReadByCaller "may-be-read-by-caller" "the register reaches a return, and a caller may read it",
    MayBeReadAfterBranch "may-be-read-after-branch" "the register reaches an indirect branch whose targets are unknown",
    Entered "entered" "control can enter the sequence with another value in the register",
    ComputedBranch "computed-branch" "a computed branch may land inside the sequence",
    SearchLimit "search-limit"
        "the search for readers of the register, or for uses of the function's address, reached its limit",
    Unreachable "unreachable" "no known path leads here, so it may be data",
    Data "data" "it is marked or read as data",
    MayBeData "may-be-data" "an address inside the function escapes, or it does not end as code does",
    SelfHashing "self-hashing" "the program reads this code, perhaps to check its hash",
    ReadsCode "reads-code" "it loads a pointer through which code is read",
    Writable "writable" "the code is in a writable segment, so the program may patch it",
    UnknownHandlers "unknown-handlers" "the function's exception table is not understood",
    Unconfirmed "unconfirmed" "the verifier could not prove every change to the function",
    Excluded "excluded" "it was excluded on request",
}

impl Reason {
    /// Whether the reason is only that a read cannot be ruled out. A hint may overrule such a reason.
    pub(crate) fn is_doubt(self) -> bool {
        matches!(
            self,
            Self::MayBeReadByCallee | Self::MayBeReadByCaller | Self::MayBeReadAfterBranch | Self::SearchLimit
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl serde::Serialize for Reason {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
