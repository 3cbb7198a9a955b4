//! Names for the functions that shrinking adds, such as outlined bodies.
//!
//! The image has one symbol for all of them, but lldb ends a symbol at the next function start. So the
//! dSYM has a symbol for each start. It also has a unit that describes them, because a later `dsymutil`
//! takes its symbols from the image, and only its DWARF from ours.

use std::ops::Range;

use foldhash::HashSet;
use gimli::SectionId;
use gimli::constants::*;

use super::{address_tables, close_record};
use crate::addr::Addr;
use crate::error::Result;
use crate::read::{Image, function_starts};
use crate::remap::AddressMap;

const UNIT_NAME: &[u8] = b"<macho-opt>";
const UNIT_CODE: u8 = 1;
const FUNCTION_CODE: u8 = 2;

pub struct AddedFunction {
    /// The name as a symbol spells it, with its leading underscore.
    pub name: Vec<u8>,
    pub code: Range<Addr>,
}

/// The function at each added symbol, and the unnamed new functions that follow it. Those are named after the symbol,
/// with a number.
pub fn added_functions(
    old: &Image<'_>,
    new: &Image<'_>,
    map: &AddressMap,
    symbols: &[(impl AsRef<[u8]>, Addr)],
) -> Result<Vec<AddedFunction>> {
    if symbols.is_empty() {
        return Ok(Vec::new());
    }
    let mut named: HashSet<_> = function_starts(old)?.into_iter().map(|start| map.address(start)).collect();
    named.extend(symbols.iter().map(|&(_, addr)| addr).chain([map.new_text().end]));
    let mut bounds = function_starts(new)?;
    bounds.extend(&named);
    bounds.sort_unstable();
    bounds.dedup();
    let mut functions = Vec::new();
    for (name, first) in symbols {
        let ranges = bounds[bounds.partition_point(|start| start < first)..].windows(2).map(|pair| pair[0]..pair[1]);
        for (number, code) in ranges.take_while(|code| code.start == *first || !named.contains(&code.start)).enumerate()
        {
            let suffix = if number == 0 { String::new() } else { format!("_{number}") };
            functions.push(AddedFunction { name: [name.as_ref(), suffix.as_bytes()].concat(), code });
        }
    }
    Ok(functions)
}

/// Appends a unit for each run of adjacent functions to the DWARF `sections`.
pub(super) fn describe(functions: &[AddedFunction], sections: &mut [(SectionId, Vec<u8>)]) {
    let mut append = |wanted, bytes: &[u8]| {
        let (_, section) = sections.iter_mut().find(|(id, _)| *id == wanted).expect("the section is rewritten");
        section.extend_from_slice(bytes);
        (section.len() - bytes.len()) as u32
    };
    for run in functions.chunk_by(|function, next| function.code.end == next.code.start) {
        let code = run[0].code.start..run[run.len() - 1].code.end;
        let table = append(SectionId::DebugAbbrev, &abbreviations());
        let unit = append(SectionId::DebugInfo, &unit(run, &code, table));
        let mut ranges = Vec::new();
        address_tables::push_unit_ranges(&mut ranges, unit, &[code]);
        append(SectionId::DebugAranges, &ranges);
    }
}

/// The abbreviations of an added unit. Each number in them is below 128, so one byte is its LEB128.
fn abbreviations() -> Vec<u8> {
    let attributes = [(DW_AT_name, DW_FORM_string), (DW_AT_low_pc, DW_FORM_addr), (DW_AT_high_pc, DW_FORM_data4)];
    let attributes = attributes.map(|(name, form)| [name.0 as u8, form.0 as u8]);
    let entries =
        [(UNIT_CODE, DW_TAG_compile_unit, DW_CHILDREN_yes), (FUNCTION_CODE, DW_TAG_subprogram, DW_CHILDREN_no)];
    let entries = entries
        .map(|(code, tag, children)| [&[code, tag.0 as u8, children.0], attributes.as_flattened(), &[0, 0]].concat());
    [entries.concat(), vec![0]].concat()
}

fn unit(functions: &[AddedFunction], code: &Range<Addr>, abbreviations: u32) -> Vec<u8> {
    // The length, DWARF 4, the abbreviations' offset and the size of an address.
    let mut out = [&[0, 0, 0, 0, 4, 0], &abbreviations.to_le_bytes()[..], &[8]].concat();
    let mut push = |abbreviation, name: &[u8], code: &Range<Addr>| {
        let size = (code.end - code.start) as u32;
        out.extend([&[abbreviation], name, &[0], &code.start.0.to_le_bytes(), &size.to_le_bytes()].concat());
    };
    push(UNIT_CODE, UNIT_NAME, code);
    for AddedFunction { name, code } in functions {
        push(FUNCTION_CODE, name.strip_prefix(b"_").unwrap_or(name), code);
    }
    out.push(0);
    close_record(&mut out, 0);
    out
}
