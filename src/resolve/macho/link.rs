//! Gathers what takes part in a link: the objects, the archive members they need, and a
//! definition for every name.

use std::sync::OnceLock;

use foldhash::{HashMap, HashMapExt, HashSet};
use rayon::prelude::*;

use super::dylib::{Dylib, Export, LIBSYSTEM};
use super::frames;
use super::globals::{Boundary, Definition, Global, Globals};
use super::inputs::{Candidate, Origin};
use super::objc;
use super::settings::{Product, Settings};
use super::unit::{Spot, Unit};
use crate::error::{Context, Result, in_order};
use crate::read::link_inputs::Object;

const STUB_BINDER: &[u8] = b"dyld_stub_binder";

/// A relocation's referent after symbol resolution. Unlike a `Referent`, it means the same in every unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Referee {
    Local { unit: u32, spot: Spot },
    Global(u32),
    Absolute(u64),
}

/// When a referee's address is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// At link time, apart from the image's slide.
    Inside,
    /// At link time, and it does not slide.
    Absolute,
    /// At load time. The referee is defined here, but dyld may prefer another image's definition.
    Coalesced,
    Import,
    Undefined,
}

pub struct MachOLink<'a> {
    pub settings: Settings<'a>,
    pub units: Vec<Unit<'a>>,
    pub globals: Globals<'a>,
    /// The result of [`MachOLink::direct_globals`]. This list fits in the processor's cache, and the globals do not.
    pub is_direct: Vec<bool>,
    pub dylibs: Vec<&'a Dylib>,
    pub entry: Option<u32>,
    /// The function that the stub helper calls. As with lld, every image imports it.
    pub stub_binder: Option<u32>,
}

#[derive(Clone, Copy)]
enum Provider {
    Member(usize),
    Dylib(u32, Export),
}

impl<'a> MachOLink<'a> {
    /// Reads the objects and resolves their symbols. `own_object` receives the bytes of the object that the
    /// link makes for itself, if it makes one.
    pub fn gather(
        objects: Vec<Candidate<'a>>,
        dylibs: &'a [(usize, Dylib)],
        own_object: &'a OnceLock<Vec<u8>>,
        settings: Settings<'a>,
    ) -> Result<Self> {
        let (mut loose, mut members): (Vec<_>, Vec<_>) = objects.into_iter().partition(|c| c.origin.member.is_none());
        if loose.is_empty() && !matches!(settings.product, Product::Executable { .. }) {
            loose = std::mem::take(&mut members);
        }
        let symbol_count = loose.iter().map(|candidate| candidate.object.symbols.entries.len()).sum::<usize>();
        let globals = Globals::with_capacity(symbol_count / 8);
        let providers = providers(&members, dylibs);
        let dylibs = dylibs.iter().map(|(_, dylib)| dylib).collect();
        let mut link = Self {
            settings,
            units: Vec::new(),
            globals,
            is_direct: Vec::new(),
            dylibs,
            entry: None,
            stub_binder: None,
        };
        for &(name, value) in &link.settings.defines {
            link.globals.force(name, value);
        }
        if let Product::Executable { entry } = link.settings.product {
            link.entry = Some(link.globals.intern(entry));
        }
        link.add(loose)?;
        link.add_needed_members(members, &providers)?;
        if link.settings.is_image()
            && let Some(bytes) = objc::object_for(&link.units, &link.globals, link.settings.target.arch)?
        {
            let object = Object::parse(own_object.get_or_init(|| bytes))?;
            link.add(vec![Candidate { origin: Origin::linker(), object, position: usize::MAX, defines: Vec::new() }])?;
        }
        link.define_the_rest(&providers);
        link.is_direct = link.direct_globals();
        Ok(link)
    }

    /// For each global, whether any instruction may refer straight to it.
    fn direct_globals(&self) -> Vec<bool> {
        let is_direct =
            |(id, global): (u32, &Global)| self.reach(Referee::Global(id)) == Reach::Inside && !global.is_thread_local;
        (0..).zip(&self.globals.all).map(is_direct).collect()
    }

    #[inline]
    pub fn reach(&self, referee: Referee) -> Reach {
        let global = match referee {
            Referee::Local { .. } => return Reach::Inside,
            Referee::Absolute(_) => return Reach::Absolute,
            Referee::Global(id) => &self.globals.all[id as usize],
        };
        match global.definition {
            Definition::Undefined => Reach::Undefined,
            Definition::Import { .. } => Reach::Import,
            Definition::Absolute(_) => Reach::Absolute,
            _ if global.is_coalesced() => Reach::Coalesced,
            _ => Reach::Inside,
        }
    }

    /// The unit and spot of a referee that an object defines.
    #[inline]
    pub fn home(&self, referee: Referee) -> Option<(u32, Spot)> {
        match referee {
            Referee::Local { unit, spot } => Some((unit, spot)),
            Referee::Global(id) => match self.globals.all[id as usize].definition {
                Definition::Atom { unit, spot, .. } => Some((unit, spot)),
                _ => None,
            },
            Referee::Absolute(_) => None,
        }
    }

