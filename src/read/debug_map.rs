//! The debug map: the stabs that say which objects hold an image's DWARF, and where the linker put
//! each of their functions and variables. `dsymutil` and lldb match those to the objects by name.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use foldhash::{HashMap, HashSet};
use goblin::mach::symbols::{N_AST, N_EXT, N_FUN, N_GSYM, N_OSO, N_PEXT, N_SO, N_STSYM};

use super::{Image, Symbol, Symbols};
use crate::addr::Addr;
use crate::error::Result;

/// A whole debug map, read as if it described one object.
#[derive(Default)]
pub struct DebugMap<'a> {
    /// The folder and the name of the first source file.
    pub source: Vec<&'a [u8]>,
    pub objects: Vec<DebugObject<'a>>,
    /// Swift's modules.
    pub modules: Vec<(&'a [u8], Symbol)>,
    pub entries: Vec<DebugEntry<'a>>,
}

pub struct DebugObject<'a> {
    /// A path, or `archive(member)`.
    pub name: &'a [u8],
    /// When the file was last changed, in seconds. Zero tells a debugger not to check.
    pub time: u64,
}

/// A function or a variable.
pub struct DebugEntry<'a> {
    /// The name is unique in the map. If several objects use one name, all but the first get a suffix.
    pub name: Cow<'a, [u8]>,
    /// `N_FUN`, `N_STSYM`, or `N_GSYM` if readers can find the address in the symbol table by the name.
    pub kind: u8,
    pub section: u8,
    pub addr: Addr,
    /// The size of a function, or zero for a variable.
    pub size: u64,
}

impl<'a> DebugObject<'a> {
    /// The object's own file, or its archive.
    pub fn file(&self) -> &'a Path {
        let member = memchr::memrchr(b'(', self.name).filter(|_| self.name.ends_with(b")"));
        Path::new(OsStr::from_bytes(&self.name[..member.unwrap_or(self.name.len())]))
    }
}

impl<'a> DebugMap<'a> {
    /// Reads only the list of objects, which is much quicker than [`DebugMap::parse`].
    pub fn objects(image: &Image<'a>) -> Result<Vec<DebugObject<'a>>> {
        let symbols = Symbols::parse(image)?;
        let objects = symbols.iter().filter(|symbol| symbol.kind == N_OSO);
        Ok(objects.map(|symbol| DebugObject { name: symbols.name(&symbol), time: symbol.value }).collect())
    }

    pub fn parse(image: &Image<'a>) -> Result<Self> {
        let (symbols, mut map) = (Symbols::parse(image)?, Self { objects: Self::objects(image)?, ..Self::default() });
        let is_global = |symbol: &Symbol| symbol.addr().is_some() && symbol.kind & (N_EXT | N_PEXT) != 0;
        let globals: HashMap<_, _> =
            symbols.iter().filter(is_global).map(|global| (symbols.name(&global), global)).collect();
        let (mut seen, mut namesakes) = (HashSet::default(), HashMap::default());
        let mut add = |name: &'a [u8], stab: Symbol, size| {
            if seen.insert((name, stab.value)) {
                let count: &mut usize = namesakes.entry(name).or_default();
                let (name, kind) = match std::mem::replace(count, *count + 1) {
                    0 => (name.into(), stab.kind),
                    earlier => {
                        let name = [name, format!(".namesake.{earlier}").as_bytes()].concat();
                        (name.into(), if stab.kind == N_GSYM { N_STSYM } else { stab.kind })
                    }
                };
                map.entries.push(DebugEntry { name, kind, section: stab.section, addr: Addr(stab.value), size });
            }
        };
        let (mut function, mut is_first_object) = (None, true);
        for stab in symbols.iter().filter(Symbol::is_stab) {
            let name = symbols.name(&stab);
            match stab.kind {
                N_SO if is_first_object && !name.is_empty() => map.source.push(name),
                N_OSO => is_first_object = false,
                N_AST => map.modules.push((name, stab)),
                // A function has a stab for its start, and then one with no name for its size.
                N_FUN if !name.is_empty() => function = Some((name, stab)),
                N_FUN => function.take().into_iter().for_each(|(name, start)| add(name, start, stab.value)),
                N_STSYM => add(name, stab, 0),
                N_GSYM => {
                    globals.get(name).into_iter().for_each(|&global| add(name, Symbol { kind: N_GSYM, ..global }, 0))
                }
                _ => {}
            }
        }
        // Tentative definitions need no stab, since their objects mark them as such.
        let is_common = |symbol: &Symbol| {
            let section = image.sections.get(usize::from(symbol.section).wrapping_sub(1));
            section.is_some_and(|section| section.name == b"__common")
        };
        for symbol in symbols.iter().filter(|symbol| !is_first_object && is_global(symbol) && is_common(symbol)) {
            add(symbols.name(&symbol), Symbol { kind: N_GSYM, ..symbol }, 0);
        }
        Ok(map)
    }
}
