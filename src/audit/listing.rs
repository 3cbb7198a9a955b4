//! The listing that every format shows. There may be millions of entries, so each is small and refers to
//! its function, class, referent and words by their indices in the listing's tables.

use std::borrow::Cow;
use std::ops::Range;

use serde::Serialize;

use super::names::{Name, Table};
use crate::addr::Addr;
use crate::facts::Protected;
use crate::read::input::Input;
use crate::shrink::Change;
use crate::size;

/// The rewrites of one image, and what was left alone.
#[derive(Default)]
pub struct Listing<'a> {
    pub(super) title: String,
    /// The bytes of the code sections.
    pub(super) code: Change,
    /// For a difference of two images, whether their code is the same.
    pub(super) same_code: Option<bool>,
    /// The image and how to measure it, for the sizes on the HTML page. `None` if it has no slice to rewrite.
    pub(super) measurable: Option<(&'a Input, size::Options)>,
    pub(super) names: Table<'a>,
    /// The link's inputs, if they are known.
    pub(super) owners: Vec<String>,
    /// Ascending by address.
    pub(super) functions: Vec<Function>,
    pub(super) classes: Vec<Class>,
    pub(super) referents: Vec<Referent>,
    /// Ascending by address.
    pub(super) entries: Vec<Entry>,
    pub(super) words: Vec<Word>,
    pub(super) protected: Vec<Protected>,
    /// Differences that belong to no instruction.
    pub(super) unexplained: Vec<String>,
    pub(super) notes: Vec<String>,
}

pub struct Function {
    pub range: Range<Addr>,
    /// Indices into the sorted names. A function has several if equal functions were folded, and none if it
    /// was stripped.
    pub names: Range<usize>,
    /// An index into [`Listing::owners`].
    pub owner: Option<u32>,
    /// The index of the function that this one branches to, if the branch is its only instruction.
    pub thunk_to: Option<u32>,
    pub shown: Shown,
}

/// Whether a function passed the filter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    No,
    Yes,
    /// The filter named the function, so it is listed even if it has no entries.
    Requested,
}

/// A kind, a verdict and a reason, which many entries have in common.
#[derive(Serialize)]
pub struct Class {
    pub kind: String,
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub explanation: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// The analysis alone shows that the rewrite is safe.
    Proved,
    /// The rewrite is safe only if a compiler's hint is right that a register is dead.
    Vouched,
    /// The verifier's proof has a gap.
    Assumed,
    /// `shrink` would make the change.
    Planned,
    /// The code is left as it is.
    Left,
    /// Two images differ in a way that the verifier calls wrong.
    Unexplained,
}

/// What an address-building sequence refers to.
pub struct Referent {
    pub addr: Addr,
    pub name: String,
}

/// One `adrp` with the instructions that use it, or what one pass of `shrink` does to one function.
pub struct Entry {
    pub addr: Addr,
    pub function: u32,
    pub class: u32,
    pub referent: Option<u32>,
    /// How many instructions are removed.
    pub removed: i32,
    pub words: Range<u32>,
    /// In a diff, the verifier's sentence on why the change is not proved.
    pub detail: Option<Box<str>>,
}

/// An instruction, which may be the same before and after.
#[derive(Clone, Copy)]
pub struct Word {
    pub addr: Addr,
    pub before: u32,
    pub after: u32,
}

impl Listing<'_> {
    /// Whether this is the difference of two images whose code is not the same.
    pub fn code_differs(&self) -> bool {
        self.same_code == Some(false)
    }

    pub(super) fn names_of(&self, function: &Function) -> &[Name<'_>] {
        &self.names.sorted[function.names.clone()]
    }

    pub(super) fn aliases_of(&self, function: &Function) -> &[Name<'_>] {
        self.names_of(function).get(1..).unwrap_or_default()
    }

    /// A function's first name, or else its address.
    pub(super) fn label(&self, function: &Function) -> Cow<'_, str> {
        self.names_of(function)
            .first()
            .map_or_else(|| function.range.start.to_string().into(), |name| (*name.text).into())
    }

    pub(super) fn words_of(&self, entry: &Entry) -> &[Word] {
        &self.words[entry.words.start as usize..entry.words.end as usize]
    }

    pub(super) fn referent_of(&self, entry: &Entry) -> Option<&Referent> {
        entry.referent.map(|index| &self.referents[index as usize])
    }

    /// Those of the functions at `indices` that passed the filter, each with its entries.
    pub(super) fn by_function(&self, indices: Range<usize>) -> impl Iterator<Item = (&Function, &[Entry])> {
        let mut rest = &self.entries[self.entries.partition_point(|entry| (entry.function as usize) < indices.start)..];
        let with_entries = move |index: usize| {
            let own;
            (own, rest) = rest.split_at(rest.iter().take_while(|entry| entry.function as usize == index).count());
            (&self.functions[index], own)
        };
        indices.map(with_entries).filter(|(function, _)| function.shown != Shown::No)
    }
}

impl Function {
    pub fn size(&self) -> u64 {
        (self.range.end - self.range.start) as u64
    }
}

impl Class {
    pub fn new(kind: impl ToString, verdict: Verdict) -> Self {
        Self { kind: kind.to_string(), verdict, reason: None, explanation: None }
    }

    pub fn because(self, reason: impl Serialize, explanation: Option<&'static str>) -> Self {
        Self { reason: Some(name_of(reason)), explanation, ..self }
    }
}

impl Verdict {
    pub const ALL: [Self; 6] =
        [Self::Proved, Self::Vouched, Self::Assumed, Self::Planned, Self::Left, Self::Unexplained];

    pub fn is_rewrite(self) -> bool {
        self < Self::Left
    }
}

/// The name that JSON gives a variant of an enum, such as `out-of-reach`.
pub fn name_of(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().expect("the variant has no fields").into()
}
