//! Finds which bytes of dyld's and the unwinder's tables are in use. A table's declared size may cover
//! other bytes too.

use std::ops::Range;

use foldhash::HashSet;
use object::LittleEndian as LE;
use object::macho::*;
use object::read::macho::DyldChainedFixups;
use scroll::{Pread, Sleb128, Uleb128};

use super::UnwindInfo;
use crate::error::{Result, error};

/// The three grammars of `LC_DYLD_INFO`'s opcode streams.
#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Rebases,
    Binds,
    /// Each entry ends with `DONE`, so no opcode marks the end of the stream.
    LazyBinds,
}

/// How many bytes of a stream are in use: up to its `DONE`, or else up to the last opcode that has an effect.
pub fn opcodes(table: &[u8], stream: Stream) -> Result<usize> {
    let (mut at, mut end) = (0, 0);
    while let Some(&byte) = table.get(at) {
        at += 1;
        if byte == 0 && stream != Stream::LazyBinds {
            return Ok(at);
        }
        let has_effect = match stream {
            Stream::Rebases => skip_rebase_operands(table, byte, &mut at)?,
            Stream::Binds | Stream::LazyBinds => skip_bind_operands(table, byte, &mut at)?,
        };
        if has_effect && (stream != Stream::LazyBinds || byte & BIND_OPCODE_MASK == BIND_OPCODE_DO_BIND.0) {
            end = at;
        }
    }
    Ok(end)
}

/// Returns whether the opcode rebases.
fn skip_rebase_operands(table: &[u8], byte: u8, at: &mut usize) -> Result<bool> {
    let opcode = RebaseOpcode(byte & REBASE_OPCODE_MASK);
    let numbers = match opcode {
        REBASE_OPCODE_DO_REBASE_ULEB_TIMES_SKIPPING_ULEB => 2,
        REBASE_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB
        | REBASE_OPCODE_ADD_ADDR_ULEB
        | REBASE_OPCODE_DO_REBASE_ULEB_TIMES
        | REBASE_OPCODE_DO_REBASE_ADD_ADDR_ULEB => 1,
        _ => 0,
    };
    (0..numbers).try_for_each(|_| Uleb128::read(table, at).map(drop))?;
    Ok(opcode.0 >= REBASE_OPCODE_DO_REBASE_IMM_TIMES.0)
}

/// Returns whether the opcode binds, or announces a definition that overrides weak ones.
fn skip_bind_operands(table: &[u8], byte: u8, at: &mut usize) -> Result<bool> {
    let opcode = BindOpcode(byte & BIND_OPCODE_MASK);
    let numbers = match opcode {
        BIND_OPCODE_SET_SYMBOL_TRAILING_FLAGS_IMM => {
            skip_string(table, at)?;
            return Ok(BindSymbolFlags(byte & BIND_IMMEDIATE_MASK).contains(BIND_SYMBOL_FLAGS_NON_WEAK_DEFINITION));
        }
        BIND_OPCODE_SET_ADDEND_SLEB => Sleb128::read(table, at).map(|_| 0)?,
        BIND_OPCODE_DO_BIND_ULEB_TIMES_SKIPPING_ULEB => 2,
        BIND_OPCODE_SET_DYLIB_ORDINAL_ULEB
        | BIND_OPCODE_SET_SEGMENT_AND_OFFSET_ULEB
        | BIND_OPCODE_ADD_ADDR_ULEB
        | BIND_OPCODE_DO_BIND_ADD_ADDR_ULEB => 1,
        _ => 0,
    };
    (0..numbers).try_for_each(|_| Uleb128::read(table, at).map(drop))?;
    Ok(opcode.0 >= BIND_OPCODE_DO_BIND.0)
}

fn skip_string(table: &[u8], at: &mut usize) -> Result<()> {
    let length = table.get(*at..).and_then(|rest| memchr::memchr(0, rest));
    *at += length.ok_or_else(|| error!(Malformed, "a name has no end"))? + 1;
    Ok(())
}

/// The nodes of an export trie that can be reached from its root.
pub fn trie_nodes(table: &[u8]) -> Result<Vec<Range<usize>>> {
    let (mut nodes, mut seen) = (Vec::new(), HashSet::default());
    let mut pending = Vec::from_iter((!table.is_empty()).then_some(0));
    // Nodes that overlap could make the walk quadratic.
    let mut room = table.len();
    while let Some(start) = pending.pop() {
        let mut at = start;
        let terminal_size = Uleb128::read(table, &mut at)? as usize;
        at = at.saturating_add(terminal_size);
        for _ in 0..table.gread::<u8>(&mut at)? {
            skip_string(table, &mut at)?;
            let child = Uleb128::read(table, &mut at)? as usize;
            pending.extend(seen.insert(child).then_some(child));
        }
        room = room.checked_sub(at - start).ok_or_else(|| error!(Malformed, "its nodes overlap"))?;
        nodes.push(start..at);
    }
    Ok(nodes)
}

