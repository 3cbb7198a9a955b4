//! Where functions start. Every phase and the verifier use this module, so that they all cut the code alike.

use goblin::mach::load_command::LC_FUNCTION_STARTS;
use object::macho::N_ALT_ENTRY;
use scroll::Uleb128;

use super::runtime::{EhFrame, UnwindInfo, encoding, entry_points};
use super::{Image, Section, Symbols};
use crate::addr::Addr;
use crate::error::{Context, Result, error};

/// The starts of the functions, ascending. Some may be data that has a label.
///
/// They come from `LC_FUNCTION_STARTS`. Zig's linker leaves that table empty and `-no_function_starts`
/// omits it, and then they are inferred from the symbols and the unwind tables.
pub fn function_starts(image: &Image<'_>) -> Result<Vec<Addr>> {
    let listed = listed(image).context(|| "LC_FUNCTION_STARTS")?;
    if listed.is_empty() && image.is_linked() { inferred(image) } else { Ok(listed) }
}

fn listed(image: &Image<'_>) -> Result<Vec<Addr>> {
    let table = image.linkedit_data(LC_FUNCTION_STARTS)?;
    let mut starts = Vec::with_capacity(table.len() / 2);
    let (mut addr, mut at) = (image.base().0, 0);
    while at < table.len() {
        let step = Uleb128::read(table, &mut at)?;
        if step == 0 {
            break;
        }
        addr = addr.checked_add(step).ok_or_else(|| error!(Malformed, "an address overflows"))?;
        starts.push(Addr(addr));
    }
    Ok(starts)
}

/// Infers the starts without the table. A function that has no symbol, and unwinds in the same way as the
/// one before it, is taken for a part of that one.
fn inferred(image: &Image<'_>) -> Result<Vec<Addr>> {
    let (symbols, info) = (Symbols::parse(image)?, UnwindInfo::parse(image)?);
    let mut described: Vec<_> = EhFrame::parse(image)?.fdes.into_iter().map(|fde| fde.function).collect();
    described.sort_by_key(|function| function.start);
    let is_inside_function = |addr: Addr| {
        described[..described.partition_point(|function| function.start < addr)]
            .last()
            .is_some_and(|function| addr < function.end)
    };
    let labels = symbols.iter().filter(|symbol| symbol.desc & N_ALT_ENTRY.0 == 0);
    let named = labels.filter_map(|symbol| symbols.label(&symbol)).map(|(addr, _)| addr);
    // An entry with no encoding may only mark where the function before it ends.
    let unwound = info.entries.iter().filter(|entry| entry.encoding != 0);
    let unwound = unwound.filter(|entry| entry.encoding & encoding::NOT_FUNCTION_START == 0).map(|entry| entry.start);
    let mut starts: Vec<_> = named.chain(unwound).filter(|&addr| !is_inside_function(addr)).collect();
    starts.extend(described.iter().map(|function| function.start));
    starts.extend(entry_points(image)?.iter().map(|entry| entry.addr));
    let code: Vec<_> = image.sections.iter().filter(|section| section.is_code()).map(Section::range).collect();
    starts.retain(|start| code.iter().any(|section| section.contains(start)));
    starts.sort_unstable();
    starts.dedup();
    Ok(starts)
}
