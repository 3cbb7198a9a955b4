//! Text stubs (`.tbd`), which stand in for dylibs in an SDK.
//!
//! Versions 1 to 4 are YAML, with one document for the library and one for each library that it
//! re-exports. Version 5 is JSON. All list symbols in groups, each for some of the targets.

use serde_json::Value;
use yaml_rust2::parser::{Event, Parser};

use super::dylib::{Dylib, Export};
use super::target::{Target, Version};
use crate::error::{Error, Result, bail, error};
use crate::read::limits;
use crate::resolve::Arch;
use crate::text::without_bom;

/// Real stubs nest four deep.
const MAX_DEPTH: usize = 16;
const PLAIN: Export = Export { is_weak: false, is_thread_local: false };
const WEAK: Export = Export { is_weak: true, ..PLAIN };
const THREAD_LOCAL: Export = Export { is_thread_local: true, ..PLAIN };
const CLASS: &[&str] = &["_OBJC_CLASS_$_", "_OBJC_METACLASS_$_"];

/// Each list of a group: its YAML key, its JSON key, the prefixes that make its entries symbols, and their kind.
const LISTS: [(&str, &str, &[&str], Export); 7] = [
    ("symbols", "global", &[""], PLAIN),
    ("weak-symbols", "weak", &[""], WEAK),
    ("weak-def-symbols", "", &[""], WEAK),
    ("thread-local-symbols", "thread_local", &[""], THREAD_LOCAL),
    ("objc-classes", "objc_class", CLASS, PLAIN),
    ("objc-eh-types", "objc_eh_type", &["_OBJC_EHTYPE_$_"], PLAIN),
    ("objc-ivars", "objc_ivar", &["_OBJC_IVAR_$_"], PLAIN),
];

pub fn is_tbd(data: &[u8]) -> bool {
    let head = without_bom(&data[..data.len().min(4096)]);
    let mut lines = head.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    match lines.find(|line| !line.is_empty() && !line.starts_with(b"#")) {
        Some([b'{', ..]) => memchr::memmem::find(data, b"\"tapi_tbd_version\"").is_some(),
        Some(line) => line.starts_with(b"--- !tapi") || line == b"---",
        None => false,
    }
}

/// The library that the file describes, followed by those it inlines.
pub fn parse(data: &[u8], target: &Target) -> Result<Vec<Dylib>> {
    limits::TEXT.admit(data.len())?;
    let text = str::from_utf8(without_bom(data)).map_err(not_a_stub)?;
    let libraries: Vec<_> = if text.trim_start().starts_with('{') {
        let root: Value = serde_json::from_str(text).map_err(not_a_stub)?;
        let all = [&root["main_library"]].into_iter().chain(items(&root["libraries"]));
        all.map(|library| from_json(library, target)).collect::<Result<_>>()?
    } else {
        yaml_documents(text)?.iter().map(|library| from_yaml(library, target)).collect::<Result<_>>()?
    };
    if !matches!(libraries.first(), Some(Some(_))) {
        bail!(Mismatch, "the stub does not cover {}-{}", target.arch.name(), target.deployment.platform);
    }
    Ok(libraries.into_iter().flatten().collect())
}

/// The entry of `offered` that serves the target. Some SDKs list a system library for arm64e alone.
fn choose<'a>(offered: &[&'a str], target: &Target) -> Option<&'a str> {
    let platform = target.deployment.platform.to_string();
    let with_arch = |arch: &str| {
        let serves = |name: &&str| name.split_once('-').map_or(*name == arch, |parts| parts == (arch, &platform));
        offered.iter().copied().find(serves)
    };
    with_arch(target.arch.name()).or_else(|| with_arch("arm64e").filter(|_| target.arch == Arch::Arm64))
}

fn interface(name: Option<&str>, current: Option<&str>, compatible: Option<&str>) -> Result<Dylib> {
    let Some(name) = name else { bail!(Malformed, "a library in the stub has no install name") };
    let version = |text: Option<&str>| {
        let text = text.unwrap_or("1");
        Version::parse(text).ok_or_else(|| error!(Malformed, "{name}: {text} is not a version"))
    };
    Ok(Dylib::new(name.as_bytes(), version(current)?, version(compatible)?))
}

