//! Finds the compact unwind encoding that is equivalent to a row of an FDE.
//!
//! There are two standard frames. In one, `x29` points at the saved `x29` and `x30`, just below the
//! caller's stack pointer. The other is a leaf's, which only lowers `sp`. In both, callee-saved
//! registers lie next, in pairs, in a fixed order and with no gaps.
//!
//! An exception or a backtrace sees a function only while it is in a call. So one encoding can
//! stand for a whole FDE if the row at every call has it.

use std::ops::Range;

use gimli::{AArch64, CfaRule, Register, RegisterRule, UnwindContext, UnwindSection, UnwindTableRow};

use crate::addr::Addr;
use crate::arm64::Flow;
use crate::read::Image;
use crate::read::runtime::{EhFrame, Fde, encoding};

/// The first register of each pair, in the order they are saved, with its bit in the encoding.
const PAIRS: [(Register, u32); 9] = [
    (AArch64::X19, 0x001),
    (AArch64::X21, 0x002),
    (AArch64::X23, 0x004),
    (AArch64::X25, 0x008),
    (AArch64::X27, 0x010),
    (AArch64::V8, 0x100),
    (AArch64::V10, 0x200),
    (AArch64::V12, 0x400),
    (AArch64::V14, 0x800),
];
const STACK_SIZE_SHIFT: u32 = 12;

/// One row of an FDE.
pub(super) struct Row {
    pub start: Addr,
    /// The compact encoding that says the same, if there is one.
    pub encoding: Option<u32>,
}

/// The rows of an FDE, ascending. An FDE whose program cannot be run has a single row with no encoding.
pub(super) fn rows(frames: &EhFrame<'_>, fde: &Fde) -> Vec<Row> {
    let (section, bases) = frames.gimli();
    let cie = &frames.cies[fde.cie];
    let is_plain = !cie.is_signal_trampoline() && cie.return_address_register() == AArch64::X30;
    let run = || -> gimli::Result<Vec<Row>> {
        let parsed = section.fde_from_offset(&bases, fde.offset.into(), |_, _, _| Ok(cie.clone()))?;
        let mut context = UnwindContext::new();
        let mut table = parsed.rows(&section, &bases, &mut context)?;
        let mut rows = Vec::new();
        while let Some(row) = table.next_row()? {
            if row.start_address() < row.end_address().min(fde.function.end.0) {
                rows.push(Row { start: Addr(row.start_address()), encoding: encode(row).filter(|_| is_plain) });
            }
        }
        Ok(rows)
    };
    run().unwrap_or_else(|_| vec![Row { start: fde.function.start, encoding: None }])
}

pub(super) fn encoding_at(rows: &[Row], addr: Addr) -> Option<u32> {
    rows[..rows.partition_point(|row| row.start <= addr)].last()?.encoding
}

fn encode(row: &UnwindTableRow<usize>) -> Option<u32> {
    let has_pair = |first: Register, second: Register, depth: i64| {
        row.register(first) == Some(RegisterRule::Offset(-depth - 8))
            && row.register(second) == Some(RegisterRule::Offset(-depth - 16))
    };
    let (mut word, mut depth) = match *row.cfa() {
        CfaRule::RegisterAndOffset { register: AArch64::X29, offset: 16 }
            if has_pair(AArch64::X30, AArch64::X29, 0) =>
        {
            (encoding::ARM64_FRAME, 16)
        }
        CfaRule::RegisterAndOffset { register: AArch64::SP, offset: size @ 0..0x1_0000 } if size % 16 == 0 => {
            (encoding::ARM64_FRAMELESS | (size as u32 / 16) << STACK_SIZE_SHIFT, 0)
        }
        _ => return None,
    };
    for (first, bit) in PAIRS {
        if has_pair(first, Register(first.0 + 1), depth) {
            (word, depth) = (word | bit, depth + 16);
        }
    }
    let rules = row.registers().filter(|(_, rule)| *rule != RegisterRule::SameValue).count();
    (rules as i64 == depth / 8 && row.saved_args_size() == 0).then_some(word)
}

/// The one encoding that is right at every call in a function. A leaf gets that of its fullest
/// frame, as it would from a compiler.
pub(super) fn function_encoding(image: &Image<'_>, function: Range<Addr>, rows: &[Row]) -> Option<u32> {
    let code = image.bytes_from(function.start)?.get(..(function.end - function.start) as usize)?;
    let words = (0..).step_by(4).zip(code.as_chunks().0);
    let calls = words.filter(|(_, word)| is_call(u32::from_le_bytes(**word)));
    let mut at_calls = calls.map(|(offset, _)| encoding_at(rows, function.start + offset));
    let Some(first) = at_calls.next() else {
        let fullest = rows.iter().filter_map(|row| row.encoding).max()?;
        let has_frame = fullest & encoding::MODE_MASK == encoding::ARM64_FRAME;
        // A row with no encoding can pass for a step of the prologue only if a later row has a whole frame.
        return (has_frame || rows.iter().all(|row| row.encoding.is_some())).then_some(fullest);
    };
    // A call overwrites `x30`, so the frameless encoding, which finds the return address there, cannot be right at one.
    first.filter(|word| word & encoding::MODE_MASK == encoding::ARM64_FRAME && at_calls.all(|other| other == first))
}

/// Whether a word may be a call. Data that is mistaken for one can only keep an FDE from being replaced.
fn is_call(word: u32) -> bool {
    matches!(Flow::of(word), Flow::Call(_) | Flow::CallTo(_) | Flow::Unknown)
}
