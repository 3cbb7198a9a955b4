//! What the unwinder finds for an address, whichever table tells it.

use std::ops::Range;

use gimli::{AArch64, CfaRule, Register, RegisterRule, UnwindContext, UnwindSection, UnwindTableRow};
use goblin::mach::constants::cputype::CPU_TYPE_ARM64;

use crate::addr::Addr;
use crate::buckets::Buckets;
use crate::error::Result;
use crate::read::Image;
use crate::read::runtime::{EhFrame, Fde, UnwindInfo, encoding};

const FRAME_BITS: u32 = 0x0fff_ffff;
/// The bit of each pair that a compact encoding can save, and its first register, from the top of the frame down.
const SAVED_PAIRS: [(u32, u16); 9] =
    [(0, 19), (1, 21), (2, 23), (3, 25), (4, 27), (8, 72), (9, 74), (10, 76), (11, 78)];

/// The unwind tables of one image.
pub struct Tables<'a> {
    pub info: UnwindInfo,
    entry_starts: Buckets,
    eh_frame: EhFrame<'a>,
    /// Ascending by function.
    fdes: Vec<Fde>,
}

/// How to unwind from some addresses.
#[derive(Clone, PartialEq)]
pub struct Description<'t> {
    /// The code that is described. An LSDA counts its offsets from the start of this range.
    pub range: Range<Addr>,
    pub frame: Frame<'t>,
    /// The slot that points to the personality function, or that function itself.
    pub personality: Option<Addr>,
    pub lsda: Option<Addr>,
    /// The next address at which the unwinder may find another description.
    pub valid_until: Addr,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Frame<'t> {
    Missing,
    Compact(u32),
    Dwarf(&'t Fde),
}

/// How to get the caller's registers.
#[derive(Clone, PartialEq)]
pub struct Rules<'a> {
    cfa: Cfa<'a>,
    /// Ascending by register.
    registers: Vec<Rule<'a>>,
    arguments: u64,
    return_address: Register,
    is_signal_frame: bool,
}

/// How to get the canonical frame address.
#[derive(Clone, PartialEq)]
enum Cfa<'a> {
    Offset(Register, i64),
    Expression(&'a [u8]),
}

/// How to get one register.
#[derive(Clone, PartialEq)]
struct Rule<'a> {
    register: Register,
    rule: RegisterRule<usize>,
    /// The bytes of the rule's expression, if it has one. They are compared in place of its offset in the section.
    expression: Option<&'a [u8]>,
}

/// One row of a function's unwind table.
pub struct Row<'a> {
    pub start: Addr,
    /// `None` if the rules cannot be worked out.
    pub rules: Option<Rules<'a>>,
}

impl<'a> Tables<'a> {
    pub fn read(image: &Image<'a>) -> Result<Self> {
        let (mut info, eh_frame) = (UnwindInfo::parse(image)?, EhFrame::parse(image)?);
        // ld64 ends the table one byte past the last function.
        info.end.0 &= !3;
        let mut fdes: Vec<_> = eh_frame.fdes.iter().filter(|fde| !fde.function.is_empty()).cloned().collect();
        fdes.sort_by_key(|fde| fde.function.start);
        Ok(Self { entry_starts: Buckets::new(&info.entries, |entry| entry.start), info, eh_frame, fdes })
    }

    /// Whether every FDE, LSDA and personality that `__unwind_info` names exists.
    pub fn is_complete(&self) -> bool {
        self.info.entries.iter().all(|entry| match encoding::fde_offset(entry.encoding, CPU_TYPE_ARM64) {
            Some(offset) => offset == 0 || self.eh_frame.has_entry_at(offset),
            None => {
                (entry.encoding & encoding::HAS_LSDA == 0 || entry.lsda.is_some())
                    && (entry.encoding & encoding::PERSONALITY_MASK == 0
                        || self.info.personality(entry.encoding).is_some())
            }
        })
    }

    /// The function ranges of each pair of neighbouring FDEs that overlap. The unwinder takes the first FDE that it
    /// finds.
    pub fn overlaps(&self) -> impl Iterator<Item = [Range<Addr>; 2]> {
        let pairs = self.fdes.windows(2).map(|pair| [0, 1].map(|index| pair[index].function.clone()));
        pairs.filter(|[first, second]| second.start < first.end)
    }