fn add<'a>(library: &mut Dylib, names: impl Iterator<Item = &'a str>, prefixes: &[&str], export: Export) {
    for name in names {
        for prefix in prefixes {
            library.exports.push(([prefix.as_bytes(), name.as_bytes()].concat().into(), export));
        }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    items(list).filter_map(Value::as_str)
}

/// The groups in `list` that apply to a target. A group that names no targets applies to all.
fn groups<'a>(list: &'a Value, key: &'a str, target: &'a str) -> impl Iterator<Item = &'a Value> {
    items(list).filter(move |group| group[key].is_null() || strings(&group[key]).any(|name| name == target))
}

fn from_yaml(root: &Value, target: &Target) -> Result<Option<Dylib>> {
    let key = if root["archs"].is_null() { "targets" } else { "archs" };
    let Some(chosen) = choose(&strings(&root[key]).collect::<Vec<_>>(), target) else { return Ok(None) };
    let text = |key: &str| root[key].as_str();
    let mut library = interface(text("install-name"), text("current-version"), text("compatibility-version"))?;
    for group in
        ["exports", "reexports", "reexported-libraries"].iter().flat_map(|list| groups(&root[list], key, chosen))
    {
        for (list, _, prefixes, export) in LISTS {
            add(&mut library, strings(&group[list]), prefixes, export);
        }
        let names = strings(&group["libraries"]).chain(strings(&group["re-exports"]));
        library.reexports.extend(names.map(|name| name.as_bytes().into()));
    }
    Ok(Some(library))
}

fn from_json(root: &Value, target: &Target) -> Result<Option<Dylib>> {
    let offered: Vec<_> = items(&root["target_info"]).filter_map(|info| info["target"].as_str()).collect();
    let Some(chosen) = choose(&offered, target) else { return Ok(None) };
    let applying = |list: &str| groups(&root[list], "targets", chosen);
    let text = |list: &str, key: &str| applying(list).find_map(|group| group[key].as_str());
    let versions = (text("current_versions", "version"), text("compatibility_versions", "version"));
    let mut library = interface(text("install_names", "name"), versions.0, versions.1)?;
    for group in applying("exported_symbols").chain(applying("reexported_symbols")) {
        for (_, list, prefixes, export) in LISTS {
            add(&mut library, strings(&group["data"][list]).chain(strings(&group["text"][list])), prefixes, export);
        }
    }
    let names = applying("reexported_libraries").flat_map(|group| strings(&group["names"]));
    library.reexports.extend(names.map(|name| name.as_bytes().into()));
    Ok(Some(library))
}

fn not_a_stub(cause: impl std::fmt::Display) -> Error {
    error!(Malformed, "not a valid text stub: {cause}")
}

/// Parses YAML into JSON values. The YAML crate's own loader does not suit: it would read the version
/// `1.10` as a number, and follow aliases and nesting without limit.
fn yaml_documents(text: &str) -> Result<Vec<Value>> {
    let mut parser = Parser::new_from_str(text);
    // `open` has the earlier nodes at each level that is still open. The outermost level holds the documents.
    let mut open: Vec<Vec<Value>> = Vec::new();
    let mut nodes = Vec::new();
    loop {
        let (event, place) = parser.next_token().map_err(not_a_stub)?;
        match event {
            Event::Scalar(text, ..) => nodes.push(Value::String(text)),
            Event::SequenceStart(..) | Event::MappingStart(..) if open.len() < MAX_DEPTH => {
                open.push(std::mem::take(&mut nodes));
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let mut inner = std::mem::replace(&mut nodes, open.pop().unwrap_or_default());
                nodes.push(if event == Event::SequenceEnd {
                    Value::Array(inner)
                } else {
                    let entry = |[key, value]: &mut [Value; 2]| Some((key.as_str()?.to_owned(), value.take()));
                    Value::Object(inner.as_chunks_mut().0.iter_mut().filter_map(entry).collect())
                });
            }
            Event::SequenceStart(..) | Event::MappingStart(..) | Event::Alias(_) => {
                return Err(not_a_stub(format_args!("an alias or too deep a nesting on line {}", place.line())));
            }
            Event::StreamEnd => return Ok(nodes),
            Event::Nothing | Event::StreamStart | Event::DocumentStart | Event::DocumentEnd => {}
        }
    }
}
