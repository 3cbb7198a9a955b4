//! The pointers that dyld fills in, whichever of the two formats lists them.

use goblin::mach::load_command::{DysymtabCommand, LC_DYLD_CHAINED_FIXUPS, LC_DYSYMTAB};

use super::{chained_fixups, dyld_opcodes};
use crate::addr::Addr;
use crate::error::{Context, Result, bail};
use crate::read::Image;

/// A pointer into the image itself, which dyld slides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rebase {
    pub place: Addr,
    /// The address that the pointer holds, without its top byte.
    pub target: Addr,
    /// The pointer's top byte, which the processor ignores; C++ type information keeps a flag there.
    pub tag: u8,
}

impl Rebase {
    /// Splits the pointer that `place` holds when the image is not slid.
    pub fn new(place: Addr, pointer: u64) -> Self {
        Self { place, target: Addr(pointer & u64::MAX >> 8), tag: (pointer >> 56) as u8 }
    }

    /// The pointer that `place` holds when the image is not slid.
    pub fn pointer(&self) -> u64 {
        self.target.0 | u64::from(self.tag) << 56
    }

    /// The address of the symbol that the pointer belongs to, given its relocation's addend. The addend may have
    /// carried into the top byte: a dylib's `table - 20000` is below zero, and a NaN-boxed pointer has high bits set.
    #[inline]
    pub fn anchor(&self, addend: i64) -> Addr {
        Self::new(self.place, self.target.offset(-addend).0).target
    }

    /// The anchor of `moved`, which is this pointer after its symbol has moved from `anchor`.
    #[inline]
    pub fn anchor_of_moved(&self, anchor: Addr, moved: &Self) -> Addr {
        anchor.offset(moved.pointer().wrapping_sub(self.pointer()) as i64)
    }
}

/// A symbol that dyld looks up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Import<'a> {
    /// A dylib's position among the load commands, from 1, or a `BIND_SPECIAL_DYLIB_*` value:
    /// 0 for this image, -1 the executable, -2 a flat look-up, -3 a weak look-up.
    pub library: i32,
    pub name: &'a [u8],
    /// Whether the symbol may be missing at run time.
    pub weak_import: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BindKind {
    /// Bound when the image is loaded.
    Eager,
    /// Bound on the first call. Until then the slot is a rebase to the stub helper.
    Lazy,
    /// Bound to whichever image's weak definition wins. In the opcode format the slot is also a
    /// rebase or an eager bind, which gives its default.
    Weak,
}

/// A pointer to a symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind<'a> {
    pub place: Addr,
    pub import: Import<'a>,
    pub addend: i64,
    pub kind: BindKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fixup<'a> {
    Rebase(Rebase),
    Bind(Bind<'a>),
}

/// Visits every fixup without storing any. One slot may be visited as a rebase and as a bind.
pub fn for_each_fixup<'a>(image: &Image<'a>, mut visit: impl FnMut(Fixup<'a>)) -> Result<()> {
    if let Some(command) = image.command(LC_DYSYMTAB) {
        let table: DysymtabCommand = command.parse()?;
        if table.nlocrel != 0 || table.nextrel != 0 {
            bail!(Refused, "the image lists its pointers as relocations, not as dyld opcodes or chained fixups");
        }
    }
    if ["__chain_starts", "__thread_starts"].iter().any(|name| image.section("__TEXT", name).is_some()) {
        bail!(Refused, "the image has firmware-style chained fixups");
    }
    if image.command(LC_DYLD_CHAINED_FIXUPS).is_some() {
        chained_fixups::read(image, &mut visit).context(|| "chained fixups")?;
    }
    if let Some(command) = image.dyld_info() {
        dyld_opcodes::read(image, command, &mut visit).context(|| "dyld opcodes")?;
    }
    Ok(())
}

/// All of an image's fixups, each list ascending by place.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fixups<'a> {
    pub rebases: Vec<Rebase>,
    pub binds: Vec<Bind<'a>>,
}

impl<'a> Fixups<'a> {
    pub fn parse(image: &Image<'a>) -> Result<Self> {
        let mut fixups = Self::default();
        for_each_fixup(image, |fixup| match fixup {
            Fixup::Rebase(rebase) => fixups.rebases.push(rebase),
            Fixup::Bind(bind) => fixups.binds.push(bind),
        })?;
        fixups.rebases.sort_unstable_by_key(|rebase| rebase.place);
        fixups.binds.sort_by_key(|bind| (bind.place, bind.kind));
        Ok(fixups)
    }

    pub fn rebase_at(&self, place: Addr) -> Option<&Rebase> {
        self.rebases.binary_search_by_key(&place, |rebase| rebase.place).ok().map(|index| &self.rebases[index])
    }

    /// The binds of one slot, in the order of [`BindKind`].
    pub fn binds_at(&self, place: Addr) -> &[Bind<'a>] {
        let rest = &self.binds[self.binds.partition_point(|bind| bind.place < place)..];
        &rest[..rest.iter().take_while(|bind| bind.place == place).count()]
    }

    /// The slot's rebase, unless a bind may replace it.
    pub fn fixed_rebase_at(&self, place: Addr) -> Option<&Rebase> {
        self.rebase_at(place).filter(|_| self.binds_at(place).is_empty())
    }
}
