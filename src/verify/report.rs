//! What a verification found. It holds addresses and words only, so it is cheap to build.

use serde::Serialize;

use super::shrunk::Moved;
use crate::addr::Addr;
use crate::arm64::Reg;

/// The findings for two whole files.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// One for each slice of the original, in header order.
    pub slices: Vec<SliceReport>,
}

/// The findings for one architecture.
#[derive(Clone, Debug, Default)]
pub struct SliceReport {
    /// The name that `lipo` gives the architecture.
    pub arch: &'static str,
    /// Every changed word of code, in regions that ascend by their first address.
    pub regions: Vec<Region>,
    /// What is wrong outside the code.
    pub faults: Vec<Fault>,
    /// Differences that do not change behaviour.
    pub notes: Vec<Note>,
    /// If the image was shrunk, what became of each function, ascending.
    pub functions: Vec<Moved>,
}

/// Changed words that build or use one another's addresses. They need not be adjacent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Ascending, and never empty.
    pub words: Vec<Word>,
}

/// One changed word of code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word {
    pub addr: Addr,
    pub before: u32,
    pub after: u32,
    /// The address that the original built or accessed, if known. For a load from a constant GOT
    /// slot it is the address in the slot.
    pub target: Option<Addr>,
    pub verdict: Verdict,
}

/// Whether a change keeps the program's behaviour. Worse verdicts compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Proved,
    /// Nothing was found against the change, but its proof has this gap.
    Assumed(Reason),
    /// It changes behaviour, or is not understood.
    Wrong(Reason),
}

/// A [`Cause`], and where it shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reason {
    pub cause: Cause,
    /// The register concerned.
    pub reg: Option<Reg>,
    /// The instruction that shows the cause, if that is not the changed word itself.
    pub at: Option<Addr>,
}

/// Why a change is not proved. `docs/verify.md` has the rule behind each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// It is not a change to how an address is built or used.
    NotUnderstood,
    /// An access was added or dropped, or has another width or register.
    DifferentOperation,
    /// An access is at another address.
    DifferentAddress,
    /// An address is the same, but is derived from another object, so it would not stay the same if that moved.
    Provenance,
    /// A base register does not hold one known address on every way in.
    UnknownAddress,
    /// The word is data.
    Data,
    /// The word is in a module that hashes its own code.
    SelfHashed,
    /// A register that differs is read.
    Read,
    /// A register that differs is read, perhaps as a value left undefined.
    ReadAsFiller,
    /// A register that differs is read after a call that may never return.
    ReadAfterCall,
    /// A register that differs reaches code that cannot be seen.
    ReadByUnknownCode,
    /// A register that differs reaches a return, and a caller may read it.
    ReadByCaller,
    /// A register that differs reaches an indirect branch.
    ReadAfterBranch,
    /// A register that differs was not followed to the end of its life.
    NotFollowed,
    /// A register that differs is saved on the stack.
    Saved,
    /// An address is carried across a call, in a register that the callee must preserve.
    KeptByCallee,
    /// A computed branch may land inside the sequence.
    ComputedBranch,
    /// The sequence may be entered in a way that is not seen.
    UnseenEntry,
}

/// Something wrong outside the code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Fault {
    /// The first byte concerned, counted from the start of the slice.
    pub offset: Option<usize>,
    /// What is wrong.
    pub message: String,
}

/// A difference that is reported and allowed, or a limit of the check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Note {
    /// The UUID is new.
    NewUuid,
    /// The signature is new.
    NewSignature,
    /// An object's time in the debug map is new.
    NewDebugMapTime,
    /// The code has been shrunk.
    Shrunk,
    /// With no map or sidecar, every pointer to code is assumed to have been found. It counts as one assumption.
    PointersAssumed,
    /// The search for where the code went has failed. What counts as wrong may be that search's mistake.
    CodeNotFound,
}

/// How many regions have each verdict. Faults outside the code count as wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    /// Shown to keep the behaviour.
    pub proved: usize,
    /// Nothing was found against them, but their proofs have gaps.
    pub assumed: usize,
    /// They change the behaviour, or are not understood.
    pub wrong: usize,
}

impl Report {
    pub fn counts(&self) -> Counts {
        Counts::of(&self.slices)
    }
}

impl SliceReport {
    pub fn counts(&self) -> Counts {
        Counts::of(std::slice::from_ref(self))
    }

