//! One relocation of an object, and the bytes that it gives for a destination. Our own link and
//! the comparison with another linker's differ only in where they get the addresses.

use std::fmt::Display;
use std::ops::Range;
use std::ptr;

use goblin::elf::header::EM_ARM;
use goblin::elf::reloc::r_to_str;
use goblin::elf32::sym::{STT_FUNC, STT_GNU_IFUNC};

use super::file::{Rel, rels, word_at};
use super::program::{Program, SectionId, SymbolId};
use crate::addr::Addr;
use crate::error::{Error, Result, error};
use crate::reloc::{Kind, Misfit, Operands, Origin, Target, Via, elf_arm};
use crate::resolve::Entry;

#[derive(Clone, Copy)]
pub(super) struct Site {
    pub section: SectionId,
    pub offset: usize,
    pub kind: &'static Kind,
    pub symbol: SymbolId,
    pub addend: i64,
    /// The object's word at the place.
    pub word: u32,
}

/// An address, with whether the function there is Thumb. `thumb` is `None` for data and plain labels.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Destination {
    pub addr: Addr,
    pub thumb: Option<bool>,
}

/// What a GOT entry holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Access {
    Address,
    /// A variable's distance from the thread pointer.
    InitialExec,
    /// Two words for `__tls_get_addr`: a module, and a variable's offset in it.
    GeneralDynamic,
    /// The same two words, for the start of this module's variables.
    LocalDynamic,
}

/// The addresses of an image from which formulas measure.
#[derive(Default)]
pub(super) struct Origins {
    pub got: Addr,
    pub tls: Addr,
    pub tls_align: u64,
    pub segments: Vec<Range<Addr>>,
}

/// A relocation, resolved.
#[derive(Clone, Copy)]
pub(super) struct Patch {
    pub kind: &'static Kind,
    pub operands: Operands,
    pub through: Option<&'static str>,
    word: [u8; 4],
}

impl Destination {
    /// The destination of a symbol with this value and `STT_*` kind.
    pub fn of_symbol(value: Addr, kind: u8) -> Self {
        if matches!(kind, STT_FUNC | STT_GNU_IFUNC) { Self::code(value) } else { Self { addr: value, thumb: None } }
    }

    /// Where `bx` goes with this pointer.
    pub fn code(pointer: Addr) -> Self {
        Self { addr: Addr(pointer.0 & !1), thumb: Some(pointer.0 & 1 == 1) }
    }

    pub fn pointer(self) -> u32 {
        self.addr.0 as u32 | u32::from(self.thumb == Some(true))
    }
}

impl Origins {
    /// A thread's variables follow two words of control block, at their own alignment.
    pub fn thread_pointer(&self) -> Addr {
        self.tls.offset(-(self.tls_align.max(8) as i64))
    }

    pub fn get(&self, origin: Origin, referent: Addr) -> Addr {
        match origin {
            elf_arm::GOT_ORG => self.got,
            elf_arm::TLS => self.tls,
            elf_arm::TP => self.thread_pointer(),
            elf_arm::SEGMENT => {
                self.segments.iter().rfind(|segment| segment.start <= referent).map_or(Addr(0), |found| found.start)
            }
            _ => Addr(0),
        }
    }
}

impl Site {
    pub fn is(&self, kind: &Kind) -> bool {
        ptr::eq(self.kind, kind)
    }

    pub fn is_branch(&self) -> bool {
        self.kind.via == Via::Branch
    }

    pub fn is_marker(&self) -> bool {
        self.kind.formula.target == Target::Nothing
    }

    /// Whether the field is a whole pointer, which the dynamic loader can fix up.
    pub fn is_pointer(&self) -> bool {
        self.is(&elf_arm::ABS32) || self.is(&elf_arm::TARGET1)
    }

    /// The kind of GOT entry that the place refers to, if any.
    pub fn access(&self) -> Option<Access> {
        match self.kind.via {
            Via::Direct | Via::Branch => None,
            Via::Got => Some(Access::Address),
            Via::ThreadLocal if self.is(&elf_arm::TLS_IE32) => Some(Access::InitialExec),
            Via::ThreadLocal if self.is(&elf_arm::TLS_GD32) => Some(Access::GeneralDynamic),
            Via::ThreadLocal => Some(Access::LocalDynamic),
        }
    }

    /// How far ahead of a branch the program counter reads. The addend makes up for that.
    pub fn pc_bias(&self) -> i64 {
        if elf_arm::leaves_thumb(self.kind) { 4 } else { 8 }
    }

