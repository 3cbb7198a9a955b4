//! DWARF call-frame programs, as `__eh_frame` and `__debug_frame` both hold them.
//!
//! A program alternates rules with advances through the function. Only the advances refer to code,
//! so the rules are measured and copied, never interpreted.

use std::ops::Range;

use gimli::{DwCfa, Reader as _, constants::*};

use super::{AddressMap, Reader, reader};
use crate::addr::Addr;
use crate::error::{Result, bail};

enum Step<'a> {
    /// An advance through the function, in units of the CIE's code alignment.
    Advance(u64),
    Rule(&'a [u8]),
    /// A rule that runs an expression, which can read the program counter.
    Expression(&'a [u8]),
    Padding,
    /// An opcode whose length is unknown, with all that follows it.
    Unknown(&'a [u8]),
}

#[expect(non_upper_case_globals, reason = "the names are DWARF's")]
fn next_step<'a>(rest: &mut Reader<'a>) -> Result<Step<'a>> {
    let start = rest.slice();
    let byte = rest.read_u8()?;
    let opcode = DwCfa(if byte >> 6 == 0 { byte } else { byte & 0xc0 });
    let (numbers, has_expression) = match opcode {
        DW_CFA_nop => return Ok(Step::Padding),
        DW_CFA_advance_loc => return Ok(Step::Advance((byte & 0x3f).into())),
        DW_CFA_advance_loc1 => return Ok(Step::Advance(rest.read_u8()?.into())),
        DW_CFA_advance_loc2 => return Ok(Step::Advance(rest.read_u16()?.into())),
        DW_CFA_advance_loc4 => return Ok(Step::Advance(rest.read_u32()?.into())),
        DW_CFA_set_loc => bail!(Refused, "DW_CFA_set_loc is not supported"),
        DW_CFA_restore | DW_CFA_remember_state | DW_CFA_restore_state | DW_CFA_AARCH64_negate_ra_state => (0, false),
        DW_CFA_offset | DW_CFA_restore_extended | DW_CFA_undefined | DW_CFA_same_value | DW_CFA_GNU_args_size => {
            (1, false)
        }
        DW_CFA_def_cfa_register | DW_CFA_def_cfa_offset | DW_CFA_def_cfa_offset_sf => (1, false),
        DW_CFA_offset_extended | DW_CFA_offset_extended_sf | DW_CFA_val_offset | DW_CFA_val_offset_sf => (2, false),
        DW_CFA_register | DW_CFA_def_cfa | DW_CFA_def_cfa_sf => (2, false),
        DW_CFA_def_cfa_expression => (0, true),
        DW_CFA_expression | DW_CFA_val_expression => (1, true),
        _ => {
            rest.empty();
            return Ok(Step::Unknown(start));
        }
    };
    for _ in 0..numbers {
        rest.skip_leb128()?;
    }
    if has_expression {
        let size = rest.read_uleb128()?;
        rest.skip(size as usize)?;
    }
    let bytes = &start[..start.len() - rest.len()];
    Ok(if has_expression { Step::Expression(bytes) } else { Step::Rule(bytes) })
}

/// Whether a program stays right when instructions leave its function.
pub(super) fn is_understood(program: &[u8]) -> Result<bool> {
    let (mut rest, mut understood) = (reader(program), true);
    while !rest.is_empty() {
        understood &= !matches!(next_step(&mut rest)?, Step::Expression(_) | Step::Unknown(_));
    }
    Ok(understood)
}

/// Appends the program of `function` with its advances mapped and its padding removed.
pub(super) fn rewrite(
    program: &[u8],
    code_alignment: u64,
    function: Range<Addr>,
    map: &AddressMap,
    out: &mut Vec<u8>,
) -> Result<()> {
    let new_function = map.range(function.clone());
    let (mut old, mut written) = (function.start, new_function.start);
    let mut rest = reader(program);
    while !rest.is_empty() {
        let rule = match next_step(&mut rest)? {
            Step::Advance(units) => {
                old = Addr(old.0.saturating_add(units.saturating_mul(code_alignment)));
                continue;
            }
            Step::Padding => continue,
            Step::Unknown(_) if !map.moves_whole(function.clone()) => bail!(Refused, "it has an unknown opcode"),
            Step::Rule(bytes) | Step::Expression(bytes) | Step::Unknown(bytes) => bytes,
        };
        let new = if old < function.end { map.start(old).clamp(written, new_function.end) } else { new_function.end };
        push_advance(out, (new - written) as u64, code_alignment)?;
        written = new;
        out.extend_from_slice(rule);
    }
    Ok(())
}

fn push_advance(out: &mut Vec<u8>, bytes: u64, code_alignment: u64) -> Result<()> {
    let units = bytes.checked_div(code_alignment).filter(|units| units * code_alignment == bytes);
    let (units, opcode, width) = match units {
        Some(0) => return Ok(()),
        Some(units @ ..0x40) => (units, DW_CFA_advance_loc.0 | units as u8, 0),
        Some(units @ ..0x100) => (units, DW_CFA_advance_loc1.0, 1),
        Some(units @ ..0x1_0000) => (units, DW_CFA_advance_loc2.0, 2),
        Some(units @ ..0x1_0000_0000) => (units, DW_CFA_advance_loc4.0, 4),
        _ => bail!(Refused, "it cannot advance by {bytes} bytes in units of {code_alignment}"),
    };
    out.push(opcode);
    out.extend_from_slice(&units.to_le_bytes()[..width]);
    Ok(())
}
