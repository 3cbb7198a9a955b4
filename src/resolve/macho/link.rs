//! Gathers what takes part in a link: the objects, the archive members they need, and a
//! definition for every name.

use std::sync::OnceLock;

use foldhash::{HashMap, HashMapExt, HashSet};
use rayon::prelude::*;

use super::dylib::{Dylib, Export, LIBSYSTEM};
use super::globals::{Boundary, Definition, Globals};
use super::inputs::{Candidate, Origin, in_order};
use super::objc;
use super::target::Target;
use super::unit::Unit;
use crate::addr::Addr;
use crate::error::Result;
use crate::read::link_inputs::Object;

const STUB_BINDER: &[u8] = b"dyld_stub_binder";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product<'a> {
    /// No image: every section is laid out whole, so that every relocation has a place.
    Listing,
    Executable {
        entry: &'a [u8],
    },
    Dylib {
        install_name: &'a [u8],
    },
}

#[derive(Clone, Debug)]
pub struct Settings<'a> {
    pub target: Target,
    pub product: Product<'a>,
    /// Where the header goes, or in a listing the first section.
    pub base: Addr,
    pub is_chained: bool,
    pub dead_strip: bool,
    pub defines: Vec<(&'a [u8], u64)>,
    /// Names that dyld may find in any image.
    pub left_to_dyld: Vec<&'a [u8]>,
    pub rpaths: Vec<&'a [u8]>,
}

impl Settings<'_> {
    pub fn is_image(&self) -> bool {
        self.product != Product::Listing
    }
}

pub struct Link<'a> {
    pub settings: Settings<'a>,
    pub units: Vec<Unit<'a>>,
    pub globals: Globals<'a>,
    /// [`Link::direct_globals`], kept because it fits in the processor's cache and the globals do not.
    pub is_direct: Vec<bool>,
    pub dylibs: Vec<&'a Dylib>,
    pub entry: Option<u32>,
    /// What the stub helper calls. As with lld, every image imports it.
    pub stub_binder: Option<u32>,
}

#[derive(Clone, Copy)]
enum Provider {
    Member(usize),
    Dylib(u32, Export),
}

impl<'a> Link<'a> {
    /// `own_object` gets the bytes of the object that the link makes for itself, if any.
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
            && let Some(bytes) = objc::object_for(&link)?
        {
            let object = Object::parse(own_object.get_or_init(|| bytes))?;
            link.add(vec![Candidate { origin: Origin::linker(), object, position: usize::MAX, defines: Vec::new() }])?;
        }
        link.define_the_rest(&providers);
        link.is_direct = link.direct_globals();
        Ok(link)
    }

    fn add(&mut self, objects: Vec<Candidate<'a>>) -> Result<()> {
        let read = objects.into_par_iter().map(|c| Unit::new(c.origin, c.object, &self.settings));
        for mut unit in in_order(read)? {
            self.globals.add(self.units.len() as u32, &mut unit)?;
            self.units.push(unit);
        }
        Ok(())
    }

    /// Loads members in waves, so that each wave is read in parallel.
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

    /// Gives each name that no object defines to the linker itself, or to a dylib.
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