    /// The description that covers an address.
    pub fn describe(&self, at: Addr) -> Description<'_> {
        let entries = &self.info.entries;
        let next = self.entry_starts.count_up_to(entries, at, |entry| entry.start);
        let entry = next.checked_sub(1).map(|index| &entries[index]).filter(|_| at < self.info.end);
        let beyond = Some(self.info.end).filter(|&end| at < end).unwrap_or(Addr(u64::MAX));
        let end = entries.get(next).map_or(beyond, |entry| entry.start);
        let missing =
            Description { range: at..end, frame: Frame::Missing, personality: None, lsda: None, valid_until: end };
        match entry.filter(|entry| entry.encoding & encoding::MODE_MASK != encoding::ARM64_DWARF) {
            Some(entry) if entry.encoding & FRAME_BITS == 0 => missing,
            Some(entry) => {
                let (frame, personality) =
                    (Frame::Compact(entry.encoding & FRAME_BITS), self.info.personality(entry.encoding));
                let lsda = entry.lsda.filter(|_| entry.encoding & encoding::HAS_LSDA != 0);
                Description { range: entry.start..end, frame, personality, lsda, valid_until: end }
            }
            None => {
                let (earlier, later) = self.fdes.split_at(self.fdes.partition_point(|fde| fde.function.start <= at));
                match earlier.last().filter(|fde| at < fde.function.end) {
                    Some(fde) => self.describe_fde(fde, end.min(fde.function.end)),
                    None => {
                        let valid_until = later.first().map_or(end, |fde| end.min(fde.function.start));
                        Description { valid_until, ..missing }
                    }
                }
            }
        }
    }

    fn describe_fde<'t>(&self, fde: &'t Fde, valid_until: Addr) -> Description<'t> {
        let personality = self.eh_frame.cies[fde.cie].personality().map(|pointer| Addr(pointer.pointer()));
        Description { range: fde.function.clone(), frame: Frame::Dwarf(fde), personality, lsda: fde.lsda, valid_until }
    }

    /// The rows of a description, ascending. There is at least one.
    pub fn rows(&self, description: &Description<'_>, context: &mut UnwindContext<usize>) -> Vec<Row<'a>> {
        let start = description.range.start;
        let fde = match description.frame {
            Frame::Missing => return vec![Row { start, rules: None }],
            Frame::Compact(word) => return vec![Row { start, rules: Rules::of_encoding(word) }],
            Frame::Dwarf(fde) => fde,
        };
        let ((section, bases), cie) = (self.eh_frame.gimli(), &self.eh_frame.cies[fde.cie]);
        let (mut rows, mut reached) = (Vec::new(), start);
        let mut run = || -> gimli::Result<()> {
            let parsed = section.fde_from_offset(&bases, fde.offset.into(), |_, _, _| Ok(cie.clone()))?;
            let mut table = parsed.rows(&section, &bases, context)?;
            while let Some(row) = table.next_row()? {
                let (return_address, is_signal_frame) = (cie.return_address_register(), cie.is_signal_trampoline());
                let rules = Rules { return_address, is_signal_frame, ..Rules::of_row(row, self.eh_frame.data) };
                rows.push(Row { start: Addr(row.start_address()), rules: Some(rules) });
                reached = Addr(row.end_address());
            }
            Ok(())
        };
        if run().is_err() || rows.is_empty() {
            rows.push(Row { start: reached, rules: None });
        }
        rows
    }
}

impl<'a> Rules<'a> {
    fn new(cfa: Cfa<'a>) -> Self {
        Self { cfa, registers: Vec::new(), arguments: 0, return_address: AArch64::X30, is_signal_frame: false }
    }

    fn of_row(row: &UnwindTableRow<usize>, section: &'a [u8]) -> Self {
        let bytes = |code: &gimli::UnwindExpression<usize>| {
            section.get(code.offset..code.offset + code.length).unwrap_or_default()
        };
        let mut rules = Self::new(match row.cfa() {
            &CfaRule::RegisterAndOffset { register, offset } => Cfa::Offset(register, offset),
            CfaRule::Expression(code) => Cfa::Expression(bytes(code)),
        });
        let anywhere = gimli::UnwindExpression { offset: 0, length: 0 };
        rules.registers.extend(row.registers().filter_map(|(register, rule)| {
            let (rule, expression) = match rule {
                RegisterRule::SameValue => return None,
                RegisterRule::Expression(code) => (RegisterRule::Expression(anywhere), Some(bytes(code))),
                RegisterRule::ValExpression(code) => (RegisterRule::ValExpression(anywhere), Some(bytes(code))),
                rule => (rule.clone(), None),
            };
            Some(Rule { register: *register, rule, expression })
        }));
        rules.registers.sort_unstable_by_key(|rule| rule.register);
        Self { arguments: row.saved_args_size(), ..rules }
    }

    /// What libunwind does for a compact encoding: it reads the saved registers downwards from the frame's top.
    fn of_encoding(word: u32) -> Option<Self> {
        let (cfa, record): (_, &[u16]) = match word & encoding::MODE_MASK {
            encoding::ARM64_FRAME => (Cfa::Offset(AArch64::X29, 16), &[30, 29]),
            encoding::ARM64_FRAMELESS => (Cfa::Offset(AArch64::SP, i64::from(word >> 12 & 0xfff) * 16), &[]),
            _ => return None,
        };
        let pairs =
            SAVED_PAIRS.iter().filter(|&&(bit, _)| word >> bit & 1 == 1).flat_map(|&(_, first)| [first, first + 1]);
        let saved = record.iter().copied().chain(pairs).zip(1..);
        let mut rules = Self::new(cfa);
        rules.registers.extend(saved.map(|(number, slot)| Rule {
            register: Register(number),
            rule: RegisterRule::Offset(-8 * slot),
            expression: None,
        }));
        rules.registers.sort_unstable_by_key(|rule| rule.register);
        Some(rules)
    }
}

pub fn rules_at<'r, 'a>(rows: &'r [Row<'a>], at: Addr) -> Option<&'r Rules<'a>> {
    rows[..rows.partition_point(|row| row.start <= at)].last()?.rules.as_ref()
}
