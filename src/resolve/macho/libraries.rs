//! Loads the dynamic libraries that a link binds to, from real dylibs or from text stubs.
//!
//! A library exports its own symbols and all those of the libraries it re-exports. dyld follows
//! re-exports itself, so a binding names the library that was given to the link.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use goblin::mach::load_command::{LC_ID_DYLIB, LC_REEXPORT_DYLIB};
use scroll::{LE, Pread};

use super::dylib::{Dylib, Export};
use super::target::{Target, Version};
use super::tbd;
use crate::error::{Context, Result, bail, error};
use crate::read::input::Input;
use crate::read::link_inputs::slice_for;
use crate::read::{Command, Image, runtime};

/// Loads the library in a file. The result has that library first, and then any libraries that held some of its symbols
/// on the target's oldest system.
pub fn load(path: &Path, data: &[u8], target: &Target) -> Result<Vec<Dylib>> {
    let mut described = parse(data, target)?.into_iter();
    let mut library = described.next().unwrap_or_default();
    let by_name = |inlined: Dylib| (inlined.install_name.clone(), inlined);
    let mut known: HashMap<_, _> = described.map(by_name).collect();
    let mut seen = HashSet::from_iter([library.install_name.clone()]);
    let mut wanted = std::mem::take(&mut library.reexports);
    while let Some(name) = wanted.pop() {
        if !seen.insert(name.clone()) {
            continue;
        }
        let mut inner = known.remove(&name);
        if inner.is_none()
            && let Some(found) = find(&name, path, &library.install_name)
        {
            let file = Input::open(&found)?;
            let mut described = parse(&file, target).in_file(&found)?.into_iter();
            inner = described.next();
            known.extend(described.map(by_name));
        }
        match inner {
            Some(inner) => {
                library.exports.extend(inner.exports);
                wanted.extend(inner.reexports);
            }
            None => library.reexports.push(name),
        }
    }
    Ok(apply_directives(library, target))
}

fn parse(data: &[u8], target: &Target) -> Result<Vec<Dylib>> {
    if tbd::is_tbd(data) {
        return tbd::parse(data, target);
    }
    let image = Image::parse(slice_for(data, target.arch.cpu().kind)?)?;
    target.admit(&image)?;
    let Some(id) = image.command(LC_ID_DYLIB) else { bail!(Malformed, "the library has no install name") };
    let version = |at| id.bytes.pread_with(at, LE).map(Version);
    let mut library = Dylib::new(named_library(&id)?, version(16)?, version(20)?);
    for command in image.commands.iter().filter(|command| command.kind == LC_REEXPORT_DYLIB) {
        library.reexports.push(named_library(command)?.into());
    }
    runtime::for_each_export(&image, |export| {
        let has = |flag| export.flags & flag != 0;
        let (is_weak, is_thread_local) = (has(runtime::Export::WEAK_DEFINITION), has(runtime::Export::THREAD_LOCAL));
        library.exports.push((export.name.into(), Export { is_weak, is_thread_local }));
    })?;
    Ok(vec![library])
}

fn named_library<'a>(command: &Command<'a>) -> Result<&'a [u8]> {
    let rest = command.bytes.get(command.bytes.pread_with::<u32>(8, LE)? as usize..);
    let name = rest.and_then(|rest| rest.get(..memchr::memchr(0, rest)?));
    name.ok_or_else(|| error!(Malformed, "a library's name lies outside its load command"))
}

/// Looks for a re-exported library in the SDK that holds its umbrella, and then beside the umbrella.
fn find(name: &[u8], umbrella_path: &Path, umbrella_name: &[u8]) -> Option<PathBuf> {
    let name = Path::new(OsStr::from_bytes(name));
    let folder = umbrella_path.parent()?;
    let mut relative = name.components();
    relative.next(); // The root, or a prefix such as `@rpath`.
    let depth = Path::new(OsStr::from_bytes(umbrella_name)).components().count();
    let in_sdk = folder.ancestors().take(depth).map(|root| root.join(relative.as_path()));
    let candidates = in_sdk.chain(name.file_name().map(|file| folder.join(file)));
    candidates.flat_map(|path| [path.with_extension("tbd"), path]).find(|path| path.is_file())
}

/// Obeys the `$ld$ACTION$...` exports, with which a library describes how it was on older systems.
fn apply_directives(mut library: Dylib, target: &Target) -> Vec<Dylib> {
    let directives: Vec<_> = library.exports.extract_if(.., |(name, _)| name.starts_with(b"$ld$")).collect();
    let min_os = target.deployment.min_os;
    let mut gone = HashSet::default();
    let mut former_homes: Vec<Dylib> = Vec::new();
    for (directive, _) in &directives {
        let Ok(text) = str::from_utf8(directive) else { continue };
        if let Some(previous) = text.strip_prefix("$ld$previous$").and_then(|rest| previous(rest, &library, target)) {
            let (home, symbol) = previous;
            if symbol.is_empty() {
                library = Dylib { exports: library.exports, reexports: library.reexports, ..home };
                continue;
            }
            let known = former_homes.iter().position(|other| other.install_name == home.install_name);
            let index = known.unwrap_or_else(|| {
                former_homes.push(Dylib { is_implied: true, ..home });
                former_homes.len() - 1
            });
            former_homes[index].exports.push((symbol.as_bytes().into(), Export::default()));
            gone.insert(symbol.as_bytes());
        } else if let [_, _, action, system, name] = text.splitn(5, '$').collect::<Vec<_>>()[..]
            && system.strip_prefix("os").and_then(Version::parse) == Some(Version(min_os.0 & !0xff))
        {
            match action {
                "hide" => drop(gone.insert(name.as_bytes())),
                "add" => library.exports.push((name.as_bytes().into(), Export::default())),
                "install_name" => library.install_name = name.as_bytes().into(),
                _ => {}
            }
        }
    }
    library.exports.retain(|(name, _)| !gone.contains(&**name));
    former_homes.insert(0, library);
    former_homes
}

/// Parses `NAME$VERSION$PLATFORM$FROM$UNTIL$SYMBOL$`, and returns the library and the symbol if the
/// directive applies to `target`. An empty symbol means all symbols.
fn previous<'a>(text: &'a str, library: &Dylib, target: &Target) -> Option<(Dylib, &'a str)> {
    let [name, version, platform, from, until, symbol] = text.splitn(6, '$').collect::<Vec<_>>()[..] else {
        return None;
    };
    let applies = platform.parse() == Ok(target.deployment.platform.0)
        && (Version::parse(from)?..Version::parse(until)?).contains(&target.deployment.min_os);
    let version = Version::parse(version);
    let versions = (version.unwrap_or(library.current_version), version.unwrap_or(library.compatibility_version));
    applies.then_some((Dylib::new(name.as_bytes(), versions.0, versions.1), symbol.strip_suffix('$')?))
}
