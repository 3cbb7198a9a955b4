//! What was measured. Every byte of every file has one section and one owner, so any way of summing
//! them gives the total.

use std::borrow::Cow;
use std::ops::{Add, AddAssign, Sub};

use foldhash::HashMap;
use serde::Serialize;

use super::names::{shorten, swift_type};
use super::savings::Savings;
use super::sentence::Sentence;
use crate::addr::Addr;
use crate::text::demangle;

// The rows that we name ourselves are in square brackets, which start no symbol.
/// The bytes that no symbol, function start, table or reference accounts for.
pub const UNEXPLAINED: &str = "[unexplained]";
pub const PADDING: &str = "[padding]";
pub const EXPORTS: &str = "[exports]";
pub const DEBUG_MAP: &str = "[debug map]";
/// The group of the symbols whose names show no crate, module, namespace or class, as in C.
pub const NO_GROUP: &str = "[no namespace]";
pub const NO_LIBRARY: &str = "[no library known]";
pub const NOT_GENERIC: &str = "[not generic]";

/// A number of bytes, in both of the ways that a user pays for them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Size {
    /// The bytes on disk, after any archive is unpacked.
    pub installed: u64,
    /// The bytes under deflate, or as their archive compresses them. Zero if the download was not measured.
    pub download: u64,
}

/// Where the bytes of an image, a folder or an archive are.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub(super) title: String,
    pub(super) files: Vec<File>,
    /// Whether the input is a folder or an archive, so that the names of the files matter.
    pub(super) holds_files: bool,
    pub(super) has_download: bool,
    pub(super) savings: Option<Savings>,
    pub(super) notes: Vec<Sentence>,
}

#[derive(Clone, Debug, Default)]
pub struct File {
    pub name: String,
    pub owners: Vec<Owner>,
    pub charges: Vec<Charge>,
    pub texts: Texts,
}

/// A symbol, a function without one, or a part of the file that belongs to no symbol.
#[derive(Clone, Debug)]
pub struct Owner {
    pub name: Name,
    /// Where the owner's bytes start, if it has any in a section.
    pub addr: Option<Addr>,
    /// How many other symbols have that address, as when the linker folded equal functions.
    pub aliases: u32,
    pub group: Text,
    pub scope: Option<Text>,
    pub generic: Option<Text>,
    pub library: Option<Text>,
    /// The sum of its charges.
    pub size: Size,
    /// The bytes of its code that a rewrite removes.
    pub saved: i64,
}

#[derive(Clone, Debug)]
pub enum Name {
    /// A mangled name, as the symbol table has it.
    Symbol(Box<[u8]>),
    /// A function whose name was stripped or made up. `user` is the named owner whose references lead to the
    /// function, if there is only one.
    Unnamed { user: Option<u32> },
    /// A name that is shown without demangling, such as `[padding]` or a file's name.
    Plain(Text),
}

/// Bytes of one section that go to one owner.
#[derive(Clone, Copy, Debug)]
pub struct Charge {
    pub section: Text,
    pub owner: u32,
    pub size: Size,
}

/// An index into a file's [`Texts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text(pub u32);

/// The names of a file's sections, groups, scopes, generics and libraries, each once.
#[derive(Clone, Debug, Default)]
pub struct Texts {
    pub all: Vec<String>,
    indices: HashMap<String, Text>,
}

impl Sizes {
    /// The size of everything. The rows of each [`View`](super::View) add up to it.
    pub fn total(&self) -> Size {
        self.files.iter().map(File::size).sum()
    }

    /// The installed bytes that no symbol, function start, table or reference accounts for.
    pub fn unexplained(&self) -> u64 {
        self.unexplained_size().installed
    }

    pub(super) fn unexplained_size(&self) -> Size {
        self.size_where(|file, owner| file.texts[owner.group] == *UNEXPLAINED)
    }

    /// The installed bytes of functions that have no name, with their tables and constants.
    pub fn unnamed(&self) -> u64 {
        self.size_where(|_, owner| matches!(owner.name, Name::Unnamed { .. })).installed
    }

    /// Whether the libraries of most symbols are known. A debug map may cover only a few of them.
    pub(super) fn knows_libraries(&self) -> bool {
        let placed = |is_known| self.size_where(|_, owner| owner.addr.is_some() && owner.library.is_some() == is_known);
        placed(true).installed > placed(false).installed
    }

    fn size_where(&self, is_counted: impl Fn(&File, &Owner) -> bool) -> Size {
        self.owners().filter(|(file, owner)| is_counted(file, owner)).map(|(_, owner)| owner.size).sum()
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = (&File, &Owner)> {
        self.files.iter().flat_map(|file| file.owners.iter().map(move |owner| (file, owner)))
    }
}

impl File {
    /// A file that is not looked into. All its bytes go to one owner, which has the file's name.
    pub fn whole(name: &str, section: &str, group: &str, size: Size) -> Self {
        let mut file = Self { name: name.into(), ..Self::default() };
        let (section, owner) = (file.texts.add(section), file.add_plain(name, group));
        file.charge(section, owner, size);
        file
    }