/// Whether all of `table` from `start` on is the end of an earlier export trie. Apple's `strip` writes a
/// shorter trie over the old one, so what is left begins somewhere in a node, and goes on in whole nodes.
pub fn is_end_of_trie(table: &[u8], start: usize) -> bool {
    /// The most bytes before the first edge or node: the new trie's padding, and part of an export or of an offset.
    const MAX_FRAGMENT: usize = 24;
    let end = table.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let past_edge = |at: usize| {
        let length = table.get(at..)?.iter().position(|byte| !byte.is_ascii_graphic())?;
        let mut next = at + length + 1;
        let child = Uleb128::read(table, &mut next).ok().filter(|_| table[at + length] == 0)?;
        (0 < child && child < table.len() as u64).then_some(next)
    };
    let past_node = |mut at: usize| {
        let terminal_size = usize::from(table.gread::<u8>(&mut at).ok()?);
        let mut address = at + 1;
        // An export is one byte of flags and an address.
        let is_export = Uleb128::read(table, &mut address).is_ok() && address == at + terminal_size;
        let children = *table.get(at + terminal_size).filter(|&&count| is_export || terminal_size == 0 && count > 0)?;
        (0..children).try_fold(at + terminal_size + 1, |at, _| past_edge(at))
    };
    // Few offsets look like a node, so the search gives up once it has taken as many steps as the table has bytes.
    let mut steps = table.len();
    let mut runs_to_end = |first: usize| {
        let nodes = std::iter::successors(past_node(first), |&at| past_node(at));
        nodes.take(steps).inspect(|_| steps -= 1).any(|at| at >= end)
    };
    let edges_from = |at: usize| std::iter::successors(Some(at), |&at| past_edge(at)).take(256);
    start < end && (start..start + MAX_FRAGMENT).flat_map(edges_from).any(&mut runs_to_end)
}

/// The header, chain starts, imports and names of `LC_DYLD_CHAINED_FIXUPS`.
pub fn chained_fixups(table: &[u8]) -> Result<Vec<Range<usize>>> {
    if table.is_empty() {
        return Ok(Vec::new());
    }
    let fixups = DyldChainedFixups::parse(LE, table)?;
    let header = fixups.header();
    let part = |start: usize, size: usize| start..start + size;
    let offset_of = |inner: &[u8]| inner.as_ptr().addr() - table.as_ptr().addr();
    let import_size = match header.imports_format.get(LE) {
        DYLD_CHAINED_IMPORT => 4,
        DYLD_CHAINED_IMPORT_ADDEND => 8,
        _ => 16,
    };
    let starts = header.starts_offset.get(LE) as usize;
    let mut parts = vec![
        part(0, size_of_val(header)),
        part(starts, 4 + 4 * table.pread_with::<u32>(starts, scroll::LE)? as usize),
        part(header.imports_offset.get(LE) as usize, import_size * header.imports_count.get(LE) as usize),
    ];
    for segment in fixups.segments(LE)? {
        let header = segment?.header();
        let size = size_of_val(header) + 2 * usize::from(header.page_count.get(LE));
        parts.push(part(offset_of(object::bytes_of(header)), size));
    }
    for import in fixups.imports(LE)? {
        let name = import?.name;
        parts.push(part(offset_of(name), name.len()));
    }
    Ok(parts)
}

/// The header, lists and second-level pages of `__unwind_info`.
pub fn unwind_info(table: &[u8]) -> Result<Vec<Range<usize>>> {
    const HEADER_SIZE: usize = 28;
    const INDEX_ENTRY_SIZE: usize = 12;
    if table.is_empty() {
        return Ok(Vec::new());
    }
    let word = |at: usize| table.pread_with::<u32>(at, scroll::LE).map(|word| word as usize);
    let half = |at: usize| table.pread_with::<u16>(at, scroll::LE).map(usize::from);
    let list = |start: usize, count: usize, size: usize| start..start + count * size;
    let index = list(word(20)?, word(24)?, INDEX_ENTRY_SIZE);
    let mut parts = vec![0..HEADER_SIZE, list(word(4)?, word(8)?, 4), list(word(12)?, word(16)?, 4), index.clone()];
    // The last entry of the index only marks where the one before it ends.
    for entry in index.step_by(INDEX_ENTRY_SIZE).rev().skip(1) {
        parts.push(word(entry + 8)?..word(entry + INDEX_ENTRY_SIZE + 8)?);
        let page = word(entry + 4)?;
        let entries = |size| half(page + 4).and_then(|start| Ok(list(page + start, half(page + 6)?, size)));
        if word(page)? == UnwindInfo::REGULAR_PAGE as usize {
            parts.extend([page..page + 8, entries(8)?]);
        } else {
            parts.extend([page..page + 12, entries(4)?, list(page + half(page + 8)?, half(page + 10)?, 4)]);
        }
    }
    Ok(parts)
}

/// How many bytes of `__eh_frame` come before its terminator.
pub fn eh_frame(table: &[u8]) -> usize {
    let mut end = 0;
    while let Ok(length @ 1..) = table.pread_with::<u32>(end, scroll::LE) {
        end += 4 + length as usize;
    }
    end.min(table.len())
}

/// The names that a table of weak binds defines strongly, in place of another image's weak definitions.
pub fn weak_overrides(table: &[u8]) -> Result<Vec<&[u8]>> {
    let (mut names, mut at) = (Vec::new(), 0);
    while let Some(&byte) = table.get(at).filter(|&&byte| byte != BIND_OPCODE_DONE.0) {
        let start = at + 1;
        at = start;
        if skip_bind_operands(table, byte, &mut at)?
            && BindOpcode(byte & BIND_OPCODE_MASK) == BIND_OPCODE_SET_SYMBOL_TRAILING_FLAGS_IMM
        {
            names.push(&table[start..at - 1]);
        }
    }
    Ok(names)
}
