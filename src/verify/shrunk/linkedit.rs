//! Checks where the tables of `__LINKEDIT` lie, and compares those that list symbols, functions and data in code.

use foldhash::{HashMap, HashSet};
use goblin::mach::load_command::*;
use goblin::mach::symbols::N_SECT;
use object::macho::{INDIRECT_SYMBOL_ABS, INDIRECT_SYMBOL_LOCAL};
use scroll::{LE, Pread};

use super::correspondence::Correspondence;
use super::{Check, ensure, wrong};
use crate::addr::Addr;
use crate::error::Error;
use crate::read::runtime::occupied::weak_overrides;
use crate::read::{
    Command, DebugEntry, DebugMap, Image, LC_ATOM_INFO, Symbol, Symbols, data_in_code, function_starts,
    indirect_symbols,
};

/// Where `LC_DYLD_INFO` has its table of weak binds.
const WEAK_BINDS: usize = 24;
const OUTLINED_SYMBOL: &[u8] = b"_OUTLINED_CODE";

/// How a table is compared.
#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    /// The table holds no address, so its bytes have to stay.
    Same,
    /// The table is compared by its meaning. Its load command counts in units of this many bytes.
    Parsed(u64),
}

/// For each table that a load command names, the position in the command of the table's offset. Its count follows.
pub fn table_fields(kind: u32) -> &'static [(usize, Table)] {
    use Table::{Parsed, Same};
    match kind {
        LC_DYLD_INFO | LC_DYLD_INFO_ONLY => {
            &[(8, Parsed(1)), (16, Parsed(1)), (WEAK_BINDS, Parsed(1)), (32, Same), (40, Parsed(1))]
        }
        LC_DYLD_CHAINED_FIXUPS | LC_DYLD_EXPORTS_TRIE | LC_FUNCTION_STARTS | LC_DATA_IN_CODE | LC_CODE_SIGNATURE => {
            &[(8, Parsed(1))]
        }
        LC_SEGMENT_SPLIT_INFO | LC_ATOM_INFO | LC_DYLIB_CODE_SIGN_DRS | LC_LINKER_OPTIMIZATION_HINT => &[(8, Same)],
        LC_SYMTAB => &[(8, Parsed(16)), (16, Parsed(1))],
        LC_DYSYMTAB => &[(56, Parsed(4))],
        _ => &[],
    }
}

/// The symbols of both images, side by side.
pub struct SymbolPairs {
    /// The old and new address of each symbol that has one.
    pub addresses: Vec<(Addr, Addr)>,
    /// Where the new symbol for the outlined bodies is.
    pub outlined: Option<Addr>,
    /// Whether the new image lacks the local symbols, and so may have bodies with no name.
    pub is_stripped: bool,
}

/// Checks everything in the symbol tables except the addresses, which it pairs up and returns.
pub fn compare_symbols(before: &Image<'_>, after: &Image<'_>) -> Check<SymbolPairs> {
    let (old, new) = (Symbols::parse(before)?, Symbols::parse(after)?);
    let stabs = new.iter().take_while(Symbol::is_stab).count();
    // Either all local symbols stay, or only those that the indirect table names, as after `strip -x`.
    let needed = |image: &Image<'_>| -> Check<HashSet<_>> {
        Ok(indirect_symbols(image)?.iter().map(|&entry| u32::from_le_bytes(entry) as usize).collect())
    };
    let (old_needed, new_needed) = (needed(before)?, needed(after)?);
    let is_stripped = new.iter().enumerate().all(|(index, symbol)| symbol.is_external() || new_needed.contains(&index));
    let stays = |index, symbol: &Symbol| {
        !symbol.is_stab() && (!is_stripped || symbol.is_external() || old_needed.contains(&index))
    };
    let kept = || old.iter().enumerate().filter(|(index, symbol)| stays(*index, symbol)).map(|(_, symbol)| symbol);
    let is_added = |symbol: &Symbol| (symbol.kind, symbol.section, new.name(symbol)) == (N_SECT, 1, OUTLINED_SYMBOL);
    let count = kept().count();
    let added = new.get(stabs).filter(|first| new.entries.len() > stabs + count && is_added(first));
    let first = stabs + usize::from(added.is_some());
    ensure(new.entries.len() == first + count, None, "the number of symbols differs")?;
    let mut addresses = Vec::with_capacity(count);
    for (symbol, new_symbol) in kept().zip(new.iter().skip(first)) {
        let value = if symbol.addr().is_some() { symbol.value } else { new_symbol.value };
        let same = symbol == Symbol { name_offset: symbol.name_offset, value, ..new_symbol }
            && old.name(&symbol) == new.name(&new_symbol);
        ensure(same, symbol.addr(), "a symbol's name or kind differs")?;
        addresses.extend(symbol.addr().zip(new_symbol.addr()));
    }
    let mut indices = vec![first as u32];
    old.iter().enumerate().for_each(|(index, symbol)| indices.push(indices[index] + u32::from(stays(index, &symbol))));
    compare_indices(before, after, &indices)?;
    if stabs > 0 {
        addresses.extend(compare_debug_maps(&DebugMap::parse(before)?, &DebugMap::parse(after)?)?);
    }
    Ok(SymbolPairs { addresses, outlined: added.and_then(|symbol| symbol.addr()), is_stripped })
}

