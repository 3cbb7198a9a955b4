//! The errors for undefined and duplicate symbols, which say who refers to each.

use std::fmt::Write;

use super::globals::{Definition, Duplicate};
use super::link::{MachOLink, Referee};
use super::unit::{Meaning, Spot};
use crate::error::{Result, bail};
use crate::text::demangle;

const MAX_SYMBOLS: usize = 10;
const MAX_MENTIONS: usize = 3;

/// A place that refers to a global.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mention {
    pub global: u32,
    pub unit: u32,
    pub place: Spot,
}

/// Fails if there are any `mentions` of undefined symbols, or if the entry point is missing.
pub fn undefined(link: &MachOLink, mentions: &[Mention]) -> Result<()> {
    let mut mentions = mentions.to_vec();
    mentions.sort_unstable();
    let symbols: Vec<_> = mentions.chunk_by(|a, b| a.global == b.global).collect();
    if !symbols.is_empty() {
        let each = |mentions: &&[Mention]| {
            let (name, who) = (link.globals.all[mentions[0].global as usize].name, referrers(link, mentions));
            format!("undefined symbol {}{}{who}", quoted(name), out_of_scope(name))
        };
        bail!(Refused, "{}{}", list(&symbols, MAX_SYMBOLS, "; ", each), missing_reexports(link));
    }
    let Some(entry) = link.entry else { return Ok(()) };
    let global = &link.globals.all[entry as usize];
    let name = quoted(global.name);
    match link.home(Referee::Global(entry)) {
        Some((unit, spot)) if link.units[unit as usize].section_of(spot.atom).is_code() => Ok(()),
        _ if global.definition == Definition::Undefined => {
            bail!(Refused, "undefined symbol {name}, the entry point: choose another with --entry, or pass --dylib")
        }
        _ => bail!(Refused, "the entry point {name} is not code in any of the objects"),
    }
}

pub fn duplicates(link: &MachOLink) -> Result<()> {
    if link.globals.duplicates.is_empty() {
        return Ok(());
    }
    let each = |duplicate: &Duplicate| {
        let [first, second] = duplicate.units.map(|unit| link.units[unit as usize].origin);
        let name = quoted(link.globals.all[duplicate.global as usize].name);
        let who = referrers(link, &mentions_of(link, duplicate.global));
        format!("duplicate symbol {name}, defined in {first} and in {second}{who}")
    };
    bail!(Refused, "{}", list(&link.globals.duplicates, MAX_SYMBOLS, "; ", each))
}

fn mentions_of(link: &MachOLink, global: u32) -> Vec<Mention> {
    let mut mentions = Vec::new();
    for (unit, own) in (0..).zip(&link.units) {
        if own.meanings.iter().any(|meaning| matches!(meaning, Meaning::Global(id) if *id == global)) {
            for section in 0..own.input_sections.len() {
                // The duplicate is the error to report, even if a relocation is damaged too.
                let _ = link.for_each_reference(
                    unit,
                    section,
                    &mut (),
                    |(), _| false,
                    |(), reference| {
                        if reference.referee == Referee::Global(global) {
                            mentions.push(Mention { global, unit, place: reference.place });
                        }
                        Ok(())
                    },
                );
            }
        }
    }
    mentions.sort_unstable();
    mentions
}

/// Names each referring atom once.
fn referrers(link: &MachOLink, mentions: &[Mention]) -> String {
    let mut atoms = mentions.to_vec();
    atoms.dedup_by_key(|mention| (mention.unit, mention.place.atom));
    let each = |mention: &Mention| {
        let unit = &link.units[mention.unit as usize];
        let atom = &unit.atoms[mention.place.atom as usize];
        unit.describe(atom.section.into(), atom.offset + mention.place.offset)
    };
    if atoms.is_empty() {
        String::new()
    } else {
        format!(", referred to by {}", list(&atoms, MAX_MENTIONS, ", ", each))
    }
}

fn list<T>(items: &[T], limit: usize, separator: &str, each: impl Fn(&T) -> String) -> String {
    let mut text = items.iter().take(limit).map(each).collect::<Vec<_>>().join(separator);
    if items.len() > limit {
        let _ = write!(text, "{separator}and {} more", items.len() - limit);
    }
    text
}

fn quoted(name: &[u8]) -> String {
    let (raw, readable) = (String::from_utf8_lossy(name), demangle(name));
    if raw == readable { raw.into() } else { format!("{raw} ({readable})") }
}

/// Explains names that Apple's linker would define itself.
fn out_of_scope(name: &[u8]) -> &'static str {
    match name {
        _ if name.starts_with(b"_objc_msgSendClass$") => " (stubs for messages to a class are out of scope)",
        _ if name.starts_with(b"___dtrace_") => " (DTrace probes are out of scope)",
        _ => "",
    }
}

fn missing_reexports(link: &MachOLink) -> String {
    let missing: Vec<_> = link.dylibs.iter().flat_map(|dylib| &dylib.reexports).collect();
    let names = list(&missing, MAX_MENTIONS, ", ", |name| String::from_utf8_lossy(name).into());
    if missing.is_empty() { names } else { format!("; these re-exported libraries were not found: {names}") }
}
