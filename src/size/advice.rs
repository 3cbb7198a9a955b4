//! The savings that only a change to the build can make, where the images show them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use goblin::mach::header::MH_EXECUTE;
use twox_hash::XxHash3_128;

use super::amount::{Bytes, grouped};
use super::image::main_slice;
use super::model::{EXPORTS, File, Name, Owner, is_ours};
use super::savings::Advice;
use super::sentence::Sentence;
use crate::error::Result;
use crate::read::runtime::{Export, for_each_export};
use crate::read::{Image, Symbols, fat};

/// Less than this is not worth a change to a build.
const MIN_BYTES: u64 = 1 << 10;
/// Any two images of one language have a few symbols in common, such as inline functions.
const MIN_SHARED_BYTES: u64 = 32 << 10;
/// Cargo unpacks each crate below this folder, so the paths in panic messages contain it.
const REGISTRY: &[u8] = b"/registry/src/";

/// What one image shows besides its sizes.
pub struct Traits {
    hash: u128,
    /// The name and the size of each slice that is not the main one.
    other_slices: Vec<(&'static str, u64)>,
    /// The exports of an executable, apart from those that dyld itself needs. Empty for any other image.
    exports: Vec<Box<[u8]>>,
    imports: Vec<Box<[u8]>>,
    /// The crates of which the image holds several versions.
    crate_versions: BTreeMap<String, BTreeSet<String>>,
}

impl Traits {
    pub fn of(data: &[u8]) -> Result<Self> {
        let (main, image) = main_slice(data)?;
        let others = fat::slices(data)?.into_iter().filter(|slice| slice.offset != main.offset);
        let symbols = Symbols::parse(&image)?;
        let imports = symbols.iter().filter(|symbol| symbol.is_external() && symbol.section == 0);
        let mut exports = Vec::new();
        if image.header.filetype == MH_EXECUTE {
            // A weak definition is exported so that dyld can choose among those of all images.
            for_each_export(&image, |Export { name, flags, .. }| {
                if flags & Export::WEAK_DEFINITION == 0 && ![&b"_main"[..], b"__mh_execute_header"].contains(&&*name) {
                    exports.push(name.into());
                }
            })?;
        }
        Ok(Self {
            hash: XxHash3_128::oneshot(data),
            other_slices: others.map(|slice| (slice.arch(), slice.data.len() as u64)).collect(),
            exports,
            imports: imports.map(|symbol| symbols.name(&symbol).into()).collect(),
            crate_versions: crate_versions(&image),
        })
    }
}

/// The crates that occur in several versions, read from paths such as
/// `/registry/src/INDEX/regex-syntax-0.8.5/src/lib.rs`.
fn crate_versions(image: &Image<'_>) -> BTreeMap<String, BTreeSet<String>> {
    const MAX_PATH_LEN: usize = 200;
    let mut versions = BTreeMap::<_, BTreeSet<_>>::new();
    for data in image.sections.iter().filter(|section| !section.is_code()).map(|section| section.data) {
        for at in memchr::memmem::find_iter(data, REGISTRY) {
            let path = &data[at + REGISTRY.len()..data.len().min(at + MAX_PATH_LEN)];
            let Some(Ok(folder)) = path.split(|&byte| byte == b'/').nth(1).map(str::from_utf8) else { continue };
            let dash = folder.find('.').and_then(|dot| folder[..dot].rfind('-'));
            if let Some((name, version)) = dash.map(|dash| (&folder[..dash], &folder[dash + 1..])) {
                versions.entry(name.replace('-', "_")).or_default().insert(version.to_owned());
            }
        }
    }
    versions.retain(|_, versions| versions.len() > 1);
    versions
}

/// The advice on all the images of a release, largest first.
pub fn advise(images: &[(&File, &Traits)]) -> Vec<Advice> {
    let (mut originals, mut distinct, mut advice) = (HashMap::default(), Vec::new(), Vec::new());
    for &(file, traits) in images {
        match originals.get(&traits.hash) {
            Some(&original) => advice.push(copied_file(file, original)),
            None => {
                originals.insert(traits.hash, file);
                distinct.push(file);
            }
        }
    }
    advice.extend(unused_architectures(images));
    let imported: HashSet<_> = images.iter().flat_map(|(_, traits)| &traits.imports).map(|name| &**name).collect();
    for &(file, traits) in images {
        advice.extend(needless_exports(file, traits, &imported));
        advice.extend(traits.crate_versions.iter().map(|(name, versions)| several_versions(file, name, versions)));
    }
    advice.extend(linked_twice(&distinct));
    advice.retain(|item| item.bytes >= MIN_BYTES);
    advice.sort_by_key(|item| Reverse(item.bytes));
    advice
}

fn copied_file(copy: &File, original: &File) -> Advice {
    let message = Sentence::default().quote(&copy.name).words(" is a copy of ").quote(&original.name);
    let message = message.words(". Ship one, and load it from there.");
    Advice { kind: "duplicated-library", bytes: copy.size().installed, message }
}

fn unused_architectures(images: &[(&File, &Traits)]) -> impl Iterator<Item = Advice> {
    let mut sizes = BTreeMap::<_, u64>::new();
    for &(arch, size) in images.iter().flat_map(|(_, traits)| &traits.other_slices) {
        *sizes.entry(arch).or_default() += size;
    }
    sizes.into_iter().map(|(arch, bytes)| {
        let message =
            Sentence::new(format!("There is also code for {arch}. If no user needs it, build without it, or run "));
        let message = message.quote(format!("lipo -remove {arch}")).words(".");
        Advice { kind: "unused-architecture", bytes, message }
    })
}

fn needless_exports(file: &File, traits: &Traits, imported: &HashSet<&[u8]>) -> Option<Advice> {
    let unused: Vec<_> = traits.exports.iter().filter(|name| !imported.contains(&name[..])).collect();
    let trie = file.charges.iter().filter(|charge| file.texts[charge.section] == *EXPORTS);
    let trie: u64 = trie.map(|charge| charge.size.installed).sum();
    let bytes = trie * unused.len() as u64 / traits.exports.len().max(1) as u64;
    let flag = if unused.len() == traits.exports.len() { "-no_exported_symbols" } else { "-exported_symbols_list" };
    let message = Sentence::new("The executable ")
        .quote(&file.name)
        .words(format!(" exports {} symbols that nothing here imports. ", grouped(unused.len() as u64)))
        .words("Unless a plug-in or dlsym needs them, link with ")
        .quote(flag)
        .words(", which also lets their names be stripped and their dead code be dropped.");
    (!unused.is_empty()).then_some(Advice { kind: "needless-exports", bytes, message })
}

fn several_versions(file: &File, name: &str, versions: &BTreeSet<String>) -> Advice {
    let owners = file.owners.iter().filter(|owner| file.texts[owner.group] == *name);
    let total: u64 = owners.map(|owner| owner.size.installed).sum();
    let message = Sentence::default()
        .quote(&file.name)
        .words(" holds the crate ")
        .quote(name)
        .words(" in versions ")
        .quote(versions.iter().map(String::as_str).collect::<Vec<_>>().join(", "))
        .words(format!(", {} in all. Find out why with ", Bytes(total)))
        .quote("cargo tree --duplicates")
        .words(".");
    // The names do not tell the versions apart, so each is taken to be as large as the others.
    Advice { kind: "duplicated-library", bytes: total - total / versions.len() as u64, message }
}

/// A static library that was linked into several images shows as the same symbols in each.
fn linked_twice(files: &[&File]) -> Vec<Advice> {
    let mut first_holder = HashMap::default();
    let mut shared = BTreeMap::<(usize, usize), Vec<&Owner>>::new();
    for (index, file) in files.iter().enumerate() {
        for owner in file.owners.iter().filter(|owner| owner.addr.is_some()) {
            let Name::Symbol(name) = &owner.name else { continue };
            let first = *first_holder.entry(name).or_insert(index);
            if first != index {
                shared.entry((first, index)).or_default().push(owner);
            }
        }
    }
    let advice = |((first, second), owners): ((usize, usize), Vec<&Owner>)| {
        let (file, bytes) = (files[second], owners.iter().map(|owner| owner.size.installed).sum());
        let largest = owners.iter().max_by_key(|owner| owner.size.installed).filter(|_| bytes >= MIN_SHARED_BYTES)?;
        let named = largest.library.or(Some(largest.group).filter(|&group| !is_ours(&file.texts[group])));
        let message = Sentence::default()
            .quote(&file.name)
            .words(format!(" repeats {} symbols of ", grouped(owners.len() as u64)))
            .quote(&files[first].name)
            .words(if named.is_some() { ", such as those of " } else { ", such as " })
            .quote(named.map_or_else(|| file.label(largest), |name| (&file.texts[name]).into()))
            .words(". A dynamic library would hold them once.");
        Some(Advice { kind: "duplicated-library", bytes, message })
    };
    shared.into_iter().filter_map(advice).collect()
}
