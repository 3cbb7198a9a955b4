//! Symbol resolution: one definition for each external name.
//!
//! A strong definition beats a weak one, and the first weak one beats later ones. Either beats a tentative
//! definition (`int x;` under `-fcommon`), and among those the largest counts. A name that no object
//! defines comes from the first archive or dylib that has it, regardless of where the reference is.

use foldhash::{HashMap, HashMapExt};
use goblin::mach::constants::S_THREAD_LOCAL_VARIABLES;
use goblin::mach::symbols::{N_INDR, N_PEXT, N_TYPE, N_UNDF};
use object::macho::{N_SYMBOL_RESOLVER, N_WEAK_DEF, N_WEAK_REF};

use super::dylib::Export;
use super::unit::{Meaning, Spot, Unit};
use crate::error::{Context, Result, bail};
use crate::read::Symbol;

/// An address that only the layout knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary<'a> {
    Header,
    Segment { name: &'a [u8], is_end: bool },
    Section { segment: &'a [u8], name: &'a [u8], is_end: bool },
}

impl<'a> Boundary<'a> {
    /// Reads `segment$start$SEGMENT`, `section$end$SEGMENT$SECTION` and the like.
    pub fn parse(symbol: &'a [u8]) -> Option<Self> {
        let parts: Vec<_> = symbol.splitn(4, |&byte| byte == b'$').collect();
        let is_end = *parts.get(1)? == b"end";
        if !is_end && parts[1] != b"start" || parts.iter().any(|part| part.len() > 16) {
            return None;
        }
        match parts[..] {
            [b"segment", _, name] => Some(Self::Segment { name, is_end }),
            [b"section", _, segment, name] => Some(Self::Section { segment, name, is_end }),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Definition<'a> {
    Undefined,
    /// `symbol` is the defining entry among the unit's symbols.
    Atom {
        unit: u32,
        symbol: u32,
        spot: Spot,
    },
    Absolute(u64),
    /// A tentative definition, aligned to `2^align` bytes.
    Tentative {
        size: u64,
        align: u8,
    },
    Boundary(Boundary<'a>),
    /// An import. With no `dylib`, dyld looks for it in every image.
    Import {
        dylib: Option<u32>,
        export: Export,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Global<'a> {
    pub name: &'a [u8],
    pub definition: Definition<'a>,
    pub is_weak: bool,
    /// Whether the symbol is private to the image.
    pub is_hidden: bool,
    pub is_thread_local: bool,
    /// Whether every reference allows the symbol to be missing at run time.
    pub is_optional: bool,
    /// Whether this is a strong definition of something that a dylib defines weakly, such as `operator new`.
    pub overrides: bool,
    /// Whether any kept atom needs the symbol.
    pub is_used: bool,
    /// The unit that defines the symbol, if one does.
    unit: u32,
    /// Whether `--define` gave the symbol its value, which beats any object's.
    is_forced: bool,
}

impl Global<'_> {
    pub fn is_exported(&self) -> bool {
        !self.is_hidden && !matches!(self.definition, Definition::Undefined | Definition::Import { .. })
    }

    /// Whether dyld picks one definition among all images, so that even our own must be reached indirectly.
    pub fn is_coalesced(&self) -> bool {
        match self.definition {
            Definition::Import { export, .. } => export.is_weak,
            Definition::Atom { .. } => self.is_weak && !self.is_hidden,
            _ => false,
        }
    }
}

/// Two strong definitions of one name.
pub struct Duplicate {
    pub global: u32,
    pub units: [u32; 2],
}

#[derive(Default)]
pub struct Globals<'a> {
    pub all: Vec<Global<'a>>,
    by_name: HashMap<&'a [u8], u32>,
    pub duplicates: Vec<Duplicate>,
    /// The unit and atom of each weak definition that lost.
    pub losers: Vec<(u32, u32)>,
}

impl<'a> Globals<'a> {
    pub fn with_capacity(count: usize) -> Self {
        Self { all: Vec::with_capacity(count), by_name: HashMap::with_capacity(count), ..Self::default() }
    }

    pub fn find(&self, name: &[u8]) -> Option<u32> {
        self.by_name.get(name).copied()
    }

    /// The global of this name, made undefined if it is new.
    pub fn intern(&mut self, name: &'a [u8]) -> u32 {
        *self.by_name.entry(name).or_insert_with(|| {
            self.all.push(Global {
                name,
                definition: Definition::Undefined,
                is_weak: false,
                is_hidden: false,
                is_thread_local: false,
                is_optional: true,
                overrides: false,
                is_used: true,
                unit: 0,
                is_forced: false,
            });
            self.all.len() as u32 - 1
        })
    }

    pub fn force(&mut self, name: &'a [u8], value: u64) {
        let id = self.intern(name);
        let global = &mut self.all[id as usize];
        (global.definition, global.is_forced) = (Definition::Absolute(value), true);
    }

    /// Enters a unit's external symbols, and points them at their globals.
    pub fn add(&mut self, index: u32, unit: &mut Unit<'a>) -> Result<()> {
        for (symbol_index, name) in std::mem::take(&mut unit.externals) {
            let (id, symbol) = (self.intern(name), unit.symbol(symbol_index));
            let own = std::mem::replace(&mut unit.meanings[symbol_index as usize], Meaning::Global(id));
            refuse_exotic(&symbol).context(|| format!("{}: {}", unit.origin, name.escape_ascii()))?;
            match own {
                Meaning::Local(spot) => {
                    let definition = Definition::Atom { unit: index, symbol: symbol_index, spot };
                    if self.define(id, index, definition, &symbol) {
                        let kind = unit.section_of(spot.atom).kind();
                        self.all[id as usize].is_thread_local = kind == S_THREAD_LOCAL_VARIABLES;
                    }
                }
                Meaning::Absolute => drop(self.define(id, index, Definition::Absolute(symbol.value), &symbol)),
                _ if symbol.kind & N_TYPE != N_UNDF => {}
                _ if symbol.value != 0 => self.all[id as usize].define_tentatively(&symbol),
                _ => self.all[id as usize].is_optional &= symbol.desc & N_WEAK_REF.0 != 0,
            }
        }
        Ok(())
    }

    /// Returns whether the new definition won.
    fn define(&mut self, id: u32, unit: u32, definition: Definition<'a>, symbol: &Symbol) -> bool {
        let global = &mut self.all[id as usize];
        let is_weak = symbol.desc & N_WEAK_DEF.0 != 0;
        // Both weak flags together say that nothing compares the address, so the symbol need not be exported.
        let is_hidden = symbol.kind & N_PEXT != 0 || is_weak && symbol.desc & N_WEAK_REF.0 != 0;
        let is_defined = matches!(global.definition, Definition::Atom { .. } | Definition::Absolute(_));
        let wins = !is_defined || global.is_weak && !is_weak;
        let loser = if wins { std::mem::replace(&mut global.definition, definition) } else { definition };
        if wins {
            (global.unit, global.is_weak, global.is_hidden) = (unit, is_weak, is_hidden);
        } else if global.is_weak {
            global.is_hidden &= is_hidden;
        } else if !is_weak && !global.is_forced {
            self.duplicates.push(Duplicate { global: id, units: [global.unit, unit] });
            return false;
        }
        if let Definition::Atom { unit, spot, .. } = loser {
            self.losers.push((unit, spot.atom));
        }
        wins
    }
}

impl Global<'_> {
    fn define_tentatively(&mut self, symbol: &Symbol) {
        let natural = symbol.value.checked_next_power_of_two().map_or(15, u64::ilog2).min(15) as u8;
        let stated = (symbol.desc >> 8 & 0xf) as u8;
        let (mut size, mut align) = (symbol.value, if stated == 0 { natural } else { stated });
        let mut is_hidden = symbol.kind & N_PEXT != 0;
        match self.definition {
            Definition::Undefined => {}
            Definition::Tentative { size: other_size, align: other_align } => {
                (size, align) = (size.max(other_size), align.max(other_align));
                is_hidden &= self.is_hidden;
            }
            _ => return,
        }
        (self.definition, self.is_hidden) = (Definition::Tentative { size, align }, is_hidden);
    }
}

fn refuse_exotic(symbol: &Symbol) -> Result<()> {
    if symbol.kind & N_TYPE == N_INDR {
        bail!(Refused, "an alias of an undefined symbol is out of scope");
    }
    if symbol.addr().is_some() && symbol.desc & N_SYMBOL_RESOLVER.0 != 0 {
        bail!(Refused, "resolver functions are out of scope");
    }
    Ok(())
}