    /// A report of one fault that rules out any further check.
    pub(super) fn failed(message: impl std::fmt::Display) -> Self {
        Self { faults: vec![Fault { offset: None, message: message.to_string() }], ..Self::default() }
    }

    pub(super) fn note(&mut self, note: Note) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

impl Counts {
    fn of(slices: &[SliceReport]) -> Self {
        let mut counts = Self { wrong: slices.iter().map(|slice| slice.faults.len()).sum(), ..Self::default() };
        counts.assumed = slices.iter().filter(|slice| slice.notes.contains(&Note::PointersAssumed)).count();
        for region in slices.iter().flat_map(|slice| &slice.regions) {
            match region.verdict() {
                Verdict::Proved => counts.proved += 1,
                Verdict::Assumed(_) => counts.assumed += 1,
                Verdict::Wrong(_) => counts.wrong += 1,
            }
        }
        counts
    }

    /// Whether nothing is wrong and, if `strict`, nothing is assumed.
    pub fn passes(self, strict: bool) -> bool {
        self.wrong == 0 && !(strict && self.assumed > 0)
    }
}

impl Region {
    /// The address of its first word.
    pub fn addr(&self) -> Addr {
        self.words[0].addr
    }

    /// The worst verdict among its words.
    pub fn verdict(&self) -> Verdict {
        self.words.iter().map(|word| word.verdict).max().unwrap_or(Verdict::Proved)
    }
}

impl Verdict {
    /// `proved`, `assumed` or `wrong`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Proved => "proved",
            Self::Assumed(_) => "assumed",
            Self::Wrong(_) => "wrong",
        }
    }

    /// Whether it is proved or, unless `strict`, assumed.
    pub fn passes(self, strict: bool) -> bool {
        matches!((self, strict), (Self::Proved, _) | (Self::Assumed(_), false))
    }

    pub fn reason(self) -> Option<Reason> {
        match self {
            Self::Proved => None,
            Self::Assumed(reason) | Self::Wrong(reason) => Some(reason),
        }
    }
}

impl Reason {
    /// One sentence, with `place` naming the instruction that shows it.
    pub fn explain(&self, place: impl FnOnce(Addr) -> String) -> String {
        let reg = self.reg.map_or_else(|| "a register".into(), |reg| reg.to_string());
        let at = self.at.map_or_else(|| "this instruction".into(), place);
        match self.cause {
            Cause::NotUnderstood => "this is not a change to how an address is built or used".into(),
            Cause::DifferentOperation => "the memory access differs in kind, width or register".into(),
            Cause::DifferentAddress => "the memory access is at a different address".into(),
            Cause::UnknownAddress => format!("{reg} is not known to hold one address on every way here"),
            Cause::Provenance => "the address no longer belongs to the object that it was derived from".into(),
            Cause::Data => "the word is data".into(),
            Cause::SelfHashed => "the word is in a module that hashes its own code".into(),
            Cause::Read => format!("{reg} differs, and {at} reads it"),
            Cause::ReadAsFiller => format!("{reg} differs, and {at} reads it, perhaps as a value left undefined"),
            Cause::ReadAfterCall => format!("{reg} differs, and {at} reads it if the call before it returns"),
            Cause::ReadByUnknownCode => format!("{reg} differs, and unknown code may read it after {at}"),
            Cause::ReadByCaller => format!("{reg} differs, and a caller may read it after {at}"),
            Cause::ReadAfterBranch => format!("{reg} differs, and may be read wherever {at} lands"),
            Cause::NotFollowed => format!("{reg} differs, and was not followed past {at}"),
            Cause::Saved => format!("{reg} differs, and {at} saves it on the stack"),
            Cause::KeptByCallee => format!("{at} must preserve {reg}"),
            Cause::ComputedBranch => format!("{at} may land here with another value in {reg}"),
            Cause::UnseenEntry => format!("{at} may be reached in a way that is not seen, with another value in {reg}"),
        }
    }
}

impl std::fmt::Display for Note {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Shrunk => "the code has been shrunk",
            Self::PointersAssumed => "with no map or sidecar, it is assumed that every pointer to code was found",
            Self::CodeNotFound => {
                "could not find where all the code went, so the image may be correct; --address-map with the file \
                 from `shrink --address-map` would settle it, with the --map or --relocs that `shrink` had"
            }
            Self::NewUuid => "the UUID is new",
            Self::NewSignature => "the signature is new",
            Self::NewDebugMapTime => "an object's time in the debug map is new",
        })
    }
}
