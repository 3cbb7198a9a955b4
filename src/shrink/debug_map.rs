//! A debug map for the new addresses. It names one object, which `remap::debug_object` makes.

use foldhash::HashSet;
use goblin::mach::symbols::{N_FUN, N_GSYM, N_OSO, N_SO};

use super::Shrunk;
use crate::emit::EditedSymbols;
use crate::error::Result;
use crate::read::{DebugMap, DebugObject, Image, Symbol};
use crate::remap::{added_functions, moved_ranges};
use crate::sign::Fresh;

/// The `n_desc` by which lldb knows that an `N_OSO` names DWARF.
const DWARF_OBJECT: u16 = 1;

/// The modification time of the one object that replaces `objects`. It is not the present, so that builds stay
/// reproducible.
pub fn object_time(objects: &[DebugObject<'_>]) -> u64 {
    objects.iter().map(|object| object.time).max().unwrap_or(0)
}

/// The slice `shrunk`, which was made from `old`, with a debug map that names the file `object`.
pub fn add(old: &Image<'_>, shrunk: &Shrunk, object: &[u8], signature: Option<&Fresh>) -> Result<Vec<u8>> {
    let (debug_map, map) = (DebugMap::parse(old)?, &shrunk.map);
    let new = Image::parse(&shrunk.bytes)?;
    let mut added = added_functions(old, &new, map, &shrunk.added_symbols)?;
    // An image that was shrunk before has such names already.
    let taken: HashSet<_> = debug_map.entries.iter().map(|entry| &*entry.name).collect();
    for function in &mut added {
        while taken.contains(&*function.name) {
            function.name.push(b'_');
        }
    }
    let stab = |kind, section, value| Symbol { name_offset: 0, kind, section, desc: 0, value };
    let mut stabs = debug_map.modules;
    stabs.extend(debug_map.source.iter().map(|&name| (name, stab(N_SO, 0, 0))));
    stabs.push((object, Symbol { desc: DWARF_OBJECT, ..stab(N_OSO, 0, object_time(&debug_map.objects)) }));
    for entry in debug_map.entries.iter().filter(|entry| map.fold_of(entry.addr).is_none_or(|fold| fold.thunk)) {
        let start = if entry.kind == N_GSYM {
            stab(N_GSYM, 0, 0)
        } else {
            stab(entry.kind, entry.section, map.address(entry.addr).0)
        };
        stabs.push((&entry.name, start));
        if entry.kind == N_FUN {
            let code = moved_ranges(map, entry.addr..entry.addr + entry.size).next();
            stabs.push((b"", stab(N_FUN, 0, code.map_or(0, |code| (code.end - code.start) as u64))));
        }
    }
    for function in &added {
        stabs.push((&function.name, stab(N_FUN, 1, function.code.start.0)));
        stabs.push((b"", stab(N_FUN, 0, (function.code.end - function.code.start) as u64)));
    }
    stabs.push((b"", stab(N_SO, 1, 0)));
    EditedSymbols::new(&new, &stabs, |_, symbol| Some(symbol))?.replace_in(&new, signature)
}
