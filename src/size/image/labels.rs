//! The names of places, and the libraries that they came from, gathered from every source that has any.

use std::ops::Range;

use foldhash::HashMap;
use goblin::mach::load_command::LC_FUNCTION_STARTS;
use goblin::mach::symbols::{N_FUN, N_GSYM, N_OSO, N_STSYM};
use rayon::prelude::*;

use super::sections::{Content, Offset, Sections};
use crate::addr::Addr;
use crate::error::{Result, bail};
use crate::preserve::Preserved;
use crate::read::link_map::LinkMap;
use crate::read::{Image, Section, Symbol, Symbols, function_starts};
use crate::size::names::is_made_up;

/// What is known of an image besides its bytes.
#[derive(Default)]
pub struct Evidence<'a> {
    /// The image's dSYM, whose symbol table has the names that were stripped.
    pub dsym: Option<Image<'a>>,
    pub map: Option<LinkMap<'a>>,
    /// From a sidecar.
    pub preserved: Option<Preserved>,
}

pub struct Labels<'a> {
    /// Ascending, with one name for each place. Of aliases, the name that sorts first is kept, whatever the link order.
    pub named: Vec<(Offset, &'a [u8])>,
    /// How many other names each place in `named` has.
    pub aliases: Vec<u32>,
    /// Ascending: the functions whose names were stripped, or made up by a tool.
    pub unnamed_functions: Vec<Offset>,
    /// Where else something is known to start.
    pub anonymous: Vec<Offset>,
    /// Whether the image or its dSYM has local symbols, so that every variable has a name.
    pub has_locals: bool,
    /// Whether the start of every atom is known, so that none has to be guessed from references.
    pub is_complete: bool,
    /// Ascending: the object or archive member that the linker took each range from.
    inputs: Vec<(Range<Addr>, &'a [u8])>,
}

impl<'a> Labels<'a> {
    pub fn read(sections: &Sections<'a>, evidence: &'a Evidence<'_>) -> Result<Self> {
        let image = sections.image;
        let (mut labels, mut has_locals) = (Vec::new(), false);
        for source in [image].into_iter().chain(&evidence.dsym) {
            let symbols = Symbols::parse(source)?;
            labels.extend(symbols.iter().filter_map(|symbol| symbols.label(&symbol)));
            has_locals |= symbols.has_locals();
        }
        evidence.map.iter().try_for_each(|map| require_map_of(image, map))?;
        let rows = evidence.map.iter().flat_map(|map| map.rows.iter().flatten());
        // A map also has rows such as `literal string: ...`, which describe an atom and do not name it.
        let name_of_row = |name: &'a [u8]| if matches!(name, [b'_' | b'-' | b'+', ..]) { name } else { b"l" };
        labels.extend(rows.map(|row| (row.addr, name_of_row(row.name))));

        let place = |addr| sections.offset_of(addr).filter(|&offset| sections.at(offset).holds_symbols());
        let (mut named, made_up): (Vec<_>, Vec<_>) = labels
            .into_par_iter()
            .filter_map(|(addr, name)| Some((place(addr)?, name)))
            .partition(|(_, name)| !is_made_up(name));
        named.par_sort_unstable();
        named.dedup();
        let aliases = named.chunk_by(|one, next| one.0 == next.0).map(|names| names.len() as u32 - 1).collect();
        named.dedup_by_key(|(offset, _)| *offset);

        let functions = if marks_its_functions(image)? { function_starts(image)? } else { Vec::new() };
        let is_code = |&offset: &Offset| sections.at(offset).content == Content::Code;
        let mut unnamed_functions: Vec<_> = functions.iter().filter_map(|&addr| place(addr)).filter(is_code).collect();
        unnamed_functions.sort_unstable();
        let mut named_ahead = named.iter().map(|(offset, _)| offset).peekable();
        unnamed_functions
            .retain(|start| std::iter::from_fn(|| named_ahead.next_if(|&next| next <= start)).last() != Some(start));

        let constants = evidence.preserved.iter().flat_map(|preserved| &preserved.data).flat_map(|data| &data.atoms);
        let constants = constants.filter_map(|atom| place(atom.addr));
        let anonymous = made_up.into_iter().map(|(offset, _)| offset).chain(constants).collect();
        let is_complete = evidence.map.is_some();
        let inputs = inputs(image, evidence)?;
        Ok(Self { named, aliases, unnamed_functions, anonymous, has_locals, is_complete, inputs })
    }

    /// The archive, or else the object, that the bytes at an address came from, without its folder.
    pub fn library_at(&self, addr: Addr) -> Option<&'a [u8]> {
        let (range, input) = self.inputs[..self.inputs.partition_point(|(range, _)| range.start <= addr)].last()?;
        let file = input.rsplit(|&byte| byte == b'/').next()?;
        let separators: &[u8] = match file {
            // A member is `lib.a(x.o)`, or `lib.a[2](x.o)` from Apple's current linker.
            [.., b')'] => b"([",
            // rustc cuts a crate into units, and names each `CRATE-HASH.UNIT.rcgu.o`.
            _ if file.ends_with(b".rcgu.o") => b".",
            // An object that link-time optimisation made has only a number for a name.
            _ if file == b"lto.o" || file.ends_with(b".lto.o") || file.ends_with(b".thinlto.o") => return None,
            _ => b"",
        };
        file.split(|byte| separators.contains(byte)).next().filter(|_| range.contains(&addr))
    }
}