    /// Where a branch to `referent` arrives, and in which instruction set.
    pub fn arrival(&self, referent: Destination) -> Destination {
        let thumb = referent.thumb.unwrap_or_else(|| elf_arm::enters_thumb(self.kind));
        Destination { addr: referent.addr.offset(self.addend + self.pc_bias()), thumb: Some(thumb) }
    }

    /// The same branch, with the addend that takes it to the very start of a veneer.
    pub fn redirected(&self) -> Self {
        Self { addend: -self.pc_bias(), ..*self }
    }

    /// The destination that stands for an undefined weak symbol. It is the next instruction for a branch,
    /// the place itself for a distance, and otherwise 0.
    pub fn nowhere(&self, p: Addr, origins: &Origins) -> Destination {
        let data = |addr| Destination { addr, thumb: None };
        match self.kind.formula.origin {
            _ if self.is_branch() => {
                Destination { addr: p + self.kind.field.size as u64, thumb: Some(elf_arm::leaves_thumb(self.kind)) }
            }
            _ if self.is(&elf_arm::PREL31) => data(p + 4),
            origin @ (elf_arm::TLS | elf_arm::TP) => data(origins.get(origin, p)),
            Origin::Place(_) if self.access().is_none() => data(p),
            _ => data(Addr(0)),
        }
    }

    /// Resolves the place `p` for the referent `to` and its GOT entry `g`.
    #[inline]
    pub fn patch(&self, p: Addr, to: Destination, g: Addr, origins: &Origins) -> Result<Patch, Misfit> {
        let (mut kind, mut word) = (self.kind, self.word);
        if self.is_branch() && to.thumb.is_some_and(|thumb| thumb != elf_arm::enters_thumb(kind)) {
            let expected = "one that can change between ARM and Thumb";
            (kind, word) = elf_arm::exchange(kind, word).ok_or(Misfit::Instruction { expected })?;
        }
        let s = if self.is(&elf_arm::BASE_PREL) { origins.got } else { to.addr };
        let origin = origins.get(kind.formula.origin, s);
        let operands = Operands { s, a: self.addend, p, g, origin, t: to.thumb == Some(true) };
        let mut word = word.to_le_bytes();
        kind.apply(&mut word, 0, &operands)?;
        Ok(Patch { kind, operands, through: None, word })
    }
}

impl Patch {
    /// The place as the object has it.
    pub fn unresolved(site: &Site, p: Addr) -> Self {
        let operands = Operands { p, a: site.addend, ..Operands::default() };
        Self { kind: site.kind, operands, through: None, word: site.word.to_le_bytes() }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.word[..self.kind.field.size]
    }
}

impl Program<'_> {
    /// The section's relocations. Each lies inside the section, and names a symbol that exists.
    pub fn sites(&self, section: SectionId) -> impl Iterator<Item = Result<Site>> {
        rels(self.sections[section].rels).map(move |rel| self.site(section, rel))
    }

    #[inline]
    pub fn site(&self, id: SectionId, Rel { offset, r_type, symbol }: Rel) -> Result<Site> {
        let (section, offset) = (&self.sections[id], offset as usize);
        let (place, word) = (|| self.place(id, offset), word_at(section.data, offset));
        let kind = elf_arm::lookup(r_type, word).ok_or_else(|| {
            error!(Refused, "{}: R_{} ({r_type}) is not supported", place(), r_to_str(r_type, EM_ARM))
        })?;
        let &symbol = (self.objects[section.object].symbols.get(symbol))
            .ok_or_else(|| error!(Malformed, "{}: symbol {symbol} does not exist", place()))?;
        let site = Site { section: id, offset, kind, symbol, addend: 0, word };
        Ok(Site { addend: kind.addend(section.data, offset).map_err(|misfit| self.misfit(&site, misfit))?, ..site })
    }

    pub fn misfit(&self, site: &Site, misfit: Misfit) -> Error {
        site.kind.error(self.place(site.section, site.offset), self.symbols[site.symbol].shown(), misfit)
    }

    pub fn refusal(&self, site: &Site, cause: impl Display) -> Error {
        let (place, symbol) = (self.place(site.section, site.offset), self.symbols[site.symbol].shown());
        error!(Refused, "{place}: {} to {symbol}: {cause}", site.kind.name)
    }

    pub fn entry<'e>(&'e self, site: &Site, patch: &'e Patch) -> Entry<'e> {
        let section = &self.sections[site.section];
        Entry {
            file: &self.objects[section.object].unit.name,
            section: section.name,
            offset: site.offset as u64,
            kind: patch.kind,
            referent: self.symbols[site.symbol].name,
            minus: None,
            through: patch.through,
            operands: patch.operands,
            before: &section.data[site.offset..][..patch.kind.field.size],
            after: patch.bytes(),
        }
    }
}
