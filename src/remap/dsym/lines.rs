//! Line programs: each is run, its rows are mapped, and they are encoded again under the old header.

use std::ops::Range;

use gimli::constants::*;
use gimli::{ColumnType, IncompleteLineProgram, LineProgramHeader, LineRow};

use super::{check_encoding, close_record};
use crate::addr::Addr;
use crate::emit::leb128::{push_signed, push_unsigned, unsigned_size};
use crate::error::Result;
use crate::remap::{AddressMap, Reader};

/// Rewrites one line program. `functions` are the old image's function starts, and `section` is `__debug_line`.
pub(super) fn rewrite<'a>(
    program: IncompleteLineProgram<Reader<'a>>,
    section: Reader<'a>,
    map: &AddressMap,
    functions: &[Addr],
) -> Result<Vec<u8>> {
    let header = program.header().clone();
    check_encoding(header.encoding())?;
    let out = section.slice()[header.offset().0..header.raw_program_buf().offset_from(section)].to_vec();
    let (mut rows, mut sequence, mut moved) = (program.rows(), Vec::new(), Vec::new());
    while let Some((_, row)) = rows.next_row()? {
        if row.end_sequence() {
            split(&sequence, Addr(row.address()), map, functions, &mut moved);
            sequence.clear();
        } else {
            sequence.push(*row);
        }
    }
    // The sequences are sorted by address, as dsymutil sorts them.
    moved.sort_by_key(|sequence| sequence.code.start);
    let mut writer = Writer { out, header: &header, last: None };
    for sequence in moved {
        sequence.rows.into_iter().for_each(|(addr, row)| writer.push(addr, row));
        writer.end_sequence(sequence.code.end);
    }
    close_record(&mut writer.out, 0);
    Ok(writer.out)
}

/// Adjacent code in the new image, and its rows with their new addresses.
struct Sequence {
    code: Range<Addr>,
    rows: Vec<(Addr, LineRow)>,
}

/// Adds to `out` the sequences that an old one becomes, given its rows and its end.
fn split(rows: &[LineRow], end: Addr, map: &AddressMap, functions: &[Addr], out: &mut Vec<Sequence>) {
    let Some(first) = rows.first() else { return };
    let (earlier, count_before) = (out.len(), |addr: Addr| rows.partition_point(|row| row.address() < addr.0));
    for part in map.parts(Addr(first.address())..end) {
        let code = map.range(part.clone());
        if code.is_empty() {
            continue;
        }
        let own = count_before(part.start)..count_before(part.end);
        // Code with no row of its own has the last row before it.
        let has_row = rows.get(own.start).is_some_and(|row| row.address() == part.start.0);
        let own = own.start.saturating_sub(usize::from(!has_row))..own.end;
        let moved = rows.get(own).unwrap_or_default().iter().filter_map(|&row| {
            let old = Addr(row.address()).max(part.start);
            let new = map.start(old);
            // A row for code that is gone passes to the next instruction, but never into another function.
            let next_function = || functions.get(functions.partition_point(|&start| start <= old));
            let stays_inside = || next_function().is_none_or(|&next| next >= part.end || new < map.end(next));
            (new < code.end && (map.kept(old).is_some() || stays_inside())).then_some((new, row))
        });
        match out[earlier..].last_mut().filter(|last| last.code.end == code.start) {
            Some(last) => {
                last.rows.extend(moved);
                last.code.end = code.end;
            }
            None => out.push(Sequence { rows: moved.collect(), code }),
        }
    }
}

struct Writer<'h, 'a> {
    out: Vec<u8>,
    header: &'h LineProgramHeader<Reader<'a>>,
    /// The last row of the open sequence, and its new address.
    last: Option<(Addr, LineRow)>,
}

impl Writer<'_, '_> {
    fn push(&mut self, addr: Addr, row: LineRow) {
        let units = self.units_to(addr);
        let before = self.last.replace((addr, row)).map_or(LineRow::new(self.header), |(_, row)| row);
        for (opcode, old, new) in [
            (DW_LNS_set_file, before.file_index(), row.file_index()),
            (DW_LNS_set_column, column(&before), column(&row)),
            (DW_LNS_set_isa, before.isa(), row.isa()),
        ] {
            if old != new {
                self.with_operand(opcode, new);
            }
        }
        let flags = [
            (DW_LNS_negate_stmt, before.is_stmt() != row.is_stmt()),
            (DW_LNS_set_basic_block, row.basic_block()),
            (DW_LNS_set_prologue_end, row.prologue_end()),
            (DW_LNS_set_epilogue_begin, row.epilogue_begin()),
        ];
        self.out.extend(flags.iter().filter(|(_, is_set)| *is_set).map(|(opcode, _)| opcode.0));
        if row.discriminator() != 0 {
            self.out.extend([0, 1 + unsigned_size(row.discriminator()) as u8, DW_LNE_set_discriminator.0]);
            push_unsigned(&mut self.out, row.discriminator());
        }
        self.advance(units, line(&row).wrapping_sub(line(&before)));
    }

    /// Advances the address and the line, and adds the row.
    fn advance(&mut self, mut units: u64, mut lines: i64) {
        if lines != 0 && self.special_opcode(0, lines).is_none() {
            self.out.push(DW_LNS_advance_line.0);
            push_signed(&mut self.out, std::mem::take(&mut lines));
        }
        if units != 0 && self.special_opcode(units, lines).is_none() {
            self.with_operand(DW_LNS_advance_pc, std::mem::take(&mut units));
        }
        self.out.push(self.special_opcode(units, lines).unwrap_or(DW_LNS_copy.0));
    }

    fn special_opcode(&self, units: u64, lines: i64) -> Option<u8> {
        let range = self.header.line_range();
        let step =
            u8::try_from(lines.checked_sub(self.header.line_base().into())?).ok().filter(|&step| step < range)?;
        u8::try_from(units).ok()?.checked_mul(range)?.checked_add(step)?.checked_add(self.header.opcode_base())
    }

    /// Writes nothing for a sequence that has no rows left.
    fn end_sequence(&mut self, end: Addr) {
        if self.last.is_some() {
            let units = self.units_to(end);
            self.with_operand(DW_LNS_advance_pc, units);
            self.out.extend([0, 1, DW_LNE_end_sequence.0]);
            self.last = None;
        }
    }

    /// The advance to `addr`, in units of the minimum instruction length. If no advance gets there, this writes
    /// `DW_LNE_set_address` and returns zero.
    fn units_to(&mut self, addr: Addr) -> u64 {
        let unit = u64::from(self.header.minimum_instruction_length());
        match self.last.and_then(|(last, _)| addr.0.checked_sub(last.0)) {
            Some(bytes) if bytes % unit == 0 => bytes / unit,
            _ => {
                self.out.extend([0, 9, DW_LNE_set_address.0]);
                self.out.extend(addr.0.to_le_bytes());
                0
            }
        }
    }

    fn with_operand(&mut self, opcode: DwLns, operand: u64) {
        self.out.push(opcode.0);
        push_unsigned(&mut self.out, operand);
    }
}

fn line(row: &LineRow) -> i64 {
    row.line().map_or(0, |line| line.get() as i64)
}

fn column(row: &LineRow) -> u64 {
    match row.column() {
        ColumnType::LeftEdge => 0,
        ColumnType::Column(column) => column.get(),
    }
}