/// Whether the image records where its functions start. Go's linker records nothing, so all of a Go image's
/// code would seem to be the function at the entry point.
fn marks_its_functions(image: &Image<'_>) -> Result<bool> {
    let lists_them = image.linkedit_data(LC_FUNCTION_STARTS)?.iter().any(|&byte| byte != 0);
    Ok(lists_them || image.sections.iter().any(Section::is_unwind_table))
}

/// The objects need not exist, so the sections are all that can show that a map is stale.
fn require_map_of(image: &Image<'_>, map: &LinkMap<'_>) -> Result<()> {
    let is_listed = |addr, size| map.sections.iter().any(|listed| (listed.addr, listed.size) == (addr, size));
    match image.sections.iter().find(|section| section.size > 0 && !is_listed(section.addr, section.size)) {
        Some(section) => {
            bail!(Mismatch, "the map is of another link: it has {} elsewhere; link again", section.full_name())
        }
        None => Ok(()),
    }
}

fn inputs<'a>(image: &Image<'a>, evidence: &'a Evidence<'_>) -> Result<Vec<(Range<Addr>, &'a [u8])>> {
    let mut inputs: Vec<_> = if let Some(map) = &evidence.map {
        let rows = map.rows.iter().flatten().filter(|row| row.size > 0);
        rows.map(|row| (row.addr..row.addr + row.size, map.files[row.file])).collect()
    } else if let Some(preserved) = &evidence.preserved {
        let name_of = |owner: u32| preserved.owners[owner as usize].name.as_bytes();
        preserved.atoms.iter().map(|atom| (atom.range(), name_of(atom.owner))).collect()
    } else {
        inputs_of_debug_map(Symbols::parse(image)?)
    };
    inputs.par_sort_by_key(|(range, _)| range.start);
    Ok(inputs)
}

/// Each object's stab is followed by the stabs of its functions and variables. A global variable's stab has
/// no address, so that is looked up by name.
fn inputs_of_debug_map(symbols: Symbols<'_>) -> Vec<(Range<Addr>, &[u8])> {
    let (mut inputs, mut globals, mut object) = (Vec::new(), HashMap::default(), &b""[..]);
    let mut add = |symbol: Symbol, object| inputs.push((Addr(symbol.value)..Addr(symbol.value) + 1, object));
    for stab in symbols.iter().filter(Symbol::is_stab) {
        match stab.kind {
            N_OSO => object = symbols.name(&stab),
            N_FUN | N_STSYM if stab.section != 0 => add(stab, object),
            N_GSYM => drop(globals.insert(symbols.name(&stab), object)),
            _ => {}
        }
    }
    for symbol in symbols.iter().filter(|symbol| !globals.is_empty() && symbol.addr().is_some()) {
        globals.get(symbols.name(&symbol)).into_iter().for_each(|object| add(symbol, object));
    }
    inputs
}