    /// The name for a stub, slot or thunk that the linker makes for `referee`.
    pub fn global_name(&self, referee: Referee) -> &[u8] {
        match referee {
            Referee::Global(id) => self.globals.all[id as usize].name,
            _ => b"_local",
        }
    }

    fn add(&mut self, objects: Vec<Candidate<'a>>) -> Result<()> {
        let read = objects.into_par_iter().map(|Candidate { origin, object, .. }| -> Result<_> {
            let mut unit = Unit::new(origin, object, &self.settings)?;
            if self.settings.is_image() {
                unit.frames = frames::read(&unit, self.settings.target.arch).context(|| origin)?;
            }
            Ok(unit)
        });
        for mut unit in in_order(read)? {
            self.globals.add(self.units.len() as u32, &mut unit)?;
            self.units.push(unit);
        }
        Ok(())
    }

    /// Loads the archive members that define undefined names. They are loaded in waves, each of which is read in
    /// parallel.
    fn add_needed_members(&mut self, members: Vec<Candidate<'a>>, providers: &HashMap<&[u8], Provider>) -> Result<()> {
        let mut members: Vec<_> = members.into_iter().map(Some).collect();
        let mut examined = 0;
        while examined < self.globals.all.len() && !members.is_empty() {
            let (mut wave, mut promised) = (Vec::new(), HashSet::default());
            for global in &self.globals.all[examined..] {
                if global.definition == Definition::Undefined
                    && !promised.contains(global.name)
                    && let Some(&Provider::Member(index)) = providers.get(global.name)
                    && let Some(member) = members[index].take()
                {
                    promised.extend(member.defines.iter().copied());
                    wave.push(member);
                }
            }
            examined = self.globals.all.len();
            self.add(wave)?;
        }
        Ok(())
    }

    /// Defines each name that no object does: as one of the linker's own symbols, or as an import from a dylib.
    fn define_the_rest(&mut self, providers: &HashMap<&[u8], Provider>) {
        let Self { settings, globals, dylibs, .. } = self;
        let header: &[u8] = match settings.product {
            Product::Dylib { .. } => b"__mh_dylib_header",
            _ => b"__mh_execute_header",
        };
        if self.entry.is_some() {
            globals.intern(header);
        }
        if settings.is_image() {
            self.stub_binder = Some(globals.intern(STUB_BINDER));
        }
        let libsystem = dylibs.iter().position(|dylib| *dylib.install_name == *LIBSYSTEM).map(|index| index as u32);
        for global in globals.all.iter_mut().filter(|global| global.definition == Definition::Undefined) {
            let name = global.name;
            let is_header = name == header || name == b"___dso_handle";
            if let Some(boundary) = if is_header { Some(Boundary::Header) } else { Boundary::parse(name) } {
                global.definition = Definition::Boundary(boundary);
                global.is_hidden = name != b"__mh_execute_header";
            } else if let Some(&Provider::Dylib(dylib, export)) = providers.get(name) {
                global.definition = Definition::Import { dylib: Some(dylib), export };
                global.is_thread_local = export.is_thread_local;
            } else if name == STUB_BINDER || settings.left_to_dyld.contains(&name) {
                let dylib = libsystem.filter(|_| name == STUB_BINDER);
                global.definition = Definition::Import { dylib, export: Export::default() };
            }
            global.is_optional &= name != STUB_BINDER;
        }
        for (name, _) in dylibs.iter().flat_map(|dylib| &dylib.exports).filter(|(_, export)| export.is_weak) {
            if let Some(id) = globals.find(name) {
                let global = &mut globals.all[id as usize];
                global.overrides = global.is_exported() && !global.is_weak;
            }
        }
    }
}

/// The first archive member or dylib to define each name.
fn providers<'a>(members: &[Candidate<'a>], dylibs: &'a [(usize, Dylib)]) -> HashMap<&'a [u8], Provider> {
    let member_files = members.iter().enumerate().map(|(index, member)| (member.position, false, index));
    let dylib_files = dylibs.iter().enumerate().map(|(index, (position, _))| (*position, true, index));
    let mut files: Vec<_> = member_files.chain(dylib_files).collect();
    files.sort_unstable();
    let count = members.iter().map(|member| member.defines.len()).chain(dylibs.iter().map(|d| d.1.exports.len())).sum();
    let mut providers = HashMap::with_capacity(count);
    for (_, is_dylib, index) in files {
        if is_dylib {
            for (name, export) in &dylibs[index].1.exports {
                providers.entry(&**name).or_insert(Provider::Dylib(index as u32, *export));
            }
        } else {
            for &name in &members[index].defines {
                providers.entry(name).or_insert(Provider::Member(index));
            }
        }
    }
    providers
}