    pub fn size(&self) -> Size {
        self.owners.iter().map(|owner| owner.size).sum()
    }

    pub fn add(&mut self, owner: Owner) -> u32 {
        self.owners.push(owner);
        self.owners.len() as u32 - 1
    }

    pub fn add_plain(&mut self, name: &str, group: &str) -> u32 {
        let owner = Owner::new(Name::Plain(self.texts.add(name)), self.texts.add(group));
        self.add(owner)
    }

    #[inline]
    pub fn charge(&mut self, section: Text, owner: u32, size: Size) {
        self.owners[owner as usize].size += size;
        match self.charges.last_mut() {
            Some(last) if (last.section, last.owner) == (section, owner) => last.size += size,
            _ => self.charges.push(Charge { section, owner, size }),
        }
    }

    /// Notes the bytes that a rewrite removes at each address.
    pub fn credit(&mut self, savings: impl Iterator<Item = (Addr, i64)>) {
        // The owners that have an address come first, and ascend.
        let placed = self.owners.partition_point(|owner| owner.addr.is_some());
        for (addr, bytes) in savings {
            let after = self.owners[..placed].partition_point(|owner| owner.addr <= Some(addr));
            self.owners[..after].last_mut().into_iter().for_each(|owner| owner.saved += bytes);
        }
    }

    /// What a report calls an owner.
    pub fn label<'a>(&'a self, owner: &'a Owner) -> Cow<'a, str> {
        match &owner.name {
            Name::Symbol(symbol) => {
                let name = swift_type(symbol)
                    .map_or_else(|| demangle(symbol), |path| format!("{path}: {}", demangle(symbol)).into());
                if owner.aliases == 0 { name } else { format!("{name} [{} names]", owner.aliases + 1).into() }
            }
            Name::Plain(text) => Cow::Borrowed(&self.texts[*text]),
            Name::Unnamed { user } => {
                let user = user.map(|user| format!(", used by {}", self.name_of_user(user)));
                format!("[function at {}{}]", owner.addr.unwrap_or_default(), user.unwrap_or_default()).into()
            }
        }
    }

    /// As [`File::label`], without the addresses and counts that differ from one build to the next.
    pub fn bare_label<'a>(&'a self, owner: &'a Owner) -> Cow<'a, str> {
        match &owner.name {
            Name::Unnamed { user: Some(user) } => {
                format!("[unnamed functions used by {}]", self.name_of_user(*user)).into()
            }
            Name::Unnamed { user: None } => match &self.texts[owner.group] {
                group if is_ours(group) => "[unnamed functions]".into(),
                group => format!("[unnamed functions used by {group}]").into(),
            },
            Name::Symbol(symbol) => demangle(symbol),
            Name::Plain(text) => Cow::Borrowed(&self.texts[*text]),
        }
    }

    /// Thousands of functions may have one user, so its name is cut short.
    fn name_of_user(&self, user: u32) -> String {
        const MAX_MANGLED_LEN: usize = 1000;
        const MAX_SHOWN_LEN: usize = 160;
        let Name::Symbol(symbol) = &self.owners[user as usize].name else { unreachable!("a user has a name") };
        shorten(&demangle(&symbol[..symbol.len().min(MAX_MANGLED_LEN)]), MAX_SHOWN_LEN).into_owned()
    }
}

/// Whether a row's name is one of ours, and not one from the program.
pub fn is_ours(name: &str) -> bool {
    name.starts_with('[')
}

/// Whether a row of the symbol view is really a table, padding or the like, which the section view shows too.
pub fn is_overhead(name: &str) -> bool {
    is_ours(name) && !name.starts_with("[function at") && !name.starts_with("[unnamed functions")
}

impl Owner {
    pub fn new(name: Name, group: Text) -> Self {
        Self {
            name,
            addr: None,
            aliases: 0,
            group,
            scope: None,
            generic: None,
            library: None,
            size: Size::default(),
            saved: 0,
        }
    }
}

impl Texts {
    pub fn add(&mut self, text: &str) -> Text {
        self.indices.get(text).copied().unwrap_or_else(|| {
            let index = Text(self.all.len() as u32);
            self.all.push(text.into());
            self.indices.insert(text.into(), index);
            index
        })
    }
}

impl std::ops::Index<Text> for Texts {
    type Output = str;

    fn index(&self, Text(index): Text) -> &str {
        &self.all[index as usize]
    }
}

impl Add for Size {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self { installed: self.installed + other.installed, download: self.download + other.download }
    }
}

impl Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { installed: self.installed - other.installed, download: self.download - other.download }
    }
}

impl AddAssign for Size {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), Add::add)
    }
}
