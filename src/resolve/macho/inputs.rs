//! Sorts the input files into objects, archives and dylibs, and works out what the link is for.

use std::fmt;
use std::path::Path;

use goblin::mach::header::{MH_DYLIB, MH_DYLIB_STUB, MH_MAGIC_64, MH_OBJECT, filetype_to_str};
use goblin::mach::symbols::{N_TYPE, N_UNDF};
use rayon::prelude::*;
use scroll::{LE, Pread};

use super::dylib::{Dylib, LIBSYSTEM};
use super::libraries;
use super::target::{Deployment, Target, Version};
use super::tbd;
use crate::error::{Context, Result, bail, error, in_order};
use crate::read::fat;
use crate::read::link_inputs::{Object, is_archive, is_bitcode, members, slice_for};
use crate::resolve::Arch;

/// Where an object came from.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub path: &'a Path,
    pub member: Option<&'a [u8]>,
}

impl Origin<'_> {
    /// The origin of the object that the link makes for itself.
    pub fn linker() -> Self {
        Self { path: Path::new("linker synthesized"), member: None }
    }

    pub fn is_linker(&self) -> bool {
        self.path == Self::linker().path
    }

    /// `PATH` or `PATH(MEMBER)`, byte for byte, given some spelling of the file's path.
    pub fn spelled_with(&self, path: &Path) -> Vec<u8> {
        let member = self.member.map(|member| [b"(", member, b")"].concat());
        [path.as_os_str().as_encoded_bytes(), &member.unwrap_or_default()].concat()
    }
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.spelled_with(self.path)))
    }
}

pub struct Candidate<'a> {
    pub origin: Origin<'a>,
    pub object: Object<'a>,
    /// The position of the object's file among the inputs.
    pub position: usize,
    /// For an archive member, the names that it defines. A reference to one of them brings it into the link.
    pub defines: Vec<&'a [u8]>,
}

pub struct Inputs<'a> {
    pub target: Target,
    /// The loose objects and every archive member, in order.
    pub objects: Vec<Candidate<'a>>,
    /// Each dylib, with the position of its file among the inputs.
    pub dylibs: Vec<(usize, Dylib)>,
}

impl<'a> Inputs<'a> {
    pub fn sort(files: &[(&'a Path, &'a [u8])], arch: Option<Arch>) -> Result<Self> {
        let arch = arch.map_or_else(|| infer_arch(files), Ok)?;
        let parse = |(position, &(path, data))| objects_in(position, path, data, arch).in_file(path);
        let parsed = in_order(files.par_iter().enumerate().map(parse))?;
        let libraries: Vec<_> = (0..files.len()).filter(|&position| parsed[position].is_none()).collect();
        let objects: Vec<_> = parsed.into_iter().flatten().flatten().collect();
        let target = Target { arch, deployment: deployment(&objects)? };
        let load = |&position: &usize| -> Result<_> {
            let (path, data) = files[position];
            Ok(libraries::load(path, data, &target).in_file(path)?.into_iter().map(move |dylib| (position, dylib)))
        };
        let mut dylibs: Vec<_> = in_order(libraries.par_iter().map(load))?.into_iter().flatten().collect();
        // Always link libSystem: dyld refuses an image with no library, and lazy binding needs libSystem's binder.
        if dylibs.iter().all(|(_, dylib)| *dylib.install_name != *LIBSYSTEM) {
            dylibs.push((files.len(), Dylib::new(LIBSYSTEM, Version::major(1), Version::major(1))));
        }
        Ok(Self { target, objects, dylibs })
    }
}

/// The architecture of the first object that is not in a fat file, or arm64 if there is none.
fn infer_arch(files: &[(&Path, &[u8])]) -> Result<Arch> {
    let is_thin = |data: &&[u8]| fat::is_macho(data) && !fat::is_fat(data);
    for &(path, data) in files {
        let first = if is_archive(data) {
            members(data).in_file(path)?.iter().map(|member| member.data).find(is_thin)
        } else {
            Some(data).filter(is_thin)
        };
        if let Some(data) = first {
            return fat::slices(data).and_then(|all| Arch::of(all[0].cpu_type, all[0].cpu_subtype)).in_file(path);
        }
    }
    Ok(Arch::Arm64)
}

/// The objects in one input file. `None` if the file is a dylib or a text stub.
fn objects_in<'a>(position: usize, path: &'a Path, data: &'a [u8], arch: Arch) -> Result<Option<Vec<Candidate<'a>>>> {
    let data = slice_for(data, arch.cpu().kind)?;
    let candidate = |member, data| -> Result<_> {
        if is_bitcode(data) {
            bail!(Refused, "LLVM bitcode is out of scope: compile without -flto");
        }
        let slice = fat::slices(data)?[0];
        Arch::of(slice.cpu_type, slice.cpu_subtype)?;
        let object = Object::parse(data)?;
        let defines = if Option::is_some(&member) { defined_names(&object) } else { Vec::new() };
        Ok(Candidate { origin: Origin { path, member }, object, position, defines })
    };
    if is_archive(data) {
        let mut all = members(data)?;
        all.retain(|member| fat::is_macho(member.data) || is_bitcode(member.data));
        let parsed = all
            .par_iter()
            .map(|member| candidate(Some(member.name), member.data).context(|| String::from_utf8_lossy(member.name)));
        return in_order(parsed).map(Some);
    }
    let is_64_bit = data.pread_with(0, LE).ok() == Some(MH_MAGIC_64);
    match data.pread_with::<u32>(12, LE).ok().filter(|_| is_64_bit) {
        Some(MH_DYLIB | MH_DYLIB_STUB) => Ok(None),
        Some(other) if other != MH_OBJECT => {
            bail!(Refused, "a Mach-O file of type {} cannot be linked against", filetype_to_str(other))
        }
        _ if fat::is_macho(data) || is_bitcode(data) => Ok(Some(vec![candidate(None, data)?])),
        _ if tbd::is_tbd(data) => Ok(None),
        _ => Err(error!(Malformed, "not a Mach-O object, archive, dylib or text stub")),
    }
}

fn defined_names<'a>(object: &Object<'a>) -> Vec<&'a [u8]> {
    // An undefined symbol with a value is a tentative definition.
    let defined = object.symbols.iter().filter(|s| s.is_external() && (s.kind & N_TYPE != N_UNDF || s.value != 0));
    defined.map(|symbol| object.symbols.name(&symbol)).collect()
}

/// The first object's platform, at the newest version that any loose object asks for.
fn deployment(objects: &[Candidate]) -> Result<Deployment> {
    let mut merged: Option<Deployment> = None;
    let has_loose = objects.iter().any(|candidate| candidate.origin.member.is_none());
    for candidate in objects.iter().filter(|candidate| candidate.origin.member.is_none() || !has_loose) {
        for system in Deployment::all_in(&candidate.object.image).context(|| candidate.origin)? {
            let merged = merged.get_or_insert(system);
            if merged.platform == system.platform {
                (merged.min_os, merged.sdk) = (merged.min_os.max(system.min_os), merged.sdk.max(system.sdk));
            }
        }
    }
    Ok(merged.unwrap_or(Deployment::DEFAULT))
}