/// The old and new address of each entry of the new debug map.
fn compare_debug_maps(old: &DebugMap<'_>, new: &DebugMap<'_>) -> Check<Vec<(Addr, Addr)>> {
    ensure(new.objects.len() == 1, None, "the debug map names objects that describe the old code")?;
    let [old_modules, new_modules] = [old, new].map(|map| map.modules.iter().map(|(name, stab)| (name, stab.value)));
    ensure(old_modules.eq(new_modules), None, "the debug map's Swift modules differ")?;
    let places: HashMap<_, _> = old.entries.iter().map(|entry| (&entry.name, entry.addr)).collect();
    let is_body = |entry: &DebugEntry<'_>| entry.name.starts_with(OUTLINED_SYMBOL) && !places.contains_key(&entry.name);
    let pairs =
        new.entries.iter().filter(|entry| !is_body(entry)).map(|entry| Some((*places.get(&entry.name)?, entry.addr)));
    pairs.collect::<Option<_>>().ok_or_else(|| wrong(None, "the debug map has gained an entry"))
}

/// Checks the indirect symbols and the groups of `LC_DYSYMTAB`. `indices` has the new index of each old
/// symbol, and last the new number of symbols.
fn compare_indices(before: &Image<'_>, after: &Image<'_>, indices: &[u32]) -> Check {
    let renumbered = |index: u32| indices.get(index as usize).copied();
    let expected = indirect_symbols(before)?.iter().map(|&entry| u32::from_le_bytes(entry)).map(|index| {
        if index & (INDIRECT_SYMBOL_LOCAL | INDIRECT_SYMBOL_ABS).0 == 0 { renumbered(index) } else { Some(index) }
    });
    let found = indirect_symbols(after)?.iter().map(|&entry| Some(u32::from_le_bytes(entry)));
    ensure(expected.eq(found), None, "the indirect symbols differ")?;
    let (Some(old), Some(new)) = (before.command(LC_DYSYMTAB), after.command(LC_DYSYMTAB)) else { return Ok(()) };
    let (old, new): (DysymtabCommand, DysymtabCommand) = (old.parse()?, new.parse()?);
    let ends = |table: &DysymtabCommand| {
        let external = table.nlocalsym.wrapping_add(table.nextdefsym);
        [table.nlocalsym, external, external.wrapping_add(table.nundefsym)]
    };
    let adjacent = [new.ilocalsym, new.iextdefsym, new.iundefsym] == [0, ends(&new)[0], ends(&new)[1]];
    ensure(adjacent && ends(&old).map(renumbered) == ends(&new).map(Some), None, "the groups of symbols differ")
}

/// Checks the tables that must not change, the function starts and the marks of data in code.
pub fn check_lists(moves: &Correspondence<'_>) -> Check {
    let (before, after) = (moves.pair.before, moves.pair.after);
    for (old, new) in before.commands.iter().zip(&after.commands) {
        for &(at, table) in table_fields(old.kind) {
            let (offset, bytes) = table_at(after, new, at, table)?;
            let start = after.segment("__LINKEDIT").map_or(usize::MAX, |segment| segment.offset);
            ensure(bytes.is_empty() || offset >= start, None, "a table lies outside __LINKEDIT")?;
            let same = table != Table::Same || unpadded(table_at(before, old, at, table)?.1) == unpadded(bytes);
            ensure(same, None, "a table of __LINKEDIT that holds no address differs")?;
            if matches!(old.kind, LC_DYLD_INFO | LC_DYLD_INFO_ONLY) && at == WEAK_BINDS {
                let same = weak_overrides(table_at(before, old, at, table)?.1)? == weak_overrides(bytes)?;
                ensure(same, None, "the definitions that override weak ones differ")?;
            }
        }
    }
    let mut starts = function_starts(after)?;
    starts.retain(|start| !moves.certificate.bodies.contains(start));
    let mut kept: Vec<_> = function_starts(before)?.into_iter().filter_map(|start| moves.address(start)).collect();
    kept.sort();
    // Where a linker lists no function starts, they come from symbols and unwind tables, which are compared elsewhere.
    let are_listed = before.linkedit_data(LC_FUNCTION_STARTS)?.first().is_some_and(|&step| step != 0);
    let is_filled = |table: &[u8]| table.iter().any(|&byte| byte != 0);
    let follow = kept == starts || !are_listed && !is_filled(after.linkedit_data(LC_FUNCTION_STARTS)?);
    ensure(follow, None, "the function starts do not follow the code")?;

    let (mut old, new) = (data_in_code(before)?, data_in_code(after)?);
    old.sort_by_key(|mark| moves.address(mark.range.start));
    ensure(old.len() == new.len(), None, "the marks of data in code differ in number")?;
    old.iter().zip(&new).try_for_each(|(old, new)| {
        let same = (old.kind, old.range.end - old.range.start) == (new.kind, new.range.end - new.range.start);
        let moved = moves.address(old.range.start) == Some(new.range.start);
        ensure(same && moved, old.range.start, "the mark of this data does not follow it")
    })
}

fn table_at<'a>(image: &Image<'a>, command: &Command<'_>, at: usize, table: Table) -> Check<(usize, &'a [u8])> {
    let field = |at| command.bytes.pread_with::<u32>(at, LE).map_err(Error::from);
    let (offset, unit) = (field(at)?, if let Table::Parsed(unit) = table { unit } else { 1 });
    let bytes = image.bytes(offset.into(), u64::from(field(at + 4)?) * unit, "a table");
    Ok((offset as usize, bytes.map_err(|_| wrong(None, "a table passes the end of the file"))?))
}

fn unpadded(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}
